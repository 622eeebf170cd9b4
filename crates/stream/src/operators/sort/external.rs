//! Sorts for `ORDER BY`, on all workers, and spills under memory pressure.
//!
//! Rows are cut into runs that fit the cache, and a task sorts each. Every so many rows, a run has a *fence*. The fences
//! of all runs, in order, cut the result into steps. A step's task takes from each run the rows between the fences
//! around the step, sorts them, and keeps those up to the step's last fence. Equal rows stay in the order that they came.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, UInt32Array};
use arrow::compute::{SortOptions, concat};
use tailrace_common::tasks::{OrderedTasks, TaskPool};
use tailrace_common::{Result, types};
use tailrace_exec::batch::Batch;
use tailrace_kernels::Simd;
use tailrace_kernels::gather::take;

use super::lexical::sorted_rows;
use crate::oversize::interleave;
use crate::state::disk::{Disk, Run};

/// The most rows and bytes that one task is given, unless the memory limit allows fewer.
const TASK_ROWS: usize = 1 << 17;
const TASK_BYTES: usize = 32 << 20;
/// The rows between two fences of a run in memory.
const FENCE_ROWS: usize = 128;

/// The columns to sort by, and the direction of each.
pub type SortColumns = Vec<(usize, SortOptions)>;

/// What each task of a sort needs to know.
struct SortPlan {
    terms: SortColumns,
    simd: Simd,
}

/// Sorted rows.
#[derive(Default)]
struct SortedRun {
    /// The rows, each block with the number of rows up to its end.
    blocks: Vec<(Run, usize)>,
    /// The sort columns of the fences, in parts, and for each fence the number of rows up to and including it. The last
    /// row is a fence.
    fences: Vec<Batch>,
    fence_ends: Vec<usize>,
    bytes: usize,
}

/// The rows of one `ORDER BY`.
pub struct ExternalSort {
    plan: Arc<SortPlan>,
    pool: TaskPool,
    disk: Disk,
    /// The rows in the order that they came: the runs on disk, those in memory, those that are being sorted, and the
    /// rest.
    spilled: Vec<SortedRun>,
    resident: Vec<SortedRun>,
    sorting: OrderedTasks<(SortedRun, usize)>,
    unsorted: Vec<Batch>,
    unsorted_rows: usize,
    unsorted_bytes: usize,
    sorting_bytes: usize,
    resident_rows: usize,
    resident_bytes: usize,
    spilled_fence_bytes: usize,
}

impl ExternalSort {
    pub fn new(terms: SortColumns, pool: &TaskPool, disk: Disk, simd: Simd) -> ExternalSort {
        ExternalSort {
            plan: Arc::new(SortPlan { terms, simd }),
            pool: pool.clone(),
            disk,
            spilled: vec![],
            resident: vec![],
            sorting: OrderedTasks::new(pool),
            unsorted: vec![],
            unsorted_rows: 0,
            unsorted_bytes: 0,
            sorting_bytes: 0,
            resident_rows: 0,
            resident_bytes: 0,
            spilled_fence_bytes: 0,
        }
    }

    pub fn size_bytes(&self) -> usize {
        self.spillable_bytes() + self.spilled_fence_bytes
    }

    /// Returns the memory that the rows take, with the room that sorting them needs.
    fn spillable_bytes(&self) -> usize {
        self.resident_bytes + 3 * (self.sorting_bytes + self.unsorted_bytes)
    }

    fn task_bytes(&self) -> usize {
        TASK_BYTES.min(self.disk.unit_bytes())
    }

    /// Takes rows, of which only the first `wanted` in sorted order will be asked for.
    pub fn push(&mut self, batch: Batch, wanted: usize) -> Result<()> {
        let row_bytes = batch.size_bytes().div_ceil(batch.rows.max(1)).max(1);
        let mut start = 0;
        while start < batch.rows {
            let room =
                (TASK_ROWS - self.unsorted_rows).min((self.task_bytes() - self.unsorted_bytes).div_ceil(row_bytes));
            let rows = room.min(batch.rows - start);
            self.unsorted.push(batch.slice(start..start + rows));
            start += rows;
            self.unsorted_rows += rows;
            self.unsorted_bytes += rows * row_bytes;
            if rows == room {
                let task = self.take_unsorted(wanted);
                self.sorting.push(task);
            }
            self.collect(OrderedTasks::next_due)?;
        }
        let budget = &self.disk.consumer.budget;
        if self.spillable_bytes() >= 4 * budget.unit_bytes && budget.is_under_pressure() {
            self.merge_resident(wanted, true)
        } else if self.resident_rows / 2 > wanted.saturating_add(TASK_ROWS / 16) {
            self.merge_resident(wanted, false)
        } else {
            Ok(())
        }
    }

    /// Returns the task that makes a run of the unsorted rows.
    fn take_unsorted(&mut self, wanted: usize) -> impl FnOnce() -> Result<(SortedRun, usize)> + use<> {
        let parts = std::mem::take(&mut self.unsorted);
        let bytes = std::mem::take(&mut self.unsorted_bytes);
        let plan = self.plan.clone();
        self.unsorted_rows = 0;
        self.sorting_bytes += bytes;
        move || {
            let mut run = SortedRun::default();
            for block in gather(&parts, plan.order(&parts, wanted)?, &plan.terms)? {
                run.append(block, FENCE_ROWS, &plan.terms, None)?;
            }
            Ok((run, bytes))
        }
    }

    /// Keeps the runs that `next` gives.
    fn collect(
        &mut self,
        next: impl Fn(&mut OrderedTasks<(SortedRun, usize)>) -> Result<Option<(SortedRun, usize)>>,
    ) -> Result<()> {
        while let Some((run, bytes)) = next(&mut self.sorting)? {
            self.sorting_bytes -= bytes;
            self.keep(run);
        }
        Ok(())
    }

    fn keep(&mut self, run: SortedRun) {
        self.resident_rows += run.rows();
        self.resident_bytes += run.bytes;
        self.resident.push(run);
    }

    /// Sorts the rows that are not in a run yet, and removes and returns all the runs in memory.
    fn take_resident(&mut self, wanted: usize) -> Result<Vec<SortedRun>> {
        if !self.unsorted.is_empty() {
            let task = self.take_unsorted(wanted);
            self.sorting.run_here(task);
        }
        self.collect(OrderedTasks::wait_next)?;
        self.resident_rows = 0;
        self.resident_bytes = 0;
        Ok(std::mem::take(&mut self.resident))
    }

    /// Merges the rows in memory into one run of at most `wanted` rows, which goes to disk if it `spills`.
    fn merge_resident(&mut self, wanted: usize, spills: bool) -> Result<()> {
        let runs = self.take_resident(wanted)?;
        let rows = runs.iter().map(SortedRun::rows).sum::<usize>().min(wanted);
        // A run on disk keeps its fences in memory, and a merge loads the rows between two. The root makes both small.
        let fence_rows = if spills { rows.isqrt().clamp(16, 8192) } else { FENCE_ROWS };
        let mut merge = Merge::new(runs, self, usize::MAX)?;
        let mut merged = SortedRun::default();
        while merged.rows() < wanted
            && let Some(blocks) = merge.next()?
        {
            for block in blocks {
                let block = block.slice(0..block.rows.min(wanted - merged.rows()));
                merged.append(block, fence_rows, &self.plan.terms, Some(&mut self.disk).filter(|_| spills))?;
            }
        }
        if spills {
            self.spilled_fence_bytes += merged.fences.iter().map(Batch::size_bytes).sum::<usize>();
            self.spilled.push(merged);
        } else {
            self.keep(merged);
        }
        Ok(())
    }

    /// Returns all the rows, for a checkpoint. Equal rows are in the order that they came.
    pub fn export(&mut self) -> Result<Vec<Run>> {
        self.collect(OrderedTasks::wait_next)?;
        let blocks = self.spilled.iter().chain(&self.resident).flat_map(|run| &run.blocks);
        Ok(blocks.map(|(block, _)| block.clone()).chain(self.unsorted.iter().cloned().map(Run::InMemory)).collect())
    }

    /// Removes all the rows, and returns the merge that gives their first `width` columns in order.
    pub fn finish(&mut self, wanted: usize, width: usize) -> Result<Merge> {
        let resident = self.take_resident(wanted)?;
        self.spilled_fence_bytes = 0;
        let runs = std::mem::take(&mut self.spilled).into_iter().chain(resident).collect();
        Merge::new(runs, self, width)
    }
}

impl SortPlan {
    /// Returns the numbers of the first `wanted` rows of some batches, in sorted order.
    fn order(&self, parts: &[Batch], wanted: usize) -> Result<Vec<u32>> {
        let column = |(column, options): &(usize, SortOptions)| {
            Ok((parts.iter().map(|part| part.column(*column).cloned()).collect::<Result<_>>()?, *options))
        };
        let columns = self.terms.iter().map(column).collect::<Result<Vec<_>>>()?;
        sorted_rows(&columns, parts.iter().map(|part| part.rows).sum(), wanted, self.simd)
    }
}

impl SortedRun {
    fn rows(&self) -> usize {
        self.blocks.last().map_or(0, |(_, end)| *end)
    }

    /// Returns the number of rows up to the last of the first `fences` fences, or up to the end if there are fewer.
    fn rows_through(&self, fences: usize) -> usize {
        fences.min(self.fence_ends.len()).checked_sub(1).map_or(0, |last| self.fence_ends[last])
    }

    /// Adds rows at the end, with a fence after every `fence_rows`. With a disk, they are written in blocks that end at
    /// their fences.
    fn append(&mut self, rows: Batch, fence_rows: usize, terms: &SortColumns, disk: Option<&mut Disk>) -> Result<()> {
        let first = self.rows();
        let ranges = || (0..rows.rows).step_by(fence_rows).map(|start| start..rows.rows.min(start + fence_rows));
        let keys = terms.iter().map(|(column, _)| Ok((*column, rows.column(*column)?.clone())));
        let keys = Batch::new(keys.collect::<Result<Vec<_>>>()?, rows.rows);
        self.fences.push(keys.reordered(ranges().map(|range| range.end as u32 - 1).collect())?);
        self.fence_ends.extend(ranges().map(|range| first + range.end));
        self.bytes += rows.size_bytes();
        let blocks = match disk {
            Some(disk) => disk.write(ranges().map(|range| rows.slice(range)))?,
            None => vec![Run::InMemory(rows)],
        };
        for block in blocks.into_iter().filter(|block| block.rows() > 0) {
            let end = self.rows() + block.rows();
            self.blocks.push((block, end));
        }
        Ok(())
    }

    /// Loads a range of the rows.
    fn load(&self, rows: Range<usize>, parts: &mut Vec<Batch>) -> Result<()> {
        let later = &self.blocks[self.blocks.partition_point(|(_, end)| *end <= rows.start)..];
        for (block, end) in later.iter().take_while(|(block, end)| end - block.rows() < rows.end && !rows.is_empty()) {
            let start = end - block.rows();
            parts.push(block.clone().load()?.slice(rows.start.saturating_sub(start)..rows.end.min(*end) - start));
        }
        Ok(())
    }
}

/// The merge of some runs.
pub struct Merge {
    plan: Arc<SortPlan>,
    runs: Vec<Arc<SortedRun>>,
    /// The run of each fence that no step has passed yet, in order, and for each run the fences that have been passed.
    fences: std::vec::IntoIter<usize>,
    passed: Vec<usize>,
    /// The steps under way. Each gives how many rows of the result come before its own, and its own.
    steps: OrderedTasks<(usize, Vec<Batch>)>,
    /// The number of rows that have been returned.
    returned: usize,
    width: usize,
    task_bytes: usize,
    /// Whether the latest step was so large that no other should be under way beside it.
    is_large: bool,
}

impl Merge {
    fn new(mut runs: Vec<SortedRun>, sort: &ExternalSort, width: usize) -> Result<Merge> {
        let owners = runs.iter().enumerate().flat_map(|(index, run)| std::iter::repeat_n(index, run.fence_ends.len()));
        let owners = Vec::from_iter(owners);
        let fences = Vec::from_iter(runs.iter_mut().flat_map(|run| std::mem::take(&mut run.fences)));
        let order = sort.plan.order(&fences, usize::MAX)?;
        Ok(Merge {
            plan: sort.plan.clone(),
            fences: Vec::from_iter(order.into_iter().map(|fence| owners[fence as usize])).into_iter(),
            passed: vec![0; runs.len()],
            runs: runs.into_iter().map(Arc::new).collect(),
            steps: OrderedTasks::new(&sort.pool),
            returned: 0,
            width,
            task_bytes: sort.task_bytes(),
            is_large: false,
        })
    }

    /// Returns the next rows in order, or `None` after the last.
    pub fn next(&mut self) -> Result<Option<Vec<Batch>>> {
        while self.fences.len() > 0 && (self.steps.is_empty() || !(self.steps.is_full() || self.is_large)) {
            let step = self.next_step();
            if self.fences.len() == 0 && self.steps.is_empty() {
                self.steps.run_here(step)
            } else {
                self.steps.push(step)
            }
        }
        let Some((mut position, blocks)) = self.steps.wait_next()? else { return Ok(None) };
        // A step starts with some rows that the one before has had.
        let mut fresh = vec![];
        for block in blocks {
            let repeated = (self.returned - position).min(block.rows);
            position += block.rows;
            self.returned += block.rows - repeated;
            fresh.extend((repeated < block.rows).then(|| block.slice(repeated..block.rows)));
        }
        Ok(Some(fresh))
    }

    /// Passes the next fences, and returns the task for the rows up to the last of them.
    fn next_step(&mut self) -> impl FnOnce() -> Result<(usize, Vec<Batch>)> + use<> {
        let starts = Vec::from_iter(self.runs.iter().zip(&self.passed).map(|(run, passed)| run.rows_through(*passed)));
        // Each run adds the rows up to its next fence, which the following step sorts again.
        let size_before = |run: &SortedRun, fence: usize| {
            let rows = run.rows_through(fence + 1) - run.rows_through(fence);
            (rows, rows * run.bytes.div_ceil(run.rows().max(1)))
        };
        let overlaps = self.runs.iter().zip(&self.passed).map(|(run, passed)| size_before(run, *passed));
        let (overlap_rows, overlap_bytes) = overlaps.fold((0, 0), |sum, size| (sum.0 + size.0, sum.1 + size.1));
        let (mut rows, mut bytes, mut last) = (0, 0, 0);
        while rows < TASK_ROWS.max(4 * overlap_rows)
            && bytes < self.task_bytes.max(overlap_bytes / 2)
            && let Some(run) = self.fences.next()
        {
            let size = size_before(&self.runs[run], self.passed[run]);
            (rows, bytes, last) = (rows + size.0, bytes + size.1, run);
            self.passed[run] += 1;
        }
        self.is_large = bytes + overlap_bytes > 2 * self.task_bytes;
        let end = |index: usize| self.runs[index].rows_through(self.passed[index] + usize::from(index != last));
        let ranges = Vec::from_iter(starts.iter().enumerate().map(|(index, start)| *start..end(index)));
        let last_row = ranges[..=last].iter().map(Range::len).sum::<usize>() as u32 - 1;
        let runs = self.runs.clone();
        let plan = self.plan.clone();
        let width = self.width;
        move || {
            let mut parts = vec![];
            runs.iter().zip(ranges).try_for_each(|(run, rows)| run.load(rows, &mut parts))?;
            let order = (runs.len() > 1).then(|| plan.order(&parts, usize::MAX)).transpose()?;
            parts.iter_mut().for_each(|part| part.columns.retain(|column, _| *column < width));
            if let Some(mut order) = order {
                order.truncate(order.iter().rposition(|row| *row == last_row).map_or(0, |position| position + 1));
                parts = gather(&parts, order, &plan.terms)?;
            }
            Ok((starts.iter().sum(), parts))
        }
    }
}

/// Copies the given rows of some batches, which are numbered from one batch to the next.
fn gather(parts: &[Batch], order: Vec<u32>, terms: &SortColumns) -> Result<Vec<Batch>> {
    const MAX_JOINED_BYTES: usize = 1 << 30;
    let rows: usize = parts.iter().map(|part| part.rows).sum();
    if order.len() < rows / 4 || parts.iter().map(Batch::size_bytes).sum::<usize>() > MAX_JOINED_BYTES {
        return gather_apart(parts, &order);
    }
    let order = UInt32Array::from(order);
    let mut gathered = Batch::new([], order.len());
    for column in parts[0].columns.keys() {
        // A sort column is often a second name for a column of the result, and then stays one.
        let is_same = |earlier: &&usize| {
            parts.iter().all(|part| part.columns[*earlier].to_data().ptr_eq(&part.columns[column].to_data()))
        };
        let is_term = terms.iter().any(|(term, _)| term == column);
        let same = gathered.columns.keys().take_while(|_| is_term).take(64).find(is_same);
        let values: ArrayRef = match same {
            Some(earlier) => gathered.columns[earlier].clone(),
            None => take(&concat(&Vec::from_iter(parts.iter().map(|part| &*part.columns[column])))?, &order)?,
        };
        gathered.columns.insert(*column, values);
    }
    Ok(vec![gathered])
}

/// Does what [`gather`] does without concatenating the batches, which suits few rows, and text too large for one array.
fn gather_apart(parts: &[Batch], order: &[u32]) -> Result<Vec<Batch>> {
    let ends = Vec::from_iter(parts.iter().scan(0, |end, part| Some(*end + part.rows).inspect(|next| *end = *next)));
    let position = |row: &u32| {
        let part = ends.partition_point(|end| *end <= *row as usize);
        (part, *row as usize + parts[part].rows - ends[part])
    };
    let parts = parts.iter().map(|part| types::batch(part.columns.values().cloned().collect(), part.rows));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    let gathered = interleave(&Vec::from_iter(&parts), &Vec::from_iter(order.iter().map(position)))?;
    Ok(gathered.iter().map(Batch::of).collect())
}
