//! Generates the search of a [`RangeIndex`], which is a few calls for each probing row.

use std::mem::offset_of;

use arrow::datatypes::DataType;
use cranelift_codegen::ir::{Block, InstBuilder, Value};
use tailrace_expr::Expr;

use super::Generator;
use crate::range::{NULL_LIMIT, RangeCursor, RangeIndex, UNBOUNDED, WORD_DIGITS};
use crate::runtime::{self, LoopContext};
use crate::words::is_text;

/// The addresses of a [`RangeCursor`] and of the index that it searches.
#[derive(Clone, Copy)]
pub(super) struct RangeAddresses {
    cursor: Value,
    index: Value,
}

impl Generator<'_> {
    /// Returns the addresses with which lookup table number `build_side` is searched.
    pub(super) fn range_addresses(&mut self, build_side: usize, index: &RangeIndex) -> RangeAddresses {
        let cursors = self.field(offset_of!(LoopContext, range_cursors));
        let cursor = self.b.ins().iadd_imm_s(cursors, (build_side * size_of::<RangeCursor>()) as i64);
        RangeAddresses { cursor, index: self.invariant(std::ptr::from_ref(index) as i64) }
    }

    /// Starts to search the rows `start..end` for those that the current row's `bounds` allow.
    pub(super) fn start_range_search(
        &mut self,
        range: RangeAddresses,
        (start, end): (Value, Value),
        bounds: &[Expr],
        in_row_order: bool,
    ) {
        let mut args = vec![range.cursor, range.index, start, end];
        for which in 0..2 {
            args.push(match bounds.get(which) {
                Some(bound) => self.range_limit(range.index, which, bound),
                None => self.int(UNBOUNDED),
            });
        }
        args.push(self.int(in_row_order.into()));
        self.call(runtime::range_start as *const (), &args);
    }

    /// Returns the start and the end of the next rows that the search finds, or jumps to `exhausted`.
    pub(super) fn next_range_run(&mut self, range: RangeAddresses, exhausted: Block) -> (Value, Value) {
        let run = self.call(runtime::range_next as *const (), &[range.cursor, range.index]);
        self.unless(run, exhausted);
        (self.b.ins().ushr_imm_u(run, 32), self.b.ins().band_imm_u(run, i64::from(u32::MAX)))
    }

    /// Returns the limit for the current row's value in bound number `which`. If computing the value fails, that is no
    /// error: the limit lets every row through, and the join's condition fails if it gets that far.
    fn range_limit(&mut self, index: Value, which: usize, bound: &Expr) -> Value {
        let unbounded = self.int(UNBOUNDED);
        let limit = self.variable(unbounded);
        let done = self.b.create_block();
        self.on_failure = Some(done);
        let value = self.expr(bound);
        self.on_failure = None;
        if let Some(null) = value.null {
            let null_limit = self.int(NULL_LIMIT);
            self.b.def_var(limit, null_limit);
            self.leave_if(null, done);
        }
        let (function, words): (*const (), Vec<Value>) = match &bound.ty {
            ty if is_text(ty) => (runtime::range_limit_of_text as _, <[Value; 2]>::from(self.text(&value)).into()),
            ty if ty.is_floating() => {
                let double = self.double(value.scalar());
                (runtime::range_limit_of_float as _, vec![self.bits_of(double)])
            }
            DataType::Decimal128(digits, _) => match self.b.ins().isplit(value.scalar()) {
                (lower, _) if *digits <= WORD_DIGITS => (runtime::range_limit_of_integer as _, vec![lower]),
                (lower, upper) => (runtime::range_limit_of_decimal as _, vec![lower, upper]),
            },
            _ => (runtime::range_limit_of_integer as _, vec![value.scalar()]),
        };
        let which = self.int(which as i64);
        let computed = self.call(function, &[&[index, which], &words[..]].concat());
        self.b.def_var(limit, computed);
        self.continue_at(done);
        self.b.use_var(limit)
    }
}
