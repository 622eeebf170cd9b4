//! Constructors of expressions that check their operands' types and convert them.

use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::TimeUnit;
use tailrace_common::types::{self, INTERVAL, MAX_DIGITS, WIDE};
use tailrace_common::{Error, Result};

use super::{Expr, Kind, Op, ScalarValue, cast, interval};

impl Expr {
    /// Makes `CAST(self AS ty)`.
    pub fn cast(self, ty: &DataType) -> Result<Expr> {
        cast::build(self, ty, false)
    }

    /// Makes `TRY_CAST(self AS ty)`.
    pub fn try_cast(self, ty: &DataType) -> Result<Expr> {
        cast::build(self, ty, true)
    }

    /// Reinterprets an integer as another type: see [`Op::Retype`].
    pub fn retype(self, ty: DataType) -> Expr {
        if self.ty == ty { self } else { Expr::op(Op::Retype, [self], ty) }
    }

    /// Checks that the expression is a BOOLEAN, or a NULL that can become one.
    pub fn condition(self) -> Result<Expr> {
        match self.ty {
            Boolean | Null => self.cast(&Boolean),
            _ => Err(Error::query(format!("a condition must be BOOLEAN, not {}", types::name(&self.ty)))),
        }
    }

    /// Makes `NOT self`, of a condition.
    pub fn negated(self) -> Expr {
        Expr::op(Op::Not, [self], Boolean)
    }

    /// Makes `self IS NULL`.
    pub fn is_null(self) -> Expr {
        match self.as_literal() {
            Some(value) => Expr::literal(value.is_null()),
            None => Expr::op(Op::IsNull, [self], Boolean),
        }
    }

    /// Makes `self IS TRUE`, of a condition.
    pub fn is_true(self) -> Expr {
        Expr::op(Op::IsTrue, [self], Boolean)
    }

    /// Joins conditions with `AND` or `OR`.
    pub fn connect(op: Op, conditions: impl IntoIterator<Item = Expr>) -> Expr {
        let flatten = |expr: Expr| if expr.kind == Kind::Op(op) { expr.args } else { vec![expr] };
        let mut conditions: Vec<Expr> = conditions.into_iter().flat_map(flatten).collect();
        match conditions.len() {
            0 => Expr::literal(op == Op::And),
            1 => conditions.remove(0),
            _ => Expr::op(op, conditions, Boolean),
        }
    }

    /// Makes `CASE WHEN condition THEN self END`.
    pub fn only_if(self, condition: Expr) -> Expr {
        let ty = self.ty.clone();
        Expr::op(Op::Case, [condition, self, Expr::null(&ty)], ty)
    }

    /// Given the conditions under which argument number `index` is evaluated, makes them those of the next argument.
    /// `arg` is the value of the former.
    pub fn guard_after(&self, index: usize, arg: &Expr, guards: &mut Vec<Expr>) {
        let guard = match self.kind {
            Kind::Op(Op::And) => Some(arg.clone().negated().is_true().negated()),
            Kind::Op(Op::Or) => Some(arg.clone().is_true().negated()),
            Kind::Op(Op::Coalesce) => Some(arg.clone().is_null()),
            Kind::Op(Op::Case) if index.is_multiple_of(2) => Some(arg.clone().is_true()),
            // What follows a branch is reached if its condition was not true.
            Kind::Op(Op::Case) => guards.pop().map(Expr::negated),
            _ => None,
        };
        guards.extend(guard);
    }

    /// Times of two precisions are compared as the finer, and only past its range as the coarser. If this is such a
    /// comparison, returns the first of the two.
    pub fn at_finer_precision(&self) -> Option<&Expr> {
        let (Kind::Op(Op::Coalesce), [near, far]) = (&self.kind, &self.args[..]) else { return None };
        (near.kind == far.kind && near.args.first()?.ty.is_temporal()).then_some(near)
    }

    /// Makes a `CASE`. It has a value for each condition, and then the value for `ELSE`.
    pub fn case(conditions: Vec<Expr>, values: Vec<Expr>) -> Result<Expr> {
        let values = Expr::unify(values, "the branches of CASE")?;
        let ty = values[0].ty.clone();
        if ty == Null {
            return Ok(Expr::null(&Null));
        }
        if !types::is_scalar(&ty) {
            return super::nested_case::build(conditions, values);
        }
        let mut conditions = conditions.into_iter();
        let mut args = vec![];
        for value in values {
            args.extend(conditions.next().map(Expr::condition).transpose()?);
            args.push(value);
        }
        Ok(Expr::op(Op::Case, args, ty))
    }

    /// Makes `COALESCE(values)`.
    pub fn coalesce(values: Vec<Expr>) -> Result<Expr> {
        let values = Expr::unify(values, "the arguments of COALESCE")?;
        let ty = values[0].ty.clone();
        if types::is_scalar(&ty) {
            return Ok(Expr::op(Op::Coalesce, values, ty));
        }
        let present = values[..values.len() - 1].iter().map(|value| value.clone().is_null().negated());
        Expr::case(present.collect(), values)
    }

    /// Converts expressions to one type. Constants in quotes take the type of the others.
    pub fn unify(exprs: Vec<Expr>, what: &str) -> Result<Vec<Expr>> {
        let ty = Expr::common_type(&exprs, what)?;
        exprs.into_iter().map(|expr| expr.cast(&ty)).collect()
    }

    /// Returns the type that [`Expr::unify`] converts to. An error calls the expressions `what`.
    pub fn common_type(exprs: &[Expr], what: &str) -> Result<DataType> {
        let mut ty = Null;
        let (constants, others): (Vec<_>, Vec<_>) = exprs.iter().partition(|expr| expr.as_literal().is_some());
        let (texts, constants): (Vec<_>, Vec<_>) = constants.into_iter().partition(|expr| expr.ty == Utf8);
        let variable = others.iter().any(|expr| expr.ty != Null);
        for expr in others.iter().chain(&constants) {
            // A constant that fits a column's type leaves the column as it is.
            let fits = match (expr.as_integer(), types::integer_range(&ty)) {
                (Some(v), Some((low, high))) => expr.ty.is_integer() && ty.is_integer() && (low..=high).contains(&v),
                _ => ty == Float32 && expr.as_literal().is_some() && types::digits(&expr.ty).is_some(),
            };
            if !(fits && variable) {
                ty = types::common(&ty, &expr.ty).ok_or_else(|| mismatch(what, &ty, &expr.ty))?;
            }
        }
        let has_time = |text: &&Expr| text.as_text().is_some_and(|text| text.contains(':'));
        Ok(match ty {
            Null if !texts.is_empty() => Utf8,
            Date32 if texts.iter().any(has_time) => types::TIMESTAMP,
            _ => ty,
        })
    }

    /// Returns the value that comparisons use. For an interval that is its length, with months of 30 days.
    pub fn comparable(self) -> Result<Expr> {
        match &self.ty {
            Interval(_) => Ok(interval::to_nanos(self)),
            Null => self.cast(&Boolean),
            ty if types::is_scalar(ty) => Ok(self),
            ty => Err(Error::unsupported(format!("comparing or grouping by {}", types::name(ty)))
                .hint("use its fields or elements instead")),
        }
    }

    /// Normalises a value for use as a key, so that equal values have the same bits.
    pub fn into_key(self) -> Result<Expr> {
        match self.ty {
            Interval(_) => Ok(interval::from_nanos(self.comparable()?)),
            _ => self.comparable(),
        }
    }

    /// Makes a comparison or an arithmetic operation, and converts its operands to a common type.
    pub fn binary(op: Op, left: Expr, right: Expr) -> Result<Expr> {
        let what = format!("the operands of {}", op.symbol().unwrap_or_default());
        if op.compares() {
            let args = [left, right];
            let ty = Expr::common_type(&args, &what)?;
            if let Some(roomier) = args.iter().find_map(|arg| roomier(arg, &ty)) {
                // A value that does not fit the common type is far from every value that does.
                let (near, far) = (args.clone().map(|arg| arg.try_cast(&ty)), args.map(|arg| arg.cast(&roomier)));
                let compare = |[a, b]: [Result<Expr>; 2]| Result::<_>::Ok(Expr::op(op, [a?, b?], Boolean));
                return Expr::coalesce(vec![compare(near)?, compare(far)?]);
            }
            let [left, right] = args;
            let args = Expr::unify(vec![left, right], &what)?.into_iter().map(Expr::comparable);
            return Ok(Expr::op(op, args.collect::<Result<Vec<_>>>()?, Boolean));
        }
        if left.ty.is_temporal() || right.ty.is_temporal() {
            return interval::arithmetic(op, left, right);
        }
        let args = [left, right];
        let bitwise = matches!(op, Op::BitAnd | Op::BitOr | Op::BitXor);
        match Expr::common_type(&args, &what)? {
            Null => Ok(Expr::null(&Null)),
            Decimal128(..) if !bitwise => decimal(op, args),
            ty if ty.is_integer() || (ty.is_floating() && !bitwise) => {
                // A constant widens a narrow integer here, so that `tiny * 100` does not overflow.
                let widen = |ty, arg: &Expr| if arg.ty.is_integer() { DataType::max(ty, arg.ty.clone()) } else { ty };
                let ty = if ty.is_integer() { args.iter().fold(ty, widen) } else { ty };
                let [left, right] = args;
                Ok(Expr::op(op, [left.cast(&ty)?, right.cast(&ty)?], ty))
            }
            ty => Err(Error::query(format!("{what} cannot be {}", types::name(&ty))).hint("convert them with CAST")),
        }
    }

    /// Makes `-self` for [`Op::Negate`], and `abs(self)` for [`Op::Abs`].
    pub fn signed(self, op: Op) -> Result<Expr> {
        let ty = self.ty.clone();
        if op == Op::Negate
            && let Some(Ok(value)) = self
                .as_literal()
                .filter(|v| v.data_type().is_floating() || *v != &minimum(&ty))
                .map(ScalarValue::arithmetic_negate)
        {
            return Ok(Expr::literal(value));
        }
        match ty {
            Null => Ok(self),
            Interval(_) if op == Op::Negate => interval::arithmetic(Op::Multiply, self, Expr::literal(-1)),
            Interval(_) => Ok(interval::from_nanos(Expr::op(op, [interval::to_nanos(self)], WIDE))),
            _ if ty.is_numeric() => Ok(Expr::op(op, [self], ty)),
            _ => Err(Error::query(format!("{} has no sign", types::name(&ty))).hint("convert it with CAST")),
        }
    }

    /// Makes `left IS NOT DISTINCT FROM right`.
    pub fn not_distinct(left: Expr, right: Expr) -> Result<Expr> {
        let both_null = Expr::connect(Op::And, [left.clone().is_null(), right.clone().is_null()]);
        Ok(Expr::op(Op::Coalesce, [Expr::binary(Op::Equal, left, right)?, both_null], Boolean))
    }
}

/// Returns a coarser type with a wider range, if one side of a comparison might not fit the sides' common type.
fn roomier(side: &Expr, common: &DataType) -> Option<DataType> {
    let coarser = match (&side.ty, common) {
        (Timestamp(TimeUnit::Microsecond, _) | Date32, Timestamp(TimeUnit::Nanosecond, zone)) => {
            Timestamp(TimeUnit::Microsecond, zone.clone())
        }
        (_, Decimal128(precision, scale)) => {
            let (side_precision, side_scale) = types::digits(&side.ty)?;
            (side_precision - side_scale > precision - *scale as u8).then_some(Float64)?
        }
        _ => return None,
    };
    let fits = side.as_literal().is_some() && side.clone().cast(common).is_ok_and(|cast| cast.as_literal().is_some());
    (!fits).then_some(coarser)
}

/// Returns the least value of a type, whose negation may overflow.
fn minimum(ty: &DataType) -> ScalarValue {
    if *ty == INTERVAL { ScalarValue::Null } else { ScalarValue::min(ty).unwrap_or(ScalarValue::Null) }
}

fn mismatch(what: &str, a: &DataType, b: &DataType) -> Error {
    Error::query(format!("{what} mix {} and {}", types::name(a), types::name(b)))
        .hint("convert one with CAST or TRY_CAST")
}

/// Makes an arithmetic operation on decimals. Past 38 digits, a product or a quotient gives up places, down to six.
fn decimal(op: Op, args: [Expr; 2]) -> Result<Expr> {
    const LEAST_PLACES: u8 = 6;
    let common = Expr::common_type(&args, "")?;
    let [left, right] = args.map(|arg| {
        let (precision, scale) = match arg.as_integer() {
            Some(value) => (value.unsigned_abs().max(1).ilog10() as u8 + 1, 0),
            None => types::digits(&arg.ty).or(types::digits(&common)).unwrap_or_default(),
        };
        arg.cast(&Decimal128(precision, scale as i8))
    });
    let (left, right) = (left?, right?);
    let ((p1, s1), (p2, s2)) =
        (types::digits(&left.ty).unwrap_or_default(), types::digits(&right.ty).unwrap_or_default());
    let (whole, scale) = match op {
        Op::Multiply => (p1 - s1 + p2 - s2, s1 + s2),
        Op::Divide => (p1 - s1 + s2, (s1 + p2 + 1).max(LEAST_PLACES)),
        _ => ((p1 - s1).max(p2 - s2) + 1, s1.max(s2)),
    };
    if matches!(op, Op::Multiply | Op::Divide) {
        let keep = if op == Op::Divide { LEAST_PLACES } else { LEAST_PLACES.max(s1).max(s2) };
        let scale = scale.min(MAX_DIGITS.saturating_sub(whole).max(keep));
        return Ok(Expr::op(op, [left, right], Decimal128((whole + scale).clamp(1, MAX_DIGITS), scale as i8)));
    }
    let ty = Decimal128((whole + scale).min(MAX_DIGITS), scale as i8);
    Ok(Expr::op(op, [left.cast(&ty)?, right.cast(&ty)?], ty))
}
