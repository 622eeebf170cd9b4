//! Turns an arrangement's batches into a stream of updates, a few chunks at a time.

use std::collections::VecDeque;
use std::rc::Rc;

use differential_dataflow::trace::Span;
use differential_dataflow::trace::implementations::BatchContainer;
use timely::dataflow::Stream;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;

use super::{CHUNK_ROWS, DataflowContext, UpdateStream, Updates};
use crate::dataflow::ReadPlan;
use crate::row::Row;
use crate::trace::{BatchAccess, Time};

/// The number of chunks that an operator outputs before it yields to the operators after it.
pub const CHUNKS_IN_TURN: usize = 16;

pub fn read<'scope, T: Time, B: BatchAccess<T>>(
    spans: Stream<'scope, T, Vec<Span<T, B>>>,
    reading: &ReadPlan,
    began: T,
    context: &Rc<DataflowContext>,
) -> UpdateStream<'scope, T> {
    let (scope, reading, context) = (spans.scope(), reading.clone(), context.clone());
    spans.unary(Pipeline, "read", move |_, info| {
        let activator = scope.activator_for(info.address);
        let mut queue = VecDeque::new();
        move |input, output| {
            input.for_each(|time, spans: &mut Vec<Span<T, B>>| {
                let is_wanted = |span: &Span<T, B>| !(reading.only_changes && span.upper().less_equal(&began));
                let batches = spans.drain(..).filter(is_wanted).filter_map(|span| span.inner);
                queue.extend(
                    batches.map(|batch| (time.retain_stamp(0), BatchReader { batch, next: 0, key: 0, values: 0..0 })),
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

struct BatchReader<B> {
    batch: B,
    /// The index of the next key to read: among the wanted keys if there is a list of them, and in the batch if not.
    next: usize,
    key: usize,
    /// The unread values of the current key.
    values: std::ops::Range<usize>,
}

impl<B> BatchReader<B> {
    /// Fills `updates` with up to a chunk of updates. Returns true if there may be more.
    fn fill<T: Time>(&mut self, reading: &ReadPlan, began: T, updates: &mut Updates<T>) -> bool
    where
        B: BatchAccess<T>,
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
            let row = reading.projection.apply([keys.at(self.key), self.batch.values().at(value), &[]], &mut bytes);
            self.batch.updates(value, |time, diff| {
                if !(reading.only_changes && time.less_equal(&began)) {
                    updates.push((Row::new(row), time.join(&began), diff));
                }
            });
        }
        true
    }
}
