//! Removes the commands, scripts and environments of ended jobs from the disk, also on a quiet cluster.
//!
//! They leave the ledger when their job can no longer be requeued. They stay in the last snapshot and in the journal until
//! a later snapshot is taken and the log is purged past that point, which replaces the journal's file.

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use tokio::time::sleep;

use super::Member;

const LOOK: Duration = Duration::from_millis(200);

impl Member {
    /// A job's end is noted within a third of `bound`, and purged a third later, when followers have had the
    /// time to copy it from the log. The last third is for the snapshot.
    pub(super) async fn keep_scrubbing(&self, bound: Duration) -> Infallible {
        loop {
            let index = self.scrub_through.load(Relaxed);
            sleep(bound / 3).await;
            if index == 0 || self.log.purged_index() >= Some(index) {
                continue;
            }
            // A request is dropped while another snapshot is being taken.
            while self.raft.metrics().borrow_watched().snapshot.is_none_or(|last| last.index < index) {
                let _stopped = self.raft.trigger().snapshot().await;
                sleep(LOOK).await;
            }
            let _stopped = self.raft.trigger().purge_log(index).await;
        }
    }
}
