//! Decoded Avro values, still in the structure of their schema.

use std::collections::BTreeMap;

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array};
use arrow::datatypes::{Fields, Float32Type, Float64Type, Int32Type, Int64Type};
use tailrace_common::names::{match_names, names_of};
use tailrace_common::text::postgres::binary::uuid_text;
use tailrace_common::{Error, Result};

use super::schema::{AvroType, Kind, Logical};
use super::validate::{read_bytes, read_long};
use crate::formats::message::json::*;

/// An array as the library has decoded it, with the Avro type that says what its values mean.
#[derive(Clone)]
pub struct Values<'a> {
    pub(super) array: ArrayRef,
    pub(super) ty: &'a AvroType,
}

impl<'a> Values<'a> {
    pub(super) fn new(array: ArrayRef, ty: &'a AvroType) -> Values<'a> {
        Values { array, ty }
    }

    pub fn rows(&self) -> usize {
        self.array.len()
    }

    pub fn is_null(&self, row: usize) -> bool {
        self.array.is_null(row) || matches!(self.ty.kind, Kind::Null)
    }

    /// Returns some of the rows, which must ascend.
    pub fn take(&self, rows: &[usize]) -> Result<Values<'a>> {
        if rows.len() == self.rows() {
            return Ok(self.clone());
        }
        let rows = UInt32Array::from_iter_values(rows.iter().map(|row| *row as u32));
        Ok(Values::new(arrow::compute::take(&self.array, &rows, None)?, self.ty))
    }

    /// Returns true if the values are records.
    pub fn is_record(&self) -> bool {
        matches!(self.ty.kind, Kind::Record(_))
    }

    fn record_fields(&self) -> &'a [(String, AvroType)] {
        if let Kind::Record(fields) = &self.ty.kind { fields } else { &[] }
    }

    fn field_at(&self, position: usize) -> Values<'a> {
        Values::new(self.array.as_struct().column(position).clone(), &self.record_fields()[position].1)
    }

    /// Returns the field of records with an exact name. Where a record is NULL, its fields hold arbitrary values.
    pub fn field(&self, name: &str) -> Option<Values<'a>> {
        self.record_fields().iter().position(|(known, _)| known == name).map(|position| self.field_at(position))
    }

    /// Returns the field of records that matches each column by name, or an error if that is ambiguous.
    pub fn match_fields(&self, columns: &Fields) -> Vec<Result<Option<Values<'a>>>> {
        let names = Vec::from_iter(self.record_fields().iter().map(|(name, _)| name));
        let positions = match_names(&names_of(columns), &names).into_iter();
        positions.map(|position| Ok(position?.map(|position| self.field_at(position)))).collect()
    }

    /// Returns a row's string or enum symbol.
    pub fn text(&self, row: usize) -> Option<&str> {
        match &self.ty.kind {
            _ if self.is_null(row) => None,
            Kind::String => Some(self.array.as_string::<i32>().value(row)),
            Kind::Enum(symbols) => Some(symbols.value(self.array.as_dictionary::<Int32Type>().key(row)?)),
            _ => None,
        }
    }

    /// Returns the number of bytes in a row's string or bytes, or of items in its array or map.
    pub fn length(&self, row: usize) -> Option<usize> {
        let length = match &self.ty.kind {
            Kind::String => self.array.as_string::<i32>().value_length(row),
            Kind::Bytes => self.array.as_binary::<i32>().value_length(row),
            Kind::Array(_) => self.array.as_list::<i32>().value_length(row),
            Kind::Map(_) => self.array.as_map().value_length(row),
            _ => return None,
        };
        Some(length as usize)
    }

    /// Appends a row's value as JSON.
    pub fn write_json(&self, row: usize, out: &mut Vec<u8>) -> Result<()> {
        write_value(&self.array, self.ty, row, out)
    }
}

fn write_value(array: &dyn Array, ty: &AvroType, row: usize, out: &mut Vec<u8>) -> Result<()> {
    let items = |offsets: &[i32]| offsets[row] as usize..offsets[row + 1] as usize;
    match &ty.kind {
        _ if array.is_null(row) => write_plain((), out),
        Kind::Null | Kind::TooDeep => write_plain((), out),
        Kind::Boolean => write_plain(array.as_boolean().value(row), out),
        Kind::Int => write_integer(array.as_primitive::<Int32Type>().value(row).into(), ty.logical, out),
        Kind::Long => write_integer(array.as_primitive::<Int64Type>().value(row), ty.logical, out),
        Kind::Float => write_float(array.as_primitive::<Float32Type>().value(row), out),
        Kind::Double => write_float(array.as_primitive::<Float64Type>().value(row), out),
        Kind::Bytes => write_bytes(array.as_binary::<i32>().value(row), ty.logical, out),
        Kind::Fixed(0) => write_hex(&[], out),
        Kind::Fixed(_) => write_bytes(array.as_fixed_size_binary().value(row), ty.logical, out),
        Kind::String => write_plain(array.as_string::<i32>().value(row), out),
        Kind::Enum(symbols) => {
            write_plain(array.as_dictionary::<Int32Type>().key(row).map(|key| symbols.value(key)), out)
        }
        Kind::Array(item_type) => {
            let lists = array.as_list::<i32>();
            write_enclosed(b"[]", items(lists.offsets()), out, |item, out| {
                write_value(lists.values(), item_type, item, out)
            })
        }
        Kind::Map(value_type) => {
            // Avro gives a map's entries no order, so equal maps get equal text only if they are sorted.
            let maps = array.as_map();
            let entries = items(maps.offsets()).map(|entry| (maps.keys().as_string::<i32>().value(entry), entry));
            write_object(BTreeMap::from_iter(entries), out, |entry, out| {
                write_value(maps.values(), value_type, entry, out)
            })
        }
        Kind::Record(fields) => {
            let members = fields.iter().zip(array.as_struct().columns()).map(|((name, ty), array)| (name, (ty, array)));
            write_object(members, out, |(ty, array), out| write_value(array, ty, row, out))
        }
        Kind::Union(branches) => {
            let unions = array.as_union();
            let branch = unions.type_id(row);
            write_value(unions.child(branch), &branches[branch as usize], unions.value_offset(row), out)
        }
    }
}

fn write_integer(value: i64, logical: Option<Logical>, out: &mut Vec<u8>) -> Result<()> {
    let nanos = |unit_nanos: i64| i128::from(value) * i128::from(unit_nanos);
    match logical {
        Some(Logical::Date) => write_date(value, out),
        Some(Logical::TimeOfDay { unit_nanos }) => write_time_of_day(nanos(unit_nanos), out),
        Some(Logical::Timestamp { unit_nanos, is_utc }) => write_timestamp(nanos(unit_nanos), is_utc, out),
        _ => write_plain(value, out),
    }
}

fn write_bytes(mut bytes: &[u8], logical: Option<Logical>, out: &mut Vec<u8>) -> Result<()> {
    match logical {
        Some(Logical::Decimal { scale }) => write_decimal(bytes, scale, out),
        Some(Logical::BigDecimal) => match (read_bytes(&mut bytes), read_long(&mut bytes)) {
            (Ok(unscaled), Ok(scale)) => write_decimal(unscaled, scale, out),
            _ => Err(Error::data("broken Avro: a big-decimal is cut short")),
        },
        Some(Logical::Uuid) if let Ok(bytes) = bytes.try_into() => write_plain(uuid_text(bytes), out),
        Some(Logical::Duration) if let (&[months, days, millis], _) = bytes.as_chunks() => {
            let [months, days, millis] = [months, days, millis].map(u32::from_le_bytes);
            write_plain(format!("{months} months {days} days {millis} milliseconds"), out)
        }
        _ => write_hex(bytes, out),
    }
}
