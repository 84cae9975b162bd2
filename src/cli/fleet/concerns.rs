//! What keeps a node or a GPU out of service, or would, and what to do about it. Worded once, for every command.

use std::fmt;

use crate::cli::output;
use crate::model::{Span, count};
use crate::wire::api::{Gpu, Node, Verdict, Withdrawal};

/// A node, or one of its GPUs.
#[derive(Clone, Copy)]
pub struct Unit<'a> {
    pub node: &'a Node,
    pub gpu: Option<&'a Gpu>,
}

pub struct Concern<'a> {
    pub unit: Unit<'a>,
    pub state: &'a str,
    pub by: Option<&'a str>,
    pub since_unix_ms: Option<u64>,
    pub reason: Option<&'a str>,
    pub waits_for: String,
    /// What would end it, or act on it.
    pub command: Option<String>,
}

/// The state of a unit that has a verdict, and that the policy's `max_out` keeps in service.
const SUSPECTED: &str = "suspected";

/// A command that can be pasted into a shell, whatever the name.
fn command(verb: &str, name: impl fmt::Display, flags: &str) -> Option<String> {
    let name = name.to_string();
    let is_bare = name.chars().all(|c| c.is_alphanumeric() || "-_./".contains(c));
    let name = if is_bare { name } else { crate::input::shell_quoted(&name) };
    Some(format!("gpulease {verb} {name} {flags}").trim_end().into())
}

/// Rounded up to a second.
fn within(ms: u64) -> Span {
    Span::secs(ms.div_ceil(1_000))
}

impl<'a> Unit<'a> {
    /// The node, and then each of its GPUs.
    pub fn all(node: &'a Node) -> impl Iterator<Item = Unit<'a>> {
        [None].into_iter().chain(node.gpus.iter().map(Some)).map(move |gpu| Unit { node, gpu })
    }

    /// Those on its GPUs. A node may have others, without any.
    pub fn lease_ids(self) -> Vec<u64> {
        let gpus = self.gpu.map_or(&self.node.gpus[..], std::slice::from_ref);
        let mut ids: Vec<_> = gpus.iter().flat_map(|gpu| gpu.leases.clone()).collect();
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    /// What operators and health verdicts have decided.
    pub fn marks(self) -> Vec<Concern<'a>> {
        let (withdrawn, verdict) = match self.gpu {
            Some(gpu) => (gpu.offline.as_ref().map(|it| self.offline(it)), &gpu.verdict),
            None => (self.node.drain.as_ref().map(|it| self.drained(it)), &self.node.verdict),
        };
        withdrawn.into_iter().chain(verdict.as_ref().map(|it| self.sick(it))).collect()
    }

    /// Its marks, and what its agent reports or fails to.
    pub fn concerns(self) -> Vec<Concern<'a>> {
        let Unit { node, gpu } = self;
        let reported = match (gpu, node.state.as_str()) {
            // A verdict on a faulty GPU says the same, and more.
            (Some(Gpu { fault: Some(fault), verdict: None, .. }), _) => Some(Concern {
                reason: Some(fault),
                ..self.concern("faulty", "its agent to find it ready", None)
            }),
            (None, "silent") => {
                Some(self.concern("silent", "its agent to report", command("node remove", self, "")))
            }
            (None, "blocked") => Some(Concern {
                reason: node.problem.as_deref(),
                ..self.concern("blocked", "a repair on the node", Some("gpulease doctor".into()))
            }),
            _ => None,
        };
        self.marks().into_iter().chain(reported).collect()
    }

    fn concern(self, state: &'a str, waits_for: impl Into<String>, command: Option<String>) -> Concern<'a> {
        let waits_for = waits_for.into();
        Concern { unit: self, state, by: None, since_unix_ms: None, reason: None, waits_for, command }
    }

    fn offline(self, mark: &'a Withdrawal) -> Concern<'a> {
        self.concern("offline", "an operator", command("gpu online", self, "")).marked(mark)
    }

    fn drained(self, mark: &'a Withdrawal) -> Concern<'a> {
        let reboots = mark.then.as_deref().is_some_and(|then| then != "rebooted");
        let waits_for = match self.node.leases {
            0 if reboots => "its reboot".into(),
            0 if mark.then.is_some() => "an operator, after its reboot".into(),
            0 => "an operator".into(),
            leases => {
                let deadline = mark.deadline_in_ms.map(|ms| format!(" within {}", within(ms)));
                let then = if reboots { ", then a reboot" } else { "" };
                format!("{} to end{}{then}", count(leases, "lease"), output::or_blank(deadline))
            }
        };
        self.concern(self.node.drain_state(), waits_for, command("node resume", self, "")).marked(mark)
    }

    fn sick(self, verdict: &'a Verdict) -> Concern<'a> {
        let (name, clear) = (&self.node.name, command("health clear", self, ""));
        let can_reboot = self.node.host.as_ref().is_some_and(|host| host.can_reboot);
        let (waits_for, command) = match (verdict.back_in_ms, verdict.remedy.as_str()) {
            (Some(ms), _) => (format!("the end of its hold, in {}", within(ms)), clear),
            _ if verdict.is_suspicion => ("its diagnostic, once it is idle".into(), clear),
            _ if !verdict.is_out => {
                let verb = if self.gpu.is_some() { "gpu offline" } else { "node drain" };
                ("room under the policy's max_out, and takes work meanwhile".into(), command(verb, self, ""))
            }
            (_, "checks") => ("its checks to pass".into(), clear),
            (_, "reset") => ("a reset, once it is idle".into(), clear),
            (_, "reboot") => {
                let flags = if can_reboot { "--then reboot-resume" } else { "--wait" };
                ("a reboot of the node".into(), command("node drain", name, flags))
            }
            _ => ("an operator".into(), clear),
        };
        let state = if verdict.is_suspicion {
            "under test"
        } else if verdict.is_out {
            "sick"
        } else {
            SUSPECTED
        };
        Concern {
            since_unix_ms: Some(verdict.unix_ms),
            reason: Some(&verdict.reason),
            ..self.concern(state, waits_for, command)
        }
    }
}

/// "sim-1" or "sim-1/0", as commands take it.
impl fmt::Display for Unit<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.node.name)?;
        self.gpu.map_or(Ok(()), |gpu| write!(f, "/{}", gpu.index))
    }
}

impl<'a> Concern<'a> {
    fn marked(self, mark: &'a Withdrawal) -> Concern<'a> {
        Concern {
            by: Some(&mark.by),
            since_unix_ms: Some(mark.unix_ms),
            reason: mark.reason.as_deref(),
            ..self
        }
    }

    pub fn keeps_out(&self) -> bool {
        self.state != SUSPECTED
    }
}

/// "offline by ada since 2027-01-11 09:00:00: a loud fan".
impl fmt::Display for Concern<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.state)?;
        self.by.map_or(Ok(()), |by| write!(f, " by {by}"))?;
        self.since_unix_ms.map_or(Ok(()), |unix_ms| write!(f, " since {}", output::when(unix_ms)))?;
        self.reason.map_or(Ok(()), |reason| write!(f, ": {reason}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::api::Host;

    #[test]
    fn a_verdict_says_what_it_waits_for_and_what_would_help() {
        let advice = |remedy: &str, is_out, back_in_ms| {
            let verdict = Some(Verdict { remedy: remedy.into(), is_out, back_in_ms, ..Verdict::default() });
            let gpus = vec![Gpu { index: 3, verdict, fault: Some("lost".into()), ..Gpu::default() }];
            let host = Some(Host { can_reboot: true, ..Host::default() });
            let node = Node { name: "ada's".into(), gpus, host, ..Node::default() };
            let concerns = Unit::all(&node).flat_map(Unit::concerns);
            concerns
                .map(|it| format!("{}; {}; {}", it.state, it.waits_for, it.command.unwrap()))
                .collect::<Vec<_>>()
        };
        assert_eq!(
            advice("reboot", true, None),
            [r"sick; a reboot of the node; gpulease node drain 'ada'\''s' --then reboot-resume"]
        );
        assert_eq!(
            advice("checks", true, Some(7_001)),
            [r"sick; the end of its hold, in 8s; gpulease health clear 'ada'\''s/3'"]
        );
        let [kept] = advice("reset", false, None).try_into().unwrap();
        assert!(kept.starts_with("suspected; room under") && kept.contains("gpu offline"), "{kept}");
    }

    #[test]
    fn a_suspicion_is_a_test_and_no_sickness() {
        let verdict =
            Verdict { remedy: "checks".into(), is_out: true, is_suspicion: true, ..Verdict::default() };
        let node = Node { gpus: vec![Gpu { verdict: Some(verdict), ..Gpu::default() }], ..Node::default() };
        let concerns: Vec<_> = Unit::all(&node).flat_map(Unit::concerns).collect();
        assert_eq!(
            (concerns[0].state, &*concerns[0].waits_for),
            ("under test", "its diagnostic, once it is idle")
        );
    }
}
