//! What the options say about nodes, tasks, CPUs, GPUs and memory, before any is derived from another.

use crate::slurm::options::{Options, Rejection, values};

const BAD_GRES: &str = "Invalid generic resource (gres) specification";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Memory {
    PerNode(u64),
    PerCpu(u64),
    PerGpu(u64),
    /// `--mem=0`: all that the node has.
    All,
}

/// What was not given is `None`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Demand {
    /// The least and the most.
    pub nodes: Option<(u32, u32)>,
    pub tasks: Option<u32>,
    pub tasks_per_node: Option<u32>,
    pub tasks_per_gpu: Option<u32>,
    pub cpus_per_task: Option<u32>,
    pub cpus_per_gpu: Option<u32>,
    pub least_cpus_per_node: Option<u32>,
    /// In the whole job.
    pub gpus: Option<u32>,
    pub gpus_per_node: Option<u32>,
    pub gpus_per_task: Option<u32>,
    /// Such as `a100`, in lower case.
    pub gpu_type: Option<String>,
    /// In MiB.
    pub memory: Option<Memory>,
    /// All tasks of a node may share one task's CPUs.
    pub overcommits: bool,
    /// The tasks are dealt out evenly, and do not fill one node after another.
    pub is_spread: bool,
}

impl Demand {
    pub fn read(options: &Options) -> Result<Demand, Rejection> {
        let mut gpu_type = None;
        let mut gpus = |name: &str| {
            let bad = |problem: &str| Rejection::new(BAD_GRES).because(options.about(&[name], problem));
            let text = match options.text(name) {
                Some(list) if name == "gres" => gpus_of_gres(list).map_err(bad)?,
                text => text,
            };
            let Some(text) = text else { return Ok(None) };
            let (kind, count) =
                typed_count(text).ok_or_else(|| bad("write it like 2, or a100:2 with a type"))?;
            if kind.is_some() && gpu_type.is_some() && kind != gpu_type {
                return Err(bad("another option names another type, and a job has GPUs of one type"));
            }
            gpu_type = kind.or(gpu_type.take());
            Ok(Some(count).filter(|&count| count > 0))
        };
        let (in_all, per_task) = (gpus("gpus")?, gpus("gpus-per-task")?);
        let per_node = options.last_of(&["gres", "gpus-per-node"]).map(|given| given.spec.name);
        let (by_gres, by_option) = (gpus("gres")?, gpus("gpus-per-node")?);
        let memory = [
            options.memory_mib("mem").map(Memory::PerNode),
            options.memory_mib("mem-per-cpu").map(Memory::PerCpu),
            options.memory_mib("mem-per-gpu").map(Memory::PerGpu),
        ];
        Ok(Demand {
            nodes: options.nodes(),
            tasks: options.number("ntasks"),
            tasks_per_node: options.number("ntasks-per-node"),
            tasks_per_gpu: options.number("ntasks-per-gpu"),
            cpus_per_task: options.number("cpus-per-task"),
            cpus_per_gpu: options.number("cpus-per-gpu"),
            least_cpus_per_node: options.number("mincpus"),
            gpus: in_all,
            gpus_per_node: if per_node == Some("gres") {
                by_gres.or(by_option)
            } else {
                by_option.or(by_gres)
            },
            gpus_per_task: per_task,
            gpu_type,
            memory: memory.into_iter().flatten().next().map(|memory| match memory {
                Memory::PerNode(0) | Memory::PerCpu(0) | Memory::PerGpu(0) => Memory::All,
                memory => memory,
            }),
            overcommits: options.has("overcommit"),
            is_spread: options.last_of(&["exclusive", "spread-job"]).is_some()
                || options.text("distribution").is_some_and(|text| text.to_lowercase().starts_with("cyclic")),
        })
    }
}

/// What follows `gpu:` in a list of generic resources.
fn gpus_of_gres(list: &str) -> Result<Option<&str>, &'static str> {
    let mut found = None;
    for item in list.split(',').filter(|item| !item.is_empty() && !item.eq_ignore_ascii_case("none")) {
        let item = item.trim_start_matches("gres/").trim_start_matches("gres:");
        let (name, rest) = item.split_once(':').unwrap_or((item, "1"));
        if !name.eq_ignore_ascii_case("gpu") {
            return Err(
                "gpu is the only resource; for part of a GPU, give --gpu-memory to `gpulease submit`",
            );
        }
        if found.replace(rest).is_some() {
            return Err("a job has GPUs of one type");
        }
    }
    Ok(found)
}

/// `4`, `a100`, `a100:4` or `1g.10gb:1`.
fn typed_count(text: &str) -> Option<(Option<String>, u32)> {
    let (kind, count) = match text.split_once(':') {
        Some(both) => both,
        None if text.contains(char::is_alphabetic) => (text, "1"),
        None => ("", text),
    };
    Some((Some(kind.to_lowercase()).filter(|kind| !kind.is_empty()), values::number(count)?))
}
