//! One worker's panes, where some accumulator keeps values or a sketch. Compiled code finds each row's
//! group, and each accumulator then takes many rows at once.
//!
//! With many groups, rows wait, so that each group grows once for many of them. With more than the cache
//! holds, they are partitioned by their group's number as they come, and added a part at a time.

use std::collections::BTreeMap;

use arrow::buffer::ScalarBuffer;
use tailrace_common::Result;
use tailrace_exec::accumulators::Arguments;
use tailrace_exec::accumulators::stacks::{self, BACK, Stacks};
use tailrace_exec::batch::Batch;
use tailrace_jit::{KeyCode, KeyTable};
use tailrace_kernels::{Parts, Simd};
use tailrace_plan::job::Grouping;
use tailrace_plan::window::Pane;

use crate::exchange::hash::{hashes, part_of};
use crate::state::portable::Partials;

/// The groups in one exported batch, but for the last.
const BATCH_ROWS: usize = 1 << 11;

/// The groups whose accumulators fit the cache, and the most parts that rows are split into.
const CACHED_GROUPS: usize = 1 << 11;
const MOST_PARTS: usize = 64;
const SPLIT_ROWS: usize = 1 << 16;
/// The rows that may wait for each group, and in all.
const WAITING_ROWS_PER_GROUP: usize = 64;
const MOST_WAITING_ROWS: usize = 1 << 22;

pub struct Gathered {
    keys: KeyTable,
    accumulators: Vec<Box<dyn Stacks>>,
    /// For each part, rows that wait, with their groups.
    waiting: Vec<Vec<(Batch, ScalarBuffer<u32>)>>,
    waiting_rows: usize,
}

impl Gathered {
    pub fn new(code: &KeyCode, grouping: &Grouping, simd: Simd) -> Gathered {
        let accumulators = grouping.accumulators.iter().map(|accumulator| stacks::of(accumulator, simd)).collect();
        Gathered { keys: KeyTable::new(code), accumulators, waiting: vec![], waiting_rows: 0 }
    }

    pub fn size_bytes(&self) -> usize {
        let waiting = self.waiting.iter().flatten().map(|(frame, ids)| frame.size_bytes() + 4 * ids.len());
        self.keys.size_bytes()
            + waiting.chain(self.accumulators.iter().map(|accumulator| accumulator.size_bytes(&[BACK]))).sum::<usize>()
    }

    pub fn add(&mut self, grouping: &Grouping, mut frame: Batch) -> Result<()> {
        let keys = grouping.keys.iter().map(|key| frame.value(key).cloned()).collect::<Result<Vec<_>>>()?;
        let (ids, groups) = (self.keys.identify(&keys, frame.rows)?, self.keys.bound());
        self.accumulators.iter_mut().for_each(|accumulator| accumulator.resize(BACK, groups));
        if groups < CACHED_GROUPS || frame.rows < SPLIT_ROWS / 8 {
            return self.add_now(grouping, &frame, &ids);
        }
        frame.columns.retain(|slot, _| {
            grouping
                .accumulators
                .iter()
                .flat_map(|accumulator| &accumulator.args)
                .any(|arg| arg.as_column() == Some(*slot))
        });
        self.waiting.resize_with(MOST_PARTS, Vec::new);
        self.waiting_rows += frame.rows;
        if groups < 8 * CACHED_GROUPS {
            self.waiting[0].push((frame, ids.into()));
        } else {
            self.partition(&frame, &ids)?;
        }
        let is_due = self.waiting_rows >= MOST_WAITING_ROWS.min(WAITING_ROWS_PER_GROUP * groups);
        if is_due { self.add_waiting(grouping) } else { Ok(()) }
    }

    fn partition(&mut self, frame: &Batch, ids: &[u32]) -> Result<()> {
        let shift = self.keys.bound().div_ceil(MOST_PARTS).max(CACHED_GROUPS).next_power_of_two().ilog2();
        for (ids, start) in ids.chunks(SPLIT_ROWS).zip((0..).step_by(SPLIT_ROWS)) {
            let parts = Parts::new(&ids.iter().map(|id| id >> shift).collect::<Vec<_>>(), MOST_PARTS);
            let (ranges, moved_ids): (Vec<_>, ScalarBuffer<u32>) = (
                parts.ranges().collect(),
                parts.pointers.iter().map(|row| ids[*row as usize]).collect::<Vec<_>>().into(),
            );
            let moved = frame.slice(start..start + ids.len()).reordered(parts.pointers)?;
            for (part, rows) in self.waiting.iter_mut().zip(ranges).filter(|(_, rows)| !rows.is_empty()) {
                part.push((moved.slice(rows.clone()), moved_ids.slice(rows.start, rows.len())));
            }
        }
        Ok(())
    }

    fn add_now(&mut self, grouping: &Grouping, frame: &Batch, ids: &[u32]) -> Result<()> {
        let mut accumulators = grouping.accumulators.iter().zip(&mut self.accumulators);
        accumulators.try_for_each(|(accumulator, states)| {
            Arguments::new(accumulator, frame).map(|args| states.add_rows(BACK, &args, ids))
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
            .try_for_each(|(frame, ids)| self.add_now(grouping, &frame, &ids))
    }

    /// Turns panes into their portable form, split by the worker that owns each key.
    pub fn export(
        grouping: &Grouping,
        panes: BTreeMap<Pane, Gathered>,
        workers: usize,
    ) -> Result<Vec<(usize, Partials)>> {
        let mut batches = vec![];
        for (pane, mut groups) in panes {
            groups.add_waiting(grouping)?;
            let Gathered { keys, mut accumulators, .. } = groups;
            let mut owners = vec![];
            for ids in Vec::from_iter(0..keys.bound() as u32).chunks(BATCH_ROWS) {
                let own = Batch::new(keys.keys(ids)?.into_iter().enumerate(), ids.len());
                let hashes = hashes(&own, &Vec::from_iter(0..own.columns.len()))?;
                owners.extend(hashes.into_iter().map(|hash| part_of(hash, workers)));
            }
            let parts = Parts::new(&owners, workers);
            for (worker, own) in parts.ranges().enumerate() {
                for ids in parts.pointers[own].chunks(BATCH_ROWS) {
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
