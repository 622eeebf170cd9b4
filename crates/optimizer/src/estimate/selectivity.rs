//! Guesses the share of rows that meet a condition.

use tailrace_expr::{Expr, Kind, Op, ScalarValue};

use super::Estimate;

/// The share of rows that have one given value, if the number of values is not known.
const EQUALITY: f64 = 0.1;
/// The share of rows that meet any other condition of which nothing is known.
const OTHER: f64 = 0.25;

impl Estimate {
    /// Returns what is expected of the rows that meet a condition.
    pub fn filtered(mut self, condition: &Expr) -> Estimate {
        self.rows *= self.narrow(condition);
        self
    }

    /// Returns the share of rows that meet a condition.
    pub fn selectivity(&self, condition: &Expr) -> f64 {
        // Only the columns that the condition reads are copied, since there may be thousands.
        let read = Vec::from_iter(std::collections::BTreeSet::from_iter(condition.columns()));
        let mut narrowed = Estimate { columns: read.iter().map(|column| self.columns[*column]).collect(), ..*self };
        narrowed.narrow(&condition.renumber(|column| read.partition_point(|other| *other < column)))
    }

    /// Does the same, and narrows the ranges of the columns that it compares, so that two bounds on one column combine.
    fn narrow(&mut self, condition: &Expr) -> f64 {
        match (&condition.kind, &condition.args[..]) {
            (Kind::Literal(_), _) => 1.0,
            (Kind::Op(Op::And), terms) => terms.iter().map(|term| self.narrow(term)).product(),
            (Kind::Op(Op::Or), terms) => terms.iter().map(|term| self.selectivity(term)).sum::<f64>().min(1.0),
            (Kind::Op(Op::Not), [term]) => (1.0 - self.selectivity(term)).max(0.01),
            (Kind::Op(Op::IsTrue), [term]) => self.narrow(term),
            (Kind::Op(Op::IsNull), [value]) => self.value(value).null_fraction,
            (Kind::Op(op), [a, b]) if op.compares() && b.columns().is_empty() => self.compare(a, *op, b),
            (Kind::Op(op), [a, b]) if op.compares() && a.columns().is_empty() => self.compare(b, op.mirrored(), a),
            (Kind::Op(Op::Equal), _) => EQUALITY,
            (Kind::Op(Op::NotEqual), _) => 1.0 - EQUALITY,
            (Kind::Call(_), [value, list @ ..]) if condition.calls("in") => {
                (self.equality(value) * list.len() as f64).min(1.0)
            }
            _ => OTHER,
        }
    }

    /// Returns the share of rows in which an expression has one given value.
    fn equality(&self, value: &Expr) -> f64 {
        let column = self.value(value);
        if column.is_measured { 1.0 / column.domain } else { EQUALITY }
    }

    fn compare(&mut self, value: &Expr, op: Op, constant: &Expr) -> f64 {
        let equality = self.equality(value);
        let column = value.unwidened().as_column().map(|column| &mut self.columns[column]);
        match (op, column) {
            (Op::NotEqual, _) => (1.0 - equality).max(0.01),
            (Op::Equal, None) => equality,
            (Op::Equal, Some(column)) => {
                column.domain = (column.domain * equality).max(1.0);
                equality
            }
            (_, None) => OTHER,
            (_, Some(column)) => {
                let Some(((low, high), bound)) = column.range.zip(constant.as_literal().and_then(number)) else {
                    return OTHER;
                };
                let is_upper_bound = matches!(op, Op::Less | Op::LessOrEqual);
                let kept = if is_upper_bound { (low, high.min(bound)) } else { (low.max(bound), high) };
                if high <= low || kept.1 < kept.0 {
                    // The range may be that of a sample, so a bound outside it does not prove that no row passes.
                    return OTHER;
                }
                let share = ((kept.1 - kept.0) / (high - low)).max(1.0 / column.domain).min(1.0);
                column.range = Some(kept);
                column.domain = (column.domain * share).max(1.0);
                share
            }
        }
    }
}

/// Returns a number, a date in days or a time in its ticks, as a finite double.
pub fn number(value: &ScalarValue) -> Option<f64> {
    match *value {
        ScalarValue::Float32(value) => value.map(f64::from),
        ScalarValue::Float64(value) => value,
        ScalarValue::Decimal128(digits, _, scale) => digits.map(|digits| digits as f64 / 10f64.powi(scale.into())),
        _ => Expr::literal(value.clone()).as_integer().map(|value| value as f64),
    }
    .filter(|value| value.is_finite())
}
