//! The terms of an order.

use serde::{Deserialize, Serialize};
use tailrace_common::Result;

use crate::expr::Expr;

/// One term of `ORDER BY`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SortKey {
    /// The value to compare.
    pub value: Expr,
    /// Whether the greatest comes first.
    pub descending: bool,
    /// Whether NULL comes first.
    pub nulls_first: bool,
}

impl SortKey {
    /// Makes an ascending key, with NULL last.
    pub fn ascending(value: Expr) -> SortKey {
        SortKey { value, descending: false, nulls_first: false }
    }

    /// Returns the same order, by a value whose bits compare as SQL compares the original.
    pub fn comparable(self) -> Result<SortKey> {
        Ok(if self.value.ty.is_nested() { self } else { SortKey { value: self.value.comparable()?, ..self } })
    }
}
