//! Random calls, time and changes of leader, judged by the naive model.
//!
//! The seed is fixed. `PROPTEST_CASES=20000` searches further.

use std::collections::BTreeMap;

use gpulease::leader::{Answer, Call};
use gpulease::model::{
    Ask, GpuNeed, Mib, MilliCpus, Policy, Ppm, Refusal, RefusalKind, Request, RequestKey, Shape, Sharing,
    Span, State,
};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use proptest::{collection, option};

use crate::cluster::{Cluster, import, lease_in, node, request};
use crate::naive::{Model, Phase};

const USERS: [&str; 3] = ["ada", "bob", "eve"];
const NODES: [&str; 4] = ["n0", "n1", "n2", "n3"];
const MODELS: [&str; 2] = ["T4", "A10"];

#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant)]
enum Step {
    Acquire {
        user: &'static str,
        request: Request,
        wait: bool,
    },
    /// Sends an earlier acquire again, or another request under its id.
    Retry {
        which: Index,
        changed: bool,
    },
    Renew(Index),
    Release {
        which: Index,
        by_admin: bool,
    },
    Advance(Span),
    KillLeader(Span),
    PutNode(&'static str, Vec<&'static str>),
    SetPolicy {
        max_share: Ppm,
        spread: bool,
    },
}

fn spans() -> impl Strategy<Value = Span> {
    (1..12u64).prop_map(|halves| Span::millis(500 * halves))
}

fn shapes() -> impl Strategy<Value = Shape> {
    let gpus = prop_oneof![
        6 => select(&[1, 1, 1, 2, 2, 3, 4][..]).prop_map(GpuNeed::Whole),
        2 => (1..4u64).prop_map(|quarters| GpuNeed::Fraction(Ppm(250_000 * quarters))),
        2 => select(&[3, 6, 9, 12][..]).prop_map(|mib| GpuNeed::Memory(Mib(mib))),
        1 => Just(GpuNeed::None),
    ];
    let (nodes, cpus) = (select(&[1, 1, 1, 2, 2, 3][..]), select(&[1, 1, 2, 5][..]));
    let (model, node) =
        (option::weighted(0.2, select(&MODELS[..])), option::weighted(0.2, select(&NODES[..])));
    (gpus, nodes, cpus, select(&[0, 0, 300, 600][..]), model, node).prop_map(
        |(gpus, nodes, cpus, mib, model, node)| Shape {
            nodes: if node.is_some() { 1 } else { nodes },
            gpus,
            cpus: MilliCpus(cpus * 1_000),
            memory: Mib(mib),
            models: model.into_iter().map(Into::into).collect(),
            node: node.map(Into::into),
            ..Shape::default()
        },
    )
}

fn requests() -> impl Strategy<Value = Request> {
    let terms = (spans(), spans(), option::weighted(0.1, spans()));
    (shapes(), 0..5u32, prop::bool::weighted(0.15), terms).prop_map(|(shape, priority, spread, terms)| {
        let (ttl, grace, time_limit) = (Span(terms.0.0 * 4), Some(terms.1), terms.2);
        Request { shape, spread, ttl, grace, time_limit, ..request(1, priority) }
    })
}

fn gpus() -> impl Strategy<Value = Vec<&'static str>> {
    collection::vec(select(&["T4", "T4", "A10"][..]), 1..5)
}

fn steps() -> impl Strategy<Value = Step> {
    let shares = select(&[250_000, 500_000, 1_000_000][..]).prop_map(Ppm);
    prop_oneof![
        16 => (select(&USERS[..]), requests(), prop::bool::weighted(0.9))
            .prop_map(|(user, request, wait)| Step::Acquire { user, request, wait }),
        2 => (any::<Index>(), prop::bool::weighted(0.2)).prop_map(|(which, changed)| Step::Retry { which, changed }),
        2 => any::<Index>().prop_map(Step::Renew),
        5 => (any::<Index>(), prop::bool::weighted(0.2)).prop_map(|(which, by_admin)| Step::Release { which, by_admin }),
        4 => (1..2_000u64).prop_map(|ms| Step::Advance(Span::millis(ms))),
        1 => spans().prop_map(Step::KillLeader),
        1 => (select(&NODES[..]), gpus()).prop_map(|(name, gpus)| Step::PutNode(name, gpus)),
        1 => (shares, prop::bool::weighted(0.2)).prop_map(|(max_share, spread)| Step::SetPolicy { max_share, spread }),
    ]
}

struct Trial {
    cluster: Cluster,
    model: Model,
    /// Each acquire, and the lease or the refusal that it got.
    asked: Vec<(&'static str, Ask, Result<u64, Refusal>)>,
}

impl Trial {
    fn call(&mut self, user: &str, call: Call) -> Answer {
        let answer = self.cluster.call(user, call);
        self.compare();
        answer
    }

    fn take(&mut self, step: Step) {
        let pick = |which: Index| self.model.leases.get(which.index(self.model.leases.len().max(1))).cloned();
        match step {
            Step::Acquire { user, request, wait } => self.acquire(user, request, wait),
            Step::Retry { which, changed } if !self.asked.is_empty() => self.retry(which, changed),
            Step::Retry { .. } => {}
            Step::Renew(which) => {
                let Some(lease) = pick(which) else { return };
                let answer = self.call(&lease.user, Call::Renew { lease: lease.id, token: lease.token });
                let expected = (lease.phase != Phase::Ended).then_some(self.model.now + lease.request.ttl.0);
                assert_eq!(
                    answer.is_ok().then(|| self.model.leases[lease.id as usize - 1].expires),
                    expected
                );
            }
            Step::Release { which, by_admin } => {
                let Some(lease) = pick(which) else { return };
                let release = Call::Release { lease: lease.id, token: None, force: false };
                let after = lease_in(self.call(if by_admin { "admin" } else { &lease.user }, release)).lease;
                assert!(after.outcome().is_some() || (by_admin && after.notice().is_some()));
            }
            Step::Advance(span) => self.cluster.advance_to(self.cluster.now + span),
            Step::KillLeader(outage) => self.cluster.replace_leader(outage),
            Step::PutNode(name, gpus) => _ = self.call("admin", import(vec![node(name, &gpus)])),
            Step::SetPolicy { max_share, spread } => {
                // The model orders by priority and age. It knows nothing of fair share, or of room that
                // is kept idle, which `sharing` tests.
                let sharing = Sharing {
                    fair_share: Some(false),
                    favor_short: false,
                    gather_depth: 0,
                    cpus_per_gpu: Some(MilliCpus(0)),
                    ..Sharing::default()
                };
                let policy = Policy {
                    max_share,
                    spread,
                    sharing,
                    priority_over_others: Some(true),
                    ..Policy::default()
                };
                self.call("admin", Call::SetPolicy(Box::new(policy))).unwrap();
            }
        }
        self.compare();
    }

    fn acquire(&mut self, user: &'static str, request: Request, wait: bool) {
        let newcomer = self.model.newcomer(user, &request);
        let (grantable, possible) = (self.model.is_grantable(&newcomer), self.model.is_possible(&newcomer));
        let ask =
            Ask { request, wait, key: Some(RequestKey { id: (0, self.asked.len() as u64), fingerprint: 0 }) };
        let answer = self.call(user, Call::Acquire(ask.clone()));
        let answer = answer.map(|reply| lease_in(Ok(reply)).lease);
        match &answer {
            Ok(lease) => assert!(possible && (wait || grantable) && (lease.is_running() || !grantable)),
            Err(refusal) if refusal.kind == RefusalKind::NoRoom => assert!(possible && !wait && !grantable),
            Err(refusal) => assert!(!possible || (!grantable && refusal.message.contains("max_share"))),
        }
        self.asked.push((user, ask, answer.map(|lease| lease.id)));
    }

    fn retry(&mut self, which: Index, changed: bool) {
        let (user, mut ask, first) = which.get(&self.asked).clone();
        ask.key = ask.key.map(|key| RequestKey { fingerprint: changed.into(), ..key });
        let leases = self.model.leases.len();
        let answer = self.call(user, Call::Acquire(ask)).map(|reply| lease_in(Ok(reply)).lease.id);
        assert_eq!(self.model.leases.len(), leases, "a retry made a second lease");
        match first {
            _ if changed => assert_eq!(answer.unwrap_err().kind, RefusalKind::Conflict),
            Ok(id) if self.model.leases[id as usize - 1].phase == Phase::Ended => {
                assert_eq!(answer.unwrap_err().kind, RefusalKind::Lost);
            }
            first => assert_eq!(answer, first),
        }
    }

    fn compare(&mut self) {
        if self.cluster.commits.is_empty() {
            return;
        }
        self.cluster.commits.drain(..).for_each(|commit| self.model.follow(&commit.batch));
        self.model.check_quiet();
        let actual = self.cluster.replica.leases(0, true).map(|lease| {
            let phase = match &lease.state {
                State::Queued { claim: None, .. } => Phase::Waiting,
                State::Queued { claim: Some(claim), .. } => Phase::Claiming { due: claim.due.0 },
                State::Running { grant, .. } => Phase::Running { since: grant.at.0 },
                State::Stopping { notice, .. } => Phase::Stopping { evict_at: notice.evict_at.0 },
                State::Ended { .. } => Phase::Ended,
            };
            (lease.id, (phase, lease.last_grant().map(|grant| grant.token), lease.expires().map(|at| at.0)))
        });
        let expected = self.model.leases.iter().map(|lease| {
            (lease.id, (lease.phase, lease.token, (lease.phase != Phase::Ended).then_some(lease.expires)))
        });
        assert_eq!(actual.collect::<BTreeMap<_, _>>(), expected.collect());
    }
}

pub fn config(cases: u32) -> ProptestConfig {
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |cases| cases.parse().unwrap());
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(config(200))]

    #[test]
    fn the_leader_and_the_ledger_agree_with_the_naive_model(
        fleet in collection::vec(gpus(), 2..4),
        steps in collection::vec(steps(), 1..60),
    ) {
        let mut trial = Trial { cluster: Cluster::new(), model: Model::default(), asked: Vec::new() };
        let fleet = NODES.into_iter().zip(fleet).map(|(name, gpus)| Step::PutNode(name, gpus));
        fleet.chain([Step::SetPolicy { max_share: Ppm::WHOLE, spread: false }]).chain(steps).for_each(|step| trial.take(step));
    }
}
