//! What runs have exercised.

use std::fmt;
use std::ops::AddAssign;

macro_rules! totals {
    ($($field:ident,)*) => {
        #[derive(Clone, Copy, Debug, Default, PartialEq)]
        pub struct Totals {
            $(pub $field: u64,)*
        }

        impl AddAssign for Totals {
            fn add_assign(&mut self, other: Totals) {
                $(self.$field += other.$field;)*
            }
        }

        impl fmt::Display for Totals {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                $(writeln!(f, "{:>13} {}", self.$field, stringify!($field).replace('_', " "))?;)*
                Ok(())
            }
        }
    };
}

totals! {
    seeds,
    cluster_ms,
    log_entries,
    answers,
    grants,
    preemptions,
    evictions,
    expiries,
    elections,
    stale_batches,
    doubtful_writes,
    faults,
    restores,
    gathers,
    backfills,
    loans_recalled,
    seeds_with_a_policy,
    reclaims,
    reserves_taken_back,
    defragmentations,
    limits_reached,
    windows_closed,
    evictions_for_reservations,
    busy_queues_removed,
}

impl Totals {
    /// What happened too seldom for passing to mean anything. One seed may lack any of them.
    pub fn too_few(&self) -> Vec<&'static str> {
        let least_per_two_seeds = [
            ("grants", self.grants, 10),
            ("preemptions", self.preemptions, 1),
            ("expiries", self.expiries, 1),
            ("elections", self.elections, 2),
        ];
        let once_in_ten_policies = [
            ("gathers", self.gathers),
            ("backfills", self.backfills),
            ("reclaims", self.reclaims),
            ("reserves taken back", self.reserves_taken_back),
            ("limits reached", self.limits_reached),
            ("windows closed", self.windows_closed),
            ("evictions for reservations", self.evictions_for_reservations),
            ("busy queues removed", self.busy_queues_removed),
        ];
        let usual = least_per_two_seeds.map(|(name, seen, least)| (name, seen, self.seeds / 2 * least));
        let by_policy = once_in_ten_policies.map(|(name, seen)| (name, seen, self.seeds_with_a_policy / 10));
        let lacking = usual.into_iter().chain(by_policy).filter(|(_, seen, least)| seen < least);
        lacking.map(|(name, ..)| name).collect()
    }
}
