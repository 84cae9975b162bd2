//! Shares, MIG, upkeep and health, with agents that do just what a test says.

mod black_holes;
mod charges;
mod defaults;
mod free;
mod health;
mod properties;
mod shares;
mod stopping;
mod upkeep;

use std::collections::BTreeMap;
use std::sync::Arc;

use gpulease::input::{Source, parse_policy};
use gpulease::leader::{Answer, Call, Reply};
use gpulease::model::{
    Abilities, Agent, Chores, Ending, EndingKind, Extent, FencingToken, Findings, Host, Instance, Lease,
    LeaseId, Mib, Mig, Node, Order, Policy, Profile, Report, Span, Target, Text, Unit, Verdict,
};
use gpulease::wire::{self, api};

use crate::cluster::{Cluster, caller, lease_in, node};

const DAY: Span = Span::secs(86_400);

struct Machine {
    node: Node,
    agent: Agent,
    findings: Findings,
    idle: Vec<(FencingToken, Span)>,
}

struct Rig {
    cluster: Cluster,
    machines: BTreeMap<String, Machine>,
}

/// GPUs of 12 GiB, with the UUIDs `NAME-0` and so on.
fn machine(name: &str, gpus: usize) -> Node {
    let can = Abilities { mps: true, partition: true, reboot: true, diagnose: Some(true) };
    let mut node =
        Node { host: Some(Host { can, ..Host::at(name.into()) }), ..node(name, &vec!["A100"; gpus]) };
    node.gpus.iter_mut().for_each(|gpu| gpu.kind.memory = Mib(12 << 10));
    node
}

/// The size and legal starts of each profile, as on an A100.
const PROFILES: [(&str, u8, &[u8]); 4] = [
    ("1g.1gb", 1, &[0, 1, 2, 3, 4, 5, 6]),
    ("2g.3gb", 2, &[0, 2, 4]),
    ("3g.6gb", 4, &[0, 4]),
    ("4g.6gb", 4, &[0]),
];

fn instance(name: &str, start: u8) -> Instance {
    let size = PROFILES.iter().find(|it| it.0 == name).unwrap().1;
    let profile = Profile::parse("", name).unwrap();
    Instance { profile, memory: Mib(1_400 * u64::from(size)), extent: Extent { start, size }, uuid: None }
}

fn mig(existing: &[(&str, u8)]) -> Option<Box<Mig>> {
    let made = |&(name, start)| Instance {
        uuid: Some(format!("MIG-{start}").as_str().into()),
        ..instance(name, start)
    };
    let possible =
        PROFILES.iter().flat_map(|(name, _, starts)| starts.iter().map(|&start| instance(name, start)));
    let existing = existing.iter().map(made).collect();
    Some(Box::new(Mig { slices: 8, existing, possible: possible.collect(), busy: Vec::new() }))
}

/// `2` GPUs, a fraction, `4GiB` or a MIG profile; and then any of `priority=1`, `nodes=2` and `node=n`.
fn request(text: &str) -> api::Request {
    let mut request = message!(Request { ttl_ms: Some(DAY.as_millis()) });
    for word in text.split(' ') {
        match (word.split_once('='), word.strip_suffix("GiB"), word.parse()) {
            (Some(("priority", value)), ..) => request.priority = value.parse().unwrap(),
            (Some(("nodes", value)), ..) => request.nodes = value.parse().ok(),
            (Some((_, value)), ..) => request.node = Some(value.into()),
            (_, Some(gib), _) => request.gpu_memory_mib = Some(gib.parse::<u64>().unwrap() << 10),
            (.., Ok(gpus)) => request.gpus = Some(gpus),
            _ => request.mig = Some(word.into()),
        }
    }
    request
}

fn job(text: &str) -> api::SubmitJobRequest {
    api::SubmitJobRequest::new(request(text), ["work"])
}

fn gpu(uuid: &str) -> Unit {
    Unit::Gpu(uuid.into())
}

fn one(id: LeaseId) -> Target {
    Target { id, with_array: false }
}

fn because(reason: &str) -> Order {
    Order { reason: Some(reason.into()), ..Order::default() }
}

impl Rig {
    fn new(nodes: impl IntoIterator<Item = Node>, policy: &str) -> Rig {
        let mut rig = Rig { cluster: Cluster::new(), machines: BTreeMap::new() };
        rig.apply_policy(policy);
        for node in nodes {
            let (name, agent) = (node.name.to_string(), Agent { id: 1, run: 1, ttl: DAY, boot: Some(1) });
            rig.machines.insert(
                name.clone(),
                Machine { node, agent, findings: Findings::default(), idle: Vec::new() },
            );
            rig.report(&name);
            rig.report(&name);
        }
        rig
    }

    fn apply_policy(&mut self, text: &str) {
        let policy = parse_policy(&Source { path: "policy".into(), text: text.into() }).unwrap();
        // These tests preempt by priority, as any user.
        let policy = Policy { priority_over_others: Some(true), ..wire::policy_from(&policy).unwrap() };
        self.admin(Call::SetPolicy(Box::new(policy)));
    }

    fn admin(&mut self, call: Call) {
        self.cluster.call("admin", call).unwrap();
    }

    fn on(&mut self, name: &str) -> &mut Machine {
        self.machines.get_mut(name).unwrap()
    }

    fn report(&mut self, name: &str) -> Chores {
        self.report_with(name, Vec::new())
    }

    /// An Xid is sent once.
    fn report_with(&mut self, name: &str, ended: Vec<(FencingToken, u64, Ending)>) -> Chores {
        let stamp =
            self.cluster.replica.node(name).and_then(|it| it.session.as_ref()).map_or(0, |it| it.stamp);
        let Machine { node, agent, findings, idle } = self.on(name);
        let (node, found, idle) = (Some(node.clone()), Some(findings.clone()), idle.clone());
        let report = Report { node, findings: found, idle, ended, ..Report::of(name.into(), *agent, stamp) };
        findings.xids.clear();
        match self.cluster.call("admin", Call::Report(Box::new(report))) {
            Ok(Reply::Heard(heard)) => heard.chores,
            other => panic!("{other:?}"),
        }
    }

    /// Does the treatments that are asked for, and says so. Returns whether one was a reset.
    fn treat(&mut self, name: &str, failure: Option<&str>) -> bool {
        let asked = self.report(name).treatments;
        self.on(name).findings.treated = asked.iter().map(|it| (it.0, failure.map(Text::from))).collect();
        self.report(name);
        asked.iter().any(|it| it.2)
    }

    fn try_submit(&mut self, user: &str, job: &api::SubmitJobRequest) -> Answer {
        self.cluster.call(user, Call::Submit(Box::new(wire::job_from(&caller(user), job).unwrap())))
    }

    fn submit(&mut self, user: &str, text: &str) -> LeaseId {
        lease_in(self.try_submit(user, &job(text))).lease.id
    }

    fn acquire(&mut self, text: &str) -> Answer {
        self.cluster.call("ada", crate::cluster::acquire(wire::request_from(&request(text)).unwrap()))
    }

    fn lease(&self, id: LeaseId) -> Arc<Lease> {
        self.cluster.replica.lease(id).unwrap().clone()
    }

    fn reason(&self, id: LeaseId) -> String {
        gpulease::schedule::view(&self.cluster.replica, &self.lease(id))
            .reason
            .map(|reason| reason.to_string())
            .unwrap_or_default()
    }

    /// The UUIDs of what it holds, each with `@START` if it is an instance.
    fn place(&self, id: LeaseId) -> String {
        let lease = self.lease(id);
        let parts = lease.held().into_iter().flat_map(|grant| &grant.slices).flat_map(|slice| &slice.gpus);
        let start = |it: &Instance| format!("@{}", it.extent.start);
        let parts =
            parts.map(|part| format!("{}{}", part.uuid, part.instance().map(start).unwrap_or_default()));
        parts.collect::<Vec<_>>().join(" ")
    }

    fn end_on(&mut self, id: LeaseId, name: &str, kind: EndingKind, was_noticed: bool) {
        let token = self.lease(id).token_on(&name.into()).expect("it is at work there");
        self.report_with(
            name,
            vec![(
                token,
                0,
                Ending { kind, code: None, message: None, was_noticed, ran: None, used: None, killed: None },
            )],
        );
    }

    /// On all its nodes. It has heard its notice if it had one before the first.
    fn end(&mut self, id: LeaseId, kind: EndingKind) {
        let lease = self.lease(id);
        for slice in lease.slices().iter().filter(|slice| lease.token_on(&slice.node).is_some()) {
            self.end_on(id, &slice.node, kind, lease.notice().is_some());
        }
    }

    fn verdict(&self, unit: &Unit) -> Option<Verdict> {
        self.cluster.replica.marks(unit)?.health.verdict.clone()
    }

    fn pass(&mut self, seconds: u64) {
        self.cluster.advance_to(self.cluster.now + Span::secs(seconds));
    }

    fn events(&self, kind: &str) -> Vec<String> {
        let events = self.cluster.commits.iter().flat_map(|commit| &commit.effects.events);
        events
            .map(|event| wire::event_to(0, event))
            .filter(|it| it.kind == kind)
            .map(|it| it.detail)
            .collect()
    }
}
