//! `usage` over a range of dates.

use jiff::tz::TimeZone;
use serde_json::{Value, json};

use crate::cli::args::Global;
use crate::cli::failure::{FAILED, Failure, Outcome};
use crate::cli::{csv, output};
use crate::input::{self, moments};
use crate::wire::api::{SumUsageRequest, SumUsageResponse, UsageSum};

/// Only the fields that the rows are summed by.
fn as_json(by: &[String], row: &UsageSum) -> Value {
    let all = json!({
        "user": row.user, "queue": row.queue, "project": row.project, "model": row.model, "class": row.class,
        "day": row.day, "month": row.month, "gpu_hours": row.gpu_hours,
    });
    by.iter().map(String::as_str).chain(["gpu_hours"]).map(|key| (key, all[key].clone())).collect()
}

fn print_table(by: &[String], bill: &SumUsageResponse) -> std::io::Result<()> {
    let line = |cells: Vec<String>, last: String| cells.into_iter().chain([last]).collect::<Vec<_>>();
    let header = line(by.iter().map(|key| key.to_uppercase()).collect(), "GPU-H".into());
    let rows = bill.rows.iter().map(|row| {
        let fields = as_json(by, row);
        let cells = by.iter().map(|key| fields[key].as_str().unwrap_or_default().into());
        line(cells.collect(), output::amount(row.gpu_hours))
    });
    let label = (0..by.len()).map(|at| if at == 0 { "TOTAL" } else { " " }.into());
    let total = line(label.collect(), output::amount(bill.gpu_hours));
    output::table([header].into_iter().chain(rows).chain([total]))
}

/// Says how the dates were understood, since the policy's time zone may not be the reader's.
fn heading(bill: &SumUsageResponse, zone: &TimeZone) -> String {
    let date = |unix_ms: u64| input::date(unix_ms - unix_ms % 1_000, zone);
    let since = bill.since_unix_ms.map_or("the first record".into(), date);
    let until = bill.until_unix_ms.map_or("now".into(), date);
    format!("From {since} until {until} ({})", bill.time_zone)
}

pub async fn run(global: &Global, call: SumUsageRequest, is_csv: bool) -> Outcome {
    let bill = global.client()?.sum_usage(call.clone()).await?;
    let zone = crate::calendar::system().zone(&bill.time_zone).unwrap_or(TimeZone::UTC);
    let rows = bill.rows.iter().map(|row| as_json(&call.by, row));
    if is_csv {
        csv::print(&as_json(&call.by, &UsageSum::default()), rows)?;
    } else {
        global.print(rows.collect(), || {
            output::line(heading(&bill, &zone))?;
            print_table(&call.by, &bill)
        })?;
    }
    // Whoever writes "until the 30th" of a month with 30 days most likely means all of it.
    if let Some(until) = bill.until_unix_ms
        && let day = moments::day_at(until, &zone)
        && day == day.last_of_month()
        && until == moments::start_of_day(day, &zone)
    {
        output::note(format!(
            "{day} itself is not included; for the whole month, give --month {}",
            day.strftime("%Y-%m")
        ));
    }
    bill.missing
        .iter()
        .for_each(|why| output::note(format!("gpulease: these figures may be too low: {why}")));
    // A script that makes the bill must not miss that.
    if bill.missing.is_empty() { Ok(()) } else { Err(Failure::silent(FAILED)) }
}
