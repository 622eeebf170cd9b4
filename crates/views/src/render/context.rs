//! What the operators of one dataflow share on a worker: its errors, its memory, and whether it still runs.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tailrace_common::panics::catch_panic;
use tailrace_common::{Error, Result};
use tailrace_exec::memory::{Budget, Consumer, Meter, Size};

use crate::Diff;
use crate::dataflow::{Dataflow, DataflowStatus};

/// Errors by their messages, each with the number of rows that cause it. The counts of all workers add up to zero once
/// those rows are deleted.
type ErrorCounts = HashMap<String, (Error, Diff)>;

pub struct DataflowContext {
    pub began: u64,
    name: String,
    status: Arc<DataflowStatus>,
    consumer: Arc<Consumer>,
    /// The changes to the errors in each epoch. Epoch 0 has the sum of those that have been settled.
    errors: RefCell<BTreeMap<u64, ErrorCounts>>,
}

fn count(counts: &mut ErrorCounts, error: Error, diff: Diff) {
    let message = error.message().to_owned();
    let (_, count) = counts.entry(message.clone()).or_insert((error, 0));
    *count = count.wrapping_add(diff);
    if *count == 0 {
        counts.remove(&message);
    }
}

impl DataflowContext {
    pub fn new(dataflow: &Dataflow, began: u64, budget: &Budget) -> DataflowContext {
        let what = format!("the state of {}", dataflow.name);
        DataflowContext {
            began,
            name: dataflow.name.clone(),
            status: dataflow.status.clone(),
            consumer: budget.consumer(what, "narrow the view, and create it again", &Arc::default()),
            errors: RefCell::default(),
        }
    }

    /// Returns true if operators should do no more work, and free their state.
    pub fn is_stopped(&self) -> bool {
        self.status.is_stopped()
    }

    /// Counts an error that `diff` rows cause from an epoch on.
    pub fn fail(&self, error: Error, epoch: u64, diff: Diff) {
        let error = error.hint(format!("a row causes this in {}; it ends when that row goes", self.name));
        count(self.errors.borrow_mut().entry(epoch).or_default(), error, diff);
    }

    /// Runs some of an operator's work, unless the dataflow has stopped. If the work fails or panics, the dataflow ends
    /// for good, and no other is harmed.
    pub fn attempt<T>(&self, work: impl FnOnce() -> Result<T>) -> Option<T> {
        let cure = || format!("{} is no longer kept up: drop it, and create it again", self.name);
        let outcome = (!self.is_stopped()).then(|| catch_panic(work))?;
        outcome.map_err(|error| _ = self.status.failure.set(error.hint(cure()))).ok()
    }

    /// Returns a meter for the state of one operator.
    pub fn meter(&self) -> StateMeter {
        StateMeter(Meter::new(&self.consumer))
    }

    /// Returns the most bytes that one row may have.
    pub fn most_row_bytes(&self) -> usize {
        (self.consumer.budget.limit_bytes() / 32).clamp(1 << 20, 256 << 20)
    }

    /// Returns the errors as of an epoch.
    pub fn errors_through(&self, epoch: u64) -> Vec<(Error, Diff)> {
        self.errors.borrow().range(..=epoch).flat_map(|(_, counts)| counts.values().cloned()).collect()
    }

    pub fn has_unsettled_errors(&self) -> bool {
        self.errors.borrow().last_key_value().is_some_and(|(epoch, _)| *epoch > 0)
    }

    /// Adds up the errors of all epochs through one.
    pub fn settle_errors(&self, epoch: u64) {
        let mut errors = self.errors.borrow_mut();
        let mut settled = errors.remove(&0).unwrap_or_default();
        for (_, counts) in errors.extract_if(..=epoch, |_, _| true) {
            counts.into_values().for_each(|(error, diff)| count(&mut settled, error, diff));
        }
        errors.insert(0, settled);
    }
}

/// Counts an operator's state against the memory limit.
pub struct StateMeter(Meter);

impl StateMeter {
    /// Records the size of the state. At the limit, writes are refused, and deleting rows is a way back. So this fails
    /// only if the state is large and has driven the memory well past the limit.
    pub fn set(&mut self, bytes: usize) -> Result<()> {
        let has_grown = bytes > self.0.size().pinned;
        self.0.record(Size::pinned(bytes));
        let consumer = self.0.consumer();
        match has_grown && bytes > consumer.budget.limit_bytes() / 16 && consumer.budget.is_far_past_limit() {
            true => Err(consumer.too_large(bytes)),
            false => Ok(()),
        }
    }
}
