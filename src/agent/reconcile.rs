//! The agent's one loop: reports, polls, and the news of whatever runs aside.

use std::path::Path;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{Fuse, FusedFuture, LocalBoxFuture};
use tokio::task::JoinHandle;
use tokio::time::{Instant, MissedTickBehavior, sleep_until, timeout_at};

use super::home::Home;
use super::jobs::relay;
use super::jobs::streams::Streams;
use super::news::NewsSender;
use super::readiness::Readiness;
use super::state::State;
use super::{Fault, Settings};
use crate::client::{self, Client, Pace};
use crate::config::{ClientConfig, Trust};
use crate::model::{Span, Time};
use crate::wire::api;

/// A call is made afresh, with the latest news, after this long.
const CALL_TIMEOUT: Duration = Duration::from_secs(3);
const POLL_WAIT: Span = Span::secs(30);
const TICK: Duration = Duration::from_secs(1);
/// The first report waits this long for the GPUs and the checks, so that a restart does not close the node.
const FIRST_LOOK: Duration = Duration::from_secs(2);
/// Measurements that have not changed are sent again after this long.
const MEASURE_AGAIN: Duration = Duration::from_secs(10);

/// Never ready while no call is under way.
type Call<T> = Fuse<LocalBoxFuture<'static, client::Result<T>>>;

struct Agent {
    state: State,
    client: Client,
    pace: Pace,
    report: Call<(api::ReportResponse, Time, Option<api::Node>)>,
    reported: Instant,
    poll: Call<api::PollResponse>,
    /// A report's answer had this stamp. If no poll has brought it by then, the poll is at a deposed leader.
    overdue: Option<(u64, Instant)>,
    /// The stamp in the last report.
    reported_stamp: u64,
    /// The revision of the trusted CAs in the last report.
    reported_ca_revision: u64,
    has_reported_shutdown: bool,
    is_in_touch: bool,
    has_warned_of_ca: bool,
    is_closed: bool,
    streams: Streams,
    measuring: Option<JoinHandle<Option<(api::MeasureRequest, Instant)>>>,
}

/// Fails if the agent cannot go on. Its jobs do. It is `ready` once it has adopted them.
/// When `shutdown` comes, it ends its jobs and returns.
pub async fn run(
    dir: &Path,
    settings: Settings,
    config: &ClientConfig,
    ready: impl FnOnce(),
    shutdown: impl Future<Output = ()>,
) -> Result<(), Fault> {
    let home = Home::open(dir, &Trust::new(&config.ca), &settings.name, settings.kept_logs_size.0 << 20)?;
    let cluster = home.cluster.clone();
    let (news_sender, mut inbox) = NewsSender::open();
    let client = Client::for_agent(config)?.with_timeout(CALL_TIMEOUT);
    let mut state = State::new(settings, home, &cluster, client.clone(), news_sender)?;
    let due = Instant::now() + FIRST_LOOK;
    ready();
    while (!state.has_findings() || state.readiness == Readiness::Unknown)
        && let Ok(Some(news)) = timeout_at(due, inbox.recv()).await
    {
        state.take_in(news);
    }
    let sending =
        state.output_ends.start(state.home.paths.clone(), client.clone(), state.settings.name.clone());
    let (report, poll, reported) = (Fuse::terminated(), Fuse::terminated(), Instant::now());
    let mut agent = Agent {
        state,
        client,
        pace: Pace::default(),
        report,
        reported,
        poll,
        overdue: None,
        reported_stamp: 0,
        reported_ca_revision: 0,
        has_reported_shutdown: false,
        is_in_touch: false,
        has_warned_of_ca: false,
        is_closed: false,
        streams: Streams::default(),
        measuring: None,
    };
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut shutdown = std::pin::pin!(shutdown.fuse());
    loop {
        agent.state.act();
        if agent.state.has_finished_shutdown() {
            sending.finish().await;
            return Ok(());
        }
        let report_at = agent.make_calls();
        tokio::select! {
            answer = &mut agent.report => agent.heard(answer)?,
            () = &mut shutdown => agent.state.begin_shutdown(),
            answer = &mut agent.poll => agent.polled(answer)?,
            Some(news) = inbox.recv() => {
                agent.state.take_in(news);
                agent.measure();
            }
            events = agent.state.xids.next() => {
                agent.state.note_xids(&events);
                agent.state.review();
            }
            _ = ticks.tick() => {
                agent.state.home.check()?;
                agent.state.look_after_jobs();
                agent.measure();
            }
            () = sleep_until(report_at), if agent.report.is_terminated() => {}
        }
    }
}

impl Agent {
    /// Returns when the next report is due.
    fn make_calls(&mut self) -> Instant {
        let interval = self.state.reconciler.interval(self.state.settings.ttl).into();
        let report_at = self.reported + interval;
        // A rotation waits to hear that every agent has the new CA.
        self.state.is_dirty |= self.client.ca_revision() > self.reported_ca_revision;
        if self.report.is_terminated() && (self.state.is_dirty || Instant::now() >= report_at) {
            let (client, report) = (self.pace.for_report(&self.client, interval), self.state.report());
            (self.reported, self.reported_stamp) = (Instant::now(), report.stamp);
            self.reported_ca_revision = self.client.ca_revision();
            self.has_reported_shutdown = report.is_shutting_down;
            let hardware = report.hardware.clone();
            self.report =
                async move { client.report(report).await.map(|(heard, sent)| (heard, sent, hardware)) }
                    .boxed_local()
                    .fuse();
        }
        self.overdue = self.overdue.filter(|&(stamp, _)| stamp > self.state.reconciler.stamp());
        let is_overdue = self.overdue.take_if(|(_, due)| Instant::now() >= *due).is_some();
        if let Some(after) = self.state.reconciler.seen().filter(|_| self.poll.is_terminated() || is_overdue)
        {
            let (client, node, known) =
                (self.pace.for_others(&self.client), self.state.settings.name.clone(), self.state.known());
            let poll = api::PollRequest { node, after, known, wait_ms: POLL_WAIT.as_millis() };
            self.poll = async move { client.poll(poll).await }.boxed_local().fuse();
        }
        report_at
    }

    fn heard(
        &mut self,
        answer: client::Result<(api::ReportResponse, Time, Option<api::Node>)>,
    ) -> client::Result<()> {
        let (response, sent, hardware) = match answer {
            Err(error @ client::Error::Unreachable { .. }) => {
                let is_ca_news =
                    error.met_unknown_ca() && !std::mem::replace(&mut self.has_warned_of_ca, true);
                let was_in_touch = std::mem::replace(&mut self.is_in_touch, false);
                if was_in_touch || is_ca_news || self.state.reconciler.seen().is_none() {
                    tracing::warn!("{error}");
                }
                self.state.is_dirty = true;
                return Ok(());
            }
            answer => answer?,
        };
        if !std::mem::replace(&mut self.is_in_touch, true) {
            tracing::info!("in touch with the cluster");
            self.has_warned_of_ca = false;
        }
        (self.is_closed, self.pace) = (response.is_closed, Pace::of(&response));
        self.overdue.get_or_insert((response.stamp, Instant::now() + TICK / 2));
        if let Some(shutdown) = &mut self.state.shutdown {
            shutdown.is_known |= self.has_reported_shutdown;
        }
        self.state.heard(sent, hardware, response);
        self.hasten_opening();
        Ok(())
    }

    /// A closed node opens only on a report with the latest stamp, so that need not wait its turn.
    fn hasten_opening(&mut self) {
        self.state.is_dirty |= self.is_closed && self.state.reconciler.stamp() > self.reported_stamp;
    }

    fn polled(&mut self, answer: client::Result<api::PollResponse>) -> client::Result<()> {
        let mut response = match answer {
            Err(client::Error::Unreachable { .. }) => return Ok(()),
            answer => answer?,
        };
        let errands = std::mem::take(&mut response.errands);
        if response.stamp > 0 {
            self.state.desired(response);
            self.hasten_opening();
        }
        for dispatch in errands {
            let (client, node, paths) =
                (self.client.clone(), self.state.settings.name.clone(), self.state.home.paths.clone());
            let (id, errand) = match dispatch.stream {
                Some(_) => (dispatch.id, self.streams.start(&client, paths, dispatch).boxed()),
                None => (dispatch.id, relay::run(paths, dispatch).boxed()),
            };
            tokio::spawn(async move {
                let result = errand.await;
                if result.is_some() {
                    let _its_caller_tries_again =
                        client.deliver(api::DeliverRequest { node, id, result }).await;
                }
            });
        }
        Ok(())
    }

    /// Aside, and one at a time.
    fn measure(&mut self) {
        let Some(measured) = self.state.measurements() else { return };
        if self.measuring.as_ref().is_some_and(|task| !task.is_finished()) {
            return;
        }
        let last = self.measuring.take().and_then(|task| task.now_or_never()?.ok()?);
        let (client, gap) = (self.pace.for_others(&self.client), self.pace.measure_gap);
        self.measuring = Some(tokio::spawn(async move {
            match last.filter(|(last, sent)| {
                sent.elapsed() < gap || (*last == measured && sent.elapsed() < MEASURE_AGAIN)
            }) {
                None => client.measure(measured.clone()).await.ok().map(|()| (measured, Instant::now())),
                unchanged => unchanged,
            }
        }));
    }
}
