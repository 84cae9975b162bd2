//! Fuzz targets for the parsers and decoders. Each takes any bytes, and panics at a broken promise.
//!
//! `cargo test` runs them on seeded mutations of their samples, and `fuzz/` runs them under libFuzzer.

mod binary;
mod hardware;
mod samples;
mod slurm;
mod text;

pub use binary::{image, messages, proposal};
pub use slurm::{slurm_config, slurm_options, slurm_queries, slurm_script};
pub use text::{amounts, gpu_report, job_flags, node_list, policy, trace};

pub struct Target {
    pub name: &'static str,
    /// Returns whether the input was accepted.
    pub run: fn(&[u8]) -> bool,
    /// Valid inputs to start from.
    pub samples: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: [Target; 13] = [
    Target { name: "job_flags", run: job_flags, samples: samples::job_flags },
    Target { name: "gpu_report", run: gpu_report, samples: samples::gpu_reports },
    Target { name: "amounts", run: amounts, samples: samples::amounts },
    Target { name: "node_list", run: node_list, samples: samples::node_lists },
    Target { name: "trace", run: trace, samples: samples::traces },
    Target { name: "policy", run: policy, samples: samples::policies },
    Target { name: "messages", run: messages, samples: samples::messages },
    Target { name: "proposal", run: proposal, samples: samples::proposals },
    Target { name: "image", run: image, samples: samples::images },
    Target { name: "slurm_options", run: slurm_options, samples: slurm::command_lines },
    Target { name: "slurm_script", run: slurm_script, samples: slurm::scripts },
    Target { name: "slurm_queries", run: slurm_queries, samples: slurm::queries },
    Target { name: "slurm_config", run: slurm_config, samples: slurm::configs },
];

/// A refusal may quote its input, but must not flood a terminal or send it commands.
fn check_message(message: &str) {
    assert!(message.len() < 1_500 && !message.contains(gpulease::model::Name::is_control), "{message:?}");
}
