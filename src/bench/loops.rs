//! Closed loops, and how long their cycles take. Comparisons with peers use these too.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use tokio::task::JoinSet;

/// What a closed loop of cycles achieved.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Figures {
    pub cycles_per_second: f64,
    pub p50_ms: f64,
    pub p99_ms: f64,
    pub max_ms: f64,
    pub cycles: u64,
}

/// Clones count together.
#[derive(Clone)]
pub struct Timings {
    started: Instant,
    micros: Arc<Mutex<Histogram<u64>>>,
}

impl Default for Timings {
    fn default() -> Timings {
        let micros = Histogram::new(3).expect("three digits are allowed");
        Timings { started: Instant::now(), micros: Arc::new(micros.into()) }
    }
}

impl Timings {
    pub fn record(&self, took: Duration) {
        self.micros
            .lock()
            .expect("no holder panics")
            .record(took.as_micros() as u64)
            .expect("it grows to fit");
    }

    pub async fn time<T>(&self, work: impl Future<Output = T>) -> T {
        let began = Instant::now();
        let result = work.await;
        self.record(began.elapsed());
        result
    }

    pub fn figures(&self) -> Figures {
        let micros = self.micros.lock().expect("no holder panics");
        let ms = |quantile| micros.value_at_quantile(quantile) as f64 / 1e3;
        let rate = micros.len() as f64 / self.started.elapsed().as_secs_f64();
        Figures {
            cycles_per_second: (rate * 10.0).round() / 10.0,
            p50_ms: ms(0.5),
            p99_ms: ms(0.99),
            max_ms: ms(1.0),
            cycles: micros.len(),
        }
    }
}

/// Runs each client's `cycle` over and over for `duration`.
pub async fn measure<F, E>(
    clients: u32,
    duration: Duration,
    cycle: impl Fn(u32) -> F + Clone + Send + 'static,
) -> Result<Figures, E>
where
    F: Future<Output = Result<(), E>> + Send,
    E: Send + 'static,
{
    measure_cycles(clients, duration, u64::MAX, cycle).await
}

/// The same, or until `most` cycles have been made.
pub async fn measure_cycles<F, E>(
    clients: u32,
    duration: Duration,
    most: u64,
    cycle: impl Fn(u32) -> F + Clone + Send + 'static,
) -> Result<Figures, E>
where
    F: Future<Output = Result<(), E>> + Send,
    E: Send + 'static,
{
    let (timings, begun, mut loops) = (Timings::default(), Arc::new(AtomicU64::new(0)), JoinSet::new());
    for client in 0..clients {
        let (cycle, timings, begun) = (cycle.clone(), timings.clone(), begun.clone());
        loops.spawn(async move {
            while begun.fetch_add(1, Relaxed) < most {
                timings.time(cycle(client)).await?;
                if timings.started.elapsed() >= duration {
                    break;
                }
            }
            Ok(())
        });
    }
    loops.join_all().await.into_iter().collect::<Result<(), E>>().map(|()| timings.figures())
}
