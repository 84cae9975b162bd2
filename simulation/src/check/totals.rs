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
    seeds_with_an_operator,
    withdrawals,
    expelled_for_maintenance,
    seeds_with_sick_hardware,
    expelled_for_faults,
    recoveries,
    black_hole_verdicts,
    stuck_jobs_given_up,
    thaws,
    killed_frozen,
    drains_ended_by_a_reboot,
    marks_lifted_under_others,
    renumberings,
    jobs_resumed,
    updates,
    requeues,
    time_sliced_neighbours,
    mps_neighbours,
    mig_neighbours,
    instances_made,
    last_seats_taken,
    shares_beside_outsiders,
    seeds_with_training,
    hangs,
    quiet_flags,
    restarts_in_place,
    replacements,
    spares_lent,
    spares_recalled,
    suspicions,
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
        let once_in_two_operators =
            [("withdrawals", self.withdrawals), ("expelled for maintenance", self.expelled_for_maintenance)];
        let once_in_five_sick_fleets = [
            ("expelled for faults", self.expelled_for_faults),
            ("recoveries", self.recoveries),
            ("drains ended by a reboot", self.drains_ended_by_a_reboot),
            ("marks lifted under others", self.marks_lifted_under_others),
            ("renumberings", self.renumberings),
            ("jobs resumed", self.jobs_resumed),
            ("time-sliced neighbours", self.time_sliced_neighbours),
            ("MPS neighbours", self.mps_neighbours),
            ("MIG neighbours", self.mig_neighbours),
            ("instances made", self.instances_made),
            ("last seats taken", self.last_seats_taken),
            ("shares beside outsiders", self.shares_beside_outsiders),
        ];
        let once_in_two_trainings = [
            ("hangs", self.hangs),
            ("restarts in place", self.restarts_in_place),
            ("replacements", self.replacements),
            ("suspicions", self.suspicions),
        ];
        let by_training =
            once_in_two_trainings.map(|(name, seen)| (name, seen, self.seeds_with_training / 2));
        let usual = least_per_two_seeds.map(|(name, seen, least)| (name, seen, self.seeds / 2 * least));
        let by_policy = once_in_ten_policies.map(|(name, seen)| (name, seen, self.seeds_with_a_policy / 10));
        let by_operator =
            once_in_two_operators.map(|(name, seen)| (name, seen, self.seeds_with_an_operator / 2));
        let by_hardware =
            once_in_five_sick_fleets.map(|(name, seen)| (name, seen, self.seeds_with_sick_hardware / 5));
        let lacking = usual
            .into_iter()
            .chain(by_policy)
            .chain(by_operator)
            .chain(by_hardware)
            .chain(by_training)
            .filter(|(_, seen, least)| seen < least);
        lacking.map(|(name, ..)| name).collect()
    }
}
