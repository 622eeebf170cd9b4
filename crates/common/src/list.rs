//! Helpers for short lists whose items are identified by their positions.

/// Returns the position of the first item that `serves` in place of `fresh`. If none does, appends `fresh`.
pub fn find_or_push<T>(items: &mut Vec<T>, fresh: T, serves: impl Fn(&T, &T) -> bool) -> usize {
    items.iter().position(|known| serves(known, &fresh)).unwrap_or_else(|| {
        items.push(fresh);
        items.len() - 1
    })
}
