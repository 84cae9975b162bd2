//! Which jobs a search asks for.

use crate::input::{JobRange, fits};
use crate::ledger::Ledger;
use crate::model::{Invalid, Lease, LeaseId, Name, State, limits};
use crate::wire::{self, api, within};

const MOST_WORDS: usize = 8;

/// What a search reads of a job, from the ledger or from the history.
pub struct Facts<'a> {
    pub id: LeaseId,
    pub user: &'a str,
    pub name: &'a str,
    pub queue: Name,
    pub project: Option<&'a str>,
    pub status: api::LeaseStatus,
    pub outcome: api::Outcome,
    /// The first job of its array, and its index there.
    pub array: Option<(LeaseId, u32)>,
    pub ended_unix_ms: Option<u64>,
}

impl<'a> Facts<'a> {
    pub fn of_lease(ledger: &Ledger, lease: &'a Lease) -> Facts<'a> {
        Facts {
            id: lease.id,
            user: &lease.user,
            name: lease.request.name.as_deref().unwrap_or_default(),
            queue: ledger.queue_of(lease).clone(),
            project: lease.request.project.as_deref(),
            status: wire::status_of(lease),
            outcome: wire::outcome_of(lease),
            array: lease.job.as_ref().and_then(|job| job.array).map(|(array, index)| (array.first, index)),
            ended_unix_ms: match lease.state {
                State::Ended { unix_ms, .. } => unix_ms,
                _ => None,
            },
        }
    }

    pub fn of_row(row: &'a api::Lease) -> Facts<'a> {
        Facts {
            id: row.id,
            user: &row.user,
            name: row.request.as_ref().map_or("", |request| request.name()),
            queue: row.queue().into(),
            project: row.request.as_ref().and_then(|request| request.project.as_deref()),
            status: row.status(),
            outcome: row.outcome(),
            array: row.job.as_ref().and_then(|job| job.array.zip(job.array_index)),
            ended_unix_ms: row.ended_unix_ms,
        }
    }

    pub fn is_live(&self) -> bool {
        self.status != api::LeaseStatus::Ended
    }
}

/// One word of a search's text.
struct Word {
    lower_case: String,
    is_number: bool,
    /// The array that it names as `12_3` or `12_[3-9]` does. A range that is still being typed has no indexes.
    members: Option<(LeaseId, Option<Vec<u32>>)>,
}

impl Word {
    fn new(text: &str) -> Word {
        let members = match JobRange::parse(text) {
            Ok(JobRange::Members { array, indexes }) => Some((array, Some(indexes))),
            Ok(JobRange::One(job)) => job.index.map(|index| (job.id, Some(vec![index]))),
            Err(_) => {
                let begun = text.split_once('_').filter(|(_, rest)| rest.is_empty() || rest.starts_with('['));
                begun.and_then(|(array, _)| Some((array.parse().ok()?, None)))
            }
        };
        Word {
            lower_case: text.to_lowercase(),
            is_number: text.bytes().all(|byte| byte.is_ascii_digit()),
            members,
        }
    }

    fn matches(&self, job: &Facts<'_>) -> bool {
        let is_in = |text: &str| text.to_lowercase().contains(&self.lower_case);
        let is_member =
            self.members.as_ref().zip(job.array).is_some_and(|((wanted, indexes), (array, index))| {
                *wanted == array
                    && indexes.as_ref().is_none_or(|indexes| indexes.binary_search(&index).is_ok())
            });
        let ids = [Some(job.id), job.array.map(|(array, _)| array)].into_iter().flatten();
        is_member
            || is_in(job.name)
            || is_in(job.user)
            || (self.is_number && { ids }.any(|id| id.to_string().contains(&self.lower_case)))
    }
}

pub struct Filter {
    words: Vec<Word>,
    name: Option<Name>,
    project: Option<Name>,
    pub user: Option<Name>,
    pub queue: Option<Name>,
    pub array: Option<LeaseId>,
    statuses: Vec<api::LeaseStatus>,
    outcomes: Vec<api::Outcome>,
}

impl Filter {
    pub fn new(call: &api::SearchJobsRequest) -> Result<Filter, Invalid> {
        within("the length in bytes of the search", call.text.len(), 0, 2 * limits::NAME_BYTES)?;
        within("the number of words in the search", call.text.split_whitespace().count(), 0, MOST_WORDS)?;
        within("the number of statuses and outcomes", call.statuses.len() + call.outcomes.len(), 0, 32)?;
        let name =
            |field, text: &Option<String>| text.as_deref().map(|text| Name::parse(field, text)).transpose();
        Ok(Filter {
            words: call.text.split_whitespace().map(Word::new).collect(),
            name: name("name", &call.name)?,
            project: name("project", &call.project)?,
            user: name("user", &call.user)?,
            queue: name("queue", &call.queue)?,
            array: call.array,
            statuses: call.statuses().collect(),
            outcomes: call.outcomes().collect(),
        })
    }

    pub fn wants_live(&self) -> bool {
        let has_live_status = self.statuses.iter().any(|&status| status != api::LeaseStatus::Ended);
        self.outcomes.is_empty() && (self.statuses.is_empty() || has_live_status)
    }

    pub fn wants_ended(&self) -> bool {
        self.statuses.is_empty() || self.statuses.contains(&api::LeaseStatus::Ended)
    }

    /// The arrays whose members the text names. Such members are listed one by one.
    pub fn named_arrays(&self) -> impl Iterator<Item = LeaseId> {
        self.words.iter().filter_map(|word| Some(word.members.as_ref()?.0))
    }

    pub fn admits(&self, ledger: &Ledger, job: &Facts<'_>) -> bool {
        let is_in = |queue: &Name| job.queue == *queue || ledger.path_to(&job.queue).contains(queue);
        (self.statuses.is_empty() || self.statuses.contains(&job.status))
            && (self.outcomes.is_empty() || self.outcomes.contains(&job.outcome))
            && self.user.as_deref().is_none_or(|user| user == job.user)
            && self.name.as_deref().is_none_or(|pattern| fits(pattern, job.name))
            && (self.project.is_none() || self.project.as_deref() == job.project)
            && self.queue.as_ref().is_none_or(is_in)
            && self.words.iter().all(|word| word.matches(job))
    }
}
