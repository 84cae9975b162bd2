//! The stages of a rotation of the CA, and the removed coordinators that make one due.

use std::collections::BTreeSet;

use minicbor::{Decode, Encode};

use crate::ledger::Ledger;
use crate::model::{CaChange, Refusal, Rotation, RotationStage};

#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct CaState {
    #[n(0)]
    pub rotation: Option<Rotation>,
    /// Of the last call that began or changed a rotation. Its retry may come after the end, and must begin no other.
    #[n(1)]
    request_id: Option<u64>,
    /// The coordinators whose removal has been asked for, and that may have the key of a trusted CA.
    #[n(2)]
    key_holders: BTreeSet<u64>,
}

impl Ledger {
    pub fn rotation(&self) -> Option<&Rotation> {
        self.ca.rotation.as_ref()
    }

    pub fn is_rotation_retry(&self, request_id: u64) -> bool {
        self.ca.request_id == Some(request_id)
    }

    /// A removal may have been refused, so some of these may still be members.
    pub fn ca_key_holders(&self) -> &BTreeSet<u64> {
        &self.ca.key_holders
    }

    /// Whether the rotation is at `revision`, and clients have had their time to learn of the new CA.
    fn may_advance_rotation(&self, revision: u64) -> bool {
        self.rotation().is_some_and(|rotation| {
            let has_waited = rotation.stage != RotationStage::Announced || self.now() >= rotation.switch_at;
            rotation.revision == revision && has_waited && self.halt.is_none()
        })
    }

    pub(crate) fn change_ca(&mut self, change: &CaChange) -> Result<(), Refusal> {
        let now = self.now();
        match *change {
            CaChange::Begin {
                request_id,
                ref certificate,
                revision,
                wait,
                waits_for_agents,
                ref members,
            } => {
                if self.ca.rotation.is_some() {
                    return Refusal::conflict(
                        "another rotation is under way; `gpulease cluster ca` shows it",
                    );
                }
                if let Some(halt) = &self.halt {
                    return Refusal::conflict(halt.to_string());
                }
                self.ca.rotation = Some(Rotation {
                    certificate: certificate.clone(),
                    stage: RotationStage::Announced,
                    revision,
                    switch_at: now + wait,
                    waits_for_agents,
                    shuts_out: self
                        .ca
                        .key_holders
                        .iter()
                        .copied()
                        .filter(|id| !members.contains(id))
                        .collect(),
                });
                self.ca.request_id = Some(request_id);
            }
            CaChange::Reschedule { request_id, wait, skips_agents } => {
                let Some(rotation) = &mut self.ca.rotation else {
                    return Refusal::conflict("no rotation is under way");
                };
                rotation.switch_at = wait.map_or(rotation.switch_at, |wait| now + wait);
                rotation.waits_for_agents &= !skips_agents;
                self.ca.request_id = Some(request_id);
            }
            CaChange::Advance(revision) => {
                let may_advance = self.may_advance_rotation(revision);
                let Some(rotation) = self.ca.rotation.take_if(|_| may_advance) else {
                    return Refusal::conflict("the rotation cannot go on yet");
                };
                match rotation.stage.next() {
                    Some(stage) => {
                        self.ca.rotation =
                            Some(Rotation { stage, revision: revision.saturating_add(1), ..rotation })
                    }
                    None => self.ca.key_holders.retain(|id| !rotation.shuts_out.contains(id)),
                }
            }
            CaChange::NoteKeyHolder(id) => {
                self.ca.key_holders.insert(id);
            }
        }
        Ok(())
    }

    /// A backup has only the key that signed when it was made, so a restored cluster keeps that CA.
    pub(crate) fn abandon_rotation(&mut self) {
        self.ca.rotation = None;
    }
}
