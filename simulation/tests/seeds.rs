//! A short set of seeds passes, a seed replays exactly, and every planted bug is caught.

mod cases;
mod checkers;

use gpulease_simulation::{Totals, jobs, simulate};

#[test]
fn a_short_set_of_seeds_passes() {
    let mut totals = Totals::default();
    for seed in 0..40 {
        let run = simulate(seed, false);
        assert!(run.findings.0.is_empty(), "seed {seed}: {:?}", run.findings);
        totals += run.totals;
    }
    assert_eq!(totals.too_few(), [""; 0]);
    assert!(totals.stale_batches > 0 && totals.doubtful_writes > 0 && totals.evictions > 0, "{totals}");
}

#[test]
fn a_short_set_of_seeds_with_jobs_passes() {
    let mut totals = Totals::default();
    for seed in 0..40 {
        let run = jobs::simulate(seed, false);
        assert!(run.findings.0.is_empty(), "seed {seed}: {:?}", run.findings);
        totals += run.totals;
    }
    assert_eq!(totals.too_few(), [""; 0]);
    assert!(
        totals.thaws > 0 && totals.killed_frozen > 0 && totals.updates > 0 && totals.requeues > 0,
        "{totals}"
    );
    assert_eq!(jobs::simulate(5, false), jobs::simulate(5, false));
}

/// A user's job that is put ahead of their own reservation, a holder that aged under an earlier policy, pending
/// jobs that cannot have their cheapest victim, black holes by chance, a node that is back late, a job that waits out
/// an exclusion, and gangs that are cancelled or lose a GPU between two attempts.
#[test]
fn seeds_with_rare_events_pass() {
    let runs = [976, 4_285, 5_465, 7_159, 15_041].map(|seed| simulate(seed, false));
    let with_jobs =
        [2_382, 3_214, 15_701, 27_526, 39_714, 15_914, 4_420].map(|seed| jobs::simulate(seed, false));
    for run in runs.into_iter().chain(with_jobs) {
        assert!(run.findings.0.is_empty(), "{:?}", run.findings);
    }
}

#[test]
fn a_set_in_which_little_happens_fails() {
    let totals = Totals { seeds: 100, grants: 2_000, preemptions: 3, elections: 500, ..Totals::default() };
    assert_eq!(totals.too_few(), ["preemptions", "expiries"]);
    let quiet =
        Totals { seeds_with_an_operator: 30, seeds_with_sick_hardware: 30, ..Totals::default() }.too_few();
    assert!(["withdrawals", "recoveries", "MIG neighbours"].iter().all(|it| quiet.contains(it)), "{quiet:?}");
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(simulate(7, false), simulate(7, false));
    assert_ne!(simulate(7, false).trace_hash, simulate(8, false).trace_hash);
}

/// A bug is planted for the life of a process, so each gets its own.
#[cfg(debug_assertions)]
#[test]
fn each_planted_bug_is_caught_by_an_independent_checker() {
    let cases = [
        ("refill-ttl", "overstay"),
        ("reuse-token", "token-order"),
        ("forget-request-ids", "request-id"),
        ("forget-request-ids", "replicas"),
        ("early-eviction", "cut-short"),
        ("double-grant", "over-commit"),
        ("never-expire", "overstay"),
        ("forget-waiters", "progress"),
        ("count-from-answer", "over-commit"),
        ("accept-stale-batch", "cut-short"),
        ("ignore-grace", "over-commit"),
        ("no-margin", "over-commit"),
        ("priority-for-all", "no-right"),
        ("priority-for-all", "passed"),
        ("no-shield", "guarantee"),
        ("ignore-marks", "out-of-service"),
    ];
    let in_agents = [
        ("reopen-at-once", "over-commit"),
        ("old-stamp", "ran-twice"),
        ("no-fence", "ran-twice"),
        ("no-freeze", "ran-twice"),
        ("thaw-on-any-answer", "ran-twice"),
        ("mix-sharers", "sharing"),
    ];
    let in_training = [
        ("hang-on-one-node", "false-hang"),
        ("let-waiter-in", "in-between"),
        ("restart-keeps-token", "token-order"),
        ("restart-for-ever", "restart-loop"),
        ("keep-nodes-for-ever", "held-too-long"),
        ("replace-anywhere", "topology"),
        ("lend-spares-to-all", "spare"),
        ("condemn-suspect", "condemned"),
        ("drain-ignores-checkpoint", "drain-late"),
    ];
    for (bug, checker) in cases.into_iter().chain(in_agents).chain(in_training) {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_gpulease-simulation"));
        command.args(in_agents.contains(&(bug, checker)).then_some("--jobs"));
        command.args(
            in_training.contains(&(bug, checker)).then_some(["--jobs", "--training"]).into_iter().flatten(),
        );
        let output = command.args(["--plant", bug, "--checker", checker]).output().unwrap();
        let printed = String::from_utf8(output.stdout).unwrap();
        println!("{bug}: {printed}");
        assert_eq!(output.status.code(), Some(1), "{bug}");
        assert!(printed.starts_with(&format!("caught by {checker}: ")), "{bug}");
    }
}
