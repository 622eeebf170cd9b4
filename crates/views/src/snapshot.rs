//! Arrangements at one instant, read on any thread.

use std::collections::HashMap;
use std::sync::Arc;

use differential_dataflow::consolidation::consolidate;
use differential_dataflow::trace::Builder;
use differential_dataflow::trace::implementations::BatchContainer;
use differential_dataflow::trace::implementations::spine_fueled::SpineBatch;
use tailrace_common::{Error, Result};
use tailrace_plan::view::Op;

use crate::arrangement::{Arrangement, Layout};
use crate::flat::Bytes;
use crate::host::{Report, Shard};
use crate::row::{self, Row};
use crate::trace::{Batch, Packer, Stored};
use crate::{Changes, Diff};

/// Every live arrangement, as of one commit.
#[derive(Clone, Default)]
pub struct World(HashMap<u64, Arc<Published>>);

#[derive(Clone)]
struct Published {
    layout: Arc<Layout>,
    /// The table or view that it has the rows of, if any.
    of: Option<u64>,
    lineage: Arc<[u64]>,
    inputs: Arc<[u64]>,
    shards: Vec<Shard>,
    /// Whether those have the rows of other processes too, and what the rows take there.
    is_whole: bool,
    abroad_bytes: u64,
    rows: Diff,
    /// Why one of its own expressions fails, and why one of its feeds has.
    error: Option<Error>,
    feed_error: Option<Error>,
}

impl World {
    /// Makes batches of the rows that followers have reported. Each of their workers has a shard here as it has there.
    pub(crate) fn copy(&self, arrangement: &Arrangement, reports: &mut [Report]) {
        for (worker, report) in reports.iter_mut().enumerate() {
            let Some(changes) = report.abroad.as_mut().and_then(|own| own.changes.as_mut()).map(std::mem::take) else {
                continue;
            };
            let mut all = Pending(self.0.get(&arrangement.id).map_or(vec![], |own| own.shards[worker].lock().clone()));
            report.fresh = Vec::from_iter(packed(&changes, arrangement.layout.keys));
            all.add(changes, arrangement.layout.keys);
            report.shard = Arc::new(all.0.into());
        }
    }

    pub(crate) fn update(&mut self, arrangement: &Arrangement, reports: &[Report]) {
        let mut errors: Vec<_> = reports.iter().flat_map(|report| &report.errors).collect();
        errors.sort_by_key(|(error, _)| error.message());
        let total = |errors: &[&(Error, Diff)]| errors.iter().fold(0, |sum: Diff, (_, count)| sum.wrapping_add(*count));
        // A row may come by one path of a join and go by another, which words its failure otherwise.
        let error = errors
            .chunk_by(|a, b| a.0.message() == b.0.message())
            .filter(|_| total(&errors) != 0)
            .max_by_key(|same| total(same))
            .map(|same| {
                same[0].0.clone().hint(format!("a row causes this in {}; it ends when that row goes", arrangement.name))
            });
        let (before, abroad) = (self.0.get(&arrangement.id), || reports.iter().flat_map(|own| &own.abroad));
        let published = Published {
            layout: arrangement.layout.clone(),
            of: if let Op::Stored(id) = arrangement.relation.op { Some(id) } else { None },
            lineage: arrangement.lineage.clone(),
            inputs: arrangement.inputs.clone(),
            shards: reports.iter().map(|report| report.shard.clone()).collect(),
            is_whole: abroad().all(|own| own.changes.is_some()),
            abroad_bytes: abroad().map(|own| own.bytes).sum(),
            rows: reports
                .iter()
                .fold(before.map_or(0, |before| before.rows), |rows, report| rows.wrapping_add(report.added)),
            error,
            feed_error: before.and_then(|before| before.feed_error.clone()),
        };
        self.0.insert(arrangement.id, Arc::new(published));
    }

    pub(crate) fn remove(&mut self, id: u64) {
        self.0.remove(&id);
    }

    pub(crate) fn fail(&mut self, feed: u64, error: &Error) {
        let fed = self.0.values_mut().filter(|own| own.inputs.contains(&feed));
        fed.for_each(|own| Arc::make_mut(own).feed_error = Some(error.clone()));
    }

    fn get(&self, id: u64) -> Result<&Published> {
        Ok(self
            .0
            .get(&id)
            .ok_or_else(|| Error::query("a table or view was dropped while it was read").coded("42P01"))?)
    }

    /// Fails if some row that an arrangement is made from makes an expression fail.
    pub(crate) fn check(&self, id: u64) -> Result<()> {
        let mut lineage = self.get(id)?.lineage.iter().filter_map(|id| self.0.get(id));
        lineage.find_map(|own| own.error.clone().or(own.feed_error.clone())).map_or(Ok(()), Err)
    }

    /// The number of an arrangement's rows.
    pub fn rows(&self, id: u64) -> Option<u64> {
        Some(self.0.get(&id)?.rows.max(0) as u64)
    }

    /// The bytes that its batches take, in all processes.
    pub fn size_bytes(&self, id: u64) -> Option<u64> {
        Some(self.0.get(&id)?.abroad_bytes + self.held_bytes(id))
    }

    /// Those in this one.
    pub(crate) fn held_bytes(&self, id: u64) -> u64 {
        let shards = self.0.get(&id).into_iter().flat_map(|own| &own.shards);
        shards.map(|shard| shard.lock().iter().map(Batch::size_bytes).sum::<usize>() as u64).sum()
    }

    /// The arrangements that have the rows of a table or a view, its own first.
    pub fn indexes(&self, id: u64) -> Vec<(u64, Arc<Layout>)> {
        let mut found: Vec<_> = self
            .0
            .iter()
            .filter(|(own, published)| **own == id || (published.of == Some(id) && published.is_whole))
            .collect();
        found.sort_by_key(|(own, _)| (**own != id, **own));
        found.into_iter().map(|(own, published)| (*own, published.layout.clone())).collect()
    }

    /// An arrangement's rows.
    pub fn snapshot(&self, id: u64) -> Result<Snapshot> {
        self.check(id)?;
        let own = Some(self.get(id)?)
            .filter(|own| own.is_whole)
            .ok_or_else(|| Error::internal("some rows are in other processes"))?;
        let shards = own.shards.iter().map(|shard| shard.lock().clone()).collect();
        Ok(Snapshot { layout: own.layout.clone(), shards, pending: vec![] })
    }
}

/// Changes to a table that are not committed yet, as batches that grow by doubling.
#[derive(Clone, Default)]
pub struct Pending(pub(crate) Vec<Batch>);

impl Pending {
    /// Takes changes whose key is so many first columns.
    pub fn add(&mut self, mut changes: Changes, keys: usize) {
        while let Some(last) = self.0.pop_if(|last| last.len() < 2 * changes.len()) {
            changes.extend(Pending(vec![last]).changes());
        }
        consolidate(&mut changes);
        self.0.extend(packed(&changes, keys));
    }

    /// All of them, in order, less those that cancel out.
    pub fn changes(&self) -> Changes {
        let (mut merge, mut changes) = (Merge::new(self.0.iter(), &[]), vec![]);
        while merge.next(|key, value, count| changes.push((Row::joined(key, value), count))) {}
        changes.retain(|(_, count)| *count != 0);
        changes
    }
}

/// A batch of changes that are in order, and whose key is so many first columns.
fn packed(changes: &Changes, keys: usize) -> Option<Batch> {
    let mut packer = Packer::default();
    for (row, diff) in changes {
        let (key, value) = row::split(row, keys);
        packer.add(key, value, 0, *diff);
    }
    packer.done().map(Batch::from)
}

/// One arrangement at one instant.
#[derive(Clone)]
pub struct Snapshot {
    /// Where its columns stand.
    pub layout: Arc<Layout>,
    shards: Vec<Vec<Batch>>,
    pending: Vec<Batch>,
}

impl Snapshot {
    /// As it would be after some changes.
    pub fn with(self, pending: &Pending) -> Snapshot {
        Snapshot { pending: pending.0.clone(), ..self }
    }

    /// All its rows, in order: the same on any number of workers.
    pub fn scan(&self) -> Scan {
        self.signed(1)
    }

    pub(crate) fn signed(&self, sign: Diff) -> Scan {
        Scan::new(self.shards.iter().flatten().chain(&self.pending), &[], sign)
    }

    /// All its rows, each once with its count.
    pub fn changes(&self) -> Changes {
        Pending(self.shards.iter().flatten().chain(&self.pending).cloned().collect()).changes()
    }

    /// The rows whose key starts with some values, in order.
    pub fn seek(&self, prefix: &[u8]) -> Scan {
        match row::values(prefix).count() == self.layout.keys {
            true => Scan::new(self.owner(prefix), prefix, 1),
            false => Scan::new(self.shards.iter().flatten().chain(&self.pending), prefix, 1),
        }
    }

    /// Fills `found` with what the rows of a key have after it, and their counts.
    pub fn find<'a>(&'a self, key: &[u8], found: &mut Vec<(&'a [u8], Diff)>) {
        found.clear();
        for batch in self.owner(key) {
            let at = batch.keys().seek(0, key);
            if batch.keys().try_at(at) == Some(key) {
                found.extend(batch.values_of(at).map(|value| (batch.values().at(value), batch.count(value))));
            }
        }
        consolidate(found);
        found.retain(|(_, count)| *count > 0);
    }

    fn owner<'a>(&'a self, key: &[u8]) -> impl Iterator<Item = &'a Batch> + use<'a> {
        self.shards[row::hash(key) as usize % self.shards.len()].iter().chain(&self.pending)
    }
}

struct Cursor {
    batch: Batch,
    key: usize,
    value: usize,
    /// The first key that is not wanted.
    end: usize,
}

impl Cursor {
    fn row(&self) -> (&[u8], &[u8]) {
        (self.batch.keys().at(self.key), self.batch.values().at(self.value))
    }

    fn compare(&self, other: &Cursor) -> std::cmp::Ordering {
        let ((key, value), (other_key, other_value)) = (self.row(), other.row());
        row::compare(key, other_key).then_with(|| row::compare(value, other_value))
    }
}

/// Cursors, the least last.
struct Merge(Vec<Cursor>);

impl Merge {
    fn new<'a>(batches: impl Iterator<Item = &'a Batch>, prefix: &[u8]) -> Merge {
        // No value starts with this byte.
        let past = [prefix, &[u8::MAX]].concat();
        let cursor = |batch: &Batch| {
            let key = batch.keys().seek(0, prefix);
            let end = batch.keys().seek(key, &past);
            (key < end).then(|| Cursor { batch: batch.clone(), key, value: batch.values_of(key).start, end })
        };
        let mut cursors: Vec<Cursor> = batches.filter_map(cursor).collect();
        cursors.sort_by(|a, b| b.compare(a));
        Merge(cursors)
    }

    /// Gives the next row's key, its other columns and its count, if there is one.
    fn next(&mut self, take: impl FnOnce(&[u8], &[u8], Diff)) -> bool {
        let Some(least) = self.0.last() else { return false };
        let first =
            self.0.len() - 1 - self.0.iter().rev().skip(1).take_while(|other| other.compare(least).is_eq()).count();
        let (key, value) = least.row();
        take(key, value, self.0[first..].iter().map(|cursor| cursor.batch.count(cursor.value)).sum());
        let mut at = first;
        while let Some(cursor) = self.0.get_mut(at) {
            cursor.value += 1;
            cursor.key += usize::from(cursor.value == cursor.batch.values_of(cursor.key).end);
            if cursor.key == cursor.end {
                self.0.remove(at);
                continue;
            }
            let passed = self.0[..at].iter().rev().take_while(|other| other.compare(&self.0[at]).is_lt()).count();
            self.0[at - passed..=at].rotate_right(1);
            at += 1;
        }
        true
    }
}

/// Rows in order, each as often as it counts.
pub struct Scan {
    merge: Merge,
    /// Only counts of this sign are wanted.
    sign: Diff,
    row: Vec<u8>,
    copies: Diff,
}

impl Scan {
    pub(crate) fn new<'a>(batches: impl Iterator<Item = &'a Batch>, prefix: &[u8], sign: Diff) -> Scan {
        Scan { merge: Merge::new(batches, prefix), sign, row: vec![], copies: 0 }
    }

    /// Whether a row is left.
    pub fn has_more(&mut self) -> bool {
        while self.copies <= 0 {
            let hold = |key: &[u8], value: &[u8], count: Diff| {
                self.row.clear();
                [key, value].iter().for_each(|part| self.row.extend_from_slice(part));
                self.copies = self.sign * count;
            };
            if !self.merge.next(hold) {
                return false;
            }
        }
        true
    }

    /// Adds rows until there are so many, or some megabytes of them.
    pub fn fill(&mut self, rows: &mut Bytes, most_rows: usize) {
        const MOST_BYTES: usize = 4 << 20;
        while rows.len() < most_rows && rows.size_bytes() < MOST_BYTES && self.has_more() {
            rows.push(&[&self.row]);
            self.copies -= 1;
        }
    }

    pub(crate) fn take(&mut self, most_rows: usize) -> Bytes {
        let mut rows = Bytes::default();
        self.fill(&mut rows, most_rows);
        rows
    }
}
