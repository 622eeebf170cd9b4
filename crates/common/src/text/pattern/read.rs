//! Reads a time in a pattern: first its fields, and then the one time that has them all.
//!
//! PostgreSQL's patterns are lenient, as they are in PostgreSQL: any separator matches any other, blanks are skipped,
//! and the text may end before the pattern or go on after it. The other languages must match the whole text.

use chrono::NaiveDate;

use super::{Item, Language, Minutes, Number, Pattern};
use crate::calendar::Field::{self, *};
use crate::calendar::{DAY_SECONDS, JULIAN_1970, SECOND_NANOS};
use crate::text::time::Moment;
use crate::zone::{self, Zone};

/// The fields that can determine a day within a year, instead of its month and day.
const COUNTS_OF_DAYS: [Field; 10] = [
    DayOfYear,
    IsoWeek,
    IsoDayOfYear,
    UsWeek,
    UsWeekOfMonth,
    AlignedWeek,
    AlignedWeekOfMonth,
    SundayWeek,
    MondayWeek,
    Quarter,
];
const WEEKDAYS: [Field; 3] = [Weekday, UsWeekday, IsoWeekday];

/// The text that is left to read, and the fields that have been read.
#[derive(Clone)]
struct Scanner<'a> {
    rest: &'a str,
    language: Language,
    /// Whether blanks may stand around fields.
    skips_blanks: bool,
    values: [i64; Field::COUNT],
    /// A bit for each field that has a value.
    known: u64,
    /// Whether the year was given by its last digits.
    is_year_cut: bool,
    is_west: bool,
    zone: Option<Zone>,
}

impl Pattern {
    /// Reads `text`. Fields that the pattern lacks are those of 1970-01-01 00:00:00, but PostgreSQL's year is 1 BC.
    pub fn parse(&self, text: &[u8]) -> Option<Moment> {
        let is_lenient = self.language == Language::Postgres;
        let text = std::str::from_utf8(text).ok()?;
        let mut scanner = Scanner {
            rest: if is_lenient { text } else { text.trim() },
            language: self.language,
            skips_blanks: is_lenient,
            values: [0; Field::COUNT],
            known: 0,
            is_year_cut: false,
            is_west: false,
            zone: None,
        };
        scanner.scan(&self.items)?;
        // PostgreSQL reads text with no field at all as 1 BC, which would hide a bad value.
        (if is_lenient { scanner.known != 0 } else { scanner.rest.is_empty() }).then_some(())?;
        scanner.resolve()
    }
}

impl<'a> Scanner<'a> {
    fn get(&self, field: Field) -> Option<i64> {
        (self.known >> field as u32 & 1 == 1).then(|| self.values[field as usize])
    }

    fn take(&mut self, field: Field) -> Option<i64> {
        self.get(field).inspect(|_| self.known &= !(1 << field as u32))
    }

    /// Sets a field, or returns `None` if it already has another value.
    fn set(&mut self, field: Field, value: i64) -> Option<()> {
        self.get(field).is_none_or(|earlier| earlier == value).then_some(())?;
        self.values[field as usize] = value;
        self.known |= 1 << field as u32;
        Some(())
    }

    fn eat(&mut self, wanted: impl Fn(char) -> bool) -> bool {
        self.rest.strip_prefix(wanted).map(|rest| self.rest = rest).is_some()
    }

    /// Consumes from one to `most` digits.
    fn digits(&mut self, most: usize) -> Option<&'a str> {
        let count = self.rest.bytes().take(most).take_while(u8::is_ascii_digit).count();
        let (digits, rest) = self.rest.split_at(count);
        self.rest = rest;
        (count > 0).then_some(digits)
    }

    fn scan(&mut self, items: &[Item]) -> Option<()> {
        for (index, item) in items.iter().enumerate() {
            let next = items.get(index + 1);
            if self.skips_blanks && !matches!(item, Item::Literal(c) if c.is_whitespace()) {
                self.rest = self.rest.trim_start();
            }
            if self.language == Language::Postgres && self.rest.is_empty() {
                break;
            }
            let is_packed = match next {
                Some(Item::Literal(next)) => next.is_ascii_digit(),
                next => matches!(next, Some(Item::Number(_) | Item::Fraction(_))),
            };
            match item {
                Item::Literal(wanted) => self.literal(*wanted, next)?,
                Item::Number(number) => self.number(*number, is_packed)?,
                Item::Ordinal { .. } => self.rest = self.rest.get(2..).unwrap_or_default(),
                Item::Name { field, first, names } => self.name(names).and_then(|at| self.set(*field, first + at))?,
                Item::Fraction(digits) => self.fraction(if is_packed { (*digits).into() } else { usize::MAX })?,
                Item::PointAndFraction if self.eat(|c| c == '.') => self.fraction(usize::MAX)?,
                Item::PointAndFraction => {}
                Item::Offset(offset) => self.offset(offset.minutes)?,
                Item::ZoneAbbreviation { .. } | Item::ZoneName => self.zone()?,
                Item::Optional(items) => {
                    let mut attempt = self.clone();
                    if attempt.scan(items).is_some() {
                        *self = attempt;
                    }
                }
                Item::Exact => self.skips_blanks = false,
            }
        }
        Some(())
    }

    fn literal(&mut self, wanted: char, next: Option<&Item>) -> Option<()> {
        let is_separator = |c: char| c.is_ascii() && !c.is_ascii_alphanumeric();
        if self.language == Language::Postgres {
            let keeps_sign = matches!(next, Some(Item::Offset(_) | Item::ZoneAbbreviation { .. }));
            let takes_any = !self.skips_blanks || !is_separator(wanted);
            self.eat(|c| (takes_any || is_separator(c)) && !(keeps_sign && matches!(c, '+' | '-')));
        } else if wanted.is_whitespace() {
            self.rest = self.rest.trim_start();
        } else if !self.eat(|c| c == wanted) {
            // Writers leave out a fraction of zero, and its point with it.
            let lacks_fraction = matches!((wanted, next), ('.' | ',', Some(Item::Fraction(_))));
            return lacks_fraction.then(|| self.set(Nano, 0))?;
        }
        Some(())
    }

    fn number(&mut self, number: Number, is_packed: bool) -> Option<()> {
        const MOST_DIGITS: usize = 18;
        self.rest = self.rest.trim_start();
        let is_signed = matches!(number.field, Year | YearOfEra | IsoYear | EpochSecond);
        let is_negative = is_signed && self.eat(|c| c == '-');
        let is_limited = is_packed || self.language == Language::Strftime;
        let width = usize::from(number.width);
        let digits = self.digits(if is_limited { width } else { MOST_DIGITS })?;
        let is_whole = digits.len() == width || !is_packed || self.language == Language::Strftime;
        let mut value: i64 = digits.parse().ok().filter(|_| is_whole)?;
        if number.has_comma {
            self.eat(|c| c == ',').then_some(())?;
            value = value.checked_mul(1000)? + self.digits(3)?.parse::<i64>().ok()?;
        }
        if number.is_cut && digits.len() < 4 {
            self.is_year_cut = true;
            value += match (self.language, value) {
                (Language::Java | Language::SimpleJava, _) | (Language::Strftime, ..69) => 2000,
                (Language::Postgres, ..70 | 100..520) => 2000,
                (_, ..100) => 1900,
                _ => 1000,
            };
        }
        self.set(number.field, if is_negative { -value } else { value })
    }

    /// Consumes the longest of `names` that comes next, and returns its index. Except in PostgreSQL's patterns, a
    /// name's first three letters are enough.
    fn name(&mut self, names: &[String]) -> Option<i64> {
        let comes = |name: &str| self.rest.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name));
        let length = |name: &String| {
            let short = name.get(..3).filter(|_| self.language != Language::Postgres);
            [Some(name.trim_end()), short].into_iter().flatten().find(|name| comes(name)).map(str::len)
        };
        let (length, index) = names.iter().zip(0..).filter_map(|(name, index)| Some((length(name)?, index))).max()?;
        self.rest = &self.rest[length..];
        Some(index)
    }

    fn fraction(&mut self, most_digits: usize) -> Option<()> {
        if self.get(Nano) == Some(0) && !self.rest.starts_with(|c: char| c.is_ascii_digit()) {
            return Some(());
        }
        let digits = self.digits(most_digits)?;
        let digits = &digits[..digits.len().min(9)];
        let nanos = digits.parse::<i64>().ok()? * 10i64.pow(9 - digits.len() as u32);
        // PostgreSQL adds `MS` and `US` up.
        let nanos = nanos + self.take(Nano).unwrap_or(0);
        self.set(Nano, nanos)
    }

    fn offset(&mut self, minutes: Minutes) -> Option<()> {
        if self.eat(|c| matches!(c, 'Z' | 'z')) {
            return self.set(OffsetHour, 0);
        }
        self.is_west = self.eat(|c| matches!(c, '-' | '−'));
        (self.is_west || self.eat(|c| c == '+') || self.language == Language::Postgres).then_some(())?;
        let hours = self.digits(2)?.parse().ok()?;
        let has_minutes = self.rest.trim_start_matches(':').starts_with(|c: char| c.is_ascii_digit());
        if minutes != Minutes::Never && has_minutes {
            self.eat(|c| c == ':');
            let minutes = self.digits(2)?.parse().ok()?;
            self.set(OffsetMinute, minutes)?;
        }
        self.set(OffsetHour, hours)
    }

    fn zone(&mut self) -> Option<()> {
        let is_part = |c: char| c.is_ascii_alphanumeric() || "/_+-:".contains(c);
        let (name, rest) = self.rest.split_at(self.rest.find(|c| !is_part(c)).unwrap_or(self.rest.len()));
        self.rest = rest;
        self.zone = Some(zone::abbreviated(name).and_then(Zone::fixed).or_else(|| Zone::find(name))?);
        Some(())
    }

    /// Returns the one time that has all the fields that were read.
    fn resolve(mut self) -> Option<Moment> {
        let nanos = self.take(Nano).unwrap_or(0);
        if let Some(seconds) = self.get(EpochSecond) {
            return Some(Moment { seconds, nanos: nanos as u32, offset: Some(0), has_time: true });
        }
        let has_time = self.known >> Meridiem as u32 & ((1 << (Nano as u32 - Meridiem as u32)) - 1) != 0;
        let nanos = nanos.checked_add(self.nanos_of_day()?).filter(|_| nanos < SECOND_NANOS)?;
        let seconds = i64::from(self.date()?.to_epoch_days()) * DAY_SECONDS + nanos / SECOND_NANOS;
        let offset = match (self.get(OffsetHour), self.get(OffsetMinute).unwrap_or(0)) {
            (Some(hours @ ..24), minutes @ ..60) => Some((hours * 60 + minutes) * if self.is_west { -60 } else { 60 }),
            (Some(_), _) => return None,
            (None, _) => self.zone.map(|zone| seconds - zone.to_utc(seconds)),
        };
        let (nanos, offset) = ((nanos % SECOND_NANOS) as u32, offset.map(|offset| offset as i32));
        Some(Moment { seconds, nanos, offset, has_time })
    }

    /// Returns the time of day in nanoseconds, without the fraction of the second.
    fn nanos_of_day(&self) -> Option<i64> {
        let within = |field, least, most| match self.get(field) {
            Some(value) => (least..=most).contains(&value).then_some(Some(value)),
            None => Some(None),
        };
        let of_half = within(ClockHourOfHalf, 1, 12)?.map(|hour| hour % 12).or(within(HourOfHalf, 0, 11)?);
        let of_day = within(Hour, 0, 23)?.or(within(ClockHour, 1, 24)?.map(|hour| hour % 24));
        let hour = of_day.or(of_half.map(|hour| hour + 12 * self.get(Meridiem).unwrap_or(0))).unwrap_or(0);
        self.get(Meridiem).is_none_or(|half| of_day.is_none_or(|hour| hour / 12 == half)).then_some(())?;
        // A leap second counts as the first second of the next minute.
        let seconds = hour * 3600 + within(Minute, 0, 59)?.unwrap_or(0) * 60 + within(Second, 0, 60)?.unwrap_or(0);
        let seconds = within(SecondOfDay, 0, DAY_SECONDS - 1)?.unwrap_or(seconds);
        let nanos = within(MilliOfDay, 0, DAY_SECONDS * 1000 - 1)?.map(|millis| millis * 1_000_000);
        Some(within(NanoOfDay, 0, DAY_SECONDS * SECOND_NANOS - 1)?.or(nanos).unwrap_or(seconds * SECOND_NANOS))
    }

    /// Removes the fields that make up the year, and returns the year.
    fn year(&mut self) -> Option<i64> {
        let mut year = self.take(Year).or_else(|| self.take(YearOfEra));
        let last_digits = year.filter(|_| self.is_year_cut).map(|year| year % 100);
        if let Some(hundreds) = self.take(Hundreds).filter(|_| last_digits.or(year) == last_digits) {
            year = Some(hundreds * 100 + last_digits.unwrap_or(0));
        }
        if let Some(century) = self.take(Century).filter(|_| last_digits.or(year) == last_digits) {
            year = Some((century - 1).saturating_mul(100).saturating_add((last_digits.unwrap_or(1) + 99) % 100 + 1));
        }
        let is_before_christ = self.take(Era) == Some(0);
        year.map(|year| match year {
            _ if is_before_christ => 1 - year,
            ..0 if self.language == Language::Postgres => year + 1,
            _ => year,
        })
    }

    fn date(&mut self) -> Option<NaiveDate> {
        // `YYYY-MM-DD` beside `HH:mm` can only be Java's pattern, in which those letters were meant as a plain date.
        if self.get(UsWeek).is_none()
            && let Some(year) = self.take(UsYear)
        {
            self.set(YearOfEra, year)?;
        }
        if self.language == Language::Java
            && let (Some(_), None, Some(day)) = (self.get(Month), self.get(Day), self.get(DayOfYear))
        {
            self.take(DayOfYear);
            self.set(Day, day)?;
        }
        if self.language == Language::Postgres {
            self.take(Quarter);
            if self.get(IsoWeek).is_none() {
                WEEKDAYS.into_iter().for_each(|field| _ = self.take(field));
            }
        }
        let given_year = self.year();
        let year = given_year.or(self.get(IsoYear)).or(self.get(UsYear));
        let year = year.unwrap_or(if self.language == Language::Postgres { 0 } else { 1970 }).try_into().ok()?;
        let others = COUNTS_OF_DAYS.into_iter().chain(WEEKDAYS).chain([Month, Day, IsoYear, UsYear, Julian]);
        let others = others.filter_map(|field| Some((field, self.get(field)?))).chain(given_year.map(|y| (Year, y)));
        let fits = |date: &NaiveDate| others.clone().all(|(field, value)| field.of_date(*date) == Some(value));
        if let Some(day) = self.get(Julian) {
            return NaiveDate::from_epoch_days((day - JULIAN_1970).try_into().ok()?).filter(fits);
        }
        if self.get(Day).is_none() && COUNTS_OF_DAYS.iter().any(|field| self.get(*field).is_some()) {
            // A year of weeks may begin up to six days before the calendar's, and end as many after.
            let first = NaiveDate::from_ymd_opt(year - 1, 12, 26)?;
            let is_of_weeks = self.get(IsoYear).or(self.get(UsYear)).is_some();
            return first.iter_days().take(378).skip(if is_of_weeks { 0 } else { 6 }).find(fits);
        }
        let [month, day] = [Month, Day].map(|field| u32::try_from(self.get(field).unwrap_or(1)).ok());
        NaiveDate::from_ymd_opt(year, month?, day?).filter(fits)
    }
}
