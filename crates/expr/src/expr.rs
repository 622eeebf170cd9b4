//! Typed expressions over the columns of one row.
//!
//! An [`Op`] becomes machine code. A [`Kernel`] runs on whole arrays, between compiled loops.
//! Operands are evaluated from left to right, and `AND`, `OR`, `CASE` and `COALESCE` stop as soon as
//! their value is known: that is what makes a guard protect the expression after it.

use arrow::datatypes::DataType;
pub use datafusion_common::ScalarValue;
pub use datafusion_expr::ColumnarValue;
use serde::{Deserialize, Serialize};
use tailrace_common::{text, types};

use crate::kernel::{Body, Kernel, Purity};

/// The kernel that passes its first argument on, after a check of the changes to a keyed table.
pub const GUARD: &str = "guard";
/// The kernel that gives the time, where that does not stand still.
pub const NOW: &str = "now";

/// An expression and its type. The constructors that check and convert types are in `typing`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Expr {
    /// What is computed.
    pub kind: Kind,
    /// Its operands.
    pub args: Vec<Expr>,
    /// The type of its value.
    #[serde(with = "tailrace_common::wire")]
    pub ty: DataType,
}

/// What an [`Expr`] computes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Kind {
    /// A column of the input, by position.
    Column(usize),
    /// A constant.
    Literal(#[serde(with = "tailrace_common::wire")] ScalarValue),
    /// A compiled operator.
    Op(Op),
    /// A vector function.
    Call(Kernel),
}

/// A compiled operator. Its operands have one type, except that decimals keep their scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Op {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    BitAnd,
    BitOr,
    BitXor,
    Negate,
    Abs,
    Sqrt,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    /// Any number of operands.
    And,
    /// Any number of operands.
    Or,
    Not,
    IsNull,
    IsTrue,
    /// Conditions and values in turn, then the value for `ELSE`.
    Case,
    Coalesce,
    /// Between numbers and booleans, or between dates and timestamps with no change of zone.
    Cast,
    TryCast,
    /// The same integer as another type: a timestamp's ticks, a date's days, a decimal's digits.
    /// From a wider type, the lower 64 bits.
    Retype,
    /// Of a decimal's digits `d`, the `u` for which `d = u * 2^64 + (d as i64)`.
    Upper,
}

impl Op {
    /// Whether it is one of the six comparisons.
    pub fn compares(self) -> bool {
        use Op::*;
        matches!(self, Equal | NotEqual | Less | LessOrEqual | Greater | GreaterOrEqual)
    }

    /// The comparison that gives the same answer with its operands swapped.
    pub fn mirrored(self) -> Op {
        match self {
            Op::Less => Op::Greater,
            Op::LessOrEqual => Op::GreaterOrEqual,
            Op::Greater => Op::Less,
            Op::GreaterOrEqual => Op::LessOrEqual,
            other => other,
        }
    }

    /// The comparison that is true where this one is false.
    pub fn opposite(self) -> Op {
        match self {
            Op::Equal => Op::NotEqual,
            Op::NotEqual => Op::Equal,
            Op::Less => Op::GreaterOrEqual,
            Op::LessOrEqual => Op::Greater,
            Op::Greater => Op::LessOrEqual,
            Op::GreaterOrEqual => Op::Less,
            other => other,
        }
    }

    /// How SQL writes it between operands, if it does.
    pub fn symbol(self) -> Option<&'static str> {
        Some(match self {
            Op::Add => "+",
            Op::Subtract => "-",
            Op::Multiply => "*",
            Op::Divide => "/",
            Op::Remainder => "%",
            Op::BitAnd => "&",
            Op::BitOr => "|",
            Op::BitXor => "#",
            Op::Equal => "=",
            Op::NotEqual => "<>",
            Op::Less => "<",
            Op::LessOrEqual => "<=",
            Op::Greater => ">",
            Op::GreaterOrEqual => ">=",
            Op::And => "AND",
            Op::Or => "OR",
            _ => return None,
        })
    }
}

impl Expr {
    /// The input's column at `index`.
    pub fn column(index: usize, ty: DataType) -> Expr {
        Expr { kind: Kind::Column(index), args: vec![], ty }
    }

    /// A constant.
    pub fn literal(value: impl Into<ScalarValue>) -> Expr {
        let value = value.into();
        Expr { ty: value.data_type(), kind: Kind::Literal(value), args: vec![] }
    }

    /// NULL of the given type.
    pub fn null(ty: &DataType) -> Expr {
        let value = ScalarValue::try_new_null(ty).unwrap_or(ScalarValue::Null);
        Expr { kind: Kind::Literal(value), args: vec![], ty: ty.clone() }
    }

    /// An operator over operands that already have the right types.
    pub fn op(op: Op, args: impl Into<Vec<Expr>>, ty: DataType) -> Expr {
        Expr { kind: Kind::Op(op), args: args.into(), ty }
    }

    /// A call of a vector function; a constant if its arguments are and it succeeds.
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

    /// Its value, if it is a constant.
    pub fn as_literal(&self) -> Option<&ScalarValue> {
        if let Kind::Literal(value) = &self.kind { Some(value) } else { None }
    }

    /// Its position, if it is a column.
    pub fn as_column(&self) -> Option<usize> {
        if let Kind::Column(index) = self.kind { Some(index) } else { None }
    }

    /// Its value, if it is a constant of a type that is stored as an integer of at most 64 bits.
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

    /// Its value, if it is constant text.
    pub fn as_text(&self) -> Option<&str> {
        self.as_literal()?.try_as_str()?
    }

    /// Whether it is a call of the kernel with this name.
    pub fn calls(&self, name: &str) -> bool {
        matches!(&self.kind, Kind::Call(kernel) if kernel.name == name)
    }

    /// Whether `test` holds for it or for anything inside it.
    pub fn any(&self, test: &mut impl FnMut(&Expr) -> bool) -> bool {
        test(self) || self.args.iter().any(|arg| arg.any(test))
    }

    /// The columns that it reads, with repeats.
    pub fn columns(&self) -> Vec<usize> {
        let mut found = vec![];
        self.any(&mut |expr| {
            found.extend(expr.as_column());
            false
        });
        found
    }

    /// How many nodes it has.
    pub fn size(&self) -> usize {
        1 + self.args.iter().map(Expr::size).sum::<usize>()
    }

    /// Whether some row could make it fail.
    pub fn can_fail(&self) -> bool {
        use Op::*;
        self.any(&mut |expr| match &expr.kind {
            Kind::Op(Add | Subtract | Multiply | Divide | Remainder | Negate | Abs) => !expr.ty.is_floating(),
            Kind::Op(Cast) => expr.ty != DataType::Float64 && std::ptr::eq(expr.unzoned(), expr),
            Kind::Call(kernel) => kernel.purity != Purity::Total,
            _ => false,
        })
    }

    /// Whether no row makes it fail that would not make it fail on every other too.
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

    /// Whether it may give another value for the same row.
    pub fn is_volatile(&self) -> bool {
        self.any(&mut |expr| matches!(&expr.kind, Kind::Call(kernel) if kernel.purity == Purity::Volatile))
    }

    /// Whether it calls `now()`.
    pub fn reads_clock(&self) -> bool {
        self.any(&mut |expr| expr.calls(NOW))
    }

    /// It without the casts that only move an instant to another time zone.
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

    /// It without the casts that only make room for more digits before the point, or only change a time zone.
    pub fn unwidened(&self) -> &Expr {
        let digits = || types::digits(&self.args[0].ty).zip(types::digits(&self.ty));
        match self.kind {
            Kind::Op(Op::Cast) if digits().is_some_and(|((p1, s1), (p2, s2))| s1 == s2 && p1 <= p2) => {
                self.args[0].unwidened()
            }
            _ => self.unzoned(),
        }
    }

    /// Its two sides, if it is an equality.
    pub fn as_equality(&self) -> Option<(&Expr, &Expr)> {
        (self.kind == Kind::Op(Op::Equal)).then(|| (&self.args[0], &self.args[1]))
    }

    /// A column and constants, if it says that the column is one of those.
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

    /// The same expression with each column replaced.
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

    /// The same expression with each column renumbered.
    pub fn renumber(&self, position: impl Fn(usize) -> usize) -> Expr {
        self.substitute(&|index, ty| Expr::column(position(index), ty.clone()))
    }

    /// The operands of its `AND`, in order; itself if it has none.
    pub fn conjuncts(self) -> Vec<Expr> {
        match self.kind {
            Kind::Op(Op::And) => self.args.into_iter().flat_map(Expr::conjuncts).collect(),
            _ => vec![self],
        }
    }

    /// As SQL, given the columns' names.
    pub fn show(&self, names: &[String]) -> String {
        const MOST_BYTES: usize = 400;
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
        if shown.len() > MOST_BYTES {
            shown.truncate(shown.floor_char_boundary(MOST_BYTES));
            shown.push('…');
        }
        shown
    }
}
