//! Connects to a port of the job. A process of the job's account and cgroup makes the connection, so that firewalls
//! and services see the job as the caller, and never root.

use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::libc;
use nix::unistd::Uid;

use crate::process::{descriptors, sockets, tree};
use crate::shim::enter::Entry;
use crate::shim::orders::Running;
use crate::shim::start;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const LOOPBACKS: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

impl Running {
    pub(super) fn connect(&self, port: u16) -> Result<OwnedFd, String> {
        // A container has the node's network, so there is no need to enter it.
        let entry =
            Entry { port: Some(port), ..start::entry(&self.plan, &self.account, Vec::new(), false, true)? };
        let (ours, (pid, line)) = self.while_running(|| {
            let ((ours, theirs), null) = (UnixStream::pair()?, || File::open("/dev/null"));
            ours.set_read_timeout(Some(2 * CONNECT_TIMEOUT))?;
            Ok((ours, entry.spawn(&self.children, [OwnedFd::from(theirs).into(), null()?, null()?])?))
        })?;
        let received = descriptors::receive(&ours);
        if received.is_err() {
            tree::signal(pid, libc::SIGKILL);
        }
        self.children.take_exit(pid, CONNECT_TIMEOUT);
        let failure = || line.failure().and_then(|failure| failure.message);
        let socket = received.ok().and_then(|mut descriptors| descriptors.pop());
        socket.ok_or_else(|| failure().unwrap_or(format!("port {port} did not answer")))
    }
}

/// The life of the process that has entered the job: it sends the connected socket back over its stdin.
pub(in crate::shim) fn connect_for_shim(port: u16) -> Result<(), String> {
    let mut problem =
        format!("port {port} belongs to another account on the job's node; give the job's server another");
    for address in addresses(&sockets::listeners(port), Uid::effective().as_raw()) {
        match TcpStream::connect_timeout(&SocketAddr::new(address, port), CONNECT_TIMEOUT) {
            Ok(socket) => {
                return descriptors::send(io::stdin(), &[socket.into()]).map_err(|error| error.to_string());
            }
            Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                return Err(format!("port {port} did not answer"));
            }
            Err(_) => problem = format!("nothing in the job listens on port {port}"),
        }
    }
    Err(problem)
}

/// Where to try. Jobs share their node's ports, and a browser must not take its Jupyter token to a neighbour's server.
fn addresses(listeners: &[(SocketAddr, u32)], account: u32) -> Vec<IpAddr> {
    let own =
        listeners.iter().filter(|(_, owner)| *owner == account).map(|(address, _)| match address.ip() {
            any if any.is_unspecified() => LOOPBACKS[usize::from(any.is_ipv6())],
            address => address,
        });
    // A server on every IPv6 address also takes IPv4, which may be all that the node has.
    let is_unshared = listeners.iter().all(|(_, owner)| *owner == account);
    own.chain(LOOPBACKS.into_iter().filter(|_| is_unshared)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_accounts_own_listeners_are_tried() {
        let tried = |listeners: &[(&str, u32)]| {
            let listeners: Vec<_> =
                listeners.iter().map(|(at, owner)| (at.parse().unwrap(), *owner)).collect();
            addresses(&listeners, 7).iter().map(IpAddr::to_string).collect::<Vec<_>>()
        };
        assert_eq!(tried(&[("0.0.0.0:80", 0)]), [""; 0]);
        assert_eq!(tried(&[("127.0.0.1:80", 8), ("[::]:80", 7)]), ["::1"]);
        assert_eq!(tried(&[("192.0.2.1:80", 7)]), ["192.0.2.1", "127.0.0.1", "::1"]);
    }
}
