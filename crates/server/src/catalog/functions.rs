//! PostgreSQL's catalog functions and `reg` types, as SQL that the engine has.
//!
//! One that looks something up becomes a `CASE` over the snapshot, or the answer if its argument is a constant.

use super::pg_catalog::TABLES;
use super::snapshot::{SCHEMAS, Snapshot, spelt};
use crate::error::{ClientError, Result, code};
use crate::lexer::{self, literal};
use crate::settings::VERSION;
use crate::values::{self, TYPES, oid};

/// The functions here whose names do not start with `pg_`.
pub const UNPREFIXED: &[&str] = &[
    "col_description",
    "current_database",
    "current_schemas",
    "current_setting",
    "format_type",
    "has_database_privilege",
    "has_schema_privilege",
    "has_table_privilege",
    "obj_description",
    "to_regclass",
    "to_regtype",
    "version",
];

const NO_TEXT: &str = "CAST(NULL AS TEXT)";
const NO_NUMBER: &str = "CAST(NULL AS BIGINT)";

/// An argument, already rewritten.
pub struct Argument {
    /// In brackets.
    pub sql: String,
    /// Its text, if it is a literal or a parameter.
    pub constant: Option<String>,
}

/// The SQL for a call, unless the function is the engine's own.
pub fn call(name: &str, args: &[Argument], snapshot: &Snapshot) -> Result<Option<String>> {
    let settings = snapshot.settings;
    Ok(Some(match (name, args) {
        ("version", []) => literal(&format!("PostgreSQL {VERSION}")),
        ("current_schema", []) => literal("public"),
        ("current_schemas", [all]) => {
            format!("CASE WHEN {} THEN ['pg_catalog', 'public'] ELSE ['public'] END", all.sql)
        }
        ("current_database" | "current_catalog", []) => literal(&settings.database),
        ("current_user" | "current_role" | "session_user" | "user", []) | ("pg_get_userbyid", [_]) => {
            literal(&settings.user)
        }
        ("current_setting", [Argument { constant: Some(name), .. }]) => literal(settings.get(name)?.1),
        ("current_setting", [name, ..]) => {
            let folded = Argument { sql: format!("lower{}", name.sql), constant: None };
            texts(&folded, settings.all().map(|(name, value)| (literal(&name.to_lowercase()), value.into())))
        }
        ("pg_backend_pid", []) => snapshot.process.to_string(),
        ("pg_is_in_recovery", []) => "false".into(),
        ("pg_encoding_to_char", [_]) => literal("UTF8"),
        ("pg_typeof", [value]) => format!("lower(typeof{})", value.sql),
        ("pg_table_size" | "pg_relation_size" | "pg_total_relation_size" | "pg_database_size", _) => NO_NUMBER.into(),
        ("pg_size_pretty", [size]) => format!("(CAST({} AS TEXT) || ' bytes')", size.sql),
        ("obj_description" | "col_description" | "shobj_description", _) => NO_TEXT.into(),
        ("pg_get_expr" | "pg_get_partkeydef" | "pg_get_serial_sequence", _) => NO_TEXT.into(),
        ("format_type", [ty, modifier]) => format_type(ty, &modifier.sql),
        ("pg_get_viewdef", [view, ..]) => {
            let by_name = view.constant.as_deref().and_then(|name| Reg::Class.find(name, snapshot));
            let by_name = by_name.map(|oid| Argument { sql: oid.to_string(), constant: Some(oid.to_string()) });
            let views = snapshot.classes.iter().filter_map(|class| Some((class.oid, class.query.clone()?)));
            texts(by_name.as_ref().unwrap_or(view), views)
        }
        ("pg_get_constraintdef", [key, ..]) => {
            texts(key, snapshot.keys().map(|(own, _)| (own.oid, format!("PRIMARY KEY {}", own.column_list()))))
        }
        ("pg_get_indexdef", [index, rest @ ..]) => {
            match rest.first().filter(|column| column.constant.as_deref() != Some("0")) {
                None => texts(index, snapshot.indexes().map(|(own, index)| (own.oid, own.definition(index)))),
                Some(column) => index_column(index, column, snapshot),
            }
        }
        ("to_regclass", [name]) => Reg::Class.number(name, snapshot),
        ("to_regtype", [name]) => Reg::Type.number(name, snapshot),
        ("array_upper", [array, _]) => format!("nullif(cardinality{}, 0)", array.sql),
        ("quote_ident", [Argument { sql, .. }]) => {
            format!(
                r#"CASE WHEN {sql} ~ '^[a-z_][a-z0-9_]*$' THEN {sql} ELSE '"' || replace({sql}, '"', '""') || '"' END"#
            )
        }
        _ if name.starts_with("pg_") && name.ends_with("_is_visible") => "true".into(),
        _ if name.starts_with("has_") && name.ends_with("_privilege") => "true".into(),
        _ => return Ok(None),
    }))
}

/// The SQL paired with the value that `key` has.
fn pick(key: &Argument, pairs: impl Iterator<Item = (impl ToString, String)>, otherwise: &str) -> String {
    let mut pairs = pairs.map(|(known, sql)| (known.to_string(), sql)).peekable();
    match &key.constant {
        Some(constant) => pairs.find(|(known, _)| known == constant).map_or(otherwise.into(), |(_, sql)| sql),
        None if pairs.peek().is_none() => otherwise.into(),
        None => {
            let branches: String = pairs.map(|(known, sql)| format!(" WHEN {known} THEN {sql}")).collect();
            format!("CASE {}{branches} END", key.sql)
        }
    }
}

fn texts(key: &Argument, pairs: impl Iterator<Item = (impl ToString, String)>) -> String {
    pick(key, pairs.map(|(known, text)| (known, literal(&text))), NO_TEXT)
}

fn index_column(index: &Argument, column: &Argument, snapshot: &Snapshot) -> String {
    let of_index = snapshot
        .indexes()
        .map(|(own, _)| (own.oid, texts(column, own.columns().map(|(number, field)| (number, spelt(field.name()))))));
    pick(index, of_index, NO_TEXT)
}

fn format_type(ty: &Argument, modifier: &str) -> String {
    let (precision, scale) = (format!("({modifier} - 4) / 65536"), format!("({modifier} - 4) % 65536"));
    let digits = format!("'(' || CAST({precision} AS TEXT) || ',' || CAST({scale} AS TEXT) || ')'");
    let names = TYPES.iter().flat_map(|known| {
        [(known.oid, ""), (known.array_oid, "[]")].map(|(own, brackets)| match known.oid {
            oid::NUMERIC => {
                (own, format!("'numeric' || CASE WHEN {modifier} > 0 THEN {digits} ELSE '' END || '{brackets}'"))
            }
            _ => (own, literal(&values::sql_name(own))),
        })
    });
    format!("({})", pick(ty, names, NO_TEXT))
}

/// A type whose values are numbers that are written as names.
#[derive(Clone, Copy, PartialEq)]
pub enum Reg {
    Class,
    Type,
    Namespace,
}

impl Reg {
    pub fn named(name: &str) -> Option<Reg> {
        let all = [("regclass", Reg::Class), ("regtype", Reg::Type), ("regnamespace", Reg::Namespace)];
        all.into_iter().find(|(known, _)| *known == name).map(|(_, reg)| reg)
    }

    fn all(self, snapshot: &Snapshot) -> Vec<(u32, String)> {
        match self {
            Reg::Class => snapshot.classes.iter().map(|class| (class.oid, spelt(&class.name))).collect(),
            Reg::Type => {
                TYPES.iter().flat_map(|ty| [ty.oid, ty.array_oid]).map(|oid| (oid, values::sql_name(oid))).collect()
            }
            Reg::Namespace => SCHEMAS.map(|(oid, name)| (oid, name.into())).into(),
        }
    }

    /// The number that a name stands for. The name may be qualified, or in quotes.
    fn find(self, written: &str, snapshot: &Snapshot) -> Option<u32> {
        if let Ok(number) = written.parse() {
            return Some(number);
        }
        let last = lexer::tokens(written).last()?.value().to_lowercase();
        match self {
            Reg::Type => values::named(written.to_lowercase().trim_start_matches("pg_catalog.").trim_matches('"')),
            Reg::Namespace => SCHEMAS.iter().find(|(_, name)| *name == last).map(|(oid, _)| *oid),
            Reg::Class => {
                let own = snapshot.classes.iter().find(|class| class.name.to_lowercase() == last);
                let system = || (1..).zip(TABLES).find(|(_, table)| table.name == last);
                own.map(|class| class.oid).or_else(|| system().map(|(oid, _)| oid))
            }
        }
    }

    /// The number of a name, or NULL.
    fn number(self, name: &Argument, snapshot: &Snapshot) -> String {
        let number = |oid: u32| format!("CAST({oid} AS BIGINT)");
        match &name.constant {
            Some(name) => self.find(name, snapshot).map_or(NO_NUMBER.into(), number),
            None => {
                pick(name, self.all(snapshot).into_iter().map(|(oid, name)| (literal(&name), number(oid))), NO_NUMBER)
            }
        }
    }

    /// A cast to this type, as a number. What is not a constant must be a number already.
    pub fn cast(self, value: &Argument, snapshot: &Snapshot) -> Result<String> {
        let Some(name) = &value.constant else { return Ok(format!("CAST({} AS BIGINT)", value.sql)) };
        let code = if self == Reg::Class { code::NO_TABLE } else { code::NO_OBJECT };
        let found =
            self.find(name, snapshot).ok_or_else(|| ClientError::new(code, format!("\"{name}\" does not exist")))?;
        Ok(format!("CAST({found} AS BIGINT)"))
    }

    /// The name of a number.
    pub fn name(self, number: &Argument, snapshot: &Snapshot) -> String {
        texts(number, self.all(snapshot).into_iter())
    }
}
