//! Tests of the pure core and of input checks. They need no process, socket or clock.

/// A struct literal for the API's messages, which are `non_exhaustive`.
macro_rules! message {
    ($kind:ident { $($field:ident: $value:expr),* $(,)? }) => {{
        let mut message = gpulease::wire::api::$kind::default();
        $(message.$field = $value;)*
        message
    }};
}

mod amounts;
mod bounds;
mod case;
mod changes;
mod cluster;
mod dependencies;
mod families;
mod files;
mod hardware;
mod imports;
mod jobs;
mod ledger;
mod links;
mod messages;
mod naive;
mod placement;
mod policy;
mod properties;
mod recovery;
mod replay;
mod sbatch;
mod scale;
mod script;
mod sharing;
mod sign_ins;
mod traces;
mod why_idle;
