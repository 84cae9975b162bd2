//! CSV with named columns.

use csv::{ReaderBuilder, StringRecord};

use super::{FileError, Source, amounts};
use crate::model::{Invalid, Mib, MilliCpus};

const SEPARATORS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// Rows of titles and notes that may stand above the header.
const MAX_PREAMBLE: usize = 50;

/// The names that a column may have; the first is the one that messages use.
pub type Column = &'static [&'static str];

/// One row, without the blank space around its cells.
pub struct Row<'a> {
    header: &'a [String],
    cells: &'a StringRecord,
    pub line: u64,
}

/// "GPU Memory (MiB)" is `gpu_memory_mib`.
fn column_name(cell: &str) -> String {
    let words = cell.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("_").to_lowercase()
}

fn records(text: &str, separator: u8) -> impl Iterator<Item = (u64, StringRecord)> {
    let reader = ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .trim(csv::Trim::All)
        .from_reader(text.as_bytes());
    // Text in memory, in rows of any length, cannot fail to read.
    let records = reader.into_records().flatten().filter(|record| record.iter().any(|cell| !cell.is_empty()));
    records.map(move |record| {
        // The position is that of any empty lines before the record.
        let (line, byte) = record.position().map_or((0, 0), |at| (at.line(), at.byte() as usize));
        (line + text.bytes().skip(byte).take_while(|&byte| byte == b'\n').count() as u64, record)
    })
}

/// The line of a row whose open quote would silently swallow all the rows after it.
fn unclosed_quote(text: &str, separator: u8) -> Option<u64> {
    if !text.contains('"') {
        return None;
    }
    let extended = format!("{text}\nend");
    let (line, _) = records(&extended, separator).last()?;
    (line < extended.lines().count() as u64).then_some(line)
}

fn names(record: &StringRecord) -> Vec<String> {
    record.iter().map(column_name).collect()
}

fn matching(header: &[String], column: Column) -> usize {
    header.iter().filter(|name| column.contains(&name.as_str())).count()
}

fn score(header: &[String], columns: &[Column]) -> usize {
    columns.iter().filter(|column| matching(header, column) > 0).count()
}

/// Each row that could be the header, with its separator and line.
fn headers(text: &str) -> impl Iterator<Item = (u8, u64, Vec<String>)> {
    SEPARATORS.into_iter().flat_map(move |separator| {
        let first = records(text, separator).take(MAX_PREAMBLE);
        first.map(move |(line, record)| (separator, line, names(&record)))
    })
}

/// The most of `columns` that one row near the top names.
pub fn count_columns(source: &Source, columns: &[Column]) -> usize {
    headers(&source.text).map(|(.., header)| score(&header, columns)).max().unwrap_or(0)
}

/// Reads each row. The header is the first row that names the most of `required`, then of `known`.
pub fn read<T>(
    source: &Source,
    required: &[Column],
    known: &[Column],
    mut read_row: impl FnMut(&Row<'_>) -> Result<T, Invalid>,
) -> Result<Vec<T>, FileError> {
    let best = headers(&source.text).min_by_key(|(_, line, header)| {
        (std::cmp::Reverse((score(header, required), score(header, known))), *line)
    });
    let Some((separator, header_line, header)) = best else {
        return Err(FileError::new(&source.path, "is empty"));
    };

    if let Some(missing) = required.iter().find(|column| matching(&header, column) == 0) {
        let all: Vec<_> = required.iter().chain(known).map(|column| column[0]).collect();
        let problem =
            format!("the header has no column {}; the columns are {}", missing.join(" or "), all.join(", "));
        return Err(source.error(header_line, problem));
    }
    if let Some(twice) = required.iter().chain(known).find(|column| matching(&header, column) > 1) {
        return Err(
            source.error(header_line, format!("the header has more than one column for {}", twice[0]))
        );
    }

    if let Some(line) = unclosed_quote(&source.text, separator) {
        return Err(source.error(line, "has a quote that is never closed"));
    }

    let mut items = Vec::new();
    for (line, cells) in records(&source.text, separator).skip_while(|(line, _)| *line <= header_line) {
        let is_comment = |first: &str| first.starts_with('#') && !first.eq_ignore_ascii_case("#n/a");
        if cells.get(0).is_some_and(is_comment) || names(&cells) == header {
            continue;
        }
        if cells.iter().skip(header.len()).any(|cell| !cell.is_empty()) {
            let (found, expected) = (cells.len(), header.len());
            return Err(source.error(
                line,
                format!("has {found} cells and the header {expected}; quote a cell that holds the separator"),
            ));
        }
        items.push(
            read_row(&Row { header: &header, cells: &cells, line })
                .map_err(|invalid| source.error(line, invalid))?,
        );
    }
    if items.is_empty() {
        return Err(source.error(header_line, "has a header and no rows"));
    }
    Ok(items)
}

/// Columns that nodes and requests share. Where an amount has two spellings, the name gives the unit.
pub const CPUS: Column = &["cpus", "cpu", "cores", "cpu_milli"];
pub const GPUS: Column = &["gpus", "gpu", "num_gpu", "num_gpus", "gpu_count"];
pub const MEMORY: Column = &["memory", "mem", "ram", "memory_mib", "memory_mb", "memory_gib", "memory_gb"];
pub const GPU_MEMORY: Column =
    &["gpu_memory", "vram", "gpu_memory_mib", "gpu_memory_mb", "gpu_memory_gib", "gpu_memory_gb"];

impl Row<'_> {
    /// The column's name in this file and the cell, unless it is empty or says that it is.
    pub fn get(&self, column: Column) -> Option<(&str, &str)> {
        let at = self.header.iter().position(|name| column.contains(&name.as_str()))?;
        let cell = self.cells.get(at)?;
        let is_empty = ["", "-", "n/a", "#n/a", "null"].iter().any(|empty| cell.eq_ignore_ascii_case(empty));
        (!is_empty).then_some((&self.header[at], cell))
    }

    pub fn text(&self, column: Column) -> Option<&str> {
        self.get(column).map(|(_, cell)| cell)
    }

    pub fn parse<T>(
        &self,
        column: Column,
        parse: impl Fn(&str, &str) -> Result<T, Invalid>,
    ) -> Result<Option<T>, Invalid> {
        self.get(column).map(|(name, cell)| parse(name, cell)).transpose()
    }

    pub fn cpus(&self) -> Result<Option<MilliCpus>, Invalid> {
        self.parse(CPUS, |name, cell| match name {
            "cpu_milli" => amounts::whole(name, cell).map(MilliCpus),
            _ => amounts::cpus(name, &with_point(cell)),
        })
    }

    pub fn size(&self, column: Column) -> Result<Option<Mib>, Invalid> {
        self.parse(column, |name, cell| match name.rsplit('_').next() {
            Some("mib" | "mb") => amounts::whole(name, cell).map(Mib),
            Some("gib" | "gb") => amounts::size(name, &format!("{}GiB", with_point(cell))),
            _ => amounts::size(name, &with_point(cell)),
        })
    }
}

/// Reads a decimal comma as a point. One before exactly three digits could mark thousands, so it
/// stays, and the number is refused.
pub fn with_point(cell: &str) -> String {
    match cell.split_once(',') {
        Some((whole, rest)) if whole == "0" || rest.bytes().take_while(u8::is_ascii_digit).count() != 3 => {
            format!("{whole}.{rest}")
        }
        _ => cell.into(),
    }
}

/// The items of a cell such as `A100|H100`.
pub fn list(cell: &str) -> Vec<String> {
    cell.split(['|', ',', ';']).map(str::trim).filter(|item| !item.is_empty()).map(Into::into).collect()
}
