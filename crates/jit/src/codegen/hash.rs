//! Generates the inline code that hashes a key and searches a [`HashTable`](tailrace_kernels::HashTable) for it.

use std::hash::{BuildHasher, RandomState};
use std::mem::offset_of;
use std::sync::LazyLock;

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{Block, InstBuilder, Value};
use tailrace_kernels::Room;

use super::value::Val;
use super::{Generator, MEMORY};
use crate::runtime::{self, LoopContext};
use crate::words::{RowLayout, is_text};

/// The seed of every hash. It differs from run to run, so that no input collides every time.
pub(super) static SEED: LazyLock<i64> = LazyLock::new(|| RandomState::new().hash_one(0) as i64);

/// A hash table that a loop searches.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Search {
    /// The context's table, to which the loop adds.
    Store,
    /// The lookup table with this number.
    Lookup(usize),
}

/// A key's words and their hash.
pub(super) struct HashedKey {
    pub words: Vec<Value>,
    /// The index of each text's length among the words. Its address and its first bytes follow.
    texts: Vec<usize>,
    pub hash: Value,
}

/// A table's index, the mask of a position in it, and its entries.
pub(super) struct HashTableAddresses {
    pub index: Value,
    pub mask: Value,
    pub entries: Value,
    pub width: usize,
}

impl Generator<'_> {
    /// Returns the key for a search. Its hash is computed, unless an earlier loop has done that.
    pub(super) fn key(&mut self, values: &[Val], shape: &RowLayout, search: Search) -> HashedKey {
        let values: Vec<Val> = values.iter().map(|value| self.normalised(value)).collect();
        let words = self.row_words(&values);
        let texts: Vec<usize> = shape.values.iter().filter(|(ty, _)| is_text(ty)).map(|(_, at)| *at).collect();
        if self.hashed_first == Some(search) {
            let at = self.stored_hash();
            return HashedKey { words, texts, hash: self.b.ins().load(I64, MEMORY, at, 0) };
        }
        let mut hash = self.int(*SEED);
        // NULL hashes as zero does, so that code for a column with no NULLs hashes alike.
        for at in (values.len().div_ceil(64)..words.len()).filter(|at| !texts.contains(&(at - 1))) {
            hash = self.mix(hash, words[at]);
        }
        for at in &texts {
            let running = self.variable(hash);
            self.each_tail_block(words[*at], |this, offsets| {
                let [a, b, c, d] = offsets.map(|offset| this.word_at(words[at + 1], offset));
                let hash = this.b.use_var(running);
                let other = this.int(SEED.rotate_left(29));
                let (first, second) = (this.mix(hash, a), this.mix(other, c));
                let (first, second) = (this.mix(first, b), this.mix(second, d));
                let hash = this.b.ins().iadd(first, second);
                this.b.def_var(running, hash);
            });
            hash = self.b.use_var(running);
        }
        HashedKey { words, texts, hash }
    }

    /// Returns the address at which one loop leaves the current row's hash for the next.
    pub(super) fn stored_hash(&mut self) -> Value {
        let hashes = self.field(offset_of!(LoopContext, hashes));
        self.element(hashes, self.position, 8)
    }

    /// Mixes a word into a hash, by folding the halves of a 128-bit product with a constant.
    pub(super) fn mix(&mut self, hash: Value, word: Value) -> Value {
        let (mixed, factor) = (self.b.ins().bxor(hash, word), self.int(0x9e37_79b9_7f4a_7c15_u64 as i64));
        let (lower, upper) = (self.b.ins().imul(mixed, factor), self.b.ins().umulhi(mixed, factor));
        self.b.ins().bxor(lower, upper)
    }

    /// Returns the number of the key's entry, or jumps to `absent`. Also returns the address of the last word of the
    /// index that was tried, which is free if the key is absent.
    pub(super) fn find(&mut self, key: &HashedKey, table: &HashTableAddresses, absent: Block) -> (Value, Value) {
        let tag = self.b.ins().ushr_imm_u(key.hash, 32);
        let (cursor, top, other) = (self.variable(tag), self.b.create_block(), self.b.create_block());
        self.b.ins().jump(top, &[]);

        self.b.switch_to_block(other);
        self.b.set_cold_block(other);
        let position = self.b.use_var(cursor);
        let position = self.b.ins().iadd_imm_s(position, 1);
        self.b.def_var(cursor, position);
        self.continue_at(top);

        let position = self.b.use_var(cursor);
        let position = self.b.ins().band(position, table.mask);
        let at = self.element(table.index, position, 8);
        let word = self.b.ins().load(I64, MEMORY, at, 0);
        self.unless(word, absent);
        let found_tag = self.b.ins().ushr_imm_u(word, 32);
        self.require_equal(found_tag, tag, other);
        let id = self.b.ins().band_imm_u(word, i64::from(u32::MAX));
        let id = self.b.ins().iadd_imm_s(id, -1);
        let entry = self.element(table.entries, id, 8 * table.width);
        let mut difference = self.int(0);
        for at in (0..key.words.len()).filter(|at| !key.texts.contains(&at.wrapping_sub(1))) {
            let stored = self.b.ins().load(I64, MEMORY, entry, 8 * at as i32);
            let differing = self.b.ins().bxor(stored, key.words[at]);
            difference = self.b.ins().bor(difference, differing);
        }
        let same = self.b.ins().icmp_imm_s(IntCC::Equal, difference, 0);
        self.unless(same, other);
        for at in &key.texts {
            let stored = self.b.ins().load(I64, MEMORY, entry, 8 * (*at as i32 + 1));
            self.require_equal_tails(stored, key.words[at + 1], key.words[*at], other);
        }
        (id, at)
    }

    /// Returns the number of the entry for `values` in the context's table, and inserts the entry if it is missing.
    pub(super) fn find_or_insert(&mut self, values: &[Val]) -> Value {
        let shape = &self.program.shape;
        let key = self.key(values, shape, Search::Store);
        let [search, absent, full, done] = [(); 4].map(|()| self.b.create_block());
        self.continue_at(search);
        let [index, mask, entries] =
            [offset_of!(LoopContext, index), offset_of!(LoopContext, index_mask), offset_of!(LoopContext, entries)]
                .map(|offset| self.field(offset));
        let (found, free) = self.find(&key, &HashTableAddresses { index, mask, entries, width: shape.width() }, absent);
        let id = self.variable(found);
        self.b.ins().jump(done, &[]);

        self.b.switch_to_block(absent);
        let [len, max_len] = [offset_of!(Room, len), offset_of!(Room, max_len)].map(|offset| self.room(offset));
        let mut text_bytes = self.int(0);
        for at in &key.texts {
            text_bytes = self.b.ins().iadd(text_bytes, key.words[*at]);
        }
        let is_full = self.b.ins().icmp(IntCC::UnsignedGreaterThanOrEqual, len, max_len);
        self.leave_if(is_full, full);
        if !key.texts.is_empty() {
            let [text, end] = [offset_of!(Room, text), offset_of!(Room, text_end)].map(|offset| self.room(offset));
            let left = self.b.ins().isub(end, text);
            let is_full = self.b.ins().icmp(IntCC::UnsignedLessThan, left, text_bytes);
            self.leave_if(is_full, full);
        }
        self.insert(&key, len, free);
        self.b.def_var(id, len);
        self.b.ins().jump(done, &[]);

        self.b.switch_to_block(full);
        self.b.set_cold_block(full);
        self.call(runtime::make_room as *const (), &[self.context, text_bytes]);
        self.b.ins().jump(search, &[]);

        self.b.switch_to_block(done);
        self.b.use_var(id)
    }

    fn room(&mut self, offset: usize) -> Value {
        self.field(offset_of!(LoopContext, room) + offset)
    }

    /// Adds a key as the entry `id`, for which there is room. `free` is the address of its word of the index.
    fn insert(&mut self, key: &HashedKey, id: Value, free: Value) {
        /// A wider entry is cleared by a call, which keeps the code short.
        const MAX_INLINE_WORDS: usize = 32;
        let shape = &self.program.shape;
        let len = self.b.ins().iadd_imm_s(id, 1);
        self.set_field(offset_of!(LoopContext, room) + offset_of!(Room, len), len);
        let (max_indexed, zero) = (self.room(offset_of!(Room, max_indexed)), self.int(0));
        let is_indexed = self.b.ins().icmp(IntCC::UnsignedLessThan, id, max_indexed);
        let tag = self.b.ins().band_imm_s(key.hash, -1 << 32);
        let word = self.b.ins().bor(tag, len);
        let word = self.b.ins().select(is_indexed, word, zero);
        self.b.ins().store(MEMORY, word, free, 0);

        let entry = self.entry(id);
        if shape.accumulator_words() > MAX_INLINE_WORDS {
            self.call(runtime::clear_entry as *const (), &[self.context, entry]);
        } else {
            let blank = Vec::from_iter(shape.blank[shape.key_words..].iter().map(|word| self.int(*word as i64)));
            self.store_words(entry, shape.key_words, &blank);
        }
        let mut words = key.words.clone();
        for at in &key.texts {
            let copy = self.room(offset_of!(Room, text));
            let after = self.b.ins().iadd(copy, words[*at]);
            self.set_field(offset_of!(LoopContext, room) + offset_of!(Room, text), after);
            self.copy_text(words[at + 1], copy, words[*at]);
            words[at + 1] = copy;
        }
        self.store_words(entry, 0, &words);
    }

    /// Returns the address of an entry of the context's table.
    pub(super) fn entry(&mut self, id: Value) -> Value {
        let entries = self.field(offset_of!(LoopContext, entries));
        self.element(entries, id, 8 * self.program.shape.width())
    }
}
