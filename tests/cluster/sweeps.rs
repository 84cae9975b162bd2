//! Arrays as a whole, and the selectors that choose jobs.

use serde_json::{Value, json};

use crate::harness::{Cluster, Run};

fn ids(jobs: &Value) -> Vec<u64> {
    jobs.as_array().unwrap().iter().map(|job| job["id"].as_u64().unwrap()).collect()
}

#[test]
fn an_array_is_summed_up_with_its_failures() {
    let cluster = Cluster::single("4xT4");
    let script = "case $GPULEASE_ARRAY_INDEX in 3|4|5|9) exit 2;; 7) exit 3;; esac";
    cluster.sh("submit --wait --name sweep --array 0-9", script).run().exits(2);
    cluster
        .run("show 1")
        .says("5 succeeded, 5 failed")
        .says("1_[3-5,9]: exited with code 2")
        .says("1_[7]: exited with code 3");
    let shown = cluster.json("show 1");
    assert_eq!(
        (&shown["outcome"], &shown["array_summary"]["counts"]),
        (&json!("succeeded"), &json!({"succeeded": 5, "failed": 5}))
    );
    assert_eq!(ids(&shown["array_summary"]["unsuccessful"]), [4, 5, 6, 8, 10]);
    assert!(cluster.json("show 1_0").get("array_summary").is_none());

    assert_eq!(
        cluster
            .run("ls --all")
            .says("sweep (array of 10)")
            .says("5 succeeded, 5 failed")
            .stdout
            .lines()
            .count(),
        2
    );
    assert_eq!(cluster.run("ls --outcome Failed").says("sweep (1_7)").stdout.lines().count(), 6);
    assert_eq!(ids(&cluster.json("ls 1_[2-4] 1_9 --outcome failed")), [4, 5, 10]);
    cluster.run("wait 1_[0-2] 1_8").exits(0);
    cluster.run("wait 1_[6-8]").exits(3).says("1 of 3 jobs did not succeed");
    crate::harness::until("the history has the failures", || {
        ids(&cluster.json("history --array 1 --outcome failed")).len() == 5
    });
    let mut named = ids(&cluster.json("history 1_[3-6] 1_9 8 --outcome failed"));
    named.sort();
    assert_eq!(named, [4, 5, 6, 8, 10]);
    cluster.run("history 1_7").says("sweep (1_7)");
    cluster.run("cancel 1_[50-60]").exits(1).says("no job with an index in 50-60");
    cluster.run("cancel --array 999").exits(1).says("there is no array 999");
}

#[test]
fn a_selector_means_ones_own_jobs_and_a_dry_run_changes_nothing() {
    let cluster = Cluster::single("1xT4");
    cluster.set_policy("[queues.lab]\n[queues.vision]\nparent = 'lab'");
    cluster.json("token create --user ada --write-config ada.toml");
    cluster.json("acquire --name train-held --ttl 10m");
    cluster.submit("--name train-1 --array 0-3", "true");
    cluster.submit("--name test --queue vision", "true");
    let adas = cluster.submit("--config ada.toml --name train-2", "true");

    assert_eq!(ids(&cluster.json("ls --name train*")), [1, 2, 3, 4, 5]);
    assert_eq!(ids(&cluster.json("ls --name train-* --status queued --user *")), [2, 3, 4, 5, adas]);
    assert_eq!(ids(&cluster.json("ls 2 6 --queue lab")), [6]);
    assert_eq!(ids(&cluster.json("cancel --name train* --dry-run")), [2, 3, 4, 5]);
    assert_eq!(ids(&cluster.json("ls")).len(), 7);

    cluster.run("cancel --config ada.toml --user admin --name test").exits(1).says("belongs to admin");
    assert_eq!(ids(&cluster.json("pause 2_[0-1]")), [2, 3]);
    assert_eq!(ids(&cluster.json("resume --array 2")), [2, 3]);
    // The first job of an array stands for itself here, and not for the array.
    assert_eq!(ids(&cluster.json("cancel 2_[0]")), [2]);
    assert_eq!(ids(&cluster.json("cancel --status queued")), [3, 4, 5, 6]);
    assert_eq!(ids(&cluster.json("ls")), [1, adas]);

    cluster.run("cancel").exits(2).says("name a job");
    cluster.run("ls --status failed").exits(2).says("use --outcome");
    cluster.run("cancel 6_[0-1]").exits(1).says("there is no array 6");
}
