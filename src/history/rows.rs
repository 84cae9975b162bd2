//! What the history keeps of a log entry. The `#[n(..)]` tags are a format, on disk and in backups.

use std::collections::BTreeSet;
use std::io;

use minicbor::{Decode, Encode};
use prost::Message;

use crate::ledger::{Effects, Ledger};
use crate::model::{BENCH_PREFIX, Caller, Lease, LeaseId};
use crate::schedule::view;
use crate::wire::{self, api};

const PAYER: &str = "p";

#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
#[cbor(index_only)]
pub enum Kind {
    /// Its body is an `api::Lease`.
    #[n(0)]
    Job,
    /// Its body is an `api::AuditEntry`.
    #[n(1)]
    AuditEntry,
    /// Its body has records of use: see `usage.rs`. This kind and the next are made only from format 6 on.
    #[n(2)]
    Usage,
    /// Its body is a [`super::Missing`].
    #[n(3)]
    Missing,
}

impl Kind {
    pub const ALL: [Kind; 4] = [Kind::Job, Kind::AuditEntry, Kind::Usage, Kind::Missing];

    /// What the tag starts with that names the user whose row it is.
    pub(super) fn user_prefix(self) -> String {
        match self {
            Kind::Job => Tag::Owner("").into(),
            Kind::AuditEntry => Tag::Doer("").into(),
            Kind::Usage => PAYER.into(),
            Kind::Missing => Tag::OverLimit("").into(),
        }
    }
}

/// Unix milliseconds, and a job's id or a deed's place in the log.
pub type Key = (u64, u64);

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Row {
    #[n(0)]
    pub kind: Kind,
    #[n(1)]
    pub key: Key,
    /// What it can be found by.
    #[n(2)]
    pub tags: Vec<String>,
    #[cbor(n(3), with = "minicbor::bytes")]
    pub body: Vec<u8>,
}

pub enum Tag<'a> {
    Job(LeaseId),
    Array(LeaseId),
    Owner(&'a str),
    Queue(&'a str),
    Doer(&'a str),
    Payer {
        user: &'a str,
        is_brief: bool,
    },
    /// The row has use that began over a day before the row's date.
    Long,
    OverLimit(&'a str),
}

impl From<Tag<'_>> for String {
    fn from(tag: Tag<'_>) -> String {
        match tag {
            Tag::Job(id) => format!("j{id}"),
            Tag::Array(id) => format!("a{id}"),
            Tag::Owner(user) => format!("u{user}"),
            Tag::Queue(queue) => format!("q{queue}"),
            Tag::Doer(user) => format!("d{user}"),
            Tag::Payer { user, is_brief } => format!("{PAYER}{}{user}", u8::from(is_brief)),
            Tag::Long => "l".into(),
            Tag::OverLimit(user) => format!("o{user}"),
        }
    }
}

impl Row {
    /// The tag of the user against whose limit it counts.
    pub(super) fn user_tag(&self) -> Option<&str> {
        let prefix = self.kind.user_prefix();
        self.tags.iter().map(String::as_str).find(|tag| tag.starts_with(&prefix))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        minicbor::to_vec(self).expect("a Vec takes any write")
    }

    pub fn from_bytes(bytes: &[u8]) -> io::Result<Row> {
        minicbor::decode(bytes).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error.to_string()))
    }
}

fn is_of_a_benchmark(lease: &Lease) -> bool {
    lease.job.as_ref().is_some_and(|job| job.spec.is_by_admin)
        && lease.request.shape.run_as.as_ref().is_some_and(|account| account.starts_with(BENCH_PREFIX))
}

/// Of the entry at `index`, which has just been applied to `ledger`.
pub fn rows_of(ledger: &Ledger, effects: &Effects, index: u64) -> Vec<Row> {
    let unix_ms = ledger.unix_ms();
    let ended = effects.leases.iter().map(|(_, lease)| lease).filter(|lease| lease.outcome().is_some());
    // A benchmark's million jobs would push the real ones out.
    let jobs = ended.filter(|lease| !is_of_a_benchmark(lease)).filter_map(|lease| {
        let array = lease.job.as_ref()?.array.map(|(array, _)| Tag::Array(array.first));
        let charged = lease.job.iter().flat_map(|job| job.charges.iter().flatten()).flat_map(|it| &it.queues);
        let queues: BTreeSet<_> = ledger.rules().queue_node_of(lease).path.iter().chain(charged).collect();
        let queues = queues.into_iter().map(|queue| Tag::Queue(queue));
        let tags = [Tag::Job(lease.id), Tag::Owner(&lease.user)].into_iter().chain(array).chain(queues);
        let whole = wire::lease_to(view(ledger, lease)).for_reader(&Caller::coordinator());
        let body = api::Lease { ended_unix_ms: Some(unix_ms), ..whole }.encode_to_vec();
        Some(Row { kind: Kind::Job, key: (unix_ms, lease.id), tags: tags.map(Into::into).collect(), body })
    });
    let audit_entries = effects.audit_entries.iter().zip(index << 16..).map(|(audit_entry, place)| Row {
        kind: Kind::AuditEntry,
        key: (unix_ms, place),
        tags: vec![Tag::Doer(&audit_entry.by.user).into()],
        body: wire::audit_entry_to(audit_entry, unix_ms).encode_to_vec(),
    });
    jobs.chain(audit_entries).chain(super::usage::rows_of(ledger, effects, index)).collect()
}
