//! An engine, and one session of it.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use arrow::array::{ArrayData, ArrayRef, RecordBatch, make_array};
use arrow::datatypes::DataType;
use arrow_pyarrow::{FromPyArrow, ToPyArrow};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyIterator, PyTuple};
use tailrace::frontend::{self, Access, Outcome, Parameter, Session};
use tailrace::{Engine, Error, Result};
use tailrace_common::types;

use crate::batch::Batches;
use crate::results::Reader;
use crate::threads::ThreadPool;
use crate::{Held, attached, raised, released};

/// How often a wait looks for Ctrl-C.
const TICK: Duration = Duration::from_millis(50);
/// The most warnings that wait to be taken.
const MOST_WARNINGS: usize = 100;

/// The warnings that Python has not taken yet, and the number of further ones that were left out.
type Warnings = (Vec<String>, usize);

#[pyclass(frozen)]
pub struct Database {
    /// The session, until the connection is closed.
    session: Held<Arc<Session>>,
    warnings: Arc<Mutex<Warnings>>,
    threads: ThreadPool,
}

/// Returns the type of a parameter, given the name that `_values.py` has for it.
fn parameter_type(name: &str) -> Option<DataType> {
    if let Some(element) = name.strip_suffix("[]") {
        return Some(types::array_of(parameter_type(element).unwrap_or(DataType::Utf8)));
    }
    if let Some(scale) = name.strip_prefix("DECIMAL ") {
        return Some(DataType::Decimal128(38, scale.parse().ok()?));
    }
    let in_utc = DataType::Timestamp(arrow::datatypes::TimeUnit::Microsecond, Some("UTC".into()));
    let plain =
        [DataType::Boolean, DataType::Int32, DataType::Int64, DataType::Float64, DataType::Binary, DataType::Date32];
    plain.into_iter().chain([types::TIMESTAMP, in_utc, types::INTERVAL]).find(|ty| types::name(ty) == name)
}

/// A Python iterator that is released as soon as it is dropped, on whatever thread, so that a generator's `finally`
/// runs.
struct OwnedIterator(Option<Py<PyIterator>>);

impl OwnedIterator {
    fn get(&self) -> Option<&Py<PyIterator>> {
        self.0.as_ref()
    }
}

impl Drop for OwnedIterator {
    fn drop(&mut self) {
        attached(|_| drop(self.0.take()));
    }
}

/// Returns an exception's type and text.
fn exception_text(error: PyErr) -> String {
    error.to_string()
}

impl Database {
    fn session(&self) -> PyResult<Arc<Session>> {
        self.session.0.lock().clone().ok_or_else(|| raised(Error::query("the connection is closed").coded("08003")))
    }

    /// Runs `work` on another thread, so that this one can notice Ctrl-C. That interrupts only this work.
    fn interruptibly<T: Send + 'static>(
        &self,
        py: Python,
        work: impl FnOnce(&Session) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let session = self.session()?;
        py.detach(move || {
            let interrupt = session.new_interrupt();
            let (sender, receiver) = channel();
            let thread = self.threads.take()?;
            thread.start(move || {
                let outcome = work(&session);
                // The caller may close the connection once it has the outcome, and expects the session to end then.
                drop(session);
                let _ = sender.send(outcome);
            });
            let mut signalled = Ok(());
            loop {
                match receiver.recv_timeout(TICK) {
                    Ok(outcome) => {
                        self.threads.put_back(thread);
                        return signalled.and(outcome.map_err(raised));
                    }
                    Err(RecvTimeoutError::Disconnected) => {
                        return Err(raised(Error::internal("a statement has panicked")));
                    }
                    Err(RecvTimeoutError::Timeout) => {
                        signalled = signalled.and_then(|()| Python::attach(|py| py.check_signals()))
                    }
                }
                interrupt.fetch_or(signalled.is_err(), Relaxed);
            }
        })
    }
}

#[pymethods]
impl Database {
    #[new]
    fn new(py: Python, threads: Option<usize>, state: Option<PathBuf>) -> PyResult<Database> {
        let warnings = Arc::<Mutex<Warnings>>::default();
        let noted = warnings.clone();
        let note = move |warning: &str| {
            let (kept, more) = &mut *noted.lock();
            if kept.len() < MOST_WARNINGS {
                kept.push(warning.into());
            } else {
                *more += 1;
            }
        };
        let session = released(py, || {
            let engine = threads.map_or_else(Engine::new, Engine::with_threads)?;
            engine.on_warning(note.clone());
            let session = Session::open(&state.into_iter().try_fold(engine, Engine::with_state)?, Access::Operator);
            session.engine().on_warning(note);
            Ok(session)
        })?;
        Ok(Database { session: Held::new(session.into()), warnings, threads: ThreadPool::default() })
    }

    fn close(&self, py: Python) {
        let session = self.session.0.lock().take();
        self.threads.clear();
        if let Some(session) = session {
            py.detach(move || frontend::close(session.engine()));
        }
    }

    fn take_warnings(&self) -> Vec<String> {
        let (mut all, more) = std::mem::take(&mut *self.warnings.lock());
        if more > 0 {
            all.push(format!("{more} more warnings are left out; system.rejects counts all rows that were not used"));
        }
        all
    }

    fn set(&self, py: Python, name: String, value: String) -> PyResult<()> {
        self.interruptibly(py, move |session| session.engine().set(&name, &value))
    }

    /// Runs statements, and returns the reader of the last. Each parameter is its text and the name of its type.
    fn run(&self, py: Python, sql: String, parameters: Vec<(Option<String>, String)>) -> PyResult<Reader> {
        let parameters =
            Vec::from_iter(parameters.into_iter().map(|(text, ty)| Parameter { text, ty: parameter_type(&ty) }));
        self.interruptibly(py, move |session| {
            let mut script = session.script(&sql, &parameters)?;
            while let Some(outcome) = script.step().transpose()? {
                match outcome {
                    last if script.is_done() => return Ok(Reader::new(last)),
                    Outcome::Rows(rows) => rows.discard()?,
                    Outcome::Done { .. } => {}
                }
            }
            Ok(Reader::new(Outcome::Done { command: "", rows: None }))
        })
    }

    fn insert(&self, py: Python, table: String, rows: &Batches) -> PyResult<u64> {
        let batches = rows.batches.clone();
        self.interruptibly(py, move |session| session.engine().insert(&table, batches))
    }

    fn insert_json(&self, py: Python, table: String, json: PyBackedBytes) -> PyResult<u64> {
        self.interruptibly(py, move |session| session.upload(&table, "json", &json))
    }

    /// Reads JSON objects into batches, with the columns of `like`, or else with inferred ones.
    fn decode(&self, py: Python, json: &[u8], like: Option<&Batches>) -> PyResult<Batches> {
        let session = self.session()?;
        let fields = like.map(|like| like.schema.fields().clone());
        released(py, move || session.decode(json, fields).map(|(schema, batches)| Batches { schema, batches }))
    }

    fn register(&self, py: Python, name: String, rows: &Batches) -> PyResult<()> {
        let schema = rows.schema.clone();
        let batches = rows.batches.clone();
        self.interruptibly(py, move |session| session.engine().register(&name, schema, batches))
    }

    /// Registers an iterator of batches, which have the columns of `like`.
    fn register_iterator(&self, py: Python, name: String, like: &Batches, iterator: Py<PyIterator>) -> PyResult<()> {
        let iterator = OwnedIterator(Some(iterator));
        let pull = move || {
            let next = |py: Python| {
                iterator
                    .get()?
                    .bind(py)
                    .clone()
                    .next()
                    .map(|item| Ok(item?.cast_into::<Batches>()?.get().batches.clone()))
            };
            attached(|py| next(py).map(|item| item.map_err(exception_text))).flatten()
        };
        let each = |pulled: Result<Vec<RecordBatch>, String>| match pulled {
            Ok(batches) => Vec::from_iter(batches.into_iter().map(Ok)),
            Err(cause) => vec![Err(Error::data(format!("the iterator has failed: {cause}")).coded("38000"))],
        };
        let schema = like.schema.clone();
        self.interruptibly(py, move |session| {
            session.register(&name, &schema, Box::new(std::iter::from_fn(pull).flat_map(each)))
        })
    }

    /// Registers a function that takes and returns PyArrow's arrays. The columns of `types` are its parameters and then
    /// its result.
    fn create_function(&self, py: Python, name: String, types: &Batches, function: Py<PyAny>) -> PyResult<()> {
        let mut types = Vec::from_iter(types.schema.fields().iter().map(|field| field.data_type().clone()));
        let result = types.pop().unwrap_or(DataType::Null);
        let call = move |py: Python, args: &[ArrayRef]| {
            let args = args.iter().map(|arg| arg.to_data().to_pyarrow(py)).collect::<PyResult<Vec<_>>>()?;
            ArrayData::from_pyarrow_bound(&function.bind(py).call1(PyTuple::new(py, args)?)?).map(make_array)
        };
        self.interruptibly(py, move |session| {
            session.engine().create_function(&name, &types, result, move |args| {
                Ok(attached(|py| call(py, args).map_err(exception_text)).ok_or("Python has ended")??)
            })
        })
    }
}
