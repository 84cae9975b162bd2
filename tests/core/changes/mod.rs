//! What users choose for a job and change afterwards, and what the policy lets them choose.

mod choices;
mod queues;
mod requeue;
mod run_times;
mod update;

use gpulease::input::{Source, parse_policy};
use gpulease::leader::{Answer, Call};
use gpulease::model::{EndingKind, Lease, LeaseId, Span, Target};
use gpulease::schedule::view;
use gpulease::wire::{self, api};

use crate::cluster::{Cluster, caller, lease_in};

const HOUR: Span = Span::secs(3_600);

/// Nodes `n1` and so on.
fn fleet(nodes: usize, gpus: usize) -> Cluster {
    let mut cluster = Cluster::new();
    cluster.began_unix_ms = Some(1_800_000_000_000);
    (1..=nodes).for_each(|number| cluster.join(&format!("n{number}"), gpus));
    cluster
}

fn job(request: api::Request) -> api::SubmitJobRequest {
    api::SubmitJobRequest::new(request, ["work"])
}

fn timed(gpus: f64, limit: Span) -> api::SubmitJobRequest {
    job(message!(Request { gpus: Some(gpus), time_limit_ms: Some(limit.as_millis()) }))
}

#[track_caller]
fn refused(answer: Answer, words: &str) {
    let message = answer.expect_err("it is refused").message;
    assert!(message.contains(words), "{message}");
}

impl Cluster {
    fn submit_as(&mut self, user: &str, job: &api::SubmitJobRequest) -> Answer {
        self.call(user, Call::Submit(Box::new(wire::job_from(&caller(user), job).unwrap())))
    }

    #[track_caller]
    fn add(&mut self, user: &str, job: &api::SubmitJobRequest) -> LeaseId {
        lease_in(self.submit_as(user, job)).lease.id
    }

    fn update(&mut self, user: &str, id: LeaseId, mut call: api::UpdateJobRequest) -> Answer {
        (call.id, call.with_array) = (id, true);
        let fresh_id = self.commits.len().to_string();
        self.call(user, Call::Update(Box::new(wire::update_from(&call, &fresh_id).unwrap())))
    }

    fn apply_policy(&mut self, text: &str) {
        let policy = parse_policy(&Source { path: "policy.toml".into(), text: text.into() }).unwrap();
        self.call("admin", Call::SetPolicy(Box::new(wire::policy_from(&policy).unwrap()))).unwrap();
    }

    fn job(&self, id: LeaseId) -> &Lease {
        self.replica.lease(id).unwrap()
    }

    fn nodes_of(&self, id: LeaseId) -> Vec<String> {
        self.job(id)
            .held()
            .iter()
            .flat_map(|grant| &grant.slices)
            .map(|slice| slice.node.to_string())
            .collect()
    }

    fn reason(&self, id: LeaseId) -> String {
        view(&self.replica, self.replica.lease(id).unwrap()).reason.unwrap().to_string()
    }

    /// Ends the attempt under way on all its nodes.
    fn end(&mut self, id: LeaseId, kind: EndingKind) {
        let (token, was_noticed) = (self.job(id).held().unwrap().token, self.job(id).notice().is_some());
        for node in self.nodes_of(id) {
            let ending = gpulease::model::Ending { kind, was_noticed, ..gpulease::model::Ending::lost("") };
            self.hear(gpulease::model::Report { ended: vec![(token, 0, ending)], ..self.report_of(&node) });
        }
    }

    /// Lets time pass while every agent reports what it should be running.
    fn run_for(&mut self, span: Span) {
        let end = self.now + span;
        while self.now < end {
            self.advance_to(end.min(self.now + Span::millis(400)));
            for state in self.replica.clone().nodes("") {
                let tokens = self.replica.holders(state).filter_map(|lease| lease.token_on(&state.node.name));
                let running = tokens.map(|token| (token, 0)).collect();
                self.hear(gpulease::model::Report { running, ..self.report_of(&state.node.name) });
            }
        }
    }
}
