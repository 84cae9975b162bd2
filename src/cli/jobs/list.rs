//! `ls`.

use super::select::{Selector, array_of, index_of};
use super::{arrays, show};
use crate::cli::args::Global;
use crate::cli::failure::Outcome;
use crate::cli::json;
use crate::cli::output::{self, or_blank};
use crate::input::JobRange;
use crate::model::DEFAULT_QUEUE;
use crate::wire::api::{self, Lease};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Only these jobs or arrays; 12_[3-9] is a range. With any flag below but no id, only your own are listed
    #[arg(value_name = "ID", value_parser = JobRange::parse)]
    ids: Vec<JobRange>,
    /// Include the recently ended
    #[arg(long, short)]
    all: bool,
    /// Add the start, the end, the time limit and the directory
    #[arg(long, short)]
    long: bool,
    #[command(flatten)]
    selector: Selector,
}

#[derive(Clone, Copy, Default)]
pub struct Layout {
    pub is_long: bool,
    /// An array is one row, with counts.
    pub joins_arrays: bool,
}

/// A column's heading, whether it is shown, and its cell.
type Column = (&'static str, bool, fn(&Lease) -> String);

pub async fn ls(global: &Global, args: Args) -> Outcome {
    let leases = args.selector.find(&global.client()?, &args.ids, args.all || !args.ids.is_empty()).await?;
    let joins_arrays = args.ids.is_empty() && !args.selector.tells_members_apart();
    print(global, &leases, Layout { is_long: args.long, joins_arrays })
}

fn request(lease: &Lease) -> api::Request {
    lease.request.clone().unwrap_or_default()
}

fn name(lease: &Lease) -> String {
    let member = array_of(lease).zip(index_of(lease)).map(|(array, index)| format!(" ({array}_{index})"));
    format!("{}{}", request(lease).name(), or_blank(member))
}

fn columns(leases: &[Lease], Layout { is_long, .. }: Layout) -> Vec<Column> {
    let has_queues =
        leases.iter().any(|lease| lease.queue() != DEFAULT_QUEUE || request(lease).class.is_some());
    let all: [Column; 16] = [
        ("ID", true, |lease| lease.id.to_string()),
        ("NAME", true, name),
        ("USER", true, |lease| lease.user.clone()),
        ("QUEUE", has_queues, |lease| lease.queue().into()),
        ("CLASS", has_queues, |lease| request(lease).class().into()),
        ("PRIORITY", true, |lease| request(lease).signed_priority().to_string()),
        ("STATUS", true, |lease| lease.outcome().word().unwrap_or_else(|| show::status(lease))),
        ("STARTED", is_long, |lease| or_blank(lease.started_unix_ms.map(output::when))),
        ("ENDED", is_long, |lease| or_blank(lease.ended_unix_ms.map(output::when))),
        ("ELAPSED", true, |lease| or_blank(lease.run_ms.map(output::elapsed))),
        ("LIMIT", is_long, |lease| or_blank(request(lease).time_limit_ms.map(output::elapsed))),
        ("LEFT", leases.iter().any(|lease| lease.time_left_ms.is_some()), |lease| {
            or_blank(lease.time_left_ms.map(output::elapsed))
        }),
        ("TOKEN", true, |lease| or_blank(lease.token)),
        ("WHERE", true, show::place),
        ("DIRECTORY", is_long, |lease| or_blank(lease.job.as_ref().map(api::Job::directory))),
        ("REASON", true, |lease| lease.reason().into()),
    ];
    all.into_iter().filter(|(_, is_shown, _)| *is_shown).collect()
}

/// `members` are one job or lease, or several jobs of one array.
fn cell(members: &[Lease], (heading, _, of_one): &Column) -> String {
    let [first, _, ..] = members else { return of_one(&members[0]) };
    match *heading {
        "ID" => or_blank(array_of(first)),
        "NAME" => format!(
            "{} (array of {})",
            request(first).name(),
            first.job.as_ref().map_or(0, api::Job::array_size)
        ),
        "STATUS" => arrays::summary(members),
        "REASON" => {
            let quiet = members.iter().find(|lease| lease.quiet);
            let queued = || members.iter().find(|lease| lease.status() == api::LeaseStatus::Queued);
            quiet.map_or_else(
                || or_blank(queued().map(of_one)),
                |it| format!("job {} is {}", it.id, of_one(it)),
            )
        }
        "STARTED" | "ENDED" | "ELAPSED" | "LEFT" | "TOKEN" | "WHERE" => String::new(),
        _ => of_one(first),
    }
}

/// `leases` are in the order of their ids, so the members of an array stand together. The JSON has each by itself.
pub fn print(global: &Global, leases: &[Lease], layout: Layout) -> Outcome {
    if global.json || leases.is_empty() {
        return global.list(leases, json::lease, ([], "no jobs or leases"), |_| []);
    }
    let columns = columns(leases, layout);
    let are_joined = |one: &Lease, next: &Lease| {
        layout.joins_arrays && array_of(one).is_some() && array_of(one) == array_of(next)
    };
    let rows = leases
        .chunk_by(are_joined)
        .map(|members| columns.iter().map(|column| cell(members, column)).collect());
    let header: Vec<String> = columns.iter().map(|(heading, ..)| heading.to_string()).collect();
    Ok(output::table([header].into_iter().chain(rows))?)
}
