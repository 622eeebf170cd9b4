//! Writes a time or an interval in a pattern.

use arrow::datatypes::IntervalMonthDayNano;
use chrono::NaiveDate;

use super::{Item, Minutes, Number, Offset, Pattern};
use crate::calendar::{Field, LocalTime, SECOND_NANOS};
use crate::zone::Zone;
use crate::{Error, Result};

/// The value that is written in a pattern.
pub enum Subject {
    /// A local time, its date, and its zone if it has one.
    Time(LocalTime, NaiveDate, Option<Zone>),
    /// An interval.
    Interval(IntervalMonthDayNano),
}

impl Subject {
    fn get(&self, field: Field) -> Option<i64> {
        match self {
            Subject::Time(_, date, _) if field <= Field::Julian => field.of_date(*date),
            Subject::Time(time, ..) => time.get(field),
            Subject::Interval(interval) => field.of_interval(*interval),
        }
    }
}

impl Pattern {
    /// Appends the text of `subject`. Fails if it is an interval that lacks one of the pattern's fields.
    pub fn write(&self, subject: &Subject, out: &mut String) -> Result<()> {
        write_items(&self.items, subject, out).ok_or_else(|| {
            Error::data(format!("the pattern '{}' has a field that an INTERVAL lacks", self.text))
                .hint("an INTERVAL has years, months, days, hours, minutes and seconds, but no names, weeks or zone")
        })
    }
}

fn write_items(items: &[Item], subject: &Subject, out: &mut String) -> Option<()> {
    for item in items {
        match item {
            Item::Literal(character) => out.push(*character),
            Item::Number(number) => write_number(*number, subject.get(number.field)?, out),
            Item::Ordinal { is_upper } => {
                let ending = match out.as_bytes() {
                    [.., b'1', _] => "th",
                    [.., b'1'] => "st",
                    [.., b'2'] => "nd",
                    [.., b'3'] => "rd",
                    _ => "th",
                };
                write_cased(ending, *is_upper, out);
            }
            Item::Name { field, first, names } => {
                let is_named = matches!(subject, Subject::Time(..)) || *field == Field::Meridiem;
                let value = subject.get(*field).filter(|_| is_named)?;
                out.push_str(names.get(usize::try_from(value - first).ok()?)?);
            }
            Item::Fraction(digits) => write_fraction(subject.get(Field::Nano)?, *digits, out),
            Item::PointAndFraction => {
                let nanos = subject.get(Field::Nano)?;
                let is_enough = |digits: &u8| nanos % (SECOND_NANOS / 10i64.pow((*digits).into())) == 0;
                if let Some(digits) = [3, 6, 9].into_iter().find(is_enough).filter(|_| nanos != 0) {
                    out.push('.');
                    write_fraction(nanos, digits, out);
                }
            }
            Item::Offset(offset) => write_offset(*offset, subject.get(Field::Offset)?, out),
            Item::ZoneAbbreviation { .. } | Item::ZoneName => {
                let Subject::Time(time, _, zone) = subject else { return None };
                match (item, zone) {
                    (_, None) => {}
                    (Item::ZoneAbbreviation { is_upper }, Some(zone)) => {
                        write_cased(&zone.abbreviation_at(time.seconds - time.offset), *is_upper, out)
                    }
                    (_, Some(zone)) => out.push_str(&zone.name()),
                }
            }
            Item::Optional(items) => write_items(items, subject, out)?,
            Item::Exact => {}
        }
    }
    Some(())
}

fn write_cased(text: &str, is_upper: bool, out: &mut String) {
    out.push_str(&if is_upper { text.to_uppercase() } else { text.to_lowercase() });
}

fn write_number(number: Number, value: i64, out: &mut String) {
    let value = if number.is_cut { value % 10i64.pow(number.width.into()) } else { value };
    // The sign of an offset stands before its hours.
    out.extend((value < 0 && number.field != Field::OffsetMinute).then_some('-'));
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(value.unsigned_abs());
    let pad = number.pad.or(number.has_comma.then_some('0'));
    // In PostgreSQL the minus of an interval's days takes the place of a digit.
    let is_signed = value < 0 && matches!(number.field, Field::Day | Field::DayOfYear);
    out.extend((digits.len() + usize::from(is_signed)..number.width.into()).filter_map(|_| pad));
    out.push_str(digits);
    if number.has_comma {
        out.insert(out.len() - 3, ',');
    }
}

fn write_fraction(nanos: i64, digits: u8, out: &mut String) {
    write_number(Number::new(Field::Nano, digits), nanos / 10i64.pow(9 - u32::from(digits)), out);
}

fn write_offset(offset: Offset, seconds: i64, out: &mut String) {
    if offset.has_zulu && seconds == 0 {
        return out.push('Z');
    }
    let minutes = seconds.abs() / 60;
    out.push(if seconds < 0 { '-' } else { '+' });
    write_number(Number::new(Field::Hour, 2), minutes / 60, out);
    if offset.minutes == Minutes::Always || (offset.minutes == Minutes::IfAny && minutes % 60 != 0) {
        out.extend(offset.has_colon.then_some(':'));
        write_number(Number::new(Field::Minute, 2), minutes % 60, out);
    }
}
