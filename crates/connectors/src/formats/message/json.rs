//! Takes JSON objects apart, and writes values as the JSON from which columns are read.

use std::borrow::Cow;

use arrow::datatypes::Fields;
use num_bigint::BigInt;
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use tailrace_common::names::{match_names, names_of};
use tailrace_common::text::write_json_string;
use tailrace_common::{Error, Result};

/// The members of a JSON object, in order, each with the JSON text of its value.
pub type Members<'a> = Vec<(Cow<'a, str>, &'a RawValue)>;

/// Splits a JSON object into its members.
pub fn members(json: &[u8]) -> Result<Members<'_>> {
    #[derive(serde::Deserialize)]
    struct Name<'a>(#[serde(borrow)] Cow<'a, str>);
    struct Object<'a>(Members<'a>);
    impl<'a> Visitor<'a> for Object<'a> {
        type Value = Self;

        fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
            formatter.write_str("an object")
        }

        fn visit_map<A: MapAccess<'a>>(mut self, mut entries: A) -> Result<Self, A::Error> {
            while let Some((Name(name), value)) = entries.next_entry()? {
                self.0.push((name, value));
            }
            Ok(self)
        }
    }
    impl<'a> Deserialize<'a> for Object<'a> {
        fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
            deserializer.deserialize_map(Object(vec![]))
        }
    }
    let object = serde_json::from_slice::<Object>(json);
    object.map(|object| object.0).map_err(|error| Error::data(format!("broken JSON: {error}")))
}

/// Returns the JSON of the last member with a name, unless that is null.
pub fn member<'a>(members: &Members<'a>, name: &str) -> Option<&'a str> {
    members.iter().rfind(|(known, _)| known == name).map(|(_, value)| value.get()).filter(|json| *json != "null")
}

/// Returns the position of each field's member.
pub fn match_members(fields: &Fields, members: &Members) -> Vec<Result<Option<usize>>> {
    if fields.iter().map(|field| field.name().as_str()).eq(members.iter().map(|(name, _)| &**name)) {
        return (0..fields.len()).map(|at| Ok(Some(at))).collect();
    }
    match_names(&names_of(fields), &Vec::from_iter(members.iter().map(|(name, _)| name)))
}

/// Appends items between brackets, separated by commas.
pub fn write_enclosed<T>(
    brackets: &[u8; 2],
    items: impl IntoIterator<Item = T>,
    out: &mut Vec<u8>,
    mut write: impl FnMut(T, &mut Vec<u8>) -> Result<()>,
) -> Result<()> {
    out.push(brackets[0]);
    for item in items {
        write(item, out)?;
        out.push(b',');
    }
    out.pop_if(|last| *last == b',');
    out.push(brackets[1]);
    Ok(())
}

/// Appends an object, with `write` appending the value of each member.
pub fn write_object<T>(
    members: impl IntoIterator<Item = (impl AsRef<str>, T)>,
    out: &mut Vec<u8>,
    mut write: impl FnMut(T, &mut Vec<u8>) -> Result<()>,
) -> Result<()> {
    write_enclosed(b"{}", members, out, |(name, value), out| {
        write_json_string(name.as_ref().as_bytes(), out);
        out.push(b':');
        write(value, out)
    })
}

/// Appends bytes as a string of `\x` and hex digits.
pub fn write_hex(bytes: &[u8], out: &mut Vec<u8>) -> Result<()> {
    let digits =
        bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]).map(|digit| b"0123456789abcdef"[usize::from(digit)]);
    out.extend(b"\"\\\\x".iter().copied().chain(digits).chain([b'"']));
    Ok(())
}

/// Appends a value that JSON has a type for.
pub fn write_plain(value: impl serde::Serialize, out: &mut Vec<u8>) -> Result<()> {
    serde_json::to_writer(out, &value).map_err(Error::internal)
}

/// Appends a float. JSON has no NaN or infinity, so those become strings.
pub fn write_float(value: impl serde::Serialize + Into<f64> + Copy, out: &mut Vec<u8>) -> Result<()> {
    match value.into() {
        wide if wide.is_finite() => write_plain(value, out),
        wide => write_plain(wide.to_string().replace("inf", "Infinity"), out),
    }
}

/// Appends a decimal, given its unscaled value as a big-endian two's complement.
pub fn write_decimal(unscaled: &[u8], scale: i64, out: &mut Vec<u8>) -> Result<()> {
    const MAX_DIGITS: usize = 1000;
    if unscaled.len() > MAX_DIGITS || scale.unsigned_abs() > MAX_DIGITS as u64 {
        return Err(Error::data(format!("a decimal has more than {MAX_DIGITS} digits")));
    }
    let number = BigInt::from_signed_bytes_be(unscaled) * BigInt::from(10).pow((-scale).max(0) as u32);
    let text = number.to_string();
    let places = scale.max(0) as usize;
    let (sign, digits) = text.split_at(usize::from(text.starts_with('-')));
    let digits = format!("{digits:0>0$}", places + 1);
    let (whole, fraction) = digits.split_at(digits.len() - places);
    out.extend([sign, whole, if places > 0 { "." } else { "" }, fraction].concat().bytes());
    Ok(())
}

/// Appends a date, given its days since 1970.
pub fn write_date(days: i64, out: &mut Vec<u8>) -> Result<()> {
    let date = i32::try_from(days).ok().and_then(chrono::NaiveDate::from_epoch_days);
    write_plain(date.ok_or_else(|| Error::data("a date is out of range"))?.to_string(), out)
}

/// Appends a time of day, given its nanoseconds since midnight. A database's times may be negative, or past 24:00.
pub fn write_time_of_day(nanos: i128, out: &mut Vec<u8>) -> Result<()> {
    let sign = if nanos < 0 { "-" } else { "" };
    let seconds = nanos.abs() / 1_000_000_000;
    let fraction = nanos.abs() % 1_000_000_000;
    let fraction = format!(".{fraction:09}");
    let fraction = fraction.trim_end_matches("000").trim_end_matches('.');
    write_plain(format!("{sign}{:02}:{:02}:{:02}{fraction}", seconds / 3600, seconds / 60 % 60, seconds % 60), out)
}

/// Appends a timestamp, given its nanoseconds since 1970. It is in UTC, or else has no zone.
pub fn write_timestamp(nanos: i128, is_utc: bool, out: &mut Vec<u8>) -> Result<()> {
    let seconds = i64::try_from(nanos.div_euclid(1_000_000_000)).ok();
    let time =
        seconds.and_then(|seconds| chrono::DateTime::from_timestamp(seconds, nanos.rem_euclid(1_000_000_000) as u32));
    let time = time.ok_or_else(|| Error::data("a time is out of range"))?.naive_utc();
    write_plain(format!("{time}{}", if is_utc { "Z" } else { "" }), out)
}
