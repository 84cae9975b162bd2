//! Chooses a job's layout and its partition by the nodes that the cluster has.

use std::collections::BTreeSet;

use super::demand::{Demand, Memory};
use super::layout::{Layout, Size, TASKS_PER_NODE};
use super::site::Partition;
use super::{Error, failed};
use crate::client::Client;
use crate::input::Source;
use crate::model::{Constraint, Name, Shape, count, host_list, limits};
use crate::slurm::options::{Options, Rejection};
use crate::wire::api;

pub const UNAVAILABLE: &str = "Requested node configuration is not available";
const AMOUNTS: [&str; 8] =
    ["nodes", "nodelist", "ntasks", "ntasks-per-node", "gpus", "gpus-per-node", "gpus-per-task", "gres"];

/// The nodes that a job could use, with all that each has and what it has free.
struct Candidates<'a> {
    nodes: Vec<&'a api::Node>,
    whole: Vec<Size>,
    free: Vec<Size>,
}

impl<'a> Candidates<'a> {
    fn of(nodes: impl Iterator<Item = &'a api::Node>, request: &api::Request) -> Candidates<'a> {
        let names =
            |list: &String| host_list::name_or_list("", list, limits::LISTED_NODES).unwrap_or_default();
        let [only, excluded] =
            [&request.node, &request.exclude].map(|list| list.as_ref().map(names).map(BTreeSet::from_iter));
        let constraint = request.constraint.as_ref().and_then(|text| Constraint::parse("", text).ok());
        let is_usable = |node: &&api::Node| {
            let labels = node.labels.iter().map(|(key, value)| (key.as_str(), value.as_str()));
            node.host.is_some()
                && only.as_ref().is_none_or(|listed| listed.contains(&node.name))
                && excluded.as_ref().is_none_or(|listed| !listed.contains(&node.name))
                && constraint
                    .as_ref()
                    .is_none_or(|it| it.is_met(labels, node.gpus.iter().map(|gpu| gpu.model.as_str())))
        };
        let shape = Shape {
            models: request.models.iter().map(|model| Name::from(model.as_str())).collect(),
            ..Shape::default()
        };
        let accepts = |gpu: &&api::Gpu| {
            (gpu.mode == "mig") == request.mig.is_some()
                && shape.accepts_model(&gpu.model)
                && gpu.memory_mib >= request.min_gpu_memory_mib()
        };
        let whole = |node: &&api::Node| Size {
            gpus: node.gpus.iter().filter(accepts).count() as u64,
            cpus: node.cpu_milli / 1_000,
            memory_mib: node.memory_mib,
        };
        let free =
            |node: &&api::Node| match node.state == "up" && node.drain.is_none() && node.verdict.is_none() {
                true => Size {
                    gpus: node.gpus.iter().filter(accepts).filter(|gpu| gpu.state == "free").count() as u64,
                    cpus: node.free_cpu_milli / 1_000,
                    memory_mib: node.free_memory_mib,
                },
                false => Size::default(),
            };
        let nodes: Vec<_> = nodes.filter(is_usable).collect();
        Candidates { whole: nodes.iter().map(whole).collect(), free: nodes.iter().map(free).collect(), nodes }
    }

    /// The names of those whose entry in `sizes` holds `need`.
    fn holding<'s>(&'s self, sizes: &'s [Size], need: &'s Size) -> impl Iterator<Item = &'a str> + 's {
        self.nodes.iter().zip(sizes).filter(|(_, size)| size.holds(need)).map(|(node, _)| node.name.as_str())
    }

    /// What CPU-only work could take now: it leaves a CPU for each free GPU.
    fn spare(&self) -> Vec<Size> {
        let spare = |(free, whole): (&Size, &Size)| match free == whole {
            true => *free,
            false => Size { cpus: free.cpus.saturating_sub(free.gpus), ..*free },
        };
        self.free.iter().zip(&self.whole).map(spare).collect()
    }
}

/// A site names its types as it likes. Of "nvidia_a100_80gb", a driver's name has only "a100" for sure.
fn ask_for_type(gpu_type: &str, request: &mut api::Request) {
    let parts = || gpu_type.split(['_', '-', ' ']);
    request.mig = parts().find(|part| part.contains("g.")).map(Into::into);
    let gigabytes = |part: &str| part.strip_suffix("gb").or(part.strip_suffix('g'))?.parse::<u32>().ok();
    let is_model = |part: &&str| {
        part.contains(|c: char| c.is_ascii_digit()) && !part.contains("g.") && gigabytes(part).is_none()
    };
    let whole = request.mig.is_none().then_some(gpu_type);
    request.models = parts().find(is_model).or(whole).into_iter().map(Into::into).collect();
    request.min_gpu_memory_mib = parts().find_map(gigabytes).map(|gb| (u64::from(gb) * 1_000_000_000) >> 20);
}

/// The nodes of the strongest of these options. As in Slurm, a value with a slash is a file that lists them.
fn listed_nodes(options: &Options, names: &[&str]) -> Result<Vec<String>, Rejection> {
    let Some(given) = options.last_of(names) else { return Ok(Vec::new()) };
    let bad = |problem: &dyn std::fmt::Display| {
        failed("Invalid node name specified", format!("{given}: {problem}"))
    };
    let mut text = given.value.clone().unwrap_or_default();
    if given.spec.name == "nodefile" || text.contains('/') {
        text = Source::read(text.as_ref()).map_err(|error| bad(&error))?.text;
    }
    let words = text.lines().flat_map(|line| line.split('#').next().unwrap_or_default().split_whitespace());
    let list = words.map(|word| word.trim_matches(',')).collect::<Vec<_>>().join(",");
    if list.is_empty() {
        return Ok(Vec::new());
    }
    let mut nodes =
        host_list::name_or_list("the list", &list, limits::LISTED_NODES).map_err(|it| bad(&it))?;
    let mut seen = BTreeSet::new();
    nodes.retain(|name| seen.insert(name.clone()));
    Ok(nodes)
}

/// The constraints of which a job gets one. Brackets around alternatives ask that all its nodes meet the same.
fn constraints(options: &Options, has_several_nodes: bool) -> Result<Vec<Option<String>>, Rejection> {
    let Some(text) = options.text("constraint").filter(|text| !text.is_empty()) else {
        return Ok(vec![None]);
    };
    let checked = |text: &str| match Constraint::parse("the constraint", text) {
        Ok(constraint) => Ok(Some(constraint.to_string())),
        Err(invalid) => Err(failed("Invalid feature specification", options.about(&["constraint"], invalid))),
    };
    let bracketed = text.split_once('[').and_then(|(before, rest)| Some((before, rest.split_once(']')?)));
    match bracketed {
        Some((before, (inside, after))) if has_several_nodes && !inside.contains('(') => {
            checked(&format!("{before}({inside}){after}"))?;
            inside.split('|').map(|feature| checked(&format!("{before}({feature}){after}"))).collect()
        }
        Some((before, (inside, after))) if !has_several_nodes => {
            Ok(vec![checked(&format!("{before}({inside}){after}"))?])
        }
        _ => Ok(vec![checked(text)?]),
    }
}

fn as_list<'a>(names: impl IntoIterator<Item = &'a str>) -> Option<String> {
    Some(host_list::compress(names)).filter(|list| !list.is_empty())
}

/// The job's layout on these nodes, and whether they have room for it now.
fn layout_among(options: &Options, demand: &Demand, candidates: &Candidates<'_>) -> Option<(Layout, bool)> {
    let fewest = demand.layouts(&candidates.whole).next()?;
    let spare = if fewest.each_node.gpus > 0 { candidates.free.clone() } else { candidates.spare() };
    // Of a range, Slurm gives as many nodes as it can without delaying the job. What is free now says little
    // of the later jobs of an array.
    let is_array = options.has("array");
    let takes_most = options.nodes().is_some() && !options.has("use-min-nodes") && !is_array;
    let layout = demand.layouts(&spare).last().filter(|_| takes_most).unwrap_or(fewest);
    let has_room = layout.fits(&spare);
    Some((if is_array { layout } else { demand.filled(layout, &spare) }, has_room))
}

/// Why no number of nodes goes with the other amounts.
fn contradiction(demand: &Demand) -> String {
    let (least, most) = (*demand.node_counts().start(), *demand.node_counts().end());
    let each = demand.tasks_per_node.unwrap_or(TASKS_PER_NODE).min(TASKS_PER_NODE);
    match (demand.gpus, demand.tasks) {
        _ if least > limits::NODES_PER_LEASE => {
            format!("a job has at most {} nodes", limits::NODES_PER_LEASE)
        }
        (Some(gpus), _) if gpus < least => {
            format!("{least} nodes need a GPU each, and --gpus is {gpus} in all")
        }
        (_, Some(tasks)) if tasks > most.saturating_mul(each) => {
            format!("{tasks} tasks do not fit on {} with at most {each} on each", count(most, "node"))
        }
        _ if demand.tasks_per_node > Some(TASKS_PER_NODE) => {
            format!("a node has at most {TASKS_PER_NODE} tasks")
        }
        _ => "the tasks of a node need more GPUs than the options give each node".into(),
    }
}

/// Completes `request`. If no layout fits, it is the smallest, so that the cluster says what is lacking.
pub async fn choose(
    client: &Client,
    options: &Options,
    demand: &mut Demand,
    partitions: &[Partition],
    request: &mut api::Request,
    notes: &mut Vec<String>,
) -> Result<Layout, Error> {
    demand.gpu_type.iter().for_each(|gpu_type| ask_for_type(gpu_type, request));
    request.exclude = as_list(listed_nodes(options, &["exclude"])?.iter().map(String::as_str));
    request.exclusive = options.has("exclusive");
    let listed = listed_nodes(options, &["nodelist", "nodefile"])?;
    if !listed.is_empty() {
        let (all, tasks) = (listed.len() as u32, demand.tasks.unwrap_or(u32::MAX));
        // A job has all the nodes that it lists, unless it asks for fewer. Slurm has allowed that since 23.02.
        let (least, most) = demand.nodes.unwrap_or((all, all));
        demand.nodes = Some((least.max(all.min(most)), most));
        request.node = as_list(listed.iter().map(String::as_str)).filter(|_| least.min(tasks) <= all);
        demand.nodes =
            demand.nodes.map(|(least, most)| (least, if request.node.is_some() { least } else { most }));
    }
    if let Some(((least, _), tasks)) =
        options.nodes().zip(demand.tasks).filter(|((least, _), tasks)| tasks < least)
    {
        notes.push(format!(
            "Warning: can't run {tasks} processes on {least} nodes, setting nnodes to {tasks}"
        ));
    }
    let smallest = demand.node_counts().find_map(|nodes| demand.on_nodes(nodes)).ok_or_else(|| {
        let problem = contradiction(demand);
        failed(UNAVAILABLE, options.about(&AMOUNTS, problem))
    })?;

    let constraints = constraints(options, *demand.node_counts().end() > 1)?;
    let is_decided = demand.node_counts().count() == 1
        && constraints.len() == 1
        && (smallest.tasks.len() == 1 || smallest.tasks[0] == 1 || demand.tasks_per_node.is_some())
        && (listed.is_empty() || request.node.is_some())
        && matches!(partitions, [only] if !only.is_reserved)
        && !request.exclusive
        && demand.memory != Some(Memory::All);
    let nodes = if is_decided { Vec::new() } else { client.nodes().await? };
    let places = partitions.iter().flat_map(|partition| constraints.iter().map(move |it| (partition, it)));
    let choices = places.map(|(partition, constraint)| {
        let request = api::Request { constraint: constraint.clone(), ..request.clone() };
        let candidates = Candidates::of(nodes.iter().filter(|node| partition.has(node)), &request);
        (layout_among(options, demand, &candidates), partition, constraint, candidates)
    });
    let best =
        choices.min_by_key(|(found, ..)| std::cmp::Reverse(found.as_ref().map(|(_, has_room)| *has_room)));
    let (found, partition, constraint, candidates) = best.expect("there is a partition");
    request.constraint = constraint.clone();
    let mut layout = found.map_or(smallest, |(layout, _)| layout);
    request.queue = partition.name.clone();
    if request.node.is_none() && (partition.is_reserved || !listed.is_empty()) {
        request.node = Some(pinned_nodes(options, &listed, &candidates, &layout)?);
    }
    take_whole_nodes(options, demand, &candidates, &mut layout);

    let (node_count, Size { gpus, cpus, memory_mib }) = (layout.tasks.len() as u64, layout.each_node);
    if request.mig.is_some() && gpus != 1 {
        return Err(
            failed(UNAVAILABLE, options.about(&AMOUNTS, "a job gets one MIG instance; ask for 1")).into()
        );
    }
    if demand.gpus.is_some_and(|asked| u64::from(asked) < gpus * node_count) && !request.exclusive {
        notes.push(
            options.about(
                &["gpus"],
                format!("every node gives the same number, so the job gets {gpus} on each"),
            ),
        );
    }
    // One CPU for a GPU would starve it, so a job that names no CPUs gets its part of the node's.
    let names_cpus = demand.cpus_per_task.or(demand.cpus_per_gpu).or(demand.least_cpus_per_node).is_some();
    request.cpu_milli = (names_cpus || cpus > gpus).then(|| cpus.saturating_mul(1_000));
    request.nodes = Some(node_count as u32);
    request.gpus = request.mig.is_none().then_some(gpus as f64);
    request.memory_mib = Some(memory_mib).filter(|&mib| mib > 0);
    Ok(layout)
}

/// The nodes of a reservation, or else the `listed` nodes and as many others as the job needs, free ones first.
fn pinned_nodes(
    options: &Options,
    listed: &[String],
    candidates: &Candidates<'_>,
    layout: &Layout,
) -> Result<String, Rejection> {
    let need = &layout.each_node;
    let others =
        candidates.holding(&candidates.free, need).chain(candidates.holding(&candidates.whole, need));
    let mut seen = BTreeSet::new();
    let all = listed.iter().map(String::as_str).chain(others).filter(|name| seen.insert(*name));
    let all: Vec<_> =
        all.take(if listed.is_empty() { limits::LISTED_NODES } else { layout.tasks.len() }).collect();
    let too_few = || {
        failed(
            UNAVAILABLE,
            options.about(&["nodelist", "nodefile", "reservation"], "too few nodes could hold the job"),
        )
    };
    (all.len() >= layout.tasks.len()).then(|| host_list::compress(all)).ok_or_else(too_few)
}

/// For `--exclusive` and `--mem=0`. Where the nodes differ, the job asks for what the smallest has.
fn take_whole_nodes(options: &Options, demand: &Demand, candidates: &Candidates<'_>, layout: &mut Layout) {
    let need = layout.each_node;
    let least = |amount: fn(&Size) -> u64| {
        candidates.whole.iter().filter(|size| size.holds(&need)).map(amount).min().unwrap_or(amount(&need))
    };
    if options.has("exclusive") {
        layout.each_node.cpus = least(|size| size.cpus);
        if demand.gpu_type.as_ref().is_none_or(|gpu_type| !gpu_type.contains("g.")) {
            layout.each_node.gpus = least(|size| size.gpus);
        }
        let Size { gpus, cpus, .. } = layout.each_node;
        layout.each_node.memory_mib = demand.memory_for(cpus, gpus).min(least(|size| size.memory_mib));
    } else if demand.memory == Some(Memory::All) {
        layout.each_node.memory_mib = least(|size| size.memory_mib);
    }
}

/// When and where the job would start. Only a start at once can be foreseen without submitting it.
pub async fn forecast(client: &Client, request: &api::Request, layout: &Layout) -> Result<String, Error> {
    let nodes = client.nodes().await?;
    let candidates = Candidates::of(nodes.iter(), request);
    if !layout.fits(&candidates.whole) {
        return Err(Rejection::new(format!("allocation failure: {UNAVAILABLE}")).into());
    }
    let (sizes, start) = match layout.fits(&candidates.free) {
        true => (&candidates.free, jiff::ZonedDateTime::now().strftime("%Y-%m-%dT%H:%M:%S").to_string()),
        false => (&candidates.whole, "Unknown".into()),
    };
    let names = host_list::compress(candidates.holding(sizes, &layout.each_node).take(layout.tasks.len()));
    let cpus = layout.each_node.cpus * layout.tasks.len() as u64;
    let partition = request.queue.as_deref().unwrap_or("default");
    Ok(format!("Job 0 to start at {start} using {cpus} processors on nodes {names} in partition {partition}"))
}
