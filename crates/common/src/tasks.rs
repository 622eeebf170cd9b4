//! Tasks that a statement's thread hands to the workers, such as encoding a row group or sorting a run.
//!
//! Workers take tasks between the steps of their dataflows, so a job uses no more cores than it has workers.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::thread::Thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::panics::catch_panic;
use crate::{Error, Result};

/// How long a task waits for a worker before the thread that needs its result runs it. Workers may be stuck in a user's
/// function, or gone.
const PATIENCE: Duration = Duration::from_millis(100);

/// A handle to the queue of tasks that some workers serve. With no workers, a task runs when its result is needed.
#[derive(Clone, Default)]
pub struct TaskPool(Arc<Shared>);

#[derive(Default)]
struct Shared {
    queue: Mutex<VecDeque<Weak<dyn Runnable>>>,
    workers: Mutex<Vec<Thread>>,
}

trait Runnable: Send + Sync {
    /// Runs the task, unless another thread has begun to.
    fn run(&self);
}

type Work<T> = Box<dyn FnOnce() -> Result<T> + Send>;

struct Task<T> {
    work: Mutex<Option<Work<T>>>,
    result: Mutex<Option<Result<T>>>,
    finished: Condvar,
}

impl<T: Send> Runnable for Task<T> {
    fn run(&self) {
        let Some(work) = self.work.lock().take() else { return };
        let result = catch_panic(work);
        *self.result.lock() = Some(result);
        self.finished.notify_all();
    }
}

impl TaskPool {
    /// Registers the threads that call [`TaskPool::run_next`]. They are unparked whenever there is a new task.
    pub fn set_workers(&self, workers: Vec<Thread>) {
        *self.0.workers.lock() = workers;
    }

    /// Returns how many tasks can run at once.
    pub fn threads(&self) -> usize {
        self.0.workers.lock().len().max(1)
    }

    /// Runs the oldest task, and returns true if there was one.
    pub fn run_next(&self) -> bool {
        let Some(task) = self.0.queue.lock().pop_front() else { return false };
        if let Some(task) = task.upgrade() {
            task.run();
        }
        true
    }

    /// Applies `work` to all items at once, and returns the results in order. A single item is not worth a hand-over.
    pub fn map<I: Send + 'static, T: Send + 'static>(
        &self,
        items: Vec<I>,
        work: impl Fn(I) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        if items.len() < 2 {
            return items.into_iter().map(work).collect();
        }
        let work = Arc::new(work);
        let mut tasks = OrderedTasks::new(self);
        for item in items {
            let work = work.clone();
            tasks.push(move || work(item));
        }
        std::iter::from_fn(|| tasks.wait_next().transpose()).collect()
    }
}

/// Tasks whose results are taken in the order that they were pushed. Dropping this cancels those that have not begun.
pub struct OrderedTasks<T> {
    pool: TaskPool,
    pending: VecDeque<Arc<Task<T>>>,
}

impl<T: Send + 'static> OrderedTasks<T> {
    /// Returns an empty list, whose tasks go to a pool.
    pub fn new(pool: &TaskPool) -> OrderedTasks<T> {
        OrderedTasks { pool: pool.clone(), pending: VecDeque::new() }
    }

    /// Returns true if every result has been taken.
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    /// Returns true if enough tasks are pending to keep every worker busy.
    pub fn is_full(&self) -> bool {
        self.pending.len() > self.pool.threads() + 1
    }

    /// Offers a task to the workers.
    pub fn push(&mut self, work: impl FnOnce() -> Result<T> + Send + 'static) {
        let task = Arc::downgrade(self.add(work));
        let workers = self.pool.0.workers.lock();
        if !workers.is_empty() {
            self.pool.0.queue.lock().push_back(task);
            workers.iter().for_each(Thread::unpark);
        }
    }

    /// Runs a task on this thread, which suits one whose result is needed at once. That result keeps its turn.
    pub fn run_here(&mut self, work: impl FnOnce() -> Result<T> + Send + 'static) {
        self.add(work).run();
    }

    fn add(&mut self, work: impl FnOnce() -> Result<T> + Send + 'static) -> &Arc<Task<T>> {
        let task = Task { work: Mutex::new(Some(Box::new(work))), result: Mutex::new(None), finished: Condvar::new() };
        self.pending.push_back(Arc::new(task));
        &self.pending[self.pending.len() - 1]
    }

    /// Returns the oldest result if it is there. It waits for that only if the list is full, which bounds the list.
    pub fn next_due(&mut self) -> Result<Option<T>> {
        let is_finished = self.pending.front().is_some_and(|task| task.result.lock().is_some());
        if is_finished || self.is_full() { self.wait_next() } else { Ok(None) }
    }

    /// Waits for the oldest result, or returns `None` if no task is pending.
    pub fn wait_next(&mut self) -> Result<Option<T>> {
        let Some(task) = self.pending.pop_front() else { return Ok(None) };
        if !self.pool.0.workers.lock().is_empty() {
            task.finished.wait_while_for(&mut task.result.lock(), |result| result.is_none(), PATIENCE);
        }
        task.run();
        let mut result = task.result.lock();
        task.finished.wait_while(&mut result, |result| result.is_none());
        result.take().ok_or_else(|| Error::internal("a task has no result"))?.map(Some)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::SeqCst;

    use super::*;

    #[test]
    fn results_keep_their_order_with_workers_and_without() {
        let pool = TaskPool::default();
        let squares = || pool.map(Vec::from_iter(0..200u64), |number| Ok(number * number)).unwrap();
        let expected = Vec::from_iter((0..200).map(|number| number * number));
        assert_eq!(squares(), expected);
        let is_done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let serve = || {
                while !is_done.load(SeqCst) {
                    if !pool.run_next() {
                        std::thread::park_timeout(PATIENCE);
                    }
                }
            };
            pool.set_workers(Vec::from_iter((0..3).map(|_| scope.spawn(serve).thread().clone())));
            let found = squares();
            is_done.store(true, SeqCst);
            assert_eq!(found, expected);
        });
    }

    #[test]
    fn a_task_that_no_worker_takes_still_runs_and_its_panic_is_an_error() {
        let pool = TaskPool::default();
        pool.set_workers(vec![std::thread::current()]);
        let error = pool.map(vec![1, 2], |number| if number == 2 { panic!("two") } else { Ok(number) }).unwrap_err();
        assert!(error.message().contains("two"));
    }
}
