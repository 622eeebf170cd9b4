//! The fields of a time as a clock and a calendar show it. `EXTRACT` and the time patterns share them.

use arrow::datatypes::IntervalMonthDayNano;
use chrono::{Datelike, Days, NaiveDate};

/// Seconds in a day of 24 hours.
pub const DAY_SECONDS: i64 = 86_400;
/// Nanoseconds in a second.
pub const SECOND_NANOS: i64 = 1_000_000_000;
/// The Julian day of 1970-01-01.
pub const JULIAN_1970: i64 = 2_440_588;

/// A numeric field of a time. The fields of the date come first, up to [`Field::Julian`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
#[allow(missing_docs)]
pub enum Field {
    /// 0 before Christ, and 1 after.
    Era,
    /// The year as ISO 8601 counts it, where the year 0 is 1 BC.
    Year,
    YearOfEra,
    /// The year without its last two digits.
    Hundreds,
    /// The century, of which the 21st began in 2001.
    Century,
    Millennium,
    Decade,
    Quarter,
    Month,
    Day,
    DayOfYear,
    IsoYear,
    IsoWeek,
    IsoDayOfYear,
    /// The year, the week and the week of the month in the United States: weeks begin on Sunday, and the first holds
    /// day 1.
    UsYear,
    UsWeek,
    UsWeekOfMonth,
    /// Weeks that begin on day 1 of the year, or of the month.
    AlignedWeek,
    AlignedWeekOfMonth,
    /// Weeks that count from the year's first Sunday, or its first Monday. The days before are week 0.
    SundayWeek,
    MondayWeek,
    /// The day of the week, where Sunday is 0.
    Weekday,
    /// The day of the week, where Sunday is 1.
    UsWeekday,
    /// The day of the week, where Monday is 1.
    IsoWeekday,
    Julian,
    /// 0 before noon, and 1 after.
    Meridiem,
    Hour,
    /// The hour, from 1 to 24.
    ClockHour,
    /// The hour, from 0 to 11.
    HourOfHalf,
    /// The hour, from 1 to 12.
    ClockHourOfHalf,
    Minute,
    Second,
    SecondOfDay,
    MilliOfDay,
    NanoOfDay,
    Nano,
    EpochSecond,
    /// Seconds east of UTC, their whole hours, and the minutes that those leave.
    Offset,
    OffsetHour,
    OffsetMinute,
}

impl Field {
    /// The number of fields.
    pub const COUNT: usize = Field::OffsetMinute as usize + 1;

    /// Returns the field's value on a date, or `None` if it is a field of the time of day.
    pub fn of_date(self, date: NaiveDate) -> Option<i64> {
        use Field::*;
        let year = date.year();
        let weekday = || date.weekday().num_days_from_sunday() as i32;
        let ordinal = |length: i32| if year > 0 { (year + length - 1) / length } else { (year - length) / length };
        let saturday = || date.checked_add_days(Days::new(6 - weekday() as u64)).unwrap_or(date);
        let value = match self {
            Era => (year > 0).into(),
            Year => year,
            YearOfEra => ordinal(1).abs(),
            Hundreds => year.div_euclid(100),
            Century => ordinal(100),
            Millennium => ordinal(1000),
            Decade => year.div_euclid(10),
            Quarter => date.quarter() as i32,
            Month => date.month() as i32,
            Day => date.day() as i32,
            DayOfYear => date.ordinal() as i32,
            IsoYear => date.iso_week().year(),
            IsoWeek => date.iso_week().week() as i32,
            IsoDayOfYear => (date.iso_week().week0() * 7 + date.weekday().number_from_monday()) as i32,
            UsYear => saturday().year(),
            UsWeek => saturday().ordinal0() as i32 / 7 + 1,
            UsWeekOfMonth => (date.day0() as i32 + 6 - weekday()) / 7 + 1,
            AlignedWeek => date.ordinal0() as i32 / 7 + 1,
            AlignedWeekOfMonth => date.day0() as i32 / 7 + 1,
            SundayWeek => (date.ordinal0() as i32 + 7 - weekday()) / 7,
            MondayWeek => (date.ordinal0() + 7 - date.weekday().num_days_from_monday()) as i32 / 7,
            Weekday => weekday(),
            UsWeekday => weekday() + 1,
            IsoWeekday => date.weekday().number_from_monday() as i32,
            Julian => return Some(i64::from(date.to_epoch_days()) + JULIAN_1970),
            _ => return None,
        };
        Some(value.into())
    }

    /// Returns the field's value in an interval. As in PostgreSQL, days never carry into months, nor hours into days.
    pub fn of_interval(self, interval: IntervalMonthDayNano) -> Option<i64> {
        use Field::*;
        let months = i64::from(interval.months);
        let seconds = interval.nanoseconds / SECOND_NANOS;
        Some(match self {
            Millennium => months / 12_000,
            Century => months / 1200,
            Decade => months / 120,
            Year | YearOfEra => months / 12,
            Quarter => months % 12 / 3 + 1,
            Month => months % 12,
            Day => interval.days.into(),
            DayOfYear => months * 30 + i64::from(interval.days),
            Meridiem => (seconds / 3600 % 24 >= 12).into(),
            Hour => seconds / 3600,
            ClockHourOfHalf => Some(seconds / 3600 % 12).filter(|hour| *hour != 0).unwrap_or(12),
            Minute => seconds / 60 % 60,
            Second => seconds % 60,
            SecondOfDay => seconds,
            Nano => interval.nanoseconds % SECOND_NANOS,
            _ => return None,
        })
    }
}

/// A local time, with its offset from UTC.
#[derive(Clone, Copy)]
pub struct LocalTime {
    /// Seconds since 1970 in local time.
    pub seconds: i64,
    /// The fraction of the second, in nanoseconds.
    pub nanos: i64,
    /// How many seconds the local time is ahead of UTC.
    pub offset: i64,
}

impl LocalTime {
    /// Returns the date, unless it is over 262,000 years away.
    #[inline]
    pub fn date(self) -> Option<NaiveDate> {
        NaiveDate::from_epoch_days(self.seconds.div_euclid(DAY_SECONDS).try_into().ok()?)
    }

    /// Returns the value of a field. A field of the date has none if the date is out of range.
    #[inline]
    pub fn get(self, field: Field) -> Option<i64> {
        use Field::*;
        let second = self.seconds.rem_euclid(DAY_SECONDS);
        Some(match field {
            Meridiem => second / (12 * 3600),
            Hour => second / 3600,
            ClockHour => (second / 3600 + 23) % 24 + 1,
            HourOfHalf => second / 3600 % 12,
            ClockHourOfHalf => (second / 3600 + 11) % 12 + 1,
            Minute => second / 60 % 60,
            Second => second % 60,
            SecondOfDay => second,
            MilliOfDay => second * 1000 + self.nanos / 1_000_000,
            NanoOfDay => second * SECOND_NANOS + self.nanos,
            Nano => self.nanos,
            EpochSecond => self.seconds - self.offset,
            Offset => self.offset,
            OffsetHour => self.offset / 3600,
            OffsetMinute => self.offset / 60 % 60,
            _ => return field.of_date(self.date()?),
        })
    }
}
