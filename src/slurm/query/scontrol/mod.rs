//! `scontrol`: shows jobs, nodes, partitions and host lists, and changes jobs and nodes.

mod change;
mod show;

pub use show::reservation_table;

use super::args::{Args, Syntax, hosts};
use super::ids::JobName;
use super::{format, print, quoted};
use crate::model::host_list;
use crate::slurm::{Failure, Invocation, Outcome, VERSION, plain};
use change::Change;
use show::Subject;

pub const SYNTAX: Syntax = Syntax {
    name: "scontrol",
    purpose: "Has the commands show, update, hold, uhold, release, requeue, requeuehold, ping and version",
    options: "a/all d/details federation F/future h/help hide local M/clusters/cluster= o/oneliner Q/quiet sibling v/verbose",
    refused: &[("json yaml", "`gpulease show --json` prints JSON"), ("u/uid=", "the token says who acts")],
    variables: &[],
};

/// Slurm's other commands, each group with what to do instead.
const REFUSED: [(&str, &str); 7] = [
    (
        "suspend resume",
        "a suspended job would keep its GPUs; `gpulease pause` stops a job until `gpulease resume`",
    ),
    ("top", "`gpulease update --priority` orders your own jobs"),
    ("create delete reconfigure", "partitions and reservations are set with `gpulease policy apply`"),
    ("reboot cancel_reboot", "`gpulease node drain` can reboot a node"),
    ("write", "only a job's nodes ever get its script back"),
    ("listpids pidinfo", "`gpulease exec` runs a command such as ps inside a job"),
    (
        "abort completing notify setdebug setdebugflags shutdown takeover token wait_job",
        "it has no counterpart",
    ),
];

pub enum Query {
    Text(Vec<String>),
    /// A host list whose names are in a file.
    ListFile {
        path: String,
        sorts: bool,
    },
    Show {
        subject: Subject,
        is_one_line: bool,
    },
    Change(Box<Change>),
}

/// Whether `word` is `whole`, or its first `least` letters or more.
fn abbreviates(word: &str, whole: &str, least: usize) -> bool {
    word.len() >= least && whole.starts_with(&word.to_lowercase())
}

fn job_names<'a>(words: impl IntoIterator<Item = &'a str>) -> Result<Vec<JobName>, Failure> {
    let without_key = |word: &'a str| {
        word.split_once('=').filter(|it| abbreviates(it.0, "jobid", 3)).map_or(word, |it| it.1)
    };
    JobName::parse_all(words.into_iter().map(without_key))
        .map_err(|text| Failure::bare(format!("Invalid job id specified for job {}", quoted(text))))
}

fn host_list_line(text: &str, sorts: bool) -> Result<Vec<String>, Failure> {
    let names = hosts(text)?;
    let names = names.iter().map(String::as_str);
    Ok(vec![plain(&if sorts { format::nodes(names) } else { host_list::compress(names) })])
}

fn show(words: &[&str], is_one_line: bool) -> Result<Query, Failure> {
    let (entity, name) = match *words {
        [] => return Err(Failure::bare("too few arguments for keyword:show")),
        [both] => both.split_once('=').map_or((both, None), |(entity, name)| (entity, Some(name))),
        [entity, name] => (entity, Some(name)),
        _ => return Err(Failure::bare("too many arguments for keyword:show")),
    };
    let is = |whole, least| abbreviates(entity, whole, least);
    let subject = match name {
        _ if is("hostnames", 5) => {
            let list = name
                .map(String::from)
                .or_else(|| std::env::var("SLURM_JOB_NODELIST").or(std::env::var("SLURM_NODELIST")).ok());
            let list = list.ok_or_else(|| Failure::new("host list is empty").with_code(0))?;
            return Ok(Query::Text(hosts(&list)?.iter().map(|name| plain(name)).collect()));
        }
        None if is("hostlistsorted", 5) => return Err(Failure::bare("invalid encode argument")),
        Some(list) if is("hostlistsorted", 5) => {
            let sorts = !is("hostlist", 5);
            return match list.starts_with('/') {
                true => Ok(Query::ListFile { path: list.into(), sorts }),
                false => host_list_line(list, sorts).map(Query::Text),
            };
        }
        _ if is("jobs", 1) || is("jobid", 1) => Subject::Jobs(job_names(name)?),
        _ if is("nodes", 1) || is("nodename", 1) => Subject::Nodes(hosts(name.unwrap_or_default())?),
        _ if is("partitions", 1) || is("partitionname", 1) => Subject::Partitions(name.map(Into::into)),
        _ if is("reservations", 1) || is("reservationname", 1) => Subject::Reservations(name.map(Into::into)),
        _ if is("steps", 2) => Subject::Steps(job_names(name)?),
        _ if is("config", 1) => Subject::Config,
        _ if is("licenses", 1) => return Ok(Query::Text(vec!["No licenses configured in Slurm.".into()])),
        _ => return Err(Failure::bare(format!("invalid entity:{} for keyword:show ", quoted(entity)))),
    };
    Ok(Query::Show { subject, is_one_line })
}

impl Query {
    pub fn parse(args: &Args) -> Result<Query, Failure> {
        let words: Vec<_> = args.operands.iter().map(String::as_str).collect();
        let Some((&verb, rest)) = words.split_first() else {
            return Err(Failure::new(
                "gpulease's scontrol has no prompt; give it a command, such as `show job`",
            ));
        };
        let is = |whole, least| abbreviates(verb, whole, least);
        let change = match () {
            _ if is("show", 3) => return show(rest, args.has("oneliner")),
            _ if is("ping", 3) => {
                return Ok(Query::Show { subject: Subject::Coordinators, is_one_line: false });
            }
            _ if is("version", 4) => return Ok(Query::Text(vec![format!("slurm {VERSION}")])),
            _ if is("update", 1) => Change::update(rest)?,
            _ if is("hold", 4) || is("uhold", 5) || is("holdu", 5) => {
                Change::of_jobs(change::Verb::Hold, verb, rest)?
            }
            _ if is("release", 3) => Change::of_jobs(change::Verb::Release, verb, rest)?,
            _ if is("requeue", 3) => Change::of_jobs(change::Verb::Requeue, verb, rest)?,
            _ if is("requeuehold", 8) => Change::of_jobs(change::Verb::RequeueHold, verb, rest)?,
            _ => {
                return Err(
                    match REFUSED.iter().find(|(verbs, _)| verbs.split(' ').any(|whole| is(whole, 3))) {
                        Some((_, why)) => Failure::new(format!("{verb} is not supported by gpulease: {why}")),
                        None => Failure::bare(format!("invalid keyword: {}", quoted(verb))),
                    },
                );
            }
        };
        Ok(Query::Change(Box::new(change)))
    }

    pub async fn run(&self, call: &Invocation) -> Outcome {
        match self {
            Query::Text(lines) => print(lines.clone()),
            Query::ListFile { path, sorts } => {
                print(host_list_line(&crate::input::Source::read(path.as_ref())?.text, *sorts)?)
            }
            Query::Show { subject, is_one_line } => subject.show(&call.client()?, *is_one_line).await,
            Query::Change(change) => change.run(&call.client()?).await,
        }
    }
}
