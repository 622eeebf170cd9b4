//! Turns the JSON of an Avro schema into a tree of types, and that tree into a schema that `arrow-avro` takes.
//!
//! The library cannot be given a registry's schema as it is. It knows neither references to other schemas nor recursive
//! types, and it refuses much that Java's readers accept, such as a `uuid` that is none or a decimal with no precision.
//! So it gets only the structure, with every named type written out in place, and the logical types stay in the tree.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::StringArray;
use serde_json::{Value, json};
use tailrace_common::{Error, Result};

use crate::formats::message::connect::Encoding;

/// The most types that a schema may have once its named types are written out. Eight symbols count as one type.
const MAX_TYPES: usize = 30_000;
/// How deep the library's schema may be nested as JSON. Its parser stops at 128 levels.
const MAX_NESTING: usize = 120;

/// An Avro type in which no name is left to resolve.
pub struct AvroType {
    pub kind: Kind,
    pub logical: Option<Logical>,
    /// The encoding that the type's `connect.name` stands for.
    pub connect: Option<Encoding>,
    /// If this is a union of `kind` and null, the position of null in it.
    pub null_branch: Option<i64>,
    /// The number of Arrow values that one value takes even if it is null, apart from the items of arrays and maps.
    pub width: usize,
}

pub enum Kind {
    Null,
    Boolean,
    Int,
    Long,
    Float,
    Double,
    Bytes,
    String,
    Fixed(usize),
    Enum(StringArray),
    Array(Box<AvroType>),
    Map(Box<AvroType>),
    Record(Vec<(String, AvroType)>),
    /// Any union but that of null and one other type.
    Union(Vec<AvroType>),
    /// A record that is nested in itself more often than the tree was unrolled.
    TooDeep,
}

/// What a number or some bytes stand for.
#[derive(Clone, Copy)]
pub enum Logical {
    Date,
    TimeOfDay { unit_nanos: i64 },
    Timestamp { unit_nanos: i64, is_utc: bool },
    Decimal { scale: i64 },
    BigDecimal,
    Uuid,
    Duration,
}

impl Logical {
    /// Returns a type's logical type. As the specification asks, one that is unknown or does not fit is ignored.
    fn of(json: &Value, kind: &Kind) -> Option<Logical> {
        let name = json["logicalType"].as_str()?;
        let (meaning, unit) = name.rsplit_once('-').unwrap_or_default();
        let unit_nanos =
            [("millis", 1_000_000), ("micros", 1000), ("nanos", 1)].iter().find(|(known, _)| *known == unit);
        Some(match (name, kind, unit_nanos) {
            ("date", Kind::Int, _) => Logical::Date,
            ("time-millis", Kind::Int, Some(&(_, unit_nanos)))
            | ("time-micros", Kind::Long, Some(&(_, unit_nanos))) => Logical::TimeOfDay { unit_nanos },
            (_, Kind::Long, Some(&(_, unit_nanos))) if ["timestamp", "local-timestamp"].contains(&meaning) => {
                Logical::Timestamp { unit_nanos, is_utc: meaning == "timestamp" }
            }
            ("decimal", Kind::Bytes | Kind::Fixed(1..), _) => {
                let scale = if json["scale"].is_null() { 0 } else { json["scale"].as_i64()? };
                (0..=json["precision"].as_i64()?).contains(&scale).then_some(Logical::Decimal { scale })?
            }
            ("big-decimal", Kind::Bytes, _) => Logical::BigDecimal,
            ("uuid", Kind::Fixed(16), _) => Logical::Uuid,
            ("duration", Kind::Fixed(12), _) => Logical::Duration,
            _ => return None,
        })
    }
}

impl AvroType {
    fn new(kind: Kind, json: &Value) -> AvroType {
        let inner_width = match &kind {
            Kind::Fixed(size) => size / 8,
            Kind::Record(fields) => fields.iter().map(|(_, field)| field.width).sum(),
            Kind::Union(branches) => branches.iter().map(|branch| branch.width).max().unwrap_or(0),
            _ => 0,
        };
        let connect = json["connect.name"].as_str().and_then(Encoding::named);
        AvroType { logical: Logical::of(json, &kind), connect, null_branch: None, width: 1 + inner_width, kind }
    }

    /// Returns how Kafka Connect has encoded the type's values.
    pub fn encoding(&self) -> Encoding {
        self.connect.clone().unwrap_or_else(|| match &self.kind {
            Kind::Array(items) => Encoding::Array(items.encoding().into()),
            Kind::Record(fields) => Encoding::Struct(Arc::new(
                fields.iter().map(|(name, field)| (name.clone(), field.encoding())).collect(),
            )),
            _ => Encoding::Plain,
        })
    }

    /// Returns the type as a schema for the library. `names` counts the names that have been made up for it.
    pub fn library_schema(&self, names: &mut usize) -> Value {
        *names += 1;
        let name = format!("t{names}");
        let schema = match &self.kind {
            // The library cannot make columns of these, and an empty record takes no bytes either.
            Kind::Null | Kind::TooDeep | Kind::Fixed(0) => json!({ "type": "record", "name": name, "fields": [] }),
            Kind::Boolean => "boolean".into(),
            Kind::Int => "int".into(),
            Kind::Long => "long".into(),
            Kind::Float => "float".into(),
            Kind::Double => "double".into(),
            Kind::Bytes => "bytes".into(),
            Kind::String => "string".into(),
            Kind::Fixed(size) => json!({ "type": "fixed", "name": name, "size": size }),
            Kind::Enum(symbols) => {
                // One more symbol gives the NULLs of an empty enum something to point to.
                let symbols = Vec::from_iter((0..=symbols.iter().len()).map(|index| format!("s{index}")));
                json!({ "type": "enum", "name": name, "symbols": symbols })
            }
            Kind::Array(items) => json!({ "type": "array", "items": items.library_schema(names) }),
            Kind::Map(values) => json!({ "type": "map", "values": values.library_schema(names) }),
            Kind::Record(fields) => {
                let field = |(index, (_, field)): (usize, &(String, AvroType))| json!({ "name": format!("f{index}"), "type": field.library_schema(names) });
                json!({ "type": "record", "name": name, "fields": Vec::from_iter(fields.iter().enumerate().map(field)) })
            }
            Kind::Union(branches) => branches.iter().map(|branch| branch.library_schema(names)).collect(),
        };
        match self.null_branch {
            Some(0) => json!(["null", schema]),
            Some(_) => json!([schema, "null"]),
            None => schema,
        }
    }
}

/// Returns the type of the last of some schemas, which may refer to the others. A recursive record is written out
/// inside itself `levels` times.
pub fn unroll(schemas: &[Value], levels: usize) -> Result<AvroType> {
    let mut unroller = Unroller { definitions: HashMap::new(), open_records: vec![], levels, symbols: 0, types: 0 };
    for schema in schemas {
        unroller.define(schema, "");
    }
    unroller.unroll(schemas.last().unwrap_or_default(), "", 0)
}

/// Returns the full name of a record, an enum or a fixed, and the namespace of the names inside it.
fn full_name<'a>(json: &'a Value, enclosing: &'a str) -> Option<(String, &'a str)> {
    json["type"].as_str().filter(|ty| ["record", "error", "enum", "fixed"].contains(ty))?;
    let name = json["name"].as_str()?;
    let (namespace, name) = name.rsplit_once('.').unwrap_or((json["namespace"].as_str().unwrap_or(enclosing), name));
    Some((format!("{namespace}.{name}"), namespace))
}

struct Unroller<'a> {
    /// Each named type by its full name, with the namespace around its definition.
    definitions: HashMap<String, (&'a Value, &'a str)>,
    /// The full names of the records around the current type.
    open_records: Vec<String>,
    /// How many more times a record may occur inside itself.
    levels: usize,
    /// The enum symbols and the types that have been written out.
    symbols: usize,
    types: usize,
}

impl<'a> Unroller<'a> {
    /// Finds the named types that a schema defines.
    fn define(&mut self, json: &'a Value, mut namespace: &'a str) {
        if let Some((name, inner)) = full_name(json, namespace) {
            self.definitions.entry(name).or_insert((json, namespace));
            namespace = inner;
        }
        let parts = ["type", "fields", "items", "values"].into_iter().filter_map(|part| json.get(part));
        for inner in json.as_array().into_iter().flatten().chain(parts) {
            self.define(inner, namespace);
        }
    }

    /// `nesting` is the depth of the type in the JSON of the library's schema.
    fn unroll(&mut self, json: &'a Value, namespace: &'a str, nesting: usize) -> Result<AvroType> {
        self.types += 1;
        if nesting > MAX_NESTING || self.types + self.symbols / 8 > MAX_TYPES {
            return Err(Error::data(format!("it is nested too deeply, or has more than {MAX_TYPES} types")));
        }
        if let Value::Array(branches) = json {
            return self.union(branches, namespace, nesting);
        }
        let Some(name) = json.as_str().or(json["type"].as_str()) else {
            let inner = json.get("type").ok_or_else(|| Error::data(format!("{json} is no type")))?;
            return self.unroll(inner, namespace, nesting + 1);
        };
        let lacks = |part: &str| Error::data(format!("a type {name} has no valid {part}"));
        let kind = match name {
            "null" => Kind::Null,
            "boolean" => Kind::Boolean,
            "int" => Kind::Int,
            "long" => Kind::Long,
            "float" => Kind::Float,
            "double" => Kind::Double,
            "bytes" => Kind::Bytes,
            "string" => Kind::String,
            "array" if json.is_object() => Kind::Array(self.unroll(&json["items"], namespace, nesting + 1)?.into()),
            "map" if json.is_object() => Kind::Map(self.unroll(&json["values"], namespace, nesting + 1)?.into()),
            "fixed" if json.is_object() => {
                Kind::Fixed(json["size"].as_u64().filter(|size| *size < 1 << 31).ok_or_else(|| lacks("size"))? as usize)
            }
            "enum" if json.is_object() => {
                let symbols = json["symbols"].as_array().ok_or_else(|| lacks("symbols"))?;
                self.symbols += symbols.len();
                Kind::Enum(symbols.iter().map(Value::as_str).collect())
            }
            "record" | "error" if json.is_object() => {
                let (name, namespace) = full_name(json, namespace).ok_or_else(|| lacks("name"))?;
                self.record(name, json["fields"].as_array().ok_or_else(|| lacks("fields"))?, namespace, nesting)?
            }
            _ => {
                let candidates = [name.into(), format!("{namespace}.{name}"), format!(".{name}")];
                let found = candidates.iter().find_map(|candidate: &String| self.definitions.get(candidate).copied());
                let (json, namespace) = found.ok_or_else(|| Error::data(format!("the type {name} is unknown")))?;
                return self.unroll(json, namespace, nesting);
            }
        };
        Ok(AvroType::new(kind, json))
    }

    fn record(&mut self, name: String, fields: &'a [Value], namespace: &'a str, nesting: usize) -> Result<Kind> {
        let recursion = usize::from(self.open_records.contains(&name));
        if recursion > self.levels {
            return Ok(Kind::TooDeep);
        }
        self.levels -= recursion;
        self.open_records.push(name);
        let field = |field: &'a Value| {
            let name = field["name"].as_str().ok_or_else(|| Error::data("a field has no name"))?;
            Ok((name.into(), self.unroll(&field["type"], namespace, nesting + 3)?))
        };
        let fields = fields.iter().map(field).collect::<Result<_>>()?;
        self.open_records.pop();
        self.levels += recursion;
        Ok(Kind::Record(fields))
    }

    fn union(&mut self, branches: &'a [Value], namespace: &'a str, nesting: usize) -> Result<AvroType> {
        let branches = branches.iter().map(|branch| self.unroll(branch, namespace, nesting + 1));
        let mut branches = branches.collect::<Result<Vec<_>>>()?;
        if branches.iter().any(|branch| branch.null_branch.is_some() || matches!(branch.kind, Kind::Union(_))) {
            return Err(Error::data("a union has another union as a branch"));
        }
        Ok(match branches.iter().position(|branch| matches!(branch.kind, Kind::Null)) {
            _ if branches.is_empty() => return Err(Error::data("a union has no branches")),
            Some(null) if branches.len() == 2 => {
                AvroType { null_branch: Some(null as i64), ..branches.remove(1 - null) }
            }
            // Arrow numbers the branches of a union with a signed byte. A message's own union is not decoded by Arrow.
            _ if branches.len() > 128 && nesting > 0 => return Err(Error::data("a union has more than 128 branches")),
            _ => AvroType::new(Kind::Union(branches), &Value::Null),
        })
    }
}
