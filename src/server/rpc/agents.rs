//! The service that agents call.

use std::collections::BTreeSet;
use std::time::Duration;

use prost::Message;
use tokio::time::{Instant, sleep_until};
use tonic::metadata::MetadataMap;
use tonic::{Request, Response, Result};

use crate::config::unix_ms;
use crate::leader::{Call, Reply};
use crate::ledger::{Ledger, NodeState};
use crate::model::{Caller, Lease, NodeName, Span, limits};
use crate::raft::Subject;
use crate::server::{Coordinator, Route};
use crate::wire::api::agents_server::Agents;
use crate::wire::{self, api, unavailable, within};

/// What a whole fleet may send in a second: calls again after the loss of a leader, and measurements.
const RETRIES_PER_SECOND: u64 = 2_500;
const MEASUREMENTS_PER_SECOND: u64 = 250;
/// In a fleet of so many nodes, reports without news wait for the next such beat, and share a log entry.
const LARGE_FLEET: u64 = 200;
const BEAT_MS: u64 = 25;

fn measure_gap_ms(nodes: u64) -> u64 {
    nodes * 1_000 / MEASUREMENTS_PER_SECOND
}

impl Coordinator {
    fn fleet_size(&self) -> u64 {
        self.member.replica.peek(|applied| applied.ledger.node_count()) as u64
    }

    async fn agent_of(&self, metadata: &MetadataMap, node: &str) -> Result<(Caller, NodeName)> {
        let (caller, node) = (self.caller(metadata).await?, NodeName::parse("node name", node)?);
        crate::access::check_speaks_for(&caller, &node)?;
        Ok((caller, node))
    }
}

fn launch(ledger: &Ledger, lease: &Lease, node: &NodeName) -> Option<api::Launch> {
    let (spec, first) = (&lease.job.as_ref()?.spec, ledger.node(&lease.slices().first()?.node)?);
    let blobs = [ledger.blob(&spec.program)?, ledger.blob(&spec.environment)?];
    let launch = wire::launch_to(lease, node, (&first.node, first.session.as_ref()?), blobs)?;
    let launch = api::Launch { queue: ledger.rules().queue_node_of(lease).name.to_string(), ..launch };
    match &spec.snapshot {
        Some(snapshot) => wire::with_snapshot(launch, lease, ledger.blob(snapshot)?),
        None => Some(launch),
    }
}

fn wanted(ledger: &Ledger, state: &NodeState, known: &BTreeSet<u64>) -> Vec<api::Wanted> {
    let mut bytes = 0;
    let each = ledger.at_work(state).filter_map(|(part, lease)| {
        let mut wanted = wire::wanted_to(lease, lease.job.as_ref()?, part.token);
        if bytes < limits::PAGE_BYTES && !known.contains(&part.token) {
            wanted.launch = launch(ledger, lease, &part.node);
            bytes += wanted.encoded_len();
        }
        Some(wanted)
    });
    each.collect()
}

#[tonic::async_trait]
impl Agents for Coordinator {
    async fn report(&self, call: Request<api::ReportRequest>) -> Result<Response<api::ReportResponse>> {
        let (caller, _) = self.agent_of(call.metadata(), &call.get_ref().node).await?;
        let (report, nodes) = (wire::report_from(call.get_ref())?, self.fleet_size());
        self.check_report(&report).await?;
        self.roll_call.note(&report.name);
        self.note_agents_ca(&report.name, call.metadata().as_ref());
        self.note_agents_format(&report.name, call.get_ref().format);
        if nodes >= LARGE_FLEET && report.ended.is_empty() && report.node.is_none() {
            tokio::time::sleep(Duration::from_millis(BEAT_MS - unix_ms() % BEAT_MS)).await;
        }
        match self.change(caller, Call::Report(Box::new(report))).await? {
            Reply::Heard(heard) => Ok(Response::new(api::ReportResponse {
                stagger_ms: nodes * 1_000 / RETRIES_PER_SECOND,
                measure_gap_ms: measure_gap_ms(nodes),
                ..wire::heard_to(heard)
            })),
            _ => Err(crate::server::answers::wrong_answer()),
        }
    }

    /// Asks no quorum: what is applied has committed, and the agent can tell an old stamp.
    async fn poll(&self, call: Request<api::PollRequest>) -> Result<Response<api::PollResponse>> {
        let (_, node) = self.agent_of(call.metadata(), &call.get_ref().node).await?;
        self.check_poll(&node, call.get_ref()).await?;
        self.roll_call.note(&node);
        self.errands.note_heard(&node);
        let call = call.into_inner();
        let deadline = Instant::now()
            + within("wait_ms", Span::millis(call.wait_ms), Span(0), limits::LONG_POLL)?.into();
        let (known, mut route) = (call.known.into_iter().collect(), self.route.clone());
        loop {
            let mut changes = self.member.replica.watch(Subject::Node(node.clone()));
            let mut mail = self.errands.watch(&node);
            if *route.borrow_and_update() != Route::Here {
                return Err(unavailable("the leader has changed"));
            }
            let mut response = api::PollResponse { errands: self.errands.take(&node), ..Default::default() };
            let ledger = self.member.replica.applied().ledger;
            if let Some(state) = ledger.node(&node)
                && let Some(session) = state.session.as_ref().filter(|session| session.stamp > call.after)
            {
                (response.stamp, response.wanted) = (session.stamp, wanted(&ledger, state, &known));
                (response.backup_token, response.is_recovering) =
                    (ledger.backup_token(), ledger.recovery().is_some());
            }
            drop(ledger);
            if response.stamp > 0 || !response.errands.is_empty() || Instant::now() >= deadline {
                return Ok(Response::new(response));
            }
            tokio::select! {
                () = changes.changed() => {}
                _ = mail.changed() => {}
                _ = route.changed() => {}
                () = sleep_until(deadline) => {}
            }
        }
    }

    async fn deliver(&self, call: Request<api::DeliverRequest>) -> Result<Response<api::DeliverResponse>> {
        let (_, node) = self.agent_of(call.metadata(), &call.get_ref().node).await?;
        let api::DeliverRequest { id, result, .. } = call.into_inner();
        self.errands.deliver(&node, id, result.unwrap_or_default());
        Ok(Response::new(api::DeliverResponse {}))
    }

    async fn keep_output(
        &self,
        call: Request<api::KeepOutputRequest>,
    ) -> Result<Response<api::KeepOutputResponse>> {
        let (_, node) = self.agent_of(call.metadata(), &call.get_ref().node).await?;
        self.keep_output_ends(&node, call.into_inner()).await.map(Response::new)
    }

    async fn fetch_snapshot(
        &self,
        call: Request<api::FetchSnapshotRequest>,
    ) -> Result<Response<api::SnapshotPart>> {
        let (_, node) = self.agent_of(call.metadata(), &call.get_ref().node).await?;
        self.serve_snapshot(&node, call.get_ref()).await.map(Response::new)
    }

    async fn measure(&self, call: Request<api::MeasureRequest>) -> Result<Response<api::MeasureResponse>> {
        let (_, node) = self.agent_of(call.metadata(), &call.get_ref().node).await?;
        if self.member.replica.peek(|applied| applied.ledger.node(&node).is_some()) {
            self.telemetry.put(
                node,
                call.into_inner(),
                Duration::from_millis(measure_gap_ms(self.fleet_size())),
            )?;
        }
        Ok(Response::new(api::MeasureResponse {}))
    }
}
