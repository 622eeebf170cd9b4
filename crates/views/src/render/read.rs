//! An arrangement's batches as updates, a little at a time.

use std::collections::VecDeque;
use std::rc::Rc;

use differential_dataflow::trace::Span;
use differential_dataflow::trace::implementations::BatchContainer;
use timely::dataflow::Stream;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;

use super::{CHUNK_ROWS, Context, Rows, Updates};
use crate::flow::Reading;
use crate::row::Row;
use crate::trace::{Stored, Time};

/// How many chunks an operator gives before it lets those after it have their turn.
pub const CHUNKS_IN_TURN: usize = 16;

pub fn read<'scope, T: Time, B: Stored<T>>(
    spans: Stream<'scope, T, Vec<Span<T, B>>>,
    reading: &Reading,
    began: T,
    context: &Rc<Context>,
) -> Rows<'scope, T> {
    let (scope, reading, context) = (spans.scope(), reading.clone(), context.clone());
    spans.unary(Pipeline, "read", move |_, info| {
        let (activator, mut queue) = (scope.activator_for(info.address), VecDeque::new());
        move |input, output| {
            input.for_each(|time, spans: &mut Vec<Span<T, B>>| {
                let is_wanted = |span: &Span<T, B>| !(reading.only_changes && span.upper().less_equal(&began));
                let batches = spans.drain(..).filter(is_wanted).filter_map(|span| span.inner);
                queue.extend(
                    batches.map(|batch| (time.retain_stamp(0), Reader { batch, next: 0, key: 0, values: 0..0 })),
                );
            });
            for _ in 0..CHUNKS_IN_TURN {
                let Some((capabilities, reader)) = queue.front_mut() else { return };
                let mut updates = vec![];
                let has_more = !context.is_dropped() && reader.fill(&reading, began, &mut updates);
                output.session(&*capabilities).give_container(&mut updates);
                queue.drain(..usize::from(!has_more));
            }
            activator.activate();
        }
    })
}

struct Reader<B> {
    batch: B,
    /// The next of the keys that are wanted, or of all.
    next: usize,
    key: usize,
    /// The values of that key that are left.
    values: std::ops::Range<usize>,
}

impl<B> Reader<B> {
    /// Says whether there may be more.
    fn fill<T: Time>(&mut self, reading: &Reading, began: T, updates: &mut Updates<T>) -> bool
    where
        B: Stored<T>,
    {
        let (keys, mut bytes) = (self.batch.keys(), vec![]);
        while updates.len() < CHUNK_ROWS {
            let Some(value) = self.values.next() else {
                let found = match &reading.keys {
                    Some(wanted) => wanted.get(self.next).map(|wanted| {
                        let at = keys.seek(self.key, wanted);
                        (at, keys.try_at(at) == Some(wanted))
                    }),
                    None => (self.next < keys.len()).then_some((self.next, true)),
                };
                let Some((key, is_there)) = found else { return false };
                (self.next, self.key, self.values) =
                    (self.next + 1, key, if is_there { self.batch.values_of(key) } else { 0..0 });
                continue;
            };
            let row = reading.picks.apply([keys.at(self.key), self.batch.values().at(value), &[]], &mut bytes);
            self.batch.updates(value, |time, diff| {
                if !(reading.only_changes && time.less_equal(&began)) {
                    updates.push((Row::new(row), time.join(&began), diff));
                }
            });
        }
        true
    }
}
