//! Matches column names as users write them.

use arrow::datatypes::Fields;

/// Whether two names are the same but for letter case and padding.
pub fn same_name(a: &str, b: &str) -> bool {
    a.trim().chars().flat_map(char::to_lowercase).eq(b.trim().chars().flat_map(char::to_lowercase))
}

/// The position of a name: of the same spelling if that is there, or else of the same but for case.
pub fn find_name<'a>(names: impl Iterator<Item = &'a str> + Clone, wanted: &str) -> Option<usize> {
    names.clone().position(|name| name == wanted).or_else(|| names.clone().position(|name| same_name(name, wanted)))
}

/// The same for a column among some.
pub fn find_field(fields: &Fields, wanted: &str) -> Option<usize> {
    find_name(fields.iter().map(|field| field.name().as_str()), wanted)
}
