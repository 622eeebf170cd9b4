//! PostgreSQL's values that Tailrace's types lack: infinite dates and times, and a NUMERIC that is NaN.

use arrow::datatypes::{DataType, Field, TimeUnit};
use serde_json::value::RawValue;
use tailrace_common::{Error, Result};
use tailrace_plan::source::Notify;

use crate::api::find_field;
use crate::formats::message::{enclosed, members, object};

/// The time, as JSON, that stands for `infinity` or `-infinity` in a column of a type. Other times compare with it alike.
pub fn end_of_time(ty: &DataType, is_future: bool) -> Option<&'static str> {
    let [past, future] = match ty {
        DataType::Date32 => [r#""0001-01-01""#, r#""9999-12-31""#],
        DataType::Timestamp(TimeUnit::Nanosecond, _) => [r#""1677-09-22 00:00:00Z""#, r#""2262-04-11 00:00:00Z""#],
        DataType::Timestamp(..) => [r#""0001-01-01 00:00:00Z""#, r#""9999-12-31 23:59:59.999999Z""#],
        _ => return None,
    };
    Some(if is_future { future } else { past })
}

/// Whether some JSON may have such a value.
pub fn may_be_in(json: &[u8]) -> bool {
    [&b"infinity\""[..], b"\"NaN\""].iter().any(|word| memchr::memmem::find(json, word).is_some())
}

/// Appends a field's JSON, with the nearest value that its type has in the place of each such value.
pub fn replace(json: &str, field: &Field, notify: &Notify, out: &mut Vec<u8>) -> Result<()> {
    let replacement = match (field.data_type(), json) {
        (DataType::Struct(fields), _) if json.starts_with('{') => {
            let members = members(json.as_bytes())?;
            let named = members.iter().map(|(name, value)| (name, (name, value)));
            return object(named, out, |(name, value), out| {
                match find_field(fields, name) {
                    Some(at) => replace(value.get(), &fields[at], notify, out)?,
                    None => out.extend(value.get().as_bytes()),
                }
                Ok(())
            });
        }
        (DataType::List(item), _) if json.starts_with('[') => {
            let items: Vec<&RawValue> = serde_json::from_str(json).map_err(Error::internal)?;
            let item = item.as_ref().clone().with_name(field.name());
            return enclosed(b"[]", items, out, |value, out| replace(value.get(), &item, notify, out));
        }
        (DataType::Decimal128(..), "\"NaN\"") => Some("null"),
        (ty, "\"infinity\"" | "\"-infinity\"") => end_of_time(ty, !json.contains('-')),
        _ => None,
    };
    if let Some(value) = replacement {
        let [was, is] = [json, value].map(|json| json.trim_matches('"'));
        notify(format!("column \"{}\" has {was}, which is read as {is}", field.name()));
    }
    out.extend(replacement.unwrap_or(json).as_bytes());
    Ok(())
}
