//! The keys that an operator has state for, numbered from zero, and the time at which each expires.

use tailrace_common::Result;
use tailrace_exec::batch::Batch;
use tailrace_exec::memory::vector_bytes;
use tailrace_jit::{KeyCode, KeyTable};
use tailrace_plan::job::Slot;

/// A hash table of keys, with their expiry times.
pub struct ExpiringKeys {
    pub table: KeyTable,
    /// For each key, the last time at which its state is needed.
    pub until: Vec<i64>,
    /// The number of keys that the last sweep left.
    swept: usize,
}

impl ExpiringKeys {
    pub fn new(code: &KeyCode) -> ExpiringKeys {
        ExpiringKeys { table: KeyTable::new(code), until: vec![], swept: 0 }
    }

    pub fn size_bytes(&self) -> usize {
        self.table.size_bytes() + vector_bytes(&self.until)
    }

    /// Forgets every key, and makes room for `keys` new ones.
    pub fn clear(&mut self, keys: usize) {
        self.table.clear(keys);
        self.until.clear();
    }

    /// Returns the number of each row's key, which is in the given slots. New keys are added.
    pub fn identify(&mut self, batch: &Batch, slots: &[Slot]) -> Result<Vec<u32>> {
        let keys = slots.iter().map(|slot| batch.column(*slot).cloned()).collect::<Result<Vec<_>>>()?;
        let ids = self.table.identify(&keys, batch.rows)?;
        self.until.resize(self.table.bound(), i64::MIN);
        Ok(ids)
    }

    /// Forgets the keys that expire before `time`, if the keys have doubled since the last sweep and at least half have
    /// expired. It then returns the old numbers of the remaining keys, in the order of their new ones.
    pub fn sweep(&mut self, time: i64) -> Result<Option<Vec<u32>>> {
        const ALWAYS_KEPT: usize = 4096;
        if self.until.len() <= 2 * self.swept + ALWAYS_KEPT {
            return Ok(None);
        }
        let ids: Vec<u32> = (0..).zip(&self.until).filter(|(_, until)| **until >= time).map(|(id, _)| id).collect();
        if ids.len() > self.until.len() / 2 {
            self.swept = self.until.len();
            return Ok(None);
        }
        let keys = self.table.keys(&ids)?;
        self.table.clear(self.until.len().min(4 * ids.len() + ALWAYS_KEPT));
        self.table.identify(&keys, ids.len())?;
        (self.swept, self.until) = (ids.len(), ids.iter().map(|id| self.until[*id as usize]).collect());
        Ok(Some(ids))
    }
}

/// Returns a table from old key numbers to new ones, given what a sweep returned.
pub fn renumbering(ids: &[u32]) -> Vec<u32> {
    let mut numbers = vec![0; ids.last().map_or(0, |last| *last as usize + 1)];
    ids.iter().zip(0..).for_each(|(old, new)| numbers[*old as usize] = new);
    numbers
}
