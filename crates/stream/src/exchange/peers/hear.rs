//! What a process does on each word.

use std::sync::Arc;

use arrow::array::ArrayRef;
use tailrace_common::wire::{self, Wire};
use tailrace_common::{Error, Result};
use tailrace_exec::panics::catch_panic;
use tailrace_expr::{ColumnarValue, ScalarValue};

use super::{Question, Word};
use crate::execution::Execution;
use crate::sink::queue::Piece;

impl Execution {
    /// Takes what another process has sent by its [`Crew`](crate::Crew). It waits for no worker, and for no disk.
    pub fn hear(self: &Arc<Self>, from: usize, bytes: &[u8]) {
        if let Err(error) = catch_panic(|| self.heed(from, wire::unpack(bytes)?)) {
            self.fail((0, i64::MIN), error);
        }
        self.sleepers.wake();
    }

    fn heed(self: &Arc<Self>, from: usize, word: Word) -> Result<()> {
        match word {
            Word::Seal(seal) => self.feed.hear_seal(&seal, self),
            Word::Adopt(allotted) => {
                let (indexes, allotted) = allotted.into_iter().unzip();
                self.feed.hear_of(indexes, super::adopt(allotted, &self.readers, &self.crew)?, self)
            }
            Word::Stop => _ = self.feed.stop(false, self),
            Word::Freed(freed) => self.outbox.hear_freed(&freed),
            Word::Urge(epoch) => self.feed.hear_urge(epoch, self),
            Word::Halted => self.feed.hear_halt(),
            Word::Cut(readings) => self.cuts.amend(readings),
            Word::Piece(lane, epoch, places, Wire(batch), bytes) => {
                self.outbox.push(lane, Piece { epoch, places: places.into(), batch, bytes })
            }
            Word::Mark(lane, epoch) => self.mark(lane, epoch),
            Word::Reject(epoch, input, lines) => self.outbox.reject(from, (epoch, input), lines.into_vec()),
            Word::Counts(counts) => self.add_counts(counts),
            Word::Notice(warning) => (self.options.notify)(warning),
            Word::News(news) => self.feed.hear_news(news, self),
            Word::Fail(key, error) => self.fail(key, error),
            Word::Taken(receipt) => self.debts.settle(receipt),
            Word::Ask(number, Question::Call(kernel, args, rows)) => {
                let answer = catch_panic(|| wire::pack(&Wire(self.call(kernel, args, rows)?)));
                self.crew.say(from, &Word::Answer(number, answer.map(Into::into)));
            }
            Word::Ask(number, Question::Write(first)) => {
                let own = self.clone();
                let write = move || {
                    let answer = catch_panic(|| wire::pack(&own.write_share(first)?));
                    own.crew.say(from, &Word::Answer(number, answer.map(Into::into)));
                };
                if let Err(error) = std::thread::Builder::new().name("tailrace-checkpoint".into()).spawn(write) {
                    self.crew.say(from, &Word::Answer(number, Err(Error::io("start a thread", error))));
                }
            }
            Word::Answer(number, answer) => {
                _ = self.crew.questions.lock().open.remove(&number).map(|own| own.send(answer))
            }
        }
        Ok(())
    }

    fn call(&self, kernel: usize, args: Vec<(Wire<ArrayRef>, bool)>, rows: usize) -> Result<ArrayRef> {
        let value = |(Wire(values), is_constant): (Wire<ArrayRef>, bool)| match is_constant {
            true => ScalarValue::try_from_array(&values, 0).map(ColumnarValue::Scalar).map_err(Error::internal),
            false => Ok(ColumnarValue::Array(values)),
        };
        let kernel = self.crew.kernels.get().and_then(|all| all.get(kernel));
        let args = args.into_iter().map(value).collect::<Result<Vec<_>>>()?;
        kernel.ok_or_else(|| Error::internal("a function is not in this process"))?.run(&args, rows)
    }
}
