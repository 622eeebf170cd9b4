//! An aggregation by window or by key alone, as an operator: a [`Slide`], and when its groups come out.

use std::sync::Arc;

use arrow::array::StringArray;
use arrow::datatypes::DataType;
use tailrace_kernels::Simd;
use tailrace_plan::Result;
use tailrace_plan::job::{Aggregation, Closing};
use tailrace_plan::window::FINAL_WATERMARK;

use crate::admit::bound_columns;
use crate::frame::Frame;
use crate::operator::{Operator, Reached, Station};
use crate::portable::{Partials, Saved};
use crate::slide::Slide;
use crate::stage::Pass;

pub struct Groups {
    station: Arc<Station>,
    slide: Slide,
    closing: Closing,
    /// Whether a group that updates starts again when a row comes after its time is up.
    expires: bool,
    bound_type: DataType,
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
        let fill = if let Closing::Windows(windows) = aggregation.closing { windows.fill } else { 0 };
        let mut slide = Slide::new(&station.code, aggregation.keys, &aggregation.cells, fill, simd);
        if is_first && aggregation.keys == 0 && !matches!(aggregation.closing, Closing::Windows(_)) {
            slide.accept_empty_group()?;
        }
        Ok(Groups {
            station: station.clone(),
            slide,
            closing: aggregation.closing,
            expires: !aggregation.open,
            bound_type,
        })
    }
}

impl Operator for Groups {
    fn accept(&mut self, _: usize, partials: Partials) {
        self.slide.accept(partials);
    }

    fn next(&mut self, Reached { watermark, latest }: Reached, _: &mut Pass) -> Result<Option<Frame>> {
        let ended = watermark == FINAL_WATERMARK;
        let groups = match self.closing {
            // Empty windows stop at the last that had begun.
            Closing::Windows(windows) if ended && windows.fill > 0 && windows.times().contains(&latest) => {
                self.slide.next(windows.pane(latest).last + 1)?
            }
            Closing::Windows(windows) => self.slide.next(windows.first_open(watermark))?,
            Closing::Updates(ttl) => {
                self.slide.update(watermark, self.expires, ttl.map_or(i64::MAX, |ttl| latest.saturating_add(ttl)))?
            }
            _ => self.slide.next(if ended { i64::MAX } else { i64::MIN })?,
        };
        let Some(groups) = groups else { return Ok(None) };
        let (slots, others) = self.station.results.split_at(groups.columns.len());
        let mut frame =
            Frame::new(slots.iter().copied().zip(groups.columns), groups.windows.iter().map(|(_, rows)| rows).sum());
        match (self.closing, others) {
            (Closing::Windows(windows), &[start, end, time]) => {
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

    fn export(self: Box<Self>) -> Result<Vec<Saved>> {
        Ok(self.slide.export(matches!(self.closing, Closing::Updates(_)))?.into_iter().map(Saved::Groups).collect())
    }
}
