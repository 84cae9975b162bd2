//! Why GPUs are free while jobs wait. All callers share one answer, so that their number costs the leader nothing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tonic::{Result, Status};

use super::census::gpus;
use crate::config::unix_ms;
use crate::leader::{Call, Reply};
use crate::model::{Caller, FleetWhy, PendingGroup};
use crate::server::Coordinator;
use crate::server::answers::wrong_answer;
use crate::wire::api;

/// An answer is kept for so many times as long as it took, within these bounds.
const KEPT_TIMES: u32 = 20;
const KEPT: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(10));

/// The latest answer, with when it is stale.
pub type Latest = Arc<tokio::sync::Mutex<Option<(Instant, api::FleetExplanation)>>>;

impl Coordinator {
    pub(crate) async fn why_idle(&self) -> Result<api::FleetExplanation> {
        let mut latest = self.overviews.why_idle.clone().lock_owned().await;
        if let Some((_, fresh)) = latest.as_ref().filter(|(stale_at, _)| Instant::now() < *stale_at) {
            return Ok(fresh.clone());
        }
        let own = self.clone();
        // The lock goes with the work, so that callers who leave early cannot start it again and again.
        let work = tokio::spawn(async move {
            let began = Instant::now();
            let Reply::FleetWhy(why) = own.submit(Caller::coordinator(), Call::WhyIdle).await?? else {
                return Err(wrong_answer());
            };
            let kept_for = (began.elapsed() * KEPT_TIMES).clamp(KEPT.0, KEPT.1);
            let totals = own.overview(&Caller::coordinator(), false).await?.totals;
            let answer = explanation_to(*why, totals);
            *latest = Some((Instant::now() + kept_for, answer.clone()));
            Ok(answer)
        });
        work.await.map_err(|_| Status::unavailable("the coordinator is stopping"))?
    }
}

fn explanation_to(why: FleetWhy, totals: Option<api::Totals>) -> api::FleetExplanation {
    api::FleetExplanation {
        unix_ms: unix_ms(),
        totals,
        held_back: why.held_back.map(Into::into),
        idle_nodes: why.idle_nodes,
        idle_nodes_examined: why.idle_nodes_examined,
        groups: why.groups.into_iter().map(group_to).collect(),
        unexamined: why.unexamined,
        not_ready: why.not_ready,
    }
}

fn group_to(group: PendingGroup) -> api::PendingGroup {
    let ruled_out =
        group.ruled_out.into_iter().map(|(constraint, nodes)| api::RuledOut { constraint, nodes });
    let in_the_way = group.in_the_way.into_iter().map(|blocker| api::Blocker {
        id: blocker.id,
        user: blocker.user.to_string(),
        name: blocker.name.map(|name| name.to_string()),
        detail: blocker.detail,
    });
    api::PendingGroup {
        reason: group.reason,
        jobs: group.jobs,
        gpus: gpus(group.gpus),
        first: group.first,
        users: group.users.iter().map(ToString::to_string).collect(),
        ruled_out: ruled_out.collect(),
        in_the_way: in_the_way.collect(),
        more_in_the_way: group.more_in_the_way,
        remedies: group.remedies,
    }
}
