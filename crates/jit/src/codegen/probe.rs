//! Generates the probe of a [`LookupTable`](crate::lookup::LookupTable).

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{Block, InstBuilder, Value};
use tailrace_expr::Expr;

use super::hash::{HashTableAddresses, Search};
use super::value::Val;
use super::{Generator, MEMORY, SlotValue};
use crate::column::ColumnLayout;
use crate::lookup::KeyIndex;
use crate::runtime::Axis;

impl Generator<'_> {
    /// Generates a probe that runs `rest` for each match. For a left join, `outer` is the rest of the join condition.
    /// `bounds` are the row's values in the inequalities by which the table can be searched.
    pub(super) fn probe(
        &mut self,
        build_side: usize,
        keys: &[Expr],
        bounds: &[Expr],
        outer: Option<&Expr>,
        rest: &mut dyn FnMut(&mut Self),
    ) {
        let table = &self.program.scope.lookups[build_side];
        let keys: Vec<Val> = keys.iter().map(|key| self.expr(key)).collect();
        let after = self.next;
        if table.starts.is_none() && outer.is_none() {
            let row = self.number(build_side, &keys, after);
            self.enter_row(build_side, row, false);
            return rest(self);
        }

        // The matches are the rows from `cursor` to `end`, a range that is empty until the key is found.
        let zero = self.int(0);
        let (cursor, end, unmatched) = (self.variable(zero), self.variable(zero), self.variable(self.context));
        let (top, exhausted, joined) = (self.b.create_block(), self.b.create_block(), self.b.create_block());
        let search = table.range.as_ref().map(|index| self.range_addresses(build_side, index));
        let number = self.number(build_side, &keys, if search.is_some() { exhausted } else { top });
        let range = match &table.starts {
            Some(starts) => {
                let starts = self.invariant(starts.as_ptr() as i64);
                let at = self.element(starts, number, 4);
                (self.b.ins().uload32(MEMORY, at, 0), self.b.ins().uload32(MEMORY, at, 4))
            }
            None => (number, self.b.ins().iadd_imm_s(number, 1)),
        };
        let mut end_of_run = exhausted;
        let range = search.map_or(range, |search| {
            // The search gives the matches in runs, and is asked for another whenever one is used up. It is asked once
            // more after a padded row, which finds nothing: a probe that does not stop at its first match leaves the
            // cursor exhausted.
            self.start_range_search(search, range, bounds, !table.stops_at_first_match);
            end_of_run = self.b.create_block();
            self.continue_at(end_of_run);
            self.next_range_run(search, exhausted)
        });
        self.b.def_var(cursor, range.0);
        self.b.def_var(end, range.1);
        self.continue_at(top);

        let (candidate, last) = (self.b.use_var(cursor), self.b.use_var(end));
        let more = self.b.ins().icmp(IntCC::UnsignedLessThan, candidate, last);
        self.unless(more, end_of_run);
        let following = self.b.ins().iadd_imm_s(candidate, 1);
        self.b.def_var(cursor, following);
        self.next = top;
        if let Some(condition) = outer {
            self.enter_row(build_side, candidate, false);
            let holds = self.holds(condition);
            self.unless(holds, top);
            self.b.def_var(unmatched, zero);
        }
        let row = self.variable(candidate);
        self.b.ins().jump(joined, &[]);

        self.b.switch_to_block(exhausted);
        if outer.is_some() {
            let (pad, null_row) = (self.b.use_var(unmatched), self.invariant(table.null_row.into()));
            self.b.def_var(unmatched, zero);
            self.b.def_var(row, null_row);
            self.b.ins().brif(pad, joined, &[], after, &[]);
        } else {
            self.b.ins().jump(after, &[]);
        }

        self.b.switch_to_block(joined);
        let row = self.b.use_var(row);
        self.enter_row(build_side, row, outer.is_some());
        if table.stops_at_first_match {
            self.next = after;
        }
        rest(self);
    }

    /// Returns the number of a key, or jumps to `absent` if the table does not have the key.
    fn number(&mut self, build_side: usize, keys: &[Val], absent: Block) -> Value {
        let table = &self.program.scope.lookups[build_side];
        if let Some(null) = keys.iter().fold(None, |null, key| self.either(null, key.null)) {
            self.leave_if(null, absent);
        }
        let keys: Vec<Val> = keys.iter().map(|key| Val { null: None, ..*key }).collect();
        match &table.index {
            KeyIndex::Dense(axis) => self.offset_on(axis, keys[0].scalar(), absent),
            KeyIndex::Sparse(axis, words) => {
                let offset = self.offset_on(axis, keys[0].scalar(), absent);
                let (words, index) = (self.invariant(words.as_ptr() as i64), self.b.ins().ushr_imm_u(offset, 5));
                let word = self.element(words, index, 8);
                let word = self.b.ins().load(I64, MEMORY, word, 0);
                let (one, position) = (self.int(1), self.b.ins().band_imm_u(offset, 31));
                let bit = self.b.ins().ishl(one, position);
                let is_present = self.b.ins().band(word, bit);
                self.unless(is_present, absent);
                let below = self.b.ins().iadd_imm_s(bit, -1);
                let smaller = self.b.ins().band(word, below);
                let (before, within) = (self.b.ins().ushr_imm_u(word, 32), self.b.ins().popcnt(smaller));
                self.b.ins().iadd(before, within)
            }
            KeyIndex::Hashed(..) if keys.is_empty() => self.int(0),
            KeyIndex::Hashed(store, shape) => {
                let hashed = &store.table;
                let key = self.key(&keys, shape, Search::Lookup(build_side));
                let [index, mask, entries] =
                    [hashed.index().as_ptr() as usize, hashed.index().len() - 1, hashed.entries().as_ptr() as usize]
                        .map(|word| self.invariant(word as i64));
                self.find(&key, &HashTableAddresses { index, mask, entries, width: shape.width() }, absent).0
            }
        }
    }

    /// Returns a key's distance from the start of an axis, or jumps to `absent` if the key is not on it.
    fn offset_on(&mut self, axis: &Axis, key: Value, absent: Block) -> Value {
        let base = self.invariant(axis.base);
        let extent = self.invariant(axis.extent as i64);
        let offset = self.b.ins().isub(key, base);
        let within = self.b.ins().icmp(IntCC::UnsignedLessThan, offset, extent);
        self.unless(within, absent);
        offset
    }

    /// Makes the table's slots refer to its row `row`.
    fn enter_row(&mut self, build_side: usize, row: Value, may_be_null_row: bool) {
        let table = &self.program.scope.lookups[build_side];
        self.matches.insert(build_side, row);
        for (slot, column) in table.slots.iter().zip(&table.columns) {
            let nullable = may_be_null_row || column.array.logical_null_count() > 1;
            let layout = ColumnLayout { stored: column.array.data_type().clone(), nullable };
            let source = match self.program.is_wide {
                true => SlotValue::Payload(column.addresses, layout, row),
                false => SlotValue::Column(self.constant_buffers(&column.addresses), layout, row),
            };
            self.slots.insert(*slot, source);
        }
    }
}
