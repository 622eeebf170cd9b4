//! What a statement gives.

use arrow::datatypes::SchemaRef;
use pyo3::prelude::*;
use tailrace::Rows;
use tailrace::frontend::{Job, Outcome, Polled};

use crate::batch::Batches;
use crate::{Held, raised, released};

#[pyclass(frozen)]
pub struct Reader {
    /// Until their end.
    rows: Held<Rows>,
    schema: SchemaRef,
    job: Option<Job>,
    #[pyo3(get)]
    is_unbounded: bool,
    /// The rows that it has written.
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
        let (job, is_unbounded) = (rows.as_ref().and_then(Rows::job), rows.as_ref().is_some_and(Rows::is_unbounded));
        Reader { rows: Held(rows.into()), schema, job, is_unbounded, written }
    }
}

#[pymethods]
impl Reader {
    /// Its columns, with no rows.
    fn empty(&self) -> Batches {
        Batches { schema: self.schema.clone(), batches: vec![] }
    }

    /// Waits a moment at most, and says whether the rows have ended. A changelog comes up to a consistent instant.
    ///
    /// Rows are given to `keep`, since Python drops a call's result if Ctrl-C has come during the call.
    fn poll(&self, py: Python, keep: &Bound<PyAny>) -> PyResult<bool> {
        let polled: Option<Batches> = released(py, || {
            let (mut rows, mut all) = (self.rows.0.lock(), self.empty());
            while let Some(own) = rows.as_mut() {
                match own.poll()? {
                    Polled::Rows(batch) => all.batches.push(batch),
                    Polled::Idle => {}
                    Polled::End => *rows = None,
                }
                if rows.as_ref().is_some_and(|own| !(own.updates() && own.has_rows())) {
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

    /// Whether it has a job that still runs. It raises the failure of one that has ended.
    fn job_runs(&self) -> PyResult<bool> {
        self.job
            .as_ref()
            .map_or(Some(Ok(())), Job::outcome)
            .map_or(Ok(true), |outcome| outcome.map(|()| false).map_err(raised))
    }
}
