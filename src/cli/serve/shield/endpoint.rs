//! A public address, and the private socket of Triton's that it stands for.

use std::fs::File;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustops::{Error, Result, tickets};
use tokio::net::UnixStream;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::listener::{Listener, Stream};
use super::{Shield, grpc, http};
use crate::cli::serve::Flags;
use crate::cli::serve::folders::cannot;

const RETRY: Duration = Duration::from_millis(10);
/// A socket's path holds 107 bytes, with its name.
const LONGEST_FOLDER: usize = 90;

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Http,
    Grpc,
}

impl Protocol {
    /// As in Triton's flags.
    fn name(self) -> &'static str {
        if self == Self::Http { "http" } else { "grpc" }
    }

    pub fn is_allowed(self, flags: &Flags) -> bool {
        let is_on_vertex_ai = std::env::var_os("AIP_MODE").is_some_and(|mode| mode == "PREDICTION");
        flags.switch(&format!("allow-{}", self.name())).unwrap_or(!is_on_vertex_ai)
    }
}

/// A client's connection, and one to Triton that serves it alone.
pub struct Link {
    pub client: Box<dyn Stream>,
    pub triton: UnixStream,
    pub shield: Arc<Shield>,
    pub closing: CancellationToken,
}

pub struct Endpoint {
    pub protocol: Protocol,
    address: String,
    port: u64,
    private: PathBuf,
    closing: CancellationToken,
    connections: TaskTracker,
}

impl Endpoint {
    pub fn new(protocol: Protocol, flags: &Flags, host: &str, folder: &Path) -> Self {
        let name = protocol.name();
        let usual_port = if protocol == Protocol::Http { 8000 } else { 8001 };
        let port = flags.number(&format!("{name}-port")).unwrap_or(usual_port);
        Self {
            protocol,
            address: flags.text(&format!("{name}-address")).unwrap_or(host.to_owned()),
            port,
            private: folder.join(format!("{name}:{port}")),
            closing: CancellationToken::new(),
            connections: TaskTracker::new(),
        }
    }

    /// For the end of Triton's command line, where they override the user's.
    pub fn private_flags(&self, flags: &Flags) -> Vec<String> {
        let name = self.protocol.name();
        let pattern = format!("{name}-header-forward-pattern");
        let theirs = flags.text(&pattern).map(|theirs| format!("|(?:{theirs})")).unwrap_or_default();
        let mut private = vec![
            // Triton makes the header a parameter of the request, so no body needs rewriting.
            format!("--{pattern}=^{}${theirs}", tickets::PARAMETER),
            format!("--{name}-address={}", self.private_address()),
            format!("--{name}-port={}", self.port),
            format!("--reuse-{name}-port=false"),
        ];
        if self.protocol == Protocol::Grpc {
            private.extend(grpc::PRIVATE_FLAGS.map(str::to_owned));
        }
        private
    }

    fn private_address(&self) -> String {
        match self.protocol {
            Protocol::Http => format!("unix:{}", self.private.display()),
            // Triton appends the port itself.
            Protocol::Grpc => format!("unix:{}", self.private.with_file_name("grpc").display()),
        }
    }

    /// Listens once Triton does, so that an open port still means that the first models have loaded.
    pub async fn open(&self, shield: &Arc<Shield>, flags: &Flags) -> Result<()> {
        let Self { protocol, address, port, .. } = self;
        let grpc = (*protocol == Protocol::Grpc).then(|| grpc::Settings::read(flags)).transpose()?;
        self.until_triton_listens(true).await;
        let name = protocol.name();
        let shares_port = flags.switch(&format!("reuse-{name}-port")).unwrap_or(false);
        let listeners = Listener::bind(*protocol, address, *port, shares_port);
        let unusable = |error| Error::unavailable(format!("cannot listen on {address}:{port}: {error}"));
        for listener in listeners.map_err(unusable)? {
            self.connections.spawn(self.accept(listener, shield.clone(), grpc.clone()));
        }
        if flags.switch("log-info").unwrap_or(true) {
            let service = if grpc.is_some() { "GRPCInferenceService" } else { "HTTPService" };
            eprintln!("rustops shield: Started {service} at {address}:{port}");
        }
        Ok(())
    }

    fn accept(
        &self,
        listener: Listener,
        shield: Arc<Shield>,
        grpc: Option<grpc::Settings>,
    ) -> impl Future<Output = ()> + use<> {
        let (private, closing, connections) =
            (self.private.clone(), self.closing.clone(), self.connections.clone());
        async move {
            while let Some(accepted) = closing.run_until_cancelled(listener.accept()).await {
                // With no descriptor left, the client waits in the queue.
                let Ok(client) = accepted else {
                    sleep(RETRY).await;
                    continue;
                };
                let Some(triton) = connect(&private).await else { continue };
                let link = Link { client, triton, shield: shield.clone(), closing: closing.child_token() };
                match grpc.clone() {
                    Some(settings) => drop(connections.spawn(grpc::relay(link, settings))),
                    None => drop(connections.spawn(http::relay(link))),
                }
            }
        }
    }

    pub async fn until_triton_listens(&self, listens: bool) {
        while connect(&self.private).await.is_some() != listens {
            sleep(RETRY).await;
        }
    }

    /// Accepts no more, and has each connection close after its requests. The future ends with the last one.
    pub fn close(&self) -> impl Future<Output = ()> {
        self.closing.cancel();
        self.connections.close();
        self.connections.wait()
    }
}

async fn connect(socket: &Path) -> Option<UnixStream> {
    loop {
        match UnixStream::connect(socket).await {
            // Triton's queue of new connections is full.
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => sleep(RETRY).await,
            connected => return connected.ok(),
        }
    }
}

/// A path to `folder` that fits a socket's address and gRPC's URIs, here and in a child.
pub fn short_path(folder: &Path) -> Result<PathBuf> {
    let is_plain = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
    if folder.to_str().is_some_and(|text| text.len() <= LONGEST_FOLDER && is_plain(text)) {
        return Ok(folder.to_owned());
    }
    let opened = File::open(folder).map_err(|error| cannot("open", folder, error))?;
    // SAFETY: the descriptor is open. Clearing its flags lets a child inherit it.
    unsafe { libc::fcntl(opened.as_raw_fd(), libc::F_SETFD, 0) };
    Ok(format!("/proc/self/fd/{}", opened.into_raw_fd()).into())
}
