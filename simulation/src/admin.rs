//! An admin who changes a random policy while a run goes on, and the wall clock of its calendar.

use gpulease::ledger::{Ledger, NodeState};
use gpulease::model::{
    Class, Name, NodeName, Policy, Queue, QueueChange, Quota, Reservation, Sharing, Span, UserLimits,
    UserName, Window,
};
use gpulease::wire;

use crate::Rng;
use crate::check::Fact;
use crate::operator::has_marks;
use crate::witness::excluded_until;

const SECOND: u64 = 1_000_000;
/// The last fault has worn off by then.
const RECOVERY: u64 = 12 * SECOND;
/// A window lasts whole minutes, so the wall clock skips this much of the one in which it is open.
const LEAP_MS: u64 = 48_000;
pub const USERS: usize = 4;
/// Each queue, its parent and its member. The last user has only the default queue.
const TREE: [(&str, Option<&str>, Option<usize>); 4] = [
    ("research", None, None),
    ("vision", Some("research"), Some(0)),
    ("speech", Some("research"), Some(1)),
    ("product", None, Some(2)),
];

pub fn user(number: usize) -> UserName {
    format!("user-{number}").as_str().into()
}

/// Every policy lets these users pass and preempt others by their priority. The last user never may.
pub fn has_priority_right(name: &UserName) -> bool {
    *name != user(USERS - 1)
}

/// Odd seeds run under a random policy. Even ones have a plain one, where `progress` can demand the most.
pub struct Admin {
    pub has_policy: bool,
    /// Half of the plain policies turn fair share and `favor_short` off, so that the checkers know the order exactly.
    is_by_age: bool,
    nodes: Vec<NodeName>,
    gpus: u64,
    storm_ends: u64,
    /// When the window opens, in real time.
    opens: u64,
    reservation: Reservation,
    /// At its last look. One look may fall between two passes of the scheduler.
    was_idle: bool,
}

impl Admin {
    pub fn new(seed: u64, nodes: Vec<NodeName>, gpus: u64, storm_ends: u64, rng: &mut Rng) -> Admin {
        let (opens, reservation) = (rng.within(2..14) * SECOND, Reservation::default());
        let mut admin = Admin {
            has_policy: seed % 2 == 1,
            is_by_age: seed.is_multiple_of(4),
            nodes,
            gpus,
            storm_ends,
            opens,
            reservation,
            was_idle: false,
        };
        let start = rng.within(3 * SECOND..20 * SECOND);
        admin.reservation = Reservation {
            start_unix_ms: admin.wall(start) / 1_000 * 1_000,
            end_unix_ms: admin.wall(start + rng.within(2 * SECOND..8 * SECOND)) / 1_000 * 1_000,
            nodes: [(*admin.nodes[rng.index(admin.nodes.len())]).into()].into(),
            users: rng.percent(60).then(|| user(rng.index(USERS))).into_iter().collect(),
            ..Reservation::default()
        };
        admin
    }

    /// The true wall clock. It reads a minute past the first midnight when the window opens.
    pub fn wall(&self, real: u64) -> u64 {
        (60 * SECOND + real - self.opens) / 1_000 + if real > self.opens + 6 * SECOND { LEAP_MS } else { 0 }
    }

    /// The queue and class for a request by `user`. Either may have been removed when it arrives.
    pub fn choices(user: usize, rng: &mut Rng) -> (Option<Name>, Option<Name>) {
        let own = TREE.iter().find(|(.., member)| *member == Some(user)).filter(|_| rng.percent(30));
        let class = rng.percent(30).then(|| rng.pick(&["serving", "urgent", "scavenger"]).into());
        (own.map(|(name, ..)| (*name).into()), class)
    }

    /// Called once a second. When only pending jobs are left after the storm, the policy may be keeping
    /// them out for good: the checkers are asked whether it is, and then it is lifted.
    pub fn act(&mut self, now: u64, ledger: &Ledger, rng: &mut Rng) -> (Option<Fact>, Option<Policy>) {
        if self.has_policy && now < self.storm_ends {
            return (None, rng.percent(10).then(|| self.policy(rng)));
        }
        let is_idle = ledger.live_count() > 0
            && ledger.leases(0, false).all(|lease| lease.is_queued() && lease.kept().is_none())
            && ledger.nodes("").all(NodeState::is_open)
            && !has_marks(ledger);
        let is_stalled = std::mem::replace(&mut self.was_idle, is_idle) && is_idle;
        if !self.has_policy || now < self.storm_ends + RECOVERY || !is_stalled {
            return (None, None);
        }
        let pending = ledger.queue().filter(|lease| lease.wants_resources());
        let ready = pending.filter(|it| excluded_until(ledger, it) <= ledger.now()).map(|it| it.id).collect();
        (Some(Fact::Stalled { ready }), Some(self.plain_policy()))
    }

    pub fn plain_policy(&self) -> Policy {
        let right = UserLimits { priority_over_others: Some(true), ..UserLimits::default() };
        Policy {
            users: (0..USERS)
                .map(user)
                .filter(has_priority_right)
                .map(|user| (user, right.clone()))
                .collect(),
            sharing: Sharing {
                fair_share: self.is_by_age.then_some(false),
                favor_short: !self.is_by_age,
                ..Sharing::default()
            },
            ..Policy::default()
        }
    }

    pub fn policy(&self, rng: &mut Rng) -> Policy {
        let mut sharing = Sharing {
            queues: self.queues(rng),
            min_run: Span::millis(rng.pick(&[0, 0, 400, 1_500])),
            max_preemptions: rng.pick(&[None, None, Some(1), Some(2)]),
            gather_depth: rng.pick(&[0, 1, 4, 4, 4]),
            lend_gathered: rng.percent(50),
            defragment: rng.percent(50),
            favor_short: rng.percent(60),
            ageing: Span::secs(rng.pick(&[2, 3_600, 3_600])),
            half_life: Span::secs(rng.pick(&[10, 3_600])),
            ..Sharing::default()
        };
        let plain = || Class::usual("training");
        let reserve = if rng.percent(50) { Quota::of(1) } else { Quota::default() };
        sharing.classes.extend([
            ("serving".into(), Class { priority: 2, is_preemptible: false, ..plain() }),
            ("urgent".into(), Class { reserve, lends: rng.percent(80), ..plain() }),
            ("scavenger".into(), Class { priority: -2, ..plain() }),
        ]);
        if sharing.queues.contains_key("product") && rng.percent(70) {
            let guarantee = rng.within(0..self.gpus / 2 + 1);
            let change = QueueChange {
                priority: Some(rng.pick(&[-2, 0, 2])),
                weight: Some(5),
                guarantee: Some(Quota::of(guarantee)),
                limit: Some(Quota::of(rng.within(guarantee..self.gpus + 1))),
            };
            let (queues, classes) = ([("product".into(), change)].into(), Default::default());
            sharing.windows.insert("peak".into(), Window { days: 0x7f, from: 1, to: 2, queues, classes });
        }
        sharing.reservations.extend(rng.percent(60).then(|| ("course".into(), self.reservation.clone())));
        wire::policy_from(&wire::policy_to(&Policy { sharing, ..self.plain_policy() }))
            .expect("a valid policy")
    }

    /// Now and then a queue with a member is left out.
    fn queues(&self, rng: &mut Rng) -> std::collections::BTreeMap<Name, Queue> {
        let research = rng.within(0..self.gpus + 1);
        let vision = rng.within(0..research + 1);
        let (speech, product) = (rng.within(0..research - vision + 1), self.gpus - research);
        let missing = rng.index(2 * TREE.len());
        let queues = TREE.into_iter().zip([research, vision, speech, product]).enumerate();
        let queues = queues.filter(|(at, _)| *at == 0 || *at != missing);
        let queues = queues.map(|(_, ((name, parent, member), guarantee))| {
            let limit = rng.percent(40).then(|| Quota::of(rng.within(guarantee.max(1)..self.gpus + 1)));
            let queue = Queue {
                admins: None,
                parent: parent.map(Name::from),
                weight: rng.pick(&[1, 1, 3]),
                guarantee: if guarantee > 0 { Quota::of(guarantee) } else { Quota::default() },
                limit: limit.unwrap_or_default(),
                members: member.map(user).into_iter().collect(),
                budget: None,
                priority: rng.pick(&[0, 0, 0, 1]),
                ..Queue::default()
            };
            (name.into(), queue)
        });
        queues.collect()
    }
}
