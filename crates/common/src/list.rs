//! Short lists whose items are known by their positions.

/// The position of the first item that `serves` in the place of `fresh`. If none does, `fresh` is added at the end.
pub fn find_or_push<T>(items: &mut Vec<T>, fresh: T, serves: impl Fn(&T, &T) -> bool) -> usize {
    items.iter().position(|known| serves(known, &fresh)).unwrap_or_else(|| {
        items.push(fresh);
        items.len() - 1
    })
}
