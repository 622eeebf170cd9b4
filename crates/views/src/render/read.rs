//! Turns an arrangement's batches into a stream of updates, a few chunks at a time.

use std::rc::Rc;

use differential_dataflow::trace::Span;
use differential_dataflow::trace::implementations::BatchContainer;
use timely::dataflow::Stream;

use super::turns::{Work, in_turns};
use super::{CHUNK_ROWS, DataflowContext, UpdateStream, Updates};
use crate::dataflow::ReadPlan;
use crate::row::Row;
use crate::trace::{BatchAccess, Time};

pub fn read<'scope, T: Time, B: BatchAccess<T>>(
    spans: Stream<'scope, T, Vec<Span<T, B>>>,
    reading: &ReadPlan,
    began: T,
    context: &Rc<DataflowContext>,
) -> UpdateStream<'scope, T> {
    let reading = Rc::new(reading.clone());
    in_turns(spans, "read", context, move |span: Span<T, B>| {
        let is_wanted = !(reading.only_changes && span.upper().less_equal(&began));
        let mut reader = BatchReader { batch: span.inner.filter(|_| is_wanted)?, next: 0, key: 0, values: 0..0 };
        let reading = reading.clone();
        let next_chunk = move || {
            let mut updates = vec![];
            (reader.fill(&reading, began, &mut updates) || !updates.is_empty()).then_some(updates)
        };
        Some(Box::new(std::iter::from_fn(next_chunk)) as Work<T>)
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
        // Each row takes one step, and each key another.
        for _ in 0..2 * CHUNK_ROWS {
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
