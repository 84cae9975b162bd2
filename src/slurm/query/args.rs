//! Reads a command line as `getopt_long` does: options may follow operands, and be cut short.

use std::time::Duration;

use super::quoted;
use crate::model::host_list;
use crate::slurm::{CLUSTER, Failure, VERSION};

/// The most names that one host list may stand for.
pub const MOST_HOSTS: usize = 100_000;
const ON_EVERY_COMMAND: &str = "help usage V/version";

pub struct Syntax {
    pub name: &'static str,
    pub purpose: &'static str,
    /// Options with spaces between them, such as `j/jobs/job=`: a letter, the name, and other names for it.
    /// A final `=` means that it needs a value, and a `?` that it may have one.
    pub options: &'static str,
    /// The same for Slurm's options that cannot be honoured, each group with the reason.
    pub refused: &'static [(&'static str, &'static str)],
    /// Variables, and the option that each gives unless the command line does.
    pub variables: &'static [(&'static str, &'static str)],
}

#[derive(Clone, Copy)]
struct Spec {
    text: &'static str,
    refusal: Option<&'static str>,
}

impl Spec {
    fn names(self) -> impl Iterator<Item = &'static str> {
        self.text.trim_end_matches(['=', '?']).split('/').filter(|name| name.len() > 1)
    }

    fn name(self) -> &'static str {
        self.names().next().unwrap_or_default()
    }

    fn letter(self) -> Option<char> {
        self.text.chars().next().filter(|_| self.text[1..].starts_with('/'))
    }

    fn needs_value(self) -> bool {
        self.text.ends_with('=')
    }

    fn takes_value(self) -> bool {
        self.text.ends_with(['=', '?'])
    }
}

impl Syntax {
    fn specs(&self) -> impl Iterator<Item = Spec> {
        let honoured = [(self.options, None), (ON_EVERY_COMMAND, None)].into_iter();
        let groups = honoured.chain(self.refused.iter().map(|&(options, why)| (options, Some(why))));
        groups
            .flat_map(|(options, refusal)| options.split_whitespace().map(move |text| Spec { text, refusal }))
    }

    fn misuse(&self, problem: String) -> Failure {
        let name = self.name;
        Failure::bare(format!("{name}: {problem}"))
            .and_bare(format!("Try \"{name} --help\" for more information"))
    }

    fn by_name(&self, typed: &str, word: &str) -> Result<Spec, Failure> {
        let fitting: Vec<_> =
            self.specs().filter(|spec| spec.names().any(|name| name.starts_with(typed))).collect();
        match (fitting.iter().find(|spec| spec.names().any(|name| name == typed)), &fitting[..]) {
            (Some(spec), _) | (None, [spec]) => Ok(*spec),
            (None, []) => Err(self.misuse(format!("unrecognized option '{}'", quoted(word)))),
            (None, _) => {
                let names: String = fitting.iter().map(|spec| format!(" '--{}'", spec.name())).collect();
                Err(self.misuse(format!("option '{}' is ambiguous; possibilities:{names}", quoted(word))))
            }
        }
    }
}

#[derive(Clone)]
pub struct Args {
    syntax: &'static Syntax,
    /// In the order given. A switch has an empty value.
    options: Vec<(&'static str, String)>,
    pub operands: Vec<String>,
}

impl Args {
    pub fn parse(syntax: &'static Syntax, words: &[String]) -> Result<Args, Failure> {
        let mut args = Args { syntax, options: Vec::new(), operands: Vec::new() };
        let mut words = words.iter().map(String::as_str);
        while let Some(word) = words.next() {
            if word == "--" {
                args.operands.extend(words.by_ref().map(Into::into));
            } else if let Some(long) = word.strip_prefix("--") {
                let (typed, value) =
                    long.split_once('=').map_or((long, None), |(name, value)| (name, Some(value)));
                let spec = syntax.by_name(typed, word)?;
                let misuse =
                    |problem| syntax.misuse(format!("option '--{}' {problem} an argument", spec.name()));
                let value = match value {
                    Some(_) if !spec.takes_value() => return Err(misuse("doesn't allow")),
                    None if spec.needs_value() => words.next().ok_or_else(|| misuse("requires"))?,
                    value => value.unwrap_or_default(),
                };
                args.add(spec, value)?;
            } else if word.len() > 1 && word.starts_with('-') {
                args.add_letters(&word[1..], &mut words)?;
            } else {
                args.operands.push(word.into());
            }
        }
        for &(variable, name) in syntax.variables {
            // `--format` and `--Format` are two ways to say one thing.
            let is_given = args.options.iter().any(|(given, _)| given.eq_ignore_ascii_case(name));
            if let Some(value) = std::env::var(variable).ok().filter(|_| !is_given) {
                args.options.insert(0, (name, value));
            }
        }
        args.check_cluster()?;
        Ok(args)
    }

    fn add_letters<'a>(
        &mut self,
        letters: &'a str,
        words: &mut impl Iterator<Item = &'a str>,
    ) -> Result<(), Failure> {
        let (syntax, mut letters) = (self.syntax, letters.chars());
        while let Some(letter) = letters.next() {
            let misuse = |problem| syntax.misuse(format!("{problem} -- '{}'", quoted(&letter.to_string())));
            let spec = syntax.specs().find(|spec| spec.letter() == Some(letter));
            let spec = spec.ok_or_else(|| misuse("invalid option"))?;
            match letters.as_str() {
                "" if spec.needs_value() => {
                    self.add(spec, words.next().ok_or_else(|| misuse("option requires an argument"))?)?;
                }
                rest if spec.takes_value() => return self.add(spec, rest),
                _ => self.add(spec, "")?,
            }
        }
        Ok(())
    }

    fn add(&mut self, spec: Spec, value: &str) -> Result<(), Failure> {
        if let Some(why) = spec.refusal {
            return Err(Failure::new(format!("--{} is not supported by gpulease: {why}", spec.name())));
        }
        self.options.push((spec.name(), value.into()));
        Ok(())
    }

    fn check_cluster(&self) -> Result<(), Failure> {
        match self.list("clusters").iter().find(|name| !["all", "-1", CLUSTER].contains(&name.as_str())) {
            Some(name) => Err(Failure::new(format!("No cluster '{}' known by database.", quoted(name)))
                .and(format!("there is one cluster, and its name is {CLUSTER}"))),
            None => Ok(()),
        }
    }

    /// What `--help`, `--usage` or `--version` prints.
    pub fn information(&self) -> Option<Vec<String>> {
        if self.has("version") {
            return Some(vec![format!("slurm {VERSION}")]);
        }
        let line = |spec: Spec| {
            let letter = spec.letter().map_or("   ".into(), |letter| format!("-{letter},"));
            let value = if spec.needs_value() {
                "=VALUE"
            } else if spec.takes_value() {
                "[=VALUE]"
            } else {
                ""
            };
            format!("  {letter} --{}{value}", spec.name())
        };
        let Syntax { name, purpose, .. } = self.syntax;
        let head = [
            format!("Usage: {name} [OPTIONS]"),
            format!("{purpose}. This is gpulease's {name}; these options mean what they do in Slurm:"),
        ];
        let options = self.syntax.specs().filter(|spec| spec.refusal.is_none()).map(line);
        (self.has("help") || self.has("usage")).then(|| head.into_iter().chain(options).collect())
    }

    pub fn has(&self, name: &str) -> bool {
        self.value(name).is_some()
    }

    /// The last that was given.
    pub fn value(&self, name: &str) -> Option<&str> {
        self.values(name).last()
    }

    pub fn values(&self, name: &str) -> impl Iterator<Item = &str> {
        self.options.iter().filter(move |(given, _)| *given == name).map(|(_, value)| value.as_str())
    }

    /// The parts between commas, of every time that the option was given.
    pub fn list(&self, name: &str) -> Vec<String> {
        self.values(name)
            .flat_map(|value| value.split(','))
            .filter(|part| !part.is_empty())
            .map(Into::into)
            .collect()
    }

    /// Like [`Args::list`], with the name of its account for each numeric user id.
    pub fn users(&self, name: &str) -> Vec<String> {
        let account = |user: &str| nix::unistd::User::from_uid(user.parse::<u32>().ok()?.into()).ok()?;
        self.list(name).into_iter().map(|user| account(&user).map_or(user, |account| account.name)).collect()
    }

    pub fn hosts(&self, name: &str) -> Result<Vec<String>, Failure> {
        self.value(name).map_or(Ok(Vec::new()), hosts)
    }

    pub fn interval(&self) -> Result<Option<Duration>, Failure> {
        let read = |text: &str| match text.parse::<u32>() {
            Ok(seconds @ 1..) => Ok(Duration::from_secs(seconds.into())),
            _ => Err(Failure::new(format!("--iterate={} is not a number of seconds from 1", quoted(text)))),
        };
        self.value("iterate").map(read).transpose()
    }

    pub fn refuse_operands_after(&self, count: usize) -> Result<(), Failure> {
        match self.operands.get(count) {
            Some(word) => Err(Failure::new(format!("Unrecognized option: {}", quoted(word)))),
            None => Ok(()),
        }
    }
}

/// The names of a host list, whose parts Slurm also lets white space divide.
pub fn hosts(list: &str) -> Result<Vec<String>, Failure> {
    let mut names = Vec::new();
    for part in list.split_whitespace() {
        names.extend(host_list::expand("the host list", part, MOST_HOSTS - names.len())?);
    }
    names.retain(|name| !name.is_empty());
    Ok(names)
}
