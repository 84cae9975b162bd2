//! What the scheduler does with the run times that it has learned.

use gpulease::model::{Span, Time};
use gpulease::sim::replay::TimeLimits;

use super::many;
use crate::case::{Case, at};

/// The attempts of the jobs whose names start with one of `names`.
fn story_of(case: &Case, names: &[&str]) -> String {
    let story = case.story(None);
    let is_named = |stint: &&str| names.iter().any(|name| stint.starts_with(name));
    story.split(", ").filter(is_named).collect::<Vec<_>>().join(", ")
}

#[test]
fn of_equal_requests_the_one_whose_namesakes_were_short_goes_first() {
    let rows =
        "test1,0,60,2,,2d train1,0,9000,2,,2d full,9000,100,4 train9,9010,9000,4,,2d test9,9020,60,4,,2d";
    let names = ["train9", "test9"];
    assert_eq!(story_of(&Case::new(1, rows), &names), "train9 9160-18160, test9 9100-9160");
    let in_order = Case::new(1, rows).under("favor_short = false");
    assert_eq!(story_of(&in_order, &names), "train9 9100-18100, test9 18100-18160");
}

#[test]
fn short_jobs_pass_a_long_one_only_until_it_has_waited_four_times_its_expected_run_time() {
    let stream: String = (0..100).map(|n| format!("s{n},{},100,4,,100s ", (n * 100).max(10) - 10)).collect();
    let case = Case::new(1, &format!("{stream} long,50,1000,4,,1000s,,,bob")).under("fair_share = false");
    assert_eq!(story_of(&case, &["long"]), "long 3700-4700");
}

/// Half of a node is held until 10,000 s. From 1,000 s a job waits for all of the node, and then comes `probe`,
/// whose user's earlier jobs have each run for a minute.
fn beside_a_reservation(holder_limit: &str, probe_runs: u64, probe_limit: &str) -> Case {
    let past = many("probe", 4, &format!("0,60,2,,{probe_limit},,,bob"));
    let rows = format!(
        "holder,0,10000,2,,{holder_limit},,,ada {past} wide,1000,10,4,,10s,,,eve probe9,1100,{probe_runs},2,,{probe_limit},,,bob"
    );
    Case::new(1, &rows)
}

#[test]
fn a_job_that_is_predicted_to_be_gone_in_time_backfills_whatever_its_limit_says() {
    let names = ["wide", "probe9"];
    let case = beside_a_reservation("10000s", 60, "1d");
    assert_eq!(story_of(&case, &names), "wide 10000-10010, probe9 1100-1160");
    assert_eq!(story_of(&case.under("backfill_slack = 0"), &names), "wide 10000-10010, probe9 10010-10070");
}

#[test]
fn a_wrong_prediction_ends_no_job_and_costs_a_reservation_at_most_the_slack() {
    let names = ["wide", "probe9"];
    // The reservation is due at 10,030 s, so with a day of slack a limit may end at 96,430 s, grace included.
    let within = beside_a_reservation("10000s", 95_300, "95300s");
    assert_eq!(story_of(&within, &names), "wide 96400-96410, probe9 1100-96400");
    let beyond = beside_a_reservation("10000s", 95_301, "95301s");
    assert_eq!(story_of(&beyond, &names), "wide 10000-10010, probe9 10010-105311");
}

#[test]
fn jobs_that_overrun_one_after_another_do_not_move_the_bound() {
    // Each of these users has only had short jobs, and now runs to a limit of ten hours.
    let liar = |n: u64| {
        let past = many("past", 4, &format!("{},10,1,,10h,,,u{n}", n * 40));
        format!("{past} long,{},36000,1,,10h,,,u{n} ", 2_000 + n * 20_000)
    };
    let liars: String = (0..12).map(liar).collect();
    let case = Case::new(1, &format!("holder,0,9000,1,,9000s,,,ada wide,1000,10,4,,10s,,,eve {liars}"));
    let wide = case.jobs.iter().position(|job| &*job.name == "wide").unwrap();
    let start = case.run(None).0.jobs[wide].first_start.unwrap();
    assert!(at(38_000) <= start && start <= at(9_030 + 86_400), "{start:?}");
}

#[test]
fn gpus_are_used_while_a_reservation_waits_for_work_without_a_limit() {
    let stream: String = (0..60).map(|n| format!("s,{},600,2,,,,,bob ", 20 + n * 600)).collect();
    let rows = format!("holder,0,30000,2,,,,,ada wide,10,10,4,,,,,eve {stream}");
    let case = Case { time_limits: TimeLimits::None, ..Case::new(1, &rows).under("favor_short = false") };
    let run = case.run(None).0;
    // The first has no past, and starts once the holder has run for as long as such a job is given.
    let first = run.jobs[2].first_start.unwrap();
    assert!(at(7_200) <= first && first <= at(7_800), "{first:?}");
    let beside_holder = run.stints.iter().filter(|stint| stint.job > 1 && stint.start < at(30_000)).count();
    assert!(beside_holder >= 37, "{beside_holder}");
    assert!(run.jobs[1].first_start.unwrap() <= at(30_600), "{:?}", run.jobs[1]);
}

#[test]
fn the_estimated_start_goes_by_past_jobs_and_by_how_long_a_job_has_run() {
    let estimates = |arrival: u64| {
        let past = many("a", 3, "0,100,4,,2d") + "a4,0,1000,4,,2d";
        let run = Case::new(1, &format!("{past} a5,2000,5000,4,,2d next,{arrival},1,4,,,,,bob")).run(None).0;
        [run.jobs[5].estimate, run.jobs[5].estimate_by_limits].map(|time| time.flatten().unwrap().0 / at(1).0)
    };
    assert_eq!(estimates(2_010), [2_100, 174_830]);
    // It has outlasted the three short ones.
    assert_eq!(estimates(2_200), [3_000, 174_830]);
}

/// The part of the GPU time that `cheat` gets on the second and third day. On 16 GPUs, `honest` submits jobs of
/// 2 GPUs and 4 hours that would fill half of them. `rows_at` gives what `cheat` submits each hour.
fn share_of_cheat(policy: &str, rows_at: &dyn Fn(u64) -> String) -> f64 {
    let hour = |n: u64| format!("train,{},4h,2,,,,,honest {}", n * 3_600, rows_at(n * 3_600));
    let rows: String = (0..72).map(hour).collect();
    let case = Case::new(4, &rows).under(policy);
    let case = Case { time_limits: TimeLimits::None, checkpoint: Span::secs(86_400), ..case };
    let run = case.run(None).0;
    let held_by = |user: &str| -> f64 {
        let within = |time: Time| time.clamp(at(86_400), at(3 * 86_400)).0 as f64;
        let stints = run.stints.iter().filter(|stint| *case.jobs[stint.job].user == *user);
        stints.map(|stint| stint.gpus.0 as f64 * (within(stint.end) - within(stint.start))).sum()
    };
    held_by("cheat") / (held_by("cheat") + held_by("honest"))
}

/// `docs/benchmarks.md` has the figures that this prints.
#[test]
fn lying_renaming_and_splitting_get_a_user_no_more_than_an_equal_share() {
    // Each way submits enough work to fill the whole fleet.
    let long = |name: &str, time: u64| many(name, 2, &format!("{time},4h,2,,,,,cheat"));
    let new_name =
        |time: u64| time.to_string().bytes().map(|digit| char::from(digit + 49)).collect::<String>();
    let ways: [(&str, &dyn Fn(u64) -> String); 4] = [
        ("the same jobs", &|time| long("train", time)),
        ("a new name each time", &|time| long(&new_name(time), time)),
        ("decoys that end at once", &|time| {
            many("test", 10, &format!("{time},1,2,,,,,cheat")) + &long("test", time)
        }),
        ("pieces of 48 minutes", &|time| many("piece", 10, &format!("{time},48m,2,,,,,cheat"))),
    ];
    for (way, rows_at) in ways {
        let share = share_of_cheat("", rows_at);
        println!("{way}: {share:.3}");
        assert!((0.48..0.53).contains(&share), "{way}: {share}");
    }
    let unchecked = share_of_cheat("fair_share = false", ways[3].1);
    println!("pieces without fair share: {unchecked:.3}");
    assert!(unchecked > 0.55, "{unchecked}");
}
