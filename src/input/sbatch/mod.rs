//! Reads a Slurm batch script. `docs/slurm.md` has what each line becomes.

mod lines;
mod options;
mod setting;

use nix::sys::signal::Signal;

use super::{FileError, JobId, Source};
use crate::model::{Span, count};
use crate::wire::api;
use lines::Directive;
use options::{Amounts, Fate, Per};

/// What the `#SBATCH` lines of a script ask for. The default asks for nothing.
#[derive(Default)]
pub struct Batch {
    pub request: api::Request,
    pub array: Option<(Vec<u32>, Option<u32>)>,
    /// Or why they cannot be honoured.
    pub after: Option<Result<Vec<(&'static str, JobId)>, String>>,
    pub signal: Option<Signal>,
    pub directory: Option<String>,
    /// `NAME=VALUE`, or the name of one to pass on.
    pub variables: Vec<String>,
    /// No other variable is passed on.
    pub is_clean: bool,
    pub waits: bool,
    /// As `--notify` and `--notify-to` take them.
    pub notify: Vec<String>,
    pub notify_to: Vec<String>,
    pub is_held: bool,
    pub begin_unix_ms: Option<u64>,
    /// Each thing that is not honoured, with its file and line.
    pub notes: Vec<String>,
    output: Option<String>,
    error: Option<String>,
    runs_once: bool,
    listed_nodes: Option<u32>,
    /// The signal is meant for what `srun` starts, and the script is to go on after it.
    spares_shell: bool,
    amounts: Amounts,
    /// Set if it is a script for Slurm.
    script: Option<Script>,
}

struct Script {
    source: Source,
    first: u64,
    directives: Vec<Directive>,
}

impl Script {
    /// The last of these that was given.
    fn find(&self, names: &[&str]) -> Option<&Directive> {
        self.directives.iter().rfind(|it| names.contains(&it.name.as_str()))
    }

    fn error(&self, names: &[&str], problem: impl std::fmt::Display) -> FileError {
        self.source.error(self.find(names).map_or(self.first, |it| it.line), problem)
    }

    fn note(&self, names: &[&str], what: impl std::fmt::Display) -> String {
        let text = self.find(names).map_or(String::new(), |it| format!("{}: ", it.text));
        self.error(names, format!("{text}{what}")).to_string()
    }
}

impl Batch {
    /// The `flags` of the command line win over the script's lines.
    pub fn read(source: Source, flags: &api::Request) -> Result<Batch, FileError> {
        let (header, mut batch) = (lines::read(&source)?, Batch::default());
        for directive in &header.directives {
            let Directive { line, text, name, value } = directive;
            let must_be_exact = ["output", "error", "chdir", "export"].contains(&name.as_str());
            if must_be_exact && value.contains(char::REPLACEMENT_CHARACTER) {
                return Err(source.error(*line, format!("the value of --{name} is not UTF-8; type it again")));
            }
            if let Fate::Not(instead) =
                batch.take(directive).map_err(|problem| source.error(*line, problem))?
            {
                batch
                    .notes
                    .push(source.error(*line, format!("{text} is not honoured: {instead}")).to_string());
            }
        }
        batch.notes.extend(
            header
                .unread
                .iter()
                .map(|(line, why)| source.error(*line, format!("this line is not read: {why}")).to_string()),
        );
        if let Some(first) = header.first {
            let script = Script { source, first, directives: header.directives };
            // Slurm gives a job every node of its --nodelist.
            let listed = batch.listed_nodes.filter(|_| flags.node.is_none());
            batch.request.nodes = flags.nodes.or(batch.request.nodes).or(listed);
            let amounts = &mut batch.amounts;
            amounts.gpus = flags
                .gpus
                .filter(|_| batch.request.mig.is_none())
                .map(|gpus| (gpus.ceil() as u64, Per::Node))
                .or(amounts.gpus);
            amounts.cpus = flags.cpu_milli.map(|milli| (milli.div_ceil(1_000), Per::Node)).or(amounts.cpus);
            batch.after = batch
                .after
                .take()
                .map(|after| after.map_err(|why| script.error(&["dependency"], why).to_string()));
            batch.add_up(&script)?;
            batch.script = Some(script);
        }
        Ok(batch)
    }

    pub fn is_for_slurm(&self) -> bool {
        self.script.is_some()
    }

    /// Makes amounts for each node of those for each job, task, CPU or GPU.
    fn add_up(&mut self, script: &Script) -> Result<(), FileError> {
        let (Amounts { tasks, gpus, cpus, memory_mib, signal_lead }, request) =
            (&self.amounts, &mut self.request);
        let nodes = u64::from(request.nodes.unwrap_or(1));
        let on_node = |amount: &Option<(u64, Per)>, [tasks, gpus, cpus]: [u64; 3]| {
            amount.map(|(amount, per)| match per {
                Per::Job => amount.div_ceil(nodes),
                Per::Node => amount,
                Per::Task => amount.saturating_mul(tasks),
                Per::Gpu => amount.saturating_mul(gpus),
                Per::Cpu => amount.saturating_mul(cpus),
            })
        };
        let each_tasks = on_node(tasks, [0; 3]).unwrap_or(1);
        let each_gpus = on_node(gpus, [each_tasks, 0, 0]).unwrap_or(0);
        let each_cpus = on_node(cpus, [each_tasks, each_gpus, 0]).or((each_tasks > 1).then_some(each_tasks));
        request.gpus = request.mig.is_none().then_some(each_gpus as f64);
        request.cpu_milli = each_cpus.map(|cpus| cpus.saturating_mul(1_000));
        request.memory_mib = on_node(memory_mib, [each_tasks, each_gpus, each_cpus.unwrap_or(1)]);
        if request.mig.is_some() && each_gpus != 1 {
            return Err(script.error(
                &["gres", "gpus", "gpus-per-node", "gpus-per-task"],
                "a job gets one MIG instance; ask for 1",
            ));
        }
        if matches!(gpus, Some((all, Per::Job)) if all % nodes != 0) {
            self.notes.push(script.note(
                &["gpus"],
                format!("every node gives the same number, so it gets {each_gpus} on each"),
            ));
        }
        if each_tasks > 1 {
            let instead = format!(
                "srun starts one task on each node, with the room of {}; start the others with torchrun or the like",
                count(each_tasks, "task")
            );
            self.notes.push(script.note(&["ntasks", "ntasks-per-node", "tasks-per-node"], instead));
        }
        // Slurm kills at the limit and signals before it. Here the limit is when the signal comes.
        if let Some(lead) = signal_lead.map(Span::as_millis) {
            let early = || {
                script.error(
                    &["signal"],
                    "--signal would come before the job starts; raise --time, or lower the seconds after @",
                )
            };
            request.time_limit_ms = request
                .time_limit_ms
                .map(|limit| limit.checked_sub(lead).filter(|&left| left > 0).ok_or_else(early))
                .transpose()?;
            request.grace_ms = Some(lead);
            let mut what = format!(
                "a preemption or a cancel sends it too, with a grace of {}; a job that gets it near its time limit ends as timed_out",
                Span::millis(lead)
            );
            if self.signal != Some(Signal::SIGTERM) {
                what += "; every process gets it, and dies unless it has a handler, which Lightning does not have here";
            }
            self.notes.push(script.note(&["signal"], what));
        }
        Ok(())
    }
}
