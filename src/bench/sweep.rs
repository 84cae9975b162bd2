//! Removes the jobs and nodes of simulated agents, by what the cluster says of them.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};

use crate::client::{Client, Error, Result};
use crate::model::RefusalKind;
use crate::wire::api;

/// Calls under way at one time.
const WIDTH: usize = 64;
/// Longer than the TTL of a simulated agent that has been killed.
const PATIENCE: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(100);

pub struct Swept {
    pub jobs: u64,
    pub nodes: usize,
}

/// Of the fleets whose names begin with `prefix`.
pub async fn sweep(client: &Client, prefix: &str) -> Result<Swept> {
    let is_ours = |node: &api::Node| {
        node.simulated && node.host.as_ref().is_some_and(|host| host.only_account().starts_with(prefix))
    };
    let nodes: Vec<_> = client.nodes().await?.into_iter().filter(is_ours).map(|node| node.name).collect();
    let (jobs, deadline) = (cancel_jobs(client, prefix).await?, Instant::now() + PATIENCE);
    let removals = stream::iter(&nodes).map(|name| remove(client, name, deadline));
    removals.buffer_unordered(WIDTH).try_collect::<()>().await?;
    Ok(Swept { jobs, nodes: nodes.len() })
}

/// The first job of an array that is met cancels all of it, so most jobs are never listed.
async fn cancel_jobs(client: &Client, prefix: &str) -> Result<u64> {
    let (mut page, mut cancelled, mut count) = (None, BTreeSet::new(), 0);
    loop {
        let listed = client.page_of_leases(api::ListLeasesRequest { page, ..Default::default() }).await?;
        let mut found = Vec::new();
        for lease in listed.leases {
            let wants_ours = lease.request.iter().flat_map(|it| &it.models).any(|it| it.starts_with(prefix));
            if let Some(job) = lease.job.filter(|job| wants_ours && job.run_as.starts_with(prefix))
                && cancelled.insert(job.array.unwrap_or(lease.id))
            {
                found.push(job.array.unwrap_or(lease.id));
                count += u64::from(job.array_size.unwrap_or(1));
            }
        }
        let cancels = stream::iter(found).map(async |id| client.cancel(id, true).await.map(drop));
        cancels.buffer_unordered(WIDTH).try_collect::<()>().await?;
        if listed.next_page.is_empty() {
            return Ok(count);
        }
        page = Some(api::Page { size: 0, token: listed.next_page });
    }
}

async fn remove(client: &Client, name: &str, deadline: Instant) -> Result<()> {
    loop {
        match client.remove_node(name).await {
            Err(Error::Refused(refusal)) if refusal.kind == RefusalKind::NotFound => return Ok(()),
            Err(Error::Refused(refusal))
                if refusal.kind == RefusalKind::Conflict && Instant::now() < deadline =>
            {
                tokio::time::sleep(PAUSE).await
            }
            removed => return removed.map(drop),
        }
    }
}
