//! `sim goodput`, as a user runs it, and its engine on faults that can be checked by hand.

use std::path::Path;

use gpulease::input::simulated_node;
use gpulease::model::{FaultKind, FaultLog, Outage, Phase, Span, Stall, Time};
use gpulease::sim::goodput::{Fault, FaultSource, Recovery, Scenario, Training};
use gpulease::wire::node_from;
use serde_json::Value;

use crate::harness::{Ran, Run, gpulease, skip};

fn goodput(flags: &str) -> Ran {
    gpulease(&format!("sim goodput {flags}")).run()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}

/// Under agents it starts to work 300 s after its grant, and has a checkpoint every 630 s from then on.
fn scenario(job_nodes: u32, fleet: u32, spares: u32) -> Scenario {
    let node = |number| node_from(&simulated_node(&format!("sim-{number}"), "1xH100").unwrap()).unwrap();
    let (step, save, load) = (Span::secs(10), Span::secs(30), Span::secs(295));
    Scenario {
        fleet: (1..=fleet).map(node).collect(),
        job_nodes,
        duration: Span::secs(20_000),
        training: Training { step, save, load, steps_per_checkpoint: 60 },
        stall: Stall { limit: None, start: None },
        spares,
        retries: 1,
        grace: Span::secs(30),
        ttl: Span::secs(60),
        hang_timeout: Span::secs(600),
        preempts: false,
        others_run: Span::secs(365 * 86_400),
    }
}

fn fault(second: u64, place: usize, kind: FaultKind) -> Fault {
    let repair = matches!(kind, FaultKind::Sick | FaultKind::Lost).then_some(Span::secs(86_400));
    Fault { at: Time(0) + Span::secs(second), place, kind, repair }
}

#[test]
fn each_kind_of_fault_costs_what_the_rules_of_recovery_say() {
    // Each fault comes 200 s after the first checkpoint. The job is large enough to have an index of its slices.
    // Another user has borrowed the spare, so a replacement takes that user's grace.
    let cases = [
        (FaultKind::Crash, Recovery::InPlace, 0, 0),
        (FaultKind::Hang, Recovery::InPlace, 60, 0),
        (FaultKind::Sick, Recovery::InPlace, 0, 10),
        (FaultKind::Lost, Recovery::InPlace, 60, 10),
    ];
    for (kind, recovery, detection, waiting) in cases {
        let run = scenario(20, 22, 1).run(recovery, &[fault(1_130, 7, kind)], 1).unwrap();
        let times = run.times;
        let lost = [times.redone, times.detection, times.waiting, times.restart];
        assert_eq!(lost, [200, detection, waiting, 300 + 30 + 300].map(Span::secs), "{kind:?}");
        assert_eq!((times.total(), run.interruptions, run.requeues), (Span::secs(20_000), 1, 0), "{kind:?}");

        let own = [Span(times.kept.0 + times.saving.0)].into_iter().chain(lost).map(Span::as_millis);
        let by_ledger = Phase::ALL.map(|phase| run.timeline.as_ref().unwrap().total_ms(phase));
        assert_eq!(by_ledger.to_vec(), own.collect::<Vec<_>>(), "{kind:?}");
    }
}

#[test]
fn a_hang_is_found_late_in_a_load_or_a_save_and_without_stall_only_by_the_jobs_timeout() {
    let detection = |recovery, second| {
        let run = scenario(2, 2, 0).run(recovery, &[fault(second, 1, FaultKind::Hang)], 1).unwrap();
        run.times.detection
    };
    assert_eq!(detection(Recovery::InPlace, 100), Span::secs(1_700));
    assert_eq!(detection(Recovery::InPlace, 910), Span::secs(1_790));
    assert_eq!(detection(Recovery::Requeue, 1_134), Span::secs(56));
    assert_eq!(detection(Recovery::RequeueUnwatched, 1_134), Span::secs(600));
}

#[test]
fn faults_without_a_checkpoint_between_them_use_up_the_retries() {
    let failed_at = |seconds: [u64; 3]| {
        let faults = seconds.map(|second| fault(second, 0, FaultKind::Crash));
        let faults: Vec<_> = faults.into_iter().zip(0..).map(|(it, place)| Fault { place, ..it }).collect();
        scenario(3, 3, 0).run(Recovery::InPlace, &faults, 1).unwrap().failed_at
    };
    assert_eq!(failed_at([1_000, 1_500, 3_000]), None);
    assert_eq!(failed_at([1_000, 1_500, 2_000]), Some(Time(0) + Span::secs(2_030)));
}

#[test]
fn a_log_is_scaled_to_the_fleet_with_its_rate_and_its_bursts() {
    let day = |days: u64| Time(0) + Span::secs(days * 86_400);
    let faults = [0, 1].map(|node| (Outage { node, from: day(3), until: day(4) }, FaultKind::Lost)).into();
    let source = FaultSource::Log(FaultLog { servers: 4, length: Span(day(10).0), faults });
    let drawn = source.draw(12, Span(day(20).0), 1);
    assert_eq!((drawn.len(), source.mtbf(12)), (12, Span(day(20).0 / 12)));
    assert!(drawn.chunks(2).all(|pair| pair[0].at == pair[1].at && pair[0].place != pair[1].place));
    assert_ne!(drawn, source.draw(12, Span(day(20).0), 2));
}

#[test]
fn the_advice_beats_other_intervals_and_no_spares() {
    let job = "--nodes 16 --gpus 1 --duration 3d --mtbf 6h --repair 8h --seeds 2 --json";
    let advised = goodput(job).exits(0).json();
    // Young's root of 2 * 30 s * 6 h is 1,138 s, from which Daly takes two thirds of a save.
    assert_eq!(advised["advice"]["checkpoint_seconds"], 1_120.0);
    let [shorter, best, longer] = [0, 1, 2].map(|at| number(&advised["advice"]["trials"][at]["goodput"]));
    assert!(best > shorter && best > longer, "{advised}");

    let below_limit = |result: &Value, name: &str| number(&result["recoveries"][name]["points_below_limit"]);
    let without_spares = goodput(&format!("{job} --spares 0 --only in_place")).exits(0);
    assert!(below_limit(&advised, "in_place") < 2.0, "{advised}");
    assert!(below_limit(&advised, "requeue") > 10.0, "{advised}");
    assert!(below_limit(&without_spares.json(), "in_place") > 10.0);
    without_spares.says("found no replacement in time");
}

#[test]
fn the_public_faults_are_read_with_their_kinds() {
    let file = std::env::var("TRACES_DIR").map(|dir| Path::new(&dir).join("faults/fault_trace.json"));
    let Some(file) = file.ok().filter(|file| file.exists()) else {
        return skip("TRACES_DIR has no faults/fault_trace.json");
    };
    let log = gpulease::input::parse_fault_log(&gpulease::input::Source::read(&file).unwrap()).unwrap();
    let of_kind = FaultKind::ALL.map(|kind| log.faults.iter().filter(|(_, own)| *own == kind).count());
    assert_eq!((log.servers, of_kind), (231, [70, 0, 158, 356]));

    let flags = "--nodes 32 --gpus 1 --duration 10d --seeds 1 --only in_place --fault-servers 400 --faults";
    let ran = goodput(&format!("{flags} {}", file.display())).exits(0);
    ran.says("Scaled 584 faults in 348d").says("with a fault every 7d11h");
}

#[test]
fn bad_flags_are_refused_with_their_cause() {
    for (flags, message) in [
        ("--nodes 1", "nodes must be from 2 to 2048"),
        ("--nodes 2048 --gpus 16", "GPUs must be from 1 to 16384"),
        ("--nodes 8 --fleet 7", "fleet must be from 8"),
        ("--nodes 8 --mix 0:0:0:0", "is not a mix"),
        ("--nodes 8 --step 0", "step must be from 1ms"),
        ("--nodes 8 --load 1h", "give a longer --stall-start"),
        ("--nodes 8 --stall 5s", "give a longer --stall"),
        ("--nodes 8 --spares 3", "more than the 2 that the default policy allows"),
        ("--nodes 8 --mtbf 1m", "the limit is 100000"),
    ] {
        goodput(flags).exits(2).says(message);
    }
}
