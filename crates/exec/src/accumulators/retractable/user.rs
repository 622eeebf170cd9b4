//! The retractable form of an aggregate that a user has written.

use tailrace_expr::aggregate::Accumulator;
use tailrace_expr::user::State;

use super::{Multiset, Value};

/// Keeps the arguments of every row. An aggregate with no inverse is computed again from them whenever it is read.
pub struct UserAggregate<V> {
    rows: Multiset<V>,
    /// The state of `rows`, if the aggregate has an inverse. A failure cannot be retracted, so it ends this shortcut.
    state: State,
}

impl<V> Default for UserAggregate<V> {
    fn default() -> Self {
        UserAggregate { rows: Multiset::default(), state: State::default() }
    }
}

/// Returns the state of some rows, each of which is added as often as its count says.
fn state_of<'a, V: Value + 'a>(accumulator: &Accumulator, rows: impl Iterator<Item = (&'a V, i64)>) -> State {
    let mut state = State::default();
    let (rows, counts): (Vec<_>, Vec<_>) = rows.unzip();
    if let (Some(function), Ok(args)) = (&accumulator.user, V::unpack(&rows, accumulator)) {
        for (row, count) in counts.into_iter().enumerate() {
            (0..count).for_each(|_| state.add(function, &args, row));
        }
    }
    state
}

impl<V: Value> UserAggregate<V> {
    fn is_current(&self, accumulator: &Accumulator) -> bool {
        accumulator.user.as_ref().is_some_and(|function| function.has_inverse()) && !self.state.has_failed()
    }

    /// Adds `diff` copies of a row, and returns by how much that changes the number of distinct rows.
    pub fn add(&mut self, accumulator: &Accumulator, row: V, diff: i64) -> isize {
        if let Some(function) = accumulator.user.as_ref().filter(|_| self.is_current(accumulator)) {
            let change = state_of(accumulator, [(&row, diff.abs())].into_iter());
            // A row may be retracted before it is added, so there must be a state to retract it from.
            self.state.begin(function);
            self.state.merge(&change, diff < 0);
        }
        self.rows.add_counting(row, diff)
    }

    /// Returns the state in its portable form.
    pub fn write(&self, accumulator: &Accumulator) -> Option<Vec<u8>> {
        match self.is_current(accumulator) && self.rows.total() > 0 {
            true => self.state.write(),
            false => state_of(accumulator, self.rows.iter().map(|(row, count)| (row, *count))).write(),
        }
    }
}
