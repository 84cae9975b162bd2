//! The dashboard's search among live jobs and the history, with an array as one row.
//!
//! Live jobs come first, the newest first, and then the history, the latest to end first. An array stands where its
//! first matching member does. A page looks at a bounded number of jobs, so it may be short and not be the last.

mod filter;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use filter::{Facts, Filter};
use prost::Message;
use tonic::{Result, Status};

use super::pages;
use crate::history::{History, Key, Kind, Query, Tag};
use crate::ledger::Ledger;
use crate::model::{Caller, Invalid, Lease, LeaseId, Leases, limits};
use crate::schedule::view;
use crate::server::Coordinator;
use crate::wire::{self, LeaseMessage, api};

/// The work of one page, in leases of the ledger. A row of the history counts as several.
const WORK: usize = 200_000;
const WORK_PER_ROW: usize = 10;
const FIRST_KEY: Key = (u64::MAX, 0);

/// Where a page starts.
#[derive(Clone, Copy)]
enum Cursor {
    /// With the live jobs below this id.
    Live(LeaseId),
    /// With the rows of the history below this key.
    Ended(Key),
    /// With the members of one array from this id on.
    Member(LeaseId),
}

impl Cursor {
    fn parse(token: &str) -> Option<Cursor> {
        match token.split('-').collect::<Vec<_>>()[..] {
            ["live", id] => id.parse().ok().map(Cursor::Live),
            ["ended", unix_ms, id] => unix_ms.parse().ok().zip(id.parse().ok()).map(Cursor::Ended),
            ["member", id] => id.parse().ok().map(Cursor::Member),
            _ => None,
        }
    }

    fn token(self) -> String {
        match self {
            Cursor::Live(id) => format!("live-{id}"),
            Cursor::Ended((unix_ms, id)) => format!("ended-{unix_ms}-{id}"),
            Cursor::Member(id) => format!("member-{id}"),
        }
    }
}

/// A job as the ledger has it, or as the history does.
#[derive(Clone)]
enum Found {
    Lease(Arc<Lease>),
    Row(Box<api::Lease>),
}

impl Found {
    fn facts(&self, ledger: &Ledger) -> Facts<'_> {
        match self {
            Found::Lease(lease) => Facts::of_lease(ledger, lease),
            Found::Row(row) => Facts::of_row(row),
        }
    }

    fn array(&self) -> Option<Leases> {
        match self {
            Found::Lease(lease) => Some(lease.job.as_ref()?.array?.0),
            Found::Row(row) => {
                let job = row.job.as_ref()?;
                Some(Leases { first: job.array?, count: job.array_size() })
            }
        }
    }
}

type Rows = Vec<(Key, Found)>;

struct Search<'a> {
    ledger: &'a Ledger,
    history: &'a History,
    reader: &'a Caller,
    filter: Filter,
    size: usize,
    work: usize,
    bytes: usize,
    answer: api::SearchJobsResponse,
}

impl Coordinator {
    pub(crate) async fn find_jobs(
        &self,
        ledger: Ledger,
        reader: Caller,
        call: api::SearchJobsRequest,
    ) -> Result<api::SearchJobsResponse> {
        let history = self.member.history.clone();
        let work = tokio::task::spawn_blocking(move || search(&ledger, &history, &reader, &call));
        let mut answer = work.await.map_err(|_| Status::unavailable("the coordinator is stopping"))??;
        let leases = answer.rows.iter_mut().flat_map(|row| &mut row.lease);
        leases.for_each(|lease| self.telemetry.add_to_lease(lease));
        Ok(answer)
    }
}

fn search(
    ledger: &Ledger,
    history: &History,
    reader: &Caller,
    call: &api::SearchJobsRequest,
) -> Result<api::SearchJobsResponse> {
    let page = call.page.clone().unwrap_or_default();
    let (filter, size) = (Filter::new(call)?, pages::size(&page)?);
    let foreign = || -> Invalid { pages::foreign(&page.token) };
    let start = match page.token.as_str() {
        "" if filter.array.is_some() => Cursor::Member(0),
        "" => Cursor::Live(LeaseId::MAX),
        token => Cursor::parse(token).ok_or_else(foreign)?,
    };
    let answer = api::SearchJobsResponse {
        is_partial: history.gap().map_err(unreadable)?.is_some(),
        ..Default::default()
    };
    let mut search = Search { ledger, history, reader, filter, size, work: 0, bytes: 0, answer };
    let next = match (start, search.filter.array) {
        (Cursor::Member(from), Some(array)) => search.list_members(array, from)?,
        (Cursor::Live(below), None) => match search.list_live(below)? {
            None => search.list_ended(FIRST_KEY)?,
            next => next,
        },
        (Cursor::Ended(below), None) => search.list_ended(below)?,
        _ => return Err(foreign().into()),
    };
    Ok(api::SearchJobsResponse { next_page: next.map(Cursor::token).unwrap_or_default(), ..search.answer })
}

fn unreadable(error: impl ToString) -> Status {
    Status::unavailable(error.to_string())
}

impl Search<'_> {
    fn is_full(&self) -> bool {
        self.answer.rows.len() >= self.size || self.bytes >= limits::PAGE_BYTES
    }

    fn admits(&self, job: &Found) -> bool {
        self.filter.admits(self.ledger, &job.facts(self.ledger))
    }

    /// The job's array, if that is to be one row.
    fn joined_array(&self, job: &Found) -> Option<Leases> {
        job.array().filter(|array| !self.filter.named_arrays().any(|named| named == array.first))
    }

    fn push(&mut self, job: &Found, array: Option<api::ArraySummary>) {
        let row = api::JobRow { lease: Some(self.message(job)), array };
        self.bytes += row.encoded_len();
        self.answer.rows.push(row);
    }

    fn message(&self, job: &Found) -> api::Lease {
        let message = match job {
            Found::Lease(lease) => wire::lease_to(view(self.ledger, lease)),
            Found::Row(row) => LeaseMessage::of_ended((**row).clone()),
        };
        message.for_reader(self.reader)
    }

    fn read_history(&mut self, tags: Vec<String>, before: Key, most: usize) -> Result<(Rows, Option<Key>)> {
        let query = Query { kind: Kind::Job, tags, since_unix_ms: 0, before, most };
        let (rows, next) = self.history.find(&query).map_err(unreadable)?;
        // A short page that is not the last has passed over many rows.
        let is_short = rows.len() < most && next.is_some();
        self.work += WORK_PER_ROW * if is_short { limits::PAGE_ITEMS } else { rows.len() };
        let decoded = rows.iter().map(|row| {
            let job = api::Lease::decode(row.body.as_slice()).map_err(unreadable)?;
            Ok((row.key, Found::Row(Box::new(job))))
        });
        Ok((decoded.collect::<Result<_>>()?, next))
    }

    /// In the order of their ids. The history has those that the ledger has forgotten.
    fn members(&mut self, first: LeaseId) -> Result<Vec<Found>> {
        let known = self
            .ledger
            .leases(first.saturating_sub(1), true)
            .map(|lease| (lease.id, Found::Lease(lease.clone())));
        let mut members: BTreeMap<_, _> =
            known.take_while(|(_, job)| job.array().is_some_and(|array| array.first == first)).collect();
        self.work += members.len();
        let size =
            members.values().next().and_then(Found::array).map_or(usize::MAX, |array| array.count as usize);
        let mut before = Some(FIRST_KEY);
        // Members that were requeued have several rows, so the rows of one array need a bound of their own.
        let most_work = self.work + WORK;
        while let Some(key) = before.filter(|_| members.len() < size && self.work < most_work) {
            let (rows, next) = self.read_history(vec![Tag::Array(first).into()], key, limits::PAGE_ITEMS)?;
            // The latest row of a job comes first, and counts.
            rows.into_iter().for_each(|((_, id), job)| _ = members.entry(id).or_insert(job));
            before = next;
        }
        Ok(members.into_values().collect())
    }

    fn summary(&self, array: Leases, members: &[Found]) -> api::ArraySummary {
        let mut states = BTreeMap::new();
        let mut summary = api::ArraySummary { id: array.first, size: array.count, ..Default::default() };
        for job in members.iter().map(|job| job.facts(self.ledger)) {
            *states.entry((job.status, job.outcome)).or_default() += 1;
            summary.matching += u32::from(self.filter.admits(self.ledger, &job));
            summary.last_ended_unix_ms = summary.last_ended_unix_ms.max(job.ended_unix_ms);
        }
        let word =
            |(status, outcome): (api::LeaseStatus, api::Outcome)| outcome.word().unwrap_or(status.word());
        summary.counts = states.into_iter().map(|(state, jobs)| (word(state), jobs)).collect();
        summary
    }

    /// An array of which only one member matches is shown as that member.
    fn push_array(&mut self, job: &Found, array: Leases, members: &[Found]) {
        let summary = self.summary(array, members);
        let is_joined = summary.matching > 1;
        self.push(job, is_joined.then_some(summary));
    }

    fn list_members(&mut self, first: LeaseId, from: LeaseId) -> Result<Option<Cursor>> {
        let members = self.members(first)?;
        if let Some((job, array)) = members.first().and_then(|job| Some((job, job.array()?))) {
            let (lease, array) = (Some(self.message(job)), Some(self.summary(array, &members)));
            self.answer.array = Some(api::JobRow { lease, array });
        }
        for job in &members {
            let id = job.facts(self.ledger).id;
            if id >= from && self.admits(job) {
                if self.is_full() {
                    return Ok(Some(Cursor::Member(id)));
                }
                self.push(job, None);
            }
        }
        Ok(None)
    }

    /// Returns where to go on, unless no live job is left.
    fn list_live(&mut self, mut below: LeaseId) -> Result<Option<Cursor>> {
        let ledger = self.ledger;
        let mut newest_first = ledger.live_below(below);
        while let Some(lease) = newest_first.next().filter(|_| self.filter.wants_live()) {
            self.work += 1;
            let is_wanted = self.filter.admits(ledger, &Facts::of_lease(ledger, lease));
            if self.work > WORK || (is_wanted && self.is_full()) {
                return Ok(Some(Cursor::Live(below)));
            }
            below = lease.id;
            if !is_wanted {
                continue;
            }
            let job = Found::Lease(lease.clone());
            match self.joined_array(&job) {
                None => self.push(&job, None),
                Some(array) => {
                    let members = self.members(array.first)?;
                    // The first match that waits has the reason that holds up the others.
                    let is_first = |member: &&Found| {
                        member.facts(ledger).status == api::LeaseStatus::Queued && self.admits(member)
                    };
                    let first = members.iter().find(is_first).unwrap_or(&job).clone();
                    self.push_array(&first, array, &members);
                    below = array.first;
                    newest_first = ledger.live_below(below);
                }
            }
        }
        Ok(None)
    }

    /// Returns where to go on, unless that was all.
    fn list_ended(&mut self, start: Key) -> Result<Option<Cursor>> {
        let tags =
            [self.filter.user.as_deref().map(Tag::Owner), self.filter.queue.as_deref().map(Tag::Queue)];
        let tags: Vec<String> = tags.into_iter().flatten().map(Into::into).collect();
        let mut seen_arrays = BTreeSet::new();
        let mut before = Some(start).filter(|_| self.filter.wants_ended());
        let mut most = self.size + 1;
        while let Some(mut below) = before {
            if self.work > WORK {
                return Ok(Some(Cursor::Ended(below)));
            }
            let (rows, next) = self.read_history(tags.clone(), below, most)?;
            for (key, job) in rows {
                let array = self.joined_array(&job);
                let is_new = array.is_none_or(|array| !seen_arrays.contains(&array.first));
                if is_new && self.admits(&job) && !self.is_outdated(key)? {
                    if self.is_full() || self.work > WORK {
                        return Ok(Some(Cursor::Ended(below)));
                    }
                    seen_arrays.extend(array.map(|array| array.first));
                    self.push_ended(&job, array, start)?;
                }
                below = key;
            }
            (before, most) = (next, limits::PAGE_ITEMS);
        }
        Ok(None)
    }

    /// Whether the job was requeued after this row of the history. It is then listed as it is now.
    fn is_outdated(&mut self, key @ (unix_ms, id): Key) -> Result<bool> {
        if let Some(lease) = self.ledger.lease(id) {
            let now = Facts::of_lease(self.ledger, lease);
            return Ok(now.is_live() || now.ended_unix_ms > Some(unix_ms));
        }
        let (latest, _) = self.read_history(vec![Tag::Job(id).into()], FIRST_KEY, 1)?;
        Ok(latest.first().is_some_and(|(latest, _)| *latest > key))
    }

    /// An array is left out if it has been listed: among the live jobs, or on a page before the one at `start`.
    fn push_ended(&mut self, job: &Found, array: Option<Leases>, start: Key) -> Result<()> {
        let Some(array) = array else {
            self.push(job, None);
            return Ok(());
        };
        let members = self.members(array.first)?;
        let was_listed = members.iter().map(|member| member.facts(self.ledger)).any(|member| {
            let is_earlier =
                member.is_live() || member.ended_unix_ms.is_some_and(|end| (end, member.id) >= start);
            is_earlier && self.filter.admits(self.ledger, &member)
        });
        if !was_listed {
            self.push_array(job, array, &members);
        }
        Ok(())
    }
}
