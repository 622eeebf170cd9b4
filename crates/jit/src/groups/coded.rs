//! Text keys that come as codes in a dictionary, and so can have an axis.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};

use crate::program::Bound;

/// The most distinct values of a coded key that get a place on its axis.
const MOST_CODED_VALUES: usize = 1 << 20;

/// Gives the values of a coded key places that do not change from one dictionary to the next.
#[derive(Default)]
pub(super) struct CodedKey {
    places: HashMap<Arc<str>, u32>,
    pub values: Vec<Arc<str>>,
    /// The current dictionary, if the key is coded in this batch.
    pub dictionary: Option<ArrayRef>,
    /// The place of each of its codes, or one that is outside any array.
    pub positions: Vec<u32>,
    /// The rows seen with it while it was not yet worth translating.
    waited_rows: Option<usize>,
}

impl CodedKey {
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
                if !self.places.contains_key(value) && self.values.len() < MOST_CODED_VALUES {
                    self.places.insert(self.values.push_mut(value.into()).clone(), self.values.len() as u32 - 1);
                }
                *position = self.places.get(value).copied().unwrap_or(u32::MAX);
            }
        }
    }
}

impl Bound {
    /// The dictionary of a key that is a coded column.
    pub(super) fn dictionary(&self, key: usize) -> Option<&ArrayRef> {
        let slot = self.program.values[key].as_column()?;
        let input = self.program.inputs.binary_search(&slot).ok().map(|at| &self.pinned[at]);
        let payloads = self.program.scope.lookups.iter().flat_map(|table| table.slots.iter().zip(&table.columns));
        let column =
            input.or_else(|| payloads.into_iter().find(|(known, _)| **known == slot).map(|(_, column)| column))?;
        column.array.as_any_dictionary_opt().map(|coded| coded.values())
    }
}
