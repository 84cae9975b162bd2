//! What a job's processes write without the shim seeing it: output that goes to files, and the bulk of a save.
//!
//! It reads only the kernel's counters in `/proc`, and never asks a file system. A job often hangs because one does.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use nix::unistd::Pid;

use crate::model::{Span, Time};
use crate::process::tree::{self, Tree};
use crate::shim::Footprint;

/// Logs and heartbeats stay below this, and even a slow save does not.
const BULK_BYTES_PER_SECOND: u64 = 256 << 10;

/// What has happened since the last sample.
#[derive(Clone, Copy, Default)]
pub struct Writes {
    /// A file that is the stdout or stderr of some process has been written to.
    pub has_output: bool,
    pub has_bulk: bool,
    /// Some process waits in the kernel, as in the `fsync` that ends a save.
    pub is_blocked: bool,
}

pub struct Sampler {
    sampled_at: Time,
    /// By the calls that write, and by the pages that were made dirty, as through `mmap`.
    written_bytes: [u64; 2],
    positions: BTreeMap<PathBuf, u64>,
}

fn field(text: &str, name: &str) -> u64 {
    text.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok()).unwrap_or(0)
}

/// Looks at all the machine's processes only where there is no cheaper way.
fn processes(footprint: &Footprint) -> BTreeSet<Pid> {
    if footprint.is_apart() {
        return footprint.all_processes(&Tree::read());
    }
    match footprint.cgroup.version() {
        Some(_) => footprint.cgroup.pids().into_iter().collect(),
        None => footprint.processes(&Tree::read_own().unwrap_or_else(Tree::read)),
    }
}

impl Sampler {
    pub fn new(now: Time) -> Sampler {
        Sampler { sampled_at: now, written_bytes: [0; 2], positions: BTreeMap::new() }
    }

    pub fn sample(&mut self, footprint: &Footprint, now: Time) -> Writes {
        let (mut written_bytes, mut positions) = ([0; 2], BTreeMap::new());
        let mut is_blocked = false;
        for pid in processes(footprint) {
            let read = |name: &str| fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap_or_default();
            // A parent takes over the counts of a child that has exited, so the sums go on.
            let counters = read("io");
            written_bytes[0] += field(&counters, "wchar:");
            written_bytes[1] += field(&counters, "write_bytes:");
            is_blocked |= tree::stat(pid).is_some_and(|stat| stat.state == 'D');
            for descriptor in [1, 2] {
                // Pipes and terminals stay at zero.
                if let position @ 1.. = field(&read(&format!("fdinfo/{descriptor}")), "pos:")
                    && let Ok(path) = fs::read_link(format!("/proc/{pid}/fd/{descriptor}"))
                {
                    let furthest = positions.entry(path).or_insert(position);
                    *furthest = position.max(*furthest);
                }
            }
        }
        let elapsed = (now - self.sampled_at).max(Span::millis(100));
        let bulk = BULK_BYTES_PER_SECOND * elapsed.as_millis() / 1_000;
        let has_bulk = written_bytes.iter().zip(self.written_bytes).any(|(&new, old)| new >= old + bulk);
        let has_output = positions.iter().any(|(path, position)| Some(position) > self.positions.get(path));
        *self = Sampler { sampled_at: now, written_bytes, positions };
        Writes { has_output, has_bulk, is_blocked }
    }
}
