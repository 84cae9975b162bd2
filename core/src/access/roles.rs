//! The role that a call needs.

use crate::model::{Caller, Refusal, RefusalKind, Role};

/// Whose token a call takes. Whether they may touch a given lease or node is checked later.
#[derive(Clone, Copy, PartialEq)]
pub enum Needs {
    /// The call judges its token itself: it needs no quorum, or the token is an invitation or a sign-in code.
    OwnCheck,
    AnyToken,
    Viewer,
    User,
    Operator,
    Admin,
    Agent,
    Login,
}

impl Needs {
    pub fn check(self, Caller { user, role, .. }: &Caller) -> Result<(), Refusal> {
        let forbidden = |message: String| Err(Refusal::new(RefusalKind::Forbidden, message));
        match (self, role) {
            (Needs::OwnCheck | Needs::AnyToken, _) | (_, Role::Admin) => Ok(()),
            (Needs::Agent, Role::Agent) | (Needs::Login, Role::Login) => Ok(()),
            (_, Role::Agent) => {
                forbidden("this is an agent's token, which is good only for `gpulease agent`".into())
            }
            (_, Role::Login) => forbidden(
                "this is a login node's token, which is good only for `gpulease login-server`".into(),
            ),
            (Needs::Agent | Needs::Login, _) => {
                let role = if self == Needs::Agent { Role::Agent } else { Role::Login }.as_str();
                forbidden(format!(
                    "{user}'s token is not for a node; an admin makes one with `gpulease token create --role {role} --user NODE`"
                ))
            }
            (Needs::Admin, _) => Err(Refusal::admins_only(user)),
            (Needs::Operator, role) if !role.may_operate() => Err(Refusal::operators_only(user)),
            (Needs::User, Role::Viewer) => {
                forbidden(format!("{user}'s token is a viewer's, which can change nothing"))
            }
            (Needs::Viewer | Needs::User | Needs::Operator, _) => Ok(()),
        }
    }
}
