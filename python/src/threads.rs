//! The threads that run statements, while the calling thread watches for Ctrl-C.
//!
//! A statement needs a large stack. Mapping one and starting a thread would take a good part of a small query's time,
//! so a thread that has run a statement is kept for the next.

use std::io;
use std::sync::mpsc::{SyncSender, sync_channel};

use parking_lot::Mutex;
use tailrace::frontend::STACK_BYTES;

/// The most threads that are kept while they have no statement to run.
const MOST_IDLE: usize = 4;

type Task = Box<dyn FnOnce() + Send>;

/// A thread that runs one task at a time. It ends when this is dropped, or when a task panics.
pub struct StatementThread(SyncSender<Task>);

impl StatementThread {
    /// Starts a task. If the thread has ended, the task is dropped.
    pub fn start(&self, task: impl FnOnce() + Send + 'static) {
        let _ = self.0.send(Box::new(task));
    }
}

/// The idle threads of a connection.
#[derive(Default)]
pub struct ThreadPool(Mutex<Vec<StatementThread>>);

impl ThreadPool {
    /// Takes an idle thread, or starts a new one.
    pub fn take(&self) -> io::Result<StatementThread> {
        if let Some(thread) = self.0.lock().pop() {
            return Ok(thread);
        }
        let (sender, tasks) = sync_channel::<Task>(1);
        let thread = std::thread::Builder::new().name("tailrace-statement".into()).stack_size(STACK_BYTES + (1 << 20));
        thread.spawn(move || tasks.into_iter().for_each(|task| task()))?;
        Ok(StatementThread(sender))
    }

    /// Keeps a thread whose task has finished, unless enough are idle.
    pub fn put_back(&self, thread: StatementThread) {
        let mut idle = self.0.lock();
        if idle.len() < MOST_IDLE {
            idle.push(thread);
        }
    }

    /// Ends the idle threads.
    pub fn clear(&self) {
        self.0.lock().clear();
    }
}
