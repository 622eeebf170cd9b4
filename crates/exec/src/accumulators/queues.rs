//! Computes one accumulator over the sliding frames of many keys. Both ends of a key's frame only move forward.
//!
//! This is LightSaber's general aggregation graph, specialised by what the accumulator allows. If it has an inverse, a
//! row that leaves the frame is subtracted. Otherwise a frame is a suffix of the older rows merged with a prefix of the
//! newer ones, and the suffixes are all computed at once when the older rows run out. A bag keeps the frame's values
//! sorted. If rows never leave a frame one by one, they are not kept at all.

use std::collections::VecDeque;
use std::ops::Range;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_expr::aggregate::Accumulator;
use tailrace_kernels::Simd;

use super::bag::{Bag, Element};
use super::blocks::Blocks;
use super::{Arguments, Build, Monoid};
use crate::columns::{integer_lists, lists, read_integer_lists};
use crate::memory::vector_bytes;

/// A range of positions among all the rows of a key, counted from 0.
pub type Span = Range<u64>;

/// The work for one key in a batch.
pub struct KeyWork {
    /// The key's number.
    pub key: u32,
    /// Whether the key's earlier state is discarded first.
    pub fresh: bool,
    /// The key's new rows, as a range of [`BatchWork::order`].
    pub rows: Range<usize>,
    /// The frames to compute, as a range of [`BatchWork::spans`].
    pub spans: Range<usize>,
    /// The frame to move to afterwards, without computing a result, so that earlier rows can be freed.
    pub rest: Option<Span>,
}

/// The work for one batch, which all accumulators over the same frame share.
pub struct BatchWork<'a> {
    /// The batch's rows, key by key.
    pub order: &'a [u32],
    /// The work for each key.
    pub keys: Vec<KeyWork>,
    /// The frames to compute, key by key.
    pub spans: Vec<Span>,
}

/// One accumulator's sliding state for every key.
pub trait Queues {
    /// Returns the memory that the state holds.
    fn size_bytes(&self) -> usize;
    /// Adds a batch's rows, and returns the accumulator's result for each of the script's spans.
    fn run(&mut self, args: &Arguments, batch_work: &BatchWork) -> Result<ArrayRef>;
    /// Keeps only the given keys, and renumbers them in the given order.
    fn gather(&mut self, ids: &[u32]);
    /// Returns a copy of the state of keys `0..keys`, in its portable form.
    fn export(&mut self, keys: usize) -> Result<[ArrayRef; 3]>;
    /// Replaces the state of all keys with what [`Queues::export`] returned.
    fn import(&mut self, columns: &[ArrayRef; 3]);
}

/// Returns empty state for an accumulator. `evicts` says whether a frame's start can move without passing its end.
pub fn of(accumulator: &Accumulator, evicts: bool, simd: Simd) -> Box<dyn Queues> {
    struct Builder(DataType, bool);
    impl Build for Builder {
        type Built = Box<dyn Queues>;

        fn build(self, monoid: impl Monoid) -> Box<dyn Queues> {
            Box::new(Merged { monoid, ty: self.0, evicts: self.1, keys: vec![] })
        }

        fn build_bag(self, bag: Bag<impl Element>) -> Box<dyn Queues> {
            Box::new(Ordered { bag, evicts: self.1, keys: vec![] })
        }
    }
    super::build(accumulator, simd, Builder(accumulator.result_type(), evicts))
}

/// Keeps only the items at `ids`, in that order.
pub fn gather<T: Default>(items: &mut Vec<T>, ids: &[u32]) {
    *items = ids.iter().map(|id| items.get_mut(*id as usize).map(std::mem::take).unwrap_or_default()).collect();
}

/// Returns a key's item, after setting it to the default if it is missing or `fresh` is set.
pub fn entry<T: Default>(items: &mut Vec<T>, key: u32, fresh: bool) -> &mut T {
    if items.len() <= key as usize {
        items.resize_with(key as usize + 1, T::default);
    } else if fresh {
        items[key as usize] = T::default();
    }
    &mut items[key as usize]
}

/// One key's rows from position `base`, of which those in `span` are in `total`.
struct Queue<R, T> {
    rows: VecDeque<R>,
    base: u64,
    span: Span,
    /// Rows before this one hold suffixes that end here, and are not in `total`.
    flip: u64,
    total: Option<T>,
}

impl<R, T> Default for Queue<R, T> {
    fn default() -> Self {
        Queue { rows: VecDeque::new(), base: 0, span: 0..0, flip: 0, total: None }
    }
}

impl<R, T> Queue<R, T> {
    /// Empties the queue if `span` does not overlap the current frame.
    #[inline]
    fn skip_to(&mut self, span: &Span) {
        if span.start >= self.span.end {
            self.drop_before(span.start);
            (self.span, self.flip, self.total) = (span.start..span.start, span.start, None);
        }
    }

    #[inline]
    fn drop_before(&mut self, position: u64) {
        while self.base < position {
            self.rows.pop_front();
            self.base += 1;
        }
    }

    #[inline]
    fn settle(&mut self, span: &Span, evicts: bool) {
        self.drop_before(if evicts { span.start } else { span.end });
        self.span = span.clone();
    }

    fn map<S, U>(self, row: impl Fn(R) -> S, total: impl Fn(T) -> U) -> Queue<S, U> {
        let Queue { base, span, flip, .. } = self;
        Queue { rows: self.rows.into_iter().map(row).collect(), base, span, flip, total: self.total.map(total) }
    }
}

type States<M> = Queue<<M as Monoid>::State, <M as Monoid>::State>;

/// Returns three columns with a row for each key: its positions, the states of its rows, and its total.
fn export<M: Monoid>(monoid: &M, ty: &DataType, mut queues: Vec<States<M>>, keys: usize) -> Result<[ArrayRef; 3]> {
    queues.resize_with(keys, Queue::default);
    let positions =
        queues.iter().map(|queue| [queue.base, queue.span.start, queue.span.end, queue.flip].map(|at| at as i64));
    let positions = integer_lists(positions);
    let lengths = queues.iter().map(|queue| queue.rows.len()).collect();
    let totals = queues.iter_mut().map(|queue| queue.total.take().unwrap_or_else(|| monoid.empty())).collect();
    let rows = monoid.portable(queues.into_iter().flat_map(|queue| queue.rows).collect(), ty)?;
    Ok([positions, lists(rows, lengths)?, monoid.portable(totals, ty)?])
}

fn import<M: Monoid>(monoid: &M, [positions, rows, totals]: &[ArrayRef; 3]) -> Vec<States<M>> {
    let queue = |((positions, rows), total): ((&[i64], ArrayRef), _)| {
        let [base, start, end, flip] = std::array::from_fn(|index| positions[index] as u64);
        Queue { rows: monoid.read(&rows, 0).collect(), base, span: start..end, flip, total: Some(total) }
    };
    read_integer_lists(positions)
        .zip(rows.as_list::<i32>().iter().flatten())
        .zip(monoid.read(totals, 0))
        .map(queue)
        .collect()
}

/// The queues of an accumulator whose frames are computed by merging states.
struct Merged<M: Monoid> {
    monoid: M,
    ty: DataType,
    evicts: bool,
    keys: Vec<States<M>>,
}

/// Moves a key's frame forward to `span`.
#[inline]
fn advance<M: Monoid>(monoid: &M, queue: &mut States<M>, span: &Span, evicts: bool) {
    queue.skip_to(span);
    let total = queue.total.get_or_insert_with(|| monoid.empty());
    let base = queue.base;
    let at = |position: u64| (position - base) as usize;
    (queue.span.end..span.end).for_each(|position| monoid.merge(total, &queue.rows[at(position)]));
    if let Some(subtract) = M::INVERSE {
        (queue.span.start..span.start).for_each(|position| subtract(total, &queue.rows[at(position)]));
    } else if span.start > queue.flip {
        let mut suffix = monoid.empty();
        for state in queue.rows.range_mut(at(span.start)..at(span.end)).rev() {
            monoid.merge(&mut suffix, state);
            state.clone_from(&suffix);
        }
        (queue.flip, *total) = (span.end, monoid.empty());
    }
    queue.settle(span, evicts);
}

impl<M: Monoid> Queues for Merged<M> {
    fn size_bytes(&self) -> usize {
        let queue_bytes = |queue: &States<M>| {
            queue.rows.capacity() * size_of::<M::State>()
                + self.monoid.heap_bytes(queue.rows.iter().chain(&queue.total))
        };
        vector_bytes(&self.keys) + self.keys.iter().map(queue_bytes).sum::<usize>()
    }

    fn run(&mut self, args: &Arguments, batch_work: &BatchWork) -> Result<ArrayRef> {
        let monoid = &self.monoid;
        let mut results = Vec::with_capacity(batch_work.spans.len());
        let lift = args.lifter(monoid);
        for work in &batch_work.keys {
            let queue = entry(&mut self.keys, work.key, work.fresh);
            queue.rows.extend(batch_work.order[work.rows.clone()].iter().map(|row| lift(*row as usize)));
            for span in &batch_work.spans[work.spans.clone()] {
                advance(monoid, queue, span, self.evicts);
                let result = results.push_mut(queue.total.clone().unwrap_or_else(|| monoid.empty()));
                if span.start < queue.flip {
                    monoid.merge(result, &queue.rows[0]);
                }
            }
            if let Some(span) = &work.rest {
                advance(monoid, queue, span, self.evicts);
            }
        }
        monoid.results(results, &self.ty)
    }

    fn export(&mut self, keys: usize) -> Result<[ArrayRef; 3]> {
        export(&self.monoid, &self.ty, std::mem::take(&mut self.keys), keys).inspect(|columns| self.import(columns))
    }

    fn import(&mut self, columns: &[ArrayRef; 3]) {
        self.keys = import(&self.monoid, columns);
    }

    fn gather(&mut self, ids: &[u32]) {
        gather(&mut self.keys, ids);
    }
}

/// The queues of a bag or set, which keeps each frame's values sorted.
struct Ordered<E> {
    bag: Bag<E>,
    evicts: bool,
    keys: Vec<Queue<Option<E>, Blocks<E>>>,
}

impl<E: Element> Queues for Ordered<E> {
    fn size_bytes(&self) -> usize {
        let queue_bytes = |queue: &Queue<Option<E>, Blocks<E>>| {
            let blocks = queue.total.iter().map(Blocks::size_bytes);
            queue.rows.capacity() * size_of::<Option<E>>()
                + E::heap_bytes(queue.rows.iter().flatten())
                + blocks.sum::<usize>()
        };
        vector_bytes(&self.keys) + self.keys.iter().map(queue_bytes).sum::<usize>()
    }

    fn run(&mut self, args: &Arguments, batch_work: &BatchWork) -> Result<ArrayRef> {
        let value = E::reader(&args.arrays[0]);
        let mut answers = self.bag.answers();
        for work in &batch_work.keys {
            let queue = entry(&mut self.keys, work.key, work.fresh);
            let rows = batch_work.order[work.rows.clone()].iter().map(|row| *row as usize);
            queue.rows.extend(rows.map(|row| args.is_valid(row).then(|| value(row))));
            let wanted = batch_work.spans[work.spans.clone()].iter().map(|span| (span, true));
            for (span, is_wanted) in wanted.chain(work.rest.iter().map(|span| (span, false))) {
                queue.skip_to(span);
                let blocks = queue.total.get_or_insert_with(|| Blocks::new(&self.bag, &[]));
                let values =
                    |span: Span| span.filter_map(|position| queue.rows[(position - queue.base) as usize].as_ref());
                values(queue.span.end..span.end)
                    .for_each(|value| blocks.insert(value, self.evicts || !self.bag.is_set));
                values(queue.span.start..span.start).for_each(|value| blocks.remove(value));
                if is_wanted {
                    self.bag.answer(blocks, &mut answers);
                }
                queue.settle(span, self.evicts);
            }
        }
        self.bag.finish(answers)
    }

    fn export(&mut self, keys: usize) -> Result<[ArrayRef; 3]> {
        let as_bags = self.keys.drain(..).map(|queue| queue.map(Vec::from_iter, Blocks::into_values));
        export(&self.bag, &DataType::Null, as_bags.collect(), keys).inspect(|columns| self.import(columns))
    }

    fn import(&mut self, columns: &[ArrayRef; 3]) {
        let blocks = |values: Vec<E>| Blocks::new(&self.bag, &values);
        self.keys =
            import(&self.bag, columns).into_iter().map(|queue| queue.map(|mut row| row.pop(), blocks)).collect();
    }

    fn gather(&mut self, ids: &[u32]) {
        gather(&mut self.keys, ids);
    }
}
