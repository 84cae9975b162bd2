//! Sends a snapshot to the cluster, and fetches one for an agent, a part at a time.

use std::time::Duration;

use ring::digest::{SHA256, digest};

use super::retry::{Kind, rpc};
use super::{Client, Result};
use crate::model::limits;
use crate::wire::api::{self, agents_client::AgentsClient};

/// How much longer than other calls one with a part may take: a link may be slow, and the last waits for a majority.
const PART_WAIT: Duration = Duration::from_secs(10);

impl Client {
    /// Stores a gzipped tar archive on a majority of the coordinators, and returns what
    /// [`api::SubmitJobRequest::snapshot`] takes. An archive that the caller has stored before is not sent again.
    pub async fn upload_snapshot(&self, archive: &[u8]) -> Result<String> {
        let (sha256, size) = (hex::encode(digest(&SHA256, archive)), archive.len() as u64);
        let mut call = api::UploadSnapshotRequest { sha256, size, ..Default::default() };
        loop {
            let answer = rpc!(self, Kind::Poll(PART_WAIT), upload_snapshot, call.clone()).await?.answer;
            if answer.is_stored {
                return Ok(call.sha256);
            }
            let rest = archive.get(answer.received as usize..).unwrap_or_default();
            (call.offset, call.data) =
                (answer.received, rest[..rest.len().min(limits::SNAPSHOT_PART_BYTES)].into());
        }
    }

    pub(crate) async fn fetch_snapshot(&self, call: api::FetchSnapshotRequest) -> Result<api::SnapshotPart> {
        Ok(rpc!(self, Kind::Poll(PART_WAIT), AgentsClient<_>, fetch_snapshot, call).await?.answer)
    }
}
