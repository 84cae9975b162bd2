//! The caller's side of a step, which `gpulease step` and `srun` share.
//!
//! [`create`] gets the step its place in the job. [`Run`] then starts its tasks, prints their output, gives them
//! input and signals, and tells of their exits. What to make of an exit or a signal is left to the command.

mod guard;
mod node;
mod output;
pub mod terminal;

use std::io::Read;
use std::time::Duration;

use nix::sys::signal::Signal;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

pub use guard::Guard;
use node::{Control, Node};
pub use output::{Destination, Output};

use crate::client::{self, Client, StepHandle};
use crate::model::limits;
use crate::wire::api::step_errand::{self, Action};
use crate::wire::api::step_result::Shortage;
use crate::wire::api::{self, Lease, StepStart, TaskExit};

/// The signals that a step's caller catches. Any of them may be its job's notice.
pub const CAUGHT: [Signal; 9] = [
    Signal::SIGINT,
    Signal::SIGTERM,
    Signal::SIGHUP,
    Signal::SIGQUIT,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGALRM,
    Signal::SIGXCPU,
    Signal::SIGWINCH,
];
/// Beyond the job's TTL, for which the caller's own node may be frozen.
const TIMEOUT_MARGIN_MS: u64 = 60_000;
const LONGEST_TIMEOUT_MS: u64 = 86_400_000;
const KEEPALIVE: Duration = Duration::from_secs(10);
const INPUT_BYTES: usize = 64 << 10;
/// How long the nodes have to confirm a kill. After that, the caller leaves the tasks to the step's timeout.
const KILL_PATIENCE: Duration = Duration::from_secs(32);
/// The exit code of a task that was killed.
pub const KILLED: u8 = 128 + Signal::SIGKILL as u8;
const PARTING: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Client(#[from] client::Error),
    #[error("{1}")]
    Refused(Shortage, String),
    #[error("other steps have the CPUs or GPUs that the step needs")]
    Busy,
    #[error("the job has ended")]
    JobEnded,
}

/// A step that has its number and its nodes.
pub struct Created {
    pub step: api::Step,
    handle: StepHandle,
    timeout_ms: u64,
}

/// Waits for other steps for as long as `is_patient` says so. That is asked after each try that has failed.
pub async fn create(
    client: &Client,
    job: &Lease,
    mut request: api::StepRequest,
    mut is_patient: impl FnMut() -> Option<Duration>,
) -> Result<Created, Error> {
    let ttl_ms = job.request.as_ref().map_or(0, api::Request::ttl_ms);
    let (handle, timeout_ms) =
        (client.step_handle(job), (ttl_ms + TIMEOUT_MARGIN_MS).min(LONGEST_TIMEOUT_MS));
    request.timeout_ms = timeout_ms;
    loop {
        let asked_at = tokio::time::Instant::now();
        let mut result = handle.insist(0, Action::Create(request.clone())).await?.ok_or(Error::JobEnded)?;
        if let Some(problem) = result.problem.take() {
            return Err(Error::Refused(result.shortage(), problem));
        }
        if let Some(step) = result.steps.pop() {
            return Ok(Created { step, handle, timeout_ms });
        }
        // A node that holds back many callers answers the others at once.
        let wait = Duration::from_millis(request.wait_ms.into());
        tokio::time::sleep_until(asked_at + wait.mul_f64(fastrand::f64())).await;
        request.wait_ms = is_patient().ok_or(Error::Busy)?.min(limits::ERRAND_WAIT.into()).as_millis() as u32;
    }
}

impl Created {
    /// Gives up a step that was never started.
    pub async fn abandon(self) {
        let finish = step_errand::Finish { step: self.step.number, exit_code: None, is_cancelled: true };
        let _ends_at_its_timeout = self.handle.send(0, Action::Finish(finish)).await;
    }
}

/// What happens to a running step. Nodes are named by their places among the step's.
pub enum News {
    /// All that the task wrote has been printed.
    Exited {
        node: usize,
        task: u32,
        exit: TaskExit,
    },
    Channel {
        node: usize,
        task: u32,
        data: Vec<u8>,
    },
    /// The step is being killed, since part of it cannot run or its output cannot be written.
    Trouble(String),
    /// Whoever read the output has closed it, and the step is being killed.
    OutputClosed,
    NodeDone(usize),
    /// Some nodes have not confirmed a kill in time. No more news follows.
    GaveUp,
}

pub struct Run {
    pub step: api::Step,
    handle: StepHandle,
    controls: Vec<mpsc::UnboundedSender<Control>>,
    news: mpsc::UnboundedReceiver<News>,
    /// Dropping these stops them.
    _tasks: JoinSet<()>,
    highest_code: u32,
    killed_at: std::cell::OnceCell<tokio::time::Instant>,
    has_given_up: bool,
    notice: Notice,
}

/// Tells a job's notice from other signals. Each node gives the notice to its own tasks, so it must not be passed on.
/// It may also reach a caller that was started after the notice, to save the job's work.
struct Notice {
    file: Option<std::path::PathBuf>,
    signal: Option<Signal>,
}

fn read_chunks(mut input: Box<dyn Read + Send>) -> mpsc::Receiver<Vec<u8>> {
    let (sender, chunks) = mpsc::channel(1);
    std::thread::spawn(move || {
        let mut buffer = vec![0; INPUT_BYTES];
        while let Ok(length @ 1..) = input.read(&mut buffer) {
            if sender.blocking_send(buffer[..length].to_vec()).is_err() {
                return;
            }
        }
    });
    chunks
}

async fn spread_input(input: Box<dyn Read + Send>, mut nodes: Vec<mpsc::Sender<Vec<u8>>>) {
    let mut chunks = read_chunks(input);
    while !nodes.is_empty()
        && let Some(chunk) = chunks.recv().await
    {
        for node in &nodes {
            let _takes_no_more = node.send(chunk.clone()).await;
        }
        nodes.retain(|node| !node.is_closed());
    }
}

impl Run {
    /// `starts` has an entry for each of the step's nodes, which is filled in with the step's own fields.
    pub fn start(
        created: Created,
        starts: Vec<StepStart>,
        output: Output,
        input: Box<dyn Read + Send>,
    ) -> Run {
        let Created { step, handle, timeout_ms } = created;
        let (mut tasks, mut controls, mut inputs) = (JoinSet::new(), Vec::new(), Vec::new());
        let (reports, news) = output.start(step.tasks);
        for (place, (start, part)) in starts.into_iter().zip(&step.nodes).enumerate() {
            let ((control, controlled), (input, chunks)) = (mpsc::unbounded_channel(), mpsc::channel(1));
            controls.push(control);
            inputs.extend(start.tasks.iter().any(|task| task.has_input).then_some(input));
            let start = StepStart {
                number: step.number,
                task_count: step.tasks,
                node: Some(part.clone()),
                timeout_ms,
                ..start
            };
            let node = Node { handle: handle.clone(), place, rank: part.rank, reports: reports.clone() };
            tasks.spawn(node.run(start, controlled, chunks));
        }
        if !inputs.is_empty() {
            tasks.spawn(spread_input(input, inputs));
        }
        let first_node = handle.clone();
        tasks.spawn(async move {
            loop {
                let _tried_again = first_node.insist(0, Action::Signal(Default::default())).await;
                tokio::time::sleep(KEEPALIVE).await;
            }
        });
        let file = std::env::var_os("GPULEASE_NOTICE_FILE");
        let notice = Notice { file: file.map(Into::into), signal: None };
        Run {
            step,
            handle,
            controls,
            news,
            _tasks: tasks,
            highest_code: 0,
            killed_at: Default::default(),
            has_given_up: false,
            notice,
        }
    }

    /// `None` once the step is over on all its nodes. It is safe to cancel.
    pub async fn next(&mut self) -> Option<News> {
        let news = match self.killed_at.get() {
            _ if self.has_given_up => return None,
            Some(&killed_at) => tokio::time::timeout_at(killed_at + KILL_PATIENCE, self.news.recv())
                .await
                .unwrap_or(Some(News::GaveUp))?,
            None => self.news.recv().await?,
        };
        match &news {
            News::Exited { exit, .. } => self.highest_code = self.highest_code.max(exit.code),
            News::Trouble(_) | News::OutputClosed => self.signal(Signal::SIGKILL),
            News::GaveUp => {
                (self.has_given_up, self.highest_code) = (true, self.highest_code.max(KILLED.into()))
            }
            News::Channel { .. } | News::NodeDone(_) => {}
        }
        Some(news)
    }

    fn control_all(&self, control: impl Fn() -> Control) {
        self.controls.iter().for_each(|node| drop(node.send(control())));
    }

    pub fn signal(&self, signal: Signal) {
        if signal == Signal::SIGKILL {
            self.killed_at.get_or_init(tokio::time::Instant::now);
        }
        self.control_all(|| Control::Signal(signal));
    }

    pub fn write_channel(&self, node: usize, task: u32, data: Vec<u8>) {
        let _over = self.controls[node].send(Control::Channel(task, data));
    }

    /// Deals with a signal that this process has got, if it is a change of the terminal's size or the job's notice.
    pub fn absorbs(&mut self, signal: Signal) -> bool {
        if signal == Signal::SIGWINCH {
            terminal::size().into_iter().for_each(|size| self.control_all(|| Control::Resize(size)));
            return true;
        }
        let has_notice = self.notice.file.as_ref().is_some_and(|file| file.exists());
        has_notice && *self.notice.signal.get_or_insert(signal) == signal
    }

    /// The highest of the tasks' so far.
    pub fn exit_code(&self) -> u8 {
        self.highest_code as u8
    }

    /// Frees the step's CPUs and GPUs, and returns whether someone else has cancelled it.
    pub async fn finish(self, exit_code: u8) -> bool {
        // Its tasks may still have them.
        if self.has_given_up {
            return false;
        }
        let finish = step_errand::Finish {
            step: self.step.number,
            exit_code: Some(exit_code.into()),
            is_cancelled: false,
        };
        let answer = tokio::time::timeout(PARTING, self.handle.insist(0, Action::Finish(finish))).await;
        matches!(answer, Ok(Ok(Some(result))) if result.steps.iter().any(|step| step.is_cancelled))
    }
}

/// Whether stdin may have something to give. Most steps in scripts have none, and are spared the calls for it.
pub fn has_stdin() -> bool {
    use std::os::unix::fs::{FileTypeExt, MetadataExt};
    let device = |path: &str| {
        std::fs::metadata(path).ok().filter(|it| it.file_type().is_char_device()).map(|it| it.rdev())
    };
    terminal::has_input() && device("/proc/self/fd/0").is_none_or(|own| Some(own) != device("/dev/null"))
}

/// This process's variables, each as NAME=VALUE. One that is not UTF-8 is left out.
pub fn own_variables() -> Vec<String> {
    let pair = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
        Some(format!("{}={}", name.to_str()?, value.to_str()?))
    };
    std::env::vars_os().filter_map(pair).filter(|variable| !variable.starts_with('=')).collect()
}
