//! Puts the rows of an `OVER` in order within each key, a batch at a time.
//!
//! In order of time or of input, a batch has the rows that the watermark has passed, and each key
//! goes on from the batch before. In any other order it has whole keys of closed windows.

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

use crate::operators::Station;
use crate::operators::sort::order::Order;
use crate::operators::sort::time_buffer::{Sequencer, complete_through, next_batch};
use crate::operators::top_n::rank::Ranker;
use crate::state::keys::Keyed;
use crate::state::partitions::Pile;
use crate::state::portable::{KEPT, Saved};

pub struct Arranged {
    pub frame: Batch,
    /// The frame's rows, key by key.
    pub rows: Vec<u32>,
    pub segments: Vec<Segment>,
    pub order: Order,
    /// Whether its keys have no other rows.
    pub is_whole: bool,
}

/// Rows in order of time.
pub struct Numbered {
    pub frame: Batch,
    /// For each row, its key's number, and how many rows that key had before it.
    pub keys: Vec<u32>,
    pub positions: Vec<u64>,
}

pub struct Arranger {
    pub waiting: Sequencer,
    ranker: Ranker,
    /// Whether each key goes on from one batch to the next.
    pub streams: bool,
    /// The ticks for which a silent key is kept.
    lifetime: Option<i64>,
    pub keys: Keyed,
    /// For each key, how many rows it has had, and its number within the latest batch.
    pub counts: Vec<u64>,
    numbers: Vec<u32>,
    /// The buckets of a closed window that are still to be given.
    buckets: Pile,
    /// For a Top-N, the rows that were left when those that wait were last thinned.
    thinned: usize,
}

impl Arranger {
    pub fn new(station: &Station, over: &Over, lifetime: Option<i64>, simd: Simd) -> Arranger {
        Arranger {
            waiting: Sequencer::new(station, 0),
            ranker: Ranker::new(station, over, simd),
            streams: matches!(over.trigger, Trigger::Time | Trigger::Input),
            lifetime,
            keys: Keyed::new(&station.code),
            counts: vec![],
            numbers: vec![],
            buckets: Pile::default(),
            thinned: 0,
        }
    }

    pub fn next(&mut self, watermark: i64) -> Result<Option<Arranged>> {
        if self.streams {
            return self.numbered(watermark)?.map(|batch| self.by_key(batch)).transpose();
        }
        loop {
            if let Some(bucket) = self.buckets.pop() {
                match self.ranker.arrange_runs(self.waiting.buckets.disk.load(bucket)?)? {
                    None => continue,
                    arranged => return Ok(arranged),
                }
            }
            let Some(last) = next_batch(&[&self.waiting], complete_through(watermark)) else {
                return self.thin(1 << 20).map(|()| None);
            };
            // A batch of several windows is small, and they must come out in order.
            let is_one_window = !self.waiting.has_before(last);
            (self.buckets, self.thinned) = (self.split(last, is_one_window)?, 0);
        }
    }

    fn split(&mut self, last: i64, by_key: bool) -> Result<Pile> {
        let mut pile = self.waiting.take_pile(last)?;
        let count = if by_key { self.waiting.buckets.count([&pile].into_iter()) } else { 1 };
        self.waiting.buckets.spread(&mut pile, count).map(|()| pile)
    }

    /// Keeps only the top of what waits, if that has grown by enough to pay, and by so many rows.
    fn thin(&mut self, least_rows: usize) -> Result<()> {
        if self.ranker.limit.is_some() && !self.streams && self.waiting.rows > 4 * self.thinned + least_rows {
            let mut pile = self.split(i64::MAX, true)?;
            while let Some(bucket) = pile.pop() {
                if let Some(arranged) = self.ranker.arrange_runs(self.waiting.buckets.disk.load(bucket)?)? {
                    self.waiting.push(arranged.frame.reordered(arranged.rows)?);
                }
                if pile.is_cold && self.waiting.hot_bytes() > 2 * self.waiting.buckets.disk.unit_bytes() {
                    self.waiting.spill(&mut self.ranker.sorter)?;
                }
            }
            self.thinned = self.waiting.rows;
        }
        Ok(())
    }

    /// The next batch as it is before it is arranged, if keys go on from one to the next.
    pub fn numbered(&mut self, watermark: i64) -> Result<Option<Numbered>> {
        let Some(last) = next_batch(&[&self.waiting], complete_through(watermark)) else { return Ok(None) };
        let Ranker { order, sorter, .. } = &mut self.ranker;
        let frame = self.waiting.take_in_order(last, order.get(1..).unwrap_or_default(), sorter)?;
        let (times, keys) = (self.waiting.times(&frame), self.keys.identify(&frame, &self.waiting.side.keys)?);
        self.counts.resize(self.keys.until.len(), 0);
        let (counts, until, lifetime) = (&mut self.counts[..], &mut self.keys.until[..], self.lifetime);
        let position = |(key, time): (&u32, &i64)| {
            let (count, end) = (&mut counts[*key as usize], lifetime.map_or(i64::MAX, |own| time.saturating_add(own)));
            // A key starts anew after each silence that is longer than its lifetime.
            let position = if std::mem::replace(&mut until[*key as usize], end) < *time { 0 } else { *count };
            *count = position + 1;
            position
        };
        let positions = keys.iter().zip(&times[..]).map(position).collect();
        Ok(Some(Numbered { frame, keys, positions }))
    }

    fn by_key(&mut self, Numbered { frame, keys: mut ids, positions }: Numbered) -> Result<Arranged> {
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
        let (parts, mut segments) = (Parts::new(&ids, keys.len()), Vec::with_capacity(keys.len()));
        for (key, Range { mut start, end }) in keys.into_iter().zip(parts.ranges()) {
            for rows in parts.pointers[start..end].chunk_by(|_, later| positions[*later as usize] > 0) {
                segments.push(Segment { key, before: positions[rows[0] as usize], rows: start..start + rows.len() });
                start += rows.len();
            }
        }
        let order = Order::new(&frame, &self.ranker.order, self.waiting.side.place)?;
        Ok(Arranged { frame, rows: parts.pointers, segments, order, is_whole: false })
    }

    /// The rows that wait, and a row for each key with its count and these columns.
    pub fn export(&mut self, columns: Vec<ArrayRef>) -> Result<Vec<Saved>> {
        let keys = self.keys.table.keys(&Vec::from_iter(0..self.counts.len() as u32))?;
        let own = integer_lists(self.counts.iter().zip(&self.keys.until).map(|(count, until)| [*count as i64, *until]));
        let columns =
            self.waiting.side.keys.iter().copied().zip(keys).chain((KEPT..).zip([own].into_iter().chain(columns)));
        let kept = (!self.counts.is_empty()).then(|| Saved::kept(0, Batch::new(columns, self.counts.len())));
        Ok(kept.into_iter().chain(self.waiting.export(0)).collect())
    }

    /// Numbers the exported keys in their order, and gives their other columns.
    pub fn restore(&mut self, mut kept: Batch) -> Result<Vec<ArrayRef>> {
        self.keys.identify(&kept, &self.waiting.side.keys)?;
        (self.counts, self.keys.until) =
            read_integer_lists(kept.column(KEPT)?).map(|own| (own[0] as u64, own[1])).unzip();
        Ok(kept.columns.split_off(&(KEPT + 1)).into_values().collect())
    }

    /// Forgets the keys that are silent at the end of a batch, if it is time to. Gives the old numbers of those that stay.
    pub fn sweep(&mut self, batch: &Batch) -> Result<Option<Vec<u32>>> {
        let Some(&time) = self.waiting.times(batch).last().filter(|_| self.streams) else { return Ok(None) };
        Ok(self.keys.sweep(time)?.inspect(|ids| gather(&mut self.counts, ids)))
    }
}

impl Spillable for Arranger {
    fn size(&self) -> Size {
        Size::pinned(self.keys.size_bytes() + vector_bytes(&self.counts) + vector_bytes(&self.numbers))
            + Size::movable(self.waiting.hot_bytes() + self.buckets.hot_bytes())
    }

    fn spill(&mut self) -> Result<()> {
        self.thin(0)?;
        self.waiting.buckets.spill(&mut self.buckets)?;
        self.waiting.spill(&mut self.ranker.sorter)
    }
}
