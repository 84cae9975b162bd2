//! The metrics that are read off a coordinator's state when it is scraped. Only the leader gives those
//! of the fleet. Labels name queues, pools, models, nodes and GPUs, and never users or jobs.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use openraft::async_runtime::WatchReceiver;
use prometheus::proto::MetricFamily;
use prometheus::{GaugeVec, Opts, Registry};

use super::census::gpus;
use super::pages;
use crate::config::life_left;
use crate::history::Kind;
use crate::ledger::Ledger;
use crate::metrics::{self, METRICS};
use crate::model::{AccountOwner, GpuStatus, NodeStatus, Phase, SpareOwner};
use crate::schedule::{Survey, spare_readiness};
use crate::server::{Coordinator, Route};
use crate::wire::{Promised, json};

const MIB: f64 = (1 << 20) as f64;

struct Gauges(Registry);

impl Gauges {
    fn by(&self, name: &str, help: &str, labels: &[&str]) -> GaugeVec {
        metrics::register(&self.0, GaugeVec::new(Opts::new(name, help), labels))
    }

    fn one(&self, name: &str, help: &str, value: f64) {
        self.by(name, help, &[]).with_label_values(&[""; 0]).set(value);
    }
}

fn resident_bytes() -> Option<f64> {
    Some(crate::process::tree::status(nix::unistd::Pid::this())?.vmrss? as f64 * 1_024.0)
}

impl Coordinator {
    fn led_ledger(&self) -> Option<Ledger> {
        (*self.route.borrow() == Route::Here).then(|| self.member.replica.applied().ledger)
    }

    pub(crate) fn metrics(&self) -> Vec<MetricFamily> {
        let all = Gauges(metrics::registry());
        self.own_gauges(&all);
        if let Some(ledger) = self.led_ledger() {
            fleet_gauges(&all, &ledger);
            queue_gauges(&all, &ledger);
            goodput_gauges(&all, &ledger);
            spare_gauges(&all, &ledger);
        }
        [METRICS.registry.gather(), all.0.gather()].concat()
    }

    fn own_gauges(&self, all: &Gauges) {
        let (member, raft) = (&self.member, self.member.raft.metrics().borrow_watched().clone());
        let (members, switch) = (member.members(), |is_on: bool| f64::from(u8::from(is_on)));
        let info =
            all.by("info", "The build and identity of this coordinator.", &["version", "cluster_id", "id"]);
        info.with_label_values(&[
            env!("CARGO_PKG_VERSION"),
            &self.config.cluster_id,
            &self.config.id.to_string(),
        ])
        .set(1.0);
        all.one("is_leader", "1 on the leader.", switch(*self.route.borrow() == Route::Here));
        all.one(
            "is_ready",
            "1 while it is in touch with a quorum and has caught up.",
            switch(self.is_current()),
        );
        all.one(
            "is_diverged",
            "1 once it has stopped serving because its ledger is not the cluster's.",
            switch(member.divergence().is_some()),
        );
        all.one(
            "is_halted",
            "1 while the cluster grants nothing because it has lost changes.",
            switch(self.halt().is_some() && member.divergence().is_none()),
        );
        all.one("raft_term", "The Raft term.", raft.current_term as f64);
        all.one("raft_last_index", "The last entry in its log.", raft.last_log_index.unwrap_or(0) as f64);
        all.one(
            "raft_applied_index",
            "The last entry that it has applied.",
            member.replica.peek(|it| it.index()) as f64,
        );
        all.one(
            "raft_snapshot_index",
            "The last entry in its snapshot.",
            raft.snapshot.map_or(0, |it| it.index) as f64,
        );
        all.one("raft_members", "Voters and learners.", members.all.len() as f64);
        all.one(
            "raft_members_answering",
            "Those that have just answered it, and itself.",
            *self.answering.borrow() as f64,
        );
        all.one(
            "format",
            "The format that the cluster uses.",
            member.replica.peek(|it| it.ledger.format()).into(),
        );
        all.one("max_format", "The latest format that it agrees to.", member.max_format.into());
        let lives = all.by("certificate_left_seconds", "Until a certificate expires.", &["certificate"]);
        for (which, cert) in {
            let keys = self.keys.borrow();
            let dashboard = keys.dashboard.as_ref().map(|dashboard| ("dashboard", dashboard.chain.clone()));
            [("own", keys.own.cert.clone()), ("ca", keys.trust.issuer())].into_iter().chain(dashboard)
        } {
            lives.with_label_values(&[which]).set(life_left(&cert).as_secs_f64());
        }
        let is_due = !self.removed_with_ca_key().is_empty();
        all.one(
            "ca_rotation_due",
            "1 if a removed coordinator may have the CA's key.",
            f64::from(u8::from(is_due)),
        );
        let is_rotating = self.rotation().is_some();
        all.one("ca_rotating", "1 while the CA is being rotated.", f64::from(u8::from(is_rotating)));
        if let Some(every) = self.config.backup.as_ref().and_then(|plan| plan.every().ok()) {
            let made = self.backed_up.load(Relaxed) as f64 / 1e3;
            all.one("backup_timestamp_seconds", "When its last scheduled backup was made.", made);
            all.one("backup_interval_seconds", "How often one is due.", every.as_millis() as f64 / 1e3);
        }
        if let Ok(jobs) = member.history.count(Kind::Job) {
            all.one("history_jobs", "Ended jobs in its history.", jobs as f64);
        }
        if let Some(bytes) = resident_bytes() {
            all.one("resident_memory_bytes", "Of its process.", bytes);
        }
        if let Ok(disk) = nix::sys::statvfs::statvfs(&self.dir.join("data")) {
            all.one(
                "disk_free_bytes",
                "On the disk of its data.",
                disk.blocks_available() as f64 * disk.fragment_size() as f64,
            );
        }
    }

    pub(crate) fn gpu_metrics(&self) -> Vec<MetricFamily> {
        let (all, Some(ledger)) = (Gauges(metrics::registry()), self.led_ledger()) else { return Vec::new() };
        let info = all.by("gpu_info", "Which GPU it is.", &["node", "gpu", "uuid", "model"]);
        let gauges = [
            ("gpu_healthy", "0 while it or its node has a fault or a verdict."),
            ("gpu_in_service", "1 while it can be given work."),
            ("gpu_leased_ratio", "The part of it that is held."),
            ("gpu_utilization_ratio", "As its agent last measured it."),
            ("gpu_memory_used_bytes", "As its agent last measured it."),
            ("gpu_memory_bytes", "Its usable memory."),
        ]
        .map(|(name, help)| all.by(name, help, &["node", "gpu"]));
        let survey = Survey::of(&ledger);
        for mut node in ledger.nodes("").map(|state| pages::node(&ledger, &survey, state)) {
            self.telemetry.add_to_node(&mut node);
            for gpu in &node.gpus {
                let index = gpu.index.to_string();
                info.with_label_values(&[&node.name, &index, &gpu.uuid, &gpu.model]).set(1.0);
                let values = [
                    Some(u8::from(json::is_healthy(&node, gpu)).into()),
                    Some(u8::from(gpu.out_of_service.is_none()).into()),
                    Some(gpu.leased_mib as f64 / gpu.memory_mib as f64),
                    gpu.utilization,
                    gpu.used_mib.map(|mib| mib as f64 * MIB),
                    Some(gpu.memory_mib as f64 * MIB),
                ];
                for (gauge, value) in
                    gauges.iter().zip(values).filter_map(|(gauge, value)| Some((gauge, value?)))
                {
                    gauge.with_label_values(&[&node.name, &index]).set(value);
                }
            }
        }
        all.0.gather()
    }
}

fn fleet_gauges(all: &Gauges, ledger: &Ledger) {
    let nodes = all.by("nodes", "Nodes by their state.", &["state"]);
    let by_state = all.by(
        "gpus",
        "GPUs by their state. Free ones are those that a new job could have now.",
        &["model", "state"],
    );
    NodeStatus::ALL.into_iter().for_each(|status| nodes.with_label_values(&[status.as_str()]).set(0.0));
    for (model, _) in ledger.pool().iter() {
        GpuStatus::ALL
            .into_iter()
            .for_each(|status| by_state.with_label_values(&[&**model, status.as_str()]).set(0.0));
    }
    let survey = Survey::of(ledger);
    for state in ledger.nodes("") {
        let available = survey.node(state);
        nodes.with_label_values(&[available.status.as_str()]).inc();
        for (gpu, status) in state.node.gpus.iter().zip(available.gpus) {
            by_state.with_label_values(&[&*gpu.kind.model, status.as_str()]).inc();
        }
    }
    all.one(
        "idle_leases",
        "Leases that are flagged as idle.",
        ledger.all_holders().filter(|it| it.is_idle()).count() as f64,
    );
    all.one(
        "is_recovering",
        "1 while it grants nothing after a restore or a halt.",
        u8::from(ledger.recovery().is_some()).into(),
    );
}

fn queue_gauges(all: &Gauges, ledger: &Ledger) {
    let gauges = [
        ("queue_running", "Jobs and leases that hold resources, in the queue and below it."),
        ("queue_waiting", "Those that wait."),
        ("queue_paused", "Jobs that are paused, and so do not wait."),
        ("queue_gpus", "The GPUs that it holds."),
        ("queue_waiting_gpus", "The GPUs that its pending jobs ask for."),
        ("queue_guarantee_gpus", "The GPUs that it is guaranteed now."),
    ]
    .map(|(name, help)| all.by(name, help, &["queue", "parent"]));
    for queue_node in ledger.rules().queues() {
        let (tally, mut promised) =
            (ledger.tally(&AccountOwner::Queue(queue_node.name.clone())), Promised::default());
        promised.add(&queue_node.queue.guarantee);
        let values = [
            tally.holders as f64,
            tally.waiters as f64,
            tally.paused as f64,
            gpus(tally.held.total()),
            gpus(tally.wanted),
            gpus(promised.of(None)),
        ];
        let labels = [&*queue_node.name, queue_node.queue.parent.as_deref().unwrap_or_default()];
        gauges.iter().zip(values).for_each(|(gauge, value)| gauge.with_label_values(&labels).set(value));
    }
}

fn goodput_gauges(all: &Gauges, ledger: &Ledger) {
    let (rules, help) =
        (ledger.rules(), "Running jobs that are flagged as quiet, in the queue and below it.");
    let quiet = all.by("queue_quiet", help, &["queue", "parent"]);
    let help = "The timelines of the jobs that hold or keep nodes now, times their GPUs.";
    let time = all.by("queue_running_job_gpu_seconds", help, metrics::QUEUE_AND_PHASE);
    let keeping = ledger.keeping_nodes().filter_map(|id| ledger.lease(id));
    let mut sums = BTreeMap::<_, (u64, [f64; Phase::ALL.len()])>::new();
    for lease in ledger.all_holders().chain(keeping) {
        let Some(timeline) = lease.timeline(ledger.unix_ms()) else { continue };
        let observed = lease.job.as_ref().and_then(|job| job.observed()).filter(|_| lease.is_running());
        let is_quiet = observed.is_some_and(|observed| observed.quiet_since_unix_ms.is_some());
        let own = Phase::ALL.map(|phase| metrics::gpu_seconds(lease, timeline.total_ms(phase)));
        for queue in &rules.queue_node_of(lease).path {
            let (quiet_jobs, totals) = sums.entry(queue).or_default();
            *quiet_jobs += u64::from(is_quiet);
            totals.iter_mut().zip(own).for_each(|(total, own)| *total += own);
        }
    }
    for queue_node in rules.queues() {
        METRICS.expect_queue(queue_node);
        let (quiet_jobs, totals) = sums.remove(&queue_node.name).unwrap_or_default();
        let parent = queue_node.queue.parent.as_deref().unwrap_or_default();
        quiet.with_label_values(&[&*queue_node.name, parent]).set(quiet_jobs as f64);
        for (phase, total) in Phase::ALL.into_iter().zip(totals) {
            time.with_label_values(&metrics::queue_and_phase(queue_node, phase)).set(total);
        }
    }
}

fn spare_gauges(all: &Gauges, ledger: &Ledger) {
    let help = "Spare nodes that are ready, not_ready, or missing. Those of jobs have no pool.";
    let nodes = all.by("spare_nodes", help, &["pool", "state"]);
    let add = |pool: &str, counts: [usize; 3]| {
        for (state, count) in ["ready", "not_ready", "missing"].into_iter().zip(counts) {
            nodes.with_label_values(&[pool, state]).add(count as f64);
        }
    };
    add("", [0; 3]);
    let pools = ledger.policy().recovery().pools.iter();
    let of_pools = pools.map(|(name, pool)| (&**name, SpareOwner::Pool(name.clone()), pool.size));
    let of_jobs = ledger
        .wanting_spares()
        .filter_map(|id| Some(("", SpareOwner::Job(id), ledger.lease(id)?.job.as_ref()?.spec.spares?)));
    for (pool, owner, wanted) in of_pools.chain(of_jobs) {
        let ready = spare_readiness(ledger, &owner).filter(|(_, is_ready)| *is_ready).count();
        let present = ledger.spares_of(&owner).len();
        add(pool, [ready, present - ready, (wanted as usize).saturating_sub(present)]);
    }
}
