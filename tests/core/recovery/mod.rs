//! Hangs, restarts in place, replacements, spares and goodput, on a clock that the test moves.

mod goodput;
mod hangs;
mod restarts;
mod spares;

use std::collections::BTreeSet;
use std::sync::Arc;

use gpulease::leader::{Answer, Call, Reply};
use gpulease::model::{
    Abilities, Activity, Agent, Ending, EndingKind, Findings, Heard, Host, Job, JobAsk, Lease, LeaseId, Node,
    Policy, RecoveryPolicy, Report, Span, Stall,
};
use gpulease::wire::{self, api};

use crate::cluster::{Cluster, caller, lease_in, node};

const MINUTE: Span = Span::secs(60);

/// Nodes `n0` and on, each with two GPUs. The even ones are in one rack, and the odd ones in another.
struct Fleet {
    cluster: Cluster,
    names: Vec<String>,
    /// Their agents have stopped reporting.
    down: BTreeSet<String>,
}

/// A job with both GPUs of each of its nodes, and the defaults of the API.
fn gang(nodes: u32) -> JobAsk {
    let mut request = api::Request::default().with_gpus(2.0);
    request.nodes = Some(nodes);
    wire::job_from(&caller("ada"), &api::SubmitJobRequest::new(request, ["train"])).unwrap()
}

fn with_stall(mut job: JobAsk) -> JobAsk {
    job.spec.stall = Some(Stall { limit: Some(MINUTE), start: None });
    job
}

impl Fleet {
    fn of(nodes: usize) -> Fleet {
        Fleet::in_format(nodes, gpulease::model::FORMAT)
    }

    fn in_format(nodes: usize, format: u8) -> Fleet {
        let mut cluster = Cluster::in_format(format);
        cluster.began_unix_ms = Some(1_700_000_000_000);
        let names = (0..nodes).map(|number| format!("n{number}")).collect();
        let mut fleet = Fleet { cluster, names, down: BTreeSet::new() };
        for (number, name) in fleet.names.clone().iter().enumerate() {
            let can = Abilities { diagnose: Some(true), ..Abilities::default() };
            let hardware = Node {
                host: Some(Host { can, ..Host::at(name.as_str().into()) }),
                labels: [("rack".into(), format!("r{}", number % 2).as_str().into())].into(),
                ..node(name, &["T4"; 2])
            };
            fleet.report(name, |report| report.node = Some(hardware));
            fleet.report(name, |_| {});
        }
        fleet
    }

    fn set_policy(&mut self, policy: Policy) {
        self.cluster.call("admin", Call::SetPolicy(Box::new(policy))).unwrap();
    }

    fn set_recovery(&mut self, recovery: RecoveryPolicy) {
        self.set_policy(Policy { recovery: Some(Box::new(recovery)), ..Policy::default() });
    }

    fn try_submit(&mut self, user: &str, job: JobAsk) -> Answer {
        self.cluster.call(user, Call::Submit(Box::new(job)))
    }

    fn submit(&mut self, user: &str, job: JobAsk) -> LeaseId {
        lease_in(self.try_submit(user, job)).lease.id
    }

    fn lease(&self, id: LeaseId) -> Arc<Lease> {
        self.cluster.replica.lease(id).unwrap().clone()
    }

    fn job(&self, id: LeaseId) -> Job {
        Job::clone(self.lease(id).job.as_ref().unwrap())
    }

    /// Those that it holds or keeps, by rank.
    fn nodes(&self, id: LeaseId) -> Vec<String> {
        self.lease(id).slices().iter().map(|slice| slice.node.to_string()).collect()
    }

    fn token(&self, id: LeaseId) -> u64 {
        self.lease(id).held().unwrap().token
    }

    fn reason(&self, id: LeaseId) -> String {
        let view = gpulease::schedule::view(&self.cluster.replica, &self.lease(id));
        view.reason.map(|reason| reason.to_string()).unwrap_or_default()
    }

    fn report(&mut self, name: &str, edit: impl FnOnce(&mut Report)) -> Heard {
        let stamp =
            self.cluster.replica.node(name).and_then(|it| it.session.as_ref()).map_or(0, |it| it.stamp);
        let mut report = Report::of(name.into(), Agent { id: 1, run: 1, ttl: MINUTE, boot: Some(1) }, stamp);
        report.findings = Some(Findings::default());
        edit(&mut report);
        match self.cluster.call("admin", Call::Report(Box::new(report))) {
            Ok(Reply::Heard(heard)) => heard,
            other => panic!("{other:?}"),
        }
    }

    /// All agents that are up report every half minute meanwhile.
    fn pass(&mut self, span: Span) {
        let end = self.cluster.now + span;
        self.cluster.audits = false;
        while self.cluster.now < end {
            for name in
                self.names.clone().iter().filter(|name| !self.down.contains(*name)).collect::<Vec<_>>()
            {
                self.report(name, |_| {});
            }
            self.cluster.advance_to(end.min(self.cluster.now + Span::secs(30)));
        }
        self.cluster.audits = true;
    }

    fn tell(&mut self, id: LeaseId, name: &str, activity: Activity) {
        let token = self.token(id);
        self.report(name, |report| {
            (report.running, report.activity) = (vec![(token, 0)], vec![(token, activity)])
        });
    }

    fn checkpoint(&mut self, id: LeaseId) {
        let running = vec![(self.token(id), self.job(id).progress.checkpoints + 1)];
        self.report(&self.nodes(id)[0], |report| report.running = running);
    }

    fn end_on(&mut self, id: LeaseId, name: &str, kind: EndingKind, activity: Activity) {
        let (token, was_noticed) = (self.token(id), self.lease(id).notice().is_some());
        let ending = Ending {
            kind,
            code: Some(u8::from(kind != EndingKind::Succeeded)),
            message: None,
            was_noticed,
            ..Ending::lost("")
        };
        self.report(name, |report| {
            (report.ended, report.activity) = (vec![(token, 0, ending)], vec![(token, activity)])
        });
    }

    /// Its processes exit with 0 wherever some are left.
    fn stop(&mut self, id: LeaseId) {
        let gone = self.job(id).progress.gone;
        for name in self.nodes(id).iter().filter(|name| !gone.contains(name.as_str())) {
            self.end_on(id, name, EndingKind::Succeeded, Activity::default());
        }
    }

    fn crash_on(&mut self, id: LeaseId, name: &str) {
        self.end_on(id, name, EndingKind::Failed, Activity::default());
        self.stop(id);
    }

    /// Returns how many GPUs have been checked.
    fn pass_diagnostic(&mut self, name: &str) -> usize {
        let treated: Vec<_> =
            self.report(name, |_| {}).chores.diagnoses.into_iter().map(|id| (id, None)).collect();
        let count = treated.len();
        self.report(name, |report| report.findings = Some(Findings { treated, ..Findings::default() }));
        count
    }

    /// The node of this rank goes silent for the job's TTL, and the other ranks stop.
    fn lose_rank(&mut self, id: LeaseId, rank: usize) -> String {
        let name = self.nodes(id)[rank].clone();
        self.report(&name, |_| {});
        self.down.insert(name.clone());
        self.pass(MINUTE);
        self.stop(id);
        name
    }
}
