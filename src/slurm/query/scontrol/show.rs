//! `scontrol show`: records of `Key=Value`.

use crate::client::Client;
use crate::model::limits;
use crate::slurm::query::fleet::{Fleet, Node, Partition};
use crate::slurm::query::format::{self, memory, or_null, times};
use crate::slurm::query::ids::{self, JobName};
use crate::slurm::query::job::{Job, MIN_JOB_AGE, user_id};
use crate::slurm::query::steps::{self, Step};
use crate::slurm::query::{failed_to_load, print, quoted, squeue};
use crate::slurm::{CLUSTER, Failure, Outcome, VERSION, plain};
use crate::wire::api;

/// Where a list is empty or a name absent, all are shown.
pub enum Subject {
    Config,
    Coordinators,
    Jobs(Vec<JobName>),
    Nodes(Vec<String>),
    Partitions(Option<String>),
    Reservations(Option<String>),
    Steps(Vec<JobName>),
}

/// The lines of one job, node or the like.
type Record = Vec<String>;

fn job(job: &Job) -> Record {
    let (lease, request, details) = (&job.lease, &job.request, &job.details);
    let array = details
        .array
        .zip(job.task_id())
        .map(|(array, tasks)| format!(" ArrayJobId={array} ArrayTaskId={tasks}"));
    let throttle = details.array_throttle.map(|most| format!(" ArrayTaskThrottle={most}"));
    let moment = |time| times::moment_or(time, "Unknown");
    let limit = job.time_limit().map_or("UNLIMITED".into(), times::long);
    let ((group, group_id), account) = (job.group(), &details.run_as);
    let of_script = |line: String| job.is_batch().then_some(line);
    let lines = [
        Some(format!(
            "JobId={}{}{} JobName={}",
            lease.id,
            array.unwrap_or_default(),
            throttle.unwrap_or_default(),
            job.name()
        )),
        Some(format!("UserId={account}({}) GroupId={group}({group_id}) MCS_label=N/A", user_id(account))),
        Some(format!(
            "Priority={} Nice={} Account={} QOS={}",
            job.priority(),
            request.nice,
            or_null(Some(job.account())),
            job.qos()
        )),
        Some(format!(
            "JobState={} Reason={} Dependency={}",
            job.state(),
            job.reason(),
            or_null(job.dependency())
        )),
        Some(format!(
            "Requeue={} Restarts={} BatchFlag={} Reboot=0 ExitCode={}",
            u8::from(!details.no_requeue),
            job.restarts(),
            u8::from(job.is_batch()),
            job.exit_code()
        )),
        Some(format!("RunTime={} TimeLimit={limit} TimeMin=N/A", times::long(job.elapsed()))),
        Some(format!(
            "SubmitTime={} EligibleTime={}",
            times::moment(job.submitted()),
            moment(job.eligible())
        )),
        Some(format!("AccrueTime={}", moment(job.eligible()))),
        Some(format!("StartTime={} EndTime={} Deadline=N/A", moment(job.start()), moment(job.end()))),
        Some("SuspendTime=None SecsPreSuspend=0".into()),
        Some(format!("Partition={}", lease.queue)),
        Some(format!(
            "ReqNodeList={} ExcNodeList={}",
            or_null(request.node.as_deref()),
            or_null(request.exclude.as_deref())
        )),
        Some(format!("NodeList={}", job.node_list())),
        job.nodes().next().map(|node| format!("BatchHost={node}")),
        Some(format!(
            "NumNodes={} NumCPUs={} NumTasks={} CPUs/Task={} ReqB:S:C:T=0:0:*:*",
            job.node_count(),
            job.cpus(),
            job.tasks(),
            job.cpus_per_task()
        )),
        Some(format!("TRES={}", job.tres(job.cpus()).join(","))),
        Some(format!(
            "MinCPUsNode={} MinMemoryNode={} MinTmpDiskNode=0",
            job.cpus_per_task(),
            memory(request.memory_mib())
        )),
        Some(format!("Features={} DelayBoot=00:00:00", or_null(job.constraint()))),
        Some(format!(
            "OverSubscribe={} Contiguous=0 Licenses=(null) Network=(null)",
            if request.exclusive { "NO" } else { "OK" }
        )),
        Some(format!("Command={}", or_null(job.command()))),
        Some(format!("WorkDir={}", or_null(details.directory.as_deref()))),
        job.note("comment").map(|comment| format!("Comment={comment} ")),
        of_script(format!("StdErr={}", or_null(job.output_file("stderr")))),
        of_script(format!("StdIn={}", job.note("stdin").unwrap_or("/dev/null"))),
        of_script(format!("StdOut={}", or_null(job.output_file("stdout")))),
        job.gres().map(|gres| format!("TresPerNode={gres}")),
    ];
    lines.into_iter().flatten().collect()
}

fn step(step: &Step) -> Record {
    let (job, started) = (&step.job, times::moment_or(step.started, "Unknown"));
    vec![
        format!(
            "StepId={} UserId={} StartTime={started} TimeLimit=UNLIMITED",
            step.id(),
            user_id(&job.details.run_as)
        ),
        format!("State={} Partition={} NodeList={}", step.state, job.lease.queue, step.node_list()),
        format!(
            "Nodes={} CPUs={} Tasks={} Name={} Network=(null)",
            step.nodes.len(),
            step.cpus,
            step.tasks,
            step.name
        ),
    ]
}

/// Without the amounts that are zero.
fn tres(amounts: &[(&str, u64)]) -> String {
    let amount = |&(name, amount): &(&str, u64)| {
        format!("{name}={}", if name == "mem" { memory(amount) } else { amount.to_string() })
    };
    amounts.iter().filter(|(_, amount)| *amount > 0).map(amount).collect::<Vec<_>>().join(",")
}

fn node(fleet: &Fleet, at: usize) -> Record {
    let node = &fleet.nodes[at];
    let (name, cpus, total_mib, features) = (node.name(), node.cpus(), node.node.memory_mib, node.features());
    let partitions =
        fleet.partitions.iter().filter(|it| it.nodes.binary_search(&at).is_ok()).map(|it| it.name.as_str());
    let mut lines = vec![
        format!("NodeName={name} CoresPerSocket=1 "),
        format!("CPUAlloc={} CPUEfctv={cpus} CPUTot={cpus} CPULoad=N/A", node.held_cpus()),
        format!("AvailableFeatures={features}"),
        format!("ActiveFeatures={features}"),
        format!("Gres={}", node.gres()),
        format!("GresUsed={}", node.gres_used()),
        format!("NodeAddr={} NodeHostName={name} Version={VERSION}", node.address()),
        format!(
            "RealMemory={total_mib} AllocMem={} FreeMem=N/A Sockets={cpus} Boards=1",
            node.held_memory_mib
        ),
        format!(
            "State={} ThreadsPerCore=1 TmpDisk=0 Weight=1 Owner=N/A MCS_label=N/A",
            node.full_state().to_uppercase()
        ),
        format!("Partitions={} ", partitions.collect::<Vec<_>>().join(",")),
        format!(
            "CfgTRES={}",
            tres(&[
                ("cpu", cpus),
                ("mem", total_mib),
                ("billing", cpus),
                ("gres/gpu", node.node.gpus.len() as u64)
            ])
        ),
        format!(
            "AllocTRES={}",
            tres(&[
                ("cpu", node.held_cpus()),
                ("mem", node.held_memory_mib),
                ("gres/gpu", node.held_gpus() as u64)
            ])
        ),
    ];
    lines.extend(
        node.reason()
            .map(|(why, who, when)| format!("Reason={why} [{who}@{}]", times::moment_or(when, "Unknown"))),
    );
    lines
}

fn partition(fleet: &Fleet, partition: &Partition) -> Record {
    let sum = |amount: fn(&Node) -> u64| fleet.nodes_of(partition).map(amount).sum::<u64>();
    let (cpus, count) = (sum(Node::cpus), sum(|_| 1));
    let (total_mib, gpus) = (sum(|node| node.node.memory_mib), sum(|node| node.node.gpus.len() as u64));
    let max_time = partition.max_time.map_or("UNLIMITED".into(), times::long);
    vec![
        format!("PartitionName={}", partition.name),
        format!("AllowGroups={} AllowAccounts=ALL AllowQos=ALL", partition.groups().unwrap_or("ALL".into())),
        format!("AllocNodes=ALL Default={} QoS=N/A", if partition.is_default { "YES" } else { "NO" }),
        format!(
            "DefaultTime={} DisableRootJobs=NO ExclusiveUser=NO GraceTime=0 Hidden=NO",
            partition.default_time.map_or("NONE".into(), times::long)
        ),
        format!("MaxNodes=UNLIMITED MaxTime={max_time} MinNodes=0 LLN=NO MaxCPUsPerNode=UNLIMITED"),
        format!("Nodes={}", or_null(Some(format::nodes(fleet.nodes_of(partition).map(Node::name))))),
        format!(
            "PriorityJobFactor=1 PriorityTier={} RootOnly=NO ReqResv=NO OverSubscribe=NO",
            partition.priority
        ),
        "OverTimeLimit=NONE PreemptMode=REQUEUE".into(),
        format!("State=UP TotalCPUs={cpus} TotalNodes={count} SelectTypeParameters=NONE"),
        "JobDefaults=(null)".into(),
        "DefMemPerNode=UNLIMITED MaxMemPerNode=UNLIMITED".into(),
        format!(
            "TRES={}",
            tres(&[
                ("cpu", cpus),
                ("mem", total_mib),
                ("node", count),
                ("billing", cpus),
                ("gres/gpu", gpus)
            ])
        ),
    ]
}

/// Each reservation that is not over, with its name, state, start, end, duration and nodes.
fn reservations<'a>(fleet: &Fleet, policy: &'a api::Policy) -> Vec<([String; 6], &'a api::Reservation)> {
    let describe = |(name, reservation): (&String, &'a api::Reservation)| {
        let [start, end] =
            [reservation.start_unix_ms, reservation.end_unix_ms].map(|ms| ms.map(|ms| ms / 1_000));
        let state = if start.is_none_or(|start| start <= times::now()) { "ACTIVE" } else { "INACTIVE" };
        let duration =
            start.zip(end).map_or("UNLIMITED".into(), |(start, end)| times::long(end.saturating_sub(start)));
        let nodes = format::nodes(fleet.nodes_in(reservation).into_iter().map(Node::name));
        let values = [
            name.clone(),
            state.into(),
            times::moment_or(start, "Unknown"),
            times::moment_or(end, "Unknown"),
            duration,
            nodes,
        ];
        end.is_none_or(|end| end > times::now()).then_some((values, reservation))
    };
    let mut all: Vec<_> =
        policy.sharing.iter().flat_map(|sharing| &sharing.reservations).filter_map(describe).collect();
    all.sort_by(|a, b| a.0.cmp(&b.0));
    all
}

/// What `sinfo -T` prints.
pub fn reservation_table(fleet: &Fleet, policy: &api::Policy, has_header: bool) -> Vec<String> {
    let rows: Vec<_> = reservations(fleet, policy).into_iter().map(|(values, _)| values).collect();
    if rows.is_empty() {
        return vec!["No reservations in the system".into()];
    }
    let width = rows.iter().map(|row| row[0].chars().count()).fold(9, usize::max);
    let header = ["RESV_NAME", "STATE", "START_TIME", "END_TIME", "DURATION", "NODELIST"].map(String::from);
    let line = |[name, state, start, end, duration, nodes]: [String; 6]| {
        plain(&format!("{name:<width$}  {state:>8}  {start:>19}  {end:>19}  {duration:>11}  {nodes}"))
    };
    has_header.then_some(header).into_iter().chain(rows).map(line).collect()
}

fn config(policy: &api::Policy) -> Vec<String> {
    let sharing = policy.sharing.clone().unwrap_or_default();
    let settings = [
        ("AccountingStorageEnforce", "none".into()),
        ("AccountingStorageType", "accounting_storage/slurmdbd".into()),
        ("ClusterName", CLUSTER.into()),
        ("GresTypes", "gpu".into()),
        ("JobRequeue", "1".into()),
        ("KillWait", format!("{} sec", policy.default_grace_ms() / 1_000)),
        ("MaxArraySize", limits::ARRAY_JOBS.to_string()),
        ("MinJobAge", format!("{MIN_JOB_AGE} sec")),
        ("PreemptMode", "REQUEUE".into()),
        ("PriorityDecayHalfLife", times::long(sharing.half_life_ms() / 1_000)),
        ("SchedulerType", "sched/backfill".into()),
        ("SelectType", "select/cons_tres".into()),
        ("SLURM_VERSION", VERSION.to_string()),
    ];
    let head = format!("Configuration data as of {}", times::moment(times::now()));
    [head].into_iter().chain(settings.map(|(key, value)| format!("{key:<23} = {value}"))).collect()
}

/// The leader is the primary.
async fn ping(client: &Client) -> Outcome {
    let mut status = client.status().await.map_err(|error| {
        let _closed = print(["Slurmctld(primary) at gpulease is DOWN".into()]);
        Failure::from(error)
    })?;
    status.coordinators.sort_by_key(|coordinator| Some(coordinator.id) != status.leader);
    let line = |(at, coordinator): (usize, &api::Coordinator)| {
        let role = if at == 0 { "primary".into() } else { format!("backup{at}") };
        let is_up =
            status.leader.is_some() && !["unreachable", "diverged"].contains(&coordinator.role.as_str());
        let host = coordinator.address.rsplit_once(':').map_or("", |(host, _)| host);
        plain(&format!("Slurmctld({role}) at {host} is {}", if is_up { "UP" } else { "DOWN" }))
    };
    print(status.coordinators.iter().enumerate().map(line))?;
    status.leader.map(drop).ok_or(Failure::silent(1))
}

async fn jobs(client: &Client, named: &[JobName]) -> Result<Vec<Job>, Failure> {
    if named.is_empty() {
        let all = ids::jobs_of(client, &[], true).await.map_err(failed_to_load("jobs"))?;
        return Ok(all.into_iter().filter(Job::is_recent).collect());
    }
    match ids::named_jobs(client, named).await.map_err(failed_to_load("jobs"))? {
        jobs if jobs.is_empty() => Err(Failure::bare("slurm_load_jobs error: Invalid job id specified")),
        jobs => Ok(jobs),
    }
}

impl Subject {
    pub async fn show(&self, client: &Client, is_one_line: bool) -> Outcome {
        let fleet = async || Fleet::load(client).await.map_err(failed_to_load("node"));
        let not_found = |noun: &str, name: &str| Failure::bare(format!("{noun} {} not found", quoted(name)));
        let (records, noun, wanted): (Vec<Record>, _, _) = match self {
            Subject::Coordinators => return ping(client).await,
            Subject::Config => {
                return print(config(&client.policy().await.map_err(failed_to_load("ctl_conf"))?));
            }
            Subject::Jobs(named) => {
                let mut jobs = jobs(client, named).await?;
                if named.iter().all(|name| name.indexes.is_none()) {
                    jobs = Job::fold_arrays(jobs);
                }
                if !named.is_empty() {
                    squeue::expect_starts(client, &mut jobs).await;
                }
                (jobs.iter().map(job).collect(), "Job", None)
            }
            Subject::Steps(named) => {
                let steps = steps::running(client, &jobs(client, named).await?, named).await?;
                (steps.iter().map(step).collect(), "Job step", named.first().map(JobName::to_string))
            }
            Subject::Nodes(names) => {
                let fleet = fleet().await?;
                let place = |name: &String| {
                    fleet.nodes.iter().position(|it| it.name() == name).ok_or_else(|| not_found("Node", name))
                };
                let places: Vec<_> = match names.is_empty() {
                    true => (0..fleet.nodes.len()).collect(),
                    false => names.iter().map(place).collect::<Result<_, _>>()?,
                };
                (places.into_iter().map(|at| node(&fleet, at)).collect(), "Node", None)
            }
            Subject::Partitions(name) => {
                let fleet = fleet().await?;
                let named =
                    fleet.partitions.iter().filter(|it| name.as_ref().is_none_or(|name| *name == it.name));
                (named.map(|it| partition(&fleet, it)).collect(), "Partition", name.clone())
            }
            Subject::Reservations(name) => {
                let (fleet, policy) = (fleet().await?, client.policy().await?);
                let record =
                    |([name, state, start, end, duration, nodes], it): ([String; 6], &api::Reservation)| {
                        vec![
                            format!(
                                "ReservationName={name} StartTime={start} EndTime={end} Duration={duration}"
                            ),
                            format!(
                                "Nodes={nodes} NodeCnt={} PartitionName={}",
                                fleet.nodes_in(it).len(),
                                or_null(it.queue.as_deref())
                            ),
                            format!(
                                "Users={} Accounts=(null) State={state}",
                                or_null(Some(it.users.join(",")))
                            ),
                        ]
                    };
                let named = reservations(&fleet, &policy)
                    .into_iter()
                    .filter(|it| name.as_ref().is_none_or(|name| *name == it.0[0]));
                (named.map(record).collect(), "Reservation", name.clone())
            }
        };
        let text = |record: &Record| {
            let lines: Vec<_> = record.iter().map(|line| plain(line)).collect();
            if is_one_line { lines.join(" ") } else { lines.join("\n   ") + "\n" }
        };
        match (records.is_empty(), wanted) {
            (true, Some(name)) => Err(not_found(noun, &name)),
            (true, None) => print([format!("No {}s in the system", noun.to_lowercase())]),
            (false, _) => print(records.iter().map(text)),
        }
    }
}
