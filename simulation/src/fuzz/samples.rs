//! Valid inputs for each target.

use std::path::Path;
use std::sync::LazyLock;

use gpulease::input::{Source, decode, parse_nodes, parse_policy, parse_requests};
use gpulease::leader::{Call, Leader};
use gpulease::ledger::{Effects, Ledger};
use gpulease::model::{Ask, Caller, Proposal, Request, RequestKey, Role, SecretHash, Span, Target, Time};
use gpulease::wire::{self, api};
use prost::Message;

use super::hardware;

const NODES: &str = "name,gpus,model,cpus,memory,uuids\nn1,2,T4,8,64GiB,a|b\nn2,1,A100,0.5,1T,c\n";
const TRACE: &str = "name,gpus,gpu_milli,gpu_memory,cpus,memory,model,priority\n\
                     a,2,,,4,1GiB,T4,1\nb,1,500,,,,,0\nc,,,4GiB,,,A100|T4,2\nd,1,,,,,T4,3\n\
                     e,1,,,,,V100,0\nf,2,,,,,V100,0\n";
const POLICY: &str = "max_share = \"90%\"\nmax_grace = \"1m\"\ndefault_grace = 2\n\n\
                      [users.ada]\nmax_priority = 7\nmax_share = 0.25\nspread = true\n";
/// Every section. At the start of 1970 the window and the first reservation are open.
const SHARING: &str = "time_zone = 'Europe/Berlin'\nmin_run = '1s'\nmax_preemptions = 2\nageing = '2s'\n\
    gather_depth = 2\nlend_gathered = true\ndefragment = true\nfavor_short = true\n\
    cpus_per_gpu = 0.5\ntopology = ['rack']\n\
    [queues.lab]\nguarantee = { any = 2, T4 = 1 }\nweight = 2\nbudget = 5\nperiod = 'week'\n\
    [queues.vision]\nparent = 'lab'\nmembers = ['root']\nguarantee = 1\nlimit = 2.5\npriority = -1\n\
    [classes.inference]\nreserve = { A100 = 1 }\nlend_grace = '2s'\n\
    [windows.night]\ndays = 'mon-fri'\nfrom = '20:00'\nto = '08:00'\nqueues.vision = { limit = 3 }\n\
    [reservations.course]\nstart = '1970-01-01 01:00'\nend = '2027-01-11 17:00'\nnodes = ['n2']\n\
    queue = 'lab'\ngpus = 1\n";

fn bytes_of(texts: &[&str]) -> Vec<Vec<u8>> {
    texts.iter().map(|text| text.as_bytes().into()).collect()
}

fn source(text: &str) -> Source {
    decode(Path::new("sample"), text.as_bytes()).unwrap()
}

pub fn amounts() -> Vec<Vec<u8>> {
    bytes_of(&["4GiB", "0.5 t", "1h30m", "500ms", "1-12:00:00", "262,144.0", "18446744073709551615", "0.5"])
}

pub fn job_flags() -> Vec<Vec<u8>> {
    bytes_of(&["0-99%8", "1,3,8-20:4", "4294967295", "afterok:12:13,not-ok:14_2"])
}

pub fn gpu_reports() -> Vec<Vec<u8>> {
    bytes_of(&[
        "<?xml version=\"1.0\"?><nvidia_smi_log><gpu id=\"0:1:0.0\"><uuid>GPU-a</uuid><fb_memory_usage>\
         <total>9 MiB</total><reserved>1 MiB</reserved></fb_memory_usage><utilization><gpu_util>5 %</gpu_util>\
         </utilization></gpu></nvidia_smi_log>",
        hardware::SMI_REPORT,
        "4,812,90,-;NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.",
        "\tGPU0\tGPU1\tNUMA Affinity\nGPU0\t X \tNV4\t0\nGPU1\tNV4\t X \t1\n",
    ])
}

pub fn node_lists() -> Vec<Vec<u8>> {
    bytes_of(&[
        NODES,
        "\u{feff}Our GPUs\r\n\r\nSN;GPU;VRAM;Memory (GiB);Capability\r\n\"n 1\";8;24G;1,5;8,6\r\n",
    ])
}

pub fn traces() -> Vec<Vec<u8>> {
    bytes_of(&[TRACE, "num_gpu\tcpu_milli\tmemory_mib\n0\t1 000\t512\n# note\n0,5\t0\t-\n"])
}

pub fn policies() -> Vec<Vec<u8>> {
    bytes_of(&[
        POLICY,
        SHARING,
        hardware::POLICY,
        "Spread = 'TRUE'\r\nusers = { bob = { max-share = 1e-1 } }",
    ])
}

pub fn messages() -> Vec<Vec<u8>> {
    let mut requests = parse_requests(&source(TRACE)).unwrap();
    let full = &mut requests[1];
    (full.nodes, full.ttl_ms, full.grace_ms, full.time_limit_ms) = (Some(2), Some(900), Some(800), Some(700));
    (full.min_gpu_memory_mib, full.min_capability, full.spread) = (Some(1), Some("7.5".into()), true);
    (requests[2].queue, requests[2].class) = (Some("default".into()), Some("interactive".into()));
    let requests = requests.into_iter().map(|request| (0, request.encode_to_vec()));
    let nodes = parse_nodes(&source(NODES)).unwrap().into_iter().map(|node| (1, node.encode_to_vec()));
    let policies =
        [POLICY, SHARING, hardware::POLICY].map(|it| (2, parse_policy(&source(it)).unwrap().encode_to_vec()));
    let (job, report) = ((3, job().encode_to_vec()), (4, report(&[(2, Some(1))]).encode_to_vec()));
    requests
        .chain(nodes)
        .chain(policies)
        .chain([job, report])
        .chain(hardware::messages())
        .map(|(kind, message)| [vec![kind], message].concat())
        .collect()
}

/// Batches that could follow [`busy_ledger`], with every kind of command between them.
pub fn proposals() -> Vec<Vec<u8>> {
    let node = |gpus| vec![wire::node_from(&gpulease::input::simulated_node("n3", gpus).unwrap()).unwrap()];
    let (nodes, larger) = (node("1xT4"), node("2xV100"));
    let hash = SecretHash([1; 32]);
    let groups = [
        vec![acquire(3, 8), Call::Renew { lease: 1, token: None }],
        vec![acquire(0, 8), Call::ImportNodes { nodes, dry_run: false }],
        vec![
            Call::Release { lease: 2, token: None, force: false },
            Call::Release { lease: 1, token: None, force: true },
        ],
        vec![set_policy(POLICY), acquire(2, 1_001)],
        vec![
            Call::CreateToken { life: Some(Span::secs(60)), hash, caller: admin("eve") },
            Call::RevokeToken { id: hash.id() },
        ],
        vec![
            Call::Invite { hash, life: Span::secs(60), coordinator: Some((3, "head-4:7700".into())) },
            Call::UseInvitation(hash),
            Call::RevokeInvitation { id: hash.id() },
            Call::Uninvite(4),
            Call::ChangeCa(gpulease::model::CaChange::Begin {
                request_id: 1,
                certificate: "a certificate".into(),
                revision: 1,
                wait: Span::secs(0),
                waits_for_agents: true,
                members: vec![1],
            }),
            Call::ChangeCa(gpulease::model::CaChange::Advance(1)),
        ],
        vec![submit(job()), heartbeat(&[(4, Some(1))]), Call::Cancel(Target { id: 7, with_array: true })],
        vec![set_policy(SHARING), acquire(3, 0)],
        vec![
            // In order of age, the last request passes the one before it, which then starts to gather.
            set_policy("favor_short = false"),
            Call::ImportNodes { nodes: larger, dry_run: false },
            acquire(4, 0),
            acquire(5, 0),
            acquire(4, 0),
        ],
        vec![Call::RemoveNode("n2".into()), heartbeat(&[(4, None)])],
    ];
    let batches =
        groups.into_iter().chain(hardware::calls()).map(|calls| decide(&mut busy_ledger(), "root", calls));
    let late = decide_at(&mut busy_ledger(), "root", vec![acquire(1, 8)], Time(0) + Span::secs(1));
    batches
        .chain([late, hardware::rare_batch(busy_ledger()), OPEN])
        .map(|proposal| minicbor::to_vec(proposal).unwrap())
        .collect()
}

pub fn images() -> Vec<Vec<u8>> {
    let mut shared = busy_ledger();
    decide(&mut shared, "root", vec![set_policy(SHARING), acquire(0, 0), acquire(3, 0)]);
    let mut troubled = busy_ledger();
    troubled.apply(&hardware::rare_batch(busy_ledger()), &mut Effects::default()).unwrap();
    [busy_ledger(), shared, troubled].map(|ledger| minicbor::to_vec(ledger.image()).unwrap()).into()
}

const OPEN: Proposal = Proposal::Open { founder: SecretHash([0; 32]), unix_ms: 0 };

/// Has a lease in each state, a claim, a remembered refusal, agents and their jobs, and marks.
pub fn busy_ledger() -> Ledger {
    static BUSY: LazyLock<Ledger> = LazyLock::new(|| {
        let mut ledger = Ledger::default();
        ledger.apply(&OPEN, &mut Effects::default()).unwrap();
        let nodes =
            parse_nodes(&source(NODES)).unwrap().iter().map(|node| wire::node_from(node).unwrap()).collect();
        let asks = [
            acquire(0, 0),
            acquire(1, 0),
            acquire(3, 1),
            acquire(0, 0),
            acquire(2, 0),
            acquire(0, 2_000_000),
        ];
        decide(
            &mut ledger,
            "admin",
            [Call::ImportNodes { nodes, dry_run: false }].into_iter().chain(asks).collect(),
        );
        decide(&mut ledger, "admin", vec![Call::Release { lease: 5, token: None, force: false }]);
        decide(&mut ledger, "admin", vec![heartbeat(&[])]);
        let mut dependent = job();
        dependent.after.push(Default::default());
        (dependent.after[0].condition, dependent.after[0].id) = ("notok".into(), 1);
        decide(&mut ledger, "admin", vec![submit(job()), submit(dependent)]);
        assert!(ledger.lease(6).is_some_and(|job| job.is_running()));
        hardware::set_up(&mut ledger);
        ledger
    });
    BUSY.clone()
}

pub fn admin(user: &str) -> Caller {
    Caller::new(user.into(), Role::Admin)
}

fn job() -> api::SubmitJobRequest {
    let mut request = api::Request::default().with_ttl(std::time::Duration::from_secs(2));
    request.models.push("L4".into());
    let mut job = api::SubmitJobRequest::new(request, ["python", "train.py"]);
    (job.array, job.array_throttle, job.retries) = (vec![0, 2], Some(1), Some(1));
    job
}

pub fn set_policy(text: &str) -> Call {
    Call::SetPolicy(Box::new(wire::policy_from(&parse_policy(&source(text)).unwrap()).unwrap()))
}

pub fn submit(job: api::SubmitJobRequest) -> Call {
    Call::Submit(Box::new(wire::job_from(&admin("admin"), &job).unwrap()))
}

/// With each attempt's token, and its exit code if it has ended.
fn report(attempts: &[(u64, Option<u32>)]) -> api::ReportRequest {
    let mut report = api::ReportRequest::default();
    (report.node, report.ttl_ms, report.stamp) = ("n4".into(), 1_500, 1);
    let node = report.hardware.insert(gpulease::input::simulated_node("n4", "1xL4").unwrap());
    node.host.get_or_insert_default().address = "host".into();
    for &(token, code) in attempts {
        let mut attempt = api::AttemptState::default();
        (attempt.token, attempt.checkpoints) = (token, 1);
        code.into_iter().for_each(|code| attempt.ending.get_or_insert_default().code = Some(code));
        report.attempts.push(attempt);
    }
    report
}

fn heartbeat(attempts: &[(u64, Option<u32>)]) -> Call {
    Call::Report(Box::new(wire::report_from(&report(attempts)).unwrap()))
}

/// A row of the trace, with terms short enough to run out in a target.
fn acquire(row: usize, priority: u32) -> Call {
    let request = wire::request_from(&parse_requests(&source(TRACE)).unwrap()[row]).unwrap();
    let request = Request { priority, ttl: Span::secs(2), grace: Some(Span::secs(1)), ..request };
    Call::Acquire(Ask { request, wait: true, key: None })
}

pub fn decide(ledger: &mut Ledger, user: &str, calls: Vec<Call>) -> Proposal {
    decide_at(ledger, user, calls, Time(0))
}

/// Applies the batch that a leader makes of `calls`, and returns it.
fn decide_at(ledger: &mut Ledger, user: &str, calls: Vec<Call>, now: Time) -> Proposal {
    let mut leader = Leader::new(ledger.clone(), Time(0));
    for (n, mut call) in (0..).zip(calls) {
        if let Call::Acquire(ask) = &mut call {
            ask.key = Some(RequestKey { id: (ledger.last_lease_id(), n), fingerprint: 0 });
        }
        leader.submit(admin(user), call, ());
    }
    let batch = Proposal::Batch(leader.step(now, 0).unwrap());
    ledger.apply(&batch, &mut Effects::default()).unwrap();
    batch
}
