//! What a coordinator counts as it runs. `server::gauges` has what is read off its state for a scrape.
//!
//! Each label takes its values from a list in the code, never from a caller.

use std::sync::LazyLock;

use prometheus::core::Collector;
use prometheus::{Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, Registry};

use crate::ledger::Effects;
use crate::model::EventKind;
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
            registry: registry.clone(),
        };
        // A series that starts at its first event would hide that event from `rate`.
        wire::EVENT_KINDS.split_whitespace().for_each(|kind| drop(metrics.events.with_label_values(&[kind])));
        metrics
    }

    /// On the leader alone, so that a sum over the coordinators counts each once.
    pub fn count(&self, effects: &Effects) {
        for event in &effects.events {
            self.events.with_label_values(&[wire::event_kind(&event.kind)]).inc();
            if matches!(&event.kind, EventKind::Notice { cause, .. } if cause.is_preemption()) {
                self.preemptions.inc();
            }
        }
        for (before, after) in &effects.leases {
            if let Some((before, grant)) = before.as_ref().filter(|it| it.is_queued()).zip(after.held()) {
                self.grant_wait
                    .observe(std::time::Duration::from(grant.at - before.queued_at()).as_secs_f64());
            }
        }
    }
}
