//! Makes the first coordinator of a new cluster from a backup.

use std::io;
use std::path::Path;
use std::time::Duration;

use futures_util::future::join_all;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use super::{Contents, Header, Identities};
use crate::config::tls;
use crate::history::{History, rows_of};
use crate::ledger::{Effects, Ledger, counter_floor};
use crate::model::{AuditEntry, CHARGES_FORMAT, Caller, Refusal, SecretHash, Span, limits};
use crate::raft::DataDir;

const PATIENCE: Duration = Duration::from_secs(2);
/// The new cluster's ids start after the next multiple of this, clear of any that the old one gave since.
const IDS_SKIPPED: u64 = 100;

/// The address of a member of the backup's cluster at which a quorum answers: the old one, whoever
/// leads it by now, or one that was restored before.
pub async fn find_quorum(header: &Header) -> Option<String> {
    let ask = async |address: &String| {
        let mut health = HealthClient::new(tls::user_endpoint(address, &header.ca).ok()?.connect_lazy());
        let answer =
            tokio::time::timeout(PATIENCE, health.check(HealthCheckRequest::default())).await.ok()?.ok()?;
        (answer.get_ref().status() == ServingStatus::Serving).then(|| address.clone())
    };
    join_all(header.members.values().map(ask)).await.into_iter().flatten().next()
}

/// The new coordinator's id, and its ledger.
pub fn revived(
    contents: &Contents,
    unix_ms: u64,
    wait: Span,
    admin: SecretHash,
) -> Result<(u64, Ledger), Refusal> {
    let mut ledger = contents.applied.ledger.clone();
    let highest = contents.header.members.keys().fold(ledger.last_coordinator(), |most, &id| most.max(id));
    let id = (highest / IDS_SKIPPED + 1) * IDS_SKIPPED + 1;
    ledger.revive(unix_ms, wait, id, admin).map(|()| (id, ledger))
}

/// Gives the blank `data` of the coordinator at `address` its `ledger`, and the history in `file`.
pub fn fill(
    data: &DataDir,
    address: &str,
    ledger: Ledger,
    file: &Path,
    identities: &Identities,
) -> io::Result<()> {
    let history: History = data.revive(address, ledger.clone(), counter_floor(ledger.generation()))?;
    let mut rows = Vec::new();
    let contents = super::read(file, identities, |row| {
        rows.push(row);
        if rows.len() < 10 * limits::PAGE_ITEMS { Ok(()) } else { history.import(&std::mem::take(&mut rows)) }
    })?;
    let detail = format!("from entry {} of cluster {}", contents.applied.index(), contents.header.cluster_id);
    let audit_entry = AuditEntry::new(&Caller::admin(), "cluster restore", &detail);
    let has_records = contents.applied.ledger.format() >= CHARGES_FORMAT;
    let backed_up = Some(if has_records { contents.header.unix_ms } else { 0 });
    let effects =
        Effects { audit_entries: vec![audit_entry], lost_since_unix_ms: backed_up, ..Effects::default() };
    rows.extend(rows_of(&ledger, &effects, 0));
    history.import(&rows)?;
    history.gap()?.map_or(Ok(()), |gap| history.close_gap(gap))
}
