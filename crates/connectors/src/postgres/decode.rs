//! Decodes the rows of a binary `COPY` into columns of the declared types.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::*;
use serde_json::value::RawValue;
use tailrace_common::text::postgres::binary::{
    BinaryArray as EncodedArray, CopyItem, Scalar, take_copy_header, take_copy_row, take_value,
};
use tailrace_common::text::{ColumnReader, Spelling, time};
use tailrace_common::{Error, Result, types};
use tailrace_plan::source::{Decoded, Notify, ScanRequest};

use super::select::{SelectedColumn, Transfer};
use crate::api::find_field;
use crate::formats::checked::{CheckedColumn, JsonColumn, without_bad_rows};
use crate::formats::infer::{Hints, misfit};
use crate::formats::infinity::{FINITE_DAYS, end_of_time};
use crate::formats::message::json::{members, write_enclosed, write_object, write_plain};

/// A value as the database has sent it, or `None` for NULL.
type Cell<'a> = Option<&'a [u8]>;

pub struct CopyDecoder(Vec<ColumnDecoder>);

struct ColumnDecoder {
    field: FieldRef,
    transfer: Transfer,
    json: JsonColumn,
    hints: Hints,
    notify: Notify,
}

fn malformed() -> Error {
    Error::io("read from PostgreSQL", "its binary COPY is malformed")
}

impl CopyDecoder {
    pub fn new<'a>(
        columns: impl Iterator<Item = &'a SelectedColumn>,
        hints: &Hints,
        request: &ScanRequest,
    ) -> CopyDecoder {
        let column = |column: &SelectedColumn| {
            let field = Arc::new(Field::new(&column.remote.name, column.declared.clone(), true));
            let json = JsonColumn::new(&field, hints, request);
            ColumnDecoder {
                field,
                transfer: column.transfer,
                json,
                hints: hints.clone(),
                notify: request.notify.clone(),
            }
        };
        CopyDecoder(columns.map(column).collect())
    }

    /// Decodes whole rows, which follow the header of the `COPY` if they are its first.
    pub fn decode(&self, mut bytes: &[u8], is_first: bool) -> Result<Decoded> {
        if is_first && !take_copy_header(&mut bytes)? {
            return Err(malformed());
        }
        let mut columns: Vec<Vec<Cell>> = vec![vec![]; self.0.len()];
        let mut row = vec![];
        let mut rows = 0;
        while !bytes.is_empty() {
            match take_copy_row(&mut bytes, &mut row) {
                CopyItem::Row if row.len() == columns.len() => rows += 1,
                CopyItem::End => break,
                _ => return Err(malformed()),
            }
            for (column, cell) in columns.iter_mut().zip(&row) {
                column.push(*cell);
            }
        }
        let decoded = self.0.iter().zip(&columns).map(|(decoder, cells)| Ok((&decoder.field, decoder.decode(cells)?)));
        without_bad_rows(decoded.collect::<Result<Vec<_>>>()?, rows)
    }
}

impl ColumnDecoder {
    fn decode(&self, cells: &[Cell]) -> Result<CheckedColumn> {
        match (self.transfer, self.field.data_type()) {
            (Transfer::Json, ty) => self.json.read(cells.len(), |row, out| {
                let json = str::from_utf8(cells[row].unwrap_or(b"null")).map_err(|_| malformed())?;
                self.write_finite(json.trim_ascii(), ty, out)
            }),
            (_, DataType::List(_)) => self.arrays(cells),
            (_, ty) => self.scalars(cells, ty),
        }
    }

    /// Decodes arrays, which must have as many dimensions as the declared type, or be empty.
    fn arrays(&self, cells: &[Cell]) -> Result<CheckedColumn> {
        let mut levels = vec![];
        let mut element_type = self.field.data_type();
        while let DataType::List(item) = element_type {
            levels.push((item, vec![]));
            element_type = item.data_type();
        }
        let mut errors = BTreeMap::new();
        let mut elements = vec![];
        let mut row_ends = vec![];
        for (row, cell) in cells.iter().enumerate() {
            let array = cell.map(|bytes| EncodedArray::decode(bytes).ok_or_else(malformed)).transpose()?;
            match array.filter(|array| !array.lengths.is_empty()) {
                Some(EncodedArray { lengths, elements: mut rest, .. }) if lengths.len() == levels.len() => {
                    let start = elements.len();
                    while !rest.is_empty() {
                        elements.push(take_value(&mut rest).ok_or_else(malformed)?);
                    }
                    if lengths.iter().try_fold(1usize, |count, length| count.checked_mul(*length))
                        != Some(elements.len() - start)
                    {
                        return Err(malformed());
                    }
                    let mut lists = 1;
                    for ((_, list_lengths), length) in levels.iter_mut().zip(lengths) {
                        list_lengths.extend(std::iter::repeat_n(length, lists));
                        lists *= length;
                    }
                }
                other => {
                    levels[0].1.push(0);
                    errors.extend(other.map(|array| (row, self.wrong_dimensions(array.lengths.len()))));
                }
            }
            row_ends.push(elements.len());
        }
        let CheckedColumn { mut values, errors: element_errors } = self.scalars(&elements, element_type)?;
        for (element, error) in element_errors {
            errors.entry(row_ends.partition_point(|end| *end <= element)).or_insert(error);
        }
        for (level, (item, lengths)) in levels.into_iter().enumerate().rev() {
            let nulls = (level == 0).then(|| cells.iter().map(Option::is_some).collect());
            values = Arc::new(ListArray::try_new(item.clone(), OffsetBuffer::from_lengths(lengths), values, nulls)?);
        }
        Ok(CheckedColumn { values, errors })
    }

    fn wrong_dimensions(&self, dimensions: usize) -> Error {
        let problem =
            format!("cannot read a {dimensions}-dimensional array as {}", types::name(self.field.data_type()));
        Error::data(problem).hint(format!("to take it, declare the column as: {} TEXT", self.field.name()))
    }

    fn scalars(&self, cells: &[Cell], ty: &DataType) -> Result<CheckedColumn> {
        let Transfer::Binary(oid) = self.transfer else { return self.texts(cells, ty) };
        let CheckedColumn { values, errors } = match ty {
            DataType::Binary => return Ok((Arc::new(BinaryArray::from_iter(cells)) as ArrayRef).into()),
            DataType::Boolean => {
                let values = cells
                    .iter()
                    .map(|cell| cell.map(|bytes| matches!(Scalar::decode(oid, bytes), Some(Scalar::Boolean(true)))));
                return Ok((Arc::new(BooleanArray::from_iter(values)) as ArrayRef).into());
            }
            DataType::Float32 => self.primitives::<Float32Type>(cells, oid, ty, |value| match value {
                Scalar::Float(value) => Some(value),
                _ => None,
            }),
            DataType::Float64 => self.primitives::<Float64Type>(cells, oid, ty, |value| match value {
                Scalar::Double(value) => Some(value),
                _ => None,
            }),
            DataType::Interval(_) => {
                self.primitives::<IntervalMonthDayNanoType>(cells, oid, ty, |value| value.to_interval())
            }
            DataType::Decimal128(precision, scale) => {
                let limit = 10u128.pow((*precision).into());
                let CheckedColumn { values, errors } =
                    self.primitives::<Decimal128Type>(cells, oid, ty, |value| match value {
                        Scalar::Numeric(value) => value.scaled(*scale).filter(|value| value.unsigned_abs() < limit),
                        _ => None,
                    });
                let values = Arc::new(values.as_primitive::<Decimal128Type>().clone().with_data_type(ty.clone()));
                CheckedColumn { values, errors }
            }
            _ => {
                let (low, high) = types::integer_range(ty).ok_or_else(|| Error::internal("a type has no decoder"))?;
                let ticks_per_micro = 1000 / types::tick_nanos(ty);
                self.primitives::<Int64Type>(cells, oid, ty, |value| match value {
                    Scalar::Integer(value) => (low..=high).contains(&value).then_some(value),
                    Scalar::Date(days) => Some(days.into()).filter(|days| FINITE_DAYS.contains(days)),
                    Scalar::Timestamp(micros, has_zone) if self.is_finite(micros, has_zone) => {
                        micros.checked_mul(ticks_per_micro)
                    }
                    Scalar::Infinite(is_future) => self.stand_in(ty, is_future),
                    _ => None,
                })
            }
        };
        Ok(CheckedColumn { values: types::recast(&values, ty)?, errors })
    }

    /// Decodes values of a fixed size. A value for which `convert` returns `None` is an error, unless it is a NaN.
    fn primitives<T: ArrowPrimitiveType>(
        &self,
        cells: &[Cell],
        oid: u32,
        ty: &DataType,
        convert: impl Fn(Scalar) -> Option<T::Native>,
    ) -> CheckedColumn {
        let mut errors = BTreeMap::new();
        let values = cells.iter().enumerate().map(|(row, cell)| {
            let value = Scalar::decode(oid, (*cell)?);
            value.and_then(&convert).or_else(|| {
                match value {
                    Some(Scalar::Numeric(value)) if value.is_nan() => self.warn("NaN", "null"),
                    _ => _ = errors.insert(row, self.misfit(value.and_then(Scalar::to_text).as_deref(), ty)),
                }
                None
            })
        });
        CheckedColumn { values: Arc::new(PrimitiveArray::<T>::from_iter(values)), errors }
    }

    fn texts(&self, cells: &[Cell], ty: &DataType) -> Result<CheckedColumn> {
        let mut column = ColumnReader::new(ty, Spelling::default(), cells.len());
        let mut errors = BTreeMap::new();
        for (row, cell) in cells.iter().enumerate() {
            match *cell {
                None => {}
                Some(text) if column.push(text).is_some() => continue,
                Some(b"NaN") if matches!(ty, DataType::Decimal128(..)) => self.warn("NaN", "null"),
                Some(text) => _ = errors.insert(row, self.misfit(str::from_utf8(text).ok(), ty)),
            }
            column.push_null();
        }
        Ok(CheckedColumn { values: column.finish()?, errors })
    }

    /// Returns true if a timestamp is in the years 1 to 9999, in UTC or on the session's clock.
    fn is_finite(&self, micros: i64, has_zone: bool) -> bool {
        let seconds = micros.div_euclid(1_000_000);
        let is_finite = |seconds: i64| FINITE_DAYS.contains(&seconds.div_euclid(86_400));
        is_finite(seconds) || (has_zone && is_finite(seconds + self.hints.zone.offset_at(seconds)))
    }

    /// Returns the days or the ticks that stand for `infinity` or `-infinity`, and warns of that.
    fn stand_in(&self, ty: &DataType, is_future: bool) -> Option<i64> {
        let text = end_of_time(ty, is_future)?;
        self.warn(if is_future { "infinity" } else { "-infinity" }, text);
        let time = time::parse(text.as_bytes(), time::DayOrder::Unknown)?;
        if *ty == DataType::Date32 { Some(time.days().into()) } else { time.ticks(types::tick_nanos(ty), None) }
    }

    /// Appends a value in JSON, with the infinite times and the decimal NaNs inside it replaced as in binary values.
    fn write_finite(&self, json: &str, ty: &DataType, out: &mut Vec<u8>) -> Result<()> {
        let has_special = json.contains("infinity\"") || json.contains("\"NaN\"");
        match (ty, json) {
            (DataType::Struct(fields), _) if has_special && json.starts_with('{') => {
                let members = members(json.as_bytes())?;
                write_object(members.iter().map(|(name, value)| (name, (name, value))), out, |(name, value), out| {
                    let ty = find_field(fields, name).map_or(&DataType::Null, |at| fields[at].data_type());
                    self.write_finite(value.get(), ty, out)
                })
            }
            (DataType::List(item), _) if has_special && json.starts_with('[') => {
                let items: Vec<&RawValue> =
                    serde_json::from_str(json).map_err(|error| Error::data(error.to_string()))?;
                write_enclosed(b"[]", items, out, |value, out| self.write_finite(value.get(), item.data_type(), out))
            }
            (DataType::Decimal128(..), "\"NaN\"") => {
                self.warn("NaN", "null");
                write_plain((), out)
            }
            (_, "\"infinity\"" | "\"-infinity\"") if let Some(text) = end_of_time(ty, !json.contains('-')) => {
                self.warn(json.trim_matches('"'), text);
                write_plain(text, out)
            }
            _ => {
                out.extend(json.as_bytes());
                Ok(())
            }
        }
    }

    fn warn(&self, stored: &str, read: &str) {
        (self.notify)(format!("column \"{}\" has {stored}, which is read as {read}", self.field.name()));
    }

    fn misfit(&self, text: Option<&str>, ty: &DataType) -> Error {
        let name = self.field.name();
        match text {
            Some(text) if ty.is_numeric() => misfit(text.as_bytes(), &Field::new(name, ty.clone(), true), &self.hints),
            _ => Error::data(format!("{} is out of the range of {}", text.unwrap_or("the value"), types::name(ty)))
                .hint(format!("to take it, declare the column as: {name} TEXT")),
        }
    }
}
