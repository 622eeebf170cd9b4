//! Renders the steps of a dataflow as timely operators.
//!
//! A dataflow begins at an epoch, and its operators read every earlier time of a shared arrangement
//! as that one. Inside a recursion, arrangements from outside are read where they are.

pub mod arrange;
mod context;
mod fold;
mod join;
mod read;
mod temporal_filter;
mod turns;

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use differential_dataflow::operators::arrange::{Arranged, ShutdownButton, TraceAgent};
use tailrace_common::Error;
use tailrace_common::text::size::show_bytes;
use timely::container::CapacityContainerBuilder;
use timely::dataflow::channels::pact::{Exchange, Pipeline};
use timely::dataflow::operators::vec::Map;
use timely::dataflow::operators::{
    CapabilitySet, Concatenate, ConnectLoop, Enter, Feedback, Leave, Operator, ToStream,
};
use timely::dataflow::{InputHandle, Scope, Stream};
use timely::order::Product;

pub use self::context::DataflowContext;
use crate::Diff;
use crate::dataflow::{ArrangementRef, Step};
use crate::mapper::Mapper;
use crate::row::{self, Row};
use crate::trace::{LocalTrace, Round, SharedTrace, Time};

/// The most rows that an operator outputs at a time.
pub const CHUNK_ROWS: usize = 2048;
/// About the most rows that an operator works on before it yields to the others.
pub const TURN_ROWS: usize = 2 * CHUNK_ROWS;

pub type Updates<T> = Vec<(Row, T, Diff)>;
pub type UpdateStream<'scope, T> = Stream<'scope, T, Updates<T>>;
pub type InputSender = InputHandle<u64, CapacityContainerBuilder<Updates<u64>>>;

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
                    temporal_filter::bounded(done[*rows].clone(), done[*bound].clone(), *op, *rises, &context)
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
                        arranged.insert(at, arrange::by_round(rows[input].clone(), *keys, &context));
                        continue;
                    }
                    Step::Fold(input, keys, folding) => {
                        let groups = arrange::by_round(rows[input].clone(), *keys, &context);
                        arranged.insert(at, arrange::metered(fold::by_rounds(groups, folding, &context), &context));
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
                let failures = context.attempt(|| mapper.run(updates.len(), |at| &updates[at].0, take));
                for (at, error) in failures.into_iter().flatten() {
                    context.fail(error, updates[at].1.epoch(), updates[at].2);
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

/// Passes a definition's changes on to the next round. A change past the limit of rounds, or with more copies than any
/// result could hold, becomes an error instead, which lasts as long as its cause. A row that outgrows the memory limit
/// ends the dataflow.
fn next_round<'scope>(
    rows: UpdateStream<'scope, Round>,
    most_rounds: u32,
    context: &Rc<DataflowContext>,
) -> UpdateStream<'scope, Round> {
    const MOST_COPIES: u64 = 1 << 31;
    let (most_bytes, context) = (context.most_row_bytes(), context.clone());
    rows.flat_map(move |(row, round, diff): (Row, Round, Diff)| {
        if row.len() > most_bytes {
            let size = show_bytes(row.len() as u64);
            let error = Error::data(format!("out of memory: a row of the recursion grew to {size}"));
            return context.attempt(|| Err(error.hint("bound it with WHERE, or raise memory_limit").coded("53200")));
        }
        if round.inner < most_rounds && diff.unsigned_abs() < MOST_COPIES {
            return (!context.is_stopped()).then_some((row, Product::new(round.outer, round.inner + 1), diff));
        }
        let error = Error::data(format!("the recursion does not end within {most_rounds} rounds"))
            .hint("bound it with WHERE, or write UNION for UNION ALL; if it does end, SET recursion_limit higher");
        // Weighting by the row's hash keeps the insertion of one row from cancelling the deletion of another.
        context.fail(error.coded("54000"), round.outer, diff.wrapping_mul(row::hash(&row) as Diff | 1));
        None
    })
}
