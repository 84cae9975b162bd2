//! `gpu offline`, `gpu online`, `node drain` and `node resume`.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::Duration;

use serde_json::json;

use super::concerns::{Concern, Unit};
use crate::cli::args::Global;
use crate::cli::failure::{Failure, Outcome};
use crate::cli::jobs::submit::patiently;
use crate::cli::json;
use crate::cli::output::{self, or_blank};
use crate::client::Client;
use crate::input::amounts;
use crate::model::{Refusal, RefusalKind, Span, count, host_list, limits};
use crate::wire::api::{DrainNodeRequest, Node, UpkeepResponse};

/// Between two looks at a node that drains. Each look lists the fleet, so they grow rarer.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const REBOOT_RESUME: &str = "reboot-resume";

#[derive(clap::Subcommand)]
pub enum GpuCommand {
    /// Give one GPU no more work; the node's others go on taking it
    Offline {
        /// The GPU, as `gpulease gpus` lists it
        #[arg(value_name = "NODE/INDEX|UUID")]
        gpu: String,
        /// Why, for whoever finds it so
        #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
        reason: Option<String>,
        /// Give its leases notice, and requeue its jobs [default: they run on]
        #[arg(long)]
        evict: bool,
    },
    /// Put a GPU back; a health verdict or its node's drain stays
    Online {
        /// The GPU, as `gpulease gpus` lists it
        #[arg(value_name = "NODE/INDEX|UUID")]
        gpu: String,
    },
}

#[derive(clap::Args)]
#[group(skip)]
pub struct NodeList {
    /// The nodes: names, ranges such as n[01-04], or labels such as rack=r1
    #[arg(required = true, value_name = "NODE")]
    nodes: Vec<String>,
}

impl NodeList {
    fn one(&self) -> Option<&String> {
        self.nodes.first().filter(|name| self.nodes.len() == 1 && !name.contains(['[', ',', '=']))
    }

    /// Fails if any part names no node, so that a slip changes nothing.
    async fn names(&self, client: &Client) -> Result<BTreeSet<String>, Failure> {
        let fleet: BTreeMap<_, _> =
            client.nodes().await?.into_iter().map(|node| (node.name, node.labels)).collect();
        let mut names = BTreeSet::new();
        for text in &self.nodes {
            let meant = match text.split_once('=') {
                _ if fleet.contains_key(text) => vec![text.clone()],
                Some((key, value)) => {
                    let labelled = fleet.iter().filter(|(_, labels)| {
                        labels.get(&key.to_lowercase()).is_some_and(|own| own == value)
                    });
                    labelled.map(|(name, _)| name.clone()).collect()
                }
                None => host_list::expand("node", text, limits::NODES)?,
            };
            if meant.is_empty() {
                return Err(Failure::refused(
                    RefusalKind::NotFound,
                    format!("no node has the label {text}; `gpulease nodes` lists them"),
                ));
            }
            if let Some(unknown) = meant.iter().find(|name| !fleet.contains_key(*name)) {
                return Err(crate::client::Error::from(Refusal::no_such_node(unknown)).into());
            }
            names.extend(meant);
        }
        Ok(names)
    }
}

#[derive(clap::Args)]
pub struct DrainArgs {
    #[command(flatten)]
    nodes: NodeList,
    /// Why, for whoever finds it so
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    reason: Option<String>,
    /// Give its leases notice in time to be gone after this long, and requeue its jobs [default: they run on]
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    deadline: Option<String>,
    /// Once it is idle: reboot it, or reboot it and then end the drain
    #[arg(long, value_parser = ["reboot", REBOOT_RESUME], ignore_case = true)]
    then: Option<String>,
    /// Wait until it is idle or, with --then, has rebooted
    #[arg(long)]
    wait: bool,
}

pub async fn gpu(global: &Global, command: GpuCommand) -> Outcome {
    let client = global.client()?;
    match command {
        GpuCommand::Online { gpu } => {
            tell_of_return(global, &client.set_gpu_online(&gpu).await?, "is online")
        }
        GpuCommand::Offline { gpu, reason, evict } => {
            let answer = client.set_gpu_offline(&gpu, reason.as_deref(), evict).await?;
            let fate = if evict { "under notice" } else { "until done; --evict gives notice" };
            tell(global, &answer, "is offline", |unit| output::line(still_there(unit, fate)))
        }
    }
}

pub async fn resume(global: &Global, list: &NodeList) -> Outcome {
    let client = global.client()?;
    if let Some(name) = list.one() {
        return tell_of_return(global, &client.resume_node(name).await?, "is resumed");
    }
    let mut nodes = Vec::new();
    for name in list.names(&client).await? {
        nodes.extend(client.resume_node(&name).await?.node);
    }
    global.print(nodes.iter().map(json::node).collect(), || {
        let mut units = nodes.iter().map(|node| Unit { node, gpu: None });
        units.try_for_each(|unit| output::line(format!("{unit} is resumed")).and_then(|()| still_out(unit)))
    })
}

/// The JSON is a list, unless one name was given.
pub async fn drain(global: &Global, args: DrainArgs) -> Outcome {
    let deadline = args.deadline.map(|text| amounts::duration("deadline", &text)).transpose()?;
    let client = global.client()?;
    let names = match args.nodes.one() {
        Some(name) => BTreeSet::from([name.clone()]),
        None => args.nodes.names(&client).await?,
    };
    let mut nodes = Vec::new();
    for name in names {
        let call = DrainNodeRequest {
            reason: args.reason.clone(),
            deadline_ms: deadline.map(Span::as_millis),
            then: args.then.as_ref().map(|then| then.to_lowercase()),
            ..DrainNodeRequest::new(name)
        };
        nodes.extend(client.drain_node(call).await?.node);
    }
    let (limit, began) = (global.timeout.unwrap_or(Duration::MAX), std::time::Instant::now());
    for node in nodes.iter_mut().filter(|_| args.wait) {
        let late =
            format!("the drain of {} is not done within {}, and goes on", node.name, Span::from(limit));
        let drained =
            tokio::time::timeout(limit.saturating_sub(began.elapsed()), await_drain(&client, node.clone()));
        *node = drained.await.map_err(|_| Failure::refused(RefusalKind::NoRoom, late))??;
    }
    let value = match &nodes[..] {
        [node] if args.nodes.one().is_some() => json::node(node),
        _ => nodes.iter().map(json::node).collect(),
    };
    global.print(value, || nodes.iter().try_for_each(|node| describe_drain(Unit { node, gpu: None })))
}

fn describe_drain(unit: Unit) -> io::Result<()> {
    let Some(drain) = &unit.node.drain else {
        output::line(format!("{unit} has rebooted, and is resumed"))?;
        return still_out(unit);
    };
    let Concern { state, waits_for, .. } = &unit.marks()[0];
    output::line(format!("{unit} is {state}, and waits for {waits_for}"))?;
    let fate = match drain.deadline_in_ms {
        Some(_) => "with notice in time for the deadline",
        None => "until done; --deadline gives notice",
    };
    output::line(still_there(unit, fate))
}

async fn await_drain(client: &Client, mut node: Node) -> Result<Node, Failure> {
    let (name, mut pause) = (node.name.clone(), FIRST_PAUSE);
    let mut ends_by_itself = false;
    while let Some(drain) = &node.drain {
        if node.leases == 0 && drain.then.as_deref().is_none_or(|then| then == "rebooted") {
            return Ok(node);
        }
        if pause == FIRST_PAUSE {
            ends_by_itself = drain.then() == REBOOT_RESUME;
            output::note(format!("waiting for {}", Unit { node: &node, gpu: None }.marks()[0].waits_for));
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 3 / 2).min(LONGEST_PAUSE);
        let found = patiently(async || client.nodes().await).await?.into_iter().find(|it| it.name == name);
        node = found.ok_or_else(|| Failure::new(format!("{name} was removed before its drain was done")))?;
    }
    // It cannot have rebooted with leases on it, but may have got new ones since.
    match ends_by_itself {
        true => Ok(node),
        false => Err(Failure::new(format!("{name} was resumed before its drain was done"))),
    }
}

/// Prints the GPU or node that was changed: what it now `is`, and then whatever `more` says.
fn tell(
    global: &Global,
    answer: &UpkeepResponse,
    is: &str,
    more: impl FnOnce(Unit) -> io::Result<()>,
) -> Outcome {
    let gpu = answer.node.iter().flat_map(|node| &node.gpus).find(|gpu| gpu.uuid == answer.gpu());
    let Some(node) = answer.node.as_ref().filter(|_| gpu.is_some() || answer.gpu.is_none()) else {
        let text = format!("{} {is}, and is on no node now", answer.gpu());
        return global.print(json!({"node": null, "uuid": answer.gpu}), || output::line(text));
    };
    let (unit, value) =
        (Unit { node, gpu }, gpu.map_or_else(|| json::node(node), |gpu| json::gpu(node, gpu)));
    global.print(value, || {
        output::line(format!("{unit}{} {is}", or_blank(gpu.map(|gpu| format!(" ({})", gpu.uuid)))))?;
        more(unit)
    })
}

/// For a change that lifts one of the things that keep a unit out of service.
pub fn tell_of_return(global: &Global, answer: &UpkeepResponse, is: &str) -> Outcome {
    tell(global, answer, is, still_out)
}

fn still_out(unit: Unit) -> io::Result<()> {
    let bears_on_it = |other: &Unit| unit.gpu.is_none() || other.gpu.is_none() || other.gpu == unit.gpu;
    for it in Unit::all(unit.node).filter(bears_on_it).flat_map(Unit::concerns).filter(Concern::keeps_out) {
        let hint = or_blank(it.command.as_ref().map(|command| format!(" (`{command}`)")));
        output::line(format!(
            "still out of service: {} is {it}; it waits for {}{hint}",
            it.unit, it.waits_for
        ))?;
    }
    Ok(())
}

fn still_there(unit: Unit, fate: &str) -> String {
    let ids = unit.lease_ids();
    let all = if unit.gpu.is_some() { ids.len() } else { unit.node.leases as usize };
    let mut named: Vec<_> = ids.iter().map(|id| format!("lease {id}")).collect();
    named.extend((all > ids.len()).then(|| format!("{} without GPUs", count(all - ids.len(), "lease"))));
    match named.is_empty() {
        true => "nothing runs there".into(),
        false => format!("still running there: {}, {fate}", named.join(", ")),
    }
}
