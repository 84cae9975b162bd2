//! Scripts that were written for Slurm. `tests/core/sbatch.rs` has what each line means.

use crate::harness::{Cluster, Run};

#[test]
fn a_slurm_script_runs_with_its_ids_and_files_and_no_framework_takes_it_for_slurm() {
    let cluster = Cluster::new("--coordinators 1 --simulate 2xH100 --simulate 2xH100");
    cluster.set_policy("[queues.gpu]");
    let script = r#"#!/bin/bash -eu
#SBATCH -J "it's $(x)" --partition=gpu --gres=gpu:h100:2 -c 2 --mem=1G
#SBATCH --array=3,5 --output=out-%A_%a --error=%x-%j.err
#SBATCH --qos=high
srun -n 1 --label --jobid $SLURM_JOB_ID -c2 echo $SLURM_JOB_ID $SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_ID $SLURM_CPUS_PER_TASK $CUDA_VISIBLE_DEVICES $LINENO
printenv SLURM_ARRAY_TASK_ID
printenv SLURM_JOB_ID || printenv SLURM_NTASKS || echo neither
"#;
    cluster.write("job.sbatch", &format!("\u{feff}{}", script.replace('\n', "\r\n")));
    cluster.run("submit --wait job.sbatch").exits(0).says("job.sbatch:4: --qos=high is not honoured");
    assert_eq!(
        [cluster.read("out-1_3"), cluster.read("out-1_5")],
        ["1 1 3 2 0,1 5\n3\nneither\n", "2 1 5 2 0,1 5\n5\nneither\n"]
    );
    assert!(cluster.read("it's $(x)-2.err").contains("srun -n 1 is not honoured"));
    let job = cluster.json("show 2");
    assert_eq!([&job["name"], &job["queue"]], ["it's $(x)", "gpu"]);

    let script = "#!/bin/sh\n#SBATCH -N 2 --gpus=4 -W -d afterok:1 --export=NONE,A=b -o out-%n\necho $SLURM_PROCID/$SLURM_NTASKS $A$B $SLURM_GPUS_ON_NODE $(srun -w $(scontrol show hostnames | head -n 1) hostname > /dev/null && scontrol show hostnames | wc -l)$SLURM_TOPOLOGY_ADDR";
    cluster.write("two.sh", script);
    cluster
        .command("submit --gpus 1 two.sh")
        .env("B", "c")
        .run()
        .exits(0)
        .says("runs on each node")
        .says("two.sh:3: SLURM_TOPOLOGY_ADDR will not be set");
    assert_eq!([cluster.read("out-0"), cluster.read("out-1")], ["0/2 b 1 2\n", "1/2 b 1 2\n"]);

    cluster.write("once.sh", "#SBATCH --no-requeue\necho ran; exit 3");
    cluster.run("submit --wait --retries 1 once.sh").exits(1).says("asks for a GPU, so it gets none");
    cluster.run("logs 4").says("ran\ngpulease: --no-requeue keeps it from running again\n");

    cluster.write("other.sh", "#!/usr/bin/awk BEGIN { print ENVIRON[\"SLURM_JOBID\"] }\n#SBATCH -G 1 -e err");
    cluster.run("submit --wait other.sh").exits(0).says("only in a script for sh or bash");
    assert_eq!(cluster.run("logs 5").stdout, "5\n");

    cluster.write("late.sh", "#SBATCH -G 1\n#SBATCH --dependency=singleton");
    cluster.run("submit late.sh").exits(2).says("late.sh:2: --dependency \"singleton\" cannot be honoured");
    cluster.run("submit --after ok:1 late.sh").exits(0);

    let step = "trap 'exit 0' USR1; echo $$ > pid; while :; do sleep 0.05; done";
    cluster.write("step.sh", step);
    cluster.write("signal.sh", "#SBATCH --signal=USR1@60\nsrun sh step.sh\necho after");
    cluster.run("submit signal.sh").exits(0).says("a cancel sends it too");
    cluster.pid_in("pid");
    cluster.run("cancel 7").exits(0);
    cluster.run("logs -f 7").says("after");
}
