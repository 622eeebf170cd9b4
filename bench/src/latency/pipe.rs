//! Writes one window's CSV lines to a command again and again, each time ten seconds later.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Instant;

use clap::Args;

use super::{Arrival, report, wait_for};
use crate::Result;

/// The rows in one write.
const CHUNK_ROWS: usize = 500;
/// The positions in a line of the hours, the minutes and the tens of seconds of its time.
const CLOCK: std::ops::Range<usize> = 11..18;

#[derive(Args)]
pub struct Options {
    /// CSV with a header, whose lines start with a time in the first ten seconds of a day
    rows: PathBuf,
    windows: usize,
    /// Rows per second; `inf` for as many as the command takes
    rate: f64,
    /// The command, whose output lines start with their window and end with a number
    #[arg(last = true)]
    command: Vec<String>,
}

fn read(output: impl std::io::Read) -> std::io::Result<Vec<Arrival>> {
    let mut arrivals = Vec::<Arrival>::new();
    let mut window = String::new();
    let mut output = BufReader::with_capacity(1 << 20, output);
    let mut line = String::new();
    output.read_line(&mut line)?;
    loop {
        line.clear();
        let is_fresh = output.buffer().is_empty();
        if output.read_line(&mut line)? == 0 {
            return Ok(arrivals);
        }
        let start = line.split(',').next().unwrap_or_default();
        let number = line.trim_end().rsplit(',').next();
        if start != window {
            window = start.into();
            arrivals.push((Instant::now(), Instant::now(), 0));
        }
        if let Some((_, last, sum)) = arrivals.last_mut() {
            *last = if is_fresh { Instant::now() } else { *last };
            *sum += number.and_then(|number| number.parse().ok()).unwrap_or(0);
        }
    }
}

pub fn run(options: Options) -> Result<()> {
    let mut text = std::fs::read(&options.rows)?;
    let starts = Vec::from_iter((0..text.len()).filter(|at| text[*at] == b'\n').map(|at| at + 1));
    let (program, arguments) = options.command.split_first().ok_or("there is no command")?;
    let mut child = Command::new(program).args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let (mut input, output) = child.stdin.take().zip(child.stdout.take()).ok_or("the command has no pipes")?;
    let reader = std::thread::spawn(move || read(output));
    input.write_all(&text[..starts[0]])?;
    let began = Instant::now();
    let rows = starts.len() - 1;
    let mut closings = vec![];
    for window in 0..options.windows {
        let clock = format!("{:02}:{:02}:{}", window / 360, window / 6 % 60, window % 6);
        for first in (0..rows).step_by(CHUNK_ROWS) {
            let end = rows.min(first + CHUNK_ROWS);
            starts[first..end].iter().for_each(|start| text[*start..][CLOCK].copy_from_slice(clock.as_bytes()));
            let due = wait_for(began, window * rows + first, options.rate);
            closings.extend((first == 0 && window > 0).then_some(due));
            input.write_all(&text[starts[first]..starts[end]])?;
        }
    }
    drop(input);
    let arrivals = reader.join().map_err(|_| "the reader has panicked")??;
    if !child.wait()?.success() {
        return Err("the command has failed".into());
    }
    report(began, &arrivals, &closings);
    Ok(())
}
