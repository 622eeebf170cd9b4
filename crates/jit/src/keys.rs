//! Numbers for keys: the same compiled hash table as for groups, with no cells.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, PrimitiveArray};
use arrow::datatypes::{ArrowPrimitiveType, DataType, Int32Type, Int64Type};
use tailrace_kernels::{CHUNK_ROWS, HashTable, Selection};
use tailrace_plan::Result;
use tailrace_plan::expr::Expr;
use tailrace_plan::source::Column;

use crate::program::{Ending, Program, Scope};
use crate::runtime::{Access, Context, Store};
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
    /// For a single key of close integers, the least, and from there the number of each that has been seen.
    dense: (i64, Vec<u32>),
}

impl KeyTable {
    /// An empty table.
    pub fn new(code: &KeyCode) -> KeyTable {
        KeyTable {
            program: code.0.clone(),
            store: Store::new(HashTable::with_capacity(0, 0)),
            selection: Selection::default(),
            recent: Default::default(),
            dense: Default::default(),
        }
    }

    /// Forgets every key, and makes room for so many.
    pub fn clear(&mut self, keys: usize) {
        self.store = Store::new(HashTable::with_capacity(keys, self.program.shape.width()));
        (self.recent, self.dense) = Default::default();
    }

    /// The memory that it holds.
    pub fn size_bytes(&self) -> usize {
        self.store.size_bytes() + 4 * self.dense.1.capacity()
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
        let ids = match keys {
            [key] if key.null_count() == 0 && *key.data_type() == DataType::Int64 => self.by_place::<Int64Type>(key)?,
            [key] if key.null_count() == 0 && *key.data_type() == DataType::Int32 => self.by_place::<Int32Type>(key)?,
            _ => self.by_hash(keys, rows)?,
        };
        if rows <= MOST_RECENT_ROWS {
            self.recent = (keys.to_vec(), ids.clone());
        }
        Ok(ids)
    }

    /// Looks integers up in an array, once the table has enough of their range to pay for one.
    fn by_place<T: ArrowPrimitiveType<Native: Into<i64>>>(&mut self, key: &ArrayRef) -> Result<Vec<u32>> {
        const UNSEEN: u32 = u32::MAX;
        let (values, (base, numbers)) = (key.as_primitive::<T>().values(), &self.dense);
        let place = |value: T::Native, base: i64| value.into().wrapping_sub(base) as usize;
        let is_far =
            |value: &T::Native| (*value).into().abs_diff(values[0].into()) > 4 * self.store.table.len() as u64 + 1024;
        if numbers.is_empty() && (self.store.table.is_empty() || values.iter().take(64).any(is_far)) {
            return self.by_hash(std::slice::from_ref(key), key.len());
        }
        let mut ids: Vec<u32> =
            values.iter().map(|value| numbers.get(place(*value, *base)).copied().unwrap_or(UNSEEN)).collect();
        if !ids.contains(&UNSEEN) {
            return Ok(ids);
        }
        let missed: Vec<u32> = (0..).zip(&ids).filter(|(_, id)| **id == UNSEEN).map(|(row, _)| row).collect();
        let others: Vec<T::Native> = missed.iter().map(|row| values[*row as usize]).collect();
        let (low, high) = others
            .iter()
            .fold((i64::MAX, i64::MIN), |(low, high), value| (low.min((*value).into()), high.max((*value).into())));
        let others = PrimitiveArray::<T>::new(others.into(), None);
        let found = self.by_hash(&[Arc::new(others.clone())], missed.len())?;
        let (base, numbers) = &mut self.dense;
        let (low, high) = if numbers.is_empty() {
            (low, high)
        } else {
            (low.min(*base), high.max(*base + (numbers.len() as i64 - 1)))
        };
        if high.abs_diff(low) < 4 * self.store.table.len() as u64 + 1024 {
            let before = if numbers.is_empty() { 0 } else { base.abs_diff(low) as usize };
            numbers.splice(0..0, std::iter::repeat_n(UNSEEN, before));
            numbers.resize(high.abs_diff(low) as usize + 1, UNSEEN);
            *base = low;
        }
        for ((row, value), id) in missed.into_iter().zip(others.values()).zip(found) {
            ids[row as usize] = id;
            numbers.get_mut(place(*value, *base)).into_iter().for_each(|number| *number = id);
        }
        Ok(ids)
    }

    fn by_hash(&mut self, keys: &[ArrayRef], rows: usize) -> Result<Vec<u32>> {
        let mut bound = self.program.bind(&keys.iter().cloned().enumerate().collect(), rows)?;
        let (mut ids, mut words) = (Vec::with_capacity(rows), Vec::with_capacity(rows.min(CHUNK_ROWS)));
        for base in (0..rows).step_by(CHUNK_ROWS) {
            self.selection.set_all(CHUNK_ROWS.min(rows - base));
            let mut context = Context::new();
            context.table = Access::new(&mut self.store, &self.program.shape.blank);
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

    /// Which of `workers` owns a key: the one that [`Grouper::export`](crate::Grouper::export) sends it to.
    pub fn owner(&self, id: u32, workers: usize) -> usize {
        // SAFETY: the entry's text is in the table.
        owner(unsafe { self.program.shape.route(self.entry(id)) }, workers)
    }

    #[inline]
    fn entry(&self, id: u32) -> &[u64] {
        let width = self.program.shape.width();
        &self.store.table.entries()[id as usize * width..][..width]
    }
}

#[inline]
pub(crate) fn owner(route: u64, workers: usize) -> usize {
    (((route >> 32) * workers as u64) >> 32) as usize
}
