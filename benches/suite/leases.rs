//! Lease cycles, beside etcd and beside bare Raft writes.

use std::time::Duration;

use gpulease::bench::Figures;

use crate::bare::Bare;
use crate::cluster::Cluster;
use crate::etcd::{self, Etcd, Work};
use crate::spread::Spread;
use crate::{Args, Result, plot, process};

/// As many as `gpulease bench` opens.
const SHARED: u32 = 8;

#[derive(Default)]
struct Rounds(Vec<Figures>);

impl Rounds {
    fn each(&self, figure: impl Fn(&Figures) -> f64) -> Vec<f64> {
        self.0.iter().map(figure).collect()
    }

    fn rates(&self) -> Vec<f64> {
        self.each(|it| it.cycles_per_second)
    }

    fn print(&self, load: &str, what: &str) {
        let [p50, p99] =
            [self.each(|it| it.p50_ms), self.each(|it| it.p99_ms)].map(|it| Spread::of(&it).median);
        println!("| {load} | {what} | {} | {p50:.2} | {p99:.2} |", Spread::of(&self.rates()));
    }
}

pub async fn run(args: &Args) -> Result<()> {
    let Some(version) = etcd::version() else { return Ok(()) };
    let (ours, etcd, bare) = (Cluster::for_leases(64).await?, Etcd::start("").await?, Bare::start().await?);
    let (duration, mut notes, mut bars) = (Duration::from_secs(args.seconds), Vec::new(), Vec::new());
    println!(
        "{version}\n\n| Clients, connections | Cycle | A second | p50 ms | p99 ms |\n|---|---|---|---|---|"
    );
    for (clients, connections) in [(1, 1), (64, SHARED), (512, SHARED), (64, 64), (512, 512)] {
        let ([mut cycles, mut leases, mut swaps, mut writes], mut acquires) =
            <([Rounds; 4], Vec<f64>)>::default();
        // In turns, so that a noisy moment does not fall on one side alone.
        for _ in 0..args.rounds {
            let flags =
                format!("--clients {clients} --connections {connections} --duration {}", args.seconds);
            let figures = ours.json(&format!("bench {flags}")).await?;
            acquires.extend(figures["acquire_p50_ms"].as_f64());
            cycles.0.push(serde_json::from_value(figures)?);
            leases.0.push(etcd.bench(Work::Lease, clients, connections, duration).await?);
            if connections <= SHARED {
                swaps.0.push(etcd.bench(Work::CompareAndSwap, clients, connections, duration).await?);
                writes.0.push(bare.bench(clients, duration).await?);
            }
        }
        let load = format!("{clients}, {connections}");
        cycles.print(&load, "gpulease: acquire, release");
        leases.print(&load, "etcd: grant, transaction, revoke");
        if connections <= SHARED {
            swaps.print(&load, "etcd: one compare-and-swap");
            writes.print(&load, "one bare Raft write");
        }
        let ratio = Spread::ratio(&cycles.rates(), &leases.rates());
        notes.push(format!("gpulease's cycles over etcd's, at {load}: {ratio:.1}"));
        if clients == 1 {
            let (own, over) = (Spread::of(&acquires), Spread::ratio(&acquires, &swaps.each(|it| it.p50_ms)));
            notes
                .push(format!("One client's acquire: p50 {own:.2} ms; over a compare-and-swap's: {over:.2}"));
        }
        let load = if clients == 1 {
            "1 client".into()
        } else {
            format!("{clients} clients, {connections} connections")
        };
        bars.push((format!("gpulease, {load}"), Spread::of(&cycles.rates())));
        bars.push((format!("etcd, {load}"), Spread::of(&leases.rates())));
    }
    println!("\n{}", notes.join("\n"));
    let peaks = (ours.peak_mib()?, process::peak_mib(etcd.pids()?)?);
    println!("Peak resident MiB of the largest member: gpulease {:.0}, etcd {:.0}", peaks.0, peaks.1);
    plot::bars(args, "leases", "Lease cycles a second", &bars)?;
    ours.stop().await
}
