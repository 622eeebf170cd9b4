//! The check by which long work on a statement's thread stops when it is cancelled.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tailrace_common::{Error, Result};

#[inline]
pub fn refuse_if_interrupted(interrupt: &AtomicBool) -> Result<()> {
    if interrupt.load(Relaxed) { Err(Error::interrupted()) } else { Ok(()) }
}
