//! A table whose rows an earlier job of the same statement computes.

use std::sync::{Arc, OnceLock};

use tailrace_common::{Error, Result};

use super::memory::Batches;
use super::{Partition, ScanRequest, Source, Statistics};

/// The result of a [`SharedJob`](crate::job::SharedJob), as a source.
pub struct SharedResult {
    expected: Arc<Statistics>,
    rows: OnceLock<Batches>,
}

impl SharedResult {
    /// Makes a result that has no rows yet, given what the optimiser expects of them.
    pub fn new(expected: Statistics) -> SharedResult {
        SharedResult { expected: expected.into(), rows: OnceLock::new() }
    }

    /// Stores the rows, which must happen once, and before anything reads them.
    pub fn fill(&self, rows: Batches) -> Result<()> {
        self.rows.set(rows).map_err(|_| Error::internal("a shared result is computed twice"))
    }
}

impl Source for SharedResult {
    fn open(&self, request: &ScanRequest) -> Result<Vec<Box<dyn Partition>>> {
        self.rows.get().ok_or_else(|| Error::internal("a shared result is read before it is computed"))?.open(request)
    }

    fn size_bytes(&self) -> Option<u64> {
        self.rows.get().map_or(Some(0), Batches::size_bytes)
    }

    fn statistics(&self) -> Option<Arc<Statistics>> {
        Some(self.expected.clone())
    }
}
