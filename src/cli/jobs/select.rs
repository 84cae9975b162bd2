//! The selectors with which `ls`, `history`, `cancel`, `pause`, `resume`, `update`, `requeue` and `wait` choose jobs.

use std::collections::BTreeMap;

use super::submit::resolve;
use crate::cli::failure::Failure;
use crate::client::{Client, every_page};
use crate::input::{JobRange, fits, index_list};
use crate::model::{Invalid, RefusalKind};
use crate::wire::api::{self, Lease, LeaseStatus};

/// For `--user`.
const EVERYONE: &str = "*";

#[derive(clap::Args, Clone, Default)]
#[group(skip)]
#[command(next_help_heading = "Which jobs")]
pub struct Selector {
    /// Only the members of this array
    #[arg(long, value_name = "ID")]
    pub array: Option<u64>,
    /// Only those with this name; * stands for any text
    #[arg(long, value_name = "PATTERN")]
    pub name: Option<String>,
    /// Only this user's; '*' for everyone's
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Only those in this queue and the queues below it
    #[arg(long, value_name = "NAME")]
    pub queue: Option<String>,
    /// Only those of this project
    #[arg(long, value_name = "NAME")]
    pub project: Option<String>,
    /// Only those that are queued, running, stopping, paused or ended; several may be joined by commas
    #[arg(long, value_name = "STATUS", value_delimiter = ',', value_parser = status)]
    status: Vec<LeaseStatus>,
    /// Only those that have ended so: succeeded, failed, cancelled, timed_out, preempted, expired or released
    #[arg(long, value_name = "OUTCOME", value_delimiter = ',', value_parser = outcome)]
    pub outcome: Vec<api::Outcome>,
}

/// The jobs that a command acts on.
#[derive(clap::Args)]
#[group(skip)]
pub struct Selection {
    /// The jobs or arrays; 12_3 is index 3 of array 12, and 12_[3-9] a range. Without one, the flags choose among your own jobs
    #[arg(value_name = "ID", value_parser = JobRange::parse)]
    pub ids: Vec<JobRange>,
    /// Only list the jobs that it would act on
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub selector: Selector,
}

fn constant(prefix: &str, text: &str) -> String {
    format!("{prefix}{}", text.trim().to_uppercase().replace('-', "_"))
}

fn status(text: &str) -> Result<LeaseStatus, Invalid> {
    let known = LeaseStatus::from_str_name(&constant("LEASE_STATUS_", text).replace("PENDING", "QUEUED"))
        .filter(|&known| known != LeaseStatus::Unspecified);
    let advice = "is unknown; write queued, running, stopping, paused or ended, or use --outcome for how a job has ended";
    known.ok_or_else(|| Invalid::value("the status", text, advice))
}

fn outcome(text: &str) -> Result<api::Outcome, Invalid> {
    let known = api::Outcome::from_str_name(&constant("OUTCOME_", text))
        .filter(|&known| known != api::Outcome::Unspecified);
    let advice = "is unknown; write succeeded, failed, cancelled, timed_out, preempted, expired or released";
    known.ok_or_else(|| Invalid::value("the outcome", text, advice))
}

pub fn array_of(lease: &Lease) -> Option<u64> {
    lease.job.as_ref()?.array
}

pub fn index_of(lease: &Lease) -> Option<u32> {
    lease.job.as_ref()?.array_index
}

impl Selector {
    pub fn is_empty(&self) -> bool {
        self.user.is_none()
            && self.queue.is_none()
            && self.name.is_none()
            && self.project.is_none()
            && !self.tells_members_apart()
    }

    /// Whether it is about single members of arrays, which a list then shows one by one.
    pub fn tells_members_apart(&self) -> bool {
        self.array.is_some() || !self.status.is_empty() || !self.outcome.is_empty()
    }

    /// The user that is named, unless that is everyone.
    pub fn user(&self) -> Option<String> {
        self.user.clone().filter(|user| user != EVERYONE)
    }

    /// By all but the queue, since only the cluster knows the tree of queues.
    pub fn admits(&self, lease: &Lease) -> bool {
        let name = lease.request.as_ref().map_or("", |request| request.name());
        self.array.is_none_or(|array| array_of(lease) == Some(array))
            && self.name.as_ref().is_none_or(|pattern| fits(pattern, name))
            && (self.project.is_none()
                || lease.request.as_ref().is_some_and(|request| request.project == self.project))
            && self.user.as_ref().is_none_or(|user| user == EVERYONE || *user == lease.user)
            && (self.status.is_empty() || self.status.contains(&lease.status()))
            && (self.outcome.is_empty() || self.outcome.contains(&lease.outcome()))
    }

    async fn list(&self, client: &Client, call: api::ListLeasesRequest) -> Result<Vec<Lease>, Failure> {
        let admitted = |page| {
            let call = api::ListLeasesRequest { page, queue: self.queue.clone(), ..call.clone() };
            async move {
                let mut listed = client.page_of_leases(call).await?;
                listed.leases.retain(|lease| self.admits(lease));
                Ok((listed.leases, listed.next_page))
            }
        };
        Ok(every_page(admitted).await?)
    }

    /// In the order of their ids. Those that have ended count with `with_ended`, or if the selector asks for them.
    pub async fn find(
        &self,
        client: &Client,
        ids: &[JobRange],
        with_ended: bool,
    ) -> Result<Vec<Lease>, Failure> {
        let all = with_ended || !self.outcome.is_empty() || self.status.contains(&LeaseStatus::Ended);
        if ids.is_empty() {
            if let Some(array) = self.array
                && client.array(array).await?.is_empty()
            {
                return Err(Failure::refused(RefusalKind::NotFound, format!("there is no array {array}")));
            }
            let means_own = !self.is_empty() && self.user.is_none() && self.array.is_none();
            let user = if means_own { Some(client.who_am_i().await?.user) } else { self.user() };
            return self
                .list(client, api::ListLeasesRequest { all, user, array: self.array, ..Default::default() })
                .await;
        }
        let mut found = BTreeMap::new();
        for range in ids {
            let named = self.named(client, range).await?.into_iter();
            found.extend(
                named
                    .filter(|lease| all || lease.status() != LeaseStatus::Ended)
                    .map(|lease| (lease.id, lease)),
            );
        }
        Ok(found.into_values().collect())
    }

    async fn named(&self, client: &Client, range: &JobRange) -> Result<Vec<Lease>, Failure> {
        let members = |array| api::ListLeasesRequest { all: true, array: Some(array), ..Default::default() };
        match range {
            JobRange::Members { array, indexes } => {
                if array_of(&client.lease(*array).await?) != Some(*array) {
                    return Err(Failure::refused(
                        RefusalKind::NotFound,
                        format!("there is no array {array}"),
                    ));
                }
                if !client.array(*array).await?.iter().any(|lease| range.includes(lease)) {
                    let message =
                        format!("array {array} has no job with an index in {}", index_list(indexes));
                    return Err(Failure::refused(RefusalKind::NotFound, message));
                }
                let mut found = self.list(client, members(*array)).await?;
                found.retain(|lease| range.includes(lease));
                Ok(found)
            }
            JobRange::One(job) => {
                let lease = client.lease(resolve(client, *job).await?).await?;
                if job.index.is_none() && array_of(&lease) == Some(lease.id) {
                    return self.list(client, members(lease.id)).await;
                }
                if self.queue.is_none() {
                    return Ok(Vec::from_iter(self.admits(&lease).then_some(lease)));
                }
                let of_owner =
                    api::ListLeasesRequest { all: true, user: Some(lease.user), ..Default::default() };
                Ok(self
                    .list(client, of_owner)
                    .await?
                    .into_iter()
                    .filter(|other| other.id == lease.id)
                    .collect())
            }
        }
    }
}

impl Selection {
    /// The ids, if nothing else was given. The cluster can then act on a whole array in one step.
    pub fn plain_ids(&self) -> Option<Vec<crate::input::JobId>> {
        let is_plain = self.selector.is_empty() && !self.dry_run && !self.ids.is_empty();
        let ids = self.ids.iter().map(|range| if let JobRange::One(job) = range { Some(*job) } else { None });
        ids.collect::<Option<_>>().filter(|_| is_plain)
    }

    /// Flags alone choose among live jobs, unless they ask for ended ones.
    pub fn may_mean_ended_jobs(&self) -> bool {
        let Selector { array, status, outcome, .. } = &self.selector;
        let are_named = !self.ids.is_empty() || array.is_some();
        status.contains(&LeaseStatus::Ended) || (status.is_empty() && (are_named || !outcome.is_empty()))
    }

    /// Makes `--array ID` the id, for a change to the array as a whole.
    pub fn name_the_array(&mut self) {
        if self.ids.is_empty() {
            self.ids.extend(
                self.selector.array.take().map(|id| JobRange::One(crate::input::JobId { id, index: None })),
            );
        }
    }

    /// Leases that clients hold are left out.
    pub async fn jobs(&self, client: &Client, with_ended: bool) -> Result<Vec<Lease>, Failure> {
        if self.ids.is_empty() && self.selector.is_empty() {
            return Err(Failure::usage("name a job, or choose some with a flag such as --name or --status"));
        }
        let mut found = self.selector.find(client, &self.ids, with_ended).await?;
        found.retain(|lease| lease.job.is_some());
        Ok(found)
    }
}
