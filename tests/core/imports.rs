//! Modules depend on each other in one direction, and folders stay small. Clippy keeps the core pure.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

const CORE: [&str; 5] = ["model", "access", "ledger", "schedule", "leader"];

/// What each module may use. A new module needs a line here.
const ALLOWED: &[(&str, &[&str])] = &[
    ("model", &[]),
    ("grpc", &["model"]),
    ("calendar", &["model"]),
    ("ledger", &["model"]),
    ("access", &["model", "ledger"]),
    ("schedule", &["model", "calendar", "ledger"]),
    ("leader", &CORE),
    ("sim", &CORE),
    ("wire", &["model", "access", "calendar"]),
    ("input", &["model", "calendar", "wire"]),
    ("config", &["model", "wire", "input"]),
    ("history", &["model", "ledger", "schedule", "wire", "config"]),
    ("metrics", &["model", "ledger", "wire"]),
    ("raft", &["model", "ledger", "config", "wire", "history", "metrics"]),
    ("backup", &["model", "ledger", "config", "history", "raft"]),
    (
        "server",
        &[
            "model", "access", "calendar", "ledger", "schedule", "leader", "wire", "input", "config",
            "history", "metrics", "raft", "backup", "process",
        ],
    ),
    ("client", &["model", "wire", "config", "input"]),
    ("bench", &["model", "wire", "input", "config", "client"]),
    ("process", &["model", "wire", "client"]),
    ("device", &["model", "input", "config", "process"]),
    ("launch", &["model", "wire", "config", "client", "process"]),
    ("shim", &["model", "wire", "input", "config", "client", "device", "process"]),
    ("agent", &["model", "wire", "input", "config", "client", "device", "shim", "process"]),
    ("local", &["model", "wire", "input", "config", "raft", "client", "agent"]),
    ("slurm", &["launch", "model", "wire", "input", "config", "client", "process", "shim"]),
];
const MAY_USE_ANYTHING: [&str; 3] = ["cli", "main", "lib"];

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn rust_files(path: &Path) -> Vec<PathBuf> {
    match path.is_dir() {
        true => fs::read_dir(path).unwrap().flat_map(|entry| rust_files(&entry.unwrap().path())).collect(),
        false => {
            path.extension().filter(|extension| *extension == "rs").map(|_| path.into()).into_iter().collect()
        }
    }
}

/// Words and single marks, without comments.
fn tokens(source: &str) -> Vec<&str> {
    let is_mark = |c: char| !c.is_alphanumeric() && c != '_';
    let code = source.lines().filter(|line| !line.trim_start().starts_with("//"));
    let pieces = code.flat_map(|line| line.split_inclusive(is_mark));
    let split =
        pieces.flat_map(|piece| <[_; 2]>::from(piece.split_at(piece.trim_end_matches(is_mark).len())));
    split.filter(|token| !token.trim().is_empty()).collect()
}

/// The names that follow `prefix`, such as `a` and `b` in `crate::{a::x, b}`.
fn names_after(prefix: &str, source: &str) -> BTreeSet<String> {
    let (prefix, source) = (tokens(prefix), tokens(source));
    let starts = (0..source.len()).filter(|&at| source[at..].starts_with(&prefix));
    let mut names = BTreeSet::new();
    for rest in starts.map(|at| &source[at + prefix.len()..]) {
        let (mut depth, mut is_first) = (0, true);
        for &token in rest {
            if is_first && token != "{" && token != "}" {
                names.insert(token.to_string());
            }
            depth += i32::from(token == "{") - i32::from(token == "}");
            is_first = depth == 1 && (token == "{" || token == ",");
            if depth == 0 {
                break;
            }
        }
    }
    names
}

/// What a file at `path` under `src` breaks.
fn faults(path: &Path, source: &str) -> Vec<String> {
    let module = Path::new(path.iter().next().unwrap()).file_stem().unwrap().to_str().unwrap();
    if MAY_USE_ANYTHING.contains(&module) {
        return Vec::new();
    }
    let Some((_, allowed)) = ALLOWED.iter().find(|(name, _)| *name == module) else {
        return vec![format!("{module} is an unknown module")];
    };
    let is_module = |name: &str| ALLOWED.iter().any(|(known, _)| *known == name) || name == "cli";
    let depth = path.iter().count() - usize::from(path.ends_with("mod.rs"));
    let by_super = names_after(&"super::".repeat(depth), source).into_iter().filter(|name| is_module(name));
    let used = names_after("crate::", source).into_iter().chain(by_super);
    let forbidden = used.filter(|name| name != module && !allowed.contains(&name.as_str()));
    // Inside the scheduler, the planner uses the rules, and no rule uses the planner.
    let is_rule =
        module == "schedule" && !path.starts_with("schedule/planner") && !path.ends_with("schedule/mod.rs");
    let upward = tokens(source).into_iter().filter(|word| is_rule && ["planner", "Planner"].contains(word));
    forbidden.chain(upward.map(Into::into)).map(|name| format!("{} uses {name}", path.display())).collect()
}

#[test]
fn modules_import_in_one_direction() {
    for src in ["src", "core/src"].map(|dir| root().join(dir)) {
        let of_file =
            |file: &PathBuf| faults(file.strip_prefix(&src).unwrap(), &fs::read_to_string(file).unwrap());
        assert_eq!(rust_files(&src).iter().flat_map(of_file).collect::<Vec<_>>(), [""; 0]);
    }
}

#[test]
fn no_folder_of_source_has_over_twenty_files() {
    let files = ["src", "core/src"].map(|dir| rust_files(&root().join(dir))).concat();
    for folder in files.iter().map(|file| file.parent()).collect::<BTreeSet<_>>() {
        assert!(files.iter().filter(|file| file.parent() == folder).count() <= 20, "{folder:?}");
    }
}

#[test]
fn the_rule_sees_each_way_to_break_it() {
    let cases = [
        ("ledger/a.rs", "use crate::schedule::Planner;", "ledger/a.rs uses schedule"),
        ("ledger/a.rs", "use crate::{model::{A, B},\n leader};", "ledger/a.rs uses leader"),
        ("model/mod.rs", "fn f() { super::wire::term() }", "model/mod.rs uses wire"),
        ("wire/a.rs", "use super::super::raft;", "wire/a.rs uses raft"),
        ("schedule/place/a.rs", "impl Planner {}", "schedule/place/a.rs uses Planner"),
        ("extras.rs", "", "extras is an unknown module"),
    ];
    for (path, source, expected) in cases {
        assert_eq!(faults(Path::new(path), source), [expected]);
    }
}

#[test]
fn the_simulations_checkers_share_no_code_with_what_they_check() {
    let files = rust_files(&root().join("simulation/src/check"));
    assert!(!files.is_empty());
    for file in files {
        let source = fs::read_to_string(&file).unwrap();
        let used = [names_after("gpulease::", &source), names_after("crate::", &source)];
        assert!(used.iter().all(BTreeSet::is_empty), "{} uses {used:?}", file.display());
    }
}

#[test]
fn the_chaos_tests_see_only_the_public_api_and_checkers_see_nothing() {
    let hidden = ["model", "ledger", "schedule", "leader", "wire", "input", "raft", "server", "cli", "*"];
    for file in rust_files(&root().join("chaos")) {
        let used = names_after("gpulease::", &fs::read_to_string(&file).unwrap());
        let is_checker = file.to_string_lossy().contains("chaos/src/check");
        let forbidden: Vec<_> =
            used.iter().filter(|name| is_checker || hidden.contains(&name.as_str())).collect();
        assert!(forbidden.is_empty(), "{} uses {forbidden:?} of gpulease", file.display());
    }
}
