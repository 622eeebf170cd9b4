//! Dictionary-encoded text keys, which can have an axis in a dense array.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};

/// The most distinct values of one key that get a position on its axis.
const MOST_CODED_VALUES: usize = 1 << 20;

/// Gives the values of a dictionary-encoded key positions that do not change from one dictionary to the next.
#[derive(Default)]
pub(super) struct CodedKey {
    known_positions: HashMap<Arc<str>, u32>,
    pub values: Vec<Arc<str>>,
    /// The current dictionary, if the key is coded in this batch.
    pub dictionary: Option<ArrayRef>,
    /// The position of each code of the dictionary, or `u32::MAX`, which is outside any array.
    pub positions: Vec<u32>,
    /// The number of rows seen with this dictionary, while they are still too few to be worth translating it.
    waited_rows: Option<usize>,
}

impl CodedKey {
    /// Takes note of a batch's dictionary, and translates it to positions once enough rows have used it.
    pub fn meet(&mut self, dictionary: Option<&ArrayRef>, rows: usize) {
        let same = self.dictionary.as_ref().zip(dictionary).is_some_and(|(a, b)| a.to_data().ptr_eq(&b.to_data()));
        if !same {
            self.positions = vec![u32::MAX; dictionary.map_or(0, |values| values.len())];
            (self.dictionary, self.waited_rows) = (dictionary.cloned(), Some(0));
        }
        let (Some(dictionary), Some(waited)) = (dictionary, &mut self.waited_rows) else { return };
        *waited += rows;
        if *waited >= 4 * dictionary.len() {
            self.waited_rows = None;
            for (position, value) in self.positions.iter_mut().zip(dictionary.as_string::<i32>()) {
                let value = value.unwrap_or_default();
                if !self.known_positions.contains_key(value) && self.values.len() < MOST_CODED_VALUES {
                    self.known_positions
                        .insert(self.values.push_mut(value.into()).clone(), self.values.len() as u32 - 1);
                }
                *position = self.known_positions.get(value).copied().unwrap_or(u32::MAX);
            }
        }
    }
}
