//! What each option of sbatch asks for, or why it cannot be had.

use nix::sys::signal::Signal;

use super::Batch;
use super::lines::Directive;
use crate::input::{amounts, parse_after, parse_array, parse_begin};
use crate::model::{Invalid, Name, Span, host_list, limits};
use crate::wire::is_plain_address;

/// Slurm's default for how long before the time limit a signal comes.
const SIGNAL_LEAD: Span = Span::secs(60);
/// Slurm's value for `--nice` alone.
const USUAL_NICE: u32 = 100;

#[derive(Clone, Copy, PartialEq)]
pub enum Per {
    Job,
    Node,
    Task,
    Cpu,
    Gpu,
}

/// What means something only once all the lines have been read.
#[derive(Default)]
pub struct Amounts {
    pub tasks: Option<(u64, Per)>,
    pub gpus: Option<(u64, Per)>,
    pub cpus: Option<(u64, Per)>,
    pub memory_mib: Option<(u64, Per)>,
    pub signal_lead: Option<Span>,
}

pub enum Fate {
    Honoured,
    /// With what happens instead.
    Not(&'static str),
}

fn number(field: &str, text: &str, least: u32) -> Result<u64, Invalid> {
    amounts::whole_within(least, 1_000_000)(field, text).map(u64::from)
}

/// A bare number is MiB.
fn memory(field: &str, text: &str) -> Result<u64, Invalid> {
    let unit = if text.ends_with(|c: char| c.is_ascii_digit()) { "M" } else { "" };
    Ok(amounts::size(field, &format!("{text}{unit}"))?.0)
}

impl Batch {
    /// `4`, `a100`, `a100:4` or `1g.10gb:1`.
    fn take_gpus(&mut self, field: &str, text: &str, per: Per) -> Result<Fate, Invalid> {
        let (kind, count) = match text.rsplit_once(':') {
            Some(both) => both,
            None if text.contains(char::is_alphabetic) => (text, "1"),
            None => ("", text),
        };
        self.amounts.gpus = Some((number(field, count, 0)?, per));
        let (request, kind) = (&mut self.request, kind.to_lowercase());
        let parts = || kind.split(['_', '-', ' ']);
        request.mig = parts().find(|part| part.contains("g.")).map(Into::into);
        let gigabytes = |part: &str| part.strip_suffix("gb").or(part.strip_suffix('g'))?.parse::<u32>().ok();
        // A site names its types as it likes. Of "nvidia_a100_80gb", a driver's name has only "a100" for sure.
        let is_model = |part: &&str| {
            part.contains(|c: char| c.is_ascii_digit()) && !part.contains("g.") && gigabytes(part).is_none()
        };
        let whole = (!kind.is_empty() && request.mig.is_none()).then_some(kind.as_str());
        request.models = parts().find(is_model).or(whole).into_iter().map(Into::into).collect();
        request.min_gpu_memory_mib =
            parts().find_map(gigabytes).map(|gb| (u64::from(gb) * 1_000_000_000) >> 20);
        Ok(Fate::Honoured)
    }

    fn take_gres(&mut self, field: &str, text: &str) -> Result<Fate, Invalid> {
        let is_gpu = |item: &&str| item.split(':').next().is_some_and(|it| it.eq_ignore_ascii_case("gpu"));
        let items =
            || text.split(',').map(|item| item.trim_start_matches("gres/").trim_start_matches("gres:"));
        let taken = items()
            .find(is_gpu)
            .map(|item| self.take_gpus(field, item.get(4..).unwrap_or("1"), Per::Node))
            .transpose()?;
        Ok(match taken {
            Some(fate) if items().count() == 1 => fate,
            _ => Fate::Not("only one kind of gpu is read; for part of a GPU, give --gpu-memory"),
        })
    }

    /// `[B:|R:]SIGNAL[@SECONDS]`.
    fn take_signal(&mut self, field: &str, text: &str) -> Result<Fate, Invalid> {
        let (flags, rest) = text.split_once(':').unwrap_or(("", text));
        let (name, lead) = rest.split_once('@').map_or((rest, None), |(name, lead)| (name, Some(lead)));
        self.signal = Some(amounts::signal(field, name)?);
        let lead = lead.map(|lead| number(field, lead, 0)).transpose()?;
        self.amounts.signal_lead = Some(lead.map_or(SIGNAL_LEAD, |lead| Span::secs(lead.max(1))));
        self.spares_shell = !flags.contains(['B', 'b']) && self.signal != Some(Signal::SIGTERM);
        Ok(Fate::Honoured)
    }

    fn take_mail_type(&mut self, text: &str) -> Fate {
        let mut fate = Fate::Honoured;
        self.notify.clear();
        for word in text.to_lowercase().split(',') {
            match word.trim() {
                event @ ("begin" | "end" | "fail" | "all") => self.notify.push(event.into()),
                "requeue" => self.notify.push("preempt".into()),
                "time_limit" | "invalid_depend" => self.notify.push("fail".into()),
                "none" => {}
                _ => {
                    fate = Fate::Not(
                        "mail is sent only for BEGIN, END, FAIL, REQUEUE and TIME_LIMIT, and for an array as a whole",
                    )
                }
            }
        }
        fate
    }

    pub(super) fn take(&mut self, Directive { name, value, .. }: &Directive) -> Result<Fate, Invalid> {
        let (field, text, request) = (&*format!("--{name}"), value.as_str(), &mut self.request);
        let is_zero = || text.trim_matches(['0', ':', '-']).is_empty();
        let named = || Name::parse(field, text).map(|name| Some(name.to_string()));
        let path = || {
            if text.is_empty() {
                Err(Invalid::new(field, "needs a path"))
            } else {
                Ok(Some(text.to_string()))
            }
        };
        match name.as_str() {
            "job-name" => request.name = named()?,
            "partition" if text.contains(',') => {
                request.queue = text.split(',').next().map(Into::into);
                return Ok(Fate::Not("a job is in one queue, so it goes to the first"));
            }
            "partition" => request.queue = named()?,
            // Slurm may give the least of a range.
            "nodes" => request.nodes = Some(amounts::whole_within(1, limits::NODES_PER_LEASE)(field, text.split_once('-').map_or(text, |it| it.0))?),
            "nodelist" => {
                self.listed_nodes = Some(host_list::name_or_list(field, text, limits::LISTED_NODES)?.len() as u32).filter(|&nodes| nodes > 1);
                request.node = Some(text.into());
            }
            "exclude" => request.exclude = Some(text.into()),
            "begin" => self.begin_unix_ms = Some(parse_begin(field, text, &jiff::ZonedDateTime::now())?),
            "hold" => self.is_held = true,
            "nice" if text.is_empty() => request.nice = USUAL_NICE,
            "nice" => request.nice = number(field, text, 0)? as u32,
            "ntasks" if matches!(self.amounts.tasks, Some((_, Per::Node))) => drop(number(field, text, 1)?),
            "ntasks" => self.amounts.tasks = Some((number(field, text, 1)?, Per::Job)),
            "ntasks-per-node" | "tasks-per-node" => self.amounts.tasks = Some((number(field, text, 1)?, Per::Node)),
            "gres" => return self.take_gres(field, text),
            "gpus" => return self.take_gpus(field, text, Per::Job),
            "gpus-per-node" => return self.take_gpus(field, text, Per::Node),
            "gpus-per-task" => return self.take_gpus(field, text, Per::Task),
            "cpus-per-task" => self.amounts.cpus = Some((number(field, text, 1)?, Per::Task)),
            "cpus-per-gpu" => self.amounts.cpus = Some((number(field, text, 1)?, Per::Gpu)),
            "mem" if memory(field, text)? == 0 => return Ok(Fate::Not("no memory is set aside, and none is out of bounds")),
            "mem" => self.amounts.memory_mib = Some((memory(field, text)?, Per::Node)),
            "mem-per-cpu" => self.amounts.memory_mib = Some((memory(field, text)?, Per::Cpu)),
            "mem-per-gpu" => self.amounts.memory_mib = Some((memory(field, text)?, Per::Gpu)),
            "time" if !text.is_empty() && (is_zero() || ["infinite", "unlimited"].contains(&&*text.to_lowercase())) => request.time_limit_ms = None,
            "time" => request.time_limit_ms = Some(amounts::time_limit(field, text)?.as_millis()),
            "signal" => return self.take_signal(field, text),
            "array" => self.array = Some(parse_array(text)?),
            // To start without it could spoil the work of both jobs. A flag can replace it.
            "dependency" => self.after = Some(parse_after(text).map_err(|_| Invalid::value(field, text, "cannot be honoured; afterok, afterany and afternotok can, joined by commas; or give --after").to_string())),
            "output" => self.output = path()?,
            "error" => self.error = path()?,
            "open-mode" if text == "append" => {}
            "open-mode" => return Ok(Fate::Not("output is appended, so that a requeued job loses none")),
            "chdir" | "workdir" => self.directory = path()?,
            "export" => {
                let is = |item: &&str, word: &str| item.eq_ignore_ascii_case(word);
                self.is_clean = !text.split(',').any(|item| is(&item, "all"));
                self.variables = text.split(',').filter(|item| !is(item, "all") && !is(item, "none") && !item.is_empty()).map(Into::into).collect();
            }
            "requeue" => self.runs_once = false,
            "no-requeue" => self.runs_once = true,
            "wait" => self.waits = true,
            "kill-on-invalid-dep" if text == "yes" => {}
            "parsable" | "quiet" => {}
            "test-only" | "hetjob" => return Err(Invalid::new(name, "cannot be honoured, and the job would be another without it; remove it")),
            "constraint" => return Ok(Fate::Not("choose GPUs with --model, --min-gpu-memory or --min-capability")),
            "account" => request.project = named()?,
            "mail-type" => return Ok(self.take_mail_type(text)),
            "mail-user" if text.split(',').count() <= limits::RECIPIENTS && text.split(',').all(is_plain_address) => self.notify_to = text.split(',').map(Into::into).collect(),
            "mail-user" => return Ok(Fate::Not("it is not up to four plain addresses, so any mail goes to your own")),
            "qos" | "priority" => return Ok(Fate::Not("give --class or --priority")),
            "exclusive" => return Ok(Fate::Not("others may run on its nodes, unless it asks for all their CPUs")),
            "" => return Ok(Fate::Not("it is not an option; one starts with plain hyphens")),
            _ => return Ok(Fate::Not("there is nothing like it here")),
        }
        Ok(Fate::Honoured)
    }
}
