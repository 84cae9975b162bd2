//! `why` without an id.

use std::io;

use serde_json::{Value, json};

use crate::cli::args::Global;
use crate::cli::failure::Outcome;
use crate::cli::output::{self, amount, or_blank};
use crate::model::count;
use crate::wire::api::{Blocker, FleetExplanation, PendingGroup, Totals};

pub async fn run(global: &Global) -> Outcome {
    let why = global.client()?.explain_fleet().await?;
    let totals = why.totals.unwrap_or_default();
    let value = json!({
        "gpus": totals.gpus, "leased": totals.leased, "free": totals.free, "kept": totals.kept,
        "reserved": totals.reserved, "stranded": totals.stranded, "leftover": totals.leftover,
        "no_agent": totals.no_agent, "out": totals.out, "waiting": totals.waiting,
        "waiting_gpus": totals.waiting_gpus, "paused": totals.paused, "held_back": why.held_back,
        "idle_nodes": why.idle_nodes, "idle_nodes_examined": why.idle_nodes_examined,
        "groups": why.groups.iter().map(group_json).collect::<Value>(),
        "not_ready": why.not_ready, "unexamined": why.unexamined,
    });
    global.print(value, || describe(&why, &totals))
}

fn group_json(group: &PendingGroup) -> Value {
    let ruled_out = group.ruled_out.iter().map(|it| json!({"constraint": it.constraint, "nodes": it.nodes}));
    let blocker = |it: &Blocker| json!({"id": it.id, "user": it.user, "name": it.name, "detail": it.detail});
    json!({
        "reason": group.reason, "jobs": group.jobs, "gpus": group.gpus, "first": group.first, "users": group.users,
        "ruled_out": ruled_out.collect::<Value>(), "in_the_way": group.in_the_way.iter().map(blocker).collect::<Value>(),
        "more_in_the_way": group.more_in_the_way, "remedies": group.remedies,
    })
}

fn gpus(number: f64) -> String {
    count(amount(number), "GPU")
}

/// "6 of 8 GPUs not leased: 2 free, 4 kept for pending jobs or as spares".
fn unleased(totals: &Totals) -> String {
    let parts = [
        (totals.free, "free"),
        (totals.kept, "kept for pending jobs or as spares"),
        (totals.reserved, "reserved"),
        (totals.stranded, "stranded"),
        (totals.leftover, "left over from shares"),
        (totals.no_agent, "without an agent"),
        (totals.out, "out of service"),
    ];
    let sum = parts.iter().fold(0.0, |sum, (number, _)| sum + number);
    let present = parts.iter().filter(|(number, _)| *number > 0.0);
    let kinds = output::joined(present.map(|(number, kind)| format!("{} {kind}", amount(*number))), ", ");
    let colon = if kinds.is_empty() { "" } else { ": " };
    format!("{} of {} not leased{colon}{kinds}", amount(sum), count(totals.gpus, "GPU"))
}

fn describe(why: &FleetExplanation, totals: &Totals) -> io::Result<()> {
    output::line(unleased(totals))?;
    output::line(match totals.waiting {
        0 => "no job is pending".into(),
        jobs => format!("{} pending, for {}", count(jobs, "job"), gpus(totals.waiting_gpus)),
    })?;
    if let Some(cause) = &why.held_back {
        output::line(format!("nothing is granted, since every node is {cause}"))?;
    }
    for group in &why.groups {
        output::line("")?;
        describe_group(group)?;
    }
    let sampled = if why.idle_nodes_examined < why.idle_nodes { why.idle_nodes } else { 0 };
    let notes = [
        (
            why.not_ready,
            format!("{} not ready to start, such as after another job", count(why.not_ready, "job")),
        ),
        (totals.paused, format!("{} paused", count(totals.paused, "job"))),
        (
            why.unexamined,
            format!("{} not examined; `gpulease why ID` explains any", count(why.unexamined, "job")),
        ),
        (sampled, format!("{} of the {sampled} idle nodes were examined", why.idle_nodes_examined)),
    ];
    let notes: Vec<_> = notes.into_iter().filter(|(number, _)| *number > 0).map(|(_, note)| note).collect();
    (!notes.is_empty()).then(String::new).into_iter().chain(notes).try_for_each(output::line)
}

fn describe_group(group: &PendingGroup) -> io::Result<()> {
    let (jobs, users) = (count(group.jobs, "job"), group.users.join(", "));
    let mut rows = vec![
        ("pending", format!("{jobs} of {users} for {}, starting with {}", gpus(group.gpus), group.first)),
        ("reason", group.reason.clone()),
    ];
    let ruled_out = group.ruled_out.iter();
    rows.extend(
        ruled_out.map(|it| ("ruled out", format!("{}: {}", count(it.nodes, "idle node"), it.constraint))),
    );
    rows.extend(group.in_the_way.iter().map(|blocker| {
        let name = or_blank(blocker.name.as_ref().map(|name| format!(" ({name})")));
        ("in the way", format!("{}{name} of {} {}", blocker.id, blocker.user, blocker.detail))
    }));
    if group.more_in_the_way > 0 {
        rows.push(("in the way", format!("{} more", group.more_in_the_way)));
    }
    rows.extend(group.remedies.iter().map(|remedy| ("an admin can", remedy.clone())));
    output::fields(rows)
}
