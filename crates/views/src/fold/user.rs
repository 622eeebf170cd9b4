//! The accumulator of an aggregate that a user has written. It keeps every row, and without an inverse adds them all anew.

use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray};
use tailrace_expr::aggregate::Accumulator;
use tailrace_expr::user::State;

use super::bag::Bag;
use crate::row::{self, Row};
use crate::{Diff, codec};

#[derive(Default)]
pub struct User {
    rows: Bag,
    /// That of its rows, if the aggregate has an inverse. A failure cannot be taken back, so it stays here.
    state: State,
}

/// The state of some rows, each so many times.
fn fold<'a>(accumulator: &Accumulator, rows: impl Iterator<Item = (&'a [u8], Diff)>) -> State {
    let (mut state, (rows, counts)): (_, (Vec<_>, Vec<_>)) = (State::default(), rows.unzip());
    let types = Vec::from_iter(accumulator.args.iter().map(|arg| arg.ty.clone()).enumerate());
    if let (Some(function), Ok(args)) = (&accumulator.user, codec::decode(rows.into_iter(), &types)) {
        counts
            .into_iter()
            .enumerate()
            .for_each(|(row, count)| (0..count).for_each(|_| state.add(function, &args, row)));
    }
    state
}

impl User {
    fn is_current(&self, accumulator: &Accumulator) -> bool {
        accumulator.user.as_ref().is_some_and(|function| function.has_inverse()) && !self.state.has_failed()
    }

    pub fn add(&mut self, accumulator: &Accumulator, columns: &[&[u8]], diff: Diff) {
        let args = Vec::from_iter(accumulator.args.iter().filter_map(|arg| Some(columns[arg.as_column()?])));
        if args.iter().any(|arg| row::is_null(arg)) {
            return;
        }
        let row = Row::new(&args.concat());
        if self.is_current(accumulator) {
            let change = fold(accumulator, [(&row[..], diff.abs())].into_iter());
            // A row may go before it comes, within one commit.
            accumulator.user.iter().for_each(|function| self.state.begin(function));
            self.state.merge(&change, diff < 0);
        }
        self.rows.add(row, diff);
    }

    pub fn put(&self, accumulator: &Accumulator, out: &mut Vec<u8>) {
        let bytes = match self.is_current(accumulator) && self.rows.total() > 0 {
            true => self.state.write(),
            false => fold(accumulator, self.rows.iter().map(|(row, count)| (&row[..], *count))).write(),
        };
        let column: ArrayRef = Arc::new(BinaryArray::from_iter([bytes]));
        codec::encode(&[column], 1, |value| out.extend_from_slice(value)).expect("bytes can be encoded");
    }
}
