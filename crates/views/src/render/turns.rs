//! Does long work a turn at a time, so that the worker's other dataflows run in between.

use std::collections::VecDeque;
use std::rc::Rc;

use timely::dataflow::Stream;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;

use super::{CHUNK_ROWS, DataflowContext, TURN_ROWS, UpdateStream, Updates};
use crate::trace::Time;

/// Work that gives updates a chunk at a time. An empty chunk stands for as much work as a full one.
pub type Work<T> = Box<dyn Iterator<Item = Updates<T>>>;

/// Outputs the updates of the work that `start` makes of each item.
pub fn in_turns<'scope, T: Time, D: 'static>(
    items: Stream<'scope, T, Vec<D>>,
    name: &str,
    context: &Rc<DataflowContext>,
    start: impl Fn(D) -> Option<Work<T>> + 'static,
) -> UpdateStream<'scope, T> {
    const LEAST_COST: usize = 32;
    let (scope, context) = (items.scope(), context.clone());
    items.unary(Pipeline, name, move |_, info| {
        let activator = scope.activator_for(info.address);
        let mut queue = VecDeque::new();
        move |input, output| {
            input.for_each(|time, items: &mut Vec<D>| {
                queue.extend(items.drain(..).filter_map(&start).map(|work| (time.retain_stamp(0), work)));
            });
            let mut rows = 0;
            while let Some((capabilities, work)) = queue.front_mut() {
                if rows >= TURN_ROWS {
                    return activator.activate();
                }
                match context.attempt(|| Ok(work.next())).flatten() {
                    Some(mut updates) => {
                        rows += if updates.is_empty() { CHUNK_ROWS } else { updates.len().max(LEAST_COST) };
                        output.session(&*capabilities).give_container(&mut updates)
                    }
                    None => _ = queue.pop_front(),
                }
            }
        }
    })
}
