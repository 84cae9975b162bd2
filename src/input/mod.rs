//! Reads what people type and the files that they save: amounts, node lists, traces and policies.
//!
//! A file reads the same whatever its separator, encoding, line ends or letter case. What is
//! ambiguous is refused with its file and line, never guessed.

pub mod amounts;
mod begin;
mod jobs;
mod models;
pub mod moments;
mod nodes;
mod policy;
#[cfg(feature = "program")]
mod recovery;
mod requests;
mod table;
mod text;
mod traces;

use std::fmt;
use std::path::{Path, PathBuf};

pub use crate::wire::shell_quoted;
pub use begin::parse_begin;
pub use jobs::{
    After, Awaited, JobId, JobRange, fits, index_list, parse_array, parse_mount, parse_on_timeout,
    parse_warning,
};
pub use models::capability_of;
pub use nodes::{
    SIMULATED_CPU_MILLI, SIMULATED_MEMORY_MIB, parse_labels, parse_nodes, simulated_node, simulated_nodes,
    stand_in_uuid,
};
pub use policy::{date, instant, parse_policy, policy_json, policy_settings, policy_text};
#[cfg(feature = "program")]
pub use recovery::RecoveryFlags;
pub use requests::parse_requests;
pub use text::{Source, decode};
pub use traces::{Faults, parse_fault_log, parse_faults, parse_trace, wall_time};

/// A fault in a file, and where it is.
#[derive(Debug)]
pub struct FileError {
    pub path: PathBuf,
    pub line: Option<u64>,
    pub problem: String,
}

impl FileError {
    pub fn new(path: &Path, problem: impl fmt::Display) -> FileError {
        FileError { path: path.into(), line: None, problem: problem.to_string() }
    }
}

impl fmt::Display for FileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "{}:{line}: {}", self.path.display(), self.problem),
            None => write!(f, "{}: {}", self.path.display(), self.problem),
        }
    }
}

impl std::error::Error for FileError {}
