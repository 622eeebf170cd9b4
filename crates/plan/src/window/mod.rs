//! Time windows, and the panes that they cut time into.
//!
//! Windows are numbered, and each ends after the one before. The windows that hold a given time
//! are consecutive, and a [`Pane`] is named by the first and last of them. That one idea covers
//! tumbling windows (first = last), any size and slide, and rows that missed their early windows.

mod local_clock;

use std::ops::Range;

use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};
use tailrace_common::text::interval::{fixed_nanos, show_nanos};
use tailrace_common::zone::Zone;
use tailrace_common::{Error, Result, types};
use tailrace_expr::Expr;
use tailrace_expr::functions::interval;

use self::local_clock::{Offsets, first_reached};
use crate::settings::Settings;

/// The most windows that one row may fall in.
pub const MAX_WINDOWS_PER_ROW: i64 = 1_000_000;

/// The watermark of an input that has given no row yet.
pub const NO_WATERMARK: i64 = i64::MIN;
/// The watermark of an input that has ended.
pub const FINAL_WATERMARK: i64 = i64::MAX;

/// Rows that count in the same windows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Pane {
    /// The first window.
    pub first: i64,
    /// The last window. If it is before the first, there is none.
    pub last: i64,
}

impl Pane {
    /// The pane of rows that count in no window.
    pub const NONE: Pane = Pane { first: i64::MAX, last: i64::MIN };

    /// Returns true if the pane's rows count in no window.
    pub fn is_void(self) -> bool {
        self.first > self.last
    }
}

/// How windows are laid out along their time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
enum Layout {
    /// Window `i` is `[offset + i * slide, offset + i * slide + size)`.
    Hop,
    /// The same, but over row numbers, and with no window before number 0.
    Count,
    /// Windows start with their period, of `size`, and end at each step, of `slide`, within it. In
    /// a time zone, steps that the clock could skip are `elapsed` time from the period's start. Each period
    /// then has numbers for the steps of the longest, and leaves the last of them unused.
    Cumulate { elapsed: bool },
    /// One window for each tick. This is how sessions, which may end at any time, look to the operators after them.
    Instants,
}

/// Numbered windows, in ticks of their time type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Windows {
    layout: Layout,
    size: i64,
    slide: i64,
    offset: i64,
    tick_nanos: i64,
    /// The clock that the bounds are on, if not UTC.
    #[serde(with = "tailrace_common::wire")]
    zone: Option<Zone>,
    /// How much longer than its size a window may last, when that clock is set back.
    stretch: i64,
    /// How many empty windows a key gets after its last rows.
    pub fill: i64,
}

/// Returns a constant interval of fixed length in ticks of the time type `ty`. `what` names it in errors.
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

fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a.abs() } else { gcd(b, a % b) }
}

impl Windows {
    /// Makes the windows of `HOP`, `TUMBLE` or `CUMULATE` over times of type `ty`. For `TUMBLE`, the slide is the size.
    pub fn new(
        ty: &DataType,
        slide: &Expr,
        size: &Expr,
        offset: Option<&Expr>,
        cumulate: bool,
        settings: &Settings,
    ) -> Result<Windows> {
        let in_days = |length| interval::constant(length).is_some_and(|value| value.days != 0);
        let windows = Windows {
            layout: if cumulate { Layout::Cumulate { elapsed: false } } else { Layout::Hop },
            size: ticks(size, ty, "window size")?,
            slide: ticks(slide, ty, "window slide")?,
            offset: offset.map_or(Ok(0), |offset| ticks(offset, ty, "window offset"))?,
            ..Windows::tumbling(ty, 1)
        };
        let windows = windows.checked()?;
        let Some(zone) = types::zone_of(ty).filter(|zone| *zone != Zone::UTC) else { return Ok(windows) };
        let (day, offsets) = (windows.day(), Offsets::of(zone, windows.second()));
        let follows_clock = |length: i64| day % length == 0 && !settings.is_legacy();
        // No two windows may share a bound, as they would if the clock skipped a whole slide.
        let slides_on_clock = follows_clock(windows.slide)
            && !offsets.jump_by_multiples_of(windows.slide)
            && windows.slide > offsets.longest_skip();
        let period = if cumulate { windows.size } else { windows.slide };
        let on_clock = |stretch: i64| {
            let elapsed = !(slides_on_clock || in_days(slide));
            let layout = if cumulate { Layout::Cumulate { elapsed } } else { Layout::Hop };
            Ok(Windows { layout, zone: Some(zone), stretch, ..windows })
        };
        if in_days(slide) || (in_days(size) && (cumulate || slides_on_clock)) {
            on_clock(day)
        } else if in_days(size) && !(follows_clock(period) && offsets.jump_by_multiples_of(day)) {
            Err(Error::unsupported("a window of days in a time zone that slides by less than a day")
                .hint("give the size in hours, such as INTERVAL '24 hours'"))
        } else if !follows_clock(period) {
            Ok(windows)
        } else if slides_on_clock || (period == windows.size && !offsets.jump_by_multiples_of(period)) {
            on_clock(offsets.longest_repeat())
        } else {
            // Evenly spaced windows need no zone, only another origin.
            Ok(Windows { offset: windows.offset + (-offsets.standard()).rem_euclid(period), ..windows })
        }
    }

    /// Makes the windows of `COUNT_WINDOW`.
    pub fn counts(size: i64, slide: i64) -> Result<Windows> {
        Windows { layout: Layout::Count, size, slide, offset: 0, tick_nanos: 1, zone: None, stretch: 0, fill: 0 }
            .checked()
    }

    /// Makes tumbling windows of `size` ticks.
    pub(crate) fn tumbling(ty: &DataType, size: i64) -> Windows {
        Windows {
            layout: Layout::Hop,
            size,
            slide: size,
            offset: 0,
            tick_nanos: types::tick_nanos(ty),
            zone: None,
            stretch: 0,
            fill: 0,
        }
    }

    /// Makes windows of which only the end is known, as it is of sessions.
    pub(crate) fn instants(ty: &DataType) -> Windows {
        Windows { layout: Layout::Instants, ..Windows::tumbling(ty, 1) }
    }

    fn checked(self) -> Result<Windows> {
        if self.size <= 0 || self.slide <= 0 {
            return Err(Error::query("a window's size and slide must be more than zero"));
        }
        if self.is_cumulative() && self.size % self.slide != 0 {
            return Err(
                Error::query("the size of CUMULATE must be a multiple of its step").hint("the step comes first")
            );
        }
        if self.per_row() > MAX_WINDOWS_PER_ROW {
            let message =
                format!("each row would fall in {} windows; the limit is {MAX_WINDOWS_PER_ROW}", self.per_row());
            return Err(Error::query(message).hint("use a longer slide; HOP takes the slide first, then the size"));
        }
        Ok(self)
    }

    /// Returns the same windows with `FILL`: a key gets empty windows for as long as `silence` after its last row.
    pub fn filled(self, ty: &DataType, silence: &Expr) -> Result<Windows> {
        let fill = ticks(silence, ty, "length of FILL")? / self.slide;
        if !(1..=MAX_WINDOWS_PER_ROW).contains(&fill) {
            let message = format!("FILL must last from 1 to {MAX_WINDOWS_PER_ROW} windows");
            return Err(Error::query(message).hint("it is how long a silent key is kept").near("fill"));
        }
        Ok(Windows { fill, ..self })
    }

    /// Returns windows whose panes serve both these and `other`, unless those panes would be too short to be worth
    /// sharing. `slides` has the least and the greatest slide among all the windows that would share them.
    pub fn shared_with(&self, other: &Windows, slides: (i64, i64)) -> Option<Windows> {
        if self == other && self.fill == 0 {
            return Some(*self);
        }
        let plain = |windows: &Windows| windows.zone.is_none() && windows.fill == 0;
        let slide = [self.size, other.slide, other.size, other.offset - self.offset].into_iter().fold(self.slide, gcd);
        let pays = slide >= slides.0 / 4 && slide >= slides.1 / 64;
        let shared = Windows { layout: Layout::Hop, size: self.size.max(other.size), slide, ..*self };
        shared.checked().ok().filter(|_| pays && plain(self) && plain(other))
    }

    /// Translates a pane of `shared`, which came from [`Windows::shared_with`], into a pane of these windows.
    pub fn pane_from(&self, shared: &Windows, pane: Pane) -> Pane {
        if self == shared {
            return pane;
        }
        let whole = self.pane(shared.start(pane.last));
        Pane { first: whole.first.max(self.first_open(shared.end(pane.first) - 1)), last: whole.last }
    }

    /// Returns the same windows without `FILL`.
    pub(crate) fn unfilled(self) -> Windows {
        Windows { fill: 0, ..self }
    }

    /// Returns the ticks from a window's start to its bound with this position in [`BOUND_NAMES`], unless a time zone's
    /// clock makes them vary.
    pub(crate) fn distance_from_start(&self, bound: usize) -> Option<i64> {
        self.zone.is_none().then_some([0, self.size, self.size - 1][bound])
    }

    /// Returns the ticks or rows from one window's end to the next.
    pub fn slide(&self) -> i64 {
        self.slide
    }

    /// Returns true if the windows count rows, and not time.
    pub(crate) fn are_counts(&self) -> bool {
        self.layout == Layout::Count
    }

    /// Returns true if the windows stand for sessions, and so have no start.
    pub(crate) fn are_instants(&self) -> bool {
        self.layout == Layout::Instants
    }

    /// Returns true if several windows have one start, as with `CUMULATE`.
    pub(crate) fn is_cumulative(&self) -> bool {
        matches!(self.layout, Layout::Cumulate { .. })
    }

    /// Returns the most windows that hold one time.
    pub fn per_row(&self) -> i64 {
        (self.size + self.slide - 1) / self.slide
    }

    /// Returns the length of a window or, in a time zone, of the longest one.
    pub(crate) fn longest(&self) -> i64 {
        self.size + self.stretch
    }

    /// Returns the times whose windows' bounds cannot overflow.
    pub fn times(&self) -> Range<i64> {
        let margin = 2 * (self.longest() + self.slide + self.offset.abs()) + self.zone.map_or(0, |_| self.day());
        i64::MIN + margin..i64::MAX - margin
    }

    /// For `CUMULATE`, returns its periods as windows, and how many window numbers each period has.
    fn periods(&self) -> (Windows, i64) {
        let length =
            if self.layout == (Layout::Cumulate { elapsed: true }) { self.longest() + self.slide } else { self.size };
        (Windows { layout: Layout::Hop, slide: self.size, ..*self }, length / self.slide)
    }

    /// Returns the time at which a window starts.
    pub fn start(&self, window: i64) -> i64 {
        match self.layout {
            Layout::Cumulate { .. } => self.periods().0.start(window.div_euclid(self.periods().1)),
            _ => self.instant(self.offset + window * self.slide),
        }
    }

    /// Returns the time at which a window ends.
    pub fn end(&self, window: i64) -> i64 {
        match self.layout {
            Layout::Cumulate { elapsed: true } => {
                let (periods, steps) = self.periods();
                let end = self.start(window) + (window.rem_euclid(steps) + 1) * self.slide;
                end.min(periods.end(window.div_euclid(steps)))
            }
            Layout::Cumulate { .. } => self.instant(self.offset + (window + 1) * self.slide),
            _ => self.instant(self.offset + window * self.slide + self.size),
        }
    }

    /// Returns the first window whose end is after a time or a watermark.
    pub fn first_open(&self, time: i64) -> i64 {
        match self.times() {
            times if time < times.start => i64::MIN,
            times if time >= times.end => i64::MAX,
            _ => self.pane(time).first,
        }
    }

    /// Returns the pane that holds `time`.
    pub fn pane(&self, time: i64) -> Pane {
        let Layout::Cumulate { elapsed } = self.layout else {
            let first = self.last_at_or_before(time, self.size) + 1;
            return Pane {
                first: if self.are_counts() { first.max(0) } else { first },
                last: self.last_at_or_before(time, 0),
            };
        };
        let (periods, steps) = self.periods();
        let period = periods.last_at_or_before(time, 0);
        let step = |time: i64| period * steps + (time - periods.start(period)) / self.slide;
        match elapsed {
            true => Pane { first: step(time), last: step(periods.end(period) - 1) },
            false => Pane { first: self.last_at_or_before(time, 0), last: (period + 1) * steps - 1 },
        }
    }

    /// Returns the times that [`Windows::pane`] puts in `pane`.
    pub fn span(&self, pane: Pane) -> Range<i64> {
        let after = if self.is_cumulative() { i64::MAX } else { self.start(pane.last + 1) };
        self.start(pane.last).max(self.end(pane.first - 1))..after.min(self.end(pane.first))
    }

    /// Returns the last window for which the time `distance` after its start is at or before `time`.
    fn last_at_or_before(&self, time: i64, distance: i64) -> i64 {
        let Some(zone) = self.zone else { return (time - self.offset - distance).div_euclid(self.slide) };
        let local = time + zone.offset_at(time.div_euclid(self.second())) * self.second();
        let mut window = (local - self.offset - distance).div_euclid(self.slide);
        // A clock that has been set back has reached later times than it shows.
        while self.instant(self.offset + (window + 1) * self.slide + distance) <= time {
            window += 1;
        }
        window
    }

    fn instant(&self, local: i64) -> i64 {
        self.zone.map_or(local, |zone| first_reached(zone, local, self.second()))
    }

    fn day(&self) -> i64 {
        types::DAY_NANOS / self.tick_nanos
    }

    fn second(&self) -> i64 {
        1_000_000_000 / self.tick_nanos
    }
}

impl std::fmt::Display for Windows {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let show = |ticks: i64| show_nanos(i128::from(ticks) * i128::from(self.tick_nanos));
        match self.layout {
            Layout::Count => write!(f, "COUNT_WINDOW of {} rows every {}", self.size, self.slide)?,
            Layout::Instants => write!(f, "the sessions that end together")?,
            Layout::Cumulate { .. } => write!(f, "CUMULATE of {} by {}", show(self.size), show(self.slide))?,
            Layout::Hop if self.size == self.slide => write!(f, "TUMBLE of {}", show(self.size))?,
            Layout::Hop => write!(f, "HOP of {} every {}", show(self.size), show(self.slide))?,
        }
        if self.fill > 0 {
            write!(f, ", filled for {}", show(self.fill * self.slide))?;
        }
        if self.offset != 0 {
            write!(f, ", offset {}", show(self.offset))?;
        }
        let steps_on_clock = self.layout == (Layout::Cumulate { elapsed: false }) && self.slide < self.day();
        let relation = if steps_on_clock { "on the clock of" } else { "in" };
        self.zone.map_or(Ok(()), |zone| write!(f, ", {relation} {}", zone.name()))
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
