//! Aggregate functions, each declared once.
//!
//! An aggregate is some [`Accumulator`]s and an expression that finishes them. An accumulator is a monoid: it has
//! an empty value, adds a row, and merges with another in any order. Every kind of window, the
//! exchange between workers and the portable form of state know only accumulators, so a new aggregate
//! needs nothing but a line in the `FUNCTIONS` of one of the files here.

mod holistic;
mod numeric;
mod ordered;

use std::ops::RangeInclusive;

use arrow::array::{AsArray, BooleanArray};
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::Int64Type;
use serde::{Deserialize, Serialize};
use tailrace_common::error::counted;
use tailrace_common::types::{self, WIDE};
use tailrace_common::{Error, Result, find_or_push};

use crate::expr::{Expr, Op, ScalarValue};
use crate::functions::array;
use crate::sort_key::SortKey;
use crate::{Purity, kernel, user};

/// The functions that only `OVER` takes, or that it takes in its own way.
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

/// How an accumulator takes in a row. A row with a NULL argument is passed over.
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
    /// The least value. NaN is the greatest float.
    Min,
    /// The greatest value.
    Max,
    /// The bits that every integer has.
    BitAnd,
    /// The bits that some integer has.
    BitOr,
    /// The bits that an odd number of integers have.
    BitXor,
    /// Of two doubles, the sum of the products of their distances from their means (Welford).
    Comoment,
    /// Keeps every integer or text. Gives those that are asked for, or else all of them in order.
    Bag,
    /// Keeps each different integer or text, and gives their number.
    Set,
    /// Estimates what [`Fold::Set`] gives.
    SetSketch,
    /// Estimates what [`Fold::Bag`] gives, for doubles.
    BagSketch,
    /// As a user's aggregate does. Gives its state as bytes.
    User,
}

impl Fold {
    /// Whether its state has a fixed size, so that compiled code adds rows to it.
    pub fn is_compiled(self) -> bool {
        !matches!(self, Fold::Present | Fold::Bag | Fold::Set | Fold::SetSketch | Fold::BagSketch | Fold::User)
    }

    /// Whether its state grows with the rows.
    pub fn is_holistic(self) -> bool {
        matches!(self, Fold::Bag | Fold::Set)
    }
}

/// One of the values in a bag. A fraction is the bits of a double.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum OrderStatistic {
    /// The one at or before this fraction of the way from the least to the greatest.
    Below(u64),
    /// The one at or after it.
    Above(u64),
    /// The first, from the least or else from the greatest, that completes this fraction of them.
    Covering(u64, bool),
    /// The commonest; of several, the least.
    Mode,
}

impl OrderStatistic {
    /// Its position among `count` values in order, if that alone settles it.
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
    /// How it takes in a row.
    pub fold: Fold,
    /// What it takes from the row.
    pub args: Vec<Expr>,
    /// For a bag, the values that are wanted of it.
    pub asks: Vec<OrderStatistic>,
    /// For [`Fold::User`], the aggregate.
    #[serde(with = "tailrace_common::wire")]
    pub user: Option<user::Function>,
}

impl Accumulator {
    /// An accumulator of which nothing is asked.
    pub fn new(fold: Fold, args: impl Into<Vec<Expr>>) -> Accumulator {
        Accumulator { fold, args: args.into(), asks: vec![], user: None }
    }

    /// The type of its value in the finishing expression.
    pub fn result_type(&self) -> DataType {
        match self.fold {
            Fold::SumExact => WIDE,
            Fold::SumFloat | Fold::Comoment => Float64,
            Fold::Min | Fold::Max => self.args[0].ty.clone(),
            Fold::Bag | Fold::BagSketch => types::array_of(self.args[0].ty.clone()),
            Fold::User => Binary,
            _ => Int64,
        }
    }

    /// Whether it is `count(*)`, which needs no column.
    pub fn counts_rows(&self) -> bool {
        self.fold == Fold::Count && self.args[0] == Expr::literal(true)
    }

    /// As it stands in plans, given the columns' names.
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
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Call {
    /// The function, in lower case.
    pub name: String,
    /// Its arguments.
    pub args: Vec<Expr>,
    /// `DISTINCT`.
    pub distinct: bool,
    /// `FILTER (WHERE ...)`.
    pub filter: Option<Expr>,
    /// Its own `ORDER BY`.
    pub order: Vec<SortKey>,
    /// `IGNORE NULLS` or `RESPECT NULLS`, if it says either.
    pub skips_nulls: Option<bool>,
    /// The aggregate, if it is a user's.
    pub user: Option<user::Function>,
}

impl Call {
    /// Whether its result depends on the order of rows.
    pub fn needs_order(&self) -> bool {
        !self.distinct && ordered::FUNCTIONS.iter().any(|(name, ..)| *name == self.name)
    }

    /// The type of an aggregate's result.
    pub fn result_type(&self) -> Result<DataType> {
        Ok(Accumulators::new(vec![], None, false).call(self)?.ty)
    }

    /// Every expression in it.
    pub fn exprs(&self) -> impl Iterator<Item = &Expr> {
        self.args.iter().chain(&self.filter).chain(self.order.iter().map(|key| &key.value))
    }

    /// The same, to be changed.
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
    /// The order of rows, for aggregates with none of their own.
    order: Vec<SortKey>,
    /// Each row's place in the input, which settles ties.
    place: Expr,
    /// Whether they are for frames or count windows, to which no compiled loop adds.
    framed: bool,
}

/// An aggregate's name, its number of arguments and its declaration.
type Function = (&'static str, RangeInclusive<usize>, fn(&mut Accumulators, &Call) -> Result<Expr>);

fn functions() -> impl Iterator<Item = &'static Function> {
    [numeric::FUNCTIONS, holistic::FUNCTIONS, ordered::FUNCTIONS].into_iter().flatten()
}

/// The name of every aggregate function.
pub fn names() -> impl Iterator<Item = &'static str> {
    functions().map(|(name, ..)| *name)
}

impl Accumulators {
    /// For groups, or else for frames or count windows. Without a place, no aggregate may need an order.
    pub fn new(order: Vec<SortKey>, place: Option<Expr>, framed: bool) -> Accumulators {
        let mut accumulators =
            Accumulators { accumulators: vec![], order, place: place.unwrap_or_else(|| Expr::literal(0)), framed };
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
        let (mut call, name) = (call.clone(), &call.name);
        let found = functions().find(|(known, ..)| known == name);
        let (_, arity, declare) = found.ok_or_else(|| Error::query(format!("{name} needs OVER")).near(name))?;
        call.check_arity(arity)?;
        let filter = call.filter.clone();
        let values = call.args.iter_mut().chain(call.order.iter_mut().map(|key| &mut key.value));
        // After the first, a constant is a parameter: a fraction or a separator.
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
        let index = find_or_push(&mut self.accumulators, accumulator, PartialEq::eq);
        Expr::column(index, ty)
    }

    /// The number of rows.
    pub fn rows(&mut self) -> Expr {
        self.add(Fold::Count, [Expr::literal(true)])
    }

    /// Groups count the values that are not NULL by counting those that are, which costs compiled
    /// code nothing in a column without NULLs.
    fn count(&mut self, value: &Expr) -> Expr {
        match value.as_literal() {
            Some(constant) if !constant.is_null() => self.rows(),
            _ if self.framed => self.add(Fold::Present, [value.clone()]),
            _ => Expr::op(Op::Subtract, [self.rows(), self.add(Fold::Count, [value.clone().is_null()])], Int64),
        }
    }

    /// `result`, or NULL unless more than `least` rows had a `value`.
    fn past(&mut self, least: i64, value: &Expr, result: Expr) -> Result<Expr> {
        let (count, ty) = (self.count(value), result.ty.clone());
        if !(self.framed && result.as_column().is_some()) {
            return Ok(result.only_if(Expr::binary(Op::Greater, count, Expr::literal(least))?));
        }
        // With a result for every row, it pays to leave the accumulator's values where they are.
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
