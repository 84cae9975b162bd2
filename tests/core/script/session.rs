//! Carries out a script's commands.

use std::collections::{BTreeMap, BTreeSet};

use gpulease::input::amounts;
use gpulease::leader::{Answer, Call, Imported, Reply};
use gpulease::model::{Caller, Holder, Role, Span};
use gpulease::schedule::preview;
use gpulease::wire;

use super::line::Line;
use super::transcript::{Transcript, describe};
use crate::cluster::{Cluster, FOUNDER, caller, lease_in};

pub struct Session {
    cluster: Cluster,
    transcript: Transcript,
    holders: BTreeMap<String, Holder>,
    cut_off: BTreeSet<String>,
}

impl Session {
    pub fn new() -> Session {
        let (cluster, transcript) = (Cluster::new(), Transcript::default());
        Session { cluster, transcript, holders: BTreeMap::new(), cut_off: BTreeSet::new() }
    }

    pub fn take_output(&mut self) -> Vec<String> {
        self.transcript.take()
    }

    pub fn run(&mut self, text: &str) {
        let mut line = Line::new(text);
        let subject = line.subject;
        let span = || amounts::duration("time", subject).unwrap();
        match line.verb {
            "acquire" => self.acquire(&mut line),
            "renew" | "release" => self.change_lease(&mut line),
            "node" | "policy" | "token-create" | "token-revoke" => self.administer(&mut line),
            "show" => {
                let ledger = &self.cluster.replica;
                self.say(subject, &describe(ledger, ledger.lease(self.transcript.id_of(subject)).unwrap()));
            }
            "why" => self.why(subject),
            "preview" => {
                for victim in preview(self.cluster.replica.clone(), line.policy(), Default::default(), 0) {
                    self.say(
                        "preview",
                        &format!("lease {} after {}: {}", victim.lease, victim.after, victim.cause),
                    );
                }
            }
            "check" => {
                match self.cluster.replica.check(self.transcript.id_of(subject), line.parse("token").unwrap())
                {
                    Ok(_) => self.say(subject, "valid"),
                    Err(refusal) => self.say(subject, &format!("not valid: {refusal}")),
                }
            }
            "advance" => self.advance(span()),
            "stall" => self.cluster.now = self.cluster.now + span(),
            "kill-leader" => self.cluster.replace_leader(line.span("outage").unwrap_or_default()),
            "cut-off" => assert!(self.cut_off.insert(subject.into())),
            "reconnect" => assert!(self.cut_off.remove(subject)),
            verb => panic!("there is no command {verb}"),
        }
        line.finish();
        self.show_commits();
    }

    fn say(&mut self, subject: &str, text: &str) {
        self.transcript.say(self.cluster.now, subject, text);
    }

    fn why(&mut self, subject: &str) {
        let answer = self.cluster.call("ada", Call::Why(self.transcript.id_of(subject)));
        let Some(Reply::Why(why)) = self.reply(subject, answer) else { return };
        let mut lines = vec![why.view.reason.unwrap().to_string()];
        lines.push(why.start_in.map_or("no estimate".into(), |span| format!("starts in {span}")));
        lines.extend(
            why.ruled_out.iter().map(|(constraint, nodes)| format!("{nodes} ruled out: {constraint}")),
        );
        lines.extend(why.first_ahead.iter().map(|id| format!("behind lease {id}")));
        lines.iter().chain(&why.changes).for_each(|line| self.say(subject, line));
    }

    fn show_commits(&mut self) {
        self.cluster.commits.drain(..).for_each(|commit| self.transcript.committed(&commit));
    }

    /// Prints what committed, then the refusal if there is one.
    fn reply(&mut self, subject: &str, answer: Answer) -> Option<Reply> {
        self.show_commits();
        answer.map_err(|refusal| self.transcript.refused(self.cluster.now, subject, &refusal)).ok()
    }

    fn acquire(&mut self, line: &mut Line<'_>) {
        let user = line.text("as").unwrap_or("ada");
        let asked = message!(AcquireRequest {
            request: Some(line.request()),
            wait: !line.flag("no-wait"),
            request_id: line.parse("id"),
        });
        let call = match wire::ask_from(user, &asked) {
            Ok(ask) => Call::Acquire(ask),
            Err(invalid) => return self.transcript.refused(self.cluster.now, line.subject, &invalid.into()),
        };
        if line.flag("lose-batch") {
            self.cluster.leader.submit(caller(user), call, 0);
            self.cluster.leader.step(self.cluster.now, 0).expect("a batch to lose");
            return self.cluster.replace_leader(Span(0));
        }
        let labels = match line.parse::<usize>("count") {
            Some(count) => (1..=count).map(|n| format!("{}{n}", line.subject)).collect(),
            None => vec![line.subject.to_string()],
        };
        let newest = self.cluster.replica.last_lease_id();
        let answers = self.cluster.call_together(user, vec![call; labels.len()]);
        for (label, answer) in labels.iter().zip(&answers) {
            if let Ok(Reply::Lease(view)) = answer {
                self.transcript.label(view.lease.id, label);
            }
        }
        if line.flag("lose-answer") {
            return self.cluster.replace_leader(Span(0));
        }
        for (label, answer) in labels.iter().zip(answers) {
            let Some(Reply::Lease(view)) = self.reply(label, answer) else { continue };
            let lease = &view.lease;
            if lease.id <= newest {
                let state = describe(&self.cluster.replica, lease);
                self.say(label, &format!("is answered with lease {}, {state}", lease.id));
            }
            if line.flag("hold") {
                self.holders.insert(label.clone(), Holder::new(self.cluster.now, view.rely_for().unwrap()));
            }
        }
    }

    fn change_lease(&mut self, line: &mut Line<'_>) {
        let (lease, token) = (self.transcript.id_of(line.subject), line.parse("token"));
        let call = match line.verb {
            "renew" => Call::Renew { lease, token },
            _ => Call::Release { lease, token, force: line.flag("force") },
        };
        let answer = self.cluster.call(line.text("as").unwrap_or("ada"), call);
        let changed = self.cluster.commits.iter().any(|commit| !commit.effects.leases.is_empty());
        let Some(Reply::Lease(view)) = self.reply(line.subject, answer) else { return };
        match (line.verb, view.rely_for()) {
            ("renew", Some(span)) => self.say(line.subject, &format!("renewed; rely on it for {span}")),
            ("renew", None) => self.say(line.subject, "renewed in the queue"),
            _ if changed => {}
            _ => self
                .say(line.subject, &format!("unchanged: {}", describe(&self.cluster.replica, &view.lease))),
        }
    }

    fn administer(&mut self, line: &mut Line<'_>) {
        let user = line.text("as").unwrap_or("admin");
        let hash = if line.subject == "founder" { FOUNDER } else { wire::hash_secret(line.subject) };
        let call = match line.verb {
            "node" => Call::ImportNodes { nodes: line.nodes(), dry_run: line.flag("dry-run") },
            "policy" => Call::SetPolicy(Box::new(line.policy())),
            "token-create" => {
                let role = if line.text("role") == Some("admin") { Role::Admin } else { Role::User };
                Call::CreateToken {
                    life: None,
                    hash,
                    caller: Caller::new(line.text("user").unwrap().into(), role),
                }
            }
            _ => Call::RevokeToken { id: hash.id() },
        };
        let is_plain_import = matches!(call, Call::ImportNodes { dry_run: false, .. });
        let answer = self.cluster.call(user, call);
        let subject = if line.subject.is_empty() { line.verb } else { line.subject };
        match self.reply(subject, answer) {
            Some(Reply::Imported(Imported { changed: 0, unchanged: 0, .. })) if is_plain_import => {}
            Some(Reply::Imported(Imported { added, changed, unchanged })) => {
                self.say(subject, &format!("{added} added, {changed} changed, {unchanged} unchanged"));
            }
            Some(Reply::Credential(credential)) => {
                let Caller { user, role, .. } = credential.caller;
                let state = if credential.revoked { "revoked" } else { "valid" };
                self.say(subject, &format!("{state}, for {user} as {role:?}"));
            }
            _ => {}
        }
    }

    /// Holders renew and stop by their own rules meanwhile.
    fn advance(&mut self, span: Span) {
        let end = self.cluster.now + span;
        loop {
            let due =
                self.holders.iter().map(|(label, holder)| (holder.renew_at().min(holder.stop_at()), label));
            let Some((at, label)) = due.filter(|(at, _)| *at <= end).min() else { break };
            let label = label.clone();
            self.cluster.advance_to(at.max(self.cluster.now));
            self.show_commits();
            self.wake_holder(label);
        }
        self.cluster.advance_to(end);
    }

    fn wake_holder(&mut self, label: String) {
        let (now, mut holder) = (self.cluster.now, self.holders.remove(&label).unwrap());
        if !holder.may_use(now) {
            return self.say(&label, "holder stops by its own clock");
        }
        if self.cut_off.contains(&label) {
            holder.failed(now);
        } else {
            let renew = Call::Renew { lease: self.transcript.id_of(&label), token: None };
            let view = lease_in(self.cluster.call("ada", renew));
            holder.renewed(now, view.rely_for().unwrap(), now);
        }
        self.holders.insert(label, holder);
    }
}
