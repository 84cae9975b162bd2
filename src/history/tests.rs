//! The store by itself.

use std::fs;

use super::*;

fn job(unix_ms: u64, user: &str) -> Row {
    let tags =
        [Tag::Job(unix_ms), Tag::Owner(user), Tag::Queue(if unix_ms.is_multiple_of(3) { "a" } else { "b" })];
    Row { kind: Kind::Job, key: (unix_ms, unix_ms), tags: tags.map(Into::into).into(), body: vec![7; 300] }
}

fn open(dir: &Path, snapshot_index: u64) -> History {
    let history = History::new(dir);
    history.open(snapshot_index).unwrap();
    history
}

/// In pages of two.
fn times(history: &History, tags: Vec<Tag>, since_unix_ms: u64, until: u64) -> Vec<u64> {
    let tags = tags.into_iter().map(Into::into).collect();
    let (mut query, mut all) =
        (Query { kind: Kind::Job, tags, since_unix_ms, before: (until, 0), most: 2 }, Vec::new());
    loop {
        let (rows, next) = history.find(&query).unwrap();
        all.extend(rows.iter().map(|row| row.key.0));
        let Some(next) = next else { return all };
        query.before = next;
    }
}

#[test]
fn rows_are_found_by_tags_and_time_and_go_with_their_retention() {
    let scratch = tempfile::tempdir().unwrap();
    let history = open(scratch.path(), 0);
    for _twice in 0..2 {
        history.push((1..=12).map(|at| job(at, if at % 2 == 0 { "ada" } else { "adam" })).collect(), 1);
    }
    assert_eq!(times(&history, vec![], 4, 9), [8, 7, 6, 5, 4]);
    assert_eq!(times(&history, vec![Tag::Owner("ada")], 0, 99), [12, 10, 8, 6, 4, 2]);
    assert_eq!(times(&history, vec![Tag::Owner("ada"), Tag::Queue("a")], 0, 99), [12, 6]);
    assert_eq!(times(&history, vec![], 9, 4), [0; 0]);

    history.prune(Retention { keep: Some(Span::millis(7)), ..Retention::default() }, 12).unwrap();
    assert_eq!(times(&history, vec![Tag::Owner("adam")], 0, 99), [11, 9, 7, 5]);
    keep(&history, 3);
    assert_eq!(times(&history, vec![], 0, 99), [12, 11, 10, 9, 8, 7]);
}

fn keep(history: &History, max_jobs: u32) {
    history.prune(Retention { max_jobs: Some(max_jobs), ..Retention::default() }, 0).unwrap();
}

fn add(history: &History, user: &str, times: std::ops::Range<u64>) {
    history.import(&times.map(|at| job(at, user)).collect::<Vec<_>>()).unwrap();
}

fn kept_of(history: &History, user: &str) -> usize {
    times(history, vec![Tag::Owner(user)], 0, u64::MAX).len()
}

#[test]
fn a_flood_of_jobs_pushes_out_only_its_users_own() {
    let scratch = tempfile::tempdir().unwrap();
    let history = open(scratch.path(), 0);
    add(&history, "ada", 0..9);
    add(&history, "mallory", 100..600);
    keep(&history, 10);
    assert_eq!(kept_of(&history, "ada"), 9);
    assert_eq!(times(&history, vec![Tag::Owner("mallory")], 0, 999), Vec::from_iter((590..600).rev()));

    let large = |at| Row { body: vec![7; 4 * limits::HISTORY_ROW_BYTES], ..job(at, "mallory") };
    history.import(&(600..610).map(large).collect::<Vec<_>>()).unwrap();
    keep(&history, 10);
    assert_eq!((kept_of(&history, "ada"), kept_of(&history, "mallory")), (9, 2));
}

#[test]
fn a_flood_of_audit_entries_pushes_out_only_its_users_own() {
    let scratch = tempfile::tempdir().unwrap();
    let history = open(scratch.path(), 0);
    let entry =
        |at, user| Row { kind: Kind::AuditEntry, tags: vec![Tag::Doer(user).into()], ..job(at, user) };
    add(&history, "mallory", 0..3);
    history.import(&[entry(0, "admin")]).unwrap();
    history.import(&(1..50).map(|at| entry(at, "mallory")).collect::<Vec<_>>()).unwrap();
    assert!(!history.with(|store| store.prune(Kind::AuditEntry, 0, 2)).unwrap());
    let all = Query { kind: Kind::AuditEntry, tags: vec![], since_unix_ms: 0, before: (99, 0), most: 99 };
    assert_eq!(
        history.find(&all).unwrap().0,
        [entry(49, "mallory"), entry(48, "mallory"), entry(0, "admin")]
    );
    assert_eq!(kept_of(&history, "mallory"), 3);
}

#[test]
fn when_many_users_flood_those_with_the_most_give_way() {
    let scratch = tempfile::tempdir().unwrap();
    let history = open(scratch.path(), 0);
    add(&history, "ada", 0..4);
    (1..=6).for_each(|n| add(&history, &format!("flood{n}"), n * 100..n * 100 + 50));
    keep(&history, 10);
    assert_eq!(
        (kept_of(&history, "ada"), kept_of(&history, "flood1"), kept_of(&history, "flood6")),
        (4, 6, 6)
    );
    assert_eq!(history.count(Kind::Job).unwrap(), 10 * limits::FULL_HISTORIES);
}

/// Adds rows as the versions did that had no weights.
fn add_as_an_older_version(dir: &Path, user: &str, times: std::ops::Range<u64>) {
    use redb::TableDefinition as Table;
    let database = redb::Database::create(dir.join("history")).unwrap();
    let change = database.begin_write().unwrap();
    for row in times.map(|at| job(at, user)) {
        let mut jobs = change.open_table(Table::<Key, &[u8]>::new("jobs")).unwrap();
        jobs.insert(row.key, row.to_bytes().as_slice()).unwrap();
        let mut tags = change.open_table(Table::<(&str, u64, u64), ()>::new("tags")).unwrap();
        for tag in &row.tags {
            tags.insert((tag.as_str(), row.key.0, row.key.1), ()).unwrap();
        }
    }
    change.open_table(Table::<&str, u64>::new("notes")).unwrap().insert("format", 1).unwrap();
    change.commit().unwrap();
}

#[test]
fn rows_that_an_older_version_stored_count_for_their_users() {
    let scratch = tempfile::tempdir().unwrap();
    add_as_an_older_version(scratch.path(), "ada", 0..3);
    // The second time, the older version has been put back after this one.
    for first in [100, 200] {
        add_as_an_older_version(scratch.path(), "mallory", first..first + 20);
        let history = open(scratch.path(), 0);
        keep(&history, 5);
        assert_eq!((kept_of(&history, "ada"), kept_of(&history, "mallory")), (3, 5));
    }
}

#[test]
fn skipped_entries_and_a_lost_or_damaged_file_leave_a_gap() {
    let (scratch, day) = (tempfile::tempdir().unwrap(), CLOCK_MARGIN.as_millis());
    let history = open(scratch.path(), 0);
    history.push(vec![job(3 * day, "ada")], 5);
    history.push(Vec::new(), 9);
    history.checkpoint().unwrap();
    drop(history);
    let history = open(scratch.path(), 9);
    assert_eq!(history.gap().unwrap(), None);

    history.skip_to(20).unwrap();
    let first = history.gap().unwrap().unwrap();
    history.push(vec![job(9 * day, "ada")], 21);
    history.skip_to(30).unwrap();
    history.close_gap(first).unwrap();
    assert_eq!(history.gap().unwrap(), Some(Gap { index: 30, since_unix_ms: 2 * day }));
    drop(history);

    fs::write(scratch.path().join("history"), vec![b'x'; 100_000]).unwrap();
    assert_eq!(open(scratch.path(), 30).gap().unwrap(), Some(Gap { index: 30, since_unix_ms: 0 }));
    assert!(scratch.path().join("history.damaged").exists());
}

#[test]
fn the_file_stops_growing_once_the_retention_is_reached() {
    let scratch = tempfile::tempdir().unwrap();
    let (history, mut sizes) = (open(scratch.path(), 0), Vec::new());
    for round in 0..60 {
        history.import(&(0..250).map(|at| job(round * 250 + at, "ada")).collect::<Vec<_>>()).unwrap();
        history.prune(Retention { max_jobs: Some(1_000), ..Retention::default() }, 0).unwrap();
        sizes.push(fs::metadata(scratch.path().join("history")).unwrap().len());
    }
    assert_eq!(history.count(Kind::Job).unwrap(), 1_000);
    assert!(sizes[20..].iter().max() <= sizes[..20].iter().max(), "{sizes:?}");
}

/// Records that `user` has held a GPU for `span`, up to `unix_ms`.
fn record_use(history: &History, user: &str, unix_ms: u64, span: Span) {
    let record = crate::model::UsageRecord {
        user: user.into(),
        queues: Vec::new(),
        project: None,
        class: None,
        model: None,
        gpus: crate::model::Ppm::WHOLE,
        began_unix_ms: unix_ms - span.as_millis(),
        span,
        is_credit: false,
    };
    let (mut ledger, index) = (crate::ledger::Ledger::default(), history.pushed() + 1);
    ledger.begin_batch(Span(0), unix_ms);
    let effects = crate::ledger::Effects { usage: vec![record], ..Default::default() };
    history.push(rows_of(&ledger, &effects, index), index);
}

fn spans_in(history: &History, range: (u64, u64), index: u64) -> (Vec<Span>, Vec<Missing>) {
    let mut spans = Vec::new();
    let missing = history.each_usage_record(range, (0, index), |record| spans.push(record.span)).unwrap();
    (spans, missing)
}

#[test]
fn an_attempt_that_ended_weeks_after_a_range_is_found_unless_the_ledger_still_has_it() {
    let (scratch, day) = (tempfile::tempdir().unwrap(), CLOCK_MARGIN.as_millis());
    let history = open(scratch.path(), 0);
    record_use(&history, "ada", 50 * day, Span::secs(1));
    record_use(&history, "ada", 60 * day, Span::millis(55 * day));
    assert_eq!(spans_in(&history, (10 * day, 11 * day), 2), (vec![Span::millis(55 * day)], vec![]));
    assert_eq!(spans_in(&history, (10 * day, 11 * day), 1), (vec![], vec![]));
}

#[test]
fn a_flood_of_brief_leases_erases_no_real_use_and_what_it_pushes_out_is_noted() {
    let scratch = tempfile::tempdir().unwrap();
    let (history, hour, second) = (open(scratch.path(), 0), Span::secs(3_600), Span::secs(1));
    record_use(&history, "mallory", hour.as_millis(), hour);
    for unix_ms in 5_000_000..5_000_010 {
        record_use(&history, "mallory", unix_ms, second);
        history.flush().unwrap();
        history.with(|store| store.prune(Kind::Usage, 0, 2)).unwrap();
    }
    let missing =
        Missing { since_unix_ms: 0, until_unix_ms: 5_000_007, cause: Loss::OverLimit("mallory".into()) };
    assert_eq!(spans_in(&history, (0, u64::MAX), 99), (vec![second, second, hour], vec![missing]));
    assert_eq!(spans_in(&history, (5_000_008, u64::MAX), 99).1, []);
}
