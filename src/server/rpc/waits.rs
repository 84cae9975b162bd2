//! Calls that wait for something to happen: a lease's next status, and the stream of events.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use tonic::Result;

use crate::model::{Caller, Event, Refusal, RefusalKind, Span, UserName, limits};
use crate::raft::{Applied, Subject};
use crate::schedule::view;
use crate::server::Coordinator;
use crate::server::access::throttle::Seat;
use crate::wire::{self, Bearer, api, within};

/// A stream proves this often that its coordinator still leads, and that its token is still good.
const KEEPALIVE: Duration = Duration::from_secs(1);

struct Cursor {
    coordinator: Coordinator,
    bearer: Bearer,
    caller: Caller,
    after: u64,
    /// It is no failure that events up to this one are gone: they were before the stream was asked for.
    promised_after: u64,
    /// The last event to send, unless the stream follows.
    until: Option<u64>,
    only_lease: Option<u64>,
    /// The user that was asked for, or else the owner of `only_lease`.
    only_user: Option<UserName>,
    changes: watch::Receiver<()>,
    confirm_at: Instant,
    /// How many events were read for the last response.
    unpaid: usize,
    /// Of the trusted CAs when the watch began.
    ca_revision: u64,
    _seat: Seat,
}

impl Coordinator {
    fn seat(&self, caller: &Caller) -> Result<Seat, String> {
        self.throttle.seat(&caller.user, self.allowance_of(caller).watchers)
    }

    pub(crate) async fn await_lease(
        &self,
        bearer: &Bearer,
        call: &api::GetLeaseRequest,
    ) -> Result<api::Lease> {
        let wait = within("wait_ms", Span::millis(call.wait_ms), Span(0), limits::LONG_POLL)?;
        let (deadline, mut route) = (Instant::now() + wait.into(), self.route.clone());
        let (mut first_flags, mut seat) = (None, None);
        loop {
            // Before the read, or a change between the two would be missed.
            let mut changes = self.member.replica.watch(Subject::Lease(call.id));
            route.mark_unchanged();
            let (Applied { ledger, .. }, caller) = self.read(bearer).await?;
            let mut lease = wire::lease_to(view(&ledger, ledger.find(call.id, RefusalKind::NotFound)?))
                .for_reader(&caller);
            let is_same = lease.status == call.while_status
                && call.while_attempt.is_none_or(|it| it == lease.attempt)
                && *first_flags.get_or_insert((lease.idle, lease.quiet)) == (lease.idle, lease.quiet);
            if !is_same || Instant::now() >= deadline {
                self.telemetry.add_to_lease(&mut lease);
                return Ok(lease);
            }
            // Each pending job would else keep an old ledger alive.
            drop(ledger);
            if seat.is_none() {
                // Not a refusal: a holder goes on trying, and hears of a notice by its renewals meanwhile.
                seat = Some(self.seat(&caller).map_err(wire::unavailable)?);
            }
            tokio::select! {
                () = changes.changed() => self.pace_watcher(&caller, 0).await,
                () = sleep_until(deadline) => {}
                _ = route.changed() => {}
            }
        }
    }

    pub(crate) async fn stream_events(
        &self,
        bearer: Bearer,
        call: api::WatchRequest,
    ) -> Result<BoxStream<'static, Result<api::WatchResponse>>> {
        let changes = self.member.replica.watch_events();
        let ca_revision = self.keys.borrow().trust.revision();
        let (applied, caller) = self.read(&bearer).await?;
        let _seat = self.seat(&caller).map_err(|why| Refusal::new(RefusalKind::NoRoom, why))?;
        let after = within("after", call.after.unwrap_or(0), 0, applied.last_event)?;
        let user = call.user.as_deref().map(|user| UserName::parse("user", user)).transpose()?;
        let owner = call.lease.and_then(|id| applied.ledger.lease(id)).map(|lease| lease.user.clone());
        let mut cursor = Cursor {
            coordinator: self.clone(),
            bearer,
            caller,
            after,
            promised_after: call.after.unwrap_or(applied.last_event),
            until: (!call.follow).then_some(applied.last_event),
            only_lease: call.lease,
            only_user: user.or(owner),
            changes,
            confirm_at: Instant::now() + KEEPALIVE,
            unpaid: 0,
            ca_revision,
            _seat,
        };
        let first = cursor.take(&applied)?;
        let rest = stream::try_unfold(cursor, async |mut cursor| {
            Ok(cursor.next().await?.map(|next| (next, cursor)))
        });
        Ok(stream::iter([Ok(first)]).chain(rest).boxed())
    }
}

impl Cursor {
    async fn next(&mut self) -> Result<Option<api::WatchResponse>> {
        if self.until == Some(self.after) {
            return Ok(None);
        }
        // Only the headers of an answer tell of a new CA, so the client must call again.
        if self.coordinator.keys.borrow().trust.revision() != self.ca_revision {
            return Err(wire::unavailable("the cluster's CA is being rotated; resume the watch"));
        }
        self.coordinator.pace_watcher(&self.caller, self.unpaid).await;
        while Instant::now() < self.confirm_at {
            if self.coordinator.member.replica.peek(|applied| applied.last_event) > self.after {
                return self.take(&self.coordinator.member.replica.applied()).map(Some);
            }
            let _quiet = tokio::time::timeout_at(self.confirm_at, self.changes.changed()).await;
        }
        let (applied, _) = self.coordinator.read(&self.bearer).await?;
        self.confirm_at = Instant::now() + KEEPALIVE;
        self.take(&applied).map(Some)
    }

    fn take(&mut self, applied: &Applied) -> Result<api::WatchResponse> {
        let forgotten = applied.events.last_forgotten(self.only_user.as_ref());
        if forgotten > self.after.max(self.promised_after) {
            let message =
                format!("the events after {} are gone: all are kept only after {forgotten}", self.after);
            return Err(Refusal::new(RefusalKind::NotFound, message).into());
        }
        let kept: Box<dyn Iterator<Item = (u64, &Event)>> = match &self.only_user {
            Some(user) => Box::new(applied.events.of_user(user, self.after)),
            None => Box::new(applied.events.after(self.after)),
        };
        let last = self.until.unwrap_or(applied.last_event);
        let read: Vec<_> = kept.take_while(|&(index, _)| index <= last).take(limits::PAGE_ITEMS).collect();
        self.after = read.get(limits::PAGE_ITEMS - 1).map_or(last, |&(index, _)| index);
        self.unpaid = read.len();
        let wanted =
            read.into_iter().filter(|(_, event)| self.only_lease.is_none() || event.lease == self.only_lease);
        let events = wanted.map(|(index, event)| wire::event_to(index, event)).collect();
        Ok(api::WatchResponse { events, index: self.after })
    }
}
