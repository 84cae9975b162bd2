//! The JSON of goodput, hangs and spares.

use serde_json::{Value, json};

use super::{seconds, time};
use crate::wire::api;

pub(super) fn lost_seconds(timeline: &api::Timeline) -> Value {
    timeline.losses().into_iter().map(|(cause, ms)| (cause, seconds(Some(ms)))).collect()
}

pub(super) fn stretches(timeline: &api::Timeline) -> Value {
    let stretch = |it: &api::Stretch| json!({"phase": it.phase, "from": time(it.from_unix_ms), "seconds": seconds(Some(it.length_ms))});
    timeline.stretches.iter().map(stretch).collect()
}

pub(super) fn stall(stall: &api::Stall) -> Value {
    json!({"limit": seconds(stall.limit_ms), "start": seconds(stall.start_ms)})
}

pub(super) fn spare(spare: &api::Spare) -> Value {
    json!({"node": spare.node, "job": spare.job, "pool": spare.pool, "ready": spare.is_ready})
}

fn hang(hang: &api::Hang) -> Value {
    let ranks = hang.ranks.iter().map(|it| {
        json!({"rank": it.rank, "node": it.node, "state": it.state, "step": it.step,
               "quiet_for": seconds(it.quiet_ms), "frame": it.frame, "collective": it.collective})
    });
    json!({"attempt": hang.attempt, "diagnosis": hang.diagnosis, "rank": hang.rank, "node": hang.node,
           "ranks": ranks.collect::<Value>()})
}

pub(super) fn recovery(it: &api::Recovery) -> Value {
    let avoided =
        it.avoided.iter().map(|it| json!({"node": it.node, "time_left": seconds(Some(it.left_ms))}));
    let slow_node = it.slow_node.as_ref().map(|it| {
        json!({"node": it.node, "step_seconds": seconds(Some(it.step_ms)),
               "usual_step_seconds": seconds(Some(it.usual_step_ms))})
    });
    let kept = it.kept.as_ref();
    let kept = kept
        .map(|it| json!({"nodes": it.nodes, "missing": it.missing, "time_left": seconds(Some(it.left_ms))}));
    json!({
        "restarts_in_place": it.restarts_in_place, "replaced_nodes": it.replaced_nodes, "hangs": it.hangs,
        "last_hang": it.last_hang.as_ref().map(hang), "quiet_since": it.quiet_since_unix_ms.map(time),
        "slow_node": slow_node, "avoided": avoided.collect::<Value>(), "wanted_spares": it.wanted_spares,
        "spares": it.spares.iter().map(spare).collect::<Value>(), "kept": kept,
    })
}
