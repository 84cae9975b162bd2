//! The tables of `sacct`, `sstat`, `sacctmgr` and `sshare`: fields as `NAME[%WIDTH]`, ruled or parsable.

use super::{MOST_WIDTH, padded};
use crate::slurm::query::args::Args;
use crate::slurm::query::quoted;
use crate::slurm::{Failure, plain};

/// Its name, its width, which is negative if it is aligned left, and its value. Where a name that is cut short
/// fits several fields, the first is meant.
pub struct Field<R>(pub &'static str, pub i32, pub fn(&R) -> String);

pub struct Report<R: 'static> {
    columns: Vec<(&'static Field<R>, i32)>,
    /// If it is parsable: what stands between two values, and whether that also ends a line.
    delimiter: Option<(String, bool)>,
    has_header: bool,
}

impl<R> Report<R> {
    pub fn parse(fields: &'static [Field<R>], format: &str, args: &Args) -> Result<Report<R>, Failure> {
        let mut columns = Vec::new();
        for piece in format.split([',', ' ']).filter(|piece| !piece.is_empty()) {
            let invalid = || Failure::new(format!("Invalid field requested: \"{}\"", quoted(piece)));
            let (name, width) = piece.split_once('%').unwrap_or((piece, "0"));
            let width = width.parse::<i32>().ok().filter(|width| width.unsigned_abs() as usize <= MOST_WIDTH);
            let (name, width) = (name.to_lowercase(), width.ok_or_else(invalid)?);
            let sized = |field: &'static Field<R>| (field, if width == 0 { field.1 } else { width });
            if name == "all" {
                columns.extend(fields.iter().map(sized));
                continue;
            }
            let known = |field: &Field<R>| field.0.replace(' ', "").to_lowercase();
            let exact = fields.iter().find(|field| known(field) == name);
            let field = exact.or_else(|| fields.iter().find(|field| known(field).starts_with(&name)));
            columns.push(sized(field.filter(|_| !name.is_empty()).ok_or_else(invalid)?));
        }
        let is_parsable = args.has("parsable") || args.has("parsable2");
        let delimiter =
            is_parsable.then(|| (args.value("delimiter").unwrap_or("|").into(), !args.has("parsable2")));
        Ok(Report { columns, delimiter, has_header: !args.has("noheader") })
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.columns.iter().map(|(field, _)| field.0)
    }

    fn line(&self, value: impl Fn(&Field<R>, usize) -> String) -> String {
        let cells =
            self.columns.iter().map(|&(field, width)| (value(field, width.unsigned_abs() as usize), width));
        match &self.delimiter {
            Some((delimiter, ends_line)) => {
                let line = cells.map(|(text, _)| text).collect::<Vec<_>>().join(delimiter);
                if *ends_line { line + delimiter } else { line }
            }
            None => cells
                .map(|(text, width)| padded(&text, width.unsigned_abs() as usize, width > 0) + " ")
                .collect(),
        }
    }

    pub fn lines(&self, rows: &[R]) -> Vec<String> {
        let fit = |text: &str, width: usize, mark: &str| match self.delimiter.is_none()
            && text.chars().count() > width
        {
            true => text.chars().take(width - mark.len()).chain(mark.chars()).collect(),
            false => text.to_string(),
        };
        let header = self.has_header.then(|| self.line(|field, width| fit(field.0, width, "")));
        let rule =
            (self.has_header && self.delimiter.is_none()).then(|| self.line(|_, width| "-".repeat(width)));
        let rows = rows.iter().map(|row| self.line(|field, width| fit(&plain(&field.2(row)), width, "+")));
        header.into_iter().chain(rule).chain(rows).collect()
    }
}

/// For a field that has no counterpart here.
pub fn blank<R>(_: &R) -> String {
    String::new()
}

/// What `--helpformat` prints.
pub fn names<R>(fields: &[Field<R>]) -> Vec<String> {
    let line = |fields: &[Field<R>]| {
        fields.iter().map(|field| format!("{:<19}", field.0)).collect::<Vec<_>>().join(" ")
    };
    fields.chunks(4).map(line).collect()
}
