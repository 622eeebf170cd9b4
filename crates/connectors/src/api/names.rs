//! Matches column names as users write them.

use arrow::datatypes::Fields;

/// Returns true if two names are the same but for letter case and padding.
pub fn same_name(a: &str, b: &str) -> bool {
    a.trim().chars().flat_map(char::to_lowercase).eq(b.trim().chars().flat_map(char::to_lowercase))
}

/// Returns the position of a name. The same spelling is preferred to one that differs in case.
pub fn find_name<'a>(names: impl Iterator<Item = &'a str> + Clone, wanted: &str) -> Option<usize> {
    names.clone().position(|name| name == wanted).or_else(|| names.clone().position(|name| same_name(name, wanted)))
}

/// Returns the position of a column, whose name is matched as in [`find_name`].
pub fn find_field(fields: &Fields, wanted: &str) -> Option<usize> {
    find_name(fields.iter().map(|field| field.name().as_str()), wanted)
}
