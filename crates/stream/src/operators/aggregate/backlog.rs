//! The groups that wait for their window outside a [`Slide`](crate::operators::aggregate::slide::Slide): many of one pane, or on disk.
//!
//! A window of too many keys for the cache, or for the limit, is merged here, a bucket at a time.
//! Nothing is kept from one such window for the next, but the panes that count in that too.

use std::collections::BTreeMap;
use std::ops::Range;

use tailrace_common::Result;
use tailrace_exec::batch::Batch;
use tailrace_plan::window::Pane;

use crate::operators::aggregate::merge::Merger;
use crate::operators::aggregate::slide::Groups;
use crate::state::disk::Run;
use crate::state::partitions::{Buckets, Pile};
use crate::state::portable::{Partials, Role, Saved};

/// A pile is merged where it stands whenever it has grown fourfold and by so many rows.
const LEAST_MERGED_ROWS: usize = 1 << 24;

/// Groups, and how many in turn each pane has.
type Lot = (Run, Vec<(Pane, usize)>);

pub struct Backlog {
    /// Each large pane, and the rows that it had when it was last merged.
    piles: BTreeMap<Pane, (Pile, usize)>,
    /// Small panes that spilled together, by the first of their windows.
    lots: BTreeMap<(i64, u64), Lot>,
    last_lot: u64,
    /// The window that is being given, and its buckets that have not been.
    giving: Option<(i64, Range<usize>)>,
    buckets: Buckets,
    merger: Merger,
}

/// The panes that count in a window, if none is left of an earlier one.
fn due(window: i64) -> std::ops::RangeToInclusive<Pane> {
    ..=Pane { first: window, last: i64::MAX }
}

impl Backlog {
    pub fn new(buckets: Buckets, merger: Merger) -> Backlog {
        Backlog { piles: BTreeMap::new(), lots: BTreeMap::new(), last_lot: 0, giving: None, buckets, merger }
    }

    /// Whether groups of so many bytes are worth a run of their own.
    pub fn is_large(&self, bytes: usize) -> bool {
        bytes >= (self.buckets.disk.unit_bytes() / 8).min(32 << 10)
    }

    pub fn push(&mut self, pane: Pane, groups: Batch) -> Result<()> {
        self.append(pane, ([Run::Hot(groups)].into_iter().collect(), 0))
    }

    fn append(&mut self, pane: Pane, (more, merged): (Pile, usize)) -> Result<()> {
        let (pile, merged_rows) = self.piles.entry(pane).or_default();
        pile.append(more);
        *merged_rows += merged;
        if pile.rows > 4 * *merged_rows + LEAST_MERGED_ROWS.min(4 * self.buckets.disk.unit_bytes()) {
            shrink(pile, &mut self.buckets, &mut self.merger)?;
            *merged_rows = pile.rows;
        }
        Ok(())
    }

    /// Takes groups of panes that ascend, and moves all that it has to disk.
    pub fn spill(&mut self, groups: Vec<(Pane, Batch)>) -> Result<()> {
        let (mut lot, mut bytes) = (vec![], 0);
        for own in groups.chunk_by(|a, b| a.0 == b.0) {
            let (pane, own_bytes) = (own[0].0, own.iter().map(|(_, frame)| frame.size_bytes()).sum());
            if self.is_large(own_bytes) || self.piles.contains_key(&pane) {
                own.iter().try_for_each(|(_, frame)| self.push(pane, frame.clone()))?;
            } else {
                lot.extend_from_slice(own);
                bytes += own_bytes;
            }
            if bytes > self.buckets.disk.unit_bytes() / 16 {
                bytes = 0;
                self.spill_lot(std::mem::take(&mut lot))?;
            }
        }
        self.spill_lot(lot)?;
        drop(groups);
        self.piles.values_mut().try_for_each(|(pile, _)| self.buckets.spill(pile))
    }

    /// Takes groups straight to disk.
    pub fn spill_one(&mut self, pane: Pane, groups: Batch) -> Result<()> {
        let run = self.buckets.disk.write_one(groups)?;
        self.append(pane, ([run].into_iter().collect(), 0))
    }

    fn spill_lot(&mut self, lot: Vec<(Pane, Batch)>) -> Result<()> {
        let Some(first) = lot.iter().map(|(pane, _)| pane.first).min() else { return Ok(()) };
        let (panes, frames) = lot.into_iter().map(|(pane, frame)| ((pane, frame.rows), frame)).unzip();
        self.last_lot += 1;
        self.lots.insert((first, self.last_lot), (self.buckets.disk.write_one(Batch::concat(frames)?)?, panes));
        Ok(())
    }

    pub fn hot_bytes(&self) -> usize {
        self.piles.values().map(|(pile, _)| pile.hot_bytes()).sum()
    }

    /// The first window that it has groups for.
    pub fn upcoming(&self) -> Option<i64> {
        let lot = self.lots.keys().next().map(|(first, _)| *first);
        self.piles.keys().next().map(|pane| pane.first).into_iter().chain(lot).min()
    }

    /// Gives up a lot that has groups for a window.
    pub fn take_lot(&mut self, window: i64) -> Result<Option<Partials>> {
        let Some(lot) = self.lots.first_entry().filter(|lot| lot.key().0 <= window) else { return Ok(None) };
        let (run, panes) = lot.remove();
        Ok(Some(Partials { columns: run.load()?.columns.into_values().collect(), panes }))
    }

    /// The bytes of the piles that count in a window.
    pub fn bytes(&self, window: i64) -> usize {
        self.piles.range(due(window)).map(|(_, (pile, _))| pile.bytes).sum()
    }

    /// Whether any of those counts in a later window too.
    pub fn lasts(&self, window: i64) -> bool {
        self.piles.range(due(window)).any(|(pane, _)| pane.last > window)
    }

    /// Merges each of those that has grown since it last was.
    pub fn shrink(&mut self, window: i64) -> Result<()> {
        for (_, (pile, merged_rows)) in self.piles.range_mut(due(window)).filter(|(_, (pile, rows))| pile.rows > *rows)
        {
            shrink(pile, &mut self.buckets, &mut self.merger)?;
            *merged_rows = pile.rows;
        }
        Ok(())
    }

    /// Gives them up.
    pub fn take(&mut self, window: i64) -> Result<Vec<Partials>> {
        let mut taken = vec![];
        for (pane, (pile, _)) in self.piles.extract_if(due(window), |_, _| true) {
            taken.extend(
                self.buckets.disk.load(pile.into_runs().collect())?.into_iter().map(|run| Partials::of(pane, run)),
            );
        }
        taken.retain(|partials| partials.rows() > 0);
        Ok(taken)
    }

    /// Starts to give a window, all of whose groups are in its piles.
    pub fn start(&mut self, window: i64) -> Result<()> {
        let count = self.buckets.count(self.piles.range(due(window)).map(|(_, (pile, _))| pile));
        self.giving = Some((window, 0..count));
        self.piles.range_mut(due(window)).try_for_each(|(_, (pile, _))| self.buckets.spread(pile, count))
    }

    /// The next results of the window that it has started.
    pub fn give(&mut self) -> Result<Option<Groups>> {
        while let Some((window, buckets)) = &mut self.giving {
            let window = *window;
            let Some(bucket) = buckets.next() else {
                self.giving = None;
                let given: Vec<_> = self.piles.extract_if(due(window), |_, _| true).collect();
                for (pane, pile) in given.into_iter().filter(|(pane, _)| pane.last > window) {
                    self.append(Pane { first: window + 1, ..pane }, pile)?;
                }
                break;
            };
            let runs = self.piles.range_mut(due(window)).flat_map(|(pane, (pile, _))| match pane.last > window {
                true => pile.bucket(bucket).to_vec(),
                false => pile.replace(bucket, vec![]),
            });
            let merged = self.merger.merge(self.buckets.disk.load(runs.collect())?, false)?;
            if merged.rows > 0 {
                let (columns, windows) = (merged.columns.into_values().collect(), vec![(window, merged.rows)]);
                return Ok(Some(Groups { columns, windows }));
            }
        }
        Ok(None)
    }

    /// All that it holds.
    pub fn export(&self) -> Vec<Saved> {
        let piles =
            self.piles.iter().flat_map(|(pane, (pile, _))| pile.runs().map(|run| Saved::of_pane(*pane, run.clone())));
        let lots =
            self.lots.values().map(|(run, panes)| Saved { role: Role::Groups(panes.clone()), rows: run.clone() });
        piles.chain(lots).collect()
    }
}

/// Merges each bucket of a pile, unless the first shows that few keys repeat.
fn shrink(pile: &mut Pile, buckets: &mut Buckets, merger: &mut Merger) -> Result<()> {
    let count = buckets.count([&*pile].into_iter());
    buckets.spread(pile, count)?;
    for bucket in 0..count {
        let (runs, rows) = (pile.bucket(bucket).to_vec(), pile.bucket(bucket).iter().map(Run::rows).sum::<usize>());
        if rows == 0 {
            continue;
        }
        let merged = merger.merge(buckets.disk.load(runs)?, true)?;
        if bucket == 0 && 4 * merged.rows > 3 * rows {
            break;
        }
        pile.replace(bucket, vec![if pile.is_cold { buckets.disk.write_one(merged)? } else { Run::Hot(merged) }]);
    }
    Ok(())
}
