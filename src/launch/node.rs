//! All the calls for one node's part of a step.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;

use nix::sys::signal::Signal;
use tokio::sync::mpsc::{Receiver, Sender, UnboundedReceiver};

use super::KEEPALIVE;
use crate::client::StepHandle;
use crate::config::random_number;
use crate::model::limits;
use crate::process::signals::exit_code;
use crate::wire::api::step_errand::{self, Action};
use crate::wire::api::step_event::Kind;
use crate::wire::api::{self, StepEvent, StepResult, StepStart, TaskExit};

pub enum Control {
    Signal(Signal),
    Resize(api::Terminal),
    Channel(u32, Vec<u8>),
}

pub enum Report {
    Events(Vec<StepEvent>),
    Trouble(String),
    Done,
}

pub struct Node {
    pub handle: StepHandle,
    /// Among the step's nodes, and among the job's.
    pub place: usize,
    pub rank: u32,
    pub reports: Sender<(usize, Report)>,
}

impl Node {
    async fn ask(&self, action: Action) -> Result<StepResult, String> {
        let answer = self.handle.insist(self.rank, action).await.map_err(|error| error.to_string())?;
        let mut result = answer.ok_or("the job has ended, and the step with it")?;
        result.problem.take().map_or(Ok(result), Err)
    }

    async fn report(&self, report: Report) {
        let _nobody_listens = self.reports.send((self.place, report)).await;
    }

    pub async fn run(self, start: StepStart, controls: UnboundedReceiver<Control>, input: Receiver<Vec<u8>>) {
        let mut running: BTreeSet<_> = start.node.iter().flat_map(|node| &node.tasks).copied().collect();
        let has_input = start.tasks.iter().any(|task| task.has_input);
        let result = async {
            self.ask(Action::Start(start.into())).await?;
            tokio::select! {
                result = self.read(&mut running) => result,
                never = self.obey(controls) => match never {},
                never = self.give_input(input), if has_input => match never {},
            }
        };
        if let Some(why) = result.await.err().filter(|_| !running.is_empty()) {
            let exit = TaskExit {
                code: exit_code(Signal::SIGKILL).into(),
                signal: Some(Signal::SIGKILL as u32),
                problem: None,
            };
            let killed =
                running.into_iter().map(|task| StepEvent { task, kind: Some(Kind::Exit(exit.clone())) });
            self.report(Report::Trouble(why)).await;
            self.report(Report::Events(killed.collect())).await;
        }
        self.report(Report::Done).await;
    }

    async fn read(&self, running: &mut BTreeSet<u32>) -> Result<(), String> {
        let mut read = step_errand::Read { offset: 0, wait_ms: limits::ERRAND_WAIT.as_millis() as u32 };
        loop {
            let result = self.ask(Action::Read(read)).await?;
            if result.is_over {
                return Ok(());
            }
            for event in result.events.iter().filter(|event| matches!(event.kind, Some(Kind::Exit(_)))) {
                running.remove(&event.task);
            }
            read.offset = result.offset;
            self.report(Report::Events(result.events)).await;
        }
    }

    /// Returns whether the node takes more. An empty `data` is the end.
    async fn write(&self, channel: Option<u32>, offset: &mut u64, data: Vec<u8>) -> bool {
        let end = *offset + data.len() as u64;
        let write = step_errand::Write {
            offset: std::mem::replace(offset, end),
            is_last: data.is_empty(),
            data,
            channel,
        };
        loop {
            match self.ask(Action::Write(write.clone())).await {
                Ok(result) if !result.is_over && (result.offset < end || write.is_last) => {}
                answer => return answer.is_ok_and(|result| !result.is_over),
            }
        }
    }

    async fn give_input(&self, mut input: Receiver<Vec<u8>>) -> Infallible {
        let mut offset = 0;
        while self.write(None, &mut offset, input.recv().await.unwrap_or_default()).await {}
        drop(input);
        std::future::pending().await
    }

    /// It also shows the node that the caller is alive while the output is held up.
    async fn obey(&self, mut controls: UnboundedReceiver<Control>) -> Infallible {
        let mut channel_offsets = BTreeMap::new();
        loop {
            let signal =
                |number| Action::Signal(step_errand::Signal { number, key: random_number(), target: None });
            let action = match tokio::time::timeout(KEEPALIVE, controls.recv()).await {
                Ok(Some(Control::Signal(number))) => signal(number as u32),
                Ok(Some(Control::Resize(size))) => {
                    Action::Resize(api::StepTerminal { rows: size.rows, columns: size.columns })
                }
                Ok(Some(Control::Channel(task, data))) => {
                    self.write(Some(task), channel_offsets.entry(task).or_default(), data).await;
                    continue;
                }
                Ok(None) => return std::future::pending().await,
                Err(_) => signal(0),
            };
            let _the_reader_hears_of_it = self.ask(action).await;
        }
    }
}
