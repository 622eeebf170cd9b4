//! The state of a user's aggregate as operators hold it. A panic in the user's code becomes a failure that it keeps.

use arrow::array::ArrayRef;
use tailrace_common::Result;

use super::{Accumulate, Function, guarded};

/// What an aggregate has made of some rows: nothing yet, a state, or a failure, which comes out with its result.
pub struct State(pub(super) Result<Option<Box<dyn Accumulate>>, String>);

impl Default for State {
    fn default() -> State {
        State(Ok(None))
    }
}

impl Clone for State {
    fn clone(&self) -> State {
        State(self.0.as_ref().map_err(String::clone).and_then(|own| guarded(|| own.as_ref().map(|own| own.copy()))))
    }
}

impl State {
    fn change(&mut self, function: &Function, change: impl FnOnce(&mut dyn Accumulate)) {
        if let (Ok(own), Some(folding)) = (&mut self.0, function.folding())
            && let Err(failure) = guarded(|| change(&mut **own.get_or_insert_with(folding.empty)))
        {
            self.0 = Err(failure);
        }
    }

    /// Makes it a state, if it is nothing yet, so that rows can be taken back from it.
    pub fn begin(&mut self, function: &Function) {
        self.change(function, |_| {})
    }

    /// Takes in a row.
    pub fn add(&mut self, function: &Function, args: &[ArrayRef], row: usize) {
        self.change(function, |own| own.add(args, row))
    }

    /// Takes in another's rows, or with `is_inverse` takes them back.
    pub fn merge(&mut self, other: &State, is_inverse: bool) {
        match (&mut self.0, &other.0) {
            (Err(_), _) | (_, Ok(None)) => {}
            (Ok(Some(own)), Ok(Some(other))) => {
                if let Err(failure) = guarded(|| own.merge(&**other, is_inverse)) {
                    self.0 = Err(failure);
                }
            }
            _ => *self = other.clone(),
        }
    }

    /// Whether it has failed.
    pub fn has_failed(&self) -> bool {
        self.0.is_err()
    }

    /// Its portable form: none, a 0 and a state, or a 1 and a failure.
    pub fn write(&self) -> Option<Vec<u8>> {
        let written = self.0.as_ref().map(Option::as_ref).transpose()?.map_err(String::clone);
        Some(match written.and_then(|own| guarded(|| own.write())?.map_err(|error| error.message().into())) {
            Ok(bytes) => [&[0], &bytes[..]].concat(),
            Err(failure) => [&[1], failure.as_bytes()].concat(),
        })
    }

    /// One that has been written.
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
