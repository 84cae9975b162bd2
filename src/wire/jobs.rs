//! Jobs: on their way in, and as their owners see them.

mod reasons;
pub(super) mod recovery;

use std::collections::BTreeMap;

use prost::Message;
use ring::digest::{SHA256, digest};

use super::request::key_from;
use super::{api, request_from, within};
use crate::access;
use crate::model::{
    Ask, Blob, BlobId, Caller, Charge, Condition, Invalid, Job, JobAsk, JobSpec, Lease, Mib, Name, OnLost,
    Refusal, Shared, Span, Target, Text, Used, limits,
};

/// Linux has no higher one.
pub(super) const LAST_SIGNAL: u32 = 64;
/// What a version that knows no `script_bytes` runs. Without a script, it would run the script's name.
const TOO_OLD: &str =
    "echo 'gpulease: a script that is not UTF-8 needs newer coordinators and agents' >&2; exit 1";

fn blob(field: &str, message: &impl Message, most: usize) -> Result<Shared<Blob>, Invalid> {
    within(&format!("the size in bytes of {field}"), message.encoded_len(), 0, most)?;
    let bytes = message.encode_to_vec();
    let id = BlobId(digest(&SHA256, &bytes).as_ref().try_into().expect("SHA-256 has 32 bytes"));
    Ok(Shared::new(Blob { id, bytes }))
}

pub(super) fn without_nul<'a>(
    field: &str,
    texts: impl IntoIterator<Item = &'a String>,
) -> Result<(), Invalid> {
    match texts.into_iter().find(|text| text.contains('\0')) {
        Some(text) => Err(Invalid::value(field, text, "has a NUL character")),
        None => Ok(()),
    }
}

/// As one word for a shell, whatever is in it.
pub fn shell_quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// The words as a shell would have to be given them.
fn command_line(words: &[String]) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "%+,-./:=@_".contains(c);
    let quoted = |word: &String| match !word.is_empty() && word.chars().all(is_plain) {
        true => word.clone(),
        false => shell_quoted(word),
    };
    words.iter().map(quoted).collect::<Vec<_>>().join(" ")
}

pub(super) fn check_command(command: &[String]) -> Result<(), Invalid> {
    match command.first() {
        Some(first) if !first.is_empty() => without_nul("the command", command),
        _ => Err(Invalid::new("the command", "is empty")),
    }
}

fn check_terminal(terminal: Option<&api::Terminal>) -> Result<(), Invalid> {
    let largest = terminal.map_or(0, |terminal| terminal.rows.max(terminal.columns));
    within("the terminal's size", largest, 0, u16::MAX.into()).map(drop)
}

pub fn check_mount(mount: &api::Mount) -> Result<(), Invalid> {
    for path in [&mount.source, &mount.target] {
        if !path.starts_with('/') {
            return Err(Invalid::value("mount", path, "is not an absolute path"));
        }
        if path.contains([':', ',']) || path.contains(char::is_control) {
            return Err(Invalid::value("mount", path, "has a colon, a comma or a control character"));
        }
    }
    match mount.target.trim_matches('/') {
        "" => Err(Invalid::new("mount", "cannot replace / in the container; name a directory below it")),
        _ => Ok(()),
    }
}

fn check_program(program: &api::Program) -> Result<(), Invalid> {
    check_command(&program.command)?;
    check_terminal(program.terminal.as_ref())?;
    without_nul("chdir", &program.directory)?;
    within("signal", program.signal.unwrap_or(1), 1, LAST_SIGNAL)?;
    if let Some(directory) = program.directory.as_ref().filter(|path| !path.starts_with('/')) {
        return Err(Invalid::value("chdir", directory, "is not an absolute path"));
    }
    within("umask", program.umask(), 0, 0o777)?;
    for (field, pattern) in
        [("output", &program.output), ("error", &program.error), ("input", &program.input_file)]
    {
        without_nul(field, pattern)?;
        let is_bad = |pattern: &&String| {
            pattern.is_empty() || super::file_name(pattern, &Default::default()).is_none()
        };
        if let Some(pattern) = pattern.as_ref().filter(is_bad) {
            let problem = "is not a path, or has a mark other than %j, %A, %a, %r, %N, %u and %%";
            return Err(Invalid::value(field, pattern, problem));
        }
    }
    if let Some(warning) = &program.warning {
        within("the warning's signal", warning.signal, 1, LAST_SIGNAL)?;
        within("the warning's time", Span::millis(warning.lead_ms), Span(0), limits::MAX_TERM)?;
    }
    within("the number of mounts", program.mounts.len(), 0, limits::MOUNTS)?;
    program.mounts.iter().try_for_each(check_mount)?;
    if program.image.is_none() && !program.mounts.is_empty() {
        return Err(Invalid::new(
            "mount",
            "needs --image; without a container, a job sees all of its node's files",
        ));
    }
    let is_odd = |image: &&String| {
        image.is_empty()
            || image.starts_with('-')
            || image.contains(|c: char| c.is_whitespace() || c.is_control())
    };
    match program.image.as_ref().filter(is_odd) {
        Some(image) => Err(Invalid::value("image", image, "is not the name of an image")),
        None => Ok(()),
    }
}

pub(super) fn check_variables(variables: &[String]) -> Result<(), Invalid> {
    let lacks_name = |variable: &&String| variable.find('=').is_none_or(|at| at == 0);
    match variables.iter().find(lacks_name) {
        Some(variable) => Err(Invalid::value("env", variable, "is not of the form NAME=VALUE")),
        None if variables.iter().any(|it| it.contains('\0')) => {
            Err(Invalid::new("env", "has a NUL character"))
        }
        None => Ok(()),
    }
}

fn dependency_from(dependency: &api::Dependency) -> Result<(Condition, Target), Invalid> {
    let condition = match dependency.condition.as_str() {
        "ok" => Condition::Ok,
        "any" => Condition::Any,
        "notok" => Condition::NotOk,
        "start" => Condition::Started,
        "each" => Condition::SameIndex,
        "singleton" => Condition::Singleton,
        other => {
            let problem = "is unknown; write ok, any, notok, start, each or singleton";
            return Err(Invalid::value("after", other, problem));
        }
    };
    let most = if condition == Condition::Started { limits::MAX_TERM } else { Span(0) };
    within("the delay of a dependency", Span::millis(dependency.delay_ms), Span(0), most)?;
    Ok((condition, Target { id: dependency.id, with_array: dependency.with_array }))
}

fn annotations_from(call: &api::SubmitJobRequest) -> Result<Option<BTreeMap<Name, Text>>, Invalid> {
    within("the number of annotations", call.annotations.len(), 0, limits::ANNOTATIONS)?;
    let bytes = call.annotations.iter().map(|(key, value)| key.len() + value.len()).sum();
    within("the size in bytes of the annotations", bytes, 0, limits::ANNOTATION_BYTES)?;
    let annotations = call.annotations.iter().map(|(key, value)| {
        Ok((Name::parse("an annotation's key", key)?, Text::clip_to(value, limits::ANNOTATION_BYTES)))
    });
    Ok(Some(annotations.collect::<Result<BTreeMap<_, _>, Invalid>>()?).filter(|all| !all.is_empty()))
}

fn check_array(call: &api::SubmitJobRequest) -> Result<(), Invalid> {
    within("the number of jobs in the array", call.array.len(), 0, limits::ARRAY_JOBS)?;
    if !call.array.is_sorted_by(|a, b| a < b) {
        return Err(Invalid::new("array", "must list each index once, in rising order"));
    }
    if let Some(most) = call.array_throttle {
        within("the array's limit after %", most, 1, u32::MAX)?;
    }
    if call.no_wait && (call.hold || call.begin_unix_ms.is_some()) {
        return Err(Invalid::new("no-wait", "cannot go with hold or begin, which wait"));
    }
    match call.no_wait && !(call.array.is_empty() && call.after.is_empty()) {
        true => Err(Invalid::new("no-wait", "cannot go with an array or with dependencies, which wait")),
        false => Ok(()),
    }
}

fn check_dependencies_of_array(jobs: usize, each: usize) -> Result<(), Invalid> {
    let most = limits::SUBMITTED_DEPENDENCIES;
    if jobs * each <= most {
        return Ok(());
    }
    let problem = format!(
        "gives each of {jobs} jobs {each} dependencies, and one submission may have {most} in all; \
         submit one short job with these dependencies, and make the array wait for that"
    );
    Err(Invalid::new("after", problem))
}

pub fn job_from(caller: &Caller, call: &api::SubmitJobRequest) -> Result<JobAsk, Refusal> {
    let (no_program, no_environment) = Default::default();
    let program = call.program.as_ref().unwrap_or(&no_program);
    let environment = call.environment.as_ref().unwrap_or(&no_environment);
    let mut blobs = vec![
        blob("the command and script", program, limits::PROGRAM_BYTES)?,
        blob("the environment", environment, limits::ENVIRONMENT_BYTES)?,
    ];
    if let Some(digest) = &call.snapshot {
        blobs.push(Shared::new(super::SnapshotName::of(&caller.user, digest)?.blob()));
    }
    check_program(program)?;
    check_variables(&environment.variables)?;
    check_array(call)?;
    within("the number of dependencies", call.after.len(), 0, limits::DEPENDENCIES)?;
    check_dependencies_of_array(call.array.len(), call.after.len())?;
    let after = call.after.iter().map(dependency_from).collect::<Result<Vec<_>, _>>()?;

    let mut asked = call.request.clone().unwrap_or_default();
    asked.ttl_ms.get_or_insert(limits::DEFAULT_JOB_TTL.as_millis());
    if asked.gpus == Some(0.0) {
        asked.cpu_milli.get_or_insert(1_000);
    }
    let mut request = request_from(&asked)?;
    request.shape.run_as = Some(access::job_account(caller, call.run_as.as_deref(), call.login.as_deref())?);
    // Everyone sees it, and a command line that was quoted as one word may hold a secret.
    let first_word = program.command[0].split_whitespace().next().unwrap_or_default();
    let base_name = first_word.rsplit('/').next().filter(|name| !name.is_empty() && !name.contains('='));
    request.name = request.name.or(base_name.map(|name| Name::clip_to(name, limits::NAME_BYTES - 3)));

    let on_lost = match api::OnLost::try_from(call.on_lost) {
        Ok(api::OnLost::Unspecified | api::OnLost::Freeze) => OnLost::Freeze,
        Ok(api::OnLost::Requeue) => OnLost::Requeue,
        Ok(api::OnLost::Wait) => OnLost::Wait,
        Ok(api::OnLost::Fence) => OnLost::Fence,
        Err(_) => return Err(Invalid::new("on-lost", "is unknown").into()),
    };
    if call.continuations > 0 && request.time_limit.is_none() {
        return Err(Invalid::new("on-timeout", "needs a time limit; add --time").into());
    }
    if call.no_requeue && (call.continuations > 0 || call.retries() > 0) {
        return Err(Invalid::new("no-requeue", "cannot go with retries or on-timeout requeue").into());
    }
    let delays = call.after.iter().filter(|it| it.delay_ms > 0).map(|it| (it.id, Span::millis(it.delay_ms)));
    let usual_retries = match (request.shape.nodes > 1, call.stall.is_some() && !call.no_requeue) {
        (true, true) => limits::WATCHED_GANG_RETRIES,
        (is_gang, is_watched) => u32::from(is_gang || is_watched),
    };
    let spec = JobSpec {
        stall: call.stall.as_ref().map(recovery::stall_from).transpose()?,
        spares: recovery::spares_from(call, request.shape.nodes)?,
        annotations: annotations_from(call)?,
        runs_once: call.no_requeue.then_some(true),
        warning_lead: program.warning.map(|warning| Span::millis(warning.lead_ms)),
        needs_one_dependency: (call.after_any_one && after.len() > 1).then_some(true),
        start_delays: Some(delays.collect::<BTreeMap<_, _>>()).filter(|delays| !delays.is_empty()),
        notify: super::notify::notify_from(call)?,
        program: blobs[0].id,
        environment: blobs[1].id,
        snapshot: blobs.get(2).map(|blob| blob.id),
        summary: Text::clip_to(&command_line(&program.command), limits::NAME_BYTES),
        first_node_only: program.first_node_only.then_some(true),
        on_lost,
        retries: within("retries", call.retries.unwrap_or(usual_retries), 0, limits::RETRIES)?,
        is_attached: call.attached,
        is_by_admin: access::may_run_as_root(caller),
        throttle: call.array_throttle,
        continuations: Some(within(
            "the number after on-timeout requeue",
            call.continuations,
            0,
            limits::RETRIES,
        )?)
        .filter(|&most| most > 0),
        directory: program.directory.as_deref().map(Text::clip),
    };
    // Without the environment, which differs a little from one shell to the next. The default counts as it
    // did in earlier formats, whose fingerprints the ledger still has.
    let on_lost = if on_lost == OnLost::Freeze { OnLost::Requeue } else { on_lost };
    let compared = JobSpec { environment: spec.program, on_lost, directory: None, ..spec.clone() };
    let asked = (&request, call.no_wait, compared, &call.array, &after);
    let key = key_from(&caller.user, call.request_id.as_deref(), &asked)?;
    Ok(JobAsk {
        ask: Ask { request, wait: !call.no_wait, key },
        spec,
        blobs,
        indexes: call.array.clone(),
        after,
        is_held: call.hold,
        begin_unix_ms: call.begin_unix_ms.map(super::changes::begin_from).transpose()?,
    })
}

pub fn check_errand(errand: &api::Errand) -> Result<(), Invalid> {
    use api::errand::Action;
    match &errand.action {
        Some(Action::Read(read)) => {
            within("wait_ms", read.wait_ms.into(), 0, limits::ERRAND_WAIT.as_millis()).map(drop)
        }
        Some(Action::Write(write)) => {
            within("the size of the input", write.data.len(), 0, limits::ERRAND_BYTES).map(drop)
        }
        Some(Action::Signal(signal)) => within("signal", signal.number, 0, LAST_SIGNAL).map(drop),
        Some(Action::Resize(terminal)) => check_terminal(Some(terminal)),
        Some(Action::Exec(exec)) => {
            within("process", errand.process, 1, u64::MAX)?;
            within("the size in bytes of the command", exec.encoded_len(), 0, limits::PROGRAM_BYTES)?;
            check_command(&exec.command).and(check_terminal(exec.terminal.as_ref()))
        }
        Some(Action::Step(step)) => super::steps::check_step_errand(step),
        None => Err(Invalid::new("errand", "has no action")),
    }
}

pub(super) fn on_lost_to(on_lost: OnLost) -> api::OnLost {
    match on_lost {
        OnLost::Requeue => api::OnLost::Requeue,
        OnLost::Wait => api::OnLost::Wait,
        OnLost::Fence => api::OnLost::Fence,
        OnLost::Freeze => api::OnLost::Freeze,
    }
}

pub fn used_to(used: &Used) -> api::Used {
    api::Used {
        max_memory_mib: used.max_memory.map(|memory| memory.0),
        cpu_seconds: used.cpu_time.map(|time| time.as_millis() as f64 / 1e3),
        max_gpu_memory_mib: used.max_gpu_memory.map(|memory| memory.0),
        mean_gpu_utilization: (used.gpu_measured > Span(0))
            .then(|| used.gpu_busy.0 as f64 / used.gpu_measured.0 as f64),
        gpu_measured_ms: used.gpu_measured.as_millis(),
    }
}

/// A figure that is out of range is brought into it, since an ending must never be refused for one.
pub(super) fn used_from(used: &api::Used) -> Used {
    let gpu_measured = Span::millis(used.gpu_measured_ms).min(limits::MAX_TERM);
    let memory = |mib| Mib(mib).min(limits::NODE_MEMORY);
    Used {
        max_memory: used.max_memory_mib.map(memory),
        cpu_time: used.cpu_seconds.map(|seconds| Span::millis((seconds * 1e3).round() as u64)),
        max_gpu_memory: used.max_gpu_memory_mib.map(memory),
        gpu_measured,
        gpu_busy: Span((gpu_measured.0 as f64 * used.mean_gpu_utilization().clamp(0.0, 1.0)) as u64),
    }
}

pub(super) fn job_to(
    lease: &Lease,
    job: &Job,
    reason: Option<&String>,
    obstacle: Option<&'static str>,
    open: Option<&Charge>,
) -> api::Job {
    let past = job.past.iter().map(|attempt| api::Attempt {
        number: attempt.number,
        token: attempt.token,
        nodes: attempt.nodes.iter().map(ToString::to_string).collect(),
        exit_code: attempt.ending.code.map(Into::into),
        reason: attempt.to_string(),
        is_plain_exit: attempt.cause.is_none()
            && attempt.ending.message.is_none()
            && attempt.ending.code.is_some(),
    });
    let annotations = job.spec.annotations.iter().flatten();
    let last = job.past.last().filter(|_| lease.outcome().is_some() && lease.last_grant().is_some());
    let (reason_code, reason_user) = reasons::reason_of(lease, job, obstacle).unzip();
    api::Job {
        reason_code: reason_code.map(Into::into),
        reason_user: reason_user.flatten().map(ToString::to_string),
        awaits: job.awaits.iter().map(reasons::dependency_to).collect(),
        was_killed: last.is_some_and(|attempt| attempt.ending.killed.is_some()),
        command: Some(job.spec.summary.to_string()),
        run_as: lease.request.shape.run_as.as_deref().unwrap_or_default().into(),
        on_lost: on_lost_to(job.spec.on_lost).into(),
        retries: job.spec.retries,
        retries_used: job.retries_used,
        preemptions: job.preemptions,
        array: job.array.map(|(array, _)| array.first),
        array_index: job.array.map(|(_, index)| index),
        array_size: job.array.map(|(array, _)| array.count),
        past: past.collect(),
        charges: job.charges.iter().flatten().chain(open).map(super::accounts::charge_to).collect(),
        exit_code: last.and_then(|attempt| attempt.ending.code).map(Into::into),
        error_message: reason.filter(|_| lease.outcome().is_some_and(|outcome| !outcome.is_ok())).cloned(),
        checkpointed_unix_ms: job.checkpointed_unix_ms,
        array_throttle: job.throttle().map(|(_, most)| most),
        begin_unix_ms: job.begin_unix_ms.filter(|_| lease.is_queued()),
        earlier_gpu_hours: job.earlier_gpu_time.map(super::policy::hours),
        requeue_until_unix_ms: job.requeue_until_unix_ms,
        is_pulling_image: false,
        annotations: annotations.map(|(key, value)| (key.to_string(), value.to_string())).collect(),
        no_requeue: job.spec.runs_once.is_some(),
        notify: job
            .spec
            .notify
            .iter()
            .flat_map(|notify| &notify.on)
            .map(|event| event.as_str().into())
            .collect(),
        notify_to: job.spec.notify.iter().flat_map(|notify| &notify.to).map(ToString::to_string).collect(),
        continuations: job.spec.continuations.unwrap_or(0),
        continuations_used: job.continuations_used.unwrap_or(0),
        directory: match (job.spec.directory.as_deref(), super::snapshots::copy_of(lease)) {
            (directory, Some(copy)) => {
                Some(format!("{}/{copy}", directory.unwrap_or("~").trim_end_matches('/')))
            }
            (directory, None) => directory.map(Into::into),
        },
        used: job.used.as_deref().map(used_to),
        stall: job.spec.stall.map(recovery::stall_to),
        timeline: None,
        recovery: None,
        gpu_utilization: None,
        gpu_memory_used_mib: None,
    }
}

impl api::OnLost {
    /// `freeze`, `requeue`, `wait` or `fence`.
    pub fn word(self) -> &'static str {
        match self {
            api::OnLost::Unspecified | api::OnLost::Freeze => "freeze",
            api::OnLost::Requeue => "requeue",
            api::OnLost::Wait => "wait",
            api::OnLost::Fence => "fence",
        }
    }
}

impl api::Program {
    /// Sets `script`, or `script_bytes` if the script is not UTF-8.
    pub fn set_script(&mut self, script: Vec<u8>) {
        (self.script, self.script_bytes) = match String::from_utf8(script) {
            Ok(text) => (Some(text), None),
            Err(error) => (Some(TOO_OLD.into()), Some(error.into_bytes())),
        };
    }
}
