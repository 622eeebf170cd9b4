//! An aggregation by window or by key alone, as an operator, and when its groups come out.
//!
//! As a rule a [`Slide`] merges the panes. A window goes to the [`Backlog`] instead if it has too many
//! keys for the cache, or for the limit.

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
use super::merge::{Merger, Merging};
use super::slide::Slide;
use crate::operators::{Operator, Reached, Station};
use crate::state::disk::Run;
use crate::state::portable::{Partials, Saved};

/// The units of its budget that one worker's keys may take in a slide, and what those are to their groups.
const MOST_KEY_UNITS: usize = 16;
const KEY_BYTES_PER_GROUP_BYTE: usize = 4;

pub struct Groups {
    station: Arc<Station>,
    slide: Slide,
    backlog: Backlog,
    closing: EmitMode,
    /// Whether a group that updates starts again when a row comes after its time is up.
    expires: bool,
    /// Whether each window's groups are just those of its panes. Only then can keys leave the slide.
    is_plain: bool,
    bound_type: DataType,
    watermark: i64,
}

impl Groups {
    /// With `is_first`, an aggregate of no keys and no window starts with its one group.
    pub fn new(
        station: &Arc<Station>,
        aggregation: &Aggregation,
        bound_type: DataType,
        is_first: bool,
        simd: Simd,
    ) -> Result<Groups> {
        let fill = if let EmitMode::Windows(windows) = aggregation.closing { windows.fill } else { 0 };
        let mut slide = Slide::new(station, aggregation, fill, simd);
        if is_first && aggregation.keys == 0 && !matches!(aggregation.closing, EmitMode::Windows(_)) {
            slide.accept_empty_group()?;
        }
        let buckets = station.buckets((0..aggregation.keys).collect());
        Ok(Groups {
            station: station.clone(),
            slide,
            backlog: Backlog::new(buckets, Merger::new(station, aggregation, simd)),
            closing: aggregation.closing,
            expires: !aggregation.open,
            is_plain: fill == 0 && !self::updates(aggregation.closing),
            bound_type,
            watermark: NO_WATERMARK,
        })
    }

    /// The next results, in order, of the windows before `open`.
    fn windows(&mut self, open: i64) -> Result<Option<super::slide::Groups>> {
        loop {
            if let Some(groups) = self.backlog.give()? {
                return Ok(Some(groups));
            }
            let upcoming = self.backlog.upcoming().into_iter().chain(self.slide.upcoming()).min();
            let Some(window) = upcoming.filter(|window| *window < open && !self.slide.is_giving()) else {
                return self.slide.next(i64::MIN);
            };
            while let Some(lot) = self.backlog.take_lot(window)? {
                self.slide.accept(lot);
            }
            let by_buckets = *self.station.merging.lock() != Merging::Whole;
            if by_buckets {
                self.slide
                    .take_waiting(window)
                    .into_iter()
                    .try_for_each(|(pane, groups)| self.backlog.push(pane, groups))?;
            }
            let lasts = self.backlog.lasts(window) || self.slide.holds(window);
            // A window that shares panes with the next gains much from the slide, so it is measured with each key once.
            if lasts && (by_buckets || self.is_too_large(window)) {
                self.backlog.shrink(window)?;
            }
            if self.is_plain && ((by_buckets && !lasts) || self.is_too_large(window)) {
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
        self.is_crowded(KEY_BYTES_PER_GROUP_BYTE * self.backlog.bytes(window))
    }

    fn is_crowded(&self, key_bytes: usize) -> bool {
        key_bytes > MOST_KEY_UNITS * self.station.consumer.budget.unit_bytes
    }

    /// Moves to the backlog all that the slide has for a window or has taken in.
    fn unload(&mut self, window: i64) -> Result<()> {
        let (backlog, is_under_pressure) = (&mut self.backlog, self.station.consumer.budget.is_under_pressure());
        self.slide.take_waiting(window).into_iter().try_for_each(|(pane, groups)| backlog.push(pane, groups))?;
        self.slide.unload(&mut |pane, groups| match is_under_pressure {
            true => backlog.spill_one(pane, groups),
            false => backlog.push(pane, groups),
        })
    }
}

fn updates(closing: EmitMode) -> bool {
    matches!(closing, EmitMode::Updates(_))
}

impl Spillable for Groups {
    fn size(&self) -> Size {
        let (keyed, panes) = self.slide.size_bytes();
        Size::movable(panes + self.backlog.hot_bytes())
            + if self.is_plain { Size::movable(keyed) } else { Size::pinned(keyed) }
    }

    fn spill(&mut self) -> Result<()> {
        if updates(self.closing) {
            return Ok(());
        }
        self.backlog.spill(self.slide.take_waiting(i64::MAX))?;
        self.slide.spill_panes()?;
        if self.is_plain && self.is_crowded(self.slide.size_bytes().0) && !self.slide.is_giving() {
            self.slide.unload(&mut |pane, groups| self.backlog.spill_one(pane, groups))?;
        }
        Ok(())
    }
}

impl Operator for Groups {
    fn accept(&mut self, _: usize, partials: Partials) -> Result<()> {
        if updates(self.closing) || !self.backlog.is_large(partials.size_bytes() / partials.panes.len().max(1)) {
            self.slide.accept(partials);
            return Ok(());
        }
        partials
            .by_pane()
            .filter(|(pane, _)| *pane != Pane::NONE)
            .try_for_each(|(pane, groups)| self.backlog.push(pane, groups))
    }

    fn next(&mut self, Reached { watermark, latest, jump }: Reached, _: &mut StageContext) -> Result<Option<Batch>> {
        self.watermark = watermark;
        let ended = watermark == FINAL_WATERMARK;
        let groups = match self.closing {
            // Empty windows stop at the last that had begun.
            EmitMode::Windows(windows) if ended && windows.fill > 0 && windows.times().contains(&latest) => {
                self.windows(windows.pane(latest).last + 1)?
            }
            EmitMode::Windows(windows) => self.windows(windows.first_open(watermark))?,
            EmitMode::Updates(ttl) => {
                // The key of a row whose time is confirmed later must last as long as if it had been at once.
                let latest = jump.map_or(latest, |jump| jump.max(latest));
                self.slide.update(watermark, self.expires, ttl.map_or(i64::MAX, |ttl| latest.saturating_add(ttl)))?
            }
            _ => self.windows(if ended { i64::MAX } else { i64::MIN })?,
        };
        let Some(groups) = groups else { return Ok(None) };
        let (slots, others) = self.station.results.split_at(groups.columns.len());
        let mut frame =
            Batch::new(slots.iter().copied().zip(groups.columns), groups.windows.iter().map(|(_, rows)| rows).sum());
        match (self.closing, others) {
            (EmitMode::Windows(windows), &[start, end, time]) => {
                let needs = &self.station.pipeline.needs;
                frame.columns.extend(bound_columns(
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
                frame.columns.insert(op, Arc::new(groups.windows.iter().flat_map(sign).collect::<StringArray>()));
            }
            _ => {}
        }
        Ok(Some(frame))
    }

    /// Groups that do not update are merged by pane on the way, and wait in the backlog afterwards.
    fn export(&mut self) -> Result<Vec<Saved>> {
        if !updates(self.closing) {
            self.unload(i64::MAX)?;
            return self.backlog.shrink(i64::MAX).map(|()| self.backlog.export());
        }
        let mut all = vec![];
        self.slide.copy_updated(if self.expires { self.watermark } else { i64::MIN }, &mut |pane, groups| {
            all.push(Saved::of_pane(pane, Run::Hot(groups)));
            Ok(())
        })?;
        Ok(all)
    }
}
