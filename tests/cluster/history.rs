//! Ended jobs: found by user, queue and time, kept for their retention, and outliving any coordinator.

use std::fs;

use gpulease::api::Request;

use crate::harness::{Cluster, eventually, until};
use crate::site::Site;

fn ids(listed: &serde_json::Value) -> Vec<u64> {
    listed.as_array().unwrap().iter().map(|job| job["id"].as_u64().unwrap()).collect()
}

#[tokio::test]
async fn jobs_are_found_after_the_ledger_has_forgotten_them() {
    let cluster = Cluster::single("1xT4");
    let queues = "[queues.lab]\n[queues.vision]\nparent = 'lab'\n";
    cluster.set_policy(queues);
    cluster.json("token create --user ada --write-config ada.toml");
    cluster.run("submit --wait --name =first --queue vision -- false secret").exits(1);
    cluster.json("acquire --ttl 10m");
    cluster.submit("--array 5-6 --config ada.toml", "true");
    cluster.json("cancel 3");
    let history = |flags: &str| ids(&cluster.json(&format!("history {flags}")));
    assert_eq!(
        (history(""), history("--user ada"), history("--queue lab")),
        (vec![1, 3, 4], vec![3, 4], vec![1])
    );
    assert_eq!(
        (history("--limit 1"), history("--user ada --queue lab"), history("--until 1d")),
        (vec![4], vec![], vec![])
    );
    let cancelled = cluster.json("history")[1]["ended"].as_str().unwrap().to_string();
    assert_eq!(
        (history(&format!("--since {cancelled}")), history(&format!("--until {cancelled}"))),
        (vec![3, 4], vec![1])
    );
    cluster.run("history --csv").says("1,'=first,admin,vision,,failed,1,");
    assert!(cluster.run("history --json").stdout.contains("secret"));
    assert!(!cluster.run("history --json --config ada.toml").exits(0).stdout.contains("secret"));

    // Arrays end many at once, and so push the first jobs out of the ledger.
    let client = cluster.client();
    for _ in 0..2 {
        let first = cluster.submit("--array 1-10000", "true");
        cluster.json(&format!("cancel {first}"));
    }
    assert!(client.lease(1).await.is_err() && client.submit(Request::default()).await.is_ok());
    assert_eq!(
        (&cluster.json("show 1")["outcome"], &cluster.json("show 3_6")["id"]),
        (&"failed".into(), &4.into())
    );
    cluster.run("show 99999").exits(1).says("there is no lease");

    cluster.set_policy(&format!("{queues}[history]\nmax_jobs = 2"));
    until(
        "only two of the flood are kept",
        || matches!(history("--user admin --limit 3")[..], [first, _] if first >= 10_005),
    );
    assert_eq!(history("--user ada"), [3, 4]);
    cluster.run("policy show").says("max_jobs = 2");
}

#[test]
fn a_member_that_joins_late_or_loses_its_file_copies_the_history() {
    let mut site = Site::bare().found("");
    site.configure(1, |text| text.replace("snapshot_entries = 20000", "snapshot_entries = 8"));
    site.restart(1, "");
    let _agent = site.agent("n", &format!("--join {}", site.token("invite")));
    site.await_agent("n");
    site.run("submit --wait --array 1-3 -- true").exits(0);
    let index = |site: &Site, key: &str| site.json("status")["coordinators"][0][key].as_u64().unwrap_or(0);
    let ended = index(&site, "applied_index");
    until("the log has lost those jobs", || {
        site.json("cluster invite").is_object() && index(&site, "snapshot_index") > ended + 16
    });
    let (jobs, trail) = (site.json("history"), site.json("audit --user n"));
    assert_eq!((ids(&jobs).len(), trail.as_array().unwrap().len()), (3, 1));
    let bill = site.json("usage --by user,day");
    assert_eq!(bill[0]["user"], "admin");
    (2..=3).for_each(|id| drop(site.add(id)));

    let has_all = |site: &Site, id: u64| {
        site.await_voters(&[1, 2, 3]);
        until("it leads", || site.run(&format!("cluster transfer {id}")).code == 0);
        let ran = eventually("it has copied all", || {
            Some(site.run("history --json")).filter(|ran| ran.code == 0 && ran.stderr.is_empty())
        });
        assert_eq!((ran.json(), site.json("audit --user n")), (jobs.clone(), trail.clone()));
        assert_eq!(site.json("usage --by user,day"), bill);
    };
    has_all(&site, 2);
    site.running.remove(&1);
    fs::write(site.file("c1/data/history"), "not what it was").unwrap();
    site.start(1, "");
    has_all(&site, 1);
}
