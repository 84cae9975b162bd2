//! Finds a gang's slice on one node without reading all the others.
//!
//! The scheduler asks that of each node in turn, which would take a time quadratic in the gang's size.

use std::fmt;
use std::sync::OnceLock;

use crate::model::{NodeName, Slice};

/// Up to so many slices are simply read in turn.
const FEW: usize = 16;

/// The positions of one lease's slices, in the order of their nodes' names. It is derived when first
/// needed, and is neither stored nor compared.
#[derive(Default)]
pub struct SliceIndex(OnceLock<Box<Positions>>);

/// Behind a thin pointer, since every lease has room for one.
struct Positions(Vec<usize>);

impl SliceIndex {
    /// `slices` must have the same nodes in the same order at every call.
    pub fn find<'a>(&self, slices: &'a [Slice], node: &NodeName) -> Option<&'a Slice> {
        if slices.len() <= FEW {
            return slices.iter().find(|slice| slice.node == *node);
        }
        let Positions(positions) = &**self.0.get_or_init(|| {
            let mut positions: Vec<_> = (0..slices.len()).collect();
            positions.sort_by_key(|&at| &slices[at].node);
            Box::new(Positions(positions))
        });
        let found = positions.binary_search_by_key(&node, |&at| &slices[at].node).ok()?;
        Some(&slices[positions[found]])
    }
}

/// A lease is copied in order to be changed, so the copy starts without an index.
impl Clone for SliceIndex {
    fn clone(&self) -> SliceIndex {
        SliceIndex::default()
    }
}

impl PartialEq for SliceIndex {
    fn eq(&self, _: &SliceIndex) -> bool {
        true
    }
}

impl Eq for SliceIndex {}

impl fmt::Debug for SliceIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SliceIndex")
    }
}
