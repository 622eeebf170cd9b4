//! Standard input. Ctrl-C goes to every process of a pipeline. If it ends the process that writes, that must not count
//! as the end of the input, which would close the open windows.

use std::io::{self, Read};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

/// The handler of a signal that stops this process sets this flag.
pub static IS_SIGNALLED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// How long that handler has, after the writer has gone.
const LINGER: Duration = Duration::from_millis(20);

pub struct Stdin;

impl Read for Stdin {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = io::stdin().read(buffer)?;
        if count == 0 {
            std::thread::sleep(LINGER);
            while IS_SIGNALLED.load(SeqCst) {
                std::thread::park();
            }
        }
        Ok(count)
    }
}
