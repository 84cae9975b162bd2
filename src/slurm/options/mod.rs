//! The options of `sbatch`, `srun` and `salloc`.
//!
//! They come from a script's `#SBATCH` lines, from variables and from the command line, and each of those
//! wins over the one before. [`table`] says which are honoured, dropped with a note, or refused. Values are
//! checked as they are read, so the getters cannot fail.

mod getopt;
mod rejection;
pub mod script;
pub mod table;
pub mod values;
mod variables;

use std::fmt;

pub use rejection::Rejection;
use table::{Fate, Spec, options_of};
use values::Argument;

const HETEROGENEOUS: &str =
    "a job has the same resources on each node; submit each component as a job of its own";

/// Options of which only one may be given. One from a stronger source replaces the others.
const RIVALS: [(&[&str], &str); 2] = [
    (
        &["mem", "mem-per-cpu", "mem-per-gpu"],
        "--mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive.",
    ),
    (&["cpus-per-task", "cpus-per-gpu"], "--cpus-per-gpu is mutually exclusive with --cpus-per-task"),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tool {
    Sbatch,
    Srun,
    Salloc,
}

impl fmt::Display for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Tool::Sbatch => "sbatch",
            Tool::Srun => "srun",
            Tool::Salloc => "salloc",
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    Line { file: String, line: u64 },
    Variable(String),
    CommandLine,
}

/// One option, as it was given.
#[derive(Clone, Debug)]
pub struct Given {
    pub spec: &'static Spec,
    pub value: Option<String>,
    pub origin: Origin,
}

/// `job.sh:3: --time=x`, `SBATCH_TIMELIMIT=x` or `--time=x`.
impl fmt::Display for Given {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.origin {
            Origin::Line { file, line } => write!(f, "{file}:{line}: --{}", self.spec.name)?,
            Origin::Variable(name) => f.write_str(name)?,
            Origin::CommandLine => write!(f, "--{}", self.spec.name)?,
        }
        self.value.iter().try_for_each(|value| write!(f, "={value}"))
    }
}

/// From the weakest to the strongest. Each option is there once.
#[derive(Clone, Debug, Default)]
pub struct Options(Vec<Given>);

impl Options {
    /// The options that `words` begin with, and the words after them.
    pub fn from_words(tool: Tool, words: &[String]) -> Result<(Options, &[String]), Rejection> {
        let (found, rest) = getopt::split(tool, words).map_err(|(_, rejection)| rejection)?;
        let mut options = Options::default();
        for option in found {
            options.add(option.spec, option.value, Origin::CommandLine)?;
        }
        match words.get(rest).is_some_and(|word| word == ":") {
            true => Err(Rejection::new(HETEROGENEOUS)),
            false => Ok((options, &words[rest..])),
        }
    }

    /// Those that variables such as `SBATCH_PARTITION` give. `lookup` reads one variable.
    pub fn from_variables(tool: Tool, lookup: impl Fn(&str) -> Option<String>) -> Result<Options, Rejection> {
        let mut options = Options::default();
        for (variable, name) in variables::variables_of(tool) {
            let spec = options_of(tool).find(|spec| spec.name == name);
            let Some((spec, value)) = spec.zip(lookup(&variable)) else { continue };
            let value = match spec.kind.argument() {
                Argument::None if !variables::turns_on(&value) => continue,
                Argument::Required if value.is_empty() => continue,
                Argument::None => None,
                Argument::Optional | Argument::Required => Some(value).filter(|value| !value.is_empty()),
            };
            options.add(spec, value, Origin::Variable(variable))?;
        }
        Ok(options)
    }

    fn add(&mut self, spec: &'static Spec, value: Option<String>, origin: Origin) -> Result<(), Rejection> {
        let mut given = Given { spec, value, origin };
        if let Some(Err((message, advice))) =
            given.value.as_ref().map(|text| spec.kind.check(spec.name, text))
        {
            return Err(Rejection::bad_value(message).because(format!("{given}: {advice}")));
        }
        // Scripts often have a line for each kind of mail, and Slurm adds them up.
        if let Some(earlier) = self.text(spec.name).filter(|_| spec.name == "mail-type") {
            given.value = given.value.map(|later| format!("{earlier},{later}"));
        }
        self.remove(spec.name);
        self.0.push(given);
        Ok(())
    }

    /// These options, with those of `weaker` wherever they say nothing.
    pub fn over(self, mut weaker: Options) -> Options {
        for given in &self.0 {
            let rivals = RIVALS.iter().find(|(names, _)| names.contains(&given.spec.name));
            rivals.into_iter().flat_map(|(names, _)| *names).for_each(|rival| weaker.remove(rival));
            weaker.remove(given.spec.name);
        }
        weaker.0.extend(self.0);
        weaker
    }

    /// Whether `--mpi` asks for PMI. A type that the tasks cannot be given is refused.
    pub fn has_pmi(&self) -> Result<bool, Rejection> {
        match self.text("mpi").unwrap_or("none") {
            "none" | "openmpi" => Ok(false),
            "pmi2" => Ok(true),
            other => {
                let advice = "the types are none and pmi2; start a program of Open MPI with mpirun";
                let headline = format!("Invalid MPI type '{other}', --mpi=list for acceptable types");
                Err(Rejection::new(headline).because(self.about(&["mpi"], advice)))
            }
        }
    }

    /// Refuses what cannot be honoured, and returns a note for each option that is dropped.
    pub fn check(&self) -> Result<Vec<String>, Rejection> {
        for (names, message) in RIVALS {
            if let [first, second, ..] =
                self.0.iter().filter(|it| names.contains(&it.spec.name)).collect::<Vec<_>>()[..]
            {
                let detail = format!("{second} cannot go with --{}; remove one of them", first.spec.name);
                return Err(Rejection::new(message).because(detail));
            }
        }
        let mut notes = Vec::new();
        for given in &self.0 {
            match given.spec.fate {
                Fate::Honoured => {}
                Fate::Dropped(why) => notes.push(format!("{given} is dropped: {why}")),
                Fate::Refused(why) => {
                    return Err(Rejection::new(format!("{given} cannot be honoured: {why}")));
                }
            }
        }
        Ok(notes)
    }

    /// Gives an option as the command line does, in place of any rival.
    pub fn set(&mut self, tool: Tool, name: &str, value: impl fmt::Display) -> Result<(), Rejection> {
        let (stronger, _) = Options::from_words(tool, &[format!("--{name}={value}")])?;
        *self = stronger.over(std::mem::take(self));
        Ok(())
    }

    pub fn remove(&mut self, name: &str) {
        self.0.retain(|given| given.spec.name != name);
    }

    pub fn retain(&mut self, keeps: impl FnMut(&Given) -> bool) {
        self.0.retain(keeps);
    }

    pub fn get(&self, name: &str) -> Option<&Given> {
        self.last_of(&[name])
    }

    /// The strongest of those with one of these names.
    pub fn last_of(&self, names: &[&str]) -> Option<&Given> {
        self.0.iter().rfind(|given| names.contains(&given.spec.name))
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.get(name)?.value.as_deref()
    }

    pub fn number(&self, name: &str) -> Option<u32> {
        values::number(self.text(name)?)
    }

    pub fn memory_mib(&self, name: &str) -> Option<u64> {
        values::memory_mib(self.text(name)?)
    }

    /// The least and the most of `--nodes`.
    pub fn nodes(&self) -> Option<(u32, u32)> {
        values::node_count(self.text("nodes")?)
    }

    /// `problem`, after the place and the text of the strongest of these options.
    pub fn about(&self, names: &[&str], problem: impl fmt::Display) -> String {
        self.last_of(names).map_or(problem.to_string(), |given| format!("{given}: {problem}"))
    }

    /// What to print in place of running, if `--help`, `--usage` or `--version` was given.
    pub fn information(&self, tool: Tool) -> Option<String> {
        if self.last_of(&["help", "usage", "version"])?.spec.name == "version" {
            return Some(format!("slurm {}\n", super::VERSION));
        }
        let operands = if tool == Tool::Sbatch { "script [args...]" } else { "command [args...]" };
        let lines = options_of(tool).map(|spec| {
            let short = spec.short.map_or("   ".into(), |letter| format!("-{letter},"));
            let value = match spec.kind.argument() {
                Argument::None => "",
                Argument::Optional => "[=VALUE]",
                Argument::Required => "=VALUE",
            };
            let fate = match spec.fate {
                Fate::Honoured => String::new(),
                Fate::Dropped(why) => format!("dropped: {why}"),
                Fate::Refused(why) => format!("refused: {why}"),
            };
            format!("  {short} --{:<28}{fate}", format!("{}{value}", spec.name)).trim_end().to_string() + "\n"
        });
        let lines: String = lines.collect();
        Some(format!(
            "Usage: {tool} [OPTIONS...] {operands}\n\nEach option is as in Slurm, unless it says otherwise.\n{lines}"
        ))
    }
}
