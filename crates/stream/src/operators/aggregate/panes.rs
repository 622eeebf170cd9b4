//! One worker's open panes, to which rows are added with no lock.
//!
//! The compiled loop knows nothing of time: a chunk is split by pane here, and the loop runs once for each part. A pane
//! leaves when the watermark closes the first of its windows. A later row with a time in that pane has missed that
//! window, and so opens another pane. Panes also leave early, to wait with their keys' owners: when the grouping method
//! changes, under memory pressure, and at a checkpoint.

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

use crate::adaptive::{AdaptiveGrouping, GroupingOptions, MergeStrategy};
use crate::operators::aggregate::holistic::HolisticPane;
use crate::operators::context::BuildContext;
use crate::state::portable::Partials;

/// The most panes that a chunk is split into by SIMD comparisons of its times.
const MAX_RANGES: usize = 8;
/// The most memory that one dense array of groups may take, in units of the budget.
const DENSE_UNITS: usize = 4;

/// A grouping and its compiled code, which all workers share.
pub struct PaneCode {
    pub grouping: Box<Grouping>,
    compiled: Compiled,
}

enum Compiled {
    /// One loop finds the groups and updates all accumulators.
    Whole(Arc<Tuned<AdaptiveGrouping>>),
    /// Compiled code only finds the groups, since some accumulator is holistic.
    Keys(KeyCode),
}

impl PaneCode {
    pub fn new(grouping: Box<Grouping>, build: &BuildContext, metrics: &Arc<Metrics>) -> PaneCode {
        let compiled = if grouping.is_compiled() {
            let options = GroupingOptions {
                forced: build.forced,
                has_panes: grouping.feeds.iter().all(|operator| build.merges_panes[*operator]),
                workers: build.workers.threads(),
                max_dense_bytes: (DENSE_UNITS * build.budget.unit_bytes).clamp(1 << 16, 1 << 30),
            };
            Compiled::Whole(AdaptiveGrouping::tuned(&grouping, options, &build.compile_context, &build.report, metrics))
        } else {
            metrics.choose("grouping", "local, in hash tables, since an aggregate keeps values or a sketch".into());
            Compiled::Keys(KeyCode::new(grouping.keys.iter().map(|key| key.ty.clone()).collect()))
        };
        PaneCode { grouping, compiled }
    }
}

/// The panes that one worker is adding rows to.
pub struct Panes {
    code: Arc<PaneCode>,
    open: Open,
    /// The worker's NUMA node. Workers with the same number may share a table of groups.
    node: usize,
    workers: usize,
    /// The first window of the panes that no watermark has closed yet.
    first_unclosed: i64,
    /// The panes that have left early and have not been sent, each with the worker that it is for.
    early: Vec<(usize, Partials)>,
    /// How the keys' owners should merge the groups that the current variant makes.
    pub merge_strategy: MergeStrategy,
}

enum Open {
    Compiled(Arc<Tuned<AdaptiveGrouping>>, Box<Grouper>, BTreeMap<Pane, Groups>),
    HolisticPane(KeyCode, BTreeMap<Pane, HolisticPane>),
}

impl Panes {
    /// Returns empty panes for a worker on a NUMA node, in a job of `workers` workers.
    pub fn new(code: &Arc<PaneCode>, node: usize, workers: usize) -> Panes {
        let open = match &code.compiled {
            Compiled::Whole(tuned) => {
                let variant = tuned.variant();
                let grouper =
                    Grouper::new(&variant.accumulator, &variant.method, node, tuned.step.options.max_dense_bytes);
                Open::Compiled(tuned.clone(), grouper.into(), BTreeMap::new())
            }
            Compiled::Keys(code) => Open::HolisticPane(code.clone(), BTreeMap::new()),
        };
        Panes {
            code: code.clone(),
            open,
            node,
            workers,
            first_unclosed: i64::MIN,
            early: vec![],
            merge_strategy: MergeStrategy::Whole,
        }
    }

    /// Adds rows to their groups. Late rows must have been rejected already.
    pub fn add(&mut self, batch: &Batch, stage_context: &mut StageContext) -> Result<()> {
        let grouping = &*self.code.grouping;
        let began = Instant::now();
        let mut pane_finder =
            grouping.assigner.map(|assigner| PaneFinder::new(assigner, batch, stage_context)).transpose()?;
        match &mut self.open {
            Open::Compiled(tuned, grouper, open) => {
                let variant = tuned.variant();
                if !grouper.adopt(&variant.accumulator, &variant.method) {
                    export(grouper, std::mem::take(open), (grouping.keys.len(), self.workers), &mut self.early)?;
                    **grouper = Grouper::new(
                        &variant.accumulator,
                        &variant.method,
                        self.node,
                        tuned.step.options.max_dense_bytes,
                    );
                }
                let tests = variant.filter_order.bind(&grouping.body.tests, batch, stage_context.simd)?;
                let mut bound = grouper.bind(&batch.columns, batch.rows)?;
                let simd = stage_context.simd;
                for (chunk, rows) in chunks(batch.rows).enumerate() {
                    if !grouping.body.tests.is_empty() && variant.filter_order.prefetches {
                        // A loop over scattered rows would stall on each, so the next chunk's rows are fetched
                        // meanwhile.
                        bound.prefetch(rows.end..rows.end + rows.len());
                    }
                    split(pane_finder.as_mut(), (chunk, &rows), &tests, batch, stage_context, |pane, selection| {
                        let groups =
                            open.entry(pane).or_insert_with(|| grouper.open(pane, pane.first >= self.first_unclosed));
                        grouper.add(&mut bound, selection, rows.start, groups, simd);
                    });
                }
                stage_context.note_failures(batch, bound.failures);
                if variant.method.passes() {
                    export(grouper, std::mem::take(open), (grouping.keys.len(), self.workers), &mut self.early)?;
                }
                self.merge_strategy = variant.merge_strategy();
                tuned.observe(batch, began.elapsed(), std::mem::take(&mut grouper.missed_rows) > batch.rows / 64);
            }
            Open::HolisticPane(code, open) => {
                let (mut members, tests) = (BTreeMap::<Pane, Vec<u32>>::new(), Comparisons::none(stage_context.simd));
                for (chunk, rows) in chunks(batch.rows).enumerate() {
                    split(pane_finder.as_mut(), (chunk, &rows), &tests, batch, stage_context, |pane, selection| {
                        members
                            .entry(pane)
                            .or_default()
                            .extend(selection.rows().iter().map(|row| rows.start as u32 + row));
                    });
                }
                for (pane, rows) in members {
                    let run = rows[0] as usize..rows[rows.len() - 1] as usize + 1;
                    let pane_rows =
                        if run.len() == rows.len() { batch.slice(run) } else { batch.clone().reordered(rows)? };
                    open.entry(pane)
                        .or_insert_with(|| HolisticPane::new(code, grouping, stage_context.simd))
                        .add(grouping, pane_rows)?;
                }
            }
        }
        Ok(())
    }

    /// Returns the panes that have left early, and those whose first window is before `first`. Each part comes with the
    /// worker that owns its keys.
    pub fn close(&mut self, first: i64) -> Result<Vec<(usize, Partials)>> {
        self.first_unclosed = first.max(self.first_unclosed);
        self.leave(first)?;
        Ok(std::mem::take(&mut self.early))
    }

    /// Makes every pane leave, for a checkpoint. All workers do so in the same epoch, and a table that they share
    /// afterwards holds no row from before it.
    pub fn flush(&mut self) -> Result<()> {
        const MAX_NODES: usize = 1 << 16;
        self.leave(i64::MAX)?;
        self.node += MAX_NODES;
        if let Open::Compiled(_, grouper, _) = &mut self.open {
            grouper.share_as(self.node);
        }
        Ok(())
    }

    /// Exports the panes whose first window is before `first` into `early`.
    fn leave(&mut self, first: i64) -> Result<()> {
        fn before<T>(open: &mut BTreeMap<Pane, T>, first: i64) -> BTreeMap<Pane, T> {
            let later = open.split_off(&Pane { first, last: i64::MIN });
            std::mem::replace(open, later)
        }
        let grouping = &self.code.grouping;
        let early = &mut self.early;
        match &mut self.open {
            Open::Compiled(_, grouper, open) => {
                export(grouper, before(open, first), (grouping.keys.len(), self.workers), early)
            }
            Open::HolisticPane(_, open) => {
                HolisticPane::export(grouping, before(open, first), self.workers).map(|parts| early.extend(parts))
            }
        }
    }
}

/// Appends the groups of some panes to `parts`, each part with the worker that owns its keys.
fn export(
    grouper: &mut Grouper,
    panes: BTreeMap<Pane, Groups>,
    (key_count, workers): (usize, usize),
    parts: &mut Vec<(usize, Partials)>,
) -> Result<()> {
    const PART_ROWS: usize = 1 << 13;
    grouper.export(Vec::from_iter(panes), PART_ROWS * workers.min(8), &mut |columns, panes| {
        parts.extend(Partials { columns, panes }.split_by_owner(key_count, workers)?);
        Ok(())
    })
}

impl Spillable for Panes {
    fn size(&self) -> Size {
        let open: usize = match &self.open {
            Open::Compiled(.., open) => open.values().map(Groups::size_bytes).sum(),
            Open::HolisticPane(_, open) => open.values().map(HolisticPane::size_bytes).sum(),
        };
        Size::movable(open + self.early.iter().map(|(_, partials)| partials.size_bytes()).sum::<usize>())
    }

    /// Sends the panes to their keys' owners, which can spill them.
    fn spill(&mut self) -> Result<()> {
        self.leave(i64::MAX)
    }

    /// Panes leave once they reach this size, since exporting them briefly doubles their memory.
    fn max_units(&self) -> usize {
        2 * DENSE_UNITS
    }
}

/// Splits the rows of a chunk that pass the comparisons by pane, and calls `add` with each pane and its rows.
fn split(
    pane_finder: Option<&mut PaneFinder>,
    (chunk, rows): (usize, &Range<usize>),
    tests: &Comparisons,
    batch: &Batch,
    stage_context: &mut StageContext,
    mut add: impl FnMut(Pane, &Selection),
) {
    let mut add = |pane: Pane, stage_context: &StageContext| {
        if !pane.is_void() && !stage_context.selection.rows().is_empty() {
            add(pane, stage_context.selection);
        }
    };
    let Some(pane_finder) = pane_finder else {
        tests.select(rows.clone(), stage_context.selection);
        return add(Pane::default(), stage_context);
    };
    let (mut time, greatest) = pane_finder.times.bounds[chunk];
    let (mut ranges, mut count) = (std::array::from_fn::<_, MAX_RANGES, _>(|_| (Pane::default(), 0..0)), 0);
    while time <= greatest && count < MAX_RANGES {
        ranges[count] = pane_finder.pane(time).clone();
        (time, count) = (ranges[count].1.end, count + 1);
    }
    if time <= greatest || !pane_finder.is_in_time(chunk, rows, batch, stage_context) {
        // The slow path, for a chunk that spans many panes or has rows behind the watermark.
        tests.select(rows.clone(), stage_context.selection);
        let selected = stage_context.selection.rows().to_vec();
        let mut by_pane: Vec<(Pane, u32)> = selected
            .into_iter()
            .map(|row| (pane_finder.row_pane(rows.start + row as usize, batch, stage_context), row))
            .collect();
        by_pane.sort_by_key(|(pane, _)| *pane);
        for part in by_pane.chunk_by(|a, b| a.0 == b.0) {
            stage_context.selection.set(part.iter().map(|(_, row)| *row));
            add(part[0].0, stage_context);
        }
    } else if count == 1 {
        tests.select(rows.clone(), stage_context.selection);
        add(ranges[0].0, stage_context);
    } else {
        let passed = tests.mask(rows.clone(), stage_context.selection);
        let values = &pane_finder.times.values.values()[rows.clone()];
        for (pane, times) in &ranges[..count] {
            let mut mask = passed.clone();
            stage_context.simd.keep_range(values, times.start, times.end - 1, true, &mut mask);
            stage_context.simd.select(&mask, stage_context.selection);
            add(*pane, stage_context);
        }
    }
}
