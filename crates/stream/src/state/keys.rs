//! The keys that an operator has state for, numbered from zero, and how long each must be kept.

use tailrace_common::Result;
use tailrace_exec::batch::Batch;
use tailrace_exec::memory::vector_bytes;
use tailrace_jit::{KeyCode, KeyTable};
use tailrace_plan::job::Slot;

pub struct Keyed {
    code: KeyCode,
    pub table: KeyTable,
    /// For each key, the last time at which its state is of use.
    pub until: Vec<i64>,
    /// How many keys the last sweep left.
    swept: usize,
}

impl Keyed {
    pub fn new(code: &KeyCode) -> Keyed {
        Keyed { code: code.clone(), table: KeyTable::new(code), until: vec![], swept: 0 }
    }

    pub fn size_bytes(&self) -> usize {
        self.table.size_bytes() + vector_bytes(&self.until)
    }

    /// Forgets every key, and makes room for so many.
    pub fn clear(&mut self, keys: usize) {
        self.table.clear(keys);
        self.until.clear();
    }

    /// The number of each row's key, which is in these slots.
    pub fn identify(&mut self, frame: &Batch, slots: &[Slot]) -> Result<Vec<u32>> {
        let keys = slots.iter().map(|slot| frame.column(*slot).cloned()).collect::<Result<Vec<_>>>()?;
        let ids = self.table.identify(&keys, frame.rows)?;
        self.until.resize(self.table.bound(), i64::MIN);
        Ok(ids)
    }

    /// Each time that the keys have doubled, forgets those of no use from `time` on, if they are
    /// many. It then gives the old numbers of the others, in the order of their new ones.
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
        self.table = KeyTable::new(&self.code);
        self.table.identify(&keys, ids.len())?;
        (self.swept, self.until) = (ids.len(), ids.iter().map(|id| self.until[*id as usize]).collect());
        Ok(Some(ids))
    }
}

/// The new number for each old one that a sweep left.
pub fn renumbering(ids: &[u32]) -> Vec<u32> {
    let mut numbers = vec![0; ids.last().map_or(0, |last| *last as usize + 1)];
    ids.iter().zip(0..).for_each(|(old, new)| numbers[*old as usize] = new);
    numbers
}
