//! Turns an agent's report into commands.

use std::collections::{BTreeMap, BTreeSet};

use super::calls::{Answer, Reply, apply};
use super::findings;
use crate::ledger::Ledger;
use crate::model::planted::Bug;
use crate::model::{
    AttemptIdentity, CHARGES_FORMAT, Cause, Command, Ending, FencingToken, Heard, Node, NodeName, Part,
    Refusal, Report, Session, Span, Text, Unit, XidClass,
};
use crate::schedule::Planner;

pub(super) fn report(planner: &mut Planner, mut report: Report) -> Answer {
    let strangers = set_strangers_apart(planner.ledger(), &mut report);
    let name = &report.name;
    planner.ledger().check_agent(name, &report.agent)?;
    // Endings come before the hardware, which after a restart may differ from what the jobs had. But
    // what is sick comes before the endings, so that no job is blamed for it.
    if let Some(known) = session(planner, name).map(|it| it.agent).filter(|it| it.id == report.agent.id) {
        if let Some(found) =
            report.findings.as_ref().filter(|_| !report.ended.is_empty() && known.boot == report.agent.boot)
        {
            findings::examine(planner, name, found);
        }
        record_attempts(planner, &report)?;
    }
    let (objection, misfit) = record_hardware(planner, &report)?;
    if session(planner, name).is_none_or(|session| session.agent.id != report.agent.id) {
        return Ok(Reply::Heard(Heard::default()));
    }
    apply(planner, Command::Heartbeat(name.clone()))?;
    for attempt in &report.recalled {
        if planner.ledger().is_news(attempt) {
            apply(planner, Command::Recall { node: name.clone(), attempt: attempt.clone() })?;
        }
    }
    let presumed = report.findings.is_none().then(|| findings::presumed(planner.ledger(), &report)).flatten();
    let ailing =
        report.findings.as_ref().or(presumed.as_ref()).map(|found| findings::examine(planner, name, found));
    findings::follow(planner, &report);

    let mut wanted = at_work(planner, name);
    wanted.retain(|token, _| !strangers.contains(token));
    let (closed, problem) =
        session(planner, name).map(|it| (it.closed, it.problem.clone())).unwrap_or_default();
    let is_clean = |closed| {
        report.stamp >= closed && report.running.iter().all(|(token, _)| wanted.contains_key(token))
            || Bug::ReopenAtOnce.is_planted()
    };
    match report.problem.clone().or(misfit) {
        Some(now) if Some(&now) == problem.as_ref() => {}
        Some(problem) => apply(planner, Command::Blame { node: name.clone(), problem })?,
        None if closed.is_some_and(is_clean) => apply(planner, Command::Open(name.clone()))?,
        None => {}
    }
    if report.is_shutting_down {
        evict_for_shutdown(planner, name)?;
    }
    let (stamp, is_closed) = session(planner, name).map_or((0, false), |it| (it.stamp, it.closed.is_some()));
    let (ledger, policy) = (planner.ledger(), &planner.ledger().policy().devices);
    let chores = ledger.node(name).map(|state| findings::chores(ledger, state, &ailing.unwrap_or_default()));
    Ok(Reply::Heard(Heard {
        stamp,
        renewed: wanted.into_keys().collect(),
        objection,
        is_closed,
        chores: chores.unwrap_or_default(),
        idle_utilization: policy.idle_after.map(|_| policy.idle_utilization),
    }))
}

/// The node gives notice by itself too. This reaches a gang's other nodes, which must save at the same time.
fn evict_for_shutdown(planner: &mut Planner, name: &NodeName) -> Result<(), Refusal> {
    let (ledger, unit) = (planner.ledger().clone(), Unit::Node(name.clone()));
    let cause = Cause::Maintenance(Text::clip(&format!("node {name} is shutting down")));
    let mut running = ledger.holders_of(&unit).filter(|lease| lease.is_running());
    running.try_for_each(|lease| apply(planner, Command::Evict { lease: lease.id, cause: cause.clone() }))
}

/// Returns the tokens under which the node has another attempt than the ledger means, which happens after
/// the coordinators' disks were put back. How such an attempt fares says nothing of the ledger's job,
/// which has not run: once the other has gone, the job is requeued for a new token.
fn set_strangers_apart(ledger: &Ledger, report: &mut Report) -> BTreeSet<FencingToken> {
    let Some(state) = ledger.node(&report.name).filter(|_| !report.identities.is_empty()) else {
        return BTreeSet::new();
    };
    let here: BTreeMap<_, _> = report.identities.iter().map(|(token, identity)| (*token, identity)).collect();
    let grants = ledger.at_work(state).filter_map(|(_, lease)| Some((lease, lease.held()?)));
    let strangers: BTreeSet<_> = grants
        .filter(|(lease, grant)| {
            here.get(&grant.token).is_some_and(|it| !it.is_same(&AttemptIdentity::of(lease, grant.attempt)))
        })
        .map(|(_, grant)| grant.token)
        .collect();
    for (_, checkpoints) in report.running.iter_mut().filter(|(token, _)| strangers.contains(token)) {
        *checkpoints = 0;
    }
    for (_, checkpoints, ending) in report.ended.iter_mut().filter(|(token, ..)| strangers.contains(token)) {
        *checkpoints = 0;
        *ending = Ending::lost("was not started: its node had another job's attempt under its fencing token");
    }
    report.activity.retain(|(token, _)| !strangers.contains(token));
    strangers
}

fn session<'a>(planner: &'a Planner, name: &NodeName) -> Option<&'a Session> {
    planner.ledger().node(name)?.session.as_ref()
}

/// Each with the checkpoints that the ledger knows of.
fn at_work(planner: &Planner, name: &NodeName) -> BTreeMap<FencingToken, (Part, u64)> {
    let ledger = planner.ledger();
    let parts = ledger.node(name).into_iter().flat_map(|state| ledger.at_work(state));
    let with_count = parts.map(|(part, lease)| {
        (part.token, (part, lease.job.as_ref().map_or(0, |job| job.progress.checkpoints)))
    });
    with_count.collect()
}

fn record_attempts(planner: &mut Planner, report: &Report) -> Result<(), Refusal> {
    if report.ended.is_empty()
        && report.activity.is_empty()
        && report.running.iter().all(|&(_, checkpoints)| checkpoints == 0)
    {
        return Ok(());
    }
    let mut wanted = at_work(planner, &report.name);
    let running = report.running.iter().map(|&(token, count)| (token, count, None));
    let ended = report.ended.iter().map(|(token, count, ending)| (*token, *count, Some(ending)));
    for (token, count, ending) in ended.chain(running) {
        let Some((part, known)) = wanted.remove(&token) else { continue };
        if count > known {
            let unsaved = time_since_saved(planner.ledger(), &part);
            apply(planner, Command::Checkpointed { part: part.clone(), count })?;
            planner.move_off_drained_nodes(part.lease, unsaved);
        }
        if let Some((_, activity)) = report.activity.iter().find(|(of, _)| *of == token) {
            planner.follow_activity(&part, activity, ending.is_some());
        }
        if let Some(ending) = ending {
            let policy = &planner.ledger().policy().devices.health;
            let is_own_fault =
                report.xids.iter().any(|&(of, code)| of == token && policy.class_of(code) == XidClass::Job);
            planner.weigh(&part, ending, is_own_fault);
            planner.follow_ending(&part, ending);
            let ending = match planner.ledger().format() >= CHARGES_FORMAT {
                true => ending.clone(),
                false => Ending { ran: None, used: None, killed: None, ..ending.clone() },
            };
            apply(planner, Command::Finish { part, ending })?;
        }
    }
    Ok(())
}

fn time_since_saved(ledger: &Ledger, part: &Part) -> Span {
    let Some(lease) = ledger.lease(part.lease) else { return Span(0) };
    match lease.job.as_ref().and_then(|job| job.saved_unix_ms()) {
        Some(saved) => Span::millis(ledger.unix_ms().saturating_sub(saved)),
        None => lease.held().map_or(Span(0), |grant| ledger.now() - grant.at),
    }
}

/// Returns what was not taken as it was sent, and why the node can get no work meanwhile.
fn record_hardware(
    planner: &mut Planner,
    report: &Report,
) -> Result<(Option<String>, Option<Text>), Refusal> {
    let (ledger, agent) = (planner.ledger(), report.agent);
    let session = session(planner, &report.name).filter(|session| session.agent.id == agent.id);
    let known = session.and(ledger.node(&report.name)).map(|state| &*state.hardware);
    let (mut objection, mut misfit) = (None, None);
    let mut node: Option<Node> = report.node.clone();
    if let Some(sent) = &mut node {
        sent.gpus.retain(|gpu| {
            let home = ledger.home_of(&gpu.uuid).filter(|&home| *home != report.name);
            objection = objection.take().or(home.map(|home| format!("GPU {} is on node {home}", gpu.uuid)));
            home.is_none()
        });
        discount_clients(ledger, sent);
        // Members of an earlier format would drop it, and so differ from the others.
        sent.host
            .iter_mut()
            .filter(|_| ledger.format() < 6)
            .for_each(|host| (host.machine, host.can.diagnose) = (None, None));
        match ledger.check_refit(sent) {
            Ok(()) => {}
            Err(refusal) if known.is_none() => return Err(refusal),
            Err(refusal) => {
                (node, misfit, objection) = (None, Some(Text::clip(&refusal.message)), Some(refusal.message))
            }
        }
    }
    let is_news = session.is_none_or(|session| session.agent != agent)
        || node.as_ref().is_some_and(|it| Some(it) != known);
    if is_news && let Some(node) = node.or_else(|| known.cloned()) {
        apply(planner, Command::Join { agent, node })?;
    }
    Ok((objection, misfit))
}

/// An agent takes the holder of a client's lease for an outsider, whose instance nobody could claim.
fn discount_clients(ledger: &Ledger, node: &mut Node) {
    let holders = ledger.node(&node.name).into_iter().flat_map(|state| ledger.holders(state));
    let slices = holders.filter(|lease| lease.job.is_none()).filter_map(|lease| lease.slice_on(&node.name));
    for (part, instance) in slices.flat_map(|slice| &slice.gpus).filter_map(|it| Some((it, it.instance()?))) {
        let mig = node.gpus.iter_mut().filter(|gpu| gpu.uuid == part.uuid).flat_map(|gpu| &mut gpu.mig);
        mig.for_each(|mig| mig.busy.retain(|extent| *extent != instance.extent));
    }
}
