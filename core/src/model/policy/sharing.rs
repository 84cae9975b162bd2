//! The parts of a policy by which teams share a fleet: queues, classes, windows and reservations.

use std::collections::{BTreeMap, BTreeSet};

use minicbor::{Decode, Encode};

use crate::model::{MilliCpus, Name, Node, Quota, Span, UserName};

/// Always there, at the top of the tree, for those who have no other.
pub const DEFAULT_QUEUE: &str = "default";

/// By the name that a list has for each, which starts with `@`.
pub type Groups = BTreeMap<UserName, BTreeSet<UserName>>;

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Sharing {
    #[n(0)]
    pub queues: BTreeMap<Name, Queue>,
    /// Beside the built-in ones, or in their place.
    #[n(1)]
    pub classes: BTreeMap<Name, Class>,
    /// Where two are open and set the same thing, the one whose name sorts last wins.
    #[n(2)]
    pub windows: BTreeMap<Name, Window>,
    #[n(3)]
    pub reservations: BTreeMap<Name, Reservation>,
    /// An IANA name, for windows and for the periods of budgets.
    #[n(4)]
    pub time_zone: Name,
    /// Whether use orders pending jobs of one priority. By default it does.
    #[n(5)]
    pub fair_share: Option<bool>,
    #[n(6)]
    pub half_life: Span,
    /// So much waiting, divided by its nodes, counts as one level of priority in the queue.
    #[n(7)]
    pub ageing: Span,
    #[n(8)]
    pub min_run: Span,
    #[n(9)]
    pub max_preemptions: Option<u32>,
    /// How many pending jobs may gather room at once.
    #[n(10)]
    pub gather_depth: u32,
    /// Any job that can be preempted may borrow backfill reservation, and not only a weaker one.
    #[n(11)]
    pub lend_gathered: bool,
    #[n(12)]
    pub defragment: bool,
    /// Kept from CPU-only work for each free GPU. By default one, from a job that leaves room for that.
    #[n(13)]
    pub cpus_per_gpu: Option<MilliCpus>,
    /// Node labels, from the smallest domain to the largest.
    #[n(14)]
    pub topology: Vec<Name>,
    /// Among equals, those who are expected to use fewer GPU-hours go sooner.
    #[n(15)]
    pub favor_short: bool,
    /// The members of the Unix groups that lists of users name as `@group`. The leader looks them up.
    #[n(16)]
    pub groups: Option<Groups>,
    /// See [`Sharing::slack`].
    #[n(60)]
    pub backfill_slack: Option<Span>,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Queue {
    #[n(0)]
    pub parent: Option<Name>,
    #[n(1)]
    pub weight: u32,
    #[n(2)]
    pub guarantee: Quota,
    #[n(3)]
    pub limit: Quota,
    /// If empty, those of its parent, or at the top everyone.
    #[n(4)]
    pub members: BTreeSet<UserName>,
    #[n(5)]
    pub budget: Option<Budget>,
    /// Added to the priority of the work in it and below it.
    #[n(6)]
    pub priority: i32,
    /// Of the queues below it too.
    #[n(7)]
    pub admins: Option<BTreeSet<UserName>>,
    /// Names, or `label=value`. The work in it and below it runs only there.
    #[n(8)]
    pub nodes: Option<BTreeSet<Name>>,
    /// The time limit of work that asks for none, unless a queue below it has its own.
    #[n(9)]
    pub default_time: Option<Span>,
    #[n(10)]
    pub max_time: Option<Span>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Budget {
    #[n(0)]
    pub gpu_time: GpuTime,
    #[n(1)]
    pub period: Period,
}

/// In GPU-milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(transparent)]
pub struct GpuTime(#[n(0)] pub u64);

/// By the calendar of the policy's time zone. A week starts on Monday.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Period {
    #[n(0)]
    Day,
    #[n(1)]
    Week,
    #[n(2)]
    Month,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Class {
    /// Added to the request's.
    #[n(0)]
    pub priority: i32,
    #[n(1)]
    pub is_preemptible: bool,
    /// The default and the most.
    #[n(2)]
    pub grace: Option<Span>,
    /// The default and the most.
    #[n(3)]
    pub time_limit: Option<Span>,
    /// If empty, everyone.
    #[n(4)]
    pub members: BTreeSet<UserName>,
    /// Kept for this class.
    #[n(5)]
    pub reserve: Quota,
    /// Whether work that can be preempted may use the idle reserve.
    #[n(6)]
    pub lends: bool,
    /// The longest grace of such work.
    #[n(7)]
    pub lend_grace: Option<Span>,
}

/// A part of each week, by the clock on the wall.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Window {
    /// The days on which it opens: bit 0 is Monday.
    #[n(0)]
    pub days: u8,
    /// In minutes from midnight.
    #[n(1)]
    pub from: u16,
    /// Up to 1440. Unless it is above `from`, it is on the next day.
    #[n(2)]
    pub to: u16,
    #[n(3)]
    pub queues: BTreeMap<Name, QueueChange>,
    /// The priority of each.
    #[n(4)]
    pub classes: BTreeMap<Name, i32>,
}

/// What a window replaces.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct QueueChange {
    #[n(0)]
    pub priority: Option<i32>,
    #[n(1)]
    pub weight: Option<u32>,
    #[n(2)]
    pub guarantee: Option<Quota>,
    #[n(3)]
    pub limit: Option<Quota>,
}

/// Nodes, or a number of GPUs, set aside between two dates.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Reservation {
    #[n(0)]
    pub start_unix_ms: u64,
    #[n(1)]
    pub end_unix_ms: u64,
    /// Names, `label=value`, or `*` for all. Only `users` and `queue` run there; with neither, nobody.
    #[n(2)]
    pub nodes: BTreeSet<Name>,
    #[n(3)]
    pub users: BTreeSet<UserName>,
    #[n(4)]
    pub queue: Option<Name>,
    /// Added to the guarantee of `queue`, and of the queues above it.
    #[n(5)]
    pub gpus: Quota,
}

/// Where the calendar stands. The leader works it out and logs it, so no replica reads a time zone.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct CalendarState {
    /// The local date, in days from 1970-01-01.
    #[n(0)]
    pub day: u32,
    /// The local year times twelve, plus the month.
    #[n(1)]
    pub month: u32,
    #[n(2)]
    pub windows: BTreeSet<Name>,
    #[n(3)]
    pub reservations: BTreeSet<Name>,
    #[n(4)]
    pub starts: Option<PeriodStarts>,
}

/// When the present day, week and month began.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct PeriodStarts {
    #[n(0)]
    pub time_zone: Name,
    /// In the order of [`Period::ALL`].
    #[n(1)]
    pub unix_ms: [u64; 3],
}

impl Default for Sharing {
    fn default() -> Sharing {
        Sharing {
            queues: BTreeMap::new(),
            classes: BTreeMap::new(),
            windows: BTreeMap::new(),
            reservations: BTreeMap::new(),
            time_zone: "UTC".into(),
            fair_share: None,
            half_life: Span::secs(86_400),
            ageing: Span::secs(14 * 86_400),
            min_run: Span(0),
            max_preemptions: None,
            gather_depth: 2,
            lend_gathered: false,
            defragment: false,
            favor_short: true,
            backfill_slack: None,
            cpus_per_gpu: None,
            groups: None,
            topology: ["block", "rack", "zone"].map(Name::from).into(),
        }
    }
}

impl Sharing {
    /// The defaults of the formats below [`crate::model::PREDICTION_FORMAT`]. A ledger begins with them, so that
    /// replicas of two versions agree.
    pub fn before_predictions() -> Sharing {
        Sharing {
            half_life: Span::secs(7 * 86_400),
            ageing: Span::secs(86_400),
            gather_depth: 4,
            favor_short: false,
            ..Sharing::default()
        }
    }

    /// The most by which predicted run times may put off a backfill reservation.
    pub fn slack(&self) -> Span {
        self.backfill_slack.unwrap_or(Span::secs(86_400))
    }

    /// The `@group` entries in all its lists of users.
    pub fn named_groups(&self) -> BTreeSet<&UserName> {
        let of_queues = self.queues.values().flat_map(|queue| queue.admins.iter().chain([&queue.members]));
        let of_classes = self.classes.values().map(|class| &class.members);
        let of_reservations = self.reservations.values().map(|reservation| &reservation.users);
        let lists = of_queues.chain(of_classes).chain(of_reservations);
        lists.flatten().filter(|name| name.starts_with('@')).collect()
    }

    /// The members of the groups that `list` names.
    pub fn groups_in<'a>(
        &'a self,
        list: &'a BTreeSet<UserName>,
    ) -> impl Iterator<Item = &'a BTreeSet<UserName>> {
        // `A` is the character after `@`.
        let groups = list.range(UserName::from("@")..UserName::from("A"));
        groups.filter_map(|name| self.groups.as_ref()?.get(name))
    }

    /// Whether `list` has `user`, by name or through a group.
    pub fn lists(&self, list: &BTreeSet<UserName>, user: &UserName) -> bool {
        list.contains(user)
            || (self.groups.is_some() && self.groups_in(list).any(|group| group.contains(user)))
    }
}

impl Default for Queue {
    fn default() -> Queue {
        Queue {
            parent: None,
            weight: 1,
            guarantee: Quota::default(),
            limit: Quota::default(),
            members: BTreeSet::new(),
            budget: None,
            priority: 0,
            admins: None,
            nodes: None,
            default_time: None,
            max_time: None,
        }
    }
}

impl Class {
    /// Whether work that can be preempted, with this grace, may use the idle reserve.
    pub fn lends_for(&self, grace: Span) -> bool {
        self.lends && self.lend_grace.is_none_or(|most| grace <= most)
    }

    pub const BUILT_IN: [&str; 4] = ["training", "inference", "interactive", "best-effort"];

    /// What a class of this name is, as far as the policy does not say.
    pub fn usual(name: &str) -> Class {
        let plain = Class {
            priority: 0,
            is_preemptible: true,
            grace: None,
            time_limit: None,
            members: BTreeSet::new(),
            reserve: Quota::default(),
            lends: true,
            lend_grace: None,
        };
        match name {
            "inference" => Class { priority: 200, is_preemptible: false, ..plain },
            "interactive" => Class { priority: 50, time_limit: Some(Span::secs(8 * 3_600)), ..plain },
            "best-effort" => Class { priority: -200, grace: Some(Span::secs(10)), ..plain },
            _ => plain,
        }
    }
}

impl Window {
    /// `weekday` is 0 on Monday.
    pub fn is_open(&self, weekday: u8, minute: u16) -> bool {
        let opens_on = |day: u8| self.days >> (day % 7) & 1 == 1;
        match self.from < self.to {
            true => opens_on(weekday) && (self.from..self.to).contains(&minute),
            false => {
                (opens_on(weekday) && minute >= self.from) || (opens_on(weekday + 6) && minute < self.to)
            }
        }
    }
}

impl Reservation {
    pub fn covers(&self, node: &Node) -> bool {
        node.is_among(&self.nodes)
    }

    /// `queues` are the user's queue and those above it.
    pub fn admits(&self, sharing: &Sharing, user: &UserName, queues: &[Name]) -> bool {
        sharing.lists(&self.users, user) || self.queue.as_ref().is_some_and(|queue| queues.contains(queue))
    }
}

impl CalendarState {
    /// Without what a replica of `format` could not read.
    pub fn in_format(self, format: crate::model::Format) -> CalendarState {
        CalendarState { starts: self.starts.filter(|_| format >= crate::model::CHARGES_FORMAT), ..self }
    }

    /// A number that is the same throughout one period.
    pub fn number(&self, period: Period) -> u32 {
        match period {
            Period::Day => self.day,
            // The first day was a Thursday.
            Period::Week => self.day.saturating_add(3) / 7,
            Period::Month => self.month,
        }
    }
}

impl Period {
    pub const ALL: [Period; 3] = [Period::Day, Period::Week, Period::Month];

    pub fn as_str(self) -> &'static str {
        match self {
            Period::Day => "day",
            Period::Week => "week",
            Period::Month => "month",
        }
    }
}

impl GpuTime {
    pub const HOUR: GpuTime = GpuTime(3_600_000);
}

/// In GPU-hours, to the thousandth.
impl std::fmt::Display for GpuTime {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        MilliCpus(self.0 / (GpuTime::HOUR.0 / 1_000)).fmt(f)
    }
}
