//! GPU-hours over a range of dates.

use std::process::Command;

use gpulease::api::Request;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::{Cluster, Run, until};
use crate::jobs::UNTIL_GO;

/// Stops the wall clock of a process at `UNIX_MS`. Its other clocks go on.
const STOPPED_CLOCK: &str = "
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t clock, struct timespec *time) {
    if (clock != CLOCK_REALTIME) return syscall(SYS_clock_gettime, clock, time);
    *time = (struct timespec){UNIX_MS / 1000, UNIX_MS % 1000 * 1000000};
    return 0;
}";

fn gpu_ms(row: &Value) -> f64 {
    row["gpu_hours"].as_f64().unwrap() * 3.6e6
}

fn total(rows: &Value) -> f64 {
    rows.as_array().unwrap().iter().map(gpu_ms).sum()
}

fn column(rows: &Value, key: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[key].clone()).collect()
}

#[track_caller]
fn assert_near(gpu_ms: f64, expected: f64) {
    // The history rounds each attempt's time to a millisecond.
    assert!((gpu_ms - expected).abs() < 20.0 && expected > 0.0, "{gpu_ms} is not {expected}");
}

#[test]
fn use_is_split_at_the_end_of_a_month_in_the_policys_time_zone_and_agrees_with_the_history() {
    let zone = TimeZone::get("Asia/Kolkata").unwrap();
    let first = zone.to_datetime(Timestamp::now()).date().first_of_month();
    let (last, midnight) = (first - 1.day(), zone.to_timestamp(first.at(0, 0, 0, 0)).unwrap());
    let scratch = tempfile::tempdir().unwrap();
    std::fs::write(scratch.path().join("clock.c"), STOPPED_CLOCK).unwrap();
    let time = format!("-DUNIX_MS={}L", midnight.as_millisecond() - 250);
    let mut compile = Command::new("cc");
    compile
        .args(["-shared", "-fPIC", "-o", "clock.so", &time, "clock.c"])
        .current_dir(&scratch)
        .run()
        .exits(0);

    // Everything is granted a quarter of a second before the month ends, and runs into the next.
    let flags = "--coordinators 1 --simulate 4xT4 --simulate 2xH100";
    let mut cluster = Cluster::with_variable("LD_PRELOAD", &scratch.path().join("clock.so"), flags);
    cluster.set_policy("time_zone = 'Asia/Kolkata'\n[queues.lab]\n[queues.team]\nparent = 'lab'");
    cluster.json("token create --user bob --write-config bob.toml");
    cluster.submit(
        "--gpus 2 --model T4 --project alpha --queue team --retries 1",
        "sleep 0.4; test $GPULEASE_ATTEMPT = 2",
    );
    cluster.submit("--gpus 1 --model H100 --project =beta", "sleep 0.4");
    let lease = cluster.json("acquire --config bob.toml --gpus 0.5 --model T4 --project alpha --ttl 5m");
    assert_eq!((&lease["id"], &lease["project"]), (&json!(3), &json!("alpha")));
    cluster.json("wait 1 2");
    cluster.await_lease(3, |lease| lease["run_seconds"].as_f64() > Some(0.4));
    assert!(total(&cluster.json("usage --config bob.toml --user bob --by project")) > 200.0);
    cluster.json("release 3 --config bob.toml");
    let of_lease = gpu_ms(&cluster.json("show 3"));
    cluster.stop(Signal::SIGTERM);
    cluster.resume(flags);

    let bill = |flags: &str| cluster.json(&format!("usage --config bob.toml {flags}"));
    let attempts = cluster.json("history --attempts");
    let (all, before_midnight) = (total(&attempts) + of_lease, (2.0 + 2.0 + 1.0 + 0.5) * 250.0);
    assert_eq!(attempts.as_array().unwrap().len(), 3);
    assert_near(total(&cluster.json("history")) + of_lease, all);
    assert_near(total(&bill("")), all);
    for by in ["user", "queue", "project", "model", "day", "user,project,month"] {
        assert_near(total(&bill(&format!("--month {} --by {by}", last.strftime("%Y-%m")))), before_midnight);
        assert_near(total(&bill(&format!("--since {first} --by {by}"))), all - before_midnight);
    }
    let by_day = bill("--by day");
    assert_eq!(column(&by_day, "day"), json!([last.to_string(), first.to_string()]));
    assert_near(gpu_ms(&by_day[0]), before_midnight);
    assert_near(total(&bill(&format!("--since {last} --until {first}"))), before_midnight);
    cluster
        .run(&format!("usage --until {last} --csv"))
        .exits(0)
        .says("user,queue,gpu_hours\n")
        .says("is not included");

    assert_eq!(column(&bill("--by project"), "project"), json!(["=beta", "alpha"]));
    assert_near(total(&bill("--project alpha")), total(&cluster.json("history --project alpha")) + of_lease);
    assert_near(total(&bill("--by model --queue lab")), gpu_ms(&cluster.json("show 1")));
    assert_near(gpu_ms(&bill("--by model")[0]), gpu_ms(&cluster.json("show 2")));
    cluster.run("usage --by project --csv").exits(0).says("project,gpu_hours\n'=beta,0.0");
    cluster.run("history --csv").says(",project,").says(",alpha,");

    cluster.set_policy("time_zone = 'Asia/Kolkata'\n[history]\nkeep = '1s'");
    until("the history has dropped the jobs", || cluster.json("history") == json!([]));
    assert_near(total(&bill("--by project")), all);

    cluster.run("usage --by day --queue taem").exits(1).says("there is no queue taem");
    cluster.run("usage --since 01/02/2027").exits(2).says("is not a date");
    cluster.run("usage --since today --until yesterday").exits(2).says("must be earlier");
    cluster.run("usage --month 2027-01-05").exits(2).says("is not a month");
}

#[tokio::test]
async fn no_row_is_dropped_and_a_moved_lease_leaves_its_use_in_the_old_queue() {
    let cluster = Cluster::single("20x64xT4");
    let move_to = |queue: &str| cluster.set_policy(&format!("[queues.{queue}]\nmembers = ['admin']"));
    move_to("old");
    let client = cluster.client();
    let acquire = |number| {
        let mut request = Request::default();
        (request.project, request.ttl_ms) = (Some(format!("p{number}")), Some(600_000));
        client.submit(request)
    };
    let leases = futures_util::future::try_join_all((0..1_100).map(acquire)).await.unwrap();
    let rows = |flags: &str| cluster.json(&format!("usage --since 1h {flags}"));
    until("every project has its row", || rows("--by project").as_array().unwrap().len() == leases.len());

    move_to("new");
    until("the new queue has a row", || column(&rows("--by queue"), "queue") == json!(["new", "old"]));
    let old = gpu_ms(&rows("--by queue")[1]);
    futures_util::future::try_join_all(leases.iter().map(|lease| client.release(lease.id, None)))
        .await
        .unwrap();
    assert_eq!(gpu_ms(&rows("--by queue")[1]), old);
    for queue in ["old", "new"] {
        let account = total(&cluster.json(&format!("usage --queue {queue}")));
        // An account is rounded down to a GPU-millisecond whenever one of its leases begins or ends.
        let billed = total(&rows(&format!("--queue {queue}")));
        assert!((billed - account).abs() < 2.0 * leases.len() as f64, "{billed} is not {account}");
    }
}

#[test]
fn a_job_that_is_moved_and_run_again_is_billed_once_for_each_stretch() {
    let cluster = Cluster::single("2xT4");
    cluster.set_policy("[queues.a]\n[queues.b]");
    cluster.submit("--gpus 2 --queue a --project alpha", &format!("{UNTIL_GO}; sleep 0.2; false"));
    let has_run_in =
        |queues: Value| column(&cluster.json("usage --project alpha --by queue"), "queue") == queues;
    until("it has run in a", || has_run_in(json!(["a"])));
    cluster.json("update 1 --queue b");
    until("it has run in b", || has_run_in(json!(["a", "b"])));
    cluster.write("go", "");
    cluster.await_status(1, "ended");
    cluster.json("requeue 1");
    cluster.await_lease(1, |job| job["status"] == "ended" && job["attempt"] == 2);
    for queue in ["a", "b"] {
        let attempts = cluster.json(&format!("history --attempts --queue {queue}"));
        assert_near(
            total(&cluster.json(&format!("usage --project alpha --queue {queue}"))),
            total(&attempts),
        );
    }
}

#[test]
fn a_bill_that_lacks_records_says_so_and_fails() {
    let flags = "--coordinators 1 --simulate 1xT4";
    let mut cluster = Cluster::up_to_format(Some(5), flags);
    cluster.sh("run", "true").run().exits(0);
    cluster.run("usage --by project").exits(1).says("format 6");
    cluster.stop(Signal::SIGTERM);
    cluster.lift_max_format();
    cluster.resume(flags);
    until("the format has risen", || cluster.json("status")["format"] != 5);
    let id = cluster.submit("--project alpha", UNTIL_GO);
    let started = cluster.await_status(id, "running")["started"].as_str().unwrap().to_string();
    cluster.write("go", "");
    cluster.json(&format!("wait {id}"));
    cluster.run("usage --by project --csv").exits(1).says("alpha,0.0").says("the cluster was upgraded then");
    cluster.run(&format!("usage --since {started}")).exits(0);

    // The log no longer has the job once there is a snapshot, and there is no other coordinator to copy from.
    cluster.stop(Signal::SIGTERM);
    let config = cluster.dir().join("coordinator-1/coordinator.toml");
    let text = std::fs::read_to_string(&config).unwrap();
    std::fs::write(config, text.replace("snapshot_entries = 20000", "snapshot_entries = 10")).unwrap();
    cluster.resume(flags);
    let applied = cluster.json("status")["coordinators"][0]["applied_index"].as_u64();
    until("there is a snapshot", || {
        cluster.json("status")["coordinators"][0]["snapshot_index"].as_u64() > applied
    });
    cluster.stop(Signal::SIGTERM);
    std::fs::remove_file(cluster.dir().join("coordinator-1/data/history")).unwrap();
    cluster.resume(flags);
    until("the loss is noted", || {
        cluster.run(&format!("usage --since {started}")).exits(1).stderr.contains("a history was lost")
    });
}
