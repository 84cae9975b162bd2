//! Who is calling, and what they may do.

use minicbor::{Decode, Encode};

use super::{Name, Text, UserName};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Role {
    #[n(0)]
    User,
    #[n(1)]
    Admin,
    /// Speaks for the node of its name, and may do nothing else.
    #[n(2)]
    Agent,
    /// A user who may also take hardware out of service, and put it back.
    #[n(3)]
    Operator,
    /// May look, and change nothing.
    #[n(4)]
    Viewer,
    /// A user who may also stop others' work in the queues that list them among their admins.
    #[n(5)]
    QueueAdmin,
    /// Vouches for the Unix accounts of a login node, and may do nothing else.
    #[n(6)]
    Login,
}

impl Role {
    pub const ALL: [Role; 7] =
        [Role::Viewer, Role::User, Role::QueueAdmin, Role::Operator, Role::Admin, Role::Agent, Role::Login];

    pub fn as_str(self) -> &'static str {
        match self {
            Role::Viewer => "viewer",
            Role::User => "user",
            Role::QueueAdmin => "queue-admin",
            Role::Operator => "operator",
            Role::Admin => "admin",
            Role::Agent => "agent",
            Role::Login => "login",
        }
    }

    /// The others are for machines.
    pub fn is_for_people(self) -> bool {
        !matches!(self, Role::Agent | Role::Login)
    }

    pub fn may_operate(self) -> bool {
        matches!(self, Role::Operator | Role::Admin)
    }

    pub fn named(name: &str) -> Option<Role> {
        Role::ALL.into_iter().find(|role| role.as_str() == name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Caller {
    #[n(0)]
    pub user: UserName,
    #[n(1)]
    pub role: Role,
    /// Set if a job calls with its own credentials. It is never stored.
    #[cbor(skip)]
    pub job: Option<CallingJob>,
}

/// What bounds a job that acts for its owner. An admin's jobs run as many accounts, and each must stay in its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallingJob {
    pub account: UserName,
    pub is_by_admin: bool,
}

impl Caller {
    pub fn new(user: UserName, role: Role) -> Caller {
        Caller { user, role, job: None }
    }

    /// The first admin of a cluster.
    pub fn admin() -> Caller {
        Caller::new("admin".into(), Role::Admin)
    }

    /// For what a coordinator does by itself.
    pub fn coordinator() -> Caller {
        Caller::new("coordinator".into(), Role::Admin)
    }
}

/// The SHA-256 of a bearer token. The token itself is never stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(transparent)]
pub struct SecretHash(#[cbor(n(0), with = "minicbor::bytes")] pub [u8; 32]);

/// A bearer token as the ledger knows it. A revoked one is kept until a day after it has expired,
/// so that a late copy of the call that created it cannot bring it back.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Credential {
    #[n(0)]
    pub hash: SecretHash,
    #[n(1)]
    pub caller: Caller,
    #[n(2)]
    pub created_unix_ms: u64,
    #[n(3)]
    pub revoked: bool,
    /// By the leader's wall clock.
    #[n(4)]
    pub expires_unix_ms: Option<u64>,
    /// Set if it is a browser's sign-in code or session, and not a token.
    #[n(5)]
    pub sign_in: Option<SignIn>,
}

/// How a code or a session of the dashboard came about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct SignIn {
    /// The token that asked for the code. The code and the session end with that token.
    #[n(0)]
    pub token: SecretHash,
    #[n(1)]
    pub stage: SignInStage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum SignInStage {
    /// Good for nothing but to be exchanged for a session, once.
    #[n(0)]
    Code,
    /// Good for the calls that the dashboard makes.
    #[n(1)]
    Session,
}

impl Credential {
    pub fn is_code(&self) -> bool {
        self.sign_in.is_some_and(|sign_in| sign_in.stage == SignInStage::Code)
    }

    pub fn is_session(&self) -> bool {
        self.sign_in.is_some_and(|sign_in| sign_in.stage == SignInStage::Session)
    }

    pub fn has_expired(&self, unix_ms: u64) -> bool {
        self.expires_unix_ms.is_some_and(|expires| expires <= unix_ms)
    }

    pub fn is_valid(&self, unix_ms: u64) -> bool {
        !self.revoked && !self.has_expired(unix_ms)
    }
}

/// An entry of the audit trail.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct AuditEntry {
    #[n(0)]
    pub by: Caller,
    /// As the command is typed, such as "token create".
    #[n(1)]
    pub action: Name,
    #[n(2)]
    pub detail: Text,
}

impl AuditEntry {
    pub fn new(by: &Caller, action: &str, detail: &str) -> AuditEntry {
        AuditEntry { by: by.clone(), action: action.into(), detail: Text::clip(detail) }
    }
}

/// A secret that lets machines join, for a while.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Invitation {
    #[n(0)]
    pub hash: SecretHash,
    #[n(1)]
    pub by: UserName,
    #[n(2)]
    pub expires_unix_ms: u64,
    /// The id and address of the one coordinator that it is for. With `None`, it is for any agents.
    #[n(3)]
    pub coordinator: Option<(u64, Name)>,
    /// How often a machine has joined with it. A cluster in an earlier format does not count that.
    #[n(4)]
    pub uses: Option<u32>,
    /// It is kept until it expires, so that a late copy of the call that made it cannot bring it back.
    #[n(5)]
    pub revoked_unix_ms: Option<u64>,
}

impl SecretHash {
    /// The public name of the token, for lists and for revoking it.
    pub fn id(&self) -> String {
        hex::encode(&self.0[..8])
    }
}
