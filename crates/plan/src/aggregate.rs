//! Aggregate functions, each declared once.
//!
//! An aggregate is some [`Cell`]s and an expression that finishes them. A cell is a monoid: it has
//! an empty value, adds a row, and merges with another in any order. Every kind of window, the
//! exchange between workers and the portable form of state know only cells, so a new aggregate
//! needs nothing but a line in [`FUNCTIONS`].

use std::sync::Arc;

use arrow::array::{AsArray, Decimal128Array};
use arrow::compute::kernels::arity::try_binary;
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{Decimal128Type, i256};
use arrow::error::ArrowError;

use crate::expr::{Expr, Op, Purity};
use crate::functions::interval;
use crate::types::{self, MAX_DIGITS, WIDE};
use crate::{Error, Result};

/// How a cell takes in a row. A row with a NULL argument is passed over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fold {
    /// Counts the rows where a condition is true.
    Count,
    /// Sums integers of at most 64 bits into 128, which no stream is long enough to overflow.
    SumExact,
    /// Sums doubles. It has no inverse: subtracting would leave a trace of the value.
    SumFloat,
    /// The least value. NaN is the greatest float.
    Min,
    /// The greatest value.
    Max,
    /// Of two doubles, the sum of the products of their distances from their means (Welford).
    Comoment,
}

/// One piece of an aggregate's state.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Cell {
    /// How it takes in a row.
    pub fold: Fold,
    /// What it takes from the row.
    pub args: Vec<Expr>,
}

impl Cell {
    /// The type of its value in the finishing expression.
    pub fn result_type(&self) -> DataType {
        match self.fold {
            Fold::Count => Int64,
            Fold::SumExact => WIDE,
            Fold::SumFloat | Fold::Comoment => Float64,
            Fold::Min | Fold::Max => self.args[0].ty.clone(),
        }
    }

    /// As it stands in plans, given the columns' names.
    pub fn show(&self, names: &[String]) -> String {
        let args: Vec<String> = self.args.iter().map(|arg| arg.show(names)).collect();
        match self.fold {
            Fold::Count if args == ["true"] => "count(*)".into(),
            Fold::Count => format!("count_if({})", args[0]),
            Fold::SumExact | Fold::SumFloat => format!("sum({})", args[0]),
            fold => format!("{}({})", format!("{fold:?}").to_lowercase(), args.join(", ")),
        }
    }
}

/// The cells of a query's aggregates, without repeats. The first counts all rows.
#[derive(Clone, Debug)]
pub struct Cells(pub Vec<Cell>);

type Declare = fn(&mut Cells, Vec<Expr>) -> Result<Expr>;

/// Each aggregate's name, its number of arguments and its declaration.
const FUNCTIONS: &[(&str, usize, Declare)] = &[
    ("count", 1, |cells, args| Ok(cells.count(&args[0]))),
    ("count_if", 1, |cells, args| Ok(cells.add(Fold::Count, [args[0].clone().condition()?]))),
    ("sum", 1, sum),
    ("avg", 1, avg),
    ("mean", 1, avg),
    ("min", 1, |cells, args| extreme(cells, Fold::Min, &args[0])),
    ("max", 1, |cells, args| extreme(cells, Fold::Max, &args[0])),
    ("variance", 1, |cells, args| variance(cells, &args[0], 1)),
    ("var_samp", 1, |cells, args| variance(cells, &args[0], 1)),
    ("var_pop", 1, |cells, args| variance(cells, &args[0], 0)),
    ("stddev", 1, |cells, args| variance(cells, &args[0], 1).map(sqrt)),
    ("stddev_samp", 1, |cells, args| variance(cells, &args[0], 1).map(sqrt)),
    ("stddev_pop", 1, |cells, args| variance(cells, &args[0], 0).map(sqrt)),
];

/// The name of every aggregate function.
pub fn names() -> impl Iterator<Item = &'static str> {
    FUNCTIONS.iter().map(|(name, ..)| *name)
}

impl Default for Cells {
    fn default() -> Self {
        Cells(vec![Cell { fold: Fold::Count, args: vec![Expr::literal(true)] }])
    }
}

impl Cells {
    /// Adds the cells of `name(args) FILTER (WHERE filter)`.
    /// Returns the expression that finishes it, whose columns are the cells.
    pub fn call(&mut self, name: &str, args: Vec<Expr>, filter: Option<Expr>) -> Result<Expr> {
        let found = FUNCTIONS.iter().find(|(known, ..)| *known == name);
        let (_, arity, declare) = found.ok_or_else(|| Error::unsupported(format!("the aggregate {name}")))?;
        if args.len() != *arity {
            let wanted = crate::error::counted(*arity as u64, "argument");
            return Err(Error::query(format!("{name} takes {wanted}")).near(name));
        }
        let filtered = |arg: Expr| {
            let arg = if arg.ty == Null { arg.cast(&Int32)? } else { arg };
            match &filter {
                Some(filter) => Expr::case(vec![filter.clone()], vec![arg, Expr::null(&Null)]),
                None => Ok(arg),
            }
        };
        declare(self, args.into_iter().map(filtered).collect::<Result<_>>()?).map_err(|error| error.near(name))
    }

    fn add(&mut self, fold: Fold, args: impl Into<Vec<Expr>>) -> Expr {
        let cell = Cell { fold, args: args.into() };
        let ty = cell.result_type();
        let index = self.0.iter().position(|known| *known == cell).unwrap_or_else(|| {
            self.0.push(cell);
            self.0.len() - 1
        });
        Expr::column(index, ty)
    }

    /// Counts the values that are not NULL by counting those that are, which costs nothing in a
    /// column without NULLs.
    fn count(&mut self, value: &Expr) -> Expr {
        let rows = Expr::column(0, Int64);
        match value.as_literal() {
            Some(constant) if !constant.is_null() => rows,
            _ => Expr::op(Op::Subtract, [rows, self.add(Fold::Count, [value.clone().is_null()])], Int64),
        }
    }

    /// `result`, or NULL unless more than `least` rows had a `value`.
    fn past(&mut self, least: i64, value: &Expr, result: Expr) -> Result<Expr> {
        Ok(result.only_if(Expr::binary(Op::Greater, self.count(value), Expr::literal(least))?))
    }

    /// The sum of exact numbers, as a DECIMAL of 38 digits.
    fn exact_sum(&mut self, value: &Expr) -> Result<Expr> {
        let (precision, scale) = types::digits(&value.ty).ok_or_else(|| not_a_number(value))?;
        let ty = Decimal128(MAX_DIGITS, scale as i8);
        if value.ty.is_integer() || precision <= 18 {
            return Ok(self.add(Fold::SumExact, [value.clone().retype(Int64)]).retype(ty));
        }
        // Summing the upper and lower 64 bits apart lets only the final sum overflow.
        let upper = self.add(Fold::SumExact, [Expr::op(Op::Upper, [value.clone()], Int64)]);
        let lower = self.add(Fold::SumExact, [value.clone().retype(Int64)]);
        Ok(Expr::call("sum", Purity::Fallible, [upper, lower], ty.clone(), move |args, rows| {
            let [upper, lower] = [0, 1].map(|index| args[index].to_array(rows).map_err(Error::internal));
            let limit = 10i128.pow(MAX_DIGITS.into());
            let join = |upper: i128, lower: i128| {
                let sum = ((i256::from_i128(upper) << 64u8) + i256::from_i128(lower)).to_i128();
                sum.filter(|sum| (1 - limit..limit).contains(sum)).ok_or(ArrowError::DivideByZero)
            };
            let sums: Result<Decimal128Array, _> =
                try_binary(upper?.as_primitive::<Decimal128Type>(), lower?.as_primitive::<Decimal128Type>(), join);
            Ok(Arc::new(
                sums.map_err(|_| Error::data("overflow: a sum has more than 38 digits"))?.with_data_type(ty.clone()),
            ))
        }))
    }
}

fn not_a_number(value: &Expr) -> Error {
    Error::query(format!("this aggregate takes a number, not {}", types::name(&value.ty)))
        .hint("convert the value with CAST or TRY_CAST")
}

fn double(value: &Expr) -> Result<Expr> {
    if value.ty.is_numeric() { value.clone().cast(&Float64) } else { Err(not_a_number(value)) }
}

fn sum(cells: &mut Cells, args: Vec<Expr>) -> Result<Expr> {
    let value = &args[0];
    let sum = match value.ty {
        Float32 | Float64 => cells.add(Fold::SumFloat, [double(value)?]),
        Interval(_) => interval::from_nanos(cells.exact_sum(&interval::to_nanos(value.clone()))?),
        Decimal128(..) => cells.exact_sum(value)?,
        _ => cells.exact_sum(value)?.cast(&Int64)?,
    };
    cells.past(0, value, sum)
}

fn avg(cells: &mut Cells, args: Vec<Expr>) -> Result<Expr> {
    let (value, count) = (&args[0], cells.count(&args[0]));
    let mean = match value.ty {
        Interval(_) => {
            let sum = cells.exact_sum(&interval::to_nanos(value.clone()))?;
            interval::from_nanos(Expr::binary(Op::Divide, sum, count)?.cast(&WIDE)?)
        }
        Float32 | Float64 | Decimal128(19.., _) => {
            Expr::binary(Op::Divide, cells.add(Fold::SumFloat, [double(value)?]), count)?
        }
        _ => Expr::binary(Op::Divide, cells.exact_sum(value)?.cast(&Float64)?, count)?,
    };
    cells.past(0, value, mean)
}

fn extreme(cells: &mut Cells, fold: Fold, value: &Expr) -> Result<Expr> {
    let ty = &value.ty;
    let result = match ty {
        Boolean => cells.add(fold, [value.clone().cast(&Int64)?]).cast(ty)?,
        // Adding zero leaves one zero, so that which of 0 and -0 came first does not show.
        Float32 | Float64 => Expr::binary(Op::Add, cells.add(fold, [double(value)?]), Expr::literal(0.0))?.cast(ty)?,
        Interval(_) => interval::from_nanos(cells.add(fold, [interval::to_nanos(value.clone())])),
        _ if types::integer_range(ty).is_some() => cells.add(fold, [value.clone().retype(Int64)]).retype(ty.clone()),
        _ => cells.add(fold, [value.clone().comparable()?]),
    };
    cells.past(0, value, result)
}

/// The variance, with `lost` degrees of freedom.
fn variance(cells: &mut Cells, value: &Expr, lost: i64) -> Result<Expr> {
    let squares = cells.add(Fold::Comoment, [double(value)?, double(value)?]);
    let freedom = Expr::binary(Op::Subtract, cells.count(value), Expr::literal(lost))?;
    cells.past(lost, value, Expr::binary(Op::Divide, squares, freedom)?)
}

fn sqrt(value: Expr) -> Expr {
    Expr::op(Op::Sqrt, [value], Float64)
}
