//! Operators' orders, agents' findings, and the marks that they leave.

use super::fleet::identifier;
use super::{api, within};
use crate::model::{
    Chores, Findings, GpuUuid, Invalid, Marks, Mib, Name, NodeName, Order, Remedy, Span, Symptom, Text, Then,
    Time, Unit, limits,
};

fn reason_from(sent: Option<&str>) -> Result<Option<Text>, Invalid> {
    let text = sent.map(str::trim).filter(|text| !text.is_empty());
    within("the length in bytes of the reason", text.map_or(0, str::len), 0, limits::REASON_BYTES)?;
    Ok(text.map(Text::clip))
}

/// The GPU, and the order unless it is to be put back online.
pub fn offline_from(call: &api::SetGpuOfflineRequest) -> Result<(Name, Option<Order>), Invalid> {
    let order =
        Order { reason: reason_from(call.reason.as_deref())?, evicts: call.evict, ..Order::default() };
    Ok((unit_from("gpu", &call.gpu)?, call.offline.then_some(order)))
}

/// The node, and the order unless it is to be resumed.
pub fn drain_from(call: &api::DrainNodeRequest) -> Result<(NodeName, Option<Order>), Invalid> {
    let resumes = |then: &str| match then.trim().to_lowercase().as_str() {
        "reboot" => Ok(false),
        "reboot-resume" => Ok(true),
        _ => Err(Invalid::value("then", then, "is unknown; it may be reboot or reboot-resume")),
    };
    let deadline = |ms| within("deadline", Span::millis(ms), Span(0), limits::MAX_TERM);
    let order = Order {
        reason: reason_from(call.reason.as_deref())?,
        evicts: false,
        deadline: call.deadline_ms.map(deadline).transpose()?,
        reboot: call.then.as_deref().map(resumes).transpose()?,
    };
    Ok((NodeName::parse("node", call.name.trim())?, call.drain.then_some(order)))
}

/// A node's name, a UUID, or the two around a slash.
pub fn unit_from(field: &str, text: &str) -> Result<Name, Invalid> {
    text.trim().splitn(2, '/').try_for_each(|part| Name::parse(field, part).map(drop))?;
    Ok(text.trim().into())
}

pub(super) fn findings_from(node: &NodeName, sent: &api::Findings) -> Result<Findings, Invalid> {
    for length in
        [sent.symptoms.len(), sent.xids.len(), sent.switch_xids.len(), sent.treated.len(), sent.gpus.len()]
    {
        within("the number of findings of one kind", length, 0, limits::FINDINGS)?;
    }
    let mut findings = Findings::default();
    for it in &sent.symptoms {
        use api::symptom::Kind;
        let unit = it.gpu.as_deref().map(|uuid| identifier("uuid", uuid)).transpose()?;
        let remedy = match it.kind() {
            Kind::Check | Kind::Absent | Kind::Blind => Remedy::Checks,
            Kind::NeedsReset if unit.is_some() => Remedy::Reset,
            Kind::NeedsReset | Kind::NeedsReboot => Remedy::Reboot,
            Kind::Broken => Remedy::Operator,
        };
        let is_absence = matches!(it.kind(), Kind::Absent | Kind::Blind);
        let symptom =
            Symptom { why: Text::clip_to(&it.detail, limits::REASON_BYTES / 2), remedy, is_absence };
        findings.symptoms.push((unit.map_or(Unit::Node(node.clone()), Unit::Gpu), symptom));
    }
    for xid in &sent.xids {
        findings.xids.push((identifier("uuid", &xid.gpu)?, xid.code));
    }
    findings.switch_xids.clone_from(&sent.switch_xids);
    findings.treated = sent.treated.iter().map(|it| (it.id, it.failure.as_deref().map(Text::clip))).collect();
    for (uuid, it) in &sent.gpus {
        let uuid: GpuUuid = identifier("uuid", uuid)?;
        findings.outside.extend(it.outside_mib.map(|mib| (uuid.clone(), Mib(mib).min(limits::GPU_MEMORY))));
        findings.idle.push((uuid, Span::millis(it.idle_ms)));
    }
    Ok(findings)
}

pub(super) fn treatments_to(chores: &Chores) -> Vec<api::Treatment> {
    let treatment = |(id, unit, reset): &(u64, Unit, bool)| {
        let gpu = if let Unit::Gpu(uuid) = unit { Some(uuid.to_string()) } else { None };
        api::Treatment { id: *id, gpu, reset: *reset, diagnose: chores.diagnoses.contains(id) }
    };
    chores.treatments.iter().map(treatment).collect()
}

pub(super) fn marks_to(marks: Option<&Marks>, now: Time) -> (Option<api::Withdrawal>, Option<api::Verdict>) {
    let Some(Marks { withdrawal, health, .. }) = marks else { return (None, None) };
    let left = |time: Time| (time - now).as_millis();
    let then = |then| match then {
        Then::Reboot { resumes: false, .. } => "reboot".into(),
        Then::Reboot { resumes: true, .. } => "reboot-resume".into(),
        Then::Rebooted => "rebooted".into(),
    };
    let withdrawal = withdrawal.as_ref().map(|it| api::Withdrawal {
        by: it.by.to_string(),
        unix_ms: it.unix_ms,
        reason: it.reason.as_deref().map(Into::into),
        deadline_in_ms: it.deadline.map(left),
        then: it.then.map(then),
    });
    let verdict = health.verdict.as_ref().map(|it| api::Verdict {
        reason: it.why.to_string(),
        unix_ms: it.unix_ms,
        remedy: it.remedy.as_str().into(),
        is_out: it.is_out,
        back_in_ms: it.back_at.map(left),
        relapses: health.relapses,
        is_suspicion: it.is_suspicion.is_some(),
    });
    (withdrawal, verdict)
}
