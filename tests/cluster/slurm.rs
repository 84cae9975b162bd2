//! Batch scripts. `tests/core/sbatch.rs` has what each line means, and `tests/slurm` compares whole jobs with Slurm's.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::harness::{Cluster, Run};

/// A cluster of two nodes, and an ordinary user who may write in its directory.
struct Lab {
    cluster: Cluster,
    user: String,
}

impl Lab {
    fn new() -> Lab {
        let cluster = Cluster::new("--coordinators 1 --simulate 2x8xH100");
        let user = cluster.ordinary_user();
        let open = |name, mode| std::fs::set_permissions(cluster.file(name), PermissionsExt::from_mode(mode));
        open("", 0o777).and(open(&format!("{user}.toml"), 0o644)).unwrap();
        Lab { cluster, user }
    }

    fn command(&self, words: &str) -> Command {
        let mut command = self.cluster.command(words);
        command.env("GPULEASE_CONFIG", self.cluster.file(&format!("{}.toml", self.user)));
        command
    }

    /// Runs a Bash script with `submit`, and returns what is in its default output file.
    #[track_caller]
    fn output_of(&self, lines: &str) -> String {
        self.cluster.write("job.sh", &format!("#!/bin/bash\n{lines}\n"));
        let id = self.command("submit --wait job.sh").env("HOSTNAME", "login-a").run().exits(0).stdout;
        self.cluster.read(&format!("slurm-{}.out", id.trim()))
    }
}

#[test]
fn a_batch_script_runs_once_with_the_nodes_and_variables_that_slurm_would_give_it() {
    let lab = Lab::new();
    let show = "echo $SLURM_JOB_NODELIST $SLURM_NTASKS $SLURM_TASKS_PER_NODE $SLURM_GPUS_ON_NODE";
    for (options, expected) in [
        ("--ntasks=6 --ntasks-per-node=3 --gpus-per-task=1", "sim-[1-2] 6 3(x2) 3\n"),
        ("--ntasks=2 --ntasks-per-node=1 --gres=gpu:8", "sim-[1-2] 2 1(x2) 8\n"),
        ("--gpus=12", "sim-[1-2] 1(x2) 6\n"),
        ("--exclusive -n1 -w sim-2", "sim-2 1 1 8\n"),
    ] {
        assert_eq!(lab.output_of(&format!("#SBATCH {options}\n{show}")), expected, "{options}");
    }
    assert_eq!(lab.output_of("#SBATCH -w sim-2\necho $HOSTNAME on $SLURMD_NODENAME"), "sim-2 on sim-2\n");

    lab.cluster.write("job.awk", "#!/usr/bin/awk BEGIN { print ENVIRON[\"SLURM_JOB_ID\"] }\n#SBATCH -o id");
    lab.command("slurm sbatch --wait job.awk").run().exits(0).says("Submitted batch job 6");
    assert_eq!(lab.cluster.read("id"), "6\n");

    lab.cluster.write("late.sh", "# a licence line\n#!/bin/bash\n#SBATCH --gpus=1\n");
    lab.command("submit late.sh")
        .run()
        .exits(2)
        .says("late.sh:2: #! names the interpreter only on the first");
    lab.command("slurm sbatch late.sh").run().exits(1).says("does not look like a batch script");
    lab.command("slurm sbatch -p gpu -q high -W --wrap true").run().exits(0).says("only its default queue");
    let long = format!("slurm sbatch -H -a [1-2] --begin=01/20/45-09:00 --wrap true -J {}", "x".repeat(200));
    lab.command(&long).run().exits(0);
    lab.command("slurm sbatch -N1 -n8 --ntasks-per-node=4 --wrap true")
        .run()
        .exits(1)
        .says("8 tasks do not fit");
    lab.cluster.set_policy("[queues.main]");
    lab.command("slurm sbatch -p gpu --wrap true").run().exits(1).says("the partitions are main");
}

#[test]
fn the_tasks_of_a_step_have_their_number_and_what_the_script_has_worked_out_once() {
    let lab = Lab::new();
    let lines = r#"#SBATCH --nodes=2 --gpus-per-node=1 --constraint="[t4|h100]"
leader=$SLURMD_NODENAME run_id=$RANDOM$RANDOM
srun bash -c 'echo $SLURM_PROCID of $SLURM_NTASKS in $SLURM_JOB_ID' | sort
srun echo $leader $run_id | uniq -c | cut -d' ' -f7,8"#;
    assert_eq!(lab.output_of(lines), "0 of 2 in 1\n1 of 2 in 1\n2 sim-1\n");

    for example in ["sweep", "train"] {
        let script = format!("{}/examples/slurm/{example}.sbatch", env!("CARGO_MANIFEST_DIR"));
        lab.command("slurm sbatch --wait").arg(script).run().exits(0);
    }
    assert!(lab.cluster.read("sweep-2_2.out").starts_with("job 4 tries the rate 0.01 on GPU "));
    assert!(lab.cluster.read("slurm-6.out").contains("rank 3 of 4 meets the others at sim-1:15006"));
}

#[test]
fn a_batch_job_has_its_files_and_our_flags_win_over_its_lines() {
    let lab = Lab::new();
    let script = r#"#!/bin/bash -eu
#SBATCH -J "50% it's" --gres=gpu:h100:2 --cpus-per-gpu 2 --comment=private
#SBATCH --array=3,5 --output=out-%A_%3a --error=%x-%j.err --input=in --export=A,B=b
echo $SLURM_ARRAY_TASK_ID $SLURM_CPUS_ON_NODE $A$B${C-} $(cat) "$@"; echo wrong >&2
"#;
    lab.cluster.write("job.sbatch", &format!("\u{feff}{}", script.replace('\n', "\r\n")));
    lab.cluster.write("in", "input");
    lab.cluster.write("out-1_003", "of an earlier job\n");
    std::fs::set_permissions(lab.cluster.file("out-1_003"), PermissionsExt::from_mode(0o666)).unwrap();
    lab.command("submit --wait --gpus 1 job.sbatch x").envs([("A", "a"), ("C", "c")]).run().exits(0);
    let files = ["out-1_003", "out-1_005", "50% it's-2.err"].map(|name| lab.cluster.read(name));
    assert_eq!(files, ["3 2 ab input x\n", "5 2 ab input x\n", "wrong\n"]);
    let shown = lab.command("--json show 2").run().exits(0).says("\"slurm.comment\"").says("h100");
    lab.cluster.json("token create --user eve --write-config eve.toml");
    assert!(shown.stdout.contains("private"));
    assert!(!lab.cluster.json("--config eve.toml show 2").to_string().contains("private"));
}

#[test]
fn a_job_that_resubmits_its_own_script_gets_the_same_request() {
    let lab = Lab::new();
    let lines = "#SBATCH --gpus=4 --time=10 --job-name=chain -o gpus-%j\necho $SLURM_GPUS_ON_NODE\n\
        [ -e next ] || sbatch --parsable -d singleton \"$0\" > next";
    lab.output_of(lines);
    lab.command(&format!("wait {}", lab.cluster.read("next"))).run().exits(0);
    let (first, second) = (lab.cluster.json("show 1"), lab.cluster.json("show 2"));
    assert_eq!((&second["name"], &second["request"]), (&"chain".into(), &first["request"]));
    assert_eq!((lab.cluster.read("gpus-2").as_str(), &second["request"]["time"]), ("4\n", &600.0.into()));
}

#[test]
fn the_warning_of_a_time_limit_reaches_only_its_target_and_the_job_may_still_succeed() {
    let lab = Lab::new();
    let script = "#!/bin/bash\ntrap 'echo the shell; touch go-$SLURM_JOB_ID' USR1\n\
        (until [ -e go-$SLURM_JOB_ID ]; do sleep 0.05; done; echo its child goes on) &\nwait; wait";
    lab.cluster.write("shell.sh", script);
    lab.command("slurm sbatch -t 1 --signal=B:USR1@60 shell.sh").run().exits(0);
    let mut native = lab.command("submit --time 60s --warn USR1@1m -- sh -c");
    native.arg("trap 'exit 0' USR1; sleep 600 & wait").run().exits(0);
    lab.cluster.write("late.sh", "#!/bin/sh\n#SBATCH --gpus=1\nsleep 600");
    lab.command("submit --time 3s late.sh").run().exits(0);
    let script = "#!/bin/bash\n#SBATCH -N2 -t 1 --signal=USR1@55\n\
        srun sh -c 'trap \"echo a task; exit\" USR1; sleep 600 & wait'; echo the script goes on";
    lab.cluster.write("steps.sh", script);
    lab.command("slurm sbatch --wait steps.sh").run().says("job 4");
    assert!(lab.cluster.read("slurm-4.out").starts_with("a task\na task\n"));
    assert!(lab.cluster.read("slurm-4.out").ends_with("the script goes on\n"));

    lab.command("wait 1 2").run().exits(0);
    assert_eq!(lab.cluster.read("slurm-1.out"), "the shell\nits child goes on\n");
    lab.command("wait 3").run().says("timed_out");
    assert!(lab.cluster.read("slurm-3.out").contains("DUE TO TIME LIMIT"));
}
