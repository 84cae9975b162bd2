//! A pass ranks and skips whole groups of different requests, and decides as if it had tried each.

use gpulease::leader::Call;
use gpulease::model::{
    Agent, Command, Ending, EndingKind, Host, Lease, LeaseId, Mib, MilliCpus, Node, Report, Request, Span,
};
use gpulease::wire::{self, api};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::case::policy;
use crate::cluster::{Cluster, acquire, caller, import, node, request};
use crate::properties::config;

const DAY: Span = Span::secs(86_400);
const POLICIES: [&str; 6] = [
    "",
    "favor_short = false",
    "priority_over_others = true\nmin_run = 1",
    "ageing = 1\nlend_gathered = true",
    "[queues.a]\nmembers = ['a']\nlimit = 5",
    "[queues.a]\nmembers = ['a']\nguarantee = 4\n[queues.b]\nmembers = ['b']\nguarantee = 2",
];

#[derive(Clone, Debug)]
enum Step {
    Submit(&'static str, Box<api::SubmitJobRequest>),
    /// One of the jobs that run.
    End(usize),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let amounts = (select(&[0, 1, 1, 1, 1, 2, 2, 4][..]), 1..=3u64, 1..400u64);
    // With these limits and past jobs of seconds, some jobs count as short and some do not.
    let limit =
        prop_oneof![1 => Just(None), 2 => (1..4u64).prop_map(Some), 4 => (1..2_000u64).prop_map(Some)];
    let work = (select(&["a", "a", "b"][..]), select(&["x", "y"][..]), 0..50u32, 0..12u32);
    let submit = (amounts, limit, work).prop_map(|((gpus, cpus, mib), minutes, (user, name, seed, rank))| {
        let mut request = api::Request::default().with_gpus(gpus.into()).with_name(name).with_ttl(DAY.into());
        (request.cpu_milli, request.memory_mib) = (Some(cpus * 1_000), Some(mib));
        (request.priority, request.time_limit_ms) = (u32::from(rank == 0), minutes.map(|it| it * 60_000));
        request.class = (rank == 1).then(|| "best-effort".into());
        Step::Submit(user, Box::new(api::SubmitJobRequest::new(request, ["work", &seed.to_string()])))
    });
    vec(prop_oneof![3 => submit, 1 => (0..64usize).prop_map(Step::End)], 50..70)
}

impl Cluster {
    fn report_for_a_day(&self, name: &str) -> Report {
        Report { agent: Agent { id: 1, run: 1, ttl: DAY, boot: None }, ..self.report_of(name) }
    }

    fn succeed(&mut self, lease: &Lease) {
        let (kind, grant) = (EndingKind::Succeeded, lease.held().unwrap());
        let ending = Ending::of(kind);
        self.hear(Report {
            ended: vec![(grant.token, 0, ending)],
            ..self.report_for_a_day(&grant.slices[0].node)
        });
    }
}

/// The commands of the whole run. With `uses_groups`, an audit after each end checks every group's position,
/// and every reason to skip a group, against each of the group's jobs.
fn run(policy_text: &str, steps: &[Step], uses_groups: bool) -> Vec<Command> {
    let mut cluster = Cluster::new();
    cluster.audits = false;
    cluster.leader.planner().use_groups_above(if uses_groups { 0 } else { usize::MAX });
    cluster.call("admin", Call::SetPolicy(Box::new(policy(policy_text)))).unwrap();
    for name in ["m", "n"] {
        let node = Node { host: Some(Host::at(name.into())), ..node(name, &["T4"; 4]) };
        cluster.hear(Report { node: Some(node), ..cluster.report_for_a_day(name) });
        cluster.hear(cluster.report_for_a_day(name));
    }
    for step in steps {
        match step {
            Step::Submit(user, job) => {
                let job = wire::job_from(&caller(user), job).unwrap();
                cluster.call(user, Call::Submit(Box::new(job))).unwrap();
            }
            Step::End(choice) => {
                cluster.pass(Span::millis(700));
                let running: Vec<_> = cluster.replica.all_holders().cloned().collect();
                running
                    .get(choice % running.len().max(1))
                    .into_iter()
                    .for_each(|lease| cluster.succeed(lease));
                if uses_groups {
                    cluster.leader.planner().audit().unwrap();
                }
            }
        }
    }
    cluster.commits.into_iter().flat_map(|commit| commit.batch.commands).collect()
}

proptest! {
    #![proptest_config(config(24))]

    /// Two things are left out, in which a walk of every line is the less exact. It remembers fewer of the jobs that
    /// could get a backfill reservation, and offers what a preemption leaves over only to the jobs that it has yet to reach.
    #[test]
    fn groups_give_the_decisions_of_a_walk_of_every_line(steps in steps(), policy in select(&POLICIES[..])) {
        let policy = format!("gather_depth = 0\n{policy}");
        let [by_groups, by_lines] = [true, false].map(|uses_groups| {
            let takes_leftovers = |it: &Command| matches!(it, Command::Claim { victims, .. } if victims.is_empty());
            run(&policy, &steps, uses_groups).into_iter().take_while(|it| !takes_leftovers(it)).collect::<Vec<_>>()
        });
        prop_assert_eq!(by_groups, by_lines);
    }

    #[test]
    fn no_group_is_skipped_that_has_a_job_which_may_backfill(steps in steps(), policy in select(&POLICIES[..])) {
        let commands = run(policy, &steps, true);
        prop_assert!(commands.iter().any(|command| matches!(command, Command::Grant { .. })), "nothing ran");
    }
}

/// One node of four GPUs, which leases 1 to 4 hold, and `count` pending leases for `gpus` that differ in memory.
fn sweep(gpus: u32, count: u64) -> Cluster {
    let mut cluster = Cluster::new();
    cluster.audits = false;
    cluster.call("admin", import(vec![Node { memory: Mib(10_000), ..node("n", &["T4"; 4]) }])).unwrap();
    let with_memory = |gpus, mib| {
        let mut request = request(gpus, 0);
        (request.shape.cpus, request.shape.memory) = (MilliCpus(1_000), Mib(mib));
        acquire(request)
    };
    cluster.call_together("admin", vec![with_memory(1, 2_500); 4]);
    cluster.call_together("ada", (0..count).map(|n| with_memory(gpus, 2_500 + count - 1 - n)).collect());
    cluster
}

fn release(cluster: &mut Cluster, lease: LeaseId) {
    cluster.call("admin", Call::Release { lease, token: None, force: false }).unwrap();
}

#[test]
fn the_one_request_of_thousands_that_fits_is_found_without_trying_the_others() {
    let mut cluster = sweep(1, 3_000);
    cluster.call("admin", Call::SetPolicy(Box::new(policy("gather_depth = 0")))).unwrap();
    let before = cluster.leader.planner().probes();
    release(&mut cluster, 1);
    assert!(cluster.is_running(4 + 3_000));
    let probes = cluster.leader.planner().probes() - before;
    assert!(probes < 100, "{probes}");
}

#[test]
fn the_first_of_a_skipped_group_gets_a_backfill_reservation_before_a_newcomer_can_pass() {
    let mut cluster = sweep(4, 300);
    release(&mut cluster, 1);
    cluster.call("ada", acquire(Request { nice: Some(1), ..request(1, 0) })).unwrap();
    assert!(cluster.replica.lease(5).unwrap().backfill_reservation().is_some());
    assert!(!cluster.is_running(305));
    (2..=4).for_each(|lease| release(&mut cluster, lease));
    assert!(cluster.is_running(5));
}
