//! What `scontrol` changes: `update`, `hold`, `release` and `requeue`.

use std::time::Duration;

use super::{abbreviates, job_names};
use crate::client::{self, Client};
use crate::model::RefusalKind;
use crate::slurm::options::values;
use crate::slurm::query::args::hosts;
use crate::slurm::query::format::times;
use crate::slurm::query::ids::{self, JobName};
use crate::slurm::query::job::Job;
use crate::slurm::query::quoted;
use crate::slurm::{Failure, Outcome};
use crate::wire::api::{self, DrainNodeRequest};

pub enum Verb {
    Hold,
    Release,
    Requeue,
    RequeueHold,
    Update(Box<Update>),
}

#[derive(Default)]
pub struct Update {
    call: api::UpdateJobRequest,
    /// For `TimeLimit=-10`.
    cut_time_ms: Option<u64>,
}

pub enum Change {
    Jobs {
        verb: Verb,
        named: Vec<JobName>,
        names: Vec<String>,
    },
    /// The same call for each.
    Nodes(Vec<String>, DrainNodeRequest),
}

fn unsupported(setting: &str) -> Failure {
    Failure::bare(format!("Update of this parameter is not supported: {}", quoted(setting)))
        .and_bare("Request aborted")
}

/// `gpu:2`, `gres:gpu:a100:2` or `gres/gpu=2`, as a model and a count.
fn gpus(text: &str) -> Option<(&str, u32)> {
    let parts: Vec<_> = text.split([':', '/', '=']).skip_while(|part| *part == "gres").collect();
    match parts[..] {
        ["gpu"] => Some(("", 1)),
        ["gpu", last] => Some(last.parse().map_or((last, 1), |count| ("", count))),
        ["gpu", model, count] => Some((model, count.parse().ok()?)),
        _ => None,
    }
}

impl Update {
    /// The outer `None` means that there is no such key, and the inner that the value is wrong.
    fn set(&mut self, key: &str, value: &str) -> Option<Option<()>> {
        let (call, is) = (&mut self.call, |whole, least| abbreviates(key, whole, least));
        let set_text = |field: &mut Option<String>| {
            *field = Some(value.into());
            Some(())
        };
        let limit_ms = |text: &str| Some(values::time_limit(text)??.as_millis());
        Some(match () {
            _ if is("timelimit", 5) => match value.split_at_checked(1) {
                Some(("+", time)) => limit_ms(time).map(|ms| call.add_time_ms = Some(ms)),
                Some(("-", time)) => limit_ms(time).map(|ms| self.cut_time_ms = Some(ms)),
                _ => values::time_limit(value)
                    .map(|limit| call.time_limit_ms = Some(limit.map_or(0, |it| it.as_millis()))),
            },
            _ if is("jobname", 4) || is("name", 2) => set_text(&mut call.name),
            _ if is("account", 2) => set_text(&mut call.project),
            _ if is("partition", 2) => set_text(&mut call.queue),
            _ if is("reqnodelist", 8) || is("nodelist", 8) => set_text(&mut call.node),
            _ if is("excnodelist", 3) => set_text(&mut call.exclude),
            _ if is("nice", 2) => values::number(value).map(|nice| call.priority = Some(-(nice as i32))),
            _ if is("arraytaskthrottle", 10) => {
                values::number(value).map(|most| call.array_throttle = Some(most))
            }
            _ if is("minmemorynode", 10) => values::memory_mib(value).map(|mib| call.memory_mib = Some(mib)),
            _ if is("starttime", 6) || is("eligibletime", 2) => values::moment(value)
                .map(|ms| call.begin_unix_ms = Some(if ms / 1_000 <= times::now() { 0 } else { ms })),
            _ if is("gres", 4) || is("trespernode", 11) => gpus(value)
                .map(|(model, count)| (call.models, call.gpus) = (Some(model.into()), Some(count.into()))),
            _ => return None,
        })
    }

    /// A batch job's variables were made from its counts when it was submitted.
    fn is_refused_for(&self, job: &Job) -> bool {
        self.call.gpus.is_some() && job.note("ntasks").is_some()
    }

    fn call_for(&self, job: &Job, with_array: bool) -> api::UpdateJobRequest {
        let cut = self.cut_time_ms.zip(job.request.time_limit_ms).map(|(cut, limit)| limit - cut);
        let time_limit_ms = self.call.time_limit_ms.or(cut);
        api::UpdateJobRequest { id: job.lease.id, with_array, time_limit_ms, ..self.call.clone() }
    }
}

fn of_nodes(list: &str, settings: &[(&str, &str)]) -> Result<Change, Failure> {
    let (mut state, mut reason) = (None, None);
    for &(key, value) in settings {
        match () {
            _ if abbreviates(key, "state", 1) => state = Some(value),
            _ if abbreviates(key, "reason", 1) => {
                reason = Some(value.trim_matches('"')).filter(|it| !it.is_empty())
            }
            _ => return Err(unsupported(&format!("{key}={value}"))),
        }
    }
    let is = |whole| state.is_some_and(|state| abbreviates(state, whole, 3));
    let call = match reason.map(|reason| DrainNodeRequest::new("").with_reason(reason)) {
        _ if is("resume") || is("undrain") || is("idle") => DrainNodeRequest::default(),
        Some(drain) if is("drain") => drain,
        Some(drain) if is("down") => drain.with_deadline(Duration::ZERO),
        None if is("drain") || is("down") => {
            return Err(Failure::bare(
                "You must specify a reason when DOWNING or DRAINING a node. Request denied",
            ));
        }
        _ => {
            return Err(Failure::bare("Request aborted")
                .and_bare("Valid states are: DRAIN, DOWN, RESUME, UNDRAIN and IDLE"));
        }
    };
    Ok(Change::Nodes(hosts(list)?, call))
}

impl Change {
    pub fn of_jobs(verb: Verb, typed: &str, words: &[&str]) -> Result<Change, Failure> {
        if words.is_empty() {
            return Err(Failure::bare(format!("too few arguments for keyword:{typed}")));
        }
        let name = |word: &str| {
            let (key, name) = word.split_once('=')?;
            (abbreviates(key, "jobname", 4) || abbreviates(key, "name", 4)).then(|| name.to_string())
        };
        let named = job_names(words.iter().copied().filter(|word| name(word).is_none()))?;
        Ok(Change::Jobs { verb, named, names: words.iter().copied().filter_map(name).collect() })
    }

    pub fn update(words: &[&str]) -> Result<Change, Failure> {
        // `TimeLimit+=10` is `TimeLimit=+10`, and the first value may stand apart, as in `update job 12`.
        let mut words: Vec<_> =
            words.iter().map(|word| word.replacen("+=", "=+", 1).replacen("-=", "=-", 1)).collect();
        if words.len() > 1 && !words[0].contains('=') {
            let value = words.remove(1);
            words[0] += &format!("={value}");
        }
        let invalid = |word: &str| {
            Failure::bare(format!("Invalid input: {}", quoted(word))).and_bare("Request aborted")
        };
        let mut settings = words
            .iter()
            .map(|word| word.split_once('=').ok_or_else(|| invalid(word)))
            .collect::<Result<Vec<_>, _>>()?;
        let mut take =
            |whole| Some(settings.remove(settings.iter().position(|it| abbreviates(it.0, whole, 3))?).1);
        let Some(jobs) = take("jobid") else {
            let problem = "only a JobId or a NodeName can be updated; partitions and reservations are set with `gpulease policy apply`";
            return of_nodes(take("nodename").ok_or_else(|| Failure::new(problem))?, &settings);
        };
        if settings.is_empty() {
            return Err(Failure::bare("No changes specified"));
        }
        let mut update = Update::default();
        for (key, value) in settings {
            let setting = format!("{key}={value}");
            update.set(key, value).ok_or_else(|| unsupported(&setting))?.ok_or_else(|| invalid(&setting))?;
        }
        Change::of_jobs(Verb::Update(Box::new(update)), "update", &[jobs])
    }

    pub async fn run(&self, client: &Client) -> Outcome {
        let mut problems = Vec::new();
        match self {
            Change::Nodes(nodes, call) => {
                for name in nodes {
                    let result =
                        client.drain_node(DrainNodeRequest { name: name.clone(), ..call.clone() }).await;
                    result.map_err(|error| {
                        Failure::bare(format!("slurm_update error: {}", Failure::cause(&error)))
                    })?;
                }
            }
            Change::Jobs { verb, named, names } => {
                let jobs = ids::named_jobs(client, named).await?;
                for name in named {
                    let mut jobs: Vec<_> = jobs.iter().filter(|job| name.names(job)).collect();
                    // An array's first job shares its id with the array, and means only itself when it requeues itself.
                    let is_own = std::env::var("SLURM_JOB_ID").is_ok_and(|id| id == name.to_string());
                    let is_alone = is_own && matches!(verb, Verb::Requeue | Verb::RequeueHold);
                    jobs.retain(|job| !is_alone || job.lease.id == name.id);
                    let first = jobs.iter().find(|job| {
                        name.indexes.is_none() && !is_alone && job.details.array == Some(job.lease.id)
                    });
                    let problem = verb.apply(client, &jobs, first.copied()).await?;
                    problems.extend(problem.map(|problem| format!("{problem} for job {name}")));
                }
                for name in names {
                    let own = ids::jobs_of(client, &[client.who_am_i().await?.user], false).await?;
                    let jobs: Vec<_> = own.iter().filter(|job| job.name() == name).collect();
                    let problem = verb.apply(client, &jobs, None).await?;
                    problems.extend(problem.map(|problem| format!("{problem} for job {}", quoted(name))));
                }
            }
        }
        if problems.is_empty() {
            Ok(())
        } else {
            Err(problems.iter().fold(Failure::silent(1), Failure::and_bare))
        }
    }
}

impl Verb {
    /// Returns the first problem, in Slurm's words. `whole_array` is the first job of the array that `jobs` make up.
    async fn apply(
        &self,
        client: &Client,
        jobs: &[&Job],
        whole_array: Option<&Job>,
    ) -> client::Result<Option<String>> {
        let is_requeue = matches!(self, Verb::Requeue | Verb::RequeueHold);
        let open: Vec<_> = jobs
            .iter()
            .copied()
            .filter(|job| if is_requeue { !job.is_pending() } else { !job.has_ended() })
            .collect();
        let problem = match self {
            _ if jobs.is_empty() => Some("Invalid job id specified"),
            _ if open.is_empty() => {
                Some(if is_requeue { "Job is pending execution" } else { "Job has already finished" })
            }
            Verb::Update(update) if update.is_refused_for(open[0]) => {
                Some("The GPUs cannot be changed after sbatch; submit it again")
            }
            Verb::Update(update)
                if update
                    .cut_time_ms
                    .is_some_and(|cut| open.iter().any(|job| job.request.time_limit_ms() <= cut)) =>
            {
                Some("The time limit is not longer than what is to be taken off")
            }
            _ => None,
        };
        if problem.is_some() {
            return Ok(problem.map(Into::into));
        }
        // Under Slurm a hold leaves a running job alone, where a pause would stop it.
        let chosen = open.into_iter().filter(|job| match self {
            Verb::Hold => job.is_pending() && !job.is_held(),
            Verb::Release => job.is_held(),
            _ => true,
        });
        let mut targets: Vec<_> = chosen.map(|job| (job, false)).collect();
        let is_relative = matches!(self, Verb::Update(update) if update.cut_time_ms.is_some());
        let spares_running = matches!(self, Verb::Hold) && jobs.iter().any(|job| job.is_active());
        if let Some(first) = whole_array.filter(|_| !targets.is_empty() && !is_relative && !spares_running) {
            targets = vec![(first, true)];
        }
        for (job, with_array) in targets {
            let Err(error) = self.call(client, job, with_array).await else { continue };
            return Ok(Some(match error.refusal() {
                None => return Err(error),
                Some(RefusalKind::Forbidden) => format!("Access/permission denied ({error})"),
                Some(_) if is_requeue && job.details.no_requeue => {
                    "Requested operation is presently disabled".into()
                }
                Some(_) => error.to_string(),
            }));
        }
        Ok(None)
    }

    async fn call(&self, client: &Client, job: &Job, with_array: bool) -> client::Result<()> {
        let id = job.lease.id;
        match self {
            Verb::Hold => client.pause(id, with_array).await.map(drop),
            Verb::Release => {
                client.resume(api::ResumeRequest { id, with_array, ..Default::default() }).await.map(drop)
            }
            Verb::Update(update) => client.update_job(update.call_for(job, with_array)).await.map(drop),
            Verb::Requeue | Verb::RequeueHold => {
                let hold = matches!(self, Verb::RequeueHold);
                client
                    .requeue(api::RequeueRequest { id, with_array, hold, ..Default::default() })
                    .await
                    .map(drop)
            }
        }
    }
}
