//! Generates the search for a row's group, as a [`Finder`] prescribes. A key that fails its guard is hashed whole.

use std::mem::offset_of;

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{Block, InstBuilder, Value};

use super::accumulators::OpenGroups;
use super::hash::SEED;
use super::value::{Data, Val};
use super::{Generator, MEMORY};
use crate::finder::{Finder, is_axis};
use crate::runtime::{LoopContext, MAX_AXES};

/// The most entries of a table of slots that are tried for one key.
const MOST_PROBES: i64 = 16;

impl Generator<'_> {
    /// Returns true if these keys are first sought by their slot.
    pub(super) fn has_slot(&self, groups: &OpenGroups, keys: &[Val]) -> bool {
        let has_axis = |(key, (ty, _)): (&Val, &(_, _))| is_axis(ty) || matches!(key.data, Data::Coded(..));
        groups.finder != Finder::Hashed
            && keys.len() <= MAX_AXES
            && keys.iter().zip(&self.program.shape.values).all(has_axis)
    }

    /// Returns the address of the accumulators of the group of `keys`, or defers the row.
    pub(super) fn group(&mut self, groups: &OpenGroups, keys: &[Val]) -> Value {
        let shape = &self.program.shape;
        if !self.has_slot(groups, keys) {
            return self.hashed(keys);
        }
        let (missed, found) = (self.b.create_block(), self.b.create_block());
        let slot = self.slot(groups, keys, missed);
        let address = match groups.finder {
            finder if finder.hashes_slots() => self.claim(groups, slot, missed),
            _ => self.element(groups.dense, slot, 8 * shape.accumulator_words()),
        };
        let accumulators = self.variable(address);
        self.b.ins().jump(found, &[]);

        self.b.switch_to_block(missed);
        if let Some(end) = groups.deferred {
            let at = self.b.use_var(end);
            self.b.ins().istore32(MEMORY, self.position, at, 0);
            let after = self.b.ins().iadd_imm_s(at, 4);
            self.b.def_var(end, after);
            self.b.ins().jump(self.next, &[]);
        } else {
            let rows = self.field(offset_of!(LoopContext, missed_rows));
            let rows = self.b.ins().iadd_imm_s(rows, 1);
            self.set_field(offset_of!(LoopContext, missed_rows), rows);
            let address = self.hashed(keys);
            self.b.def_var(accumulators, address);
            self.b.ins().jump(found, &[]);
        }
        // The miss is moved out of line, so that the usual path falls straight through.
        let after_missed = self.b.func.layout.blocks().skip_while(|block| *block != missed).collect::<Vec<_>>();
        after_missed.into_iter().for_each(|block| self.b.set_cold_block(block));
        self.b.switch_to_block(found);
        self.b.use_var(accumulators)
    }

    /// Returns the slot that the keys' offsets on their axes make, or jumps to `missed`.
    fn slot(&mut self, groups: &OpenGroups, keys: &[Val], missed: Block) -> Value {
        let mut slot = self.int(0);
        for (index, (key, (base, extent))) in keys.iter().zip(&groups.axes).enumerate() {
            if let Some(null) = key.null {
                self.leave_if(null, missed);
            }
            let value = match key.data {
                Data::Coded(code, _) => {
                    let positions = self.field(offset_of!(LoopContext, positions) + 8 * index);
                    let at = self.element(positions, code, 4);
                    self.b.ins().uload32(MEMORY, at, 0)
                }
                _ if self.type_of(key.scalar()) == I64 => key.scalar(),
                _ => self.b.ins().uextend(I64, key.scalar()),
            };
            let offset = self.b.ins().isub(value, *base);
            let within = self.b.ins().icmp(IntCC::UnsignedLessThan, offset, *extent);
            self.unless(within, missed);
            let before = self.b.ins().imul(slot, *extent);
            slot = self.b.ins().iadd(before, offset);
        }
        slot
    }

    fn hashed(&mut self, keys: &[Val]) -> Value {
        let id = self.find_or_insert(keys);
        let entry = self.entry(id);
        self.b.ins().iadd_imm_s(entry, 8 * self.program.shape.key_words as i64)
    }

    /// Loads the address at which the group of `keys` most likely is. A loop that does only this waits for many rows'
    /// groups at once, where one with a search or an atomic instruction would wait for each in turn.
    pub(super) fn touch(&mut self, groups: &OpenGroups, keys: &[Val]) {
        if !self.has_slot(groups, keys) {
            return;
        }
        let slot = self.slot(groups, keys, self.next);
        let address = if groups.finder.hashes_slots() {
            let (_, position) = self.first_position(slot);
            self.slot_entry(groups, position)
        } else {
            self.element(groups.dense, slot, 8 * self.program.shape.accumulator_words())
        };
        // The load is atomic so that it is not optimised away. It costs no more than a plain one.
        self.b.ins().atomic_load(I64, MEMORY, address);
    }

    /// Returns a slot's key in a table of slots, and the position at which the search for it starts.
    fn first_position(&mut self, slot: Value) -> (Value, Value) {
        let (key, seed) = (self.b.ins().iadd_imm_s(slot, 1), self.int(*SEED));
        // One round would leave keys that are evenly spaced in long runs.
        let hash = self.mix(seed, key);
        let hash = self.mix(seed, hash);
        (key, self.b.ins().ushr_imm_u(hash, 32))
    }

    fn slot_entry(&mut self, groups: &OpenGroups, position: Value) -> Value {
        let mask = self.field(offset_of!(LoopContext, dense_mask));
        let within = self.b.ins().band(position, mask);
        self.element(groups.dense, within, 8 * (1 + self.program.shape.accumulator_words()))
    }

    /// Returns the address of the accumulators for `slot` in a table of slots, or jumps to `full`. An entry is one word
    /// that holds the slot plus one, or zero while the entry is free, followed by the accumulators.
    fn claim(&mut self, groups: &OpenGroups, slot: Value, full: Block) -> Value {
        let (key, first) = self.first_position(slot);
        let [top, other, found] = [(); 3].map(|()| self.b.create_block());
        let cursor = self.variable(first);
        self.continue_at(top);

        let position = self.b.use_var(cursor);
        let entry = self.slot_entry(groups, position);
        let there = self.b.ins().atomic_load(I64, MEMORY, entry);
        let is_match = self.b.ins().icmp(IntCC::Equal, there, key);
        self.leave_if(is_match, found);
        self.leave_if(there, other);
        if groups.finder.is_shared() {
            // Another worker may win the entry, so it is read again after the exchange.
            self.b.ins().atomic_cas(MEMORY, entry, there, key);
            self.b.ins().jump(top, &[]);
        } else {
            self.b.ins().store(MEMORY, key, entry, 0);
            self.b.ins().jump(found, &[]);
        }

        self.b.switch_to_block(other);
        let next = self.b.ins().iadd_imm_s(position, 1);
        self.b.def_var(cursor, next);
        let probes = self.b.ins().isub(next, first);
        let may_go_on = self.b.ins().icmp_imm_s(IntCC::SignedLessThan, probes, MOST_PROBES);
        self.b.ins().brif(may_go_on, top, &[], full, &[]);

        self.b.switch_to_block(found);
        self.b.ins().iadd_imm_s(entry, 8)
    }
}
