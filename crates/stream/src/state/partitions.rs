//! Spill partitions: unordered rows that are split by key into buckets, and then processed a bucket at a time.
//!
//! A bucket fits the cache if it can. If any of the rows have spilled, the buckets are on disk too.

use tailrace_common::Result;
use tailrace_exec::batch::Batch;
use tailrace_plan::job::Slot;

use crate::state::disk::{Disk, Run};
use crate::state::hash::{hashes, split};

pub const MAX_BUCKETS: usize = 512;
const BUCKET_ROWS: usize = 1 << 14;
/// The number of buckets for rows that spill before their total is known.
const EARLY_BUCKETS: usize = 256;
const MIN_SPLIT_BYTES: usize = 4 << 20;

/// Runs of rows, some of which may already be in buckets.
#[derive(Default)]
pub struct SpillPartitions {
    /// The runs that are in no bucket yet.
    loose: Vec<Run>,
    buckets: Vec<Vec<Run>>,
    pub rows: usize,
    pub bytes: usize,
    pub is_spilled: bool,
}

impl FromIterator<Run> for SpillPartitions {
    fn from_iter<I: IntoIterator<Item = Run>>(runs: I) -> SpillPartitions {
        let mut partitions = SpillPartitions::default();
        runs.into_iter().for_each(|run| partitions.push(run));
        partitions
    }
}

impl SpillPartitions {
    pub fn push(&mut self, run: Run) {
        (self.rows, self.bytes, self.is_spilled) =
            (self.rows + run.rows(), self.bytes + run.bytes(), self.is_spilled || run.is_spilled());
        self.loose.push(run);
    }

    pub fn append(&mut self, mut other: SpillPartitions) {
        if self.buckets.len() < other.buckets.len() {
            std::mem::swap(self, &mut other);
        }
        (self.rows, self.bytes, self.is_spilled) =
            (self.rows + other.rows, self.bytes + other.bytes, self.is_spilled || other.is_spilled);
        if self.buckets.len() == other.buckets.len() {
            self.buckets.iter_mut().zip(other.buckets.drain(..)).for_each(|(runs, more)| runs.extend(more));
        }
        self.loose.extend(other.into_runs());
    }

    pub fn into_runs(self) -> impl Iterator<Item = Run> {
        self.buckets.into_iter().flatten().chain(self.loose)
    }

    pub fn runs(&self) -> impl Iterator<Item = &Run> {
        self.buckets.iter().flatten().chain(&self.loose)
    }

    pub fn resident_bytes(&self) -> usize {
        self.runs().map(Run::resident_bytes).sum()
    }

    /// Returns the runs of a bucket.
    pub fn bucket(&self, bucket: usize) -> &[Run] {
        &self.buckets[bucket]
    }

    /// Cuts the rows into buckets regardless of their keys, with at least `min_rows` in all but the last. Returns the
    /// number of buckets.
    pub fn cut(&mut self, min_rows: usize) -> usize {
        let mut bucket = vec![];
        let mut rows = 0;
        for run in std::mem::take(&mut self.loose) {
            if rows >= min_rows {
                self.buckets.push(std::mem::take(&mut bucket));
                rows = 0;
            }
            rows += bucket.push_mut(run).rows();
        }
        self.buckets.push(bucket);
        self.buckets.len()
    }

    /// Makes `count` buckets that each hold all the rows.
    pub fn repeat(&mut self, count: usize) {
        self.buckets = vec![std::mem::take(&mut self.loose); count];
    }

    /// Removes and returns the last bucket.
    pub fn pop(&mut self) -> Option<Vec<Run>> {
        self.buckets.pop()
    }

    /// Replaces the runs of a bucket, and returns the old ones.
    pub fn replace(&mut self, bucket: usize, runs: Vec<Run>) -> Vec<Run> {
        let total =
            |runs: &[Run]| runs.iter().fold((0, 0), |(rows, bytes), run| (rows + run.rows(), bytes + run.bytes()));
        let (old, new) = (total(&self.buckets[bucket]), total(&runs));
        (self.rows, self.bytes) = (self.rows + new.0 - old.0, (self.bytes + new.1).saturating_sub(old.1));
        std::mem::replace(&mut self.buckets[bucket], runs)
    }
}

/// Splits one worker's rows into buckets by key.
pub struct BucketSplitter {
    /// The slots of the keys. The two sides of a join have them in different slots.
    pub keys: Vec<Slot>,
    pub workers: usize,
    pub disk: Disk,
}

impl BucketSplitter {
    /// Returns the number of buckets for sets of rows that are processed together.
    pub fn count<'a>(&self, all: impl Iterator<Item = &'a SpillPartitions> + Clone) -> usize {
        let (rows, bytes) =
            all.clone().fold((0, 0), |(rows, bytes), partitions| (rows + partitions.rows, bytes + partitions.bytes));
        let for_limit = (bytes / (2 * self.disk.unit_bytes())).next_power_of_two().min(MAX_BUCKETS);
        let for_cache = match all.clone().map(|partitions| partitions.buckets.len()).max() {
            Some(made @ 2..) => made,
            _ if rows <= 8 * BUCKET_ROWS => 1,
            _ => (rows / BUCKET_ROWS).next_power_of_two().min(MAX_BUCKETS),
        };
        if self.keys.is_empty() { 1 } else { for_limit.max(for_cache) }
    }

    /// Puts all the rows into `count` buckets.
    pub fn spread(&mut self, partitions: &mut SpillPartitions, count: usize) -> Result<()> {
        if partitions.buckets.len() != count {
            let earlier = std::mem::replace(&mut partitions.buckets, vec![vec![]; count]);
            partitions.loose.extend(earlier.into_iter().flatten());
        }
        if count == 1 {
            partitions.buckets[0].append(&mut partitions.loose);
        }
        // Runs are concatenated first, so that the parts are not tiny. A long run may be in bucket order already.
        let is_spilled = partitions.is_spilled;
        let max_bytes = MIN_SPLIT_BYTES.max(2 * self.disk.unit_bytes());
        let joins = |rows, run: &Run| {
            if is_spilled { rows < 2048 * count } else { rows < 512 * count && run.rows() < BUCKET_ROWS }
        };
        for batch in joined(std::mem::take(&mut partitions.loose), max_bytes, joins) {
            let batch = batch?;
            if batch.rows == 0 {
                continue;
            }
            // The upper bits of a hash may have chosen the worker, so the multiplication shifts them out.
            let mut hashes = hashes(&batch, &self.keys)?;
            hashes.iter_mut().for_each(|hash| *hash = hash.wrapping_mul(self.workers as u32));
            let parts = split(&batch, hashes, count, 1)?.into_iter().enumerate().filter(|(_, part)| part.rows > 0);
            let (numbers, parts): (Vec<usize>, Vec<Batch>) = parts.unzip();
            let parts = if partitions.is_spilled {
                self.disk.write(parts)?
            } else {
                parts.into_iter().map(Run::InMemory).collect()
            };
            numbers.into_iter().zip(parts).for_each(|(bucket, part)| partitions.buckets[bucket].push(part));
        }
        Ok(())
    }

    /// Moves rows to disk. Many rows are split into buckets on the way, which saves writing them again later.
    pub fn spill(&mut self, partitions: &mut SpillPartitions) -> Result<()> {
        partitions.is_spilled = true;
        let rows: usize = partitions.loose.iter().filter(|run| !run.is_spilled()).map(Run::rows).sum();
        if !self.keys.is_empty() && rows >= EARLY_BUCKETS * 256 {
            self.spread(partitions, partitions.buckets.len().max(EARLY_BUCKETS))?;
        }
        for runs in partitions.buckets.iter_mut().chain([&mut partitions.loose]) {
            let resident = runs.extract_if(.., |run| !run.is_spilled()).collect();
            for batch in joined(resident, self.disk.unit_bytes() / 4, |_, _| true) {
                runs.push(self.disk.write_one(batch?)?);
            }
        }
        Ok(())
    }
}

/// Loads runs and concatenates neighbours into batches of about `max_bytes`. `joins` says whether a run may be added to
/// a batch that has a given number of rows.
pub fn joined(
    runs: Vec<Run>,
    max_bytes: usize,
    joins: impl Fn(usize, &Run) -> bool,
) -> impl Iterator<Item = Result<Batch>> {
    let mut runs = runs.into_iter().peekable();
    std::iter::from_fn(move || {
        let first = runs.next()?;
        let mut rows = first.rows();
        let mut bytes = first.bytes();
        let mut joined_runs = vec![first];
        while let Some(run) = runs.next_if(|run| bytes < max_bytes && joins(rows, run)) {
            (rows, bytes) = (rows + run.rows(), bytes + run.bytes());
            joined_runs.push(run);
        }
        Some(joined_runs.into_iter().map(Run::load).collect::<Result<_>>().and_then(Batch::concat))
    })
}
