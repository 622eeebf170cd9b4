//! Filters that are pushed down into a source.
//!
//! The engine still applies every filter itself. So a source may keep more rows than a filter passes, and each step
//! here may weaken a filter, but never strengthen it.

use arrow::datatypes::DataType;
use tailrace_common::types;
use tailrace_expr::{Expr, Kind, Op, ScalarValue};

/// A condition over a table's columns that is true for every row that a query can use.
#[derive(Clone, Debug)]
pub struct ScanFilter {
    condition: Expr,
}

impl Default for ScanFilter {
    /// Returns the filter that passes every row.
    fn default() -> ScanFilter {
        ScanFilter::new(Expr::literal(true))
    }
}

impl ScanFilter {
    /// Takes a condition that has the same value whenever it is evaluated for a row.
    pub fn new(condition: Expr) -> ScanFilter {
        ScanFilter { condition }
    }

    /// Returns the condition, unless it passes every row. It may have lost a guard, and fail where the query would not.
    /// A row on which it fails must be kept.
    pub fn condition(&self) -> Option<&Expr> {
        (self.condition != Expr::literal(true)).then_some(&self.condition)
    }

    /// Returns the part of the filter that reads only the columns to which `position` gives new positions.
    pub fn project(&self, position: impl Fn(usize) -> Option<usize>) -> ScanFilter {
        ScanFilter::new(weaken(&self.condition, true, &position))
    }

    /// Returns the part of the filter that compares columns with constants. It cannot fail on any row.
    pub fn predicate(&self) -> Predicate {
        Predicate::implied_by(&self.condition, true)
    }
}

/// Returns a condition over the columns that `position` keeps, which is true wherever `condition` has the value
/// `outcome`.
fn weaken(condition: &Expr, outcome: bool, position: &dyn Fn(usize) -> Option<usize>) -> Expr {
    match condition.kind {
        Kind::Op(op @ (Op::And | Op::Or)) => {
            let needs_all = (op == Op::And) == outcome;
            let mut parts = Vec::from_iter(condition.args.iter().map(|arg| weaken(arg, outcome, position)));
            let always = Expr::literal(true);
            if !needs_all && parts.contains(&always) {
                return always;
            }
            parts.retain(|part| *part != always);
            Expr::connect(if needs_all { Op::And } else { Op::Or }, parts)
        }
        Kind::Op(Op::Not) => weaken(&condition.args[0], !outcome, position),
        _ if condition.columns().into_iter().any(|column| position(column).is_none()) => Expr::literal(true),
        _ => {
            let renumbered = condition.renumber(|column| position(column).unwrap_or(column));
            if outcome { renumbered } else { renumbered.negated() }
        }
    }
}

/// A filter in the simple form that statistics and other databases can apply. It has no negation.
///
/// No constant is NULL. A constant may have a wider type than its column, to which the column is then cast: an integer
/// type or a DECIMAL with more digits, DOUBLE for an integer or a FLOAT, or a finer timestamp for a date or a
/// timestamp. A date is cast as midnight in UTC. Text compares by its bytes, and NaN equals itself and is the greatest
/// number.
#[derive(Clone, Debug, PartialEq)]
pub enum Predicate {
    /// All of these hold. With none, every row passes.
    And(Vec<Predicate>),
    /// One of these holds. With none, no row passes.
    Or(Vec<Predicate>),
    /// The column at this position, on the left, compares so with a constant.
    Compare(usize, Op, ScalarValue),
    /// The column equals one of some constants, which have one type.
    In(usize, Vec<ScalarValue>),
    /// The column is text that starts with this prefix.
    StartsWith(usize, String),
    /// The column is NULL.
    IsNull(usize),
    /// The column is not NULL.
    IsNotNull(usize),
}

impl Predicate {
    /// The predicate that every row passes.
    pub const ALWAYS: Predicate = Predicate::And(vec![]);
    /// The predicate that no row passes.
    pub const NEVER: Predicate = Predicate::Or(vec![]);

    /// Returns the predicate that holds where all of `parts` do.
    pub fn all(parts: impl IntoIterator<Item = Predicate>) -> Predicate {
        let flatten = |part| if let Predicate::And(inner) = part { inner } else { vec![part] };
        match <[_; 1]>::try_from(Vec::from_iter(parts.into_iter().flat_map(flatten))) {
            Ok([only]) => only,
            Err(parts) if parts.contains(&Predicate::NEVER) => Predicate::NEVER,
            Err(parts) => Predicate::And(parts),
        }
    }

    /// Returns the predicate that holds where any of `parts` does.
    pub fn any(parts: impl IntoIterator<Item = Predicate>) -> Predicate {
        let flatten = |part| if let Predicate::Or(inner) = part { inner } else { vec![part] };
        match <[_; 1]>::try_from(Vec::from_iter(parts.into_iter().flat_map(flatten))) {
            Ok([only]) => only,
            Err(parts) if parts.contains(&Predicate::ALWAYS) => Predicate::ALWAYS,
            Err(parts) => Predicate::Or(parts),
        }
    }

    /// Returns the columns that the predicate reads, with repeats.
    pub fn columns(&self) -> Vec<usize> {
        match self {
            Predicate::And(parts) | Predicate::Or(parts) => parts.iter().flat_map(Predicate::columns).collect(),
            Predicate::Compare(column, ..)
            | Predicate::In(column, _)
            | Predicate::StartsWith(column, _)
            | Predicate::IsNull(column)
            | Predicate::IsNotNull(column) => vec![*column],
        }
    }

    /// Returns a predicate that holds wherever `condition` has the value `outcome`, which NULL never has.
    fn implied_by(condition: &Expr, outcome: bool) -> Predicate {
        let parts = || condition.args.iter().map(|arg| Predicate::implied_by(arg, outcome));
        let found = match (&condition.kind, &condition.args[..]) {
            (Kind::Literal(value), _) if *value == outcome.into() => Some(Predicate::ALWAYS),
            (Kind::Literal(_), _) => Some(Predicate::NEVER),
            (Kind::Column(column), _) => Some(Predicate::Compare(*column, Op::Equal, outcome.into())),
            (Kind::Op(op @ (Op::And | Op::Or)), _) if (*op == Op::And) == outcome => Some(Predicate::all(parts())),
            (Kind::Op(Op::And | Op::Or | Op::Coalesce), _) => Some(Predicate::any(parts())),
            (Kind::Op(Op::Not), [inner]) => Some(Predicate::implied_by(inner, !outcome)),
            (Kind::Op(Op::IsTrue), [inner]) if outcome => Some(Predicate::implied_by(inner, true)),
            (Kind::Op(Op::IsNull), [value]) => {
                widened_column(value).map(if outcome { Predicate::IsNull } else { Predicate::IsNotNull })
            }
            (Kind::Op(Op::Case), arms) => Some(Predicate::any(arms.chunks(2).map(|arm| {
                let when = arm[..arm.len() - 1].iter().map(|when| Predicate::implied_by(when, true));
                Predicate::all(when.chain([Predicate::implied_by(&arm[arm.len() - 1], outcome)]))
            }))),
            (Kind::Op(op), [left, right]) if op.compares() => {
                let op = if outcome { *op } else { op.opposite() };
                comparison(left, op, right).or_else(|| comparison(right, op.mirrored(), left))
            }
            (Kind::Call(kernel), [value, constants @ ..]) => call(&kernel.name, value, constants, outcome),
            _ => None,
        };
        found.unwrap_or(Predicate::ALWAYS)
    }
}

/// Returns the column of an expression that is one, or is a cast of one that keeps the order of its values.
fn widened_column(value: &Expr) -> Option<usize> {
    use DataType::*;
    let (Kind::Op(Op::Cast), [inner]) = (&value.kind, &value.args[..]) else { return value.as_column() };
    let widens = match (&inner.ty, &value.ty) {
        // A wider type that rounds is taken only straight from the column, so that casting once gives the same value.
        (from, Float64) => (from.is_integer() || *from == Float32) && inner.as_column().is_some(),
        (Date32, Timestamp(..)) => true,
        (Timestamp(from, _), Timestamp(to, _)) => from <= to,
        (from, to) => types::digits(from).zip(types::digits(to)).is_some_and(
            |((from_digits, from_scale), (to_digits, to_scale))| {
                to_scale >= from_scale && to_digits - to_scale >= from_digits - from_scale
            },
        ),
    };
    widened_column(inner).filter(|_| widens)
}

fn comparison(value: &Expr, op: Op, constant: &Expr) -> Option<Predicate> {
    let literal = constant.as_literal()?;
    if literal.is_null() {
        return Some(Predicate::NEVER);
    }
    match (&value.kind, &value.args[..], &value.ty) {
        (Kind::Op(Op::Cast), [time], DataType::Date32) => on_day(time, op, constant.as_integer()?),
        _ => Some(Predicate::Compare(widened_column(value)?, op, literal.clone())),
    }
}

/// Turns `CAST(time AS DATE) op day` into bounds on the timestamp. That cast is an operator only in UTC.
fn on_day(time: &Expr, op: Op, day: i64) -> Option<Predicate> {
    let (column, DataType::Timestamp(..)) = (widened_column(time)?, &time.ty) else { return None };
    let midnight = |op: Op, day: i64| {
        let ticks = day.checked_mul(types::DAY_NANOS / types::tick_nanos(&time.ty))?;
        Some(Predicate::Compare(column, op, ScalarValue::from(ticks).cast_to(&time.ty).ok()?))
    };
    match op {
        Op::Less | Op::GreaterOrEqual => midnight(op, day),
        Op::LessOrEqual => midnight(Op::Less, day + 1),
        Op::Greater => midnight(Op::GreaterOrEqual, day + 1),
        Op::Equal => Some(Predicate::all([midnight(Op::GreaterOrEqual, day)?, midnight(Op::Less, day + 1)?])),
        _ => Some(Predicate::any([midnight(Op::Less, day)?, midnight(Op::GreaterOrEqual, day + 1)?])),
    }
}

/// Returns what it implies that a call of `IN`, `LIKE` or `starts_with` has the value `outcome`.
fn call(name: &str, value: &Expr, constants: &[Expr], outcome: bool) -> Option<Predicate> {
    let column = widened_column(value)?;
    match (name, constants, outcome) {
        ("in", ..) => {
            let values = constants.iter().map(|item| item.as_literal().cloned()).collect::<Option<Vec<_>>>()?;
            if outcome {
                let values = Vec::from_iter(values.into_iter().filter(|item| !item.is_null()));
                return Some(if values.is_empty() { Predicate::NEVER } else { Predicate::In(column, values) });
            }
            let differs = |item: &Expr| comparison(value, Op::NotEqual, item);
            Some(Predicate::all(constants.iter().filter_map(differs)))
        }
        ("like", [pattern], true) => Some(like(column, pattern.as_text()?)),
        ("starts_with", [prefix], true) => Some(Predicate::StartsWith(column, prefix.as_text()?.into())),
        _ => None,
    }
}

/// Returns the predicate for the text before a pattern's first wildcard or escape.
fn like(column: usize, pattern: &str) -> Predicate {
    match pattern.find(['%', '_', '\\']) {
        None => Predicate::Compare(column, Op::Equal, pattern.into()),
        Some(0) => Predicate::IsNotNull(column),
        Some(end) => Predicate::StartsWith(column, pattern[..end].into()),
    }
}
