//! What people type and the files that they save.

use std::fmt::{Debug, Display};
use std::path::Path;

use gpulease::input::{self, FileError, Source, amounts, parse_nodes, parse_policy, parse_requests};
use gpulease::ledger::Ledger;
use gpulease::model::Invalid;
use gpulease::wire;

use super::check_message;

/// What is read shows as text that reads the same.
pub fn amounts(bytes: &[u8]) -> bool {
    fn reads<T: Display>(text: &str, parse: fn(&str, &str) -> Result<T, Invalid>) -> bool {
        let shown = |text: &str| parse("field", text).map(|value| value.to_string());
        match shown(text) {
            Ok(once) => assert_eq!(shown(&once).as_ref(), Ok(&once), "{text:?}"),
            Err(invalid) => check_message(&invalid.to_string()),
        }
        shown(text).is_ok()
    }
    let text = &String::from_utf8_lossy(bytes);
    if let Err(invalid) = input::simulated_node("sim", text) {
        check_message(&invalid.to_string());
    }
    reads(text, amounts::size)
        | reads(text, amounts::duration)
        | reads(text, amounts::time_limit)
        | reads(text, amounts::cpus)
        | reads(text, amounts::whole)
}

/// An array or a dependency that is read is one that the server takes.
pub fn job_flags(bytes: &[u8]) -> bool {
    let text = &String::from_utf8_lossy(bytes);
    let (array, after) = (input::parse_array(text), input::After::parse(text, "ok"));
    [array.as_ref().err(), after.as_ref().err()]
        .into_iter()
        .flatten()
        .for_each(|it| check_message(&it.to_string()));
    let mut job = wire::api::SubmitJobRequest::new(Default::default(), ["true"]);
    (job.array, job.array_throttle) = array.clone().unwrap_or_default();
    assert!(wire::job_from(&super::samples::admin("admin"), &job).is_ok());
    array.is_ok()
        || after.is_ok_and(|after| {
            after.all.iter().all(|it| input::JobId::parse(&it.job.to_string()) == Ok(it.job))
        })
}

/// What `nvidia-smi` prints, as XML or as its matrix of links, and what the kernel logs of an Xid.
pub fn gpu_report(bytes: &[u8]) -> bool {
    let text = &String::from_utf8_lossy(bytes);
    let parsed = gpulease::device::smi::parse(text, false);
    let mut gpus = parsed.clone().map_or(vec![Default::default()], |found| found.gpus);
    gpulease::device::smi::add_topology(&mut gpus, text);
    assert!(gpus.iter().all(|gpu| gpu.usable_mib() <= gpu.total_mib && gpu.utilization <= Some(1.0)));
    parsed.is_ok() || !gpus[0].links.is_empty() || gpulease::device::xid::parse(text).is_some()
}

/// A list that is read can be imported.
pub fn node_list(bytes: &[u8]) -> bool {
    let Some(nodes) = read(bytes, parse_nodes) else { return false };
    let nodes: Vec<_> = nodes.iter().map(|node| wire::node_from(node).unwrap()).collect();
    assert_eq!(Ledger::default().check_nodes(&nodes), Ok(()));
    true
}

/// A trace that is read has no request that the server calls invalid.
pub fn trace(bytes: &[u8]) -> bool {
    let Some(requests) = read(bytes, parse_requests) else { return false };
    assert!(!requests.is_empty() && requests.iter().all(|request| wire::request_from(request).is_ok()));
    true
}

/// A policy that is read can be applied, shown and applied again unchanged.
pub fn policy(bytes: &[u8]) -> bool {
    let Some(policy) = read(bytes, parse_policy) else { return false };
    let policy = wire::policy_from(&policy).unwrap();
    assert_eq!(wire::policy_from(&wire::policy_to(&policy)), Ok(policy));
    true
}

/// Also checks that a fault names a line of the file, and that saving it again changes nothing.
fn read<T: Debug + PartialEq>(bytes: &[u8], parse: fn(&Source) -> Result<T, FileError>) -> Option<T> {
    let decode = |bytes: &[u8]| input::decode(Path::new("file"), bytes);
    let source = decode(bytes).ok()?;
    let outcome = |source: &Source| parse(source).map_err(|error| (error.line, error.problem));
    let first = outcome(&source);
    if let Err((line, problem)) = &first {
        check_message(problem);
        assert!(
            line.is_none_or(|line| (1..=source.text.split('\n').count() as u64).contains(&line)),
            "{first:?}"
        );
    }
    let for_windows = format!("\u{feff}{}", source.text.replace('\n', "\r\n"));
    let utf16: Vec<_> = for_windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(outcome(&decode(&utf16).unwrap()), first);
    first.ok()
}
