//! The fields of `sinfo`.

use super::fleet::{Node, Partition};
use super::format;
use super::format::listing::{Cell, Field, cell};
use super::job::user_id;
use crate::slurm::{CLUSTER, VERSION};
use Value::{Amount, OfNode, OfPartition, Total};

/// A field's kind says which nodes may share a line.
pub enum Value {
    OfPartition(fn(&Partition) -> Cell),
    /// Nodes that differ in it get lines of their own.
    OfNode(fn(&Node) -> Cell),
    /// The same only with `--exact`. Otherwise a line has the least, and a `+` if some have more.
    Amount(fn(&Node) -> u64),
    Total(fn(&[&Node]) -> Cell),
}

/// One line.
pub struct Group<'a> {
    pub partition: &'a Partition,
    pub nodes: Vec<&'a Node>,
}

impl Value {
    pub fn of(&self, group: &Group<'_>) -> Cell {
        match self {
            OfPartition(value) => value(group.partition),
            OfNode(value) => group.nodes.first().map_or(Cell::ranked("n/a", -1), |node| value(node)),
            Amount(value) => {
                let amounts = || group.nodes.iter().map(|node| value(node));
                let least = amounts().min().unwrap_or(0);
                cell(format!("{least}{}", if amounts().any(|amount| amount > least) { "+" } else { "" }))
            }
            Total(value) => value(&group.nodes),
        }
    }
}

/// Allocated, idle, other and all.
fn node_counts(nodes: &[&Node]) -> [usize; 4] {
    let allocated = nodes.iter().filter(|node| node.is_responding() && node.node.leases > 0).count();
    let idle = nodes.iter().filter(|node| node.is_in_service() && node.node.leases == 0).count();
    [allocated, idle, nodes.len() - allocated - idle, nodes.len()]
}

fn cpu_counts(nodes: &[&Node]) -> Cell {
    let all: u64 = nodes.iter().map(|node| node.cpus()).sum();
    let allocated: u64 = nodes.iter().map(|node| node.held_cpus()).sum();
    let idle: u64 =
        nodes.iter().filter(|node| node.is_in_service()).map(|node| node.cpus() - node.held_cpus()).sum();
    cell(format!("{allocated}/{idle}/{}/{all}", all - allocated - idle))
}

fn slashed(counts: &[usize]) -> Cell {
    cell(counts.iter().map(usize::to_string).collect::<Vec<_>>().join("/"))
}

fn user_and_id(node: &Node) -> Cell {
    cell(node.reason().map_or("Unknown".into(), |(_, user, _)| format!("{user}({})", user_id(user))))
}

#[rustfmt::skip]
pub const FIELDS: &[Field<Value>] = &[
    Field('a', "Available", "AVAIL", OfPartition(|_| cell("up"))),
    Field('A', "NodeAI", "NODES(A/I)", Total(|nodes| slashed(&node_counts(nodes)[..2]))),
    Field('b', "features_act", "ACTIVE_FEATURES", OfNode(|node| cell(node.features()))),
    Field('B', "MaxCPUsPerNode", "MAX_CPUS_PER_NODE", OfPartition(|_| cell("UNLIMITED"))),
    Field('c', "CPUs", "CPUS", Amount(Node::cpus)),
    Field('C', "CPUsState", "CPUS(A/I/O/T)", Total(cpu_counts)),
    Field('d', "Disk", "TMP_DISK", Amount(|_| 0)),
    Field('D', "Nodes", "NODES", Total(|nodes| cell(nodes.len()))),
    Field('e', "FreeMem", "FREE_MEM", Amount(|node| node.node.memory_mib.saturating_sub(node.held_memory_mib))),
    Field('E', "Reason", "REASON", OfNode(|node| cell(node.reason().map_or("none", |reason| reason.0)))),
    Field('f', "Features", "AVAIL_FEATURES", OfNode(|node| cell(node.features()))),
    Field('F', "NodeAIOT", "NODES(A/I/O/T)", Total(|nodes| slashed(&node_counts(nodes)))),
    Field('g', "Groups", "GROUPS", OfPartition(|it| cell(it.groups().unwrap_or("all".into())))),
    Field('G', "Gres", "GRES", OfNode(|node| cell(node.gres()))),
    Field('h', "OverSubscribe", "OVERSUBSCRIBE", OfPartition(|_| cell("NO"))),
    Field('H', "TimeStamp", "TIMESTAMP", OfNode(|node| Cell::moment(node.reason().and_then(|it| it.2), "Unknown"))),
    Field('I', "PriorityJobFactor", "PRIO_JOB_FACTOR", OfPartition(|_| cell(1))),
    Field('l', "Time", "TIMELIMIT", OfPartition(|it| Cell::duration(it.max_time, "infinite"))),
    Field('L', "DefaultTime", "DEFAULTTIME", OfPartition(|it| Cell::duration(it.default_time, "n/a"))),
    Field('m', "Memory", "MEMORY", Amount(|node| node.node.memory_mib)),
    Field('M', "PreemptMode", "PREEMPT_MODE", OfPartition(|_| cell("REQUEUE"))),
    Field('n', "NodeHost", "HOSTNAMES", OfNode(|node| cell(node.name()))),
    Field('N', "NodeList", "NODELIST", Total(|nodes| cell(format::nodes(nodes.iter().map(|node| node.name()))))),
    Field('o', "NodeAddr", "NODE_ADDR", OfNode(|node| cell(node.address()))),
    Field('O', "CPUsLoad", "CPU_LOAD", Total(|_| cell("N/A"))),
    Field('p', "PriorityTier", "PRIO_TIER", OfPartition(|it| Cell::ranked(it.priority.to_string(), it.priority.into()))),
    Field('P', "Partition", "PARTITION", OfPartition(|it| cell(format!("{}{}", it.name, if it.is_default { "*" } else { "" })))),
    Field('r', "Root", "ROOT", OfPartition(|_| cell("no"))),
    Field('R', "PartitionName", "PARTITION", OfPartition(|it| cell(&it.name))),
    Field('s', "Size", "JOB_SIZE", OfPartition(|_| cell("1-infinite"))),
    Field('S', "AllocNodes", "ALLOCNODES", OfPartition(|_| cell("all"))),
    Field('t', "StateCompact", "STATE", OfNode(|node| Cell::ranked(node.state().1, node.state().2))),
    Field('T', "StateLong", "STATE", OfNode(|node| Cell::ranked(node.state().0, node.state().2))),
    Field('u', "User", "USER", OfNode(|node| cell(node.reason().map_or("Unknown", |reason| reason.1)))),
    Field('U', "UserLong", "USER", OfNode(user_and_id)),
    Field('v', "Version", "VERSION", OfNode(|_| cell(VERSION))),
    Field('V', "Cluster", "CLUSTER", Total(|_| cell(CLUSTER))),
    Field('w', "Weight", "WEIGHT", Amount(|_| 1)),
    Field('X', "Sockets", "SOCKETS", Amount(Node::cpus)),
    Field('Y', "Cores", "CORES", Amount(|_| 1)),
    Field('z', "SocketCoreThread", "S:C:T", OfNode(|node| cell(format!("{}:1:1", node.cpus())))),
    Field('Z', "Threads", "THREADS", Amount(|_| 1)),
    Field(' ', "AllocMem", "ALLOCMEM", OfNode(|node| cell(node.held_memory_mib))),
    Field(' ', "Comment", "COMMENT", OfNode(|_| cell("(null)"))),
    Field(' ', "GresUsed", "GRES_USED", OfNode(|node| cell(node.gres_used()))),
    Field(' ', "StateComplete", "STATECOMPLETE", OfNode(|node| cell(node.full_state()))),
];
