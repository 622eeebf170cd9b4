//! The accumulator of an aggregate that a user has written.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray};
use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_expr::user::{Function, State};

use super::{Change, Monoid};

pub struct User<const HAS_INVERSE: bool>(pub Function);

impl<const HAS_INVERSE: bool> Monoid for User<HAS_INVERSE> {
    type State = State;
    const INVERSE: Option<Change<State>> =
        if HAS_INVERSE { Some(|state, other| state.merge(other, true)) } else { None };

    fn empty(&self) -> State {
        State::default()
    }

    fn merge(&self, state: &mut State, other: &State) {
        state.merge(other, false)
    }

    /// Returns a guess, since the contents of a user's state are opaque.
    fn heap_bytes<'a>(&self, states: impl Iterator<Item = &'a State>) -> usize {
        states.count() * 64
    }

    fn adder(&self, args: &[ArrayRef]) -> impl Fn(&mut State, usize) {
        move |state, row| state.add(&self.0, args, row)
    }

    fn read<'a>(&self, array: &'a dyn Array, start: usize) -> impl Iterator<Item = State> + 'a {
        let function = self.0.clone();
        array.as_binary::<i32>().iter().skip(start).map(move |bytes| State::read(&function, bytes))
    }

    fn portable(&self, states: Vec<State>, _: &DataType) -> Result<ArrayRef> {
        Ok(Arc::new(states.iter().map(State::write).collect::<BinaryArray>()))
    }
}
