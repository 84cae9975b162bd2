//! The secrets with which agents and coordinators join. Who is a coordinator is Raft's own matter.

use crate::ledger::{Effects, Ledger};
use crate::model::{EventKind, Invitation, Refusal, RefusalKind, SecretHash, limits};

impl Ledger {
    /// The invitation, if it is still good at `unix_ms`.
    pub fn invitation(&self, hash: &SecretHash, unix_ms: u64) -> Result<&Invitation, Refusal> {
        let problem = match self.invitations.get(hash).filter(|it| it.expires_unix_ms > unix_ms) {
            Some(invitation) if invitation.revoked_unix_ms.is_none() => return Ok(invitation),
            Some(_) => "has been revoked",
            None => "has expired, is for a removed coordinator, or is not of this cluster",
        };
        let advice = "an admin makes a new one with `gpulease cluster add` or `gpulease cluster invite`";
        Err(Refusal::new(RefusalKind::Unauthenticated, format!("the join token {problem}; {advice}")))
    }

    /// In the order of their ids. Some may have expired.
    pub fn invitations(&self) -> impl Iterator<Item = &Invitation> {
        self.invitations.values()
    }

    /// False only if the coordinator is known never to have joined, and so to lack the CA's key.
    pub fn may_have_joined(&self, id: u64) -> bool {
        self.invitation_of(id).is_none_or(|invitation| invitation.uses != Some(0))
    }

    fn invitation_of(&self, id: u64) -> Option<&Invitation> {
        self.invitations().find(|it| it.coordinator.as_ref().is_some_and(|(other, _)| *other == id))
    }

    fn invitation_mut(&mut self, hash: &SecretHash) -> Result<&mut Invitation, Refusal> {
        let unknown = || Refusal::new(RefusalKind::NotFound, "there is no such join token");
        self.invitations.get_mut(hash).ok_or_else(unknown)
    }

    pub(crate) fn use_invitation(&mut self, hash: &SecretHash) -> Result<(), Refusal> {
        let invitation = self.invitation_mut(hash)?;
        invitation.uses = invitation.uses.map(|uses| uses.saturating_add(1));
        Ok(())
    }

    pub(crate) fn revoke_invitation(&mut self, hash: &SecretHash) -> Result<(), Refusal> {
        let unix_ms = self.unix_ms();
        self.invitation_mut(hash)?.revoked_unix_ms.get_or_insert(unix_ms);
        Ok(())
    }

    pub fn last_coordinator(&self) -> u64 {
        self.last_coordinator
    }

    pub(crate) fn uninvite(&mut self, id: u64) {
        if let Some(hash) = self.invitation_of(id).map(|invitation| invitation.hash) {
            self.invitations.remove(&hash);
        }
    }

    pub(crate) fn invite(&mut self, new: &Invitation, effects: &mut Effects) -> Result<(), Refusal> {
        let mut open = self.invitations.clone();
        let expired = self.invitations.values().filter(|it| it.expires_unix_ms <= self.unix_ms());
        expired.for_each(|it| drop(open.remove(&it.hash)));
        if open.contains_key(&new.hash) {
            return Refusal::conflict("this secret has been used before; generate a new one");
        }
        if open.len() >= limits::INVITATIONS {
            return Err(Refusal::full(RefusalKind::Conflict, "join tokens", limits::INVITATIONS));
        }
        let whom = match &new.coordinator {
            // A vote that was given under an id must never be given again.
            Some((id, _)) if *id <= self.last_coordinator => {
                return Refusal::conflict(format!("id {id} was given before"));
            }
            Some((id, address)) => {
                self.last_coordinator = *id;
                format!("coordinator {id} at {address}")
            }
            None => "agents".into(),
        };
        self.invitations = open.update(new.hash, new.clone());
        self.announce(EventKind::Invited(whom.as_str().into()), Some(&new.by), effects);
        Ok(())
    }
}
