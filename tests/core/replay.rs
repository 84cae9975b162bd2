//! The simulator's engine and baselines, on traces that can be checked by hand.

use gpulease::model::{Policy, Span};
use gpulease::sim::replay::{Audit, Baseline, Fate, Run, Setup, TimeLimits, Why};
use proptest::collection::vec;
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::case::{Case, at};

const FIFO: Option<Baseline> = Some(Baseline::Fifo);
const EASY: Option<Baseline> = Some(Baseline::Easy);
const ORACLE: Option<Baseline> = Some(Baseline::Oracle);
const ALL: [Option<Baseline>; 4] = [None, FIFO, EASY, ORACLE];

#[test]
fn easy_lets_a_job_pass_only_if_its_limit_ends_before_the_reservation() {
    let case = Case::new(1, "a,0,100,3,1,200s b,10,50,4 c,20,30,1,1,180s d,60,30,1,1,141s");
    assert_eq!(case.story(FIFO), "a 0-100, b 100-150, c 150-180, d 150-180");
    assert_eq!(case.story(EASY), "a 0-100, b 100-150, c 20-50, d 150-180");
}

#[test]
fn easy_lets_a_long_job_use_only_the_nodes_that_the_reservation_can_spare() {
    let case = Case::new(2, "a,0,100,3,1,100s b,0,900,3,1,900s head,10,10,4 c,20,500,1 d,30,500,1");
    assert_eq!(case.story(EASY), "a 0-100, b 0-900, head 100-110, c 20-520, d 110-610");
    // Either node would do for the head, so one long job may take one of them.
    let case = Case::new(2, "a,0,100,3,2,100s head,10,10,4 c,20,500,1 d,30,500,1");
    assert_eq!(case.story(EASY), "a 0-100, head 100-110, c 20-520, d 100-600");
}

#[test]
fn baselines_keep_to_node_boundaries_and_cpus() {
    let case = Case::new(2, "a,0,100,3 b,0,200,3 c,0,10,2 d,300,50,0,2,,,64 e,300,10,1,1,,,1");
    for baseline in [FIFO, EASY] {
        assert_eq!(case.story(baseline), "a 0-100, b 0-200, c 100-110, d 300-350, e 350-360");
    }
}

#[test]
fn a_victim_runs_out_its_grace_and_goes_back_to_its_last_checkpoint() {
    // Its second checkpoint would fall in the grace.
    let case = Case::new(1, "low,0,1000,4,1,,0,,ada high,590,100,4,1,,5,,bob");
    assert_eq!(case.story(None), "low 0-620 preempted, low 720-1420, high 620-720");
    let figures = case.run(None).1;
    assert_eq!((figures.preemptions, figures.lost_gpu_hours()), (1, 4.0 * 320.0 / 3_600.0));
    assert_eq!((figures.waits.mean(), figures.utilization, figures.estimates.asked), (Some(65.0), 1.0, 1));

    let done_in_grace = Case::new(1, "low,0,600,4 high,590,100,4,1,,5");
    assert_eq!(done_in_grace.story(None), "low 0-600, high 600-700");
}

#[test]
fn the_figures_are_those_of_the_attempts() {
    let figures = Case::new(1, "a,50,100,4,1,,,,ada b,50,100,2,1,,,,bob c,250,0,0").run(FIFO).1;
    assert_eq!((figures.jobs, figures.completed, figures.makespan, figures.utilization), (3, 3, 200.0, 0.75));
    assert_eq!(figures.waits_by_size.each_ref().map(|waits| waits.count()), [1, 0, 2, 0, 0]);
    assert_eq!([50, 95].map(|percent| figures.waits.percentile(percent)), [Some(0.0), Some(100.0)]);
    // One user was served all of the time, and the other half of it.
    assert_eq!(figures.fairness, Some(1.5 * 1.5 / (2.0 * 1.25)));
}

#[test]
fn a_missing_time_limit_is_twice_the_run_time_rounded_up_to_an_hour() {
    let jobs = Case::new(1, "a,0,0,1 b,0,1800,1 c,0,1801,1 d,0,300d,1 e,0,1801,1,1,5").jobs;
    let limits: Vec<_> = jobs.iter().map(|job| TimeLimits::Trace.of(job).unwrap().to_string()).collect();
    assert_eq!(limits, ["1h", "1h", "2h", "365d", "5m"]);
}

#[test]
fn coarse_limits_are_those_rounded_up_to_2_7_30_or_120_days() {
    let jobs = Case::new(1, "a,0,1d,1 b,0,25h,1 c,0,1,1,1,30d d,0,16d,1 e,0,61d,1").jobs;
    let limits: Vec<_> = jobs.iter().map(|job| TimeLimits::Coarse.of(job).unwrap().to_string()).collect();
    assert_eq!(limits, ["2d", "7d", "30d", "120d", "122d"]);
}

#[test]
fn without_limits_easy_lets_nobody_delay_the_oldest_and_the_oracle_goes_by_true_run_times() {
    let rows = "a,0,100,3 b,10,50,4 long,20,81,1 fits,30,70,1 tiny,40,5,4";
    let case = Case { time_limits: TimeLimits::None, ..Case::new(1, rows) };
    assert_eq!(case.story(EASY), "a 0-100, b 100-150, long 150-231, fits 150-220, tiny 231-236");
    assert_eq!(case.story(ORACLE), "a 0-100, b 176-226, long 20-101, fits 106-176, tiny 101-106");
}

#[test]
fn every_job_is_accounted_for_even_if_it_never_runs() {
    let case =
        Case::new(2, "late,0,500,1,1,100s huge,0,10,5 gang,10,10,4,2 small,200,10,1").down(1, 5, u64::MAX);
    for baseline in ALL {
        let (run, figures) = case.run(baseline);
        assert_eq!(case.story(baseline), "late 0-130 timed_out, small 200-210");
        assert!(matches!(&run.jobs[1].fate, Fate::Refused(why) if why.contains("4 x T4")), "{run:?}");
        assert_eq!((&run.jobs[2].fate, run.jobs[2].wait), (&Fate::Stuck, Span::secs(200)));
        assert_eq!([figures.completed, figures.timed_out, figures.refused, figures.stuck], [1; 4]);
    }
}

#[test]
fn a_node_is_down_until_the_last_of_its_overlapping_faults_has_ended() {
    let overlapping = Case::new(1, "a,0,1000,1").down(0, 400, 600).down(0, 500, 700);
    let instant = Case::new(1, "a,0,1000,1").down(0, 400, 400);
    // The other node holds on for the grace, in which the gang would have been done.
    let gang = Case::new(3, "a,0,410,4,3").down(1, 400, 410);
    for baseline in ALL {
        assert_eq!(overlapping.story(baseline), "a 0-400 node_down, a 700-1400");
        assert_eq!(instant.story(baseline), "a 0-400 node_down, a 400-1100");
        assert_eq!(gang.story(baseline), "a 0-430 node_down, a 430-540");
        let figures = gang.run(baseline).1;
        assert_eq!((figures.preemptions, figures.lost_gpu_hours()), (0, 12.0 * 130.0 / 3_600.0));
    }
}

#[test]
fn the_audit_finds_what_a_faulty_scheduler_would_leave() {
    let case = Case::new(1, "a,0,100,4 b,0,100,4 huge,0,1,5");
    let audit = |case: &Case, run: &Run| {
        let Case { jobs, nodes, outages, .. } = case;
        let found = Audit::of(
            Setup {
                jobs,
                nodes,
                outages,
                checkpoint: Span(1),
                start_unix_ms: 0,
                time_limits: TimeLimits::Trace,
            },
            run,
        );
        (found.jobs_lost, found.placed_on_down_nodes)
    };
    let after = |mistake: fn(&mut Run)| {
        let mut run = case.run(None).0;
        mistake(&mut run);
        audit(&case, &run)
    };
    assert_eq!(after(|_| ()), (0, 0));
    assert_eq!(after(|run| _ = run.stints.pop()), (1, 0));
    assert_eq!(after(|run| run.stints[0].why = Why::NodeDown), (1, 0));
    assert_eq!(after(|run| run.stints[0].end = at(99)), (1, 0));

    // A scheduler that was never told of the faults.
    let unaware = case.run(None).0;
    let down = |from, until| Case::new(1, "a,0,100,4 b,0,100,4 huge,0,1,5").down(0, from, until);
    for (from, until, misplaced) in [(100, 101, 1), (50, 150, 2), (50, 50, 1), (100, 100, 0), (200, 300, 0)] {
        let case = down(from, until);
        assert_eq!(audit(&case, &unaware), (0, misplaced), "{from}-{until}");
        assert_eq!(audit(&case, &case.run(None).0), (0, 0), "{from}-{until}");
    }
    let for_good = down(150, u64::MAX);
    assert_eq!(audit(&for_good, &for_good.run(None).0), (1, 0));
}

fn for_seeded<S: Strategy>(inputs: S, test: impl Fn(S::Value)) {
    let config =
        Config { cases: 32, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() };
    let passes = |input| {
        test(input);
        Ok(())
    };
    TestRunner::new(config).run(&inputs, passes).unwrap();
}

#[test]
fn on_any_trace_all_work_is_done_once_and_no_node_is_overfull() {
    let jobs = vec((0..2_000u64, 0..1_500u64, 0..=4u64, 1..=3u64, 0..3u32, 0..3u32), 1..16);
    let outages = vec((0..3usize, 0..3_000u64, 0..500u64), 0..4);
    for_seeded((jobs, outages), |(jobs, outages)| {
        let rows = jobs.iter().map(|(submit, run, gpus, nodes, priority, user)| {
            format!("j,{submit},{run},{gpus},{nodes},,{priority},2,u{user}")
        });
        let case = Case::new(3, &rows.collect::<Vec<_>>().join(" "));
        let case = outages.iter().fold(case, |case, &(node, from, long)| case.down(node, from, from + long));
        for (run, figures) in ALL.map(|baseline| case.run_under(&Policy::default(), baseline)) {
            check(&case, &run);
            assert_eq!(figures.audit, Audit::default());
        }
    });
}

fn check(case: &Case, run: &Run) {
    for (at, (job, record)) in case.jobs.iter().zip(&run.jobs).enumerate() {
        let stints = || run.stints.iter().filter(|stint| stint.job == at);
        let (held, lost) =
            stints().fold((0, 0), |sum, it| (sum.0 + (it.end - it.start).0, sum.1 + it.lost.0));
        assert_eq!((&record.fate, held - lost), (&Fate::Completed, job.run.0));
        assert_eq!(stints().map(|stint| stint.end).max(), Some(job.submit + Span(record.wait.0 + held)));
    }
    for (stint, node) in run.stints.iter().flat_map(|stint| stint.nodes.iter().map(move |node| (stint, node)))
    {
        let beside = run
            .stints
            .iter()
            .filter(|it| it.nodes.contains(node) && (it.start..it.end).contains(&stint.start));
        assert!(beside.map(|it| case.jobs[it.job].shape.gpus.devices()).sum::<usize>() <= 4);
        for outage in case.outages.iter().filter(|outage| case.nodes[outage.node].name == *node) {
            assert!(!(outage.from..outage.until).contains(&stint.start));
            assert!(outage.from <= stint.start || outage.from >= stint.end || stint.why == Why::NodeDown);
        }
    }
}

/// The starts that textbook EASY gives jobs of `(submit, run, gpus, limit)` in one pool of GPUs.
fn pooled_easy(jobs: &[(u64, u64, u64, u64)], pool: u64) -> Vec<u64> {
    let mut starts = vec![u64::MAX; jobs.len()];
    for now in 0..jobs.iter().map(|job| job.0 + job.1).sum() {
        let mut head_gpus = None;
        for (at, &(submit, _, gpus, limit)) in jobs.iter().enumerate() {
            let running =
                || jobs.iter().zip(&starts).filter(|(job, start)| **start <= now && now < **start + job.1);
            let free_at = |time| {
                pool - running().filter(|(job, start)| **start + job.3 > time).map(|it| it.0.2).sum::<u64>()
            };
            let delays = |needed| {
                let reserved =
                    running().map(|(job, start)| start + job.3).filter(|&end| free_at(end) >= needed).min();
                reserved.is_some_and(|reserved| now + limit > reserved && free_at(reserved) < needed + gpus)
            };
            match submit <= now && starts[at] == u64::MAX {
                true if gpus > free_at(now) => head_gpus = head_gpus.or(Some(gpus)),
                true if !head_gpus.is_some_and(delays) => starts[at] = now,
                _ => {}
            }
        }
    }
    starts
}

#[test]
fn on_nodes_that_are_taken_whole_easy_is_the_textbooks() {
    for_seeded(vec((0..40u64, 1..30u64, 1..=5u64, 0..30u64), 2..12), |mut jobs| {
        jobs.sort_by_key(|job| job.0);
        jobs.iter_mut().for_each(|(_, run, _, limit)| *limit += *run);
        let rows =
            jobs.iter().map(|(submit, run, nodes, limit)| format!("j,{submit},{run},4,{nodes},{limit}s"));
        let run = Case::new(5, &rows.collect::<Vec<_>>().join(" ")).run(EASY).0;
        let starts = run.jobs.iter().map(|job| job.first_start.unwrap().0 / at(1).0);
        assert_eq!(starts.collect::<Vec<_>>(), pooled_easy(&jobs, 5));
    });
}
