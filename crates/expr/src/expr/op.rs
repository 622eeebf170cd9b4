//! The operators that are compiled to machine code.

use serde::{Deserialize, Serialize};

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
    /// Takes any number of operands.
    And,
    /// Takes any number of operands.
    Or,
    Not,
    IsNull,
    IsTrue,
    /// Takes conditions and values in turn, and then the value for `ELSE`.
    Case,
    Coalesce,
    /// Converts between numbers and booleans, or between dates and timestamps with no change of zone.
    Cast,
    TryCast,
    /// Reinterprets an integer as another type, such as a timestamp's ticks, a date's days or a decimal's digits. From
    /// a wider type, it takes the lower 64 bits.
    Retype,
    /// Gives the upper half of a decimal's digits `d`, which is the `u` for which `d = u * 2^64 + (d as i64)`.
    Upper,
}

impl Op {
    /// Returns true for the six comparisons.
    pub fn compares(self) -> bool {
        use Op::*;
        matches!(self, Equal | NotEqual | Less | LessOrEqual | Greater | GreaterOrEqual)
    }

    /// Returns the comparison that gives the same answer with its operands swapped.
    pub fn mirrored(self) -> Op {
        match self {
            Op::Less => Op::Greater,
            Op::LessOrEqual => Op::GreaterOrEqual,
            Op::Greater => Op::Less,
            Op::GreaterOrEqual => Op::LessOrEqual,
            other => other,
        }
    }

    /// Returns the comparison that is true where this one is false.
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

    /// Returns the symbol that SQL writes between the operands, if there is one.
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
