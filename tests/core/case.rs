//! A small trace, a fleet and a policy, to run through the simulator until the cluster is quiet.

use std::path::Path;

use gpulease::input::{Source, decode, parse_policy, parse_trace, simulated_node};
use gpulease::model::{Node, Outage, Policy, Span, Time, TracedJob};
use gpulease::sim::replay::{self, Baseline, Figures, Run, Setup, TimeLimits, Why};
use gpulease::wire;

/// With a grace of 30 s, and by default a checkpoint every 300 s.
pub struct Case {
    pub jobs: Vec<TracedJob>,
    pub nodes: Vec<Node>,
    pub outages: Vec<Outage>,
    pub policy: Policy,
    pub start_unix_ms: u64,
    pub time_limits: TimeLimits,
    pub checkpoint: Span,
}

pub fn at(seconds: u64) -> Time {
    Time(Span::secs(seconds).0)
}

fn source(text: &str) -> Source {
    decode(Path::new("file"), text.as_bytes()).unwrap()
}

pub fn policy(text: &str) -> Policy {
    wire::policy_from(&parse_policy(&source(text)).unwrap()).unwrap()
}

impl Case {
    /// On nodes of four GPUs and 64 CPUs.
    pub fn new(nodes: usize, rows: &str) -> Case {
        Case::on(&vec!["4xT4"; nodes], rows)
    }

    /// On nodes `n0`, `n1`, ... with 16 CPUs for each GPU. Blank space parts the rows.
    pub fn on(specs: &[&str], rows: &str) -> Case {
        let rows = rows.split_whitespace().collect::<Vec<_>>().join("\n");
        let text = format!("name,submit,duration,gpus,nodes,time,priority,cpus,user,class,model\n{rows}");
        let node = |(n, spec): (usize, &&str)| {
            wire::node_from(&simulated_node(&format!("n{n}"), spec).unwrap()).unwrap()
        };
        Case {
            jobs: parse_trace(&source(&text)).unwrap().jobs,
            nodes: specs.iter().enumerate().map(node).collect(),
            outages: Vec::new(),
            policy: Policy::default(),
            start_unix_ms: 1 << 40,
            time_limits: TimeLimits::Trace,
            checkpoint: Span::secs(300),
        }
    }

    pub fn under(self, text: &str) -> Case {
        Case { policy: policy(text), ..self }
    }

    pub fn starting(self, time: &str) -> Case {
        Case { start_unix_ms: time.parse::<jiff::Timestamp>().unwrap().as_millisecond() as u64, ..self }
    }

    pub fn down(mut self, node: usize, from: u64, until: u64) -> Case {
        self.outages.push(Outage { node, from: at(from), until: at(until) });
        self
    }

    pub fn run_under(&self, policy: &Policy, baseline: Option<Baseline>) -> (Run, Figures) {
        let Case { jobs, nodes, outages, .. } = self;
        let Case { start_unix_ms, time_limits, checkpoint, .. } = *self;
        let setup = Setup { jobs, nodes, outages, checkpoint, start_unix_ms, time_limits };
        // The priorities in these traces are meant to count between users.
        let policy = &Policy { priority_over_others: Some(true), ..policy.clone() };
        let run = replay::run(setup, policy, baseline).unwrap();
        let figures = Figures::of(setup, &run);
        (run, figures)
    }

    pub fn run(&self, baseline: Option<Baseline>) -> (Run, Figures) {
        self.run_under(&self.policy, baseline)
    }

    /// Such as `a 0-100, b 100-150 preempted`, by job.
    pub fn story(&self, baseline: Option<Baseline>) -> String {
        let mut stints = self.run(baseline).0.stints;
        stints.sort_by_key(|stint| stint.job);
        let told = stints.iter().map(|it| {
            let why = if it.why == Why::Completed { "" } else { it.why.as_str() };
            let [start, end] = [it.start, it.end].map(|time| time.0 / at(1).0);
            format!("{} {start}-{end} {why}", self.jobs[it.job].name).trim_end().to_string()
        });
        told.collect::<Vec<_>>().join(", ")
    }
}
