//! Converts a pane's groups to their portable form, from whichever tables and arrays hold them.

use arrow::array::ArrayRef;
use tailrace_common::Result;
use tailrace_plan::window::Pane;

use super::{Grouper, Groups};
use crate::runtime::Axis;
use crate::words::{RowLayout, is_text};

/// The number of groups that are copied at a time.
const STEP_ROWS: usize = 1 << 12;

/// Receives groups in their portable form: the columns of keys and then of accumulators, and each pane with the number
/// of consecutive rows that belong to it.
type ExportSink<'a> = &'a mut dyn FnMut(Vec<ArrayRef>, Vec<(Pane, usize)>) -> Result<()>;

/// Collects entries of whole keys until they fill a batch.
struct ExportBatch<'a> {
    shape: &'a RowLayout,
    most_rows: usize,
    entries: Vec<u64>,
    panes: Vec<(Pane, usize)>,
    sink: ExportSink<'a>,
}

impl ExportBatch<'_> {
    /// Records that the latest `rows` entries belong to `pane`, and flushes the batch if it is full.
    ///
    /// # Safety
    /// What the entries point to stays live until the last [`ExportBatch::flush`].
    unsafe fn count(&mut self, pane: Pane, rows: usize) -> Result<()> {
        match self.panes.last_mut() {
            Some((last, before)) if *last == pane => *before += rows,
            _ => self.panes.extend((rows > 0).then_some((pane, rows))),
        }
        if self.entries.len() >= self.most_rows * self.shape.width() { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        if self.panes.is_empty() {
            return Ok(());
        }
        let rows = self.entries.chunks_exact(self.shape.width());
        // SAFETY: the entries have the shape, and `count` has had each of them.
        let columns = unsafe { [self.shape.values(rows.clone())?, self.shape.accumulators(rows)?] }.concat();
        self.entries.clear();
        (self.sink)(columns, std::mem::take(&mut self.panes))
    }
}

impl Grouper {
    /// Exports `panes` in batches of about `most_rows` rows. The last worker to leave a shared table exports it.
    pub fn export(&mut self, mut panes: Vec<(Pane, Groups)>, most_rows: usize, sink: ExportSink) -> Result<()> {
        let compiled = self.compiled.clone();
        let mut batch = ExportBatch { shape: &compiled.program.shape, most_rows, entries: vec![], panes: vec![], sink };
        for (pane, groups) in &mut panes {
            self.check(groups);
            let shared = groups.shared.take().and_then(|table| self.method.leave(self.node, *pane, table));
            for entries in groups.store.table.entries().chunks(STEP_ROWS * batch.shape.width()) {
                batch.entries.extend_from_slice(entries);
                // SAFETY: an entry's text is in its pane, which outlives the batch.
                unsafe { batch.count(*pane, entries.len() / batch.shape.width()) }?;
            }
            let arrays = groups.arrays.iter().map(|(axes, words)| (axes, words));
            let mut keys = 0;
            for (axes, words) in arrays.chain(shared.iter().map(|words| (&self.method.axes, words))) {
                keys = self.widen(axes, words, *pane, &mut batch)?;
            }
            self.hashed_keys = groups.store.table.len();
            if 8 * (keys + self.hashed_keys) < self.capacity {
                self.capacity = (self.capacity / 2).max(16);
            }
        }
        batch.flush()
    }

    /// Adds the groups of an array or a table of slots to `batch`, each as the entry that it would be in a table of
    /// whole keys. Returns the number of groups.
    fn widen(&self, axes: &[Axis], words: &[u64], pane: Pane, batch: &mut ExportBatch) -> Result<usize> {
        let shape = batch.shape;
        let key_words = usize::from(self.method.finder.hashes_slots());
        let width = key_words + shape.accumulator_words();
        let mut used = vec![];
        let mut slots = vec![];
        let mut total = 0;
        for (words, first) in words.chunks(STEP_ROWS * width).zip((0..).step_by(STEP_ROWS)) {
            // The first accumulator counts rows. Whether a group has any cannot be predicted, so the test takes no
            // branch.
            used.resize(words.len() / width, 0);
            let count = words.chunks_exact(width).zip(0..).fold(0, |count, (group, position)| {
                used[count] = position;
                count + usize::from(group[key_words] != 0)
            });
            let start = batch.entries.len();
            batch.entries.resize(start + count * shape.width(), 0);
            let entries = &mut batch.entries[start..];
            for word in 0..shape.accumulator_words() {
                for (entry, position) in entries.chunks_exact_mut(shape.width()).zip(&used) {
                    entry[shape.key_words + word] = words[position * width + key_words + word];
                }
            }
            // The keys are divided out of the slot from the last to the first, which is the quotient that remains.
            let slot =
                |position: &usize| if key_words == 0 { (first + position) as u64 } else { words[position * width] - 1 };
            slots.clear();
            slots.extend(used[..count].iter().map(slot));
            for (key, ((ty, at), axis)) in shape.values.iter().zip(axes).enumerate().rev() {
                for (entry, slot) in entries.chunks_exact_mut(shape.width()).zip(&mut slots) {
                    let offset =
                        if key == 0 { *slot } else { std::mem::replace(slot, *slot / axis.extent) % axis.extent };
                    entry[*at] = (axis.base as u64).wrapping_add(offset);
                    if is_text(ty) {
                        let text = self.coded[key].value(entry[*at] as u32);
                        (entry[*at], entry[at + 1]) = (text.len() as u64, text.as_ptr() as u64);
                    }
                }
            }
            // SAFETY: an entry's text is in its pane, or among the values of a coded key. Both outlive the batch.
            unsafe { batch.count(pane, count) }?;
            total += count;
        }
        Ok(total)
    }
}
