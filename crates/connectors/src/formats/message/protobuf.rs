//! Reads and writes Protobuf. After its schema's id, a message has the path to its type within the schema.

use std::collections::BTreeMap;
use std::fmt::Write;

use arrow::array::{Array, AsArray, StructArray};
use arrow::datatypes::{DataType, Fields, Float32Type, Float64Type};
use prost_reflect::prost::Message;
use prost_reflect::prost::encoding::decode_varint;
use prost_reflect::{DynamicMessage, FileDescriptor, Kind, MapKey, MessageDescriptor, ReflectMessage, Value};
use protox::file::{ChainFileResolver, File, FileResolver, GoogleFileResolver};
use tailrace_common::{Error, Result, types};

use super::json::{
    write_decimal, write_enclosed, write_float, write_hex, write_object, write_plain, write_time_of_day,
    write_timestamp,
};
use super::registry::{self, check_name};
use super::{Encoder, imports};
use crate::api::find_field;

const MAIN: &str = "schema of the topic.proto";
const TIMESTAMP: &str = "google.protobuf.Timestamp";

fn broken(cause: impl std::fmt::Display) -> Error {
    Error::data(format!("broken Protobuf: {cause}"))
}

/// The texts of `.proto` files, by the names under which they are imported. They override the built-in files.
struct Texts(Vec<(String, String)>);

impl FileResolver for Texts {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        let text = self.0.iter().find(|(known, _)| known == name).map(|(_, text)| text.clone());
        let text = text.or_else(|| imports::built_in(name)).ok_or_else(|| protox::Error::file_not_found(name))?;
        File::from_source(name, &text)
    }
}

fn compile(text: String, mut references: Vec<(String, String)>) -> Result<FileDescriptor> {
    references.push((MAIN.into(), text));
    let mut files = ChainFileResolver::new();
    files.add(GoogleFileResolver::new());
    files.add(Texts(references));
    let mut compiler = protox::Compiler::with_file_resolver(files);
    compiler.open_file(MAIN).map_err(broken)?.descriptor_pool().get_file_by_name(MAIN).ok_or_else(|| broken("no file"))
}

pub struct ProtobufSchema(FileDescriptor);

impl registry::MessageSchema for ProtobufSchema {
    const KIND: &str = "PROTOBUF";

    fn new(schema: registry::RegisteredSchema) -> Result<ProtobufSchema> {
        compile(schema.text, schema.references).map(ProtobufSchema)
    }
}

impl ProtobufSchema {
    /// Appends a message as JSON. `fields` are the columns that will be read from it.
    pub fn to_json(&self, mut message: &[u8], fields: &Fields, out: &mut Vec<u8>) -> Result<()> {
        let mut number = || decode_varint(&mut message).map(|zigzag| (zigzag >> 1) as usize).map_err(broken);
        let depth = number()?;
        let unknown = || broken("it names a type that its schema lacks");
        let mut ty = self.0.messages().nth(if depth == 0 { 0 } else { number()? }).ok_or_else(unknown)?;
        for _ in 1..depth {
            let inner = ty.child_messages().nth(number()?);
            ty = inner.ok_or_else(unknown)?;
        }
        write_message(
            &DynamicMessage::decode(ty, message).map_err(broken)?,
            Some(&DataType::Struct(fields.clone())),
            out,
        )
    }
}

/// Appends a message that stands for one value, such as a time or a decimal. Returns `None` for any other message.
fn write_scalar(message: &DynamicMessage, out: &mut Vec<u8>) -> Option<Result<()>> {
    let field = |number| message.get_field_by_number(number);
    let number = |number| field(number).and_then(|value| value.as_i64().or(value.as_i32().map(i64::from))).unwrap_or(0);
    let nanos = |seconds: i64, nanos: i64| i128::from(seconds) * 1_000_000_000 + i128::from(nanos);
    let ty = message.descriptor();
    Some(match ty.full_name() {
        TIMESTAMP => write_timestamp(nanos(number(1), number(2)), true, out),
        "google.type.Date" => write_plain(format!("{:04}-{:02}-{:02}", number(1), number(2), number(3)), out),
        "google.type.TimeOfDay" => {
            write_time_of_day(nanos(number(1) * 3600 + number(2) * 60 + number(3), number(4)), out)
        }
        "google.type.Decimal" => write_plain(field(1)?.as_str()?, out),
        "confluent.type.Decimal" => write_decimal(field(1)?.as_bytes()?, number(3), out),
        _ if ty.parent_file().name() == "google/protobuf/wrappers.proto" => {
            write(&*field(1)?, &ty.get_field(1)?.kind(), None, out)
        }
        _ => return None,
    })
}

/// Appends a message as JSON. `declared` is its column's type, if known; a ROW takes the fields even of a time.
fn write_message(message: &DynamicMessage, declared: Option<&DataType>, out: &mut Vec<u8>) -> Result<()> {
    let columns = if let Some(DataType::Struct(columns)) = declared { Some(columns) } else { None };
    if let Some(written) = columns.is_none().then(|| write_scalar(message, out)).flatten() {
        return written;
    }
    let ty = message.descriptor();
    write_object(ty.fields().map(|field| (field.name().to_owned(), field)), out, |field, out| {
        // An unset field is written too, or one whose name differs only in case would be read in its place.
        if field.supports_presence() && !message.has_field(&field) {
            return write_plain((), out);
        }
        let kind = field.kind();
        let columns = columns.filter(|_| kind.as_message().is_some());
        let declared = columns.and_then(|columns| Some(columns[find_field(columns, field.name())?].data_type()));
        write(&message.get_field(&field), &kind, declared, out)
    })
}

fn write(value: &Value, kind: &Kind, declared: Option<&DataType>, out: &mut Vec<u8>) -> Result<()> {
    match value {
        Value::Bool(value) => write_plain(value, out),
        Value::I32(value) => write_plain(value, out),
        Value::I64(value) => write_plain(value, out),
        Value::U32(value) => write_plain(value, out),
        Value::U64(value) => write_plain(value, out),
        Value::F32(value) => write_float(*value, out),
        Value::F64(value) => write_float(*value, out),
        Value::String(text) => write_plain(text, out),
        Value::Bytes(bytes) => write_hex(bytes, out),
        Value::EnumNumber(number) => match kind.as_enum().and_then(|descriptor| descriptor.get_value(*number)) {
            Some(known) => write_plain(known.name(), out),
            None => write_plain(number, out),
        },
        Value::Message(message) => write_message(message, declared, out),
        Value::List(items) => {
            let declared = if let Some(DataType::List(item)) = declared { Some(item.data_type()) } else { None };
            write_enclosed(b"[]", items, out, |item, out| write(item, kind, declared, out))
        }
        Value::Map(members) => {
            let kind = kind.as_message().map_or(Kind::String, |entry| entry.map_entry_value_field().kind());
            let name = |key: &MapKey| key.as_str().map_or_else(|| key_text(key), Into::into);
            let members = BTreeMap::from_iter(members.iter().map(|(key, value)| (name(key), value)));
            write_object(members, out, |value, out| write(value, &kind, None, out))
        }
    }
}

fn key_text(key: &MapKey) -> String {
    let mut text = vec![];
    let _ = write(&key.clone().into(), &Kind::String, None, &mut text);
    String::from_utf8_lossy(&text).into_owned()
}

/// Appends the declaration of a message type with these fields.
fn declare(name: &str, fields: &Fields, text: &mut String) -> Result<()> {
    *text += &format!("message {name} {{\n");
    for (number, field) in (1..).zip(fields) {
        check_name(field.name(), "Protobuf")?;
        let (label, ty) = match field.data_type() {
            DataType::List(item) => ("repeated", item.data_type()),
            ty => ("optional", ty),
        };
        let inner = format!("Row{number}_");
        let ty = match ty {
            DataType::Boolean => "bool",
            DataType::Int8 | DataType::Int16 | DataType::Int32 => "int32",
            DataType::Int64 => "int64",
            DataType::Float32 => "float",
            DataType::Float64 => "double",
            DataType::Binary => "bytes",
            DataType::Timestamp(..) => TIMESTAMP,
            DataType::Struct(fields) => declare(&inner, fields, text).map(|()| &inner)?,
            DataType::List(_) => return Err(Error::unsupported("writing an ARRAY of arrays as Protobuf")),
            _ => "string",
        };
        writeln!(text, "  {label} {ty} {} = {number};", field.name()).map_err(Error::internal)?;
    }
    *text += "}\n";
    Ok(())
}

fn message(rows: &StructArray, row: usize, ty: &MessageDescriptor) -> Result<DynamicMessage> {
    let mut message = DynamicMessage::new(ty.clone());
    for (field, column) in ty.fields().zip(rows.columns()).filter(|(_, column)| column.is_valid(row)) {
        message.set_field(&field, value(column, row, &field.kind())?);
    }
    Ok(message)
}

fn value(array: &dyn Array, row: usize, kind: &Kind) -> Result<Value> {
    Ok(match (array.data_type(), kind) {
        (DataType::List(_), _) => match array.as_list::<i32>().value(row) {
            items if items.null_count() > 0 => return Err(Error::data("Protobuf cannot hold a NULL in an array")),
            items => Value::List((0..items.len()).map(|item| value(&items, item, kind)).collect::<Result<_>>()?),
        },
        (DataType::Struct(_), Kind::Message(ty)) => Value::Message(message(array.as_struct(), row, ty)?),
        (time, Kind::Message(ty)) => {
            let ticks = integer(array, row);
            let each = 1_000_000_000 / types::tick_nanos(time);
            let mut message = DynamicMessage::new(ty.clone());
            message.set_field_by_number(1, Value::I64(ticks.div_euclid(each)));
            message.set_field_by_number(2, Value::I32((ticks.rem_euclid(each) * types::tick_nanos(time)) as i32));
            Value::Message(message)
        }
        (_, Kind::Bool) => Value::Bool(array.as_boolean().value(row)),
        (_, Kind::Int32) => Value::I32(integer(array, row) as i32),
        (_, Kind::Int64) => Value::I64(integer(array, row)),
        (_, Kind::Float) => Value::F32(array.as_primitive::<Float32Type>().value(row)),
        (_, Kind::Double) => Value::F64(array.as_primitive::<Float64Type>().value(row)),
        (_, Kind::Bytes) => Value::Bytes(array.as_binary::<i32>().value(row).to_vec().into()),
        _ => Value::String(shown(array, row)),
    })
}

/// Returns an encoder for rows with these fields. `register` registers a schema, and returns its messages' prefix.
pub fn encoder(fields: &Fields, register: impl FnOnce(&str) -> Result<Vec<u8>>) -> Result<Encoder> {
    let mut types = String::new();
    declare("Record", fields, &mut types)?;
    let import = if types.contains(TIMESTAMP) { "import \"google/protobuf/timestamp.proto\";\n" } else { "" };
    let text = format!("syntax = \"proto3\";\n{import}{types}");
    let file = compile(text.clone(), vec![]).map_err(|error| Error::query(error.message()))?;
    let ty = file.messages().next().ok_or_else(|| Error::internal("a schema has no type"))?;
    let start = [register(&text)?, vec![0]].concat();
    Ok(Box::new(move |batch| {
        let rows = StructArray::from(batch.clone());
        let start = start.clone();
        let ty = ty.clone();
        Ok(Box::new(move |row, out| {
            out.extend(&start);
            message(&rows, row, &ty)?.encode(out).map(|()| true).map_err(Error::internal)
        }))
    }))
}

/// Returns a value as text.
fn shown(array: &dyn Array, row: usize) -> String {
    let mut text = vec![];
    tailrace_common::text::show(array)(row, &mut text);
    String::from_utf8_lossy(&text).into_owned()
}

/// Returns an integer of any width, or the ticks of a timestamp.
fn integer(array: &dyn Array, row: usize) -> i64 {
    use arrow::datatypes::*;
    match array.data_type() {
        DataType::Int8 => array.as_primitive::<Int8Type>().value(row).into(),
        DataType::Int16 => array.as_primitive::<Int16Type>().value(row).into(),
        DataType::Int32 => array.as_primitive::<Int32Type>().value(row).into(),

        DataType::Timestamp(TimeUnit::Nanosecond, _) => array.as_primitive::<TimestampNanosecondType>().value(row),
        DataType::Timestamp(..) => array.as_primitive::<TimestampMicrosecondType>().value(row),
        _ => array.as_primitive::<Int64Type>().value(row),
    }
}
