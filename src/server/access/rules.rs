//! Who may make each call. One that is not listed is answered as if it did not exist.

pub use crate::access::Needs;
use crate::model::{Refusal, RefusalKind};

/// How a call counts against its user's `max_calls`.
#[derive(Clone, Copy, PartialEq)]
pub enum Load {
    Light,
    /// The same, but the leader may hold it back on purpose.
    Waiting,
    /// It reads or asks for a page of things.
    Heavy,
    Renewal,
    /// Each call in it counts as it would alone.
    Bundle,
    /// Not at all: clients make it because their other calls are slow.
    Probe,
}

pub fn of(path: &str) -> Option<(Needs, Load)> {
    use {Load::*, Needs::*};
    Some(match path.strip_prefix("/gpulease.v1.")?.split_once('/')? {
        ("Broker", "Status" | "SignIn") | ("Cluster", "Join") => (OwnCheck, Light),
        ("Cluster", "FindLeader") => (OwnCheck, Probe),
        ("Broker", "WhoAmI") => (AnyToken, Light),
        ("Broker", "Check" | "GetPolicy" | "CreateSignInCode" | "SignOut") => (Viewer, Light),
        ("Broker", "GetOverview" | "GetTrend" | "FindLocalNodes") => (Viewer, Heavy),
        ("Broker", "SumUsage") => (Viewer, Heavy),
        ("Broker", "ExplainFleet" | "SearchJobs") => (Viewer, Heavy),
        ("Broker", "GetLease" | "Watch") => (Viewer, Waiting),
        ("Broker", "ListLeases" | "ListNodes" | "ListQueues" | "ListUsage" | "ListHistory" | "Explain") => {
            (Viewer, Heavy)
        }
        ("Broker", "Acquire" | "Release" | "SubmitJob" | "Cancel" | "Pause" | "Resume") => (User, Light),
        ("Broker", "ForbidRestart" | "UpdateJob" | "Requeue") => (User, Light),
        ("Broker", "AcquireMany") => (User, Heavy),
        ("Broker", "Renew") => (User, Renewal),
        ("Broker", "Bundle" | "StreamBundles") => (User, Bundle),
        ("Broker", "Relay") => (User, Waiting),
        ("Broker", "OpenStream") => (User, Waiting),
        ("Broker", "RemoveNode" | "SetGpuOffline" | "DrainNode" | "ClearVerdict") => (Operator, Light),
        ("Cluster", "TransferLeader") => (Operator, Light),
        ("Broker", "ImportNodes" | "SetPolicy" | "CreateToken" | "RevokeToken") => (Admin, Light),
        ("Broker", "DisableUser" | "EnableUser") => (Admin, Light),
        ("Broker", "PreviewPolicy" | "ListTokens" | "ListAudit") => (Admin, Heavy),
        ("Cluster", "Recover" | "Invite" | "RemoveCoordinator") => (Admin, Light),
        ("Cluster", "RevokeInvitation" | "RotateCa") => (Admin, Light),
        ("Cluster", "Backup" | "ListInvitations") => (Admin, Heavy),
        ("Cluster", "GetCa") => (Viewer, Heavy),
        ("Broker", "Login") => (Login, Light),
        ("Agents", "Report" | "Deliver" | "Measure") => (Agent, Light),
        ("Agents", "KeepOutput") => (Agent, Light),
        ("Agents", "FetchSnapshot") => (Agent, Waiting),
        ("Broker", "UploadSnapshot") => (User, Heavy),
        ("Agents", "Poll") => (Agent, Waiting),
        _ => return None,
    })
}

/// Whether a browser's session may make the call, if its role allows that. A session has the dashboard's
/// calls and no others, so that it cannot make a token, a job or anything else that would outlast it.
pub fn is_for_sessions(path: &str) -> bool {
    let method = path.strip_prefix("/gpulease.v1.Broker/").unwrap_or_default();
    match of(path) {
        Some((Needs::Viewer, _)) => method != "CreateSignInCode",
        _ if ["Cancel", "Pause", "Resume", "UpdateJob", "Requeue"].contains(&method) => true,
        _ => ["WhoAmI", "Relay", "DrainNode", "SetGpuOffline"].contains(&method),
    }
}

/// A job's own credentials make nothing that would outlast them, but for other jobs and leases.
pub fn check_for_jobs(path: &str) -> Result<(), Refusal> {
    match path.strip_prefix("/gpulease.v1.Broker/") {
        Some("CreateSignInCode" | "SignOut") => {
            Err(Refusal::new(RefusalKind::Forbidden, "a job's own credentials cannot sign in a browser"))
        }
        _ => Ok(()),
    }
}
