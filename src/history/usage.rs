//! The rows that bills are made of: records of use, and notes on where records are missing.
//!
//! They are apart from the rows of ended jobs, which go after months, and which a client's lease never has.

use std::collections::BTreeMap;
use std::io;

use minicbor::{Decode, Encode};

use super::{CLOCK_MARGIN, History, Kind, Query, Row, Tag};
use crate::ledger::{Effects, Ledger};
use crate::model::{GpuTime, Ppm, Span, UsageRecord, UserName};

/// Rows with less than a GPU-minute have a limit of their own. So nobody can erase their real use with a
/// flood of leases that cost nothing.
const BRIEF: GpuTime = GpuTime(60_000);
const ROWS_PER_READ: usize = 5_000;

/// A state of the ledger: its generation, which a restore raises, and the index of a log entry.
pub type Position = (u64, u64);

/// What one log entry has recorded for one user.
#[derive(Encode, Decode)]
pub(super) struct Entry {
    #[n(0)]
    position: Position,
    #[n(1)]
    pub records: Vec<UsageRecord>,
}

/// A time for which records may be missing.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Missing {
    #[n(0)]
    pub since_unix_ms: u64,
    #[n(1)]
    pub until_unix_ms: u64,
    #[n(2)]
    pub cause: Loss,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum Loss {
    /// The cluster ran a version that kept no records.
    #[n(0)]
    BeforeUpgrade,
    /// A coordinator lacked them, and no other had them all.
    #[n(1)]
    NoCopy,
    /// The cluster went back to a backup, or to an old copy of its data.
    #[n(2)]
    Restored,
    /// This user had more rows than are kept.
    #[n(3)]
    OverLimit(#[n(0)] UserName),
}

fn encoded(body: &impl Encode<()>) -> Vec<u8> {
    minicbor::to_vec(body).expect("a Vec takes any write")
}

impl Missing {
    pub fn row(&self) -> Row {
        let cause = encoded(&self.cause);
        Row {
            kind: Kind::Missing,
            key: (self.until_unix_ms, crc32fast::hash(&cause).into()),
            tags: match &self.cause {
                Loss::OverLimit(user) => vec![Tag::OverLimit(user).into()],
                _ => Vec::new(),
            },
            body: encoded(self),
        }
    }
}

impl Row {
    pub(super) fn decode<T: for<'a> Decode<'a, ()>>(&self) -> io::Result<T> {
        minicbor::decode(&self.body)
            .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error.to_string()))
    }

    /// Whether it records use that the ledger at `position` still has as running.
    pub fn is_usage_after(&self, position: Position) -> bool {
        self.kind == Kind::Usage && self.decode::<Entry>().is_ok_and(|entry| entry.position > position)
    }
}

/// Of the entry at `index`, which has just been applied to `ledger`.
pub(super) fn rows_of(ledger: &Ledger, effects: &Effects, index: u64) -> Vec<Row> {
    let unix_ms = ledger.unix_ms();
    // Leases that were granted together and released together make one record.
    let mut merged = BTreeMap::<UsageRecord, u64>::new();
    for record in &effects.usage {
        *merged.entry(UsageRecord { gpus: Ppm(0), ..record.clone() }).or_default() += record.gpus.0;
    }
    let records: Vec<_> =
        merged.into_iter().map(|(record, gpus)| UsageRecord { gpus: Ppm(gpus), ..record }).collect();
    let of_users = records.chunk_by(|one, next| one.user == next.user).flat_map(|own| own.chunks(256));
    let rows = of_users.zip(index << 16..).map(|(records, place)| {
        let is_brief = records.iter().all(|record| GpuTime::of(record.gpus, record.span) < BRIEF);
        let is_long = records.iter().any(|record| record.began_unix_ms + CLOCK_MARGIN.as_millis() < unix_ms);
        let payer = Tag::Payer { user: &records[0].user, is_brief };
        Row {
            kind: Kind::Usage,
            key: (unix_ms, place),
            tags: [payer].into_iter().chain(is_long.then_some(Tag::Long)).map(Into::into).collect(),
            body: encoded(&Entry { position: (ledger.generation(), index), records: records.to_vec() }),
        }
    });
    let missing = |since_unix_ms, cause| Missing { since_unix_ms, until_unix_ms: unix_ms, cause }.row();
    rows.chain(effects.has_unrecorded_past.then(|| missing(0, Loss::BeforeUpgrade)))
        .chain(effects.lost_since_unix_ms.map(|since| missing(since, Loss::Restored)))
        .collect()
}

impl History {
    fn each_row(&self, mut query: Query, mut take: impl FnMut(Row) -> io::Result<()>) -> io::Result<()> {
        loop {
            let (rows, next) = self.with(|store| store.find(&query))?;
            rows.into_iter().try_for_each(&mut take)?;
            let Some(next) = next else { return Ok(()) };
            query.before = next;
        }
    }

    /// Gives `take` every record up to `position` that overlaps the range, and some that do not. Returns the
    /// times in the range for which records may be missing.
    pub fn each_usage_record(
        &self,
        (since_unix_ms, until_unix_ms): (u64, u64),
        position: Position,
        mut take: impl FnMut(&UsageRecord),
    ) -> io::Result<Vec<Missing>> {
        self.flush()?;
        let query = |kind, tag: Option<Tag>, since_unix_ms, until| Query {
            kind,
            tags: tag.into_iter().map(Into::into).collect(),
            since_unix_ms,
            before: (until, 0),
            most: ROWS_PER_READ,
        };
        // A row is dated at the end of its records. Of the rows well after the range, only long ones reach into it.
        let margin = Span::as_millis(CLOCK_MARGIN);
        let well_after = until_unix_ms.saturating_add(margin);
        let near = query(Kind::Usage, None, since_unix_ms.saturating_sub(margin), well_after);
        for query in [near, query(Kind::Usage, Some(Tag::Long), well_after, u64::MAX)] {
            self.each_row(query, |row| {
                let entry: Entry = row.decode()?;
                entry.records.iter().filter(|_| entry.position <= position).for_each(&mut take);
                Ok(())
            })?;
        }
        // Read last, so that it covers the rows that were deleted meanwhile.
        let mut missing = Vec::new();
        self.each_row(query(Kind::Missing, None, since_unix_ms, u64::MAX), |row| {
            missing.push(row.decode::<Missing>()?);
            Ok(())
        })?;
        missing.retain(|missing| missing.since_unix_ms < until_unix_ms);
        Ok(missing)
    }
}
