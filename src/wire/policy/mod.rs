//! The policy.

mod devices;
mod people;
mod recovery;
mod sharing;
mod times;
mod tree;
mod values;

use prost::Message;

use devices::{devices_from, devices_to};
use people::{allowance_from, allowance_to, retention_from, retention_to};
use recovery::{recovery_from, recovery_to};
pub(super) use sharing::{hours, queue_to};
use sharing::{sharing_from, sharing_to};
pub use tree::{Promised, open_together};
pub(super) use values::quota_to;
pub use values::{ANY_MODEL, Naming, class_name, exact_name, names_to};

use super::{api, as_float, fraction, term, within};
use crate::model::{Invalid, Policy, Ppm, Priority, UserLimits, UserName, limits};

fn max_priority(value: Option<u32>) -> Result<Option<Priority>, Invalid> {
    value.map(|value| within("max_priority", value, 0, limits::PRIORITY)).transpose()
}

fn max_share(value: Option<f64>) -> Result<Option<Ppm>, Invalid> {
    // Rounded up, so that a third of three GPUs is a whole one.
    let share =
        |value| fraction("max_share", value).map(|down| Ppm(down.0 + u64::from(as_float(down) < value)));
    value.map(share).transpose()
}

fn max_gpus(value: Option<f64>) -> Result<Option<Ppm>, Invalid> {
    let gpus = value.map(|gpus| within("max_gpus", gpus, 0.0, limits::QUOTA_GPUS.into())).transpose()?;
    Ok(gpus.map(|gpus| Ppm((gpus * Ppm::WHOLE.0 as f64).round() as u64)))
}

fn check_size(policy: &api::Policy) -> Result<(), Invalid> {
    within("the size in bytes of the policy", policy.encoded_len(), 0, limits::POLICY_BYTES).map(drop)
}

pub fn policy_from(policy: &api::Policy) -> Result<Policy, Invalid> {
    check_size(policy)?;
    let defaults = Policy::default();
    let max_grace = policy.max_grace_ms.map_or(Ok(defaults.max_grace), |ms| term("max_grace", ms))?;
    let default_grace = policy.default_grace_ms.map(|ms| term("default_grace", ms)).transpose()?;
    let default_grace = default_grace.unwrap_or(defaults.default_grace.min(max_grace));
    if default_grace > max_grace {
        return Err(Invalid::new(
            "default_grace",
            format!("is {default_grace}, above max_grace of {max_grace}"),
        ));
    }
    within("the number of users", policy.users.len(), 0, limits::POLICY_USERS)?;
    let mut users = defaults.users;
    for user in &policy.users {
        let limits = UserLimits {
            max_priority: max_priority(user.max_priority)?,
            max_share: max_share(user.max_share)?,
            max_gpus: max_gpus(user.max_gpus)?,
            spread: user.spread,
            allowance: allowance_from(user.allowance)?,
            priority_over_others: user.priority_over_others,
        };
        if users.insert(UserName::parse("user", &user.user)?, limits).is_some() {
            return Err(Invalid::value("user", &user.user, "is listed twice"));
        }
    }
    let sharing = policy.sharing.as_ref().map_or(Ok(defaults.sharing), |it| sharing_from(it, max_grace))?;
    let policy = Policy {
        default_grace,
        max_grace,
        max_priority: max_priority(policy.max_priority)?.unwrap_or(defaults.max_priority),
        max_share: max_share(policy.max_share)?.unwrap_or(defaults.max_share),
        max_gpus: max_gpus(policy.max_gpus)?,
        spread: policy.spread,
        users,
        devices: policy.devices.as_ref().map_or(Ok(defaults.devices), devices_from)?,
        allowance: allowance_from(policy.allowance)?,
        recovery: recovery_from(policy.recovery.as_ref(), &sharing)?,
        sharing,
        retention: retention_from(policy.history)?,
        priority_over_others: policy.priority_over_others.then_some(true),
    };
    // With its defaults filled in it is larger, and that is how it is shown and applied again.
    check_size(&policy_to(&policy)).map(|()| policy)
}

pub fn policy_to(policy: &Policy) -> api::Policy {
    let users = policy.users.iter().map(|(user, limits)| api::UserLimits {
        user: user.to_string(),
        max_priority: limits.max_priority,
        max_share: limits.max_share.map(as_float),
        max_gpus: limits.max_gpus.map(as_float),
        spread: limits.spread,
        allowance: limits.allowance.map(allowance_to),
        priority_over_others: limits.priority_over_others,
    });
    api::Policy {
        default_grace_ms: Some(policy.default_grace.as_millis()),
        max_grace_ms: Some(policy.max_grace.as_millis()),
        max_priority: Some(policy.max_priority),
        max_share: Some(as_float(policy.max_share)),
        max_gpus: policy.max_gpus.map(as_float),
        spread: policy.spread,
        users: users.collect(),
        sharing: Some(sharing_to(&policy.sharing)),
        devices: Some(devices_to(&policy.devices)),
        allowance: policy.allowance.map(allowance_to),
        recovery: Some(recovery_to(policy.recovery())),
        history: policy.retention.map(retention_to),
        priority_over_others: policy.priority_over_others == Some(true),
    }
}
