//! Keeps count of who has each connection, so that a script that leaks them loses its own oldest, and
//! does not leave the coordinator without descriptors.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::{Context, Poll};

use futures_util::task::AtomicWaker;
use nix::sys::resource::{Resource, getrlimit};
use rustls_pki_types::CertificateDer;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tonic::codegen::http::Extensions;
use tonic::transport::server::{Connected, TcpConnectInfo, TlsConnectInfo};

use crate::model::{Caller, Role, UserName, limits};

/// A connection is its address's until a call on it has shown a token.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Owner {
    Address(IpAddr),
    User(UserName),
}

#[derive(Default)]
struct Switch {
    is_closed: AtomicBool,
    waker: AtomicWaker,
}

impl Switch {
    fn close(&self) {
        self.is_closed.store(true, SeqCst);
        self.waker.wake();
    }
}

#[derive(Default)]
struct Table {
    /// The owner and the number of each connection that is to stay open.
    open: BTreeMap<SocketAddr, (Owner, u64)>,
    /// The same by owner, and oldest first.
    by_owner: BTreeMap<Owner, BTreeMap<u64, (SocketAddr, Arc<Switch>)>>,
    accepted: u64,
    /// The connections on which a certificate was shown.
    peers: Vec<(CertificateDer<'static>, Weak<Switch>)>,
}

impl Table {
    fn insert(&mut self, from: SocketAddr, owner: Owner, number: u64, switch: Arc<Switch>) {
        self.by_owner.entry(owner.clone()).or_default().insert(number, (from, switch));
        self.open.insert(from, (owner, number));
    }

    fn remove(&mut self, from: SocketAddr) -> Option<(u64, Arc<Switch>)> {
        let (owner, number) = self.open.remove(&from)?;
        let own = self.by_owner.get_mut(&owner)?;
        let (_, switch) = own.remove(&number)?;
        if own.is_empty() {
            self.by_owner.remove(&owner);
        }
        Some((number, switch))
    }

    fn close_oldest_of(&mut self, owner: &Owner) {
        let oldest = self.by_owner.get(owner).and_then(|own| own.values().next()).map(|(from, _)| *from);
        if let Some((_, switch)) = oldest.and_then(|from| self.remove(from)) {
            switch.close();
        }
    }
}

#[derive(Clone)]
pub struct Connections {
    table: Arc<Mutex<Table>>,
    most: usize,
}

impl Default for Connections {
    /// Leaves a quarter of the descriptors for files and for the other coordinators.
    fn default() -> Connections {
        let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
        Connections {
            table: Arc::default(),
            most: usize::try_from(descriptors / 4 * 3).unwrap_or(usize::MAX),
        }
    }
}

impl Connections {
    fn lock(&self) -> MutexGuard<'_, Table> {
        self.table.lock().expect("a panic stops the process")
    }

    /// Counts a new connection. If there are too many, whoever has the most loses their oldest.
    pub fn open(&self, from: SocketAddr) -> Registration {
        let mut table = self.lock();
        table.remove(from);
        if table.open.len() >= self.most {
            let largest = table.by_owner.iter().max_by_key(|(_, own)| own.len());
            largest.map(|(owner, _)| owner.clone()).inspect(|owner| table.close_oldest_of(owner));
        }
        table.accepted += 1;
        let (number, switch) = (table.accepted, Arc::<Switch>::default());
        table.insert(from, Owner::Address(from.ip()), number, switch.clone());
        Registration { connections: self.clone(), from, number, switch }
    }

    /// Closes each connection on which a certificate was shown that is no longer trusted.
    pub fn close_peers_unless(&self, is_trusted: impl Fn(&CertificateDer<'_>) -> bool) {
        let peers = self.lock().peers.clone();
        let open = peers.iter().filter_map(|(certificate, switch)| Some((certificate, switch.upgrade()?)));
        open.filter(|(certificate, _)| !is_trusted(certificate)).for_each(|(_, switch)| switch.close());
    }

    /// Gives the connection of a request to its caller, unless it is some user's already.
    pub fn claim(&self, request: &Extensions, caller: impl FnOnce() -> Option<Caller>) {
        let secured = request.get::<TlsConnectInfo<TcpConnectInfo>>().map(TlsConnectInfo::get_ref);
        let Some(from) = secured.or(request.get()).and_then(TcpConnectInfo::remote_addr) else { return };
        self.give(from, caller);
    }

    fn give(&self, from: SocketAddr, caller: impl FnOnce() -> Option<Caller>) {
        if !matches!(self.lock().open.get(&from), Some((Owner::Address(_), _))) {
            return;
        }
        let Some(Caller { user, role, .. }) = caller() else { return };
        let (mut table, owner) = (self.lock(), Owner::User(user));
        let Some((number, switch)) = table.remove(from) else { return };
        if role != Role::Admin
            && table.by_owner.get(&owner).is_some_and(|own| own.len() >= limits::CONNECTIONS)
        {
            table.close_oldest_of(&owner);
        }
        table.insert(from, owner, number, switch);
    }
}

/// Counts a connection for as long as it lives.
pub struct Registration {
    connections: Connections,
    from: SocketAddr,
    number: u64,
    switch: Arc<Switch>,
}

impl Registration {
    fn check(&self, cx: &Context<'_>) -> io::Result<()> {
        self.switch.waker.register(cx.waker());
        if self.switch.is_closed.load(SeqCst) { Err(io::ErrorKind::ConnectionAborted.into()) } else { Ok(()) }
    }

    /// Returns once the connection is to be closed.
    pub async fn closed(&self) {
        poll_fn(|cx| if self.check(cx).is_err() { Poll::Ready(()) } else { Poll::Pending }).await;
    }

    pub fn note_certificate(&self, certificate: CertificateDer<'static>) {
        let peers = &mut self.connections.lock().peers;
        peers.retain(|(_, switch)| switch.strong_count() > 0);
        peers.push((certificate, Arc::downgrade(&self.switch)));
    }

    /// From now on the connection counts against no limit, and so is not closed to make way for another.
    pub fn exempt(&self) {
        let mut table = self.connections.lock();
        // A later connection may have come from the same port.
        if table.open.get(&self.from).is_some_and(|&(_, number)| number == self.number) {
            table.remove(self.from);
        }
    }

    pub fn attach<S>(self, stream: S) -> Counted<S> {
        Counted { stream, registration: self }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.exempt();
    }
}

/// A stream that fails once its connection is to be closed.
pub struct Counted<S> {
    stream: S,
    registration: Registration,
}

impl<S> Counted<S> {
    /// From now on the connection counts as one of this caller's.
    pub fn give_to(&self, caller: Caller) {
        self.registration.connections.give(self.registration.from, || Some(caller));
    }
}

impl<S: Connected> Connected for Counted<S> {
    type ConnectInfo = S::ConnectInfo;

    fn connect_info(&self) -> S::ConnectInfo {
        self.stream.connect_info()
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Counted<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.registration.check(cx)?;
        Pin::new(&mut self.stream).poll_read(cx, into)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Counted<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.registration.check(cx)?;
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.registration.check(cx)?;
        Pin::new(&mut self.stream).poll_write_vectored(cx, pieces)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.registration.check(cx)?;
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.registration.check(cx)?;
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
