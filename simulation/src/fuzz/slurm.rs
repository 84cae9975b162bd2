//! The parsers of Slurm's commands, scripts and configuration.

use std::path::Path;

use gpulease::input::{self, FileError, Source};
use gpulease::slurm::allocation::demand::Demand;
use gpulease::slurm::import::Import;
use gpulease::slurm::options::{Options, Rejection, Tool, script};
use gpulease::slurm::query;

use super::check_message;

fn words(bytes: &[u8]) -> Vec<String> {
    String::from_utf8_lossy(bytes).split(' ').map(Into::into).collect()
}

/// The layouts of options that are accepted have the nodes and the tasks that were asked for.
fn lays_out(options: Result<Options, Rejection>) -> bool {
    let Ok(demand) = options.and_then(|options| options.check().and_then(|_| Demand::read(&options))) else {
        return false;
    };
    for nodes in demand.node_counts().take(3) {
        let Some(layout) = demand.on_nodes(nodes) else { continue };
        assert_eq!(layout.tasks.len(), nodes as usize, "{demand:?}");
        assert!(demand.tasks.is_none_or(|tasks| layout.tasks.iter().sum::<u32>() == tasks), "{demand:?}");
    }
    true
}

/// The command line of `sbatch`, `srun` and `salloc`, and the same text in each of their variables.
pub fn slurm_options(bytes: &[u8]) -> bool {
    let words = words(bytes);
    let accepts = |tool| {
        lays_out(Options::from_variables(tool, |name| words.get(name.len() % 16).cloned()));
        lays_out(Options::from_words(tool, &words).map(|(options, _)| options))
    };
    accepts(Tool::Sbatch) | accepts(Tool::Srun) | accepts(Tool::Salloc)
}

/// The `#SBATCH` lines of a script.
pub fn slurm_script(bytes: &[u8]) -> bool {
    let source = Source { path: "job.sh".into(), text: String::from_utf8_lossy(bytes).into() };
    script::unread_lines(&source);
    script::refuse_other_schedulers(&source).is_ok() & lays_out(Options::from_script(&source))
}

/// The command lines of the other commands, with their formats, ids, times and host lists.
pub fn slurm_queries(bytes: &[u8]) -> bool {
    let words = words(bytes);
    query::check(&words[0], &words[1..]).inspect_err(|failure| check_message(&failure.to_string())).is_ok()
}

/// What is imported reads back as a policy. Each included file is the input itself.
pub fn slurm_config(bytes: &[u8]) -> bool {
    let open = |path: &Path| input::decode(path, bytes);
    let import = open(Path::new("slurm.conf")).and_then(|source| Import::read(&[source], &open));
    let reads_back = |import: Import| {
        import.text().lines().for_each(|line| assert!(!line.contains(char::is_control), "{line:?}"));
        input::parse_policy(&Source { path: "policy".into(), text: import.text() }).unwrap();
    };
    import.map(reads_back).inspect_err(|error: &FileError| check_message(&error.problem)).is_ok()
}

fn bytes_of(texts: &[&str]) -> Vec<Vec<u8>> {
    texts.iter().map(|text| text.as_bytes().into()).collect()
}

pub fn command_lines() -> Vec<Vec<u8>> {
    bytes_of(&[
        "-N2-4 -n8 -c2 --mem=4G -t 1-12:00:00 --gres=gpu:a100:2 job.sh",
        "--ntasks-per-node=4 --gpus-per-task=1 --mem-per-cpu 512M --signal=B:USR1@90 --begin=now+2hours",
        "-G 6 --cpus-per-gpu=3 --mem-per-gpu=1T -m cyclic -w n[1-2] --mail-type=END,FAIL -J x",
    ])
}

pub fn scripts() -> Vec<Vec<u8>> {
    bytes_of(&[
        "#!/bin/bash\n#SBATCH -J \"a name\" --nodes=2 # why\n#SBATCH --time 90 -o '%x-%j.out'\nsrun a\n#SBATCH -n 9\n",
        "#!/bin/sh\n\n#SBATCH --array=0-9%2 --gpus=h100:4 --ntasks-per-gpu=2\n#SBATCH -d afterok:1:2\ntrue\n",
    ])
}

pub fn queries() -> Vec<Vec<u8>> {
    bytes_of(&[
        "squeue -h -o %.18i|%9P|%j -S -p,i -t PD,R --job 12_[1-3,7],13 -w n[01-04]",
        "squeue -s -O StepID:.12|,Nodes --me -i5",
        "sacct -XPn -o jobid%-20,state,elap -S 2024-01-11T09:00 -E now-2hours -j 12_3.batch --units=G",
        "sacct -S 01/11/24-1:30pm -s F,TO -i 2-4 -k 1:00:00",
        "scancel -s USR1 -b 12_[4-9] 13.0 -t PD",
        "sinfo -N -t idle&drain,mix -n a[1-2]b[3,5] -O Gres:30,CPUs",
        "scontrol update JobId=12 TimeLimit+=10 StartTime=now+1hour Gres=gpu:a100:2",
        "scontrol update NodeName=n[1-4] State=drain Reason=fan",
        "scontrol show hostlistsorted n10,n9,gpu[08-11]",
        "sstat -a -j 12.0 -o JobID,MaxRSS%9",
        "sacctmgr -nP show user ada withassoc format=account%30",
        "sshare -U --format Account%256",
    ])
}

pub fn configs() -> Vec<Vec<u8>> {
    bytes_of(&[
        "KillWait=60\nNodeName=g[1-4] Features=big\nNodeSet=set Feature=big\nPartitionName=DEFAULT MaxTime=2-0\n\
         PartitionName=a Nodes=set,c[1-2] Default=YES \\\n DefaultTime=30 # why\nPartitionName=b Nodes=ALL PriorityTier=2 \
         AllowGroups=\"x,y\"\n",
        "QOS - 'high':Priority=5\nCluster - 'lab':QOS='normal'\nParent - 'root'\nAccount - 'a':Fairshare=3:\
         GrpTRES=cpu=4,gres/gpu:a100=2\nParent - 'a'\nUser - 'ada':DefaultAccount='a':QOS='+high':MaxSubmitJobs=9\n",
        "Name|Priority|MaxWall|MaxTRESPU\nnormal|0|1-00:00:00|gres/gpu=8\nlong|1||\n",
    ])
}
