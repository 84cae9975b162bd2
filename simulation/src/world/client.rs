//! A client that takes one lease after another. The real [`Holder`] says when to renew and to stop.

use std::rc::Rc;

use gpulease::leader::{Answer, Call, Reply};
use gpulease::model::{
    Ask, Caller, FencingToken, Holder, LeaseId, LeaseView, RefusalKind, RequestKey, Role, Span, Time,
};

use super::clock::Clock;
use super::stage::{Event, Stage};
use super::{MS, coordinator};
use crate::admin::{self, Admin, USERS};
use crate::check::Fact;
use crate::witness::parts_of;

/// How long a call may go unanswered before it is sent to another coordinator.
const TIMEOUT: u64 = 120 * MS;
const AFTER_FAILURE: u64 = 20 * MS;
const POLL: u64 = 200 * MS;

#[derive(Clone)]
pub enum Input {
    /// `None` if the coordinator turned the call away.
    Answer(Ticket, Box<Option<Answer>>),
    Timer,
}

#[derive(Clone, Copy)]
pub struct Ticket {
    pub client: usize,
    request: u64,
    is_release: bool,
    /// In real time.
    sent: u64,
}

enum State {
    Idle,
    Asking(Box<Ask>),
    Waiting(LeaseId),
    Holding(Hold),
    Releasing(LeaseId),
}

struct Hold {
    lease: LeaseId,
    token: FencingToken,
    holder: Holder,
    /// Its work takes this long to stop, which is all that it is allowed.
    stop_time: u64,
    /// In real time.
    work_ends: u64,
    /// It works on to its own deadline, and then goes without a word.
    falls_silent: bool,
    heeds_notice: bool,
}

pub struct Client {
    id: usize,
    caller: Caller,
    clock: Clock,
    members: usize,
    target: usize,
    request: u64,
    state: State,
    /// When to call next, in real time.
    next_call: u64,
    is_unanswered: bool,
    timer: u64,
    pub cut_off_until: u64,
}

impl Client {
    pub fn new(id: usize, members: usize, stage: &mut Stage) -> Client {
        stage.after(0..500 * MS, Event::Client(id, Input::Timer));
        Client {
            id,
            caller: Caller::new(admin::user(id % USERS), Role::User),
            clock: Clock::random(&mut stage.rng),
            members,
            target: 0,
            request: 0,
            state: State::Idle,
            next_call: 0,
            is_unanswered: false,
            timer: 0,
            cut_off_until: 0,
        }
    }

    pub fn handle(&mut self, input: Input, stage: &mut Stage) {
        if let Input::Answer(ticket, answer) = input
            && stage.now() >= self.cut_off_until
        {
            self.hear(ticket, *answer, stage);
        }
        self.end_work(stage);
        if stage.now() >= self.next_call {
            self.call(stage);
        }
        let due = match &self.state {
            State::Idle if !stage.is_stormy() => return,
            State::Holding(hold) => self.next_call.min(self.stops_at(hold)),
            _ => self.next_call,
        };
        stage.set_timer(&mut self.timer, due, Event::Client(self.id, Input::Timer));
    }

    /// The client does not hear of it.
    pub fn be_cancelled(&self, coordinator: usize, stage: &mut Stage) {
        if let State::Holding(Hold { lease, .. }) = self.state {
            self.call_as_admin(Call::Release { lease, token: None, force: false }, coordinator, stage);
        }
    }

    /// The answer belongs to no request of the client's, and so changes nothing.
    pub fn call_as_admin(&self, call: Call, coordinator: usize, stage: &mut Stage) {
        let call = Rc::new((Caller::new("admin".into(), Role::Admin), call));
        let ticket = Ticket { client: self.id, request: 0, is_release: true, sent: stage.now() };
        stage.send(Event::Coordinator(coordinator, coordinator::Input::Call(call, ticket)));
    }

    fn stops_at(&self, hold: &Hold) -> u64 {
        let must = self.clock.when(hold.holder.stop_at()) + hold.stop_time;
        if hold.falls_silent { must } else { must.min(hold.work_ends) }
    }

    fn end_work(&mut self, stage: &mut Stage) {
        let State::Holding(hold) = &self.state else { return };
        if stage.now() >= self.stops_at(hold) {
            stage.tell(Fact::Stopped { lease: hold.lease });
            match hold.falls_silent || !hold.heeds_notice && stage.now() < hold.work_ends {
                true => self.rest(stage),
                false => self.release(hold.lease, stage),
            }
        }
    }

    fn rest(&mut self, stage: &mut Stage) {
        (self.state, self.next_call) = (State::Idle, stage.now() + stage.rng.within(1..500 * MS));
    }

    fn release(&mut self, lease: LeaseId, stage: &mut Stage) {
        stage.tell(Fact::AskedToRelease { lease });
        (self.state, self.next_call) = (State::Releasing(lease), stage.now());
    }

    fn call(&mut self, stage: &mut Stage) {
        if matches!(self.state, State::Idle) && stage.is_stormy() {
            self.request = stage.serial();
            let key = Some(RequestKey { id: (0, self.request), fingerprint: 0 });
            let mut request = stage.fleet.request(&mut stage.rng);
            if stage.admin.has_policy {
                (request.queue, request.class) = Admin::choices(self.id % USERS, &mut stage.rng);
            }
            self.state = State::Asking(Box::new(Ask { request, wait: stage.rng.percent(85), key }));
        }
        self.next_call = stage.now() + TIMEOUT;
        let call = match &self.state {
            State::Idle => return,
            State::Asking(ask) => Call::Acquire(Ask::clone(ask)),
            State::Waiting(lease) => Call::Renew { lease: *lease, token: None },
            State::Holding(hold) if stage.now() >= hold.work_ends => return,
            State::Holding(hold) => Call::Renew { lease: hold.lease, token: Some(hold.token) },
            State::Releasing(lease) => Call::Release { lease: *lease, token: None, force: false },
        };
        if std::mem::replace(&mut self.is_unanswered, true) {
            self.target = (self.target + 1) % self.members;
        }
        let is_release = matches!(call, Call::Release { .. });
        let ticket = Ticket { client: self.id, request: self.request, is_release, sent: stage.now() };
        if stage.now() >= self.cut_off_until {
            let call = coordinator::Input::Call(Rc::new((self.caller.clone(), call)), ticket);
            stage.send(Event::Coordinator(self.target, call));
        }
    }

    /// Answers come late and twice, also to requests that are long over.
    fn hear(&mut self, ticket: Ticket, answer: Option<Answer>, stage: &mut Stage) {
        let Ticket { request, sent, is_release, .. } = ticket;
        stage.totals.answers += u64::from(answer.is_some());
        match &answer {
            Some(Ok(Reply::Lease(LeaseView { lease, .. }))) if !is_release => {
                let token = lease.held().map(|grant| grant.token);
                stage.tell(Fact::Acknowledged { request, lease: lease.id, token, sent });
            }
            Some(Err(refusal)) if refusal.kind == RefusalKind::NoRoom => {
                stage.tell(Fact::Refused { request })
            }
            _ => {}
        }
        if request != self.request {
            return;
        }
        self.is_unanswered &= answer.is_none();
        match (answer, &mut self.state) {
            (_, State::Idle) => {}
            (None, State::Holding(hold)) => {
                hold.holder.failed(self.clock.read(stage.now()));
                self.next_call = self.clock.when(hold.holder.renew_at());
            }
            (None, _) => self.next_call = stage.now() + AFTER_FAILURE,
            (Some(_), State::Releasing(_)) if !is_release => {}
            (Some(Ok(Reply::Lease(view))), _) if !is_release => {
                self.renewed(&view, self.clock.read(sent), stage)
            }
            // The worst case: told that its lease is lost, it still works on to its deadline.
            (Some(_), State::Holding(_)) => {}
            (Some(_), _) => self.rest(stage),
        }
    }

    fn renewed(&mut self, view @ LeaseView { lease, .. }: &LeaseView, sent: Time, stage: &mut Stage) {
        let own_time = self.clock.read(stage.now());
        match (view.rely_for().zip(lease.held()), &mut self.state) {
            (None, State::Holding(_)) => {}
            (None, _) if stage.mishap(20) => self.rest(stage),
            (None, _) if stage.mishap(20) => self.release(lease.id, stage),
            (None, _) => (self.state, self.next_call) = (State::Waiting(lease.id), stage.now() + POLL),
            (Some((span, _)), State::Holding(hold)) => {
                hold.holder.renewed(sent, span, own_time);
                self.next_call = self.clock.when(hold.holder.renew_at());
                if lease.notice().is_some() && hold.heeds_notice {
                    hold.work_ends = hold.work_ends.min(stage.now() + stage.rng.within(0..300 * MS));
                }
            }
            (Some((span, grant)), _) => {
                let holder = Holder::new(sent, span);
                if !holder.may_use(own_time) {
                    return self.release(lease.id, stage);
                }
                stage.tell(Fact::Started { lease: lease.id, parts: parts_of(&grant.slices) });
                let Span(term) = lease.request.ttl.min(lease.grace);
                self.next_call = self.clock.when(holder.renew_at());
                self.state = State::Holding(Hold {
                    lease: lease.id,
                    token: grant.token,
                    holder,
                    stop_time: term / 10,
                    work_ends: stage.now() + stage.rng.within(1..3_000 * MS),
                    falls_silent: stage.rng.percent(20),
                    heeds_notice: stage.rng.percent(50),
                });
            }
        }
    }
}
