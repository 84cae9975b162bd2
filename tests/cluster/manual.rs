//! The manual says what the program does.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::harness::{Cluster, Run, eventually};

fn docs() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/docs"))
}

#[test]
fn the_reference_of_flags_is_current() {
    let (path, generated) = (docs().join("flags.md"), gpulease::cli::manual::reference());
    if std::env::var_os("UPDATE_GOLDEN").is_some() {
        fs::write(&path, &generated).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == generated, "UPDATE_GOLDEN=1 rewrites docs/flags.md");
}

#[test]
fn every_policy_key_is_in_the_manual() {
    let source = include_str!("../../src/input/policy/keys.rs");
    let keys: Vec<_> =
        source.lines().filter_map(|line| line.trim().strip_prefix('"')?.split_once("\" =>")).collect();
    let manual = ["policy.md", "people.md", "monitoring.md"]
        .map(|page| fs::read_to_string(docs().join(page)).unwrap())
        .concat();
    assert!(keys.len() > 70);
    for (key, _) in keys {
        let forms = [format!("`{key}`"), format!("`{key}."), format!("[{key}"), format!("\n{key} =")];
        assert!(forms.iter().any(|form| manual.contains(form)), "{key}");
    }
}

/// `...` stands for any text, and a run of spaces for any other.
fn matches(pattern: &str, text: &str) -> bool {
    let [pattern, text] = [pattern, text].map(|lines| lines.split_whitespace().collect::<Vec<_>>().join(" "));
    let Some((first, later)) = pattern.split_once("...") else { return pattern == text };
    let (middle, last) = later.rsplit_once("...").unwrap_or(("", later));
    let after = |rest: &'_ str, part: &str| rest.find(part.trim()).map(|at| at + part.trim().len());
    let rest = text.strip_prefix(first.trim_end());
    let rest = rest
        .and_then(|rest| middle.split("...").try_fold(rest, |rest, part| Some(&rest[after(rest, part)?..])));
    rest.is_some_and(|rest| rest.ends_with(last.trim_start()))
}

/// Runs each command in the page's `console` blocks, and compares what it prints with the lines below it.
fn follow(page: &str, flags: &str) {
    follow_on(&Cluster::new(flags), page);
}

/// The same. A command after `ada$` is run by an ordinary user, whose name takes the place of ada's.
fn follow_on(cluster: &Cluster, page: &str) {
    follow_as(cluster, page, || cluster.ordinary_user());
}

/// `user` makes the ordinary user and their `NAME.toml`. Programs in the cluster's `bin` come before the machine's.
pub fn follow_as(cluster: &Cluster, page: &str, user: impl FnOnce() -> String) {
    let mut page = fs::read_to_string(docs().join(page)).unwrap();
    if page.contains("\nada$ ") {
        let user = user();
        if page.contains("--write-config ada.toml") {
            fs::remove_file(cluster.file(&format!("{user}.toml"))).unwrap();
        }
        page = page.replace("\nada$ ", "\n$ export GPULEASE_CONFIG=$PWD/ada.toml; ").replace("ada", &user);
    }
    let bin = Path::new(env!("CARGO_BIN_EXE_gpulease")).parent().unwrap();
    let run = |line: &str| {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("exec 2>&1; {line}")]).current_dir(cluster.file(""));
        shell.env("PATH", format!("{}:{}:/usr/bin:/bin", bin.display(), cluster.file("bin").display()));
        shell
            .env("GPULEASE_CONFIG", cluster.dir().join("client.toml"))
            .env("HOME", cluster.file(""))
            .run()
            .stdout
    };
    let mut commands = 0;
    for block in page.split("```").skip(1).step_by(2) {
        let (language, body) = block.split_once('\n').unwrap();
        // A block such as "```toml policy.toml" is a file that the reader saves.
        if let Some((_, name)) = language.split_once(' ') {
            cluster.write(name, body);
        }
        for step in format!("\n{body}").split("\n$ ").skip(1).filter(|_| language == "console") {
            let (line, expected) = step.split_once('\n').unwrap_or((step, ""));
            // A reader is slower than the cluster, so a command that only looks is tried until it agrees.
            let only_looks = ["ls", "show", "why", "logs", "nodes", "queues", "health"]
                .iter()
                .any(|verb| line.contains(&format!("gpulease {verb}")))
                || line.starts_with("cat ");
            eventually(&format!("`{line}` prints what the manual says"), || {
                let printed = run(line);
                let agrees = matches(expected, &printed);
                assert!(agrees || only_looks, "`{line}` printed:\n{printed}");
                agrees.then_some(())
            });
            commands += 1;
        }
    }
    assert!(commands > 5);
}

#[test]
fn the_first_hour_goes_as_written() {
    assert!(matches("a ... c", "a  b c") && !matches("a ... c", "a b") && !matches("a", "a b"));
    follow("first-hour.md", "--simulate 8xH100");
}

#[test]
fn the_guide_to_the_bill_goes_as_written() {
    follow("bill.md", "--coordinators 1 --simulate 4xH100");
}

#[test]
fn the_guide_to_joining_and_leaving_goes_as_written() {
    follow("joining-and-leaving.md", "--coordinators 1 --simulate 4xH100");
}

#[test]
fn the_guide_to_a_runaway_job_goes_as_written() {
    follow("runaway.md", "--coordinators 1 --simulate 4xH100");
}

#[test]
fn the_guide_to_being_told_goes_as_written() {
    let Some(receivers) = crate::notify::Receivers::start() else { return };
    let cluster = receivers.cluster(|config| config);
    follow_on(&cluster, "notifications.md");
    let page = fs::read_to_string(docs().join("notifications.md")).unwrap();
    let mail = page.split_once("```text\n").unwrap().1.split_once("```").unwrap().0;
    receivers.await_mail(&mail.replace('\n', "\r\n"));
    receivers.await_mail("Job 1 \"train\" succeeded");
    assert!(receivers.await_chat("200 OK").contains("Job 8 `true` succeeded"));
}

#[test]
fn the_guide_to_changing_jobs_goes_as_written() {
    follow("changing-jobs.md", "--coordinators 1 --simulate 2x2xH100");
}

#[test]
fn the_guide_to_steps_goes_as_written() {
    follow("steps.md", "--coordinators 1 --simulate 2x2xH100");
}

#[test]
fn the_guide_to_an_idle_fleet_goes_as_written() {
    follow("idle-fleet.md", "--coordinators 1 --simulate 8xH100");
}

#[test]
fn the_guide_to_goodput_goes_as_written() {
    follow("goodput.md", "--coordinators 1 --simulate 2x1xH100");
}

#[test]
fn the_guide_to_teams_goes_as_written() {
    follow("teams.md", "--coordinators 1 --simulate 8xH100");
}

#[test]
fn the_guide_to_sweeps_goes_as_written() {
    follow("sweeps.md", "--coordinators 1 --simulate 4xH100");
}

#[test]
fn the_guide_to_repairs_goes_as_written() {
    follow("repairs.md", "--coordinators 1 --simulate 2x4xH100");
}

/// A cluster with a directory `work`, in which any user's job can write.
fn with_work_dir() -> Cluster {
    let cluster = Cluster::single("1xH100");
    fs::create_dir(cluster.file("work")).unwrap();
    fs::set_permissions(cluster.file("work"), std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
    cluster
}

#[test]
fn the_guide_to_output_goes_as_written() {
    follow_on(&with_work_dir(), "output.md");
}

#[test]
fn the_guide_to_snapshots_goes_as_written() {
    follow_on(&with_work_dir(), "snapshots.md");
}
