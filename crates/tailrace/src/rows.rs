//! A query's result, as it comes.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use tailrace_connectors::{Format, Printer};
use tailrace_plan::{Error, Result};

use crate::engine::Account;
use crate::run::{Run, Step};

/// The rows of a result, in batches. Iterating waits for the next; dropping it cancels the query.
///
/// Windows come in order of their end. A result that updates over input that never ends is a
/// changelog, whose first column, `op`, is `+` or `-`.
pub struct Rows {
    schema: SchemaRef,
    known: Option<RecordBatch>,
    running: Option<(Run, Account)>,
}

impl Rows {
    pub(crate) fn none() -> Rows {
        Rows { schema: Arc::new(Schema::empty()), known: None, running: None }
    }

    pub(crate) fn known(batch: RecordBatch) -> Rows {
        Rows { schema: batch.schema(), known: Some(batch), running: None }
    }

    pub(crate) fn running(run: Run, account: Account) -> Rows {
        Rows { schema: run.results.schema(0), known: None, running: Some((run, account)) }
    }

    /// The columns.
    pub fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    /// Prints the rows as they come. Returns `false` if `out` is a pipe that was closed before their end.
    pub fn print(mut self, format: Format, out: impl Write) -> Result<bool> {
        // A table waits a little, so that its columns' widths are known from many rows.
        let patience = if format == Format::Table { Duration::from_millis(200) } else { Duration::ZERO };
        let (mut printer, mut held_since) = (Printer::new(format, self.schema(), out), None);
        let printed: io::Result<()> = loop {
            let written = match self.step().inspect_err(|_| _ = printer.flush())? {
                Step::Rows(_, batch) => {
                    printer.write(&batch).inspect(|()| _ = held_since.get_or_insert_with(Instant::now))
                }
                Step::Idle => Ok(()),
                Step::End => break printer.finish().map(drop),
            };
            let more_in_hand = self.running.as_ref().is_none_or(|(run, _)| run.results.has_rows());
            let due = !more_in_hand && held_since.take_if(|since| since.elapsed() >= patience).is_some();
            if let Err(error) = written.and_then(|()| if due { printer.flush() } else { Ok(()) }) {
                break Err(error);
            }
        };
        match printed {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Error::io("write the results", error)),
            printed => Ok(printed.is_ok()),
        }
    }

    fn step(&mut self) -> Result<Step> {
        let Some((run, account)) = &mut self.running else {
            return Ok(self.known.take().map_or(Step::End, |batch| Step::Rows(0, batch)));
        };
        let step = run.step();
        match &step {
            Ok(Step::Rows(_, batch)) => _ = account.shared.rows_out.fetch_add(batch.num_rows() as u64, Relaxed),
            Ok(Step::Idle) => {}
            Ok(Step::End) | Err(_) => self.running = None,
        }
        step
    }
}

impl Iterator for Rows {
    type Item = Result<RecordBatch>;

    fn next(&mut self) -> Option<Result<RecordBatch>> {
        loop {
            match self.step() {
                Ok(Step::Rows(_, batch)) => return Some(Ok(batch)),
                Ok(Step::Idle) => {}
                Ok(Step::End) => return None,
                Err(error) => return Some(Err(error)),
            }
        }
    }
}
