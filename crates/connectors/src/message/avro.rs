//! Avro's binary encoding.

use std::collections::HashMap;

use apache_avro::reader::datum::GenericDatumReader;
use apache_avro::schema::{Name, ResolvedSchema};
use apache_avro::types::Value;
use apache_avro::writer::datum::GenericDatumWriter;
use apache_avro::{Decimal, Schema};
use arrow::array::{Array, AsArray, StructArray, temporal_conversions};
use arrow::datatypes::{DataType, Decimal128Type, DecimalType, Fields, Float32Type, Float64Type, TimeUnit};
use serde_json::json;
use tailrace_plan::{Error, Result};

use super::{Encoder, check_name, enclosed, float, hex, integer, object, put, registry, shown, time};

/// What the library may set aside for one value on the word of a length in a message.
const MOST_BYTES: usize = 64 << 20;

fn broken(cause: impl std::fmt::Display) -> Error {
    Error::data(format!("broken Avro: {cause}"))
}

pub struct Decoder {
    /// The schemas that it refers to, and then its own.
    schemas: Vec<Schema>,
    named: HashMap<Name, Schema>,
}

impl Decoder {
    pub fn new(schema: registry::Schema) -> Result<Decoder> {
        if schema.kind != "AVRO" {
            return Err(Error::data(format!("it is {}, and not Avro", schema.kind)));
        }
        apache_avro::util::max_allocation_bytes(MOST_BYTES);
        let others = schema.references.iter().map(|(_, text)| text);
        let (own, mut schemas) = Schema::parse_str_with_list(&schema.text, others).map_err(broken)?;
        schemas.push(own);
        let resolved = ResolvedSchema::new_with_schemata(schemas.iter().collect()).map_err(broken)?;
        let named = resolved.get_names().iter().map(|(name, schema)| (name.clone(), (*schema).clone())).collect();
        Ok(Decoder { schemas, named })
    }

    pub fn to_json(&self, mut message: &[u8], out: &mut Vec<u8>) -> Result<()> {
        let schema = &self.schemas[self.schemas.len() - 1];
        let reader = GenericDatumReader::builder(schema).writer_schemata(self.schemas.iter().collect());
        let value = reader.and_then(|reader| reader.build()?.read_value(&mut message)).map_err(broken)?;
        if message.is_empty() { self.write(&value, schema, out) } else { Err(broken("bytes are left over")) }
    }

    /// A decimal's scale is only in its schema.
    fn write(&self, value: &Value, schema: &Schema, out: &mut Vec<u8>) -> Result<()> {
        let (millis, micros) = (|own: &i64| i128::from(*own) * 1_000_000, |own: &i64| i128::from(*own) * 1000);
        let of_day = |micros: i64| temporal_conversions::time64us_to_time(micros).map(|time| time.to_string());
        match (value, schema) {
            (_, Schema::Ref { name }) => {
                self.write(value, self.named.get(name).ok_or_else(|| broken("a type is unknown"))?, out)
            }
            (Value::Union(index, value), Schema::Union(union))
                if let Some(own) = union.variants().get(*index as usize) =>
            {
                self.write(value, own, out)
            }
            (Value::Record(members), Schema::Record(record)) => {
                let members = members.iter().zip(&record.fields).map(|((name, value), field)| (name, (value, field)));
                object(members, out, |(value, field), out| self.write(value, &field.schema, out))
            }
            (Value::Array(items), Schema::Array(array)) => {
                enclosed(b"[]", items, out, |own, out| self.write(own, &array.items, out))
            }
            (Value::Map(members), Schema::Map(map)) => {
                object(std::collections::BTreeMap::from_iter(members), out, |own, out| self.write(own, &map.types, out))
            }
            (Value::Decimal(digits), Schema::Decimal(decimal)) => {
                let bytes = Vec::try_from(digits).map_err(broken)?;
                let sign = bytes.first().map_or(0, |first| i128::from(*first as i8) >> 7);
                let digits = bytes.iter().try_fold(sign, |all, byte| all.checked_mul(256)?.checked_add((*byte).into()));
                let (digits, scale) =
                    digits.zip(i8::try_from(decimal.scale).ok()).ok_or_else(|| broken("a decimal is too long"))?;
                put(Decimal128Type::format_decimal(digits, u8::MAX, scale), out)
            }
            (Value::Null, Schema::Null) => put((), out),
            (Value::Boolean(value), _) => put(value, out),
            (Value::Int(value), _) => put(value, out),
            (Value::Long(value), _) => put(value, out),
            (Value::Float(value), _) => float(*value, out),
            (Value::Double(value), _) => float(*value, out),
            (Value::Bytes(bytes) | Value::Fixed(_, bytes), _) => hex(bytes, out),
            (Value::String(text) | Value::Enum(_, text), _) => put(text, out),
            (Value::Uuid(value), _) => put(value.to_string(), out),
            (Value::BigDecimal(value), _) => put(value.to_string(), out),
            (Value::Date(days), _) if let Some(date) = chrono::NaiveDate::from_epoch_days(*days) => {
                put(date.to_string(), out)
            }
            (Value::TimeMillis(value), _) if let Some(time) = of_day(i64::from(*value) * 1000) => put(time, out),
            (Value::TimeMicros(value), _) if let Some(time) = of_day(*value) => put(time, out),
            (Value::TimestampMillis(value), _) => time(millis(value), true, out),
            (Value::TimestampMicros(value), _) => time(micros(value), true, out),
            (Value::TimestampNanos(value), _) => time((*value).into(), true, out),
            (Value::LocalTimestampMillis(value), _) => time(millis(value), false, out),
            (Value::LocalTimestampMicros(value), _) => time(micros(value), false, out),
            (Value::LocalTimestampNanos(value), _) => time((*value).into(), false, out),
            (Value::Duration(own), _) => {
                let [months, days, millis] = [own.months().into(), own.days().into(), u32::from(own.millis())];
                put(format!("{months} months {days} days {millis} milliseconds"), out)
            }
            // The library reads a value that is cut short as NULL.
            _ => Err(broken("a value is cut short, or out of range")),
        }
    }
}

/// The schema of a value that is not NULL. A record is called `name`.
fn schema(ty: &DataType, name: &str) -> Result<serde_json::Value> {
    let nullable = |ty, name: &str| Ok::<_, Error>(json!(["null", schema(ty, name)?]));
    Ok(match ty {
        DataType::Boolean => json!("boolean"),
        DataType::Int8 | DataType::Int16 | DataType::Int32 => json!("int"),
        DataType::Int64 => json!("long"),
        DataType::Float32 => json!("float"),
        DataType::Float64 => json!("double"),
        DataType::Binary => json!("bytes"),
        DataType::Date32 => json!({ "type": "int", "logicalType": "date" }),
        DataType::Decimal128(precision, scale) => {
            json!({ "type": "bytes", "logicalType": "decimal", "precision": precision, "scale": scale })
        }
        DataType::Timestamp(unit, zone) => {
            let unit = if *unit == TimeUnit::Nanosecond { "nanos" } else { "micros" };
            json!({ "type": "long", "logicalType": format!("{}timestamp-{unit}", if zone.is_some() { "" } else { "local-" }) })
        }
        DataType::List(item) => json!({ "type": "array", "items": nullable(item.data_type(), name)? }),
        DataType::Struct(fields) => {
            let field = |(index, field): (usize, &arrow::datatypes::FieldRef)| {
                check_name(field.name(), "Avro")?;
                let ty = json!(["null", schema(field.data_type(), &format!("{name}_{index}"))?]);
                Ok(json!({ "name": field.name(), "type": ty, "default": null }))
            };
            let fields = fields.iter().enumerate().map(field).collect::<Result<Vec<_>>>()?;
            json!({ "type": "record", "name": name, "fields": fields })
        }
        _ => json!("string"),
    })
}

fn nullable(array: &dyn Array, row: usize) -> Result<Value> {
    Ok(if array.is_null(row) {
        Value::Union(0, Value::Null.into())
    } else {
        Value::Union(1, value(array, row)?.into())
    })
}

fn value(array: &dyn Array, row: usize) -> Result<Value> {
    Ok(match array.data_type() {
        DataType::Boolean => Value::Boolean(array.as_boolean().value(row)),
        DataType::Int8 | DataType::Int16 | DataType::Int32 | DataType::Date32 => Value::Int(integer(array, row) as i32),
        DataType::Int64 | DataType::Timestamp(..) => Value::Long(integer(array, row)),
        DataType::Float32 => Value::Float(array.as_primitive::<Float32Type>().value(row)),
        DataType::Float64 => Value::Double(array.as_primitive::<Float64Type>().value(row)),
        DataType::Binary => Value::Bytes(array.as_binary::<i32>().value(row).into()),
        DataType::Decimal128(..) => {
            let digits = array.as_primitive::<Decimal128Type>().value(row);
            let spare_bytes = (digits.leading_zeros().max(digits.leading_ones()) as usize - 1) / 8;
            Value::Decimal(Decimal::new(&digits.to_be_bytes()[spare_bytes..]).map_err(Error::internal)?)
        }
        DataType::List(_) => {
            let items = array.as_list::<i32>().value(row);
            Value::Array((0..items.len()).map(|item| nullable(&items, item)).collect::<Result<_>>()?)
        }
        DataType::Struct(fields) => {
            let members = fields.iter().zip(array.as_struct().columns());
            Value::Record(
                members.map(|(own, column)| Ok((own.name().clone(), nullable(column, row)?))).collect::<Result<_>>()?,
            )
        }
        _ => Value::String(shown(array, row)),
    })
}

/// `register` takes a schema, and gives what its messages start with.
pub fn encoder(fields: &Fields, register: impl FnOnce(&str) -> Result<Vec<u8>>) -> Result<Encoder> {
    let text = schema(&DataType::Struct(fields.clone()), "record")?.to_string();
    let schema: std::sync::Arc<Schema> = Schema::parse_str(&text).map_err(Error::internal)?.into();
    let (start, fields) = (register(&text)?, fields.clone());
    Ok(Box::new(move |batch| {
        let rows = StructArray::try_new_with_length(fields.clone(), batch.columns().to_vec(), None, batch.num_rows())?;
        let (start, schema) = (start.clone(), schema.clone());
        Ok(Box::new(move |row, out| {
            out.extend(&start);
            let (writer, value) = (GenericDatumWriter::builder(&schema).validate(false).build(), value(&rows, row)?);
            writer.and_then(|writer| writer.write_value_ref(out, &value)).map(|_| true).map_err(Error::internal)
        }))
    }))
}
