//! A simulated agent. It makes a real agent's calls at a real agent's pace, and starts no process.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Fuse, FusedFuture};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::{Instant, sleep_until};

use crate::client::{Client, Error, Pace, Result};
use crate::model::{FORMAT, FencingToken, Span, limits};
use crate::wire::api;

pub const AGENT_TTL: Span = Span::secs(20);
const REPORT_EVERY: Duration = Duration::from_secs(5);
/// As on GPUs whose use is never the same twice.
const MEASURE_EVERY: Duration = Duration::from_secs(1);
const POLL_LAG: Duration = Duration::from_millis(500);
const POLL_WAIT: Span = Span::secs(30);
const CALL_TIMEOUT: Duration = Duration::from_secs(3);

/// What all the agents of a fleet have seen.
pub struct Tally {
    /// A permit for each node that has opened, for each start of a job of an array, and for each of another job.
    pub opened: Semaphore,
    pub started: Semaphore,
    pub started_alone: Semaphore,
    pub preempted: AtomicU64,
    /// How often an open node has been closed.
    pub lost: AtomicU64,
    /// The longest that an agent of an open node has gone between two answered reports.
    pub longest_gap_ms: AtomicU64,
}

impl Default for Tally {
    fn default() -> Tally {
        let [opened, started, started_alone] = [0; 3].map(Semaphore::new);
        Tally {
            opened,
            started,
            started_alone,
            preempted: 0.into(),
            lost: 0.into(),
            longest_gap_ms: 0.into(),
        }
    }
}

/// Ends one job, and is answered when another has started on the node.
pub type Acknowledgement = oneshot::Sender<()>;

type Call<T> = Fuse<BoxFuture<'static, Result<T>>>;

pub struct Agent {
    client: Client,
    pace: Pace,
    hardware: api::Node,
    tally: Arc<Tally>,
    is_known: bool,
    is_open: bool,
    has_opened: bool,
    is_dirty: bool,
    stamp: u64,
    answered_at: Instant,
    /// A report's answer had this stamp. If no poll has brought it by then, another is made.
    overdue: Option<(u64, Instant)>,
    attempts: BTreeMap<FencingToken, Option<api::Ending>>,
    orders: VecDeque<Acknowledgement>,
}

fn ending(code: u32, was_noticed: bool) -> Option<api::Ending> {
    Some(api::Ending { code: Some(code), was_noticed, ..Default::default() })
}

/// `None` if the call is to be made afresh.
fn answered<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::Unreachable { .. }) => Ok(None),
        result => result.map(Some),
    }
}

impl Agent {
    pub fn new(client: &Client, hardware: api::Node, tally: Arc<Tally>) -> Agent {
        let (client, attempts, orders) =
            (client.with_timeout(CALL_TIMEOUT), BTreeMap::new(), VecDeque::new());
        let (is_known, is_open, has_opened, is_dirty) = (false, false, false, true);
        Agent {
            client,
            pace: Pace::default(),
            overdue: None,
            hardware,
            tally,
            is_known,
            is_open,
            has_opened,
            is_dirty,
            stamp: 0,
            answered_at: Instant::now(),
            attempts,
            orders,
        }
    }

    /// Until the sender of `orders` is dropped. Its last report then lets the node fall silent at once.
    pub async fn run(mut self, mut orders: mpsc::UnboundedReceiver<Acknowledgement>) -> Result<()> {
        let (mut report, mut poll): (Call<_>, Call<_>) = (Fuse::terminated(), Fuse::terminated());
        // Agents that have been started together would else stay in step.
        let mut report_at = Instant::now() + REPORT_EVERY.mul_f64(fastrand::f64());
        let mut measure_at = Instant::now() + REPORT_EVERY.mul_f64(fastrand::f64());
        loop {
            let now = Instant::now();
            if report.is_terminated() && (self.is_dirty || now >= report_at) {
                report_at = if self.has_opened || now >= report_at { now + REPORT_EVERY } else { report_at };
                let (client, call) =
                    (self.pace.for_report(&self.client, REPORT_EVERY), self.report(AGENT_TTL));
                report = async move { client.report(call).await }.boxed().fuse();
            }
            self.overdue = self.overdue.filter(|&(stamp, _)| stamp > self.stamp);
            let is_overdue = self.overdue.take_if(|(_, due)| now >= *due).is_some();
            if (poll.is_terminated() || is_overdue) && self.is_known {
                let (client, node, known) = (
                    self.pace.for_others(&self.client),
                    self.hardware.name.clone(),
                    self.attempts.keys().copied().collect(),
                );
                let call =
                    api::PollRequest { node, after: self.stamp, known, wait_ms: POLL_WAIT.as_millis() };
                poll = async move { client.poll(call).await }.boxed().fuse();
            }
            if now >= measure_at {
                measure_at =
                    now + MEASURE_EVERY.max(self.pace.measure_gap).mul_f64(1.0 + fastrand::f64() / 8.0);
                self.measure();
            }
            tokio::select! {
                answer = &mut report => match answered(answer)? {
                    Some((answer, _)) => self.heard(&answer),
                    None => self.is_dirty = true,
                },
                answer = &mut poll => answered(answer)?.into_iter().for_each(|answer| self.polled(answer)),
                order = orders.recv() => match order {
                    Some(order) => self.end_one(order),
                    None => break,
                },
                () = sleep_until(self.overdue.map_or(report_at, |(_, due)| due.min(report_at)).min(measure_at)), if report.is_terminated() => {}
            }
        }
        // One that came later would bring the long TTL back.
        if !report.is_terminated() {
            answered(report.await)?;
        }
        drop(poll);
        let last = self.report(limits::MIN_TERM);
        answered(self.client.report(last).await).map(drop)
    }

    fn report(&mut self, ttl: Span) -> api::ReportRequest {
        self.is_dirty = false;
        let state = |(&token, ending): (&FencingToken, &Option<api::Ending>)| api::AttemptState {
            token,
            ending: ending.clone(),
            ..Default::default()
        };
        api::ReportRequest {
            node: self.hardware.name.clone(),
            agent: 1,
            run: 1,
            ttl_ms: ttl.as_millis(),
            hardware: (!self.is_known).then(|| self.hardware.clone()),
            stamp: self.stamp,
            attempts: self.attempts.iter().map(state).collect(),
            findings: Some(Default::default()),
            format: Some(FORMAT.into()),
            ..Default::default()
        }
    }

    fn measure(&self) {
        let usage = api::Usage { utilization: Some(fastrand::f64()), used_mib: Some(0) };
        let call = api::MeasureRequest {
            node: self.hardware.name.clone(),
            gpus: self.hardware.gpus.iter().map(|gpu| (gpu.uuid.clone(), usage)).collect(),
            attempts: self.attempts.keys().map(|&token| (token, usage)).collect(),
            pulling: Vec::new(),
        };
        let client = self.pace.for_others(&self.client);
        tokio::spawn(async move { client.measure(call).await });
    }

    fn heard(&mut self, answer: &api::ReportResponse) {
        (self.is_known, self.pace) = (answer.stamp > 0, Pace::of(answer));
        self.overdue.get_or_insert((answer.stamp, Instant::now() + POLL_LAG));
        let gap = std::mem::replace(&mut self.answered_at, Instant::now()).elapsed();
        if self.has_opened {
            self.tally.longest_gap_ms.fetch_max(gap.as_millis() as u64, Relaxed);
        }
        let is_open = self.is_known && !answer.is_closed;
        if std::mem::replace(&mut self.is_open, is_open) && !is_open {
            self.tally.lost.fetch_add(1, Relaxed);
        }
        if is_open && !std::mem::replace(&mut self.has_opened, true) {
            self.tally.opened.add_permits(1);
        }
        // A closed node opens on a report with the latest stamp.
        self.is_dirty |= !is_open && self.stamp >= answer.stamp;
    }

    fn polled(&mut self, answer: api::PollResponse) {
        if answer.stamp <= self.stamp {
            return;
        }
        self.stamp = answer.stamp;
        self.is_dirty |= !self.is_open;
        self.attempts.retain(|token, _| answer.wanted.iter().any(|wanted| wanted.token == *token));
        for wanted in answer.wanted {
            if let Some(launch) = wanted.launch.filter(|_| !self.attempts.contains_key(&wanted.token)) {
                if launch.array.is_some() { &self.tally.started } else { &self.tally.started_alone }
                    .add_permits(1);
                let _given_up = self.orders.pop_front().map(|order| order.send(()));
            }
            let state = self.attempts.entry(wanted.token).or_default();
            if wanted.notice.is_some() && state.is_none() {
                (*state, self.is_dirty) = (ending(143, true), true);
                self.tally.preempted.fetch_add(1, Relaxed);
            }
        }
    }

    fn end_one(&mut self, order: Acknowledgement) {
        if let Some(state) = self.attempts.values_mut().find(|state| state.is_none()) {
            (*state, self.is_dirty) = (ending(0, false), true);
        }
        self.orders.push_back(order);
    }
}
