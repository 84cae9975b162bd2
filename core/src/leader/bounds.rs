//! Bounds what one user may put in the ledger, so that there is always space for the next user, and for admins.

use crate::ledger::{Footprint, Ledger};
use crate::model::{Blob, Caller, Refusal, RefusalKind, Request, Role, Shared, UserName, limits};

const MIB: usize = 1 << 20;

/// What a call would add to the ledger.
#[derive(Default)]
pub(super) struct Addition<'a> {
    pub leases: usize,
    /// Whether they are held by a client, and are no jobs.
    pub is_for_client: bool,
    /// What they ask for, if they will wait.
    pub queued: Option<&'a Request>,
    pub is_throttled: bool,
    /// Of all its jobs together.
    pub dependencies: usize,
    /// Of the lists of nodes, in all its jobs together.
    pub listed_bytes: usize,
    pub blobs: &'a [Shared<Blob>],
}

/// One of the amounts that a user has, and what a call would add to it.
struct Amount {
    what: &'static str,
    present: usize,
    added: usize,
}

fn no_room(message: String) -> Result<(), Refusal> {
    Err(Refusal::new(RefusalKind::NoRoom, message))
}

impl Amount {
    /// `key` is the policy's, if it can set `limit`.
    fn check(&self, user: &UserName, limit: Option<u32>, key: Option<&str>) -> Result<(), Refusal> {
        let Amount { what, present, added } = self;
        let Some(limit) = limit.filter(|&limit| *added > 0 && present + added > limit as usize) else {
            return Ok(());
        };
        let source = key.map_or(String::new(), |key| format!(" ({key} in the policy)"));
        no_room(format!(
            "{user} has {present} {what}, and {added} more would pass the limit of {limit}{source}"
        ))
    }
}

/// Something of which the whole cluster has only so much.
struct Pool {
    what: &'static str,
    /// It is shown in multiples of this.
    unit: usize,
    size: usize,
    /// What admins may have beyond `size`.
    reserve: usize,
    used: usize,
}

impl Pool {
    /// A user may not have more than is left for all the others. So however many are greedy, a user who has
    /// little can still add some. `own` is what the caller would have after adding `added`.
    fn check(&self, caller: &Caller, own: usize, added: usize) -> Result<(), Refusal> {
        let (used, user, what) = (self.used + added, &caller.user, self.what);
        match caller.role {
            _ if added == 0 => Ok(()),
            Role::Admin if used <= self.size + self.reserve => Ok(()),
            Role::Admin => {
                Err(Refusal::full(RefusalKind::NoRoom, what, (self.size + self.reserve) / self.unit))
            }
            _ if used + own <= self.size => Ok(()),
            _ => no_room(format!(
                "{user} would have {} of the cluster's {} {what}, which is more than would be left for others",
                own.div_ceil(self.unit),
                self.size / self.unit
            )),
        }
    }
}

pub(super) fn check(ledger: &Ledger, caller: &Caller, new: &Addition<'_>) -> Result<(), Refusal> {
    let (user, allowance) = (&caller.user, ledger.policy().allowance_of(caller));
    let own = ledger.footprint(user);
    let leases_if = |condition: bool| if condition { new.leases } else { 0 };

    let queued = Amount { what: "waiting", present: own.queued, added: leases_if(new.queued.is_some()) };
    queued.check(user, allowance.queued, Some("max_queued"))?;
    let leases = Amount { what: "leases", present: own.client_leases, added: leases_if(new.is_for_client) };
    leases.check(user, allowance.leases, Some("max_leases"))?;
    if let Some(request) = new.queued {
        let is_distinct = new.is_throttled || !own.has_request(request);
        let (what, present) = ("distinct requests waiting", own.distinct_requests());
        let requests = Amount { what, present, added: is_distinct.into() };
        requests.check(user, allowance.distinct_requests, Some("max_distinct_requests"))?;
    }
    let limit = (caller.role != Role::Admin).then_some(limits::USER_DEPENDENCIES as u32);
    let what = "dependencies in waiting jobs";
    Amount { what, present: own.dependencies, added: new.dependencies }.check(user, limit, None)?;
    let what = "bytes of node names in the --node and --exclude of live jobs";
    let lists = Amount { what, present: own.listed_bytes, added: new.listed_bytes };
    lists.check(user, Some(limits::USER_LISTED_BYTES as u32), None)?;

    let pool = Pool {
        what: "live jobs and leases",
        unit: 1,
        size: limits::LIVE_LEASES,
        reserve: limits::ADMIN_LEASES,
        used: ledger.live_count(),
    };
    pool.check(caller, own.live + new.leases, new.leases)?;
    check_blobs(ledger, caller, &own, allowance.submitted_mib, new.blobs)
}

/// A user is charged for a blob that another user has too, or else its bytes would be nobody's once
/// the other's jobs had ended.
fn check_blobs(
    ledger: &Ledger,
    caller: &Caller,
    own: &Footprint,
    limit_mib: Option<u32>,
    blobs: &[Shared<Blob>],
) -> Result<(), Refusal> {
    let bytes_unless = |is_there: &dyn Fn(&Blob) -> bool| -> usize {
        blobs.iter().filter(|blob| !is_there(blob)).map(|blob| blob.bytes.len()).sum()
    };
    let (what, user) = ("MiB of commands, scripts and environments in live jobs", &caller.user);
    let total = own.blob_bytes + bytes_unless(&|blob| own.has_blob(&blob.id));
    if let Some(limit) = limit_mib.filter(|&mib| total > own.blob_bytes && total > mib as usize * MIB) {
        return no_room(format!(
            "{user} would pass the limit of {limit} {what} (max_submitted_mib in the policy); the jobs of an array share one copy"
        ));
    }
    let (size, reserve) = (limits::BLOB_BYTES, limits::ADMIN_BLOB_BYTES);
    let pool = Pool { what, unit: MIB, size, reserve, used: ledger.blob_bytes() };
    pool.check(caller, total, bytes_unless(&|blob| ledger.blob(&blob.id).is_some()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn greedy_users_leave_space_for_the_next_and_admins_have_a_reserve() {
        let mut pool = Pool { what: "things", unit: 1, size: 1_000, reserve: 10, used: 0 };
        let mut fill = |role| {
            let (caller, before) = (Caller::new("ada".into(), role), pool.used);
            while pool.check(&caller, pool.used - before + 1, 1).is_ok() {
                pool.used += 1;
            }
            pool.used - before
        };
        let taken = [Role::User, Role::User, Role::User, Role::Admin, Role::User].map(&mut fill);
        assert_eq!(taken, [500, 250, 125, 135, 0]);
    }
}
