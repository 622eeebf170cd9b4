//! One worker's open panes. Rows are added with no lock, and only whole panes leave.
//!
//! The compiled loop knows nothing of time: a chunk is split by pane here, and the loop runs once
//! for each part. A pane leaves when the watermark closes the first of its windows. From then on a
//! row at its time has missed that window, and so opens another pane.

use std::collections::BTreeMap;
use std::ops::Range;

use tailrace_jit::{Accumulator, Bound, Grouper, Groups};
use tailrace_kernels::Mask;
use tailrace_plan::Result;
use tailrace_plan::job::Grouping;
use tailrace_plan::window::{FINAL_WATERMARK, Pane};

use crate::admit::Placer;
use crate::clock::chunks;
use crate::frame::Frame;
use crate::portable::Partials;
use crate::select::Tests;
use crate::stage::Pass;

/// The most panes that a chunk is split into by SIMD comparisons of its times.
const MOST_RANGES: usize = 8;

pub struct Panes {
    grouper: Grouper,
    open: BTreeMap<Pane, Groups>,
}

impl Panes {
    pub fn new(accumulator: &Accumulator) -> Panes {
        Panes { grouper: Grouper::new(accumulator), open: BTreeMap::new() }
    }

    /// Adds admitted rows to their groups.
    pub fn add(&mut self, grouping: &Grouping, frame: &Frame, pass: &mut Pass) -> Result<()> {
        let tests = Tests::bind(&grouping.body.tests, frame, pass.simd)?;
        let mut bound = self.grouper.bind(&frame.columns, frame.rows)?;
        let mut placer = grouping.timing.map(|timing| Placer::new(timing, frame, pass)).transpose()?;
        let mut ranges = vec![];
        for (chunk, rows) in chunks(frame.rows).enumerate() {
            if !grouping.body.tests.is_empty() {
                // A loop over scattered rows would wait for each; the next chunk's arrive meanwhile.
                bound.prefetch(rows.end..rows.end + rows.len());
            }
            let mask = tests.mask(rows.clone());
            let Some(placer) = &mut placer else {
                self.add_rows(Pane::default(), mask.as_ref(), &rows, &mut bound, pass);
                continue;
            };
            let (mut time, greatest) = placer.times.bounds[chunk];
            ranges.clear();
            while time <= greatest && ranges.len() < MOST_RANGES {
                time = ranges.push_mut(placer.pane(time).clone()).1.end;
            }
            if time <= greatest || !placer.is_in_time(chunk, &rows, frame, pass) {
                self.add_scattered(placer, mask, &rows, frame, &mut bound, pass);
            } else if let [(pane, _)] = ranges[..] {
                self.add_rows(pane, mask.as_ref(), &rows, &mut bound, pass);
            } else {
                for (pane, times) in &ranges {
                    let mut mask = mask.clone().unwrap_or_else(|| Mask::all(rows.len()));
                    pass.simd.keep_range(
                        &placer.times.values.values()[rows.clone()],
                        times.start,
                        times.end - 1,
                        true,
                        &mut mask,
                    );
                    self.add_rows(*pane, Some(&mask), &rows, &mut bound, pass);
                }
            }
        }
        pass.note_failures(frame, bound.failures);
        Ok(())
    }

    fn add_rows(&mut self, pane: Pane, mask: Option<&Mask>, rows: &Range<usize>, bound: &mut Bound, pass: &mut Pass) {
        match mask {
            Some(mask) => pass.simd.select(mask, pass.selection),
            None => pass.selection.set_all(rows.len()),
        }
        self.add_selected(pane, rows.start, bound, pass);
    }

    /// The side path, for a chunk that spans many panes or has rows behind the watermark.
    fn add_scattered(
        &mut self,
        placer: &mut Placer,
        mask: Option<Mask>,
        rows: &Range<usize>,
        frame: &Frame,
        bound: &mut Bound,
        pass: &mut Pass,
    ) {
        pass.simd.select(&mask.unwrap_or_else(|| Mask::all(rows.len())), pass.selection);
        let selected = pass.selection.rows().to_vec();
        let mut placed: Vec<(Pane, u32)> =
            selected.into_iter().map(|row| (placer.row_pane(rows.start + row as usize, frame, pass), row)).collect();
        placed.sort_by_key(|(pane, _)| *pane);
        for part in placed.chunk_by(|a, b| a.0 == b.0) {
            pass.selection.set(part.iter().map(|(_, row)| *row));
            self.add_selected(part[0].0, rows.start, bound, pass);
        }
    }

    fn add_selected(&mut self, pane: Pane, base: usize, bound: &mut Bound, pass: &Pass) {
        if !pane.is_void() && !pass.selection.rows().is_empty() {
            let groups = self.open.entry(pane).or_insert_with(|| self.grouper.open());
            self.grouper.add(bound, pass.selection, base, groups);
        }
    }

    /// Gives up the panes that a watermark closes, split by the worker that owns each key.
    pub fn close(&mut self, grouping: &Grouping, watermark: i64, workers: usize) -> Result<Vec<(usize, Partials)>> {
        let first = match grouping.timing {
            Some(timing) => timing.windows.first_open(watermark),
            None if watermark == FINAL_WATERMARK => i64::MAX,
            None => i64::MIN,
        };
        let mut closed = vec![];
        while let Some(pane) = self.open.first_entry().filter(|pane| pane.key().first < first) {
            closed.push(pane.remove_entry());
        }
        if closed.is_empty() {
            return Ok(vec![]);
        }
        let batches = self.grouper.export(&closed, workers)?;
        Ok(batches
            .into_iter()
            .map(|(worker, batch)| (worker, Partials { columns: batch.columns, panes: batch.panes }))
            .collect())
    }
}
