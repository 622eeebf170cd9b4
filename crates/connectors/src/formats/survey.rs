//! What a format has learnt from a sample of a table's files.

use arrow::datatypes::Fields;
use tailrace_common::Result;
use tailrace_plan::source::{ColumnSearch, Partition, Sampled, ScanRequest};

use crate::io::listing::File;

/// The most files of a table that are sampled.
const SAMPLE_FILES: usize = 20;

/// Files of one format that have been looked into.
pub trait Survey: Send + Sync {
    /// The columns that the files hold.
    fn fields(&self) -> &Fields;
    /// The same with all that any of the files has besides, which a sample may have missed.
    fn all_fields(&self, files: &[File], census: &ColumnSearch) -> Result<Fields>;
    fn sampled(&self, column: usize) -> Sampled;
    /// A partition for each of some files, which may have come since.
    fn open(&self, request: &ScanRequest, files: &[File]) -> Result<Vec<Box<dyn Partition>>>;
}

/// Some files from across a table, the first and the last among them.
pub fn spread(files: &[File]) -> impl Iterator<Item = &File> {
    let count = files.len().min(SAMPLE_FILES);
    (0..count).map(move |index| &files[index * (files.len() - 1) / (count - 1).max(1)])
}
