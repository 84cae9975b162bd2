//! Logins, tokens that expire, queue admins, each user's limits, and the audit trail.

use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use gpulease::api::Request;
use gpulease::{Client, ClientConfig, RefusalKind};
use nix::unistd::{Uid, User};
use serde_json::Value;

use crate::harness::{Cluster, PATIENCE, Run, until};

fn deeds(cluster: &Cluster, flags: &str) -> Vec<String> {
    let text = |it: &Value, key: &str| it[key].as_str().unwrap().to_string();
    let line = |it: &Value| format!("{} {}: {}", text(it, "user"), text(it, "action"), text(it, "detail"));
    cluster.json(&format!("audit {flags}")).as_array().unwrap().iter().map(line).collect()
}

#[test]
fn a_login_node_vouches_for_unix_accounts_and_their_tokens_expire() {
    let (cluster, me) = (Cluster::bare(), User::from_uid(Uid::current()).unwrap().unwrap().name);
    cluster.json("token create --user gate --role login --write-config gate.toml");
    let as_me = |words: &str| {
        let mut command = cluster.command(words);
        let command = command.env_remove("GPULEASE_CONFIG").env("GPULEASE_LOGIN_SOCKET", "s");
        command
            .env("XDG_CONFIG_HOME", cluster.file("config"))
            .env("XDG_STATE_HOME", cluster.file("state"))
            .run()
    };
    let serve = |flags: &str| {
        let server = cluster.command(&format!("login-server --socket s --config gate.toml {flags}")).start();
        until("it listens", || std::os::unix::net::UnixStream::connect(cluster.file("s")).is_ok());
        server
    };
    as_me("login").exits(1).says("this is not a login node");
    cluster.run("login-server --socket s").exits(2).says("--role login");
    cluster.run("ls --config gate.toml").exits(1).says("only for `gpulease login-server`");

    let server = serve("--min-uid 4000000000");
    as_me("login").exits(1).says("below the login server's --min-uid");
    drop(server);
    let _server = serve("--min-uid 0");
    let first = as_me("login --json").exits(0).json();
    assert_eq!((first["user"].as_str(), first["role"].as_str()), (Some(me.as_str()), Some("user")));
    assert_eq!(
        cluster.file("config/gpulease/client.toml").metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );
    as_me("whoami").exits(0).says(&format!("{me} (user)")).says("until");
    assert_eq!(as_me("login --json").json()["id"], first["id"]);

    cluster.set_policy(&format!("[queues.lab]\nadmins = [{me:?}]"));
    cluster.json(&format!("token revoke {}", first["id"].as_str().unwrap()));
    as_me("ls").exits(1).says("has been revoked").says("`gpulease login`");
    let second = as_me("login --json").exits(0).json();
    assert_eq!(second["role"], "queue-admin");
    assert!(deeds(&cluster, "--user gate").last().unwrap().ends_with(&format!("of {me}, as queue-admin")));

    cluster.json(&format!("token create --user {me} --role admin --valid-for 1ms --write-config brief.toml"));
    cluster.run("ls --config brief.toml").exits(1).says("has expired");
    cluster.run("token list").says("expired").says("valid until");
    cluster.json(&format!("token revoke {}", second["id"].as_str().unwrap()));
    as_me("login").exits(1).says("is the name of an admin");
    let own = cluster.json("whoami");
    cluster
        .run(&format!("token revoke {}", own["id"].as_str().unwrap()))
        .exits(1)
        .says("the last admin token");
}

#[test]
fn a_queue_admin_stops_only_work_in_their_queues_and_it_is_on_record() {
    let cluster = Cluster::single("2xT4");
    cluster.set_policy("[queues.lab]\nadmins = ['boss']\n[queues.vision]\nparent = 'lab'\n[queues.other]");
    cluster.json("token create --user ada --write-config ada.toml");
    cluster.json("token create --user boss --write-config plain.toml");
    cluster.json("token create --user boss --role Queue-Admin --write-config boss.toml");
    cluster.json("acquire --ttl 10m --queue vision --config ada.toml");
    cluster.json("acquire --ttl 10m --queue other --config ada.toml");
    let job = cluster.submit("--queue vision --config ada.toml", "true");

    cluster.run("release 1 --config plain.toml").exits(1).says("belongs to ada");
    for words in ["release 2", "cancel 2", "release 1 --force", "renew 1", &format!("exec {job} true")] {
        assert_ne!(cluster.run(&format!("{words} --config boss.toml")).code, 0, "{words}");
    }
    let paused = cluster.run(&format!("pause {job} --json --config boss.toml")).exits(0).says("run_as");
    assert!(!paused.stdout.contains("sh -c"), "only its owner may see its command: {}", paused.stdout);
    cluster.run(&format!("resume {job} --config ada.toml")).exits(1).says("paused by boss");
    cluster.json(&format!("resume {job} --config boss.toml"));
    cluster.json(&format!("cancel {job} --config ada.toml"));
    for _twice in 0..2 {
        assert_eq!(cluster.json("release 1 --config boss.toml")["status"], "stopping");
    }
    cluster.json("gpu offline sim-1/0 --reason =fan");

    assert_eq!(
        deeds(&cluster, "--user boss"),
        ["boss pause: job 3 of ada", "boss resume: job 3 of ada", "boss release: lease 1 of ada"]
    );
    assert_eq!(deeds(&cluster, "--user ada"), [""; 0]);
    assert_eq!(deeds(&cluster, "--limit 1 --since 1h"), ["admin gpu offline: sim-1/0: =fan"]);
    assert_eq!(deeds(&cluster, "--until 2020-01-01"), [""; 0]);
    assert!(deeds(&cluster, "").contains(&"admin policy apply: 3 queues".into()));
    cluster.run("audit --since soon").exits(2);
}

#[tokio::test]
async fn a_runaway_script_meets_its_limits_and_nobody_elses_calls_do() {
    let cluster = Cluster::single("2xT4");
    cluster.set_policy("max_queued = 2\nmax_watchers = 1\n[users.flood]\nmax_calls = 1");
    let [ada, flood] = ["ada", "flood"].map(|user| {
        cluster.json(&format!("token create --user {user} --write-config {user}.toml"));
        Client::new(&ClientConfig::load(cluster.file(&format!("{user}.toml"))).unwrap()).unwrap()
    });
    let ada = ada.with_timeout(PATIENCE);
    let lease = flood.with_timeout(PATIENCE).submit(Request::default().with_ttl(PATIENCE)).await.unwrap();

    // A list counts as twenty calls, so the next would have to wait for as many seconds.
    let hasty = flood.with_timeout(std::time::Duration::from_secs(2));
    let refusal = loop {
        if let Err(error) = hasty.nodes().await.map_err(|error| error.to_string())
            && error.contains("max_calls")
        {
            break error;
        }
    };
    assert!(
        refusal.contains("flood makes more than 1 calls a second") && refusal.contains("no effect"),
        "{refusal}"
    );
    flood.with_timeout(PATIENCE).renew(lease.id, lease.token).await.unwrap();

    for _held_and_two_waiting in 0..3 {
        ada.submit(Request::default().with_ttl(PATIENCE)).await.unwrap();
    }
    assert_eq!(ada.submit(Request::default()).await.unwrap_err().refusal(), Some(RefusalKind::NoRoom));
    cluster.run("submit --config ada.toml -- true").exits(3).says("ada has 2 waiting").says("max_queued");
    cluster.submit("--array 1-3", "true");

    let watcher = cluster.command("events --follow --config ada.toml").stdin(Stdio::null()).start();
    until("it watches", || watcher.stdout().contains("granted"));
    cluster.run("events --config ada.toml").exits(3).says("max_watchers");
    drop(watcher);
    until("its seat is free", || cluster.run("events --config ada.toml").code == 0);
}

#[test]
fn a_queue_admits_the_members_of_a_unix_group_and_an_unknown_group_is_refused() {
    let cluster = Cluster::single("1xT4");
    cluster.write("typo.toml", "[queues.lab]\nmembers = ['@no-such-group']");
    cluster.run("policy apply typo.toml").says("no-such-group").says("getent group").exits(2);
    // The account gets its token later, and the group does not list it, since it is its primary group.
    let account = nix::unistd::User::from_name("daemon").unwrap().unwrap();
    let group = nix::unistd::Group::from_gid(account.gid).unwrap().unwrap().name;
    cluster.set_policy(&format!("[queues.lab]\nmembers = ['@{group}']"));
    cluster.json("token create --user daemon --write-config member.toml");
    cluster.json("token create --user ada --write-config ada.toml");
    crate::harness::until("the group's member is in its queue", || {
        cluster.json("acquire --config member.toml --gpus 0.001")["queue"] == "lab"
    });
    cluster.run("acquire --config ada.toml --queue lab").says("not a member").exits(1);
}
