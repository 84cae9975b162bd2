//! What a job takes over from the process that submits it, and what is true only on the submitting machine.

use std::io::Write;

use nix::sys::resource::{Resource, getrlimit};

use crate::model::DEFAULTS_VARIABLE;
use crate::wire::api;

const NOT_INHERITED: &str = include_str!("../../python/src/gpulease/_not_inherited.txt");
/// Nobody has chosen this limit on open files, and it is too low for data loaders.
const USUAL_OPEN_FILES: u64 = 1_024;

/// Whether a variable of this name is true beyond the submitting machine.
pub fn is_passed_on(name: &str) -> bool {
    let mut patterns =
        NOT_INHERITED.lines().filter(|line| !line.starts_with('#')).flat_map(str::split_whitespace);
    !name.is_empty()
        && !patterns
            .any(|pattern| pattern.strip_suffix('*').map_or(name == pattern, |start| name.starts_with(start)))
}

/// Each as NAME=VALUE. Inside a job, the defaults that its agent has set are left out unless the job has changed them.
pub fn variables() -> Vec<String> {
    variables_where(is_passed_on)
}

/// The same, for another choice of names.
pub fn variables_where(is_wanted: impl Fn(&str) -> bool) -> Vec<String> {
    let defaults = std::env::var(DEFAULTS_VARIABLE).unwrap_or_default();
    let mut variables = Vec::new();
    for (name, value) in std::env::vars_os() {
        match name.to_str().zip(value.to_str()) {
            Some((name, _)) if !is_wanted(name) => {}
            Some((name, value)) => variables.push(format!("{name}={value}")),
            None if !is_wanted(&name.to_string_lossy()) => {}
            None => {
                let name = name.to_string_lossy().escape_debug().to_string();
                let _closed =
                    writeln!(std::io::stderr(), "the variable {name} is not UTF-8, and is left out");
            }
        }
    }
    variables.retain(|variable| {
        !variable.starts_with('=') && !defaults.split(' ').any(|default| default == variable)
    });
    variables
}

/// The limits on memory, CPU time, processes and file size protect a login machine, and would only harm a job.
pub fn limits() -> api::ProcessLimits {
    let soft = |resource| getrlimit(resource).ok().map(|(soft, _)| soft);
    api::ProcessLimits {
        stack_bytes: soft(Resource::RLIMIT_STACK),
        core_bytes: soft(Resource::RLIMIT_CORE),
        open_files: soft(Resource::RLIMIT_NOFILE).filter(|&most| most != USUAL_OPEN_FILES),
    }
}

pub fn umask() -> Option<u32> {
    super::tree::status(nix::unistd::Pid::this())?.umask
}
