//! The leader's CPU for a job while 20,000 wait, if their requests are equal and if they all differ.

use std::time::Duration;

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use gpulease::Client;
use gpulease::api::{self, Request, SubmitJobRequest, agents_client::AgentsClient};
use gpulease::config::tls;
use gpulease::model::{FORMAT, FencingToken};
use nix::unistd::Pid;
use tonic::transport::Channel;

use crate::cluster::Cluster;
use crate::process::cpu_seconds;
use crate::spread::Spread;
use crate::{Args, Result};

const WAITING: usize = 20_000;
const NODES: usize = 32;
const USERS: [usize; 3] = [1, 20, 200];
/// The jobs that end in one round, one at a time and then one on each node at once.
const SINGLE_ENDS: usize = 2 * NODES;
const BATCHED_ENDS: usize = 4 * NODES;
const SUBMITTERS: usize = 64;
const ATTEMPTS: usize = 3;
/// Of the agents and the jobs. Nobody renews, so that the leader's CPU goes to the jobs that end and start.
const TTL: Duration = Duration::from_secs(3_600);

/// What the requests differ in.
#[derive(Clone, Copy)]
enum Sweep {
    Nothing,
    Amounts,
    /// No more than seven fit on a node, so its last GPU stays free.
    LargeAmounts,
    LimitsAndNames,
    Everything,
}

const SWEEPS: [(Sweep, &str); 5] = [
    (Sweep::Nothing, "Nothing"),
    (Sweep::Amounts, "Memory and CPUs"),
    (Sweep::LargeAmounts, "Memory, so large that GPUs stay free"),
    (Sweep::LimitsAndNames, "Time limit, name and command"),
    (Sweep::Everything, "All of those, and 1, 2, 4 or 8 GPUs"),
];

impl Sweep {
    /// No two jobs get the same `step`.
    fn job(self, step: u64, random: &mut fastrand::Rng) -> SubmitJobRequest {
        let (mut request, mut word) = (Request::default().with_ttl(TTL), "train".to_string());
        (request.cpu_milli, request.memory_mib) = (Some(4_000), Some(16 << 10));
        if matches!(self, Sweep::Amounts | Sweep::Everything) {
            request.cpu_milli = Some(1_000 * random.u64(1..=16));
            request.memory_mib = Some((16 << 10) + step);
        }
        if matches!(self, Sweep::LargeAmounts) {
            request.memory_mib = Some((129 << 10) + step);
        }
        if matches!(self, Sweep::LimitsAndNames | Sweep::Everything) {
            request.time_limit_ms = Some(1_000 * (600 + 5 * step));
            // Predictions ignore the digits of a name.
            word = std::iter::repeat_with(|| random.lowercase()).take(8).collect();
        }
        if matches!(self, Sweep::Everything) {
            request.gpus = Some(f64::from(1 << random.u8(0..4)));
        }
        SubmitJobRequest::new(request.with_name(&word), ["train", &word])
    }
}

/// Stands in for the agent of one node. It calls only when a job ends.
struct Agent {
    client: AgentsClient<Channel>,
    authorization: String,
    node: String,
    stamp: u64,
    /// The oldest first.
    running: Vec<FencingToken>,
}

impl Agent {
    fn call<T>(&self, message: T) -> Result<tonic::Request<T>> {
        let mut call = tonic::Request::new(message);
        call.metadata_mut().insert("authorization", self.authorization.parse()?);
        Ok(call)
    }

    /// Reports, and then fetches what the node is to run. Returns whether the node is open.
    async fn report(&mut self, hardware: Option<api::Node>, ended: Option<FencingToken>) -> Result<bool> {
        let mut report = api::ReportRequest::default();
        (report.node, report.hardware, report.stamp) = (self.node.clone(), hardware, self.stamp);
        (report.agent, report.run, report.ttl_ms) = (1, 1, TTL.as_millis() as u64);
        for &token in &self.running {
            let (mut attempt, mut ending) = (api::AttemptState::default(), api::Ending::default());
            ending.code = Some(0);
            (attempt.token, attempt.ending) = (token, (Some(token) == ended).then_some(ending));
            report.attempts.push(attempt);
        }
        let report = self.call(report)?;
        let is_open = !self.client.report(report).await?.into_inner().is_closed;
        self.poll().await.map(|()| is_open)
    }

    async fn poll(&mut self) -> Result<()> {
        let mut poll = api::PollRequest::default();
        (poll.node, poll.known) = (self.node.clone(), self.running.clone());
        let poll = self.call(poll)?;
        let answer = self.client.poll(poll).await?.into_inner();
        if answer.stamp > 0 {
            self.stamp = answer.stamp;
            self.running = answer.wanted.iter().map(|wanted| wanted.token).collect();
            self.running.sort_unstable();
        }
        Ok(())
    }

    async fn join(cluster: &Cluster, channel: Channel, number: usize) -> Result<Agent> {
        let (node, authorization) = (format!("n{number}"), format!("Bearer {}", cluster.config.token));
        let (mut hardware, mut host) =
            (gpulease::input::simulated_node(&node, "8xH100")?, api::Host::default());
        host.address = "localhost".into();
        hardware.host = Some(host);
        let mut agent =
            Agent { client: AgentsClient::new(channel), authorization, node, stamp: 0, running: Vec::new() };
        agent.report(Some(hardware), None).await?;
        while !agent.report(None, None).await? {}
        Ok(agent)
    }

    async fn end_oldest(&mut self) -> Result<()> {
        if self.running.is_empty() {
            self.poll().await?;
        }
        let oldest = *self.running.first().ok_or("a node is idle while jobs wait")?;
        self.report(None, Some(oldest)).await?;
        if self.running.contains(&oldest) { Err("the end of a job was not recorded".into()) } else { Ok(()) }
    }
}

/// Microseconds of the leader's CPU for each of `jobs`.
async fn cost(leader: Pid, jobs: usize, work: impl Future<Output = Result<()>>) -> Result<f64> {
    let before = cpu_seconds(leader)?;
    work.await?;
    Ok((cpu_seconds(leader)? - before) * 1e6 / jobs as f64)
}

/// For each round: a submission, a job that ends alone, and one that ends with others.
type Costs = [Vec<f64>; 3];

/// After an election the CPU is not the leader's, so the case is measured again.
async fn measure(args: &Args, sweep: Sweep, users: usize) -> Result<Costs> {
    for _ in 0..ATTEMPTS {
        let cluster = Cluster::start(&["--no-agent"]).await?;
        // Predictions begin with the format, which rises a moment after a cluster is made.
        while cluster.client.status().await?.format < FORMAT.into() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        let (id, term) = (cluster.settled().await?, cluster.term().await?);
        let costs = costs_of_leader(args, &cluster, id, sweep, users).await;
        let has_same_leader = cluster.term().await? == term;
        cluster.stop().await?;
        if has_same_leader {
            return costs;
        }
        eprintln!("There was an election, so this case starts again.");
    }
    Err("there was an election in every attempt; run this on an idle machine".into())
}

async fn costs_of_leader(
    args: &Args,
    cluster: &Cluster,
    id: u64,
    sweep: Sweep,
    users: usize,
) -> Result<Costs> {
    let (leader, mut config) = (cluster.coordinator(id)?, cluster.config.clone());
    config.endpoints = vec![config.endpoints[id as usize - 1].clone()];
    let channel = tls::user_endpoint(&config.endpoints[0], &config.ca)?.connect().await?;
    let mut agents =
        try_join_all((0..NODES).map(|number| Agent::join(cluster, channel.clone(), number))).await?;
    let mut clients = Vec::new();
    for user in 0..users {
        // Only an admin may have this many different requests waiting.
        config.token = cluster.client.create_token(&format!("user{user}"), "admin").await?.1;
        clients.push(Client::new(&config)?);
    }

    let (rounds, mut random) = (args.rounds as usize, fastrand::Rng::with_seed(1));
    let mut steps: Vec<_> =
        (0..(WAITING + 8 * NODES + rounds * (SINGLE_ENDS + BATCHED_ENDS)) as u64).collect();
    random.shuffle(&mut steps);
    let [mut submitted, mut alone, mut together] = [const { Vec::new() }; 3];
    for part in steps.chunks(steps.len().div_ceil(rounds)) {
        let calls = part.iter().zip(clients.iter().cycle());
        let calls = calls.map(|(&step, client)| client.submit_job(sweep.job(step, &mut random)));
        let all = stream::iter(calls).buffer_unordered(SUBMITTERS).try_for_each(|_| async { Ok(()) });
        submitted.push(cost(leader, part.len(), async { Ok(all.await?) }).await?);
    }
    cluster.settled().await?;
    try_join_all(agents.iter_mut().map(Agent::poll)).await?;
    for _ in 0..rounds {
        let one_by_one = async {
            for number in 0..SINGLE_ENDS {
                agents[number % NODES].end_oldest().await?;
            }
            Ok(())
        };
        alone.push(cost(leader, SINGLE_ENDS, one_by_one).await?);
        let at_once = async {
            for _ in 0..BATCHED_ENDS / NODES {
                try_join_all(agents.iter_mut().map(Agent::end_oldest)).await?;
            }
            Ok(())
        };
        together.push(cost(leader, BATCHED_ENDS, at_once).await?);
    }
    Ok([submitted, alone, together])
}

pub async fn run(args: &Args) -> Result<()> {
    println!("Microseconds of the leader's CPU for a job, and the multiple of that with equal requests.\n");
    println!("| Users | The requests differ in | Submitted | Ends alone | Ends with {} others |", NODES - 1);
    println!("|---|---|---|---|---|");
    for users in USERS {
        let mut equal = None;
        for (sweep, name) in SWEEPS {
            let costs = measure(args, sweep, users).await?.map(|rounds| Spread::of(&rounds));
            let cells = costs.iter().zip(equal.get_or_insert(costs));
            let cells: Vec<_> =
                cells.map(|(cost, equal)| format!("{cost}, {:.1}", cost.median / equal.median)).collect();
            println!("| {users} | {name} | {} |", cells.join(" | "));
        }
    }
    Ok(())
}
