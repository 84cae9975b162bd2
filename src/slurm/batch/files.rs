//! The names of a batch job's files. Marks that are known at submission are replaced here, and the rest by its agent.

use crate::slurm::options::{Options, Rejection};
use crate::wire::api;

/// What Slurm puts for `%a` outside an array.
const NO_INDEX: &str = "4294967294";

pub struct Files {
    /// As [`api::Program`] takes them.
    pub output: String,
    pub error: Option<String>,
    pub input: Option<String>,
    /// With Slurm's marks, for `scontrol show job`.
    pub shown_output: String,
    pub shown_error: String,
}

fn for_agent(pattern: &str, name: &str, is_array: bool) -> String {
    let literal = |text: &str| text.replace('%', "%%");
    if pattern.eq_ignore_ascii_case("none") {
        return "/dev/null".into();
    }
    // In Slurm, a backslash anywhere turns all marks off.
    if pattern.contains('\\') {
        return literal(&pattern.replace('\\', ""));
    }
    let (mut translated, mut rest) = (String::new(), pattern);
    while let Some((before, after)) = rest.split_once('%') {
        let (width, after) = after.split_at(after.find(|c: char| !c.is_ascii_digit()).unwrap_or(after.len()));
        let mut marks = after.chars();
        translated += before;
        translated += &match marks.next() {
            Some('j' | 'J') => format!("%{width}j"),
            Some('a') if !is_array => NO_INDEX.into(),
            Some(mark @ ('A' | 'a' | 'N' | 'u')) => format!("%{width}{mark}"),
            Some('n' | 't') => format!("%{width}r"),
            Some('x') => literal(name),
            Some('s') => "batch".into(),
            Some('%') => "%%".into(),
            unknown => format!("%%{width}{}", String::from_iter(unknown)),
        };
        rest = marks.as_str();
    }
    translated + rest
}

impl Files {
    pub fn of(options: &Options, call: &api::SubmitJobRequest) -> Result<Files, Rejection> {
        if let Some(name) =
            ["output", "error", "input"].into_iter().find(|name| options.text(name) == Some(""))
        {
            return Err(Rejection::new(options.about(&[name], "this needs a path")));
        }
        let is_array = !call.array.is_empty();
        let name = call.request.as_ref().map_or("", api::Request::name);
        let output =
            options.text("output").unwrap_or(if is_array { "slurm-%A_%a.out" } else { "slurm-%j.out" });
        let translate = |pattern: &str| for_agent(pattern, name, is_array);
        Ok(Files {
            output: translate(output),
            error: options.text("error").map(translate),
            input: options.text("input").map(translate),
            shown_output: output.into(),
            shown_error: options.text("error").unwrap_or(output).into(),
        })
    }
}
