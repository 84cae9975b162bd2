//! Judges from all its nodes' reports whether a job has hung, has gone quiet, or has a slow node.
//!
//! A job makes progress as long as any of its nodes does, since often only one rank prints. Every report has the
//! whole state of its node, so none of this is replicated, and a new leader knows it again within one round of reports.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::model::planted::Bug;
use crate::model::{
    Activity, Cause, Command, Diagnosis, Ending, EndingKind, FencingToken, Lease, LeaseId, NodeName,
    Observation, Part, SlowNode, Span, Time,
};
use crate::schedule::Planner;

/// How often all of a job's nodes are compared though none has changed its state.
const REVIEW: Span = Span::secs(2);
/// A node is named once its steps take this many percent of the usual time, and until they are below the second figure.
const SLOW_PERCENT: (u64, u64) = (125, 110);
/// A smaller difference is noise.
const LEAST_SLOWNESS: Span = Span::millis(5);

pub type Watches = BTreeMap<LeaseId, Watch>;

#[derive(Default)]
pub struct Watch {
    token: FencingToken,
    nodes: BTreeMap<NodeName, Seen>,
    /// How many of `nodes` are in each state, so that a report need not look at them all.
    counts: BTreeMap<NodeState, usize>,
    reviewed: Time,
}

/// What the states of all nodes come to.
#[derive(Clone, Copy, PartialEq)]
struct JobState {
    is_quiet: bool,
    is_stalled: bool,
}

impl Watch {
    fn set(&mut self, node: &NodeName, seen: Option<Seen>) {
        if let Some(old) = self.nodes.remove(node) {
            self.counts.entry(old.state).and_modify(|count| *count -= 1);
        }
        if let Some(seen) = seen {
            *self.counts.entry(seen.state).or_default() += 1;
            self.nodes.insert(node.clone(), seen);
        }
    }

    /// `None` until all the nodes that are `at_work` have been heard.
    fn state(&self, at_work: usize) -> Option<JobState> {
        let states = || self.counts.iter().filter(|(_, count)| **count > 0).map(|(state, _)| state);
        let (has_steps, is_saving) = (states().any(|it| it.has_steps), states().any(|it| it.is_saving));
        let counted = || states().filter(|state| state.has_steps == has_steps);
        let is_stalled = match Bug::HangOnOneNode.is_planted() {
            true => counted().any(|state| state.is_stalled),
            false => counted().all(|state| state.is_stalled),
        };
        let is_quiet = !is_saving && counted().all(|state| state.is_quiet);
        (self.nodes.len() >= at_work).then_some(JobState { is_quiet, is_stalled: is_stalled && !is_saving })
    }
}

/// The latest word of one node.
struct Seen {
    age: Span,
    state: NodeState,
    heard: Time,
    quiet: Span,
    typical_step: Option<Span>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct NodeState {
    has_steps: bool,
    is_quiet: bool,
    is_stalled: bool,
    is_saving: bool,
}

impl Planner {
    /// Takes in what a node says of an attempt, before any ending that comes with it.
    pub fn follow_activity(&mut self, part: &Part, activity: &Activity, has_ended: bool) {
        let Some(lease) = self.watched(part.lease) else { return };
        let (Some(job), Some(grant)) = (&lease.job, lease.held()) else { return };
        let observed = job.observed();
        let mut news = Vec::new();
        if let Some(steps) = activity.steps {
            if observed.is_none_or(|it| it.startup.is_none()) {
                news.push(Observation::Startup(steps.startup));
            }
            let longest_pause = steps.pace.longest_pause;
            let is_more = Some(steps.last) > observed.and_then(|it| it.step)
                || job.restarts.as_ref().is_some_and(|it| longest_pause > it.longest_pause);
            news.extend(
                (has_ended && is_more).then_some(Observation::Steps { last: steps.last, longest_pause }),
            );
        }
        let is_known = observed.is_some_and(|it| it.evidence.contains_key(&part.node));
        if has_hung(&lease) && !activity.evidence.is_empty() && !is_known {
            news.push(Observation::Evidence(part.node.clone(), activity.evidence.clone()));
        }
        let at_work = grant.slices.len() - job.progress.gone.len();
        if lease.is_running()
            && !has_ended
            && let Some(state) = self.take_in(part, at_work, activity)
        {
            self.spent += at_work / 64;
            news.extend(self.review(&lease, state));
        }
        // While this copy lasts, each change of the job would clone all its slices.
        drop(lease);
        news.into_iter().for_each(|observation| self.observe(part.lease, observation));
    }

    /// Just before `ending` is recorded. With the last of an attempt, all that bears on its cause is known.
    pub fn follow_ending(&mut self, part: &Part, ending: &Ending) {
        self.watches.get_mut(&part.lease).into_iter().for_each(|watch| watch.set(&part.node, None));
        let Some(lease) = self.watched(part.lease) else { return };
        let Some(job) = lease.job.as_ref().filter(|job| job.progress.gone.len() + 1 == lease.slices().len())
        else {
            return;
        };
        let gravest = job.progress.ending.as_ref().map_or(ending.kind, |first| first.kind.max(ending.kind));
        // A command that runs on the first node alone fails there, whichever node is at fault.
        let has_crashed =
            gravest == EndingKind::Failed && lease.slices().len() > 1 && lease.command_node().is_none();
        let suspect = match lease.notice().map(|notice| &notice.cause) {
            Some(Cause::Hung(_)) => {
                let diagnosis = Diagnosis::of(job.observed().map_or(&BTreeMap::new(), |it| &it.evidence));
                let suspect = diagnosis.node.clone();
                self.observe(lease.id, Observation::Diagnosis(diagnosis));
                suspect
            }
            Some(Cause::FailedOn(node)) if has_crashed => Some(node.clone()),
            None if has_crashed => Some(part.node.clone()),
            _ => None,
        };
        // The peers of a lost node or a sick GPU crash or hang before that is known, and are not at fault.
        let is_explained = gravest > EndingKind::Failed || job.progress.fault.is_some();
        suspect.iter().filter(|_| !is_explained).for_each(|node| self.blame(&lease, node));
    }

    fn watched(&self, id: LeaseId) -> Option<Arc<Lease>> {
        self.ledger.lease(id).filter(|lease| lease.is_watched() && self.ledger.watches_jobs()).cloned()
    }

    pub(super) fn observe(&mut self, lease: LeaseId, observation: Observation) {
        self.decide(Command::Observe { lease, observation: Box::new(observation) });
    }

    /// Returns the state of the job, if its nodes are to be compared now.
    fn take_in(&mut self, part: &Part, at_work: usize, activity: &Activity) -> Option<JobState> {
        let (now, quiet_after) = (self.ledger.now(), self.ledger.policy().recovery().quiet_after);
        let watch = self.watches.entry(part.lease).or_default();
        if watch.token != part.token {
            *watch = Watch { token: part.token, ..Watch::default() };
        }
        if watch.nodes.get(&part.node).is_some_and(|later| later.age > activity.age) {
            return None;
        }
        let state = NodeState {
            has_steps: activity.steps.is_some(),
            is_quiet: quiet_after.0 > 0 && activity.quiet >= quiet_after,
            is_stalled: activity.is_stalled,
            is_saving: activity.is_saving,
        };
        let (before, typical_step) = (watch.state(at_work), activity.steps.and_then(|steps| steps.typical));
        watch.set(
            &part.node,
            Some(Seen { age: activity.age, state, heard: now, quiet: activity.quiet, typical_step }),
        );
        let after =
            watch.state(at_work).filter(|&after| Some(after) != before || now >= watch.reviewed + REVIEW)?;
        watch.reviewed = now;
        Some(after)
    }

    fn review(&self, lease: &Lease, JobState { is_quiet, is_stalled }: JobState) -> Vec<Observation> {
        let (Some(job), Some(watch)) = (&lease.job, self.watches.get(&lease.id)) else { return Vec::new() };
        let all: Vec<_> = watch.nodes.iter().collect();
        let has_steps = all.iter().any(|(_, seen)| seen.state.has_steps);
        let counted = all.iter().map(|(_, seen)| seen).filter(|seen| seen.state.has_steps == has_steps);
        let quiet = counted.map(|seen| self.ledger.now() + seen.quiet - seen.heard).min().unwrap_or_default();
        // What a silent node said last may be out of date, and the job's TTL deals with such a node.
        let is_in_touch =
            |(node, _): &(&NodeName, _)| self.ledger.node(node).is_some_and(|it| it.is_in_touch());
        if job.spec.stall.is_some() && is_stalled && all.iter().all(is_in_touch) {
            return vec![Observation::Hung(quiet)];
        }

        let observed = job.observed();
        let was_quiet = observed.is_some_and(|it| it.quiet_since_unix_ms.is_some());
        let named = observed.and_then(|it| it.slow_node.as_ref()).map(|slow| &slow.node);
        let slow_node = slowest(&all, named);
        let is_news = slow_node.as_ref().map(|slow| &slow.node) != named;
        let flag = (is_quiet != was_quiet).then(|| Observation::Quiet(is_quiet.then_some(quiet)));
        flag.into_iter().chain(is_news.then_some(Observation::Slow(slow_node))).collect()
    }
}

fn has_hung(lease: &Lease) -> bool {
    lease.notice().is_some_and(|notice| matches!(notice.cause, Cause::Hung(_)))
}

/// The node whose steps take much longer than those of the others. One that is `named` already stays so if it is still slow.
fn slowest(all: &[(&NodeName, &Seen)], named: Option<&NodeName>) -> Option<SlowNode> {
    let mut steps: Vec<_> = all.iter().filter_map(|(node, seen)| Some((seen.typical_step?, *node))).collect();
    steps.sort();
    let usual_step = steps.get(steps.len().checked_sub(2)? / 2)?.0;
    let is_beyond = |step: Span, percent: u64| {
        step.0.saturating_mul(100) >= usual_step.0.saturating_mul(percent)
            && step.0.saturating_sub(usual_step.0) >= LEAST_SLOWNESS.0
    };
    let still_slow =
        steps.iter().find(|(step, node)| Some(*node) == named && is_beyond(*step, SLOW_PERCENT.1));
    let (step, node) = still_slow.or(steps.last().filter(|(step, _)| is_beyond(*step, SLOW_PERCENT.0)))?;
    Some(SlowNode { node: (*node).clone(), step: *step, usual_step })
}
