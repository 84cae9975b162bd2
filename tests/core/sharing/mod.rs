//! How teams share a fleet. Each case runs until the cluster is quiet.
//!
//! A row is `name,submit,duration,gpus,nodes,time,priority,cpus,user,class,model`.

mod calendar;
mod gangs;
mod predictions;
mod properties;
mod queues;
mod victims;

use crate::case::Case;

/// Small jobs would otherwise be ahead of a large one, which then has nothing to keep from them.
const BY_AGE: &str = "favor_short = false\n";

#[track_caller]
fn tells(case: Case, story: &str) {
    assert_eq!(case.story(None), story.split_whitespace().collect::<Vec<_>>().join(" "));
}

/// `count` jobs named `name1`, `name2`, ... with the same cells after the name.
fn many(name: &str, count: usize, rest: &str) -> String {
    (1..=count).map(|n| format!("{name}{n},{rest} ")).collect()
}

/// A queue for each user, named after them, with `settings`.
fn queues(settings: &[(&str, &str)]) -> String {
    settings.iter().map(|(user, rest)| format!("[queues.{user}]\nmembers = ['{user}']\n{rest}\n")).collect()
}
