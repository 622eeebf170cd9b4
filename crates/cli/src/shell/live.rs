//! A result that updates, drawn in place: its changelog is applied to a copy, whose first rows are shown.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use tailrace::arrow::array::RecordBatch;
use tailrace::frontend::Polled;
use tailrace::{Error, Format, Result, Rows};
use tailrace_common::error::counted;
use tailrace_connectors::Printer;
use tailrace_server::MaterializedResult;

const REFRESH: Duration = Duration::from_millis(100);

/// The lines that are not rows: three rules, the header, the count, and the cursor's.
const FRAME_LINES: usize = 6;
/// The height of a terminal that tells none.
const USUAL_HEIGHT: usize = 24;

/// Shows a changelog's result until it ends. `height` gives the terminal's lines, or 0.
pub fn show(mut rows: Rows, mut height: impl FnMut() -> usize) -> Result<()> {
    let mut table = LiveTable { rows: MaterializedResult::new(&rows.schema())?, lines_drawn: 0 };
    let mut is_stale = true;
    let mut drawn_at = None::<Instant>;
    loop {
        let polled = rows.poll()?;
        if let Polled::Rows(changes) = &polled {
            table.rows.apply(changes)?;
            is_stale = true;
        }
        // The copy is drawn only when no more changes are ready, since it may otherwise be in the middle of a commit.
        let has_ended = matches!(polled, Polled::End);
        if is_stale && (has_ended || !rows.has_rows() && drawn_at.is_none_or(|at| at.elapsed() >= REFRESH)) {
            let lines = Some(height()).filter(|lines| *lines > 0).unwrap_or(USUAL_HEIGHT);
            table.draw(lines.saturating_sub(FRAME_LINES).max(1))?;
            (is_stale, drawn_at) = (false, Some(Instant::now()));
        }
        if has_ended {
            return Ok(());
        }
    }
}

struct LiveTable {
    rows: MaterializedResult,
    lines_drawn: usize,
}

impl LiveTable {
    fn draw(&mut self, most_rows: usize) -> Result<()> {
        let shown = self.rows.first(most_rows)?;
        let count = counted(self.rows.count.max(0) as u64, "row");
        let part =
            if self.rows.count > most_rows as i64 { format!("the first {most_rows} of ") } else { String::new() };
        self.paint(&shown, &format!("{part}{count}; Ctrl-C stops"))
            .map_err(|error| Error::io("write the results", error))
    }

    fn paint(&mut self, shown: &RecordBatch, footer: &str) -> io::Result<()> {
        let mut printer = Printer::new(Format::Table, shown.schema(), vec![]);
        printer.write(shown)?;
        let table = printer.finish()?;
        // Wrapping is turned off while drawing, so that moving up by the number of lines returns to the top. Each line
        // is cleared as it is written.
        let mut screen = String::from("\r\x1b[?7l");
        if self.lines_drawn > 0 {
            screen += &format!("\x1b[{}A", self.lines_drawn);
        }
        self.lines_drawn = 0;
        for line in String::from_utf8_lossy(&table).lines().chain([footer]) {
            screen += &format!("\x1b[K{line}\n");
            self.lines_drawn += 1;
        }
        screen += "\x1b[J\x1b[?7h";
        io::stdout().write_all(screen.as_bytes()).and_then(|()| io::stdout().flush())
    }
}
