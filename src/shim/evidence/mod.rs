//! Gathers the evidence of a hang, before the job gets its signal. The whole goes into the attempt's log, and a
//! summary of each rank goes to the leader, which compares the ranks of all nodes.

mod processes;
mod tools;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use self::processes::Process;
use self::tools::{Recording, Thread, Tools};
use super::orders::Running;
use crate::client::now;
use crate::model::{ProcessState, RankEvidence, Span, Text, Time, limits};

/// The signal waits at most this long, and the tools get a little less.
const LONGEST: Span = Span::secs(10);
const FOR_TOOLS: Span = Span::secs(8);
/// A gang's signal waits at least this long. Ranks crash when a peer exits, and other nodes have yet to look at theirs.
const LEAST_FOR_GANG: Span = Span::millis(500);
/// Once the job's processes have gone, so have the tools, and only the writing is left.
const LAST_WAIT: Duration = Duration::from_secs(2);
/// Half of what the coordinators keep of a log, which leaves room for the job's own last words.
const LOG_BYTES: usize = limits::OUTPUT_END_BYTES / 2 - 64;
const LINE_BYTES: usize = 200;
const MOST_STACKS: usize = 32;
/// Of one rank, and of the stack of a thread that is not the main one.
const PROCESSES_SHOWN: usize = 8;
const OTHER_FRAMES_SHOWN: usize = 3;

/// The gathering, which runs aside so that the job's deadlines are kept meanwhile.
pub struct Gathering {
    /// Only tells that its other end was dropped.
    running: Receiver<()>,
    earliest: Time,
    latest: Time,
}

impl Gathering {
    pub fn start(job: &Arc<Running>) -> Gathering {
        let (job, (is_running, running), began) = (job.clone(), mpsc::channel(), now());
        let least = if job.plan.size.nodes > 1 { LEAST_FOR_GANG } else { Span(0) };
        let _then_it_is_over = std::thread::Builder::new().spawn(move || {
            let _is_running = is_running;
            gather(&Tools { job: &job, deadline: began + FOR_TOOLS });
        });
        Gathering { running, earliest: began + least, latest: began + LONGEST }
    }

    pub fn is_over(&self) -> bool {
        let has_ended = self.running.recv_timeout(Duration::ZERO) != Err(RecvTimeoutError::Timeout);
        now() >= if has_ended { self.earliest } else { self.latest }
    }

    /// For a job that has ended meanwhile.
    pub fn finish(&self) {
        let _done_or_stuck = self.running.recv_timeout(LAST_WAIT);
    }
}

struct Rank<'a> {
    /// `None` for the processes that belong to no rank, where others do.
    number: Option<u32>,
    /// The one that most likely trains comes first.
    processes: Vec<&'a Process>,
    step: Option<u64>,
    quiet: Option<Span>,
    /// Of its first processes.
    stacks: Vec<Result<Vec<Thread>, String>>,
    recording: Option<Result<Recording, String>>,
}

fn has_own_stack(process: &Process) -> bool {
    process.python.is_some() && !process.is_forked_only
}

fn group<'a>(job: &Running, processes: &'a [Process]) -> Vec<Rank<'a>> {
    let of_node = processes.iter().all(|process| process.rank.is_none()).then_some(job.plan.size.rank);
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    processes.iter().for_each(|process| groups.entry(process.rank.or(of_node)).or_default().push(process));
    let rank = |(number, mut processes): (Option<u32>, Vec<&'a Process>)| {
        let is_worker = |process: &Process| process.variables.contains_key("TORCHELASTIC_RUN_ID");
        processes.sort_by_key(|it| Reverse((has_own_stack(it), is_worker(it), it.state, it.cpu_ticks)));
        let last_progress = number.zip(job.progress.as_ref()).map(|(rank, it)| it.last_progress_of(rank));
        let (step, quiet) = last_progress.unwrap_or_default();
        Rank { number, processes, step, quiet, stacks: Vec::new(), recording: None }
    };
    let mut ranks: Vec<_> = groups.into_iter().map(rank).collect();
    // Only so many are compared, so those that may be at fault come first.
    ranks.sort_by_key(|rank| (rank.number.is_none(), rank.state() < ProcessState::Blocked));
    ranks
}

impl Rank<'_> {
    fn state(&self) -> ProcessState {
        self.processes.iter().map(|process| process.state).max().unwrap_or_default()
    }

    fn examine(&mut self, tools: &Tools<'_>, most_stacks: usize) {
        let pythons = self.processes.iter().take_while(|process| has_own_stack(process)).take(most_stacks);
        self.stacks = pythons.map(|process| tools.stacks(process)).collect();
        // A stopped rank cannot answer.
        let main = self.processes[0];
        let number = self.number.filter(|_| main.state != ProcessState::Stopped);
        self.recording = number.and_then(|number| tools.flight_recorder(main, number));
    }

    fn summary(&self) -> Option<RankEvidence> {
        let innermost =
            self.stacks.first().and_then(|threads| threads.as_ref().ok()?.first()?.frames.first());
        Some(RankEvidence {
            rank: self.number?,
            state: self.state(),
            step: self.step,
            quiet: self.quiet,
            frame: innermost.map(|frame| Text::clip_to(&frame.describe(), limits::FRAME_BYTES)),
            collective: self.recording.as_ref().and_then(|recording| recording.as_ref().ok()?.collective),
        })
    }

    fn title(&self) -> String {
        self.number.map_or("other processes".into(), |number| format!("rank {number}"))
    }

    fn describe_processes(&self, lines: &mut Vec<String>) {
        let progress = match (self.step, self.quiet.map(|quiet| Span::millis(quiet.as_millis()))) {
            (Some(step), Some(quiet)) => format!("; its last step was {step}, {quiet} ago"),
            (_, Some(quiet)) => format!("; its last progress was {quiet} ago"),
            _ => String::new(),
        };
        lines.push(format!("{}: {}{progress}", self.title(), self.state()));
        for Process { pid, state, waits_in, name, command, .. } in self.processes.iter().take(PROCESSES_SHOWN)
        {
            let place = waits_in.as_ref().map(|function| format!(" ({function})")).unwrap_or_default();
            let command = if command.is_empty() { name.to_string() } else { command.join(" ") };
            lines.push(format!("  process {pid} is {state}{place}: {command}"));
        }
        if let more @ 1.. = self.processes.len().saturating_sub(PROCESSES_SHOWN) {
            lines.push(format!("  and {more} more"));
        }
        match &self.recording {
            Some(Ok(recording)) => {
                lines.push(format!("  flight recorder, dumped to {}", recording.path));
                lines.extend(
                    recording.groups.iter().take(PROCESSES_SHOWN).map(|group| format!("    {group}")),
                );
            }
            Some(Err(why)) => lines.push(format!("  no flight recorder: {why}")),
            None => {}
        }
    }
}

fn describe_threads(threads: &[Thread]) -> Vec<String> {
    let mut lines = Vec::new();
    for (index, thread) in threads.iter().enumerate() {
        let shown = if index == 0 { usize::MAX } else { OTHER_FRAMES_SHOWN };
        lines.push(format!("  thread {}", thread.thread_name.as_deref().unwrap_or("without a name")));
        lines.extend(thread.frames.iter().take(shown).map(|frame| format!("    {}", frame.describe())));
    }
    lines
}

/// Equal stacks are shown once, and the rarest first, since those tell most and the end may be cut off.
fn describe_stacks(ranks: &[Rank<'_>], lines: &mut Vec<String>) {
    let mut owners = BTreeMap::<_, Vec<_>>::new();
    for rank in ranks {
        for (index, (stack, process)) in rank.stacks.iter().zip(&rank.processes).enumerate() {
            let is_main = index == 0 && rank.number.is_some();
            let owner = if is_main { rank.title() } else { format!("process {}", process.pid) };
            let text = stack.as_deref().map(describe_threads);
            owners.entry((!is_main, text)).or_default().push(owner);
        }
    }
    let mut stacks: Vec<_> = owners.into_iter().collect();
    stacks.sort_by_key(|((is_helper, _), owners)| (*is_helper, owners.len()));
    for ((_, text), owners) in stacks {
        match text {
            Ok(threads) => {
                lines.extend([format!("Python stack of {}:", owners.join(", "))].into_iter().chain(threads))
            }
            Err(why) => lines.push(format!("no stack from py-spy for {}: {why}", owners.join(", "))),
        }
    }
}

fn describe(ranks: &[Rank<'_>]) -> String {
    let mut lines = Vec::new();
    ranks.iter().for_each(|rank| rank.describe_processes(&mut lines));
    describe_stacks(ranks, &mut lines);
    let mut text = "the job has hung, and this is its state on this node:".to_string();
    for line in lines {
        if text.len() + 2 * LINE_BYTES > LOG_BYTES {
            return text + "\n  (the rest is left out)";
        }
        text += &format!("\n  {}", Text::clip_to(&line, LINE_BYTES));
    }
    text
}

fn gather(tools: &Tools<'_>) {
    let (job, processes) = (tools.job, processes::list(&tools.job.plan.footprint));
    let mut ranks = group(job, &processes);
    let most_stacks = MOST_STACKS / ranks.len().clamp(1, limits::RANKS_PER_NODE);
    std::thread::scope(|scope| {
        for rank in ranks.iter_mut().take(limits::RANKS_PER_NODE) {
            let _else_without =
                std::thread::Builder::new().spawn_scoped(scope, move || rank.examine(tools, most_stacks));
        }
    });
    job.own.note(&describe(&ranks));
    let summaries = ranks.iter().filter_map(Rank::summary).take(limits::RANKS_PER_NODE).collect();
    if let Some(progress) = &job.progress {
        progress.keep_evidence(summaries);
    }
}
