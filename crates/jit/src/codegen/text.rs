//! Generates code that reads text a word at a time, and never past its end.

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I8, I32, I64};
use cranelift_codegen::ir::{Block, InstBuilder, Type, Value};

use super::{Generator, MEMORY};

impl Generator<'_> {
    /// Returns a word that, together with the length, determines the text's first eight bytes. The loads of a shorter
    /// text may overlap.
    pub(super) fn head(&mut self, address: Value, length: Value) -> Value {
        let zero = self.int(0);
        let (head, done) = (self.variable(zero), self.b.create_block());
        let end = self.b.ins().iadd(address, length);
        for least in [8, 4, 1] {
            let (enough, shorter) =
                (self.b.ins().icmp_imm_u(IntCC::UnsignedGreaterThanOrEqual, length, least), self.b.create_block());
            self.unless(enough, shorter);
            let parts = match least {
                8 => vec![self.b.ins().load(I64, MEMORY, address, 0)],
                4 => vec![self.b.ins().uload32(MEMORY, address, 0), self.b.ins().uload32(MEMORY, end, -4)],
                _ => {
                    let half = self.b.ins().ushr_imm_u(length, 1);
                    let middle = self.b.ins().iadd(address, half);
                    [(address, 0), (middle, 0), (end, -1)]
                        .map(|(at, offset)| self.b.ins().uload8(I64, MEMORY, at, offset))
                        .into()
                }
            };
            let word = parts.into_iter().reduce(|word, part| {
                let shifted = self.b.ins().ishl_imm_u(word, 8 * least);
                self.b.ins().bor(shifted, part)
            });
            self.b.def_var(head, word.unwrap_or(zero));
            self.b.ins().jump(done, &[]);
            self.b.switch_to_block(shorter);
        }
        self.continue_at(done);
        self.take_variable(head)
    }

    /// Calls `body` with the offsets of the words after the head, four at a time. Those that would pass the end overlap
    /// earlier ones, so a text of 9 to 40 bytes takes the same branches whatever its length.
    pub(super) fn each_tail_block(&mut self, length: Value, body: impl FnOnce(&mut Self, [Value; 4])) {
        let first = self.int(8);
        let (cursor, top, done) = (self.variable(first), self.b.create_block(), self.b.create_block());
        let has_tail = self.b.ins().icmp(IntCC::UnsignedLessThan, first, length);
        self.b.ins().brif(has_tail, top, &[], done, &[]);
        self.b.switch_to_block(top);
        let offset = self.b.use_var(cursor);
        let last = self.b.ins().iadd_imm_s(length, -8);
        let offsets = [0, 8, 16, 24].map(|bytes| {
            let offset = self.b.ins().iadd_imm_s(offset, bytes);
            self.b.ins().umin(offset, last)
        });
        body(self, offsets);
        let offset = self.b.ins().iadd_imm_s(offset, 32);
        self.b.def_var(cursor, offset);
        let more = self.b.ins().icmp(IntCC::UnsignedLessThan, offset, length);
        self.b.ins().brif(more, top, &[], done, &[]);
        self.b.switch_to_block(done);
    }

    /// Copies a text, with loads and stores that overlap as those of [`Generator::head`] do.
    pub(super) fn copy_text(&mut self, from: Value, to: Value, length: Value) {
        let done = self.b.create_block();
        let copy = |this: &mut Self, ty: Type, offset: Value| {
            let (from, to) = (this.b.ins().iadd(from, offset), this.b.ins().iadd(to, offset));
            let value = this.b.ins().load(ty, MEMORY, from, 0);
            this.b.ins().store(MEMORY, value, to, 0);
        };
        for ty in [I64, I32, I8] {
            let width = i64::from(ty.bytes());
            let (enough, shorter) =
                (self.b.ins().icmp_imm_u(IntCC::UnsignedGreaterThanOrEqual, length, width), self.b.create_block());
            self.unless(enough, shorter);
            let (first, last) = (self.int(0), self.b.ins().iadd_imm_s(length, -width));
            copy(self, ty, first);
            match ty {
                I64 => {
                    self.each_tail_block(length, |this, offsets| offsets.into_iter().for_each(|at| copy(this, ty, at)))
                }
                I32 => copy(self, ty, last),
                _ => [self.b.ins().ushr_imm_u(length, 1), last].into_iter().for_each(|at| copy(self, ty, at)),
            }
            self.b.ins().jump(done, &[]);
            self.b.switch_to_block(shorter);
        }
        self.continue_at(done);
    }

    pub(super) fn word_at(&mut self, address: Value, offset: Value) -> Value {
        let at = self.b.ins().iadd(address, offset);
        self.b.ins().load(I64, MEMORY, at, 0)
    }

    /// Jumps to `differ` unless two words are equal.
    pub(super) fn require_equal(&mut self, a: Value, b: Value, differ: Block) {
        let same = self.b.ins().icmp(IntCC::Equal, a, b);
        self.unless(same, differ);
    }

    /// Jumps to `differ` unless two texts of one length are equal after their first eight bytes.
    pub(super) fn require_equal_tails(&mut self, a: Value, b: Value, length: Value, differ: Block) {
        self.each_tail_block(length, |this, offsets| {
            let mut difference = this.int(0);
            for offset in offsets {
                let (a, b) = (this.word_at(a, offset), this.word_at(b, offset));
                let differing = this.b.ins().bxor(a, b);
                difference = this.b.ins().bor(difference, differing);
            }
            this.leave_if(difference, differ);
        });
    }

    pub(super) fn texts_equal(&mut self, (a, length): (Value, Value), (b, other_length): (Value, Value)) -> Value {
        let no = self.b.ins().iconst(I8, 0);
        let (equal, done) = (self.variable(no), self.b.create_block());
        self.require_equal(length, other_length, done);
        let heads = (self.head(a, other_length), self.head(b, other_length));
        self.require_equal(heads.0, heads.1, done);
        self.require_equal_tails(a, b, other_length, done);
        let yes = self.b.ins().iconst(I8, 1);
        self.b.def_var(equal, yes);
        self.continue_at(done);
        self.take_variable(equal)
    }
}
