//! Sorts the rows of complete keys, and keeps the top of each key if there is a limit.

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use tailrace_common::Result;
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::values;
use tailrace_exec::frame_bounds::Segment;
use tailrace_exec::ranks::PeerGroup;
use tailrace_expr::{Expr, SortKey};
use tailrace_jit::{KeyCode, KeyTable};
use tailrace_kernels::{Parts, Simd, Sorter};
use tailrace_plan::job::{Side, Slot};
use tailrace_plan::over::{Over, Rank};
use tailrace_plan::view::Top;

use crate::operators::context::OperatorContext;
use crate::operators::sort::order::{Order, PartitionedBatch, by, sorted};

/// A batch's table starts with room for a key in each row, up to this many.
const MAX_PRESIZED_KEYS: usize = 1 << 15;

/// Arranges batches by key and sort order, and cuts each key off at its limit.
pub struct Ranker {
    keys: Vec<Slot>,
    /// The slots of each row's window and sequence number, if rows have them.
    time: Option<Slot>,
    sequence_number: Option<Slot>,
    pub(crate) order: Vec<SortKey>,
    pub(crate) limit: Option<(Rank, usize)>,
    /// The code for the keys alone, and for the keys with a window.
    codes: [KeyCode; 2],
    pub(crate) sorter: Sorter,
}

impl Ranker {
    pub(crate) fn new(context: &OperatorContext, over: &Over, simd: Simd) -> Ranker {
        let limit = over.limit.map(|limit| (over.ranks[0], limit as usize));
        let codes = [context.code.clone(), context.code_with_time.clone()];
        let Side { keys, time, sequence_number, .. } = context.sides[0].clone();
        Ranker { keys, time, sequence_number, order: over.order.clone(), limit, codes, sorter: Sorter::new(simd) }
    }

    /// Returns a ranker for [`Ranker::thin`].
    pub fn of_top(top: &Top) -> Ranker {
        let code = KeyCode::new(top.keys.iter().map(|key| key.ty.clone()).collect());
        Ranker {
            keys: top.keys.iter().filter_map(Expr::as_column).collect(),
            time: None,
            sequence_number: None,
            order: top.order.clone(),
            limit: Some((top.rank, top.limit)),
            codes: [code.clone(), code],
            sorter: Sorter::new(Simd::choose(None)),
        }
    }

    /// Returns the rows of a batch that are in that batch's top. No other row can be in the top of all batches.
    pub fn thin(&mut self, batch: &RecordBatch) -> Result<RecordBatch> {
        let mut top = self.arrange(Batch::of(batch))?.rows;
        top.sort_unstable();
        Ok(take_record_batch(batch, &UInt32Array::from(top))?)
    }

    /// Arranges a batch by window and key. The batch must be sorted by window, and so is the result.
    fn arrange(&mut self, batch: Batch) -> Result<PartitionedBatch> {
        let differs =
            |time: &usize| Some(values::<i64>(&batch.columns[time])).is_some_and(|times| times.first() != times.last());
        let window = self.time.filter(differs);
        let keys =
            self.keys.iter().chain(&window).map(|slot| batch.column(*slot).cloned()).collect::<Result<Vec<_>>>()?;
        let mut table = KeyTable::new(&self.codes[usize::from(window.is_some())]);
        table.clear(batch.rows.min(MAX_PRESIZED_KEYS));
        let parts = Parts::new(&table.identify(&keys, batch.rows)?, table.bound());
        let order = Order::new(&batch, &self.order, self.sequence_number)?;
        let ranges = parts.ranges().collect::<Vec<_>>();
        let mut rows = parts.pointers;
        let mut segments = Vec::with_capacity(ranges.len());
        let mut kept = 0;
        for range in ranges {
            let key_rows = &mut rows[range.clone()];
            let wanted = self.limit.filter(|(rank, _)| *rank != Rank::Dense).map_or(usize::MAX, |(_, limit)| limit);
            let done = order.sort(&mut self.sorter, key_rows, wanted);
            let peers = key_rows[..done].chunk_by(|a, b| order.are_peers(*a, *b)).map(<[u32]>::len);
            let count = match self.limit {
                None => done,
                Some((Rank::Row, limit)) => done.min(limit),
                Some((rank, limit)) => PeerGroup::rows_within(peers, rank, limit as u64),
            };
            rows.copy_within(range.start..range.start + count, kept);
            segments.push(Segment { key: 0, before: 0, rows: kept..kept + count });
            kept += count;
        }
        rows.truncate(kept);
        Ok(PartitionedBatch { batch, rows, segments, order, is_whole: true })
    }

    /// Concatenates and arranges some runs, or returns `None` if they have no rows.
    pub(crate) fn arrange_runs(&mut self, runs: Vec<Batch>) -> Result<Option<PartitionedBatch>> {
        let batch = Batch::concat(runs)?;
        if batch.rows == 0 {
            return Ok(None);
        }
        let batch = match self.time {
            Some(time) => sorted(batch, &[by(time)], None, &mut self.sorter)?,
            None => batch,
        };
        self.arrange(batch).map(Some)
    }
}
