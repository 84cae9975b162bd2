//! Simulated agents and their jobs. The jobs fit on no other node, and nothing else fits on these.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::JoinSet;

use super::agent::{Acknowledgement, Agent, Tally};
use super::loops::{Figures, measure_cycles};
use crate::client::{Client, Error, Result};
use crate::config::random_hex;
use crate::input::simulated_node;
use crate::model::{BENCH_PREFIX, DEFAULT_QUEUE, Format, Refusal, RefusalKind, limits};
use crate::wire::api;

pub const GPUS_PER_AGENT: usize = 8;
/// An earlier leader would give clients' leases to the nodes of a benchmark.
const LEAST_FORMAT: Format = 5;
const FORMAT_WAIT: Duration = Duration::from_secs(2);
/// Agents that join at one time.
const JOINING: usize = 128;
/// The longest wait for the next node to open or job to start.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Fleet {
    client: Client,
    /// The account of its jobs, the model of its GPUs, and what the names of its nodes begin with.
    name: Arc<str>,
    queue: String,
    tally: Arc<Tally>,
    orders: Vec<mpsc::UnboundedSender<Acknowledgement>>,
    agents: JoinSet<Result<()>>,
    queued: usize,
}

fn stalled(what: &str) -> Error {
    let advice = "look for a limit in the policy with `gpulease why`";
    Refusal::new(RefusalKind::NoRoom, format!("no {what} within {} s; {advice}", PATIENCE.as_secs())).into()
}

async fn take(permits: &Semaphore, what: &str) -> Result<()> {
    let permit = tokio::time::timeout(PATIENCE, permits.acquire()).await;
    permit.ok().and_then(std::result::Result::ok).map(|permit| permit.forget()).ok_or_else(|| stalled(what))
}

/// The queue that was asked for, or else the user's own. Real work must not depend on what it holds.
async fn harmless_queue(client: &Client, user: &str, asked: Option<&str>) -> Result<String> {
    let (all, none) = (client.queues().await?.queues, api::Queue::default());
    let listing = all.iter().filter(|it| it.settings.iter().any(|it| it.members.iter().any(|it| it == user)));
    let own = listing.max_by_key(|it| it.path.len()).map_or(DEFAULT_QUEUE, |it| &it.name);
    let name = asked.unwrap_or(own);
    let Some(queue) = all.iter().find(|it| it.name == name) else {
        let message = format!("there is no queue {name:?}; `gpulease queues` lists them");
        return Err(Refusal::new(RefusalKind::NotFound, message).into());
    };
    for above in all.iter().filter(|it| queue.path.contains(&it.name)) {
        let api::Queue { guarantee, limit, budget_gpu_hours, .. } = above.settings.as_ref().unwrap_or(&none);
        if budget_gpu_hours.is_some() || guarantee.iter().chain(limit).any(|it| !it.gpus.is_empty()) {
            let message = format!(
                "the simulated GPUs would use up the guarantee, limit or budget of queue {:?}; \
                 give --queue one that has none, and none above it",
                above.name
            );
            return Err(Refusal::new(RefusalKind::Conflict, message).into());
        }
    }
    Ok(name.into())
}

impl Fleet {
    pub async fn new(client: &Client, queue: Option<&str>) -> Result<Fleet> {
        let caller = client.who_am_i().await?;
        if caller.role != "admin" {
            return Err(Refusal::new(RefusalKind::Forbidden, "simulated agents need an admin's token").into());
        }
        // The format of a cluster that has just been made or upgraded rises a moment later.
        let deadline = Instant::now() + FORMAT_WAIT;
        while client.status().await?.format < LEAST_FORMAT.into() {
            if Instant::now() >= deadline {
                let message =
                    format!("simulated agents need format {LEAST_FORMAT}; upgrade the coordinators");
                return Err(Refusal::new(RefusalKind::Conflict, message).into());
            }
            tokio::time::sleep(FORMAT_WAIT / 10).await;
        }
        let queue = harmless_queue(client, &caller.user, queue).await?;
        let (name, (tally, orders, agents)) =
            (format!("{BENCH_PREFIX}{}", random_hex(2)), Default::default());
        Ok(Fleet { client: client.clone(), name: name.into(), queue, tally, orders, agents, queued: 0 })
    }

    fn job(&self, priority: u32) -> api::SubmitJobRequest {
        let name = &*self.name;
        let request = api::Request { models: vec![name.into()], priority, ..Default::default() };
        let job = api::SubmitJobRequest::new(request.with_name(name).with_queue(&self.queue), ["true"]);
        api::SubmitJobRequest { run_as: Some(name.into()), ..job }
    }

    /// Returns once every node is open. The agents take turns at the `connections`.
    pub async fn join(&mut self, agents: usize, connections: &[Client]) -> Result<()> {
        for (number, connection) in (0..agents).zip(connections.iter().cycle()) {
            if number >= JOINING {
                self.await_opening().await?;
            }
            let spec = format!("{GPUS_PER_AGENT}xH100");
            let mut node =
                simulated_node(&format!("{}-{number}", self.name), &spec).map_err(Refusal::from)?;
            node.gpus.iter_mut().for_each(|gpu| gpu.model = self.name.to_string());
            let only_account = Some(self.name.to_string());
            node.host = Some(api::Host { address: "localhost".into(), only_account, ..Default::default() });
            let (orders, inbox) = mpsc::unbounded_channel();
            self.orders.push(orders);
            self.agents.spawn(Agent::new(connection, node, self.tally.clone()).run(inbox));
        }
        for _ in 0..agents.min(JOINING) {
            self.await_opening().await?;
        }
        Ok(())
    }

    async fn await_opening(&mut self) -> Result<()> {
        tokio::select! {
            opened = take(&self.tally.opened, "node has opened") => opened,
            Some(Ok(Err(refused))) = self.agents.join_next() => Err(refused),
        }
    }

    pub fn gpus(&self) -> usize {
        self.orders.len() * GPUS_PER_AGENT
    }

    /// Starts a job on every GPU, and queues so many more.
    pub async fn fill(&mut self, queued: usize) -> Result<()> {
        let (mut left, mut idle) = (self.gpus() + queued, self.gpus());
        while let size @ 1.. = left.min(limits::ARRAY_JOBS) {
            let array = (0..size as u32).collect();
            self.client.submit_job(api::SubmitJobRequest { array, ..self.job(0) }).await?;
            for _ in 0..size.min(idle) {
                take(&self.tally.started, "job has started").await?;
            }
            (left, idle) = (left - size, idle.saturating_sub(size));
        }
        self.queued += queued;
        Ok(())
    }

    /// In a cycle an agent reports the end of a job, and hears of the one that takes its place.
    pub async fn grants(&mut self, clients: u32, duration: Duration, most: usize) -> Result<Figures> {
        let (orders, next) =
            (Arc::new(self.orders.clone()), Arc::new(AtomicUsize::new(fastrand::usize(..1 << 20))));
        let cycle = move |_| {
            let (order, started) = oneshot::channel();
            let _stopped = orders[next.fetch_add(1, Relaxed) % orders.len()].send(order);
            async move {
                let started = tokio::time::timeout(PATIENCE, started).await;
                started.ok().and_then(std::result::Result::ok).ok_or_else(|| stalled("job has started"))
            }
        };
        // With more cycles at once than agents, an agent could be asked to end more jobs than it has.
        let clients = clients.min(GPUS_PER_AGENT.max(self.orders.len()) as u32);
        let figures = measure_cycles(clients, duration, most.min(self.queued) as u64, cycle).await?;
        self.queued -= figures.cycles as usize;
        Ok(figures)
    }

    /// In a cycle a stronger job is submitted, its victim gets notice and ends, and the job starts.
    /// The stronger jobs stay, so all calls together can make as many cycles as there are GPUs.
    pub async fn preemptions(&self, clients: u32, duration: Duration, most: usize) -> Result<Figures> {
        let (client, job, tally) = (self.client.clone(), self.job(1), self.tally.clone());
        let cycle = move |_| {
            let (client, job, tally) = (client.clone(), job.clone(), tally.clone());
            async move {
                client.submit_job(job).await?;
                take(&tally.started_alone, "job has preempted another").await
            }
        };
        let left = self.gpus().saturating_sub(self.preempted() as usize);
        measure_cycles(clients, duration, most.min(left) as u64, cycle).await
    }

    pub fn preempted(&self) -> u64 {
        self.tally.preempted.load(Relaxed)
    }

    /// How often the cluster has given up on an agent that was there all along.
    pub fn lost_sessions(&self) -> u64 {
        self.tally.lost.load(Relaxed)
    }

    /// The longest that any agent has gone between two answered reports.
    pub fn longest_gap_ms(&self) -> u64 {
        self.tally.longest_gap_ms.load(Relaxed)
    }

    /// Stops the agents, and returns what [`super::sweep`] takes to remove all that is left of them.
    pub async fn stop(mut self) -> Arc<str> {
        while !self.orders.is_empty() {
            let stopping = self.orders.drain(self.orders.len().saturating_sub(JOINING)..).count();
            for _ in 0..stopping {
                self.agents.join_next().await;
            }
        }
        self.name
    }
}
