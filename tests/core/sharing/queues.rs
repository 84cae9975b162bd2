//! Guarantees, weights, limits and budgets.

use gpulease::sim::replay::{Fate, Why};

use super::{BY_AGE, many, queues, tells};
use crate::case::{Case, at};

#[test]
fn an_owner_gets_its_guarantee_and_then_preemption_stops() {
    let rows = many("a", 5, "0,1000,1,,,,,a")
        + "c,0,1000,1,,,,,c "
        + &many("b", 4, "100,2000,1,,,,,b")
        + "more,100,10,1,,,,,c";
    let case = Case::on(&["6xT4"], &rows).under(&queues(&[
        ("a", "guarantee = 3"),
        ("b", "guarantee = 3"),
        ("c", ""),
    ]));
    let (run, _) = case.run(None);
    let users = |keep: &dyn Fn(&gpulease::sim::replay::Stint) -> bool| {
        let mut users: Vec<_> =
            run.stints.iter().filter(|it| keep(it)).map(|it| &*case.jobs[it.job].user).collect();
        users.sort_unstable();
        users.concat()
    };
    assert_eq!(users(&|it| it.why == Why::Preempted), "aac");
    for time in [130, 999] {
        assert_eq!(users(&|it| (it.start..it.end).contains(&at(time))), "aaabbb");
    }
}

#[test]
fn no_priority_takes_from_a_queue_within_its_guarantee() {
    let case = |gpus| {
        let rows = format!("own,0,100,2,,,,,a extra,0,100,2,,,,,a urgent,10,20,{gpus},,,100,,b");
        Case::new(1, &rows).under(&queues(&[("a", "guarantee = 2")]))
    };
    tells(case(2), "own 0-100, extra 0-40 preempted, extra 60-160, urgent 40-60");
    tells(case(4), "own 0-100, extra 0-100, urgent 100-120");
}

#[test]
fn a_job_that_straddles_its_guarantee_gives_way_and_does_not_come_straight_back() {
    let policy = queues(&[("a", "guarantee = 2"), ("b", "guarantee = 2")]);
    tells(
        Case::new(1, "big,0,100,3,,,,,a owner,10,200,2,,,,,b").under(&policy),
        "big 0-40 preempted, big 240-340, owner 40-240",
    );
}

#[test]
fn a_queue_without_a_guarantee_has_none_under_a_parent_that_has_one() {
    let teams = queues(&[("a", "parent = 'org'\nguarantee = 2"), ("b", "parent = 'org'")]);
    let policy = format!("[queues.org]\nguarantee = 4\n{teams}");
    let rows = "b1,0,100,2,,,,,b b2,0,100,2,,,,,b outsider,5,10,1,,,99,,c a1,10,200,2,,,,,a";
    tells(
        Case::new(1, rows).under(&policy),
        "b1 0-100, b2 0-40 preempted, b2 100-200, outsider 200-210, a1 40-240",
    );
    // It cannot reclaim from its sibling, but the parent reclaims for it from outside.
    tells(Case::new(1, "a1,0,100,4,,,,,a b1,10,10,1,,,,,b").under(&policy), "a1 0-100, b1 100-110");
    tells(
        Case::new(1, "c1,0,100,4,,,,,c b1,10,10,1,,,,,b").under(&policy),
        "c1 0-40 preempted, c1 50-150, b1 40-50",
    );
}

#[test]
fn two_that_each_fit_a_limit_and_not_together_run_in_turn() {
    let rows = "full,0,10,4,2,,,,b one,1,100,3,,,,,a two,1,100,3,,,,,a";
    tells(Case::new(2, rows).under(&queues(&[("a", "limit = 4")])), "full 0-10, one 10-110, two 110-210");
}

#[test]
fn a_limit_lets_the_stronger_in_and_does_not_starve_the_larger() {
    let policy = queues(&[("a", "limit = 2")]);
    tells(
        Case::new(1, "low,0,100,2,,,,,a high,10,10,2,,,5,,a").under(&policy),
        "low 0-40 preempted, low 50-150, high 40-50",
    );
    tells(
        Case::new(1, "s1,0,100,1,,,,,a wide,10,10,2,,,,,a s2,20,100,1,,,,,a other,20,10,1,,,,,b")
            .under(&format!("{BY_AGE}{policy}")),
        "s1 0-100, wide 100-110, s2 110-210, other 20-30",
    );
    let (run, _) = Case::new(1, "huge,0,10,3,,,,,a").under(&policy).run(None);
    assert_eq!(
        run.jobs[0].fate,
        Fate::Refused("3 GPUs can never be granted: queue a has a limit of 2 GPUs".into())
    );
}

#[test]
fn quotas_count_by_model() {
    let policy = queues(&[("a", "guarantee = { A100 = 2 }\nlimit = { H100 = 0 }")]);
    let case = Case::on(
        &["2xH100", "2xA100", "2xT4"],
        "x,0,100,2,,,,,b,,A100 y,0,100,2,,,,,b,,T4 own,10,10,2,,,,,a",
    );
    tells(case.under(&policy), "x 0-40 preempted, x 50-150, y 0-100, own 40-50");
}

#[test]
fn busy_queues_share_by_weight() {
    let rows = many("a", 80, "0,100,1,,,,,a") + &many("b", 80, "0,100,1,,,,,b");
    let case =
        Case::new(2, &format!("full,0,1,4,2,,,,c {rows}")).under(&queues(&[("a", "weight = 3"), ("b", "")]));
    let (run, _) = case.run(None);
    let started = |user| {
        run.stints.iter().filter(|it| it.start < at(1_000) && &*case.jobs[it.job].user == user).count()
    };
    assert_eq!([started("a"), started("b")], [60, 20]);
}

#[test]
fn past_use_counts_until_it_has_faded() {
    let rows = "old,0,1000,4,,,,,a recent,2000,100,4,,,,,b full,2100,100,4,,,,,c b,2110,10,4,,,,,b a,2120,10,4,,,,,a";
    let order =
        |half_life| Case::new(1, rows).under(&format!("{BY_AGE}half_life = '{half_life}'")).story(None);
    assert!(order("1d").ends_with("b 2200-2210, a 2210-2220"));
    assert!(order("1m").ends_with("b 2210-2220, a 2200-2210"));
}

#[test]
fn an_old_backlog_that_keeps_moving_does_not_outrank_a_newcomer() {
    let rows = many("a", 30, "0,100,4,,100s,,,a") + "new,1050,10,4,,,,,b";
    let story = Case::new(1, &rows).under("fair_share = true\nageing = '200s'").story(None);
    assert!(story.ends_with("new 1100-1110"), "{story}");
}

#[test]
fn short_jobs_are_favoured() {
    let rows = "full,0,100,4 long,10,500,4,,2h short,20,50,4,,1m";
    tells(Case::new(1, rows).under("favor_short = false"), "full 0-100, long 100-600, short 600-650");
    tells(Case::new(1, rows), "full 0-100, long 150-650, short 100-150");
}

#[test]
fn a_spent_budget_holds_new_work_until_the_next_period() {
    let policy = format!("time_zone = 'Asia/Tokyo'\n{}", queues(&[("a", "budget = 2\nperiod = 'day'")]));
    let case = Case::new(1, "first,0,3600,2,,,,,a second,4000,10,1,,,,,a other,4000,10,1,,,,,b");
    tells(
        case.under(&policy).starting("2027-01-11T22:00+09:00"),
        "first 0-3600, second 7200-7210, other 4000-4010",
    );
}

#[test]
fn work_that_cannot_be_preempted_does_not_borrow_a_guarantee() {
    let policy = format!("[classes.inference]\n{}", queues(&[("a", "guarantee = 3")]));
    let rows = "s1,0,100,1,,,,,b,inference s2,0,100,1,,,,,b,inference owner,10,10,3,,,,,a";
    tells(Case::new(1, rows).under(&policy), "s1 0-100, s2 100-200, owner 10-20");
}

#[test]
fn priority_within_a_queue_and_between_queues_does_not_go_round_a_guarantee() {
    let policy = queues(&[("a", "guarantee = 1")]);
    let rows = "full,0,100,4 big,10,100,4,,,1,,a outsider,20,100,4,,,5,,b small,25,100,1,,,,,a";
    tells(
        Case::new(1, rows).under(&policy),
        "full 0-40 preempted, full 340-440, big 240-340, outsider 140-240, small 40-140",
    );
    // With nobody else about, the stronger of one queue simply goes first.
    tells(
        Case::new(1, "small,0,100,1,,,,,a big,10,10,4,,,1,,a").under(&policy),
        "small 0-40 preempted, small 50-150, big 40-50",
    );
}

#[test]
fn a_waiter_that_must_spare_the_weakest_in_its_own_guarantee_takes_the_next() {
    let rows = "small,0,500,1,,,,,a y,0,50,3,,,9,,c z,0,50,3,,,9,,c other,0,500,1,,,1,,c big,0,10,4,,,5,,a";
    tells(
        Case::new(2, rows).under(&queues(&[("a", "guarantee = 1")])),
        "small 0-500, y 0-50, z 0-50, other 0-80 preempted, other 80-580, big 80-90",
    );
}

#[test]
fn a_waiter_is_tried_again_when_a_grant_takes_a_queue_over_its_guarantee() {
    let policy = queues(&[("a", "guarantee = 4"), ("b", "guarantee = 4")]);
    let case =
        Case::on(&["4xT4", "2xT4", "2xT4"], "own,0,1000,4,,,,,a owner,10,10,4,,,,,b extra,100,2000,1,,,,,a");
    tells(case.under(&policy), "own 0-130 preempted, own 140-1140, owner 130-140, extra 100-2100");
}

#[test]
fn a_stream_of_small_jobs_keeps_no_quota_from_a_gang() {
    let stream: String =
        (0..60).map(|n| format!("s{n},{},{},1,,1d,,,a ", n * 20, 100 + n % 7 * 10)).collect();
    let others = "x,0,400,3,4,400s,,,b";
    let reserve = "[classes.inference]\nreserve = 8\nlend_grace = '10s'".to_string();
    for (policy, others) in [(queues(&[("a", "limit = 8")]), others), (reserve, "")] {
        let case = Case::new(4, &format!("{others} {stream} gang,105,10,4,2,,,,a"))
            .under(&format!("{BY_AGE}{policy}"));
        let gang = case.jobs.iter().position(|job| &*job.name == "gang").unwrap();
        assert!(case.run(None).0.jobs[gang].first_start <= Some(at(400)), "{}", case.story(None));
    }
}
