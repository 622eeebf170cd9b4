//! Turns a pane's groups into their portable form, wherever they stand.

use arrow::array::ArrayRef;
use tailrace_plan::Result;
use tailrace_plan::window::Pane;

use super::{Finder, Grouper, Groups, slots};
use crate::keys::owner;
use crate::runtime::Axis;
use crate::words::{Shape, is_text};

/// The rows in one exported batch, but for the last.
const BATCH_ROWS: usize = 1 << 13;

/// Groups in their portable form.
pub struct Partials {
    /// The keys, then the cells.
    pub columns: Vec<ArrayRef>,
    /// Each pane, and how many of the rows in turn are its own.
    pub panes: Vec<(Pane, usize)>,
}

impl Grouper {
    /// Gives panes up, split by the worker that owns each key. A shared table goes with the last worker to do so.
    pub fn export(&mut self, mut panes: Vec<(Pane, Groups)>, workers: usize) -> Result<Vec<(usize, Partials)>> {
        let (shape, mut batches) = (&self.program.shape, vec![]);
        let mut parcels: Vec<Parcel> =
            (0..workers).map(|_| Parcel { words: vec![], panes: vec![], counted_words: 0 }).collect();
        for (pane, groups) in &mut panes {
            self.check(groups);
            self.hashed_keys = [groups.store.table.len(), groups.narrow.table.len()];
            let shared = groups.shared.take().and_then(|table| self.method.leave(self.node, *pane, table));
            let (pane, groups) = (*pane, &*groups);
            let mut send = |entries: &[u64]| {
                parcels.iter_mut().for_each(|parcel| parcel.words.reserve(entries.len() / workers * 9 / 8));
                for entry in entries.chunks_exact(shape.width()) {
                    // SAFETY: an entry's text is in its pane, or among the values of a coded key.
                    let worker = owner(unsafe { shape.route(entry) }, workers);
                    parcels[worker].words.extend_from_slice(entry);
                }
                for (worker, parcel) in parcels.iter_mut().enumerate() {
                    parcel.count(pane, shape);
                    if parcel.words.len() >= BATCH_ROWS * shape.width() {
                        // SAFETY: as above, and `panes` outlives the parcels.
                        batches.push((worker, unsafe { parcel.take(shape) }?));
                    }
                }
                Ok(())
            };
            groups.store.table.entries().chunks(BATCH_ROWS * shape.width()).try_for_each(&mut send)?;
            for (axes, array) in &groups.arrays {
                self.widen(axes, array, 0, |position, _| position, &mut send)?;
            }
            let axes = &self.method.axes;
            self.widen(axes, groups.narrow.table.entries(), 2, |_, entry| entry[1], &mut send)?;
            match (shared, self.method.finder) {
                (Some(words), Finder::SharedHashed) => {
                    self.widen(axes, &words, 1, |_, entry| entry[0] - 1, &mut send)?
                }
                (Some(words), _) => self.widen(axes, &words, 0, |position, _| position, &mut send)?,
                (None, _) => {}
            }
        }
        for (worker, parcel) in parcels.iter_mut().enumerate().filter(|(_, parcel)| !parcel.words.is_empty()) {
            // SAFETY: as above.
            batches.push((worker, unsafe { parcel.take(shape) }?));
        }
        Ok(batches)
    }

    /// Sends the groups in `words`, each as the entry that it would be in a table of whole keys.
    /// They have so many words before their cells, and `slot` gives the slot of one at a position.
    fn widen(
        &self,
        axes: &[Axis],
        words: &[u64],
        key_words: usize,
        slot: impl Fn(u64, &[u64]) -> u64,
        send: &mut impl FnMut(&[u64]) -> Result<()>,
    ) -> Result<()> {
        let shape = &self.program.shape;
        let (width, mut used, mut entries) = (key_words + shape.cell_words(), vec![], vec![]);
        for (words, first) in words.chunks(BATCH_ROWS * width).zip((0..).step_by(BATCH_ROWS)) {
            // The first cell counts rows. Whether it has any cannot be predicted, so that takes no branch.
            used.resize(words.len() / width, 0);
            let count = words.chunks_exact(width).zip(0..).fold(0, |count, (group, position)| {
                used[count] = position;
                count + usize::from(group[key_words] != 0)
            });
            entries.clear();
            entries.resize(count * shape.width(), 0);
            let group = |position: u64| &words[position as usize * width..];
            let mut columns = WordColumns { entries: &mut entries, width: shape.width(), slots: &used[..count] };
            for word in 0..shape.cell_words() {
                columns.fill(shape.key_words + word, |position| group(position)[key_words + word]);
            }
            for (key, ((ty, at), axis)) in shape.values.iter().zip(axes).enumerate() {
                let stride = slots(&axes[key + 1..]) as u64;
                let value = |position: u64| {
                    let slot = slot(first + position, group(position));
                    (axis.base as u64).wrapping_add(if axes.len() == 1 { slot } else { slot / stride % axis.extent })
                };
                if is_text(ty) {
                    columns.fill(*at, |position| self.coded[key].values[value(position) as usize].len() as u64);
                    columns.fill(at + 1, |position| self.coded[key].values[value(position) as usize].as_ptr() as u64);
                } else {
                    columns.fill(*at, value);
                }
            }
            send(&entries)?;
        }
        Ok(())
    }
}

/// An entry for each of some slots, filled one word of all entries at a time.
struct WordColumns<'a> {
    entries: &'a mut [u64],
    width: usize,
    slots: &'a [u64],
}

impl WordColumns<'_> {
    fn fill(&mut self, at: usize, word: impl Fn(u64) -> u64) {
        self.entries.chunks_exact_mut(self.width).zip(self.slots).for_each(|(entry, slot)| entry[at] = word(*slot));
    }
}

/// Entries on their way to one worker.
struct Parcel {
    words: Vec<u64>,
    panes: Vec<(Pane, usize)>,
    /// The words that `panes` accounts for.
    counted_words: usize,
}

impl Parcel {
    /// Notes that the latest entries are of this pane.
    fn count(&mut self, pane: Pane, shape: &Shape) {
        let rows = (self.words.len() - std::mem::replace(&mut self.counted_words, self.words.len())) / shape.width();
        self.panes.extend((rows > 0).then_some((pane, rows)));
    }

    /// # Safety
    /// The entries have this shape, and what they point to is live.
    unsafe fn take(&mut self, shape: &Shape) -> Result<Partials> {
        let rows = self.words.chunks_exact(shape.width());
        // SAFETY: by the conditions above.
        let columns = unsafe { [shape.values(rows.clone())?, shape.cells(rows)?] }.concat();
        self.words.clear();
        self.counted_words = 0;
        Ok(Partials { columns, panes: std::mem::take(&mut self.panes) })
    }
}
