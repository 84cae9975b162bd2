//! The commands that get into a running job over a stream.

pub mod port_forward;
pub mod ssh;
mod ssh_keys;

use super::failure::Failure;
use super::jobs::{follow, news};
use crate::client::Client;
use crate::input::JobId;
use crate::model::{RefusalKind, Role, count};
use crate::wire::api::{JobPart, Lease};

/// The job, if it is the caller's to get into. The cluster checks each stream itself, so this only fails sooner.
async fn find(client: &Client, id: JobId, rank: u32) -> Result<Lease, Failure> {
    let job = follow::find(client, id).await?;
    let caller = client.who_am_i().await?;
    if caller.user != job.user && caller.role != Role::Admin.as_str() {
        let message = format!("job {id} is {}'s, and only its owner and admins can get into it", job.user);
        return Err(Failure::refused(RefusalKind::Forbidden, message));
    }
    let nodes = job.request.as_ref().map_or(1, |request| request.nodes().max(1));
    match rank < nodes {
        true => Ok(job),
        false => {
            Err(Failure::usage(format!("job {id} has {}, so it has no rank {rank}", count(nodes, "node"))))
        }
    }
}

fn running_part(job: &Lease, rank: u32) -> Result<JobPart, Failure> {
    match job.is_held() {
        true => Ok(JobPart::of(job, rank)),
        false => Err(not_running(job)),
    }
}

fn not_running(job: &Lease) -> Failure {
    Failure::new(format!(
        "job {} is not running; it is {}",
        job.id,
        news::explained(&job.status().word(), job)
    ))
}
