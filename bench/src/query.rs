//! Times one workload through the public API, beside its baselines, and prints the seconds as JSON.
//!
//! A workload is a SQL file whose last statement is the query. Its tables are generated into
//! memory first, with text of few values dictionary-encoded, and stand in for the generators.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use clap::Args;
use serde_json::json;
use tailrace::Engine;
use tailrace::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray, StringDictionaryBuilder};
use tailrace::arrow::compute::concat_batches;
use tailrace::arrow::datatypes::{Int32Type, TimestampMicrosecondType};

use crate::{Result, by_hand, files};

/// The rows in one of a table's batches.
const BATCH_ROWS: usize = 1 << 20;

#[derive(Args)]
pub struct Options {
    workload: PathBuf,
    /// A table to hold in memory, as `name:columns`
    #[arg(long)]
    table: Vec<String>,
    /// Read `events` from this file, decoding and sampling inside the timing
    #[arg(long)]
    events: Option<PathBuf>,
    #[arg(long, value_delimiter = ',')]
    threads: Vec<usize>,
    #[arg(long)]
    runs: usize,
    /// Also time the query with one text in it replaced, as `old:new`
    #[arg(long)]
    replace: Vec<String>,
    /// Also time the query with a hint, as `name=value`
    #[arg(long)]
    hint: Vec<String>,
    /// Stop timing a hint whose best run is half as long again as the best of all
    #[arg(long)]
    race: bool,
    /// Make `events` of the tables in turn, each so many times, with their times moved on
    #[arg(long)]
    chain: Option<usize>,
    /// Also give the rows that have been read at each moment of a run
    #[arg(long)]
    trace: bool,
    /// Also time a bare read of `events`, and the loop that is written by hand for this workload
    #[arg(long)]
    limits: bool,
    /// Write the tables and each contender's result here, as Arrow files
    #[arg(long)]
    export: Option<PathBuf>,
}

type Run<'a> = Box<dyn Fn() -> Result<Vec<RecordBatch>> + 'a>;

pub fn run(options: Options) -> Result<()> {
    let sql = std::fs::read_to_string(&options.workload)?;
    let (setup, query) =
        sql.trim_end().trim_end_matches(';').rsplit_once(';').ok_or("a workload needs tables and a query")?;
    let generator = Engine::new()?;
    generator.sql(setup)?;
    let mut tables = BTreeMap::new();
    for (name, columns) in options.table.iter().filter_map(|table| table.split_once(':')) {
        tables.insert(name, load(&generator, &format!("SELECT {columns} FROM {name}"))?);
        options.export.iter().try_for_each(|folder| export(&folder.join(format!("{name}.arrow")), &tables[name]))?;
    }
    if let Some(times) = options.chain {
        tables = [("events", chain(tables.values(), times)?)].into();
    }
    let declaration =
        options.events.as_ref().map(|path| declare_file(&generator, path)).transpose()?.unwrap_or_default();

    let trace = RefCell::new(vec![]);
    let mut contenders: Vec<(String, Run)> = vec![];
    let hints = [None].into_iter().chain(options.hint.iter().map(Some));
    for (&threads, hint) in hints.flat_map(|hint| options.threads.iter().map(move |threads| (threads, hint))) {
        let engine = Engine::with_threads(threads)?;
        hint.and_then(|hint| hint.split_once('=')).map_or(Ok(()), |(name, value)| engine.set(name, value))?;
        engine.sql(setup)?;
        tables.iter().try_for_each(|(name, batches)| engine.register(name, batches[0].schema(), batches.clone()))?;
        let variants = options
            .replace
            .iter()
            .filter_map(|pair| pair.split_once(':'))
            .map(|(old, new)| (new, query.replace(old, new)));
        let plain = options.replace.is_empty().then(|| (hint.map_or("tailrace", String::as_str), query.into()));
        for (name, query) in variants.chain(plain) {
            let engine = engine.clone();
            let sql = format!("{declaration}{query}");
            let trace = &trace;
            let run = move || {
                let collect = || Ok(engine.sql(&sql)?.collect::<tailrace::Result<_>>()?);
                if options.trace { traced(&engine, &mut trace.borrow_mut(), collect) } else { collect() }
            };
            contenders.push((format!("{name}/{threads}"), Box::new(run)));
        }
    }
    if options.limits {
        let tables = &tables;
        let threads = options.threads[0];
        contenders.push((format!("read/{threads}"), Box::new(move || Ok(by_hand::read(&tables["events"], threads)))));
        if let Some(run) = by_hand::find(&options.workload.file_stem().unwrap_or_default().to_string_lossy()) {
            contenders.push((format!("hand/{threads}"), Box::new(move || Ok(vec![run(tables, threads)]))));
        }
    }

    // Contenders take turns, so that a slow spell of the machine falls on all. The first round only warms up.
    let mut measures: BTreeMap<&str, (Vec<f64>, usize, Vec<Trace>)> = BTreeMap::new();
    for round in 0..=options.runs {
        let least = |name: &str| measures.get(name)?.0.iter().copied().reduce(f64::min);
        let best = contenders.iter().filter_map(|(name, _)| least(name)).fold(f64::INFINITY, f64::min);
        let is_out =
            |name: &str| options.race && name.contains('=') && least(name).is_some_and(|least| least > 1.5 * best);
        for (name, run) in Vec::from_iter(contenders.iter().filter(|(name, _)| !is_out(name))) {
            let began = Instant::now();
            let result = run()?;
            let (seconds, rows_out, traces) = measures.entry(name).or_default();
            seconds.extend((round > 0).then(|| began.elapsed().as_secs_f64()));
            traces.extend(Some(trace.take()).filter(|_| round > 0));
            *rows_out = result.iter().map(RecordBatch::num_rows).sum();
            if let Some(folder) = options.export.as_ref().filter(|_| round == 0 && !result.is_empty()) {
                export(&folder.join(format!("result-{}.arrow", name.replace('/', "-"))), &result)?;
            }
        }
    }
    let measures = measures.into_iter().map(|(name, (seconds, rows_out, traces))| {
        (name.to_owned(), json!({"seconds": seconds, "rows_out": rows_out, "traces": traces}))
    });
    println!("{}", serde_json::Value::Object(measures.collect()));
    Ok(())
}

/// The progress of a run: seconds from its start, each with the number of rows that it had read by then.
type Trace = Vec<(f64, u64)>;

fn traced<T>(engine: &Engine, trace: &mut Trace, work: impl FnOnce() -> T) -> T {
    let began = Instant::now();
    let before = engine.progress().rows_in;
    let (done, waiting) = channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let mut goes_on = true;
            while goes_on {
                goes_on = waiting.recv_timeout(Duration::from_millis(5)) == Err(RecvTimeoutError::Timeout);
                trace.push((began.elapsed().as_secs_f64(), engine.progress().rows_in - before));
            }
        });
        (work(), drop(done)).0
    })
}

/// Concatenates tables, each repeated `times` times. Only the times, which are their first column, are copied: each
/// part starts at the whole second after the one before.
fn chain<'a>(tables: impl Iterator<Item = &'a Vec<RecordBatch>>, times: usize) -> Result<Vec<RecordBatch>> {
    let time = |batch: &RecordBatch| batch.column(0).as_primitive::<TimestampMicrosecondType>().clone();
    let mut all = vec![];
    let mut shift = 0;
    for batches in tables.flat_map(|batches| std::iter::repeat_n(batches, times)) {
        for batch in batches {
            let moved: ArrayRef = Arc::new(time(batch).unary::<_, TimestampMicrosecondType>(|time| time + shift));
            all.push(RecordBatch::try_new(batch.schema(), [&[moved], &batch.columns()[1..]].concat())?);
        }
        let first = time(&batches[0]);
        let last = time(&batches[batches.len() - 1]);
        shift += ((last.value(last.len() - 1) - first.value(0)) / 1_000_000 + 1) * 1_000_000;
    }
    Ok(all)
}

/// Runs a query, and returns its rows in large batches. Each text column has one dictionary, unless it has many values.
fn load(engine: &Engine, query: &str) -> Result<Vec<RecordBatch>> {
    let rows = engine.sql(query)?;
    let schema = rows.schema();
    let mut batches = vec![];
    let mut parts = vec![];
    let mut dictionaries: BTreeMap<usize, ArrayRef> = BTreeMap::new();
    let mut rows = rows.peekable();
    while let Some(part) = rows.next() {
        parts.push(part?);
        if rows.peek().is_some() && parts.iter().map(RecordBatch::num_rows).sum::<usize>() < BATCH_ROWS {
            continue;
        }
        let mut columns = concat_batches(&schema, &std::mem::take(&mut parts))?.columns().to_vec();
        for (index, column) in columns.iter_mut().enumerate() {
            let has_few = |texts: &&StringArray| HashSet::<_>::from_iter(texts.iter().take(10_000)).len() < 1000;
            let Some(texts) = column.as_string_opt::<i32>().filter(has_few) else { continue };
            let mut builder = match dictionaries.get(&index) {
                Some(known) => {
                    StringDictionaryBuilder::<Int32Type>::new_with_dictionary(texts.len(), known.as_string())?
                }
                None => StringDictionaryBuilder::new(),
            };
            builder.extend(texts);
            let coded = builder.finish();
            let dictionary = dictionaries.entry(index).or_insert_with(|| coded.values().clone());
            if dictionary.len() != coded.values().len() {
                return Err("a text column's values must all occur in its first batch".into());
            }
            *column = Arc::new(coded.with_values(dictionary.clone()));
        }
        batches.push(RecordBatch::try_from_iter(schema.fields().iter().map(|field| field.name()).zip(columns))?);
    }
    Ok(batches)
}

/// Returns the statement that declares `events` as a file with the generator's columns.
fn declare_file(generator: &Engine, path: &Path) -> Result<String> {
    let described = generator.sql("DESCRIBE events")?.next().ok_or("events has no columns")??;
    let [names, types] = [0, 1].map(|column| described.column(column).as_string::<i32>().iter().flatten());
    let columns: Vec<String> = names.zip(types).map(|(name, ty)| format!("{name} {ty}")).collect();
    Ok(format!(
        "CREATE OR REPLACE TABLE events ({}) WITH (path = '{}');",
        columns.join(", "),
        path.display().to_string().replace('\'', "''")
    ))
}

fn export(path: &Path, batches: &[RecordBatch]) -> Result<()> {
    files::write(path, &batches[0].schema(), batches)
}
