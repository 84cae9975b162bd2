//! GPU-hours over a range of dates: the history's records of use, and the work that is still running.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::civil::Date;
use jiff::tz::TimeZone;
use prost::Message;
use tonic::{Result, Status};

use crate::calendar;
use crate::config::unix_ms;
use crate::history::{History, Loss, Missing};
use crate::input::{self, moments};
use crate::model::{
    AccountOwner, CHARGES_FORMAT, Invalid, Name, Ppm, Refusal, RefusalKind, Span, UsageRecord, limits,
};
use crate::raft::{Applied, blocking};
use crate::server::Coordinator;
use crate::wire::api;

/// No row takes fewer bytes than this in an answer.
const LEAST_ROW_BYTES: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Column {
    User,
    Queue,
    Project,
    Model,
    Class,
    Day,
    Month,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Cell {
    Text(Option<Name>),
    Date(Date),
}

/// Millionths of a GPU times microseconds. In integers, so that a credit cancels exactly.
type Amount = i128;

struct Bill {
    columns: Vec<Column>,
    zone: TimeZone,
    since_unix_ms: Option<u64>,
    until_unix_ms: Option<u64>,
    user: Option<Name>,
    queue: Option<Name>,
    project: Option<Name>,
    sums: BTreeMap<Vec<Cell>, Amount>,
    has_too_many_rows: bool,
}

fn hours(amount: Amount) -> f64 {
    amount as f64 / (Ppm::WHOLE.0 as f64 * Span::secs(3_600).0 as f64)
}

fn micros(unix_ms: u64) -> u64 {
    unix_ms.saturating_mul(1_000)
}

fn column(text: &str) -> Result<Column, Invalid> {
    Ok(match text.trim().to_lowercase().as_str() {
        "user" => Column::User,
        "queue" => Column::Queue,
        "project" => Column::Project,
        "model" => Column::Model,
        "class" => Column::Class,
        "day" => Column::Day,
        "month" => Column::Month,
        _ => Err(Invalid::value("by", text, "must be user, queue, project, model, class, day or month"))?,
    })
}

impl Bill {
    fn new(call: &api::SumUsageRequest, zone: TimeZone) -> Result<Bill, Invalid> {
        let now = unix_ms();
        let name =
            |field, text: &Option<String>| text.as_deref().map(|text| Name::parse(field, text)).transpose();
        let moment = |field, text| {
            name(field, text)?.map(|text| moments::moment(field, &text, &zone, now)).transpose()
        };
        let (since_unix_ms, until_unix_ms) = match name("month", &call.month)? {
            Some(_) if call.since.is_some() || call.until.is_some() => {
                return Err(Invalid::new("month", "is a whole range; drop since and until"));
            }
            Some(month) => {
                let (since, until) = moments::whole_month("month", &month, &zone, now)?;
                (Some(since), Some(until))
            }
            None => (moment("since", &call.since)?, moment("until", &call.until)?),
        };
        if since_unix_ms.zip(until_unix_ms).is_some_and(|(since, until)| since >= until) {
            return Err(Invalid::new("since", "must be earlier than until, which is not part of the range"));
        }
        let mut columns = Vec::new();
        for text in &call.by {
            match column(text)? {
                column if columns.contains(&column) => {
                    return Err(Invalid::value("by", text, "is given twice"));
                }
                column => columns.push(column),
            }
        }
        Ok(Bill {
            columns,
            since_unix_ms,
            until_unix_ms,
            user: name("user", &call.user)?,
            queue: name("queue", &call.queue)?,
            project: name("project", &call.project)?,
            zone,
            sums: BTreeMap::new(),
            has_too_many_rows: false,
        })
    }

    fn range(&self) -> (u64, u64) {
        (self.since_unix_ms.unwrap_or(0), self.until_unix_ms.unwrap_or(u64::MAX))
    }

    fn is_about(&self, user: &str) -> bool {
        self.user.as_deref().is_none_or(|wanted| wanted == user)
    }

    /// Adds the part of `record` that is in the range, and returns how much that is.
    fn add(&mut self, record: &UsageRecord) -> Amount {
        let is_wanted = self.is_about(&record.user)
            && self.queue.as_ref().is_none_or(|wanted| record.queues.contains(wanted))
            && (self.project.is_none() || self.project == record.project);
        let (since, until) = self.range();
        let began = micros(record.began_unix_ms);
        let mut start = began.max(micros(since));
        let end = began.saturating_add(record.span.0).min(micros(until));
        let gpus = Amount::from(record.gpus.0) * if record.is_credit { -1 } else { 1 };
        let is_dated = self.columns.iter().any(|column| matches!(column, Column::Day | Column::Month));
        let mut added = 0;
        while is_wanted && start < end && !self.has_too_many_rows {
            let day = if is_dated { moments::day_at(start / 1_000, &self.zone) } else { Date::MAX };
            let midnight = day.tomorrow().map_or(end, |next| micros(moments::start_of_day(next, &self.zone)));
            // Where the clocks go back over midnight, the next day has begun once already.
            let stop = if midnight > start { midnight.min(end) } else { end.min(start + Span::secs(60).0) };
            let cells = self.columns.iter().map(|column| match column {
                Column::User => Cell::Text(Some((*record.user).into())),
                Column::Queue => Cell::Text(record.queues.last().cloned()),
                Column::Project => Cell::Text(record.project.clone()),
                Column::Model => Cell::Text(record.model.clone()),
                Column::Class => Cell::Text(record.class.clone()),
                Column::Day => Cell::Date(day),
                Column::Month => Cell::Date(day.first_of_month()),
            });
            let amount = gpus * Amount::from(stop - start);
            *self.sums.entry(cells.collect()).or_default() += amount;
            self.has_too_many_rows = self.sums.len() > limits::BILL_BYTES / LEAST_ROW_BYTES;
            added += amount;
            start = stop;
        }
        added
    }

    fn row(&self, cells: &[Cell], amount: Amount) -> api::UsageSum {
        let text = |wanted| {
            let (column, cell) = self.columns.iter().zip(cells).find(|(column, _)| **column == wanted)?;
            match cell {
                Cell::Text(text) => text.as_ref().map(ToString::to_string),
                Cell::Date(date) if *column == Column::Month => Some(date.strftime("%Y-%m").to_string()),
                Cell::Date(date) => Some(date.to_string()),
            }
        };
        api::UsageSum {
            user: text(Column::User),
            queue: text(Column::Queue),
            project: text(Column::Project),
            model: text(Column::Model),
            class: text(Column::Class),
            day: text(Column::Day),
            month: text(Column::Month),
            gpu_hours: hours(amount),
        }
    }

    /// For people, unless it concerns only a user whom the bill leaves out.
    fn explain(&self, missing: &Missing) -> Option<String> {
        let date = |unix_ms: u64| input::date(unix_ms - unix_ms % 1_000, &self.zone);
        let time = match missing.since_unix_ms {
            0 => format!("before {}", date(missing.until_unix_ms)),
            since => format!("from {} to {}", date(since), date(missing.until_unix_ms)),
        };
        Some(match &missing.cause {
            Loss::BeforeUpgrade => {
                format!(
                    "work that ended {time} is missing: the cluster was upgraded then, and had kept no records of use"
                )
            }
            Loss::NoCopy => {
                format!("use {time} may be missing: a history was lost, and no coordinator had all of it")
            }
            Loss::Restored => format!("use {time} may be missing: the cluster went back to an earlier state"),
            Loss::OverLimit(user) if self.is_about(user) => format!(
                "some use of {user} {time} is missing: there were more records than `max_jobs` in the policy's [history] keeps"
            ),
            Loss::OverLimit(_) => return None,
        })
    }

    fn make(
        mut self,
        history: &History,
        applied: &Applied,
    ) -> std::io::Result<Option<api::SumUsageResponse>> {
        let (ledger, range) = (&applied.ledger, self.range());
        // Asked first: a gap that closes meanwhile may have been open while its part was read.
        let is_copying = history.gap()?.is_some_and(|gap| gap.since_unix_ms < range.1);
        let position = (ledger.generation(), applied.index());
        let missing = history.each_usage_record(range, position, |record| _ = self.add(record))?;
        let mut missing: Vec<_> = missing.iter().filter_map(|missing| self.explain(missing)).collect();
        if is_copying {
            missing.push(
                "the leader is still copying the history from the others; ask again in a minute".into(),
            );
        }
        let running = ledger.running_usage().map(|record| self.add(&record)).sum();
        let rows = self.sums.iter().filter(|(_, amount)| **amount > 0);
        let answer = api::SumUsageResponse {
            rows: rows.clone().map(|(cells, amount)| self.row(cells, *amount)).collect(),
            gpu_hours: hours(rows.map(|(_, amount)| amount).sum()),
            running_gpu_hours: hours(running),
            since_unix_ms: self.since_unix_ms,
            until_unix_ms: self.until_unix_ms,
            time_zone: ledger.policy().sharing.time_zone.to_string(),
            missing,
        };
        Ok(Some(answer)
            .filter(|answer| !self.has_too_many_rows && answer.encoded_len() <= limits::BILL_BYTES))
    }
}

impl Coordinator {
    pub(crate) async fn bill(
        &self,
        applied: Applied,
        call: &api::SumUsageRequest,
    ) -> Result<api::SumUsageResponse> {
        let (needed, format) = (CHARGES_FORMAT, applied.ledger.format());
        if format < needed {
            return Err(Refusal::needs_format("usage over a range of dates", needed, format).into());
        }
        let zone = calendar::system().zone(&applied.ledger.policy().sharing.time_zone);
        let bill = Bill::new(call, zone.unwrap_or(TimeZone::UTC))?;
        // A queue that has been removed still has its account.
        let is_known = |queue: &&Name| {
            applied.ledger.rules().queue(queue).is_some()
                || applied
                    .ledger
                    .account_owners()
                    .any(|owner| *owner == AccountOwner::Queue(Name::clone(queue)))
        };
        if let Some(queue) = bill.queue.as_ref().filter(|queue| !is_known(queue)) {
            let message = format!("there is no queue {queue}; `gpulease queues` lists them");
            return Err(Refusal::new(RefusalKind::NotFound, message).into());
        }
        let history = self.member.history.clone();
        // An entry's rows reach the history a moment after the ledger shows that its attempts are over.
        while history.pushed() < applied.index() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        let answer = blocking(move || bill.make(&history, &applied)).await;
        answer.map_err(|error| Status::unavailable(error.to_string()))?.ok_or_else(|| {
            let problem =
                "there are too many rows for one answer; ask for a shorter range, or for fewer columns in by";
            Refusal::new(RefusalKind::Invalid, problem).into()
        })
    }
}
