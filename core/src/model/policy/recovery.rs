//! The parts of a policy that keep large jobs running, and the spare nodes that follow from them.

use std::collections::{BTreeMap, BTreeSet};

use minicbor::{Decode, Encode};

use crate::model::{LeaseId, Name, Ppm, Slice, Span, Time};

/// The class under which bills show spare nodes that stood idle.
pub const SPARE_CLASS: &str = "spare";

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct RecoveryPolicy {
    /// How long a gang keeps its sound nodes while it waits for a replacement. Zero turns restarts in place off.
    #[n(0)]
    pub hold: Span,
    /// A gang that has made no progress for this long is flagged. Zero flags none.
    #[n(1)]
    pub quiet_after: Span,
    /// The longest grace of a job that may borrow a spare.
    #[n(2)]
    pub spare_grace: Span,
    /// The most spares of one job, as a part of its nodes, rounded up.
    #[n(3)]
    pub max_spares: Ppm,
    #[n(4)]
    pub pools: BTreeMap<Name, SparePool>,
}

/// Whole nodes that are kept ready for any gang that loses one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct SparePool {
    #[n(0)]
    pub size: u32,
    /// Names, or `label=value`. If empty, any node with GPUs.
    #[n(1)]
    pub nodes: BTreeSet<Name>,
    /// This queue pays for the pool, and only the gangs in it and below it may use the pool.
    /// Without one, all gangs may, and the default queue pays.
    #[n(2)]
    pub queue: Option<Name>,
}

impl RecoveryPolicy {
    pub const DEFAULT: RecoveryPolicy = RecoveryPolicy {
        hold: Span::secs(600),
        quiet_after: Span::secs(1_800),
        spare_grace: Span::secs(10),
        max_spares: Ppm(Ppm::WHOLE.0 / 4),
        pools: BTreeMap::new(),
    };

    /// The most spares that a job on so many `nodes` may have.
    pub fn most_spares(&self, nodes: u32) -> u32 {
        (u64::from(nodes) * self.max_spares.0).div_ceil(Ppm::WHOLE.0) as u32
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub enum SpareOwner {
    #[n(0)]
    Job(#[n(0)] LeaseId),
    #[n(1)]
    Pool(#[n(0)] Name),
}

/// Part of a node that is set aside to replace a failed one. Like a backfill reservation it promises nothing: the
/// scheduler decides who may use it meanwhile.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Spare {
    #[n(0)]
    pub slice: Slice,
    /// Jobs that were granted it from this time on have only borrowed it.
    #[n(1)]
    pub since: Time,
}

/// All the spares of one owner.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Spares {
    #[n(0)]
    pub all: Vec<Spare>,
    /// The owner has been charged for their idle GPUs up to this time.
    #[n(1)]
    pub charged: Time,
}

impl std::fmt::Display for SpareOwner {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            SpareOwner::Job(id) => write!(f, "job {id}"),
            SpareOwner::Pool(name) => write!(f, "pool {name}"),
        }
    }
}
