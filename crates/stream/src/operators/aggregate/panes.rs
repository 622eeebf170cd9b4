//! One worker's open panes. Rows are added with no lock.
//!
//! The compiled loop knows nothing of time: a chunk is split by pane here, and the loop runs once
//! for each part. A pane leaves when the watermark closes the first of its windows. From then on a
//! row at its time has missed that window, and so opens another pane. Panes also leave early, to
//! wait with their owners: when the grouping's method changes, when memory is tight, and at a checkpoint.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use tailrace_common::Result;
use tailrace_exec::adaptive::Tuned;
use tailrace_exec::batch::{Batch, chunks};
use tailrace_exec::comparisons::Comparisons;
use tailrace_exec::memory::{Size, Spillable};
use tailrace_exec::stages::StageContext;
use tailrace_exec::stages::windows::PaneFinder;
use tailrace_jit::{Grouper, Groups, KeyCode};
use tailrace_kernels::Selection;
use tailrace_plan::job::{Grouping, Metrics};
use tailrace_plan::window::Pane;

use crate::adaptive::Groupings;
use crate::operators::aggregate::holistic::Gathered;
use crate::operators::aggregate::merge::Merging;
use crate::pipeline::Site;
use crate::state::portable::Partials;

/// The most panes that a chunk is split into by SIMD comparisons of its times.
const MOST_RANGES: usize = 8;
/// The units of its budget that one array of groups may take.
const DENSE_UNITS: usize = 4;

/// A grouping and its compiled code, which all workers share.
pub struct Code {
    pub grouping: Box<Grouping>,
    compiled: Compiled,
}

enum Compiled {
    Whole(Arc<Tuned<Groupings>>),
    Keys(KeyCode),
}

impl Code {
    pub fn new(grouping: Box<Grouping>, site: &Site, metrics: &Arc<Metrics>) -> Code {
        let compiled = if grouping.is_compiled() {
            let has_panes = grouping.feeds.iter().all(|operator| site.merges_panes[*operator]);
            let room = (has_panes, site.threads, (DENSE_UNITS * site.budget.unit_bytes).clamp(1 << 16, 1 << 30));
            Compiled::Whole(Groupings::tuned(
                &grouping,
                site.forced,
                room,
                &site.compile_context,
                &site.report,
                metrics,
            ))
        } else {
            metrics.choose("grouping", "local, in hash tables, since an aggregate keeps values or a sketch".into());
            Compiled::Keys(KeyCode::new(grouping.keys.iter().map(|key| key.ty.clone()).collect()))
        };
        Code { grouping, compiled }
    }
}

pub struct Panes {
    code: Arc<Code>,
    open: Open,
    /// What it has in common with the workers that it may share tables with.
    node: usize,
    workers: usize,
    /// The first window of the panes that no watermark has closed yet.
    first_unclosed: i64,
    /// What has left early, and has not been sent.
    early: Vec<(usize, Partials)>,
    pub merging: Merging,
}

enum Open {
    Compiled(Arc<Tuned<Groupings>>, Box<Grouper>, BTreeMap<Pane, Groups>),
    Gathered(KeyCode, BTreeMap<Pane, Gathered>),
}

impl Panes {
    /// For a worker on a node, and one of so many.
    pub fn new(code: &Arc<Code>, node: usize, workers: usize) -> Panes {
        let open = match &code.compiled {
            Compiled::Whole(tuned) => {
                let variant = tuned.variant();
                let grouper = Grouper::new(&variant.accumulator, &variant.method, node, tuned.step.most_dense_bytes);
                Open::Compiled(tuned.clone(), grouper.into(), BTreeMap::new())
            }
            Compiled::Keys(code) => Open::Gathered(code.clone(), BTreeMap::new()),
        };
        Panes {
            code: code.clone(),
            open,
            node,
            workers,
            first_unclosed: i64::MIN,
            early: vec![],
            merging: Merging::Whole,
        }
    }

    /// Adds admitted rows to their groups.
    pub fn add(&mut self, frame: &Batch, pass: &mut StageContext) -> Result<()> {
        let (grouping, began) = (&*self.code.grouping, Instant::now());
        let mut pane_finder = grouping.timing.map(|timing| PaneFinder::new(timing, frame, pass)).transpose()?;
        match &mut self.open {
            Open::Compiled(tuned, grouper, open) => {
                let variant = tuned.variant();
                if !grouper.adopt(&variant.accumulator, &variant.method) {
                    export(grouper, std::mem::take(open), (grouping.keys.len(), self.workers), &mut self.early)?;
                    **grouper =
                        Grouper::new(&variant.accumulator, &variant.method, self.node, tuned.step.most_dense_bytes);
                }
                let tests = variant.filter_order.bind(&grouping.body.tests, frame, pass.simd)?;
                let (mut bound, simd) = (grouper.bind(&frame.columns, frame.rows)?, pass.simd);
                for (chunk, rows) in chunks(frame.rows).enumerate() {
                    if !grouping.body.tests.is_empty() && variant.filter_order.prefetches {
                        // A loop over scattered rows would wait for each; the next chunk's arrive meanwhile.
                        bound.prefetch(rows.end..rows.end + rows.len());
                    }
                    split(pane_finder.as_mut(), (chunk, &rows), &tests, frame, pass, |pane, selection| {
                        let groups =
                            open.entry(pane).or_insert_with(|| grouper.open(pane, pane.first >= self.first_unclosed));
                        grouper.add(&mut bound, selection, rows.start, groups, simd);
                    });
                }
                pass.note_failures(frame, bound.failures);
                if variant.method.passes() {
                    export(grouper, std::mem::take(open), (grouping.keys.len(), self.workers), &mut self.early)?;
                }
                self.merging = variant.merging();
                tuned.observe(frame, began.elapsed(), std::mem::take(&mut grouper.missed_rows) > frame.rows / 64);
            }
            Open::Gathered(code, open) => {
                let (mut members, tests) = (BTreeMap::<Pane, Vec<u32>>::new(), Comparisons::none(pass.simd));
                for (chunk, rows) in chunks(frame.rows).enumerate() {
                    split(pane_finder.as_mut(), (chunk, &rows), &tests, frame, pass, |pane, selection| {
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

    /// Gives up what has left early, and the panes whose first window is before `first`. Each part
    /// is for the worker that owns its keys.
    pub fn close(&mut self, first: i64) -> Result<Vec<(usize, Partials)>> {
        self.first_unclosed = first.max(self.first_unclosed);
        self.leave(first)?;
        Ok(std::mem::take(&mut self.early))
    }

    /// Has every pane leave, as every worker does in this epoch. No table that it shares from now on has an earlier row.
    pub fn flush(&mut self) -> Result<()> {
        const MOST_NODES: usize = 1 << 16;
        self.leave(i64::MAX)?;
        self.node += MOST_NODES;
        if let Open::Compiled(_, grouper, _) = &mut self.open {
            grouper.share_as(self.node);
        }
        Ok(())
    }

    fn leave(&mut self, first: i64) -> Result<()> {
        fn before<T>(open: &mut BTreeMap<Pane, T>, first: i64) -> BTreeMap<Pane, T> {
            let later = open.split_off(&Pane { first, last: i64::MIN });
            std::mem::replace(open, later)
        }
        let (grouping, early) = (&self.code.grouping, &mut self.early);
        match &mut self.open {
            Open::Compiled(_, grouper, open) => {
                export(grouper, before(open, first), (grouping.keys.len(), self.workers), early)
            }
            Open::Gathered(_, open) => {
                Gathered::export(grouping, before(open, first), self.workers).map(|parts| early.extend(parts))
            }
        }
    }
}

/// Appends panes' groups, each part with the worker that owns its keys.
fn export(
    grouper: &mut Grouper,
    panes: BTreeMap<Pane, Groups>,
    (key_count, workers): (usize, usize),
    parts: &mut Vec<(usize, Partials)>,
) -> Result<()> {
    const PART_ROWS: usize = 1 << 13;
    grouper.export(Vec::from_iter(panes), PART_ROWS * workers.min(8), &mut |columns, panes| {
        parts.extend(Partials { columns, panes }.deal(key_count, workers)?);
        Ok(())
    })
}

impl Spillable for Panes {
    fn size(&self) -> Size {
        let open: usize = match &self.open {
            Open::Compiled(.., open) => open.values().map(Groups::size_bytes).sum(),
            Open::Gathered(_, open) => open.values().map(Gathered::size_bytes).sum(),
        };
        Size::movable(open + self.early.iter().map(|(_, partials)| partials.size_bytes()).sum::<usize>())
    }

    /// The panes go to their owners, which spill.
    fn spill(&mut self) -> Result<()> {
        self.leave(i64::MAX)
    }

    /// As they leave they are there twice.
    fn most_units(&self) -> usize {
        2 * DENSE_UNITS
    }
}

/// Calls `add` with each pane that has some of the rows of a chunk that pass the tests.
fn split(
    pane_finder: Option<&mut PaneFinder>,
    (chunk, rows): (usize, &Range<usize>),
    tests: &Comparisons,
    frame: &Batch,
    pass: &mut StageContext,
    mut add: impl FnMut(Pane, &Selection),
) {
    let mut add = |pane: Pane, pass: &StageContext| {
        if !pane.is_void() && !pass.selection.rows().is_empty() {
            add(pane, pass.selection);
        }
    };
    let Some(pane_finder) = pane_finder else {
        tests.select(rows.clone(), pass.selection);
        return add(Pane::default(), pass);
    };
    let (mut time, greatest) = pane_finder.times.bounds[chunk];
    let (mut ranges, mut count) = (std::array::from_fn::<_, MOST_RANGES, _>(|_| (Pane::default(), 0..0)), 0);
    while time <= greatest && count < MOST_RANGES {
        ranges[count] = pane_finder.pane(time).clone();
        (time, count) = (ranges[count].1.end, count + 1);
    }
    if time <= greatest || !pane_finder.is_in_time(chunk, rows, frame, pass) {
        // The side path, for a chunk that spans many panes or has rows behind the watermark.
        tests.select(rows.clone(), pass.selection);
        let selected = pass.selection.rows().to_vec();
        let mut placed: Vec<(Pane, u32)> = selected
            .into_iter()
            .map(|row| (pane_finder.row_pane(rows.start + row as usize, frame, pass), row))
            .collect();
        placed.sort_by_key(|(pane, _)| *pane);
        for part in placed.chunk_by(|a, b| a.0 == b.0) {
            pass.selection.set(part.iter().map(|(_, row)| *row));
            add(part[0].0, pass);
        }
    } else if count == 1 {
        tests.select(rows.clone(), pass.selection);
        add(ranges[0].0, pass);
    } else {
        let (passed, values) =
            (tests.mask(rows.clone(), pass.selection), &pane_finder.times.values.values()[rows.clone()]);
        for (pane, times) in &ranges[..count] {
            let mut mask = passed.clone();
            pass.simd.keep_range(values, times.start, times.end - 1, true, &mut mask);
            pass.simd.select(&mask, pass.selection);
            add(*pane, pass);
        }
    }
}
