//! Avro's binary encoding.

use std::collections::HashMap;
use std::sync::Arc;

use apache_avro::reader::datum::GenericDatumReader;
use apache_avro::schema::{Name, ResolvedSchema};
use apache_avro::types::Value;
use apache_avro::writer::datum::GenericDatumWriter;
use apache_avro::{AvroResult, Decimal, Schema, validator};
use arrow::array::{Array, AsArray, StructArray};
use arrow::datatypes::{DataType, Decimal128Type, Fields, Float32Type, Float64Type, TimeUnit};
use serde_json::json;
use tailrace_common::{Error, Result};

use super::connect::Encoding;
use super::{
    Encoder, check_name, date, decimal, enclosed, float, hex, integer, object, put, registry, shown, time, time_of_day,
};

/// What the library may set aside for one value on the word of a length in a message.
const MOST_BYTES: usize = 64 << 20;

fn broken(cause: impl std::fmt::Display) -> Error {
    Error::data(format!("broken Avro: {cause}"))
}

/// Takes every name. Java's library does so in the schemas that it reads from a registry, and Debezium makes
/// namespaces of a topic's name, dashes and all.
struct AnyName;

impl validator::SchemaNameValidator for AnyName {
    /// Gives where the name starts, after its namespace.
    fn validate(&self, name: &str) -> AvroResult<usize> {
        Ok(name.rfind('.').map_or(0, |dot| dot + 1))
    }
}

impl validator::SchemaNamespaceValidator for AnyName {
    fn validate(&self, _: &str) -> AvroResult<()> {
        Ok(())
    }
}

impl validator::EnumSymbolNameValidator for AnyName {
    fn validate(&self, _: &str) -> AvroResult<()> {
        Ok(())
    }
}

impl validator::RecordFieldNameValidator for AnyName {
    fn validate(&self, _: &str) -> AvroResult<()> {
        Ok(())
    }
}

/// Sets the library up. It keeps the settings that it has at its first use.
fn configure() {
    apache_avro::util::max_allocation_bytes(MOST_BYTES);
    let _ = validator::set_schema_name_validator(Box::new(AnyName));
    let _ = validator::set_schema_namespace_validator(Box::new(AnyName));
    let _ = validator::set_enum_symbol_name_validator(Box::new(AnyName));
    let _ = validator::set_record_field_name_validator(Box::new(AnyName));
}

/// Takes out of a schema what has no part in decoding, and what the library checks more strictly than Java's does.
fn simplify(schema: &mut serde_json::Value) {
    match schema {
        serde_json::Value::Array(schemas) => schemas.iter_mut().for_each(simplify),
        serde_json::Value::Object(members) => {
            let is_text = members.get("type").is_some_and(|ty| ty == "string");
            members.retain(|name, value| match name.as_str() {
                "default" | "aliases" | "doc" | "order" => false,
                "logicalType" => !is_text,
                _ => !value.is_null(),
            });
            if let Some(ty) = members.get_mut("type").filter(|ty| *ty == "error") {
                *ty = "record".into();
            }
            let is_schema = |name: &str| ["type", "fields", "items", "values"].contains(&name);
            members.iter_mut().filter(|(name, _)| is_schema(name)).for_each(|(_, inner)| simplify(inner));
        }
        _ => {}
    }
}

pub struct Decoder {
    /// The schemas that it refers to, and then its own.
    schemas: Vec<Schema>,
    named: HashMap<Name, Schema>,
    pub encoding: Arc<Encoding>,
}

impl registry::Decoder for Decoder {
    const KIND: &str = "AVRO";

    fn new(schema: registry::Schema) -> Result<Decoder> {
        configure();
        let (mut texts, mut records, mut encoding) = (vec![], HashMap::new(), Encoding::Unknown);
        for text in schema.references.iter().map(|(_, text)| text).chain([&schema.text]) {
            let mut json = serde_json::from_str(text).map_err(broken)?;
            simplify(&mut json);
            encoding = Encoding::of_avro(&json, &mut records);
            texts.push(json.to_string());
        }
        let (main, mut schemas) =
            Schema::parse_str_with_list(&texts.pop().unwrap_or_default(), texts).map_err(broken)?;
        schemas.push(main);
        let resolved = ResolvedSchema::new_with_schemata(schemas.iter().collect()).map_err(broken)?;
        let named = resolved.get_names().iter().map(|(name, schema)| (name.clone(), (*schema).clone())).collect();
        Ok(Decoder { schemas, named, encoding: encoding.into() })
    }
}

impl Decoder {
    pub fn to_json(&self, mut message: &[u8], out: &mut Vec<u8>) -> Result<()> {
        let schema = &self.schemas[self.schemas.len() - 1];
        let reader = GenericDatumReader::builder(schema).writer_schemata(self.schemas.iter().collect());
        let value = reader.and_then(|reader| reader.build()?.read_value(&mut message)).map_err(broken)?;
        if message.is_empty() { self.write(&value, schema, out) } else { Err(broken("bytes are left over")) }
    }

    /// A decimal's scale is only in its schema.
    fn write(&self, value: &Value, schema: &Schema, out: &mut Vec<u8>) -> Result<()> {
        let (millis, micros) = (|own: &i64| i128::from(*own) * 1_000_000, |own: &i64| i128::from(*own) * 1000);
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
            (Value::Decimal(digits), Schema::Decimal(schema)) => {
                decimal(&Vec::try_from(digits).map_err(broken)?, schema.scale as i64, out)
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
            (Value::Date(days), _) => date((*days).into(), out),
            (Value::TimeMillis(value), _) => time_of_day(millis(&(*value).into()), out),
            (Value::TimeMicros(value), _) => time_of_day(micros(value), out),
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
            _ => Err(broken("a value is cut short")),
        }
    }
}

/// The schema of a value that is not NULL. A record is called `name`. `milliseconds` has the paths, from the value
/// down, of the times that are declared in that unit.
fn schema(ty: &DataType, name: &str, milliseconds: &[&[String]]) -> Result<serde_json::Value> {
    let nullable = |ty, name: &str| Ok::<_, Error>(json!(["null", schema(ty, name, milliseconds)?]));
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
            let finer = if *unit == TimeUnit::Nanosecond { "nanos" } else { "micros" };
            let unit = if milliseconds.is_empty() { finer } else { "millis" };
            json!({ "type": "long", "logicalType": format!("{}timestamp-{unit}", if zone.is_some() { "" } else { "local-" }) })
        }
        DataType::List(item) => json!({ "type": "array", "items": nullable(item.data_type(), name)? }),
        DataType::Struct(fields) => {
            let field = |(index, field): (usize, &arrow::datatypes::FieldRef)| {
                check_name(field.name(), "Avro")?;
                let within = milliseconds.iter().filter_map(|path| path.strip_prefix(&[field.name().clone()]));
                let ty =
                    json!(["null", schema(field.data_type(), &format!("{name}_{index}"), &Vec::from_iter(within))?]);
                Ok(json!({ "name": field.name(), "type": ty, "default": null }))
            };
            let fields = fields.iter().enumerate().map(field).collect::<Result<Vec<_>>>()?;
            json!({ "type": "record", "name": name, "fields": fields })
        }
        _ => json!("string"),
    })
}

/// `schema` is the union of NULL and the value's own.
fn nullable(array: &dyn Array, row: usize, schema: &Schema) -> Result<Value> {
    Ok(match schema {
        Schema::Union(union) if array.is_valid(row) => Value::Union(1, value(array, row, &union.variants()[1])?.into()),
        _ => Value::Union(0, Value::Null.into()),
    })
}

fn value(array: &dyn Array, row: usize, schema: &Schema) -> Result<Value> {
    Ok(match array.data_type() {
        _ if matches!(schema, Schema::TimestampMillis | Schema::LocalTimestampMillis) => {
            Value::Long(integer(array, row).div_euclid(1000))
        }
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
        DataType::List(_) if let Schema::Array(list) = schema => {
            let items = array.as_list::<i32>().value(row);
            Value::Array((0..items.len()).map(|item| nullable(&items, item, &list.items)).collect::<Result<_>>()?)
        }
        DataType::Struct(_) if let Schema::Record(record) = schema => {
            let members = record.fields.iter().zip(array.as_struct().columns());
            let members =
                members.map(|(field, column)| Ok((field.name.clone(), nullable(column, row, &field.schema)?)));
            Value::Record(members.collect::<Result<_>>()?)
        }
        _ => Value::String(shown(array, row)),
    })
}

/// `register` takes a schema, and gives what its messages start with.
pub fn encoder(
    fields: &Fields,
    millisecond_times: &[Vec<String>],
    register: impl FnOnce(&str) -> Result<Vec<u8>>,
) -> Result<Encoder> {
    configure();
    let milliseconds = Vec::from_iter(millisecond_times.iter().map(Vec::as_slice));
    let text = schema(&DataType::Struct(fields.clone()), "record", &milliseconds)?.to_string();
    let schema: Arc<Schema> = Schema::parse_str(&text).map_err(Error::internal)?.into();
    let (start, fields) = (register(&text)?, fields.clone());
    Ok(Box::new(move |batch| {
        let rows = StructArray::try_new_with_length(fields.clone(), batch.columns().to_vec(), None, batch.num_rows())?;
        let (start, schema) = (start.clone(), schema.clone());
        Ok(Box::new(move |row, out| {
            out.extend(&start);
            let (writer, value) =
                (GenericDatumWriter::builder(&schema).validate(false).build(), value(&rows, row, &schema)?);
            writer.and_then(|writer| writer.write_value_ref(out, &value)).map(|_| true).map_err(Error::internal)
        }))
    }))
}
