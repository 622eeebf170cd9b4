//! Generates a loop that only hashes and prefetches, ahead of one that searches a table too large for the cache.
//!
//! A search waits for memory up to three times, and a collision makes the processor drop what it has begun for the
//! rows after. With many rows' hashes in hand, [`HashTable::warm`](tailrace_kernels::HashTable::warm) waits once.
//! The search then takes each hash from there.

use std::mem::offset_of;

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{InstBuilder, Value};
use tailrace_expr::Expr;
use tailrace_plan::job::Step;

use super::hash::Search;
use super::{Generator, MEMORY, RowPositions};
use crate::finder::Finder;
use crate::lookup::KeyIndex;
use crate::program::LoopOutput;
use crate::runtime::{self, CACHED_BYTES, LoopContext};
use crate::words::{RowLayout, is_text};

/// Returns the size of the smallest table that gains from prefetching. Without text a search waits for memory only
/// twice, and the last-level cache is then fast enough for longer.
fn least_bytes(shape: &RowLayout) -> usize {
    if shape.values.iter().any(|(ty, _)| is_text(ty)) { CACHED_BYTES / 4 } else { CACHED_BYTES }
}

impl Generator<'_> {
    /// Hashes and prefetches for the program's first search, if every row reaches it. For any other search, running the
    /// earlier steps twice would cost more than it saves.
    pub(super) fn prefetch_first_search(&mut self, rows: RowPositions) {
        let program = self.program;
        let computing = program.steps.iter().take_while(|step| matches!(step, Step::Compute(..))).count();
        let steps = &program.steps[..computing];
        match (program.steps.get(computing), &program.output) {
            (Some(Step::Probe { build_side, keys, .. }), _) => {
                if let KeyIndex::Hashed(store, shape) = &program.scope.lookups[*build_side].index
                    && store.size_bytes() > least_bytes(shape)
                {
                    self.hash_first(rows, steps, keys, shape, Search::Lookup(*build_side));
                    let store = self.invariant(std::ptr::from_ref(store) as i64);
                    self.warm(shape, store);
                }
            }
            (None, LoopOutput::Identify | LoopOutput::Accumulate(Finder::Hashed)) if !program.is_wide => {
                self.hash_first(rows, steps, &program.values, &program.shape, Search::Store);
                let mask = self.field(offset_of!(LoopContext, index_mask));
                // The entries take about twice as much memory as the index.
                let is_large =
                    self.b.ins().icmp_imm_u(IntCC::UnsignedGreaterThan, mask, least_bytes(&program.shape) as i64 / 24);
                self.when(is_large, false, |this| {
                    let store = this.field(offset_of!(LoopContext, store));
                    this.warm(&program.shape, store);
                });
            }
            _ => {}
        }
    }

    fn hash_first(&mut self, rows: RowPositions, steps: &[Step], keys: &[Expr], shape: &RowLayout, search: Search) {
        self.each_result(rows, steps, keys, &mut |this, keys| {
            let (hash, at) = (this.key(keys, shape, search).hash, this.stored_hash());
            this.b.ins().store(MEMORY, hash, at, 0);
        });
        self.hashed_first = Some(search);
    }

    fn warm(&mut self, shape: &RowLayout, store: Value) {
        let text = shape.values.iter().rfind(|(ty, _)| is_text(ty)).map_or(0, |(_, at)| *at);
        let [width, text] = [shape.width(), text].map(|words| self.int(words as i64));
        self.call(runtime::warm as *const (), &[self.context, store, width, text]);
    }
}
