//! A lease gets its whole TTL, time limit and grace, and not much more.

use super::log::Life;
use super::{Findings, Log};
use crate::history::{Answer, Call, Change, History, MS, Micros, Op, Outcome, Period};

/// How long a lease may outlive a deadline, counting only time in which the cluster was serving.
const LATENESS: Micros = 250 * MS;
/// Between two writes of one epoch that both finish within this long, the cluster was serving.
const SERVING_GAP: Micros = 200 * MS;
/// The cluster's clock drops fractions of a microsecond.
const ROUNDING: Micros = MS;

pub fn check_not_early(log: &Log<'_>) -> Findings {
    let mut findings = Vec::new();
    for life in log.lives.values() {
        let (id, want) = (life.lease.id, life.lease.want);
        let mut require = |what: &str, from: Option<Micros>, owed: Micros, until: Micros| {
            if let Some(had) = from.map(|from| until - from).filter(|had| had + ROUNDING < owed) {
                findings.push((
                    until,
                    format!("lease {id} had at most {} ms of its {} ms {what}", had / MS, owed / MS),
                ));
            }
        };
        let Some(end) = life.end() else { continue };
        let (granted, notice) = (life.granted().map(|entry| entry.earliest), life.notice());
        match end.change {
            Change::Ended(Outcome::Expired) => {
                let renewed = renewals(life).filter(|call| call.answer.is_definite()).map(|call| call.sent);
                let submitted = life.entries[0].earliest;
                require("TTL", renewed.chain(granted).chain([submitted]).max(), want.ttl, end.latest);
            }
            Change::Ended(Outcome::Released) => {}
            _ => require("grace", notice.map(|entry| entry.earliest), want.grace, end.latest),
        }
        if let (Change::Ended(Outcome::TimedOut), Some(notice)) = (end.change, notice) {
            require("time limit", granted, want.time_limit.unwrap_or(Micros::MAX), notice.latest);
        }
    }
    findings
}

pub fn check_not_late(history: &History, log: &Log<'_>) -> Findings {
    let Some(ending) = &history.ending else { return Vec::new() };
    let served = served_periods(history);
    let mut findings = Vec::new();
    for life in log.lives.values() {
        let (id, want) = (life.lease.id, life.lease.want);
        let mut limit = |what: &str, from: Micros, allowed: Micros, until: Micros| {
            let overlaps =
                served.iter().map(|period| (period.until.min(until) - period.from.max(from)).max(0));
            let had: Micros = overlaps.sum();
            if had > allowed + LATENESS {
                findings.push((
                    until,
                    format!("lease {id} had at least {} ms of its {} ms {what}", had / MS, allowed / MS),
                ));
            }
        };
        let alive_until = life.end().map_or(ending.at, |entry| entry.earliest);
        let granted = life.granted().map(|entry| entry.latest);
        // A renewal without an answer may have arrived at any time since.
        if life.is_recorded()
            && renewals(life).all(|call| call.answer != Answer::Unknown)
            && let Some(renewed) = renewals(life).map(|call| call.returned).chain(granted).max()
        {
            limit("TTL", renewed, want.ttl, alive_until);
        }
        if let Some(notice) = life.notice() {
            limit("grace", notice.latest, want.grace, alive_until);
        }
        if let (Some(granted), Some(time_limit)) = (granted, want.time_limit) {
            limit(
                "time limit",
                granted,
                time_limit,
                life.notice().map_or(alive_until, |entry| entry.earliest),
            );
        }
    }
    findings
}

/// A repeated acquire renews too.
fn renewals<'a>(life: &Life<'a>) -> impl Iterator<Item = &'a Call> {
    life.calls.iter().copied().filter(|call| matches!(call.op, Op::Acquire { .. } | Op::Renew { .. }))
}

/// The periods in which one leader was committing writes without a break, so that cluster time ran.
pub fn served_periods(history: &History) -> Vec<Period> {
    let streaks =
        history.probes.chunk_by(|one, next| one.epoch == next.epoch && next.until - one.from < SERVING_GAP);
    let periods =
        streaks.map(|streak| Period { from: streak[0].until, until: streak[streak.len() - 1].from });
    periods.filter(|period| period.from < period.until).collect()
}
