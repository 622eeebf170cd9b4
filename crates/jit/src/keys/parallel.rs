//! Builds a hash table of many keys on all workers at once.
//!
//! Every row gets an entry, whose text stays in the row's batch. Workers claim the words of the index by
//! compare-and-swap, and a row whose key is there already takes the number of that entry.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use arrow::array::ArrayRef;
use tailrace_common::tasks::TaskPool;
use tailrace_common::{Error, Result};
use tailrace_kernels::{CHUNK_ROWS, HashTable, Selection, prefetch_line};

use super::KeyCode;
use crate::compiled::CompiledLoop;
use crate::program::{LoopOutput, Program};
use crate::runtime::{LoopContext, text};
use crate::words::{RowLayout, is_text};

/// How many rows ahead of the one that is inserted the index is prefetched.
const PREFETCH_ROWS: usize = 16;

/// A table of the keys of some batches.
pub(crate) struct BatchKeys {
    pub table: HashTable,
    /// For each row, the entry that stands for its key. That of a row with a NULL is its own, and cannot be found.
    pub numbers: Vec<u32>,
    /// The arrays that the entries point into.
    pub texts: Vec<ArrayRef>,
}

struct SharedTable {
    compiled: Arc<CompiledLoop>,
    index: Box<[AtomicU64]>,
    entries: Box<[AtomicU64]>,
}

/// Returns words that are zero. Their pages are first touched by whoever writes to them.
fn zeros(count: usize) -> Box<[AtomicU64]> {
    // SAFETY: an atomic integer whose bytes are zero is valid.
    unsafe { Box::new_zeroed_slice(count).assume_init() }
}

/// Indexes the key columns of some batches, each of which has rows.
pub(crate) fn index_batches(code: &KeyCode, batches: Vec<Vec<ArrayRef>>, pool: &TaskPool) -> Result<BatchKeys> {
    let Program { scope, values, shape, .. } = &code.0.program;
    let program = Program::new(scope.clone(), vec![], values.clone(), shape.clone(), LoopOutput::Hash);
    let mut rows = 0;
    let numbered = |keys: Vec<ArrayRef>| {
        rows += keys[0].len();
        (rows - keys[0].len(), keys)
    };
    let batches = Vec::from_iter(batches.into_iter().map(numbered));
    let table = Arc::new(SharedTable {
        compiled: CompiledLoop::new(program),
        index: zeros((rows + rows * 2 / 3 + 1).next_power_of_two()),
        entries: zeros(rows * shape.width()),
    });
    let shared = table.clone();
    let parts = pool.map(batches, move |(first, keys)| shared.insert_batch(first, &keys))?;
    let table = Arc::into_inner(table).ok_or_else(|| Error::internal("a task outlives its result"))?;
    let words = |words: Box<[AtomicU64]>| words.into_vec().into_iter().map(AtomicU64::into_inner).collect();
    let (numbers, texts): (Vec<Vec<u32>>, Vec<Vec<ArrayRef>>) = parts.into_iter().unzip();
    let table = HashTable::from_parts(words(table.index), words(table.entries), rows);
    Ok(BatchKeys { table, numbers: numbers.concat(), texts: texts.concat() })
}

impl SharedTable {
    /// Inserts a batch whose first row has the entry `first`. Returns the numbers of its keys, and its arrays of text.
    fn insert_batch(&self, first: usize, keys: &[ArrayRef]) -> Result<(Vec<u32>, Vec<ArrayRef>)> {
        let rows = keys[0].len();
        let shape = &self.compiled.program.shape;
        let width = shape.width();
        let mut bound = self.compiled.bind(&keys.iter().cloned().enumerate().collect(), rows)?;
        let mut selection = Selection::default();
        let mut words = Vec::with_capacity(rows.min(CHUNK_ROWS) * (width + 1));
        let mut numbers = Vec::with_capacity(rows);
        for base in (0..rows).step_by(CHUNK_ROWS) {
            selection.set_all(CHUNK_ROWS.min(rows - base));
            words.clear();
            let mut context = LoopContext::new();
            context.point_at_buffer(&mut words);
            // SAFETY: the program writes a key and its hash for each row, and the buffer has room for those.
            unsafe {
                bound.run(&mut context, &selection, base);
                context.commit_buffer();
            }
            for (row, hashed) in words.chunks_exact(width + 1).enumerate() {
                if let Some(ahead) = words.get((row + PREFETCH_ROWS) * (width + 1) + width) {
                    prefetch_line(&self.index[(ahead >> 32) as usize & (self.index.len() - 1)]);
                }
                // SAFETY: the text of every entry is in an array that the caller keeps.
                numbers.push(unsafe { self.insert(shape, first + base + row, &hashed[..width], hashed[width]) });
            }
        }
        let texts = bound.pinned.iter().zip(&shape.values).filter(|(_, (ty, _))| is_text(ty));
        Ok((numbers, texts.map(|(column, _)| column.array.clone()).collect()))
    }

    /// Writes a key as the entry `number`, and returns the number of the entry that the index has for it.
    ///
    /// # Safety
    /// The text that the key and all entries point to is live.
    #[inline]
    unsafe fn insert(&self, shape: &RowLayout, number: usize, key: &[u64], hash: u64) -> u32 {
        let entry = |number: usize| &self.entries[number * key.len()..][..key.len()];
        entry(number).iter().zip(key).for_each(|(word, value)| word.store(*value, Relaxed));
        if key[..shape.values.len().div_ceil(64)].iter().any(|nulls| *nulls != 0) {
            return number as u32;
        }
        let is_equal = |other: &[AtomicU64]| {
            let word = |at: usize| other[at].load(Relaxed);
            let mut values = shape.values.iter().zip(shape.values.iter().skip(1).map(|(_, at)| *at).chain([key.len()]));
            values.all(|((ty, at), end)| match is_text(ty) {
                // SAFETY: by the conditions above.
                true => unsafe { text(key[at + 1], key[*at]) == text(word(at + 1), word(*at)) },
                false => (*at..end).all(|at| key[at] == word(at)),
            })
        };
        let claim = hash >> 32 << 32 | (number as u64 + 1);
        let mut position = (hash >> 32) as usize;
        loop {
            let word = &self.index[position & (self.index.len() - 1)];
            match word.compare_exchange(0, claim, Release, Acquire) {
                Ok(_) => return number as u32,
                Err(taken) if taken >> 32 == hash >> 32 && is_equal(entry(taken as u32 as usize - 1)) => {
                    return taken as u32 - 1;
                }
                Err(_) => position += 1,
            }
        }
    }
}
