//! `sim pack`: how much of a fleet's GPUs placement can fill.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use serde_json::json;

use super::{check_outputs, unwritable};
use crate::cli::args::Global;
use crate::cli::failure::{Failure, Outcome};
use crate::cli::output::{self, inert};
use crate::input::{Source, amounts, parse_nodes, parse_requests};
use crate::model::{Invalid, Ppm, Request, count, limits};
use crate::sim::pack::{Fleet, Packing};
use crate::wire::{self, within};

#[derive(clap::Args)]
pub struct Args {
    /// A CSV file with one node a row: ours, or an openb node list
    #[arg(long, value_name = "FILE")]
    nodes: PathBuf,
    /// A CSV file with one request a row: ours, or an openb pod list
    #[arg(long, value_name = "FILE")]
    requests: PathBuf,
    /// Shuffle the requests, and copy or drop some until they ask for so many times the GPUs [default: the file as it is]
    #[arg(long, value_name = "FACTOR", allow_hyphen_values = true)]
    inflate: Option<String>,
    /// Decides the shuffle and the copies of --inflate
    #[arg(long, value_name = "N", default_value = "42", allow_hyphen_values = true)]
    seed: String,
    /// Write each request's node and GPUs to a CSV file
    #[arg(long, value_name = "OUT.csv")]
    placements: Option<PathBuf>,
}

fn load(text: &str) -> Result<Ppm, Invalid> {
    let not_a_number = |_| Invalid::value("inflate", text, "is not a number; write it like 1.3");
    let factor = text.trim().parse().map_err(not_a_number)?;
    within("inflate", factor, 0.01, limits::SIM_INFLATE.into()).map(|it: f64| Ppm((it * 1e6).round() as u64))
}

/// One without a name gets its place in the list.
fn read_requests(file: &Path) -> Result<Vec<Request>, Failure> {
    let mut requests = parse_requests(&Source::read(file)?)?;
    within("the number of requests", requests.len(), 1, limits::SIM_JOBS)?;
    for (request, place) in requests.iter_mut().zip(1..) {
        request.name.get_or_insert_with(|| format!("request-{place}"));
    }
    Ok(requests.iter().map(wire::request_from).collect::<Result<_, _>>()?)
}

fn write_placements(file: &Path, requests: &[&Request], packing: &Packing) -> csv::Result<()> {
    let mut out = csv::Writer::from_path(file)?;
    out.write_record(["name", "node", "gpus"])?;
    for (request, answer) in requests.iter().zip(&packing.answers) {
        let gpus: Vec<_> =
            answer.iter().flat_map(|slice| &slice.gpus).map(|it| it.index.to_string()).collect();
        let node = answer.as_ref().map_or("", |slice| &slice.node);
        out.write_record([inert(request.name.as_deref().unwrap_or_default()), inert(node), gpus.join("|")])?;
    }
    Ok(out.flush()?)
}

pub fn run(global: &Global, args: &Args) -> Outcome {
    let (load, seed) = (args.inflate.as_deref().map(load).transpose()?, amounts::whole("seed", &args.seed)?);
    let nodes = parse_nodes(&Source::read(&args.nodes)?)?;
    let fleet = Fleet::new(nodes.iter().map(wire::node_from).collect::<Result<_, _>>()?)?;
    let listed = read_requests(&args.requests)?;
    let requests = load.map_or(Ok(listed.iter().collect()), |load| fleet.inflate(&listed, load, seed))?;
    check_outputs([&args.nodes, &args.requests], &args.placements)?;

    let started = Instant::now();
    let packing = fleet.pack(&requests).map_err(Failure::new)?;
    let seconds = started.elapsed().as_secs_f64();
    if let Some(file) = &args.placements {
        write_placements(file, &requests, &packing).map_err(|error| unwritable(file, error))?;
    }

    let percent = |gpus: Ppm| (gpus.0 as f64 / fleet.gpus as f64).round() / 1e4;
    let mut refusals = BTreeMap::<_, usize>::new();
    for kind in packing.answers.iter().filter_map(|answer| answer.as_ref().err()) {
        *refusals.entry(kind.as_str()).or_default() += 1;
    }
    let (total, refused) = (requests.len(), refusals.values().sum::<usize>());
    let Packing { at_full, at_end, before_first_refusal, .. } = packing;
    let value = json!({
        "allocated_percent": percent(at_full.allocated),
        "first_refusal_percent": before_first_refusal.map(|tally| percent(tally.allocated)),
        "final_allocated_percent": percent(at_end.allocated), "final_arrived_percent": percent(at_end.arrived),
        "nodes": nodes.len(), "gpus": fleet.gpus, "requests": total, "granted": total - refused,
        "refused": refused, "refusals": refusals, "seed": load.map(|_| seed), "seconds": seconds,
    });
    global.print(value, || {
        let kinds: String = refusals.iter().map(|(kind, n)| format!(", {n} refused as {kind}")).collect();
        let (requests, gpus) = (count(total, "request"), count(fleet.gpus, "GPU"));
        output::line(format!("{requests} for {gpus} in {seconds:.2}s: {} granted{kinds}", total - refused))?;
        let is_full = at_full.arrived >= Ppm::of_gpus(fleet.gpus);
        let moments = [
            ("before the first refusal", before_first_refusal),
            ("at 100% arrived", is_full.then_some(at_full)),
            ("at the end", Some(at_end)),
        ];
        let rows = moments.into_iter().filter_map(|(when, tally)| {
            let [arrived, allocated] =
                [tally?.arrived, tally?.allocated].map(|it| format!("{:.2}%", percent(it)));
            Some([when.into(), arrived, allocated])
        });
        output::table([["WHEN", "ARRIVED", "ALLOCATED"].map(Into::into)].into_iter().chain(rows))
    })
}
