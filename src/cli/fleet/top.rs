//! `top`: the fleet, live, in a terminal. Anywhere else it is printed once.

use std::io::{self, Read, Write};
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use unicode_width::UnicodeWidthChar;

use crate::cli::args::Global;
use crate::cli::failure::Outcome;
use crate::cli::jobs::show;
use crate::cli::jobs::terminal::{self, Raw};
use crate::cli::json;
use crate::cli::output::{self, amount, columns, or_blank};
use crate::cli::signals::{self, Signals};
use crate::client::{self, Client};
use crate::model::{Span, Text, count};
use crate::wire::api::{self, Lease, LeaseStatus};

const REFRESH: Duration = Duration::from_secs(1);
const JOBS: u32 = 200;
const BAR: f64 = 50.0;
/// q, Q, Ctrl-C and Ctrl-D.
const QUIT: [u8; 4] = *b"qQ\x03\x04";

struct View {
    overview: api::Overview,
    queues: Vec<api::QueueState>,
    running: Vec<Lease>,
}

/// A line, and the SGR code of its style.
type Line = (&'static str, String);

impl View {
    async fn fetch(client: &Client) -> client::Result<View> {
        let page = Some(api::Page { size: JOBS, ..Default::default() });
        let call = api::ListLeasesRequest { page, status: LeaseStatus::Running.into(), ..Default::default() };
        let (overview, listed, running) =
            tokio::try_join!(client.overview(), client.queues(), client.page_of_leases(call))?;
        let mut queues = listed.queues;
        queues.retain(|queue| queue.running + queue.waiting > 0);
        queues.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(View { overview, queues, running: running.leases })
    }

    fn waiting(&self) -> impl Iterator<Item = &Lease> {
        self.overview.waiters.iter().flat_map(|it| &it.lease)
    }

    fn as_json(&self) -> Value {
        let it = self.overview.totals.unwrap_or_default();
        let leases = self.overview.stopping.iter().chain(&self.running).chain(self.waiting());
        json!({
            "time": json::time(self.overview.unix_ms), "nodes": it.nodes, "gpus": it.gpus, "leased": it.leased,
            "idle": it.idle, "free": it.free, "stranded": it.stranded, "out": it.out, "running": it.running,
            "stopping": it.stopping, "waiting": it.waiting, "waiting_gpus": it.waiting_gpus,
            "paused": it.paused, "kept": it.kept, "reserved": it.reserved, "no_agent": it.no_agent, "leftover": it.leftover,
            "leases": leases.map(json::lease).collect::<Value>(),
        })
    }

    /// At most `height` lines, of which each table gets its part.
    fn lines(&self, height: usize) -> Vec<Line> {
        let it = self.overview.totals.unwrap_or_default();
        let seldom = [
            (it.leftover, "+", "left over by shares"),
            (it.kept, "k", "kept for pending jobs or as spares"),
            (it.reserved, "r", "reserved"),
            (it.no_agent, "a", "without an agent"),
        ];
        let parts = [(it.leased - it.idle, "#"), (it.idle, "-"), (it.stranded, "?"), (it.out, "x")];
        let parts =
            parts.into_iter().chain(seldom.map(|(gpus, mark, _)| (gpus, mark))).chain([(it.free, " ")]);
        let seldom = seldom.into_iter().filter(|(gpus, ..)| *gpus > 0.0);
        let seldom = output::joined(
            seldom.map(|(gpus, mark, words)| format!("{mark} {} {words}", amount(gpus))),
            ", ",
        );
        let (mut bar, mut total) = (String::new(), 0.0);
        for (gpus, mark) in parts {
            total += gpus * BAR / it.gpus.max(1) as f64;
            bar += &mark.repeat((total.round() as usize).saturating_sub(bar.len()));
        }
        let [leased, idle, stranded, out, free, wanted] =
            [it.leased, it.idle, it.stranded, it.out, it.free, it.waiting_gpus].map(amount);
        let mut lines = vec![
            (
                "1",
                format!(
                    "{}  {} on {}",
                    output::when(self.overview.unix_ms),
                    count(it.gpus, "GPU"),
                    count(it.nodes, "node")
                ),
            ),
            ("", format!("[{bar:50}]")),
            (
                "",
                format!(
                    "# {leased} leased, - {idle} of them idle, ? {stranded} stranded, x {out} out of service, {free} free"
                ),
            ),
            (
                "",
                format!(
                    "{} running, {} of them under notice; {} waiting, for {}{}",
                    it.running,
                    it.stopping,
                    it.waiting,
                    count(wanted, "GPU"),
                    or_blank((it.paused > 0).then(|| format!("; {} paused", it.paused)))
                ),
            ),
        ];
        if !seldom.is_empty() {
            lines.insert(3, ("", seldom));
        }
        let mut tables = [self.queue_table(), self.running_table(), self.waiting_table()]
            .into_iter()
            .filter(|it| it.len() > 1)
            .collect::<Vec<_>>();
        while lines.len() + tables.iter().map(|it| it.len() + 1).sum::<usize>() > height
            && let Some(longest) = tables.iter_mut().filter(|it| it.len() > 1).max_by_key(|it| it.len())
        {
            longest.pop();
        }
        for table in tables {
            lines.push(("", String::new()));
            lines.extend(
                table.into_iter().enumerate().map(|(at, line)| (if at == 0 { "7" } else { "" }, line)),
            );
        }
        lines.truncate(height);
        lines
    }

    fn queue_table(&self) -> Vec<String> {
        table(
            ["QUEUE", "GPUS", "BORROWED", "RUNNING", "WAITING"],
            self.queues.iter().map(|it| {
                let name = "  ".repeat(it.path.len().saturating_sub(1)) + &it.name;
                [
                    name,
                    amount(it.gpus),
                    amount(it.borrowed_gpus),
                    it.running.to_string(),
                    it.waiting.to_string(),
                ]
            }),
        )
    }

    fn running_table(&self) -> Vec<String> {
        table(
            ["RUNNING", "NAME", "USER", "TIME", "USE", "ON"],
            self.overview.stopping.iter().chain(&self.running).map(|it| {
                let used = it
                    .job
                    .as_ref()
                    .and_then(|job| job.gpu_utilization)
                    .map(|part| format!("{:.0}%", part * 100.0));
                let place = if it.status() == LeaseStatus::Stopping {
                    format!("stopping: {}", it.reason())
                } else {
                    show::place(it)
                };
                [
                    it.id.to_string(),
                    name(it),
                    it.user.clone(),
                    or_blank(it.run_ms.map(|ms| Span::secs(ms / 1_000))),
                    or_blank(used),
                    place,
                ]
            }),
        )
    }

    fn waiting_table(&self) -> Vec<String> {
        table(
            ["WAITING", "NAME", "USER", "STARTS IN", "WHY"],
            self.waiting().zip(&self.overview.waiters).map(|(it, why)| {
                let start =
                    why.start_unix_ms.map(|ms| Span::secs(ms.saturating_sub(self.overview.unix_ms) / 1_000));
                [it.id.to_string(), name(it), it.user.clone(), or_blank(start), it.reason().into()]
            }),
        )
    }
}

fn name(lease: &Lease) -> String {
    Text::clip_to(lease.request.as_ref().map_or("", |it| it.name()), 24).to_string()
}

fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Vec<String> {
    columns([header.map(Into::into)].into_iter().chain(rows))
}

/// While it lives, the terminal shows its second screen.
struct Screen(#[expect(dead_code, reason = "only its drop matters")] Option<Raw>);

impl Screen {
    fn enter() -> io::Result<Screen> {
        io::stdout().write_all(b"\x1b[?1049h\x1b[?25l")?;
        Ok(Screen(Raw::enter()))
    }

    fn draw(&self, view: &View, problem: Option<&String>) -> io::Result<()> {
        let size =
            terminal::size().filter(|it| it.rows > 0).unwrap_or(api::Terminal { rows: 24, columns: 80 });
        let warning = problem.map(|text| ("1;31", format!("Not current: {}", output::plain(text))));
        let (mut text, height) =
            (String::from("\x1b[H"), size.rows as usize - usize::from(warning.is_some()));
        for (at, (style, line)) in warning.into_iter().chain(view.lines(height)).enumerate() {
            let mut width = 0;
            let shown = line.chars().take_while(|c| {
                width += c.width().unwrap_or(0);
                width < size.columns as usize
            });
            text += &format!(
                "{}\x1b[{style}m{}\x1b[K\x1b[m",
                if at == 0 { "" } else { "\r\n" },
                shown.collect::<String>()
            );
        }
        io::stdout().write_all(format!("{text}\x1b[J").as_bytes())?;
        io::stdout().flush()
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _closed = io::stdout().write_all(b"\x1b[?25h\x1b[?1049l").and_then(|()| io::stdout().flush());
    }
}

pub async fn run(global: &Global) -> Outcome {
    let client = global.client()?;
    let mut view = View::fetch(&client).await?;
    if global.json || terminal::size().is_none() {
        return global.print(view.as_json(), || {
            view.lines(usize::MAX).iter().try_for_each(|(_, line)| output::line(line))
        });
    }
    let (mut stops, mut resizes) =
        (Signals::catch(&signals::STOPPING)?, Signals::catch(&[Signal::SIGWINCH])?);
    let (screen, client) = (Screen::enter()?, client.with_timeout(global.timeout.unwrap_or(3 * REFRESH)));
    let mut quit = tokio::task::spawn_blocking(|| {
        io::stdin().lock().bytes().map_while(Result::ok).any(|key| QUIT.contains(&key))
    });
    let mut problem = None;
    loop {
        screen.draw(&view, problem.as_ref())?;
        tokio::select! {
            _ = &mut quit => return Ok(()),
            _ = stops.next() => return Ok(()),
            _ = resizes.next() => {}
            next = async { tokio::time::sleep(REFRESH).await; View::fetch(&client).await } => match next {
                Ok(next) => (view, problem) = (next, None),
                Err(error) if error.refusal().is_some() => return Err(error.into()),
                Err(error) => problem = Some(error.to_string()),
            },
        }
    }
}
