//! Joins of arrangements: differential's, and the half join that a delta join is made of.
//!
//! Both join a new batch with the other side's batches by seeking each side's next key in the other, so the work is
//! proportional to the smaller side. Pairs are output a chunk at a time, however many one key has.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use differential_dataflow::operators::arrange::Arranged;
use differential_dataflow::operators::join::{Fresh, JoinTactic, join_with_tactic};
use differential_dataflow::trace::TraceReader;
use tailrace_jit::RangeCursor;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;
use timely::progress::frontier::AntichainRef;

use super::turns::{Work, in_turns};
use super::{CHUNK_ROWS, DataflowContext, UpdateStream, Updates, arrange};
use crate::Diff;
use crate::mapper::{BoundRow, Projection, RangeFilter, SortedRows};
use crate::row::{self, Row};
use crate::trace::{BatchAccess, Bytes, SharedTrace, Time};

/// The time at which the update of a joined pair takes effect.
#[derive(Clone, Copy, PartialEq)]
enum PairTime {
    /// The later of the times of its two rows.
    Later,
    /// The time of the new row. The pair exists only if the other row's time is earlier or, if the flag is set, equal.
    AsOf(bool),
}

#[derive(Clone)]
struct JoinLogic<T> {
    projection: Projection,
    nulls_match: bool,
    range: Option<RangeFilter>,
    timing: PairTime,
    /// No output has a time before this.
    floor: T,
    context: Rc<DataflowContext>,
}

pub fn join<'scope, T: Time, L, R>(
    left: Arranged<'scope, L>,
    right: Arranged<'scope, R>,
    projection: &Projection,
    nulls_match: bool,
    range: &Option<RangeFilter>,
    began: T,
    context: &Rc<DataflowContext>,
) -> UpdateStream<'scope, T>
where
    L: TraceReader<Time = T, Batch: BatchAccess<T>> + 'static,
    R: TraceReader<Time = T, Batch: BatchAccess<T>> + 'static,
{
    let logic = JoinLogic {
        projection: projection.clone(),
        nulls_match,
        range: range.clone(),
        timing: PairTime::Later,
        floor: began,
        context: context.clone(),
    };
    in_turns(join_with_tactic(left, right, "join", logic), "pairs", context, Some)
}

/// Differential's operator would make a million pairs before it yields, so it only passes the work on.
impl<T: Time, L: BatchAccess<T>, R: BatchAccess<T>> JoinTactic<T, L, R, Vec<Work<T>>> for JoinLogic<T> {
    fn prep(&mut self, left: Vec<L>, right: Vec<R>, fresh: Fresh, meet: T) -> Box<dyn Iterator<Item = Vec<Work<T>>>> {
        let logic = JoinLogic { floor: self.floor.join(&meet), ..self.clone() };
        let work: Work<T> = match fresh {
            Fresh::Input0 => Box::new(left.into_iter().flat_map(move |new| Pairs::new(new, &right, true, &logic))),
            Fresh::Input1 => Box::new(right.into_iter().flat_map(move |new| Pairs::new(new, &left, false, &logic))),
        };
        Box::new(std::iter::once(vec![work]))
    }
}

/// Joins each update with `other` as it is after the update's commit if `after`, and before it if not. The operator
/// keeps no rows.
pub fn half<'scope>(
    rows: UpdateStream<'scope, u64>,
    keys: usize,
    other: Arranged<'scope, SharedTrace>,
    after: bool,
    projection: &Projection,
    range: &Option<RangeFilter>,
    context: &Rc<DataflowContext>,
) -> UpdateStream<'scope, u64> {
    let timing = PairTime::AsOf(after);
    let logic = JoinLogic {
        projection: projection.clone(),
        nulls_match: false,
        range: range.clone(),
        timing,
        floor: 0,
        context: context.clone(),
    };
    // The trace's handle is dropped, so this arrangement only sorts each commit's rows.
    let sorted = arrange::by_epoch(rows, keys, context).stream;
    let mut trace = other.trace;
    trace.set_physical_compaction(AntichainRef::new(&[]));
    let work = sorted.binary_frontier(other.stream, Pipeline, Pipeline, "half join", move |_, _| {
        let mut waiting = VecDeque::new();
        move |(input, input_frontier), (other, other_frontier), output| {
            other.for_each(|_, _| {});
            input.for_each(|time, spans| {
                for (batch, epoch) in spans.drain(..).filter_map(|span| Some((span.inner?, span.desc.lower()[0]))) {
                    waiting.push_back((time.retain_stamp(0), batch, epoch));
                }
            });
            while let Some((capabilities, batch, _)) =
                waiting.pop_front_if(|(.., epoch)| !other_frontier.less_equal(epoch))
            {
                let mut batches = vec![];
                trace.map_spans(|span| batches.extend(span.inner.clone()));
                output.session(&capabilities).give(Box::new(Pairs::new(batch, &batches, true, &logic)) as Work<u64>);
            }
            // Compaction must keep the commit before the next update distinct from that update's commit.
            if let Some(next) = waiting.front().map(|(.., epoch)| *epoch).or(input_frontier.frontier().first().copied())
            {
                trace.set_logical_compaction(AntichainRef::new(&[next.saturating_sub(1)]));
            }
        }
    });
    in_turns(work, "pairs", context, Some)
}

/// The most keys and pairs that are looked at for one chunk of output.
const CHUNK_STEPS: usize = 3 * CHUNK_ROWS;

/// An update of a value: the index of its batch, its position there, its time and its count.
type IndexedUpdate<T> = (usize, usize, T, Diff);

struct Pairs<T, N, O> {
    logic: JoinLogic<T>,
    new: N,
    new_is_left: bool,
    next_key: usize,
    /// The other side's batches, each with the position of its last seek.
    others: Vec<(O, usize)>,
    /// Each side's updates for the key before `next_key`.
    key_updates: [Vec<IndexedUpdate<T>>; 2],
    /// The number of the key's new updates that have been started on.
    started: usize,
    /// The other side's updates that are next to be paired with the last one started.
    run: Range<usize>,
    search: Option<KeySearch>,
    /// The number of keys and pairs that have been looked at for the current chunk.
    steps: usize,
}

/// The search by a range among the other side's updates of one key.
struct KeySearch {
    sorted: SortedRows,
    /// The values with which each new update searches.
    probes: Vec<BoundRow>,
    cursor: RangeCursor,
}

impl<T: Time, N: BatchAccess<T>, O: BatchAccess<T>> Pairs<T, N, O> {
    fn new(new: N, others: &[O], new_is_left: bool, logic: &JoinLogic<T>) -> Self {
        let others = others.iter().map(|batch| (batch.clone(), 0)).collect();
        Pairs {
            logic: logic.clone(),
            new,
            new_is_left,
            next_key: 0,
            others,
            key_updates: Default::default(),
            started: 0,
            run: 0..0,
            search: None,
            steps: 0,
        }
    }

    /// Moves to the next key that both sides have, or some way towards it.
    fn advance(&mut self) -> Option<()> {
        let keys = self.new.keys();
        let floor = self.logic.floor;
        let [new_updates, other_updates] = &mut self.key_updates;
        new_updates.clear();
        other_updates.clear();
        self.started = 0;
        self.search = None;
        let mut sources = 0;
        while other_updates.is_empty() {
            let key = keys.try_at(self.next_key)?;
            self.steps += 1;
            if self.steps > CHUNK_STEPS {
                return Some(());
            }
            let matches = self.logic.nulls_match || !row::has_null(key);
            for (index, (batch, at)) in self.others.iter_mut().enumerate() {
                *at = batch.keys().seek(*at, key);
                if matches && batch.keys().try_at(*at).is_some_and(|found| row::compare(found, key).is_eq()) {
                    sources += 1;
                    for value in batch.values_of(*at) {
                        batch.updates(value, |time, diff| other_updates.push((index, value, time.join(&floor), diff)));
                    }
                }
            }
            self.next_key += 1;
            if other_updates.is_empty() {
                let nearest = self
                    .others
                    .iter()
                    .filter_map(|(batch, at)| batch.keys().try_at(*at))
                    .min_by(|a, b| row::compare(a, b))?;
                self.next_key = keys.seek(self.next_key, nearest);
            }
        }
        for value in self.new.values_of(self.next_key - 1) {
            self.new.updates(value, |time, diff| new_updates.push((0, value, time.join(&floor), diff)));
        }
        if sources > 1 {
            let update =
                |(batch, value, time, _): &IndexedUpdate<T>| (self.others[*batch].0.values().at(*value), *time);
            other_updates.sort_by(|a, b| update(a).cmp(&update(b)));
            other_updates.dedup_by(|later, first| {
                let same = update(later) == update(first);
                first.3 += if same { later.3 } else { 0 };
                same
            });
            other_updates.retain(|(.., diff)| *diff != 0);
        }
        self.search = self.key_search();
        Some(())
    }

    /// Sorts the other side's updates of the current key, if the join has a range and enough new updates repay that.
    fn key_search(&self) -> Option<KeySearch> {
        const LEAST_PROBES: usize = 4;
        const LEAST_PAIRS: usize = 1024;
        let [new_updates, other_updates] = &self.key_updates;
        let repays = new_updates.len() >= LEAST_PROBES && new_updates.len() * other_updates.len() >= LEAST_PAIRS;
        let range = self.logic.range.as_ref().filter(|_| repays)?;
        let range = if self.new_is_left { range.clone() } else { range.swapped() };
        let key = self.new.keys().at(self.next_key - 1);
        let [mut new_rows, mut other_rows] = [Bytes::default(), Bytes::default()];
        new_updates.iter().for_each(|(_, value, ..)| new_rows.push(&[key, self.new.values().at(*value)]));
        other_updates
            .iter()
            .for_each(|(batch, value, ..)| other_rows.push(&[key, self.others[*batch].0.values().at(*value)]));
        // If the bounds cannot be computed at all, every pair is tried, and the join's condition reports why.
        Some(KeySearch {
            sorted: range.index(&other_rows).ok()?,
            probes: range.probes(&new_rows).ok()?,
            cursor: RangeCursor::default(),
        })
    }

    /// Moves on until `run` has updates to pair with a new one, or the chunk has had its steps. Returns `None` at the
    /// end of the new batch.
    fn next_run(&mut self) -> Option<()> {
        while self.run.is_empty() && self.steps <= CHUNK_STEPS {
            if let Some(run) = self.search.as_mut().and_then(|search| search.sorted.next_run(&mut search.cursor)) {
                self.run = run;
            } else if self.started == self.key_updates[0].len() {
                self.advance()?;
            } else {
                match &mut self.search {
                    Some(search) => search.sorted.search(&search.probes[self.started], &mut search.cursor),
                    None => self.run = 0..self.key_updates[1].len(),
                }
                self.started += 1;
                self.steps += 1;
            }
        }
        Some(())
    }
}

impl<T: Time, N: BatchAccess<T>, O: BatchAccess<T>> Iterator for Pairs<T, N, O> {
    type Item = Updates<T>;

    fn next(&mut self) -> Option<Updates<T>> {
        let (mut updates, mut bytes) = (vec![], vec![]);
        self.steps = 0;
        while updates.len() < CHUNK_ROWS && self.next_run().is_some() {
            if self.steps > CHUNK_STEPS {
                return Some(updates);
            }
            let [new_updates, other_updates] = &self.key_updates;
            let key = self.new.keys().at(self.next_key - 1);
            let (_, value, time, diff) = new_updates[self.started - 1];
            for (batch, other, other_time, other_diff) in other_updates[self.run.clone()].iter().take(CHUNK_ROWS) {
                self.run.start += 1;
                self.steps += 1;
                let time = match self.logic.timing {
                    PairTime::Later => time.join(other_time),
                    PairTime::AsOf(after) if *other_time < time || (after && *other_time == time) => time,
                    PairTime::AsOf(_) => continue,
                };
                let (new_value, other) = (self.new.values().at(value), self.others[*batch].0.values().at(*other));
                let parts = if self.new_is_left { [key, new_value, other] } else { [key, other, new_value] };
                let count = diff.checked_mul(*other_diff).unwrap_or_else(|| {
                    let overflow = tailrace_common::Error::data("overflow: a join has too many rows to count");
                    self.logic.context.attempt(|| Err(overflow)).unwrap_or(0)
                });
                updates.push((Row::new(self.logic.projection.apply(parts, &mut bytes)), time, count));
            }
        }
        (!updates.is_empty()).then_some(updates)
    }
}
