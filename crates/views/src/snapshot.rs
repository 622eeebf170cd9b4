//! Snapshots: the arrangements as of one commit, which any thread can read.

use std::collections::HashMap;
use std::sync::Arc;

use differential_dataflow::consolidation::consolidate;

use tailrace_common::{Error, Result};
use tailrace_plan::view::Op;

use crate::arrangement::{Arrangement, Layout};
use crate::mapper::{BoundRow, RangeLookup};
use crate::protocol::{Report, Shard};
use crate::trace::{Batch, BatchAccess, Bytes, Pending, Scan, build_batch};
use crate::{Changes, Diff, row};

/// Every live arrangement, as of one commit.
#[derive(Clone, Default)]
pub struct Snapshot(HashMap<u64, Arc<ArrangementState>>);

/// One arrangement's batches and errors as of one commit.
#[derive(Clone)]
struct ArrangementState {
    layout: Arc<Layout>,
    /// The table or view whose rows it holds, if any.
    of: Option<u64>,
    lineage: Arc<[u64]>,
    inputs: Arc<[u64]>,
    shards: Vec<Shard>,
    /// True if `shards` include the rows of other processes.
    is_whole: bool,
    /// The memory that the arrangement takes in other processes.
    remote_bytes: u64,
    rows: Diff,
    /// The error of one of the arrangement's own expressions, and that of one of its feeds.
    error: Option<Error>,
    feed_error: Option<Error>,
}

impl Snapshot {
    /// Turns the changes that followers have reported into batches. Each remote worker has a shard here, as it has
    /// there.
    pub(crate) fn copy(&self, arrangement: &Arrangement, reports: &mut [Report]) {
        for (worker, report) in reports.iter_mut().enumerate() {
            let Some(changes) = report.remote.as_mut().and_then(|remote| remote.changes.as_mut()).map(std::mem::take)
            else {
                continue;
            };
            let mut all = Pending(
                self.0.get(&arrangement.id).map_or(vec![], |published| published.shards[worker].lock().clone()),
            );
            report.fresh = Vec::from_iter(build_batch(&changes, arrangement.layout.keys));
            all.add(changes, arrangement.layout.keys);
            report.shard = Arc::new(all.0.into());
        }
    }

    pub(crate) fn update(&mut self, arrangement: &Arrangement, reports: &[Report]) {
        let mut errors: Vec<_> = reports.iter().flat_map(|report| &report.errors).collect();
        errors.sort_by_key(|(error, _)| error.message());
        let total = |errors: &[&(Error, Diff)]| errors.iter().fold(0, |sum: Diff, (_, count)| sum.wrapping_add(*count));
        // A row may be inserted by one path of a join and deleted by another, whose error has different words, so only
        // the total count decides whether there is an error.
        let error = errors
            .chunk_by(|a, b| a.0.message() == b.0.message())
            .filter(|_| total(&errors) != 0)
            .max_by_key(|same| total(same))
            .map(|same| {
                same[0].0.clone().hint(format!("a row causes this in {}; it ends when that row goes", arrangement.name))
            });
        let before = self.0.get(&arrangement.id);
        let remote = || reports.iter().flat_map(|report| &report.remote);
        let published = ArrangementState {
            layout: arrangement.layout.clone(),
            of: if let Op::Stored(id) = arrangement.relation.op { Some(id) } else { None },
            lineage: arrangement.lineage.clone(),
            inputs: arrangement.inputs.clone(),
            shards: reports.iter().map(|report| report.shard.clone()).collect(),
            is_whole: remote().all(|remote| remote.changes.is_some()),
            remote_bytes: remote().map(|remote| remote.bytes).sum(),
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
        let fed = self.0.values_mut().filter(|published| published.inputs.contains(&feed));
        fed.for_each(|published| Arc::make_mut(published).feed_error = Some(error.clone()));
    }

    fn get(&self, id: u64) -> Result<&ArrangementState> {
        Ok(self
            .0
            .get(&id)
            .ok_or_else(|| Error::query("a table or view was dropped while it was read").coded("42P01"))?)
    }

    /// Fails if an expression fails on some row that the arrangement depends on, or if one of its feeds has failed.
    pub(crate) fn check(&self, id: u64) -> Result<()> {
        let mut lineage = self.get(id)?.lineage.iter().filter_map(|id| self.0.get(id));
        lineage.find_map(|published| published.error.clone().or(published.feed_error.clone())).map_or(Ok(()), Err)
    }

    /// Returns the number of an arrangement's rows.
    pub fn rows(&self, id: u64) -> Option<u64> {
        Some(self.0.get(&id)?.rows.max(0) as u64)
    }

    /// Returns the memory that an arrangement's batches take in all processes.
    pub fn size_bytes(&self, id: u64) -> Option<u64> {
        Some(self.0.get(&id)?.remote_bytes + self.held_bytes(id))
    }

    /// Returns the memory that an arrangement's batches take in this process.
    pub(crate) fn held_bytes(&self, id: u64) -> u64 {
        let shards = self.0.get(&id).into_iter().flat_map(|published| &published.shards);
        shards.map(|shard| shard.lock().iter().map(Batch::size_bytes).sum::<usize>() as u64).sum()
    }

    /// Returns the arrangements that hold the rows of a table or a view, with its primary one first.
    pub fn indexes(&self, id: u64) -> Vec<(u64, Arc<Layout>)> {
        let mut found: Vec<_> = self
            .0
            .iter()
            .filter(|(index, published)| **index == id || (published.of == Some(id) && published.is_whole))
            .collect();
        found.sort_by_key(|(index, _)| (**index != id, **index));
        found.into_iter().map(|(index, published)| (*index, published.layout.clone())).collect()
    }

    /// Returns one arrangement's rows, or the error that reading them meets.
    pub fn arrangement(&self, id: u64) -> Result<ArrangementSnapshot> {
        self.check(id)?;
        let published = Some(self.get(id)?)
            .filter(|published| published.is_whole)
            .ok_or_else(|| Error::internal("some rows are in other processes"))?;
        let shards = published.shards.iter().map(|shard| shard.lock().clone()).collect();
        Ok(ArrangementSnapshot { layout: published.layout.clone(), shards, pending: vec![] })
    }
}

/// One arrangement as of one commit.
#[derive(Clone)]
pub struct ArrangementSnapshot {
    /// The order of the columns in the stored rows.
    pub layout: Arc<Layout>,
    shards: Vec<Vec<Batch>>,
    pending: Vec<Batch>,
}

impl ArrangementSnapshot {
    /// Returns the snapshot with uncommitted changes applied on top.
    pub fn with(self, pending: &Pending) -> ArrangementSnapshot {
        ArrangementSnapshot { pending: pending.0.clone(), ..self }
    }

    /// Scans all the rows in order, which is the same for any number of workers.
    pub fn scan(&self) -> Scan {
        self.signed(1)
    }

    pub(crate) fn signed(&self, sign: Diff) -> Scan {
        Scan::new(self.shards.iter().flatten().chain(&self.pending), &[], sign)
    }

    /// Returns each distinct row with its count.
    pub fn changes(&self) -> Changes {
        Pending(self.shards.iter().flatten().chain(&self.pending).cloned().collect()).changes()
    }

    /// Scans the rows whose key starts with `prefix`, in order.
    pub fn seek(&self, prefix: &[u8]) -> Scan {
        match row::values(prefix).count() == self.layout.keys {
            true => Scan::new(self.owner(prefix), prefix, 1),
            false => Scan::new(self.shards.iter().flatten().chain(&self.pending), prefix, 1),
        }
    }

    /// Fills `found` with the non-key columns of the rows that have `key`, and their counts.
    pub fn find<'a>(&'a self, key: &[u8], found: &mut Vec<(&'a [u8], Diff)>) {
        found.clear();
        for (batch, at) in self.batches_with(key) {
            found.extend(batch.values_of(at).map(|value| (batch.values().at(value), batch.count(value))));
        }
        keep_present(found);
    }

    /// Prepares searches by a range for some rows of a join's left side.
    pub fn search<'a, 'b>(
        &'a self,
        range: &'a RangeLookup,
        rows: impl Iterator<Item = &'b [u8]>,
    ) -> Result<SnapshotSearch<'a>> {
        let mut left = Bytes::default();
        rows.for_each(|row| left.push(&[row]));
        let batches = Vec::from_iter(self.shards.iter().flatten().chain(&self.pending));
        Ok(SnapshotSearch { snapshot: self, range, probes: range.prepare(&batches, &left)? })
    }

    /// Returns the batches that have a key, each with the key's position in it.
    fn batches_with<'a>(&'a self, key: &[u8]) -> impl Iterator<Item = (&'a Batch, usize)> {
        let sought = self.owner(key).map(move |batch| (batch, batch.keys().seek(0, key)));
        sought.filter(move |(batch, at)| batch.keys().try_at(*at) == Some(key))
    }

    /// Returns the batches of the worker that owns a key, and the uncommitted ones.
    fn owner<'a>(&'a self, key: &[u8]) -> impl Iterator<Item = &'a Batch> + use<'a> {
        self.shards[row::hash(key) as usize % self.shards.len()].iter().chain(&self.pending)
    }
}

/// Adds up the counts of equal rows from different batches, and keeps the rows that exist.
fn keep_present(found: &mut Vec<(&[u8], Diff)>) {
    consolidate(found);
    found.retain(|(_, count)| *count > 0);
}

/// The searches of one arrangement by a range, for some rows of a join's left side.
pub struct SnapshotSearch<'a> {
    snapshot: &'a ArrangementSnapshot,
    range: &'a RangeLookup,
    probes: Vec<BoundRow>,
}

impl<'a> SnapshotSearch<'a> {
    /// Does what [`ArrangementSnapshot::find`] does, but may leave out the rows that fail the range with left row
    /// number `left`.
    pub fn find(&self, key: &[u8], left: usize, found: &mut Vec<(&'a [u8], Diff)>) -> Result<()> {
        const MOST_SCANNED_ROWS: usize = 32;
        found.clear();
        let batches = Vec::from_iter(self.snapshot.batches_with(key));
        // A row and its deletion may be in different batches, so either all are searched or none is.
        let is_long = batches.iter().map(|(batch, at)| batch.values_of(*at).len()).sum::<usize>() > MOST_SCANNED_ROWS;
        for (batch, at) in batches {
            let take = |value: usize| found.push((batch.values().at(value), batch.count(value)));
            match is_long {
                true => self.range.search(batch, at, &self.probes[left], take)?,
                false => batch.values_of(at).for_each(take),
            }
        }
        keep_present(found);
        Ok(())
    }
}
