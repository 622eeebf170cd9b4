//! Sorts the rows of whole keys, and keeps the top of each if there is a limit.

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use tailrace_common::Result;
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::values;
use tailrace_exec::frame_bounds::Segment;
use tailrace_expr::{Expr, SortKey};
use tailrace_jit::{KeyCode, KeyTable};
use tailrace_kernels::{Parts, Simd, Sorter};
use tailrace_plan::job::{Side, Slot};
use tailrace_plan::over::{Over, Rank};
use tailrace_plan::view::Top;

use crate::operators::Station;
use crate::operators::over::partitioner::Arranged;
use crate::operators::sort::order::{Order, by, sorted};

/// See the module's description.
pub struct Ranker {
    keys: Vec<Slot>,
    /// The slots of each row's window and place, if rows have them.
    time: Option<Slot>,
    place: Option<Slot>,
    pub(crate) order: Vec<SortKey>,
    pub(crate) limit: Option<(Rank, usize)>,
    /// For keys alone, and for keys and a window.
    codes: [KeyCode; 2],
    pub(crate) sorter: Sorter,
}

impl Ranker {
    pub(crate) fn new(station: &Station, over: &Over, simd: Simd) -> Ranker {
        let limit = over.limit.map(|limit| (over.ranks[0], limit as usize));
        let codes = [station.code.clone(), station.code_with_time.clone()];
        let Side { keys, time, place, .. } = station.sides[0].clone();
        Ranker { keys, time, place, order: over.order.clone(), limit, codes, sorter: Sorter::new(simd) }
    }

    /// One for [`Ranker::thin`].
    pub fn of_top(top: &Top) -> Ranker {
        let code = KeyCode::new(top.keys.iter().map(|key| key.ty.clone()).collect());
        Ranker {
            keys: top.keys.iter().filter_map(Expr::as_column).collect(),
            time: None,
            place: None,
            order: top.order.clone(),
            limit: Some((top.rank, top.limit)),
            codes: [code.clone(), code],
            sorter: Sorter::new(Simd::choose(None)),
        }
    }

    /// The rows of a batch that are in its own top. No others can be in that of all batches.
    pub fn thin(&mut self, batch: &RecordBatch) -> Result<RecordBatch> {
        let mut top = self.arrange(Batch::new(batch.columns().iter().cloned().enumerate(), batch.num_rows()))?.rows;
        top.sort_unstable();
        Ok(take_record_batch(batch, &UInt32Array::from(top))?)
    }

    /// `frame` is sorted by window, and so is the result.
    fn arrange(&mut self, frame: Batch) -> Result<Arranged> {
        let differs =
            |time: &usize| Some(values::<i64>(&frame.columns[time])).is_some_and(|times| times.first() != times.last());
        let window = self.time.filter(differs);
        let keys =
            self.keys.iter().chain(&window).map(|slot| frame.column(*slot).cloned()).collect::<Result<Vec<_>>>()?;
        let mut table = KeyTable::new(&self.codes[usize::from(window.is_some())]);
        let parts = Parts::new(&table.identify(&keys, frame.rows)?, table.bound());
        let (order, ranges) = (Order::new(&frame, &self.order, self.place)?, parts.ranges().collect::<Vec<_>>());
        let (mut rows, mut segments, mut kept) = (parts.pointers, Vec::with_capacity(ranges.len()), 0);
        for range in ranges {
            let own = &mut rows[range.clone()];
            let wanted = self.limit.filter(|(rank, _)| *rank != Rank::Dense).map_or(usize::MAX, |(_, limit)| limit);
            let done = order.sort(&mut self.sorter, own, wanted);
            let peers = own[..done].chunk_by(|a, b| order.are_peers(*a, *b)).map(<[u32]>::len);
            let count = match self.limit {
                None => done,
                Some((Rank::Row, limit)) => done.min(limit),
                Some((Rank::Sparse, limit)) => {
                    peers.fold(0, |count, more| count + if count < limit { more } else { 0 })
                }
                Some((Rank::Dense, limit)) => peers.take(limit).sum(),
            };
            rows.copy_within(range.start..range.start + count, kept);
            segments.push(Segment { key: 0, before: 0, rows: kept..kept + count });
            kept += count;
        }
        rows.truncate(kept);
        Ok(Arranged { frame, rows, segments, order, is_whole: true })
    }

    pub(crate) fn arrange_runs(&mut self, runs: Vec<Batch>) -> Result<Option<Arranged>> {
        let frame = Batch::concat(runs)?;
        if frame.rows == 0 {
            return Ok(None);
        }
        let frame = match self.time {
            Some(time) => sorted(frame, &[by(time)], None, &mut self.sorter)?,
            None => frame,
        };
        self.arrange(frame).map(Some)
    }
}
