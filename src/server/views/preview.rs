//! What a policy would do to this fleet and its jobs.

use std::collections::{BTreeMap, BTreeSet};

use crate::ledger::Ledger;
use crate::model::{
    CalendarState, DevicePolicy, Mode, Name, Policy, Quota, Reservation, Rules, Sharing, count, limits,
};
use crate::wire::{self, Promised, api};
use crate::{calendar, schedule};

/// How many of each kind are given.
const WARNINGS: usize = 20;

pub fn of(ledger: Ledger, policy: Policy, unix_ms: u64, only_warnings: bool) -> api::PreviewPolicyResponse {
    let sharing = &policy.sharing;
    let kinds = [
        beyond_the_fleet(&ledger, sharing, unix_ms),
        unknown_models(&ledger, sharing),
        unknown_nodes(&ledger, &policy, unix_ms),
        moved_jobs(&ledger, &policy),
        unmet_rules(&ledger, &policy.devices),
    ];
    let first = |mut all: Vec<String>| {
        let more = all.split_off(WARNINGS.min(all.len())).len();
        all.into_iter().chain((more > 0).then(|| format!("and {more} more like these")))
    };
    let warnings = kinds.into_iter().flat_map(first).collect();
    let victims = if only_warnings {
        Vec::new()
    } else {
        schedule::preview(ledger, policy, calendar::system(), unix_ms)
    };
    api::PreviewPolicyResponse {
        preemptions: victims.iter().take(limits::PAGE_ITEMS).map(wire::victim_to).collect(),
        preemption_count: victims.len() as u64,
        warnings,
    }
}

fn still_to_end(sharing: &Sharing, unix_ms: u64) -> impl Iterator<Item = (&Name, &Reservation)> {
    sharing.reservations.iter().filter(move |(_, reservation)| reservation.end_unix_ms > unix_ms)
}

/// The guarantees at the top of the tree, which cover those below, and the reserves.
fn promised_in(sharing: &Sharing, calendar_state: &CalendarState) -> Promised {
    let changes = calendar_state.windows.iter().flat_map(|name| &sharing.windows[name].queues);
    let changed: BTreeMap<_, _> =
        changes.filter_map(|(name, it)| Some((name, it.guarantee.as_ref()?))).collect();
    let is_top = |name: &Name| sharing.queues.get(name).is_none_or(|queue| queue.parent.is_none());
    let usual = sharing.queues.iter().filter(|(name, it)| it.parent.is_none() && !changed.contains_key(name));
    let mut promised = Promised::default();
    (usual.map(|(_, queue)| &queue.guarantee))
        .chain(changed.iter().filter(|(name, _)| is_top(name)).map(|(_, &guarantee)| guarantee))
        .chain(calendar_state.reservations.iter().map(|name| &sharing.reservations[name].gpus))
        .chain(sharing.classes.values().map(|class| &class.reserve))
        .for_each(|quota| promised.add(quota));
    promised
}

/// One for each model, at the first time that it is so.
fn beyond_the_fleet(ledger: &Ledger, sharing: &Sharing, unix_ms: u64) -> Vec<String> {
    let weekly = wire::open_together(sharing).into_iter();
    let weekly = weekly.map(|open| CalendarState {
        windows: open.into_iter().cloned().collect(),
        ..CalendarState::default()
    });
    let dated = still_to_end(sharing, unix_ms).filter(|(_, it)| !it.gpus.is_empty());
    let dated =
        dated.map(|(_, it)| calendar::system().calendar_state(sharing, it.start_unix_ms.max(unix_ms)).0);
    let mut warnings = BTreeMap::new();
    for calendar_state in [CalendarState::default()].into_iter().chain(weekly).chain(dated) {
        let promised = promised_in(sharing, &calendar_state);
        for model in promised.models() {
            let (gpus, there) = (promised.of(model), ledger.pool().of(model));
            // A model that the fleet lacks has a warning of its own.
            if gpus > there && (there.0 > 0 || model.is_none()) {
                let times = wire::names_to(calendar_state.windows.iter().chain(&calendar_state.reservations))
                    .join(" and ");
                let when = if times.is_empty() { times } else { format!(" during {times}") };
                let gpus = Quota::describe(model, gpus);
                let warning =
                    format!("guarantees and reserves come to {gpus}{when}, and the fleet has {there}");
                warnings.entry(model.cloned()).or_insert(warning);
            }
        }
    }
    warnings.into_values().collect()
}

fn unknown_models(ledger: &Ledger, sharing: &Sharing) -> Vec<String> {
    let changes = sharing.windows.values().flat_map(|window| window.queues.values());
    let quotas = (sharing.queues.values().flat_map(|queue| [&queue.guarantee, &queue.limit]))
        .chain(sharing.classes.values().map(|class| &class.reserve))
        .chain(changes.flat_map(|change| change.guarantee.iter().chain(&change.limit)))
        .chain(sharing.reservations.values().map(|reservation| &reservation.gpus));
    let models: BTreeSet<_> = quotas.flat_map(Quota::entries).filter_map(|(model, _)| model).collect();
    let unknown = models.into_iter().filter(|model| ledger.pool().of(Some(model)).0 == 0);
    unknown.map(|model| format!("the model {model} matches no GPU; `gpulease gpus` lists them")).collect()
}

fn unknown_nodes(ledger: &Ledger, policy: &Policy, unix_ms: u64) -> Vec<String> {
    let labels: BTreeSet<_> = ledger
        .nodes("")
        .flat_map(|state| &state.node.labels)
        .map(|(key, value)| (&**key, &**value))
        .collect();
    let is_known = |entry: &str| {
        entry == "*"
            || ledger.node(entry).is_some()
            || entry.split_once('=').is_some_and(|it| labels.contains(&it))
    };
    let reserved =
        still_to_end(&policy.sharing, unix_ms).map(|(name, it)| (("reservation", name), &it.nodes));
    let spare =
        policy.recovery().pools.iter().map(|(name, pool)| (("the pool of spares", name), &pool.nodes));
    let entries = reserved.chain(spare).flat_map(|(list, nodes)| nodes.iter().map(move |it| (list, it)));
    let warning = |((noun, name), entry)| {
        format!("{entry} in {noun} {name} matches no node; `gpulease nodes` lists them")
    };
    entries.filter(|(_, entry)| !is_known(entry)).map(warning).collect()
}

/// One for each user whose jobs change queues, because a queue is removed or its members change.
fn moved_jobs(ledger: &Ledger, policy: &Policy) -> Vec<String> {
    let after = Rules::new(policy, &CalendarState::default());
    let mut moves = BTreeMap::<_, u64>::new();
    for lease in ledger.leases(0, false) {
        let (from, to) = (&ledger.rules().queue_node_of(lease).name, &after.queue_node_of(lease).name);
        if from != to {
            *moves.entry((&lease.user, from, to)).or_default() += 1;
        }
    }
    let is_limited = |rules: &Rules, name: &Name| {
        let mut path = rules.queue(name).into_iter().flat_map(|queue_node| rules.along(queue_node));
        path.any(|queue_node| !queue_node.queue.limit.is_empty() || queue_node.queue.budget.is_some())
    };
    let warning = |((user, from, to), jobs)| {
        let moved =
            format!("this moves {} of {user} from the queue {from} to the queue {to}", count(jobs, "job"));
        match is_limited(ledger.rules(), from) && !is_limited(&after, to) {
            true => {
                format!("{moved}, which has no limit or budget; `gpulease user disable {user}` ends them")
            }
            false => moved,
        }
    };
    moves.into_iter().map(warning).collect()
}

/// The rules for GPUs that none follows, or that some agents cannot carry out.
fn unmet_rules(ledger: &Ledger, devices: &DevicePolicy) -> Vec<String> {
    let (mut followed, mut warnings) = (BTreeSet::new(), BTreeSet::new());
    for (node, gpu) in ledger.nodes("").flat_map(|it| it.node.gpus.iter().map(|gpu| (&it.node, gpu))) {
        let Some((at, rule)) = (1..).zip(&devices.rules).find(|(_, rule)| rule.matches(node, gpu)) else {
            continue;
        };
        followed.insert(at);
        let terms = devices.gpu_config_of(node, gpu, gpu.terms.outside);
        let problem = match terms.mode {
            Mode::Mig if rule.mode != Mode::Mig => "has MIG on, so only its instances are leased",
            Mode::Mig if gpu.mig.is_none() && !terms.on_demand => {
                "has MIG off and no agent to turn it on, so it gets no work"
            }
            Mode::Mig if rule.on_demand && !terms.on_demand => "cannot make MIG instances",
            Mode::Exclusive if rule.mode == Mode::Mps => "cannot run MPS, so it takes no shares",
            _ => continue,
        };
        warnings.insert(format!("under gpus[{at}], node {} {problem}", node.name));
    }
    let unused = (1..=devices.rules.len()).filter(|at| !followed.contains(at));
    let unused =
        unused.map(|at| format!("no GPU follows gpus[{at}]: it matches none, or an earlier rule has them"));
    unused.chain(warnings).collect()
}
