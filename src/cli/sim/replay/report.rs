//! `--report`: one page that runs no script and fetches nothing.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::plot::{self, Axis, escape};
use super::tables::{self, Group, length};
use super::{Comparison, Replay};
use crate::model::{Span, Time, count};
use crate::sim::replay::{Fate, Setup, Waits};

const STYLE: &str = include_str!("report.css");
/// The points of a line.
const POINTS: usize = 280;
/// Only the queues or users with the most jobs are plotted.
const PLOTTED_GROUPS: usize = 10;

pub fn page(title: &str, comparison: &Comparison<'_>) -> String {
    let (title, setup) = (escape(title), comparison.setup);
    let users: BTreeSet<_> = setup.jobs.iter().map(|job| &job.user).collect();
    let about = format!(
        "{} of {} on {} with {}. A job saves its work every {}.",
        count(setup.jobs.len(), "job"),
        count(users.len(), "user"),
        count(setup.nodes.len(), "node"),
        count(comparison.gpus(), "GPU"),
        setup.checkpoint
    );
    let notes: String =
        comparison.notes().iter().map(|note| format!("<li>{}</li>\n", escape(note))).collect();
    let keys = comparison.replays.iter().enumerate();
    let legend: String =
        keys.map(|(at, it)| format!("<span class=\"run{at}\">{}</span>", escape(&it.name))).collect();
    let section = |heading: &str, meaning: &str, body: String| {
        format!(
            "<section>\n<h2>{heading}</h2>\n<p>{meaning}</p>\n<p class=\"legend\">{legend}</p>\n{body}</section>\n"
        )
    };
    let (sizes, queues) = (tables::by_size(comparison), tables::by_name(comparison, |it| &it.waits_by_queue));
    let users = tables::by_name(comparison, |it| &it.waits_by_user);
    let [in_use, waiting] = over_time(comparison);
    let sections = [
        section(
            "Waits",
            "The part of the jobs that waited no longer than each time. Higher is better.",
            wait_curves(comparison),
        ),
        section("Waits by size", "By the GPUs of the whole job.", waits(comparison, "GPUs", sizes)),
        section(
            "Waits by queue",
            "By the queue that each job counted in.",
            waits(comparison, "Queue", queues),
        ),
        section("Waits by user", "By the owner of each job.", waits(comparison, "User", users)),
        section("GPUs in use", "From the start of the trace; each point is a mean.", in_use),
        section("Jobs waiting", "From the start of the trace; each point is a mean.", waiting),
    ];
    format!(
        "<!doctype html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>Replay of {title}</title>\n<style>\n{STYLE}</style>\n</head>\n<body>\n\
         <h1>Replay of {title}</h1>\n<p>{about}</p>\n{}<ul>\n{notes}</ul>\n{}</body>\n</html>\n",
        table(&tables::summary(comparison)),
        sections.concat()
    )
}

fn table(rows: &[Vec<String>]) -> String {
    let row = |(at, cells): (usize, &Vec<String>)| {
        let tag = if at == 0 { "th" } else { "td" };
        let cell =
            |text: &String| format!("<{tag}>{}</{tag}>", escape(if text.is_empty() { "-" } else { text }));
        format!("<tr>{}</tr>\n", cells.iter().map(cell).collect::<String>())
    };
    format!(
        "<div class=\"table\"><table>\n{}</table></div>\n",
        rows.iter().enumerate().map(row).collect::<String>()
    )
}

/// On a logarithmic scale that starts at no wait at all.
fn wait_curves(comparison: &Comparison<'_>) -> String {
    let all = || comparison.replays.iter().map(|replay| &replay.figures.waits);
    let end = (1.2 * all().filter_map(Waits::max).fold(60.0, f64::max)).ln_1p();
    let marks = [0, 10, 60, 600, 3_600, 21_600, 86_400, 604_800, 2_592_000, 31_536_000];
    let ticks = marks.map(|seconds| ((seconds as f64).ln_1p(), Span::secs(seconds).to_string()));
    let x = Axis { end, ticks: ticks.into_iter().filter(|(at, _)| *at <= end).collect() };
    let curve = |waits: &Waits| {
        let at = (0..=POINTS).map(|step| end * step as f64 / POINTS as f64);
        at.filter_map(|at| Some((at, 100.0 * waits.part_within(at.exp_m1())?))).collect()
    };
    plot::lines(
        "Distribution of waits",
        [&x, &Axis::up_to(100.0, 1.0, "%")],
        &all().map(curve).collect::<Vec<_>>(),
        None,
    )
}

fn waits(comparison: &Comparison<'_>, by: &str, mut groups: Vec<Group<'_>>) -> String {
    let (figures, all) = (table(&tables::waits(comparison, by, &groups)), groups.len());
    let mut which = String::new();
    if all > PLOTTED_GROUPS {
        groups.sort_by_key(|(_, waits)| Reverse(waits.iter().flatten().map(|it| it.count()).max()));
        groups.truncate(PLOTTED_GROUPS);
        which = format!(", for the {PLOTTED_GROUPS} of {all} with the most jobs");
    }
    let figure = |title: &str, value: fn(&Waits) -> Option<f64>| {
        let values =
            |(label, waits): &Group<'_>| (label.clone(), waits.iter().map(|it| it.and_then(value)).collect());
        let bars = plot::bars(title, &groups.iter().map(values).collect::<Vec<_>>(), length);
        format!("<figure><figcaption>{title}{which}</figcaption>\n{bars}</figure>\n")
    };
    format!(
        "<div class=\"pair\">\n{}{}</div>\n<details><summary>The figures</summary>\n{figures}</details>\n",
        figure("Mean wait", Waits::mean),
        figure("Longest wait", Waits::max)
    )
}

/// An amount that was there from one time until another.
type Stretch = (Time, Time, f64);

fn in_use(_: Setup<'_>, replay: &Replay) -> Vec<Stretch> {
    replay.run.stints.iter().map(|stint| (stint.start, stint.end, stint.gpus.0 as f64 / 1e6)).collect()
}

fn waiting(setup: Setup<'_>, replay: &Replay) -> Vec<Stretch> {
    let mut queued: Vec<_> = setup.jobs.iter().map(|job| job.submit).collect();
    let stints = replay.run.stints.iter();
    let mut waits: Vec<_> =
        stints.map(|it| (std::mem::replace(&mut queued[it.job], it.end), it.start, 1.0)).collect();
    let stuck = queued.iter().zip(&replay.run.jobs).filter(|(_, record)| record.fate == Fate::Stuck);
    waits.extend(stuck.map(|(since, _)| (*since, replay.run.end, 1.0)));
    waits
}

/// The mean of the sum of `stretches` in each of [`POINTS`] equal parts of `seconds`.
fn means(stretches: &[Stretch], seconds: f64) -> Vec<(f64, f64)> {
    let width = seconds / POINTS as f64;
    let mut points: Vec<_> = (0..POINTS).map(|at| ((at as f64 + 0.5) * width, 0.0)).collect();
    for &(from, until, amount) in stretches {
        let [from, until] = [from, until].map(|time| time.0 as f64 / 1e6 / width);
        for (at, point) in points.iter_mut().enumerate().take(until.ceil() as usize).skip(from as usize) {
            point.1 += amount * (until.min(at as f64 + 1.0) - from.max(at as f64));
        }
    }
    points
}

fn over_time(comparison: &Comparison<'_>) -> [String; 2] {
    let end = comparison.replays.iter().map(|replay| replay.run.end).max().unwrap_or_default();
    let (x, fleet) = (Axis::time(end.0 as f64 / 1e6), comparison.gpus() as f64);
    let plot = |title, stretches: fn(Setup<'_>, &Replay) -> Vec<Stretch>, level: Option<(f64, &str)>| {
        let replays = comparison.replays.iter();
        let runs: Vec<_> = replays.map(|replay| means(&stretches(comparison.setup, replay), x.end)).collect();
        let most = runs.iter().flatten().fold(level.map_or(0.0, |it| it.0), |most, point| point.1.max(most));
        plot::lines(title, [&x, &Axis::up_to(1.1 * most, 1.0, "")], &runs, level)
    };
    [plot("GPUs in use", in_use, Some((fleet, "the whole fleet"))), plot("Jobs waiting", waiting, None)]
}
