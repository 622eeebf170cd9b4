//! Typed expressions over the columns of one row.
//!
//! An [`Op`] becomes machine code. A [`Kernel`] runs on whole arrays, between compiled loops.
//! Operands are evaluated from left to right, and `AND`, `OR`, `CASE` and `COALESCE` stop as soon as
//! their value is known: that is what makes a guard protect the expression after it.

pub mod cast;
pub mod interval;
mod nested_case;
mod op;
mod typing;

use arrow::datatypes::DataType;
pub use datafusion_common::ScalarValue;
use serde::{Deserialize, Serialize};
use tailrace_common::{text, types};

pub use self::op::Op;
use crate::kernel::{Body, ColumnarValue, Kernel, Purity};

/// The name of the kernel that checks the changes to a keyed table, and returns its first argument.
pub const GUARD: &str = "guard";
/// The name of the kernel for `now()`, where that is not a constant.
pub const NOW: &str = "now";

/// An expression and its type. The constructors that check and convert types are in `typing`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Expr {
    /// What is computed.
    pub kind: Kind,
    /// The operands, or a call's arguments.
    pub args: Vec<Expr>,
    /// The type of the result.
    #[serde(with = "tailrace_common::wire")]
    pub ty: DataType,
}

/// What an [`Expr`] computes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Kind {
    /// A column of the input, by position.
    Column(usize),
    /// A constant value.
    Literal(#[serde(with = "tailrace_common::wire")] ScalarValue),
    /// A compiled operator.
    Op(Op),
    /// A call of a function over arrays.
    Call(Kernel),
}

impl Expr {
    /// Makes a reference to the input's column at `index`.
    pub fn column(index: usize, ty: DataType) -> Expr {
        Expr { kind: Kind::Column(index), args: vec![], ty }
    }

    /// Makes a constant.
    pub fn literal(value: impl Into<ScalarValue>) -> Expr {
        let value = value.into();
        Expr { ty: value.data_type(), kind: Kind::Literal(value), args: vec![] }
    }

    /// Makes a NULL of the given type.
    pub fn null(ty: &DataType) -> Expr {
        let value = ScalarValue::try_new_null(ty).unwrap_or(ScalarValue::Null);
        Expr { kind: Kind::Literal(value), args: vec![], ty: ty.clone() }
    }

    /// Applies an operator to operands that already have the right types.
    pub fn op(op: Op, args: impl Into<Vec<Expr>>, ty: DataType) -> Expr {
        Expr { kind: Kind::Op(op), args: args.into(), ty }
    }

    /// Makes a call of a kernel. The call is folded to a constant if its arguments are constants and it succeeds.
    pub fn call(name: &str, purity: Purity, args: impl Into<Vec<Expr>>, ty: DataType, body: Body) -> Expr {
        let (args, kernel): (Vec<Expr>, _) = (args.into(), Kernel { name: name.into(), purity, body });
        let constant = |arg: &Expr| arg.as_literal().cloned().map(ColumnarValue::Scalar);
        if purity != Purity::Volatile
            && let Some(constants) = args.iter().map(constant).collect::<Option<Vec<_>>>()
            && let Ok(array) = kernel.run(&constants, 1)
            && let Ok(value) = ScalarValue::try_from_array(&array, 0)
        {
            return Expr { kind: Kind::Literal(value), args: vec![], ty };
        }
        Expr { kind: Kind::Call(kernel), args, ty }
    }

    /// Returns the value of a constant.
    pub fn as_literal(&self) -> Option<&ScalarValue> {
        if let Kind::Literal(value) = &self.kind { Some(value) } else { None }
    }

    /// Returns the position of a column.
    pub fn as_column(&self) -> Option<usize> {
        if let Kind::Column(index) = self.kind { Some(index) } else { None }
    }

    /// Returns the value of a constant whose type is stored as an integer of at most 64 bits.
    pub fn as_integer(&self) -> Option<i64> {
        match *self.as_literal()? {
            ScalarValue::Int8(v) => v.map(i64::from),
            ScalarValue::Int16(v) => v.map(i64::from),
            ScalarValue::Int32(v) | ScalarValue::Date32(v) => v.map(i64::from),
            ScalarValue::Int64(v)
            | ScalarValue::TimestampMicrosecond(v, _)
            | ScalarValue::TimestampNanosecond(v, _) => v,
            _ => None,
        }
    }

    /// Returns the value of a text constant.
    pub fn as_text(&self) -> Option<&str> {
        self.as_literal()?.try_as_str()?
    }

    /// Returns true if this is a call of the kernel with this name.
    pub fn calls(&self, name: &str) -> bool {
        matches!(&self.kind, Kind::Call(kernel) if kernel.name == name)
    }

    /// Returns true if `test` holds for this expression or for any part of it.
    pub fn any(&self, test: &mut impl FnMut(&Expr) -> bool) -> bool {
        test(self) || self.args.iter().any(|arg| arg.any(test))
    }

    /// Returns the columns that the expression reads, with repeats.
    pub fn columns(&self) -> Vec<usize> {
        let mut found = vec![];
        self.any(&mut |expr| {
            found.extend(expr.as_column());
            false
        });
        found
    }

    /// Counts the expression's nodes.
    pub fn size(&self) -> usize {
        1 + self.args.iter().map(Expr::size).sum::<usize>()
    }

    /// Returns true if some row could make the expression fail.
    pub fn can_fail(&self) -> bool {
        use Op::*;
        self.any(&mut |expr| match &expr.kind {
            Kind::Op(Add | Subtract | Multiply | Divide | Remainder | Negate | Abs) => !expr.ty.is_floating(),
            Kind::Op(Cast) => expr.ty != DataType::Float64 && std::ptr::eq(expr.unzoned(), expr),
            Kind::Call(kernel) => kernel.purity != Purity::Total,
            _ => false,
        })
    }

    /// Returns true if the expression needs no guard, because it either never fails or fails on every row alike.
    pub fn is_safe(&self) -> bool {
        let widens = self.kind == Kind::Op(Op::Cast)
            && match (types::digits(&self.args[0].ty), types::digits(&self.ty)) {
                (Some((p1, s1)), Some((p2, s2))) => p2 - s2 >= p1 - s1 && s2 >= s1,
                _ => self.args[0].ty == DataType::Date32 || !std::ptr::eq(self.unzoned(), self),
            };
        let alone = Expr { kind: self.kind.clone(), args: vec![], ty: self.ty.clone() };
        let is_constant = || self.columns().is_empty() && !self.is_volatile();
        ((widens || !alone.can_fail()) && self.args.iter().all(Expr::is_safe)) || is_constant()
    }

    /// Returns true if the expression may give different values for the same row.
    pub fn is_volatile(&self) -> bool {
        self.any(&mut |expr| matches!(&expr.kind, Kind::Call(kernel) if kernel.purity == Purity::Volatile))
    }

    /// Returns true if the expression calls `now()`.
    pub fn reads_clock(&self) -> bool {
        self.any(&mut |expr| expr.calls(NOW))
    }

    /// Strips the casts that only show an instant in another time zone.
    pub fn unzoned(&self) -> &Expr {
        match (&self.kind, self.args.first().map(|arg| &arg.ty), &self.ty) {
            (Kind::Op(Op::Cast), Some(DataType::Timestamp(from, Some(_))), DataType::Timestamp(to, Some(_)))
                if from == to =>
            {
                self.args[0].unzoned()
            }
            _ => self,
        }
    }

    /// Strips the casts that only make room for more digits before the point, or only change a time zone.
    pub fn unwidened(&self) -> &Expr {
        let digits = || types::digits(&self.args[0].ty).zip(types::digits(&self.ty));
        match self.kind {
            Kind::Op(Op::Cast) if digits().is_some_and(|((p1, s1), (p2, s2))| s1 == s2 && p1 <= p2) => {
                self.args[0].unwidened()
            }
            _ => self.unzoned(),
        }
    }

    /// Returns the two sides of an equality.
    pub fn as_equality(&self) -> Option<(&Expr, &Expr)> {
        (self.kind == Kind::Op(Op::Equal)).then(|| (&self.args[0], &self.args[1]))
    }

    /// Returns a column and some constants, if this condition says that the column equals one of them.
    pub fn as_choice(&self) -> Option<(usize, Vec<Expr>)> {
        if self.calls("in") {
            return Some((self.args[0].unwidened().as_column()?, self.args[1..].to_vec()));
        }
        if self.kind == Kind::Op(Op::Or) {
            let (columns, values): (Vec<_>, Vec<_>) = self.args.iter().map(Expr::as_choice).collect::<Option<_>>()?;
            return columns.iter().all(|column| *column == columns[0]).then(|| (columns[0], values.concat()));
        }
        let (a, b) = self.as_equality()?;
        let (column, value) = if a.as_literal().is_some() { (b, a) } else { (a, b) };
        Some((column.unwidened().as_column()?, vec![value.as_literal().map(|_| value.clone())?]))
    }

    /// Returns a copy with each column replaced by an expression.
    pub fn substitute(&self, replacement: &impl Fn(usize, &DataType) -> Expr) -> Expr {
        match self.kind {
            Kind::Column(index) => replacement(index, &self.ty),
            _ => Expr {
                kind: self.kind.clone(),
                args: self.args.iter().map(|arg| arg.substitute(replacement)).collect(),
                ty: self.ty.clone(),
            },
        }
    }

    /// Returns a copy with each column renumbered.
    pub fn renumber(&self, position: impl Fn(usize) -> usize) -> Expr {
        self.substitute(&|index, ty| Expr::column(position(index), ty.clone()))
    }

    /// Splits an `AND` into its operands, in order. Any other condition is its own only conjunct.
    pub fn conjuncts(self) -> Vec<Expr> {
        match self.kind {
            Kind::Op(Op::And) => self.args.into_iter().flat_map(Expr::conjuncts).collect(),
            _ => vec![self],
        }
    }

    /// Writes the expression as SQL, given the columns' names. Stored outlines hold this text, so its wording must not
    /// change.
    pub fn show(&self, names: &[String]) -> String {
        const MAX_BYTES: usize = 400;
        let args = || self.args.iter().map(|arg| arg.show(names));
        let list = || args().collect::<Vec<_>>().join(", ");
        let operand = |arg: &Expr| match arg.kind {
            Kind::Op(op) if op.symbol().is_some() => format!("({})", arg.show(names)),
            _ => arg.show(names),
        };
        let mut shown = match &self.kind {
            Kind::Column(index) => names[*index].clone(),
            Kind::Literal(value) if value.is_null() => "NULL".into(),
            Kind::Literal(value) if self.ty.is_numeric() || self.ty == DataType::Boolean => text::of_scalar(value),
            Kind::Literal(value) => format!("'{}'", text::of_scalar(value)),
            Kind::Call(kernel) if kernel.name == GUARD => self.args[0].show(names),
            Kind::Call(kernel) => format!("{}({})", kernel.name, list()),
            Kind::Op(op) => match (op, op.symbol()) {
                (_, Some(symbol)) => self.args.iter().map(operand).collect::<Vec<_>>().join(&format!(" {symbol} ")),
                (Op::Retype, _) => list(),
                (Op::Cast, _) => format!("CAST({} AS {})", list(), types::name(&self.ty)),
                (Op::TryCast, _) => format!("TRY_CAST({} AS {})", list(), types::name(&self.ty)),
                (Op::Not, _) => format!("NOT {}", operand(&self.args[0])),
                (Op::IsNull, _) => format!("{} IS NULL", operand(&self.args[0])),
                (Op::IsTrue, _) => format!("{} IS TRUE", operand(&self.args[0])),
                (Op::Case, _) => {
                    let word = |i| if i + 1 == self.args.len() { "ELSE" } else { ["WHEN", "THEN"][i % 2] };
                    let arms: String = args().enumerate().map(|(i, arg)| format!("{} {arg} ", word(i))).collect();
                    format!("CASE {arms}END")
                }
                _ => format!("{}({})", format!("{op:?}").to_lowercase(), list()),
            },
        };
        if shown.len() > MAX_BYTES {
            shown.truncate(shown.floor_char_boundary(MAX_BYTES));
            shown.push('…');
        }
        shown
    }
}
