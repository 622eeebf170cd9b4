//! One worker's open panes. Rows are added with no lock, and only whole panes leave.
//!
//! The compiled loop knows nothing of time: a chunk is split by pane here, and the loop runs once
//! for each part. A pane leaves when the watermark closes the first of its windows. From then on a
//! row at its time has missed that window, and so opens another pane.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use tailrace_jit::{Accumulator, Grouper, Groups, KeyCode, Scope};
use tailrace_kernels::{Mask, Selection};
use tailrace_plan::Result;
use tailrace_plan::job::Grouping;
use tailrace_plan::window::Pane;

use crate::admit::Placer;
use crate::clock::chunks;
use crate::frame::Frame;
use crate::gathered::Gathered;
use crate::portable::Partials;
use crate::select::Tests;
use crate::stage::Pass;

/// The most panes that a chunk is split into by SIMD comparisons of its times.
const MOST_RANGES: usize = 8;

/// A grouping's compiled code, which all workers share.
pub enum Code {
    Whole(Accumulator),
    Keys(KeyCode),
}

impl Code {
    pub fn new(scope: &Arc<Scope>, grouping: &Grouping) -> Code {
        match grouping.is_compiled() {
            true => Code::Whole(Accumulator::new(scope, grouping)),
            false => Code::Keys(KeyCode::new(grouping.keys.iter().map(|key| key.ty.clone()).collect())),
        }
    }
}

pub enum Panes {
    Compiled(Grouper, BTreeMap<Pane, Groups>),
    Gathered(KeyCode, BTreeMap<Pane, Gathered>),
}

impl Panes {
    pub fn new(code: &Code) -> Panes {
        match code {
            Code::Whole(accumulator) => Panes::Compiled(Grouper::new(accumulator), BTreeMap::new()),
            Code::Keys(code) => Panes::Gathered(code.clone(), BTreeMap::new()),
        }
    }

    /// Adds admitted rows to their groups.
    pub fn add(&mut self, grouping: &Grouping, frame: &Frame, pass: &mut Pass) -> Result<()> {
        let tests = Tests::bind(&grouping.body.tests, frame, pass.simd)?;
        let mut placer = grouping.timing.map(|timing| Placer::new(timing, frame, pass)).transpose()?;
        match self {
            Panes::Compiled(grouper, open) => {
                let (mut bound, simd) = (grouper.bind(&frame.columns, frame.rows)?, pass.simd);
                for (chunk, rows) in chunks(frame.rows).enumerate() {
                    if !grouping.body.tests.is_empty() {
                        // A loop over scattered rows would wait for each; the next chunk's arrive meanwhile.
                        bound.prefetch(rows.end..rows.end + rows.len());
                    }
                    split(placer.as_mut(), (chunk, &rows), tests.mask(rows.clone()), frame, pass, |pane, selection| {
                        let groups = open.entry(pane).or_insert_with(|| grouper.open());
                        grouper.add(&mut bound, selection, rows.start, groups, simd);
                    });
                }
                pass.note_failures(frame, bound.failures);
            }
            Panes::Gathered(code, open) => {
                let mut members: BTreeMap<Pane, Vec<u32>> = BTreeMap::new();
                for (chunk, rows) in chunks(frame.rows).enumerate() {
                    split(placer.as_mut(), (chunk, &rows), None, frame, pass, |pane, selection| {
                        members
                            .entry(pane)
                            .or_default()
                            .extend(selection.rows().iter().map(|row| rows.start as u32 + row));
                    });
                }
                for (pane, rows) in members {
                    let run = rows[0] as usize..rows[rows.len() - 1] as usize + 1;
                    let own = if run.len() == rows.len() { frame.slice(run) } else { frame.clone().reordered(rows)? };
                    open.entry(pane).or_insert_with(|| Gathered::new(code, grouping, pass.simd)).add(grouping, own)?;
                }
            }
        }
        Ok(())
    }

    /// Gives up the panes whose first window is before `first`, split by the worker that owns each key.
    pub fn close(&mut self, grouping: &Grouping, first: i64, workers: usize) -> Result<Vec<(usize, Partials)>> {
        fn before<T>(open: &mut BTreeMap<Pane, T>, first: i64) -> BTreeMap<Pane, T> {
            let later = open.split_off(&Pane { first, last: i64::MIN });
            std::mem::replace(open, later)
        }
        match self {
            Panes::Compiled(grouper, open) => {
                let batches = grouper.export(&Vec::from_iter(before(open, first)), workers)?.into_iter();
                Ok(batches
                    .map(|(worker, batch)| (worker, Partials { columns: batch.columns, panes: batch.panes }))
                    .collect())
            }
            Panes::Gathered(_, open) => Gathered::export(grouping, before(open, first), workers),
        }
    }
}

/// Calls `add` with each pane that has some of the rows of a chunk that are in `mask`.
fn split(
    placer: Option<&mut Placer>,
    (chunk, rows): (usize, &Range<usize>),
    mask: Option<Mask>,
    frame: &Frame,
    pass: &mut Pass,
    mut add: impl FnMut(Pane, &Selection),
) {
    let select = |mask: Option<&Mask>, pass: &mut Pass| match mask {
        Some(mask) => pass.simd.select(mask, pass.selection),
        None => pass.selection.set_all(rows.len()),
    };
    let mut add = |pane: Pane, pass: &Pass| {
        if !pane.is_void() && !pass.selection.rows().is_empty() {
            add(pane, pass.selection);
        }
    };
    let Some(placer) = placer else {
        select(mask.as_ref(), pass);
        return add(Pane::default(), pass);
    };
    let (mut time, greatest) = placer.times.bounds[chunk];
    let (mut ranges, mut count) = (std::array::from_fn::<_, MOST_RANGES, _>(|_| (Pane::default(), 0..0)), 0);
    while time <= greatest && count < MOST_RANGES {
        ranges[count] = placer.pane(time).clone();
        (time, count) = (ranges[count].1.end, count + 1);
    }
    if time <= greatest || !placer.is_in_time(chunk, rows, frame, pass) {
        // The side path, for a chunk that spans many panes or has rows behind the watermark.
        select(mask.as_ref(), pass);
        let selected = pass.selection.rows().to_vec();
        let mut placed: Vec<(Pane, u32)> =
            selected.into_iter().map(|row| (placer.row_pane(rows.start + row as usize, frame, pass), row)).collect();
        placed.sort_by_key(|(pane, _)| *pane);
        for part in placed.chunk_by(|a, b| a.0 == b.0) {
            pass.selection.set(part.iter().map(|(_, row)| *row));
            add(part[0].0, pass);
        }
    } else if count == 1 {
        select(mask.as_ref(), pass);
        add(ranges[0].0, pass);
    } else {
        for (pane, times) in &ranges[..count] {
            let mut mask = mask.clone().unwrap_or_else(|| Mask::all(rows.len()));
            pass.simd.keep_range(
                &placer.times.values.values()[rows.clone()],
                times.start,
                times.end - 1,
                true,
                &mut mask,
            );
            select(Some(&mask), pass);
            add(*pane, pass);
        }
    }
}
