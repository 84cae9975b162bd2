//! A TCP proxy on every link, so that each can be cut, slowed, reset or made to refuse by itself.
//!
//! A cut holds bytes back, as TCP does when packets are lost, so they arrive late once it heals.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use gpulease::local::Port;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use crate::history::MemberId;

/// Stands for all clients at the calling end of a link.
pub const CLIENTS: MemberId = 0;

/// The state of the connections that one side opens to another.
#[derive(Clone, Copy, Default)]
pub struct Link {
    pub holds_requests: bool,
    pub holds_responses: bool,
    pub delay: Duration,
    /// Each increase resets every open connection.
    pub resets: u64,
    /// Open connections are reset, and nothing listens for new ones.
    pub refuses: bool,
}

#[derive(Default)]
pub struct Network {
    links: BTreeMap<(MemberId, MemberId), watch::Sender<Link>>,
    proxies: JoinSet<io::Result<()>>,
}

impl Network {
    /// Returns the address at which `from` reaches `to`, which listens on `target`.
    pub async fn connect(
        &mut self,
        from: MemberId,
        to: MemberId,
        target: SocketAddr,
    ) -> io::Result<SocketAddr> {
        let port = Port::reserve(0)?;
        let listener = TcpListener::bind(("127.0.0.1", port.number())).await?;
        let address = listener.local_addr()?;
        let (sender, link) = watch::channel(Link::default());
        self.links.insert((from, to), sender);
        self.proxies.spawn(proxy(port, listener, target, link));
        Ok(address)
    }

    /// Calls `change` with the two ends of each link and its state.
    pub fn change(&self, mut change: impl FnMut(MemberId, MemberId, &mut Link)) {
        for (&(from, to), link) in &self.links {
            link.send_modify(|link| change(from, to, link));
        }
    }

    /// Lets no byte pass from one side to another if `is_cut` says so.
    pub fn cut(&self, is_cut: impl Fn(MemberId, MemberId) -> bool) {
        self.change(|from, to, link| {
            link.holds_requests |= is_cut(from, to);
            link.holds_responses |= is_cut(to, from);
        });
    }

    /// Cuts `side` off from the other coordinators. Clients still reach both sides.
    pub fn split(&self, side: &[MemberId]) {
        self.cut(|from, to| from != CLIENTS && to != CLIENTS && side.contains(&from) != side.contains(&to));
    }

    /// Refuses the connections that one side opens to another if `is_refused` says so.
    pub fn refuse(&self, is_refused: impl Fn(MemberId, MemberId) -> bool) {
        self.change(|from, to, link| link.refuses |= is_refused(from, to));
    }

    /// Refuses all connections between `id` and the other coordinators.
    pub fn refuse_peers_of(&self, id: MemberId) {
        self.refuse(|from, to| from != CLIENTS && (from == id || to == id));
    }

    pub fn heal(&self) {
        self.change(|_, _, link| *link = Link { resets: link.resets, ..Link::default() });
    }
}

/// `port` keeps the number while the link refuses.
async fn proxy(
    port: Port,
    mut listener: TcpListener,
    target: SocketAddr,
    link: watch::Receiver<Link>,
) -> io::Result<()> {
    let (mut connections, mut watcher) = (JoinSet::new(), link.clone());
    loop {
        loop {
            tokio::select! {
                biased;
                _ = watcher.wait_for(|link| link.refuses) => break,
                accepted = listener.accept() => drop(connections.spawn(relay(accepted?.0, target, link.clone()))),
            }
            while connections.try_join_next().is_some() {}
        }
        drop(listener);
        watcher.wait_for(|link| !link.refuses).await.map_err(io::Error::other)?;
        listener = TcpListener::bind(("127.0.0.1", port.number())).await?;
    }
}

async fn relay(caller: TcpStream, target: SocketAddr, link: watch::Receiver<Link>) -> io::Result<()> {
    let (mut watcher, resets) = (link.clone(), link.borrow().resets);
    let callee = TcpStream::connect(target).await?;
    for stream in [&caller, &callee] {
        stream.set_nodelay(true)?;
    }
    let ((from_caller, mut to_caller), (from_callee, mut to_callee)) =
        (caller.into_split(), callee.into_split());
    let requests = pump(from_caller, &mut to_callee, link.clone(), |link| link.holds_requests);
    let responses = pump(from_callee, &mut to_caller, link, |link| link.holds_responses);
    let reset = async { drop(watcher.wait_for(|link| link.resets != resets || link.refuses).await) };
    tokio::select! {
        ended = async { tokio::try_join!(requests, responses) } => return ended.map(drop),
        () = reset => {}
    }
    // Closed so, a socket sends RST and not FIN.
    [to_caller, to_callee].into_iter().try_for_each(|half| {
        half.as_ref().set_zero_linger()?;
        half.forget();
        Ok(())
    })
}

/// Reading and writing run apart, so that a delay does not also limit the bandwidth.
async fn pump(
    mut from: OwnedReadHalf,
    to: &mut OwnedWriteHalf,
    mut link: watch::Receiver<Link>,
    is_held: fn(&Link) -> bool,
) -> io::Result<()> {
    let (sender, mut on_the_way) = mpsc::channel(64);
    let read = async move {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer).await
            && sender.send((Instant::now(), buffer[..length].to_vec())).await.is_ok()
        {}
        Ok(())
    };
    let write = async {
        loop {
            let next = on_the_way.recv().await;
            let delay = link.wait_for(|link| !is_held(link)).await.map_err(io::Error::other)?.delay;
            let Some((sent, bytes)) = next else { return to.shutdown().await };
            if !delay.is_zero() {
                sleep_until(sent + delay).await;
            }
            to.write_all(&bytes).await?;
        }
    };
    tokio::try_join!(read, write).map(drop)
}

#[cfg(test)]
mod tests {
    use tokio::time::timeout;

    use super::*;

    async fn linked() -> (Network, TcpStream, TcpStream) {
        let (mut network, listener) = (Network::default(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let address = network.connect(1, 2, listener.local_addr().unwrap()).await.unwrap();
        let caller = TcpStream::connect(address).await.unwrap();
        (network, caller, listener.accept().await.unwrap().0)
    }

    #[tokio::test]
    async fn a_one_way_cut_holds_bytes_back_until_it_heals() {
        let (network, mut caller, mut callee) = linked().await;
        network.cut(|from, _| from == 1);
        caller.write_u8(1).await.unwrap();
        callee.write_u8(2).await.unwrap();
        assert_eq!(caller.read_u8().await.unwrap(), 2);
        assert!(timeout(Duration::from_millis(100), callee.read_u8()).await.is_err());
        network.heal();
        assert_eq!(callee.read_u8().await.unwrap(), 1);
    }

    #[tokio::test]
    async fn a_link_that_refuses_resets_its_connections_and_takes_new_ones_once_it_heals() {
        let (network, mut caller, _callee) = linked().await;
        let address = caller.peer_addr().unwrap();
        network.refuse(|from, _| from == 1);
        assert_eq!(caller.read_u8().await.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
        assert_eq!(TcpStream::connect(address).await.unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
        network.heal();
        crate::wait::until("a connection", async || TcpStream::connect(address).await.ok()).await.unwrap();
    }

    #[tokio::test]
    async fn a_link_can_be_slowed_and_reset() {
        let (network, mut caller, mut callee) = linked().await;
        let (delay, start) = (Duration::from_millis(100), Instant::now());
        network.change(|_, _, link| link.delay = delay);
        caller.write_u8(1).await.unwrap();
        callee.read_u8().await.unwrap();
        assert!(start.elapsed() >= delay);
        network.change(|_, _, link| link.resets += 1);
        assert_eq!(caller.read_u8().await.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
    }
}
