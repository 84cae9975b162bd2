//! An attempt from its start until none of its processes is left.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener, UnixStream};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::libc;
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::account::Account;
use super::leftovers::{self, Leftovers};
use super::log::Writer;
use super::orders::Running;
use super::output_file::Copier;
use super::process::{Process, Pump, Streams};
use super::progress::Progress;
use super::record::{Blame, Ending, Record, boot_id};
use super::watch::{Event, IDLE, LOOK, Watch, freezer};
use super::{Footprint, Order, Plan, container, lock, mps, short_job, signals, start, streams};
use crate::client::now;
use crate::model::Mib;
use crate::process::children::{Children, Exit};
use crate::process::tree::{self, Tree};

/// Returns the agent's connection, whose end tells the agent to read the record.
pub fn main(listener: &UnixListener, file: &File) -> io::Result<UnixStream> {
    signals::blocked().thread_block()?;
    let ((events, inbox), children) = (mpsc::channel(), Children::adopt_orphans()?);
    let mut record = Record::read(file)?;
    let (agent, _) = listener.accept()?;
    let mut first = BufReader::new(agent.try_clone()?);
    let mut line = String::new();
    first.read_line(&mut line)?;
    let order = serde_json::from_str(&line)?;
    let is_watched = matches!(&order, Order::Start(plan) if plan.monitoring.is_some());
    let (mut ending, _marks) = match (order, &record.footprint) {
        (Order::Start(plan), None) => {
            let mut footprint = plan.footprint.clone();
            footprint.container.iter_mut().for_each(|container| container.contents = None);
            record.footprint = Some(footprint);
            record.write(file)?;
            let hold = |name: &String| UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?);
            let marks: Vec<_> = plan.marks.iter().map(hold).collect();
            let started = now();
            let ending = run(*plan, &children, (events, inbox), (listener, first), file)?;
            (Ending { ran_ms: Some((now() - started).as_millis()), ..ending }, marks)
        }
        (Order::Sweep, Some(footprint)) => {
            listen(&children, events)?;
            (sweep(footprint, &children, record.boot == boot_id(), file), Vec::new())
        }
        _ => return Err(io::Error::other("the first order does not go with the record")),
    };
    if let Some(footprint) = &record.footprint {
        ending.checkpoints = footprint.checkpoints();
        let _absent = fs::remove_dir_all(&footprint.files);
        let may_restart = is_watched && (ending.code != Some(0) || ending.was_noticed);
        footprint.scratch.iter().for_each(|scratch| scratch.remove(&children, may_restart));
    }
    Record { ending: Some(ending), ..record }.write(file).map(|()| agent)
}

/// For exits and for a shutdown. These are the first threads, so that the job's command can be forked before.
fn listen(children: &Arc<Children>, events: Sender<Event>) -> io::Result<()> {
    signals::forward(events.clone())?;
    children.collect(move || drop(events.send(Event::Collected)))
}

fn sweep(footprint: &Footprint, children: &Children, is_same_boot: bool, record: &File) -> Ending {
    if !is_same_boot {
        return Ending::new(Blame::Loss, "its node was restarted");
    }
    mps::detach(footprint, children, None);
    let strays = || tree::every_pid().filter(|&pid| footprint.marks(pid)).collect();
    clear(footprint, children, true, strays, record);
    // If it had notice, nobody can tell that it had not heard it.
    Ending {
        code: Some(137),
        was_noticed: true,
        ..Ending::new(Blame::Nobody, "was killed, because its shim was")
    }
}

/// Returns only once the job has no process left, however long that takes: until then its GPUs are not free.
fn clear(
    footprint: &Footprint,
    children: &Children,
    may_have_container: bool,
    strays: impl Fn() -> Vec<Pid>,
    record: &File,
) {
    let mut container = footprint.container.as_ref().filter(|it| it.is_apart() && may_have_container);
    let mut pause = Duration::from_millis(1);
    let mut has_said = false;
    loop {
        let strays = strays();
        let is_empty = children.are_gone_within(pause) && strays.is_empty();
        if is_empty && container.is_none() && footprint.cgroup.remove() {
            return;
        }
        footprint.cgroup.seal();
        for pid in footprint.processes(&Tree::read()).into_iter().chain(strays) {
            tree::signal(pid, libc::SIGKILL);
        }
        footprint.cgroup.set_frozen(false);
        if container.is_some() {
            freezer::stop_container(footprint);
        }
        if pause >= Duration::from(IDLE) && !std::mem::replace(&mut has_said, true) {
            let _it_stays_charged =
                Record::read(record).and_then(|it| Record { is_killed: true, ..it }.write(record));
        }
        container = container.filter(|container| !container.remove(children));
        if children.are_gone_within(Duration::ZERO) {
            std::thread::sleep(pause);
        }
        pause = (pause * 2).min(IDLE.into());
    }
}

/// Starts the threads that serve a job for as long as it runs.
fn start_threads(
    job: &Arc<Running>,
    pump: Pump,
    listener: UnixListener,
    first: BufReader<UnixStream>,
) -> io::Result<()> {
    pump.start()?;
    listen(&job.children, job.events.clone())?;
    let accepted =
        std::iter::from_fn(move || Some(listener.accept().map(|(stream, _)| BufReader::new(stream))));
    let served = job.clone();
    std::thread::spawn(move || {
        for orders in [Ok(first)].into_iter().chain(accepted) {
            let job = served.clone();
            let serve = |orders: BufReader<UnixStream>| {
                let replies = orders.get_ref().try_clone()?;
                std::thread::Builder::new().spawn(move || job.serve(orders, &replies))
            };
            if orders.and_then(serve).is_err() {
                std::thread::sleep(LOOK.into());
            }
        }
    });

    if job.plan.footprint.container.is_some() {
        let job = job.clone();
        std::thread::spawn(move || container::await_pull(&job.plan.footprint));
    }

    if job.progress.is_some() {
        let job = job.clone();
        std::thread::spawn(move || job.progress.iter().for_each(|progress| progress.follow(&job)));
    }
    Ok(())
}

fn run(
    plan: Plan,
    children: &Arc<Children>,
    (events, inbox): (Sender<Event>, Receiver<Event>),
    (listener, first): (&UnixListener, BufReader<UnixStream>),
    record: &File,
) -> io::Result<Ending> {
    let footprint = plan.footprint.clone();
    let (job, mut pump) = match begin(plan, children, events.clone()) {
        Ok(begun) => begun,
        Err(ending) => {
            listen(children, events)?;
            clear(&footprint, children, false, Vec::new, record);
            return Ok(ending);
        }
    };
    match short_job::ends_at_once(&job, &mut pump, listener) {
        true => pump.finish(),
        false => start_threads(&job, pump, listener.try_clone()?, first)?,
    }

    let files = job.plan.output.as_ref().or(job.plan.redirections.error.as_ref());
    let copier = files.and_then(|_| Copier::start(job.own.clone()).ok());
    let watch = Watch::keep(&job, &inbox, record);
    let execs = lock(&job.execs).take().unwrap_or_default();
    let stream_sessions = job.streams.sessions();
    job.streams.end_all(streams::ENDED);
    let exit = children.exit_of(job.own.pid);
    // A runtime that failed before it made a container may fail to remove one for ever.
    let has_no_container = matches!(exit, Some(Exit::Code(_))) && !container::id_file(&footprint).exists();
    let mut remains = Remains { exit, ..Remains::default() };
    // The tools that gather evidence would pass for processes that the job has left.
    if exit.is_some() && watch.cut_off.is_none() && watch.gathering.is_none() {
        let sessions: Vec<_> = execs.values().map(|exec| exec.pid.as_raw()).chain(stream_sessions).collect();
        let time_left = watch.runs_until().map_or(Duration::MAX, |fence| (fence - now()).into());
        remains.leftovers = Leftovers::find(&job, &sessions, leftovers::SETTLE.min(time_left));
    }
    mps::detach(&footprint, children, watch.runs_until());
    remains.was_out_of_memory =
        match footprint.container.as_ref().filter(|it| !it.is_in_job_cgroup(&job.account)) {
            Some(container) => {
                freezer::stop_container(&footprint);
                exit.is_some() && !has_no_container && container.has_run_out_of_memory(children, &job.account)
            }
            None => footprint.cgroup.oom_kills() > job.exec_oom_kills.load(SeqCst),
        };
    clear(&footprint, children, !has_no_container, Vec::new, record);
    job.own.drain();
    copier.into_iter().for_each(|copier| copier.finish(slurms_last_words(&job.plan, &watch, &remains)));
    watch.gathering.iter().for_each(|gathering| gathering.finish());
    job.progress.iter().for_each(|progress| progress.finish(&job));
    job.steps.await_readers();
    remains.leftovers.note().iter().for_each(|note| job.own.note(note));
    if remains.was_out_of_memory {
        job.own.note(&format!("a process of the job {}", out_of_memory(&job.plan)));
    }
    Ok(Ending { used: watch.meter.total(&job), ..conclude(&job, &watch, &remains) })
}

/// What is found of a job before the last of it is killed.
#[derive(Default)]
struct Remains {
    /// Of the job's own command, if it ended before the shim killed anything.
    exit: Option<Exit>,
    was_out_of_memory: bool,
    leftovers: Leftovers,
}

fn out_of_memory(plan: &Plan) -> String {
    match plan.limits.memory_mib {
        0 => "was killed for want of memory on its node".into(),
        limit => {
            format!("was killed for want of memory; its limit is {}; ask for more with --memory", Mib(limit))
        }
    }
}

/// Users of Slurm look for the reason of a job's end in its output, and so do their scripts, by these words.
fn slurms_last_words(plan: &Plan, watch: &Watch, remains: &Remains) -> String {
    let variable =
        |wanted: &str| plan.variables.iter().rfind(|(name, _)| name == wanted).map_or("", |(_, value)| value);
    let (job, node) = (variable("GPULEASE_ID"), variable("SLURMD_NODENAME"));
    let time = jiff::ZonedDateTime::now().strftime("%Y-%m-%dT%H:%M:%S").to_string();
    let cause = if watch.is_timed_out { " DUE TO TIME LIMIT" } else { "" };
    let lines = [
        remains.was_out_of_memory.then(|| {
            format!("Detected oom-kill event(s) in StepId={job}.batch: a process {}", out_of_memory(plan))
        }),
        watch.was_noticed.then(|| format!("*** JOB {job} ON {node} CANCELLED AT {time}{cause} ***")),
    ];
    let lines = lines.into_iter().flatten().filter(|_| plan.has_slurm_commands);
    lines.map(|line| format!("slurmstepd: error: {line}\n")).collect()
}

fn begin(
    mut plan: Plan,
    children: &Arc<Children>,
    events: Sender<Event>,
) -> Result<(Arc<Running>, Pump), Ending> {
    let account = Account::for_job(&plan.run_as, plan.no_root.as_deref())?;
    super::snapshot::move_into_copy(&mut plan, &account);
    plan.footprint.container.iter().for_each(|container| container.keep_runtime_dir(&account));
    let entry = start::entry(&plan, &account, start::own_command(&plan), plan.terminal.is_some(), false);
    let entry = entry.map_err(|problem| Ending::new(Blame::Job, problem))?;
    let scratch_lock = start::prepare(&plan, &account).map_err(Ending::node_fault)?;
    let progress = Progress::create(&plan, account.uid).map_err(Ending::node_fault)?;
    if plan.desire.fence.is_some_and(|fence| now().0 >= fence) {
        return Err(Ending::new(Blame::Loss, "was not started: its node could not reach the cluster"));
    }
    let log = Writer::new(".".as_ref(), 0, plan.log_bytes);
    let streams =
        Streams { log, has_input: plan.has_input, terminal: plan.terminal, is_attached: plan.is_attached };
    // SAFETY: a shim takes an attempt only while it has one thread, and has started none since.
    let own = Process::spawn(entry, streams, |entry, stdio| unsafe { entry.fork(children, stdio) });
    let (own, pump) = own.map_err(Ending::node_fault)?;
    let (children, execs) = (children.clone(), Mutex::new(Some(Default::default())));
    let (signal_keys, is_frozen, exec_oom_kills) = Default::default();
    let job = Running {
        plan,
        account,
        children,
        own,
        events,
        execs,
        signal_keys,
        is_frozen,
        exec_oom_kills,
        streams: Default::default(),
        steps: Default::default(),
        progress,
        _scratch_lock: scratch_lock,
    };
    Ok((Arc::new(job), pump))
}

fn conclude(job: &Running, watch: &Watch, remains: &Remains) -> Ending {
    let (plan, output, exit) = (&job.plan, job.own.output(), remains.exit);
    let stderr = String::from_utf8_lossy(&output.tail);
    let failed_container = plan
        .footprint
        .container
        .as_ref()
        .filter(|it| exit.is_some_and(|exit| it.did_not_start(exit, &stderr)));
    let mut ending = match (job.own.line.failure(), watch.cut_off, exit) {
        (Some(failure), ..) => return failure,
        (_, Some(why), _) => Ending::new(Blame::Loss, why),
        _ if let Some(stop) = &watch.stop => stop.clone(),
        (.., None) if plan.is_held_only => return Ending { code: Some(0), ..Ending::default() },
        (.., None) if watch.was_pulling => {
            Ending::new(Blame::Nobody, "was stopped while its image was pulled")
        }
        (.., None) => Ending::new(Blame::Nobody, "was killed at the end of its grace"),
        _ if let Some(container) = failed_container => {
            let said =
                stderr.lines().map(str::trim).rfind(|line| !line.is_empty() && !line.contains("--help"));
            let image = container.contents.as_ref().map_or("", |contents| &contents.image);
            Ending::new(
                Blame::Job,
                format!("the image {image} could not be started: {}", said.unwrap_or("see its output")),
            )
        }
        (.., Some(Exit::Code(0))) if remains.was_out_of_memory => Ending::new(
            Blame::Nobody,
            format!("exited with code 0, but one of its processes {}", out_of_memory(plan)),
        ),
        _ if remains.was_out_of_memory => Ending::new(Blame::Nobody, out_of_memory(plan)),
        (.., Some(Exit::Signal(number))) => {
            let name =
                Signal::try_from(number).map_or(format!("signal {number}"), |signal| signal.to_string());
            Ending::new(Blame::Nobody, format!("was killed by {name}"))
        }
        (.., Some(Exit::Code(code))) if output.log.dropped > 0 => {
            let dropped = output.log.dropped;
            Ending::new(
                Blame::Nobody,
                format!("exited with code {code}; {dropped} bytes of output were dropped: the disk was full"),
            )
        }
        (.., Some(Exit::Code(_))) => Ending::default(),
    };
    // A shell's `wait` and a pipe hide a child's death, and the work is not done however the command exits.
    let telling_exit = exit.filter(|&exit| exit != Exit::Code(0) || !remains.was_out_of_memory);
    let code = telling_exit.unwrap_or(Exit::Signal(libc::SIGKILL)).code();
    if let Some(leftovers) = remains.leftovers.summary() {
        let how = ending.message.unwrap_or(format!("exited with code {code}"));
        ending = Ending::new(ending.blame, format!("{how}; {leftovers}"));
    }
    (ending.code, ending.was_noticed) = (Some(code), watch.was_noticed);
    ending.was_killed = !matches!(exit, Some(Exit::Code(_)));
    ending.was_out_of_memory = remains.was_out_of_memory;
    ending
}
