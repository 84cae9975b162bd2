//! `sinfo`: the partitions, and the states of their nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::args::{Args, Syntax};
use super::fleet::{Fleet, Node};
use super::format::listing::Listing;
use super::format::times;
use super::sinfo_fields::{FIELDS, Group, Value};
use super::{allows, failed_to_load, print, quoted, repeat, scontrol};
use crate::slurm::{CLUSTER, Failure, Invocation, Outcome};

/// With the short name where that is not the start of the long one.
const STATES: &str = "allocated,cloud,completing,down,drain,drained,draining,drng,fail,future,idle,maint,mixed,\
    no_respond,perfctrs,planned,power_down,powered_down,powering_down,powering_up,reboot,reserved,resv,unknown";

pub const SYNTAX: Syntax = Syntax {
    name: "sinfo",
    purpose: "Lists partitions and nodes",
    options: "a/all d/dead e/exact federation h/noheader hide i/iterate= local l/long M/clusters/cluster= n/nodes= \
        noconvert N/Node o/format= O/Format= p/partition= r/responding R/list-reasons s/summarize S/sort= t/states= \
        T/reservation v/verbose",
    refused: &[("json yaml", "`gpulease nodes --json` prints JSON")],
    variables: &[("SINFO_FORMAT", "format"), ("SINFO_PARTITION", "partition"), ("SINFO_SORT", "sort")],
};

pub struct Query {
    args: Args,
    nodes: BTreeSet<String>,
    /// Each is a list of states that must all hold.
    states: Vec<Vec<&'static str>>,
    interval: Option<Duration>,
}

fn state_named(text: &str) -> Result<&'static str, Failure> {
    let found = STATES.split(',').find(|state| !text.is_empty() && state.starts_with(&text.to_lowercase()));
    found.ok_or_else(|| {
        Failure::new(format!("Bad state string: \"{}\"", quoted(text))).and(format!("valid states: {STATES}"))
    })
}

fn is_in(node: &Node, state: &str) -> bool {
    match state {
        "drain" => node.is_drained(),
        "drained" => node.is_drained() && node.node.leases == 0,
        "draining" | "drng" => node.is_drained() && node.node.leases > 0,
        "no_respond" => !node.is_responding(),
        "allocated" => ["allocated", "mixed"].contains(&node.base_state()),
        state => node.base_state() == state,
    }
}

/// Slurm makes the columns of partitions and of nodes as wide as their longest names.
fn listing(args: &Args, fleet: Option<&Fleet>) -> Result<Listing<Value>, Failure> {
    let partitions = fleet.iter().flat_map(|fleet| &fleet.partitions);
    let wide = partitions.map(|it| it.name.chars().count() + usize::from(it.is_default)).fold(9, usize::max);
    let node =
        fleet.iter().flat_map(|fleet| &fleet.nodes).map(|it| it.name().chars().count()).fold(9, usize::max);
    let format = match (args.has("list-reasons"), args.has("Node"), args.has("long")) {
        _ if args.has("summarize") => format!("%{wide}P %.5a %.10l %.16F %N"),
        (_, true, true) => format!("%{node}N %.6D %.{wide}P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E"),
        (_, true, false) => format!("%{node}N %.6D %.{wide}P %6t"),
        (true, _, true) => "%20E %12U %19H %6t %N".into(),
        (true, _, false) => "%20E %9u %19H %N".into(),
        (.., true) => format!("%{wide}P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N"),
        _ => format!("%{wide}P %.5a %.10l %.6D %.6t %N"),
    };
    let order = if args.has("Node") {
        "N"
    } else if args.has("list-reasons") {
        ""
    } else {
        "P,-t"
    };
    Listing::parse(FIELDS, args, &format, order)
}

impl Query {
    pub fn parse(args: &Args) -> Result<Query, Failure> {
        args.refuse_operands_after(0)?;
        listing(args, None)?;
        let states = args.list("states").into_iter().filter(|state| !state.eq_ignore_ascii_case("all"));
        Ok(Query {
            args: args.clone(),
            nodes: args.hosts("nodes")?.into_iter().collect(),
            states: states.map(|all| all.split('&').map(state_named).collect()).collect::<Result<_, _>>()?,
            interval: args.interval()?,
        })
    }

    fn admits(&self, node: &Node) -> bool {
        let is_in_state = match self.states.is_empty() {
            true => !self.args.has("list-reasons") || !node.is_in_service(),
            false => self.states.iter().any(|all| all.iter().all(|state| is_in(node, state))),
        };
        is_in_state
            && (self.nodes.is_empty() || self.nodes.contains(node.name()))
            && !self.args.has(if node.is_responding() { "dead" } else { "responding" })
    }

    /// Puts the nodes that are alike in all that is printed on one line.
    fn groups<'a>(&self, fleet: &'a Fleet, listing: &Listing<Value>) -> Vec<Group<'a>> {
        let (is_by_node, is_exact) = (self.args.has("Node"), self.args.has("exact"));
        let divides = |value: &&Value| match value {
            Value::OfPartition(_) | Value::OfNode(_) => true,
            Value::Amount(_) => is_exact,
            Value::Total(_) => false,
        };
        let dividing: Vec<_> = listing.fields().map(|field| &field.3).filter(divides).collect();
        let lists_empty = !is_by_node && dividing.iter().any(|value| matches!(value, Value::OfPartition(_)));
        let (wanted, mut groups) = (self.args.list("partition"), Vec::<Group<'a>>::new());
        let (mut places, mut listed) = (BTreeMap::new(), BTreeSet::new());
        for partition in fleet.partitions.iter().filter(|partition| allows(&wanted, &partition.name)) {
            let nodes: Vec<_> = fleet.nodes_of(partition).filter(|node| self.admits(node)).collect();
            if nodes.is_empty() && lists_empty {
                groups.push(Group { partition, nodes: Vec::new() });
            }
            for node in nodes {
                let alone = Group { partition, nodes: vec![node] };
                let key: Vec<_> = dividing.iter().map(|value| value.of(&alone).text).collect();
                let place =
                    if is_by_node { groups.len() } else { *places.entry(key).or_insert(groups.len()) };
                match (listed.insert((place, node.name())), groups.get_mut(place)) {
                    (true, Some(group)) => group.nodes.push(node),
                    (true, None) => groups.push(alone),
                    (false, _) => {}
                }
            }
        }
        groups
    }

    pub async fn run(&self, call: &Invocation) -> Outcome {
        let (client, args) = (call.client()?, &self.args);
        listing(args, None)?.report_unknown(call, "node");
        repeat(self.interval, async || {
            let fleet = Fleet::load(&client).await.map_err(failed_to_load("partitions"))?;
            if args.has("reservation") {
                return print(scontrol::reservation_table(
                    &fleet,
                    &client.policy().await?,
                    !args.has("noheader"),
                ));
            }
            let listing = listing(args, Some(&fleet))?;
            let time = (args.has("long") || args.has("iterate") || args.has("verbose")).then(times::heading);
            let cluster = args.has("clusters").then(|| format!("CLUSTER: {CLUSTER}"));
            let above = time.into_iter().chain(cluster).filter(|_| !args.has("noheader"));
            print(above.chain(listing.lines(&self.groups(&fleet, &listing), Value::of)))
        })
        .await
    }
}
