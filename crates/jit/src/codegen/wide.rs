//! Generates *wide* loops, which have far more values than a processor has registers.
//!
//! Register allocation takes time in proportion to the values that are live times the blocks that they are live across.
//! An ordinary loop keeps every column's address and every computed slot live, and has a block for each check, so its
//! time to compile is quadratic in its width. A wide loop keeps only a few values live: it loads an address where it is
//! used, stores a computed slot on the stack, and writes its output a part at a time. Those values would have been
//! spilled to the stack in any case.

use std::mem::{offset_of, size_of};

use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{InstBuilder, StackSlotData, StackSlotKind, Type, Value};
use cranelift_frontend::Variable;

use super::value::{Data, Val};
use super::{Generator, MEMORY, RowPositions};
use crate::column::Addresses;
use crate::runtime::LoopContext;

/// The type and the offset of a word or two in the loop's stack slot.
type StackPart = (Type, i32);

/// A [`Val`] that has been stored on the stack.
#[derive(Clone)]
pub(super) struct StoredVal {
    /// One part for a scalar, an address and a length for text, and none for a nested value.
    data: Vec<StackPart>,
    null: Option<StackPart>,
}

impl Generator<'_> {
    /// Loads a value of the program's input number `input` in the current row. Without `with_data`, it loads only
    /// whether the value is NULL.
    pub(super) fn load_input(&mut self, input: usize, with_data: bool) -> Val {
        let layout = &self.layouts[input];
        let columns = self.field(offset_of!(LoopContext, columns));
        let base = self.field(offset_of!(LoopContext, base));
        let row = self.b.ins().iadd(base, self.position);
        let buffers = self.used_buffers(columns, input * size_of::<Addresses>(), layout, with_data);
        match with_data {
            true => self.load(&buffers, layout, row),
            false => Val { data: Data::Opaque, null: self.load_null(&buffers, layout, row) },
        }
    }

    /// Stores a value on the stack, where it stays until the next row.
    pub(super) fn store_val(&mut self, value: Val) -> StoredVal {
        let data = match value.data {
            Data::Scalar(scalar) => vec![scalar],
            Data::Text(..) | Data::Coded(..) => <[Value; 2]>::from(self.text(&value)).into(),
            Data::Opaque => vec![],
        };
        let data = data.into_iter().map(|part| self.store_part(part)).collect();
        StoredVal { data, null: value.null.map(|null| self.store_part(null)) }
    }

    /// Loads a value that [`Generator::store_val`] has stored.
    pub(super) fn load_val(&mut self, stored: &StoredVal) -> Val {
        let data = match stored.data[..] {
            [scalar] => Data::Scalar(self.load_part(scalar)),
            [address, length] => Data::Text(self.load_part(address), self.load_part(length)),
            _ => Data::Opaque,
        };
        Val { data, null: stored.null.map(|null| self.load_part(null)) }
    }

    fn store_part(&mut self, value: Value) -> StackPart {
        let ty = self.type_of(value);
        let empty = || StackSlotData::new(StackSlotKind::ExplicitSlot, 0, 4);
        let slot = *self.stack.get_or_insert_with(|| self.b.create_sized_stack_slot(empty()));
        let size = &mut self.b.func.sized_stack_slots[slot].size;
        let offset = size.next_multiple_of(ty.bytes());
        *size = offset + ty.bytes();
        let address = self.b.ins().stack_addr(I64, slot, 0);
        self.b.ins().store(MEMORY, value, address, offset as i32);
        (ty, offset as i32)
    }

    fn load_part(&mut self, (ty, offset): StackPart) -> Value {
        let address = self.b.ins().stack_addr(I64, self.stack.expect("the part has been stored"), 0);
        self.b.ins().load(ty, MEMORY, address, offset)
    }

    /// Generates a loop that writes the same rows as [`Generator::emit_rows`], but 64 values at a time. The output
    /// pointer moves only once a row is whole, so a row that fails halfway leaves nothing behind.
    pub(super) fn emit_wide_rows(&mut self, rows: RowPositions, base: Value, lookups: &[usize], out: Variable) {
        let program = self.program;
        let width = program.shape.width() + 1 + lookups.len();
        self.each_result(rows, &program.steps, &[], &mut |this, _| {
            let row = this.reserve(out, width);
            for (part, exprs) in program.values.chunks(64).enumerate() {
                let values: Vec<Val> = exprs.iter().map(|expr| this.expr(expr)).collect();
                let words = this.row_words(&values);
                let (null_bits, data) = words.split_at(1);
                this.store_words(row, part, null_bits);
                this.store_words(row, program.shape.values[64 * part].1, data);
            }
            let mut numbers = vec![this.b.ins().iadd(base, this.position)];
            numbers.extend(lookups.iter().map(|build_side| this.matches[build_side]));
            this.store_words(row, program.shape.width(), &numbers);
            let after = this.b.ins().iadd_imm_s(row, 8 * width as i64);
            this.b.def_var(out, after);
        });
    }
}
