//! Measures a job's memory and CPU time.
//!
//! The kernel's own peak for a cgroup counts cached files, and so reaches the limit of any job that reads much. So the
//! cgroup's other memory is sampled, and the largest peak of a single process covers what falls between the samples.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::cgroup::Cgroup;
use super::orders::Running;
use crate::client::now;
use crate::model::{Span, Time};
use crate::process::tree::Tree;

const SAMPLE_EVERY: Span = Span::secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostUse {
    pub max_memory_mib: Option<u64>,
    pub cpu_ms: Option<u64>,
}

#[derive(Default)]
pub struct Meter {
    next_sample: Option<Time>,
    /// That of a container which is outside the job's cgroup, once it has been found.
    container_cgroup: Option<Cgroup>,
    max_memory_bytes: Option<u64>,
    cpu_time: Option<Duration>,
}

fn is_outside(job: &Running) -> bool {
    job.plan.footprint.container.as_ref().is_some_and(|container| !container.is_in_job_cgroup(&job.account))
}

impl Meter {
    /// To be called often. A short job is over before the first sample.
    pub fn sample(&mut self, job: &Running) {
        if now() < *self.next_sample.get_or_insert(now() + SAMPLE_EVERY) {
            return;
        }
        self.next_sample = Some(now() + SAMPLE_EVERY);
        let footprint = &job.plan.footprint;
        let cgroup = match is_outside(job) {
            false => Some(&footprint.cgroup),
            true => {
                if self.container_cgroup.is_none() && !footprint.is_pulling() {
                    self.container_cgroup =
                        footprint.in_container(&Tree::read()).first().map(|&pid| Cgroup::of_process(pid));
                }
                self.container_cgroup.as_ref()
            }
        };
        self.max_memory_bytes = self.max_memory_bytes.max(cgroup.and_then(Cgroup::memory_in_use));
        self.cpu_time = self.cpu_time.max(cgroup.and_then(Cgroup::cpu_time));
    }

    /// To be called once all the job's processes have been collected.
    pub fn total(&self, job: &Running) -> HostUse {
        let collected = (!is_outside(job)).then(|| job.children.usage());
        let largest_process = collected.map(|usage| usage.max_resident_bytes);
        let cpu_time = self.cpu_time.max(collected.map(|usage| usage.cpu_time));
        HostUse {
            max_memory_mib: self.max_memory_bytes.max(largest_process).map(|bytes| bytes.div_ceil(1 << 20)),
            cpu_ms: cpu_time.map(|time| time.as_millis() as u64),
        }
    }
}
