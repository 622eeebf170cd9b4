//! Aggregate functions, each declared once.
//!
//! An aggregate is some [`Accumulator`]s and an expression that finishes them. An accumulator is a monoid: it has
//! an empty value, adds a row, and merges with another in any order. Every kind of window, the
//! exchange between workers and the portable form of state know only accumulators, so a new aggregate
//! needs nothing but a line in the `FUNCTIONS` of one of the files here.

mod holistic;
mod numeric;
mod ordered;
mod partial;

use std::collections::HashMap;
use std::ops::RangeInclusive;

use arrow::array::{AsArray, BooleanArray};
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::Int64Type;
use serde::{Deserialize, Serialize};
use tailrace_common::error::counted;
use tailrace_common::types::{self, WIDE};
use tailrace_common::{Error, Result};

use crate::expr::{Expr, Kind, Op, ScalarValue};
use crate::functions::array;
use crate::functions::order::Packing;
use crate::sort_key::SortKey;
use crate::{Kernel, Purity, kernel, user};

/// The functions that need `OVER`, or that mean something else with it.
pub const WINDOW_FUNCTIONS: [&str; 11] = [
    "row_number",
    "rank",
    "dense_rank",
    "percent_rank",
    "cume_dist",
    "ntile",
    "lag",
    "lead",
    "first_value",
    "last_value",
    "nth_value",
];

/// How an accumulator adds a row. A row with a NULL argument is skipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Fold {
    /// Counts the rows where a condition is true.
    Count,
    /// Counts the rows.
    Present,
    /// Sums integers of at most 64 bits into 128, which no stream is long enough to overflow.
    SumExact,
    /// Sums doubles. It has no inverse: subtracting would leave a trace of the value.
    SumFloat,
    /// Keeps the least value. NaN is the greatest float.
    Min,
    /// Keeps the greatest value.
    Max,
    /// Keeps the bits that every integer has.
    BitAnd,
    /// Keeps the bits that some integer has.
    BitOr,
    /// Keeps the bits that an odd number of integers have.
    BitXor,
    /// Sums the products of two doubles' distances from their means, by Welford's method.
    Comoment,
    /// Keeps every integer or text. Gives the order statistics that are asked for, or else all values in order.
    Bag,
    /// Keeps each distinct integer or text, and gives their number.
    Set,
    /// Estimates what [`Fold::Set`] gives.
    SetSketch,
    /// Estimates what [`Fold::Bag`] gives, for doubles.
    BagSketch,
    /// Runs a user's aggregate, and gives its state as bytes.
    User,
    /// Keeps the fields of the first row in some order, and gives them packed. Only compiled loops have this, in the
    /// place of the `Min` or `Max` of packed rows.
    FirstRow,
}

impl Fold {
    /// Returns true if the state has a fixed size, so that compiled code adds rows to it.
    pub fn is_compiled(self) -> bool {
        !matches!(self, Fold::Present | Fold::Bag | Fold::Set | Fold::SetSketch | Fold::BagSketch | Fold::User)
    }

    /// Returns true if the state grows with the rows.
    pub fn is_holistic(self) -> bool {
        matches!(self, Fold::Bag | Fold::Set)
    }
}

/// A value that is picked from a bag. Each fraction is held as the bits of a double.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum OrderStatistic {
    /// The value at or before this fraction of the way from the least to the greatest.
    Below(u64),
    /// The value at or after this fraction of the way from the least to the greatest.
    Above(u64),
    /// The first value that covers this fraction of all values, counting from the greatest if the flag is set.
    Covering(u64, bool),
    /// The commonest value. Of several, it is the least.
    Mode,
}

impl OrderStatistic {
    /// Returns the value's position among `count` sorted values, or `None` if the count does not determine it.
    pub fn rank(self, count: usize) -> Option<usize> {
        let last = count.checked_sub(1)?;
        Some(match self {
            OrderStatistic::Below(fraction) => (f64::from_bits(fraction) * last as f64) as usize,
            OrderStatistic::Above(fraction) => (f64::from_bits(fraction) * last as f64).ceil() as usize,
            OrderStatistic::Covering(fraction, descending) => {
                // 0.07 of 100 is 7, though as doubles it is a little more.
                let covered = f64::from_bits(fraction) * count as f64 * (1.0 - 4.0 * f64::EPSILON);
                let rank = (covered.ceil() as usize).saturating_sub(1);
                if descending { last - rank } else { rank }
            }
            OrderStatistic::Mode => return None,
        })
    }
}

/// One piece of an aggregate's state.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Accumulator {
    /// How a row is added.
    pub fold: Fold,
    /// The values that are taken from each row.
    pub args: Vec<Expr>,
    /// For a bag, the order statistics that are asked for.
    pub asks: Vec<OrderStatistic>,
    /// For [`Fold::User`], the aggregate.
    #[serde(with = "tailrace_common::wire")]
    pub user: Option<user::Function>,
    /// For [`Fold::FirstRow`], the order of the fields. Those are the arguments after the first, which is the condition
    /// under which a row counts.
    pub first_row: Option<RowOrder>,
}

/// How rows of some fields are ordered and packed.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RowOrder {
    /// For each field, whether it descends, and whether NULL is first.
    pub directions: Vec<(bool, bool)>,
    /// The kernel that packs the fields.
    pub pack: Kernel,
}

impl Accumulator {
    /// If this keeps the least or the greatest packed row, returns an accumulator with the same result that compares the
    /// fields themselves, and packs only one row for each group.
    pub fn as_first_row(&self) -> Option<Accumulator> {
        const MAX_FIELDS: usize = 16;
        let ([packed], Fold::Min | Fold::Max) = (&self.args[..], self.fold) else { return None };
        let (condition, packed) = match (&packed.kind, &packed.args[..]) {
            (Kind::Op(Op::Case), [condition, packed, other])
                if other.as_literal().is_some_and(ScalarValue::is_null) =>
            {
                (condition.clone(), packed)
            }
            _ => (Expr::literal(true), packed),
        };
        let (pack, directions) = Packing::directions(packed)?;
        let is_comparable = |field: &Expr| types::is_scalar(&field.ty) && !matches!(field.ty, Interval(_) | Null);
        let is_last = self.fold == Fold::Max;
        let directions =
            directions.into_iter().map(|(descends, nulls_first)| (descends != is_last, nulls_first != is_last));
        // A field that can fail is computed only for the rows that count.
        let guarded =
            |field: &Expr| if field.can_fail() { field.clone().only_if(condition.clone()) } else { field.clone() };
        (packed.args.len() <= MAX_FIELDS && packed.args.iter().all(is_comparable)).then(|| Accumulator {
            first_row: Some(RowOrder { directions: directions.collect(), pack: pack.clone() }),
            ..Accumulator::new(
                Fold::FirstRow,
                Vec::from_iter([condition.clone()].into_iter().chain(packed.args.iter().map(guarded))),
            )
        })
    }

    /// Makes an accumulator that has no order statistics and is not a user's.
    pub fn new(fold: Fold, args: impl Into<Vec<Expr>>) -> Accumulator {
        Accumulator { fold, args: args.into(), asks: vec![], user: None, first_row: None }
    }

    /// Returns the type of the accumulator's value in the finishing expression.
    pub fn result_type(&self) -> DataType {
        match self.fold {
            Fold::SumExact => WIDE,
            Fold::SumFloat | Fold::Comoment => Float64,
            Fold::Min | Fold::Max => self.args[0].ty.clone(),
            Fold::Bag | Fold::BagSketch => types::array_of(self.args[0].ty.clone()),
            Fold::User | Fold::FirstRow => Binary,
            _ => Int64,
        }
    }

    /// Returns true for `count(*)`, which needs no column.
    pub fn counts_rows(&self) -> bool {
        self.fold == Fold::Count && self.args[0] == Expr::literal(true)
    }

    /// Writes the accumulator as plans and stored outlines show it, given the columns' names.
    pub fn show(&self, names: &[String]) -> String {
        let args: Vec<String> = self.args.iter().map(|arg| arg.show(names)).collect();
        match self.fold {
            _ if self.counts_rows() => "count(*)".into(),
            _ if let Some(user) = &self.user => format!("{}({})", user.label(), args.join(", ")),
            Fold::Count => format!("count_if({})", args[0]),
            Fold::Present => format!("count({})", args[0]),
            Fold::SumExact | Fold::SumFloat => format!("sum({})", args[0]),
            fold => format!("{}({})", format!("{fold:?}").to_lowercase(), args.join(", ")),
        }
    }
}

/// A call of an aggregate, or of a function that only `OVER` takes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Call {
    /// The function, in lower case.
    pub name: String,
    /// The arguments.
    pub args: Vec<Expr>,
    /// Whether the call has `DISTINCT`.
    pub distinct: bool,
    /// The condition in `FILTER (WHERE ...)`.
    pub filter: Option<Expr>,
    /// The `ORDER BY` inside the call's brackets.
    pub order: Vec<SortKey>,
    /// True for `IGNORE NULLS` and false for `RESPECT NULLS`, if the call has either.
    pub skips_nulls: Option<bool>,
    /// The aggregate, if it is a user's.
    pub user: Option<user::Function>,
}

impl Call {
    /// Returns true if the result depends on the order of the rows.
    pub fn needs_order(&self) -> bool {
        !self.distinct && ordered::FUNCTIONS.iter().any(|(name, ..)| *name == self.name)
    }

    /// Returns the type of an aggregate's result, or the error if its arguments are wrong.
    pub fn result_type(&self) -> Result<DataType> {
        Ok(Accumulators::new(vec![], None, false).call(self)?.ty)
    }

    /// Iterates over every expression in the call.
    pub fn exprs(&self) -> impl Iterator<Item = &Expr> {
        self.args.iter().chain(&self.filter).chain(self.order.iter().map(|key| &key.value))
    }

    /// Iterates mutably over every expression in the call.
    pub fn exprs_mut(&mut self) -> impl Iterator<Item = &mut Expr> {
        self.args.iter_mut().chain(&mut self.filter).chain(self.order.iter_mut().map(|key| &mut key.value))
    }

    /// Refuses the call unless its number of arguments is in this range.
    pub fn check_arity(&self, arity: &RangeInclusive<usize>) -> Result<()> {
        let from = if arity.start() < arity.end() { format!("{} to ", arity.start()) } else { String::new() };
        let message = format!("{} takes {from}{}", self.name, counted(*arity.end() as u64, "argument"));
        if arity.contains(&self.args.len()) { Ok(()) } else { Err(Error::query(message).near(&self.name)) }
    }
}

/// The accumulators of a query's aggregates, without repeats.
#[derive(Clone, Debug)]
pub struct Accumulators {
    /// The accumulators. For groups, the first counts all rows.
    pub accumulators: Vec<Accumulator>,
    /// The position of each accumulator, by its form before any order statistic was asked for and by whether one is.
    positions: HashMap<(Accumulator, bool), usize>,
    /// The order of rows, for aggregates with none of their own.
    order: Vec<SortKey>,
    /// Each row's sequence number in the input, which settles ties.
    sequence_number: Expr,
    /// Whether the accumulators are for frames or count windows, to which no compiled loop adds.
    framed: bool,
}

/// An aggregate's name, its number of arguments, and the function that declares its accumulators.
type Function = (&'static str, RangeInclusive<usize>, fn(&mut Accumulators, &Call) -> Result<Expr>);

fn functions() -> impl Iterator<Item = &'static Function> {
    [numeric::FUNCTIONS, holistic::FUNCTIONS, ordered::FUNCTIONS].into_iter().flatten()
}

/// Returns the name of every aggregate function.
pub fn names() -> impl Iterator<Item = &'static str> {
    functions().map(|(name, ..)| *name)
}

impl Accumulators {
    /// Starts an empty list, for frames or count windows if `framed`, and otherwise for groups. Without a
    /// `sequence_number`, no aggregate may need an order.
    pub fn new(order: Vec<SortKey>, sequence_number: Option<Expr>, framed: bool) -> Accumulators {
        let mut accumulators = Accumulators {
            accumulators: vec![],
            positions: HashMap::new(),
            order,
            sequence_number: sequence_number.unwrap_or_else(|| Expr::literal(0)),
            framed,
        };
        if !framed {
            accumulators.rows();
        }
        accumulators
    }

    /// Adds the accumulators of a call. Returns the expression that finishes it, whose columns are the accumulators.
    pub fn call(&mut self, call: &Call) -> Result<Expr> {
        if let Some(function) = &call.user {
            return self.call_user(function, call);
        }
        let name = &call.name;
        let mut call = call.clone();
        let found = functions().find(|(known, ..)| known == name);
        let (_, arity, declare) = found.ok_or_else(|| Error::query(format!("{name} needs OVER")).near(name))?;
        call.check_arity(arity)?;
        let filter = call.filter.clone();
        let values = call.args.iter_mut().chain(call.order.iter_mut().map(|key| &mut key.value));
        // A constant after the first argument is a parameter, such as a fraction or a separator, and is left as it is.
        for (_, value) in values
            .enumerate()
            .filter(|(index, value)| *index == 0 || value.as_literal().is_none_or(ScalarValue::is_null))
        {
            if value.ty == Null {
                *value = Expr::null(if name.starts_with("bool") || name == "every" || name == "count_if" {
                    &Boolean
                } else {
                    &Int32
                });
            }
            if let Some(filter) = &filter {
                *value = Expr::case(vec![filter.clone()], vec![value.clone(), Expr::null(&Null)])?;
            }
        }
        let takes_distinct =
            ["count", "sum", "avg", "mean", "min", "max", "array_agg", "list", "string_agg", "listagg", "group_concat"];
        if call.distinct && !takes_distinct.contains(&name.as_str()) {
            return Err(Error::unsupported(format!("DISTINCT inside {name}")).near("distinct"));
        }
        declare(self, &call).map_err(|error| error.near(name))
    }

    fn call_user(&mut self, function: &user::Function, call: &Call) -> Result<Expr> {
        if call.distinct || !call.order.is_empty() {
            return Err(Error::unsupported(format!("DISTINCT or ORDER BY inside {}", call.name)).near(&call.name));
        }
        let filtered = |arg: Expr| match &call.filter {
            Some(filter) => Expr::case(vec![filter.clone()], vec![arg, Expr::null(&Null)]),
            None => Ok(arg),
        };
        let args = function.fit(call.args.clone())?.into_iter().map(filtered).collect::<Result<Vec<_>>>()?;
        Ok(function.apply(vec![
            self.include(Accumulator { user: Some(function.clone()), ..Accumulator::new(Fold::User, args) }),
        ]))
    }

    fn add(&mut self, fold: Fold, args: impl Into<Vec<Expr>>) -> Expr {
        self.include(Accumulator::new(fold, args))
    }

    fn include(&mut self, accumulator: Accumulator) -> Expr {
        let ty = accumulator.result_type();
        Expr::column(self.position(accumulator, false), ty)
    }

    /// Returns the position of an accumulator, which is appended if it is new. One that serves order statistics is
    /// never shared with one that does not.
    fn position(&mut self, accumulator: Accumulator, has_order_statistics: bool) -> usize {
        *self.positions.entry((accumulator, has_order_statistics)).or_insert_with_key(|(accumulator, _)| {
            self.accumulators.push(accumulator.clone());
            self.accumulators.len() - 1
        })
    }

    /// Returns the expression for the number of rows.
    pub fn rows(&mut self) -> Expr {
        self.add(Fold::Count, [Expr::literal(true)])
    }

    /// Returns the expression for the number of values that are not NULL. Groups subtract the NULLs from the rows,
    /// which costs compiled code nothing in a column without NULLs.
    fn count(&mut self, value: &Expr) -> Expr {
        match value.as_literal() {
            Some(constant) if !constant.is_null() => self.rows(),
            _ if self.framed => self.add(Fold::Present, [value.clone()]),
            _ => Expr::op(Op::Subtract, [self.rows(), self.add(Fold::Count, [value.clone().is_null()])], Int64),
        }
    }

    /// Returns `result` if more than `least` rows had a `value`, and NULL otherwise.
    fn null_unless_more(&mut self, least: i64, value: &Expr, result: Expr) -> Result<Expr> {
        let count = self.count(value);
        let ty = result.ty.clone();
        if !(self.framed && result.as_column().is_some()) {
            return Ok(result.only_if(Expr::binary(Op::Greater, count, Expr::literal(least))?));
        }
        // A frame has a result for every row, so it pays to set the NULLs without copying the values.
        Ok(Expr::call(
            "null_if_empty",
            Purity::Total,
            [result, count],
            ty,
            kernel!(least, |&least: &i64, args, rows| {
                let (values, counts) = (array(&args[0], rows)?, array(&args[1], rows)?);
                let counts = counts.as_primitive::<Int64Type>();
                if counts.values().iter().fold(0, |short, count| short | (count - least - 1)) >= 0 {
                    return Ok(values);
                }
                Ok(arrow::compute::nullif(&values, &BooleanArray::from_unary(counts, |count| count <= least))?)
            }),
        ))
    }
}
