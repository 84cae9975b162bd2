//! `sacctmgr` and `sshare`, which only read.
//!
//! An account is a project, and any user may name any project. So no user has associations, and tools that find
//! none let every account through. The fair-share tree is that of the queues.

use std::collections::BTreeSet;

use super::args::{Args, Syntax};
use super::format::report::{Field, Report, blank};
use super::format::times;
use super::{allows, print, quoted};
use crate::client::Client;
use crate::slurm::{CLUSTER, Failure, Invocation, Outcome};
use crate::wire::api;

pub const SACCTMGR: Syntax = Syntax {
    name: "sacctmgr",
    purpose: "With `show`, lists users, accounts, QOS or the cluster",
    options: "h/help i/immediate n/noheader p/parsable P/parsable2 Q/quiet r/readonly s/associations v/verbose",
    refused: &[],
    variables: &[],
};

pub const SSHARE: Syntax = Syntax {
    name: "sshare",
    purpose: "Lists the fair-share tree of the queues",
    options: "A/accounts= a/all l/long M/clusters/cluster= n/noheader o/format= p/parsable P/parsable2 u/users= \
        U/Users v/verbose",
    refused: &[("m/partition", "the tree is that of the partitions already")],
    variables: &[],
};

const ASSOCIATION: &str = "Cluster,Account,User,Partition,Share,Priority,GrpJobs,GrpTRES,GrpSubmit,GrpWall,\
    GrpTRESMins,MaxJobs,MaxTRES,MaxTRESPerNode,MaxSubmit,MaxWall,MaxTRESMins,QOS,DefQOS,GrpTRESRunMin";

#[derive(Clone, Copy, PartialEq)]
enum Entity {
    Account,
    Association,
    Cluster,
    Qos,
    Share,
    User,
}

#[derive(Default)]
struct Row {
    name: String,
    class: api::Class,
    queue: api::QueueState,
    /// Of all queues together.
    recent_gpus: f64,
}

fn name(row: &Row) -> String {
    row.name.clone()
}

#[rustfmt::skip]
const FIELDS: &[Field<Row>] = &[
    Field("Account", 10, name), Field("User", 10, name), Field("Name", 10, name), Field("Descr", 20, name),
    Field("Org", 20, name), Field("Cluster", 10, |_| CLUSTER.into()), Field("Admin", 9, |_| "None".into()),
    Field("Priority", 10, |row| row.class.priority.map(|it| it.to_string()).unwrap_or_default()),
    Field("GraceTime", 10, |row| row.class.grace_ms.map(|ms| times::long(ms / 1_000)).unwrap_or_default()),
    Field("MaxWall", 11, |row| row.class.time_limit_ms.map(|ms| times::long(ms / 1_000)).unwrap_or_default()),
    Field("Def Acct", 10, blank), Field("DefaultAccount", 10, blank), Field("Def QOS", 9, blank),
    Field("DefaultQOS", 9, blank), Field("Partition", 10, blank), Field("Share", 9, blank),
    Field("Fairshare", 9, blank), Field("QOS", 20, blank), Field("Flags", 20, blank), Field("Preempt", 10, blank),
    Field("GrpJobs", 7, blank), Field("GrpTRES", 13, blank), Field("GrpSubmit", 9, blank), Field("GrpWall", 11, blank),
    Field("GrpTRESMins", 13, blank), Field("GrpTRESRunMin", 13, blank), Field("MaxJobs", 7, blank),
    Field("MaxTRES", 13, blank), Field("MaxTRESPerNode", 14, blank), Field("MaxSubmit", 9, blank),
    Field("MaxTRESMins", 13, blank), Field("MaxTRESPU", 13, blank), Field("MaxTRESPerUser", 13, blank),
    Field("MaxJobsPU", 9, blank), Field("MaxSubmitPU", 11, blank),
];

fn usage(row: &Row) -> f64 {
    if row.recent_gpus > 0.0 { row.queue.recent_gpus / row.recent_gpus } else { 0.0 }
}

#[rustfmt::skip]
const SHARE_FIELDS: &[Field<Row>] = &[
    Field("Account", -20, |row| " ".repeat(row.queue.path.len()) + &row.name),
    Field("User", 10, blank),
    Field("RawShares", 10, |row| row.queue.settings.as_ref().and_then(|it| it.weight).unwrap_or(1).to_string()),
    Field("NormShares", 11, |row| format!("{:.6}", row.queue.share)),
    Field("RawUsage", 11, blank),
    Field("NormUsage", 11, |row| format!("{:.6}", usage(row))),
    Field("EffectvUsage", 13, |row| format!("{:.6}", usage(row))),
    Field("FairShare", 10, blank), Field("LevelFS", 10, blank), Field("Cluster", 10, |_| CLUSTER.into()),
    Field("GrpTRESMins", 30, blank), Field("TRESRunMins", 30, blank),
];

pub struct Query {
    entity: Entity,
    names: Vec<String>,
    report: Report<Row>,
}

impl Query {
    pub fn of_sacctmgr(args: &Args) -> Result<Query, Failure> {
        let words: Vec<_> = args.operands.iter().map(String::as_str).collect();
        let abbreviates =
            |word: &str, whole: &str| !word.is_empty() && whole.starts_with(&word.to_lowercase());
        let (entity, rest) = match words[..] {
            [verb, entity, ref rest @ ..] if abbreviates(verb, "show") || abbreviates(verb, "list") => {
                (entity, rest)
            }
            _ => {
                return Err(Failure::new(
                    "gpulease's sacctmgr has only `show` and `list`; queues, limits and shares are set with `gpulease policy apply`",
                ));
            }
        };
        let entities = [
            ("accounts", Entity::Account, "Account,Descr,Org"),
            ("associations", Entity::Association, ASSOCIATION),
            ("clusters", Entity::Cluster, "Cluster"),
            ("qos", Entity::Qos, "Name,Priority,GraceTime,MaxWall"),
            ("users", Entity::User, "User,DefAcct,Admin"),
        ];
        let unknown = || {
            Failure::new(format!(
                "{} cannot be listed; there are account, association, cluster, qos and user",
                quoted(entity)
            ))
        };
        let (_, mut entity, mut format) =
            entities.into_iter().find(|it| abbreviates(entity, it.0)).ok_or_else(unknown)?;
        let is_with_associations = |word: &&str| word.len() > 4 && abbreviates(word, "withassoc");
        if args.has("associations") || rest.iter().any(is_with_associations) {
            (entity, format) = (Entity::Association, ASSOCIATION);
        }
        let mut names = Vec::new();
        for word in
            rest.iter().filter(|word| !is_with_associations(word) && !word.eq_ignore_ascii_case("where"))
        {
            match word.split_once('=').unwrap_or(("names", word)) {
                (key, fields) if abbreviates(key, "format") => format = fields,
                (key, _) if abbreviates(key, "clusters") || entity == Entity::Association => {}
                (key, list)
                    if abbreviates(key, "names")
                        || entities.iter().any(|it| it.1 == entity && abbreviates(key, it.0)) =>
                {
                    names.extend(list.split(',').map(String::from));
                }
                _ => return Err(Failure::bare(format!(" Unknown condition: {}", quoted(word)))),
            }
        }
        Ok(Query { entity, names, report: Report::parse(FIELDS, format, args)? })
    }

    pub fn of_sshare(args: &Args) -> Result<Query, Failure> {
        args.refuse_operands_after(0)?;
        let usual = match args.has("long") {
            true => {
                "Account,User,RawShares,NormShares,RawUsage,NormUsage,EffectvUsage,FairShare,LevelFS,GrpTRESMins,TRESRunMins"
            }
            false => "Account,User,RawShares,NormShares,RawUsage,EffectvUsage,FairShare",
        };
        Ok(Query {
            entity: if args.has("Users") { Entity::Association } else { Entity::Share },
            names: args.list("accounts"),
            report: Report::parse(SHARE_FIELDS, args.value("format").unwrap_or(usual), args)?,
        })
    }

    async fn rows(&self, client: &Client) -> Result<Vec<Row>, Failure> {
        let named =
            |names: BTreeSet<String>| names.into_iter().map(|name| Row { name, ..Row::default() }).collect();
        Ok(match self.entity {
            Entity::Association => Vec::new(),
            Entity::Cluster => named([CLUSTER.into()].into()),
            Entity::Account => {
                let by_project = api::SumUsageRequest { by: vec!["project".into()], ..Default::default() };
                named(
                    client
                        .sum_usage(by_project)
                        .await?
                        .rows
                        .into_iter()
                        .filter_map(|row| row.project)
                        .collect(),
                )
            }
            Entity::User => {
                let with_use =
                    client.usage(&Default::default()).await?.into_iter().filter_map(|row| row.user);
                named(with_use.chain([client.who_am_i().await?.user]).collect())
            }
            Entity::Qos => {
                let mut classes: Vec<_> =
                    client.policy().await?.sharing.unwrap_or_default().classes.into_iter().collect();
                classes.retain(|(name, _)| name != "normal");
                classes.sort_by(|a, b| a.0.cmp(&b.0));
                let usual = ("normal".into(), api::Class { priority: Some(0), ..Default::default() });
                [usual]
                    .into_iter()
                    .chain(classes)
                    .map(|(name, class)| Row { name, class, ..Row::default() })
                    .collect()
            }
            Entity::Share => {
                let mut queues = client.queues().await?.queues;
                queues.sort_by(|a, b| a.path.cmp(&b.path));
                let recent_gpus =
                    queues.iter().filter(|it| it.path.len() == 1).map(|it| it.recent_gpus).sum();
                let root =
                    api::QueueState { name: "root".into(), share: 1.0, recent_gpus, ..Default::default() };
                let row = |queue: api::QueueState| Row {
                    name: queue.name.clone(),
                    queue,
                    recent_gpus,
                    ..Row::default()
                };
                [root].into_iter().chain(queues).map(row).collect()
            }
        })
    }

    pub async fn run(&self, call: &Invocation) -> Outcome {
        let mut rows = self.rows(&call.client()?).await?;
        rows.retain(|row| allows(&self.names, &row.name));
        print(self.report.lines(&rows))
    }
}
