//! Accounts become a tree of queues, users their members, and QOS classes.

use std::collections::{BTreeMap, BTreeSet};

use super::Draft;
use super::records::{Kind, Record, quoted};
use super::values::relative_priority;
use crate::input::FileError;
use crate::model::limits;
use crate::wire::api;

pub const MAX_WALL: &str = "MaxWall MaxWallDurationPerJob MaxWallDuration";
const ROOT: &str = "root";
/// The QOS of jobs that name none, and the class that stands for it.
const USUAL: (&str, &str) = ("normal", "training");

/// An account, or a user in one.
struct Association {
    record: Record,
    /// The accounts from the root down to it.
    path: Vec<String>,
    qos: BTreeSet<String>,
}

pub struct Accounts {
    /// Each comes after its parent.
    accounts: Vec<Association>,
    users: Vec<Association>,
}

/// `QOS=a,b` replaces what is inherited, and `QOS+=a`, `QOS-=a` and `QOS=+a,-b` change it.
fn qos_of(record: &mut Record, inherited: &BTreeSet<String>) -> BTreeSet<String> {
    let given = record.names("QOS QosLevel").unwrap_or_default();
    let mut all = if given.iter().all(|name| name.starts_with(['+', '-'])) {
        inherited.clone()
    } else {
        BTreeSet::new()
    };
    let removed = record.names("QOS-").into_iter().flatten().map(|name| format!("-{name}"));
    for name in
        given.into_iter().chain(removed.collect::<Vec<_>>()).chain(record.names("QOS+").into_iter().flatten())
    {
        match name.strip_prefix('-') {
            Some(removed) => all.remove(removed),
            None => all.insert(name.trim_start_matches('+').into()),
        };
    }
    all
}

impl Accounts {
    pub fn read(draft: &mut Draft) -> Result<Accounts, FileError> {
        let is_of_tree =
            |it: &mut Record| matches!(it.kind, Kind::Cluster | Kind::Parent | Kind::Account | Kind::User);
        let records: Vec<_> = draft.records.extract_if(.., is_of_tree).collect();
        let mut known = BTreeMap::from([(ROOT.to_string(), (vec![ROOT.to_string()], BTreeSet::new()))]);
        let (mut tree, mut parent) = (Accounts { accounts: Vec::new(), users: Vec::new() }, ROOT.to_string());
        for mut record in records {
            let name = record.checked_name()?.to_lowercase();
            let (mut path, inherited) = known[&parent].clone();
            let qos = qos_of(&mut record, &inherited);
            record.take("Description Organization Classification DefaultWCKey WCKeys Comment");
            match record.kind {
                Kind::Parent if known.contains_key(&name) => parent = name,
                Kind::Parent => {
                    return Err(record.error(format!("the parent {name} is no account that is listed above")));
                }
                Kind::User if name == ROOT => {}
                Kind::User => tree.users.push(Association { record, path, qos }),
                Kind::Account if name != ROOT && known.contains_key(&name) => {
                    return Err(record.error(format!("the account {name} is listed twice")));
                }
                Kind::Account if name != ROOT => {
                    path.push(name.clone());
                    if path.len() > limits::QUEUE_DEPTH {
                        return Err(record.error(format!(
                            "accounts may be {} deep at most, with root",
                            limits::QUEUE_DEPTH
                        )));
                    }
                    known.insert(name, (path.clone(), qos.clone()));
                    tree.accounts.push(Association { record, path, qos });
                }
                _ => {
                    known.insert(ROOT.into(), (vec![ROOT.into()], qos));
                    record.take("Fairshare Share");
                    draft.note_rest(&record, "the root account");
                }
            }
        }
        Ok(tree)
    }

    pub fn is_empty(&self) -> bool {
        self.users.is_empty()
    }

    fn users_with(&self, is_chosen: impl Fn(&Association) -> bool) -> Vec<String> {
        let names = self.users.iter().filter(|user| is_chosen(user)).map(|user| user.record.name.clone());
        names.collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The users of the accounts whose path is chosen.
    pub fn users(&self, is_chosen: impl Fn(&[String]) -> bool) -> Vec<String> {
        self.users_with(|user| is_chosen(&user.path))
    }

    /// The root of the tree gets the settings of the default partition, which then hold for all accounts.
    pub fn carry(
        mut self,
        draft: &mut Draft,
        default: api::Queue,
        period: Option<&str>,
    ) -> Result<(), FileError> {
        let (mut members, mut homes) = (BTreeMap::<String, Vec<String>>::new(), BTreeMap::new());
        let default_accounts: Vec<_> =
            self.users.iter_mut().map(|user| user.record.take("DefaultAccount")).collect();
        let mut users: Vec<_> = self.users.into_iter().zip(default_accounts).collect();
        // A user's jobs go to the one queue that lists the user, so the default account comes first.
        users.sort_by_key(|(user, default)| {
            default.as_ref().map(|it| it.to_lowercase()).as_ref() != user.path.last()
        });
        let mut in_use = BTreeSet::new();
        for (Association { mut record, path, .. }, _) in users {
            let (user, account) = (record.name.clone(), path.last().cloned().unwrap_or_default());
            if let Some(home) = homes.get(&user) {
                draft.note(&record, format!("user {user} in account {account}: all the user's jobs count in {home}, whatever --account they bill"));
                continue;
            }
            let max_queued = record.number("MaxSubmitJobs MaxSubmit")?.map(|most| most.max(1));
            let allowance = max_queued.map(|_| api::Allowance { max_queued, ..Default::default() });
            let limits = api::UserLimits {
                user: user.clone(),
                max_gpus: record.any_gpus("GrpTRES"),
                allowance,
                ..Default::default()
            };
            draft.policy.users.extend((limits.max_gpus.is_some() || max_queued.is_some()).then_some(limits));
            draft.note_rest(&record, &format!("user {user}"));
            members.entry(account.clone()).or_default().push(user.clone());
            homes.insert(user, account);
            in_use.extend(path);
        }
        let partitions: BTreeSet<_> =
            draft.sharing.queues.keys().cloned().chain(["default".into()]).collect();
        let queue_name = |account: &str| {
            if partitions.contains(account) { format!("{account}-account") } else { account.into() }
        };
        if in_use.contains(ROOT) {
            let root = api::Queue { members: members.remove(ROOT).unwrap_or_default(), ..default };
            draft.sharing.queues.insert(queue_name(ROOT), root);
            draft.notes.push("A job that names a partition counts in that queue, and not against its account's share and limits.".into());
        }
        for Association { mut record, path, .. } in self.accounts {
            let [.., parent, name] = &path[..] else { continue };
            // A queue without members would be open to everyone.
            if !in_use.contains(name) {
                draft.note(&record, format!("account {name}: it is no user's default account"));
                continue;
            }
            record.settings.retain(|(_, value)| !value.eq_ignore_ascii_case("parent"));
            let gpu_minutes = period.and_then(|_| record.any_gpus("GrpTRESMins"));
            let queue = api::Queue {
                parent: Some(queue_name(parent)),
                // The largest number is how a dump writes `parent`.
                weight: record
                    .number("Fairshare Share")?
                    .filter(|it| *it < i32::MAX as u32)
                    .map(|it| it.clamp(1, limits::WEIGHT)),
                members: members.remove(name).unwrap_or_default(),
                limit: record.gpus("GrpTRES"),
                max_time_ms: record.time(MAX_WALL)?,
                budget_gpu_hours: gpu_minutes.map(|minutes| minutes / 60.0),
                period: gpu_minutes.and(period).map(Into::into),
                ..Default::default()
            };
            draft.note_rest(&record, &format!("account {name}"));
            draft.sharing.queues.insert(queue_name(name), queue);
        }
        Ok(())
    }

    pub fn carry_qos(
        &self,
        draft: &mut Draft,
        mut all: Vec<Record>,
        preempts: bool,
    ) -> Result<(), FileError> {
        let priorities = all.iter_mut().map(|qos| Ok(qos.number("Priority")?.unwrap_or(0)));
        let priorities = priorities.collect::<Result<Vec<_>, FileError>>()?;
        let victims: BTreeSet<_> = all.iter_mut().filter_map(|qos| qos.names("Preempt")).flatten().collect();
        let usual =
            all.iter().position(|qos| qos.name.eq_ignore_ascii_case(USUAL.0)).map_or(0, |at| priorities[at]);
        let tiers = priorities.iter().copied().chain([usual]).collect();
        for (mut qos, priority) in all.into_iter().zip(priorities) {
            let name = qos.checked_name()?.to_lowercase();
            qos.take("Description");
            let mut class = api::Class {
                priority: Some(relative_priority(&tiers, usual, priority)),
                preemptible: preempts.then(|| victims.contains(&name)),
                time_limit_ms: qos.time(MAX_WALL)?,
                ..Default::default()
            };
            if name == USUAL.0 {
                draft.policy.max_gpus = qos.any_gpus("MaxTRESPerUser MaxTRESPU");
                let max_queued = qos.number("MaxSubmitJobsPerUser MaxSubmitPU")?.map(|most| most.max(1));
                draft.policy.allowance =
                    max_queued.map(|_| api::Allowance { max_queued, ..Default::default() });
            } else if self.is_empty() {
                draft.note(&qos, format!("QOS {name}: everyone may use it, since no dump says who has it"));
            } else {
                class.members = self.users_with(|user| user.qos.contains(&name));
                if class.members.is_empty() {
                    draft.note(&qos, format!("QOS {name}: no user has it; its GrpTRES and MaxWall hold for a partition that names it"));
                    continue;
                }
            }
            draft.note_rest(&qos, &format!("QOS {name}"));
            draft.sharing.classes.insert(if name == USUAL.0 { USUAL.1.into() } else { name }, class);
        }
        let named: BTreeSet<_> = self.users.iter().chain(&self.accounts).flat_map(|it| &it.qos).collect();
        let missing =
            named.into_iter().filter(|name| *name != USUAL.0 && !draft.sharing.classes.contains_key(*name));
        let missing: Vec<_> = missing.map(|name| quoted(name)).collect();
        if !missing.is_empty() {
            draft.notes.push(format!(
                "QOS {}: give the output of `sacctmgr -P show qos` as one more file.",
                missing.join(", ")
            ));
        }
        Ok(())
    }
}
