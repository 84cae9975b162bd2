//! NVIDIA's `dcgmi diag`, as a diagnostic.
//!
//! Its exit code is the same for a faulty GPU as for a driver whose persistence mode is off, and its JSON differs
//! between releases. So its table is read, and only a failed test of the hardware counts.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use tokio::process::Command;

use super::command;
use crate::device::Device;

pub const PROGRAM: &str = "dcgmi";
/// Memory, its bandwidth, PCIe and NVLink, in a few minutes.
const LEVEL: &str = "2";
const LIST_TIMEOUT: Duration = Duration::from_secs(30);
/// The section of the tests of libraries, permissions and settings.
const SOFTWARE_SECTION: &str = "Deployment";

/// The first two cells of each row of a table.
fn rows(output: &str) -> impl Iterator<Item = (&str, &str)> {
    output.lines().filter_map(|line| {
        let mut cells = line.get(1..).filter(|_| line.starts_with(['|', '+']))?.split('|').map(str::trim);
        Some((cells.next()?, cells.next().unwrap_or_default()))
    })
}

/// DCGM's own number for each GPU, by UUID, from `dcgmi discovery --list`. It need not be the driver's index.
fn ids_in(output: &str) -> BTreeMap<&str, u32> {
    let (mut ids, mut id) = (BTreeMap::new(), None);
    for (first, second) in rows(output) {
        id = first.parse().ok().or(id);
        ids.extend(second.strip_prefix("Device UUID:").map(str::trim).zip(id));
    }
    ids
}

/// The GPUs of a result such as "GPU1: Fail", "Fail - GPUs: 0, 1" or "Fail - All".
fn failed_ids(result: &str, all: &[u32]) -> Vec<u32> {
    let listed = result.strip_suffix(": Fail").filter(|entity| entity.starts_with("GPU"));
    match listed.or(result.strip_prefix("Fail - ")) {
        Some("All") => all.into(),
        listed => {
            listed.unwrap_or_default().split(|c: char| !c.is_ascii_digit()).flat_map(str::parse).collect()
        }
    }
}

/// The first test of the hardware that each GPU has failed.
fn failures_in<'a>(output: &'a str, all: &[u32]) -> BTreeMap<u32, &'a str> {
    let (mut failures, mut test, mut is_software) = (BTreeMap::new(), "", false);
    for (name, result) in rows(output) {
        if name.starts_with('-') {
            is_software = name.contains(SOFTWARE_SECTION);
        } else if !name.is_empty() && !["Warning", "Error", "Info"].iter().any(|it| name.starts_with(it)) {
            test = name;
        }
        for id in failed_ids(result, all).into_iter().filter(|_| !is_software) {
            failures.entry(id).or_insert(test);
        }
    }
    failures
}

/// Why each GPU has failed, by UUID. An error is no fault of the GPUs, such as a host engine that does not run.
pub async fn diagnose(
    program: &Path,
    gpus: &[Device],
    timeout: Duration,
) -> Result<Vec<(String, String)>, String> {
    let dcgmi = |arguments: &[&str]| {
        let mut command = Command::new(program);
        command.args(arguments);
        command
    };
    let list = command::output_of(dcgmi(&["discovery", "--list"]), &[], LIST_TIMEOUT).await;
    let list = list.map_err(|failure| format!("dcgmi discovery {}", failure.describe()))?;
    let known = ids_in(&list);
    let id_of =
        |gpu: &Device| known.get(&*gpu.uuid).copied().ok_or(format!("DCGM does not list {}", gpu.uuid));
    let ids = gpus.iter().map(id_of).collect::<Result<Vec<_>, _>>()?;
    let diag = dcgmi(&["diag", "-r", LEVEL, "-i", &crate::agent::list(&ids)]);
    let Err(failure) = command::run(diag, &[], timeout).await else { return Ok(Vec::new()) };
    let failures = failures_in(&failure.output, &ids);
    let why = |id: &u32| match failure.is_timeout {
        // The host engine has just answered, so it is a test that hangs.
        true => Some(format!("dcgmi diag {}", failure.how)),
        false => failures.get(id).map(|test| format!("dcgmi diag failed its {test} test")),
    };
    let blamed: Vec<_> =
        gpus.iter().zip(&ids).filter_map(|(gpu, id)| Some((gpu.uuid.clone(), why(id)?))).collect();
    let unexplained = || {
        format!(
            "dcgmi diag {}, and no test of the hardware failed; run `dcgmi diag -r 1` to see why",
            failure.how
        )
    };
    if blamed.is_empty() { Err(unexplained()) } else { Ok(blamed) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_failed_tests_of_the_hardware_count() {
        let version_3 = "\
|-----  Deployment  --------+------------------------------------------------|
| Persistence Mode          | Fail                                           |
+-----  Integration  -------+------------------------------------------------+
| PCIe                      | Pass - GPU: 0                                  |
|                           | Fail - GPUs: 1, 12                             |
| Warning                   | GPU 1 has a low bandwidth                      |
+-----  Hardware  ----------+------------------------------------------------+
| GPU Memory                | Fail - All                                     |";
        assert_eq!(
            failures_in(version_3, &[0, 1, 12]),
            [(0, "GPU Memory"), (1, "PCIe"), (12, "PCIe")].into()
        );
        let version_4 = "\
|-----  Deployment  --------+------------------------------------------------|
| software                  | Fail                                           |
|                           | GPU0: Fail                                     |
+-----  Hardware  ----------+------------------------------------------------+
| memory                    | Fail                                           |
|                           | GPU0: Pass                                     |
|                           | GPU1: Fail                                     |
| Warning: GPU1             | A memory error was found                       |
|                           | GPU2: Fail                                     |";
        assert_eq!(failures_in(version_4, &[0, 1, 2]), [(1, "memory"), (2, "memory")].into());
    }
}
