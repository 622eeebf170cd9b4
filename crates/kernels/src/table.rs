//! A hash table whose layout compiled code knows.
//!
//! Entries are rows of words, numbered in the order of their insertion. The index is open-addressed
//! with linear probing; each of its words is zero, or the upper half of a hash above an entry's
//! number plus one. Probing starts at that half, so growing never needs the keys. Compiled code
//! searches and inserts, within the [`Room`] that the table has made.

use std::hint::select_unpredictable;
use std::ptr::null_mut;

use crate::simd::prefetch_near;

/// The most searches that are prefetched at once. The pages and lines of more would not all stay in the nearest caches.
pub const WARMED_ROWS: usize = 128;
/// A table of at most this many keys is small.
const SMALL_KEYS: usize = 1 << 12;
const MAX_KEYS: usize = u32::MAX as usize / 2;

/// A hash table of fixed-width entries, which compiled code searches in place.
pub struct HashTable {
    index: Vec<u64>,
    entries: Vec<u64>,
    len: usize,
    /// How many entries are added to the index. Later ones cannot be found again.
    max_indexed: usize,
    /// Blocks of text that are never reallocated, so that entries may point into them.
    texts: Vec<Vec<u8>>,
}

/// What compiled code may add to a table before it must ask for more room.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Room {
    /// The number of entries.
    pub len: usize,
    /// The most entries that there is room for.
    pub max_len: usize,
    /// How many entries are added to the index.
    pub max_indexed: usize,
    /// The address for the next text.
    pub text: *mut u8,
    /// The end of the room for text.
    pub text_end: *mut u8,
}

impl Room {
    /// The room of no table.
    pub const NONE: Room = Room { len: 0, max_len: 0, max_indexed: 0, text: null_mut(), text_end: null_mut() };
}

impl HashTable {
    /// Returns an empty table with room for `keys` entries of `width` words.
    pub fn with_capacity(keys: usize, width: usize) -> HashTable {
        let index = vec![0; Self::index_words(keys)];
        HashTable { index, entries: Vec::with_capacity(keys * width), len: 0, max_indexed: usize::MAX, texts: vec![] }
    }

    /// Returns a table that finds only its first few keys, which are likely to include any frequent one. Every other
    /// row gets an entry of its own, and no search leaves the L1 cache.
    pub fn forgetful(rows: usize, width: usize) -> HashTable {
        const KEYS: usize = 32;
        let index = vec![0; Self::index_words(rows.min(8 * KEYS))];
        let entries = Vec::with_capacity(rows * width);
        HashTable { index, entries, len: 0, max_indexed: KEYS, texts: vec![] }
    }

    /// Returns a table of `len` entries that were indexed elsewhere. The index must have a free word.
    pub fn from_parts(index: Vec<u64>, entries: Vec<u64>, len: usize) -> HashTable {
        assert!(index.len().is_power_of_two() && len < index.len());
        HashTable { index, entries, len, max_indexed: usize::MAX, texts: vec![] }
    }

    /// Returns the memory that the table holds.
    pub fn size_bytes(&self) -> usize {
        8 * (self.index.len() + self.entries.capacity()) + self.texts.iter().map(Vec::capacity).sum::<usize>()
    }

    /// Returns the length of the index. A small one is kept emptier, since a mispredicted collision costs more than the
    /// room.
    #[inline]
    fn index_words(keys: usize) -> usize {
        (keys.max(1) * if keys <= SMALL_KEYS { 4 } else { 2 }).next_power_of_two()
    }

    /// Returns the number of entries.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns true if the table has no entries.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns the index, for changing.
    #[inline]
    pub fn index_mut(&mut self) -> &mut [u64] {
        &mut self.index
    }

    /// Returns the index, whose length is a power of two.
    #[inline]
    pub fn index(&self) -> &[u64] {
        &self.index
    }

    /// Returns the entries, end to end.
    #[inline]
    pub fn entries(&self) -> &[u64] {
        &self.entries
    }

    /// Returns the address of the entries, through which they may be changed and added to.
    #[inline]
    pub fn entries_address(&mut self) -> *mut u64 {
        self.entries.as_mut_ptr()
    }

    /// Prefetches what searches for some hashes will most likely read: a word of the index, an entry, and the text
    /// whose length and address are in the entry from word `text` on. A search would wait for each in turn, whereas
    /// this asks for all before the first is needed. It looks at [`WARMED_ROWS`] hashes at most.
    pub fn warm(&self, hashes: impl Iterator<Item = u64> + Clone, width: usize, text: Option<usize>) {
        let word = |hash: u64, step: usize| &self.index[((hash >> 32) as usize + step) & (self.index.len() - 1)];
        hashes.clone().for_each(|hash| prefetch_near(word(hash, 0)));
        let mut starts = [0; WARMED_ROWS];
        let mut count = 0;
        for hash in hashes.take(WARMED_ROWS) {
            let (first, second) = (*word(hash, 0), *word(hash, 1));
            let found = select_unpredictable(first >> 32 == hash >> 32, first, second);
            starts[count % WARMED_ROWS] = (found as u32).wrapping_sub(1) as usize * width;
            count += usize::from(found >> 32 == hash >> 32);
        }
        for start in &starts[..count] {
            prefetch_near(self.entries.as_ptr().wrapping_add(*start));
            prefetch_near(self.entries.as_ptr().wrapping_add(start + width - 1));
        }
        let Some(text) = text else { return };
        for start in &starts[..count] {
            if let Some(&[length, address]) = self.entries.get(start + text..start + text + 2) {
                prefetch_near(address as *const u8);
                prefetch_near(address.wrapping_add(length).wrapping_sub(1) as *const u8);
            }
        }
    }

    /// Returns the room for entries of `width` words.
    #[inline]
    pub fn room(&mut self, width: usize) -> Room {
        let indexable = if self.index.len() < 4 * SMALL_KEYS { self.index.len() / 4 } else { self.index.len() / 2 };
        let indexable = if indexable >= self.max_indexed { usize::MAX } else { indexable };
        let text =
            self.texts.last_mut().map_or(null_mut()..null_mut(), |block| block.spare_capacity_mut().as_mut_ptr_range());
        Room {
            len: self.len,
            max_len: indexable.min(self.entries.capacity() / width.max(1)).min(MAX_KEYS),
            max_indexed: self.max_indexed,
            text: text.start.cast(),
            text_end: text.end.cast(),
        }
    }

    /// Takes in what has been added within some room.
    ///
    /// # Safety
    /// The room is this table's latest, for entries of `width` words. All entries and text before its cursors are
    /// written.
    #[inline]
    pub unsafe fn commit(&mut self, room: &Room, width: usize) {
        self.len = room.len;
        // SAFETY: by the conditions above.
        unsafe {
            self.entries.set_len(room.len * width);
            if let Some(block) = self.texts.last_mut() {
                block.set_len(room.text.offset_from_unsigned(block.as_ptr()));
            }
        }
    }

    /// Makes room for another entry of `width` words, and for `text_bytes` of text.
    pub fn make_room(&mut self, width: usize, text_bytes: usize) {
        const MIN_BLOCK_BYTES: usize = 256;
        const MAX_BLOCK_BYTES: usize = 1 << 20;
        assert!(self.len < MAX_KEYS, "a hash table has too many keys");
        self.entries.reserve(width);
        if Self::index_words((self.len + 1).min(self.max_indexed)) > self.index.len() {
            self.grow();
        }
        if self.texts.last().map_or(0, |block| block.capacity() - block.len()) < text_bytes {
            let doubled = self.texts.last().map_or(MIN_BLOCK_BYTES, |block| block.capacity() * 2);
            self.texts.push(Vec::with_capacity(doubled.min(MAX_BLOCK_BYTES).max(text_bytes)));
        }
    }

    /// Adds a copy of `entry` that is not in the index, and so cannot be found. Returns its number.
    #[inline]
    pub fn append(&mut self, entry: &[u64]) -> usize {
        assert!(self.len < MAX_KEYS, "a hash table has too many keys");
        // The most common entries are too short to be worth a call to copy them.
        match *entry {
            [a, b] => self.entries.extend([a, b]),
            [a, b, c] => self.entries.extend([a, b, c]),
            _ => self.entries.extend_from_slice(entry),
        }
        self.len += 1;
        self.len - 1
    }

    fn grow(&mut self) {
        let mut old = std::mem::replace(&mut self.index, vec![0; Self::index_words(self.len + 1)]);
        // Whether a word is used cannot be predicted, so those that are come together first, without a branch.
        let mut count = 0;
        for position in 0..old.len() {
            old[count] = old[position];
            count += usize::from(old[position] != 0);
        }
        old[..count].iter().for_each(|word| self.place(*word));
    }

    #[inline]
    fn place(&mut self, word: u64) {
        let mask = self.index.len() - 1;
        let mut position = (word >> 32) as usize & mask;
        while self.index[position] != 0 {
            position = (position + 1) & mask;
        }
        self.index[position] = word;
    }
}
