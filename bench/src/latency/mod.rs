//! Feeds a query at a steady rate, and times its windows.
//!
//! The query's windows must end every ten seconds, whether they tumble or slide. A window's latency runs from when the
//! first row after its end was due, so a delay in sending that row counts too. Windows that only the end of the input
//! closes have a sum, and no latency.

pub mod memory;
pub mod pipe;

use std::time::{Duration, Instant};

use serde_json::json;

/// The times at which a window's first and last rows came, and the sum of their last column.
type Arrival = (Instant, Instant, u64);

/// Waits until a row is due, and returns the time at which it was due.
fn wait_for(began: Instant, row: usize, rate: f64) -> Instant {
    let due = began + Duration::from_secs_f64(row as f64 / rate);
    std::thread::sleep(due.saturating_duration_since(Instant::now()));
    due
}

fn report(began: Instant, arrivals: &[Arrival], closings: &[Instant]) {
    let delays = |when: fn(&Arrival) -> Instant| {
        Vec::from_iter(arrivals.iter().zip(closings).map(|(arrival, due)| (when(arrival) - *due).as_secs_f64()))
    };
    let seconds = began.elapsed().as_secs_f64();
    let sums = Vec::from_iter(arrivals.iter().map(|(.., sum)| *sum));
    println!(
        "{}",
        json!({"seconds": [seconds], "first": delays(|arrival| arrival.0), "last": delays(|arrival| arrival.1), "sums": sums})
    );
}
