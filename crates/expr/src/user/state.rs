//! The state of a user's aggregate as operators hold it. A panic in the user's code is kept in the state as a failure.

use arrow::array::ArrayRef;
use tailrace_common::Result;

use super::{Accumulate, Function, guarded};

/// The state of a user's aggregate over some rows. It is empty, a user's state, or a failure that is reported when the
/// result is computed.
pub struct State(pub(super) Result<Option<Box<dyn Accumulate>>, String>);

impl Default for State {
    fn default() -> State {
        State(Ok(None))
    }
}

impl Clone for State {
    fn clone(&self) -> State {
        State(
            self.0
                .as_ref()
                .map_err(String::clone)
                .and_then(|state| guarded(|| state.as_ref().map(|state| state.copy()))),
        )
    }
}

impl State {
    fn change(&mut self, function: &Function, change: impl FnOnce(&mut dyn Accumulate)) {
        if let (Ok(state), Some(folding)) = (&mut self.0, function.folding())
            && let Err(failure) = guarded(|| change(&mut **state.get_or_insert_with(folding.empty)))
        {
            self.0 = Err(failure);
        }
    }

    /// Creates the user's state if there is none yet, so that rows can be retracted from it.
    pub fn begin(&mut self, function: &Function) {
        self.change(function, |_| {})
    }

    /// Adds a row.
    pub fn add(&mut self, function: &Function, args: &[ArrayRef], row: usize) {
        self.change(function, |state| state.add(args, row))
    }

    /// Adds the rows of another state, or with `is_inverse` retracts them.
    pub fn merge(&mut self, other: &State, is_inverse: bool) {
        match (&mut self.0, &other.0) {
            (Err(_), _) | (_, Ok(None)) => {}
            (Ok(Some(state)), Ok(Some(other))) => {
                if let Err(failure) = guarded(|| state.merge(&**other, is_inverse)) {
                    self.0 = Err(failure);
                }
            }
            _ => *self = other.clone(),
        }
    }

    /// Returns true if the user's code has failed.
    pub fn has_failed(&self) -> bool {
        self.0.is_err()
    }

    /// Serialises the state as a 0 and the user's bytes, or as a 1 and the failure's message. An empty state gives
    /// `None`.
    pub fn write(&self) -> Option<Vec<u8>> {
        let written = self.0.as_ref().map(Option::as_ref).transpose()?.map_err(String::clone);
        Some(match written.and_then(|state| guarded(|| state.write())?.map_err(|error| error.message().into())) {
            Ok(bytes) => [&[0], &bytes[..]].concat(),
            Err(failure) => [&[1], failure.as_bytes()].concat(),
        })
    }

    /// Deserialises what [`State::write`] gave.
    pub fn read(function: &Function, bytes: Option<&[u8]>) -> State {
        State(match bytes.and_then(<[u8]>::split_first).zip(function.folding()) {
            None => Ok(None),
            Some(((0, bytes), folding)) => {
                guarded(|| (folding.read)(bytes).map(Some).map_err(|error| error.message().into())).flatten()
            }
            Some(((_, failure), _)) => Err(String::from_utf8_lossy(failure).into()),
        })
    }
}
