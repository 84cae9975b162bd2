//! What the lines of a Slurm script mean.

use gpulease::api::{Request, SubmitJobRequest};
use gpulease::input::{Batch, Source};

fn read(lines: &str) -> Result<Batch, String> {
    let text = format!("#!/bin/bash\n#SBATCH {}\n", lines.replace(';', "\n#SBATCH "));
    Batch::read(Source { path: "job.sh".into(), text }, &Request::default())
        .map_err(|error| error.to_string())
}

fn summary(it: &Request) -> String {
    let numbers = [
        ("nodes", it.nodes.map(u64::from)),
        ("cpus", it.cpu_milli.map(|it| it / 1_000)),
        ("mem", it.memory_mib),
        ("time", it.time_limit_ms.map(|it| it / 1_000)),
        ("grace", it.grace_ms.map(|it| it / 1_000)),
        ("vram", it.min_gpu_memory_mib),
    ];
    let numbers = numbers.into_iter().filter_map(|(name, value)| Some(format!("{name}={}", value?)));
    let names = [&it.mig, &it.name, &it.queue, &it.node].into_iter().flatten().chain(&it.models).cloned();
    it.gpus.map(|gpus| gpus.to_string()).into_iter().chain(numbers).chain(names).collect::<Vec<_>>().join(" ")
}

#[test]
fn each_line_has_slurms_meaning() {
    for (lines, expected) in [
        ("--gres=gpu", "1"),
        ("--gres gpu:4 # four", "4"),
        ("--gres=gpu:v100", "1 v100"),
        ("--gres=gpu:nvidia_a100_80gb:2", "2 vram=76293 a100"),
        ("--gres=gpu:a100_1g.10gb:1", "1g.10gb a100"),
        ("-N2;-G 8", "4 nodes=2"),
        ("--nodes=2-4;--gpus-per-node=h100:8", "8 nodes=2 h100"),
        ("-N 2 -n 2 --gpus-per-task=2 -c4 --mem-per-cpu=2G", "2 nodes=2 cpus=4 mem=8192"),
        ("--gpus=2 --cpus-per-gpu=3 --mem-per-gpu=100", "2 cpus=6 mem=200"),
        ("--mem=4000", "0 mem=4000"),
        ("--mem=1G;--mem=2GB", "0 mem=2048"),
        ("-t 90", "0 time=5400"),
        ("--time=10:30", "0 time=630"),
        ("--time=1-00:00:01", "0 time=86401"),
        ("--time=0", "0"),
        ("--time=UNLIMITED", "0"),
        ("-J 'a b#' -p gpu -w n1 --requeue --parsable --open-mode=append", "0 a b# gpu n1"),
    ] {
        let batch = read(lines).unwrap();
        assert_eq!((summary(&batch.request).as_str(), &batch.notes[..]), (expected, &[][..]), "{lines}");
    }
}

#[test]
fn what_is_not_honoured_is_named_with_its_line() {
    for lines in [
        "-C a100",
        "--qos high",
        "--exclusive",
        "--mem=0",
        "--licenses=x",
        "-Z",
        "\u{2013}-gpus=1",
        "stray",
        "--gres=nvme:1",
        "--gres=gpu:1,nvme:1",
        "-p a,b",
        "--signal=B:USR1",
        "--open-mode=truncate",
        "--ntasks-per-node=4",
    ] {
        let notes = read(&format!("-J x;{lines}")).unwrap().notes;
        assert!(notes.len() == 1 && notes[0].starts_with(&format!("job.sh:3: {lines}")), "{notes:?}");
    }
    assert_eq!(summary(&read("--signal=SIGUSR1@90;--time=10").unwrap().request), "0 time=510 grace=90");
    assert_eq!(summary(&read("--signal=B:15").unwrap().request), "0 grace=60");
    let source = Source {
        path: "job.sh".into(),
        text: "#SBATCH --gres=gpu:1 --cpus-per-gpu=4 --mem-per-cpu=1G".into(),
    };
    assert_eq!(
        summary(&Batch::read(source, &Request::default().with_gpus(2.0)).unwrap().request),
        "2 cpus=8 mem=8192"
    );
    let tasks = read("--ntasks-per-node=4 -n 8 -N 2 -c 2 --gpus-per-task=1").unwrap();
    assert_eq!(summary(&tasks.request), "4 nodes=2 cpus=8");
    assert!(read("-N 2 -G 3").unwrap().notes[0].contains("2 on each"));
    let unread = read("-G 1\n#sbatch -G 2\n  #SBATCH -G 3\n##SBATCH -G 4\n\ntrue;-G 5").unwrap();
    assert_eq!(
        (unread.request.gpus, unread.notes.iter().map(|it| &it[7..8]).collect::<String>()),
        (Some(1.0), "348".into())
    );

    let (mut batch, mut call) = (read("-J 50% -o %x/%N-%4j%%-%z").unwrap(), SubmitJobRequest::default());
    call.request = Some(batch.request.clone());
    batch.furnish(&mut call, "/");
    assert_eq!((call.program.unwrap().output(), batch.notes.len()), ("50%%/%r-%j%%-%%z", 4));
}

#[test]
fn a_wrong_value_is_refused_with_its_line() {
    for (lines, says) in [
        ("--mem=lots", "--mem \"lots\""),
        ("--time", "--time"),
        ("-N 0", "--nodes must be from 1"),
        ("--gres=gpu:a100:many", "--gres \"many\""),
        ("--gres=gpu:1g.5gb:2", "one MIG instance"),
        ("-t 1 --signal=USR1@60", "before the job starts"),
        ("--signal=WAKE", "is not a signal"),
        ("-a 5-1", "range that is empty"),
        ("-J \"open", "quote"),
        ("-J \x1b[2J", "control character"),
        ("--test-only", "remove it"),
        ("hetjob", "remove it"),
    ] {
        let error = read(lines).err().unwrap_or_default();
        assert!(error.starts_with("job.sh:2: ") && error.contains(says), "{lines}: {error}");
    }
}

#[test]
fn lists_of_nodes_a_hold_a_begin_time_and_nice_are_honoured() {
    let batch = read("-w n[1-3];-x big;--hold;--begin=2030-01-01T00:00Z;--nice").unwrap();
    let request = &batch.request;
    assert_eq!(
        (request.node(), request.nodes, request.exclude(), request.nice),
        ("n[1-3]", Some(3), "big", 100)
    );
    assert_eq!((batch.is_held, batch.begin_unix_ms), (true, Some(1_893_456_000_000)));
}
