//! Writes rows as Avro messages, under a schema that is made from their columns.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, RecordBatch, StructArray, new_empty_array};
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Int64Type, Schema, TimeUnit, TimestampMillisecondType};
use arrow_avro::schema::SCHEMA_METADATA_KEY;
use arrow_avro::writer::WriterBuilder;
use arrow_avro::writer::format::AvroBinaryFormat;
use parking_lot::Mutex;
use serde_json::json;
use tailrace_common::{Error, Result, types};
use tailrace_expr::functions::cast;

use crate::formats::message::Encoder;
use crate::formats::message::registry::check_name;

/// Returns the Avro schema of a value that is not NULL. A record is called `name`. `milliseconds` has the paths, from
/// the value down, of the timestamps that are declared in that unit.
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
            let field = |(index, field): (usize, &FieldRef)| {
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

/// Converts an array to the Arrow type that the library writes under `schema`, which is a result of [`schema`].
fn prepare(array: &ArrayRef, schema: &serde_json::Value) -> Result<ArrayRef> {
    Ok(match array.data_type() {
        DataType::List(_) if schema["type"] == "array" => {
            let (_, offsets, items, nulls) = array.as_list::<i32>().clone().into_parts();
            let items = prepare(&items, &schema["items"][1])?;
            Arc::new(ListArray::try_new(
                Field::new_list_field(items.data_type().clone(), true).into(),
                offsets,
                items,
                nulls,
            )?)
        }
        DataType::Struct(_) if let Some(members) = schema["fields"].as_array() => {
            let mut fields = vec![];
            let mut columns = vec![];
            for (member, column) in members.iter().zip(array.as_struct().columns()) {
                let column = prepare(column, &member["type"][1])?;
                fields.push(Field::new(member["name"].as_str().unwrap_or_default(), column.data_type().clone(), true));
                columns.push(column);
            }
            Arc::new(StructArray::try_new_with_length(fields.into(), columns, array.nulls().cloned(), array.len())?)
        }
        DataType::Timestamp(..) if schema["logicalType"].as_str().is_some_and(|name| name.ends_with("millis")) => {
            let micros = types::recast(array, &DataType::Int64)?;
            Arc::new(
                micros
                    .as_primitive::<Int64Type>()
                    .unary::<_, TimestampMillisecondType>(|micros| micros.div_euclid(1000)),
            )
        }
        _ if schema == "int" => types::recast(array, &DataType::Int32)?,
        _ if schema == "string" => cast::convert(&types::decoded(array)?, &DataType::Utf8, false)?,
        _ => array.clone(),
    })
}

/// Returns an encoder for rows with these fields. `register` registers a schema, and returns its messages' prefix.
pub fn encoder(
    fields: &Fields,
    millisecond_times: &[Vec<String>],
    register: impl FnOnce(&str) -> Result<Vec<u8>>,
) -> Result<Encoder> {
    let row_type = DataType::Struct(fields.clone());
    let schema = schema(&row_type, "record", &Vec::from_iter(millisecond_times.iter().map(Vec::as_slice)))?;
    let prefix = register(&schema.to_string())?;
    let prepared = prepare(&new_empty_array(&row_type), &schema)?.as_struct().fields().clone();
    let metadata = HashMap::from([(SCHEMA_METADATA_KEY.to_owned(), schema.to_string())]);
    let builder = WriterBuilder::new(Schema::new_with_metadata(prepared, metadata));
    let encoder = Mutex::new(builder.build_encoder::<AvroBinaryFormat>().map_err(Error::internal)?);
    Ok(Box::new(move |batch| {
        let rows = prepare(&(Arc::new(StructArray::from(batch.clone())) as ArrayRef), &schema)?;
        let mut encoder = encoder.lock();
        encoder.encode(&RecordBatch::from(rows.as_struct())).map_err(Error::internal)?;
        let messages = encoder.flush();
        let prefix = prefix.clone();
        Ok(Box::new(move |row, out| {
            out.extend(&prefix);
            out.extend_from_slice(&messages.bytes()[messages.offsets()[row]..messages.offsets()[row + 1]]);
            Ok(true)
        }))
    }))
}
