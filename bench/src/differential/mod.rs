//! Times a program that is written by hand in differential dataflow, and prints each commit's seconds as JSON.
//!
//! The changes to a table come from `TABLE.arrow`, and those of a view go to `VIEW.arrow`. Both have the
//! columns `commit` and `diff`, and then the row. Workers hold their share of the input before the clock starts,
//! and only append a view's changes to a list.

mod programs;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use clap::Args;
use differential_dataflow::input::InputSession;
use tailrace::arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use tailrace::arrow::datatypes::Int64Type;
use timely::dataflow::ProbeHandle;
use timely::worker::Worker;
use timely::{Config, WorkerConfig};

use crate::{Result, files};
use programs::{Commit, Pair, Program, Triple};

/// How long an idle worker polls before it sleeps. Waking costs little beside a wait this long.
const IDLE_SPIN: Duration = Duration::from_millis(1);

#[derive(Args)]
pub struct Options {
    program: Program,
    threads: usize,
    folder: PathBuf,
    tables: Vec<String>,
}

type Changes<Row> = Vec<(Row, Commit, isize)>;
type Views = BTreeMap<&'static str, Changes<Triple>>;

pub fn run(Options { program, threads, folder, tables }: Options) -> Result<()> {
    let path = |name: &str| folder.join(format!("{name}.arrow"));
    let tables = tables.iter().map(|name| Ok((name.clone(), read(&path(name))?))).collect::<Result<Vec<_>>>()?;
    let start = Barrier::new(threads);
    let config = Config { worker: WorkerConfig::default().idle_spin(IDLE_SPIN), ..Config::process(threads) };
    let workers = timely::execute(config, move |worker| {
        let share = |changes: &Changes<Pair>| changes.iter().skip(worker.index()).step_by(threads).copied().collect();
        let shares = tables.iter().map(|(name, changes)| (name.as_str(), share(changes))).collect();
        let last = tables.iter().filter_map(|(_, changes)| Some(changes.last()?.1)).max().unwrap_or(0);
        start.wait();
        work(worker, program, shares, last)
    })?;
    let mut seconds = vec![];
    let mut views = Views::new();
    for (index, outcome) in workers.join().into_iter().enumerate() {
        let (own_seconds, own_views) = outcome?;
        own_views.into_iter().for_each(|(name, changes)| views.entry(name).or_default().extend(changes));
        if index == 0 {
            seconds = own_seconds;
        }
    }
    views.iter().try_for_each(|(name, changes)| write(&path(name), changes))?;
    println!("{}", serde_json::json!(seconds));
    Ok(())
}

/// Runs each commit to its end before the next begins. The first includes building the dataflow.
fn work(worker: &mut Worker, program: Program, tables: Vec<(&str, Changes<Pair>)>, last: Commit) -> (Vec<f64>, Views) {
    let mut began = Instant::now();
    let mut inputs: Vec<_> = tables.iter().map(|(_, changes)| (InputSession::new(), &changes[..])).collect();
    let probe = ProbeHandle::new();
    let views = Rc::new(RefCell::new(Views::new()));
    worker.dataflow(|scope| {
        let collections = inputs.iter_mut().map(|(input, _)| input.to_collection(scope));
        for (name, view) in program.build(&tables.iter().map(|(name, _)| *name).zip(collections).collect()) {
            let views = views.clone();
            views.borrow_mut().insert(name, vec![]);
            let keep = move |changes: &[_]| views.borrow_mut().entry(name).or_default().extend_from_slice(changes);
            view.inspect_batch(move |_, changes| keep(changes)).probe_with(&probe);
        }
    });
    let mut seconds = vec![];
    for commit in 0..=last {
        for (input, pending) in &mut inputs {
            let (due, later) = pending.split_at(pending.partition_point(|change| change.1 == commit));
            due.iter().for_each(|&(row, _, diff)| input.update(row, diff));
            *pending = later;
            input.advance_to(commit + 1);
            input.flush();
        }
        worker.step_or_park_while(None, || probe.less_equal(&commit));
        seconds.push(began.elapsed().as_secs_f64());
        began = Instant::now();
    }
    (seconds, views.take())
}

/// Reads a table's changes, in the order of their commits. A row of one column has its value twice.
fn read(path: &Path) -> Result<Changes<Pair>> {
    let mut changes = vec![];
    for batch in files::read(path)?.1 {
        let [commits, diffs, firsts, seconds] =
            [0, 1, 2, batch.num_columns() - 1].map(|index| batch.column(index).as_primitive::<Int64Type>().values());
        let change =
            |row: usize| ((firsts[row] as u64, seconds[row] as u64), commits[row] as Commit, diffs[row] as isize);
        changes.extend((0..batch.num_rows()).map(change));
    }
    Ok(changes)
}

fn write(path: &Path, changes: &Changes<Triple>) -> Result<()> {
    let column = |value: fn(&(Triple, Commit, isize)) -> i64| -> ArrayRef {
        Arc::new(Int64Array::from_iter_values(changes.iter().map(value)))
    };
    let batch = RecordBatch::try_from_iter([
        ("commit", column(|change| change.1.into())),
        ("diff", column(|change| change.2 as i64)),
        ("first", column(|change| change.0[0] as i64)),
        ("second", column(|change| change.0[1] as i64)),
        ("third", column(|change| change.0[2] as i64)),
    ])?;
    files::write(path, &batch.schema(), &[batch])
}
