//! Takes connections, under whichever certificate is the current one. Only a browser on this machine may do without.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::Coordinator;
use super::access::connections::{Counted, Registration};
use crate::config::tls;

/// After a failure to accept, as when the process has no descriptor left.
const PAUSE: Duration = Duration::from_millis(50);

/// The first byte of a TLS handshake.
const HELLO: u8 = 0x16;
const USE_TLS: &str = "HTTP/1.0 400 Bad Request\r\n\r\nFrom another machine, use https.\n";

pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(4_096)
    };
    listen().map_err(|error| io::Error::other(format!("cannot listen on {address}: {error}")))
}

fn is_rafts(stream: &TlsStream<TcpStream>) -> bool {
    let session = stream.get_ref().1;
    session.peer_certificates().is_some() && session.server_name() != Some(tls::COORDINATOR_NAME)
}

/// A socket wakes the threads that it was made on.
fn moved(mut stream: TlsStream<TcpStream>, threads: &Handle) -> io::Result<TlsStream<TcpStream>> {
    let (socket, _entered) = (stream.get_mut().0, threads.enter());
    *socket = TcpStream::from_std(socket.as_fd().try_clone_to_owned()?.into())?;
    Ok(stream)
}

async fn unless_closed<T>(
    registration: &Registration,
    step: impl Future<Output = io::Result<T>>,
) -> Option<T> {
    tokio::select! {
        done = step => done.ok(),
        () = registration.closed() => None,
    }
}

pub(super) async fn accept(
    coordinator: Coordinator,
    listener: TcpListener,
    users: mpsc::Sender<io::Result<Counted<TlsStream<TcpStream>>>>,
    raft: mpsc::Sender<io::Result<Counted<TlsStream<TcpStream>>>>,
    plain: mpsc::Sender<io::Result<Counted<TcpStream>>>,
    raft_threads: Handle,
) -> Infallible {
    loop {
        let Ok((mut stream, from)) = listener.accept().await else {
            tokio::time::sleep(PAUSE).await;
            continue;
        };
        let _gone = stream.set_nodelay(true);
        let (acceptor, ca_revision) = {
            let keys = coordinator.keys.borrow();
            (TlsAcceptor::from(keys.server.clone()), keys.trust.revision())
        };
        let (users, raft, plain, threads) =
            (users.clone(), raft.clone(), plain.clone(), raft_threads.clone());
        let registration = coordinator.connections.open(from);
        let coordinator = coordinator.clone();
        tokio::spawn(tokio::time::timeout(tls::CONNECT_TIMEOUT, async move {
            let mut first = [0];
            unless_closed(&registration, stream.peek(&mut first)).await?;
            match first {
                [HELLO] => {
                    let stream = unless_closed(&registration, acceptor.accept(stream)).await?;
                    if let Some([certificate, ..]) = stream.get_ref().1.peer_certificates() {
                        registration.note_certificate(certificate.clone().into_owned());
                        // The CA that vouched for it may have been retired during the handshake.
                        if coordinator.keys.borrow().trust.revision() != ca_revision {
                            coordinator.close_untrusted_peers();
                        }
                    }
                    if stream.get_ref().1.alpn_protocol() == Some(tls::STREAM_PROTOCOL) {
                        let stream = registration.attach(moved(stream, coordinator.streams.threads()).ok()?);
                        tokio::spawn(coordinator.serve_stream(stream));
                        Some(())
                    } else if is_rafts(&stream) {
                        registration.exempt();
                        raft.send(Ok(registration.attach(moved(stream, &threads).ok()?))).await.ok()
                    } else {
                        users.send(Ok(registration.attach(stream))).await.ok()
                    }
                }
                _ if from.ip().to_canonical().is_loopback() => {
                    plain.send(Ok(registration.attach(stream))).await.ok()
                }
                _ => {
                    // A socket that is closed with input unread loses its output.
                    let _request = stream.try_read(&mut vec![0; 16 << 10]);
                    stream.write_all(USE_TLS.as_bytes()).await.ok()
                }
            }
        }));
    }
}
