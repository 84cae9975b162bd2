//! Which account owns a TCP socket on this machine.

use std::net::SocketAddr;

use procfs::net::{TcpNetEntry, TcpState};

fn every_socket() -> impl Iterator<Item = TcpNetEntry> {
    // A machine may have no IPv6.
    [procfs::net::tcp, procfs::net::tcp6].into_iter().flat_map(|table| table().unwrap_or_default())
}

/// The address and the owner of each socket that listens on `port`.
pub fn listeners(port: u16) -> Vec<(SocketAddr, u32)> {
    let on_port =
        |socket: &TcpNetEntry| socket.state == TcpState::Listen && socket.local_address.port() == port;
    every_socket().filter(on_port).map(|socket| (socket.local_address, socket.uid)).collect()
}

/// The owner of the socket that has connected `from` one address `to` another, unless it has been closed.
pub fn caller(from: SocketAddr, to: SocketAddr) -> Option<u32> {
    let plain = |address: SocketAddr| (address.ip().to_canonical(), address.port());
    // A socket that has been closed has no inode, and is listed as root's.
    let is_it = |socket: &TcpNetEntry| {
        socket.inode != 0 && [socket.local_address, socket.remote_address].map(plain) == [from, to].map(plain)
    };
    // The kernel's list can skip a socket while others come and go.
    (0..3).find_map(|_| every_socket().find(is_it)).map(|socket| socket.uid)
}
