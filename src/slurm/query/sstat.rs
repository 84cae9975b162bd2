//! `sstat`: the steps that run. Nothing measures a single step, so the fields of its use are empty.

use super::args::{Args, Syntax};
use super::format::report::{Field, Report, blank};
use super::ids::{self, JobName};
use super::steps::{self, Step};
use super::{print, quoted};
use crate::slurm::{Failure, Invocation, Outcome};

pub const SYNTAX: Syntax = Syntax {
    name: "sstat",
    purpose: "Lists the running steps of jobs",
    options: "a/allsteps e/helpformat h/help j/jobs= n/noheader noconvert o/format/fields= p/parsable P/parsable2 v/verbose",
    refused: &[("i/pidformat", "the ids of a step's processes stay on its nodes")],
    variables: &[],
};

#[rustfmt::skip]
pub const FIELDS: &[Field<Step>] = &[
    Field("JobID", -12, Step::id),
    Field("MaxVMSize", 10, blank), Field("MaxVMSizeNode", 14, blank), Field("MaxVMSizeTask", 14, blank),
    Field("AveVMSize", 10, blank), Field("MaxRSS", 10, blank), Field("MaxRSSNode", 10, blank),
    Field("MaxRSSTask", 10, blank), Field("AveRSS", 10, blank), Field("MaxPages", 8, blank),
    Field("MaxPagesNode", 12, blank), Field("MaxPagesTask", 14, blank), Field("AvePages", 10, blank),
    Field("MinCPU", 10, blank), Field("MinCPUNode", 10, blank), Field("MinCPUTask", 10, blank),
    Field("AveCPU", 10, blank),
    Field("NTasks", 8, |step| step.tasks.to_string()),
    Field("AveCPUFreq", 10, blank), Field("ConsumedEnergy", 14, blank), Field("MaxDiskRead", 12, blank),
    Field("AveDiskRead", 12, blank), Field("MaxDiskWrite", 12, blank), Field("AveDiskWrite", 12, blank),
    Field("TRESUsageInAve", 14, blank), Field("TRESUsageInMax", 14, blank), Field("TRESUsageInTot", 14, blank),
    Field("Nodelist", 20, Step::node_list),
];

pub struct Query {
    named: Vec<JobName>,
    lists_all: bool,
    report: Report<Step>,
}

impl Query {
    pub fn parse(args: &Args) -> Result<Query, Failure> {
        let named = JobName::parse_all(args.values("jobs").chain(args.operands.iter().map(String::as_str)))
            .map_err(|text| Failure::new(format!("Bad job/step specified: {}", quoted(text))))?;
        if named.is_empty() {
            return Err(Failure::new("You didn't give me any jobs to stat."));
        }
        let format = Some(args.list("format").join(",")).filter(|given| !given.is_empty());
        let report = Report::parse(FIELDS, format.as_deref().unwrap_or("all"), args)?;
        Ok(Query { named, lists_all: args.has("allsteps"), report })
    }

    pub async fn run(&self, call: &Invocation) -> Outcome {
        let (client, mut rows) = (call.client()?, Vec::new());
        for name in self.named.chunks(1) {
            let jobs = ids::named_jobs(&client, name).await?;
            let mut steps = steps::running(&client, &jobs, name).await?;
            if !self.lists_all && name[0].step.is_none() {
                steps = steps.into_iter().filter(|step| !step.is_batch()).take(1).collect();
            }
            match (jobs.is_empty(), steps.is_empty()) {
                (true, _) => call.note(format!("error: couldn't get steps for job {}", name[0])),
                (_, true) => call.note(format!("error: No steps running for job {}", name[0])),
                _ => rows.extend(steps),
            }
        }
        if !rows.is_empty()
            && self.report.names().any(|name| !["JobID", "NTasks", "Nodelist"].contains(&name))
        {
            call.note("gpulease does not measure single steps; `gpulease show ID` has what a whole job uses");
        }
        print(self.report.lines(&rows))
    }
}
