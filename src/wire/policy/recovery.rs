//! `[recovery]` and `[spares.NAME]`. They are absent while all is default, so that the policy needs no later format.

use super::times::node_entries;
use super::values::{exact_name, named, named_to, names_to};
use crate::model::{DEFAULT_QUEUE, Invalid, Ppm, RecoveryPolicy, Sharing, Span, SparePool, limits};
use crate::wire::{api, as_float, within};

fn pool_from(at: &str, sent: &api::SparePool, sharing: &Sharing) -> Result<SparePool, Invalid> {
    let field = |key| format!("{at}.{key}");
    let size =
        sent.size.ok_or_else(|| Invalid::new(at, "has no size; say how many nodes, as in size = 2"))?;
    let queue = sent.queue.as_deref().map(|name| exact_name(&field("queue"), name)).transpose()?;
    if let Some(name) =
        queue.as_ref().filter(|it| &***it != DEFAULT_QUEUE && !sharing.queues.contains_key(*it))
    {
        return Err(Invalid::value(&field("queue"), name, "is not a queue of this policy"));
    }
    Ok(SparePool {
        size: within(&field("size"), size, 1, limits::SPARES)?,
        nodes: node_entries(&field("nodes"), &sent.nodes)?,
        queue,
    })
}

pub(super) fn recovery_from(
    sent: Option<&api::RecoveryPolicy>,
    sharing: &Sharing,
) -> Result<Option<Box<RecoveryPolicy>>, Invalid> {
    let (Some(sent), defaults) = (sent, RecoveryPolicy::DEFAULT) else { return Ok(None) };
    let span = |field, ms: Option<u64>, default| {
        ms.map_or(Ok(default), |ms| within(field, Span::millis(ms), Span(0), limits::MAX_TERM))
    };
    let max_spares = sent.max_spares.map(|part| within("recovery.max_spares", part, 0.0, 1.0)).transpose()?;
    let recovery = RecoveryPolicy {
        hold: span("recovery.hold", sent.hold_ms, defaults.hold)?,
        quiet_after: span("recovery.quiet_after", sent.quiet_after_ms, defaults.quiet_after)?,
        spare_grace: span("recovery.spare_grace", sent.spare_grace_ms, defaults.spare_grace)?,
        max_spares: max_spares.map_or(defaults.max_spares, |part| Ppm((part * 1e6).round() as u64)),
        pools: named(("spares", limits::SPARE_POOLS), &sent.pools, exact_name, |at, _, pool| {
            pool_from(at, pool, sharing)
        })?,
    };
    if let Some(name) = recovery.pools.keys().next().filter(|_| recovery.hold == Span(0)) {
        let problem = "would never be used, since recovery.hold = 0 turns restarts in place off";
        return Err(Invalid::new(&format!("spares.{name}"), problem));
    }
    Ok((recovery != defaults).then(|| Box::new(recovery)))
}

pub(super) fn recovery_to(recovery: &RecoveryPolicy) -> api::RecoveryPolicy {
    api::RecoveryPolicy {
        hold_ms: Some(recovery.hold.as_millis()),
        quiet_after_ms: Some(recovery.quiet_after.as_millis()),
        spare_grace_ms: Some(recovery.spare_grace.as_millis()),
        max_spares: Some(as_float(recovery.max_spares)),
        pools: named_to(&recovery.pools, |pool| api::SparePool {
            size: Some(pool.size),
            nodes: names_to(&pool.nodes),
            queue: pool.queue.as_ref().map(ToString::to_string),
        }),
    }
}
