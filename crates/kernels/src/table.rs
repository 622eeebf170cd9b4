//! A hash table whose layout compiled code knows.
//!
//! Entries are rows of words, numbered in the order of their insertion. The index is open-addressed
//! with linear probing; each of its words is zero, or the upper half of a hash above an entry's
//! number plus one. Probing starts at that half, so growing never needs the keys. Compiled code
//! does the searching, and calls [`HashTable::insert`] only for a new key.

use std::hint::select_unpredictable;

use crate::simd::prefetch_line;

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
        (keys.max(1) * if keys < 1 << 12 { 4 } else { 2 }).next_power_of_two()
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

    /// Returns the entries, for changing.
    #[inline]
    pub fn entries_mut(&mut self) -> &mut [u64] {
        &mut self.entries
    }

    /// Prefetches what searches for some hashes will most likely read: a word of the index, an entry, and the text
    /// whose length and address are in the entry from word `text` on. A search would wait for each in turn, whereas
    /// this asks for all before the first is needed. It overwrites the hashes.
    pub fn warm(&self, hashes: &mut [u64], width: usize, text: Option<usize>) {
        let word = |hash: u64, step: usize| &self.index[((hash >> 32) as usize + step) & (self.index.len() - 1)];
        hashes.iter().for_each(|hash| prefetch_line(word(*hash, 0)));
        for hash in hashes.iter_mut() {
            let (first, second) = (*word(*hash, 0), *word(*hash, 1));
            let found = select_unpredictable(first >> 32 == *hash >> 32, first, second);
            *hash = u64::from((found as u32).saturating_sub(1)) * width as u64;
            let entry = self.entries.as_ptr().wrapping_add(*hash as usize);
            prefetch_line(entry);
            prefetch_line(entry.wrapping_add(width - 1));
        }
        let Some(text) = text else { return };
        for entry in hashes {
            if let Some(&[length, address]) = self.entries[*entry as usize..].get(text..text + 2) {
                prefetch_line(address as *const u8);
                prefetch_line(address.wrapping_add(length).wrapping_sub(1) as *const u8);
            }
        }
    }

    /// Adds a copy of `entry` under a hash, and returns its number.
    #[inline]
    pub fn insert(&mut self, hash: u64, entry: &[u64]) -> usize {
        let number = self.append(entry);
        if self.len <= self.max_indexed {
            if Self::index_words(self.len) > self.index.len() {
                self.grow();
            }
            self.place(hash >> 32 << 32 | self.len as u64);
        }
        number
    }

    /// Adds a copy of `entry` that is not in the index, and so cannot be found. Returns its number.
    #[inline]
    pub fn append(&mut self, entry: &[u64]) -> usize {
        assert!(self.len < u32::MAX as usize / 2, "a hash table has too many keys");
        // The most common entries are too short to be worth a call to copy them.
        match *entry {
            [a, b] => self.entries.extend([a, b]),
            [a, b, c] => self.entries.extend([a, b, c]),
            _ => self.entries.extend_from_slice(entry),
        }
        self.len += 1;
        self.len - 1
    }

    #[cold]
    fn grow(&mut self) {
        let old = std::mem::replace(&mut self.index, vec![0; Self::index_words(self.len)]);
        old.into_iter().filter(|word| *word != 0).for_each(|word| self.place(word));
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

    /// Returns a copy of `text` that stays at its address for as long as the table lives.
    pub fn keep(&mut self, text: &[u8]) -> &[u8] {
        const LARGEST_BLOCK_BYTES: usize = 1 << 20;
        if self.texts.last().is_none_or(|block| block.capacity() - block.len() < text.len()) {
            let doubled = self.texts.last().map_or(64, |block| block.capacity() * 2);
            self.texts.push(Vec::with_capacity(doubled.min(LARGEST_BLOCK_BYTES).max(text.len())));
        }
        let block = self.texts.last_mut().expect("a block was just ensured");
        block.extend_from_slice(text);
        &block[block.len() - text.len()..]
    }
}
