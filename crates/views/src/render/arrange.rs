//! Arranges updates: sends each to the worker of its key, and sorts them there into the batches of a trace.

use std::collections::BTreeMap;
use std::rc::Rc;

use differential_dataflow::operators::arrange::arrangement::arrange_core;
use differential_dataflow::operators::arrange::{Arranged, TraceAgent};
use differential_dataflow::trace::implementations::spine_fueled::Spine;
use differential_dataflow::trace::{Description, ExertionLogic, Span, Trace, TraceReader};
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::{Capability, Operator};
use timely::progress::Antichain;
use timely::progress::frontier::AntichainRef;

use super::{DataflowContext, TURN_ROWS, UpdateStream, Updates, by_key};
use crate::trace::{Batch, LocalTrace, Merge, Round, RowBatcher, SharedTrace, Sorter, size_bytes};

/// The most epochs that become batches in one turn.
const TURN_EPOCHS: usize = 64;

/// Arranges updates outside a recursion, as one batch for each epoch. Unlike differential's operator, this sorts rows
/// as they come and merges them in turns, so a large epoch never holds up the worker.
pub fn by_epoch<'scope>(
    rows: UpdateStream<'scope, u64>,
    keys: usize,
    context: &Rc<DataflowContext>,
) -> Arranged<'scope, SharedTrace> {
    let (scope, context) = (rows.scope(), context.clone());
    let mut reader = None;
    let stream = rows.unary_frontier(by_key::<u64>(keys), "arrange", |_, info| {
        let activator = scope.activator_for(info.address.clone());
        let mut spine = Spine::<Batch>::new(info.clone(), None, Some(activator.clone()));
        if let Some(logic) = scope.worker().config().get::<ExertionLogic>("differential/default_exert_logic") {
            spine.set_exert_logic(logic.clone());
        }
        let (agent, mut writer) = TraceAgent::new(spine, info, None);
        reader = Some(agent);
        let mut open = BTreeMap::<u64, (Capability<u64>, Sorter)>::new();
        let mut merging: Option<(Capability<u64>, Merge)> = None;
        let (mut meter, mut held_bytes, mut merging_bytes) = (context.meter(), 0, 0);
        move |(input, frontier), output| {
            input.for_each(|time, updates: &mut Updates<u64>| {
                let mut updates = updates.drain(..).peekable();
                while let Some(&(_, epoch, _)) = updates.peek() {
                    let new = || (time.delayed(&epoch, 0), Sorter::of_epoch(keys, epoch));
                    let (_, sorter) = open.entry(epoch).or_insert_with(new);
                    held_bytes -= sorter.size_bytes();
                    while let Some((row, _, diff)) = updates.next_if(|(_, of, _)| *of == epoch) {
                        sorter.push(row, diff);
                    }
                    held_bytes += sorter.size_bytes();
                }
            });
            if context.attempt(|| meter.set(held_bytes + merging_bytes)).is_none() {
                (open, merging, held_bytes) = Default::default();
            }
            for turn in 0.. {
                if merging.is_none()
                    && let Some(first) = open.first_entry().filter(|first| !frontier.less_equal(first.key()))
                {
                    let (capability, sorter) = first.remove();
                    merging_bytes = sorter.size_bytes();
                    held_bytes -= merging_bytes;
                    merging = Some((capability, sorter.into_merge()));
                }
                let Some((capability, merge)) = &mut merging else { break };
                let Some(batch) = (turn < TURN_EPOCHS).then(|| merge.work(2 * TURN_ROWS)).flatten() else {
                    return activator.activate();
                };
                let epoch = *capability.time();
                let [lower, upper, since] = [epoch, epoch + 1, 0].map(Antichain::from_elem);
                writer.seal(lower.clone());
                let span = Span::new(Description::new(lower, upper, since), batch);
                writer.insert(span.clone(), [epoch].into_iter().collect());
                output.session(&*capability).give(span);
                merging = None;
            }
            merging_bytes = 0;
            let _ = meter.set(held_bytes);
            writer.seal(frontier.frontier().to_owned());
            writer.exert();
        }
    });
    Arranged { stream, trace: reader.expect("an operator is built at once") }
}

/// Arranges updates inside a recursion.
pub fn by_round<'scope>(
    rows: UpdateStream<'scope, Round>,
    keys: usize,
    context: &Rc<DataflowContext>,
) -> Arranged<'scope, TraceAgent<LocalTrace>> {
    metered(arrange_core(rows, by_key::<Round>(keys), "arrange", |_, _| RowBatcher::new(keys)), context)
}

/// Counts an arrangement inside a recursion against the memory limit.
pub fn metered<'scope>(
    arranged: Arranged<'scope, TraceAgent<LocalTrace>>,
    context: &Rc<DataflowContext>,
) -> Arranged<'scope, TraceAgent<LocalTrace>> {
    let (mut trace, mut meter, context) = (arranged.trace.clone(), context.meter(), context.clone());
    trace.set_logical_compaction(AntichainRef::new(&[]));
    trace.set_physical_compaction(AntichainRef::new(&[]));
    let stream = arranged.stream.unary(Pipeline, "meter", move |_, _| {
        move |input, output| {
            input.for_each(|time, spans: &mut Vec<_>| output.session(&time).give_container(spans));
            let mut bytes = 0;
            trace.map_spans(|span| bytes += span.inner.as_deref().map_or(0, size_bytes));
            context.attempt(|| meter.set(bytes));
        }
    });
    Arranged { stream, trace: arranged.trace }
}
