//! Gives each distinct key an id. It uses the same compiled hash table as grouping does, with no accumulators.

mod dense;
pub(crate) mod parallel;
mod slots;

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::{DataType, Int32Type, Int64Type};
use tailrace_common::Result;
use tailrace_expr::Expr;
use tailrace_kernels::{CHUNK_ROWS, HashTable, Selection};
use tailrace_plan::source::Column;

use self::dense::DenseIds;
use self::slots::Slots;
use crate::compiled::CompiledLoop;
use crate::program::{LoopOutput, Program, Scope};
use crate::runtime::{EntryStore, LoopContext, text};
use crate::words::{RowLayout, is_text};

/// The largest batch of keys that is remembered, in case the next batch is the same.
const MOST_RECENT_ROWS: usize = 1 << 14;

/// The compiled loop that numbers keys of given types. The key tables of all workers share it.
#[derive(Clone)]
pub struct KeyCode(Arc<CompiledLoop>);

impl KeyCode {
    /// Creates the loop for keys of these scalar types.
    pub fn new(types: Vec<DataType>) -> KeyCode {
        let values = types.iter().enumerate().map(|(slot, ty)| Expr::column(slot, ty.clone())).collect();
        let shape = RowLayout::new(types.iter().cloned(), &[]);
        let slots = types.into_iter().map(|ty| Column { name: "key".into(), ty }).collect();
        let scope = Arc::new(Scope { slots, lookups: vec![] });
        KeyCode(CompiledLoop::new(Program::new(scope, vec![], values, shape, LoopOutput::Identify)))
    }
}

/// Distinct keys, numbered from zero as they are first seen. With no key columns there is one key.
pub struct KeyTable {
    pub(crate) compiled: Arc<CompiledLoop>,
    pub(crate) store: EntryStore,
    selection: Selection,
    /// The latest batch of keys and their ids. Consecutive dense panes often bring exactly the same keys.
    recent: (Vec<ArrayRef>, Vec<u32>),
    /// The array that replaces hashing while the key is one column of close integers, or else the number of keys at
    /// which such an array is tried again.
    dense: Result<DenseIds, usize>,
    /// The number of keys that the caller expects to add.
    expected: usize,
}

impl KeyTable {
    /// Creates an empty table.
    pub fn new(code: &KeyCode) -> KeyTable {
        KeyTable {
            compiled: code.0.clone(),
            store: EntryStore::new(HashTable::with_capacity(0, 0)),
            selection: Selection::default(),
            recent: Default::default(),
            dense: Err(0),
            expected: 0,
        }
    }

    /// Removes every key, and makes room for `keys` new ones.
    pub fn clear(&mut self, keys: usize) {
        self.store = EntryStore::new(HashTable::with_capacity(keys, self.compiled.program.shape.width()));
        (self.recent, self.dense, self.expected) = (Default::default(), Err(0), 0);
    }

    /// Announces that about `keys` keys will come, so that the first few are not judged too sparse for an array.
    pub fn expect(&mut self, keys: usize) {
        self.expected = keys;
    }

    /// Returns the memory that the table holds.
    pub fn size_bytes(&self) -> usize {
        self.store.size_bytes() + self.dense.as_ref().map_or(0, DenseIds::size_bytes)
    }

    /// Returns a number greater than every key's id.
    pub fn bound(&self) -> usize {
        if self.compiled.program.values.is_empty() { 1 } else { self.store.table.len() }
    }

    /// Returns the id of each row's key, and adds the keys that are new.
    pub fn identify(&mut self, keys: &[ArrayRef], rows: usize) -> Result<Vec<u32>> {
        if keys.is_empty() {
            return Ok(vec![0; rows]);
        }
        if let Some(slots) = Slots::of(keys, rows) {
            return self.by_slot(keys, slots);
        }
        if self.recent.0 == keys {
            return Ok(self.recent.1.clone());
        }
        let dense_ids = match keys {
            [key] if key.null_count() > 0 => None,
            [key] if let Some(key) = key.as_primitive_opt::<Int64Type>() => self.by_offset(key.values()),
            [key] if let Some(key) = key.as_primitive_opt::<Int32Type>() => self.by_offset(key.values()),
            _ => None,
        };
        let ids = dense_ids.map_or_else(|| self.by_hash(keys, rows), Ok)?;
        if rows <= MOST_RECENT_ROWS {
            self.recent = (keys.to_vec(), ids.clone());
        }
        Ok(ids)
    }

    /// Hashes only the first row of each slot.
    fn by_slot(&mut self, keys: &[ArrayRef], slots: Slots) -> Result<Vec<u32>> {
        let first_rows = UInt32Array::from(slots.first_rows());
        let distinct = keys.iter().map(|key| take(key, &first_rows, None)).collect::<Result<Vec<_>, _>>()?;
        let mut ids = vec![0; slots.count];
        for (row, id) in first_rows.values().iter().zip(self.by_hash(&distinct, first_rows.len())?) {
            ids[slots.of_rows[*row as usize] as usize] = id;
        }
        Ok(slots.of_rows.into_iter().map(|slot| ids[slot as usize]).collect())
    }

    /// Returns the text of the key with some id, in a table whose only column is text.
    #[inline]
    pub(crate) fn text(&self, id: u32) -> &[u8] {
        let (entry, (ty, at)) = (self.entry(id), &self.compiled.program.shape.values[0]);
        assert!(is_text(ty));
        // SAFETY: the entry's text is in the table.
        unsafe { text(entry[at + 1], entry[*at]) }
    }

    fn by_offset<T: Copy + Into<i64>>(&mut self, values: &[T]) -> Option<Vec<u32>> {
        let keys = self.store.table.len();
        if self.dense.as_ref().is_err_and(|enough| keys >= *enough) {
            self.dense = DenseIds::of(&self.store.table).ok_or(2 * keys + 1);
        }
        self.dense.as_mut().ok()?.identify(values, self.expected, &mut self.store.table)
    }

    /// Does what [`KeyTable::identify`] does, but always hashes, so every key is in the table's index afterwards.
    pub(crate) fn by_hash(&mut self, keys: &[ArrayRef], rows: usize) -> Result<Vec<u32>> {
        let known = self.store.table.len();
        if self.dense.is_ok() {
            self.dense = Err(2 * known + 1024);
            if known > 0 {
                let known_keys = self.keys(&Vec::from_iter(0..known as u32))?;
                self.store = EntryStore::new(HashTable::with_capacity(known, self.compiled.program.shape.width()));
                self.by_hash(&known_keys, known)?;
            }
        }
        let mut bound = self.compiled.bind(&keys.iter().cloned().enumerate().collect(), rows)?;
        let (mut ids, mut words) = (Vec::with_capacity(rows), Vec::with_capacity(rows.min(CHUNK_ROWS)));
        for base in (0..rows).step_by(CHUNK_ROWS) {
            self.selection.set_all(CHUNK_ROWS.min(rows - base));
            let mut context = LoopContext::new();
            context.point_at_store(&mut self.store, &self.compiled.program.shape.blank);
            context.point_at_buffer(&mut words);

            // SAFETY: the program identifies, in a store that only it has filled, and writes a word for each row.
            unsafe {
                bound.run(&mut context, &self.selection, base);
                context.commit_buffer();
            }
            ids.extend(words.drain(..).map(|id| id as u32));
        }
        Ok(ids)
    }

    /// Returns the keys that have these ids.
    pub fn keys(&self, ids: &[u32]) -> Result<Vec<ArrayRef>> {
        // SAFETY: the entries have the program's shape, and their text is in the table.
        unsafe { self.compiled.program.shape.values(ids.iter().map(|id| self.entry(*id))) }
    }

    #[inline]
    fn entry(&self, id: u32) -> &[u64] {
        let width = self.compiled.program.shape.width();
        &self.store.table.entries()[id as usize * width..][..width]
    }
}
