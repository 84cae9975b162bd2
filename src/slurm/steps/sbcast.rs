//! The `sbcast` command: copies a file to each of a job's nodes, as the input of a step.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use clap::Parser;

use crate::client::Client;
use crate::config::ClientConfig;
use crate::launch::{self, Destination, Guard, News, Output, Run};
use crate::slurm::{Failure, Invocation, Outcome};
use crate::wire::api::{StepRequest, StepStart, StepTask};

/// The file appears whole or not at all, also where the nodes share it or it is the source itself.
const RECEIVE: &str = r#"target=$1 forces=$2 bytes=$3 mode=$4 time=$5
[ "$forces" = true ] || [ ! -e "$target" ] || { echo "sbcast: error: $target: File exists" >&2; exit 1; }
draft=$(mktemp "$target.XXXXXX") || exit
cat > "$draft" && [ "$(wc -c < "$draft")" -eq "$bytes" ] && chmod "$mode" "$draft" &&
    { [ -z "$time" ] || touch -d "@$time" "$draft"; } && mv -fT "$draft" "$target" || { rm -f "$draft"; exit 1; }"#;

/// Copy a file to each node of a job
#[derive(Parser)]
#[command(name = "sbcast", infer_long_args = true, no_binary_name = true)]
struct Args {
    /// Replace the file where it exists
    #[arg(short, long)]
    force: bool,
    /// Keep the time of its last change
    #[arg(short, long)]
    preserve: bool,
    /// The job [default: the one that this runs in]
    #[arg(short, long, env = "SLURM_JOB_ID")]
    jobid: u64,
    #[command(flatten)]
    _tuning: Tuning,
    source: PathBuf,
    destination: String,
}

/// These change nothing of the copy.
#[derive(clap::Args)]
struct Tuning {
    #[arg(short = 'C', long, hide = true, require_equals = true)]
    compress: Option<Option<String>>,
    #[arg(short = 'F', long, hide = true)]
    fanout: Option<String>,
    #[arg(short, long, hide = true)]
    size: Option<String>,
    #[arg(short, long, hide = true)]
    timeout: Option<String>,
    #[arg(short, long, hide = true, action = clap::ArgAction::Count)]
    verbose: u8,
}

pub async fn main(invocation: &Invocation) -> Outcome {
    let args = match Args::try_parse_from(&invocation.args) {
        Ok(args) => args,
        Err(help) if !help.use_stderr() => return Ok(write!(std::io::stdout(), "{help}")?),
        Err(error) => return Err(error.to_string().lines().fold(Failure::silent(1), Failure::and_bare)),
    };
    let unreadable = |error| Failure::new(format!("Can't open `{}`: {error}", args.source.display()));
    let source = File::open(&args.source).map_err(unreadable)?;
    let file = source.metadata()?;
    if !file.is_file() {
        return Err(unreadable(std::io::Error::other("it is not a regular file")));
    }
    let mut target = std::path::absolute(&args.destination)?;
    target.extend(args.source.file_name().filter(|_| args.destination.ends_with('/')));

    let config = invocation
        .config
        .as_ref()
        .map_or_else(|| ClientConfig::find_for_job(args.jobid), ClientConfig::load)?;
    let client = Client::new(&config)?;
    let job = client.lease(args.jobid).await?;
    if !job.is_held() {
        return Err(Failure::new(format!("Slurm JobId={} lookup error: the job is not running", job.id)));
    }
    let request =
        StepRequest { name: "sbcast".into(), overlaps: true, gpus_per_node: Some(0), ..Default::default() };
    let created = launch::create(&client, &job, request, || None).await.map_err(Failure::new)?;
    let _guard = Guard::of_step(&config, job.id, created.step.number);
    let is_set = |name| std::env::var_os(name).is_some();
    let arguments = [
        target.to_string_lossy().into(),
        (args.force || is_set("SBCAST_FORCE")).to_string(),
        file.len().to_string(),
        format!("{:o}", file.mode() & 0o777),
        if args.preserve || is_set("SBCAST_PRESERVE") { file.mtime().to_string() } else { String::new() },
    ];
    let start = StepStart {
        command: ["/bin/sh", "-c", RECEIVE, "sbcast"]
            .map(String::from)
            .into_iter()
            .chain(arguments)
            .collect(),
        replaces_variables: true,
        directory: Some("/".into()),
        tasks: vec![StepTask { has_input: true, ..Default::default() }],
        ..Default::default()
    };
    let nodes = created.step.nodes.len();
    let destinations = vec![[Destination::Stderr, Destination::Stderr]; nodes];
    let output = Output { destinations, has_labels: false, is_unbuffered: false };
    let (mut run, mut failure) =
        (Run::start(created, vec![start; nodes], output, Box::new(source)), Failure::silent(1));
    while let Some(news) = run.next().await {
        match news {
            News::Exited { node, exit, .. } if exit.code != 0 => {
                let name = &job.slices[run.step.nodes[node].rank as usize].node;
                failure = failure.and(format!("the file was not copied to {name}"));
            }
            News::Trouble(why) => failure = failure.and(why),
            _ => {}
        }
    }
    let code = run.exit_code();
    run.finish(code).await;
    if code == 0 { Ok(()) } else { Err(failure) }
}
