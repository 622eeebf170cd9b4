//! Ctrl-C and SIGTERM.

use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;
use tailrace::Engine;

use crate::Failure;

/// Gives the signals to `watch`, on a thread of its own.
pub fn watch_signals(signals: &[i32], watch: impl FnOnce(Signals) + Send + 'static) -> Result<(), Failure> {
    // A write past `ulimit -f` is then an error like that of a full disk, and does not kill the process in mid-row.
    signal_hook::flag::register(SIGXFSZ, std::sync::Arc::default()).map_err(unwatchable)?;
    let started = Signals::new(signals).and_then(|signals| std::thread::Builder::new().spawn(move || watch(signals)));
    started.map(drop).map_err(unwatchable)
}

fn unwatchable(error: std::io::Error) -> Failure {
    Failure(1, format!("cannot watch for signals: {error}"))
}

/// Calls `stop` on a signal to this process, or to any other node of its cluster.
pub fn stop_with_cluster(engine: &Engine, stop: impl FnOnce() + Clone + Send + 'static) -> Result<(), Failure> {
    tailrace::frontend::cluster::on_stop(engine, stop.clone());
    stop_on_signal(stop)
}

/// Calls `stop` on the first signal. If the work then hangs, as on a full pipe, a second signal or a timeout ends the
/// process.
pub fn stop_on_signal(stop: impl FnOnce() + Send + 'static) -> Result<(), Failure> {
    const STOP_TIMEOUT: Duration = Duration::from_secs(10);
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, tailrace::frontend::IS_SIGNALLED.clone()).map_err(unwatchable)?;
    }
    watch_signals(&[SIGINT, SIGTERM], |mut signals| {
        let Some(signal) = signals.forever().next() else { return };
        stop();
        let began = std::time::Instant::now();
        while began.elapsed() < STOP_TIMEOUT && signals.pending().next().is_none() {
            std::thread::sleep(Duration::from_millis(20));
        }
        std::process::exit(128 + signal);
    })
}
