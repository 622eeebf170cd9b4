//! Standard error: a progress bar on a terminal, warnings, and the summary.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use indicatif::{HumanCount, ProgressBar, ProgressDrawTarget, ProgressStyle};
use tailrace::{Engine, Progress};

/// A run that is shorter than this shows no bar.
const BAR_DELAY: Duration = Duration::from_millis(300);
const REFRESH: Duration = Duration::from_millis(100);
const STEPS: u64 = 1000;

/// Prints a line. Standard error may be closed, and that is no reason to fail.
pub fn print_line(line: &str) {
    // The line goes out in one write, since several nodes may share a log.
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

pub fn warn(warning: &str) {
    print_line(&format!("warning: {warning}"));
}

#[derive(Clone)]
pub struct Status {
    engine: Engine,
    bar: ProgressBar,
    began: Instant,
    stopped: Arc<AtomicBool>,
}

impl Status {
    /// Takes over the engine's warnings, and starts the bar if standard error is a terminal.
    pub fn show(engine: &Engine) -> Status {
        let bar = ProgressBar::with_draw_target(Some(STEPS), ProgressDrawTarget::stderr());
        let status =
            Status { engine: engine.clone(), bar: bar.clone(), began: Instant::now(), stopped: Arc::default() };
        if !bar.is_hidden() {
            bar.set_style(style(""));
            let status = status.clone();
            std::thread::spawn(move || status.refresh());
        }
        engine.on_warning(move |warning| bar.suspend(|| warn(warning)));
        status
    }

    fn refresh(&self) {
        std::thread::sleep(BAR_DELAY);
        while !self.bar.is_finished() {
            let progress = self.engine.progress();
            self.bar.set_style(style(if progress.fraction.is_some() {
                "{bar:30} {percent:>3}% {wide_msg}"
            } else {
                "{spinner} {wide_msg}"
            }));
            self.bar.set_position((progress.fraction.unwrap_or(0.0) * STEPS as f64) as u64);
            self.bar.set_message(self.counts(progress));
            self.bar.tick();
            std::thread::sleep(REFRESH);
        }
    }

    fn counts(&self, Progress { rows_in, rows_out, rows_rejected, .. }: Progress) -> String {
        let seconds = self.began.elapsed().as_secs_f64();
        let rejected =
            if rows_rejected > 0 { format!(", {} not used", HumanCount(rows_rejected)) } else { String::new() };
        let rate = if rows_in >= 1_000_000 {
            format!(" ({:.1} M rows/s)", rows_in as f64 / seconds / 1e6)
        } else {
            String::new()
        };
        format!("rows: {} in, {} out{rejected}; {seconds:.2} s{rate}", HumanCount(rows_in), HumanCount(rows_out))
    }

    /// Returns a writer to standard output that hides the bar while it writes.
    pub fn stdout(&self) -> impl Write {
        SuspendingStdout(self.bar.clone())
    }

    pub fn note_stop(&self) {
        self.stopped.store(true, Relaxed);
    }

    pub fn clear(&self) {
        self.bar.finish_and_clear();
    }

    pub fn summarise(&self, has_state: bool) {
        let stopped = match (self.stopped.load(Relaxed), has_state) {
            (true, true) => "stopped; the same command carries on; ",
            (true, false) => "stopped, with open windows and unfinished results left out; ",
            (false, _) => "",
        };
        print_line(&format!("{stopped}{}", self.counts(self.engine.progress())));
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_spinner())
}

struct SuspendingStdout(ProgressBar);

impl Write for SuspendingStdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.suspend(|| io::stdout().write_all(bytes)).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}
