//! What each release stored still opens. `tests/fixtures/make` says what is in it.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use super::store::disk::Stored;
use super::*;
use crate::ledger::Remembered;
use crate::model::{LeaseView, Span};
use crate::wire::{self, api};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");

fn unpack(format: u8) -> TempDir {
    let scratch = tempfile::tempdir().unwrap();
    let mut tar = std::process::Command::new("tar");
    tar.args(["--no-same-owner", "-xzf", &format!("{FIXTURES}/format-{format}/data.tar.gz"), "-C"])
        .arg(scratch.path());
    assert!(tar.status().unwrap().success());
    scratch
}

fn identity(dir: &Path) -> toml::Table {
    fs::read_to_string(dir.join("identity")).unwrap().parse().unwrap()
}

/// Applies the entries of the log in `dir` from `next` on, and returns the index after the last.
fn replay(replica: &Replica, dir: &Path, mut next: u64) -> u64 {
    for entry in Stored::read(dir).unwrap().entries {
        if entry.log_id.index < next {
            continue;
        }
        assert_eq!(entry.log_id.index, next, "the log has a gap");
        if let openraft::EntryPayload::Normal(payload) = entry.payload {
            replica.apply(Some(&payload.decode().unwrap()), |_, _| (), |_| ()).unwrap();
        }
        next += 1;
    }
    next
}

/// As a coordinator starts: the snapshot, and then the log.
fn start(dir: &Path) -> Applied {
    let (old, ours) = (identity(dir), tempfile::tempdir().unwrap());
    let log = ours.path().join("copy");
    assert!(std::process::Command::new("cp").arg("-r").arg(dir).arg(&log).status().unwrap().success());
    let data = DataDir::lock(dir, Identity::new(old["cluster_id"].as_str().unwrap(), 1)).unwrap();
    let replica = data.open().unwrap().machine.replica;
    let snapshot = replica.peek(Applied::index);
    assert!(snapshot > 0 && replay(&replica, &log, snapshot + 1) > snapshot + 1);
    replica.applied()
}

#[test]
fn every_format_opens() {
    for format in 1..=FORMAT {
        the_directory_opens_whole_and_is_marked_as_ours(format);
        the_old_log_and_the_old_snapshot_give_one_ledger(format);
        an_old_request_id_still_gets_its_first_answer(format);
    }
}

fn the_directory_opens_whole_and_is_marked_as_ours(format: u8) {
    let scratch = unpack(format);
    let dir = scratch.path().join("after");
    assert_eq!(identity(&dir)["format"].as_integer(), Some(format.into()));
    let ledger = start(&dir).ledger;
    assert_eq!(identity(&dir)["format"].as_integer(), Some(format.max(crate::model::RELEASED_FORMAT).into()));

    ledger.audit().unwrap();
    let policy = ledger.policy();
    assert_eq!((policy.max_grace, policy.users["ada"].max_priority), (Span::secs(3_600), Some(7)));
    assert_eq!(
        (policy.sharing.queues.contains_key("vision"), &policy.devices),
        (format >= 2, &Default::default())
    );
    let listed = fs::read(format!("{FIXTURES}/format-{format}/leases.json")).unwrap();
    let listed: Vec<serde_json::Value> = serde_json::from_slice(&listed).unwrap();
    let count = if format >= 2 { 7 } else { 5 };
    assert_eq!((listed.len(), ledger.leases(0, true).count()), (count, count));
    for (then, lease) in listed.iter().zip(ledger.leases(0, true)) {
        let (lease, queue) = (lease.clone(), ledger.rules().queue_node_of(lease).name.clone());
        let view = LeaseView {
            lease,
            now: ledger.now(),
            reason: None,
            is_simulated: true,
            queue,
            effective_priority: 0,
            open_charge: None,
            unix_ms: ledger.unix_ms(),
            spares: Vec::new(),
            is_cluster_recovering: false,
        };
        let now = wire::lease_to(view).for_reader(&crate::model::Caller::admin());
        let uuids: Vec<_> = now.devices().map(|(_, device)| device.uuid.clone()).collect();
        let devices = then["devices"].as_array().unwrap().iter();
        assert_eq!(devices.map(|device| device["uuid"].as_str().unwrap()).collect::<Vec<_>>(), uuids);
        let fields = serde_json::json!({
            "id": now.id, "user": now.user, "queue": now.queue, "status": now.status().word(),
            "outcome": now.outcome().word(), "token": now.token, "attempt": now.attempt,
        });
        fields
            .as_object()
            .unwrap()
            .iter()
            .for_each(|(field, value)| assert_eq!(&then[field], value, "{field}"));
    }
    assert_eq!(ledger.claimants(ledger.node("sim-1").unwrap()).map(|it| it.id).collect::<Vec<_>>(), [5]);
}

fn the_old_log_and_the_old_snapshot_give_one_ledger(format: u8) {
    let (scratch, replica) = (unpack(format), Replica::default());
    let next = replay(&replica, &scratch.path().join("before"), 0);
    replay(&replica, &scratch.path().join("after"), next);
    let (replayed, loaded) = (replica.applied(), start(&scratch.path().join("after")));
    let image = |applied: &Applied| format!("{:#?}", applied.ledger.image());
    image(&replayed)
        .lines()
        .zip(image(&loaded).lines())
        .for_each(|(replayed, loaded)| assert_eq!(replayed, loaded));
    assert_eq!((replayed.digest(), replayed.last_event), (loaded.digest(), loaded.last_event));
}

fn an_old_request_id_still_gets_its_first_answer(format: u8) {
    let scratch = unpack(format);
    let ledger = start(&scratch.path().join("after")).ledger;
    let key = |id: &str, request, wait| {
        let call = api::AcquireRequest { request: Some(request), wait, request_id: Some(id.into()) };
        wire::ask_from("ada", &call).unwrap().key.unwrap()
    };
    let held = api::Request {
        gpus: Some(2.0),
        priority: 7,
        name: Some("held".into()),
        ttl_ms: Some(86_400_000),
        ..Default::default()
    };
    // The whole key must match, or the retry would be taken for another request under a used id.
    let first = key("first", held, true);
    assert!(matches!(ledger.remembered(&first), Some(Remembered::Lease(3))));
    assert_eq!(ledger.lease(3).unwrap().key, Some(first));
    let refused = key("refused", api::Request { gpus: Some(4.0), ..Default::default() }, false);
    let Some(Remembered::Refused(answer)) = ledger.remembered(&refused) else { panic!("it is forgotten") };
    let as_stored = if format < 6 { "no room for 4 GPUs" } else { "not enough free resources for 4 GPUs" };
    assert_eq!((answer.0, answer.1.message.as_str()), (refused, as_stored));
}

#[test]
fn a_log_in_sled_is_moved_to_the_journal_whole_or_refused_untouched() {
    let open = |dir: &Path| {
        let identity = Identity::new(identity(dir)["cluster_id"].as_str().unwrap(), 1);
        DataDir::lock(dir, identity).unwrap().open().map(drop)
    };
    let log = |dir: &Path| {
        Stored::read(dir).map(|log| (log.head, log.entries.iter().map(convert::entry_to).collect::<Vec<_>>()))
    };
    let scratch = unpack(4);
    let dir = scratch.path().join("after");
    let before = log(&dir).unwrap();
    assert!(dir.join("log").exists() && open(&dir).is_ok() && !dir.join("log").exists());
    assert_eq!(log(&dir).unwrap(), before);

    for (file, text) in [("log/db", ""), ("log/conf", "rubbish, and long enough")] {
        let scratch = unpack(4);
        let dir = scratch.path().join("after");
        fs::write(dir.join(file), text).unwrap();
        let before = tests::contents(&dir);
        assert!(open(&dir).unwrap_err().to_string().contains("is damaged"));
        assert!(tests::contents(&dir) == before, "{file}");
    }
}
