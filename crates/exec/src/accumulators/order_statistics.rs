//! The result of a bag: the order statistics that an aggregate asks for, however the bag's values are stored.

use tailrace_expr::aggregate::OrderStatistic;

/// A bag of values that can be read in sorted order.
pub trait Sorted<E> {
    /// Returns the number of values, including duplicates.
    fn len(&self) -> usize;

    /// Returns the value that has `rank` values before it.
    fn nth(&mut self, rank: usize) -> E;

    /// Iterates over all the values, including duplicates.
    fn iter<'a>(&'a self) -> impl Iterator<Item = &'a E>
    where
        E: 'a;

    /// Returns the most frequent value, and the least such value if several tie.
    fn mode(&self) -> Option<E>
    where
        E: Clone + PartialEq,
    {
        let (mut best, mut run) = ((None, 0), (None, 0));
        for value in self.iter() {
            run = (Some(value), if run.0 == Some(value) { run.1 + 1 } else { 1 });
            best = if run.1 > best.1 { run } else { best };
        }
        best.0.cloned()
    }
}

/// Appends the value of each of `asks` to `out` or, if nothing is asked, all the values. An empty bag appends nothing.
#[inline]
pub fn answer<E: Clone + PartialEq>(asks: &[OrderStatistic], values: &mut impl Sorted<E>, out: &mut Vec<E>) {
    let count = values.len();
    if count == 0 {
        return;
    }
    if asks.is_empty() {
        out.extend(values.iter().cloned());
    }
    for ask in asks {
        out.extend(match ask.rank(count) {
            Some(rank) => Some(values.nth(rank)),
            None => values.mode(),
        });
    }
}
