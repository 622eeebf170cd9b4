//! Holds the groups that wait for their window outside the [`PaneSlider`](super::slide::PaneSlider): large panes, and panes
//! that have spilled.
//!
//! A window that has too many keys for the cache, or for the memory limit, is merged here a bucket at a time. Only the
//! panes that count in a later window are kept afterwards.

use std::collections::BTreeMap;
use std::ops::Range;

use tailrace_common::Result;
use tailrace_exec::batch::Batch;
use tailrace_plan::window::Pane;

use crate::operators::aggregate::merge::Merger;
use crate::operators::aggregate::slide::WindowResults;
use crate::state::disk::Run;
use crate::state::partitions::{BucketSplitter, SpillPartitions};
use crate::state::portable::{Partials, StatePart, StateRole};

/// A large pane is merged in place whenever it has grown fourfold and by this many rows.
const MIN_MERGED_ROWS: usize = 1 << 24;

/// The groups of several small panes in one run, and how many rows each pane has in turn.
type Bundle = (Run, Vec<(Pane, usize)>);

/// One worker's large and spilled panes.
pub struct Backlog {
    /// Each large pane, and the number of rows that it had when it was last merged.
    large_panes: BTreeMap<Pane, (SpillPartitions, usize)>,
    /// Bundles of small panes that spilled together, by their first window and a serial number.
    bundles: BTreeMap<(i64, u64), Bundle>,
    last_bundle: u64,
    /// The window that is being emitted, and its buckets that are still to come.
    emitting: Option<(i64, Range<usize>)>,
    buckets: BucketSplitter,
    merger: Merger,
}

/// Returns the range of panes that count in a window, given that none of an earlier window is left.
fn due(window: i64) -> std::ops::RangeToInclusive<Pane> {
    ..=Pane { first: window, last: i64::MAX }
}

impl Backlog {
    pub fn new(buckets: BucketSplitter, merger: Merger) -> Backlog {
        Backlog {
            large_panes: BTreeMap::new(),
            bundles: BTreeMap::new(),
            last_bundle: 0,
            emitting: None,
            buckets,
            merger,
        }
    }

    /// Returns true if groups that take this many bytes are worth a run of their own.
    pub fn is_large(&self, bytes: usize) -> bool {
        bytes >= (self.buckets.disk.unit_bytes() / 8).min(32 << 10)
    }

    pub fn push(&mut self, pane: Pane, groups: Batch) -> Result<()> {
        self.append(pane, ([Run::InMemory(groups)].into_iter().collect(), 0))
    }

    fn append(&mut self, pane: Pane, (more, merged): (SpillPartitions, usize)) -> Result<()> {
        let (partitions, merged_rows) = self.large_panes.entry(pane).or_default();
        partitions.append(more);
        *merged_rows += merged;
        if partitions.rows > 4 * *merged_rows + MIN_MERGED_ROWS.min(4 * self.buckets.disk.unit_bytes()) {
            shrink(partitions, &mut self.buckets, &mut self.merger)?;
            *merged_rows = partitions.rows;
        }
        Ok(())
    }

    /// Adds groups, which must be sorted by pane, and then moves the whole backlog to disk.
    pub fn spill(&mut self, groups: Vec<(Pane, Batch)>) -> Result<()> {
        let mut bundle = vec![];
        let mut bytes = 0;
        for pane_groups in groups.chunk_by(|a, b| a.0 == b.0) {
            let pane = pane_groups[0].0;
            let pane_bytes = pane_groups.iter().map(|(_, batch)| batch.size_bytes()).sum();
            if self.is_large(pane_bytes) || self.large_panes.contains_key(&pane) {
                pane_groups.iter().try_for_each(|(_, batch)| self.push(pane, batch.clone()))?;
            } else {
                bundle.extend_from_slice(pane_groups);
                bytes += pane_bytes;
            }
            if bytes > self.buckets.disk.unit_bytes() / 16 {
                bytes = 0;
                self.spill_bundle(std::mem::take(&mut bundle))?;
            }
        }
        self.spill_bundle(bundle)?;
        drop(groups);
        self.large_panes.values_mut().try_for_each(|(partitions, _)| self.buckets.spill(partitions))
    }

    /// Writes the groups of one pane straight to disk.
    pub fn spill_one(&mut self, pane: Pane, groups: Batch) -> Result<()> {
        let run = self.buckets.disk.write_one(groups)?;
        self.append(pane, ([run].into_iter().collect(), 0))
    }

    fn spill_bundle(&mut self, bundle: Vec<(Pane, Batch)>) -> Result<()> {
        let Some(first) = bundle.iter().map(|(pane, _)| pane.first).min() else { return Ok(()) };
        let (panes, batches) = bundle.into_iter().map(|(pane, batch)| ((pane, batch.rows), batch)).unzip();
        self.last_bundle += 1;
        self.bundles.insert((first, self.last_bundle), (self.buckets.disk.write_one(Batch::concat(batches)?)?, panes));
        Ok(())
    }

    pub fn resident_bytes(&self) -> usize {
        self.large_panes.values().map(|(partitions, _)| partitions.resident_bytes()).sum()
    }

    /// Returns the first window that the backlog has groups for.
    pub fn upcoming(&self) -> Option<i64> {
        let bundle = self.bundles.keys().next().map(|(first, _)| *first);
        self.large_panes.keys().next().map(|pane| pane.first).into_iter().chain(bundle).min()
    }

    /// Removes and returns a bundle that has groups for a window.
    pub fn take_bundle(&mut self, window: i64) -> Result<Option<Partials>> {
        let Some(bundle) = self.bundles.first_entry().filter(|bundle| bundle.key().0 <= window) else {
            return Ok(None);
        };
        let (run, panes) = bundle.remove();
        Ok(Some(Partials { columns: run.load()?.columns.into_values().collect(), panes }))
    }

    /// Returns the size of the large panes that count in a window.
    pub fn bytes(&self, window: i64) -> usize {
        self.large_panes.range(due(window)).map(|(_, (partitions, _))| partitions.bytes).sum()
    }

    /// Returns true if a large pane that counts in a window also counts in a later one.
    pub fn outlasts(&self, window: i64) -> bool {
        self.large_panes.range(due(window)).any(|(pane, _)| pane.last > window)
    }

    /// Merges the duplicate keys of each large pane that counts in a window and has grown since it was last merged.
    pub fn shrink(&mut self, window: i64) -> Result<()> {
        for (_, (partitions, merged_rows)) in
            self.large_panes.range_mut(due(window)).filter(|(_, (partitions, rows))| partitions.rows > *rows)
        {
            shrink(partitions, &mut self.buckets, &mut self.merger)?;
            *merged_rows = partitions.rows;
        }
        Ok(())
    }

    /// Removes and returns the large panes that count in a window.
    pub fn take(&mut self, window: i64) -> Result<Vec<Partials>> {
        let mut taken = vec![];
        for (pane, (partitions, _)) in self.large_panes.extract_if(due(window), |_, _| true) {
            taken.extend(
                self.buckets
                    .disk
                    .load(partitions.into_runs().collect())?
                    .into_iter()
                    .map(|run| Partials::of(pane, run)),
            );
        }
        taken.retain(|partials| partials.rows() > 0);
        Ok(taken)
    }

    /// Starts to emit a window. All its groups must be in large panes.
    pub fn start(&mut self, window: i64) -> Result<()> {
        let count = self.buckets.count(self.large_panes.range(due(window)).map(|(_, (partitions, _))| partitions));
        self.emitting = Some((window, 0..count));
        self.large_panes
            .range_mut(due(window))
            .try_for_each(|(_, (partitions, _))| self.buckets.spread(partitions, count))
    }

    /// Returns the next results of the window that [`Backlog::start`] began.
    pub fn emit(&mut self) -> Result<Option<WindowResults>> {
        while let Some((window, buckets)) = &mut self.emitting {
            let window = *window;
            let Some(bucket) = buckets.next() else {
                self.emitting = None;
                let emitted: Vec<_> = self.large_panes.extract_if(due(window), |_, _| true).collect();
                for (pane, partitions) in emitted.into_iter().filter(|(pane, _)| pane.last > window) {
                    self.append(Pane { first: window + 1, ..pane }, partitions)?;
                }
                break;
            };
            let runs =
                self.large_panes.range_mut(due(window)).flat_map(|(pane, (partitions, _))| match pane.last > window {
                    true => partitions.bucket(bucket).to_vec(),
                    false => partitions.replace(bucket, vec![]),
                });
            let merged = self.merger.merge(self.buckets.disk.load(runs.collect())?, false)?;
            if merged.rows > 0 {
                let columns = merged.columns.into_values().collect();
                let windows = vec![(window, merged.rows)];
                return Ok(Some(WindowResults { columns, windows }));
            }
        }
        Ok(None)
    }

    /// Returns all the groups, for a checkpoint.
    pub fn export(&self) -> Vec<StatePart> {
        let large_panes = self
            .large_panes
            .iter()
            .flat_map(|(pane, (partitions, _))| partitions.runs().map(|run| StatePart::of_pane(*pane, run.clone())));
        let bundles = self
            .bundles
            .values()
            .map(|(run, panes)| StatePart { role: StateRole::Groups(panes.clone()), rows: run.clone() });
        large_panes.chain(bundles).collect()
    }
}

/// Merges the duplicate keys in each bucket of a pane, unless the first bucket shows that few keys repeat.
fn shrink(partitions: &mut SpillPartitions, buckets: &mut BucketSplitter, merger: &mut Merger) -> Result<()> {
    let count = buckets.count([&*partitions].into_iter());
    buckets.spread(partitions, count)?;
    for bucket in 0..count {
        let runs = partitions.bucket(bucket).to_vec();
        let rows = partitions.bucket(bucket).iter().map(Run::rows).sum::<usize>();
        if rows == 0 {
            continue;
        }
        let merged = merger.merge(buckets.disk.load(runs)?, true)?;
        if bucket == 0 && 4 * merged.rows > 3 * rows {
            break;
        }
        partitions.replace(
            bucket,
            vec![if partitions.is_spilled { buckets.disk.write_one(merged)? } else { Run::InMemory(merged) }],
        );
    }
    Ok(())
}
