//! The run times that the ledger keeps, and the default policy that comes with them.

use gpulease::leader::Call;
use gpulease::model::{EndingKind, JobTraits, PastRuns, Policy, RELEASED_FORMAT, Sharing, Span, limits};

use super::{HOUR, fleet, timed};
use crate::cluster::{Cluster, request};

#[test]
fn a_new_leader_estimates_from_the_jobs_that_ended_under_the_last() {
    let mut cluster = fleet(1, 1);
    let first = cluster.add("ada", &timed(1.0, HOUR));
    cluster.run_for(Span::secs(2));
    cluster.end(first, EndingKind::Succeeded);
    cluster.replace_leader(Span(0));

    cluster.add("ada", &timed(1.0, HOUR));
    let next = cluster.add("bob", &timed(1.0, HOUR));
    assert_eq!(cluster.leader.planner().estimate(next), Some(Span::secs(2)));
}

#[test]
fn nothing_is_learned_and_the_old_defaults_hold_until_the_format_has_risen() {
    let mut cluster = Cluster::in_format(RELEASED_FORMAT);
    cluster.join("n1", 1);
    let id = cluster.add("ada", &timed(1.0, HOUR));
    cluster.end(id, EndingKind::Succeeded);
    assert_eq!(cluster.replica.past_runs(&"ada".into()), None);
    assert_eq!(cluster.replica.policy(), &Policy::before_predictions());

    cluster.call("admin", Call::Upgrade(6)).unwrap();
    assert_eq!(cluster.replica.policy(), &Policy::default());
}

#[test]
fn a_policy_that_an_admin_has_set_outlasts_the_upgrade() {
    let mut cluster = Cluster::in_format(RELEASED_FORMAT);
    let policy =
        Policy { sharing: Sharing { gather_depth: 7, ..Sharing::before_predictions() }, ..Policy::default() };
    cluster.call("admin", Call::SetPolicy(Box::new(policy.clone()))).unwrap();
    cluster.call("admin", Call::Upgrade(6)).unwrap();
    assert_eq!(cluster.replica.policy(), &policy);
}

#[test]
fn a_users_records_are_bounded_and_an_array_pushes_out_at_most_half() {
    let (mut past, traits) = (PastRuns::default(), JobTraits::of(&request(1, 0), None));
    (0..200).for_each(|n| past.add(JobTraits { name: n, ..traits }, Span(n.into()), 0));
    (1_000..2_000).for_each(|n| past.add(traits, Span(n), 0));
    let times: Vec<_> = past.runs().iter().map(|run| run.time.0).collect();
    assert_eq!(times, (168..200).chain(1_968..2_000).collect::<Vec<_>>());
    assert!(past.runs().iter().map(|run| usize::from(run.newer)).eq((0..limits::PAST_RUNS).rev()));
}
