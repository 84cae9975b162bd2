//! `SearchJobs`, which the dashboard's list of jobs calls.

use serde_json::{Value, json};

use crate::harness::{Cluster, until};
use crate::raw;

fn post(cluster: &Cluster, token: &str, call: &Value) -> (u16, Value) {
    let (status, text) =
        raw::send(&cluster.config(), 0, "POST /api/v1/SearchJobs", Some(token), &call.to_string());
    (status, serde_json::from_str(&text).unwrap())
}

/// The rows of all pages of `size`: a job as its id, and an array as its id and how many of it match.
fn found(cluster: &Cluster, token: &str, mut call: Value, size: usize) -> String {
    let (mut rows, mut next) = (Vec::new(), json!(""));
    loop {
        call["page"] = json!({"size": size, "token": next});
        let (status, page) = post(cluster, token, &call);
        assert_eq!(status, 200, "{page}");
        rows.extend(page["rows"].as_array().unwrap().iter().map(|row| match &row["array"] {
            Value::Null => row["lease"]["id"].to_string(),
            array => format!("{}x{}", array["id"], array["matching"]),
        }));
        next = page["next_page"].clone();
        if next == "" {
            return rows.join(" ");
        }
    }
}

#[test]
fn a_search_lists_each_job_and_array_once_whatever_the_size_of_its_pages() {
    let cluster = Cluster::single("1xT4");
    cluster.set_policy("[queues.lab]\n[queues.vision]\nparent = 'lab'");
    cluster.json("token create --user Ada --write-config ada.toml");
    let ada = cluster.json("token create --user Ada")["token"].as_str().unwrap().to_string();
    cluster.json("acquire --config ada.toml --name Notebook --ttl 10m");
    let sweep = cluster.submit("--name sweep-lr --array 10-15 --queue vision --project p", "echo secret");
    let single = cluster.submit("--name Évaluation", "true");
    let other = cluster.submit("--name sweep-wd --array 0-2", "true");
    assert_eq!([sweep, single, other], [2, 8, 9]);
    // The members of the two arrays end in turns, with another job among them.
    for id in ["2_10", "9_0", "8", "2_11", "9_1", "9_2"] {
        cluster.json(&format!("cancel {id}"));
    }
    until("the history has them", || cluster.json("history").as_array().unwrap().len() == 6);

    let (ended, queued) = (["LEASE_STATUS_ENDED"], ["LEASE_STATUS_QUEUED"]);
    for (call, expected) in [
        (json!({}), "2x6 1 9x3 8"),
        (json!({"statuses": ended}), "9x3 2x2 8"),
        (json!({"statuses": queued}), "2x4"),
        (json!({"outcomes": ["OUTCOME_CANCELLED"], "queue": "lab"}), "2x2"),
        (json!({"text": "SWEEP"}), "2x6 9x3"),
        (json!({"text": "éVAL"}), "8"),
        (json!({"text": "aDA note"}), "1"),
        (json!({"text": "11"}), "11"),
        (json!({"text": "2_[11-13]"}), "5 4 3"),
        (json!({"text": "9_["}), "11 10 9"),
        (json!({"text": "secret"}), ""),
        (json!({"name": "*-wd"}), "9x3"),
        (json!({"user": "Ada"}), "1"),
        (json!({"project": "p"}), "2x6"),
        (json!({"array": 2}), "2 3 4 5 6 7"),
        (json!({"array": 2, "statuses": ended}), "2 3"),
        (json!({"array": 8}), ""),
    ] {
        for size in [1, 2, 100] {
            assert_eq!(found(&cluster, &ada, call.clone(), size), expected, "{call} in pages of {size}");
        }
    }
    let array = post(&cluster, &ada, &json!({"array": 2})).1;
    assert_eq!(array["array"]["array"]["counts"], json!({"queued": 4, "cancelled": 2}));
    for call in [json!({}), json!({"array": 2}), json!({"statuses": ended})] {
        assert!(!post(&cluster, &ada, &call).1.to_string().contains("secret"));
        assert!(post(&cluster, &cluster.config().token, &call).1.to_string().contains("sh -c 'echo secret'"));
    }
    for call in [json!({"text": "x".repeat(257)}), json!({"page": {"token": "member-1"}})] {
        assert_eq!(post(&cluster, &ada, &call).0, 400, "{call}");
    }
}

#[test]
fn a_search_reaches_past_more_jobs_than_one_page_looks_at_or_the_ledger_remembers() {
    let cluster = Cluster::single("1xT4");
    cluster.json("acquire --ttl 10m");
    let cancelled = |flags| {
        let id = cluster.submit(flags, "true");
        cluster.run(&format!("cancel {id}")).exits(0);
        id
    };
    let needle = cancelled("--name needle");
    let mut arrays: Vec<_> = (0..24).map(|_| format!("{}x1000", cancelled("--array 1-1000"))).collect();
    arrays.reverse();
    let (token, search) = (cluster.config().token, json!({"text": "needle"}));
    let all = format!("1 {} {needle}", arrays.join(" "));
    until("each array is one row", || found(&cluster, &token, json!({}), 100) == all);
    assert_eq!(post(&cluster, &token, &search).1["rows"], json!([]), "one call's work is bounded");
    assert_eq!(found(&cluster, &token, search, 100), needle.to_string());
}
