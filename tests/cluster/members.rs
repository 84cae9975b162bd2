//! Forming a cluster, changing its members, and upgrading them.

use std::fs;

use gpulease::api;
use gpulease::config::tls::Authority;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::until;
use crate::raw;
use crate::site::{Site, under_load};

#[test]
fn a_cluster_grows_to_five_and_shrinks_to_another_one_under_load() {
    let mut site = Site::bare().found("");
    let agent = site.agent("n", &format!("--join {}", site.token("invite")));
    site.await_agent("n");
    site.json("submit -- sleep 1000");
    under_load(&mut site, |site| {
        (2..=3).for_each(|id| drop(site.add(id)));
        site.await_voters(&[1, 2, 3]);
        (4..=5).for_each(|id| drop(site.add(id)));
        site.await_voters(&[1, 2, 3, 4, 5]);
        assert_eq!(site.json("cluster transfer 2"), json!({"leader": 2}));
        [2, 1, 3, 4].into_iter().for_each(|id| site.remove(id));
        site.await_voters(&[5]);
    });
    site.run("cluster remove 5").exits(1).says("is the only one");

    // Its config names only the first coordinator too.
    drop(agent);
    until("the node is silent", || site.json("nodes")[0]["state"] == "silent");
    let _agent = site.agent("n", "");
    site.await_agent("n");
    assert_eq!(
        (&site.json("show 1")["status"], &site.json("show 1")["attempt"]),
        (&json!("running"), &json!(1))
    );
    site.json("cancel 1");
    site.run("wait 1");
}

#[test]
fn a_dead_or_wiped_coordinator_is_replaced_and_no_change_loses_the_quorum() {
    let mut site = Site::bare().found("");
    let used = [2, 3].map(|id| site.add(id));
    site.await_voters(&[1, 2, 3]);
    site.run(&format!("serve --dir other --join {}", used[0])).exits(1).says("has been used");

    site.running.remove(&3);
    site.run("cluster remove 2").exits(1).says("there would be no quorum").says("3 is down");
    site.run("cluster transfer 3").exits(1).says("down or behind");
    let address = site.address(3);
    site.run(&format!("cluster add {address}")).exits(1).says("`gpulease cluster remove 3` first");
    site.remove(3);
    site.run("cluster remove 9").exits(1).says("there is no coordinator 9");
    // Its old self cannot come back, and its successor on the same port gets another id.
    site.daemon("serve --dir c3").wait().exits(1).says("has been removed");
    let port = site.ports.remove(&3).unwrap();
    site.ports.insert(4, port);
    site.add(4);
    site.await_voters(&[1, 2, 4]);

    // The first one's config lists only itself.
    site.running.remove(&1);
    fs::remove_dir_all(site.scratch.path().join("c1/data")).unwrap();
    site.start(1, "");
    site.await_voters(&[1, 2, 4]);
    until("it has caught up", || site.run("cluster transfer 1").code == 0);
    assert_eq!(site.json("token list").as_array().unwrap().len(), 1);
}

#[test]
fn a_leader_that_is_told_to_stop_hands_over_and_certificates_of_an_own_ca_renew() {
    let (site, ca) = (Site::bare(), Authority::generate("own").unwrap().own);
    // Neither the key nor the other certificate may reach those who get the CA's.
    let bundle = [ca.key.as_str(), &ca.cert, &Authority::generate("root").unwrap().own.cert].concat();
    fs::write(site.scratch.path().join("ca.pem"), bundle.replace('\n', "\r\n")).unwrap();
    fs::write(site.scratch.path().join("ca.key"), &ca.key).unwrap();
    let mut site = site.found("--ca-cert ca.pem --ca-key ca.key --certificate-life 6s");
    (2..=3).for_each(|id| drop(site.add(id)));
    site.await_voters(&[1, 2, 3]);
    site.json("cluster invite");
    let read = |site: &Site, name: &str| fs::read_to_string(site.scratch.path().join(name)).unwrap();
    assert_eq!(read(&site, "c3/ca.pem"), ca.cert);

    // After two renewals, each certificate that a coordinator began with has expired.
    for _ in 0..2 {
        let before = [1, 2, 3].map(|id| (format!("c{id}/cert.pem"), read(&site, &format!("c{id}/cert.pem"))));
        until("all have renewed", || before.iter().all(|(name, old)| read(&site, name) != *old));
    }
    for _ in 0..3 {
        let (leader, term) = (site.await_voters(&[1, 2, 3]), site.term());
        let process = site.running.remove(&leader).unwrap();
        process.signal(Signal::SIGTERM);
        if process.wait().exits(0).stderr.contains("handing over") {
            assert_ne!(site.term(), term);
            return;
        }
        // A busy machine has had an election in between.
        site.start(leader, "");
    }
    panic!("no leader has handed over");
}

#[test]
fn what_is_wrong_with_a_token_an_address_or_a_ca_is_named() {
    let site = Site::bare();
    let (one, other) = (Authority::generate("one").unwrap(), Authority::generate("other").unwrap());
    let leaf = one.coordinator(1).unwrap();
    for (cert, key, problem) in [
        (&one.own.cert, &other.own.key, "is not for the CA's key"),
        (&leaf.cert, &leaf.key, "is not that of a CA"),
        (&one.own.key, &one.own.key, "is not a certificate in PEM"),
        (&one.own.cert, &one.own.cert, "PKCS #8"),
    ] {
        [("cert", cert), ("key", key)]
            .into_iter()
            .for_each(|(name, pem)| fs::write(site.scratch.path().join(name), pem).unwrap());
        site.run("cluster init a:1 --dir c1 --ca-cert cert --ca-key key").exits(2).says(problem);
    }
    site.run("cluster init somewhere --dir c1").exits(2).says("HOST:PORT");
    site.run("cluster init 0.0.0.0:7700 --dir c1").exits(2).says("other machines can reach");
    site.run("serve --dir c1").exits(2).says("`gpulease cluster init`");

    let mut site = site.found("");
    site.run("cluster init a:1 --dir c1").exits(1).says("has a coordinator already");
    let (address, agents) = (site.address(2), site.token("invite"));
    let (coordinator, brief) = (site.token(&format!("add {address}")), site.token("invite --valid-for 1ms"));
    assert_eq!(site.json("status")["coordinators"][1]["learner"], true);
    for (token, code, problem) in [
        (&agents[..agents.len() - 9], 2, "cut short"),
        ("gpl_1234", 2, "is not one"),
        (&brief, 1, "has expired"),
        (&coordinator, 1, "is for a coordinator"),
    ] {
        let ran = site.agent("n", &format!("--join {token}")).wait().exits(code).says(problem);
        assert!(!ran.stderr.contains(token), "a secret is shown");
    }
    site.run(&format!("serve --dir c2 --join {agents}")).exits(1).says("is for agents");
    site.remove(2);
    site.run(&format!("serve --dir c2 --join {coordinator}")).exits(1).says("removed");

    // A node's name is its first agent's, whose token is good for nothing else.
    let _agent = site.agent("n", &format!("--join {agents}"));
    site.await_agent("n");
    site.run(&format!("agent --dir m --name n --devices none --join {agents}"))
        .exits(1)
        .says("has a token already");
    site.run("agent --dir m --name m --devices none --config n/client.toml")
        .exits(1)
        .says("is not for node m");
    site.json("token create --user ada --role operator --write-config ada.toml");
    for words in ["invite", "add a:1", "remove 1"] {
        site.run(&format!("cluster {words} --config ada.toml")).exits(1).says("an admin's token");
    }
    site.run("cluster transfer 1 --config ada.toml").exits(0);
}

#[test]
fn nothing_of_a_new_format_is_used_until_every_member_has_been_upgraded() {
    let (mut site, old) = (Site::bare(), "--max-format 5");
    let address = site.address(1);
    site.json(&format!("cluster init {address} --dir c1"));
    site.start(1, old);
    site.await_voters(&[1]);
    for id in 2..=3 {
        let address = site.address(id);
        site.start(id, &format!("{old} --join {}", site.token(&format!("add {address}"))));
    }
    site.await_voters(&[1, 2, 3]);
    let _agent = site.agent("n", &format!("--join {}", site.token("invite")));
    site.await_agent("n");
    fs::write(site.file("policy.toml"), "max_leases = 5").unwrap();
    let novelties = ["policy apply policy.toml", "user disable ada"];
    let is_marked = |site: &Site, format| {
        let identity = |id| fs::read_to_string(site.file(&format!("c{id}/data/identity"))).unwrap();
        (1..=3).all(|id| identity(id).contains(&format!("format = {format}")))
    };
    under_load(&mut site, |site| {
        for id in 1..=2 {
            site.restart(id, "");
            site.await_voters(&[1, 2, 3]);
        }
        until("the first leads", || site.run("cluster transfer 1").code == 0);
        site.run("status").says("stays in format 5");
        novelties
            .iter()
            .for_each(|words| drop(site.run(words).exits(1).says("needs format 6").says("upgrade")));
        assert!(is_marked(site, 5));
        site.restart(3, "");
        until("the format has risen", || site.json("status")["format"] == 6 && is_marked(site, 6));
    });
    novelties.iter().for_each(|words| drop(site.json(words)));
    site.run("events").says("to format 6");
}

#[test]
fn the_format_waits_for_an_older_agent_that_is_in_touch() {
    let mut site = Site::bare();
    let address = site.address(1);
    site.json(&format!("cluster init {address} --dir c1"));
    site.start(1, "--max-format 5");
    site.await_voters(&[1]);
    site.json("token create --user old --role agent --write-config old.toml");
    let report = |site: &Site, format| {
        let (mut node, mut host) =
            (gpulease::input::simulated_node("old", "1xT4").unwrap(), api::Host::default());
        host.address = "localhost".into();
        node.host = Some(host);
        let fill = |report: &mut api::ReportRequest| (report.hardware, report.format) = (Some(node), format);
        raw::report(&site.config_of("old"), "old", fill) == tonic::Code::Ok
    };
    until("the older agent is heard", || report(&site, None));
    site.restart(1, "");
    until("the older agent is heard again", || report(&site, None));
    let is_awaited = || site.running[&1].stderr().contains("waits for an upgraded agent on old");
    until("the leader has decided", || is_awaited() || site.json("status")["format"] == 6);
    site.run("status").says("stays in format 5");

    assert!(report(&site, Some(6)));
    until("the format has risen", || site.json("status")["format"] == 6);
}
