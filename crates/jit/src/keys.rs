//! Numbers for keys: the same compiled hash table as for groups, with no accumulators.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, Int32Type, Int64Type};
use tailrace_common::Result;
use tailrace_expr::Expr;
use tailrace_kernels::{CHUNK_ROWS, HashTable, Selection};
use tailrace_plan::source::Column;

use crate::places::Places;
use crate::program::{Ending, Program, Scope};
use crate::runtime::{Context, Store};
use crate::words::Shape;

const MOST_RECENT_ROWS: usize = 1 << 14;

/// The loop that numbers keys of some types. Tables on every worker share it.
#[derive(Clone)]
pub struct KeyCode(Arc<Program>);

impl KeyCode {
    /// For keys of these scalar types.
    pub fn new(types: Vec<DataType>) -> KeyCode {
        let values = types.iter().enumerate().map(|(slot, ty)| Expr::column(slot, ty.clone())).collect();
        let shape = Shape::new(types.iter().cloned(), &[]);
        let slots = types.into_iter().map(|ty| Column { name: "key".into(), ty }).collect();
        KeyCode(Program::new(Arc::new(Scope { slots, lookups: vec![] }), vec![], values, shape, Ending::Identify))
    }
}

/// Distinct keys, numbered from zero as they are first seen. With no key columns there is one key.
pub struct KeyTable {
    pub(crate) program: Arc<Program>,
    pub(crate) store: Store,
    selection: Selection,
    /// The latest keys and their numbers. One dense pane after another brings just the same keys.
    recent: (Vec<ArrayRef>, Vec<u32>),
    /// What stands in for hashing while there is a single key of close integers, and how many keys
    /// there must be before that is tried again.
    places: Result<Places, usize>,
    /// How many keys are about to come.
    expected: usize,
}

impl KeyTable {
    /// An empty table.
    pub fn new(code: &KeyCode) -> KeyTable {
        KeyTable {
            program: code.0.clone(),
            store: Store::new(HashTable::with_capacity(0, 0)),
            selection: Selection::default(),
            recent: Default::default(),
            places: Err(0),
            expected: 0,
        }
    }

    /// Forgets every key, and makes room for so many.
    pub fn clear(&mut self, keys: usize) {
        self.store = Store::new(HashTable::with_capacity(keys, self.program.shape.width()));
        (self.recent, self.places, self.expected) = (Default::default(), Err(0), 0);
    }

    /// Says that about so many keys will come, so that the first few need not look far apart.
    pub fn expect(&mut self, keys: usize) {
        self.expected = keys;
    }

    /// The memory that it holds.
    pub fn size_bytes(&self) -> usize {
        self.store.size_bytes() + self.places.as_ref().map_or(0, Places::size_bytes)
    }

    /// A number greater than that of every key.
    pub fn bound(&self) -> usize {
        if self.program.values.is_empty() { 1 } else { self.store.table.len() }
    }

    /// The number of each row's key. New keys are added.
    pub fn identify(&mut self, keys: &[ArrayRef], rows: usize) -> Result<Vec<u32>> {
        if keys.is_empty() {
            return Ok(vec![0; rows]);
        }
        if self.recent.0 == keys {
            return Ok(self.recent.1.clone());
        }
        let placed = match keys {
            [key] if key.null_count() > 0 => None,
            [key] if let Some(key) = key.as_primitive_opt::<Int64Type>() => self.by_place(key.values()),
            [key] if let Some(key) = key.as_primitive_opt::<Int32Type>() => self.by_place(key.values()),
            _ => None,
        };
        let ids = placed.map_or_else(|| self.by_hash(keys, rows), Ok)?;
        if rows <= MOST_RECENT_ROWS {
            self.recent = (keys.to_vec(), ids.clone());
        }
        Ok(ids)
    }

    fn by_place<T: Copy + Into<i64>>(&mut self, values: &[T]) -> Option<Vec<u32>> {
        let keys = self.store.table.len();
        if self.places.as_ref().is_err_and(|enough| keys >= *enough) {
            self.places = Places::of(&self.store.table).ok_or(2 * keys + 1);
        }
        self.places.as_mut().ok()?.identify(values, self.expected, &mut self.store.table)
    }

    /// The same as [`KeyTable::identify`], and every key is in the table's index afterwards.
    pub(crate) fn by_hash(&mut self, keys: &[ArrayRef], rows: usize) -> Result<Vec<u32>> {
        let known = self.store.table.len();
        if self.places.is_ok() {
            self.places = Err(2 * known + 1024);
            if known > 0 {
                let placed = self.keys(&Vec::from_iter(0..known as u32))?;
                self.store = Store::new(HashTable::with_capacity(known, self.program.shape.width()));
                self.by_hash(&placed, known)?;
            }
        }
        let mut bound = self.program.bind(&keys.iter().cloned().enumerate().collect(), rows)?;
        let (mut ids, mut words) = (Vec::with_capacity(rows), Vec::with_capacity(rows.min(CHUNK_ROWS)));
        for base in (0..rows).step_by(CHUNK_ROWS) {
            self.selection.set_all(CHUNK_ROWS.min(rows - base));
            let mut context = Context::new();
            context.point_at_store(&mut self.store);
            context.blank = &self.program.shape.blank[..];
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

    /// The keys with these numbers.
    pub fn keys(&self, ids: &[u32]) -> Result<Vec<ArrayRef>> {
        // SAFETY: the entries have the program's shape, and their text is in the table.
        unsafe { self.program.shape.values(ids.iter().map(|id| self.entry(*id))) }
    }

    #[inline]
    fn entry(&self, id: u32) -> &[u64] {
        let width = self.program.shape.width();
        &self.store.table.entries()[id as usize * width..][..width]
    }
}
