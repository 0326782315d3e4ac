//! Listens wherever Triton would, given the same address.

use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::unix::fs::FileTypeExt;
use std::{fs, io};

use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};

use super::endpoint::Protocol;

const BACKLOG: i32 = 4096;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl Listener {
    /// One for each address that the name has.
    pub fn bind(protocol: Protocol, address: &str, port: u64, shares_port: bool) -> io::Result<Vec<Self>> {
        if let Some(path) = address.strip_prefix("unix:") {
            let path = if protocol == Protocol::Grpc { format!("{path}:{port}") } else { path.to_owned() };
            if fs::metadata(&path).is_ok_and(|left| left.file_type().is_socket()) {
                fs::remove_file(&path)?;
            }
            return Ok(vec![Self::Unix(UnixListener::bind(path)?)]);
        }
        let port = u16::try_from(port).map_err(io::Error::other)?;
        let host = address.trim_start_matches("ipv4:").trim_start_matches("ipv6:").trim_matches(['[', ']']);
        let mut addresses: Vec<_> = (host, port).to_socket_addrs()?.collect();
        addresses.sort();
        addresses.dedup();
        // To gRPC, either wildcard means both families.
        if protocol == Protocol::Grpc && addresses.iter().any(|address| address.ip().is_unspecified()) {
            let both = Self::tcp((Ipv6Addr::UNSPECIFIED, port).into(), shares_port);
            return Ok(vec![both.or_else(|_| Self::tcp(([0; 4], port).into(), shares_port))?]);
        }
        let (bound, failed): (Vec<_>, Vec<_>) =
            addresses.into_iter().map(|address| Self::tcp(address, shares_port)).partition(Result::is_ok);
        if bound.is_empty() { failed } else { bound }.into_iter().collect()
    }

    fn tcp(address: SocketAddr, shares_port: bool) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        socket.set_reuse_address(true)?;
        socket.set_reuse_port(shares_port)?;
        // Connections inherit these two.
        socket.set_tcp_nodelay(true)?;
        socket.set_keepalive(true)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        TcpListener::from_std(socket.into()).map(Self::Tcp)
    }

    pub async fn accept(&self) -> io::Result<Box<dyn Stream>> {
        Ok(match self {
            Self::Tcp(listener) => Box::new(listener.accept().await?.0),
            Self::Unix(listener) => Box::new(listener.accept().await?.0),
        })
    }
}
