//! Writes values as plain text and as JSON.

use std::io::Write;

use arrow::array::{Array, AsArray};
use arrow::datatypes::*;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use chrono::{Datelike, NaiveDate};
use datafusion_common::ScalarValue;

use crate::types;
use crate::zone::Zone;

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
    let integer = |value: i64, out: &mut Vec<u8>| out.extend(itoa::Buffer::new().format(value).as_bytes());
    let zone = types::zone_of(array.data_type());
    match array.data_type() {
        DataType::Int8 => each!(Int8Type, |v, out| integer(v.into(), out)),
        DataType::Int16 => each!(Int16Type, |v, out| integer(v.into(), out)),
        DataType::Int32 => each!(Int32Type, |v, out| integer(v.into(), out)),
        DataType::Int64 => each!(Int64Type, |v, out| integer(v, out)),
        DataType::Float32 => each!(Float32Type, |v, out| float(v, out)),
        DataType::Float64 => each!(Float64Type, |v, out| float(v, out)),
        DataType::Date32 => each!(Date32Type, |v, out| date(v.into(), out)),
        DataType::Timestamp(TimeUnit::Microsecond, _) => each!(TimestampMicrosecondType, |v, out| {
            timestamp(v.div_euclid(1_000_000), v.rem_euclid(1_000_000) * 1000, zone, out)
        }),
        DataType::Timestamp(TimeUnit::Nanosecond, _) => each!(TimestampNanosecondType, |v, out| {
            timestamp(v.div_euclid(1_000_000_000), v.rem_euclid(1_000_000_000), zone, out)
        }),
        DataType::Interval(IntervalUnit::MonthDayNano) => {
            each!(IntervalMonthDayNanoType, |v, out| out.extend(super::interval::show(v).as_bytes()))
        }
        DataType::Utf8 => {
            let texts = array.as_string::<i32>();
            Box::new(move |row, out| out.extend(texts.value(row).as_bytes()))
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
        DataType::Timestamp(unit @ (TimeUnit::Microsecond | TimeUnit::Nanosecond), zone) if has_iso_times => {
            let (ticks, per_second) = match unit {
                TimeUnit::Microsecond => (array.as_primitive::<TimestampMicrosecondType>().values(), 1_000_000),
                _ => (array.as_primitive::<TimestampNanosecondType>().values(), 1_000_000_000),
            };
            Box::new(move |row, out| {
                out.push(b'"');
                timestamp(
                    ticks[row].div_euclid(per_second),
                    ticks[row].rem_euclid(per_second) * (1_000_000_000 / per_second),
                    None,
                    out,
                );
                if let Some(space) = out.iter_mut().rfind(|byte| **byte == b' ') {
                    *space = b'T';
                }
                out.extend(if zone.is_some() { &b"Z\""[..] } else { b"\"" });
            })
        }
        ty => {
            let plain = show(array);
            let bare = ty.is_numeric() || *ty == DataType::Boolean;
            Box::new(move |row, out| {
                let start = out.len();
                out.extend((!bare).then_some(b'"'));
                plain(row, out);
                if !bare
                    && out[start + 1..]
                        .iter()
                        .fold(true, |is_plain, byte| is_plain & !matches!(byte, ..b' ' | b'"' | b'\\'))
                {
                    out.push(b'"');
                } else if !bare || matches!(out.last(), Some(b'N' | b'y')) {
                    let text = out.split_off(start);
                    write_json_string(&text[usize::from(!bare)..], out);
                }
            })
        }
    };
    let nulls = array.logical_nulls();
    Box::new(move |row, out| match &nulls {
        Some(nulls) if nulls.is_null(row) => out.extend(b"null"),
        _ => value(row, out),
    })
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
        year @ 1000.. => out.extend(itoa::Buffer::new().format(year).as_bytes()),
        year => put(out, format_args!("{year:04}")),
    }
    two_digits(b'-', date.month().into(), out);
    two_digits(b'-', date.day().into(), out);
}

fn timestamp(utc_seconds: i64, nanos: i64, zone: Option<Zone>, out: &mut Vec<u8>) {
    let offset = zone.map(|zone| zone.offset_at(utc_seconds));
    let seconds = utc_seconds + offset.unwrap_or(0);
    date(seconds.div_euclid(86_400), out);
    let seconds = seconds.rem_euclid(86_400);
    two_digits(b' ', seconds / 3600, out);
    two_digits(b':', seconds / 60 % 60, out);
    two_digits(b':', seconds % 60, out);
    if nanos != 0 {
        out.push(b'.');
        out.extend(&itoa::Buffer::new().format(1_000_000_000 + nanos).as_bytes()[1..]);
        while out.pop_if(|digit| *digit == b'0').is_some() {}
    }
    if let Some(offset) = offset {
        two_digits(if offset < 0 { b'-' } else { b'+' }, offset.abs() / 3600, out);
        two_digits(b':', offset.abs() / 60 % 60, out);
        if offset % 60 != 0 {
            two_digits(b':', offset.abs() % 60, out);
        }
    }
}
