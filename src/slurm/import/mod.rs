//! `slurm import`: a policy from `slurm.conf` and from what `sacctmgr` prints.
//!
//! Each part takes the settings that it can carry over out of their records. What is left is named, so nothing is
//! dropped unseen.

mod accounts;
mod partitions;
mod records;
mod values;

use std::path::Path;

use crate::input::{self, FileError, Source};
use crate::model::limits;
use crate::slurm::plain;
use crate::wire::api;
use accounts::Accounts;
use records::{Kind, Reader, Record, quoted};

/// Settings whose keys have one of these words set up Slurm's own daemons, and do not change what jobs get.
const OF_DAEMONS: &str = "slurm auth cred crypto control backup accountingstorage acctgather jobcomp log debug port \
    timeout statesave clustername proctrack switchtype taskplugin returntoservice schedulertype grestypes treewidth \
    minjobage pass mailprog plugindir fastschedule";
/// What Slurm does anyway if a setting is absent.
const NEUTRAL: &str = "no none off all infinite unlimited n/a (null) 00:00:00 cluster 1.000000";
/// The starts of the keys for which zero is that too. Elsewhere, zero may forbid something.
const USUALLY_ZERO: &str = "minnodes gracetime inactivelimit waittime overtimelimit defmem maxmem priority";

pub struct Import {
    pub policy: api::Policy,
    /// What could not be carried over, each with its file and line.
    pub notes: Vec<String>,
}

#[derive(Default)]
struct Draft {
    records: Vec<Record>,
    policy: api::Policy,
    sharing: api::Sharing,
    preempts: bool,
    notes: Vec<String>,
}

impl Draft {
    fn take(&mut self, kind: Kind) -> Vec<Record> {
        self.records.extract_if(.., |record| record.kind == kind).collect()
    }

    /// Takes one setting of the whole cluster. The last one counts.
    fn setting(&mut self, key: &str) -> Option<Record> {
        self.records.extract_if(.., |it| it.kind == Kind::Setting && it.name.eq_ignore_ascii_case(key)).last()
    }

    fn word(&mut self, key: &str) -> Option<String> {
        self.setting(key)?.take(key).map(|value| value.to_lowercase())
    }

    fn note(&mut self, record: &Record, text: String) {
        self.notes.push(format!("{}: {text}", record.place()));
    }

    fn note_rest(&mut self, record: &Record, subject: &str) {
        let is_neutral = |key: &str, value: &str| match key.to_lowercase().as_str() {
            "fairshare" | "share" => ["1", "parent", "2147483647"].contains(&value),
            "preemptmode" if self.preempts => ["requeue", "cluster"].contains(&value.to_lowercase().as_str()),
            key if value == "0" => USUALLY_ZERO.split(' ').any(|start| key.starts_with(start)),
            _ => value.is_empty() || NEUTRAL.split(' ').any(|word| word.eq_ignore_ascii_case(value)),
        };
        let rest = record.settings.iter().filter(|(key, value)| !is_neutral(key, value));
        let rest: Vec<_> = rest.map(|(key, value)| format!("{}={}", quoted(key), quoted(value))).collect();
        if !rest.is_empty() {
            let subject = if subject.is_empty() { String::new() } else { format!("{subject}: ") };
            self.note(record, format!("{subject}{}", rest.join(" ")));
        }
    }

    /// Returns the period of budgets, if Slurm resets usage at one that there is here.
    fn carry_settings(&mut self) -> Result<Option<&'static str>, FileError> {
        if let Some(seconds) =
            self.setting("KillWait").map(|mut it| it.number("KillWait")).transpose()?.flatten()
        {
            let grace_ms = (u64::from(seconds) * 1_000).min(limits::MAX_TERM.as_millis());
            self.policy.default_grace_ms = Some(grace_ms);
            self.policy.max_grace_ms =
                Some(grace_ms).filter(|ms| *ms > crate::model::Policy::default().max_grace.as_millis());
        }
        if let Some(mut record) = self.setting("PriorityDecayHalfLife") {
            self.sharing.half_life_ms = record.time("PriorityDecayHalfLife")?;
            if self.sharing.half_life_ms.is_none() {
                self.note(&record, "PriorityDecayHalfLife: past use always fades".into());
            }
        }
        self.sharing.min_run_ms = self
            .setting("PreemptExemptTime")
            .map(|mut it| it.time("PreemptExemptTime"))
            .transpose()?
            .flatten();
        let (kind, weight) = (self.word("PriorityType"), self.word("PriorityWeightFairshare"));
        self.sharing.fair_share =
            (kind.as_deref() == Some("priority/basic") || weight.as_deref() == Some("0")).then_some(false);
        self.sharing.favor_short = (kind.as_deref() == Some("priority/basic")).then_some(false);
        let Some(record) = self.setting("PriorityUsageResetPeriod") else { return Ok(None) };
        let periods = [("daily", "day"), ("weekly", "week"), ("monthly", "month")];
        let period = periods.into_iter().find(|(word, _)| word.eq_ignore_ascii_case(&record.settings[0].1));
        self.records.extend(period.is_none().then_some(record));
        Ok(period.map(|(_, period)| period))
    }

    /// `None` if Slurm preempts nothing.
    fn preempt_type(&mut self) -> Option<String> {
        let (kind, mode) = (self.word("PreemptType"), self.setting("PreemptMode"));
        let is_on = mode.as_ref().is_some_and(|mode| !mode.settings[0].1.eq_ignore_ascii_case("off"));
        let kind = kind.filter(|kind| is_on && kind != "preempt/none");
        self.preempts = kind.is_some();
        self.records.extend(mode);
        kind
    }

    fn note_other_settings(&mut self) {
        let is_of_daemons = |it: &Record| {
            let key = it.name.to_lowercase();
            !key.contains("prolog")
                && !key.contains("epilog")
                && OF_DAEMONS.split_whitespace().any(|word| key.contains(word))
        };
        let (of_daemons, others): (Vec<_>, Vec<_>) =
            std::mem::take(&mut self.records).into_iter().partition(is_of_daemons);
        others.iter().for_each(|record| self.note_rest(record, ""));
        if !of_daemons.is_empty() {
            let keys: Vec<_> = of_daemons.iter().map(|record| quoted(&record.name)).collect();
            self.notes.push(format!("The settings of Slurm's daemons: {}.", keys.join(", ")));
        }
    }
}

impl Import {
    /// Each source is a `slurm.conf`, a dump or a table of QOS. `open` reads the files that they include.
    pub fn read(
        sources: &[Source],
        open: &dyn Fn(&Path) -> Result<Source, FileError>,
    ) -> Result<Import, FileError> {
        let mut reader = Reader { open, records: Vec::new(), files: 0 };
        sources.iter().try_for_each(|source| reader.read(source))?;
        let mut draft = Draft { records: reader.records, ..Draft::default() };
        let refuse =
            |problem: String| FileError::new(sources.first().map_or(Path::new(""), |it| &it.path), problem);

        let period = draft.carry_settings()?;
        let preempt_type = draft.preempt_type();
        let (accounts, qos) = (Accounts::read(&mut draft)?, draft.take(Kind::Qos));
        let default = partitions::carry(&mut draft, &accounts, &qos)?;
        accounts.carry_qos(&mut draft, qos, preempt_type.as_deref() == Some("preempt/qos"))?;
        accounts.carry(&mut draft, default.clone().unwrap_or_default(), period)?;
        if draft.sharing.queues.is_empty() && draft.sharing.classes.is_empty() {
            return Err(refuse("has no partition that is up, no account with users and no QOS, so there is nothing to import".into()));
        }
        draft.sharing.queues.extend(default.map(|queue| ("default".into(), queue)));
        // Here a higher priority preempts unless that is turned off.
        draft.sharing.max_preemptions = preempt_type.is_none().then_some(0);
        draft.note_other_settings();

        let policy = api::Policy { sharing: Some(draft.sharing), ..draft.policy };
        let import = Import { policy, notes: draft.notes.iter().map(|note| plain(note)).collect() };
        let printed = Source { path: "the policy".into(), text: import.text() };
        input::parse_policy(&printed)
            .map_err(|error| refuse(format!("gives a policy that is not valid: {}", error.problem)))?;
        Ok(import)
    }

    /// The policy, with the notes as comments below it.
    pub fn text(&self) -> String {
        let heading = if self.notes.is_empty() { "" } else { "\n# Not carried over:\n" };
        let notes: String = self.notes.iter().map(|note| format!("# - {note}\n")).collect();
        format!("{}\n{heading}{notes}", input::policy_text(&self.policy))
    }
}
