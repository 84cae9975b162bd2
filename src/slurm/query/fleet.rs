//! Nodes and queues, as Slurm would describe its nodes and partitions.

use std::collections::{BTreeMap, BTreeSet};

use nix::unistd::{Group, User};

use super::args::hosts;
use super::format::{self, natural_order};
use crate::client::{self, Client, every_page};
use crate::input::index_list;
use crate::wire::api::{self, LeaseStatus};

const DEFAULT_QUEUE: &str = "default";

pub struct Node {
    pub node: api::Node,
    held_cpu_milli: u64,
    pub held_memory_mib: u64,
}

pub struct Partition {
    pub name: String,
    /// The caller's jobs go here unless they name another.
    pub is_default: bool,
    /// In seconds.
    pub max_time: Option<u64>,
    pub default_time: Option<u64>,
    pub priority: i32,
    /// Users, and groups as `@NAME`. If there are none, everyone may use it.
    pub members: Vec<String>,
    /// Places in [`Fleet::nodes`].
    pub nodes: Vec<usize>,
}

pub struct Fleet {
    pub nodes: Vec<Node>,
    pub partitions: Vec<Partition>,
}

/// A word of a GPU's model that `--gres=gpu:TYPE:1` can name, such as `a100`.
fn gpu_type(model: &str) -> String {
    let words = || model.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    let numbered = words().find(|word| word.contains(|c: char| c.is_ascii_digit()));
    numbered.or(words().next_back()).unwrap_or("gpu").to_lowercase()
}

impl Node {
    pub fn name(&self) -> &str {
        &self.node.name
    }

    pub fn address(&self) -> &str {
        self.node.host.as_ref().map_or(self.name(), |host| &host.address)
    }

    pub fn cpus(&self) -> u64 {
        self.node.cpu_milli / 1_000
    }

    pub fn held_cpus(&self) -> u64 {
        self.held_cpu_milli.div_ceil(1_000).min(self.cpus())
    }

    pub fn held_gpus(&self) -> usize {
        self.node.gpus.iter().filter(|gpu| !gpu.leases.is_empty()).count()
    }

    pub fn is_responding(&self) -> bool {
        !["silent", "no_agent"].contains(&self.node.state.as_str())
    }

    pub fn is_drained(&self) -> bool {
        self.node.drain.is_some() || self.node.verdict.as_ref().is_some_and(|verdict| verdict.is_out)
    }

    pub fn is_in_service(&self) -> bool {
        self.node.state == "up" && !self.is_drained()
    }

    /// Its state without the drain.
    pub fn base_state(&self) -> &'static str {
        match self.node.state.as_str() {
            "no_agent" => "unknown",
            "up" if self.node.leases == 0 => "idle",
            "up" if self.held_cpus() >= self.cpus() => "allocated",
            "up" => "mixed",
            _ => "down",
        }
    }

    /// As `idle+drain`.
    pub fn full_state(&self) -> String {
        let flags =
            [self.is_drained().then_some("drain"), (!self.is_responding()).then_some("not_responding")];
        [self.base_state()].into_iter().chain(flags.into_iter().flatten()).collect::<Vec<_>>().join("+")
    }

    /// The long and the short name of its state, and its place in Slurm's order of states.
    pub fn state(&self) -> (String, String, i64) {
        let (long, short, rank) = match self.base_state() {
            _ if self.is_drained() && self.node.leases > 0 => ("draining", "drng", 7),
            _ if self.is_drained() => ("drained", "drain", 6),
            "mixed" => ("mixed", "mix", 5),
            "allocated" => ("allocated", "alloc", 3),
            "idle" => ("idle", "idle", 2),
            "down" => ("down", "down", 1),
            _ => ("unknown", "unk", 0),
        };
        let (mark, lift) = if self.is_responding() { ("", 0) } else { ("*", 8) };
        (format!("{long}{mark}"), format!("{short}{mark}"), rank + lift)
    }

    /// Why it is out of service, who has said so, and when in Unix seconds.
    pub fn reason(&self) -> Option<(&str, &str, Option<u64>)> {
        let drain = self
            .node
            .drain
            .as_ref()
            .map(|it| (it.reason.as_deref().unwrap_or("drained"), &*it.by, it.unix_ms));
        let verdict =
            self.node.verdict.as_ref().filter(|it| it.is_out).map(|it| (&*it.reason, "gpulease", it.unix_ms));
        let otherwise = match self.node.state.as_str() {
            "up" => None,
            "silent" => Some("Not responding"),
            "no_agent" => Some("No agent"),
            state => Some(self.node.problem.as_deref().unwrap_or(state)),
        };
        let dated = drain.or(verdict).map(|(why, who, ms)| (why, who, Some(ms / 1_000)));
        dated.or(otherwise.map(|why| (why, "gpulease", None)))
    }

    fn gpus_by_type(&self) -> BTreeMap<String, Vec<&api::Gpu>> {
        let mut by_type = BTreeMap::<_, Vec<_>>::new();
        self.node.gpus.iter().for_each(|gpu| by_type.entry(gpu_type(&gpu.model)).or_default().push(gpu));
        by_type
    }

    pub fn gres(&self) -> String {
        let kinds = self.gpus_by_type().into_iter().map(|(kind, gpus)| format!("gpu:{kind}:{}", gpus.len()));
        format::or_null(Some(kinds.collect::<Vec<_>>().join(",")))
    }

    pub fn gres_used(&self) -> String {
        let kinds = self.gpus_by_type().into_iter().map(|(kind, gpus)| {
            let held: Vec<_> =
                gpus.iter().filter(|gpu| !gpu.leases.is_empty()).map(|gpu| gpu.index).collect();
            let indexes = if held.is_empty() { "N/A".into() } else { index_list(&held) };
            format!("gpu:{kind}:{}(IDX:{indexes})", held.len())
        });
        format::or_null(Some(kinds.collect::<Vec<_>>().join(",")))
    }

    /// What `--constraint` can name: its kinds of GPU and the values of its labels.
    pub fn features(&self) -> String {
        let features: BTreeSet<_> =
            self.gpus_by_type().into_keys().chain(self.node.labels.values().cloned()).collect();
        format::or_null(Some(Vec::from_iter(features).join(",")))
    }
}

fn is_in_group(user: &str, group: &str) -> bool {
    let Ok(Some(group)) = Group::from_name(group) else { return false };
    group.mem.iter().any(|member| member == user)
        || User::from_name(user).ok().flatten().is_some_and(|it| it.gid == group.gid)
}

/// The places of the nodes that a policy names by name, host list, `label=value` or `*`.
fn selected(nodes: &[Node], selectors: &[String]) -> BTreeSet<usize> {
    let names: BTreeSet<_> = selectors.iter().flat_map(|it| hosts(it).unwrap_or_default()).collect();
    let has_label =
        |node: &Node| node.node.labels.iter().any(|(key, value)| names.contains(&format!("{key}={value}")));
    let is_selected = |node: &Node| names.contains("*") || names.contains(node.name()) || has_label(node);
    (0..nodes.len()).filter(|&at| is_selected(&nodes[at])).collect()
}

fn partitions(queues: &[api::QueueState], nodes: &[Node], user: &str) -> Vec<Partition> {
    let settings: BTreeMap<_, _> =
        queues.iter().filter_map(|it| Some((&it.name, it.settings.as_ref()?))).collect();
    let is_user =
        |member: &String| member.strip_prefix('@').map_or(member == user, |group| is_in_group(user, group));
    let listing_user =
        queues.iter().filter(|it| settings.get(&it.name).is_some_and(|it| it.members.iter().any(is_user)));
    let home = listing_user
        .min_by_key(|queue| std::cmp::Reverse(queue.path.len()))
        .map_or(DEFAULT_QUEUE, |it| &it.name);
    let is_shown =
        |queue: &&api::QueueState| queue.name != DEFAULT_QUEUE || queue.name == home || queue.share > 0.0;
    let partition = |queue: &api::QueueState| {
        let upwards = || queue.path.iter().rev().filter_map(|name| settings.get(name));
        let allowed: Vec<_> =
            upwards().filter(|it| !it.nodes.is_empty()).map(|it| selected(nodes, &it.nodes)).collect();
        Partition {
            name: queue.name.clone(),
            is_default: queue.name == home,
            max_time: upwards().filter_map(|it| it.max_time_ms).min().map(|ms| ms / 1_000),
            default_time: upwards().find_map(|it| it.default_time_ms).map(|ms| ms / 1_000),
            priority: upwards().fold(0, |sum, it| it.priority.saturating_add(sum)),
            members: upwards()
                .map(|it| it.members.clone())
                .find(|members| !members.is_empty())
                .unwrap_or_default(),
            nodes: (0..nodes.len()).filter(|at| allowed.iter().all(|places| places.contains(at))).collect(),
        }
    };
    queues.iter().filter(is_shown).map(partition).collect()
}

async fn holders(client: &Client, status: LeaseStatus) -> client::Result<Vec<api::Lease>> {
    every_page(|page| async move {
        let call = api::ListLeasesRequest { page, status: status.into(), ..Default::default() };
        let listed = client.page_of_leases(call).await?;
        Ok((listed.leases, listed.next_page))
    })
    .await
}

impl Fleet {
    pub async fn load(client: &Client) -> client::Result<Fleet> {
        let (mut nodes, queues, caller, running, stopping) = tokio::try_join!(
            client.nodes(),
            client.queues(),
            client.who_am_i(),
            holders(client, LeaseStatus::Running),
            holders(client, LeaseStatus::Stopping)
        )?;
        let mut held = BTreeMap::<_, (u64, u64)>::new();
        for slice in running.iter().chain(&stopping).flat_map(|lease| &lease.slices) {
            let (cpu_milli, memory_mib) = held.entry(slice.node.as_str()).or_default();
            *cpu_milli += slice.cpu_milli;
            *memory_mib += slice.memory_mib;
        }
        nodes.sort_by(|a, b| natural_order(&a.name, &b.name));
        let with_holdings = |node: api::Node| {
            let (held_cpu_milli, held_memory_mib) = held.get(node.name.as_str()).copied().unwrap_or_default();
            Node { node, held_cpu_milli, held_memory_mib }
        };
        let nodes: Vec<_> = nodes.into_iter().map(with_holdings).collect();
        Ok(Fleet { partitions: partitions(&queues.queues, &nodes, &caller.user), nodes })
    }

    pub fn nodes_of<'a>(&'a self, partition: &'a Partition) -> impl Iterator<Item = &'a Node> {
        partition.nodes.iter().map(|&at| &self.nodes[at])
    }

    pub fn nodes_in(&self, reservation: &api::Reservation) -> Vec<&Node> {
        selected(&self.nodes, &reservation.nodes).into_iter().map(|at| &self.nodes[at]).collect()
    }
}

impl Partition {
    /// The Unix groups among its members.
    pub fn groups(&self) -> Option<String> {
        let groups: Vec<_> = self.members.iter().filter_map(|member| member.strip_prefix('@')).collect();
        (!groups.is_empty()).then(|| groups.join(","))
    }
}
