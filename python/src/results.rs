//! The outcome of a statement, as the Python package reads it.

use arrow::datatypes::SchemaRef;
use pyo3::prelude::*;
use tailrace::Rows;
use tailrace::frontend::{Job, Outcome, Polled};

use crate::batch::Batches;
use crate::{Held, raised, released};

#[pyclass(frozen)]
pub struct Reader {
    /// The statement's rows, until they end.
    rows: Held<Rows>,
    schema: SchemaRef,
    job: Option<Job>,
    #[pyo3(get)]
    is_unbounded: bool,
    /// The number of rows that the statement has written.
    #[pyo3(get)]
    written: Option<u64>,
}

impl Reader {
    pub fn new(outcome: Outcome) -> Reader {
        let (rows, written) = match outcome {
            Outcome::Rows(rows) => (Some(rows), None),
            Outcome::Done { rows, .. } => (None, rows),
        };
        let schema = rows.as_ref().map_or_else(|| arrow::datatypes::Schema::empty().into(), Rows::schema);
        let job = rows.as_ref().and_then(Rows::job);
        let is_unbounded = rows.as_ref().is_some_and(Rows::is_unbounded);
        Reader { rows: Held(rows.into()), schema, job, is_unbounded, written }
    }
}

#[pymethods]
impl Reader {
    /// Returns the result's columns, with no rows.
    fn empty(&self) -> Batches {
        Batches { schema: self.schema.clone(), batches: vec![] }
    }

    /// Fetches the rows that come within a short wait, and returns true if the result has ended. A changelog is fetched
    /// up to the end of a commit.
    ///
    /// Rows are given to `keep`, since Python drops a call's result if Ctrl-C has come during the call.
    fn poll(&self, py: Python, keep: &Bound<PyAny>) -> PyResult<bool> {
        let polled: Option<Batches> = released(py, || {
            let mut rows = self.rows.0.lock();
            let mut all = self.empty();
            while let Some(open) = rows.as_mut() {
                match open.poll()? {
                    Polled::Rows(batch) => all.batches.push(batch),
                    Polled::Idle => {}
                    Polled::End => *rows = None,
                }
                if rows.as_ref().is_some_and(|open| !(open.updates() && open.has_rows())) {
                    return Ok(Some(all));
                }
            }
            Ok(Some(all).filter(|all| !all.batches.is_empty()))
        })?;
        let Some(all) = polled else { return Ok(true) };
        if all.batches.iter().any(|batch| batch.num_rows() > 0) {
            keep.call1((all,))?;
        }
        Ok(false)
    }

    fn close(&self, py: Python) {
        py.detach(|| drop(self.rows.0.lock().take()))
    }

    #[getter]
    fn job_id(&self) -> Option<u64> {
        self.job.as_ref().map(Job::id)
    }

    /// Returns true if the statement has started a job that still runs. Raises the job's error if it has failed.
    fn job_runs(&self) -> PyResult<bool> {
        self.job
            .as_ref()
            .map_or(Some(Ok(())), Job::outcome)
            .map_or(Ok(true), |outcome| outcome.map(|()| false).map_err(raised))
    }
}
