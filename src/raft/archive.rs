//! Keeps a member's history: stores it, prunes it, and fills its gaps from the others.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tonic::Code;

use super::{Lane, Member, blocking, pb};
use crate::config::unix_ms;
use crate::history::{Gap, Loss, Missing, Row};
use crate::model::CHARGES_FORMAT;

const INTERVAL: Duration = Duration::from_secs(1);
/// For each part of a copy.
const PATIENCE: Duration = Duration::from_secs(10);
const PART_BYTES: usize = 32 << 20;

impl Member {
    pub(super) async fn keep_history(&self) -> io::Result<Infallible> {
        loop {
            sleep(INTERVAL).await;
            let (retention, logged) =
                self.replica.peek(|it| (it.ledger.policy().retention, it.ledger.unix_ms()));
            // By the earlier of two clocks, so that one that is wrong deletes nothing.
            let (history, now) = (self.history.clone(), logged.min(unix_ms()));
            blocking(move || {
                history.flush().and_then(|()| history.prune(retention.unwrap_or_default(), now))
            })
            .await?;
        }
    }

    /// A gap is closed once a member without one has been copied, or else all the others.
    pub(super) async fn fill_history(&self) -> Infallible {
        let mut copied = BTreeSet::new();
        loop {
            let history = self.history.clone();
            if let Ok(Some(gap)) = blocking(move || history.gap()).await {
                let others = self.members().voters.into_iter().filter(|&id| self.peers.address(id).is_some());
                let (mut is_whole, mut has_all) = (false, !self.members().voters.is_empty());
                for key in others.map(|id| (gap.index, id)) {
                    if !is_whole && !copied.contains(&key) {
                        let result = self.copy_history(key.1, gap).await;
                        copied.extend(result.map(|_| key));
                        (is_whole, has_all) = (result == Some(true), has_all && result.is_some());
                    }
                }
                if is_whole || has_all {
                    let history = self.history.clone();
                    let has_bills = self.replica.peek(|it| it.ledger.format() >= CHARGES_FORMAT);
                    let missing = Missing {
                        since_unix_ms: gap.since_unix_ms,
                        until_unix_ms: unix_ms(),
                        cause: Loss::NoCopy,
                    };
                    let note = Vec::from_iter((has_bills && !is_whole).then(|| missing.row()));
                    let _tried_again =
                        blocking(move || history.import(&note).and_then(|()| history.close_gap(gap))).await;
                    copied.clear();
                }
            }
            sleep(INTERVAL).await;
        }
    }

    /// Whether coordinator `id` lacked nothing itself, or `None` if it has to be asked again.
    async fn copy_history(&self, id: u64, gap: Gap) -> Option<bool> {
        let mut peer = self.peers.client(id, Lane::Questions)?.max_decoding_message_size(PART_BYTES);
        let call = peer.copy_history(pb::CopyHistoryRequest { since_unix_ms: gap.since_unix_ms });
        let mut parts = match timeout(PATIENCE, call).await.ok()? {
            // A build from before there was a history.
            Err(status) if status.code() == Code::Unimplemented => return Some(false),
            answer => answer.ok()?.into_inner(),
        };
        let mut next = async || timeout(PATIENCE, parts.message()).await.ok()?.ok();
        let first = next().await??;
        if first.applied_index < gap.index {
            return None;
        }
        while let Some(part) = next().await? {
            let (history, rows) = (self.history.clone(), part.rows.iter().map(|row| Row::from_bytes(row)));
            let rows = rows.collect::<io::Result<Vec<_>>>().ok()?;
            blocking(move || history.import(&rows)).await.ok()?;
        }
        Some(first.is_whole)
    }

    /// For another member to copy.
    pub(super) fn send_history(&self, since_unix_ms: u64) -> mpsc::Receiver<tonic::Result<pb::HistoryPart>> {
        let ((parts, receiver), history) = (mpsc::channel(2), self.history.clone());
        let applied_index = history.pushed();
        tokio::task::spawn_blocking(move || {
            let send = |part| parts.blocking_send(Ok(part)).map_err(io::Error::other);
            let all = || {
                send(pb::HistoryPart {
                    rows: Vec::new(),
                    applied_index,
                    is_whole: history.gap()?.is_none(),
                })?;
                history.export(since_unix_ms, |rows| {
                    send(pb::HistoryPart {
                        rows: rows.iter().map(|row| row.to_bytes().into()).collect(),
                        ..Default::default()
                    })
                })
            };
            all().unwrap_or_else(|error| {
                drop(parts.blocking_send(Err(tonic::Status::unavailable(error.to_string()))))
            });
        });
        receiver
    }
}
