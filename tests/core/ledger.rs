//! The ledger refuses what is unsafe, whatever a leader proposes, and changes nothing then.

use gpulease::leader::Call;
use gpulease::ledger::{Effects, Ledger, Violation};
use gpulease::model::{
    Batch, Claim, Command, GpuNeed, LeaseId, Mib, Ppm, Proposal, Request, RequestKey, Resources, Shape,
    Slice, Span, Time,
};

use crate::cluster::{Cluster, FOUNDER, acquire, import, lease_in, node, request};

const KEY: RequestKey = RequestKey { id: (1, 1), fingerprint: 1 };
const GRACE_ENDS: Time = Time(Span::secs(30).0);

fn gpu_of(name: &str) -> Slice {
    let node = node(name, &["T4"]);
    Resources::of(&node).fit(&node, &request(1, 0).shape).unwrap()
}

fn submit(request: Request, key: Option<RequestKey>) -> Command {
    Command::Submit { user: "ada".into(), request, key }
}

fn grant(lease: LeaseId, nodes: &[&str]) -> Command {
    Command::grant(lease, nodes.iter().map(|name| gpu_of(name)).collect())
}

fn claim(lease: LeaseId, node: &str, due: Time, victims: &[LeaseId], displaced: &[LeaseId]) -> Command {
    let claim =
        Claim { slices: vec![gpu_of(node)], due, is_backfill_reservation: false, bound: None, kept: None };
    Command::Claim { lease, claim, victims: victims.into(), displaced: displaced.into(), right: None }
}

/// Three nodes of one GPU. Lease 1 runs on `held`; 2 has claimed `claimed`; `idle` is idle.
/// Leases 3 (as weak as 1 and 2), 4 (stronger) and 5 (for two nodes) wait, and 6 has ended.
fn busy() -> Ledger {
    let mut ledger = Ledger::default();
    ledger.apply(&Proposal::Open { founder: FOUNDER, unix_ms: 0 }, &mut Effects::default()).unwrap();
    let gang = Request { shape: Shape { nodes: 2, ..request(1, 1).shape }, ..request(1, 1) };
    let commands = [
        Command::PutNodes(["held", "claimed", "idle"].map(|name| node(name, &["T4"])).into()),
        submit(request(1, 1), Some(KEY)),
        submit(request(1, 1), None),
        submit(request(1, 1), None),
        submit(request(1, 2), None),
        submit(gang, None),
        submit(request(1, 1), None),
        grant(1, &["held"]),
        claim(2, "claimed", GRACE_ENDS, &[], &[]),
        Command::Release(6),
    ];
    commands.iter().for_each(|command| ledger.execute(command, &mut Effects::default()).unwrap());
    ledger
}

fn batch(ledger: &Ledger, commands: Vec<Command>) -> Batch {
    Batch { commands, ..ledger.clone().begin_batch(Span::secs(1), 0) }
}

#[test]
fn an_unsafe_command_changes_nothing() {
    let altered = |alter: fn(&mut Slice)| {
        let mut slice = gpu_of("idle");
        alter(&mut slice);
        Command::grant(3, vec![slice])
    };
    let asking =
        |gpus| submit(Request { shape: Shape { gpus, ..request(1, 0).shape }, ..request(1, 0) }, None);
    let mut empty_gpu = node("new", &["T4"]);
    empty_gpu.gpus[0].kind.memory = Mib(0);
    let cases = [
        (grant(3, &["held"]), "does not fit"),
        (grant(3, &["claimed"]), "does not fit"),
        (grant(5, &["idle", "held"]), "does not fit"),
        (grant(5, &["idle", "idle"]), "one slice on each"),
        (grant(5, &["idle"]), "one slice on each"),
        (grant(3, &[]), "one slice on each"),
        (grant(3, &["nowhere"]), "unknown node"),
        (grant(1, &["idle"]), "is not queued"),
        (grant(6, &["idle"]), "is not live"),
        (altered(|slice| slice.gpus[0].units /= 2), "something else"),
        (altered(|slice| slice.gpus[0].uuid = "held-0".into()), "something else"),
        (altered(|slice| slice.cpus.0 = 1), "something else"),
        (claim(3, "held", GRACE_ENDS, &[1], &[]), "does not have a lower priority"),
        (claim(3, "claimed", GRACE_ENDS, &[], &[2]), "does not have a lower priority"),
        (claim(4, "held", Time(GRACE_ENDS.0 - 1), &[1], &[]), "does not fit"),
        (claim(4, "claimed", GRACE_ENDS, &[1], &[]), "does not fit"),
        (claim(4, "held", GRACE_ENDS, &[1, 1], &[]), "nothing to give up"),
        (claim(4, "held", GRACE_ENDS, &[1, 3], &[]), "nothing to give up"),
        (claim(4, "held", GRACE_ENDS, &[1], &[3]), "nothing to give up"),
        (claim(2, "idle", GRACE_ENDS, &[], &[]), "without a claim"),
        (Command::Timeout(1), "not past a deadline"),
        (Command::Renew(6), "is not live"),
        (Command::Release(6), "is not live"),
        (Command::Cancel { lease: 3, by: "admin".into() }, "is not running"),
        (submit(request(1, 1), Some(KEY)), "already has an answer"),
        (asking(GpuNeed::Fraction(Ppm(u64::MAX))), "out of range"),
        (asking(GpuNeed::Memory(Mib(u64::MAX))), "out of range"),
        (Command::PutNodes(vec![node("new", &["T4"]), node("held", &[])]), "has leases"),
        (Command::PutNodes(vec![node("claimed", &[])]), "has leases"),
        (Command::PutNodes(vec![empty_gpu]), "out of range"),
        (Command::Revoke(FOUNDER), "last admin token"),
    ];
    for (command, expected) in cases {
        let (mut ledger, mut effects) = (busy(), Effects::default());
        let violation = ledger.execute(&command, &mut effects).expect_err(expected).to_string();
        assert!(violation.contains(expected), "{command:?} gave {violation:?}, not {expected:?}");
        assert!(ledger == busy() && effects.events.is_empty(), "{command:?} left a trace");
    }
}

#[test]
fn the_safe_forms_of_those_commands_are_applied() {
    for command in [
        grant(3, &["idle"]),
        claim(4, "held", GRACE_ENDS, &[1], &[]),
        claim(4, "claimed", GRACE_ENDS, &[], &[2]),
    ] {
        assert_eq!(busy().execute(&command, &mut Effects::default()), Ok(()));
    }
}

#[test]
fn a_batch_out_of_its_turn_is_refused_whole() {
    let next = batch(&busy(), vec![Command::Release(1)]);
    let (epoch, sequence) = (next.epoch, next.sequence);
    for (epoch, sequence) in
        [(epoch - 1, sequence), (epoch + 1, sequence), (epoch, sequence - 1), (epoch, sequence + 1)]
    {
        let (mut ledger, stale) = (busy(), Proposal::Batch(Batch { epoch, sequence, ..next.clone() }));
        assert_eq!(ledger.apply(&stale, &mut Effects::default()), Err(Violation::StaleBatch));
        assert_eq!(ledger, busy());
    }
    assert_eq!(busy().apply(&Proposal::Batch(next), &mut Effects::default()), Ok(epoch));
}

#[test]
fn an_unsafe_command_ends_its_batch_and_its_epoch() {
    let mut ledger = busy();
    let bad = batch(&ledger, vec![grant(3, &["held"]), Command::Release(1)]);
    let following = Batch { sequence: bad.sequence + 1, commands: vec![Command::Release(1)], ..bad.clone() };
    assert!(ledger.apply(&Proposal::Batch(bad), &mut Effects::default()).is_err());
    assert_eq!(
        ledger.apply(&Proposal::Batch(following), &mut Effects::default()),
        Err(Violation::StaleBatch)
    );
    assert!(ledger.lease(1).unwrap().is_running());
}

#[test]
fn nobody_may_rely_on_a_lease_from_a_backup_until_the_cluster_has_recovered() {
    let mut cluster = Cluster::new();
    cluster.call("admin", import(vec![node("n", &["T4"])])).unwrap();
    let granted = lease_in(cluster.call("ada", acquire(request(1, 0))));
    assert!(granted.rely_for() > Some(Span(0)));

    let (wait, in_2027) = (Span::secs(10), 1_800_000_000_000);
    cluster.replica.revive(in_2027, wait, 101, gpulease::model::SecretHash([9; 32])).unwrap();
    cluster.replace_leader(Span(0));
    let renew = |cluster: &mut Cluster| {
        lease_in(cluster.call("ada", Call::Renew { lease: granted.lease.id, token: None })).rely_for()
    };
    assert_eq!(renew(&mut cluster), Some(Span(0)));
    cluster.advance_to(cluster.now + wait + Span::secs(1));
    assert_eq!(renew(&mut cluster), granted.rely_for());
}
