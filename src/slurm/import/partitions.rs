//! Partitions become queues.

use std::collections::BTreeSet;

use super::records::{Kind, Record, quoted};
use super::values::relative_priority;
use super::{Draft, accounts::Accounts};
use crate::input::FileError;
use crate::model::{host_list, limits};
use crate::wire::api;

/// Takes the records of one kind, each with the settings of the `DEFAULT` lines above it.
fn with_defaults(draft: &mut Draft, kind: Kind) -> Vec<Record> {
    let (mut defaults, mut records) = (Vec::<(String, String)>::new(), Vec::new());
    for mut record in draft.take(kind) {
        let is_kept =
            |(key, _): &&(String, String)| !record.settings.iter().any(|own| own.0.eq_ignore_ascii_case(key));
        record.settings.splice(..0, defaults.iter().filter(is_kept).cloned().collect::<Vec<_>>());
        match record.name.eq_ignore_ascii_case("default") {
            true => defaults = record.settings,
            false => records.push(record),
        }
    }
    records
}

/// The host lists of each node set. The agents report the rest of what `NodeName` lines say.
fn node_sets(draft: &mut Draft) -> Vec<(String, Vec<String>)> {
    let mut nodes = with_defaults(draft, Kind::Node);
    let features: Vec<_> =
        nodes.iter_mut().map(|node| node.names("Feature Features").unwrap_or_default()).collect();
    if let Some(first) = nodes.first() {
        let all = Vec::from_iter(features.iter().flatten().map(|it| quoted(it)).collect::<BTreeSet<_>>())
            .join(", ");
        let advice = format!("; for --constraint, give the nodes their features as labels: {all}");
        draft.note(
            first,
            format!(
                "NodeName lines: each node's agent reports its hardware{}",
                if all.is_empty() { "" } else { &advice }
            ),
        );
    }
    let set = |mut set: Record| {
        let feature = set.take("Feature").unwrap_or_default().to_lowercase();
        let with_feature = nodes
            .iter()
            .zip(&features)
            .filter(|(_, all)| all.contains(&feature))
            .map(|(node, _)| node.name.clone());
        let lists = set.take("Nodes").into_iter().chain(with_feature).collect();
        (set.name, lists)
    };
    draft.take(Kind::NodeSet).into_iter().map(set).collect()
}

/// `None` for all nodes.
fn nodes(partition: &mut Record, sets: &[(String, Vec<String>)]) -> Result<Option<Vec<String>>, FileError> {
    let list = partition.take("Nodes").unwrap_or_default();
    let expand =
        |list: &str, most| host_list::expand("Nodes", list, most).map_err(|invalid| partition.error(invalid));
    let mut names = Vec::new();
    for name in expand(&list.split_whitespace().collect::<Vec<_>>().join(","), limits::POLICY_LIST)? {
        let lists = sets.iter().find(|(set, _)| *set == name).map_or(vec![name], |(_, lists)| lists.clone());
        for list in lists.iter().filter(|list| !list.is_empty()) {
            names.extend(expand(list, limits::POLICY_LIST - names.len())?);
        }
    }
    let mut seen = BTreeSet::new();
    names.retain(|name| seen.insert(name.clone()));
    let compressed = (!names.is_empty()).then(|| host_list::compress(names.iter().map(String::as_str)));
    Ok((!names.iter().any(|name| name.eq_ignore_ascii_case("all"))).then(|| compressed.into_iter().collect()))
}

/// `None` if nobody may use it.
fn members(partition: &mut Record, accounts: &Accounts) -> Option<Vec<String>> {
    let groups =
        partition.take("AllowGroups").filter(|list| !list.is_empty() && !list.eq_ignore_ascii_case("all"));
    if let Some(groups) = groups {
        return Some(
            groups.split(',').filter(|it| !it.is_empty()).map(|group| format!("@{group}")).collect(),
        );
    }
    if accounts.is_empty() {
        return Some(Vec::new());
    }
    let users = match (partition.names("AllowAccounts"), partition.names("DenyAccounts")) {
        (Some(allowed), _) => accounts.users(|path| path.iter().any(|it| allowed.contains(it))),
        (None, Some(denied)) => accounts.users(|path| !path.iter().any(|it| denied.contains(it))),
        (None, None) => return Some(Vec::new()),
    };
    Some(users).filter(|users| !users.is_empty())
}

/// Returns the queue of the default partition.
pub fn carry(
    draft: &mut Draft,
    accounts: &Accounts,
    qos: &[Record],
) -> Result<Option<api::Queue>, FileError> {
    let (sets, mut partitions) = (node_sets(draft), with_defaults(draft, Kind::Partition));
    let tiers = partitions.iter_mut().map(|it| Ok(it.number("PriorityTier Priority")?.unwrap_or(1)));
    let tiers = tiers.collect::<Result<Vec<_>, FileError>>()?;
    let says_default: Vec<_> = partitions
        .iter_mut()
        .map(|it| it.take("Default").is_some_and(|it| it.eq_ignore_ascii_case("yes")))
        .collect();
    let default_at = says_default.iter().rposition(|is_default| *is_default);
    let (all_tiers, mut default) = (tiers.iter().copied().collect(), None);
    let usual_tier = default_at.map_or(tiers.iter().copied().min().unwrap_or(1), |at| tiers[at]);
    for (at, mut partition) in partitions.into_iter().enumerate() {
        let name = partition.checked_name()?;
        let (nodes, members) = (nodes(&mut partition, &sets)?, members(&mut partition, accounts));
        let is_up = partition.take("State").is_none_or(|state| state.eq_ignore_ascii_case("up"));
        let Some(members) = members.filter(|_| is_up && nodes.as_ref().is_none_or(|nodes| !nodes.is_empty()))
        else {
            draft.note(
                &partition,
                format!("partition {name}: it is not up, or has no nodes, or no user may use it"),
            );
            continue;
        };
        let mut queue = api::Queue {
            nodes: nodes.unwrap_or_default(),
            members,
            max_time_ms: partition.time("MaxTime")?,
            default_time_ms: partition.time("DefaultTime")?,
            priority: relative_priority(&all_tiers, usual_tier, tiers[at]),
            ..Default::default()
        };
        if let Some(wanted) = partition.take("QOS") {
            match qos.iter().find(|it| it.name.eq_ignore_ascii_case(&wanted)).cloned() {
                Some(mut limits) => {
                    queue.limit = limits.gpus("GrpTRES");
                    queue.max_time_ms =
                        queue.max_time_ms.into_iter().chain(limits.time(super::accounts::MAX_WALL)?).min();
                }
                None => partition.leave("QOS", &wanted),
            }
        }
        queue.default_time_ms = queue.default_time_ms.map(|ms| ms.min(queue.max_time_ms.unwrap_or(ms)));
        if !queue.members.is_empty() && default_at != Some(at) && accounts.is_empty() {
            draft.note(
                &partition,
                format!("partition {name}: its members' jobs now go there unless they name another"),
            );
        }
        if default_at == Some(at) {
            if !queue.members.is_empty() {
                draft.note(&partition, format!("partition {name}: those who are not its members may use its nodes through the queue `default`"));
            }
            default = Some(api::Queue { members: Vec::new(), ..queue.clone() });
        }
        draft.note_rest(&partition, &format!("partition {name}"));
        if draft.sharing.queues.insert(name.clone(), queue).is_some() {
            return Err(partition.error(format!("the partition {name} is defined twice")));
        }
    }
    Ok(default)
}
