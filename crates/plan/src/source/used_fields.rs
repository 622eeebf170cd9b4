//! The fields of ROW columns that a query reads.

use std::collections::BTreeMap;

/// The parts of a value that a query reads: either all of it, or only some fields of a ROW.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct UsedFields {
    /// The used parts of each used field, by its name. With none, the whole value is used.
    fields: BTreeMap<String, UsedFields>,
}

impl UsedFields {
    /// Returns the use of only the named fields, each with the parts of it that are used.
    pub fn only(fields: impl IntoIterator<Item = (String, UsedFields)>) -> UsedFields {
        UsedFields { fields: fields.into_iter().collect() }
    }

    /// Returns true if the whole value is used.
    pub fn is_whole(&self) -> bool {
        self.fields.is_empty()
    }

    /// Returns the used parts of a field, or `None` if it is not among the fields that are named.
    pub fn of(&self, name: &str) -> Option<&UsedFields> {
        self.fields.get(name)
    }

    /// Adds the parts that another use of the same value reads.
    pub fn add(&mut self, other: &UsedFields) {
        if self.is_whole() || other.is_whole() {
            return self.fields.clear();
        }
        for (name, used) in &other.fields {
            self.fields.entry(name.clone()).and_modify(|known| known.add(used)).or_insert_with(|| used.clone());
        }
    }
}
