//! Rows in no order, which are split by key into buckets and then dealt with a bucket at a time.
//!
//! A bucket fits the cache if it can. If any of the rows have spilled, the buckets are on disk too.

use tailrace_common::Result;
use tailrace_exec::batch::Batch;
use tailrace_plan::job::Slot;

use crate::exchange::hash::{hashes, split};
use crate::state::disk::{Disk, Run};

pub const MOST_BUCKETS: usize = 512;
const BUCKET_ROWS: usize = 1 << 14;
/// The buckets of rows that spill before it is known how many there will be.
const EARLY_BUCKETS: usize = 256;
const LEAST_SPLIT_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct Pile {
    /// The runs that are in no bucket yet.
    loose: Vec<Run>,
    buckets: Vec<Vec<Run>>,
    pub rows: usize,
    pub bytes: usize,
    pub is_cold: bool,
}

impl FromIterator<Run> for Pile {
    fn from_iter<I: IntoIterator<Item = Run>>(runs: I) -> Pile {
        let mut pile = Pile::default();
        runs.into_iter().for_each(|run| pile.push(run));
        pile
    }
}

impl Pile {
    pub fn push(&mut self, run: Run) {
        (self.rows, self.bytes, self.is_cold) =
            (self.rows + run.rows(), self.bytes + run.bytes(), self.is_cold || run.is_cold());
        self.loose.push(run);
    }

    pub fn append(&mut self, mut other: Pile) {
        if self.buckets.len() < other.buckets.len() {
            std::mem::swap(self, &mut other);
        }
        (self.rows, self.bytes, self.is_cold) =
            (self.rows + other.rows, self.bytes + other.bytes, self.is_cold || other.is_cold);
        if self.buckets.len() == other.buckets.len() {
            self.buckets.iter_mut().zip(other.buckets.drain(..)).for_each(|(own, more)| own.extend(more));
        }
        self.loose.extend(other.into_runs());
    }

    pub fn into_runs(self) -> impl Iterator<Item = Run> {
        self.buckets.into_iter().flatten().chain(self.loose)
    }

    pub fn runs(&self) -> impl Iterator<Item = &Run> {
        self.buckets.iter().flatten().chain(&self.loose)
    }

    pub fn hot_bytes(&self) -> usize {
        self.runs().map(Run::hot_bytes).sum()
    }

    /// The runs of a bucket, which stay.
    pub fn bucket(&self, bucket: usize) -> &[Run] {
        &self.buckets[bucket]
    }

    /// Makes buckets of any of its rows, with at least so many in all but one. Says how many there are.
    pub fn cut(&mut self, least_rows: usize) -> usize {
        let (mut bucket, mut rows) = (vec![], 0);
        for run in std::mem::take(&mut self.loose) {
            if rows >= least_rows {
                self.buckets.push(std::mem::take(&mut bucket));
                rows = 0;
            }
            rows += bucket.push_mut(run).rows();
        }
        self.buckets.push(bucket);
        self.buckets.len()
    }

    /// Makes so many buckets that each have all its rows.
    pub fn repeat(&mut self, count: usize) {
        self.buckets = vec![std::mem::take(&mut self.loose); count];
    }

    /// Gives up its last bucket.
    pub fn pop(&mut self) -> Option<Vec<Run>> {
        self.buckets.pop()
    }

    /// Gives up the runs of a bucket, and takes others for it.
    pub fn replace(&mut self, bucket: usize, runs: Vec<Run>) -> Vec<Run> {
        let total =
            |runs: &[Run]| runs.iter().fold((0, 0), |(rows, bytes), run| (rows + run.rows(), bytes + run.bytes()));
        let (old, new) = (total(&self.buckets[bucket]), total(&runs));
        (self.rows, self.bytes) = (self.rows + new.0 - old.0, (self.bytes + new.1).saturating_sub(old.1));
        std::mem::replace(&mut self.buckets[bucket], runs)
    }
}

/// How one worker splits its keys.
pub struct Buckets {
    /// Where the keys are. A join's sides have them in different slots.
    pub keys: Vec<Slot>,
    pub workers: usize,
    pub disk: Disk,
}

impl Buckets {
    /// How many buckets piles need that are dealt with together.
    pub fn count<'a>(&self, piles: impl Iterator<Item = &'a Pile> + Clone) -> usize {
        let (rows, bytes) = piles.clone().fold((0, 0), |(rows, bytes), pile| (rows + pile.rows, bytes + pile.bytes));
        let for_limit = (bytes / (2 * self.disk.unit_bytes())).next_power_of_two().min(MOST_BUCKETS);
        let for_cache = match piles.clone().map(|pile| pile.buckets.len()).max() {
            Some(made @ 2..) => made,
            _ if rows <= 8 * BUCKET_ROWS => 1,
            _ => (rows / BUCKET_ROWS).next_power_of_two().min(MOST_BUCKETS),
        };
        if self.keys.is_empty() { 1 } else { for_limit.max(for_cache) }
    }

    /// Puts all of a pile's rows in so many buckets.
    pub fn spread(&mut self, pile: &mut Pile, count: usize) -> Result<()> {
        if pile.buckets.len() != count {
            let earlier = std::mem::replace(&mut pile.buckets, vec![vec![]; count]);
            pile.loose.extend(earlier.into_iter().flatten());
        }
        if count == 1 {
            pile.buckets[0].append(&mut pile.loose);
        }
        // Enough is split at once that the parts are not tiny. A long run may be in order already.
        let (is_cold, most_bytes) = (pile.is_cold, LEAST_SPLIT_BYTES.max(2 * self.disk.unit_bytes()));
        let joins = |rows, run: &Run| {
            if is_cold { rows < 2048 * count } else { rows < 512 * count && run.rows() < BUCKET_ROWS }
        };
        for frame in joined(std::mem::take(&mut pile.loose), most_bytes, joins) {
            let frame = frame?;
            if frame.rows == 0 {
                continue;
            }
            // The upper bits of a hash may have chosen the worker.
            let mut hashes = hashes(&frame, &self.keys)?;
            hashes.iter_mut().for_each(|hash| *hash = hash.wrapping_mul(self.workers as u32));
            let parts = split(&frame, hashes, count, 1)?.into_iter().enumerate().filter(|(_, part)| part.rows > 0);
            let (numbers, parts): (Vec<usize>, Vec<Batch>) = parts.unzip();
            let parts = if pile.is_cold { self.disk.write(parts)? } else { parts.into_iter().map(Run::Hot).collect() };
            numbers.into_iter().zip(parts).for_each(|(bucket, part)| pile.buckets[bucket].push(part));
        }
        Ok(())
    }

    /// Moves a pile to disk. A large one goes into buckets on its way, which saves writing it again.
    pub fn spill(&mut self, pile: &mut Pile) -> Result<()> {
        pile.is_cold = true;
        let rows: usize = pile.loose.iter().filter(|run| !run.is_cold()).map(Run::rows).sum();
        if !self.keys.is_empty() && rows >= EARLY_BUCKETS * 256 {
            self.spread(pile, pile.buckets.len().max(EARLY_BUCKETS))?;
        }
        for runs in pile.buckets.iter_mut().chain([&mut pile.loose]) {
            let hot = runs.extract_if(.., |run| !run.is_cold()).collect();
            for frame in joined(hot, self.disk.unit_bytes() / 4, |_, _| true) {
                runs.push(self.disk.write_one(frame?)?);
            }
        }
        Ok(())
    }
}

/// Runs, loaded and joined in turn into frames of about so many bytes. `joins` says whether one may join so many rows.
pub fn joined(
    runs: Vec<Run>,
    most_bytes: usize,
    joins: impl Fn(usize, &Run) -> bool,
) -> impl Iterator<Item = Result<Batch>> {
    let mut runs = runs.into_iter().peekable();
    std::iter::from_fn(move || {
        let first = runs.next()?;
        let (mut rows, mut bytes, mut some) = (first.rows(), first.bytes(), vec![first]);
        while let Some(run) = runs.next_if(|run| bytes < most_bytes && joins(rows, run)) {
            (rows, bytes) = (rows + run.rows(), bytes + run.bytes());
            some.push(run);
        }
        Some(some.into_iter().map(Run::load).collect::<Result<_>>().and_then(Batch::concat))
    })
}
