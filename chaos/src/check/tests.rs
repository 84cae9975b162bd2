//! One correct history, and for each checker some small damage that it must notice.

use std::time::Duration;

use super::model::Pool;
use super::{Counts, Demands, judge};
use crate::history::*;

const DEMANDS: Demands = Demands {
    at_least: Counts {
        grants: 2,
        preemptions: 1,
        expiries: 1,
        elections: 1,
        gathers: 0,
        reclaims: 0,
        offlines: 0,
        offline_elections: 0,
        contests: 0,
    },
    patience: Duration::from_secs(60),
};

/// A request for the whole of pool 0.
fn lease(id: LeaseId, phase: Phase) -> Lease {
    let want = Want { nodes: 2, mib: 2 * GPU_MIB, priority: id as u32, ..Want::one_gpu(0, SECOND) };
    let token = (phase != Phase::Queued).then_some(id * 10);
    let parts = (0..4).map(|at| Part { node: at / 2, gpu: at % 2, mib: GPU_MIB }).filter(|_| token.is_some());
    Lease { id, name: format!("lease-{id}"), want, phase, token, parts: parts.collect(), rely_for: None }
}

fn promise(id: LeaseId, phase: Phase, rely_ms: Micros) -> Answer {
    Answer::Lease(Lease { rely_for: Some(rely_ms * MS), ..lease(id, phase) })
}

fn acquire(id: LeaseId) -> Op {
    let Lease { name, want, .. } = lease(id, Phase::Queued);
    Op::Acquire { name, want, wait: true }
}

fn call(sent_ms: Micros, op: Op, answer: Answer) -> Call {
    Call { via: 1, sent: sent_ms * MS, returned: (sent_ms + 10) * MS, op, answer }
}

fn sample(member: MemberId, term: u64) -> Sample {
    Sample { at: 0, member, leads: member == term, term, applied: term, digest: format!("digest-{term}") }
}

/// Lease 1 is preempted by lease 2, which expires. Lease 3 then comes and is released.
fn correct() -> History {
    let ended = [Outcome::Preempted, Outcome::Expired, Outcome::Released].map(Phase::Ended);
    let calls = vec![
        call(0, acquire(1), promise(1, Phase::Running, 440)),
        call(100, acquire(2), Answer::Lease(lease(2, Phase::Queued))),
        call(200, Op::Renew { id: 1, token: Some(10) }, promise(1, Phase::Stopping, 340)),
        call(300, Op::List, Answer::Leases(vec![lease(1, Phase::Stopping), lease(2, Phase::Queued)])),
        call(700, Op::Renew { id: 2, token: None }, promise(2, Phase::Running, 440)),
        call(800, Op::Check { id: 1, token: 10 }, Answer::Valid(false)),
        call(1_800, acquire(3), Answer::Unknown),
        call(1_900, Op::Release { id: 3, token: None }, Answer::Lease(lease(3, ended[2]))),
    ];
    let changes = [
        (5, 1, Change::Submitted),
        (5, 1, Change::Granted(10)),
        (105, 2, Change::Submitted),
        (105, 1, Change::Notice),
        (105, 2, Change::Claimed),
        (610, 1, Change::Ended(Outcome::Preempted)),
        (610, 2, Change::Granted(20)),
        (1_710, 2, Change::Ended(Outcome::Expired)),
        (1_850, 3, Change::Submitted),
        (1_850, 3, Change::Granted(30)),
        (1_905, 3, Change::Ended(Outcome::Released)),
    ];
    let sightings = changes.into_iter().zip(1..).map(|((at_ms, lease, change), index)| Sighting {
        via: 1,
        at: at_ms * MS,
        event: Event { index, change: Some((lease, change)), is_reclaim: false, switch: None },
    });
    let ending = Ending {
        at: 4 * SECOND,
        leases: ended.into_iter().zip(1..).map(|(phase, id)| lease(id, phase)).collect(),
        last_event: 11,
        last_event_later: 11,
        replicas: (1..=3).map(|member| sample(member, 2)).collect(),
    };
    History {
        members: 3,
        calls,
        sightings: sightings.collect(),
        probes: (0..200)
            .map(|nth| Probe { from: nth * 20 * MS, until: (nth * 20 + 5) * MS, epoch: Some(1) })
            .collect(),
        samples: vec![sample(1, 1), sample(2, 2)],
        ending: Some(ending),
        ..History::default()
    }
}

fn objectors(damage: impl FnOnce(&mut History)) -> Vec<&'static str> {
    let mut history = correct();
    damage(&mut history);
    let mut checkers: Vec<_> = judge(&history, DEMANDS).iter().map(|violation| violation.checker).collect();
    checkers.dedup();
    checkers
}

fn ending(history: &mut History) -> &mut Ending {
    history.ending.as_mut().unwrap()
}

#[test]
fn a_correct_history_passes() {
    assert_eq!(objectors(|_| {}), [""; 0]);
}

#[test]
fn a_promise_that_reaches_into_the_next_grant_is_an_over_commit() {
    assert_eq!(
        objectors(|history| history.calls[2].answer = promise(1, Phase::Stopping, 600)),
        ["over-commit"]
    );
}

#[test]
fn a_library_holder_that_stops_too_late_is_an_over_commit() {
    let period = Period { from: 10 * MS, until: 720 * MS };
    let belief = Belief { lease: 1, token: 10, parts: lease(1, Phase::Running).parts, period };
    assert_eq!(objectors(|history| history.beliefs.push(belief)), ["over-commit"]);
}

#[test]
fn a_modest_user_who_is_preempted_refused_forgotten_or_starved_is_harmed() {
    let held = || call(0, acquire(7), Answer::Lease(lease(7, Phase::Running)));
    let then = |op, answer| objectors(|history| history.modest_calls = vec![held(), call(50, op, answer)]);
    let renewal = || Op::Renew { id: 7, token: None };
    assert_eq!(then(renewal(), Answer::Refused("lost".into())), [""; 0]);
    assert_eq!(then(renewal(), Answer::Lease(lease(7, Phase::Stopping))), ["harm"]);
    assert_eq!(then(acquire(8), Answer::Refused("no_room".into())), ["harm"]);
    assert_eq!(then(Op::Get { id: 7 }, Answer::Refused("not_found".into())), ["harm"]);
    assert_eq!(then(acquire(7), Answer::Lease(Lease { id: 9, ..lease(7, Phase::Running) })), ["harm"]);
    assert_eq!(objectors(|history| history.starvation = Some((0, "its turn".into()))), ["harm"]);
}

#[test]
fn stale_or_baseless_answers_are_not_linearizable() {
    let no_wait = Op::Acquire { name: "refused".into(), want: Want::one_gpu(1, SECOND), wait: false };
    let wrong = [
        call(800, Op::Check { id: 1, token: 10 }, Answer::Valid(true)),
        call(800, Op::Get { id: 2 }, Answer::Lease(lease(2, Phase::Queued))),
        call(150, Op::List, Answer::Leases(vec![lease(1, Phase::Stopping)])),
        call(50, Op::Get { id: 1 }, Answer::Lease(lease(1, Phase::Stopping))),
        call(150, Op::Renew { id: 1, token: Some(10) }, Answer::Refused("lost".into())),
        call(650, Op::Renew { id: 2, token: Some(19) }, Answer::Lease(lease(2, Phase::Running))),
        call(800, no_wait, Answer::Refused("no_room".into())),
    ];
    for call in wrong {
        assert_eq!(objectors(|history| history.calls.push(call.clone())), ["linearizability"], "{call:?}");
    }
}

#[test]
fn reads_that_are_each_possible_but_go_back_in_time_are_not_linearizable() {
    let check = |sent_ms, valid| call(sent_ms, Op::Check { id: 1, token: 10 }, Answer::Valid(valid));
    assert_eq!(objectors(|history| history.calls.extend([check(500, true), check(550, false)])), [""; 0]);
    assert_eq!(
        objectors(|history| history.calls.extend([check(500, false), check(550, true)])),
        ["linearizability"]
    );
}

#[test]
fn a_call_that_was_said_to_have_no_effect_must_have_none() {
    assert_eq!(objectors(|history| history.calls[6].answer = Answer::NoEffect), ["linearizability"]);
}

#[test]
fn a_grant_of_gpus_that_are_held_is_not_linearizable() {
    let grant_before_eviction = |history: &mut History| {
        (history.sightings[5].event.index, history.sightings[6].event.index) = (7, 6);
    };
    assert_eq!(objectors(grant_before_eviction), ["linearizability"]);
}

/// An order for GPU 0 of node 0 that was acknowledged, and its event.
fn switch(history: &mut History, at_ms: Micros, to: Service) {
    let (switch, place) =
        (Switch { gpu: (0, 0), to }, history.sightings.partition_point(|it| it.at < at_ms * MS));
    let event = Event { index: 0, change: None, is_reclaim: false, switch: Some(switch) };
    history.calls.push(call(at_ms, Op::Switch(switch), Answer::Done));
    history.sightings.insert(place, Sighting { via: 1, at: (at_ms + 5) * MS, event });
    history.sightings.iter_mut().zip(1..).for_each(|(sighting, index)| sighting.event.index = index);
    let ending = ending(history);
    (ending.last_event, ending.last_event_later) = (ending.last_event + 1, ending.last_event + 1);
}

#[test]
fn a_gpu_gets_no_grant_while_it_is_offline() {
    let offline_until = |ms| {
        objectors(|history| {
            switch(history, 1_000, Service::Offline);
            switch(history, ms, Service::Online);
        })
    };
    assert_eq!(offline_until(1_750), [""; 0]);
    assert_eq!(offline_until(1_870), ["linearizability"]);
}

#[test]
fn an_order_that_was_acknowledged_is_kept_and_obeyed_and_none_is_made_up() {
    let listed = |gpus: &[Gpu], damage: fn(&mut History)| {
        objectors(|history| {
            switch(history, 2_000, Service::Offline);
            damage(history);
            history.calls.push(call(3_000, Op::ListOffline, Answer::Offline(gpus.into())));
        })
    };
    assert_eq!(listed(&[(0, 0)], |_| {}), [""; 0]);
    assert_eq!(listed(&[], |_| {}), ["linearizability"]);
    assert_eq!(listed(&[], |history| history.sightings[11].event.switch = None), ["linearizability"]);
    assert_eq!(listed(&[(0, 0)], |history| drop(history.calls.pop())), ["linearizability"]);
    let evicts_nobody = |history: &mut History| {
        switch(history, 1_000, Service::Evicting);
        switch(history, 1_500, Service::Online);
    };
    assert_eq!(objectors(evicts_nobody), ["linearizability"]);
}

#[test]
fn a_search_that_gives_up_fails_the_run() {
    // No order explains the last check, but there are 2^40 ways to have placed the others.
    let mut history = correct();
    let check = |sent_ms| call(sent_ms, Op::Check { id: 1, token: 10 }, Answer::Valid(true));
    history.calls.extend([400; 40].into_iter().chain([900]).map(check));
    let violations = judge(&history, Demands { patience: Duration::from_millis(50), ..DEMANDS });
    assert!(violations.iter().any(|violation| violation.what.starts_with("gave up")), "{violations:?}");
}

#[test]
fn a_lost_or_altered_grant_breaks_durability() {
    assert!(objectors(|history| drop(ending(history).leases.remove(0))).contains(&"durability"));
    assert_eq!(objectors(|history| ending(history).leases[0].token = Some(11)), ["durability"]);
}

#[test]
fn two_leases_for_one_request_id_break_durability() {
    let mut history = correct();
    ending(&mut history).leases[2].name = "lease-2".into();
    assert!(judge(&history, DEMANDS).iter().any(|violation| violation.what.contains("made both")));
}

#[test]
fn a_token_that_does_not_grow_is_caught_in_the_log_and_in_answers() {
    let in_log = objectors(|history| history.sightings[9].event.change = Some((3, Change::Granted(20))));
    assert_eq!(in_log, ["tokens"]);
    let answer = Answer::Lease(Lease { token: Some(20), ..lease(3, Phase::Running) });
    assert!(objectors(|history| history.calls[6].answer = answer).contains(&"tokens"));
}

#[test]
fn a_short_ttl_or_grace_is_caught() {
    assert_eq!(objectors(|history| history.sightings[7].at = 1_690 * MS), ["ended-early"]);
    assert_eq!(objectors(|history| history.sightings[5].at = 590 * MS), ["ended-early"]);
}

#[test]
fn outliving_a_ttl_is_caught_unless_the_cluster_was_down() {
    let never_expires = |history: &mut History| {
        history.calls.truncate(6);
        history.sightings.truncate(7);
        let leases = vec![ending(history).leases[0].clone(), lease(2, Phase::Running)];
        *ending(history) = Ending { leases, last_event: 7, last_event_later: 7, ..ending(history).clone() };
    };
    assert_eq!(objectors(never_expires), ["ended-late", "coverage"]);
    let while_down = |history: &mut History| {
        never_expires(history);
        history.probes.drain(50..190);
    };
    assert_eq!(objectors(while_down), ["coverage"]);
    let between_quick_elections = |history: &mut History| {
        never_expires(history);
        history.probes.iter_mut().zip(1..).for_each(|(probe, epoch)| probe.epoch = Some(epoch));
    };
    assert_eq!(objectors(between_quick_elections), ["coverage"]);
}

#[test]
fn replicas_that_differ_are_caught() {
    let damages: [fn(&mut History); 4] = [
        |history| ending(history).replicas[2].digest = "other".into(),
        |history| ending(history).replicas[2] = sample(3, 1),
        |history| drop(ending(history).replicas.pop()),
        |history| {
            history.sightings.push(Sighting {
                via: 2,
                at: SECOND,
                event: Event { index: 1, change: None, is_reclaim: false, switch: None },
            })
        },
    ];
    for damage in damages {
        assert_eq!(objectors(damage), ["replicas"]);
    }
}

#[test]
fn a_cluster_that_does_not_settle_is_caught() {
    assert_eq!(objectors(|history| ending(history).last_event_later += 1), ["goes-quiet"]);
    assert!(
        objectors(|history| ending(history).leases.push(lease(4, Phase::Queued))).contains(&"goes-quiet")
    );
    assert_eq!(objectors(|history| history.ending = None), ["goes-quiet"]);
}

#[test]
fn a_crash_fails_the_run() {
    assert_eq!(
        objectors(|history| history.incidents.push(Incident { at: 0, what: "crash".into() })),
        ["recovery"]
    );
}

#[test]
fn a_run_without_an_election_fails() {
    assert_eq!(objectors(|history| history.samples.truncate(1)), ["coverage"]);
}

/// A request for one GPU of pool 0, which has the GPU numbered `id` if it is granted.
fn small(id: LeaseId, queue: Option<Queue>, priority: u32) -> Lease {
    let (want, at) = (Want { queue, priority, ..Want::one_gpu(0, SECOND) }, id as u32 - 1);
    Lease { want, parts: vec![Part { node: at / 2, gpu: at % 2, mib: GPU_MIB }], ..lease(id, Phase::Running) }
}

/// With `running` leases of the guest, and then `waiter`.
fn pool_with(running: u64, waiter: &Lease) -> Pool {
    let mut pool = Pool::default();
    for lease in (1..=running).map(|id| small(id, Some(Queue::Guest), 1)) {
        pool.change(&lease, Change::Submitted, false).unwrap();
        pool.change(&lease, Change::Granted(lease.id), false).unwrap();
    }
    pool.change(waiter, Change::Submitted, false).unwrap();
    pool
}

#[test]
fn a_grant_past_a_limit_breaks_the_rules() {
    for (queue, is_allowed) in [(Queue::Owner, true), (Queue::Guest, false)] {
        let fourth = small(4, Some(queue), 1);
        assert_eq!(pool_with(3, &fourth).change(&fourth, Change::Granted(4), false).is_ok(), is_allowed);
    }
}

#[test]
fn a_notice_needs_a_waiter_with_a_right_and_spares_a_guarantee() {
    let (owner, guest) = (Some(Queue::Owner), Some(Queue::Guest));
    let cases = [(2, owner, 0, true), (1, owner, 9, false), (2, None, 1, false), (1, guest, 2, true)];
    for (running, queue, priority, is_allowed) in cases {
        let mut pool = pool_with(running, &small(4, queue, priority));
        assert_eq!(pool.change(&small(1, guest, 1), Change::Notice, false).is_ok(), is_allowed, "{queue:?}");
    }
}

#[test]
fn free_room_is_refused_only_while_a_waiter_as_strong_gathers_it() {
    let refuses = |pool: &Pool, priority| {
        let op = Op::Acquire { name: "refused".into(), want: small(3, None, priority).want, wait: false };
        pool.allows(&op, &Answer::Refused("no_room".into()), None)
    };
    let gatherer = lease(2, Phase::Queued);
    let mut pool = pool_with(1, &gatherer);
    assert!(!refuses(&pool, 2));
    pool.change(&gatherer, Change::Gathering, false).unwrap();
    assert!(refuses(&pool, 2) && !refuses(&pool, 3));
    pool.change(&gatherer, Change::Displaced, false).unwrap();
    assert!(!refuses(&pool, 2));
}

#[test]
fn at_the_end_a_guarantee_must_be_met_and_a_limit_may_keep_a_waiter() {
    let is_overlooked = |queue| {
        let mut history = correct();
        let guests = (1..=3).map(|id| Lease { id: 10 + id, ..small(id, Some(Queue::Guest), 0) });
        let waiter = Lease { id: 20, want: small(1, queue, 0).want, ..lease(1, Phase::Queued) };
        ending(&mut history).leases.extend(guests.chain([waiter]));
        let with_room = judge(&history, DEMANDS).iter().any(|it| it.checker == "goes-quiet");
        ending(&mut history).leases.push(Lease { id: 14, ..small(4, Some(Queue::Owner), 0) });
        (with_room, judge(&history, DEMANDS).iter().any(|it| it.checker == "goes-quiet"))
    };
    assert_eq!(is_overlooked(Some(Queue::Guest)), (false, false));
    assert_eq!(is_overlooked(None), (true, false));
    assert_eq!(is_overlooked(Some(Queue::Owner)), (true, true));
}
