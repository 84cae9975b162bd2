//! `step`: tasks on the nodes of a running job.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::json;

use super::follow::{self};
use super::news;
use crate::cli::args::Global;
use crate::cli::failure::{Failure, Outcome};
use crate::cli::output;
use crate::cli::signals::{self, Signals};
use crate::config::ClientConfig;
use crate::input::JobId;
use crate::launch::{self, Destination, Guard, News, Output, Run, terminal};
use crate::model::{Invalid, Name, RefusalKind, host_list, limits};
use crate::wire::api::{self, Lease, StepNode, StepStart, StepTask, TaskExit};

/// A second Ctrl-C within this long kills the tasks, whatever they made of the first.
const INSISTENCE: Duration = Duration::from_secs(1);

fn positive() -> clap::builder::RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..)
}

#[derive(clap::Args)]
pub struct Args {
    /// The job [default: the one that this runs in]
    #[arg(long, value_name = "ID", value_parser = JobId::parse)]
    job: Option<JobId>,
    /// In all [default: --tasks-per-node, or one, on each node]
    #[arg(long, value_name = "N", value_parser = positive())]
    tasks: Option<u32>,
    /// On so many of the job's nodes [default: all, or as many as there are tasks]
    #[arg(long, value_name = "N", value_parser = positive())]
    nodes: Option<u32>,
    /// At most so many on each
    #[arg(long, value_name = "N", value_parser = positive())]
    tasks_per_node: Option<u32>,
    /// On these of the job's nodes, such as gpu[1-2]
    #[arg(long, value_name = "NODES", conflicts_with = "nodes")]
    on: Option<String>,
    /// Give each task so many CPUs of its own, and leave the others to other steps [default: the tasks share all]
    #[arg(long, value_name = "N", value_parser = positive())]
    cpus_per_task: Option<u32>,
    /// The same for GPUs. With 0 the tasks see none [default: each task sees all of its node's]
    #[arg(long, value_name = "N")]
    gpus_per_task: Option<u32>,
    /// Share CPUs and GPUs with other steps, and so neither wait for them nor make them wait
    #[arg(long)]
    overlap: bool,
    /// Fail if other steps have what it needs
    #[arg(long)]
    no_wait: bool,
    /// Kill all tasks as soon as one fails
    #[arg(long)]
    kill_on_failure: bool,
    /// Start each line of output with its task's rank
    #[arg(long)]
    label: bool,
    /// Append the output to this file on each node; %j is the job's id, %s the step's number, %t the task's rank, %r the node's
    #[arg(long, value_name = "PATH", conflicts_with_all = ["label", "terminal"])]
    output: Option<String>,
    /// Give stdin only to the task with this rank [default: to all]
    #[arg(long, value_name = "RANK", conflicts_with = "terminal")]
    input_to: Option<u32>,
    /// Run the first task on a terminal
    #[arg(long)]
    terminal: bool,
    /// Set a variable
    #[arg(long, value_name = "NAME=VALUE")]
    env: Vec<String>,
    /// The tasks' working directory [default: the one here, or from outside the job the job's]
    #[arg(long, value_name = "DIR")]
    chdir: Option<PathBuf>,
    /// For `gpulease steps` [default: the command's]
    #[arg(long)]
    name: Option<String>,
    /// The command
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<String>,
}

fn expand(pattern: &str, marks: [(char, u64); 4]) -> Result<String, Invalid> {
    let (mut path, mut letters) = (String::new(), pattern.chars());
    while let Some(letter) = letters.next() {
        match if letter == '%' { letters.next() } else { Some('%') } {
            Some('%') => path.push(letter),
            mark => match marks.iter().find(|(known, _)| Some(*known) == mark) {
                Some((_, number)) => path += &number.to_string(),
                None => {
                    return Err(Invalid::value(
                        "output",
                        pattern,
                        "has a mark other than %j, %s, %t, %r and %%",
                    ));
                }
            },
        }
    }
    Ok(path)
}

impl Args {
    fn request(&self, job: &Lease) -> Result<api::StepRequest, Failure> {
        let names =
            self.on.as_deref().map(|list| host_list::expand("on", list, limits::NODES_PER_LEASE as usize));
        let rank_of = |name: &String| {
            let rank = job.slices.iter().position(|slice| slice.node == *name);
            rank.map(|rank| rank as u32)
                .ok_or_else(|| Invalid::value("on", name, format!("is not a node of job {}", job.id)))
        };
        let required_nodes =
            names.transpose()?.unwrap_or_default().iter().map(rank_of).collect::<Result<Vec<_>, _>>()?;
        let program = self.command[0].rsplit('/').next().unwrap_or_default();
        Ok(api::StepRequest {
            name: self
                .name
                .clone()
                .unwrap_or_else(|| Name::clip_to(program, limits::NAME_BYTES - 3).to_string()),
            tasks: self.tasks.unwrap_or(0),
            min_nodes: self.nodes.unwrap_or(required_nodes.len() as u32),
            tasks_per_node: self.tasks_per_node.unwrap_or(0),
            required_nodes,
            cpus_per_task: self.cpus_per_task.unwrap_or(0),
            gpus_per_task: self.gpus_per_task.unwrap_or(0),
            gpus_per_node: self.gpus_per_task.filter(|&each| each == 0),
            overlaps: self.overlap,
            ..Default::default()
        })
    }

    fn output_path(&self, job: u64, step: u32, task: u32, node: u32) -> Result<Option<String>, Invalid> {
        let marks = [('j', job), ('s', step.into()), ('t', task.into()), ('r', node.into())];
        self.output.as_deref().map(|pattern| expand(pattern, marks)).transpose()
    }

    /// What all nodes have in common.
    fn start(&self, is_inside: bool) -> Result<StepStart, Failure> {
        self.output_path(0, 0, 0, 0)?;
        if let Some(odd) = self.env.iter().find(|variable| variable.find('=').is_none_or(|at| at == 0)) {
            return Err(Invalid::value("env", odd, "is not of the form NAME=VALUE").into());
        }
        let directory =
            self.chdir.clone().or(is_inside.then(|| ".".into())).map(std::path::absolute).transpose()?;
        let inherited = if is_inside { launch::own_variables() } else { Vec::new() };
        let limits = if is_inside { crate::process::inherited::limits() } else { Default::default() };
        Ok(StepStart {
            stack_bytes: limits.stack_bytes,
            core_bytes: limits.core_bytes,
            open_files: limits.open_files,
            command: self.command.clone(),
            variables: [inherited, self.env.clone()].concat(),
            replaces_variables: is_inside,
            sets_rank_variables: true,
            directory: directory.map(|path| path.to_string_lossy().into()),
            appends: true,
            ..Default::default()
        })
    }

    fn tasks(&self, job: u64, step: u32, node: &StepNode) -> Vec<StepTask> {
        let size = terminal::size().unwrap_or_default();
        let (has_stdin, reader) = (launch::has_stdin(), self.input_to.or(self.terminal.then_some(0)));
        let task = |&rank: &u32| {
            let path = self.output_path(job, step, rank, node.rank).unwrap_or_default();
            StepTask {
                stdout: path.clone(),
                stderr: path,
                has_input: has_stdin && reader.is_none_or(|reader| reader == rank),
                terminal: (self.terminal && rank == 0)
                    .then_some(api::StepTerminal { rows: size.rows, columns: size.columns }),
                ..Default::default()
            }
        };
        node.tasks.iter().map(task).collect()
    }
}

fn how_it_failed(exit: &TaskExit) -> String {
    match (&exit.problem, exit.signal.map(|number| Signal::try_from(number as i32))) {
        (Some(problem), _) => format!("did not start: {problem}"),
        (None, Some(Ok(signal))) => format!("was killed by {signal}"),
        _ => format!("exited with code {}", exit.code),
    }
}

/// Returns the exit code of each task by its rank, and the step's own.
async fn follow_step(run: &mut Run, job: &Lease, args: &Args, signals: &mut Signals) -> (Vec<u32>, u8) {
    let (mut codes, mut last_interrupt) = (vec![0; run.step.tasks as usize], None::<Instant>);
    // Once the step is being killed for a reason, that reason is its result.
    let mut verdict = None;
    loop {
        tokio::select! {
            news = run.next() => match news {
                None => return (codes, verdict.unwrap_or(run.exit_code())),
                Some(News::Exited { node, task, exit }) => {
                    codes.get_mut(task as usize).into_iter().for_each(|code| *code = exit.code);
                    if exit.code != 0 && verdict.is_none() {
                        let name = &job.slices[run.step.nodes[node].rank as usize].node;
                        output::note(format!("gpulease: task {task} on {name} {}", how_it_failed(&exit)));
                        if args.kill_on_failure {
                            verdict = Some(exit.code as u8);
                            run.signal(Signal::SIGKILL);
                        }
                    }
                }
                Some(News::Trouble(why)) if verdict.is_none() => {
                    output::note(format!("gpulease: {why}"));
                    verdict = Some(signals::exit_code(Signal::SIGKILL));
                }
                Some(News::OutputClosed) => verdict = verdict.or(Some(signals::exit_code(Signal::SIGPIPE))),
                Some(News::GaveUp) => output::note("gpulease: some nodes do not answer; their tasks are killed at the step's timeout"),
                Some(_) => {}
            },
            signal = signals.next() => if !run.absorbs(signal) {
                let insists = signal == Signal::SIGINT
                    && last_interrupt.replace(Instant::now()).is_some_and(|it| it.elapsed() < INSISTENCE);
                run.signal(if insists { Signal::SIGKILL } else { signal });
            },
        }
    }
}

pub async fn run(global: &Global, args: Args) -> Outcome {
    let own = std::env::var("GPULEASE_ID").ok().and_then(|id| JobId::parse(&id).ok());
    let outside = || Failure::usage("this is not inside a job; name a running one with --job");
    let id = args.job.or(own).ok_or_else(outside)?;
    let config =
        global.config.as_ref().map_or_else(|| ClientConfig::find_for_job(id.id), ClientConfig::load)?;
    let client = global.connect(&config)?;
    let job = match args.job {
        // A job goes on without a quorum, and so does its script.
        None => super::submit::patiently(async || client.lease(id.id).await).await?,
        Some(id) => follow::find(&client, id).await?,
    };
    if !job.is_held() {
        let state = news::explained(&job.status().word(), &job);
        return Err(Failure::new(format!("a step needs it running, and job {id} is {state}")));
    }
    let start = args.start(own.is_some_and(|own| own.id == job.id))?;
    let (deadline, mut has_said) = (global.timeout.map(|timeout| Instant::now() + timeout), false);
    let is_patient = || {
        let left =
            deadline.map_or(Some(Duration::MAX), |deadline| deadline.checked_duration_since(Instant::now()));
        if !args.no_wait && !std::mem::replace(&mut has_said, true) {
            output::note(
                "gpulease: the step waits for the CPUs or GPUs of other steps; with --overlap it would share them",
            );
        }
        left.filter(|_| !args.no_wait)
    };
    let created =
        launch::create(&client, &job, args.request(&job)?, is_patient).await.map_err(
            |error| match error {
                launch::Error::Client(error) => error.into(),
                launch::Error::Busy => Failure::refused(RefusalKind::NoRoom, error),
                _ => Failure::new(error),
            },
        )?;
    let (number, mut signals) = (created.step.number, Signals::catch(&launch::CAUGHT)?);
    let _guard = Guard::of_step(&config, job.id, number);
    let starts = created
        .step
        .nodes
        .iter()
        .map(|node| StepStart { tasks: args.tasks(job.id, number, node), ..start.clone() });
    let stdout = if global.json { Destination::Stderr } else { Destination::Stdout };
    let destinations = vec![[stdout, Destination::Stderr]; created.step.tasks as usize];
    let (starts, output) =
        (starts.collect(), Output { destinations, has_labels: args.label, is_unbuffered: args.terminal });
    let raw = args.terminal.then(terminal::Raw::enter);
    let mut run = Run::start(created, starts, output, Box::new(std::io::stdin()));
    let (codes, code) = follow_step(&mut run, &job, &args, &mut signals).await;
    drop(raw);
    if run.finish(code).await {
        output::note(format!("gpulease: step {number} was cancelled"));
    }
    if global.json {
        output::json_line(
            &json!({"job_id": job.id, "step": number, "exit_code": code, "task_exit_codes": codes}),
        )?;
    }
    if code == 0 { Ok(()) } else { Err(Failure::silent(code)) }
}
