//! `sim replay`, as an admin runs it.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Cluster, Ran, Run, gpulease, skip};

const TRACE: &str =
    "name,submit,duration,gpus,user,time\na,0,100,3,ada,200s\nb,10,50,4,bob,\nc,20,30,1,bob,1\n";

fn folder(files: &[(&str, &str)]) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| fs::write(dir.path().join(name), text).unwrap());
    dir
}

fn replay(dir: impl AsRef<Path>, words: &str) -> Ran {
    gpulease(&format!("sim replay {words}")).current_dir(dir).run()
}

fn of_runs(result: &Value, field: &str) -> Value {
    result["runs"].as_array().unwrap().iter().map(|run| run[field].clone()).collect()
}

#[test]
fn the_top_of_the_json_is_the_run_that_was_asked_for() {
    let dir = folder(&[("t.csv", TRACE), ("all.toml", ""), ("half.toml", "max_share = 0.75")]);
    let json = |flags: &str| replay(&dir, &format!("t.csv --simulate 4xT4 --json {flags}")).exits(0).json();
    assert_eq!(of_runs(&json(""), "name"), json!(["gpulease"]));

    let fifo = json("--baseline fifo");
    let fields = ["jobs", "completed", "mean_wait_seconds", "utilization", "preemptions", "lost_gpu_hours"];
    assert_eq!(json!(fields.map(|field| &fifo[field])), json!([3, 3, 220.0 / 3.0, 530.0 / 720.0, 0, 0.0]));

    let easy = json("--baseline easy --compare");
    assert_eq!(of_runs(&easy, "name"), json!(["easy", "gpulease", "fifo", "oracle"]));
    assert_eq!(easy["waits_by_user"]["bob"]["mean_seconds"], 45.0);
    assert_eq!(easy["waits_by_size"]["2-7"]["max_seconds"], 90.0);

    // With two days for each job, `c` could outlast `a`, and so may not pass `b`.
    for limits in ["coarse", "none"] {
        let result = json(&format!("--baseline easy --time-limits {limits}"));
        assert_eq!(result["mean_wait_seconds"], fifo["mean_wait_seconds"]);
        assert_eq!(result["trace"]["time_limits"], limits);
    }

    let policies = json("--policy half.toml --policy all.toml");
    assert_eq!(of_runs(&policies, "refused"), json!([1, 0]));
    assert_eq!(policies["refusals"][0]["first"], "b");
}

#[test]
fn faults_and_attempts_can_be_checked_from_the_csv() {
    let faults = r#"[{"node_id": "x", "event_time": 0.001, "event_type": "fault_start"},
                     {"node_id": "x", "event_time": 0.002, "event_type": "fault_end"}]"#;
    let dir = folder(&[("t.csv", "submit,duration,gpus,nodes\n0,200,4,2\n0,1,5,1\n"), ("f.json", faults)]);
    let flags = "t.csv --simulate 2x4xT4 --baseline fifo --faults f.json --checkpoint 1m --jobs out.csv";
    replay(&dir, flags).exits(0).says("Refused 1 job under fifo, such as 2: ");
    let expected = "run,job,user,queue,gpus,time_limit,submit,attempt,start,end,nodes,why,lost\n\
                    fifo,1,user,default,8,3600,0,1,0,116.4,sim-1|sim-2,node_down,56.4\n\
                    fifo,1,user,default,8,3600,0,2,172.8,312.8,sim-1|sim-2,completed,0\n\
                    fifo,2,user,default,5,3600,0,,,,,refused,\n";
    assert_eq!(fs::read_to_string(dir.path().join("out.csv")).unwrap(), expected);
}

#[test]
fn a_job_that_waits_for_a_node_that_never_returns_counts_as_lost() {
    let faults = r#"[{"node_id": "x", "event_time": 0.001, "event_type": "fault_start"}]"#;
    let dir = folder(&[("t.csv", "submit,duration,gpus\n0,10,1\n0,200,1\n"), ("f.json", faults)]);
    let flags = "t.csv --simulate 4xT4 --faults f.json";
    let result = replay(&dir, &format!("{flags} --json")).exits(0).json();
    assert_eq!([&result["completed"], &result["jobs_lost"], &result["placed_on_down_nodes"]], [1, 1, 0]);
    let table = replay(&dir, flags).exits(0).says("Placed on nodes that were down").stdout;
    assert!(table.lines().any(|line| line.split_whitespace().eq(["Jobs", "lost", "1"])), "{table}");
}

#[test]
fn the_start_of_helios_loses_no_job_to_a_years_public_faults() {
    let beside = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/traces");
    let public = std::env::var_os("TRACES_DIR").map_or(beside, PathBuf::from);
    let [Ok(jobs), Ok(faults)] =
        ["helios/jobs.csv", "faults/fault_trace.json"].map(|file| fs::read_to_string(public.join(file)))
    else {
        return skip("the Helios and fault traces are not here; set TRACES_DIR");
    };
    // The year is pressed into the day in which these jobs arrive, so that many of them meet a fault.
    let mut faults: Vec<Value> = serde_json::from_str(&faults).unwrap();
    faults.iter_mut().for_each(|it| it["event_time"] = json!(it["event_time"].as_f64().unwrap() / 350.0));
    let jobs = jobs.lines().take(1 + 500).collect::<Vec<_>>().join("\n");
    let dir = folder(&[("t.csv", &jobs), ("f.json", &json!(faults).to_string())]);
    let result = replay(&dir, "t.csv --simulate 231x8xV100 --faults f.json --json").exits(0).json();
    assert_eq!(result["faults"], json!({"outages": 584, "servers": 231, "servers_left_out": 0}));
    assert_eq!([&result["completed"], &result["jobs_lost"], &result["placed_on_down_nodes"]], [500, 0, 0]);
    assert!(result["interruptions"].as_u64() > Some(20), "{}", result["interruptions"]);
}

#[test]
fn users_text_stays_text_on_the_page_and_in_the_csv() {
    let trace = "name,submit,duration,gpus,user,queue\n<script>,0,1,9,a,\n=1+1,0,9,1,@b,<img>\nc,0,9,1,c,\n";
    let dir = folder(&[("<b>.csv", trace), ("<i>.toml", "[queues.\"<img>\"]")]);
    replay(&dir, "<b>.csv --simulate 1xT4 --policy <i>.toml --report r.html --jobs j.csv").exits(0);
    let [page, attempts] = ["r.html", "j.csv"].map(|name| fs::read_to_string(dir.path().join(name)).unwrap());
    for tag in ["script", "img", "b", "i"] {
        assert!(!page.contains(&format!("<{tag}>")) && page.contains(&format!("&#60;{tag}&#62;")), "{tag}");
    }
    assert_eq!((page.matches("<svg").count(), page.matches("<polyline").count()), (9, 12));
    assert!(["NaN", "http:", "https:", "src=", "url("].iter().all(|text| !page.contains(text)));
    assert!(attempts.contains("fifo,'=1+1,'@b,<img>,"), "{attempts}");
}

#[test]
fn bad_flags_are_refused_before_anything_runs() {
    let dir = folder(&[("t.csv", TRACE), ("p.toml", "\nspeed = 1")]);
    let cases = [
        ("", "--simulate <SPEC>|--nodes <FILE>"),
        ("--simulate 0x8xT4", "the number of nodes must be from 1"),
        ("--simulate 100001x8xT4", "to 100000"),
        ("--simulate 2x8xZ9", "unknown model"),
        ("--simulate 4xT4 --baseline lifo", "fifo, easy, oracle"),
        ("--simulate 4xT4 --time-limits exact", "trace, coarse, none"),
        ("--simulate 4xT4 --checkpoint 0", "checkpoint must be from 1s"),
        ("--simulate 4xT4 --start noon", "start \"noon\" is not a date"),
        ("--simulate 4xT4 --policy p.toml", "p.toml:2: "),
        ("--simulate 4xT4 --faults t.csv", "t.csv:1: "),
        ("--simulate 4xT4 --report none/r.html", "none/r.html: cannot be written"),
        ("--simulate 4xT4 --jobs ./t.csv", "would be overwritten"),
    ];
    for (flags, expected) in cases {
        replay(&dir, &format!("t.csv {flags}")).exits(2).says(expected);
    }
    assert_eq!(fs::read_to_string(dir.path().join("t.csv")).unwrap(), TRACE);
}

#[test]
fn the_example_runs_to_its_end_under_every_scheduler() {
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/simulator");
    let result =
        replay(dir, "jobs.csv --simulate 4x8xH100 --policy teams.toml --compare --json").exits(0).json();
    assert_eq!(of_runs(&result, "completed"), json!([93, 93, 93, 93]));
    assert_eq!(result["waits_by_queue"]["language"]["count"], 30);
}

#[test]
fn a_clusters_own_history_is_replayed() {
    let cluster = Cluster::single("2xT4");
    cluster.sh("run --gpus 2 --timeout 60s", "sleep 0.2").run().exits(0);
    let history = cluster.json("ls --all");
    cluster.write("history.json", &history.to_string());
    let (ran, result) = (&history[0]["run_seconds"], cluster.json("sim replay history.json --simulate 4xT4"));
    assert!(ran.as_f64().unwrap() > 0.0);
    assert_eq!([&result["makespan_seconds"], &result["utilization"]], [ran, &json!(0.5)]);
}

#[test]
fn the_start_places_the_trace_in_the_policys_calendar() {
    let policy =
        "[reservations.repair]\nstart = 2025-03-01T10:00:00Z\nend = 2025-03-01T12:00:00Z\nnodes = [\"*\"]";
    let dir = folder(&[("t.csv", "submit,duration,gpus\n30m,10m,1\n"), ("p.toml", policy)]);
    let wait = |flags: &str| {
        let result =
            replay(&dir, &format!("t.csv --simulate 1xT4 --policy p.toml --json {flags}")).exits(0).json();
        result["mean_wait_seconds"].clone()
    };
    assert_eq!([wait(""), wait("--start 2025-03-01T10:00Z")], [0.0, 5_400.0]);
}
