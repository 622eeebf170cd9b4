//! One worker's pane for a grouping with a holistic accumulator, which keeps values or a sketch. Compiled code finds
//! each row's group, and each accumulator then takes many rows at once.
//!
//! With many groups, rows are buffered, so that each group's state grows once for many rows. With more groups than the
//! cache holds, rows are partitioned by group number as they come, and added a partition at a time.

use std::collections::BTreeMap;

use arrow::buffer::ScalarBuffer;
use foldhash::HashSet;
use tailrace_common::Result;
use tailrace_exec::accumulators::Arguments;
use tailrace_exec::accumulators::stacks::{self, BACK, Stacks};
use tailrace_exec::batch::Batch;
use tailrace_expr::Expr;
use tailrace_jit::{KeyCode, KeyTable};
use tailrace_kernels::{Parts, Simd};
use tailrace_plan::job::{Grouping, Slot};
use tailrace_plan::window::Pane;

use crate::state::hash::{hashes, part_of};
use crate::state::portable::Partials;

/// The most groups in one exported batch.
const BATCH_ROWS: usize = 1 << 11;

/// The number of groups whose accumulators fit the cache, and the most partitions that rows are split into.
const CACHED_GROUPS: usize = 1 << 11;
const MAX_PARTS: usize = 64;
const SPLIT_ROWS: usize = 1 << 16;
/// The most rows that are buffered for each group, and in total.
const WAITING_ROWS_PER_GROUP: usize = 64;
const MAX_WAITING_ROWS: usize = 1 << 22;

/// The groups of one pane.
pub struct HolisticPane {
    keys: KeyTable,
    accumulators: Vec<Box<dyn Stacks>>,
    /// For each partition, the buffered rows and the group of each.
    waiting: Vec<Vec<(Batch, ScalarBuffer<u32>)>>,
    waiting_rows: usize,
}

impl HolisticPane {
    pub fn new(code: &KeyCode, grouping: &Grouping, simd: Simd) -> HolisticPane {
        let accumulators = grouping.accumulators.iter().map(|accumulator| stacks::of(accumulator, simd)).collect();
        HolisticPane { keys: KeyTable::new(code), accumulators, waiting: vec![], waiting_rows: 0 }
    }

    pub fn size_bytes(&self) -> usize {
        let waiting = self.waiting.iter().flatten().map(|(batch, ids)| batch.size_bytes() + 4 * ids.len());
        self.keys.size_bytes()
            + waiting.chain(self.accumulators.iter().map(|accumulator| accumulator.size_bytes(&[BACK]))).sum::<usize>()
    }

    pub fn add(&mut self, grouping: &Grouping, mut batch: Batch) -> Result<()> {
        let keys = grouping.keys.iter().map(|key| batch.value(key).cloned()).collect::<Result<Vec<_>>>()?;
        let ids = self.keys.identify(&keys, batch.rows)?;
        let groups = self.keys.bound();
        self.accumulators.iter_mut().for_each(|accumulator| accumulator.resize(BACK, groups));
        if groups < CACHED_GROUPS || batch.rows < SPLIT_ROWS / 8 {
            return self.add_now(grouping, &batch, &ids);
        }
        let arguments = grouping.accumulators.iter().flat_map(|accumulator| &accumulator.args);
        let arguments: HashSet<Slot> = arguments.filter_map(Expr::as_column).collect();
        batch.columns.retain(|slot, _| arguments.contains(slot));
        self.waiting.resize_with(MAX_PARTS, Vec::new);
        self.waiting_rows += batch.rows;
        if groups < 8 * CACHED_GROUPS {
            self.waiting[0].push((batch, ids.into()));
        } else {
            self.partition(&batch, &ids)?;
        }
        let is_due = self.waiting_rows >= MAX_WAITING_ROWS.min(WAITING_ROWS_PER_GROUP * groups);
        if is_due { self.add_waiting(grouping) } else { Ok(()) }
    }

    fn partition(&mut self, batch: &Batch, ids: &[u32]) -> Result<()> {
        let shift = self.keys.bound().div_ceil(MAX_PARTS).max(CACHED_GROUPS).next_power_of_two().ilog2();
        for (ids, start) in ids.chunks(SPLIT_ROWS).zip((0..).step_by(SPLIT_ROWS)) {
            let parts = Parts::new(&ids.iter().map(|id| id >> shift).collect::<Vec<_>>(), MAX_PARTS);
            let ranges: Vec<_> = parts.ranges().collect();
            let moved_ids = ScalarBuffer::from(Vec::from_iter(parts.pointers.iter().map(|row| ids[*row as usize])));
            let moved = batch.slice(start..start + ids.len()).reordered(parts.pointers)?;
            for (part, rows) in self.waiting.iter_mut().zip(ranges).filter(|(_, rows)| !rows.is_empty()) {
                part.push((moved.slice(rows.clone()), moved_ids.slice(rows.start, rows.len())));
            }
        }
        Ok(())
    }

    fn add_now(&mut self, grouping: &Grouping, batch: &Batch, ids: &[u32]) -> Result<()> {
        let mut accumulators = grouping.accumulators.iter().zip(&mut self.accumulators);
        accumulators.try_for_each(|(accumulator, states)| {
            Arguments::new(accumulator, batch).map(|args| states.add_rows(BACK, &args, ids))
        })
    }

    fn add_waiting(&mut self, grouping: &Grouping) -> Result<()> {
        if std::mem::take(&mut self.waiting_rows) == 0 {
            return Ok(());
        }
        let mut rows = vec![0; self.keys.bound()];
        self.waiting.iter().flatten().flat_map(|(_, ids)| ids).for_each(|id| rows[*id as usize] += 1);
        self.accumulators.iter_mut().for_each(|accumulator| accumulator.expect(BACK, &rows));
        std::mem::take(&mut self.waiting)
            .into_iter()
            .flatten()
            .try_for_each(|(batch, ids)| self.add_now(grouping, &batch, &ids))
    }

    /// Converts panes to their portable form, split by the worker that owns each key.
    pub fn export(
        grouping: &Grouping,
        panes: BTreeMap<Pane, HolisticPane>,
        workers: usize,
    ) -> Result<Vec<(usize, Partials)>> {
        let mut batches = vec![];
        for (pane, mut groups) in panes {
            groups.add_waiting(grouping)?;
            let HolisticPane { keys, mut accumulators, .. } = groups;
            let mut owners = vec![];
            for ids in Vec::from_iter(0..keys.bound() as u32).chunks(BATCH_ROWS) {
                let key_columns = Batch::new(keys.keys(ids)?.into_iter().enumerate(), ids.len());
                let hashes = hashes(&key_columns, &Vec::from_iter(0..key_columns.columns.len()))?;
                owners.extend(hashes.into_iter().map(|hash| part_of(hash, workers)));
            }
            let parts = Parts::new(&owners, workers);
            for (worker, range) in parts.ranges().enumerate() {
                for ids in parts.pointers[range].chunks(BATCH_ROWS) {
                    let mut columns = keys.keys(ids)?;
                    for accumulator in &mut accumulators {
                        accumulator.move_out(BACK, ids);
                        columns.push(accumulator.take_out(true)?);
                    }
                    batches.push((worker, Partials { columns, panes: vec![(pane, ids.len())] }));
                }
            }
        }
        Ok(batches)
    }
}
