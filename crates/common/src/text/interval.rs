//! Converts intervals to and from text.

use arrow::datatypes::IntervalMonthDayNano;

use crate::calendar::SECOND_NANOS;
use crate::types::DAY_NANOS;

/// The days that a month counts as, where intervals are compared or a fraction of a month is needed.
pub const MONTH_DAYS: i32 = 30;

/// A unit of time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Unit {
    /// So many months.
    Months(i64),
    /// So many days, whose length may vary in a time zone.
    Days(i64),
    /// So many nanoseconds.
    Nanos(i64),
}

const SECOND: Unit = Unit::Nanos(SECOND_NANOS);
const MINUTE: Unit = Unit::Nanos(60 * SECOND_NANOS);
const HOUR: Unit = Unit::Nanos(3600 * SECOND_NANOS);
const DAY: Unit = Unit::Days(1);

/// The names of each unit. A name may also have an `s` at its end.
const UNITS: &[(Unit, &[&str])] = &[
    (Unit::Nanos(1), &["nanosecond", "nano", "ns", "nsec", "nsecond"]),
    (Unit::Nanos(1000), &["microsecond", "micro", "us", "µs", "usec", "usecond"]),
    (Unit::Nanos(1_000_000), &["millisecond", "milli", "ms", "msec", "msecond"]),
    (SECOND, &["second", "s", "sec"]),
    (MINUTE, &["minute", "m", "min"]),
    (HOUR, &["hour", "h", "hr"]),
    (DAY, &["day", "d"]),
    (Unit::Days(7), &["week", "w"]),
    (Unit::Months(1), &["month", "mon"]),
    (Unit::Months(3), &["quarter", "qtr"]),
    (Unit::Months(12), &["year", "y", "yr"]),
    (Unit::Months(120), &["decade", "dec"]),
    (Unit::Months(1200), &["century", "centuries", "c", "cent"]),
    (Unit::Months(12_000), &["millennium", "millennia", "mil"]),
];

impl Unit {
    /// Returns the unit that has a name such as `minutes` or `min`, in any letter case.
    pub fn named(name: &str) -> Option<Unit> {
        let name = name.to_lowercase();
        let find = |name: &str| UNITS.iter().find(|(_, names)| names.contains(&name)).map(|(unit, _)| *unit);
        find(&name).or_else(|| find(name.strip_suffix('s')?))
    }

    /// Returns true for the fields of SQL's interval types that have no fraction: `YEAR`, `MONTH`, `DAY`, `HOUR` and
    /// `MINUTE`.
    pub fn is_field(self) -> bool {
        [Unit::Months(12), Unit::Months(1), DAY, HOUR, MINUTE].contains(&self)
    }

    /// Drops the parts of an interval that are finer than this unit. Days are not gathered into weeks.
    pub fn truncate(
        self,
        IntervalMonthDayNano { months, days, nanoseconds }: IntervalMonthDayNano,
    ) -> IntervalMonthDayNano {
        match self {
            Unit::Months(length) => IntervalMonthDayNano::new(months - months % length as i32, 0, 0),
            Unit::Days(_) => IntervalMonthDayNano::new(months, days, 0),
            Unit::Nanos(length) => IntervalMonthDayNano::new(months, days, nanoseconds - nanoseconds % length),
        }
    }
}

/// The sum of the terms of an interval that is being parsed.
#[derive(Default)]
struct Sum {
    months: i128,
    days: i128,
    nanos: i128,
    /// The units so far. PostgreSQL refuses one that comes twice.
    units: Vec<Unit>,
}

impl Sum {
    /// Adds a decimal number of units. As in PostgreSQL, a fraction goes to the next smaller of months, days and time.
    fn add(&mut self, number: &str, unit: Unit) -> Option<()> {
        const ONE: i128 = 1_000_000_000_000;
        let digits = number.strip_prefix(['+', '-']).unwrap_or(number);
        let is_plain = digits.len() <= 24 && digits.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
        (is_plain && !self.units.contains(&unit)).then(|| self.units.push(unit))?;
        let (mut amount, _) = super::number::scaled(number.as_bytes(), 12)?;
        let rounded = |amount: i128| (amount + amount.signum() * ONE / 2) / ONE;
        if let Unit::Months(months) = unit {
            amount = amount.checked_mul(months.into())?;
            self.months += if months > 1 { rounded(amount) } else { amount / ONE };
            amount = if months > 1 { 0 } else { amount % ONE * i128::from(MONTH_DAYS) };
        }
        if let Unit::Days(length) | Unit::Nanos(length) = unit {
            amount = amount.checked_mul(length.into())?;
        }
        if !matches!(unit, Unit::Nanos(_)) {
            self.days += amount / ONE;
            amount = amount % ONE * i128::from(DAY_NANOS);
        }
        self.nanos += rounded(amount);
        Some(())
    }

    /// Adds `-02:30`, `02:30:15.5`, or minutes and seconds with a fraction, such as `30:15.5`.
    fn add_clock(&mut self, clock: &str, first: Unit) -> Option<()> {
        let (sign, digits) = clock.split_at(usize::from(clock.starts_with(['+', '-'])));
        let parts = Vec::from_iter(digits.split(':'));
        let units = match parts[..] {
            [_, last] if last.contains('.') || first == MINUTE => &[MINUTE, SECOND][..],
            [_, _] | [_, _, _] => &[HOUR, MINUTE, SECOND],
            _ => return None,
        };
        parts[1..]
            .iter()
            .all(|part| part.parse::<f64>().is_ok_and(|part| (0.0..=60.0).contains(&part)))
            .then_some(())?;
        parts.iter().zip(units).try_for_each(|(part, unit)| self.add(&format!("{sign}{part}"), *unit))
    }

    /// Adds `1-6`, which is a year and six months.
    fn add_years_and_months(&mut self, text: &str) -> Option<()> {
        let (years, months) = text.rsplit_once('-').filter(|(_, months)| months.parse::<u8>().is_ok_and(|n| n < 12))?;
        self.add(years, Unit::Months(12))?;
        self.add(&format!("{}{months}", if years.starts_with('-') { "-" } else { "" }), Unit::Months(1))
    }

    /// Adds what follows the `P` of ISO 8601, such as `1DT2H`.
    fn add_iso(&mut self, text: &str) -> Option<()> {
        let (date, time) = text.split_once('T').unwrap_or((text, ""));
        for (part, is_time) in [(date, false), (time, true)] {
            for term in part.split_inclusive(char::is_alphabetic) {
                let (number, letter) = term.split_at_checked(term.len() - 1)?;
                let unit = if letter == "M" && !is_time { Unit::Months(1) } else { Unit::named(letter)? };
                (matches!(unit, Unit::Nanos(_)) == is_time).then(|| self.add(number, unit))??;
            }
        }
        Some(())
    }

    /// Adds terms such as `1 day 02:00`. `first` and `last` are as for [`parse_in`].
    fn add_words(&mut self, mut rest: &str, first: Unit, last: Unit) -> Option<()> {
        while !rest.is_empty() {
            let is_numeric = |c: char| c.is_ascii_digit() || "+-.: ".contains(c);
            let sign = rest.len() - rest.trim_start_matches(['+', '-', ' ']).len();
            let end = rest[sign..].find(|c| c == ' ' || !is_numeric(c)).map_or(rest.len(), |end| sign + end);
            let number = rest[..end].replace(' ', "");
            let after = rest[end..].trim_start();
            let (name, after) = after.split_at(after.find(|c: char| !c.is_alphabetic()).unwrap_or(after.len()));
            rest = after.trim_start_matches([' ', ',']);
            let precedes_clock = rest.split(' ').next().is_some_and(|next| next.contains(':'));
            match name {
                "" if number.contains(':') => self.add_clock(&number, first)?,
                "" if number.get(1..)?.contains('-') => self.add_years_and_months(&number)?,
                "" if rest.is_empty() => self.add(&number, last)?,
                "" if precedes_clock || last == HOUR => self.add(&number, DAY)?,
                _ => self.add(&number, Unit::named(name)?)?,
            }
        }
        Some(())
    }
}

/// Reads an interval as PostgreSQL does: `5 seconds`, `5s`, `-1 day +02:00:00`, `3 days ago` or `P1DT2H`. A number with
/// no unit is seconds.
pub fn parse(text: &str) -> Option<IntervalMonthDayNano> {
    parse_in(text, HOUR, SECOND)
}

/// Reads the text of `INTERVAL 'text' first TO last`. A number with no unit is of the last, and `first` says whether
/// `10:30` starts with minutes.
pub fn parse_in(text: &str, first: Unit, last: Unit) -> Option<IntervalMonthDayNano> {
    let mut sum = Sum::default();
    let text = text.trim();
    let lower = text.trim_start_matches(['@', ' ']).to_lowercase();
    let past = lower.strip_suffix("ago");
    match text.strip_prefix('P') {
        Some(iso) => sum.add_iso(iso)?,
        None => sum.add_words(past.unwrap_or(&lower).trim_end(), first, last)?,
    }
    let sign = if past.is_some() { -1 } else { 1 };
    let [months, days] = [sum.months, sum.days].map(|part| i32::try_from(part * sign).ok());
    let interval = IntervalMonthDayNano::new(months?, days?, (sum.nanos * sign).try_into().ok()?);
    (!sum.units.is_empty()).then_some(interval)
}

/// Returns an interval's length in nanoseconds, unless it has months, whose length varies.
pub fn fixed_nanos(interval: IntervalMonthDayNano) -> Option<i128> {
    (interval.months == 0).then(|| i128::from(interval.days) * i128::from(DAY_NANOS) + i128::from(interval.nanoseconds))
}

/// Writes an interval as PostgreSQL does, such as `1 mon 2 days 03:04:05.5`.
pub fn show(interval: IntervalMonthDayNano) -> String {
    let units = [(interval.months / 12, "year"), (interval.months % 12, "mon"), (interval.days, "day")];
    // A part that follows a negative one shows its plus, so that the minus is not taken for that of both.
    let mut parts = vec![];
    let mut plus = "";
    for (count, name) in units.into_iter().filter(|(count, _)| *count != 0) {
        let sign = if count < 0 { "" } else { plus };
        let plural = if count == 1 { "" } else { "s" };
        parts.push(format!("{sign}{count} {name}{plural}"));
        plus = if count < 0 { "+" } else { "" };
    }
    if interval.nanoseconds != 0 || parts.is_empty() {
        let sign = if interval.nanoseconds < 0 { "-" } else { plus };
        let nanos = interval.nanoseconds.unsigned_abs();
        let seconds = nanos / 1_000_000_000;
        let fraction = format!(".{:09}", nanos % 1_000_000_000);
        let fraction = fraction.trim_end_matches('0').trim_end_matches('.');
        parts.push(format!("{sign}{:02}:{:02}:{:02}{fraction}", seconds / 3600, seconds / 60 % 60, seconds % 60));
    }
    parts.join(" ")
}

/// Writes a length of time in its largest whole unit, such as `90 seconds` or `2 hours`.
pub fn show_nanos(nanos: i128) -> String {
    const SECOND: i128 = 1_000_000_000;
    let units = [
        (86_400 * SECOND, "day"),
        (3600 * SECOND, "hour"),
        (60 * SECOND, "minute"),
        (SECOND, "second"),
        (1_000_000, "millisecond"),
        (1000, "microsecond"),
    ];
    let whole = units.into_iter().find(|(length, _)| nanos % length == 0 && (nanos != 0 || *length == SECOND));
    let (length, name) = whole.unwrap_or((1, "nanosecond"));
    format!("{} {name}{}", nanos / length, if nanos == length { "" } else { "s" })
}
