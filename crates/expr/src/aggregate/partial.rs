//! Computes an aggregate in two levels: over slices of its rows, and then over the results of those.

use std::hash::BuildHasher;
use std::sync::Arc;

use arrow::array::{AsArray, Int32Array};
use arrow::datatypes::DataType::{Binary, Int32, Int64};
use arrow::datatypes::Int64Type;
use foldhash::quality::FixedState;
use tailrace_common::{Result, types};

use super::{Accumulator, Accumulators, Fold};
use crate::expr::Expr;
use crate::functions::array;
use crate::{Purity, kernel};

/// Enough slices for an even share on each of many workers.
const SLICES: u64 = 64;

impl Accumulator {
    /// If this counts distinct values, returns the expression for the slice that a row's value is in. No value is in two
    /// slices, so the counts of the slices add up.
    pub fn slice(&self) -> Option<Expr> {
        let body = kernel!(|args, rows| {
            let values = array(&args[0], rows)?;
            let hasher = FixedState::default();
            let slice = |hash: u64| (hash % SLICES) as i32;
            Ok(Arc::new(match values.as_primitive_opt::<Int64Type>() {
                Some(numbers) => {
                    Int32Array::from_iter_values(numbers.iter().map(|value| slice(hasher.hash_one(value))))
                }
                None => {
                    let texts = types::recast(&values, &Binary)?;
                    Int32Array::from_iter_values(
                        texts.as_binary::<i32>().iter().map(|value| slice(hasher.hash_one(value))),
                    )
                }
            }))
        });
        (self.fold == Fold::Set).then(|| Expr::call("slice_of", Purity::Total, [self.args[0].clone()], Int32, body))
    }
}

impl Accumulators {
    /// Adds what combines the `results` that an accumulator has for some slices, and returns the expression for its
    /// result over them all. Returns `None` if that takes more than those results.
    pub fn combine(&mut self, fold: Fold, results: Expr) -> Option<Result<Expr>> {
        Some(match fold {
            Fold::Count | Fold::Set => self.add(Fold::SumExact, [results]).cast(&Int64),
            Fold::SumExact => self.exact_sum(&results, false),
            Fold::SumFloat | Fold::Min | Fold::Max => Ok(self.add(fold, [results])),
            _ => return None,
        })
    }
}
