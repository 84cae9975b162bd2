//! A leader and one replica, joined by a log that commits at once.

use gpulease::leader::{Answer, Call, Leader, Reply};
use gpulease::ledger::{Effects, Ledger};
use gpulease::model::{
    Ask, Batch, Caller, FORMAT, Gpu, GpuKind, GpuNeed, LeaseView, Mib, MilliCpus, Node, Priority, Proposal,
    Request, Role, SecretHash, Shape, Span, Time,
};
use gpulease::schedule::Standby;

pub const FOUNDER: SecretHash = SecretHash([7; 32]);
/// More batches than this at one instant mean that the scheduler is going round in circles.
const MAX_BATCHES: usize = 1_000;

pub struct Cluster {
    pub leader: Leader<usize>,
    pub replica: Ledger,
    /// It follows every third batch, and the next leader starts from it.
    standby: Standby,
    /// Real time, which is also every leader's clock.
    pub now: Time,
    /// What has committed, for the test to drain.
    pub commits: Vec<Commit>,
    /// An audit costs as much as the ledger is large, so tests of scale turn it off.
    pub audits: bool,
    /// The wall clock at time zero. Without it, the wall clock stands at zero.
    pub began_unix_ms: Option<u64>,
}

pub struct Commit {
    pub at: Time,
    pub batch: Batch,
    pub effects: Effects,
    pub ledger: Ledger,
}

impl Cluster {
    pub fn new() -> Cluster {
        Cluster::in_format(FORMAT)
    }

    pub fn in_format(format: u8) -> Cluster {
        let (replica, now) = (Ledger::default(), Time(0));
        let leader = Leader::new(replica.clone(), now);
        let mut cluster = Cluster {
            leader,
            replica,
            standby: Standby::default(),
            now,
            commits: Vec::new(),
            audits: true,
            began_unix_ms: None,
        };
        cluster.replace_leader(Span(0));
        cluster.call("admin", Call::Upgrade(format)).unwrap();
        cluster
    }

    /// The next leader starts from a snapshot, after `outage` without one.
    pub fn replace_leader(&mut self, outage: Span) {
        self.now = self.now + outage;
        self.replica = through_image(&self.replica);
        self.apply(&Proposal::Open { founder: FOUNDER, unix_ms: self.unix_ms() });
        self.leader = Leader::from_standby(std::mem::take(&mut self.standby), self.replica.clone(), self.now);
        if self.audits {
            self.leader.planner().audit().unwrap();
        }
        self.settle();
    }

    fn unix_ms(&self) -> u64 {
        self.began_unix_ms.map_or(0, |began| began + Span(self.now.0).as_millis())
    }

    pub fn call(&mut self, user: &str, call: Call) -> Answer {
        self.call_together(user, vec![call]).remove(0)
    }

    /// The calls reach the leader at the same instant.
    pub fn call_together(&mut self, user: &str, calls: Vec<Call>) -> Vec<Answer> {
        let expected = calls.len();
        for (ticket, call) in calls.into_iter().enumerate() {
            self.leader.submit(caller(user), call, ticket);
        }
        let mut answers = self.settle();
        assert_eq!(answers.len(), expected, "every call gets one answer");
        answers.sort_by_key(|(ticket, _)| *ticket);
        answers.into_iter().map(|(_, answer)| answer).collect()
    }

    pub fn advance_to(&mut self, end: Time) {
        while let Some(due) = self.leader.wake_at().filter(|&due| due <= end) {
            self.now = self.now.max(due);
            self.settle();
        }
        self.now = end;
    }

    /// Commits batches until the leader has no more.
    fn settle(&mut self) -> Vec<(usize, Answer)> {
        let mut answers = Vec::new();
        let unix_ms = self.unix_ms();
        for _ in 0..MAX_BATCHES {
            let Some(batch) = self.leader.step(self.now, unix_ms) else { return answers };
            assert_eq!(self.leader.take_mistakes(), []);
            let effects = self.apply(&Proposal::Batch(batch.clone()));
            if self.audits && !batch.commands.is_empty() {
                self.leader.planner().audit().unwrap();
                assert_eq!(self.leader.planner().ledger(), &through_image(&self.replica));
            }
            if self.audits && batch.sequence.is_multiple_of(3) {
                self.standby.follow(self.replica.clone());
            }
            answers.extend(self.leader.committed());
            self.commits.push(Commit { at: self.now, batch, effects, ledger: self.replica.clone() });
        }
        panic!("the leader does not go quiet");
    }

    fn apply(&mut self, proposal: &Proposal) -> Effects {
        let proposal = minicbor::decode(&minicbor::to_vec(proposal).unwrap()).unwrap();
        let mut effects = Effects::default();
        self.replica.apply(&proposal, &mut effects).unwrap();
        effects
    }
}

pub fn through_image(ledger: &Ledger) -> Ledger {
    Ledger::restore(minicbor::decode(&minicbor::to_vec(ledger.image()).unwrap()).unwrap()).unwrap()
}

/// Only `admin` is one.
pub fn caller(user: &str) -> Caller {
    Caller::new(user.into(), if user == "admin" { Role::Admin } else { Role::User })
}

/// A node with 8 CPUs and one GPU of 12 MiB for each of `models`.
pub fn node(name: &str, models: &[&str]) -> Node {
    let gpu = |(index, model): (u32, &&str)| {
        let kind = GpuKind { model: (*model).into(), memory: Mib(12), capability: None };
        Gpu::new(format!("{name}-{index}").as_str().into(), index, kind)
    };
    let gpus = (0..).zip(models).map(gpu).collect();
    Node {
        name: name.into(),
        cpus: MilliCpus(8_000),
        memory: Mib(1_024),
        gpus,
        simulated: true,
        host: None,
        labels: Default::default(),
    }
}

pub fn request(gpus: u32, priority: Priority) -> Request {
    Request {
        shape: Shape { nodes: 1, gpus: GpuNeed::Whole(gpus), ..Shape::default() },
        priority,
        ttl: Span::secs(60),
        ..Request::default()
    }
}

pub fn acquire(request: Request) -> Call {
    Call::Acquire(Ask { request, wait: true, key: None })
}

pub fn import(nodes: Vec<Node>) -> Call {
    Call::ImportNodes { nodes, dry_run: false }
}

#[track_caller]
pub fn lease_in(answer: Answer) -> LeaseView {
    match answer {
        Ok(Reply::Lease(view)) => view,
        other => panic!("expected a lease, not {other:?}"),
    }
}
