//! One run: coordinators, clients and faults, moved on by a queue of events.

mod client;
mod clock;
mod coordinator;
mod faults;
mod log;
mod replica;
mod stage;
mod workload;

use std::hash::Hasher;
use std::panic::{AssertUnwindSafe, catch_unwind};

use gpulease::leader::Call;

use client::Client;
use coordinator::Coordinator;
use log::Log;
use stage::{Event, Stage};

use crate::Totals;
use crate::check::{Fact, Findings};

const MS: u64 = 1_000;
/// Until then there are faults and new requests. After it, the clients finish what they have.
const STORM_ENDS: u64 = 30_000 * MS;
const TIME_LIMIT: u64 = STORM_ENDS + 60_000 * MS;

#[derive(Debug, PartialEq)]
pub struct Run {
    pub findings: Findings,
    pub totals: Totals,
    /// Of every fact and its time.
    pub trace_hash: u64,
}

/// With `trace`, prints every fact and fault.
pub fn simulate(seed: u64, trace: bool) -> Run {
    let mut world = World::new(Stage::new(seed, trace));
    if let Err(panic) = catch_unwind(AssertUnwindSafe(|| world.run())) {
        let message =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        world.stage.alarm("panic", message.unwrap_or_default().into());
    }
    let Stage { checkers, totals, trace_hash, .. } = world.stage;
    Run { findings: checkers.findings, totals, trace_hash: trace_hash.finish() }
}

struct World {
    stage: Stage,
    log: Log,
    coordinators: Vec<Coordinator>,
    clients: Vec<Client>,
    /// The coordinator that won the last election, and its term.
    elected: (usize, u64),
}

impl World {
    fn new(mut stage: Stage) -> World {
        stage.tell(Fact::Fleet(stage.fleet.parts()));
        let log = Log::new(&mut stage);
        let members = stage.rng.pick(&[3, 3, 3, 5]);
        let coordinators = (0..members).map(|id| Coordinator::new(id, &mut stage.rng)).collect();
        let clients =
            (0..stage.rng.within(3..8)).map(|id| Client::new(id as usize, members, &mut stage)).collect();
        stage.after(0..1, Event::Election { forced: true });
        stage.after(0..1_000 * MS, Event::Fault { is_ambush: false });
        stage.after(0..1_000 * MS, Event::Admin);
        World { stage, log, coordinators, clients, elected: (0, 0) }
    }

    fn run(&mut self) {
        let mut is_quiet = true;
        while let Some((at, event)) = self.stage.next_event() {
            // Faults wear off between events, so time is steady only if it is at both ends.
            let is_steady = self.is_steady(self.stage.now()) && self.is_steady(at);
            self.stage.move_to(at, is_steady);
            if at > TIME_LIMIT {
                is_quiet = false;
                break;
            }
            self.handle(event);
        }
        self.stage.tell(Fact::Finished { is_quiet });
        self.log.finish(&mut self.stage);
        for coordinator in &mut self.coordinators {
            coordinator.audit(&mut self.stage);
            coordinator.replica.finish(&self.log, &mut self.stage);
        }
    }

    fn handle(&mut self, event: Event) {
        let stage = &mut self.stage;
        match event {
            Event::Coordinator(id, input) => self.coordinators[id].handle(input, &self.log, stage),
            Event::Client(id, input) => self.clients[id].handle(input, stage),
            Event::Append(entry) => self.append(entry),
            Event::Election { forced } => self.hold_election(forced),
            Event::Fault { is_ambush } => self.inject_fault(is_ambush),
            Event::Admin => self.administer(),
        }
    }

    fn administer(&mut self) {
        let (now, stage) = (self.stage.now(), &mut self.stage);
        let (fact, policy) = stage.admin.act(now, self.log.ledger(), &mut stage.rng);
        fact.into_iter().for_each(|fact| stage.tell(fact));
        if let Some(policy) = policy {
            self.clients[0].call_as_admin(Call::SetPolicy(Box::new(policy)), self.elected.0, stage);
        }
        let is_stormy = stage.is_stormy();
        let calls = stage.operator.as_mut().map(|it| it.act(is_stormy, self.log.ledger(), &mut stage.rng));
        calls
            .into_iter()
            .flatten()
            .for_each(|call| self.clients[0].call_as_admin(call, self.elected.0, stage));
        if now + 1_000 * MS < TIME_LIMIT {
            stage.at(now + 1_000 * MS, Event::Admin);
        }
    }

    /// From when the coordinator can be heard by a quorum, as things stand.
    fn quorum_at(&self, id: usize) -> u64 {
        let times = || self.coordinators.iter().map(Coordinator::reachable_at);
        let is_enough =
            |time: &u64| times().filter(|other| other <= time).count() > self.coordinators.len() / 2;
        let own = self.coordinators[id].reachable_at();
        if is_enough(&own) { own } else { times().filter(is_enough).min().unwrap_or(own) }
    }

    fn is_steady(&self, at: u64) -> bool {
        let id = self.elected.0;
        self.coordinators[id].commits_promptly(self.log.epoch(), at) && self.quorum_at(id) <= at
    }
}
