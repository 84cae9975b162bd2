//! What a caller may ask of a job's steps.

use prost::Message;

use super::api::step_errand::Action;
use super::jobs::{LAST_SIGNAL, check_command, check_variables, without_nul};
use super::{api, within};
use crate::model::{Invalid, Name, limits};

pub const TASKS_PER_STEP: u32 = 65_536;
pub const STEP_TASKS_PER_NODE: u32 = 512;
/// A command, an environment, and a little for each task.
const START_BYTES: usize = 768 << 10;
const LONGEST_TIMEOUT_MS: u64 = 86_400_000;

fn check_wait(wait_ms: u32) -> Result<(), Invalid> {
    within("wait_ms", wait_ms.into(), 0, limits::ERRAND_WAIT.as_millis()).map(drop)
}

fn check_terminal(terminal: &api::StepTerminal) -> Result<(), Invalid> {
    within("the terminal's size", terminal.rows.max(terminal.columns), 0, u16::MAX.into()).map(drop)
}

fn check_request(request: &api::StepRequest) -> Result<(), Invalid> {
    if request.name.len() > limits::NAME_BYTES || request.name.contains(Name::is_control) {
        let problem = format!("has a control character, or more than {} bytes", limits::NAME_BYTES);
        return Err(Invalid::new("the step's name", problem));
    }
    within("the number of tasks", request.tasks, 0, TASKS_PER_STEP)?;
    within("the number of tasks on a node", request.tasks_per_node, 0, STEP_TASKS_PER_NODE)?;
    let listed =
        request.required_nodes.len().max(request.excluded_nodes.len()).max(request.usable_cpus.len());
    within("the number of listed nodes", listed, 0, limits::NODES_PER_LEASE as usize)?;
    within("usable_cpus", request.usable_cpus.iter().copied().max().unwrap_or(0), 0, TASKS_PER_STEP)?;
    within("timeout_ms", request.timeout_ms, 0, LONGEST_TIMEOUT_MS)?;
    check_wait(request.wait_ms)
}

fn check_start(start: &api::StepStart) -> Result<(), Invalid> {
    within("the size in bytes of a step's command and variables", start.encoded_len(), 0, START_BYTES)?;
    let tasks = start.node.as_ref().map_or(0, |node| node.tasks.len());
    within("the number of tasks on a node", tasks, 1, STEP_TASKS_PER_NODE as usize)?;
    if !start.tasks.is_empty() && start.tasks.len() != tasks {
        return Err(Invalid::new("tasks", "must be empty, or have an entry for each of the node's tasks"));
    }
    within("timeout_ms", start.timeout_ms, 0, LONGEST_TIMEOUT_MS)?;
    within("umask", start.umask(), 0, 0o777)?;
    if let Some(path) =
        start.directory.iter().chain(&start.fallback_directory).find(|path| !path.starts_with('/'))
    {
        return Err(Invalid::value("chdir", path, "is not an absolute path"));
    }
    without_nul("a variable's name", start.pid_variable.iter().chain(&start.channel_variable))?;
    check_command(&start.command)?;
    check_variables(&start.variables)?;
    start.tasks.iter().try_for_each(|task| {
        task.terminal.iter().try_for_each(check_terminal)?;
        without_nul("the command", &task.command)?;
        check_variables(&task.variables)
    })
}

pub(super) fn check_step_errand(errand: &api::StepErrand) -> Result<(), Invalid> {
    match &errand.action {
        Some(Action::Create(request)) => check_request(request),
        Some(Action::Start(start)) => check_start(start),
        Some(Action::Read(read)) => check_wait(read.wait_ms),
        Some(Action::Write(write)) => {
            within("the size of the input", write.data.len(), 0, limits::ERRAND_BYTES).map(drop)
        }
        Some(Action::Signal(signal)) => within("signal", signal.number, 0, LAST_SIGNAL).map(drop),
        Some(Action::Resize(terminal)) => check_terminal(terminal),
        Some(Action::Finish(_) | Action::List(_)) => Ok(()),
        None => Err(Invalid::new("the step's errand", "has no action")),
    }
}
