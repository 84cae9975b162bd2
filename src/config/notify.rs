//! `[notify]` in `coordinator.toml`: how users can be told about their jobs, and where messages may go.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Webhook, check_address, host_of};
use crate::model::{Invalid, Name, Recipient, Refusal, RefusalKind, limits};
use crate::wire::{is_plain_address, within};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NotifyConfig {
    /// The messages that one user's jobs may cause.
    max_per_hour: Option<u32>,
    pub mail: Option<Mail>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub chats: Vec<Chat>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mail {
    /// `HOST:PORT`.
    pub server: String,
    #[serde(default)]
    pub security: Security,
    /// A PEM file to trust in place of the system's roots.
    pub ca: Option<PathBuf>,
    pub user: Option<String>,
    pub password: Option<String>,
    pub from: String,
    /// A user's own address is their name at this domain.
    domain: Option<String>,
    /// The own addresses of users for whom that is wrong.
    #[serde(default)]
    addresses: BTreeMap<String, String>,
    /// Addresses to which anyone may have mail sent. `*@DOMAIN` stands for all of a domain.
    #[serde(default)]
    allow: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Security {
    #[default]
    StartTls,
    Tls,
    None,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Chat {
    pub name: String,
    url: String,
    #[serde(default)]
    pub format: ChatFormat,
    /// Who may post there. By default everyone may.
    users: Option<Vec<String>>,
    ca: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ChatFormat {
    #[default]
    Slack,
    Discord,
}

fn is_address(text: &str) -> bool {
    text.contains('@') && text.len() <= limits::NAME_BYTES && is_plain_address(text)
}

impl Mail {
    fn own_address(&self, user: &str) -> Option<String> {
        let at_domain = || Some(format!("{user}@{}", self.domain.as_ref()?));
        self.addresses.get(user).cloned().or_else(at_domain).filter(|address| is_address(address))
    }

    fn allows(&self, user: &str, address: &str) -> bool {
        let whole_domain =
            address.split_once('@').map(|(_, domain)| format!("*@{domain}")).unwrap_or_default();
        let mut allowed = self.allow.iter().cloned().chain(self.own_address(user));
        allowed.any(|it| it.eq_ignore_ascii_case(address) || it.eq_ignore_ascii_case(&whole_domain))
    }

    fn check(&self) -> Result<(), String> {
        check_address("notify.mail.server", &self.server)?;
        let host = host_of(&self.server);
        let is_local =
            host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
        if self.user.is_some() != self.password.is_some() {
            return Err("notify.mail needs both user and password, or neither".into());
        }
        if self.password.is_some() && self.security == Security::None && !is_local {
            return Err(
                "notify.mail.password would cross the network in the clear; set security to starttls or tls"
                    .into(),
            );
        }
        if self.domain.is_none() && self.addresses.is_empty() && self.allow.is_empty() {
            return Err("notify.mail allows no recipient; add domain = \"example.org\", and each user gets mail at USER@example.org".into());
        }
        if let Some(domain) = self.domain.as_ref().filter(|domain| !is_address(&format!("user@{domain}"))) {
            return Err(Invalid::value("notify.mail.domain", domain, "is not like example.org").to_string());
        }
        let is_pattern = |text: &&String| {
            text.strip_prefix("*@").is_some_and(|domain| is_address(&format!("user@{domain}")))
        };
        let listed = self.allow.iter().filter(|text| !is_pattern(text)).chain(self.addresses.values());
        match listed.into_iter().find(|address| !is_address(address)) {
            Some(odd) => {
                Err(Invalid::value("notify.mail's address", odd, "is not like ada@example.org").to_string())
            }
            None => Ok(()),
        }
    }
}

impl Chat {
    pub fn webhook(&self) -> Webhook {
        Webhook { url: self.url.clone(), events: None, secret: None, ca: self.ca.clone() }
    }
}

impl NotifyConfig {
    pub fn max_per_hour(&self) -> u32 {
        self.max_per_hour.unwrap_or(limits::NOTIFICATIONS_PER_HOUR)
    }

    fn chats_of(&self, user: &str) -> impl Iterator<Item = &Chat> {
        self.chats
            .iter()
            .filter(move |chat| chat.users.as_ref().is_none_or(|users| users.iter().any(|it| it == user)))
    }

    pub fn allows(&self, user: &str, recipient: &Recipient) -> bool {
        match recipient {
            Recipient::Mail(address) => self.mail.as_ref().is_some_and(|mail| mail.allows(user, address)),
            Recipient::Chat(name) => self.chats_of(user).any(|chat| chat.name == **name),
        }
    }

    /// Why `user` cannot have `problem`, with what they can have.
    fn refusal(&self, user: &str, problem: &str) -> Refusal {
        let mail =
            self.mail.iter().flat_map(|mail| mail.own_address(user).into_iter().chain(mail.allow.clone()));
        let choices: Vec<_> =
            mail.chain(self.chats_of(user).map(|chat| format!("chat:{}", chat.name))).collect();
        let message = match choices.is_empty() {
            true => format!(
                "this cluster has no way to notify {user}; an admin can add one under [notify] in coordinator.toml"
            ),
            false => format!("{problem}; --notify-to can be {}", choices.join(" or ")),
        };
        Refusal::new(RefusalKind::Forbidden, message)
    }

    /// The recipients of a job of `user`, who has `named` these. A bare name is that user's own address.
    pub fn recipients(&self, user: &str, named: &[Recipient]) -> Result<Vec<Recipient>, Refusal> {
        let own = [Recipient::Mail(user.into())];
        let complete = |recipient: &Recipient| match recipient {
            Recipient::Mail(name) if !name.contains('@') || named.is_empty() => {
                let address = self.mail.as_ref().and_then(|mail| mail.own_address(name));
                let problem = || self.refusal(user, &format!("this cluster has no mail address for {name}"));
                address.map(|address| Recipient::Mail(address.as_str().into())).ok_or_else(problem)
            }
            whole => Ok(whole.clone()),
        };
        let all = if named.is_empty() { &own[..] } else { named };
        let all = all.iter().map(complete).collect::<Result<BTreeSet<_>, _>>()?;
        match all.iter().find(|recipient| !self.allows(user, recipient)) {
            Some(recipient) => {
                Err(self.refusal(user, &format!("{user} may not have messages sent to {recipient}")))
            }
            None => Ok(all.into_iter().collect()),
        }
    }

    pub(super) fn check(&self) -> Result<(), String> {
        self.mail.iter().try_for_each(Mail::check)?;
        self.check_limits_and_chats().map_err(|problem| problem.to_string())
    }

    fn check_limits_and_chats(&self) -> Result<(), Invalid> {
        within("notify.max_per_hour", self.max_per_hour(), 1, 100_000)?;
        within("the number of chats", self.chats.len(), 0, limits::CHATS)?;
        let mut names = BTreeSet::new();
        self.chats.iter().try_for_each(|chat| {
            if !names.insert(Name::parse("notify.chats.name", &chat.name)?) {
                return Err(Invalid::value("notify.chats.name", &chat.name, "is given twice"));
            }
            let problem = "must be like https://HOST/PATH or http://HOST:PORT/PATH, without a user";
            chat.webhook().uri().map(drop).map_err(|_| Invalid::new("notify.chats.url", problem))
        })
    }
}
