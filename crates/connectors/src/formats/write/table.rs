//! Draws results as a table for a terminal. Rows come over time, so columns widen as they must, and the header is drawn
//! again when they do.

use arrow::array::{Array, RecordBatch};
use arrow::datatypes::Schema;
use tailrace_common::error::Printable;
use tailrace_common::text::show;
use unicode_width::UnicodeWidthStr;

/// The most rows that wait so that their widths are known together.
const MOST_HELD_ROWS: usize = 1000;

pub struct TerminalTable {
    names: Vec<String>,
    right_aligned: Vec<bool>,
    /// The widths of the columns. This is empty until the header is drawn.
    widths: Vec<usize>,
    held: Vec<Vec<String>>,
}

impl TerminalTable {
    pub fn new(schema: &Schema) -> TerminalTable {
        let column = |field: &std::sync::Arc<arrow::datatypes::Field>| {
            (Printable(field.name()).to_string(), field.data_type().is_numeric())
        };
        let (names, right_aligned) = schema.fields().iter().map(column).unzip();
        TerminalTable { names, right_aligned, widths: vec![], held: vec![] }
    }

    pub fn add(&mut self, batch: &RecordBatch, out: &mut Vec<u8>) {
        let columns: Vec<_> = batch.columns().iter().map(|column| (show(column), column.logical_nulls())).collect();
        for row in 0..batch.num_rows() {
            let cell = |(show, nulls): &(tailrace_common::text::Show, Option<arrow::buffer::NullBuffer>)| {
                let mut text = vec![];
                if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                    text.extend(b"NULL")
                } else {
                    show(row, &mut text)
                }
                Printable(&String::from_utf8_lossy(&text)).to_string()
            };
            self.held.push(columns.iter().map(cell).collect());
        }
        if self.held.len() >= MOST_HELD_ROWS {
            self.draw(out);
        }
    }

    pub fn draw(&mut self, out: &mut Vec<u8>) {
        if !self.held.is_empty() {
            self.header(out);
            std::mem::take(&mut self.held).iter().for_each(|row| self.row(row, out));
        }
    }

    pub fn close(&mut self, out: &mut Vec<u8>) {
        self.header(out);
        self.draw(out);
        self.rule(["└", "┴", "┘"], out);
    }

    /// Draws the header if there is none yet, or if the held rows need wider columns.
    fn header(&mut self, out: &mut Vec<u8>) {
        let widest = |column: usize| {
            let cells = self.held.iter().chain([&self.names]).map(|row| row[column].width());
            cells.chain(self.widths.get(column).copied()).max().unwrap_or(0)
        };
        let widths: Vec<usize> = (0..self.names.len()).map(widest).collect();
        if widths != self.widths {
            if !self.widths.is_empty() {
                self.rule(["└", "┴", "┘"], out);
            }
            self.widths = widths;
            self.rule(["┌", "┬", "┐"], out);
            self.row(&self.names, out);
            self.rule(["├", "┼", "┤"], out);
        }
    }

    fn rule(&self, [left, between, right]: [&str; 3], out: &mut Vec<u8>) {
        let lines: Vec<String> = self.widths.iter().map(|width| "─".repeat(width + 2)).collect();
        out.extend(format!("{left}{}{right}\n", lines.join(between)).bytes());
    }

    fn row(&self, cells: &[String], out: &mut Vec<u8>) {
        for ((cell, width), right_aligned) in cells.iter().zip(&self.widths).zip(&self.right_aligned) {
            let padding = " ".repeat(width - cell.width());
            out.extend(
                if *right_aligned { format!("│ {padding}{cell} ") } else { format!("│ {cell}{padding} ") }.bytes(),
            );
        }
        out.extend("│\n".bytes());
    }
}
