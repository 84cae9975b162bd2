//! Jobs whose command runs on their first node, their own credentials, and their steps.

mod faults;
mod first_node;
mod slurm;
mod tasks;

use std::process::Command;

use crate::harness::{Cluster, Run};

/// A cluster, and a user who is no admin.
struct Lab {
    cluster: Cluster,
    user: String,
}

impl Lab {
    fn new(cluster: Cluster) -> Lab {
        let user = cluster.ordinary_user();
        std::fs::create_dir(cluster.file("work")).unwrap();
        std::fs::set_permissions(cluster.file("work"), std::os::unix::fs::PermissionsExt::from_mode(0o777))
            .unwrap();
        Lab { cluster, user }
    }

    /// As the user. Jobs have the program in `$G`, and cannot read the user's config.
    fn command(&self, words: &str) -> Command {
        let mut command = self.cluster.command(words);
        command.env("GPULEASE_CONFIG", self.cluster.file(&format!("{}.toml", self.user)));
        command.env("G", env!("CARGO_BIN_EXE_gpulease")).current_dir(self.cluster.file("work"));
        command
    }

    fn sh(&self, words: &str, script: &str) -> Command {
        let mut command = self.command(words);
        command.args(["--", "sh", "-c", script]);
        command
    }

    #[track_caller]
    fn submit(&self, flags: &str, script: &str) -> u64 {
        self.sh(&format!("submit --timeout 60s {flags}"), script)
            .run()
            .exits(0)
            .stdout
            .trim()
            .parse()
            .unwrap()
    }

    fn read(&self, name: &str) -> String {
        self.cluster.read(&format!("work/{name}"))
    }
}
