//! The listings of `squeue` and `sinfo`: the formats of `-o` and `-O`, and the order of `-S`.

use std::cmp::Ordering;

use super::{MOST_WIDTH, natural_order, padded, times};
use crate::slurm::query::args::Args;
use crate::slurm::query::quoted;
use crate::slurm::{Failure, Invocation, plain};

const USUAL_WIDTH: usize = 20;

#[derive(Clone, Default)]
pub struct Cell {
    pub text: String,
    /// What it is sorted by, before its text.
    rank: i64,
    /// It is printed whole in a column that is too narrow, as host lists are.
    is_whole: bool,
}

impl Cell {
    pub fn ranked(text: impl Into<String>, rank: i64) -> Cell {
        Cell { text: text.into(), rank, is_whole: false }
    }

    pub fn whole(text: String) -> Cell {
        Cell { text, rank: 0, is_whole: true }
    }

    pub fn duration(seconds: Option<u64>, otherwise: &str) -> Cell {
        Cell::ranked(seconds.map_or(otherwise.into(), times::short), seconds.map_or(i64::MAX, |it| it as i64))
    }

    pub fn moment(time: Option<u64>, otherwise: &str) -> Cell {
        Cell::ranked(times::moment_or(time, otherwise), time.map_or(i64::MAX, |it| it as i64))
    }

    fn order(&self, other: &Cell) -> Ordering {
        self.rank.cmp(&other.rank).then_with(|| natural_order(&self.text, &other.text))
    }
}

pub fn cell(value: impl ToString) -> Cell {
    Cell::ranked(value.to_string(), 0)
}

/// Its letter for `-o` or a space, its names for `-O` with spaces between them, its heading, and its value.
pub struct Field<V>(pub char, pub &'static str, pub &'static str, pub V);

fn by_letter<V>(fields: &'static [Field<V>], letter: char) -> Option<&'static Field<V>> {
    fields.iter().find(|field| field.0 == letter && letter != ' ')
}

struct Column<V: 'static> {
    /// `None` for text alone.
    field: Option<&'static Field<V>>,
    /// Zero means as wide as the value.
    width: usize,
    is_right: bool,
    suffix: String,
}

impl<V> Column<V> {
    fn text(suffix: String) -> Column<V> {
        Column { field: None, width: 0, is_right: false, suffix }
    }

    /// Reads `[.][WIDTH]`, and takes the rest as the suffix.
    fn sized(text: &str) -> Result<Column<V>, Failure> {
        let sized = text.strip_prefix('.').unwrap_or(text);
        let suffix = sized.trim_start_matches(|c: char| c.is_ascii_digit());
        let width = format!("0{}", &sized[..sized.len() - suffix.len()]).parse().ok();
        let too_wide =
            || Failure::new(format!("a column may be {MOST_WIDTH} wide at most: {}", quoted(text)));
        let width = width.filter(|width| *width <= MOST_WIDTH).ok_or_else(too_wide)?;
        Ok(Column { field: None, width, is_right: sized != text, suffix: suffix.into() })
    }
}

pub struct Listing<V: 'static> {
    columns: Vec<Column<V>>,
    /// Each with whether it runs backwards.
    order: Vec<(&'static Field<V>, bool)>,
    /// Slurm names the fields that it does not know, and goes on.
    unknown: Vec<String>,
    has_header: bool,
}

impl<V> Listing<V> {
    /// `format` and `order` are the defaults.
    pub fn parse(
        fields: &'static [Field<V>],
        args: &Args,
        format: &str,
        order: &str,
    ) -> Result<Self, Failure> {
        let mut listing = Listing {
            columns: Vec::new(),
            order: Vec::new(),
            unknown: Vec::new(),
            has_header: !args.has("noheader"),
        };
        match (args.value("format"), args.value("Format")) {
            (Some(_), Some(_)) => {
                return Err(Failure::new("--format (-o) and --Format (-O) are mutually exclusive"));
            }
            (None, Some(names)) => listing.read_names(fields, names)?,
            (given, None) => listing.read_letters(fields, given.unwrap_or(format))?,
        }
        let mut is_reversed = false;
        for letter in args.value("sort").unwrap_or(order).chars() {
            match letter {
                '-' => is_reversed = true,
                '+' | ',' | '#' => {}
                _ => {
                    let unknown = || {
                        Failure::new(format!("Invalid sort specification: {}", quoted(&letter.to_string())))
                    };
                    let field = by_letter(fields, letter).ok_or_else(unknown)?;
                    listing.order.push((field, std::mem::take(&mut is_reversed)));
                }
            }
        }
        Ok(listing)
    }

    fn read_letters(&mut self, fields: &'static [Field<V>], format: &str) -> Result<(), Failure> {
        if format.eq_ignore_ascii_case("%all") {
            let letters = ('a'..='z').chain('A'..='Z').filter(|letter| by_letter(fields, *letter).is_some());
            return self
                .read_letters(fields, &letters.map(|it| format!("%{it}")).collect::<Vec<_>>().join("|"));
        }
        let mut pieces = format.split('%');
        self.columns.extend(pieces.next().map(|prefix| Column::text(prefix.into())));
        for piece in pieces.filter(|piece| !piece.is_empty()) {
            let mut column = Column::sized(piece)?;
            let letter = column.suffix.chars().next();
            column.field = letter.and_then(|letter| by_letter(fields, letter));
            if column.field.is_some() {
                column.suffix.remove(0);
            } else {
                self.unknown.push(letter.map(String::from).unwrap_or_default());
                column = Column::text(format!("%{piece}"));
            }
            self.columns.push(column);
        }
        Ok(())
    }

    fn read_names(&mut self, fields: &'static [Field<V>], format: &str) -> Result<(), Failure> {
        for piece in format.split(',').filter(|piece| !piece.is_empty()) {
            let (name, column) = match piece.split_once(':') {
                Some((name, size)) => (name, Column::sized(size)?),
                None => (piece, Column { width: USUAL_WIDTH, ..Column::text(String::new()) }),
            };
            match fields
                .iter()
                .find(|it| it.1.split_whitespace().any(|known| known.eq_ignore_ascii_case(name)))
            {
                None => self.unknown.push(quoted(name)),
                field => self.columns.push(Column { field, ..column }),
            }
        }
        Ok(())
    }

    pub fn report_unknown(&self, call: &Invocation, noun: &str) {
        self.unknown
            .iter()
            .for_each(|name| call.note(format!("error: Invalid {noun} format specification: {name}")));
    }

    pub fn fields(&self) -> impl Iterator<Item = &'static Field<V>> {
        self.columns.iter().filter_map(|column| column.field)
    }

    /// Whether the rows are sorted by the field with one of these letters.
    pub fn sorts_by(&self, letters: &str) -> bool {
        self.order.iter().any(|(field, _)| letters.contains(field.0))
    }

    fn line(&self, cell_of: impl Fn(&Field<V>) -> Cell) -> String {
        let piece = |column: &Column<V>| {
            let Cell { text, is_whole, .. } = column.field.map(&cell_of).unwrap_or_default();
            let most = if is_whole || column.width == 0 { usize::MAX } else { column.width };
            padded(&plain(&text).chars().take(most).collect::<String>(), column.width, column.is_right)
                + &column.suffix
        };
        self.columns.iter().map(piece).collect()
    }

    /// The header, and the rows in order.
    pub fn lines<R>(&self, rows: &[R], value: impl Fn(&V, &R) -> Cell) -> Vec<String> {
        let keys = |row| self.order.iter().map(|(field, _)| value(&field.3, row)).collect::<Vec<_>>();
        let mut rows: Vec<_> = rows.iter().map(|row| (keys(row), row)).collect();
        rows.sort_by(|(a, _), (b, _)| {
            let pairs = a.iter().zip(b).zip(&self.order);
            let mut orders =
                pairs.map(|((a, b), (_, is_reversed))| if *is_reversed { b.order(a) } else { a.order(b) });
            orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
        });
        let header = self.has_header.then(|| self.line(|field| cell(field.2)));
        header
            .into_iter()
            .chain(rows.iter().map(|(_, row)| self.line(|field| value(&field.3, row))))
            .collect()
    }
}
