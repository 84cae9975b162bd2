//! What a coordinator counts as it runs. `server::gauges` has what is read off its state for a scrape.
//!
//! Each label takes its values from a list in the code or from the policy, never from a caller.

use std::sync::LazyLock;

use prometheus::core::Collector;
use prometheus::{
    CounterVec, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, Registry,
};

use crate::ledger::{Effects, Ledger};
use crate::model::{Cause, EventKind, Lease, Phase, Ppm, QueueNode, Slice, Timeline};
use crate::wire;

const QUICK: &[f64] = &[0.000_5, 0.001, 0.002_5, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0];
const SLOW: &[f64] = &[0.01, 0.1, 1.0, 10.0, 60.0, 600.0, 3_600.0, 21_600.0, 86_400.0, 604_800.0];
const VALID: &str = "the names are valid and distinct";

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

pub struct Metrics {
    pub registry: Registry,
    pub sync: Histogram,
    pub commit: Histogram,
    pub calls: HistogramVec,
    pub answers: IntCounterVec,
    pub throttled: IntCounter,
    pub overloaded: IntCounter,
    pub leader_changes: IntCounter,
    pub backup_failures: IntCounter,
    pub webhook_failures: IntCounter,
    pub notification_failures: IntCounter,
    grant_wait: Histogram,
    events: IntCounterVec,
    preemptions: IntCounter,
    hangs: IntCounter,
    restarts_in_place: IntCounter,
    replaced_nodes: IntCounter,
    job_time: CounterVec,
}

/// The labels of a series for each queue and each phase of a timeline.
pub const QUEUE_AND_PHASE: &[&str] = &["queue", "parent", "phase"];

pub fn queue_and_phase(queue_node: &QueueNode, phase: Phase) -> [&str; 3] {
    [&queue_node.name, queue_node.queue.parent.as_deref().unwrap_or_default(), phase.as_str()]
}

/// The GPUs of the job's latest attempt, times `ms`.
pub fn gpu_seconds(lease: &Lease, ms: u64) -> f64 {
    let granted = lease.last_grant().map(|grant| Slice::total_gpus(&grant.slices));
    // Its charges for an attempt's kept nodes have fewer GPUs than the attempt had.
    let charged =
        || lease.job.as_ref()?.charges.iter().flatten().rev().take(2).map(|charge| charge.gpus).max();
    granted.or_else(charged).map_or(0.0, |gpus| gpus.0 as f64 / Ppm::WHOLE.0 as f64) * ms as f64 / 1e3
}

/// The part of a job's timeline that can no longer change: that of its attempts that are over.
fn settled(lease: &Lease) -> Option<Timeline> {
    match lease.outcome() {
        Some(_) => lease.timeline(0),
        None => lease.job.as_ref()?.timeline.as_deref().cloned(),
    }
}

pub fn registry() -> Registry {
    Registry::new_custom(Some("gpulease".into()), None).expect(VALID)
}

pub fn register<C: Collector + Clone + 'static>(registry: &Registry, made: prometheus::Result<C>) -> C {
    made.and_then(|metric| registry.register(Box::new(metric.clone())).map(|()| metric)).expect(VALID)
}

impl Metrics {
    fn new() -> Metrics {
        let registry = registry();
        let timing =
            |name: &str, help: &str, buckets: &[f64]| HistogramOpts::new(name, help).buckets(buckets.into());
        let histogram =
            |name, help, buckets| register(&registry, Histogram::with_opts(timing(name, help, buckets)));
        let counter = |name: &str, help: &str| register(&registry, IntCounter::new(name, help));
        let counters = |name: &str, help: &str, label| {
            register(&registry, IntCounterVec::new(Opts::new(name, help), &[label]))
        };
        let calls = timing(
            "call_seconds",
            "From a call's arrival at the leader to its answer, for calls that do not wait.",
            QUICK,
        );
        let job_time = Opts::new(
            "queue_job_gpu_seconds_total",
            "The timelines of jobs in the queue and below it, times their GPUs. An attempt is added when it is over.",
        );
        let metrics = Metrics {
            sync: histogram("log_sync_seconds", "Writing and syncing the log.", QUICK),
            commit: histogram("commit_seconds", "From proposing a batch to having applied it.", QUICK),
            calls: register(&registry, HistogramVec::new(calls, &["method"])),
            answers: counters(
                "answers_total",
                "Calls answered here: ok, refused, denied or unavailable.",
                "result",
            ),
            throttled: counter("throttled_calls_total", "Calls held back or turned away for max_calls."),
            overloaded: counter("overloaded_calls_total", "Calls turned away because too many were waiting."),
            leader_changes: counter(
                "leader_changes_total",
                "How often this coordinator has come to know a leader.",
            ),
            backup_failures: counter("backup_failures_total", "Scheduled backups that have failed."),
            webhook_failures: counter("webhook_failures_total", "Tries to deliver events that have failed."),
            notification_failures: counter(
                "notification_failures_total",
                "Tries to send a mail or a chat message that have failed.",
            ),
            grant_wait: histogram("grant_wait_seconds", "From entering the queue to the grant.", SLOW),
            events: counters(
                "events_total",
                "Events that this coordinator has committed as the leader.",
                "kind",
            ),
            preemptions: counter("preemptions_total", "Notices given to free resources for other work."),
            hangs: counter("hangs_total", "Attempts that were stopped as hung."),
            restarts_in_place: counter(
                "restarts_in_place_total",
                "Attempts that started on nodes that their job had kept.",
            ),
            replaced_nodes: counter(
                "replaced_nodes_total",
                "Nodes that such attempts got in the place of others.",
            ),
            job_time: register(&registry, CounterVec::new(job_time, QUEUE_AND_PHASE)),
            registry: registry.clone(),
        };
        // A series that starts at its first event would hide that event from `rate`.
        wire::EVENT_KINDS.split_whitespace().for_each(|kind| drop(metrics.events.with_label_values(&[kind])));
        metrics
    }

    /// Starts the series of a queue at zero, so that `rate` sees its first job.
    pub fn expect_queue(&self, queue_node: &QueueNode) {
        for phase in Phase::ALL {
            self.job_time.with_label_values(&queue_and_phase(queue_node, phase));
        }
    }

    fn count_recovery(&self, ledger: &Ledger, before: &Lease, after: &Lease) {
        let counts = |lease: &Lease| {
            let restarts = lease.job.as_ref().and_then(|job| job.restarts.as_ref());
            restarts.map_or((0, 0), |restarts| (restarts.in_place, restarts.replaced_nodes))
        };
        let (earlier, later) = (counts(before), counts(after));
        self.restarts_in_place.inc_by(later.0.saturating_sub(earlier.0).into());
        self.replaced_nodes.inc_by(later.1.saturating_sub(earlier.1).into());

        let Some(later) = settled(after).filter(|_| before.outcome().is_none()) else { return };
        let (earlier, rules) = (settled(before).unwrap_or_default(), ledger.rules());
        for phase in Phase::ALL {
            let ms @ 1.. = later.total_ms(phase).saturating_sub(earlier.total_ms(phase)) else { continue };
            let added = gpu_seconds(before, ms);
            for queue_node in rules.along(rules.queue_node_of(after)) {
                self.job_time.with_label_values(&queue_and_phase(queue_node, phase)).inc_by(added);
            }
        }
    }

    /// On the leader alone, so that a sum over the coordinators counts each once.
    pub fn count(&self, ledger: &Ledger, effects: &Effects) {
        for event in &effects.events {
            self.events.with_label_values(&[wire::event_kind(&event.kind)]).inc();
            if matches!(&event.kind, EventKind::Notice { cause, .. } if cause.is_preemption()) {
                self.preemptions.inc();
            }
            if matches!(&event.kind, EventKind::Notice { cause: Cause::Hung(_), .. }) {
                self.hangs.inc();
            }
        }
        for (before, after) in &effects.leases {
            before.iter().for_each(|before| self.count_recovery(ledger, before, after));
            if let Some((before, grant)) = before.as_ref().filter(|it| it.is_queued()).zip(after.held()) {
                self.grant_wait
                    .observe(std::time::Duration::from(grant.at - before.queued_at()).as_secs_f64());
            }
        }
    }
}
