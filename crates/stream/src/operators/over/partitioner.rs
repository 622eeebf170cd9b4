//! Arranges the rows of an `OVER` by key, and in order within each key, a batch at a time.
//!
//! When the order is by time or by input, a batch has the rows that the watermark has passed, and each key continues
//! from the batch before. With any other order, a batch has all the rows of some keys of closed windows.

use std::ops::Range;

use arrow::array::ArrayRef;
use tailrace_common::Result;
use tailrace_exec::accumulators::queues::gather;
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::{integer_lists, read_integer_lists};
use tailrace_exec::frame_bounds::Segment;
use tailrace_exec::memory::{Size, Spillable, vector_bytes};
use tailrace_kernels::{Parts, Simd};
use tailrace_plan::over::{Over, Trigger};

use crate::operators::context::OperatorContext;
use crate::operators::sort::order::{Order, PartitionedBatch};
use crate::operators::sort::time_buffer::{TimeBuffer, complete_through, next_batch};
use crate::operators::top_n::rank::Ranker;
use crate::state::keys::ExpiringKeys;
use crate::state::partitions::SpillPartitions;
use crate::state::portable::{KEPT, StatePart};

/// A batch in order of time, with the key of each row.
pub struct NumberedBatch {
    pub batch: Batch,
    /// For each row, its key's number, and how many rows that key had before it.
    pub keys: Vec<u32>,
    pub positions: Vec<u64>,
}

/// Buffers the input of an `OVER` or of count windows, and keeps track of its keys.
pub struct KeyPartitioner {
    pub waiting: TimeBuffer,
    ranker: Ranker,
    /// Whether each key continues from one batch to the next.
    pub streams: bool,
    /// How long a key with no new rows is kept, in ticks.
    lifetime: Option<i64>,
    pub keys: ExpiringKeys,
    /// For each key, how many rows it has had, and its number within the latest batch.
    pub counts: Vec<u64>,
    numbers: Vec<u32>,
    /// The buckets of a closed window that are still to be returned.
    buckets: SpillPartitions,
    /// For a Top-N, how many rows were left when the waiting rows were last pruned.
    rows_after_pruning: usize,
}

impl KeyPartitioner {
    pub fn new(context: &OperatorContext, over: &Over, lifetime: Option<i64>, simd: Simd) -> KeyPartitioner {
        KeyPartitioner {
            waiting: TimeBuffer::new(context, 0),
            ranker: Ranker::new(context, over, simd),
            streams: matches!(over.trigger, Trigger::Time | Trigger::Input),
            lifetime,
            keys: ExpiringKeys::new(&context.code),
            counts: vec![],
            numbers: vec![],
            buckets: SpillPartitions::default(),
            rows_after_pruning: 0,
        }
    }

    /// Returns the next batch that a watermark releases, arranged by key.
    pub fn next(&mut self, watermark: i64) -> Result<Option<PartitionedBatch>> {
        if self.streams {
            return self.numbered(watermark)?.map(|numbered| self.by_key(numbered)).transpose();
        }
        loop {
            if let Some(bucket) = self.buckets.pop() {
                match self.ranker.arrange_runs(self.waiting.buckets.disk.load(bucket)?)? {
                    None => continue,
                    partitioned => return Ok(partitioned),
                }
            }
            let Some(last) = next_batch(&[&self.waiting], complete_through(watermark)) else {
                return self.prune(1 << 20).map(|()| None);
            };
            // A batch of several windows is small and is not split, since the windows must come out in order.
            let is_one_window = !self.waiting.has_before(last);
            (self.buckets, self.rows_after_pruning) = (self.split(last, is_one_window)?, 0);
        }
    }

    fn split(&mut self, last: i64, by_key: bool) -> Result<SpillPartitions> {
        let mut partitions = self.waiting.take_partitions(last)?;
        let count = if by_key { self.waiting.buckets.count([&partitions].into_iter()) } else { 1 };
        self.waiting.buckets.spread(&mut partitions, count).map(|()| partitions)
    }

    /// For a Top-N, prunes the waiting rows to the top of each key, if they have grown fourfold and by `min_rows`.
    fn prune(&mut self, min_rows: usize) -> Result<()> {
        if self.ranker.limit.is_some() && !self.streams && self.waiting.rows > 4 * self.rows_after_pruning + min_rows {
            let mut partitions = self.split(i64::MAX, true)?;
            while let Some(bucket) = partitions.pop() {
                if let Some(partitioned) = self.ranker.arrange_runs(self.waiting.buckets.disk.load(bucket)?)? {
                    self.waiting.push(partitioned.batch.reordered(partitioned.rows)?);
                }
                if partitions.is_spilled && self.waiting.resident_bytes() > 2 * self.waiting.buckets.disk.unit_bytes() {
                    self.waiting.spill(&mut self.ranker.sorter)?;
                }
            }
            self.rows_after_pruning = self.waiting.rows;
        }
        Ok(())
    }

    /// Returns the next batch that a watermark releases, not arranged by key. Keys must continue between batches.
    pub fn numbered(&mut self, watermark: i64) -> Result<Option<NumberedBatch>> {
        let Some(last) = next_batch(&[&self.waiting], complete_through(watermark)) else { return Ok(None) };
        let Ranker { order, sorter, .. } = &mut self.ranker;
        let batch = self.waiting.take_in_order(last, order.get(1..).unwrap_or_default(), sorter)?;
        let times = self.waiting.times(&batch);
        let keys = self.keys.identify(&batch, &self.waiting.side.keys)?;
        self.counts.resize(self.keys.until.len(), 0);
        let counts = &mut self.counts[..];
        let until = &mut self.keys.until[..];
        let lifetime = self.lifetime;
        let position = |(key, time): (&u32, &i64)| {
            let count = &mut counts[*key as usize];
            let end = lifetime.map_or(i64::MAX, |lifetime| time.saturating_add(lifetime));
            // A key starts anew after each silence that is longer than its lifetime.
            let position = if std::mem::replace(&mut until[*key as usize], end) < *time { 0 } else { *count };
            *count = position + 1;
            position
        };
        let positions = keys.iter().zip(&times[..]).map(position).collect();
        Ok(Some(NumberedBatch { batch, keys, positions }))
    }

    fn by_key(&mut self, NumberedBatch { batch, keys: mut ids, positions }: NumberedBatch) -> Result<PartitionedBatch> {
        let mut keys = vec![];
        self.numbers.resize(self.counts.len(), 0);
        for id in &mut ids {
            let number = &mut self.numbers[*id as usize];
            if keys.get(*number as usize) != Some(id) {
                *number = keys.len() as u32;
                keys.push(*id);
            }
            *id = *number;
        }
        let parts = Parts::new(&ids, keys.len());
        let mut segments = Vec::with_capacity(keys.len());
        for (key, Range { mut start, end }) in keys.into_iter().zip(parts.ranges()) {
            for rows in parts.pointers[start..end].chunk_by(|_, later| positions[*later as usize] > 0) {
                segments.push(Segment { key, before: positions[rows[0] as usize], rows: start..start + rows.len() });
                start += rows.len();
            }
        }
        let order = Order::new(&batch, &self.ranker.order, self.waiting.side.sequence_number)?;
        Ok(PartitionedBatch { batch, rows: parts.pointers, segments, order, is_whole: false })
    }

    /// Returns the waiting rows, and a row for each key with its count, its expiry and the given columns.
    pub fn export(&mut self, columns: Vec<ArrayRef>) -> Result<Vec<StatePart>> {
        let keys = self.keys.table.keys(&Vec::from_iter(0..self.counts.len() as u32))?;
        let key_state =
            integer_lists(self.counts.iter().zip(&self.keys.until).map(|(count, until)| [*count as i64, *until]));
        let columns = self
            .waiting
            .side
            .keys
            .iter()
            .copied()
            .zip(keys)
            .chain((KEPT..).zip([key_state].into_iter().chain(columns)));
        let kept = (!self.counts.is_empty()).then(|| StatePart::kept(0, Batch::new(columns, self.counts.len())));
        Ok(kept.into_iter().chain(self.waiting.export(0)).collect())
    }

    /// Restores exported keys, numbered in their order, and returns the columns that were exported with them.
    pub fn restore(&mut self, mut kept: Batch) -> Result<Vec<ArrayRef>> {
        self.keys.identify(&kept, &self.waiting.side.keys)?;
        (self.counts, self.keys.until) =
            read_integer_lists(kept.column(KEPT)?).map(|key_state| (key_state[0] as u64, key_state[1])).unzip();
        Ok(kept.columns.split_off(&(KEPT + 1)).into_values().collect())
    }

    /// Forgets the keys that have expired by the end of a batch, if that is due. Returns the old numbers of the others.
    pub fn sweep(&mut self, batch: &Batch) -> Result<Option<Vec<u32>>> {
        let Some(&time) = self.waiting.times(batch).last().filter(|_| self.streams) else { return Ok(None) };
        Ok(self.keys.sweep(time)?.inspect(|ids| gather(&mut self.counts, ids)))
    }
}

impl Spillable for KeyPartitioner {
    fn size(&self) -> Size {
        Size::pinned(self.keys.size_bytes() + vector_bytes(&self.counts) + vector_bytes(&self.numbers))
            + Size::movable(self.waiting.resident_bytes() + self.buckets.resident_bytes())
    }

    fn spill(&mut self) -> Result<()> {
        self.prune(0)?;
        self.waiting.buckets.spill(&mut self.buckets)?;
        self.waiting.spill(&mut self.ranker.sorter)
    }
}
