//! Triton's `--grpc-use-ssl` flags, carried out by the shield.

use std::error::Error as StdError;
use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, ring, verify_tls13_signature_with_raw_key};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, RootCertStore, ServerConfig};
use rustops::{Error, Result};
use tokio_rustls::{TlsAcceptor, rustls};
use x509_parser::certificate::X509Certificate;
use x509_parser::x509::X509Version;

use crate::cli::serve::Flags;

pub fn acceptor(flags: &Flags) -> Result<Option<TlsAcceptor>> {
    let (plain, mutual) = ("grpc-use-ssl", "grpc-use-ssl-mutual");
    // To Triton, naming the second flag at all turns TLS on.
    if flags.position(mutual) <= flags.position(plain) && flags.switch(plain) != Some(true) {
        return Ok(None);
    }
    let chain = read(flags, "grpc-server-cert", certificates)?;
    let key = read(flags, "grpc-server-key", |path| {
        Ok(ring::sign::any_supported_type(&PrivateKeyDer::from_pem_file(path)?)?)
    })?;
    let config = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let config = config.map_err(Error::internal)?;
    let config = match flags.switch(mutual) {
        Some(true) => config.with_client_cert_verifier(read(flags, "grpc-root-cert", Clients::of)?),
        _ => config.with_no_client_auth(),
    };
    let mut config =
        config.with_cert_resolver(Arc::new(SingleCertAndKey::from(CertifiedKey::new(chain, key))));
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(Some(Arc::new(config).into()))
}

#[expect(
    deprecated,
    reason = "it has no post-quantum key exchange, and nor has the Triton that it stands in for"
)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

fn read<T>(flags: &Flags, name: &str, parse: impl Fn(&str) -> Result<T, Box<dyn StdError>>) -> Result<T> {
    let path = flags.text(name).unwrap_or_default();
    parse(&path).map_err(|error| Error::invalid(format!("cannot use --{name}={path}: {error}")))
}

fn certificates(path: &str) -> Result<Vec<CertificateDer<'static>>, Box<dyn StdError>> {
    let found = CertificateDer::pem_file_iter(path)?.collect::<Result<Vec<_>, _>>()?;
    if found.is_empty() { Err("it holds no certificate".into()) } else { Ok(found) }
}

/// The web's rules, and two things that Triton accepts besides: a certificate of version 1 that a root has signed,
/// which is what `openssl x509 -req` long made, and a root itself.
#[derive(Debug)]
struct Clients {
    web: Arc<dyn ClientCertVerifier>,
    roots: Vec<CertificateDer<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Clients {
    fn of(path: &str) -> Result<Arc<dyn ClientCertVerifier>, Box<dyn StdError>> {
        let (roots, mut store) = (certificates(path)?, RootCertStore::empty());
        store.add_parsable_certificates(roots.clone());
        let web = WebPkiClientVerifier::builder_with_provider(store.into(), provider()).build()?;
        Ok(Arc::new(Self { web, roots, algorithms: provider().signature_verification_algorithms }))
    }

    fn is_vouched_for(&self, encoded: &CertificateDer) -> bool {
        let Ok(client) = parse(encoded) else { return false };
        let has_signed = |root: X509Certificate| {
            (root.is_ca() || root.version() == X509Version::V1)
                && root.validity().is_valid()
                && root.subject() == client.issuer()
                && client.verify_signature(Some(root.public_key())).is_ok()
        };
        let is_old = client.version() == X509Version::V1;
        let mut roots = self.roots.iter();
        client.validity().is_valid()
            && roots.any(|root| root == encoded || is_old && parse(root).is_ok_and(has_signed))
    }
}

fn parse<'a>(encoded: &'a CertificateDer) -> Result<X509Certificate<'a>, rustls::Error> {
    let parsed = x509_parser::parse_x509_certificate(encoded);
    parsed.map(|(_, certificate)| certificate).map_err(|_| CertificateError::BadEncoding.into())
}

fn public_key<'a>(encoded: &'a CertificateDer) -> Result<SubjectPublicKeyInfoDer<'a>, rustls::Error> {
    Ok(parse(encoded)?.tbs_certificate.subject_pki.raw.into())
}

impl ClientCertVerifier for Clients {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.web.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        client: &CertificateDer,
        intermediates: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        let verified = self.web.verify_client_cert(client, intermediates, now);
        verified.or_else(|error| self.is_vouched_for(client).then(ClientCertVerified::assertion).ok_or(error))
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        client: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key = public_key(client)?;
        let key = webpki::RawPublicKeyEntity::try_from(&key).map_err(|_| CertificateError::BadEncoding)?;
        let fitting = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let mut algorithms = fitting.flat_map(|(_, algorithms)| *algorithms);
        let holds =
            algorithms.any(|&algorithm| key.verify_signature(algorithm, message, signed.signature()).is_ok());
        holds.then(HandshakeSignatureValid::assertion).ok_or(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        client: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature_with_raw_key(message, &public_key(client)?, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<rustls::SignatureScheme> {
        self.web.supported_verify_schemes()
    }
}
