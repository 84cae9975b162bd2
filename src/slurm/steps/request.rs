//! Turns the options of `srun` into a request for a step, as Slurm derives it.

use crate::model::{Name, host_list, limits};
use crate::slurm::allocation::demand::Demand;
use crate::slurm::options::{Options, Origin, Rejection, values};
use crate::wire::api::{Lease, StepNode, StepRequest};

const GPU_OPTIONS: [&str; 4] = ["gres", "gpus", "gpus-per-node", "gpus-per-task"];
pub const UNAVAILABLE: &str = "Requested node configuration is not available";

/// Which of its step's GPUs a task sees.
pub enum GpuBinding {
    /// Its own with `--gpus-per-task`, and otherwise all.
    Usual,
    All,
    /// So many tasks share each.
    Single(usize),
    PerTask(usize),
    /// A set of GPUs for each task in turn, as a bit mask.
    Masks(Vec<u64>),
}

pub fn is_typed(options: &Options, name: &str) -> bool {
    options.get(name).is_some_and(|given| given.origin == Origin::CommandLine)
}

/// A step that names its own GPUs inherits nothing about them. The job's total is all that any step could have.
pub fn forget_inherited_gpus(options: &mut Options) {
    let names_own = GPU_OPTIONS.iter().any(|name| is_typed(options, name));
    options.retain(|given| {
        let is_inherited = given.origin != Origin::CommandLine && GPU_OPTIONS.contains(&given.spec.name);
        !(is_inherited && (names_own || given.spec.name == "gpus"))
    });
}

pub fn cannot_create(job: &Lease, words: &str) -> Rejection {
    Rejection::new(format!("Unable to create step for job {}: {words}", job.id))
}

/// A value with a slash is the path of a file that lists the nodes.
fn named_nodes(options: &Options, names: &[&str]) -> Result<Vec<String>, Rejection> {
    let Some(given) = options.last_of(names) else { return Ok(Vec::new()) };
    let (bad, text) = (
        |problem: String| Rejection::new(options.about(names, problem)),
        given.value.clone().unwrap_or_default(),
    );
    let list = match text.contains('/') || given.spec.name == "nodefile" {
        true => {
            std::fs::read_to_string(&text).map_err(|error| bad(format!("this cannot be read: {error}")))?
        }
        false => text,
    };
    let list = list.split_whitespace().collect::<Vec<_>>().join(",");
    if list.is_empty() {
        return Ok(Vec::new());
    }
    host_list::expand("the list", &list, limits::LISTED_NODES).map_err(|invalid| bad(invalid.to_string()))
}

fn ranks_per_turn(options: &Options) -> Result<u32, Rejection> {
    let text = options.text("distribution").unwrap_or_default().to_lowercase();
    let first = text.split([':', ',']).next().unwrap_or_default();
    if first == "arbitrary" || text.ends_with(",pack") {
        let problem =
            "cannot be honoured: tasks are spread evenly; start a step for each node with --nodelist";
        return Err(Rejection::new(options.about(&["distribution"], problem)));
    }
    Ok(first.strip_prefix("plane=").and_then(values::number).unwrap_or((first == "cyclic").into()))
}

/// `cpus` are the job's on each node. `warn` is told what Slurm warns of.
pub fn of(
    options: &Options,
    job: &Lease,
    cpus: &[u32],
    name: &str,
    mut warn: impl FnMut(String),
) -> Result<StepRequest, Rejection> {
    let mut demand = Demand::read(options)?;
    let rank_of =
        |name: &String| job.slices.iter().position(|slice| slice.node == *name).map(|rank| rank as u32);
    let not_the_jobs = || {
        cannot_create(job, UNAVAILABLE)
            .because(options.about(&["nodelist", "nodefile"], "these are not all the job's nodes"))
    };
    let required: Option<Vec<_>> =
        named_nodes(options, &["nodelist", "nodefile"])?.iter().map(rank_of).collect();
    let (mut required, mut seen) = (required.ok_or_else(not_the_jobs)?, std::collections::BTreeSet::new());
    required.retain(|&rank| seen.insert(rank));
    let mut excluded: Vec<_> = named_nodes(options, &["exclude"])?.iter().filter_map(rank_of).collect();
    if options.has("relative") && (options.has("nodelist") || options.has("exclude")) {
        return Err(Rejection::new("-r,--relative not allowed with -w,--nodelist or -x,--exclude."));
    }
    excluded.extend(0..options.number("relative").unwrap_or(0).min(job.slices.len() as u32));
    let allowed = (0..job.slices.len() as u32).filter(|rank| !excluded.contains(rank)).count() as u32;

    let listed = Some(required.len() as u32).filter(|&count| count > 0);
    let (mut least, mut most) = match (demand.nodes, listed, demand.tasks) {
        (Some((least, most)), _, Some(tasks)) if tasks < least => {
            warn(format!("Warning: can't run {tasks} processes on {least} nodes, setting nnodes to {tasks}"));
            (tasks, tasks.min(most))
        }
        (Some(given), ..) => given,
        (None, Some(count), _) => (count, count),
        (None, None, tasks) => (tasks.unwrap_or(allowed).min(allowed), allowed),
    };
    if required.len() as u32 > most {
        let excess = format!(
            "Required nodelist includes more nodes than permitted by max-node count ({} > {most})",
            required.len()
        );
        warn(format!("error: {excess}. Eliminating nodes from the nodelist."));
        required.truncate(most as usize);
    }
    if least > allowed {
        return Err(Rejection::new(format!("Only allocated {allowed} nodes asked for {least}")));
    }
    (least, most) = (least.max(required.len() as u32), most.min(allowed));
    if let Some((tasks, each)) =
        demand.tasks.zip(demand.tasks_per_node).filter(|(tasks, each)| tasks / least.max(1) != *each)
    {
        if tasks > each && demand.nodes.is_some() {
            warn(format!(
                "Warning: can't honor --ntasks-per-node set to {each} which doesn't match the requested tasks {tasks} \
                 with the number of requested nodes {least}. Ignoring --ntasks-per-node."
            ));
        }
        demand.tasks_per_node.take_if(|_| demand.nodes.is_some());
    }

    let job_gpus = job.slices.first().map_or(0, |slice| slice.devices.len() as u32);
    let gpus = demand.gpus.unwrap_or(demand.gpus_per_node.unwrap_or(job_gpus).saturating_mul(least));
    let derived = [
        demand.tasks_per_node.map(|each| each.saturating_mul(least)),
        demand.tasks_per_gpu.map(|each| each.saturating_mul(gpus)),
        demand.gpus.zip(demand.gpus_per_task).map(|(all, each)| all / each),
        demand.cpus_per_task.map(|each| cpus.iter().take(least as usize).map(|cpus| cpus / each).sum()),
    ];
    let tasks = demand.tasks.or(derived.into_iter().flatten().next()).unwrap_or(least).max(least);
    let names_none = GPU_OPTIONS.iter().any(|name| is_typed(options, name))
        && demand.gpus.or(demand.gpus_per_task).is_none();
    let is_exact =
        ["exact", "cpus-per-task"].iter().any(|name| options.has(name)) || is_typed(options, "exclusive");
    let gpus_of_task = demand
        .gpus_per_task
        .unwrap_or(demand.gpus_per_node.unwrap_or(0) / tasks.div_ceil(least.max(1)).max(1));
    let cpus_per_task =
        demand.cpus_per_task.or(demand.cpus_per_gpu.map(|each| each.saturating_mul(gpus_of_task)));
    Ok(StepRequest {
        name: Name::clip_to(
            options.text("job-name").filter(|_| is_typed(options, "job-name")).unwrap_or(name),
            limits::NAME_BYTES - 3,
        )
        .to_string(),
        tasks,
        min_nodes: least,
        max_nodes: most,
        tasks_per_node: demand.tasks_per_node.unwrap_or(0),
        usable_cpus: cpus.to_vec(),
        required_nodes: required,
        excluded_nodes: excluded,
        cpus_per_task: if demand.overcommits { 0 } else { cpus_per_task.unwrap_or(1).max(1) },
        takes_all_cpus: options.has("whole") || !is_exact,
        gpus_per_task: demand.gpus_per_task.unwrap_or(0),
        gpus_per_node: demand.gpus_per_node.or(names_none.then_some(0)),
        gpus: demand.gpus.unwrap_or(0),
        overlaps: options.has("overlap"),
        ranks_per_turn: ranks_per_turn(options)?,
        ..Default::default()
    })
}

fn masks(list: &str, is_map: bool) -> Option<Vec<u64>> {
    let item = |item: &str| {
        let (value, times) = item
            .split_once('*')
            .map_or(Some((item, 1)), |(value, times)| Some((value, values::number(times)?)))?;
        let hexadecimal = value.strip_prefix("0x").or((!is_map).then_some(value));
        let number = hexadecimal.map_or(value.parse(), |digits| u64::from_str_radix(digits, 16)).ok()?;
        let mask = if is_map { 1_u64.checked_shl(number.try_into().ok()?)? } else { number };
        Some(vec![mask; times.clamp(1, crate::wire::STEP_TASKS_PER_NODE) as usize])
    };
    list.split(',').map(item).collect::<Option<Vec<_>>>().map(|all| all.concat())
}

impl GpuBinding {
    pub fn of(options: &Options) -> Result<GpuBinding, Rejection> {
        let text = options.text("gpu-bind").unwrap_or_default().to_lowercase();
        let text = text.trim_start_matches("verbose").trim_start_matches(',');
        let count = |text| values::number(text).filter(|&count| count > 0).map(|count| count as usize);
        let binding = match text.split_once(':').unwrap_or((text, "")) {
            ("", _) => Some(
                options
                    .number("ntasks-per-gpu")
                    .map_or(GpuBinding::Usual, |each| GpuBinding::Single(each as usize)),
            ),
            ("none" | "closest", _) => Some(GpuBinding::All),
            ("single", tasks) => count(tasks).map(GpuBinding::Single),
            ("per_task", gpus) => count(gpus).map(GpuBinding::PerTask),
            ("map_gpu", list) => masks(list, true).map(GpuBinding::Masks),
            ("mask_gpu", list) => masks(list, false).map(GpuBinding::Masks),
            _ => None,
        };
        let problem = options.about(&["gpu-bind"], "write it like none, single:1, per_task:2 or map_gpu:0,1");
        binding.ok_or_else(|| Rejection::bad_value("Invalid --gpu-bind argument").because(problem))
    }

    /// Those of the task at `place` among the node's. None means the usual ones.
    pub fn gpus(&self, node: &StepNode, place: usize) -> Vec<u32> {
        let round = || node.gpus.iter().copied().cycle();
        match self {
            GpuBinding::Usual => Vec::new(),
            GpuBinding::All => node.gpus.clone(),
            GpuBinding::Single(tasks) => round().nth(place / tasks).into_iter().collect(),
            GpuBinding::PerTask(each) => {
                let each = node.gpus.len().min(*each);
                round().skip(place * each).take(each).collect()
            }
            GpuBinding::Masks(masks) => {
                let is_set = |&(bit, _): &(u32, &u32)| {
                    masks[place % masks.len()].checked_shr(bit).is_some_and(|rest| rest & 1 == 1)
                };
                (0..).zip(&node.gpus).filter(is_set).map(|(_, &gpu)| gpu).collect()
            }
        }
    }
}
