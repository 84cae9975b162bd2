//! Modules depend on each other in one direction, and the core stays pure.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

const CORE: [&str; 4] = ["model", "ledger", "schedule", "leader"];

/// What each module may use. A new module needs a line here.
const ALLOWED: &[(&str, &[&str])] = &[
    ("model", &[]),
    ("calendar", &["model"]),
    ("ledger", &["model"]),
    ("schedule", &["model", "calendar", "ledger"]),
    ("leader", &["model", "ledger", "schedule"]),
    ("sim", &["model", "ledger", "schedule", "leader"]),
    ("wire", &["model", "calendar"]),
    ("input", &["model", "calendar", "wire"]),
    ("config", &["model", "wire", "input"]),
    ("history", &["model", "ledger", "schedule", "wire", "config"]),
    ("metrics", &["model", "ledger", "wire"]),
    ("raft", &["model", "ledger", "config", "wire", "history", "metrics"]),
    ("backup", &["model", "ledger", "config", "history", "raft"]),
    (
        "server",
        &[
            "model", "calendar", "ledger", "schedule", "leader", "wire", "input", "config", "history",
            "metrics", "raft", "backup",
        ],
    ),
    ("client", &["model", "wire", "config", "input"]),
    ("bench", &["model", "wire", "input", "config", "client"]),
    ("device", &["model", "input", "config"]),
    ("shim", &["model", "config", "client", "device"]),
    ("agent", &["model", "wire", "input", "config", "client", "device", "shim"]),
    ("local", &["model", "wire", "input", "config", "raft", "client", "agent"]),
];
const MAY_USE_ANYTHING: [&str; 3] = ["cli", "main", "lib"];

/// I/O, clocks, async, and whatever could differ between replicas.
const IMPURE: &[&str] = &[
    "fs",
    "io",
    "net",
    "env",
    "process",
    "thread",
    "println",
    "eprintln",
    "tracing",
    "Instant",
    "SystemTime",
    "jiff",
    "async",
    "tokio",
    "tonic",
    "openraft",
    "sled",
    "HashMap",
    "HashSet",
    "RandomState",
    "rand",
    "ring",
    "f32",
    "f64",
];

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
    let impure = tokens(source).into_iter().filter(|word| CORE.contains(&module) && IMPURE.contains(word));
    forbidden.chain(impure.map(Into::into)).map(|name| format!("{} uses {name}", path.display())).collect()
}

#[test]
fn modules_import_in_one_direction() {
    let src = root().join("src");
    let of_file =
        |file: &PathBuf| faults(file.strip_prefix(&src).unwrap(), &fs::read_to_string(file).unwrap());
    assert_eq!(rust_files(&src).iter().flat_map(of_file).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn the_rule_sees_each_way_to_break_it() {
    let cases = [
        ("ledger/a.rs", "use crate::schedule::Planner;", "ledger/a.rs uses schedule"),
        ("ledger/a.rs", "use crate::{model::{A, B},\n leader};", "ledger/a.rs uses leader"),
        ("model/mod.rs", "fn f() { super::wire::term() }", "model/mod.rs uses wire"),
        ("wire/a.rs", "use super::super::raft;", "wire/a.rs uses raft"),
        ("leader/a.rs", "let a: HashMap<u8, u8>;", "leader/a.rs uses HashMap"),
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
