//! The rows of a chunk that pass a filter: as a bit mask while comparisons narrow them, and then as a selection vector.

/// The number of rows that kernels and compiled loops take at a time. A chunk's columns fit the L1 cache.
pub const CHUNK_ROWS: usize = 2048;
/// Vector stores may write this many entries past the end of a selection.
const SLACK: usize = 16;

/// A bit for each row of a chunk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mask {
    pub(crate) words: [u64; CHUNK_ROWS / 64],
    pub(crate) rows: usize,
}

impl Mask {
    /// Returns a mask in which all of `rows` rows are set.
    pub fn all(rows: usize) -> Mask {
        assert!(rows <= CHUNK_ROWS);
        let mut words = [0; CHUNK_ROWS / 64];
        words[..rows / 64].fill(u64::MAX);
        if !rows.is_multiple_of(64) {
            words[rows / 64] = (1 << (rows % 64)) - 1;
        }
        Mask { words, rows }
    }

    /// Returns a mask of `rows` rows, in which the selected ones are set.
    pub fn of(selection: &Selection, rows: usize) -> Mask {
        assert!(selection.bound <= rows && rows <= CHUNK_ROWS);
        let mut words = [0; CHUNK_ROWS / 64];
        selection.rows().iter().for_each(|row| words[*row as usize / 64] |= 1 << (row % 64));
        Mask { words, rows }
    }

    /// Returns the bits, 64 rows to a word.
    pub fn words(&self) -> &[u64] {
        &self.words[..self.rows.div_ceil(64)]
    }

    /// Keeps the rows whose bit is set in `words`, 64 rows to a word.
    pub fn keep_bits(&mut self, words: impl Iterator<Item = u64>) {
        self.words.iter_mut().zip(words).for_each(|(word, bits)| *word &= bits);
    }

    /// Keeps the rows that pass a test.
    #[inline]
    pub fn keep_if(&mut self, test: impl Fn(usize) -> bool) {
        let word =
            |start: usize| (start..self.rows.min(start + 64)).fold(0, |w, row| w | u64::from(test(row)) << (row % 64));
        let words: [u64; CHUNK_ROWS / 64] = std::array::from_fn(|index| word(index * 64));
        self.keep_bits(words.into_iter());
    }
}

/// A selection vector of positions within a chunk. Each is less than [`Selection::bound`], which compiled code relies
/// on.
pub struct Selection {
    pub(crate) positions: Box<[u32; CHUNK_ROWS + SLACK]>,
    pub(crate) count: usize,
    pub(crate) bound: usize,
    /// Whether `positions` counts up from zero to its end.
    pub(crate) counting: bool,
}

impl Default for Selection {
    fn default() -> Self {
        Selection { positions: Box::new([0; CHUNK_ROWS + SLACK]), count: 0, bound: 0, counting: false }
    }
}

impl Selection {
    /// Selects the first `rows` rows.
    pub fn set_all(&mut self, rows: usize) {
        assert!(rows <= CHUNK_ROWS);
        if !self.counting {
            self.positions.iter_mut().zip(0..).for_each(|(position, row)| *position = row);
        }
        (self.count, self.bound, self.counting) = (rows, rows, true);
    }

    /// Selects the given rows.
    pub fn set(&mut self, rows: impl IntoIterator<Item = u32>) {
        (self.count, self.bound, self.counting) = (0, 0, false);
        for (position, row) in self.positions[..CHUNK_ROWS].iter_mut().zip(rows) {
            *position = row;
            self.bound = self.bound.max(row as usize + 1);
            self.count += 1;
        }
    }

    /// Returns the selected rows.
    pub fn rows(&self) -> &[u32] {
        &self.positions[..self.count]
    }

    /// Returns the selected rows as a range, if there are some and they have no gap. They must be in ascending order.
    pub fn as_run(&self) -> Option<std::ops::Range<usize>> {
        Some(*self.rows().first()? as usize..*self.rows().last()? as usize + 1).filter(|run| run.len() == self.count)
    }

    /// Returns a number that is greater than every selected row.
    pub fn bound(&self) -> usize {
        self.bound
    }
}
