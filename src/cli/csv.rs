//! Lists as CSV, with fields of their JSON as the columns.

use std::io::{self, Write};

use serde_json::Value;

use super::args::Global;
use super::failure::Outcome;
use super::output::inert;
use crate::model::Invalid;

#[derive(clap::Args)]
#[group(skip)]
pub struct Format {
    /// Print CSV
    #[arg(long)]
    csv: bool,
}

impl Format {
    pub fn is_csv(&self, global: &Global) -> Result<bool, Invalid> {
        match self.csv && global.json {
            true => Err(Invalid::new("csv", "cannot go with --json; choose one")),
            false => Ok(self.csv),
        }
    }
}

fn text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join("|"),
        Value::Object(pairs) => {
            pairs.iter().map(|(key, value)| format!("{key}={}", text(value))).collect::<Vec<_>>().join("|")
        }
        Value::Number(number) => number.as_f64().unwrap_or_default().to_string(),
        Value::Bool(switch) => switch.to_string(),
    }
}

fn cell(value: &Value) -> String {
    if value.is_number() { text(value) } else { inert(&text(value)) }
}

/// The columns are the fields of `sample`, so that an empty list has its header too.
pub fn print(sample: &Value, rows: impl IntoIterator<Item = Value>) -> Outcome {
    let columns: Vec<_> = sample.as_object().into_iter().flat_map(|fields| fields.keys()).collect();
    let mut out = csv::Writer::from_writer(Vec::new());
    out.write_record(&columns).map_err(io::Error::from)?;
    for row in rows {
        out.write_record(columns.iter().map(|column| cell(&row[column]))).map_err(io::Error::from)?;
    }
    Ok(io::stdout().write_all(&out.into_inner().map_err(|error| error.into_error())?)?)
}
