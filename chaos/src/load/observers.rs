//! Clients that only look on: at the events, at each coordinator's state, and at whether writes commit.

use std::time::Duration;

use anyhow::Result;
use gpulease::api;
use tokio::time::timeout;
use tonic::{Code, Status};

use super::credentials::epoch_in;
use super::{Caller, translate};
use crate::history::{MemberId, Probe, Sample, Sighting};
use crate::message;
use crate::wait::pause;

/// Records the events that `via` delivers after `cursor`, and moves the cursor past them.
pub async fn watch(
    caller: &Caller,
    via: MemberId,
    cursor: &mut Option<u64>,
    follow: bool,
) -> Result<(), Status> {
    let mut stream =
        caller.stub(via).watch(message!(WatchRequest { after: *cursor, follow })).await?.into_inner();
    while let Some(response) = stream.message().await? {
        let at = caller.recorder.now();
        let mut history = caller.recorder.history();
        for event in &response.events {
            if translate::is_rival(event.user()) {
                history.contested_events.insert(event.index);
            } else {
                history.sightings.push(Sighting { via, at, event: translate::event(event) });
            }
        }
        *cursor = response.events.last().map(|event| event.index).or(*cursor);
    }
    Ok(())
}

pub async fn watch_forever(caller: Caller, via: MemberId) {
    let mut cursor = None;
    loop {
        if watch(&caller, via, &mut cursor, true).await.is_err_and(|status| status.code() == Code::NotFound) {
            cursor = None;
        }
        pause(50).await;
    }
}

/// Asks `via` for the state of each coordinator, and records it. Their ids become their places.
pub async fn status(caller: &Caller, via: MemberId) -> Option<api::StatusResponse> {
    let mut stub = caller.stub(via);
    let response = timeout(Duration::from_secs(3), stub.status(api::StatusRequest::default())).await;
    let (mut status, ids) = (response.ok()?.ok()?.into_inner(), caller.recorder.ids().clone());
    let place = |id| (1..).zip(&ids).find_map(|(place, other)| (*other == id).then_some(place));
    status.leader = status.leader.and_then(place);
    status.coordinators.retain_mut(|it| place(it.id).map(|place| it.id = place).is_some());
    let samples = samples(caller, &status);
    caller.recorder.history().samples.extend(samples);
    Some(status)
}

/// One for each coordinator that could be reached.
pub fn samples(caller: &Caller, status: &api::StatusResponse) -> Vec<Sample> {
    let at = caller.recorder.now();
    let samples = status.coordinators.iter().filter_map(|coordinator| {
        let (term, applied, digest) =
            (coordinator.term?, coordinator.applied_index?, coordinator.digest.clone()?);
        Some(Sample {
            at,
            member: coordinator.id,
            leads: coordinator.role == "leader",
            term,
            applied,
            digest,
        })
    });
    samples.collect()
}

pub async fn sample_forever(caller: Caller, via: MemberId) {
    loop {
        status(&caller, via).await;
        pause(250 * caller.members()).await;
    }
}

/// Writes without a break. Importing nothing goes through the log, yet makes no event.
pub async fn probe_forever(caller: Caller) {
    let mut via = 1;
    loop {
        let (from, mut stub) = (caller.recorder.now(), caller.stub(via));
        match timeout(Duration::from_millis(500), stub.import_nodes(api::ImportNodesRequest::default())).await
        {
            Ok(Ok(answer)) => {
                let (until, epoch) = (caller.recorder.now(), epoch_in(answer.metadata().as_ref()));
                caller.recorder.history().probes.push(Probe { from, until, epoch });
                pause(25).await;
            }
            _ => {
                via = caller.next(via);
                pause(5).await;
            }
        }
    }
}
