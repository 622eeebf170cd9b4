//! A result that updates, drawn in place: its changelog is applied to a copy, whose first rows are shown.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tailrace::arrow::array::{ArrayRef, AsArray, RecordBatch};
use tailrace::arrow::datatypes::{Schema, SchemaRef};
use tailrace::arrow::row::{OwnedRow, RowConverter, SortField};
use tailrace::door::Polled;
use tailrace::{Error, Format, Result, Rows};
use tailrace_connectors::Printer;
use tailrace_plan::error::counted;
use tailrace_plan::types;

const REFRESH: Duration = Duration::from_millis(100);
/// The most different rows that the copy holds.
const MAX_ROWS: usize = 1_000_000;
/// The lines that are not rows: three rules, the header, the count, and the cursor's.
const FRAME_LINES: usize = 6;
/// The height of a terminal that tells none.
const USUAL_HEIGHT: usize = 24;

/// Shows a changelog's result until it ends. `height` gives the terminal's lines, or 0.
pub fn show(mut rows: Rows, mut height: impl FnMut() -> usize) -> Result<()> {
    let mut table = Table::new(&rows.schema())?;
    let (mut is_stale, mut drawn_at) = (true, None::<Instant>);
    loop {
        let polled = rows.poll()?;
        if let Polled::Rows(changes) = &polled {
            table.apply(changes)?;
            is_stale = true;
        }
        // While more changes are in hand, the copy may be between two instants.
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

struct Table {
    schema: SchemaRef,
    converter: RowConverter,
    /// In the order of their values, each with how often it is there.
    rows: BTreeMap<OwnedRow, i64>,
    count: i64,
    lines_drawn: usize,
}

impl Table {
    fn new(changelog: &Schema) -> Result<Table> {
        let schema = Arc::new(Schema::new(&changelog.fields()[1..]));
        let order = schema.fields().iter().map(|field| SortField::new(field.data_type().clone()));
        Ok(Table {
            converter: RowConverter::new(order.collect())?,
            schema,
            rows: BTreeMap::new(),
            count: 0,
            lines_drawn: 0,
        })
    }

    fn apply(&mut self, changes: &RecordBatch) -> Result<()> {
        let columns: Vec<ArrayRef> = changes.columns().iter().map(types::decoded).collect::<Result<_>>()?;
        for (op, row) in columns[0].as_string::<i32>().iter().zip(&self.converter.convert_columns(&columns[1..])?) {
            let change = if op == Some("-") { -1 } else { 1 };
            self.count += change;
            match self.rows.entry(row.owned()) {
                Entry::Occupied(times) if *times.get() + change == 0 => _ = times.remove(),
                entry => *entry.or_default() += change,
            }
        }
        if self.rows.len() > MAX_ROWS {
            return Err(Error::query(format!("the result has more than {MAX_ROWS} rows, too many to draw in place"))
                .hint("add a WHERE, or start the shell with --format csv to print the changes"));
        }
        Ok(())
    }

    fn draw(&mut self, most_rows: usize) -> Result<()> {
        let all = self.rows.iter().flat_map(|(row, times)| (0..*times).map(|_| row.row()));
        let shown = RecordBatch::try_new(self.schema.clone(), self.converter.convert_rows(all.take(most_rows))?)?;
        let count = counted(self.count.max(0) as u64, "row");
        let part = if self.count > most_rows as i64 { format!("the first {most_rows} of ") } else { String::new() };
        self.paint(&shown, &format!("{part}{count}; Ctrl-C stops"))
            .map_err(|error| Error::io("write the results", error))
    }

    fn paint(&mut self, shown: &RecordBatch, footer: &str) -> io::Result<()> {
        let mut printer = Printer::new(Format::Table, self.schema.clone(), vec![]);
        printer.write(shown)?;
        let table = printer.finish()?;
        // Lines do not wrap meanwhile, so that their count is the way back up. Each is cleared as it is written.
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
