//! Generates the code for `first_value`, `arg_max` and their like, which keep the fields of a group's first row.
//!
//! The state is a row of words. The top bit of its first word says that there is a row, and the third word of a text
//! is the room that its copy has.

use arrow::datatypes::DataType;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{Block, InstBuilder, Value};
use tailrace_expr::aggregate::Accumulator;

use super::value::Val;
use super::{Generator, MEMORY};
use crate::runtime;
use crate::words::{RowLayout, is_text};

impl Generator<'_> {
    /// Makes the current row the state at `state` if it comes before the row that is there. `args` are the condition
    /// under which the row counts, and then its fields.
    pub(super) fn keep_if_first(&mut self, accumulator: &Accumulator, state: Value, args: &[Val]) {
        let (replace, done) = (self.b.create_block(), self.b.create_block());
        let counts = self.and_not(args[0].scalar(), args[0].null);
        self.unless(counts, done);
        let layout = RowLayout::of_first_row(accumulator);
        let words = self.row_words(&args[1..]);
        let kept_nulls = self.b.ins().load(I64, MEMORY, state, 0);
        self.unless(kept_nulls, replace);
        let differing_nulls = self.b.ins().bxor(kept_nulls, words[0]);
        let directions = accumulator.first_row.iter().flat_map(|row| &row.directions);
        for (index, ((ty, at), (descending, nulls_first))) in layout.values.iter().zip(directions).enumerate() {
            let differs = self.b.ins().band_imm_u(differing_nulls, 1 << index);
            let is_null = self.b.ins().band_imm_u(words[0], 1 << index);
            self.decide(differs, is_null, if *nulls_first { [replace, done] } else { [done, replace] });
            let targets = if *descending { [done, replace] } else { [replace, done] };
            let kept = |this: &mut Self, word: usize| this.b.ins().load(I64, MEMORY, state, 8 * (at + word) as i32);
            let pairs = match ty {
                _ if is_text(ty) => {
                    let (length, address) = (kept(self, 0), kept(self, 1));
                    let order = self.call(runtime::compare as *const (), &[words[at + 1], words[*at], address, length]);
                    vec![(IntCC::SignedLessThan, order, self.int(0))]
                }
                DataType::Decimal128(..) => vec![
                    (IntCC::SignedLessThan, words[at + 1], kept(self, 1)),
                    (IntCC::UnsignedLessThan, words[*at], kept(self, 0)),
                ],
                DataType::Float32 | DataType::Float64 => {
                    let old = kept(self, 0);
                    vec![(IntCC::SignedLessThan, self.total_order(words[*at], ty), self.total_order(old, ty))]
                }
                _ => vec![(IntCC::SignedLessThan, words[*at], kept(self, 0))],
            };
            for (less, new, old) in pairs {
                let (differs, is_less) =
                    (self.b.ins().icmp(IntCC::NotEqual, new, old), self.b.ins().icmp(less, new, old));
                self.decide(differs, is_less, targets);
            }
        }
        self.b.ins().jump(done, &[]);

        self.b.switch_to_block(replace);
        let first = self.b.ins().bor_imm_s(words[0], i64::MIN);
        self.store_words(state, 0, &[first]);
        for (ty, at) in &layout.values {
            if is_text(ty) {
                let kept = self.b.ins().iadd_imm_s(state, 8 * *at as i64);
                self.call(runtime::replace as *const (), &[self.context, kept, words[at + 1], words[*at]]);
            } else {
                self.store_words(state, *at, &words[*at..at + crate::words::value_words(ty)]);
            }
        }
        self.continue_at(done);
    }

    /// If two fields differ, jumps to the first target if `condition` holds, and to the second if not.
    fn decide(&mut self, differs: Value, condition: Value, [first, second]: [Block; 2]) {
        let same = self.b.create_block();
        self.unless(differs, same);
        self.b.ins().brif(condition, first, &[], second, &[]);
        self.b.switch_to_block(same);
    }

    /// Returns an integer that compares as a float's bits do in IEEE's total order.
    fn total_order(&mut self, bits: Value, ty: &DataType) -> Value {
        let bits = if *ty == DataType::Float32 { self.b.ins().ishl_imm_u(bits, 32) } else { bits };
        let sign = self.b.ins().sshr_imm_u(bits, 63);
        let flip = self.b.ins().ushr_imm_u(sign, 1);
        self.b.ins().bxor(bits, flip)
    }
}
