//! Seeded property tests against models that take one row and one window at a time.
//!
//! Each case has random partitions of disordered rows, and a random query. It runs twice, at random thread counts,
//! batch sizes, instruction sets and strategies. The first run goes straight through. The second is cut off after some
//! checkpoints, once or twice, and another engine resumes it from the last one. `SEED=n` replays one case.

mod operators;
mod windows;

use std::sync::Arc;
use std::time::Instant;

use arrow::array::*;
use arrow::compute::cast;
use rand::prelude::*;
use tailrace_common::types::coded_text;
use tailrace_exec::faults::FaultInjector;
use tailrace_plan::job::Job;
use tailrace_storage::Store;
use tailrace_stream::{Durability, Manifest, Options};

use crate::Engine;
use crate::query::resolver::Resolver;
use crate::runtime::TICK;
use crate::runtime::job::{RunningJob, Step};

const WORDS: [&str; 5] = ["", "a", "seven b", "longer than sixteen bytes", "longer than sixteen bytez"];

const DAY: i64 = 86_400_000_000;

#[derive(Clone)]
struct Row {
    time: Option<i64>,
    number: Option<i64>,
    word: Option<&'static str>,
    value: Option<i64>,
    float: Option<f64>,
}

/// Returns the seeds to run: the one that `SEED` names, or else the first `cases`.
fn seeds(cases: u64) -> std::ops::Range<u64> {
    std::env::var("SEED").map_or(0..cases, |seed| seed.parse().map(|seed| seed..seed + 1).unwrap())
}

/// Returns the random rows of one partition, which may have disorder, NULLs, stray times and gaps in time.
fn partition(random: &mut StdRng, rows: usize) -> Vec<Row> {
    let (step, disorder) = (*[1, 4, 30].choose(random).unwrap(), *[0, 0, 5, 60].choose(random).unwrap());
    let (pace, keys, drift) =
        (*[0.01, 0.3, 1.0].choose(random).unwrap(), *[1, 5, 300].choose(random).unwrap(), random.random_bool(0.3));
    let (nulls, stride) = (*[0.0, 0.0, 0.1].choose(random).unwrap(), *[1, 1, 1_000_003].choose(random).unwrap());
    let mut now = random.random_range(-500..500);
    // About one row, three rows or a tenth of the rows have a stray time, and as many start after a gap.
    let rarely = (1.0 / rows.max(1) as f64).min(0.3);
    let mut chance = || *[0.0, 0.0, rarely, 3.0 * rarely, 0.1].choose(random).unwrap();
    let (strays, gaps) = (chance(), chance());
    let row = |index: usize| {
        let ahead = *[DAY - 10, DAY + 30, 3 * DAY, 400 * DAY].choose(random).unwrap();
        now += if random.random_bool(gaps) { ahead } else { 0 };
        let is_stray =
            random.random_bool(if index == 0 || index + 1 == rows { (30.0 * strays).min(0.5) } else { strays });
        let stray = is_stray.then_some(*[now + ahead, now - ahead, 2_900_000 * DAY].choose(random).unwrap());
        now += if random.random_bool(pace) { random.random_range(0..=step) } else { 0 };
        let row = Row {
            time: stray.or(Some(now - random.random_range(0..=disorder))),
            number: Some((random.random_range(0..keys) + if drift { index as i64 } else { -2 }) * stride),
            word: WORDS.choose(random).copied(),
            value: Some(random.random_range(-50..50)),
            float: Some(f64::from(random.random_range(-99..99)) / 4.0),
        };
        let mut present = || !random.random_bool(nulls);
        Row {
            time: row.time.filter(|_| present()),
            number: row.number.filter(|_| present()),
            word: row.word.filter(|_| present()),
            value: row.value.filter(|_| present()),
            float: row.float.filter(|_| present()),
        }
    };
    (0..rows).map(row).collect()
}

/// Returns the watermark that each row of a partition is judged by. See "Time and late rows" in `docs/sql.md`.
fn watermarks(rows: &[Row], delay: Option<i64>) -> Vec<i64> {
    let Some(delay) = delay else { return vec![i64::MIN; rows.len()] };
    let (mut greatest, mut jump) = (None::<i64>, None::<i64>);
    let is_jump = |time: i64, greatest: Option<i64>| greatest.is_none_or(|greatest| time > greatest + DAY + delay);
    let watermark = |row: &Row| {
        if let Some(time) = row.time
            && let Some(jump) = jump.take()
            && is_jump(time, greatest)
            && time >= jump - DAY - delay
            && (time != jump || greatest.is_some_and(|greatest| jump <= greatest + 366 * DAY))
        {
            greatest = Some(jump);
        }
        let watermark = greatest.map_or(i64::MIN, |greatest| greatest - delay);
        match row.time {
            Some(time) if is_jump(time, greatest) => jump = Some(time),
            time => greatest = greatest.max(time),
        }
        watermark
    };
    rows.iter().map(watermark).collect()
}

/// Converts rows to a batch. If `coded` is true, the text column is dictionary-encoded.
fn batch(rows: &[Row], coded: bool) -> RecordBatch {
    let words: ArrayRef = Arc::new(rows.iter().map(|row| row.word).collect::<StringArray>());
    let columns: [(&str, ArrayRef, bool); 5] = [
        ("time", Arc::new(rows.iter().map(|row| row.time).collect::<TimestampMicrosecondArray>()), true),
        ("number", Arc::new(rows.iter().map(|row| row.number).collect::<Int64Array>()), true),
        ("word", if coded { cast(&words, &coded_text()).unwrap() } else { words }, true),
        ("value", Arc::new(rows.iter().map(|row| row.value).collect::<Int64Array>()), true),
        ("float", Arc::new(rows.iter().map(|row| row.float).collect::<Float64Array>()), true),
    ];
    RecordBatch::try_from_iter_with_nullable(columns).unwrap()
}

/// Runs a query on a new engine, with random values for every setting that must not change its result. Returns the
/// result, the number of rejected rows, and the manifest of the last checkpoint.
///
/// With a store in `crashes`, the run writes a few checkpoints to it and then stops, as a crash would stop it. Only the
/// rows that came before the last of those checkpoints are returned.
fn run(
    partitions: &[Vec<Row>],
    sql: &str,
    delay: Option<i64>,
    durability: Option<Durability>,
    crashes: Option<&Store>,
    random: &mut StdRng,
) -> (Vec<RecordBatch>, u64, Manifest) {
    let engine = Engine::with_threads(random.random_range(1..=4)).unwrap();
    engine.on_warning(|_| {});
    let rows: usize = partitions.iter().map(Vec::len).sum();
    let batch_rows = (rows / *[1, 10, 100, 300].choose(random).unwrap()).max(1);
    engine.set("batch_rows", &batch_rows.to_string()).unwrap();
    engine.set("simd", ["auto", "avx2", "scalar"].choose(random).unwrap()).unwrap();
    engine.set("grouping", ["auto", "auto", "local", "partitioned", "shared", "sort"].choose(random).unwrap()).unwrap();
    engine.set("watermark_delay", &delay.map_or("none".into(), |delay| format!("{delay} microseconds"))).unwrap();
    for (index, rows) in partitions.iter().enumerate() {
        let coded = random.random();
        let batches =
            rows.chunks(random.random_range(1..=rows.len().max(1)).max(50)).map(|rows| batch(rows, coded)).collect();
        engine.register(&format!("p{index}"), batch(&[], coded).schema(), batches).unwrap();
    }
    let (_, statements) = tailrace_sql::Script::parse("test", sql).unwrap();
    let notify: tailrace_plan::source::Notify = Arc::new(|_| {});
    let tailrace_sql::Statement::Select(query) = &statements[0].statement else { panic!("the query is a SELECT") };
    let context = engine.0.context(sql, &notify);
    let plan = context.planner().query(query, &mut Resolver::new(&*engine.0, &context)).unwrap();
    // Half the runs switch compiled variants and spill at random morsels. Some act as if on several NUMA nodes.
    let faults = if random.random() { FaultInjector::seeded(random.random()) } else { FaultInjector::default() };
    let (workers, nodes) = (context.runtime.workers.count(), *[1, 2, 3].choose(random).unwrap());
    let options = Options {
        homes: (0..workers).map(|worker| worker * nodes / workers).collect(),
        budget: context.budget.clone().with_faults(faults),
        durability,
        ..context.job_options()
    };
    let mut run = RunningJob::start(Job::new(&[plan], &context.settings).unwrap(), &options, &context).unwrap();
    let (mut batches, mut manifest, mut committed) = (vec![], run.results.origin().clone(), 0);
    let (mut checkpoints, mut is_awaited) = (*[1, 2, 4, 12].choose(random).unwrap(), false);
    while checkpoints > 0 {
        is_awaited = is_awaited || (crashes.is_some() && run.results.ask_for_checkpoint(false));
        match run.next(Instant::now() + if crashes.is_some() { TICK / 500 } else { TICK }).unwrap() {
            Step::Rows(_, batch) => batches.push(batch),
            Step::Checkpoint(checkpoint) => {
                checkpoint.unwrap().write(crashes.unwrap(), &mut manifest).unwrap();
                (checkpoints, committed, is_awaited) = (checkpoints - 1, batches.len(), false);
            }
            Step::Idle => {}
            Step::End => break,
        }
    }
    batches.truncate(if crashes.is_some() { committed } else { usize::MAX });
    // The manifest goes through JSON, as it does in a state folder.
    let manifest = serde_json::from_str(&serde_json::to_string(&manifest).unwrap()).unwrap();
    (batches, context.guard.query.report.rejected_rows(), manifest)
}

/// Checks a query's results and its count of rejected rows, straight through and across crashes.
fn both_ways(
    partitions: &[Vec<Row>],
    sql: &str,
    delay: Option<i64>,
    rejected: u64,
    random: &mut StdRng,
    verify: impl Fn(&[RecordBatch]),
) {
    let (whole, counted, _) = run(partitions, sql, delay, None, None, random);
    verify(&whole);
    assert_eq!(counted, rejected);

    let (folder, mut batches) = (tempfile::tempdir().unwrap(), vec![]);
    let store = Store::open(folder.path(), Arc::new(|_| {})).unwrap();
    let mut durability = Durability { segments: store.segments.clone(), resume: None, may_drop: false };
    for _ in 0..random.random_range(1..=2) {
        let (before, _, manifest) = run(partitions, sql, delay, Some(durability.clone()), Some(&store), random);
        batches.extend(before);
        durability.resume = Some(manifest.into());
    }
    let (after, counted, _) = run(partitions, sql, delay, Some(durability), None, random);
    verify(&[batches, after].concat());
    assert_eq!(counted, rejected);
}
