//! DataFusion's expressions as ours, typed from the leaves up.

use arrow::datatypes::DataType;
use datafusion_common::DFSchema;
use datafusion_expr::{self as df, Operator};
use tailrace_plan::error::Anchor;
use tailrace_plan::expr::{Expr, Op, ScalarValue};
use tailrace_plan::functions::{self, Context, strings};
use tailrace_plan::node::SortKey;
use tailrace_plan::source::Column;
use tailrace_plan::{Error, Result, types};

use super::subquery::References;
use crate::group_window;
use crate::tokens::{ASOF, VERSION};

/// The most nodes in an expression, once `BETWEEN`, `IN` and the like are written out.
const MAX_NODES: usize = 100_000;

/// The columns that an expression may name: as DataFusion knows them, and as we do.
pub struct Scope<'a> {
    pub schema: &'a DFSchema,
    pub columns: &'a [Column],
    pub context: &'a Context,
    /// Where the first of the schema's stands in `columns`.
    pub first: usize,
    /// Where those of outer queries stand.
    pub outer: References,
    /// The value of each subquery.
    pub subqueries: &'a [(df::Expr, Expr)],
}

/// A whole number is an INT if it fits one, as in PostgreSQL.
pub fn literal(value: &ScalarValue, context: &Context) -> Result<Expr> {
    Ok(Expr::literal(match value {
        ScalarValue::Int64(Some(number)) if let Ok(small) = i32::try_from(*number) => small.into(),
        // A number of more than 38 digits is a DOUBLE.
        ScalarValue::Decimal256(Some(digits), _, scale) => {
            ScalarValue::Float64(format!("{digits}e{}", -i32::from(*scale)).parse().ok())
        }
        _ => value
            .cast_to(&types::canonical(&value.data_type(), context.zone))
            .map_err(|error| Error::query(error.message()))?,
    }))
}

/// A call of a function, or of an operator by its symbol.
pub fn call(name: &str, args: Vec<Expr>, context: &Context) -> Result<Expr> {
    let op = [Op::Add, Op::Subtract, Op::Multiply, Op::Divide, Op::Remainder]
        .into_iter()
        .find(|op| op.symbol() == Some(name));
    match (op, <[Expr; 2]>::try_from(args)) {
        (Some(op), Ok([left, right])) => Expr::binary(op, left, right),
        (_, Ok([cast, _])) if name == crate::rewrite::NAMED_CAST => Ok(cast),
        (_, args) => {
            let call = functions::call(name, args.map_or_else(|args| args, Vec::from), context)?;
            // A user's function gives its instants in the zone that it was registered under.
            if context.functions.scalar(name).is_some() { call.in_zone(context.zone) } else { Ok(call) }
        }
    }
}

/// The place of the first column in an expression.
pub fn anchor(expr: &df::Expr) -> Option<Anchor> {
    let spans = expr.column_refs().into_iter().filter_map(|column| column.spans().first());
    spans.map(|span| (span.start.line, span.start.column)).min().map(|(line, column)| Anchor::At(line, column))
}

impl<'a> Scope<'a> {
    pub fn new(schema: &'a DFSchema, columns: &'a [Column], context: &'a Context) -> Scope<'a> {
        Scope { schema, columns, context, first: 0, outer: vec![], subqueries: &[] }
    }
    pub fn lower(&self, expr: &df::Expr) -> Result<Expr> {
        let lowered = self.lower_node(expr).map_err(|error| anchor(expr).into_iter().fold(error, Error::anchored))?;
        if matches!(expr, df::Expr::BinaryExpr(_)) || lowered.size() <= MAX_NODES {
            return Ok(lowered);
        }
        Err(Error::query(format!("an expression has more than {MAX_NODES} parts, which is the limit")))
    }

    pub fn lower_all<'e>(&self, exprs: impl IntoIterator<Item = &'e df::Expr>) -> Result<Vec<Expr>> {
        exprs.into_iter().map(|expr| self.lower(expr)).collect()
    }

    pub fn sort_keys(&self, keys: &[df::SortExpr]) -> Result<Vec<SortKey>> {
        let key = |key: &df::SortExpr| {
            let value = self.lower(&key.expr)?;
            let value = if value.ty.is_nested() { value } else { value.comparable()? };
            Ok(SortKey { value, descending: !key.asc, nulls_first: key.nulls_first })
        };
        keys.iter().map(key).collect()
    }

    fn lower_node(&self, expr: &df::Expr) -> Result<Expr> {
        use df::Expr::*;
        let negate = |negated: bool, test: Expr| if negated { test.negated() } else { test };
        let condition = |inner: &df::Expr| self.lower(inner)?.condition();
        Ok(match expr {
            Alias(alias) => self.lower(&alias.expr)?,
            Column(column) | OuterReferenceColumn(_, column) => {
                // UNNEST names the tables to its left as outer ones.
                let index = match self.outer.iter().find(|(own, _)| own == column && !matches!(expr, Column(_))) {
                    Some((_, index)) => *index,
                    None => {
                        self.first
                            + self
                                .schema
                                .index_of_column(column)
                                .map_err(|error| crate::errors::translate(error, &[]))?
                    }
                };
                Expr::column(index, self.columns[index].ty.clone())
            }
            // Only a statement that is being described has one.
            Placeholder(own) => Expr::null(
                &own.field
                    .as_ref()
                    .map_or(DataType::Null, |field| types::canonical(field.data_type(), self.context.zone)),
            ),
            Literal(value, _) => literal(value, self.context)?,
            BinaryExpr(binary) => self.binary(binary.op, self.lower(&binary.left)?, self.lower(&binary.right)?)?,
            Like(like) => negate(
                like.negated,
                strings::like(
                    self.lower(&like.expr)?,
                    self.lower(&like.pattern)?,
                    like.escape_char,
                    like.case_insensitive,
                )?,
            ),
            Not(inner) => condition(inner)?.negated(),
            IsNull(inner) | IsUnknown(inner) => self.lower(inner)?.is_null(),
            IsNotNull(inner) | IsNotUnknown(inner) => self.lower(inner)?.is_null().negated(),
            IsTrue(inner) => condition(inner)?.is_true(),
            IsFalse(inner) => condition(inner)?.negated().is_true(),
            IsNotTrue(inner) => condition(inner)?.is_true().negated(),
            IsNotFalse(inner) => condition(inner)?.negated().is_true().negated(),
            Negative(inner) => self.lower(inner)?.signed(Op::Negate)?,
            Between(between) => {
                let value = self.lower(&between.expr)?;
                let from = Expr::binary(Op::GreaterOrEqual, value.clone(), self.lower(&between.low)?)?;
                negate(
                    between.negated,
                    Expr::connect(Op::And, [from, Expr::binary(Op::LessOrEqual, value, self.lower(&between.high)?)?]),
                )
            }
            Case(case) => {
                let subject = case.expr.as_ref().map(|subject| self.lower(subject)).transpose()?;
                let test = |when: &df::Expr| {
                    subject
                        .clone()
                        .map_or_else(|| self.lower(when), |subject| Expr::binary(Op::Equal, subject, self.lower(when)?))
                };
                let conditions = case.when_then_expr.iter().map(|(when, _)| test(when)).collect::<Result<_>>()?;
                let mut values = self.lower_all(case.when_then_expr.iter().map(|(_, then)| then.as_ref()))?;
                values.push(
                    case.else_expr
                        .as_ref()
                        .map_or(Ok(Expr::null(&DataType::Null)), |otherwise| self.lower(otherwise))?,
                );
                Expr::case(conditions, values)?
            }
            Cast(cast) => self.lower(&cast.expr)?.cast(&types::canonical(cast.field.data_type(), self.context.zone))?,
            TryCast(cast) => {
                self.lower(&cast.expr)?.try_cast(&types::canonical(cast.field.data_type(), self.context.zone))?
            }
            ScalarFunction(function) if [ASOF, VERSION].contains(&function.name()) => {
                return Err(Error::query("the condition of this join must be terms joined by AND").near("on"));
            }
            ScalarFunction(function) if group_window::part(function.name()).is_some() => {
                let error = Error::query(format!("{} needs its window in GROUP BY", function.name().to_uppercase()));
                return Err(error
                    .hint("or write FROM TUMBLE(table, time, size) ... GROUP BY window_start")
                    .near(function.name()));
            }
            ScalarFunction(function) => call(function.name(), self.lower_all(&function.args)?, self.context)?,
            InList(list) => {
                negate(list.negated, functions::in_list(self.lower(&list.expr)?, self.lower_all(&list.list)?)?)
            }
            AggregateFunction(call) => {
                return Err(Error::query("an aggregate cannot stand here").near(call.func.name()));
            }
            WindowFunction(_) => return Err(Error::query("OVER cannot stand here").near("over")),
            Exists(_) | InSubquery(_) | SetComparison(_) | ScalarSubquery(_) => {
                let found = self.subqueries.iter().find(|(own, _)| own == expr).map(|(_, value)| value.clone());
                found.ok_or_else(|| {
                    Error::unsupported("a subquery in this place").hint("put it in FROM, and join with it")
                })?
            }
            SimilarTo(_) => {
                return Err(Error::unsupported("SIMILAR TO").hint("use ~ with a regular expression").near("similar"));
            }
            other => return Err(Error::unsupported(format!("the expression {other}"))),
        })
    }

    fn binary(&self, operator: Operator, left: Expr, right: Expr) -> Result<Expr> {
        use Operator::*;
        let op = match operator {
            And | Or => {
                return Ok(Expr::connect(
                    if operator == And { Op::And } else { Op::Or },
                    [left.condition()?, right.condition()?],
                ));
            }
            IsNotDistinctFrom => return Expr::not_distinct(left, right),
            IsDistinctFrom => return Expr::not_distinct(left, right).map(Expr::negated),
            RegexMatch | RegexIMatch | RegexNotMatch | RegexNotIMatch => {
                let flags = matches!(operator, RegexIMatch | RegexNotIMatch).then(|| Expr::literal("i"));
                let matches = call("regexp_like", [left, right].into_iter().chain(flags).collect(), self.context)?;
                return Ok(if matches!(operator, RegexMatch | RegexIMatch) { matches } else { matches.negated() });
            }
            other => op_of(other).ok_or_else(|| Error::unsupported(format!("the operator {other}")))?,
        };
        Expr::binary(op, left, right)
    }
}

pub fn op_of(operator: Operator) -> Option<Op> {
    use Operator::*;
    Some(match operator {
        Eq => Op::Equal,
        NotEq => Op::NotEqual,
        Lt => Op::Less,
        LtEq => Op::LessOrEqual,
        Gt => Op::Greater,
        GtEq => Op::GreaterOrEqual,
        Plus => Op::Add,
        Minus => Op::Subtract,
        BitwiseAnd => Op::BitAnd,
        BitwiseOr => Op::BitOr,
        _ => return None,
    })
}
