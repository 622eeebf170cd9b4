//! Joins of arrangements: differential's, and the half join that a delta join is made of.
//!
//! Both pair a new batch with the batches of the other side by seeking each side's next key in the
//! other, so the work follows the smaller. Pairs come a chunk at a time, however many one key has.

use std::collections::VecDeque;
use std::rc::Rc;

use differential_dataflow::operators::arrange::Arranged;
use differential_dataflow::operators::join::{Fresh, JoinTactic, join_with_tactic};
use differential_dataflow::trace::TraceReader;
use differential_dataflow::trace::implementations::spine_fueled::Spine;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;
use timely::progress::frontier::AntichainRef;

use super::read::CHUNKS_IN_TURN;
use super::{CHUNK_ROWS, Context, Rows, Updates, arrange};
use crate::Diff;
use crate::mapper::Picks;
use crate::row::{self, Row};
use crate::trace::{Batch, Shared, Stored, Time};

/// When a pair changes.
#[derive(Clone, Copy, PartialEq)]
enum Timing {
    /// Once both of its rows have.
    Later,
    /// With its new row, if the other had changed by then, or else before then.
    ByThen(bool),
}

#[derive(Clone)]
struct Pairing<T> {
    picks: Picks,
    nulls_match: bool,
    timing: Timing,
    /// No pair changes before this.
    floor: T,
    context: Rc<Context>,
}

pub fn join<'scope, T: Time, L, R>(
    left: Arranged<'scope, L>,
    right: Arranged<'scope, R>,
    picks: &Picks,
    nulls_match: bool,
    began: T,
    context: &Rc<Context>,
) -> Rows<'scope, T>
where
    L: TraceReader<Time = T, Batch: Stored<T>> + 'static,
    R: TraceReader<Time = T, Batch: Stored<T>> + 'static,
{
    let pairing =
        Pairing { picks: picks.clone(), nulls_match, timing: Timing::Later, floor: began, context: context.clone() };
    join_with_tactic(left, right, "join", pairing)
}

impl<T: Time, L: Stored<T>, R: Stored<T>> JoinTactic<T, L, R, Updates<T>> for Pairing<T> {
    fn prep(&mut self, left: Vec<L>, right: Vec<R>, fresh: Fresh, meet: T) -> Box<dyn Iterator<Item = Updates<T>>> {
        let pairing = Pairing { floor: self.floor.join(&meet), ..self.clone() };
        match fresh {
            Fresh::Input0 => Box::new(left.into_iter().flat_map(move |new| Pairs::new(new, &right, true, &pairing))),
            Fresh::Input1 => Box::new(right.into_iter().flat_map(move |new| Pairs::new(new, &left, false, &pairing))),
        }
    }
}

/// Joins each update with `other` as it is after the update's commit, or else before. It keeps no rows.
pub fn half<'scope>(
    rows: Rows<'scope, u64>,
    keys: usize,
    other: Arranged<'scope, Shared>,
    after: bool,
    picks: &Picks,
    context: &Rc<Context>,
) -> Rows<'scope, u64> {
    let (scope, timing) = (rows.scope(), Timing::ByThen(after));
    let pairing = Pairing { picks: picks.clone(), nulls_match: false, timing, floor: 0, context: context.clone() };
    // With no handle to its trace, an arrangement only sorts.
    let (sorted, mut trace) = (arrange::<_, Spine<Batch>>(rows, keys).stream, other.trace);
    trace.set_physical_compaction(AntichainRef::new(&[]));
    sorted.binary_frontier(other.stream, Pipeline, Pipeline, "half join", move |_, info| {
        let (activator, mut waiting, mut working) =
            (scope.activator_for(info.address), VecDeque::new(), VecDeque::new());
        move |(input, own), (other, theirs), output| {
            other.for_each(|_, _| {});
            input.for_each(|time, spans| {
                for (batch, lower) in spans.drain(..).filter_map(|span| Some((span.inner?, span.desc.lower()[0]))) {
                    let last = batch.sorted().storage.upds.times.iter().copied().max().unwrap_or(lower);
                    waiting.push_back((time.retain_stamp(0), batch, lower, last));
                }
            });
            while let Some((capabilities, batch, ..)) = waiting.pop_front_if(|(.., last)| !theirs.less_equal(last)) {
                let mut batches = vec![];
                trace.map_spans(|span| batches.extend(span.inner.clone()));
                working.push_back((capabilities, Pairs::new(batch, &batches, true, &pairing)));
            }
            // The commit before the next update's must stay apart from it.
            if let Some(next) = waiting.front().map(|(.., lower, _)| *lower).or(own.frontier().first().copied()) {
                trace.set_logical_compaction(AntichainRef::new(&[next.saturating_sub(1)]));
            }
            for _ in 0..CHUNKS_IN_TURN {
                let Some((capabilities, pairs)) = working.front_mut() else { return };
                match pairs.next() {
                    Some(mut updates) => output.session(&*capabilities).give_container(&mut updates),
                    None => _ = working.pop_front(),
                }
            }
            activator.activate();
        }
    })
}

/// An update of a value, by its batch and its position there.
type Edit<T> = (usize, usize, T, Diff);

struct Pairs<T, N, O> {
    pairing: Pairing<T>,
    new: N,
    new_is_left: bool,
    next_key: usize,
    /// Each with the position that it has been sought to.
    others: Vec<(O, usize)>,
    /// The updates of the key before `next_key` on each side, and how many of their pairs are done.
    edits: [Vec<Edit<T>>; 2],
    done: usize,
}

impl<T: Time, N: Stored<T>, O: Stored<T>> Pairs<T, N, O> {
    fn new(new: N, others: &[O], new_is_left: bool, pairing: &Pairing<T>) -> Self {
        let others = others.iter().map(|batch| (batch.clone(), 0)).collect();
        Pairs { pairing: pairing.clone(), new, new_is_left, next_key: 0, others, edits: Default::default(), done: 0 }
    }

    /// Moves to the next key that both sides have.
    fn advance(&mut self) -> Option<()> {
        let (keys, floor, [own, theirs]) = (self.new.keys(), self.pairing.floor, &mut self.edits);
        own.clear();
        theirs.clear();
        let mut sources = 0;
        while theirs.is_empty() {
            let key = keys.try_at(self.next_key)?;
            let matches = self.pairing.nulls_match || !row::has_null(key);
            for (index, (batch, at)) in self.others.iter_mut().enumerate() {
                *at = batch.keys().seek(*at, key);
                if matches && batch.keys().try_at(*at).is_some_and(|found| row::compare(found, key).is_eq()) {
                    sources += 1;
                    for value in batch.values_of(*at) {
                        batch.updates(value, |time, diff| theirs.push((index, value, time.join(&floor), diff)));
                    }
                }
            }
            self.next_key += 1;
            if theirs.is_empty() {
                let nearest = self
                    .others
                    .iter()
                    .filter_map(|(batch, at)| batch.keys().try_at(*at))
                    .min_by(|a, b| row::compare(a, b))?;
                self.next_key = keys.seek(self.next_key, nearest);
            }
        }
        for value in self.new.values_of(self.next_key - 1) {
            self.new.updates(value, |time, diff| own.push((0, value, time.join(&floor), diff)));
        }
        if sources > 1 {
            let update = |(batch, value, time, _): &Edit<T>| (self.others[*batch].0.values().at(*value), *time);
            theirs.sort_by(|a, b| update(a).cmp(&update(b)));
            theirs.dedup_by(|later, first| {
                let same = update(later) == update(first);
                first.3 += if same { later.3 } else { 0 };
                same
            });
            theirs.retain(|(.., diff)| *diff != 0);
        }
        self.done = 0;
        Some(())
    }
}

impl<T: Time, N: Stored<T>, O: Stored<T>> Iterator for Pairs<T, N, O> {
    type Item = Updates<T>;

    fn next(&mut self) -> Option<Updates<T>> {
        let (mut updates, mut bytes) = (vec![], vec![]);
        while updates.len() < CHUNK_ROWS && !self.pairing.context.is_dropped() {
            let [own, theirs] = &self.edits;
            if self.done >= own.len() * theirs.len() {
                if self.advance().is_none() {
                    break;
                }
                continue;
            }
            let (key, (_, value, time, diff)) = (self.new.keys().at(self.next_key - 1), own[self.done / theirs.len()]);
            for (batch, other, other_time, other_diff) in theirs[self.done % theirs.len()..].iter().take(CHUNK_ROWS) {
                self.done += 1;
                let time = match self.pairing.timing {
                    Timing::Later => time.join(other_time),
                    Timing::ByThen(after) if *other_time < time || (after && *other_time == time) => time,
                    Timing::ByThen(_) => continue,
                };
                let (own, other) = (self.new.values().at(value), self.others[*batch].0.values().at(*other));
                let parts = if self.new_is_left { [key, own, other] } else { [key, other, own] };
                let count = diff.checked_mul(*other_diff).unwrap_or_else(|| {
                    self.pairing
                        .context
                        .fail(tailrace_common::Error::data("overflow: a join has too many rows to count"), 1);
                    0
                });
                updates.push((Row::new(self.pairing.picks.apply(parts, &mut bytes)), time, count));
            }
        }
        (!updates.is_empty()).then_some(updates)
    }
}
