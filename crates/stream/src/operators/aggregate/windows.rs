//! The operator that aggregates by time window or by key alone, and decides when its groups are emitted.
//!
//! Normally a [`PaneSlider`] merges the panes. A window goes to the [`Backlog`] instead if it has too many keys for the
//! cache, or for the memory limit.

use std::sync::Arc;

use arrow::array::StringArray;
use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_exec::batch::Batch;
use tailrace_exec::memory::{Size, Spillable};
use tailrace_exec::stages::StageContext;
use tailrace_exec::stages::windows::bound_columns;
use tailrace_kernels::Simd;
use tailrace_plan::job::{Aggregation, EmitMode};
use tailrace_plan::window::{FINAL_WATERMARK, NO_WATERMARK, Pane};

use super::backlog::Backlog;
use super::merge::Merger;
use super::slide::{PaneSlider, WindowResults};
use crate::adaptive::MergeStrategy;
use crate::operators::context::OperatorContext;
use crate::operators::operator::Operator;
use crate::progress::Progress;
use crate::state::disk::Run;
use crate::state::portable::{Partials, StatePart};

/// The most memory that one worker's keys may take in the slide, in units of the budget.
const MAX_KEY_UNITS: usize = 16;
/// About how much larger groups are in the slide than in their portable form.
const KEY_BYTES_PER_GROUP_BYTE: usize = 4;

pub struct GroupAggregate {
    context: Arc<OperatorContext>,
    slide: PaneSlider,
    backlog: Backlog,
    emit_mode: EmitMode,
    /// Whether an updating group starts again when a row comes after its time to live.
    expires: bool,
    /// Whether each window's groups are just those of its panes. Only then can keys move from the slide to the backlog.
    is_plain: bool,
    bound_type: DataType,
    watermark: i64,
}

impl GroupAggregate {
    /// Returns empty state. If `is_first` is set, an aggregate with no keys and no window starts with its one group.
    pub fn new(
        context: &Arc<OperatorContext>,
        aggregation: &Aggregation,
        bound_type: DataType,
        is_first: bool,
        simd: Simd,
    ) -> Result<GroupAggregate> {
        let fill = if let EmitMode::Windows(windows) = aggregation.emit_mode { windows.fill } else { 0 };
        let mut slide = PaneSlider::new(context, aggregation, fill, simd);
        if is_first && aggregation.keys == 0 && !matches!(aggregation.emit_mode, EmitMode::Windows(_)) {
            slide.accept_empty_group()?;
        }
        let buckets = context.buckets((0..aggregation.keys).collect());
        Ok(GroupAggregate {
            context: context.clone(),
            slide,
            backlog: Backlog::new(buckets, Merger::new(context, aggregation, simd)),
            emit_mode: aggregation.emit_mode,
            expires: !aggregation.open,
            is_plain: fill == 0 && !self::updates(aggregation.emit_mode),
            bound_type,
            watermark: NO_WATERMARK,
        })
    }

    /// Returns the next results, in order, of the windows before `open`.
    fn windows(&mut self, open: i64) -> Result<Option<WindowResults>> {
        loop {
            if let Some(groups) = self.backlog.emit()? {
                return Ok(Some(groups));
            }
            let upcoming = self.backlog.upcoming().into_iter().chain(self.slide.upcoming()).min();
            let Some(window) = upcoming.filter(|window| *window < open && !self.slide.is_emitting()) else {
                return self.slide.next(i64::MIN);
            };
            while let Some(bundle) = self.backlog.take_bundle(window)? {
                self.slide.accept(bundle);
            }
            let by_buckets = *self.context.merge_strategy.lock() != MergeStrategy::Whole;
            if by_buckets {
                self.slide
                    .take_waiting(window)
                    .into_iter()
                    .try_for_each(|(pane, groups)| self.backlog.push(pane, groups))?;
            }
            let outlasts = self.backlog.outlasts(window) || self.slide.holds(window);
            // A window that shares panes with the next gains much from the slide, so its duplicate keys are merged
            // before its size is judged.
            if outlasts && (by_buckets || self.is_too_large(window)) {
                self.backlog.shrink(window)?;
            }
            if self.is_plain && ((by_buckets && !outlasts) || self.is_too_large(window)) {
                self.unload(window)?;
                self.backlog.start(window)?;
                continue;
            }
            self.backlog.take(window)?.into_iter().for_each(|partials| self.slide.accept(partials));
            if let Some(groups) = self.slide.next(open.min(self.backlog.upcoming().unwrap_or(open)))? {
                return Ok(Some(groups));
            }
        }
    }

    fn is_too_large(&self, window: i64) -> bool {
        self.exceeds_budget(KEY_BYTES_PER_GROUP_BYTE * self.backlog.bytes(window))
    }

    fn exceeds_budget(&self, key_bytes: usize) -> bool {
        key_bytes > MAX_KEY_UNITS * self.context.consumer.budget.unit_bytes
    }

    /// Moves to the backlog the panes that wait for a window, and all that have entered the slide.
    fn unload(&mut self, window: i64) -> Result<()> {
        let backlog = &mut self.backlog;
        let is_under_pressure = self.context.consumer.budget.is_under_pressure();
        self.slide.take_waiting(window).into_iter().try_for_each(|(pane, groups)| backlog.push(pane, groups))?;
        self.slide.unload(&mut |pane, groups| match is_under_pressure {
            true => backlog.spill_one(pane, groups),
            false => backlog.push(pane, groups),
        })
    }
}

fn updates(emit_mode: EmitMode) -> bool {
    matches!(emit_mode, EmitMode::Updates(_))
}

impl Spillable for GroupAggregate {
    fn size(&self) -> Size {
        let (keyed, panes) = self.slide.size_bytes();
        Size::movable(panes + self.backlog.resident_bytes())
            + if self.is_plain { Size::movable(keyed) } else { Size::pinned(keyed) }
    }

    fn spill(&mut self) -> Result<()> {
        if updates(self.emit_mode) {
            return Ok(());
        }
        self.backlog.spill(self.slide.take_waiting(i64::MAX))?;
        self.slide.spill_panes()?;
        if self.is_plain && self.exceeds_budget(self.slide.size_bytes().0) && !self.slide.is_emitting() {
            self.slide.unload(&mut |pane, groups| self.backlog.spill_one(pane, groups))?;
        }
        Ok(())
    }
}

impl Operator for GroupAggregate {
    fn accept(&mut self, _: usize, partials: Partials) -> Result<()> {
        if updates(self.emit_mode) || !self.backlog.is_large(partials.size_bytes() / partials.panes.len().max(1)) {
            self.slide.accept(partials);
            return Ok(());
        }
        partials
            .by_pane()
            .filter(|(pane, _)| *pane != Pane::NONE)
            .try_for_each(|(pane, groups)| self.backlog.push(pane, groups))
    }

    fn next(&mut self, Progress { watermark, latest, jump }: Progress, _: &mut StageContext) -> Result<Option<Batch>> {
        self.watermark = watermark;
        let ended = watermark == FINAL_WATERMARK;
        let groups = match self.emit_mode {
            // Empty windows stop at the last window that had begun.
            EmitMode::Windows(windows) if ended && windows.fill > 0 && windows.times().contains(&latest) => {
                self.windows(windows.pane(latest).last + 1)?
            }
            EmitMode::Windows(windows) => self.windows(windows.first_open(watermark))?,
            EmitMode::Updates(ttl) => {
                // If a row's time is confirmed only later, its key must live as long as if that had happened at once.
                let latest = jump.map_or(latest, |jump| jump.max(latest));
                self.slide.update(watermark, self.expires, ttl.map_or(i64::MAX, |ttl| latest.saturating_add(ttl)))?
            }
            _ => self.windows(if ended { i64::MAX } else { i64::MIN })?,
        };
        let Some(groups) = groups else { return Ok(None) };
        let (slots, others) = self.context.results.split_at(groups.columns.len());
        let mut batch =
            Batch::new(slots.iter().copied().zip(groups.columns), groups.windows.iter().map(|(_, rows)| rows).sum());
        match (self.emit_mode, others) {
            (EmitMode::Windows(windows), &[start, end, time]) => {
                let needs = &self.context.needs;
                batch.columns.extend(bound_columns(
                    &windows,
                    &groups.windows,
                    &self.bound_type,
                    [start, end, time],
                    needs,
                )?)
            }
            (_, &[op]) => {
                let sign =
                    |(sign, rows): &(i64, usize)| std::iter::repeat_n(Some(if *sign < 0 { "-" } else { "+" }), *rows);
                batch.columns.insert(op, Arc::new(groups.windows.iter().flat_map(sign).collect::<StringArray>()));
            }
            _ => {}
        }
        Ok(Some(batch))
    }

    /// Exports the groups. Unless they update, they are merged by pane on the way, and stay in the backlog afterwards.
    fn export(&mut self) -> Result<Vec<StatePart>> {
        if !updates(self.emit_mode) {
            self.unload(i64::MAX)?;
            return self.backlog.shrink(i64::MAX).map(|()| self.backlog.export());
        }
        let mut all = vec![];
        self.slide.copy_updated(if self.expires { self.watermark } else { i64::MIN }, &mut |pane, groups| {
            all.push(StatePart::of_pane(pane, Run::InMemory(groups)));
            Ok(())
        })?;
        Ok(all)
    }
}
