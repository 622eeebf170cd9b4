//! Dictionary-encoded text keys, which can have an axis in a dense array or a table of slots.

use arrow::array::{Array, ArrayRef};
use arrow::datatypes::DataType;
use tailrace_common::Result;

use crate::keys::{KeyCode, KeyTable};

/// The most distinct values of one key that get a position on its axis.
pub const MAX_CODED_VALUES: usize = 1 << 18;

/// Gives the values of a dictionary-encoded key positions that do not change from one dictionary to the next.
#[derive(Default)]
pub(super) struct CodedKey {
    /// The values by their positions, once there are any.
    values: Option<KeyTable>,
    /// The current dictionary, if the key is coded in this batch.
    pub dictionary: Option<ArrayRef>,
    /// The position of each code of the dictionary, or `u32::MAX`, which is outside any axis.
    pub positions: Vec<u32>,
    /// The number of rows seen with this dictionary, while they are still too few to be worth translating it.
    waited_rows: Option<usize>,
}

impl CodedKey {
    /// Returns the number of values that have a position.
    pub fn len(&self) -> usize {
        self.values.as_ref().map_or(0, KeyTable::bound)
    }

    /// Returns the value at a position. It stays at its address for as long as this lives.
    #[inline]
    pub fn value(&self, position: u32) -> &[u8] {
        self.values.as_ref().map_or(&[], |values| values.text(position))
    }

    /// Takes note of a batch's dictionary, and translates it to positions once enough rows have used it.
    pub fn meet(&mut self, dictionary: Option<&ArrayRef>, rows: usize) -> Result<()> {
        let same = self.dictionary.as_ref().zip(dictionary).is_some_and(|(a, b)| a.to_data().ptr_eq(&b.to_data()));
        if !same {
            self.positions = vec![u32::MAX; dictionary.map_or(0, |values| values.len())];
            (self.dictionary, self.waited_rows) = (dictionary.cloned(), Some(0));
        }
        let has_room = self.len() < MAX_CODED_VALUES;
        let (Some(dictionary), Some(waited)) = (dictionary, &mut self.waited_rows) else { return Ok(()) };
        *waited += rows;
        if *waited >= 2 * dictionary.len() && has_room {
            self.waited_rows = None;
            let values = self.values.get_or_insert_with(|| KeyTable::new(&KeyCode::new(vec![DataType::Utf8])));
            self.positions = values.identify(std::slice::from_ref(dictionary), dictionary.len())?;
        }
        Ok(())
    }
}
