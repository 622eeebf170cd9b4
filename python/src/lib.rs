//! The native part of the Python package. `tailrace/_native.pyi` lists it, and only that package uses it.
//!
//! Workers may need the GIL, for a user's function or to free a frame's buffer. So nothing here waits for the engine,
//! or drops a part of it, while it holds the GIL.

mod batch;
mod database;
mod results;
mod threads;
mod values;

use std::ffi::OsString;
use std::io::Write;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use pyo3::prelude::*;
use tailrace::{Error, Result};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The number of calls into Python that the engine's threads are in. The process would abort if Python ended during
/// one.
static CALLS: AtomicUsize = AtomicUsize::new(0);
static IS_ENDING: AtomicBool = AtomicBool::new(false);

/// Calls Python from one of the engine's threads, unless it is ending.
fn attached<T>(work: impl FnOnce(Python) -> T) -> Option<T> {
    struct Call;
    impl Drop for Call {
        fn drop(&mut self) {
            CALLS.fetch_sub(1, SeqCst);
        }
    }
    CALLS.fetch_add(1, SeqCst);
    let _call = Call;
    (!IS_ENDING.load(SeqCst)).then(|| Python::attach(work))
}

/// Waits for the threads that must not outlast Python: Kafka's, and those that are in a call into Python. No more such
/// calls begin.
#[pyfunction]
fn await_threads(py: Python) -> PyResult<()> {
    IS_ENDING.store(true, SeqCst);
    while CALLS.load(SeqCst) > 0 {
        py.detach(|| std::thread::sleep(Duration::from_millis(1)));
        py.check_signals()?;
    }
    py.detach(tailrace_connectors::await_kafka_clients);
    Ok(())
}

/// Converts an error to the Python exception for its kind.
fn raised(error: Error) -> PyErr {
    let arguments = (format!("{:?}", error.kind()), error.to_string(), error.sqlstate().to_owned());
    Python::attach(|py| py.import("tailrace._errors")?.call_method1("of_kind", arguments).map(PyErr::from_value))
        .unwrap_or_else(|error| error)
}

/// Runs `work` without the GIL.
fn released<T: Send>(py: Python, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    py.detach(work).map_err(raised)
}

/// Holds a part of the engine, and drops it without the GIL.
struct Held<T: Send>(parking_lot::Mutex<Option<T>>);

impl<T: Send> Held<T> {
    fn new(value: T) -> Held<T> {
        Held(Some(value).into())
    }
}

impl<T: Send> Drop for Held<T> {
    fn drop(&mut self) {
        let value = self.0.get_mut().take();
        Python::try_attach(|py| py.detach(|| drop(value)));
    }
}

/// Runs the command, and returns its status.
#[pyfunction]
fn main(py: Python, arguments: Vec<OsString>) -> u8 {
    let status = py.detach(|| tailrace_cli::main(arguments));
    let _ = std::io::stdout().flush();
    status
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<batch::Batches>()?;
    module.add_class::<database::Database>()?;
    module.add_class::<results::Reader>()?;
    module.add_function(wrap_pyfunction!(await_threads, module)?)?;
    module.add_function(wrap_pyfunction!(main, module)?)
}
