//! Runs the SQL tests in `tests/sql`, each at several thread counts, batch sizes, instruction sets and strategies.
//!
//! Paths in those files are relative to `tests/`. A row is written as its values, as CSV prints them, between spaces.
//! NULL is written `NULL`, and the empty string `(empty)`. `SQL_TEST=name` runs only the files that match.

mod cluster;
mod expressions;
mod functions;
mod live;
mod session;
mod views;

use std::path::{Path, PathBuf};

use sqllogictest::{DB, DBOutput, DefaultColumnType, Runner};
use tailrace::arrow::array::{Array, RecordBatch};
use tailrace::{Engine, Error};

const MODES: [(usize, &[(&str, &str)]); 4] = [
    (1, &[]),
    (2, &[("batch_rows", "1"), ("simd", "scalar"), ("grouping", "sort")]),
    (3, &[("batch_rows", "7"), ("simd", "avx2"), ("grouping", "shared")]),
    (4, &[("batch_rows", "1000"), ("grouping", "partitioned")]),
];

struct Database(Engine);

fn cells(batch: &RecordBatch, row: usize) -> Vec<String> {
    let cell = |column: &dyn Array| {
        if column.logical_nulls().is_some_and(|nulls| nulls.is_null(row)) {
            return "NULL".into();
        }
        let mut text = vec![];
        tailrace_common::text::show(column)(row, &mut text);
        if text.is_empty() { "(empty)".into() } else { String::from_utf8(text).unwrap() }
    };
    batch.columns().iter().map(|column| cell(column)).collect()
}

impl DB for Database {
    type Error = Error;
    type ColumnType = DefaultColumnType;

    fn run(&mut self, sql: &str) -> Result<DBOutput<DefaultColumnType>, Error> {
        let result = self.0.sql(sql)?;
        let types = vec![DefaultColumnType::Any; result.schema().fields().len()];
        let batches = result.collect::<Result<Vec<_>, _>>()?;
        let rows = batches.iter().flat_map(|batch| (0..batch.num_rows()).map(|row| cells(batch, row))).collect();
        Ok(if types.is_empty() { DBOutput::StatementComplete(0) } else { DBOutput::Rows { types, rows } })
    }
}

/// Calls `run` on each SQL file, and panics if it reports a failure for any.
fn check_files(run: impl Fn(&PathBuf) -> Option<String>) {
    std::env::set_current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests")).unwrap();
    let filter = std::env::var("SQL_TEST").unwrap_or_default();
    let mut files: Vec<_> = std::fs::read_dir("sql").unwrap().map(|entry| entry.unwrap().path()).collect();
    files.retain(|file| file.to_string_lossy().contains(&filter));
    assert!(!files.is_empty());
    let failures = Vec::from_iter(files.iter().filter_map(run));
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// Runs a SQL file, and returns its first failure, if it has one.
fn run_file(file: &Path, engine: &Engine, (threads, settings): (usize, &[(&str, &str)])) -> Option<String> {
    engine.on_warning(|_| {});
    settings.iter().for_each(|(name, value)| engine.set(name, value).unwrap());
    let outcome = Runner::new(|| async { Ok(Database(engine.clone())) }).run_file(file);
    outcome.err().map(|error| format!("with {threads} threads and {settings:?}: {}", error.display(false)))
}

#[test]
fn sql_files_give_their_answers() {
    check_files(|file| MODES.iter().find_map(|&mode| run_file(file, &Engine::with_threads(mode.0).unwrap(), mode)));
}
