//! Functions that the tests of views share, which run SQL for its rows and wait with a deadline.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use tailrace::{Engine, Result, Rows};

use crate::cells;

/// The longest wait for a result. Only a test that is failing waits this long.
pub const DEADLINE: Duration = Duration::from_secs(60);

pub fn quiet_engine(threads: usize) -> Engine {
    let engine = Engine::with_threads(threads).unwrap();
    engine.on_warning(|_| {});
    engine
}

/// Runs `sql`, and returns the sorted rows of its last statement, each with spaces between its values.
pub fn try_run(engine: &Engine, sql: &str) -> Result<Vec<String>> {
    let mut rows = vec![];
    for batch in engine.sql(sql)? {
        let batch = batch?;
        rows.extend((0..batch.num_rows()).map(|row| cells(&batch, row).join(" ")));
    }
    rows.sort();
    Ok(rows)
}

pub fn run(engine: &Engine, sql: &str) -> Vec<String> {
    try_run(engine, sql).unwrap_or_else(|error| panic!("{sql}\n{error}"))
}

/// Runs `work`, and interrupts the engine if it is not done in `time`.
pub fn interrupt_after<T>(engine: &Engine, time: Duration, work: impl FnOnce() -> T) -> T {
    std::thread::scope(|scope| {
        let (_working, done) = mpsc::channel::<()>();
        scope.spawn(move || {
            while done.recv_timeout(time) == Err(RecvTimeoutError::Timeout) {
                engine.interrupt();
            }
        });
        work()
    })
}

/// Waits until the query gives these rows.
pub fn eventually(engine: &Engine, sql: &str, wanted: &[&str]) {
    let start = Instant::now();
    while run(engine, sql) != wanted {
        assert!(start.elapsed() < DEADLINE, "{sql} gives {:?}, not {wanted:?}", run(engine, sql));
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A changelog, and the sorted rows that it has added up to so far.
pub struct Changelog {
    changes: Rows,
    rows: Vec<String>,
}

impl Changelog {
    pub fn new(engine: &Engine, sql: &str) -> Changelog {
        let changes = engine.sql(sql).unwrap_or_else(|error| panic!("{sql}\n{error}"));
        assert_eq!(changes.schema().field(0).name(), "op");
        Changelog { changes, rows: vec![] }
    }

    /// Reads until the changes add up to `wanted`, which is sorted.
    pub fn reach(&mut self, engine: &Engine, wanted: &[impl AsRef<str>]) -> Result<()> {
        let wanted: Vec<&str> = wanted.iter().map(AsRef::as_ref).collect();
        interrupt_after(engine, DEADLINE, || {
            while self.rows != wanted {
                let Some(batch) = self.changes.next().transpose()? else {
                    panic!("the changes add up to {:?}, not {wanted:?}", self.rows);
                };
                (0..batch.num_rows()).for_each(|row| self.apply(&cells(&batch, row)));
            }
            Ok(())
        })
    }

    fn apply(&mut self, change: &[String]) {
        let row = change[1..].join(" ");
        match (change[0].as_str(), self.rows.binary_search(&row)) {
            ("+", Ok(place) | Err(place)) => self.rows.insert(place, row),
            ("-", Ok(place)) => _ = self.rows.remove(place),
            _ => panic!("{change:?} does not apply to {:?}", self.rows),
        }
    }
}
