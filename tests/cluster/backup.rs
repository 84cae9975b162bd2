//! Backups, and new clusters made from them.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::harness::{Cluster, eventually, is_alive, pid_in, until};
use crate::site::Site;

#[test]
fn a_restored_cluster_doubles_no_job_and_shuts_out_the_old_one() {
    let mut site = Site::bare().found("");
    (2..=3).for_each(|id| drop(site.add(id)));
    site.await_voters(&[1, 2, 3]);
    let _agent = site.agent("n", &format!("--join {}", site.token("invite")));
    site.await_agent("n");
    // Each notes its start, and exits with the code that the test then writes.
    let job = |site: &Site, name: &str, flags: &str| {
        let script = format!(
            "echo $$ >> {name}.starts; until [ -s {name}.go ]; do sleep 0.05; done; exit $(cat {name}.go)"
        );
        site.submit(flags, &script)
    };
    let (go, starts) = (
        |site: &Site, name: &str, code: &str| fs::write(site.file(&format!("{name}.go")), code).unwrap(),
        |site: &Site, name: &str| {
            fs::read_to_string(site.file(&format!("{name}.starts"))).unwrap_or_default().lines().count()
        },
    );
    site.run("submit --wait -- true").exits(0);
    let (lasting, ending) = (job(&site, "lasting", ""), job(&site, "ending", ""));
    let [later, failing, moved] =
        ["later", "failing", "moved"].map(|name| job(&site, name, &format!("--after {ending}")));
    until("two have started", || starts(&site, "lasting") + starts(&site, "ending") == 2);
    assert_eq!(site.json("cluster backup b")["leases"], 5);

    [("later", "0"), ("failing", "7"), ("ending", "0")]
        .into_iter()
        .for_each(|(name, code)| go(&site, name, code));
    [later, failing].into_iter().for_each(|id| drop(site.await_status(id, "ended")));
    let unknown = job(&site, "unknown", "");
    let late = site.agent("late", &format!("--join {}", site.token("invite")));
    site.await_agent("late");
    drop(late);
    let strays = ["moved", "unknown"].map(|name| pid_in(&site.file(&format!("{name}.starts"))));
    let last_token = site.json(&format!("show {unknown}"))["token"].as_u64().unwrap();

    let restore = format!("cluster restore b {} --dir c101 --wait 1s", site.address(1));
    site.run(&restore).exits(1).says("still has a leader");
    assert!(!site.file("c101").exists());
    site.running.clear();
    assert_eq!(site.json(&restore)["id"], 101);
    site.start(101, "");

    let again = eventually("the moved job runs again", || {
        Some(site.json(&format!("show {moved}"))).filter(|it| it["status"] == "running")
    });
    assert!(again["token"].as_u64().unwrap() > last_token && !strays.into_iter().any(is_alive));
    let state = |id: u64| site.json(&format!("show {id}"));
    assert_eq!(
        [lasting, ending, later, failing].map(|id| state(id)["status"].clone()),
        ["running", "ended", "ended", "paused"]
    );
    assert_eq!([ending, later].map(|id| state(id)["outcome"].clone()), ["succeeded", "succeeded"]);
    assert_eq!(["lasting", "ending", "later", "failing"].map(|name| starts(&site, name)), [1; 4]);
    assert!(site.submit("", "true") > unknown);
    site.run(&restore.replace("c101", "again")).exits(1).says("still has a leader");
    let _late = site.agent("late", &format!("--join {}", site.token("invite")));
    site.await_agent("late");
    site.run("history").says("true");
    site.run("usage --by user --since 1h").exits(1).says("TOTAL").says("went back to an earlier state");
    // Agents and commands have shown the receipts of the old cluster, and that has halted nothing.
    assert!(site.json("status")["halt"].is_null());
    site.run("audit --config c101/client.toml").says("cluster restore").says("cluster backup");

    // Two of the old ones are a quorum again, and the admin's config has learned of them.
    (2..=3).for_each(|id| site.start(id, ""));
    let mut old = gpulease::ClientConfig::load(site.file("c1/client.toml")).unwrap();
    old.endpoints = vec![site.address(2)];
    let theirs = eventually("they have a leader", || {
        std::net::TcpStream::connect(site.address(2)).ok()?;
        let (_, text) = crate::raw::send(&old, 0, "POST /api/v1/Status", Some(&old.token), "");
        serde_json::from_str::<serde_json::Value>(&text).ok().filter(|status| status["leader"].is_u64())
    });
    assert_ne!(theirs["cluster_id"], site.json("status")["cluster_id"]);
    site.await_voters(&[101]);
    site.add(102);
    site.await_voters(&[101, 102]);
    go(&site, "lasting", "0");
    assert_eq!(site.await_status(lasting, "ended")["attempt"], 1);
}

#[test]
fn a_client_that_has_met_the_restored_cluster_is_turned_away_by_the_old_one() {
    let mut site = Site::bare().found("");
    site.json("cluster backup b");
    let (old, new) = (site.address(1), site.address(101));
    site.run(&format!("cluster restore b {new} --dir c101 --force")).exits(0).says("do not know");
    site.start(101, "");
    let both =
        fs::read_to_string(site.file("c1/client.toml")).unwrap().replace(&old, &format!("{new}\", \"{old}"));
    fs::write(site.file("both.toml"), both).unwrap();
    site.json("ls --config c101/client.toml");
    assert!(site.run("status --json --config c101/client.toml").json()["recovering_for"].is_number());
    until("it has met the new one", || {
        site.run("audit --config both.toml").stdout.contains("cluster restore")
    });
    site.running.remove(&101);
    until("it is turned away", || {
        site.run("ls --config both.toml --timeout 1s").exits(5).stderr.contains("has been replaced")
    });
    // A trial of a restore leaves other configs alone.
    assert_eq!(site.json("ls"), json!([]));
}

#[test]
fn a_damaged_or_partial_backup_is_refused_before_anything_is_made() {
    let cluster = Cluster::single("1xT4");
    cluster.run("submit --wait -- true").exits(0);
    cluster.run("cluster backup b").exits(0).says("1 node, 0 live leases, 1 ended job");
    cluster.run("cluster backup b").exits(2).says("exists");
    assert_eq!(cluster.file("b").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    cluster.run("cluster restore b --dry-run").exits(0).says("1 ended job");
    let whole = fs::read(cluster.file("b")).unwrap();
    let flipped = |at: usize| [&whole[..at], &[whole[at] ^ 1], &whole[at + 1..]].concat();
    let mut cases = vec![
        (Vec::new(), "cut short"),
        (b"PK and so on".to_vec(), "is not a backup"),
        (flipped(7), "upgrade this one"),
        ([&whole[..], b"\n"].concat(), "damaged"),
        (whole[..whole.len() - 37].to_vec(), "cut short"),
    ];
    cases.extend((8..whole.len()).step_by(whole.len() / 12).map(|at| (flipped(at), "the backup is")));
    for (bytes, problem) in cases {
        fs::write(cluster.file("bad"), bytes).unwrap();
        cluster.run("cluster restore bad --force --dir new").exits(2).says(problem);
        assert!(!cluster.file("new").exists());
    }
}

#[test]
fn a_backup_of_the_last_release_restores_and_its_ca_can_be_replaced() {
    let mut site = Site::bare();
    let released = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-5/cluster.backup");
    fs::copy(released, site.file("b")).unwrap();
    let address = site.address(1);
    // Without --force, it would look for the old cluster on a port that is no longer its own.
    site.run(&format!("cluster restore b {address} --dir c1 --force"))
        .exits(0)
        .says("1 live lease, 1 ended job");
    site.start(1, "");
    site.run("ls --timeout 60s").exits(0).says("held");
    site.run("history --timeout 60s").exits(0).says("finished");
    site.json("cluster rotate-ca --wait 0s --skip-agents");
    site.run("ls --timeout 60s").exits(0).says("held");
}

#[test]
fn a_schedule_keeps_the_latest_backups_and_no_others_are_touched() {
    let mut site = Site::bare().found("");
    site.running.clear();
    site.configure(1, |text| text + "[backup]\ndir = 'saved'\nevery = '1s'\nkepe = 2\n");
    site.run("serve --dir c1").exits(1).says("kepe").says("keep");
    site.configure(1, |text| text.replace("kepe", "keep"));
    fs::create_dir(site.file("c1/saved")).unwrap();
    fs::write(site.file("c1/saved/mine.backup"), "").unwrap();
    site.start(1, "");
    let made = || {
        let names = fs::read_dir(site.file("c1/saved"))
            .unwrap()
            .map(|it| it.unwrap().file_name().into_string().unwrap());
        names.filter(|name| name.ends_with("Z.backup")).collect::<Vec<_>>()
    };
    let first = eventually("there is a backup", || made().into_iter().min());
    until("it has made way", || !made().contains(&first));
    site.running[&1].signal(nix::sys::signal::Signal::SIGSTOP);
    assert!((2..=3).contains(&made().len()) && site.file("c1/saved/mine.backup").exists());
    site.json(&format!("cluster restore c1/saved/{} --dry-run", made().into_iter().max().unwrap()));
}
