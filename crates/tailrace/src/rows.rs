//! A query's result, as it comes.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use tailrace_connectors::{Format, Printer};
use tailrace_plan::{Error, Result};

use crate::door::Polled;
use crate::run::{Reading, Runner, Step};

/// The rows of a result, in batches. Iterating waits for the next; dropping it cancels the query.
///
/// Windows come in order of their end. A result that updates over input that never ends is a
/// changelog, whose first column, `op`, is `+` or `-`.
pub struct Rows {
    schema: SchemaRef,
    reading: Reading,
    /// Until its end.
    runner: Option<Box<Runner>>,
}

impl Rows {
    pub(crate) fn none() -> Rows {
        Rows::known(RecordBatch::new_empty(Arc::new(Schema::empty())))
    }

    pub(crate) fn known(batch: RecordBatch) -> Rows {
        Rows { schema: batch.schema(), reading: Reading::Known(batch.schema(), Some(batch)), runner: None }
    }

    pub(crate) fn running(reading: Reading, runner: &Runner) -> Rows {
        Rows { schema: reading.schema(), reading, runner: Some(runner.clone().into()) }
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
            let written = match self.poll().inspect_err(|_| _ = printer.flush())? {
                Polled::Rows(batch) => {
                    printer.write(&batch).inspect(|()| _ = held_since.get_or_insert_with(Instant::now))
                }
                Polled::Idle => Ok(()),
                Polled::End => break printer.finish().map(drop),
            };
            let due = !self.has_rows() && held_since.take_if(|since| since.elapsed() >= patience).is_some();
            if let Err(error) = written.and_then(|()| if due { printer.flush() } else { Ok(()) }) {
                break Err(error);
            }
        };
        match printed {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Error::io("write the results", error)),
            printed => Ok(printed.is_ok()),
        }
    }
}

/// For the front doors; no part of the public API.
#[doc(hidden)]
impl Rows {
    /// Waits a moment at most.
    pub fn poll(&mut self) -> Result<Polled> {
        let step = self.reading.step();
        match (&step, &self.runner) {
            (Ok(Step::Rows(_, batch)), Some(runner)) => {
                _ = runner.runtime.activity.rows_out.fetch_add(batch.num_rows() as u64, Relaxed)
            }
            (Ok(Step::End) | Err(_), _) => (self.reading, self.runner) = (Reading::Known(self.schema(), None), None),
            _ => {}
        }
        Ok(match step? {
            Step::Rows(_, batch) => Polled::Rows(batch),
            Step::Idle => Polled::Idle,
            Step::End => Polled::End,
        })
    }

    pub fn has_rows(&self) -> bool {
        self.reading.has_rows()
    }

    pub fn is_endless(&self) -> bool {
        match &self.reading {
            Reading::Job(run) => run.results.output(0).endless,
            reading => matches!(reading, Reading::Changes(_)),
        }
    }

    /// Whether it is a changelog.
    pub fn updates(&self) -> bool {
        match &self.reading {
            Reading::Job(run) => run.results.output(0).updates,
            reading => matches!(reading, Reading::Changes(_)),
        }
    }
}

impl Iterator for Rows {
    type Item = Result<RecordBatch>;

    fn next(&mut self) -> Option<Result<RecordBatch>> {
        loop {
            match self.poll() {
                Ok(Polled::Rows(batch)) => return Some(Ok(batch)),
                Ok(Polled::Idle) => {}
                Ok(Polled::End) => return None,
                Err(error) => return Some(Err(error)),
            }
        }
    }
}
