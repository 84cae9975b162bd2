//! Looks up the Unix groups that the policy names, on the leader's machine, and keeps their members in the ledger.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use nix::unistd::{Group, User};
use tokio::time::{Instant, sleep};

use crate::leader::Call;
use crate::ledger::Ledger;
use crate::model::{Groups, Invalid, Sharing, UserName, limits};
use crate::server::{Coordinator, Route};
use crate::wire::within;

const REFRESH: Duration = Duration::from_secs(60);
/// How soon a new user's groups are looked up.
const LOOK: Duration = Duration::from_millis(500);

/// The groups that this machine knows, and the names of the others. A group does not list the accounts whose
/// primary group it is, so those are found among the users who have a token.
fn look_up(sharing: &Sharing, ledger: &Ledger) -> Result<(Groups, Vec<UserName>), Invalid> {
    let (mut groups, mut unknown, named) = (Groups::new(), Vec::new(), sharing.named_groups());
    let people = ledger.credentials().filter(|it| it.caller.role.is_for_people() && !named.is_empty());
    let mut by_primary_group = BTreeMap::<u32, BTreeSet<UserName>>::new();
    for user in people.map(|credential| &credential.caller.user).collect::<BTreeSet<_>>() {
        if let Ok(Some(account)) = User::from_name(user) {
            by_primary_group.entry(account.gid.as_raw()).or_default().insert(user.clone());
        }
    }
    for name in named {
        let Ok(Some(group)) = Group::from_name(&name[1..]) else {
            unknown.push(name.clone());
            continue;
        };
        let mut members = by_primary_group.get(&group.gid.as_raw()).cloned().unwrap_or_default();
        members.extend(group.mem.iter().filter_map(|member| UserName::parse("member", member).ok()));
        groups.insert(name.clone(), members);
    }
    let members = groups.values().map(BTreeSet::len).sum();
    within("the number of members of the policy's Unix groups", members, 0, limits::GROUP_MEMBERS)?;
    Ok((groups, unknown))
}

/// The groups of a policy that is about to be applied.
pub fn of_policy(sharing: &Sharing, ledger: &Ledger) -> Result<Option<Groups>, Invalid> {
    let (groups, unknown) = look_up(sharing, ledger)?;
    match unknown.first() {
        None => Ok((!groups.is_empty()).then_some(groups)),
        Some(name) => Err(Invalid::value(
            "the Unix group",
            &name[1..],
            "is unknown on the leading coordinator's machine; `getent group` must find it on every coordinator",
        )),
    }
}

impl Coordinator {
    /// A group that cannot be found keeps its members, since a directory service that is down also finds none.
    pub(crate) async fn follow_groups(&self) -> Infallible {
        let mut last = None;
        loop {
            sleep(LOOK).await;
            let ledger = self.member.replica.applied().ledger;
            let seen = (ledger.epoch(), ledger.format(), ledger.credential_count());
            let is_fresh =
                last.is_some_and(|(then, at): (_, Instant)| then == seen && at.elapsed() < REFRESH);
            if is_fresh || *self.route.borrow() != Route::Here {
                continue;
            }
            last = Some((seen, Instant::now()));
            let found = tokio::task::spawn_blocking(move || look_up(&ledger.policy().sharing, &ledger)).await;
            match found {
                Ok(Ok((groups, unknown))) => {
                    unknown.iter().for_each(|name| {
                        tracing::warn!("the policy names {name}, a Unix group that is unknown here")
                    });
                    if !groups.is_empty() {
                        let _tried_again_later = self.change_itself(Call::SetGroups(groups)).await;
                    }
                }
                Ok(Err(invalid)) => tracing::warn!("{invalid}"),
                Err(_shutting_down) => {}
            }
        }
    }
}
