//! Binds operators: arithmetic, comparisons and the tests that SQL writes with words.

use arrow::datatypes::DataType;
use sqlparser::ast::{self, BinaryOperator, UnaryOperator};
use tailrace_common::{Error, Result, types};
use tailrace_expr::functions::{self, arrays, strings};
use tailrace_expr::{Expr, Op};

use super::array::{compare_arrays, is_exact_array};
use super::expr::{ClauseBinder, negated_if, row_fields};
use super::literal;
use crate::syntax::as_parameter;

fn comparison(operator: &BinaryOperator) -> Option<Op> {
    Some(match operator {
        BinaryOperator::Eq => Op::Equal,
        BinaryOperator::NotEq => Op::NotEqual,
        BinaryOperator::Lt => Op::Less,
        BinaryOperator::LtEq => Op::LessOrEqual,
        BinaryOperator::Gt => Op::Greater,
        BinaryOperator::GtEq => Op::GreaterOrEqual,
        _ => return None,
    })
}

/// Returns the operator that `OPERATOR(pg_catalog.=)` or the like names.
fn qualified_operator(parts: &[String]) -> Option<BinaryOperator> {
    use BinaryOperator::*;
    let symbol = match parts {
        [symbol] => symbol,
        [schema, symbol] if schema.eq_ignore_ascii_case("pg_catalog") => symbol,
        _ => return None,
    };
    let arithmetic = [Plus, Minus, Multiply, Divide, Modulo, BitwiseAnd, BitwiseOr, StringConcat];
    let comparisons = [Eq, NotEq, Lt, LtEq, Gt, GtEq];
    let regular = [PGRegexMatch, PGRegexIMatch, PGRegexNotMatch, PGRegexNotIMatch];
    let like = [PGLikeMatch, PGILikeMatch, PGNotLikeMatch, PGNotILikeMatch];
    arithmetic
        .into_iter()
        .chain(comparisons)
        .chain(regular)
        .chain(like)
        .find(|operator| operator.to_string() == *symbol)
}

/// The fields of a row that is written out.
type RowFields<'a> = Vec<&'a ast::Expr>;

/// Returns the fields of both operands, if both are rows that are written out. They must have equally many.
fn rows_of_one_width<'a>(left: &'a ast::Expr, right: &'a ast::Expr) -> Result<Option<(RowFields<'a>, RowFields<'a>)>> {
    match row_fields(left).zip(row_fields(right)) {
        Some((left, right)) if left.len() != right.len() || left.is_empty() => {
            Err(Error::query(format!("a row of {} cannot be compared with one of {}", left.len(), right.len())))
        }
        rows => Ok(rows),
    }
}

impl ClauseBinder<'_, '_, '_> {
    pub fn unary(&mut self, operator: &UnaryOperator, operand: &ast::Expr) -> Result<Expr> {
        match (operator, operand) {
            (UnaryOperator::Not, _) => Ok(self.condition(operand)?.negated()),
            (
                UnaryOperator::Minus,
                ast::Expr::Value(ast::ValueWithSpan { value: number @ ast::Value::Number(..), span: _ }),
            ) => literal::value(number, true),
            (UnaryOperator::Minus, _) => self.expr(operand)?.signed(Op::Negate),
            (UnaryOperator::Plus, _) => {
                self.expr(operand).and_then(|number| number.clone().signed(Op::Negate).and(Ok(number)))
            }
            (other, _) => Err(Error::unsupported(format!("the operator {other}"))),
        }
    }

    pub fn binary(&mut self, left: &ast::Expr, operator: &BinaryOperator, right: &ast::Expr) -> Result<Expr> {
        use BinaryOperator::*;
        let op = match operator {
            And => return Ok(Expr::connect(Op::And, [self.condition(left)?, self.condition(right)?])),
            Or => return Ok(Expr::connect(Op::Or, [self.condition(left)?, self.condition(right)?])),
            PGCustomBinaryOperator(parts) if let Some(named) = qualified_operator(parts) => {
                return self.binary(left, &named, right);
            }
            Plus => Op::Add,
            Minus => Op::Subtract,
            Multiply => Op::Multiply,
            Divide => Op::Divide,
            Modulo => Op::Remainder,
            BitwiseAnd => Op::BitAnd,
            BitwiseOr => Op::BitOr,
            other => match comparison(other) {
                Some(op) => return self.compare(left, op, right),
                None => return self.text_operator(left, operator, right),
            },
        };
        let mut a = self.expr(left)?;
        let mut b = self.expr(right)?;
        // A parameter is an interval if it moves a time, and a number if it scales an interval.
        let partner = |other: &Expr, op| match (&other.ty, op) {
            (DataType::Timestamp(..), Op::Add) => types::INTERVAL,
            (DataType::Date32, Op::Add) => DataType::Int32,
            (DataType::Interval(_), Op::Multiply | Op::Divide) => DataType::Float64,
            (ty, _) => ty.clone(),
        };
        let is_length = |text: &Expr| op != Op::Subtract || functions::interval::constant(text).is_some();
        if self.binder.untyped_parameter(left).is_some() && self.binder.untyped_parameter(right).is_none() {
            a = self.expr_like(left, &partner(&b, op))?;
        } else if self.binder.untyped_parameter(right).is_some() && self.binder.untyped_parameter(left).is_none() {
            // PostgreSQL subtracts a time from a time. A value that is an interval is taken for one all the same.
            let moves = matches!(a.ty, DataType::Timestamp(..)) && op == Op::Subtract && is_length(&b);
            b = self.expr_like(right, &if moves { types::INTERVAL } else { partner(&a, op) })?;
        }
        // A constant in quotes is typed like a parameter.
        if a.ty.is_temporal() && b.as_text().is_some() {
            let ty = if matches!(a.ty, DataType::Timestamp(..)) && is_length(&b) {
                types::INTERVAL
            } else {
                partner(&a, op)
            };
            b = b.cast(&ty)?;
        } else if b.ty.is_temporal() && a.as_text().is_some() {
            a = a.cast(&partner(&b, op))?;
        }
        Expr::binary(op, a, b)
    }

    fn text_operator(&mut self, left: &ast::Expr, operator: &BinaryOperator, right: &ast::Expr) -> Result<Expr> {
        use BinaryOperator::*;
        match operator {
            StringConcat => self.call_of("||", [left, right]),
            Spaceship => self.not_distinct(left, right),
            PGRegexMatch | PGRegexIMatch | PGRegexNotMatch | PGRegexNotIMatch => {
                let mut args = vec![self.expr_like(left, &DataType::Utf8)?, self.expr_like(right, &DataType::Utf8)?];
                args.extend(matches!(operator, PGRegexIMatch | PGRegexNotIMatch).then(|| Expr::literal("i")));
                Ok(negated_if(matches!(operator, PGRegexNotMatch | PGRegexNotIMatch), self.call("regexp_like", args)?))
            }
            PGLikeMatch | PGILikeMatch | PGNotLikeMatch | PGNotILikeMatch => {
                let any_case = matches!(operator, PGILikeMatch | PGNotILikeMatch);
                self.like(left, right, None, any_case, matches!(operator, PGNotLikeMatch | PGNotILikeMatch))
            }
            BitwiseXor => Err(Error::unsupported("the operator ^").hint("use power(a, b)")),
            other => Err(Error::unsupported(format!("the operator {other}"))),
        }
    }

    /// Binds a comparison. Rows are compared field by field, and the first pair that differs decides.
    fn compare(&mut self, left: &ast::Expr, op: Op, right: &ast::Expr) -> Result<Expr> {
        let Some((left, right)) = rows_of_one_width(left, right)? else {
            return match self.pair(left, right)? {
                (left, right)
                    if matches!(op, Op::Equal | Op::NotEqual) && [&left, &right].into_iter().any(is_exact_array) =>
                {
                    compare_arrays(op, left, right)
                }
                (left, right) => Expr::binary(op, left, right),
            };
        };
        let pairs =
            left.into_iter().zip(right).map(|(left, right)| self.pair(left, right)).collect::<Result<Vec<_>>>()?;
        let test = |op, (left, right): &(Expr, Expr)| Expr::binary(op, left.clone(), right.clone());
        if let Op::Equal | Op::NotEqual = op {
            let tests = pairs.iter().map(|pair| test(op, pair)).collect::<Result<Vec<_>>>()?;
            return Ok(Expr::connect(if op == Op::Equal { Op::And } else { Op::Or }, tests));
        }
        let strict = if matches!(op, Op::Less | Op::LessOrEqual) { Op::Less } else { Op::Greater };
        pairs.iter().rev().skip(1).try_fold(test(op, &pairs[pairs.len() - 1])?, |later, pair| {
            Ok(Expr::connect(Op::Or, [test(strict, pair)?, Expr::connect(Op::And, [test(Op::Equal, pair)?, later])]))
        })
    }

    /// Binds `IS [NOT] NULL`. A row that is written out is NULL if all its fields are, and is not NULL if none is.
    pub fn null_test(&mut self, operand: &ast::Expr, is_negated: bool) -> Result<Expr> {
        let fields = row_fields(operand).filter(|_| self.binder.revision.tests_fields_for_null());
        let operands = self.exprs(fields.unwrap_or_else(|| vec![operand]))?;
        Ok(Expr::connect(Op::And, operands.into_iter().map(|operand| negated_if(is_negated, operand.is_null()))))
    }

    pub fn truth_test(&mut self, operand: &ast::Expr, truth: bool, is_negated: bool) -> Result<Expr> {
        Ok(negated_if(is_negated, negated_if(!truth, self.condition(operand)?).is_true()))
    }

    pub fn not_distinct(&mut self, left: &ast::Expr, right: &ast::Expr) -> Result<Expr> {
        let Some((left, right)) = rows_of_one_width(left, right)? else {
            return self.pair(left, right).and_then(|(left, right)| Expr::not_distinct(left, right));
        };
        let tests = left.into_iter().zip(right).map(|(left, right)| self.not_distinct(left, right));
        Ok(Expr::connect(Op::And, tests.collect::<Result<Vec<_>>>()?))
    }

    pub fn between(&mut self, value: &ast::Expr, low: &ast::Expr, high: &ast::Expr) -> Result<Expr> {
        if row_fields(value).is_some() {
            let tests = [self.compare(value, Op::GreaterOrEqual, low)?, self.compare(value, Op::LessOrEqual, high)?];
            return Ok(Expr::connect(Op::And, tests));
        }
        let all = self.alike(&[value, low, high])?;
        let bound = |op, index: usize| Expr::binary(op, all[0].clone(), all[index].clone());
        Ok(Expr::connect(Op::And, [bound(Op::GreaterOrEqual, 1)?, bound(Op::LessOrEqual, 2)?]))
    }

    pub fn in_list(&mut self, value: &ast::Expr, list: &[ast::Expr]) -> Result<Expr> {
        if row_fields(value).is_some() {
            let tests = list.iter().map(|row| self.compare(value, Op::Equal, row));
            return Ok(Expr::connect(Op::Or, tests.collect::<Result<Vec<_>>>()?));
        }
        let mut list = self.alike(&Vec::from_iter([value].into_iter().chain(list)))?;
        functions::in_list(list.remove(0), list)
    }

    pub fn like(
        &mut self,
        value: &ast::Expr,
        pattern: &ast::Expr,
        escape: Option<&ast::Expr>,
        any_case: bool,
        is_negated: bool,
    ) -> Result<Expr> {
        let value = self.expr_like(value, &DataType::Utf8)?;
        let pattern = self.expr_like(pattern, &DataType::Utf8)?;
        let escape = escape.map(|escape| {
            let character = self.expr(escape)?.as_text().and_then(|text| text.parse().ok());
            character.ok_or_else(|| Error::query("ESCAPE takes one character in quotes").near("escape"))
        });
        Ok(negated_if(is_negated, strings::like(value, pattern, escape.transpose()?, any_case)?))
    }

    /// Binds `value op ANY (...)` or `ALL`, over a subquery or an array.
    pub fn quantified(
        &mut self,
        value: &ast::Expr,
        operator: &BinaryOperator,
        right: &ast::Expr,
        is_all: bool,
    ) -> Result<Expr> {
        let op = comparison(operator).ok_or_else(|| Error::query("ANY and ALL take a comparison"))?;
        // `ALL` is the negation of `ANY` with the opposite comparison.
        let any = if is_all { op.opposite() } else { op };
        match right {
            ast::Expr::Nested(inner) => self.quantified(value, operator, inner, is_all),
            ast::Expr::Subquery(query) => {
                self.compare_any(value, any, query, is_all, self.binder.revision.joins_quantified())
            }
            ast::Expr::Array(array) if any == Op::Equal && !array.elem.is_empty() => {
                Ok(negated_if(is_all, self.in_list(value, &array.elem)?))
            }
            _ => {
                let mut bound = self.expr(value)?;
                let list = self.expr_like(right, &types::array_of(bound.ty.clone()))?;
                if let (Some(_), DataType::List(item)) = (as_parameter(value), &list.ty) {
                    bound = self.expr_like(value, item.data_type())?;
                }
                // Each element of a parameter is compared as a constant, so text takes the type of the value.
                let parameters = self.binder.parameters;
                let context = self.binder.context;
                let position = as_parameter(right).filter(|_| any == Op::Equal);
                if let Some(elements) = position.and_then(|position| parameters.elements(position, &list.ty, context)) {
                    return Ok(negated_if(is_all, functions::in_list(bound, elements)?));
                }
                arrays::quantified(bound, op, list, is_all, context)
            }
        }
    }
}
