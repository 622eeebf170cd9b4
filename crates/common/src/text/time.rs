//! Parses dates and times: ISO 8601 on a fast path, the other spellings that people use, and counts since 1970.

use chrono::NaiveDate;

use crate::Error;
use crate::calendar::{DAY_SECONDS, SECOND_NANOS};
use crate::zone::Zone;

pub(super) const WEEKDAYS: [&str; 7] = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];
pub(super) const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];

/// Which of the first two numbers of a date such as `03/04/2026` is the day.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DayOrder {
    /// The order is not known, so only a date that reads the same both ways is accepted.
    #[default]
    Unknown,
    /// The example is 3 April.
    DayFirst,
    /// The example is 4 March.
    MonthFirst,
}

/// A date and time as it was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Moment {
    /// Seconds since 1970 in the local time that was written.
    pub seconds: i64,
    /// The fraction of a second.
    pub nanos: u32,
    /// Seconds east of UTC, if the text had an offset.
    pub offset: Option<i32>,
    /// Whether the text had a time of day.
    pub has_time: bool,
}

impl Moment {
    /// Returns the ticks of `tick_nanos` since 1970 in UTC. A time with no offset is taken as local to `zone`.
    #[inline]
    pub fn ticks(self, tick_nanos: i64, zone: Option<Zone>) -> Option<i64> {
        let seconds = match (self.offset, zone) {
            (Some(offset), _) => self.seconds - i64::from(offset),
            (None, Some(zone)) => zone.to_utc(self.seconds),
            (None, None) => self.seconds,
        };
        match tick_nanos {
            1 => seconds.checked_mul(SECOND_NANOS)?.checked_add(self.nanos.into()),
            _ => seconds.checked_mul(1_000_000)?.checked_add((self.nanos / 1000).into()),
        }
    }

    /// Returns the days since 1970 of the date that was written.
    pub fn days(self) -> i32 {
        self.seconds.div_euclid(DAY_SECONDS) as i32
    }
}

/// Reads a date, with or without a time of day.
#[inline]
pub fn parse(text: &[u8], order: DayOrder) -> Option<Moment> {
    iso(text).or_else(|| spelt(text, order))
}

/// Parses `2026-03-01`, `2026-03-01 12:00:00`, and the same with `T`, a fraction or `Z`.
#[inline]
pub fn iso(text: &[u8]) -> Option<Moment> {
    let two = |at: usize| two_digits(text[at], text[at + 1]);
    if text.len() < 10 || text[4] != b'-' || text[7] != b'-' {
        return None;
    }
    let midnight = midnight(two(0)? * 100 + two(2)?, two(5)?, two(8)?)?;
    if text.len() == 10 {
        return Some(Moment { seconds: midnight, nanos: 0, offset: None, has_time: false });
    }
    if text.len() < 19 || !matches!(text[10], b' ' | b'T') || text[13] != b':' || text[16] != b':' {
        return None;
    }
    let seconds = midnight + time_of_day(two(11)?, two(14)?, two(17)?)?;
    iso_end(seconds, &text[19..])
}

/// Parses what follows the seconds of an ISO time: an optional fraction, and an optional `Z`.
#[inline(always)]
fn iso_end(seconds: i64, rest: &[u8]) -> Option<Moment> {
    let mut rest = Cursor(rest);
    let nanos = rest.fraction()?;
    let offset = (rest.0 == b"Z").then_some(0);
    (rest.0.is_empty() || offset.is_some()).then_some(Moment { seconds, nanos, offset, has_time: true })
}

/// Parses ISO times and caches the last minute, which the next time in a stream usually shares.
#[derive(Default)]
pub(crate) struct MinuteCache(Option<([u8; 16], i64)>);

impl MinuteCache {
    /// Is like [`parse`], but accepts only the commonest spelling.
    #[inline(always)]
    pub fn parse(&mut self, text: &[u8]) -> Option<Moment> {
        let (minute, [b':', tens, ones, rest @ ..]) = text.split_first_chunk::<16>()? else { return None };
        let second = i64::from(two_digits(*tens, *ones).filter(|second| *second <= 60)?);
        match self.0 {
            Some((last, start)) if last == *minute => iso_end(start + second, rest),
            _ => iso(text).inspect(|moment| self.0 = Some((*minute, moment.seconds - second))),
        }
    }
}

#[inline(always)]
fn two_digits(tens: u8, ones: u8) -> Option<u32> {
    let (tens, ones) = (u32::from(tens.wrapping_sub(b'0')), u32::from(ones.wrapping_sub(b'0')));
    (tens.max(ones) < 10).then_some(tens * 10 + ones)
}

/// Parses a date such as `2026/3/1`, `01.03.2026`, `1 Mar 2026` or `Sun, March 1, 2026`. A time such as `1:05 PM` and
/// an offset may follow.
fn spelt(text: &[u8], order: DayOrder) -> Option<Moment> {
    let mut cursor = Cursor(text.trim_ascii());
    if cursor.name(&WEEKDAYS).is_some() {
        cursor.skip(b", ");
    }
    let mut seconds = cursor.date(order)?;
    if cursor.0.is_empty() {
        return Some(Moment { seconds, nanos: 0, offset: None, has_time: false });
    }
    cursor.skip(b" Tt:,").then_some(())?;
    let mut hour = cursor.number(1, 2)?;
    cursor.eat(b":").then_some(())?;
    let minute = cursor.number(2, 2)?;
    let (second, nanos) = if cursor.eat(b":") { (cursor.number(2, 2)?, cursor.fraction()?) } else { (0, 0) };
    cursor.skip(b" ");
    if let Some(half) = [b"am", b"pm"].iter().position(|half| cursor.eat(*half)) {
        hour = (1..=12).contains(&hour).then_some(hour % 12 + 12 * half as u32)?;
        cursor.skip(b" ");
    }
    seconds += time_of_day(hour, minute, second)?;
    let mut offset = (cursor.eat(b"z") || cursor.eat(b"utc") || cursor.eat(b"gmt")).then_some(0);
    if let Some(sign) = [b"-", b"+"].iter().position(|sign| cursor.eat(*sign)) {
        let hours = cursor.number(2, 2)?;
        let minutes = if cursor.eat(b":") || !cursor.0.is_empty() { cursor.number(2, 2)? } else { 0 };
        let seconds = if cursor.eat(b":") { cursor.number(2, 2)? } else { 0 };
        offset = Some(time_of_day(hours, minutes, seconds)? as i32 * (2 * sign as i32 - 1));
    }
    cursor.0.is_empty().then_some(Moment { seconds, nanos, offset, has_time: true })
}

/// Returns the seconds since 1970 at which a date starts. Years are counted from March, so that a leap day comes last,
/// and from the year -400, so that none is negative.
#[inline(always)]
fn midnight(year: u32, month: u32, day: u32) -> Option<i64> {
    const DAYS_TO_1970: i64 = 865_565;
    let plain = (1..=12).contains(&month) && (1..=28).contains(&day);
    (plain || NaiveDate::from_ymd_opt(year as i32, month, day).is_some()).then_some(())?;
    let (year, month) = if month > 2 { (year + 400, month - 3) } else { (year + 399, month + 9) };
    let days = year * 365 + year / 4 - year / 100 + year / 400 + (153 * month + 2) / 5 + day - 1;
    Some((i64::from(days) - DAYS_TO_1970) * DAY_SECONDS)
}

/// Returns the seconds since midnight. A leap second counts as the first second of the next minute.
#[inline]
fn time_of_day(hour: u32, minute: u32, second: u32) -> Option<i64> {
    (hour < 24 && minute < 60 && second <= 60).then(|| i64::from(hour * 3600 + minute * 60 + second))
}

/// The text that is left to parse.
struct Cursor<'a>(&'a [u8]);

impl Cursor<'_> {
    #[inline]
    fn eat(&mut self, word: &[u8]) -> bool {
        let found = self.0.get(..word.len()).is_some_and(|start| start.eq_ignore_ascii_case(word));
        self.0 = &self.0[if found { word.len() } else { 0 }..];
        found
    }

    fn skip(&mut self, bytes: &[u8]) -> bool {
        let count = self.0.iter().take_while(|byte| bytes.contains(byte)).count();
        self.0 = &self.0[count..];
        count > 0
    }

    #[inline]
    fn digits(&self) -> usize {
        self.0.iter().take_while(|byte| byte.is_ascii_digit()).count()
    }

    #[inline]
    fn number(&mut self, least: usize, most: usize) -> Option<u32> {
        let (digits, rest) = self.0.split_at(self.digits().min(most));
        self.0 = rest;
        (digits.len() >= least).then(|| digits.iter().fold(0, |n, digit| n * 10 + u32::from(digit - b'0')))
    }

    #[inline(always)]
    fn fraction(&mut self) -> Option<u32> {
        const PLACES: [u32; 9] = [100_000_000, 10_000_000, 1_000_000, 100_000, 10_000, 1000, 100, 10, 1];
        let [b'.' | b',', rest @ ..] = self.0 else { return Some(0) };
        let mut nanos = 0;
        let mut count = 0;
        while let Some(digit) = rest.get(count).map(|byte| byte.wrapping_sub(b'0')).filter(|digit| *digit < 10) {
            nanos += u32::from(digit) * PLACES.get(count).unwrap_or(&0);
            count += 1;
        }
        self.0 = &rest[count..];
        (count > 0).then_some(nanos)
    }

    /// Consumes one of `names`, whole or cut to three letters or more, and returns its position, counted from 1.
    fn name(&mut self, names: &[&str]) -> Option<u32> {
        let length = self.0.iter().take_while(|byte| byte.is_ascii_alphabetic()).count();
        let matches =
            |name: &&str| name.as_bytes().get(..length).is_some_and(|n| n.eq_ignore_ascii_case(&self.0[..length]));
        let index = names.iter().position(matches).filter(|_| length >= 3)?;
        self.0 = &self.0[length..];
        Some(index as u32 + 1)
    }

    fn gap(&mut self) -> Option<()> {
        self.skip(b"-/., ").then_some(())
    }

    fn date(&mut self, order: DayOrder) -> Option<i64> {
        if let Some(month) = self.name(&MONTHS) {
            let day = self.gap().and(self.number(1, 2))?;
            return midnight(self.gap().and(self.number(4, 4))?, month, day);
        }
        let year_first = self.digits() == 4;
        let first = self.number(1, if year_first { 4 } else { 2 })?;
        let separator = *self.0.first()?;
        self.gap()?;
        let named = self.name(&MONTHS);
        let second = named.or_else(|| self.number(1, 2))?;
        (named.is_some() || (b"-/.".contains(&separator) && self.0.first() == Some(&separator))).then_some(())?;
        self.gap()?;
        if year_first {
            return midnight(first, second, self.number(1, 2)?);
        }
        let year = self.number(4, 4)?;
        match order {
            _ if named.is_some() || first == second => midnight(year, second, first),
            DayOrder::DayFirst => midnight(year, second, first),
            DayOrder::MonthFirst => midnight(year, first, second),
            // No country writes the month first with dots.
            DayOrder::Unknown if separator == b'.' => midnight(year, second, first),
            DayOrder::Unknown => None,
        }
    }
}

/// The unit of a number that counts time since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EpochUnit {
    /// The unit's name in the option `timestamp_unit`.
    pub symbol: &'static str,
    /// The unit's name in messages.
    pub name: &'static str,
    /// The power of ten that converts the unit to nanoseconds.
    pub nanos_power: u8,
}

impl EpochUnit {
    /// Every unit, longest first.
    pub const ALL: [EpochUnit; 4] = [
        EpochUnit { symbol: "s", name: "seconds", nanos_power: 9 },
        EpochUnit { symbol: "ms", name: "milliseconds", nanos_power: 6 },
        EpochUnit { symbol: "us", name: "microseconds", nanos_power: 3 },
        EpochUnit { symbol: "ns", name: "nanoseconds", nanos_power: 0 },
    ];

    /// Returns the one unit that puts `typical` between 1980 and 2200.
    pub fn infer(typical: f64) -> Option<EpochUnit> {
        let seconds = |unit: &EpochUnit| typical * 10f64.powi(i32::from(unit.nanos_power) - 9);
        Self::ALL.into_iter().find(|unit| (3.15e8..7.26e9).contains(&seconds(unit)))
    }

    /// Returns the notice that tells the user that a column's unit was inferred.
    pub fn notice(self, column: &str) -> String {
        format!(
            "column \"{column}\" is read as {} since 1970; if that is wrong, set the option timestamp_unit",
            self.name
        )
    }

    /// Returns the error for a column of numbers whose unit cannot be inferred.
    pub fn unknown(column: &str) -> Error {
        Error::data(format!("column \"{column}\" is used as a time, but holds numbers of no evident unit"))
            .hint("set the table's option timestamp_unit to s, ms, us or ns; or timestamp_format to a pattern such as '%Y%m%d'")
    }

    /// Reads a count of this unit.
    pub fn parse(self, text: &[u8]) -> Option<Moment> {
        const YEARS_1_TO_9999: std::ops::Range<i64> = -62_135_596_800..253_402_300_800;
        let (seconds, nanos) = match super::number::integer(text) {
            Some(count) => {
                let per_second = 10i64.pow(u32::from(9 - self.nanos_power));
                (count.div_euclid(per_second), count.rem_euclid(per_second) * 10i64.pow(self.nanos_power.into()))
            }
            None => {
                let (nanos, _) = super::number::scaled(text, self.nanos_power)?;
                (nanos.div_euclid(SECOND_NANOS.into()).try_into().ok()?, nanos.rem_euclid(SECOND_NANOS.into()) as i64)
            }
        };
        YEARS_1_TO_9999.contains(&seconds).then_some(Moment {
            seconds,
            nanos: nanos as u32,
            offset: Some(0),
            has_time: true,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn remembering_the_minute_changes_nothing() {
        let ends = [":00", ":59.5", ":60", ":61", ":07Z", ":07.123456789Z", ":0x", ":07.", ":07+01", "", ".07"];
        let mut minutes = MinuteCache::default();
        for start in ["2026-03-01 12:00", "2026-03-01T12:01", "2026-02-30 12:01", "2026-03-01 24:00"] {
            for text in ends.repeat(2).iter().map(|end| format!("{start}{end}")) {
                assert_eq!(minutes.parse(text.as_bytes()), iso(text.as_bytes()), "{text}");
            }
        }
    }

    #[test]
    fn every_day_is_where_chrono_has_it() {
        use chrono::Datelike;
        for date in NaiveDate::from_ymd_opt(0, 1, 1).unwrap().iter_days().take_while(|date| date.year() <= 9999) {
            let wanted = i64::from(date.to_epoch_days()) * DAY_SECONDS;
            assert_eq!(midnight(date.year() as u32, date.month(), date.day()), Some(wanted));
        }
    }

    #[test]
    fn spellings_agree() {
        let micros = |text: &str, order| parse(text.as_bytes(), order).and_then(|moment| moment.ticks(1000, None));
        let wanted = micros("2026-03-01 13:05:00", DayOrder::Unknown);
        assert_eq!(wanted, Some(1_772_370_300_000_000));
        for text in [
            "2026-03-01T13:05:00.000Z",
            "2026-03-01 08:05-05:00",
            "2026-03-01 14:05:00,000 +0100",
            "2026/3/1 13:05",
            "01.03.2026 13:05",
            "1 Mar 2026 1:05 PM",
            "March 1, 2026, 1:05:00 pm",
            "Sun, 01 Mar 2026 13:05:00 GMT",
            "01/Mar/2026:13:05:00 +0000",
        ] {
            assert_eq!(micros(text, DayOrder::Unknown), wanted, "{text}");
        }
        assert_eq!(micros("3/1/2026 13:05", DayOrder::MonthFirst), wanted);
        for text in ["3/1/2026 13:05", "2026-02-30", "2026-03-01 24:00:00", "2026-03-01 13:05 EST", "1.2.3", "1 2 2026"]
        {
            assert_eq!(micros(text, DayOrder::Unknown), None, "{text}");
        }
    }
}
