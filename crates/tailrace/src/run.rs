//! Runs a job: first the jobs that it needs the results of, then itself.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use arrow::array::{Array, RecordBatch, new_empty_array};
use arrow::compute::concat;
use arrow::datatypes::Fields;
use tailrace_connectors::{FileSink, Options, WriteMode};
use tailrace_plan::job::{Job, Origin};
use tailrace_plan::memory::Batches;
use tailrace_plan::{Error, Result};
use tailrace_stream::{Event, Execution, LookupTable, Report, Results};

use crate::engine::Shared;

/// How often a wait looks whether the user has interrupted it.
const TICK: Duration = Duration::from_millis(50);
/// How long results may still come after an interruption.
const GRACE: Duration = Duration::from_secs(1);

/// A running job.
pub struct Run {
    // The job is cancelled before the workers, which `shared` may be the last to hold, are waited for.
    pub results: Results,
    shared: Arc<Shared>,
    rejects: HashMap<PathBuf, File>,
    interrupted: Option<Instant>,
}

/// What a job has for its reader.
pub enum Step {
    Rows(usize, RecordBatch),
    Idle,
    End,
}

impl Run {
    pub fn start(
        mut job: Job,
        options: &tailrace_stream::Options,
        report: &Arc<Report>,
        shared: &Arc<Shared>,
    ) -> Result<Run> {
        let collect = |job: Job| {
            let fields = job.outputs[0].fields.clone();
            let options = tailrace_stream::Options { resume: None, suspend_after: None, ..options.clone() };
            Ok::<_, Error>((fields, Run::start(job, &options, report, shared)?.collect()?))
        };
        job.warnings().into_iter().for_each(|warning| (options.notify)(warning));
        let mut lookups = vec![];
        for lookup in std::mem::take(&mut job.lookups) {
            let (fields, batches) = collect(lookup.job)?;
            let columns = whole_columns(&fields, &batches)?;
            let (keys, payload) = columns.split_at(lookup.keys);
            lookups.push(LookupTable::new(
                keys,
                payload,
                batches.iter().map(RecordBatch::num_rows).sum(),
                lookup.payload,
            )?);
        }
        let (mut staged, mut rejects) = (vec![], HashMap::new());
        for input in &mut job.inputs {
            match &mut input.origin {
                Origin::Job(inner) => {
                    let (fields, batches) = collect(std::mem::take(inner))?;
                    staged.push(Batches::new("a subquery", fields, batches).into_table());
                }
                Origin::Table(table) if let Some(path) = &table.policy.rejects => {
                    _ = rejects.insert(path.clone(), open_rejects(path, shared)?)
                }
                Origin::Table(_) => {}
            }
        }
        let results = Execution::open(job, lookups, staged, options.clone(), report.clone())?;
        shared.workers.install(results.execution())?;
        Ok(Run { results, shared: shared.clone(), rejects, interrupted: None })
    }

    /// Waits a moment at most.
    pub fn step(&mut self) -> Result<Step> {
        if self.shared.interrupt.load(Relaxed) {
            self.results.stop();
            if self.interrupted.get_or_insert_with(Instant::now).elapsed() > GRACE {
                return Ok(Step::End);
            }
        }
        Ok(match self.results.next(Instant::now() + TICK)? {
            Event::Rows(output, batch) => Step::Rows(output, batch),
            Event::Rejects(path, lines) => {
                let written = self.rejects.get_mut(&path).map_or(Ok(()), |file| file.write_all(&lines));
                written.map(|()| Step::Idle).map_err(|error| Error::io(format!("write {}", path.display()), error))?
            }
            Event::Nothing => Step::Idle,
            Event::End => Step::End,
        })
    }

    /// Gives every row to `take`. Says whether the job ran to its end.
    fn drain(&mut self, mut take: impl FnMut(usize, RecordBatch) -> Result<()>) -> Result<bool> {
        loop {
            match self.step()? {
                Step::Rows(output, batch) => take(output, batch)?,
                Step::Idle => {}
                Step::End => return Ok(self.interrupted.is_none()),
            }
        }
    }

    pub fn collect(&mut self) -> Result<Vec<RecordBatch>> {
        let mut batches = vec![];
        let whole = self.drain(|_, batch| {
            batches.push(batch);
            Ok(())
        })?;
        if whole { Ok(batches) } else { Err(Error::interrupted()) }
    }
}

/// Runs a job whose outputs go to files. Outputs with one path share a file.
pub fn write(
    job: Job,
    targets: &[Options],
    mode: WriteMode,
    options: &tailrace_stream::Options,
    report: &Arc<Report>,
    shared: &Arc<Shared>,
) -> Result<()> {
    let endless = job.outputs.iter().any(|output| output.endless);
    let first = |output: usize| {
        targets.iter().position(|target| target.get("path") == targets[output].get("path")).unwrap_or(output)
    };
    let mut sinks = HashMap::new();
    for output in (0..targets.len()).filter(|output| first(*output) == *output) {
        let schema = Arc::new(arrow::datatypes::Schema::new(job.outputs[output].fields.clone()));
        sinks.insert(output, FileSink::create(&targets[output], schema, mode, endless)?);
    }
    let whole = Run::start(job, options, report, shared)?.drain(|output, batch| {
        shared.rows_out.fetch_add(batch.num_rows() as u64, Relaxed);
        sinks.get_mut(&first(output)).map_or(Ok(()), |sink| sink.write(&batch))
    })?;
    // Stopping is the only end that an endless job has. Any other would leave a file that only looks whole.
    if !whole && !endless {
        return Err(Error::interrupted());
    }
    sinks.into_values().try_for_each(FileSink::finish)
}

fn whole_columns(fields: &Fields, batches: &[RecordBatch]) -> Result<Vec<arrow::array::ArrayRef>> {
    let column =
        |index: usize| match batches.iter().map(|batch| batch.column(index).as_ref()).collect::<Vec<&dyn Array>>() {
            parts if parts.is_empty() => Ok(new_empty_array(fields[index].data_type())),
            parts => Ok(concat(&parts)?),
        };
    (0..fields.len()).map(column).collect()
}

/// An engine's first use of a `rejects` file empties it, and later ones add to it.
fn open_rejects(path: &Path, shared: &Shared) -> Result<File> {
    let failure = |error| Error::io(format!("write {}", path.display()), error);
    if shared.rejects_files.lock().insert(path.into()) {
        File::create(path).map_err(failure)?;
    }
    File::options().append(true).create(true).open(path).map_err(failure)
}
