//! A loop that only hashes, ahead of one that searches a table too large for the cache.
//!
//! A search waits for memory up to three times, and a collision makes the processor drop what it has begun for the
//! rows after. With all of a chunk's hashes in hand, [`HashTable::warm`](tailrace_kernels::HashTable::warm) waits once.

use std::mem::offset_of;

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{InstBuilder, Value};
use tailrace_expr::Expr;
use tailrace_plan::job::Step;

use super::{Generator, MEMORY, Rows};
use crate::groups::Finder;
use crate::lookup::Index;
use crate::program::Ending;
use crate::runtime::{self, CACHED_BYTES, Context};
use crate::words::{Shape, is_text};

/// The least table that gains. Without text a search waits only twice, and the last cache is then near enough.
fn least_bytes(shape: &Shape) -> usize {
    if shape.values.iter().any(|(ty, _)| is_text(ty)) { CACHED_BYTES } else { 8 * CACHED_BYTES }
}

impl Generator<'_> {
    /// Only a search that every row reaches is worth the steps before it a second time.
    pub(super) fn warm_first_search(&mut self, rows: Rows) {
        let program = self.program;
        let computing = program.steps.iter().take_while(|step| matches!(step, Step::Compute(..))).count();
        let steps = &program.steps[..computing];
        match (program.steps.get(computing), &program.ending) {
            (Some(Step::Probe { lookup, keys, .. }), _) => {
                if let Index::Hashed(known) = &program.scope.lookups[*lookup].index
                    && known.size_bytes() > least_bytes(&known.program.shape)
                {
                    let store = self.int(&raw const known.store as i64);
                    self.warm(rows, steps, keys, &known.program.shape, store);
                }
            }
            (None, Ending::Identify | Ending::Accumulate(Finder::Hashed)) => {
                let mask = self.field(offset_of!(Context, index_mask));
                // The entries take about as much as the index.
                let is_large =
                    self.b.ins().icmp_imm_u(IntCC::UnsignedGreaterThan, mask, least_bytes(&program.shape) as i64 / 16);
                self.when(is_large, false, |this| {
                    let store = this.field(offset_of!(Context, store));
                    this.warm(rows, steps, &program.values, &program.shape, store);
                });
            }
            _ => {}
        }
    }

    fn warm(&mut self, rows: Rows, steps: &[Step], keys: &[Expr], shape: &Shape, store: Value) {
        let first = self.field(offset_of!(Context, scratch));
        let cursor = self.variable(first);
        self.each_result(rows, steps, keys, &mut |this, keys| {
            let (hash, at) = (this.key(keys, shape).hash, this.b.use_var(cursor));
            this.b.ins().store(MEMORY, hash, at, 0);
            let after = this.b.ins().iadd_imm_s(at, 8);
            this.b.def_var(cursor, after);
        });
        let text = shape.values.iter().find(|(ty, _)| is_text(ty)).map_or(0, |(_, at)| *at);
        let (end, [width, text]) = (self.b.use_var(cursor), [shape.width(), text].map(|own| self.int(own as i64)));
        self.call(runtime::warm as *const (), &[self.context, store, end, width, text]);
    }
}
