//! `--snapshot`: a job runs its code as it was at submission.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use flate2::{Compression, write::GzEncoder};
use gpulease::api::{FetchSnapshotRequest, Request, SubmitJobRequest, UploadSnapshotRequest};
use gpulease::config::tls;
use gpulease::{Client, ClientConfig};
use prost::Message;
use tar::EntryType;

use crate::harness::{Cluster, PATIENCE, Run, until, write_program};
use crate::isolation::nobody;
use crate::leaks::contains;
use crate::raw;
use crate::site::Site;

fn write_all(root: &Path, files: &[(&str, &str)]) {
    for (name, text) in files {
        fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
        fs::write(root.join(name), text).unwrap();
    }
}

fn items(dir: &Path) -> Vec<PathBuf> {
    let mut items: Vec<_> =
        fs::read_dir(dir).into_iter().flatten().flatten().map(|item| item.path()).collect();
    items.sort();
    items
}

#[test]
fn an_array_runs_one_copy_of_the_code_as_it_was_and_its_results_stay() {
    let cluster = Cluster::single("2x2xT4");
    let project = cluster.file("project");
    write_all(
        &project,
        &[(".gitignore", "data/\n"), ("data/set", ""), (".git/HEAD", ""), ("lib/version", "old")],
    );
    // Each job's first attempt fails, and leaves a checkpoint.
    let script = "#!/bin/sh\nn=$GPULEASE_ARRAY_INDEX; [ -e saved-$n ] || { touch saved-$n; exit 1; }; cat link > result-$n";
    write_program(&project.join("train"), script);
    std::os::unix::fs::symlink("lib/version", project.join("link")).unwrap();
    let inside = |words: &str| cluster.command(words).current_dir(&project).run();
    let blocker = cluster.submit("", "sleep 1000");
    for _ in 0..2 {
        inside(&format!(
            "submit --snapshot --chdir . --after any:{blocker} --array 0-3 --retries 1 -- ./train"
        ))
        .exits(0);
    }
    assert_eq!(items(&cluster.dir().join("coordinator-1/code")).len(), 1);
    write_all(&project, &[("lib/version", "new")]);
    cluster.run(&format!("cancel --now {blocker}")).exits(0);
    cluster.run("wait 2 6").exits(0);

    let copy = PathBuf::from(cluster.json("show 2_3")["job"]["directory"].as_str().unwrap());
    let runs = items(&project.join("gpulease-runs"));
    assert_eq!(
        (runs.len(), &runs[1], copy.metadata().unwrap().mode() & 0o777),
        (3, &copy, 0o700),
        "{runs:?}"
    );
    assert!((0..4).all(|index| fs::read_to_string(copy.join(format!("result-{index}"))).unwrap() == "old"));
    cluster.run("logs 2_3").says(&format!("the job runs in {}", copy.display()));
    // Earlier results are no part of a later snapshot.
    let ran = inside("run --snapshot --chdir .. --nodes 2 -- cat link").exits(0);
    assert_eq!(ran.stdout, "newnew");
    assert_eq!(
        inside("run --snapshot --chdir .. -- ls -A").exits(0).stdout,
        ".gitignore\nlib\nlink\ntrain\n"
    );

    write_all(&project, &[("job.sh", "#!/bin/sh\n#SBATCH --gpus=1\ncd $SLURM_SUBMIT_DIR; touch from-slurm")]);
    inside("submit --snapshot --wait --chdir .. job.sh").exits(0);
    assert!(!project.join("from-slurm").exists());
    inside("run --snapshot --chdir /absent -- true")
        .exits(1)
        .says("cannot be unpacked in /absent/")
        .says("--chdir");
    fs::File::create(project.join("model.pt")).unwrap().set_len(129 << 20).unwrap();
    inside("submit --snapshot -- true")
        .exits(2)
        .says("the limit is 128MiB")
        .says("model.pt")
        .says(".gitignore");
}

#[test]
fn a_snapshot_outlasts_the_coordinator_that_took_it_and_stays_out_of_the_log() {
    let mut site = Site::bare().found("");
    let project = site.file("project");
    // It has several parts, even when it is compressed.
    let noise: String = std::iter::repeat_with(fastrand::alphanumeric).take(2_000_000).collect();
    write_all(&project, &[("noise", &noise)]);
    let join = site.token("invite");
    let _agent = site.daemon(&format!("agent --dir n --name n --simulate 1xT4 --allow-root --join {join}"));
    site.await_agent("n");
    let submit = |site: &Site, flags: &str| {
        let words = format!(
            "submit --config ../c1/client.toml --snapshot --chdir .. --timeout 60s {flags} -- cp noise ../../got"
        );
        site.command(&words).current_dir(&project).run().exits(0).stdout.trim().to_string()
    };
    let stored = |site: &Site, id: u64| items(&site.file(&format!("c{id}/code")));
    let blocker = site.submit("", "sleep 1000");
    let first = submit(&site, "");

    (2..=4).for_each(|id| drop(site.add(id)));
    site.await_voters(&[1, 2, 3, 4]);
    until("the agent knows the new members", || {
        fs::read_to_string(site.file("n/coordinators"))
            .is_ok_and(|known| known.matches("127.0.0.1").count() == 4)
    });
    site.remove(1);
    fs::remove_dir_all(site.file("c1/code")).unwrap();
    let leader = site.await_voters(&[2, 3, 4]);
    until("all have copied it", || {
        (2..=4).all(|id| stored(&site, id).iter().any(|file| file.extension().is_none()))
    });
    // A copy that has rotted is replaced from another coordinator.
    fs::write(&stored(&site, leader)[0], vec![0; noise.len()]).unwrap();
    site.json(&format!("cancel --now {blocker}"));
    site.json(&format!("wait {first}"));
    assert!(fs::read_to_string(site.file("got")).unwrap() == noise);

    let blocker = site.submit("", "sleep 1000");
    write_all(&project, &[("noise", "second")]);
    let second = submit(&site, "");
    assert!(
        (2..=4)
            .filter(|&id| stored(&site, id).iter().filter(|it| it.extension().is_none()).count() == 2)
            .count()
            >= 2
    );
    site.running.remove(&leader);
    site.json(&format!("cancel --now {blocker}"));
    site.json(&format!("wait {second}"));
    assert_eq!(fs::read_to_string(site.file("got")).unwrap(), "second");
    let archives = (2..=4).flat_map(|id| stored(&site, id)).map(|file| fs::read(file).unwrap());
    let archive = archives.max_by_key(Vec::len).unwrap();
    let journal = fs::read(site.file(&format!("c{leader}/data/journal"))).unwrap();
    assert!(
        !journal.windows(32).any(|bytes| bytes == &archive[5_000..5_032])
            && !contains(&site.file("c2/data"), &noise[..32])
    );
}

/// Entries of any kind and name, which the library's own checks would not let through.
fn archive_of(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    for &(kind, name, target) in entries {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_size(0);
        header.set_mode(0o6755);
        header.set_cksum();
        archive.append(&header, &[][..]).unwrap();
    }
    archive.into_inner().unwrap().finish().unwrap()
}

fn job_in(cluster: &Cluster, snapshot: &str, command: &[&str]) -> SubmitJobRequest {
    let mut call = SubmitJobRequest::new(Request::default(), command.iter().copied());
    call.program.as_mut().unwrap().directory = Some(cluster.file("").display().to_string());
    call.login = Some(nix::unistd::User::from_uid(nix::unistd::geteuid()).unwrap().unwrap().name);
    call.snapshot = Some(snapshot.into());
    call
}

fn client_of(cluster: &Cluster, user: &str) -> (Client, String) {
    cluster.json(&format!("token create --user {user} --write-config {user}.toml"));
    let config = ClientConfig::load(cluster.file(&format!("{user}.toml"))).unwrap();
    (Client::new(&config).unwrap().with_timeout(PATIENCE), config.token)
}

#[tokio::test]
async fn a_snapshot_is_its_owners_alone_and_counts_against_their_limit() {
    let cluster = Cluster::single("1xT4");
    let (admin, (bob, bobs_token), config) = (cluster.client(), client_of(&cluster, "bob"), cluster.config());
    let archive = archive_of(&[(EntryType::Regular, "secret", "")]);
    let digest = admin.upload_snapshot(&archive).await.unwrap();
    let job = admin.submit_job(job_in(&cluster, &digest, &["sleep", "1000"])).await.unwrap();
    cluster.await_attempt(job.id, 1);
    let refusal = bob.submit_job(job_in(&cluster, &digest, &["true"])).await.unwrap_err();
    assert!(refusal.to_string().contains("you have no snapshot"), "{refusal}");

    let channel = tls::user_endpoint(&config.endpoints[0], &config.ca).unwrap().connect_lazy();
    let others_token = cluster.json("token create --role agent --user other");
    let mut fetch = FetchSnapshotRequest::default();
    (fetch.id, fetch.node) = (job.id, "other".into());
    for token in [&bobs_token, others_token["token"].as_str().unwrap()] {
        let answer =
            raw::call(&channel, "/gpulease.v1.Agents/FetchSnapshot", Some(token), fetch.encode_to_vec())
                .await;
        assert_eq!(answer.unwrap_err().code(), tonic::Code::PermissionDenied);
    }

    let upload = async |sha256: &str, size: u64, data: &[u8]| {
        let mut call = UploadSnapshotRequest::default();
        (call.sha256, call.size, call.data) = (sha256.into(), size, data.into());
        let answer = raw::call(
            &channel,
            "/gpulease.v1.Broker/UploadSnapshot",
            Some(&bobs_token),
            call.encode_to_vec(),
        )
        .await;
        answer.map_err(|status| status.message().to_string())
    };
    assert_eq!(upload(&digest, archive.len() as u64, b"").await, Ok(Vec::new()), "he learns nothing of it");
    let forged = upload(&digest, archive.len() as u64, &vec![0; archive.len()]).await;
    assert!(forged.unwrap_err().contains("does not have the size and the SHA-256"));
    assert!(upload("../data", 1, b"").await.unwrap_err().contains("is not a SHA-256"));
    assert!(upload(&digest, 161 << 20, b"").await.unwrap_err().contains("must be from 1 to"));
    for number in 0..16 {
        upload(&format!("{number:064}"), 128 << 20, b"").await.unwrap();
    }
    assert!(upload(&digest, 1, b"").await.unwrap_err().contains("one user's snapshots may take 2GiB"));
    admin.upload_snapshot(&archive_of(&[(EntryType::Regular, "other", "")])).await.unwrap();
}

#[tokio::test]
async fn an_archive_writes_nothing_outside_its_copy_and_is_unpacked_as_its_user() {
    let cluster = Cluster::single("1xT4");
    let (scratch, outside) = (cluster.file("").display().to_string(), cluster.file("outside"));
    let run = async |client: &Client, archive: Vec<u8>| {
        let digest = client.upload_snapshot(&archive).await.unwrap();
        client
            .await_end(client.submit_job(job_in(&cluster, &digest, &["true"])).await.unwrap())
            .await
            .unwrap()
    };
    let file = |name| (EntryType::Regular, name, "");
    for archive in [
        archive_of(&[file("../../outside")]),
        archive_of(&[file(outside.to_str().unwrap())]),
        archive_of(&[(EntryType::Symlink, "up", &scratch), file("up/outside")]),
        archive_of(&[(EntryType::Link, "linked", cluster.dir().join("client.toml").to_str().unwrap())]),
        archive_of(&[(EntryType::Fifo, "pipe", "")]),
        b"no archive".into(),
    ] {
        let job = run(&cluster.client(), archive).await;
        assert!(job.reason().contains("its snapshot cannot be unpacked"), "{}", job.reason());
        assert_eq!((outside.exists(), items(&cluster.file("gpulease-runs")).len()), (false, 1));
    }

    let Some(nobody) = nobody() else { return };
    let client = client_of(&cluster, "nobody").0;
    fs::set_permissions(&scratch, fs::Permissions::from_mode(0o755)).unwrap();
    assert!(run(&client, archive_of(&[file("tool")])).await.reason().contains("Permission denied"));
    Command::new("chown").arg("nobody").arg(cluster.file("gpulease-runs")).run().exits(0);
    let copy = run(&client, archive_of(&[file("tool")])).await.job.unwrap().directory.unwrap();
    let tool = fs::metadata(format!("{copy}/tool")).unwrap();
    assert_eq!((tool.uid(), tool.mode() & 0o7777), (nobody.uid.as_raw(), 0o755));
}

#[test]
fn a_snapshot_is_kept_while_a_job_can_be_requeued_and_a_job_whose_snapshot_is_lost_says_so() {
    let mut site = Site::bare().found("");
    site.configure(1, |text| text.replace("[tuning]", "[tuning]\nscrub_seconds = 1"));
    site.restart(1, "");
    let join = site.token("invite");
    let _agent = site.daemon(&format!("agent --dir n --name n --simulate 1xT4 --allow-root --join {join}"));
    site.await_agent("n");
    let submit = |script: &str| {
        write_all(&site.file("project"), &[("job.sh", script)]);
        let mut submit =
            site.command("submit --config ../c1/client.toml --wait --snapshot --chdir .. -- sh job.sh");
        submit.current_dir(site.file("project")).run()
    };
    submit("exit 7").exits(7);
    let needed = items(&site.file("c1/code"));
    fs::write(site.file("policy.toml"), "[history]\nrequeue_for = '0s'").unwrap();
    site.json("policy apply policy.toml");
    submit("true").exits(0);
    site.json("policy reset");
    until("only the one that can be requeued is left", || items(&site.file("c1/code")) == needed);

    let requeue_afresh = || {
        ["n/code", "gpulease-runs"].into_iter().for_each(|dir| fs::remove_dir_all(site.file(dir)).unwrap());
        site.json("requeue 1");
        site.run("wait 1")
    };
    requeue_afresh().exits(7);
    fs::remove_file(&needed[0]).unwrap();
    requeue_afresh().exits(1).says("no coordinator has its snapshot");
}
