//! Turns a pane's groups into their portable form, wherever they stand.

use arrow::array::ArrayRef;
use tailrace_common::Result;
use tailrace_plan::window::Pane;

use super::{Grouper, Groups};
use crate::runtime::Axis;
use crate::words::{Shape, is_text};

/// The groups that are copied at a time.
const STEP_ROWS: usize = 1 << 12;

/// Takes groups in their portable form: the keys and then the accumulators; and each pane, with how many of the rows in turn are its own.
type Give<'a> = &'a mut dyn FnMut(Vec<ArrayRef>, Vec<(Pane, usize)>) -> Result<()>;

/// Entries of whole keys, on their way into a batch.
struct Batch<'a> {
    shape: &'a Shape,
    most_rows: usize,
    entries: Vec<u64>,
    panes: Vec<(Pane, usize)>,
    give: Give<'a>,
}

impl Batch<'_> {
    /// Notes that so many of the latest entries are of a pane.
    ///
    /// # Safety
    /// What the entries point to stays live until the last [`Batch::flush`].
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
        (self.give)(columns, std::mem::take(&mut self.panes))
    }
}

impl Grouper {
    /// Gives panes up, in batches of about so many rows. A shared table goes with the last worker to do so.
    pub fn export(&mut self, mut panes: Vec<(Pane, Groups)>, most_rows: usize, give: Give) -> Result<()> {
        let program = self.program.clone();
        let mut batch = Batch { shape: &program.shape, most_rows, entries: vec![], panes: vec![], give };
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

    /// Adds the groups of an array or a table of slots, each as the entry that it would be in a
    /// table of whole keys. Says how many there were.
    fn widen(&self, axes: &[Axis], words: &[u64], pane: Pane, batch: &mut Batch) -> Result<usize> {
        let (shape, key_words) = (batch.shape, usize::from(self.method.finder.hashes_slots()));
        let (width, mut used, mut slots, mut total) = (key_words + shape.accumulator_words(), vec![], vec![], 0);
        for (words, first) in words.chunks(STEP_ROWS * width).zip((0..).step_by(STEP_ROWS)) {
            // The first accumulator counts rows. Whether it has any cannot be predicted, so that takes no branch.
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
            // The keys come off the slots from the last to the first, which is then all that is left.
            let slot =
                |position: &usize| if key_words == 0 { (first + position) as u64 } else { words[position * width] - 1 };
            slots.clear();
            slots.extend(used[..count].iter().map(slot));
            for (key, ((ty, at), axis)) in shape.values.iter().zip(axes).enumerate().rev() {
                for (entry, slot) in entries.chunks_exact_mut(shape.width()).zip(&mut slots) {
                    let place =
                        if key == 0 { *slot } else { std::mem::replace(slot, *slot / axis.extent) % axis.extent };
                    entry[*at] = (axis.base as u64).wrapping_add(place);
                    if is_text(ty) {
                        let text = &self.coded[key].values[entry[*at] as usize];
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
