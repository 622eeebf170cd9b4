//! Writes values as plain text and as JSON.

use std::cell::RefCell;
use std::io::Write;
use std::ops::Range;

use arrow::array::{Array, AsArray, StringArray};
use arrow::datatypes::*;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use chrono::{Datelike, NaiveDate};
use datafusion_common::ScalarValue;

use crate::types;
use crate::zone::Zone;
use tailrace_kernels::gather::{SHORT_BYTES, append, value_range};

/// A function that appends the text of an array's value, given its row.
pub type Show<'a> = Box<dyn Fn(usize, &mut Vec<u8>) + 'a>;

/// Returns a function that writes the array's values as plain text. The caller deals with NULL rows.
pub fn show(array: &dyn Array) -> Show<'_> {
    macro_rules! each {
        ($type:ty, |$value:ident, $out:ident| $body:expr) => {{
            let values = array.as_primitive::<$type>().values();
            Box::new(move |row, $out: &mut Vec<u8>| {
                let $value = values[row];
                $body
            })
        }};
    }
    let zone = types::zone_of(array.data_type());
    match array.data_type() {
        DataType::Int8 => each!(Int8Type, |v, out| integer(v.into(), out)),
        DataType::Int16 => each!(Int16Type, |v, out| integer(v.into(), out)),
        DataType::Int32 => each!(Int32Type, |v, out| integer(v.into(), out)),
        DataType::Int64 => each!(Int64Type, |v, out| integer(v, out)),
        DataType::Float32 => each!(Float32Type, |v, out| float(v, out)),
        DataType::Float64 => each!(Float64Type, |v, out| float(v, out)),
        DataType::Decimal128(_, scale @ 0..) => {
            let scale = *scale as usize;
            each!(Decimal128Type, |v, out| decimal(v, scale, out))
        }
        DataType::Boolean => {
            let truths = array.as_boolean();
            Box::new(move |row, out| out.extend(if truths.value(row) { &b"true"[..] } else { b"false" }))
        }
        DataType::Date32 => each!(Date32Type, |v, out| date(v.into(), out)),
        DataType::Timestamp(TimeUnit::Microsecond, _) => {
            let clock = Timestamps::new(zone, b' ');
            each!(TimestampMicrosecondType, |v, out| clock.write::<1_000_000>(v, out))
        }
        DataType::Timestamp(TimeUnit::Nanosecond, _) => {
            let clock = Timestamps::new(zone, b' ');
            each!(TimestampNanosecondType, |v, out| clock.write::<1_000_000_000>(v, out))
        }
        DataType::Interval(IntervalUnit::MonthDayNano) => {
            each!(IntervalMonthDayNanoType, |v, out| out.extend(super::interval::show(v).as_bytes()))
        }
        DataType::Utf8 => {
            let texts = array.as_string::<i32>();
            Box::new(move |row, out| append(out, texts.value_data(), value_range(texts.value_offsets(), row)))
        }
        DataType::Binary => Box::new(move |row, out| {
            out.extend(b"\\x");
            array.as_binary::<i32>().value(row).iter().for_each(|byte| put(out, format_args!("{byte:02x}")));
        }),
        DataType::List(_) | DataType::Struct(_) | DataType::Map(..) => show_json(array),
        _ => match ArrayFormatter::try_new(array, &FormatOptions::new()) {
            Ok(formatter) => Box::new(move |row, out| put(out, format_args!("{}", formatter.value(row)))),
            Err(error) => Box::new(move |_, out| put(out, format_args!("<{error}>"))),
        },
    }
}

/// Returns a function that writes the array's values as JSON. Floats that JSON lacks become `"NaN"` and `"Infinity"`.
pub fn show_json(array: &dyn Array) -> Show<'_> {
    show_json_with(array, false)
}

/// Is like [`show_json`]. With `has_iso_times`, a timestamp has a `T` before its time, and an instant is in UTC and
/// ends in `Z`.
pub fn show_json_with(array: &dyn Array, has_iso_times: bool) -> Show<'_> {
    let show_json = |array| show_json_with(array, has_iso_times);
    let value: Show = match array.data_type() {
        DataType::List(_) => {
            let lists = array.as_list::<i32>();
            let element = show_json(lists.values().as_ref());
            Box::new(move |row, out| {
                let elements = lists.offsets()[row] as usize..lists.offsets()[row + 1] as usize;
                enclosed(b"[]", elements, out, |index, out| element(index, out));
            })
        }
        DataType::Struct(fields) => {
            let values: Vec<Show> =
                array.as_struct().columns().iter().map(|column| show_json(column.as_ref())).collect();
            Box::new(move |row, out| {
                enclosed(b"{}", 0..values.len(), out, |index, out| {
                    write_json_string(fields[index].name().as_bytes(), out);
                    out.push(b':');
                    values[index](row, out);
                });
            })
        }
        DataType::Map(..) => {
            let maps = array.as_map();
            let key = show(maps.keys());
            let value = show_json(maps.values().as_ref());
            Box::new(move |row, out| {
                let entries = maps.offsets()[row] as usize..maps.offsets()[row + 1] as usize;
                enclosed(b"{}", entries, out, |index, out| {
                    let mut text = vec![];
                    key(index, &mut text);
                    write_json_string(&text, out);
                    out.push(b':');
                    value(index, out);
                });
            })
        }
        DataType::Timestamp(unit @ (TimeUnit::Microsecond | TimeUnit::Nanosecond), zone) => {
            let ticks = match unit {
                TimeUnit::Microsecond => array.as_primitive::<TimestampMicrosecondType>().values(),
                _ => array.as_primitive::<TimestampNanosecondType>().values(),
            };
            let clock = match has_iso_times {
                true => Timestamps::new(None, b'T'),
                false => Timestamps::new(types::zone_of(array.data_type()), b' '),
            };
            let closing = Snippet::new(if has_iso_times && zone.is_some() { b"Z\"" } else { b"\"" });
            Box::new(move |row, out| {
                out.push(b'"');
                match unit {
                    TimeUnit::Microsecond => clock.write::<1_000_000>(ticks[row], out),
                    _ => clock.write::<1_000_000_000>(ticks[row], out),
                }
                closing.append_to(out);
            })
        }
        DataType::Utf8 if needs_no_escapes(array.as_string()) => {
            let texts = array.as_string::<i32>();
            Box::new(move |row, out| {
                out.push(b'"');
                append(out, texts.value_data(), value_range(texts.value_offsets(), row));
                out.push(b'"');
            })
        }
        ty if ty.is_integer() || matches!(ty, DataType::Decimal128(..) | DataType::Boolean) => show(array),
        ty => {
            let plain = show(array);
            let bare = ty.is_numeric();
            Box::new(move |row, out| {
                let start = out.len();
                out.extend((!bare).then_some(b'"'));
                plain(row, out);
                if !bare && is_plain_json(&out[start + 1..]) {
                    out.push(b'"');
                } else if !bare || matches!(out.last(), Some(b'N' | b'y')) {
                    let text = out.split_off(start);
                    write_json_string(&text[usize::from(!bare)..], out);
                }
            })
        }
    };
    let Some(nulls) = array.logical_nulls().filter(|nulls| nulls.null_count() > 0) else { return value };
    Box::new(move |row, out| if nulls.is_null(row) { out.extend(b"null") } else { value(row, out) })
}

fn is_plain_json(text: &[u8]) -> bool {
    text.iter().fold(true, |is_plain, byte| is_plain & !matches!(byte, ..b' ' | b'"' | b'\\'))
}

/// Returns true if no value of a column has a character that JSON escapes. One pass over all is faster than one over
/// each.
fn needs_no_escapes(texts: &StringArray) -> bool {
    let offsets = texts.value_offsets();
    is_plain_json(&texts.value_data()[offsets[0] as usize..offsets[texts.len()] as usize])
}

/// A text that is appended many times. A short one is copied without a call.
pub struct Snippet {
    padded: Vec<u8>,
    len: usize,
}

impl Snippet {
    /// Copies a text.
    pub fn new(text: &[u8]) -> Snippet {
        Snippet { padded: [text, &[0; SHORT_BYTES]].concat(), len: text.len() }
    }

    /// Appends the text.
    #[inline]
    pub fn append_to(&self, out: &mut Vec<u8>) {
        append(out, &self.padded, 0..self.len);
    }
}

/// Writes text as a JSON string.
pub fn write_json_string(text: &[u8], out: &mut Vec<u8>) {
    serde_json::to_writer(out, &String::from_utf8_lossy(text)).expect("writing to memory cannot fail");
}

/// Returns a constant as plain text.
pub fn of_scalar(value: &ScalarValue) -> String {
    let mut out = vec![];
    if let Ok(array) = value.to_array() {
        show(&array)(0, &mut out);
    }
    String::from_utf8_lossy(&out).into_owned()
}

/// Writes some items between brackets, with commas between them.
fn enclosed(brackets: &[u8; 2], items: std::ops::Range<usize>, out: &mut Vec<u8>, item: impl Fn(usize, &mut Vec<u8>)) {
    out.push(brackets[0]);
    for index in items.clone() {
        if index > items.start {
            out.push(b',');
        }
        item(index, out);
    }
    out.push(brackets[1]);
}

fn put(out: &mut Vec<u8>, text: std::fmt::Arguments) {
    out.write_fmt(text).expect("writing to memory cannot fail");
}

fn float<T: ryu::Float>(value: T, out: &mut Vec<u8>) {
    let mut buffer = ryu::Buffer::new();
    out.extend(match buffer.format(value) {
        "inf" => &b"Infinity"[..],
        "-inf" => b"-Infinity",
        text => text.as_bytes(),
    });
}

fn two_digits(before: u8, value: i64, out: &mut Vec<u8>) {
    out.extend([before, b'0' + (value / 10) as u8, b'0' + (value % 10) as u8]);
}

fn date(days: i64, out: &mut Vec<u8>) {
    // The calendar repeats every 400 years, which lets any date be shown.
    const ERA_DAYS: i64 = 146_097;
    let date = NaiveDate::from_epoch_days(days.rem_euclid(ERA_DAYS) as i32).unwrap_or_default();
    match i64::from(date.year()) + days.div_euclid(ERA_DAYS) * 400 {
        year @ 1000.. => integer(year, out),
        year => put(out, format_args!("{year:04}")),
    }
    two_digits(b'-', date.month().into(), out);
    two_digits(b'-', date.day().into(), out);
}

/// Returns the eight digits of a number below 100,000,000, with the first in the lowest byte. Each step splits all the
/// groups of digits in a word at once.
#[inline]
fn eight_digits(value: u64) -> u64 {
    let halves = (value / 10_000) | ((value % 10_000) << 32);
    let hundreds = ((halves * 10_486) >> 20) & 0x0000_007f_0000_007f;
    let pairs = hundreds | ((halves - 100 * hundreds) << 16);
    let tens = ((pairs * 103) >> 10) & 0x000f_000f_000f_000f;
    tens | ((pairs - 10 * tens) << 8)
}

/// Appends the first `count` of some [`eight_digits`].
#[inline]
fn append_digits(digits: u64, count: usize, out: &mut Vec<u8>) {
    let end = out.len() + count;
    out.extend_from_slice(&(digits | u64::from_ne_bytes([b'0'; 8])).to_le_bytes());
    out.truncate(end);
}

/// Writes a number with leading zeros up to `width` digits, which is at least 1.
#[inline(always)]
fn unsigned(value: u64, width: usize, out: &mut Vec<u8>) {
    const EIGHT_DIGITS: u64 = 100_000_000;
    fn long(value: u64, width: usize, out: &mut Vec<u8>) {
        unsigned(value / EIGHT_DIGITS, width.saturating_sub(8).max(1), out);
        append_digits(eight_digits(value % EIGHT_DIGITS), 8, out);
    }
    if value >= EIGHT_DIGITS || width > 8 {
        return long(value, width, out);
    }
    let digits = eight_digits(value);
    let skipped = (digits.trailing_zeros() as usize / 8).min(8 - width);
    append_digits(digits >> (8 * skipped), 8 - skipped, out);
}

#[inline]
fn integer(value: i64, out: &mut Vec<u8>) {
    if value < 0 {
        out.push(b'-');
    }
    unsigned(value.unsigned_abs(), 1, out);
}

fn decimal(value: i128, scale: usize, out: &mut Vec<u8>) {
    if value < 0 {
        out.push(b'-');
    }
    match u64::try_from(value.unsigned_abs()) {
        Ok(value) if scale == 0 => unsigned(value, 1, out),
        // One conversion gives the digits on both sides of the point.
        Ok(value @ ..100_000_000) if scale < 8 => {
            let digits = eight_digits(value);
            let skipped = (digits.trailing_zeros() as usize / 8).min(7 - scale);
            append_digits(digits >> (8 * skipped), 8 - scale - skipped, out);
            out.push(b'.');
            append_digits(digits >> (8 * (8 - scale)), scale, out);
        }
        Ok(value) if let Some(unit) = 10u64.checked_pow(scale as u32) => {
            unsigned(value / unit, 1, out);
            out.push(b'.');
            unsigned(value % unit, scale, out);
        }
        _ => {
            put(out, format_args!("{:0width$}", value.unsigned_abs(), width = scale + 1));
            if scale > 0 {
                out.insert(out.len() - scale, b'.');
            }
        }
    }
}

/// Writes timestamps. It keeps the text of the latest second, which the next row usually shares.
struct Timestamps {
    zone: Option<Zone>,
    /// The byte between the date and the time.
    separator: u8,
    latest: RefCell<Second>,
}

/// The text of a second: the date and the time, then the zone's offset, and then padding.
#[derive(Default)]
struct Second {
    utc_seconds: Option<i64>,
    text: Vec<u8>,
    offset: Range<usize>,
}

impl Timestamps {
    fn new(zone: Option<Zone>, separator: u8) -> Timestamps {
        Timestamps { zone, separator, latest: RefCell::default() }
    }

    #[inline]
    fn write<const PER_SECOND: i64>(&self, ticks: i64, out: &mut Vec<u8>) {
        let second = &mut *self.latest.borrow_mut();
        if second.utc_seconds != Some(ticks.div_euclid(PER_SECOND)) {
            self.describe(ticks.div_euclid(PER_SECOND), second);
        }
        append(out, &second.text, 0..second.offset.start);
        let nanos = (ticks.rem_euclid(PER_SECOND) * (1_000_000_000 / PER_SECOND)) as u64;
        if nanos != 0 {
            let digits = eight_digits(nanos / 10);
            out.push(b'.');
            if nanos.is_multiple_of(10) {
                append_digits(digits, 8 - digits.leading_zeros() as usize / 8, out);
            } else {
                append_digits(digits, 8, out);
                out.push(b'0' + (nanos % 10) as u8);
            }
        }
        if self.zone.is_some() {
            append(out, &second.text, second.offset.clone());
        }
    }

    fn describe(&self, utc_seconds: i64, second: &mut Second) {
        let out = &mut second.text;
        let offset = self.zone.map(|zone| zone.offset_at(utc_seconds));
        let seconds = utc_seconds + offset.unwrap_or(0);
        out.clear();
        date(seconds.div_euclid(86_400), out);
        let seconds = seconds.rem_euclid(86_400);
        two_digits(self.separator, seconds / 3600, out);
        two_digits(b':', seconds / 60 % 60, out);
        two_digits(b':', seconds % 60, out);
        let start = out.len();
        if let Some(offset) = offset {
            two_digits(if offset < 0 { b'-' } else { b'+' }, offset.abs() / 3600, out);
            two_digits(b':', offset.abs() / 60 % 60, out);
            if offset % 60 != 0 {
                two_digits(b':', offset.abs() % 60, out);
            }
        }
        second.offset = start..out.len();
        second.utc_seconds = Some(utc_seconds);
        out.extend([0; SHORT_BYTES]);
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::{Decimal128Array, Int64Array, TimestampNanosecondArray};
    use rand::prelude::*;

    use super::*;

    fn texts(array: &dyn Array) -> Vec<String> {
        let show = show(array);
        let text = |row| {
            let mut out = vec![];
            show(row, &mut out);
            String::from_utf8(out).unwrap()
        };
        (0..array.len()).map(text).collect()
    }

    /// The standard library, Arrow and chrono are the plain twins.
    #[test]
    fn numbers_and_times_are_written_as_the_libraries_write_them() {
        let mut random = StdRng::seed_from_u64(5);
        let mut number =
            || (random.random::<i64>() >> random.random_range(0..64)) / 10i64.pow(random.random_range(0..4));
        let numbers = Vec::from_iter((0..20_000).map(|_| number()).chain([0, i64::MIN, i64::MAX, 100_000_000]));
        assert_eq!(texts(&Int64Array::from(numbers.clone())), Vec::from_iter(numbers.iter().map(i64::to_string)));
        for (scale, factor) in [(0, 1), (2, 1), (9, 1), (19, 3), (20, 1), (0, 1 << 50), (4, 1 << 50), (38, 1)] {
            let decimals = Decimal128Array::from_iter_values(numbers.iter().map(|number| i128::from(*number) * factor));
            let decimals = decimals.with_precision_and_scale(38, scale).unwrap();
            assert_eq!(texts(&decimals), Vec::from_iter((0..decimals.len()).map(|row| decimals.value_as_string(row))));
        }
        let nanos = Vec::from_iter(numbers.iter().flat_map(|number| [*number, number / 1000 * 1000, number / 10 * 10]));
        let plain = |nanos: &i64| {
            let text = chrono::DateTime::from_timestamp_nanos(*nanos).format("%F %T%.9f").to_string();
            text.trim_end_matches('0').trim_end_matches('.').to_owned()
        };
        assert_eq!(texts(&TimestampNanosecondArray::from(nanos.clone())), Vec::from_iter(nanos.iter().map(plain)));
    }
}
