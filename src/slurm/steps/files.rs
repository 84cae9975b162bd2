//! Where a step's tasks read and write: `--input`, `--output` and `--error`.
//!
//! As in Slurm, a file whose name depends on the task or the node is opened on the node. `srun` itself opens any other.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

use crate::launch::{self, Destination};
use crate::slurm::options::{Options, Rejection};
use crate::wire::api::{Lease, StepTask};

/// What Slurm puts for `%a` outside an array.
const NO_INDEX: u64 = 4_294_967_294;
const WIDEST: usize = 10;

#[derive(Clone, Copy)]
enum Stream<'a> {
    /// That of `srun`, for all tasks or for one.
    Own(Option<u32>),
    None,
    File(&'a str),
}

/// One task, as the marks in a file's name tell of it.
pub struct Place<'a> {
    pub job: &'a Lease,
    pub step: u32,
    pub node: usize,
    pub node_name: &'a str,
    pub task: u32,
}

pub struct Files<'a> {
    input: Stream<'a>,
    outputs: [Stream<'a>; 2],
    pub appends: bool,
    /// Labels are added here, so the files are written here too.
    has_labels: bool,
    has_stdin: bool,
    opened: BTreeMap<String, Arc<File>>,
    input_file: Option<File>,
}

impl Place<'_> {
    /// The path, and whether it depends on the task or its node.
    fn expand(&self, pattern: &str) -> (String, bool) {
        if pattern.contains('\\') {
            return (pattern.replace('\\', ""), false);
        }
        let (id, job) = (self.job.id, self.job.job.clone().unwrap_or_default());
        let (mut path, mut rest, mut is_own) = (String::new(), pattern, false);
        while let Some((before, after)) = rest.split_once('%') {
            let (digits, after) =
                after.split_at(after.find(|c: char| !c.is_ascii_digit()).unwrap_or(after.len()));
            let (width, mut marks) = (digits.parse().unwrap_or(0).min(WIDEST), after.chars());
            let (padded, mark) = (|number: u64| format!("{number:0width$}"), marks.next());
            path += before;
            path += &match mark {
                Some('j') => padded(id),
                Some('J') => format!("{}.{}", padded(id), self.step),
                Some('A') => padded(job.array.unwrap_or(id)),
                Some('a') => padded(job.array_index.map_or(NO_INDEX, Into::into)),
                Some('s') => padded(self.step.into()),
                Some('t') => padded(self.task.into()),
                Some('n') => padded(self.node as u64),
                Some('N') => self.node_name.into(),
                Some('u') => job.run_as.clone(),
                Some('x') => self.job.request.as_ref().map_or("", |request| request.name()).into(),
                Some('%') => "%".into(),
                unknown => format!("%{digits}{}", String::from_iter(unknown)),
            };
            is_own |= matches!(mark, Some('t' | 'n' | 'N'));
            rest = marks.as_str();
        }
        (path + rest, is_own)
    }
}

fn cannot_open(what: &str, path: &str, error: io::Error) -> Rejection {
    Rejection::new(format!("Could not open {what} file {path}: {error}"))
}

impl<'a> Files<'a> {
    pub fn of(options: &'a Options) -> Files<'a> {
        let stream = |name| {
            options.text(name).map(|text| match text.to_lowercase().as_str() {
                "all" | "-" => Stream::Own(None),
                "none" => Stream::None,
                _ => text.parse().map_or(Stream::File(text), |task| Stream::Own(Some(task))),
            })
        };
        let usual = Stream::Own(options.has("pty").then_some(0));
        let output = stream("output").unwrap_or(usual);
        Files {
            input: stream("input").unwrap_or(usual),
            outputs: [output, stream("error").unwrap_or(output)],
            appends: options.text("open-mode").is_some_and(|mode| mode.starts_with(['a', 'A'])),
            has_labels: options.has("label"),
            has_stdin: launch::has_stdin(),
            opened: BTreeMap::new(),
            input_file: None,
        }
    }

    fn open(&mut self, what: &str, path: String) -> Result<Destination, Rejection> {
        if !self.opened.contains_key(&path) {
            let flags = if self.appends { 0 } else { nix::libc::O_TRUNC };
            let file = File::options().create(true).append(true).custom_flags(flags).open(&path);
            self.opened.insert(path.clone(), file.map_err(|error| cannot_open(what, &path, error))?.into());
        }
        Ok(Destination::File(self.opened[&path].clone()))
    }

    /// Sets the streams of `task`, and returns where `srun` is to put its output.
    pub fn connect(&mut self, place: &Place, task: &mut StepTask) -> Result<[Destination; 2], Rejection> {
        let is_meant = |only: Option<u32>| only.is_none_or(|only| only == place.task);
        match self.input {
            Stream::Own(only) => task.has_input = self.has_stdin && is_meant(only),
            Stream::None => {}
            Stream::File(pattern) => match place.expand(pattern) {
                (path, true) => task.stdin = Some(path),
                (path, false) => {
                    if self.input_file.is_none() {
                        self.input_file =
                            Some(File::open(&path).map_err(|error| cannot_open("stdin", &path, error))?);
                    }
                    task.has_input = true;
                }
            },
        }
        let [output, error] = self.outputs;
        let mut destination = |stream, what, own: Destination, on_node: &mut Option<String>| match stream {
            Stream::Own(only) if is_meant(only) => Ok(own),
            Stream::Own(_) | Stream::None => Ok(Destination::Nowhere),
            Stream::File(pattern) => match place.expand(pattern) {
                (path, true) if !self.has_labels => {
                    *on_node = Some(path);
                    // The task may have something to say before it has opened the file.
                    Ok(own)
                }
                (path, _) => self.open(what, path),
            },
        };
        Ok([
            destination(output, "stdout", Destination::Stdout, &mut task.stdout)?,
            destination(error, "stderr", Destination::Stderr, &mut task.stderr)?,
        ])
    }

    /// What the tasks that take input get.
    pub fn into_input(self) -> Box<dyn Read + Send> {
        self.input_file.map_or_else(|| Box::new(io::stdin()) as Box<dyn Read + Send>, |file| Box::new(file))
    }
}
