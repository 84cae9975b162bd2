//! What a node is told to watch in an attempt, and what it has seen.

use crate::model::{
    Activity, Invalid, Job, Pace, ProcessState, RankEvidence, Span, Stall, Steps, Text, limits,
};
use crate::wire::{api, within};

/// Far longer than any attempt, and short enough that no sum or product of such spans overflows.
const LONGEST: Span = Span::secs(100 * 365 * 86_400);

fn span_from(ms: u64) -> Span {
    Span::millis(ms).min(LONGEST)
}

pub(super) fn monitoring_to(job: &Job) -> api::Monitoring {
    let stall_to = |stall: Stall| api::Stall {
        limit_ms: stall.limit.map(Span::as_millis),
        start_ms: stall.start.map(Span::as_millis),
    };
    api::Monitoring {
        stall: job.spec.stall.map(stall_to),
        longest_pause_ms: job.restarts.as_ref().map_or(0, |restarts| restarts.longest_pause.as_millis()),
    }
}

/// The job's `--stall`, and the longest pause between the steps of its earlier attempts.
pub fn monitoring_from(sent: &api::Monitoring) -> (Option<Stall>, Span) {
    let stall_from = |stall: api::Stall| Stall {
        limit: stall.limit_ms.map(span_from),
        start: stall.start_ms.map(span_from),
    };
    (sent.stall.map(stall_from), span_from(sent.longest_pause_ms))
}

pub(super) fn activity_from(sent: &api::Activity) -> Result<Activity, Invalid> {
    within("the number of ranks with evidence", sent.evidence.len(), 0, limits::RANKS_PER_NODE)?;
    let steps_from = |steps: api::ReportedSteps| Steps {
        last: steps.last,
        pace: Pace { steps: steps.count, longest_pause: span_from(steps.longest_pause_ms) },
        startup: span_from(steps.startup_ms),
        typical: steps.typical_us.map(|micros| Span(micros).min(LONGEST)),
    };
    Ok(Activity {
        age: span_from(sent.age_ms),
        quiet: span_from(sent.quiet_ms),
        is_stalled: sent.is_stalled,
        is_saving: sent.is_saving,
        steps: sent.steps.map(steps_from),
        evidence: sent.evidence.iter().map(evidence_from).collect(),
    })
}

pub fn activity_to(activity: &Activity) -> api::Activity {
    let steps_to = |steps: Steps| api::ReportedSteps {
        last: steps.last,
        count: steps.pace.steps,
        longest_pause_ms: steps.pace.longest_pause.as_millis(),
        startup_ms: steps.startup.as_millis(),
        typical_us: steps.typical.map(|span| span.0),
    };
    api::Activity {
        age_ms: activity.age.as_millis(),
        quiet_ms: activity.quiet.as_millis(),
        is_stalled: activity.is_stalled,
        is_saving: activity.is_saving,
        steps: activity.steps.map(steps_to),
        evidence: activity.evidence.iter().map(evidence_to).collect(),
    }
}

fn evidence_from(sent: &api::ReportedRank) -> RankEvidence {
    use api::reported_rank::State;
    RankEvidence {
        rank: sent.rank,
        state: match sent.state() {
            State::Sleeping => ProcessState::Sleeping,
            State::Running => ProcessState::Running,
            State::Blocked => ProcessState::Blocked,
            State::Stopped => ProcessState::Stopped,
        },
        step: sent.step,
        quiet: sent.quiet_ms.map(span_from),
        frame: sent.frame.as_deref().map(|frame| Text::clip_to(frame, limits::FRAME_BYTES)),
        collective: sent.collective,
    }
}

fn evidence_to(evidence: &RankEvidence) -> api::ReportedRank {
    use api::reported_rank::State;
    let state = match evidence.state {
        ProcessState::Sleeping => State::Sleeping,
        ProcessState::Running => State::Running,
        ProcessState::Blocked => State::Blocked,
        ProcessState::Stopped => State::Stopped,
    };
    api::ReportedRank {
        rank: evidence.rank,
        state: state.into(),
        step: evidence.step,
        quiet_ms: evidence.quiet.map(Span::as_millis),
        frame: evidence.frame.as_ref().map(ToString::to_string),
        collective: evidence.collective,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_an_agent_sends_is_bounded() {
        let rank = api::ReportedRank { frame: Some("\x1b[2J".repeat(1_000)), ..Default::default() };
        let mut sent = api::Activity { quiet_ms: u64::MAX, ..Default::default() };
        sent.evidence = vec![rank.clone(); limits::RANKS_PER_NODE];
        let activity = activity_from(&sent).unwrap();
        let frame = activity.evidence[0].frame.as_ref().unwrap();
        assert!(frame.len() <= limits::FRAME_BYTES + "...".len() && !frame.contains('\x1b'));
        assert_eq!(activity.quiet, LONGEST);
        sent.evidence.push(rank);
        assert!(activity_from(&sent).is_err());
    }
}
