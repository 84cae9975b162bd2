//! Why a command is refused: in Slurm's words, which tools look for, and then in ours, which name the line and the fix.

use std::fmt;

use super::Tool;

/// What Slurm exits with if it cannot read an option.
const BAD_OPTION: u8 = 255;

#[derive(Clone, Debug, PartialEq)]
pub struct Rejection {
    /// Slurm's message, which may have several lines.
    pub headline: String,
    pub detail: Option<String>,
    pub code: u8,
    /// It is one of `getopt_long`'s, which have no "error:" before them.
    is_syntax: bool,
}

impl Rejection {
    pub fn new(headline: impl fmt::Display) -> Rejection {
        Rejection { headline: headline.to_string(), detail: None, code: 1, is_syntax: false }
    }

    pub fn bad_value(headline: impl fmt::Display) -> Rejection {
        Rejection { code: BAD_OPTION, ..Rejection::new(headline) }
    }

    pub(super) fn syntax(headline: String) -> Rejection {
        Rejection { is_syntax: true, ..Rejection::bad_value(headline) }
    }

    pub fn because(self, detail: impl fmt::Display) -> Rejection {
        Rejection { detail: Some(detail.to_string()), ..self }
    }

    /// The arguments of a command as text. A job's command and options must be UTF-8.
    pub fn words(args: &[std::ffi::OsString]) -> Result<Vec<String>, Rejection> {
        let odd =
            |arg: &std::ffi::OsString| Rejection::new(format!("the argument {} is not UTF-8", arg.display()));
        args.iter().map(|arg| arg.to_str().map(Into::into).ok_or_else(|| odd(arg))).collect()
    }

    pub fn failure(&self, tool: Tool) -> crate::slurm::Failure {
        self.lines(tool)
            .into_iter()
            .fold(crate::slurm::Failure::silent(self.code), |failure, line| failure.and_bare(line))
    }

    /// What `tool` prints on stderr.
    pub fn lines(&self, tool: Tool) -> Vec<String> {
        let error = |line: &str| format!("{tool}: error: {line}");
        let mut lines = match self.is_syntax {
            true => vec![format!("{tool}: {}", self.headline)],
            false => self.headline.lines().map(error).collect(),
        };
        lines.extend(self.detail.as_deref().map(error));
        lines.extend(self.is_syntax.then(|| format!("Try \"{tool} --help\" for more information")));
        lines
    }
}

/// For `gpulease submit`, which needs none of Slurm's words.
impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.detail.as_ref().unwrap_or(&self.headline))
    }
}
