//! What the policy has to say: partitions are its queues, a QOS is one of its classes, and it has the reservations.
//!
//! Scripts name the partitions and QOS of the site that they were written for. Where the policy has no queues or no
//! classes of its own, there is nothing for such a name to choose between, so it is dropped with a note.

use super::{Error, failed};
use crate::client::Client;
use crate::model::{SLURM_MARK, Span, host_list, limits};
use crate::slurm::options::{Options, Rejection};
use crate::wire::api;

const DEFAULT_QUEUE: &str = "default";
const BUILT_IN_CLASSES: [&str; 4] = ["training", "inference", "interactive", "best-effort"];

/// Where a job may run.
#[derive(Default)]
pub struct Partition {
    /// `None` for the user's own queue.
    pub name: Option<String>,
    /// A node must be in each of these lists of the policy.
    node_lists: Vec<Vec<String>>,
    /// Whether one of them is a reservation's, which the cluster does not apply by itself.
    pub is_reserved: bool,
}

impl Partition {
    pub fn has(&self, node: &api::Node) -> bool {
        let names_it = |entry: &String| match entry.split_once('=') {
            Some((key, value)) => node.labels.get(key).is_some_and(|own| own == value),
            None => entry == "*" || *entry == node.name,
        };
        self.node_lists.iter().all(|list| list.iter().any(names_it))
    }
}

/// With its host lists expanded.
fn node_list(entries: &[String]) -> Vec<String> {
    let expand = |entry: &String| host_list::name_or_list("", entry, limits::NODES).unwrap_or_default();
    entries.iter().flat_map(expand).collect()
}

/// A queue and those above it.
fn path<'a>(sharing: &'a api::Sharing, name: &str) -> impl Iterator<Item = &'a api::Queue> {
    let parent = |queue: &&api::Queue| sharing.queues.get(queue.parent.as_ref()?);
    std::iter::successors(sharing.queues.get(name), parent).take(limits::QUEUE_DEPTH)
}

fn listed<'a>(names: impl Iterator<Item = &'a str>) -> String {
    const MOST_NAMED: usize = 12;
    names.take(MOST_NAMED).collect::<Vec<_>>().join(", ")
}

fn class(
    options: &Options,
    sharing: &api::Sharing,
    notes: &mut Vec<String>,
) -> Result<Option<String>, Rejection> {
    let Some(name) = options.text("qos").map(str::to_lowercase) else { return Ok(None) };
    let known = || sharing.classes.keys().map(String::as_str).chain(BUILT_IN_CLASSES);
    if known().any(|class| class == name) {
        return Ok(Some(name));
    }
    match name.as_str() {
        // Slurm's own default.
        "" | "normal" => {}
        _ if sharing.classes.is_empty() => {
            notes.push(
                options.about(&["qos"], "this is dropped, since the cluster has no classes of its own"),
            );
        }
        _ => {
            let problem = format!("a QOS is a class, and the classes are {}", listed(known()));
            return Err(failed("Invalid qos specification", options.about(&["qos"], problem)));
        }
    }
    Ok(None)
}

/// The queues that `--partition` names, or `None` if the user's own will do.
fn queues<'a>(
    options: &'a Options,
    sharing: &api::Sharing,
    notes: &mut Vec<String>,
) -> Result<Option<Vec<&'a str>>, Rejection> {
    let Some(list) = options.text("partition").filter(|list| !list.is_empty()) else { return Ok(None) };
    let unknown = list.split(',').find(|name| *name != DEFAULT_QUEUE && !sharing.queues.contains_key(*name));
    let Some(unknown) = unknown else { return Ok(Some(list.split(',').collect())) };
    if sharing.queues.keys().all(|name| name == DEFAULT_QUEUE) {
        notes.push(
            options.about(&["partition"], "this is dropped, since the cluster has only its default queue"),
        );
        return Ok(None);
    }
    let known = listed(sharing.queues.keys().map(String::as_str));
    let mut refusal = failed(
        "Invalid partition name specified",
        options.about(&["partition"], format!("the partitions are {known}")),
    );
    refusal.headline.insert_str(0, &format!("invalid partition specified: {unknown}\n"));
    Err(refusal)
}

/// Sets the class of `request`, puts its start off until its reservation, and returns the partitions that it may go to: at least one.
pub async fn read(
    client: &Client,
    options: &Options,
    request: &mut api::Request,
    begin_unix_ms: &mut Option<u64>,
    notes: &mut Vec<String>,
) -> Result<Vec<Partition>, Error> {
    if options
        .text("clusters")
        .is_some_and(|list| !list.split(',').any(|name| ["all", SLURM_MARK.1].contains(&name)))
    {
        let problem = format!("the only cluster is {}", SLURM_MARK.1);
        return Err(Rejection::new(options.about(&["clusters"], problem)).into());
    }
    let sharing = client.policy().await?.sharing.unwrap_or_default();
    request.class = class(options, &sharing, notes)?;
    let reservation = options.text("reservation").filter(|name| !name.is_empty()).map(|name| {
        let problem = "the policy has no such reservation; `gpulease queues` lists those in force";
        let unknown = || failed("Requested reservation is invalid", options.about(&["reservation"], problem));
        sharing.reservations.get(name).ok_or_else(unknown)
    });
    let reservation = reservation.transpose()?;
    *begin_unix_ms = (*begin_unix_ms).max(reservation.and_then(|it| it.start_unix_ms));
    let named = queues(options, &sharing, notes)?;
    let named = named.or(reservation.and_then(|it| it.queue.as_deref()).map(|queue| vec![queue]));
    let user = crate::shim::account::Account::own().name;
    let own = sharing.queues.iter().filter(|(_, queue)| queue.members.contains(&user));
    let own =
        own.max_by_key(|(name, _)| path(&sharing, name).count()).map_or(DEFAULT_QUEUE, |(name, _)| name);

    let mut partitions = Vec::new();
    let mut longest = 0;
    for name in named.map_or(vec![None], |names| names.into_iter().map(Some).collect()) {
        let above = || path(&sharing, name.unwrap_or(own));
        let most = above().filter_map(|queue| queue.max_time_ms).min().unwrap_or(u64::MAX);
        longest = longest.max(most);
        let reserved = reservation.map(|it| &it.nodes).filter(|nodes| !nodes.is_empty());
        let lists = above().map(|queue| &queue.nodes).filter(|nodes| !nodes.is_empty()).chain(reserved);
        let node_lists = lists.map(|entries| node_list(entries)).collect();
        // The cluster judges the limit of the user's own queue, which may be theirs through a group.
        if name.is_none() || request.time_limit_ms.unwrap_or(0) <= most {
            partitions.push(Partition {
                name: name.map(Into::into),
                node_lists,
                is_reserved: reserved.is_some(),
            });
        }
    }
    if partitions.is_empty() {
        let problem = options.about(&["time"], format!("the partition allows {}", Span::millis(longest)));
        return Err(failed("Requested time limit is invalid (missing or exceeds some limit)", problem).into());
    }
    Ok(partitions)
}
