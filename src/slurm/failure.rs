//! Why one of Slurm's commands failed, in Slurm's form and with its exit code.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use crate::client;
use crate::input::FileError;
use crate::model::Invalid;

pub type Outcome = Result<(), Failure>;

/// Tools recognise an outage by these words.
const UNREACHABLE: &str = "Unable to contact slurm controller (connect failure)";

#[derive(Debug)]
pub struct Failure {
    code: u8,
    lines: Vec<Line>,
}

#[derive(Debug)]
enum Line {
    /// Printed after `NAME: error: `.
    Error(String),
    Bare(String),
}

impl Failure {
    /// Prints `NAME: error: MESSAGE`, and exits with 1.
    pub fn new(message: impl Display) -> Failure {
        Failure::silent(1).and(message)
    }

    /// Prints the message alone, and exits with 1.
    pub fn bare(message: impl Display) -> Failure {
        Failure::silent(1).and_bare(message)
    }

    pub fn silent(code: u8) -> Failure {
        Failure { code, lines: Vec::new() }
    }

    /// Adds a line `NAME: error: MESSAGE`.
    pub fn and(mut self, message: impl Display) -> Failure {
        self.lines.push(Line::Error(message.to_string()));
        self
    }

    /// Adds a line with the message alone.
    pub fn and_bare(mut self, message: impl Display) -> Failure {
        self.lines.push(Line::Bare(message.to_string()));
        self
    }

    pub fn with_code(self, code: u8) -> Failure {
        Failure { code, ..self }
    }

    /// Why a call failed. For an outage it starts with Slurm's words.
    pub fn cause(error: &client::Error) -> String {
        match error {
            client::Error::Unreachable { .. } => format!("{UNREACHABLE}: {error}"),
            _ => error.to_string(),
        }
    }

    pub fn report(&self, command: &str) -> ExitCode {
        for line in &self.lines {
            match line {
                Line::Error(message) => print_line(&format!("{command}: error: {message}")),
                Line::Bare(message) => print_line(message),
            }
        }
        self.code.into()
    }
}

pub(super) fn print_line(text: &str) {
    let _closed = io::stderr().write_all(format!("{}\n", super::plain(text)).as_bytes());
}

impl Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let messages = self.lines.iter().map(|(Line::Error(message) | Line::Bare(message))| message.as_str());
        f.write_str(&messages.collect::<Vec<_>>().join("; "))
    }
}

impl From<client::Error> for Failure {
    fn from(error: client::Error) -> Failure {
        Failure::new(Failure::cause(&error))
    }
}

impl From<Invalid> for Failure {
    fn from(invalid: Invalid) -> Failure {
        Failure::new(invalid)
    }
}

impl From<FileError> for Failure {
    fn from(error: FileError) -> Failure {
        Failure::new(error)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Failure {
        match error.kind() {
            // The reader, such as `head`, has all that it wants.
            io::ErrorKind::BrokenPipe => Failure::silent(0),
            _ => Failure::new(error),
        }
    }
}
