//! The ids that users type: `12`, `12_3`, `12_[4-9]`, `12.0` and `12.batch`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::job::Job;
use crate::client::{self, Client};
use crate::input::parse_array;
use crate::model::RefusalKind;

/// How many calls a command has under way at once.
pub const CALLS_AT_ONCE: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub struct JobName {
    /// A job, or an array.
    pub id: u64,
    /// Rising.
    pub indexes: Option<Vec<u32>>,
    /// A number, `batch`, `extern` or `interactive`.
    pub step: Option<String>,
}

impl JobName {
    pub fn parse(text: &str) -> Option<JobName> {
        let (job, step) = text.split_once('.').map_or((text, None), |(job, step)| (job, Some(step)));
        let (id, indexes) = match job.split_once('_') {
            None => (job, None),
            Some((id, "*")) => (id, None),
            Some((id, indexes)) => (id, Some(parse_array(indexes.trim_matches(['[', ']'])).ok()?.0)),
        };
        let is_step =
            |step: &str| step.parse::<u32>().is_ok() || ["batch", "extern", "interactive"].contains(&step);
        let id = id.trim().parse().ok().filter(|_| step.is_none_or(is_step))?;
        Some(JobName { id, indexes, step: step.map(Into::into) })
    }

    /// Lists with commas or spaces between the ids. The error is the part that is not an id.
    pub fn parse_all<'a>(lists: impl IntoIterator<Item = &'a str>) -> Result<Vec<JobName>, &'a str> {
        let parts = lists.into_iter().flat_map(|list| {
            let mut is_in_brackets = false;
            list.split(move |c: char| {
                is_in_brackets = c == '[' || (is_in_brackets && c != ']');
                (c == ',' || c.is_whitespace()) && !is_in_brackets
            })
        });
        parts.filter(|part| !part.is_empty()).map(|part| JobName::parse(part).ok_or(part)).collect()
    }

    pub fn names(&self, job: &Job) -> bool {
        match (&self.indexes, job.array()) {
            (None, array) => job.lease.id == self.id || array.is_some_and(|(array, _)| array == self.id),
            (Some(indexes), Some((array, index))) => {
                array == self.id && indexes.binary_search(&index).is_ok()
            }
            (Some(_), None) => false,
        }
    }
}

impl fmt::Display for JobName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.id)?;
        match self.indexes.as_deref() {
            Some([index]) => write!(f, "_{index}")?,
            Some(indexes) => write!(f, "_[{}]", crate::input::index_list(indexes))?,
            None => {}
        }
        self.step.as_ref().map_or(Ok(()), |step| write!(f, ".{step}"))
    }
}

/// The job with this id, or all of the array that it starts.
async fn job_or_array(client: &Client, id: u64) -> client::Result<Vec<Job>> {
    let leases = match client.lease(id).await {
        Ok(lease) if lease.job.as_ref().is_none_or(|job| job.array != Some(id)) => Ok(vec![lease]),
        Err(error) if error.refusal() != Some(RefusalKind::NotFound) => Err(error),
        // The first job of an array may be forgotten while others still run.
        _ => client.array(id).await,
    };
    match leases {
        Err(error) if error.refusal() == Some(RefusalKind::NotFound) => Ok(Vec::new()),
        leases => Ok(leases?.into_iter().filter_map(Job::new).collect()),
    }
}

/// The named jobs that are live or have ended lately, in the order of their ids.
pub async fn named_jobs(client: &Client, names: &[JobName]) -> client::Result<Vec<Job>> {
    let ids: BTreeSet<_> = names.iter().map(|name| name.id).collect();
    let found: Vec<_> =
        stream::iter(ids).map(|id| job_or_array(client, id)).buffered(CALLS_AT_ONCE).try_collect().await?;
    let named = found.into_iter().flatten().filter(|job| names.iter().any(|name| name.names(job)));
    Ok(named.map(|job| (job.lease.id, job)).collect::<BTreeMap<_, _>>().into_values().collect())
}

/// The jobs of these users, or of all if there are none.
pub async fn jobs_of(client: &Client, users: &[String], with_ended: bool) -> client::Result<Vec<Job>> {
    let only_user = if let [user] = users { Some(user.as_str()) } else { None };
    let leases = client.leases(with_ended, only_user).await?;
    Ok(leases.into_iter().filter(|lease| super::allows(users, &lease.user)).filter_map(Job::new).collect())
}
