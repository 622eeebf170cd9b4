//! Stops a panic from reaching past the job that caused it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{Error, Result};

/// Turns a panic into an error, so that a bug or a library's assertion ends one job and no more.
pub fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error::internal(message.unwrap_or("a worker panicked")))
    })
}
