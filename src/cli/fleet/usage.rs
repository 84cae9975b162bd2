//! `usage`.

use std::collections::BTreeMap;

use clap::ValueEnum;
use serde_json::{Value, json};

use crate::cli::args::Global;
use crate::cli::csv;
use crate::cli::failure::Outcome;
use crate::cli::output::amount;
use crate::wire::api::{Account, ListUsageRequest, SumUsageRequest};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// One row for each of these; several may be joined by commas [default: each user in each queue]
    #[arg(long, value_enum, ignore_case = true, value_delimiter = ',')]
    by: Vec<By>,
    /// From this date on, in the policy's time zone: 2027-01-11, "2027-01-11 09:00", yesterday, or 7d for so long ago
    #[arg(long, value_name = "WHEN")]
    since: Option<String>,
    /// Before this date, which is not included [default: now]
    #[arg(long, value_name = "WHEN")]
    until: Option<String>,
    /// One whole month: 2027-01, last or this
    #[arg(long, value_name = "MONTH", conflicts_with_all = ["since", "until"])]
    month: Option<String>,
    /// Only for this project
    #[arg(long, value_name = "NAME")]
    project: Option<String>,
    /// Only this user's
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Only in this queue and those below it
    #[arg(long, value_name = "NAME")]
    queue: Option<String>,
    #[command(flatten)]
    format: csv::Format,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum By {
    User,
    Queue,
    Class,
    Project,
    Model,
    Day,
    Month,
}

impl Args {
    /// The call for what the accounts of today, this week and this month cannot answer.
    fn over_a_range(&self) -> Option<SumUsageRequest> {
        let has_accounts = matches!(self.by[..], [] | [By::User | By::Queue | By::Class])
            && [&self.since, &self.until, &self.month, &self.project].iter().all(|flag| flag.is_none());
        let by = if self.by.is_empty() { &[By::User, By::Queue] } else { &self.by[..] };
        (!has_accounts).then(|| SumUsageRequest {
            since: self.since.clone(),
            until: self.until.clone(),
            month: self.month.clone(),
            by: by.iter().filter_map(By::to_possible_value).map(|value| value.get_name().into()).collect(),
            user: self.user.clone(),
            queue: self.queue.clone(),
            project: self.project.clone(),
        })
    }
}

const NONE: &str = "no use has been counted";

pub async fn run(global: &Global, args: &Args) -> Outcome {
    let is_csv = args.format.is_csv(global)?;
    if let Some(call) = args.over_a_range() {
        return super::bill::run(global, call, is_csv).await;
    }
    let column = args.by.first().copied();
    let by = match column {
        Some(By::Queue) if args.user.is_none() => "queue",
        Some(By::Class) => "class",
        _ => "",
    };
    let query =
        ListUsageRequest { page: None, by: by.into(), user: args.user.clone(), queue: args.queue.clone() };
    let mut rows = global.client()?.usage(&query).await?;
    rows.sort_by(|a, b| a.user.cmp(&b.user));
    if column == Some(By::User) {
        rows = by_user(rows);
    }
    if is_csv {
        return csv::print(&as_json(&Account::default()), rows.iter().map(as_json));
    }
    let (title, name) = match column {
        None => {
            let header = ["USER", "QUEUE", "TODAY", "WEEK", "MONTH", "TOTAL GPU-H", "GPUS NOW"];
            return global.list(&rows, as_json, (header, NONE), |it| {
                let [user, day, week, month, total, gpus] = as_row(it.user(), it);
                [user, it.queue().into(), day, week, month, total, gpus]
            });
        }
        Some(By::User) => ("USER", Account::user as fn(&Account) -> &str),
        Some(By::Queue) => ("QUEUE", Account::queue as _),
        Some(_) => ("CLASS", Account::class as _),
    };
    let header = [title, "TODAY", "WEEK", "MONTH", "TOTAL GPU-H", "GPUS NOW"];
    global.list(&rows, as_json, (header, NONE), |it| as_row(name(it), it))
}

fn by_user(rows: Vec<Account>) -> Vec<Account> {
    let mut sums = BTreeMap::new();
    for row in rows {
        let sum = sums.entry(row.user.clone()).or_insert(Account { user: row.user, ..Account::default() });
        sum.day_gpu_hours += row.day_gpu_hours;
        sum.week_gpu_hours += row.week_gpu_hours;
        sum.month_gpu_hours += row.month_gpu_hours;
        sum.total_gpu_hours += row.total_gpu_hours;
        sum.gpus += row.gpus;
    }
    sums.into_values().collect()
}

fn as_json(it: &Account) -> Value {
    json!({
        "user": it.user, "queue": it.queue, "class": it.class, "gpu_hours_today": it.day_gpu_hours,
        "gpu_hours_week": it.week_gpu_hours, "gpu_hours_month": it.month_gpu_hours, "gpu_hours": it.total_gpu_hours,
        "gpus": it.gpus,
    })
}

fn as_row(name: &str, it: &Account) -> [String; 6] {
    let [day, week, month, total, gpus] =
        [it.day_gpu_hours, it.week_gpu_hours, it.month_gpu_hours, it.total_gpu_hours, it.gpus].map(amount);
    [name.into(), day, week, month, total, gpus]
}
