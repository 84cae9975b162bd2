//! Reads `slurm.conf`, a `sacctmgr dump` and `sacctmgr -P show qos` into records of `Key=Value`.

use std::path::{Path, PathBuf};

use crate::input::{FileError, Source, fits};
use crate::model::Name;

const MOST_FILES: usize = 256;
/// The keys of `slurm.conf` that start a record, which takes the rest of their line.
const STARTS: [(&str, Kind); 5] = [
    ("partitionname", Kind::Partition),
    ("nodename", Kind::Node),
    ("nodeset", Kind::NodeSet),
    ("downnodes", Kind::Other),
    ("frontendname", Kind::Other),
];
const OF_DUMP: [(&str, Kind); 5] = [
    ("cluster", Kind::Cluster),
    ("parent", Kind::Parent),
    ("account", Kind::Account),
    ("user", Kind::User),
    ("qos", Kind::Qos),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// One setting of the whole cluster, whose key is also its name.
    Setting,
    Partition,
    Node,
    NodeSet,
    Other,
    Cluster,
    Parent,
    Account,
    User,
    Qos,
}

#[derive(Clone)]
pub struct Record {
    pub kind: Kind,
    pub name: String,
    /// Those that have not been taken yet.
    pub settings: Vec<(String, String)>,
    path: PathBuf,
    line: u64,
}

/// The start of a value, for a message.
pub fn quoted(text: &str) -> String {
    crate::slurm::plain(&text.chars().take(60).collect::<String>())
}

impl Record {
    /// Removes the setting with any of these keys, which have spaces between them. The last one counts.
    pub fn take(&mut self, keys: &str) -> Option<String> {
        let is_meant =
            |(key, _): &mut (String, String)| keys.split(' ').any(|it| it.eq_ignore_ascii_case(key));
        self.settings.extract_if(.., is_meant).last().map(|(_, value)| value)
    }

    /// Puts back a setting that cannot be carried over, so that it is named with the others.
    pub fn leave(&mut self, key: &str, value: &str) {
        self.settings.push((key.into(), value.into()));
    }

    pub fn error(&self, problem: impl ToString) -> FileError {
        FileError { path: self.path.clone(), line: Some(self.line), problem: problem.to_string() }
    }

    pub fn place(&self) -> String {
        format!("{}:{}", self.path.display(), self.line)
    }

    pub fn checked_name(&self) -> Result<String, FileError> {
        Name::parse("the name", &self.name)
            .map(|name| name.to_string())
            .map_err(|invalid| self.error(invalid))
    }
}

/// Without comments, and with each line that ends in a backslash joined to the next.
fn logical_lines(text: &str) -> Vec<(u64, String)> {
    let (mut lines, mut is_continued) = (Vec::<(u64, String)>::new(), false);
    for (number, line) in (1..).zip(text.lines()) {
        let is_dump = dump_kind(line).is_some();
        let comment =
            line.match_indices('#').map(|(at, _)| at).find(|&at| !is_dump && !line[..at].ends_with('\\'));
        let line = line[..comment.unwrap_or(line.len())].trim_end().replace("\\#", "#");
        let start = line.strip_suffix('\\').unwrap_or(&line);
        match lines.last_mut().filter(|_| is_continued) {
            Some((_, before)) => before.push_str(start),
            None => lines.push((number, start.trim_start().into())),
        }
        is_continued = start != line;
    }
    lines.retain(|(_, line)| !line.trim().is_empty());
    lines
}

/// `Key=Value Key="a value"`, where there may be spaces around the `=`. The error is what is left.
fn pairs(line: &str) -> Result<Vec<(String, String)>, &str> {
    let (mut pairs, mut rest) = (Vec::new(), line.trim());
    let is_key =
        |key: &str| !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "_.+-".contains(c));
    while !rest.is_empty() {
        let (key, after) = rest.split_once('=').filter(|(key, _)| is_key(key.trim())).ok_or(rest)?;
        let text = after.trim_start();
        let (value, after) =
            match (text.strip_prefix('"'), text.split_once(char::is_whitespace).unwrap_or((text, ""))) {
                (Some(quoted), _) => quoted.split_once('"').ok_or(rest)?,
                // As in `Nodes= State=UP`.
                (None, (word, _)) if text != after && word.contains('=') && !pairs.is_empty() => ("", text),
                (None, split) => split,
            };
        pairs.push((key.trim().into(), value.into()));
        rest = after.trim_start();
    }
    Ok(pairs)
}

fn dump_kind(line: &str) -> Option<(Kind, &str)> {
    let (word, rest) = line.split_once('-')?;
    OF_DUMP
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(word.trim()))
        .map(|(_, kind)| (*kind, rest.trim()))
}

/// `'name':Key=Value:Key='a:value'`. A part without a `=` belongs to the value before it, as in `gres/gpu:a100=2`.
fn dump_fields(text: &str) -> (String, Vec<(String, String)>) {
    let mut quote = None;
    let mut parts = text.split(|c: char| {
        quote = if quote == Some(c) { None } else { quote.or(Some(c).filter(|c| "'\"".contains(*c))) };
        c == ':' && quote.is_none()
    });
    let unquoted = |text: &str| text.trim().trim_matches(['\'', '"']).to_string();
    let (name, mut settings) = (unquoted(parts.next().unwrap_or_default()), Vec::<(String, String)>::new());
    for part in parts.filter(|part| !part.trim().is_empty()) {
        match (part.split_once('='), settings.last_mut()) {
            (pair, Some((_, value))) if pair.is_none() || value.ends_with("gres/gpu") => {
                *value += &format!(":{}", part.trim())
            }
            (pair, _) => {
                settings.push(pair.map_or((part.into(), String::new()), |(key, value)| {
                    (key.trim().into(), unquoted(value))
                }))
            }
        }
    }
    (name, settings)
}

pub struct Reader<'a> {
    /// Reads a file that another includes.
    pub open: &'a dyn Fn(&Path) -> Result<Source, FileError>,
    pub records: Vec<Record>,
    pub files: usize,
}

impl Reader<'_> {
    pub fn read(&mut self, source: &Source) -> Result<(), FileError> {
        let mut columns: Option<Vec<String>> = None;
        for (line, text) in logical_lines(&source.text) {
            let record = |kind, name: &str, settings| Record {
                kind,
                name: name.into(),
                settings,
                path: source.path.clone(),
                line,
            };
            let (first_word, rest) = text.split_once(char::is_whitespace).unwrap_or((&text, ""));
            if first_word.eq_ignore_ascii_case("include") {
                self.include(rest.trim().trim_matches('"'), &record(Kind::Other, "", Vec::new()))?;
            } else if text.starts_with("Name|") {
                columns = Some(text.split('|').map(Into::into).collect());
            } else if let Some(columns) = columns.as_ref().filter(|_| text.contains('|')) {
                let cells = columns.iter().cloned().zip(text.split('|').map(String::from));
                let settings = cells.skip(1).filter(|(_, value)| !value.is_empty()).collect();
                self.records.push(record(Kind::Qos, text.split('|').next().unwrap_or_default(), settings));
            } else if let Some((kind, fields)) = dump_kind(&text) {
                let (name, settings) = dump_fields(fields);
                self.records.push(record(kind, &name, settings));
            } else {
                let unreadable =
                    |rest| source.error(line, format!("\"{}\" is not of the form Key=Value", quoted(rest)));
                let mut settings = pairs(&text).map_err(unreadable)?;
                match STARTS
                    .iter()
                    .find(|(key, _)| settings.first().is_some_and(|it| key.eq_ignore_ascii_case(&it.0)))
                {
                    Some(&(_, Kind::Other)) => self.records.push(record(Kind::Other, "", settings)),
                    Some(&(_, kind)) => {
                        let (_, name) = settings.remove(0);
                        self.records.push(record(kind, &name, settings));
                    }
                    None => self.records.extend(
                        settings.into_iter().map(|it| record(Kind::Setting, &it.0.clone(), vec![it])),
                    ),
                }
            }
        }
        Ok(())
    }

    fn include(&mut self, name: &str, from: &Record) -> Result<(), FileError> {
        let cluster = self
            .records
            .iter()
            .rfind(|it| it.kind == Kind::Setting && it.name.eq_ignore_ascii_case("ClusterName"));
        let name = name.replace("%c", &cluster.map(|it| it.settings[0].1.to_lowercase()).unwrap_or_default());
        let beside = from.path.parent().unwrap_or(Path::new(""));
        let path = beside.join(&name);
        let file_name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let mut paths = vec![path.clone()];
        if file_name.contains('*') {
            let listed = std::fs::read_dir(Path::new(".").join(path.parent().unwrap_or(beside)))
                .into_iter()
                .flatten()
                .flatten();
            paths = listed
                .filter(|it| fits(&file_name, &it.file_name().to_string_lossy()))
                .map(|it| it.path())
                .collect();
            paths.sort();
        }
        for path in paths {
            self.files += 1;
            if self.files > MOST_FILES {
                return Err(
                    from.error(format!("over {MOST_FILES} files are included; does one include itself?"))
                );
            }
            // The files may have been copied together from /etc/slurm.
            let source =
                (self.open)(&path).or_else(|error| (self.open)(&beside.join(&file_name)).map_err(|_| error));
            let missing = |error: FileError| {
                from.error(format!(
                    "the included file {} {}; put it beside this one, or remove the line",
                    quoted(&name),
                    error.problem
                ))
            };
            self.read(&source.map_err(missing)?)?;
        }
        Ok(())
    }
}
