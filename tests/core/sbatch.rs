//! How the options of sbatch are read, and what follows from them. `tests/slurm` compares whole jobs with Slurm's.

use gpulease::input::Source;
use gpulease::slurm::allocation::demand::Demand;
use gpulease::slurm::allocation::layout::{Size, compress_counts};
use gpulease::slurm::options::{Options, Rejection, Tool, script};

const NODE: Size = Size { gpus: 8, cpus: 16, memory_mib: 65_536 };

fn source(lines: &str) -> Source {
    Source {
        path: "job.sh".into(),
        text: format!("#!/bin/bash\n#SBATCH {}\n", lines.replace(';', "\n#SBATCH ")),
    }
}

fn words(tool: Tool, line: &str) -> Result<(Options, String), Rejection> {
    let words: Vec<_> = line.split(' ').map(String::from).collect();
    Options::from_words(tool, &words).map(|(options, rest)| (options, rest.join(" ")))
}

#[test]
fn options_are_read_as_getopt_long_reads_them() {
    let (options, rest) =
        words(Tool::Srun, "-lN2 -n 4 --job-n=a --tasks-per-node 2 -K --exclusive cmd -n 9").unwrap();
    let texts = ["nodes", "ntasks", "job-name", "ntasks-per-node"].map(|name| options.text(name).unwrap());
    assert_eq!((texts, rest.as_str()), (["2", "4", "a", "2"], "cmd -n 9"));
    assert!(["label", "kill-on-bad-exit", "exclusive"].iter().all(|name| options.has(name)));
    for (line, message) in [
        ("--foo", "sbatch: unrecognized option '--foo'"),
        ("--cpus", "sbatch: option '--cpus' is ambiguous; possibilities: '--cpus-per-gpu' '--cpus-per-task'"),
        ("-l", "sbatch: invalid option -- 'l'"),
        ("-n", "sbatch: option requires an argument -- 'n'"),
        ("--hold=1", "sbatch: option '--hold' doesn't allow an argument"),
        ("-n 0", "sbatch: error: Invalid numeric value \"0\" for --ntasks."),
        ("-t soon", "sbatch: error: Invalid --time specification"),
    ] {
        let rejection = words(Tool::Sbatch, line).unwrap_err();
        assert_eq!((rejection.lines(Tool::Sbatch)[0].as_str(), rejection.code), (message, 255));
    }
}

#[test]
fn the_command_line_wins_over_variables_and_those_over_the_script() {
    let lines = Options::from_script(&source("-J line -p line -A line --mem=1G")).unwrap();
    let is_set =
        |name: &str| ["SBATCH_JOB_NAME", "SBATCH_PARTITION"].contains(&name).then(|| "variable".into());
    let variables = Options::from_variables(Tool::Sbatch, is_set).unwrap();
    let all = words(Tool::Sbatch, "-J flag --mem-per-cpu=2G").unwrap().0.over(variables.over(lines));
    let texts = ["job-name", "partition", "account", "mem"].map(|name| all.text(name));
    assert_eq!(texts, [Some("flag"), Some("variable"), Some("line"), None]);
}

#[test]
fn the_amounts_are_derived_from_each_other_and_from_the_nodes() {
    for (lines, tasks, [gpus, cpus, memory_mib]) in [
        ("--gres gpu:4 # four", "1", [4, 1, 0]),
        ("--ntasks=6;--ntasks-per-node=3;--gpus-per-task=1", "3(x2)", [3, 3, 0]),
        ("--ntasks=2;--ntasks-per-node=1;--gres=gpu:8", "1(x2)", [8, 1, 0]),
        ("-n7 --ntasks-per-node=3", "3(x2),1", [0, 3, 0]),
        ("-n7 -N3 -m cyclic", "3,2(x2)", [0, 3, 0]),
        ("-n 40", "14(x2),12", [0, 14, 0]),
        ("--gpus 12", "1(x2)", [6, 1, 0]),
        ("--gpus=8 --gpus-per-node=2", "1(x4)", [2, 1, 0]),
        ("--gpus=4 --gpus-per-task=2", "2", [4, 2, 0]),
        ("--gpus=2 --ntasks-per-gpu=2", "4", [2, 4, 0]),
        ("-N2 -n2 --ntasks-per-node=4", "1(x2)", [0, 4, 0]),
        ("-N3 -n2", "1(x2)", [0, 1, 0]),
        ("-N 2 -n 2 --gpus-per-task=2 -c4 --mem-per-cpu=2G", "1(x2)", [2, 4, 8_192]),
        ("--gpus=2 --cpus-per-gpu=3 --mem-per-gpu=100", "1", [2, 6, 200]),
        ("-n4 --mem-per-cpu=32G", "2(x2)", [0, 2, 65_536]),
        ("-n32 -c2 --overcommit", "32", [0, 2, 0]),
    ] {
        let demand = Demand::read(&Options::from_script(&source(lines)).unwrap()).unwrap();
        let layout = demand.layouts(&[NODE; 4]).next().unwrap();
        let expected = (tasks.into(), Size { gpus, cpus, memory_mib });
        assert_eq!((compress_counts(&layout.tasks), layout.each_node), expected, "{lines}");
    }
    let demand = Demand { tasks: Some(20), ..Demand::default() };
    let even = demand.on_nodes(2).unwrap();
    assert_eq!(demand.filled(even.clone(), &[NODE; 2]).tasks, [16, 4]);
    assert_eq!(demand.filled(even, &[NODE, Size { cpus: 10, ..NODE }]).tasks, [10, 10]);
}

#[test]
fn what_is_refused_or_dropped_is_named_with_its_line() {
    let check = |lines: &str| {
        let options = Options::from_script(&source(&format!("-J x;{lines}")))?;
        Demand::read(&options).and(options.check())
    };
    for (lines, says) in [
        ("--mem=lots", "write it like 4G"),
        ("--no-such", "unrecognized option"),
        ("--licenses=x", "cannot be honoured"),
        ("--gres=gpu:1,nvme:1", "gpu is the only resource"),
        ("--mem=1G --mem-per-gpu=1G", "cannot go with --mem"),
        ("\u{2013}-gpus=1", "plain hyphens"),
        ("-J \"open", "quote"),
        ("hetjob", "each component"),
    ] {
        let error = check(lines).unwrap_err().to_string();
        assert!(error.starts_with("job.sh:3: ") && error.contains(says), "{lines}: {error}");
    }
    let notes = check("--hint=nomultithread").unwrap();
    assert!(
        notes.len() == 1 && notes[0].starts_with("job.sh:3: --hint=nomultithread is dropped"),
        "{notes:?}"
    );
    let unread =
        script::unread_lines(&source("-G 1\n#sbatch -G 2\n  #SBATCH -G 3\n##SBATCH -G 4\n\ntrue;-G 5"));
    assert_eq!(unread.iter().map(|note| &note[7..8]).collect::<String>(), "348");
}
