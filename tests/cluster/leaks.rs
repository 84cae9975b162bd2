//! Join tokens, the CA's reach, and the secrets of ended jobs.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Stdio};

use gpulease::config::tls::{self, Authority, KeyedCert};
use tokio_rustls::rustls::{ServerConnection, StreamOwned};

use crate::harness::{Process, Ran, Run, pid_in, skip, until};
use crate::site::Site;

pub fn contains(path: &Path, text: &str) -> bool {
    if path.is_dir() {
        return fs::read_dir(path).into_iter().flatten().flatten().any(|item| contains(&item.path(), text));
    }
    path.is_file() && fs::read(path).is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(text))
}

/// Whether `ps` can show `text` of the process, in its arguments or its environment.
fn shows(process: &Process, text: &str) -> bool {
    ["cmdline", "environ"]
        .iter()
        .any(|name| contains(Path::new(&format!("/proc/{}/{name}", process.id())), text))
}

#[test]
fn no_daemon_keeps_a_join_token_where_ps_shows_it() {
    let mut site = Site::bare().found("");
    site.add(2);
    site.await_voters(&[1, 2]);
    assert!(shows(&site.running[&2], "--join") && !shows(&site.running[&2], "gpljoin"));

    let printed = site.run("cluster invite").exits(0).stdout;
    let token = printed.split_whitespace().last().unwrap();
    let flags = |name: &str| format!("--dir {name} --name {name} --devices none");
    let by_flag = site.daemon(&format!("agent {} --join={token}", flags("flag")));
    let mut by_variable = site.command(&format!("agent {}", flags("variable")));
    let by_variable = by_variable.env("GPULEASE_JOIN", token).start();
    // The printed line, as a shell runs it. This program only notes the arguments that it starts with.
    let function = r#"gpulease() { echo "$@" > arguments; exec "$PROGRAM" "$@"; }"#;
    fs::write(site.file("join.sh"), format!("{function}\n{} {}", printed.trim(), flags("printed"))).unwrap();
    let mut shell = Command::new("bash");
    shell.arg("join.sh").env("PROGRAM", env!("CARGO_BIN_EXE_gpulease")).current_dir(site.file("."));
    let as_printed = shell.env("XDG_STATE_HOME", site.file(".")).start();
    for (name, agent) in [("flag", by_flag), ("variable", by_variable), ("printed", as_printed)] {
        until("it has joined", || site.file(name).join("ready").exists());
        assert!(shows(&agent, name) && !shows(&agent, &token[..40]), "{name}");
    }
    assert!(contains(&site.file("arguments"), "--join") && !contains(&site.file("arguments"), "gpljoin"));
    site.run("agent --dir m --devices none --join -").exits(2).says("no join token on stdin");
}

#[test]
fn the_secrets_of_an_ended_job_leave_every_disk_of_a_quiet_cluster() {
    let mut site = Site::bare().found("");
    let token = site.token("invite");
    let agent = site.daemon(&format!("agent --dir n --name n --simulate 2xT4 --allow-root --join {token}"));
    site.await_agent("n");
    (2..=3).for_each(|id| drop(site.add(id)));
    site.await_voters(&[1, 2, 3]);
    for id in 1..=3 {
        site.configure(id, |text| text.replace("[tuning]", "[tuning]\nscrub_seconds = 3"));
        site.restart(id, "");
        site.await_voters(&[1, 2, 3]);
    }
    fs::write(site.file("policy.toml"), "[history]\nrequeue_for = '2s'").unwrap();
    site.json("policy apply policy.toml");
    let (in_environment, in_script) = ("hunter2-in-a-variable", "hunter2-in-a-script");
    fs::write(site.file("job.sh"), format!("# {in_script}\necho $$ > pid\nexec sleep 1000")).unwrap();
    let id =
        site.command("submit --timeout 60s job.sh").env("PASSWORD", in_environment).run().exits(0).stdout;
    pid_in(&site.file("pid"));
    // The end of another job brings a snapshot, which must keep what a live job needs.
    site.run("submit --wait --timeout 60s -- true").exits(0);
    let snapshots = [1, 2, 3].map(|id| site.file(&format!("c{id}/data/snapshot")));
    until("the snapshots have them", || {
        snapshots.iter().all(|file| contains(file, in_environment) && contains(file, in_script))
    });
    // This one is in the journals alone.
    let mut brief = site.command("submit --wait --timeout 60s -- true");
    brief.env("PASSWORD", "hunter2-of-a-brief-job").run().exits(0);

    // A member that is down holds up nobody, and catches up at its start.
    site.running.remove(&3);
    site.json(&format!("cancel {id}"));
    site.await_status(id.trim().parse().unwrap(), "ended");
    until("the node has none", || !contains(&site.file("n"), "hunter2"));
    drop(agent);
    until("two have none", || ["c1", "c2"].iter().all(|dir| !contains(&site.file(dir), "hunter2")));
    assert!(contains(&site.file("c3"), "hunter2"));
    site.start(3, "");
    until("the third has none", || !contains(&site.file("c3"), "hunter2"));
    site.await_voters(&[1, 2, 3]);
}

/// A site of the test's own with a certificate for `name` from the cluster's CA. Returns its port.
fn serve_as(site: &Site, name: &str) -> u16 {
    let read = |name| fs::read_to_string(site.file(name)).unwrap();
    let authority =
        Authority::load(KeyedCert { cert: read("c1/ca.pem"), key: read("c1/ca-key.pem") }).unwrap();
    let issued = authority.issue(vec![name.into()]).unwrap();
    let mut config = (*tls::server(&authority.own.cert, &issued, None, None).unwrap()).clone();
    config.alpn_protocols.clear();
    let (config, listener) = (std::sync::Arc::new(config), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let mut stream = StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), socket);
            std::thread::spawn(move || {
                if stream.read(&mut [0; 4_096]).is_ok() {
                    let _gone = stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nalive");
                }
            });
        }
    });
    port
}

/// Both fetch `https://HOST/livez` from `port` on this machine, and trust only the CA in `ca`.
fn curl(ca: &Path, host: &str, port: u16) -> Ran {
    let mut curl = Command::new("curl");
    curl.args(["-sS", "--noproxy", "*", "--connect-to", &format!("::127.0.0.1:{port}"), "--cacert"]).arg(ca);
    curl.arg(format!("https://{host}/livez")).run()
}

fn chromium(ca: &Path, host: &str, port: u16) -> Ran {
    let home = tempfile::tempdir().unwrap();
    let store = home.path().join(".pki/nssdb");
    fs::create_dir_all(&store).unwrap();
    let certutil = |words: &str| {
        let mut certutil = Command::new("certutil");
        certutil.arg("-d").arg(format!("sql:{}", store.display())).args(words.split(' '));
        certutil
    };
    certutil("-N --empty-password").run().exits(0);
    certutil("-A -n gpulease -t C,, -i").arg(ca).run().exits(0);
    let mut browser = Command::new("chromium");
    browser.args(["--headless", "--no-sandbox", "--no-proxy-server", "--disable-gpu", "--dump-dom"]);
    browser.arg(format!("--host-resolver-rules=MAP {host} 127.0.0.1:{port}, MAP * ~NOTFOUND"));
    browser.env("HOME", home.path()).env("TMPDIR", home.path()).env_remove("XDG_DATA_HOME");
    browser.arg(format!("https://{host}/livez")).run()
}

#[test]
fn the_ca_vouches_for_its_coordinators_and_for_no_other_site() {
    let mut site = Site::bare();
    let (first, second) = (site.address(1), site.address(2));
    let port = |address: &str| address.rsplit_once(':').unwrap().1.parse::<u16>().unwrap();
    site.json(&format!("cluster init head-1:{} --listen {first} --dir c1", port(&first)));
    site.start(1, "");
    // The hosts' names are not real, so configs name the loopback address in their place.
    let admin = fs::read_to_string(site.file("c1/client.toml")).unwrap();
    fs::write(site.file("c1/client.toml"), admin.replace("\"head-1:", "\"127.0.0.1:")).unwrap();
    site.await_voters(&[1]);
    let token = site.token(&format!("add head-2:{}", port(&second)));
    let mut invited = gpulease::config::JoinToken::parse(&token).unwrap();
    invited.0.endpoints = vec![first.clone()];
    site.start(2, &format!("--listen {second} --join {invited}"));
    let (ca, browser_ca) = (site.file("c1/ca.pem"), site.file("c1/browser-ca.pem"));
    until("the CA for browsers has the new member", || contains(&browser_ca, "head-1 head-2"));
    until("that answers", || curl(&browser_ca, "head-2", port(&second)).code == 0);
    // As clients, agents and Prometheus reach it.
    curl(&ca, tls::COORDINATOR_NAME, port(&second)).exits(0).says("alive");

    let (bank, below) = ("bank.example", "bank.head-1");
    let forged = [bank, below, "192.0.2.7"].map(|name| (name, serve_as(&site, name)));
    for anchor in [&ca, &browser_ca] {
        curl(anchor, "head-1", port(&first)).exits(0).says("alive");
        curl(anchor, "127.0.0.1", port(&first)).exits(0).says("alive");
        forged.iter().for_each(|(name, port)| drop(curl(anchor, name, *port).exits(60).says("subtree")));
    }
    let is_installed = |name| {
        Command::new(name).arg("--version").stdout(Stdio::null()).stderr(Stdio::null()).status().is_ok()
    };
    if !["chromium", "certutil"].into_iter().all(is_installed) {
        return skip("Chromium or certutil is not installed");
    }
    chromium(&browser_ca, "head-2", port(&second)).says("alive");
    // It differs from the next only in its name.
    chromium(&ca, "head-1", serve_as(&site, "head-1")).says("alive");
    for (name, port) in &forged[..2] {
        let ran = chromium(&ca, name, *port).says("ERR_CERT");
        assert!(!ran.stdout.contains(">alive"), "{}", ran.stdout);
    }
}
