//! The flags that keep a job running through failures and hangs, from a command line or a batch script.

use super::amounts;
use crate::model::{Invalid, Span, limits};
use crate::wire::{api, within};

#[derive(clap::Args, Clone, Default)]
#[group(skip)]
pub struct RecoveryFlags {
    /// Run it again this often if it fails or hangs [default: 0; 1 on several nodes or with --stall; 3 with both]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    pub retries: Option<String>,
    /// Stop it as hung once it has gone this long without output, a checkpoint or, if it reports steps, a step.
    /// auto learns the limit from its steps
    #[arg(long, value_name = "DURATION|auto", allow_hyphen_values = true)]
    pub stall: Option<String>,
    /// How long a slow start or a long save may take before it counts as hung [default: 5 times --stall, or 30m with auto]
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    pub stall_start: Option<String>,
    /// Keep this many more nodes ready to replace its own. Other jobs may borrow them, and you pay while they are idle
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    pub spares: Option<String>,
}

fn stall_ms(field: &str, span: Span) -> Result<u64, Invalid> {
    within(field, span, limits::LEAST_STALL, limits::MAX_TERM).map(Span::as_millis)
}

impl RecoveryFlags {
    /// These flags, and those of `weaker` that these leave open.
    pub fn over(self, weaker: RecoveryFlags) -> RecoveryFlags {
        RecoveryFlags {
            retries: self.retries.or(weaker.retries),
            stall: self.stall.or(weaker.stall),
            stall_start: self.stall_start.or(weaker.stall_start),
            spares: self.spares.or(weaker.spares),
        }
    }

    pub fn retries(&self) -> Result<Option<u32>, Invalid> {
        self.retries
            .as_deref()
            .map(|text| amounts::whole_within(0, limits::RETRIES)("retries", text))
            .transpose()
    }

    fn spares(&self) -> Result<u32, Invalid> {
        self.spares.as_deref().map_or(Ok(0), |text| amounts::whole_within(0, limits::SPARES)("spares", text))
    }

    fn limit_ms(&self) -> Result<Option<u64>, Invalid> {
        let Some(text) = self.stall.as_deref().filter(|text| !text.trim().eq_ignore_ascii_case("auto"))
        else {
            return Ok(None);
        };
        let unknown =
            |_| Invalid::value("stall", text, "is not a limit; write a duration like 90s or 10m, or auto");
        stall_ms("stall", amounts::duration("stall", text).map_err(unknown)?).map(Some)
    }

    fn start_ms(&self) -> Result<Option<u64>, Invalid> {
        let read = |text| stall_ms("stall-start", amounts::duration("stall-start", text)?);
        self.stall_start.as_deref().map(read).transpose()
    }

    /// Checks each value by itself.
    pub fn check_values(&self) -> Result<(), Invalid> {
        self.retries().and(self.spares()).and(self.limit_ms()).and(self.start_ms()).map(drop)
    }

    /// Sets the call's `stall`, `spares` and `retries`. A job that asks to recover gets the usual number of
    /// retries, even where the call had none because Slurm gives none.
    pub fn apply(&self, call: &mut api::SubmitJobRequest) -> Result<(), Invalid> {
        let stall = api::Stall { limit_ms: self.limit_ms()?, start_ms: self.start_ms()? };
        if self.stall.is_none() && stall.start_ms.is_some() {
            return Err(Invalid::new(
                "stall-start",
                "needs --stall; without that, no job is stopped as hung",
            ));
        }
        call.stall = self.stall.is_some().then_some(stall);
        call.spares = self.spares()?;
        let asks_to_recover = call.stall.is_some() || call.spares > 0;
        call.retries = self.retries()?.or(call.retries.filter(|_| !asks_to_recover));
        Ok(())
    }
}
