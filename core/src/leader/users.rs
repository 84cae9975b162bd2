//! `user disable` and `user enable`.

use super::calls::{Answer, Reply, apply};
use crate::model::{Caller, Command, Disabled, Groups, UserChange, UserName};
use crate::schedule::Planner;

pub(super) fn disable(planner: &mut Planner, admin: &Caller, user: UserName, skips_grace: bool) -> Answer {
    let ledger = planner.ledger();
    let change = UserChange {
        was_disabled: ledger.disabled(&user).is_some(),
        revoked_tokens: ledger.tokens_of(&user).count() as u64,
        ending: ledger.footprint(&user).live as u64,
    };
    if ledger.disabled(&user).is_none_or(|disabled| skips_grace && !disabled.skips_grace) {
        apply(
            planner,
            Command::Disable { user, disabled: Disabled { by: admin.user.clone(), skips_grace } },
        )?;
        planner.start_ending_disabled_work();
    }
    Ok(Reply::User(change))
}

pub(super) fn enable(planner: &mut Planner, user: UserName) -> Answer {
    let was_disabled = planner.ledger().disabled(&user).is_some();
    if was_disabled {
        apply(planner, Command::Enable(user))?;
    }
    Ok(Reply::User(UserChange { was_disabled, ..UserChange::default() }))
}

/// The policy may have changed since `found` was looked up, so only the groups that it still names count.
pub(super) fn set_groups(planner: &mut Planner, mut found: Groups) -> Answer {
    let mut policy = planner.ledger().policy().clone();
    let mut groups = policy.sharing.groups.clone().unwrap_or_default();
    let named = policy.sharing.named_groups();
    found.retain(|name, members| named.contains(name) && groups.get(name) != Some(members));
    if !found.is_empty() {
        groups.extend(found);
        policy.sharing.groups = Some(groups);
        apply(planner, Command::SetPolicy(Box::new(policy)))?;
    }
    Ok(Reply::Done)
}
