//! The names of snapshots, which are archives of a job's code.
//!
//! A name is a hash of the owner and the SHA-256 of the archive, so that no user can reach another's snapshot by
//! its digest. The ledger has only the name, as one of the job's blobs. So it counts the jobs that need a
//! snapshot as it counts those that need a program.

use std::fmt;

use prost::Message;
use ring::digest::{SHA256, digest};

use super::api;
use crate::model::{Blob, BlobId, Invalid, Lease, UserName};

/// The copies of snapshots lie in a directory of this name.
pub const RUNS_DIR: &str = "gpulease-runs";
/// What an agent that knows no snapshots runs. Otherwise it would run the code that is there now.
const TOO_OLD: &str = "echo 'gpulease: --snapshot needs a newer agent on this node' >&2; exit 1";

pub type OwnerHash = [u8; 16];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SnapshotName {
    pub owner: OwnerHash,
    pub sha256: [u8; 32],
}

fn sha256(bytes: &[u8]) -> [u8; 32] {
    digest(&SHA256, bytes).as_ref().try_into().expect("SHA-256 has 32 bytes")
}

impl SnapshotName {
    pub fn of(user: &UserName, digest: &str) -> Result<SnapshotName, Invalid> {
        let wrong = |_| Invalid::value("snapshot", digest, "is not a SHA-256 in 64 hexadecimal digits");
        let owner = *sha256(user.as_bytes()).first_chunk().expect("it is longer");
        Ok(SnapshotName { owner, sha256: hex::FromHex::from_hex(digest).map_err(wrong)? })
    }

    pub fn parse(text: &[u8]) -> Option<SnapshotName> {
        let (owner, digest) = str::from_utf8(text).ok()?.split_once('-')?;
        Some(SnapshotName {
            owner: hex::FromHex::from_hex(owner).ok()?,
            sha256: hex::FromHex::from_hex(digest).ok()?,
        })
    }

    pub fn blob(&self) -> Blob {
        let bytes = self.to_string().into_bytes();
        Blob { id: BlobId(sha256(&bytes)), bytes }
    }
}

impl fmt::Display for SnapshotName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", hex::encode(self.owner), hex::encode(self.sha256))
    }
}

/// Where the job's copy of its snapshot lies, below its directory. An array has one copy. The hash keeps a
/// job from running the code that a job of an earlier cluster had under the same id.
pub(super) fn copy_of(lease: &Lease) -> Option<String> {
    let job = lease.job.as_ref()?;
    let (first, hash) = (job.array.map_or(lease.id, |(array, _)| array.first), job.spec.snapshot?);
    Some(format!("{RUNS_DIR}/{first}-{}", hex::encode(&hash.0[..4])))
}

/// `launch` for a job whose snapshot has the blob `name`.
pub fn with_snapshot(mut launch: api::Launch, lease: &Lease, name: &[u8]) -> Option<api::Launch> {
    let too_old =
        api::Program { command: ["/bin/sh", "-c", TOO_OLD].map(Into::into).into(), ..Default::default() };
    launch.snapshot = Some(api::LaunchSnapshot {
        name: SnapshotName::parse(name)?.to_string(),
        directory: copy_of(lease)?,
        program: std::mem::replace(&mut launch.program, too_old.encode_to_vec()),
    });
    Some(launch)
}
