//! `OVER`, and what is made of it: Top-N, deduplication and count windows.

mod draft;

use arrow::datatypes::DataType::{self, Int64, Timestamp};
use serde::{Deserialize, Serialize};
use tailrace_common::Result;
use tailrace_expr::aggregate::{Accumulator, Accumulators, Call, WINDOW_FUNCTIONS};
use tailrace_expr::{Expr, Kind, Op, SortKey};

use self::draft::{Draft, Value};
use crate::operators::node::{Node, Plan, bounds};
use crate::operators::watermark;
use crate::settings::Settings;
use crate::source::Column;
use crate::window::Windows;

/// The values that `OVER` computes from the rows of each key, in an order. Its columns are the ranks, then the value
/// functions, and then the accumulators.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Over {
    /// `PARTITION BY`, other than a window's bounds.
    pub keys: Vec<Expr>,
    /// The order. Ties go by input order.
    pub order: Vec<SortKey>,
    /// When a row's values are known.
    pub trigger: Trigger,
    /// Whether the first term of the order has a watermark, by which rows may be late.
    pub timed: bool,
    /// The first term of the order as a BIGINT or a DOUBLE, if a `RANGE` frame has an offset.
    pub measure: Option<Expr>,
    /// The ranking functions.
    pub ranks: Vec<Rank>,
    /// The functions that give the value of another row, such as `lag`.
    pub value_functions: Vec<ValueFunction>,
    /// The aggregates, by frame.
    pub frames: Vec<(Frame, Vec<Accumulator>)>,
    /// For Top-N, the greatest value of the first rank that is wanted.
    pub limit: Option<u64>,
    /// The ticks for which a key that gets no rows is kept.
    pub ttl: Option<i64>,
}

/// When a row's values are known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Trigger {
    /// When the watermark passes the first term of the order.
    Time,
    /// When the rows before it in the input have come.
    Input,
    /// When its window closes.
    Window,
    /// When the input ends.
    End,
}

/// A row's position among those of its key, from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rank {
    /// `ROW_NUMBER`.
    Row,
    /// `RANK`.
    Sparse,
    /// `DENSE_RANK`.
    Dense,
}

impl Rank {
    /// Returns the name of the function. Outlines store it, so it must not change.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Rank::Row => "row_number",
            Rank::Sparse => "rank",
            Rank::Dense => "dense_rank",
        }
    }
}

/// Rows around the current one. An offset is negative before it, and absent if there is no bound.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame<T = i64> {
    /// Whether this is a `RANGE` frame. Its offsets are then differences of [`Over::measure`], as their bits if that is
    /// a double, and a bound takes in the row's peers.
    pub by_range: bool,
    /// The first row.
    pub start: Option<T>,
    /// The last row.
    pub end: Option<T>,
}

/// A function that gives a value of one row of a frame, such as `lag` or `nth_value`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ValueFunction {
    /// The value.
    pub value: Expr,
    /// The frame.
    pub frame: Frame,
    /// How many of the frame's rows are skipped.
    pub skipped: usize,
    /// Whether rows are counted from the frame's end.
    pub from_end: bool,
    /// Whether rows where the value is NULL do not count.
    pub skips_nulls: bool,
}

impl Over {
    /// Makes an `OVER` that computes nothing yet.
    pub fn new(keys: Vec<Expr>, order: Vec<SortKey>, trigger: Trigger) -> Over {
        let (ranks, value_functions, frames) = Default::default();
        Over {
            keys,
            order,
            trigger,
            timed: false,
            measure: None,
            ranks,
            value_functions,
            frames,
            limit: None,
            ttl: None,
        }
    }

    /// Returns every expression that it reads from a row.
    pub(crate) fn exprs(&self) -> impl Iterator<Item = &Expr> {
        let arguments =
            self.frames.iter().flat_map(|(_, accumulators)| accumulators).flat_map(|accumulator| &accumulator.args);
        let values = self.value_functions.iter().map(|function| &function.value).chain(arguments);
        self.keys.iter().chain(self.order.iter().map(|key| &key.value)).chain(values)
    }

    /// Returns the expressions whose values its rows must carry, to be changed.
    pub(crate) fn exprs_mut(&mut self) -> impl Iterator<Item = &mut Expr> {
        let accumulators = self
            .frames
            .iter_mut()
            .flat_map(|(_, accumulators)| accumulators)
            .filter(|accumulator| !accumulator.counts_rows());
        let order = self.order.iter_mut().map(|key| &mut key.value);
        let values = self
            .value_functions
            .iter_mut()
            .map(|function| &mut function.value)
            .chain(accumulators.flat_map(|accumulator| &mut accumulator.args));
        self.keys.iter_mut().chain(order).chain(&mut self.measure).chain(values)
    }

    /// Returns the frames of the value functions and of the aggregates.
    pub fn all_frames(&self) -> impl Iterator<Item = Frame> {
        self.value_functions.iter().map(|function| function.frame).chain(self.frames.iter().map(|(frame, _)| *frame))
    }

    /// Returns the ticks after a key's last row at which its state is dropped, because no frame reaches it or by
    /// `state_ttl`.
    pub fn key_lifetime(&self) -> Option<i64> {
        let look_back = |frame: Frame| frame.start.filter(|_| frame.by_range).map(|start| -start.min(0));
        let longest = self.all_frames().try_fold(0, |longest, frame| Some(look_back(frame)?.max(longest)));
        longest.filter(|_| self.ranks.is_empty()).or(self.ttl).filter(|_| self.trigger == Trigger::Time)
    }

    /// Returns true if this only aggregates the last so many rows, with no key. Workers can then share the rows out in
    /// ranges.
    pub(crate) fn is_sliding(&self) -> bool {
        let slides = |(frame, accumulators): &(Frame, Vec<Accumulator>)| {
            !frame.by_range
                && frame.start.is_some()
                && frame.end == Some(0)
                && accumulators.iter().all(|accumulator| !accumulator.fold.is_holistic())
        };
        matches!((self.trigger, self.order.len()), (Trigger::Time, 1) | (Trigger::Input, 0))
            && self.keys.is_empty()
            && self.ranks.is_empty()
            && self.value_functions.is_empty()
            && self.frames.iter().all(slides)
    }
}

/// Returns the type of the result of a call with `OVER`.
pub fn result_type(call: &Call) -> Result<DataType> {
    let (over, fresh) = (Over::new(vec![], vec![], Trigger::End), Accumulators::new(vec![], None, true));
    let mut draft = Draft { over, accumulators: vec![], fresh, has_order: true, results: vec![] };
    draft.call(call, Frame::default()).map(|result| result.ty).map_err(|error| error.near(&call.name))
}

impl Plan {
    /// Adds a column for each call, over rows with the same `keys`. Without an `order`, rows are
    /// taken by event time, or else in input order.
    pub fn over(
        self,
        keys: Vec<Expr>,
        mut order: Vec<SortKey>,
        calls: &[(Call, Frame<(i64, String)>)],
        settings: &Settings,
    ) -> Result<Plan> {
        let width = self.columns.len();
        order.retain(|key| key.value.as_literal().is_none());
        let has_order = !order.is_empty();
        let (mut input, mut over) = self.ordered(keys, order)?;
        // Rows are read in batches, but by processing time no two are peers.
        let has_offset = |(_, frame): &(_, Frame<(i64, String)>)| {
            frame.by_range && [&frame.start, &frame.end].into_iter().flatten().any(|(sign, _)| *sign != 0)
        };
        if let [key] = &over.order[..]
            && input.is_processing_time(&key.value)
            && !calls.iter().any(has_offset)
        {
            let (numbered, value) = input.with_sequence_number();
            input = numbered;
            over.order.push(SortKey { value, ..key.clone() });
        }
        let mut sequence_number = None;
        if calls.iter().any(|(call, _)| call.needs_order() && !WINDOW_FUNCTIONS.contains(&call.name.as_str())) {
            let (numbered, column) = input.with_sequence_number();
            (input, sequence_number) = (numbered, Some(column));
        }
        let fresh = Accumulators::new(over.order.clone(), sequence_number, true);
        let mut draft = Draft { over, accumulators: vec![], fresh, has_order, results: vec![] };
        let mut result = |(call, frame): &(Call, _)| {
            let frame = draft.frame(frame)?;
            draft.call(call, frame).map_err(|error| error.near(&call.name))
        };
        let results = calls.iter().map(&mut result).collect::<Result<Vec<_>>>()?;

        let Draft { mut over, accumulators, results: values, .. } = draft;
        over.frames =
            accumulators.into_iter().map(|(frame, accumulators)| (frame, accumulators.accumulators)).collect();
        let first_function = input.columns.len() + over.ranks.len();
        let position = |value: Value| match value {
            Value::Rank(index) => first_function - over.ranks.len() + index,
            Value::Function(index) => first_function + index,
            Value::Accumulator(frame, accumulator) => {
                first_function
                    + over.value_functions.len()
                    + over.frames[..frame].iter().map(|(_, accumulators)| accumulators.len()).sum::<usize>()
                    + accumulator
            }
        };
        let mut outputs = input.named(0..width);
        let results = results.iter().map(|result| result.renumber(|value| position(values[value])));
        outputs.extend(calls.iter().map(|(call, _)| call.name.clone()).zip(results));
        Ok(input.with_over(over, has_order, settings)?.project(outputs))
    }

    /// Applies `OFFSET` and `LIMIT` for each value of the plan's last `keys` columns.
    pub fn limit_each(mut self, keys: usize, offset: usize, limit: Option<usize>, settings: &Settings) -> Result<Plan> {
        let width = self.columns.len();
        let mut outputs = self.named(0..width);
        let mut order = vec![];
        if let (Node::Project(exprs), true) = (&self.node, self.inputs.first().is_some_and(Plan::only_sorts)) {
            outputs.iter_mut().zip(exprs).for_each(|((_, output), expr)| *output = expr.clone());
            self = self.inputs.remove(0);
        }
        if let (Node::Sort(sort), true) = (&self.node, self.only_sorts()) {
            (order, self) = (sort.keys.clone(), self.inputs.remove(0));
        }
        let keys = outputs[width - keys..].iter().map(|(_, key)| key.clone()).collect();
        let ranked = self.over(
            keys,
            order,
            &[(Call { name: "row_number".into(), ..Call::default() }, Frame::default())],
            settings,
        )?;
        let rank = ranked.column(ranked.columns.len() - 1);
        let bound = |op, rows: usize| Expr::binary(op, rank.clone(), Expr::literal(rows.min(1 << 62) as i64));
        let conditions =
            [bound(Op::LessOrEqual, limit.unwrap_or(usize::MAX).saturating_add(offset))?, bound(Op::Greater, offset)?];
        Ok(ranked.filter(Expr::connect(Op::And, conditions))?.project(outputs))
    }

    /// Adds the bounds of each row's count windows.
    pub fn count_windows(self, keys: Vec<Expr>, windows: Windows, settings: &Settings) -> Result<Plan> {
        self.refuse_updates("a window")?;
        let width = self.columns.len();
        let (input, over) = self.ordered(keys, vec![])?;
        let mut numbered = input.with_over(Over { ranks: vec![Rank::Row], ..over }, false, settings)?;
        if let Node::Over(over) = &mut numbered.node {
            over.ttl = None;
        }
        let position = Expr::binary(Op::Subtract, numbered.column(numbered.columns.len() - 1), Expr::literal(1))?;
        let windowed = numbered.above(Node::Window(position, windows), bounds(&Int64));
        let outputs = windowed.named((0..width).chain(windowed.columns.len() - 3..windowed.columns.len()));
        Ok(windowed.project(outputs))
    }

    /// Returns the input of an `OVER` with these keys and this order, and an [`Over`] that computes nothing yet.
    fn ordered(self, mut keys: Vec<Expr>, mut order: Vec<SortKey>) -> Result<(Plan, Over)> {
        let by_window = !self.updates() && keys.iter().any(|key| self.fixed_by(key).is_some());
        keys.retain(|key| !(by_window && key.as_column().and_then(|column| self.bound(column)).is_some()));
        let keys = keys.into_iter().map(Expr::into_key).collect::<Result<_>>()?;
        let (input, time) = if order.is_empty() { self.with_event_time() } else { (self, None) };
        order.extend(time.map(SortKey::ascending));
        Ok((input, Over::new(keys, order, if by_window { Trigger::Window } else { Trigger::End })))
    }

    /// Adds `over` to the plan, with the earliest trigger that its order and its frames allow.
    fn with_over(mut self, mut over: Over, has_order: bool, settings: &Settings) -> Result<Plan> {
        let looks_ahead = over.all_frames().any(|frame| frame.end.is_none_or(|end| end > 0));
        let time = over.order.first().filter(|key| !key.descending).map(|key| key.value.clone());
        let has_state = |plan: &Plan| {
            matches!(
                plan.node,
                Node::Aggregate(_) | Node::Over(_) | Node::Join(_) | Node::Sessions(_) | Node::Counts(..)
            )
        };
        match &time {
            _ if over.trigger == Trigger::Window || (looks_ahead && !has_order) || self.updates() => {}
            Some(time) if let Some(timed) = watermark::attached(&self, time, settings) => {
                (self, over.timed, over.ttl) = (timed, true, watermark::ttl(time, settings));
                over.trigger = if looks_ahead { Trigger::End } else { Trigger::Time };
            }
            Some(time) if matches!(time.ty, Timestamp(..)) && !looks_ahead => {
                _ = watermark::attach(&mut self, time, settings)?
            }
            None if over.order.is_empty() && !self.any(&|plan| has_state(plan) && plan.is_unbounded()) => {
                over.trigger = Trigger::Input
            }
            _ => {}
        }
        let names = self.names();
        let ranks = over.ranks.iter().map(|rank| (rank.name().into(), Int64));
        let value_functions = over
            .value_functions
            .iter()
            .map(|function| (format!("another row's {}", function.value.show(&names)), function.value.ty.clone()));
        let accumulators = over
            .frames
            .iter()
            .flat_map(|(_, accumulators)| accumulators)
            .map(|accumulator| (accumulator.show(&names), accumulator.result_type()));
        let added: Vec<Column> =
            ranks.chain(value_functions).chain(accumulators).map(|(name, ty)| Column { name, ty }).collect();
        Ok(self.above(Node::Over(over.into()), added))
    }

    /// If a condition bounds a rank, and the rank's `OVER` computes nothing else, turns that `OVER` into a Top-N.
    pub(crate) fn limit_ranks(&mut self, condition: &Expr) {
        let (Kind::Op(op), [a, b]) = (&condition.kind, &condition.args[..]) else { return };
        let (op, rank, constant) = if a.as_column().is_some() { (*op, a, b) } else { (op.mirrored(), b, a) };
        let limit = match op {
            Op::Equal | Op::LessOrEqual => constant.as_integer(),
            Op::Less => constant.as_integer().map(|bound| bound.saturating_sub(1)),
            _ => None,
        };
        let (Some(mut column), Some(limit), mut plan) = (rank.as_column(), limit, self) else { return };
        loop {
            match &mut plan.node {
                Node::Filter(_) => {}
                Node::Project(exprs) if let Some(inner) = exprs[column].as_column() => column = inner,
                Node::Over(over) if column == plan.inputs[0].columns.len() && over.all_frames().next().is_none() => {
                    over.limit = Some((limit.max(1) as u64).min(over.limit.unwrap_or(u64::MAX)));
                    // No row is late for a Top-N, so over an input that ends it waits for all of them.
                    if over.trigger == Trigger::Time && over.ttl.is_none() && !plan.inputs[0].is_unbounded() {
                        (over.trigger, over.timed) = (Trigger::End, false);
                    }
                    return;
                }
                _ => return,
            }
            plan = &mut plan.inputs[0];
        }
    }
}
