//! Time windows, and the panes that they cut time into.
//!
//! Windows are numbered, and each ends after the one before. The windows that hold a given time
//! are consecutive, and a [`Pane`] is named by the first and last of them. That one idea covers
//! tumbling windows (first = last), any size and slide, and rows that missed their early windows.

use std::ops::Range;

use arrow::datatypes::DataType;
use chrono_tz::Tz;

use crate::expr::Expr;
use crate::functions::interval;
use crate::text::interval::{fixed_nanos, show_nanos};
use crate::text::time::{offset_at, to_utc};
use crate::{Error, Result, types};

/// The most windows that one row may fall in.
pub const MAX_WINDOWS_PER_ROW: i64 = 1_000_000;

/// The watermark of an input that has said nothing yet.
pub const NO_WATERMARK: i64 = i64::MIN;
/// The watermark of an input that has ended.
pub const FINAL_WATERMARK: i64 = i64::MAX;

/// Rows that count in the same windows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pane {
    /// The first window.
    pub first: i64,
    /// The last window. If it is before the first, there is none.
    pub last: i64,
}

impl Pane {
    /// Whether its rows count in no window.
    pub fn is_void(self) -> bool {
        self.first > self.last
    }
}

/// Window `i` is `[offset + i * slide, offset + i * slide + size)`, in ticks of its time type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Windows {
    size: i64,
    slide: i64,
    offset: i64,
    tick_nanos: i64,
    /// The clock that the bounds are on, if not UTC.
    zone: Option<Tz>,
}

/// A constant interval of fixed length, in ticks of the time type `ty`.
pub fn ticks(length: &Expr, ty: &DataType, what: &str) -> Result<i64> {
    const MOST_TICKS: i128 = 1 << 59;
    let constant = interval::constant(length).ok_or_else(|| {
        Error::query(format!("the {what} must be a constant interval")).hint("write it like INTERVAL '5 minutes'")
    })?;
    let nanos = fixed_nanos(constant).ok_or_else(|| {
        Error::unsupported(format!("a {what} in months or years"))
            .hint("use days, or GROUP BY date_trunc('month', time)")
    })?;
    let tick = i128::from(types::tick_nanos(ty));
    if nanos % tick != 0 {
        return Err(
            Error::query(format!("the {what} is finer than a microsecond")).hint("declare the time as TIMESTAMP(9)")
        );
    }
    if (nanos / tick).abs() > MOST_TICKS {
        return Err(Error::query(format!("the {what} is too long for {}", types::name(ty))));
    }
    Ok((nanos / tick) as i64)
}

impl Windows {
    /// `HOP`, or `TUMBLE` if the slide is the size, over times of type `ty`.
    pub fn new(ty: &DataType, slide: &Expr, size: &Expr, offset: Option<&Expr>) -> Result<Windows> {
        let in_days = |length| interval::constant(length).is_some_and(|value| value.days != 0);
        let windows = Windows {
            size: ticks(size, ty, "window size")?,
            slide: ticks(slide, ty, "window slide")?,
            offset: offset.map_or(Ok(0), |offset| ticks(offset, ty, "window offset"))?,
            tick_nanos: types::tick_nanos(ty),
            zone: types::zone_of(ty).filter(|zone| *zone != Tz::UTC && (in_days(size) || in_days(slide))),
        };
        if windows.size <= 0 || windows.slide <= 0 {
            return Err(Error::query("a window's size and slide must be more than zero"));
        }
        if windows.zone.is_some() && !in_days(slide) {
            return Err(Error::unsupported("a window of days in a time zone that slides by less than a day")
                .hint("give the size in hours, such as INTERVAL '24 hours'"));
        }
        if windows.per_row() > MAX_WINDOWS_PER_ROW {
            let message =
                format!("each row would fall in {} windows; the limit is {MAX_WINDOWS_PER_ROW}", windows.per_row());
            return Err(Error::query(message).hint("use a longer slide; HOP takes the slide first, then the size"));
        }
        Ok(windows)
    }

    /// The most windows that hold one time.
    pub fn per_row(&self) -> i64 {
        (self.size + self.slide - 1) / self.slide
    }

    /// The length of a window; in a time zone, of the longest.
    pub fn longest(&self) -> i64 {
        self.size + self.zone.map_or(0, |_| types::DAY_NANOS / self.tick_nanos)
    }

    /// The times whose windows' bounds cannot overflow.
    pub fn times(&self) -> Range<i64> {
        let margin = 2 * (self.longest() + self.slide + self.offset.abs());
        i64::MIN + margin..i64::MAX - margin
    }

    /// Where a window starts.
    pub fn start(&self, window: i64) -> i64 {
        self.instant(self.offset + window * self.slide)
    }

    /// Where a window ends.
    pub fn end(&self, window: i64) -> i64 {
        self.instant(self.offset + window * self.slide + self.size)
    }

    /// The first window whose end is after a time or a watermark.
    pub fn first_open(&self, time: i64) -> i64 {
        match self.times() {
            times if time < times.start => i64::MIN,
            times if time >= times.end => i64::MAX,
            _ => self.last_at_or_before(time, self.size) + 1,
        }
    }

    /// The pane that holds `time`.
    pub fn pane(&self, time: i64) -> Pane {
        Pane { first: self.last_at_or_before(time, self.size) + 1, last: self.last_at_or_before(time, 0) }
    }

    /// The times that [`Windows::pane`] puts in `pane`.
    pub fn span(&self, pane: Pane) -> Range<i64> {
        self.start(pane.last).max(self.end(pane.first - 1))..self.start(pane.last + 1).min(self.end(pane.first))
    }

    /// The last window whose bound at `distance` from its start is at or before `time`.
    fn last_at_or_before(&self, time: i64, distance: i64) -> i64 {
        let Some(zone) = self.zone else { return (time - self.offset - distance).div_euclid(self.slide) };
        let local = time + offset_at(time.div_euclid(self.second()), zone) * self.second();
        let guess = (local - self.offset - distance).div_euclid(self.slide);
        let reached = |window: &i64| self.instant(self.offset + window * self.slide + distance) <= time;
        [guess + 1, guess].into_iter().find(reached).unwrap_or(guess - 1)
    }

    fn instant(&self, local: i64) -> i64 {
        let Some(zone) = self.zone else { return local };
        let seconds = local.div_euclid(self.second());
        local + (to_utc(seconds, zone) - seconds) * self.second()
    }

    fn second(&self) -> i64 {
        1_000_000_000 / self.tick_nanos
    }
}

impl std::fmt::Display for Windows {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let show = |ticks: i64| show_nanos(i128::from(ticks) * i128::from(self.tick_nanos));
        match self.size == self.slide {
            true => write!(f, "TUMBLE of {}", show(self.size))?,
            false => write!(f, "HOP of {} every {}", show(self.size), show(self.slide))?,
        }
        if self.offset != 0 {
            write!(f, ", offset {}", show(self.offset))?;
        }
        self.zone.map_or(Ok(()), |zone| write!(f, ", in {zone}"))
    }
}

/// The columns that a window function adds, in order.
pub const BOUND_NAMES: [&str; 3] = ["window_start", "window_end", "window_time"];
/// The position of `window_start` in [`BOUND_NAMES`].
pub const START: usize = 0;
/// The position of `window_end`.
pub const END: usize = 1;
/// The position of `window_time`, the last tick in the window.
pub const TIME: usize = 2;
