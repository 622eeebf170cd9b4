//! Gives one window's batches to an engine again and again, each time ten seconds later. Only the times differ.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Instant;

use clap::Args;
use tailrace::Engine;
use tailrace::arrow::array::{ArrayRef, AsArray, RecordBatch};
use tailrace::arrow::compute::concat_batches;
use tailrace::arrow::datatypes::{Int64Type, TimestampMicrosecondType};
use tailrace::frontend::{Access, Session};

use super::{Arrival, report, wait_for};
use crate::{Result, files};

/// The number of rows that are fed at once.
const CHUNK_ROWS: usize = 50_000;

#[derive(Args)]
pub struct Options {
    /// An Arrow file of `events`, whose first column is a time in the first ten seconds
    rows: PathBuf,
    windows: usize,
    /// Rows per second; `inf` for as many as the engine takes
    rate: f64,
    threads: usize,
    setup: String,
    /// The query, whose first column is its window and whose last is a number
    query: String,
}

pub fn run(options: Options) -> Result<()> {
    let (schema, batches) = files::read(&options.rows)?;
    let rate = options.rate;
    let one = concat_batches(&schema, &batches)?;
    let mut chunks = vec![];
    let rows = one.num_rows();
    let times = one.column(0).as_primitive::<TimestampMicrosecondType>();
    for window in 0..options.windows {
        let moved: ArrayRef =
            Arc::new(times.unary::<_, TimestampMicrosecondType>(|time| time + window as i64 * 10_000_000));
        let all = RecordBatch::try_new(schema.clone(), [&[moved], &one.columns()[1..]].concat())?;
        chunks.extend(
            (0..rows)
                .step_by(CHUNK_ROWS)
                .map(|first| (window * rows + first, all.slice(first, CHUNK_ROWS.min(rows - first)))),
        );
    }
    // The batches are kept here, so that they are freed after the timing.
    let held = chunks.clone();
    let began = Arc::new(OnceLock::new());
    let (sender, closings) = mpsc::channel();
    let clock = began.clone();
    let paced = chunks.into_iter().map(move |(first, chunk)| {
        let due = wait_for(*clock.get_or_init(Instant::now), first, rate);
        if first > 0 && first % rows == 0 {
            let _ = sender.send(due);
        }
        Ok(chunk)
    });
    let session = Session::open(&Engine::with_threads(options.threads)?, Access::Operator);
    session.engine().sql(&options.setup)?;
    session.register("events", &schema, Box::new(paced))?;
    let mut arrivals = Vec::<Arrival>::new();
    let mut latest = None;
    for batch in session.engine().sql(&options.query)? {
        let batch = batch?;
        let now = Instant::now();
        let windows = batch.column(0).as_primitive::<TimestampMicrosecondType>();
        let numbers = batch.column(batch.num_columns() - 1);
        for (window, number) in windows.values().iter().zip(numbers.as_primitive::<Int64Type>().values()) {
            if latest.replace(*window) != Some(*window) {
                arrivals.push((now, now, 0));
            }
            arrivals.last_mut().into_iter().for_each(|(_, last, sum)| (*last, *sum) = (now, *sum + *number as u64));
        }
    }
    report(*began.get().ok_or("no row was read")?, &arrivals, &Vec::from_iter(closings.try_iter()));
    drop(held);
    Ok(())
}
