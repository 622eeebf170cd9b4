//! Renders the steps of a dataflow as timely operators.
//!
//! A dataflow begins at an epoch, and its operators read every earlier time of a shared arrangement
//! as that one. Inside a recursion, arrangements from outside are read where they are.

mod fold;
mod join;
mod read;
mod temporal_filter;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use differential_dataflow::operators::arrange::arrangement::arrange_core;
use differential_dataflow::operators::arrange::{Arranged, ShutdownButton, TraceAgent};
use differential_dataflow::trace::Trace;
use tailrace_common::Error;
use timely::container::CapacityContainerBuilder;
use timely::dataflow::channels::pact::{Exchange, Pipeline};
use timely::dataflow::operators::vec::Map;
use timely::dataflow::operators::{
    CapabilitySet, Concatenate, ConnectLoop, Enter, Feedback, Leave, Operator, ToStream,
};
use timely::dataflow::{InputHandle, Scope, Stream};
use timely::order::Product;

use crate::Diff;
use crate::dataflow::{ArrangementRef, Step};
use crate::mapper::Mapper;
use crate::row::{self, Row};
use crate::trace::{LocalTrace, Round, RowBatcher, SharedTrace, SortedBatch, Time};

/// The most rows that an operator outputs at a time.
pub const CHUNK_ROWS: usize = 2048;

pub type Updates<T> = Vec<(Row, T, Diff)>;
pub type UpdateStream<'scope, T> = Stream<'scope, T, Updates<T>>;
pub type InputSender = InputHandle<u64, CapacityContainerBuilder<Updates<u64>>>;

/// What the operators of a dataflow share on one worker.
pub struct DataflowContext {
    pub began: u64,
    pub dropped: Arc<AtomicBool>,
    /// Each error by its message, with the number of rows that cause it. The counts of all workers add up to zero once
    /// those rows are deleted.
    pub errors: RefCell<HashMap<String, (Error, Diff)>>,
}

impl DataflowContext {
    fn is_dropped(&self) -> bool {
        self.dropped.load(Relaxed)
    }

    fn fail(&self, error: Error, diff: Diff) {
        let mut errors = self.errors.borrow_mut();
        let message = error.message().to_owned();
        let (_, count) = errors.entry(message.clone()).or_insert((error, 0));
        *count = count.wrapping_add(diff);
        if *count == 0 {
            errors.remove(&message);
        }
    }
}

pub struct Renderer<'a, 'scope> {
    pub scope: Scope<'scope, u64>,
    pub context: Rc<DataflowContext>,
    pub traces: &'a dyn Fn(u64) -> SharedTrace,
    pub imports: HashMap<u64, Arranged<'scope, SharedTrace>>,
    /// The buttons that must be pressed, and the inputs that must be dropped, for the dataflow to end.
    pub buttons: Vec<ShutdownButton<CapabilitySet<u64>>>,
    pub inputs: Vec<(u64, InputSender)>,
}

impl<'scope> Renderer<'_, 'scope> {
    pub fn render(&mut self, steps: &[Step]) -> UpdateStream<'scope, u64> {
        let mut done = Vec::<UpdateStream<u64>>::new();
        let context = self.context.clone();
        for step in steps {
            let rows = match step {
                Step::Input(id) => self.inputs.push_mut((*id, InputSender::new())).1.to_stream(self.scope),
                Step::Unit => {
                    (self.scope.index() == 0).then(|| (Row::new(&[]), context.began, 1)).to_stream(self.scope)
                }
                Step::Read(ArrangementRef::Shared(id), reading) => {
                    read::read(self.import(*id).stream, reading, context.began, &context)
                }
                Step::Join {
                    sides: [ArrangementRef::Shared(left), ArrangementRef::Shared(right)],
                    projection,
                    nulls_match,
                    range,
                } => join::join(
                    self.import(*left),
                    self.import(*right),
                    projection,
                    *nulls_match,
                    range,
                    context.began,
                    &context,
                ),
                Step::Half { rows, keys, other, after, projection, range } => {
                    join::half(done[*rows].clone(), *keys, self.import(*other), *after, projection, range, &context)
                }
                Step::Fold(rows, keys, folding) => fold::in_order(done[*rows].clone(), *keys, folding, &context),
                Step::Bounded { rows, bound, op, rises } => {
                    temporal_filter::bounded(done[*rows].clone(), done[*bound].clone(), *op, *rises)
                }
                Step::Loop { steps, definitions, result, most_rounds } => {
                    self.recursion(&done, steps, definitions, *result, *most_rounds)
                }
                _ => stateless(step, self.scope, |step| done[step].clone(), &context),
            };
            done.push(rows);
        }
        done.swap_remove(steps.len() - 1)
    }

    fn import(&mut self, id: u64) -> Arranged<'scope, SharedTrace> {
        let import = || {
            let (arranged, button) = (self.traces)(id).import_core(self.scope, "import");
            self.buttons.push(button);
            arranged
        };
        self.imports.entry(id).or_insert_with(import).clone()
    }

    fn recursion(
        &mut self,
        outside: &[UpdateStream<'scope, u64>],
        steps: &[Step],
        definitions: &[usize],
        result: usize,
        most_rounds: u32,
    ) -> UpdateStream<'scope, u64> {
        let outer = self.scope;
        let context = self.context.clone();
        let began = Product::new(context.began, 0);
        outer.iterative::<u32, _, _>(|scope| {
            let (handles, variables): (Vec<_>, Vec<UpdateStream<Round>>) =
                definitions.iter().map(|_| scope.feedback(Product::new(0, 1))).unzip();
            let mut rows = HashMap::<usize, UpdateStream<Round>>::new();
            let mut arranged = HashMap::<usize, Arranged<TraceAgent<LocalTrace>>>::new();
            for (at, step) in steps.iter().enumerate() {
                let given = match step {
                    Step::Arrange(input, keys) => {
                        arranged.insert(at, arrange(rows[input].clone(), *keys));
                        continue;
                    }
                    Step::Fold(input, keys, folding) => {
                        arranged.insert(at, fold::by_rounds(arrange(rows[input].clone(), *keys), folding));
                        continue;
                    }
                    Step::Enter(step) => outside[*step]
                        .clone()
                        .enter(scope)
                        .map(|(row, epoch, diff)| (row, Product::new(epoch, 0), diff)),
                    Step::Variable(index) => variables[*index].clone(),
                    Step::Read(ArrangementRef::Local(local), reading) => {
                        read::read(arranged[local].stream.clone(), reading, began, &context)
                    }
                    Step::Join { sides: [ArrangementRef::Local(left), right], projection, nulls_match, range } => {
                        match (arranged[left].clone(), right) {
                            (left, ArrangementRef::Local(right)) => join::join(
                                left,
                                arranged[right].clone(),
                                projection,
                                *nulls_match,
                                range,
                                began,
                                &context,
                            ),
                            (left, ArrangementRef::Shared(id)) => join::join(
                                left,
                                self.import(*id).enter(scope),
                                projection,
                                *nulls_match,
                                range,
                                began,
                                &context,
                            ),
                        }
                    }
                    _ => stateless(step, scope, |step| rows[&step].clone(), &context),
                };
                rows.insert(at, given);
            }
            for (handle, definition) in handles.into_iter().zip(definitions) {
                next_round(rows[definition].clone(), most_rounds, &context).connect_loop(handle);
            }
            rows[&result].clone().map(|(row, round, diff)| (row, round.outer, diff)).leave(outer)
        })
    }
}

fn stateless<'scope, T: Time>(
    step: &Step,
    scope: Scope<'scope, T>,
    rows: impl Fn(usize) -> UpdateStream<'scope, T>,
    context: &Rc<DataflowContext>,
) -> UpdateStream<'scope, T> {
    match step {
        Step::Map(input, mapper) => map(rows(*input), mapper.clone(), context.clone()),
        Step::Union(inputs) => scope.concatenate(inputs.iter().map(|input| rows(*input))),
        Step::Negate(input) => rows(*input).map_in_place(|(_, _, diff)| *diff = -*diff),
        _ => unreachable!("the planner keeps steps on their side of a recursion"),
    }
}

fn map<'scope, T: Time>(
    rows: UpdateStream<'scope, T>,
    mapper: Arc<Mapper>,
    context: Rc<DataflowContext>,
) -> UpdateStream<'scope, T> {
    rows.unary(Pipeline, "map", move |_, _| {
        move |input, output| {
            input.for_each(|time, updates: &mut Updates<T>| {
                let mut results = Vec::with_capacity(updates.len());
                let take = |at: usize, row: &[u8]| results.push((Row::new(row), updates[at].1, updates[at].2));
                match mapper.run(updates.len(), |at| &updates[at].0, take) {
                    Ok(failures) => failures.into_iter().for_each(|(at, error)| context.fail(error, updates[at].2)),
                    Err(error) => context.fail(error, 1),
                }
                output.session(&time).give_container(&mut results);
            });
        }
    })
}

type Change<T> = (Row, T, Diff);

/// Sends rows to the workers of their keys.
fn by_key<T: Time>(keys: usize) -> Exchange<Change<T>, impl FnMut(&Change<T>) -> u64> {
    Exchange::new(move |(row, ..): &Change<T>| row::hash(row::split(row, keys).0))
}

pub fn arrange<'scope, T: Time, Tr>(rows: UpdateStream<'scope, T>, keys: usize) -> Arranged<'scope, TraceAgent<Tr>>
where
    Tr: Trace<Time = T, Batch: From<SortedBatch<T>>> + 'static,
{
    arrange_core(rows, by_key::<T>(keys), "arrange", |_, _| RowBatcher::new(keys))
}

/// Passes a definition's changes on to the next round. A change past the limit of rounds, or with more copies than any
/// result could hold, becomes an error instead, which lasts as long as its cause.
fn next_round<'scope>(
    rows: UpdateStream<'scope, Round>,
    most_rounds: u32,
    context: &Rc<DataflowContext>,
) -> UpdateStream<'scope, Round> {
    const MOST_COPIES: u64 = 1 << 31;
    let context = context.clone();
    rows.flat_map(move |(row, round, diff): (Row, Round, Diff)| {
        if round.inner < most_rounds && diff.unsigned_abs() < MOST_COPIES {
            return (!context.is_dropped()).then_some((row, Product::new(round.outer, round.inner + 1), diff));
        }
        let error = Error::data(format!("the recursion does not end within {most_rounds} rounds"))
            .hint("bound it with WHERE, or write UNION for UNION ALL; if it does end, SET recursion_limit higher");
        // Weighting by the row's hash keeps the insertion of one row from cancelling the deletion of another.
        context.fail(error.coded("54000"), diff.wrapping_mul(row::hash(&row) as Diff | 1));
        None
    })
}
