//! The digest that a member gives of its ledger. Hashing takes as long as the ledger is large.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Mutex;

use super::{Applied, Replica};

/// Less than a caller waits before it takes the member for unreachable.
const PATIENCE: Duration = Duration::from_secs(1);

/// The last applied index that was hashed, its digest, and until when no other is. The lock keeps
/// hashing to one thread.
#[derive(Default)]
pub struct Digests(Arc<Mutex<Option<(u64, String, Instant)>>>);

impl Digests {
    /// A recent applied index, and its digest. That is empty if it is not ready in time.
    pub async fn of(&self, replica: &Replica) -> (u64, String) {
        let hashed = tokio::time::timeout(PATIENCE, self.hash(replica)).await;
        hashed.ok().flatten().unwrap_or_else(|| (replica.peek(Applied::index), String::new()))
    }

    async fn hash(&self, replica: &Replica) -> Option<(u64, String)> {
        let mut cached = self.0.clone().lock_owned().await;
        let applied = replica.applied();
        if let Some((index, digest, until)) = cached.clone()
            && (index == applied.index() || Instant::now() < until)
        {
            return Some((index, digest));
        }
        let hash = move || {
            let (began, digest) = (Instant::now(), applied.digest());
            // So that a script that asks without a pause takes a tenth of a core.
            *cached = Some((applied.index(), digest.clone(), began + 10 * began.elapsed()));
            (applied.index(), digest)
        };
        tokio::task::spawn_blocking(hash).await.ok()
    }
}
