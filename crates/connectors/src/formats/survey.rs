//! The interface between the `filesystem` connector and the formats of files.

use arrow::datatypes::Fields;
use tailrace_common::Result;
use tailrace_plan::source::{ColumnSearch, Partition, Sampled, ScanRequest, Statistics};

use crate::io::follow::FollowedFile;
use crate::io::listing::File;

/// The most files of a table that its types and spelling are inferred from.
const SAMPLE_FILES: usize = 20;

/// What a format has learnt from a sample of a table's files, and the means to read them.
pub trait Survey: Send + Sync {
    /// Returns the columns that the files hold.
    fn fields(&self) -> &Fields;

    /// Returns those columns together with any others in `files`, which the sample may have missed.
    fn all_fields(&self, files: &[File], search: &ColumnSearch) -> Result<Fields>;

    /// Returns what the sample showed of a column.
    fn sampled(&self, column: usize) -> Sampled;

    /// Returns true if the sample has values in one of some columns that a sample of more files might read differently.
    fn is_ambiguous(&self, _columns: &[usize]) -> bool {
        false
    }

    /// Returns estimates for one file, at a cost that does not grow with its size. A file that cannot be read has none.
    fn statistics(&self, file: &File) -> Option<Statistics>;

    /// Returns a partition for each of `files`, which may have appeared since the sample was taken.
    fn open(&self, request: &ScanRequest, files: &[File]) -> Result<Vec<Box<dyn Partition>>>;

    /// Returns a partition for each of some followed names. A format whose files cannot grow reads each of them once.
    fn follow(&self, request: &ScanRequest, logs: &[FollowedFile]) -> Result<Vec<Box<dyn Partition>>> {
        self.open(request, &Vec::from_iter(logs.iter().map(|log| log.file.clone())))
    }
}

/// Returns the files that a table is sampled from.
pub fn spread(files: &[File]) -> impl Iterator<Item = &File> {
    spread_over(files.len(), SAMPLE_FILES).map(|index| &files[index])
}

/// Returns up to `most` positions at even distances in `0..length`, including the first and the last.
pub fn spread_over(length: usize, most: usize) -> impl Iterator<Item = usize> {
    let count = length.min(most);
    (0..count).map(move |index| index * (length - 1) / (count - 1).max(1))
}
