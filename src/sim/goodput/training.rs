//! The arithmetic of a job that loads its last checkpoint, and then takes steps and saves in turn.

use crate::model::Span;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Training {
    /// Not zero.
    pub step: Span,
    /// The job takes no steps while it saves.
    pub save: Span,
    /// From the start of its processes until it can take a step.
    pub load: Span,
    /// Not zero.
    pub steps_per_checkpoint: u64,
}

/// How far an attempt has got.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Position {
    pub steps: u64,
    pub checkpoints: u64,
    /// Since its last checkpoint, or since it finished loading.
    pub unsaved: Span,
    /// Since its last step or checkpoint, or since it finished loading.
    pub quiet: Span,
    pub is_saving: bool,
}

/// Where a job's time has gone.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Times {
    /// Steps that were not lost.
    pub kept: Span,
    /// Writing the checkpoints of those steps.
    pub saving: Span,
    /// From an attempt's last checkpoint until its fault.
    pub redone: Span,
    /// From a fault until the job's notice.
    pub detection: Span,
    /// From the end of one attempt until the grant of the next.
    pub waiting: Span,
    /// Stopping under notice, starting and loading.
    pub restart: Span,
}

impl Times {
    pub fn named(&self) -> [(&'static str, Span); 6] {
        [
            ("kept", self.kept),
            ("saving", self.saving),
            ("redone", self.redone),
            ("detection", self.detection),
            ("waiting", self.waiting),
            ("restart", self.restart),
        ]
    }

    pub fn total(&self) -> Span {
        Span(self.named().iter().map(|(_, span)| span.0).sum())
    }

    /// From 0 to 1.
    pub fn goodput(&self) -> f64 {
        self.kept.0 as f64 / self.total().0.max(1) as f64
    }
}

impl Training {
    /// The same job with about `interval` of steps between two saves.
    pub fn saving_every(self, interval: Span) -> Training {
        Training { steps_per_checkpoint: ((interval.0 + self.step.0 / 2) / self.step.0).max(1), ..self }
    }

    /// From the end of one save until the start of the next.
    pub fn interval(&self) -> Span {
        Span(self.step.0 * self.steps_per_checkpoint)
    }

    /// Of an attempt that has run undisturbed for `age`, unless it is still loading.
    pub fn position(&self, age: Span) -> Option<Position> {
        let (worked, interval) = (age.0.checked_sub(self.load.0)?, self.interval().0);
        let (checkpoints, unsaved) = (worked / (interval + self.save.0), worked % (interval + self.save.0));
        let unsaved_steps = unsaved.min(interval) / self.step.0;
        Some(Position {
            steps: checkpoints * self.steps_per_checkpoint + unsaved_steps,
            checkpoints,
            unsaved: Span(unsaved),
            quiet: Span(unsaved - unsaved_steps * self.step.0),
            is_saving: unsaved >= interval,
        })
    }

    /// Counts the time of an attempt until a fault stopped its work at `age`.
    pub fn count_lost_attempt(&self, times: &mut Times, age: Span) {
        times.redone.0 += self.count_until_last_checkpoint(times, age).0;
    }

    /// Counts the time of the attempt that is still at work when the simulation ends.
    pub fn count_last_attempt(&self, times: &mut Times, age: Span) {
        let unsaved = self.count_until_last_checkpoint(times, age);
        let steps = unsaved.min(self.interval());
        times.kept.0 += steps.0;
        times.saving.0 += unsaved.0 - steps.0;
    }

    /// Returns the time since that checkpoint.
    fn count_until_last_checkpoint(&self, times: &mut Times, age: Span) -> Span {
        times.restart.0 += age.min(self.load).0;
        let Some(position) = self.position(age) else { return Span(0) };
        times.kept.0 += position.checkpoints * self.interval().0;
        times.saving.0 += position.checkpoints * self.save.0;
        position.unsaved
    }
}
