//! PostgreSQL's object identifier types, such as `regclass`. Their values are numbers that are read and printed as
//! names.

use std::collections::BTreeMap;

use arrow::datatypes::DataType;
use tailrace::{Error, Result};
use tailrace_expr::{Expr, Purity, kernel};
use tailrace_sql::unqualified_name;

use super::kernels::{each_row, look_up, text_call};
use super::pg_catalog;
use super::snapshot::{SCHEMAS, Snapshot, quote_ident};
use crate::error::code;
use crate::values::{self, TYPES};

#[derive(Clone, Copy, PartialEq)]
pub enum ObjectType {
    Class,
    Type,
    Namespace,
    /// A function. Since `pg_proc` has no rows to number them by, its value is its name.
    Procedure,
}

/// The numbers of all objects of one type, by their names in lower case.
type Numbers = BTreeMap<String, u32>;

impl ObjectType {
    pub fn named(name: &str) -> Option<ObjectType> {
        use ObjectType::*;
        [Class, Type, Namespace, Procedure].into_iter().find(|ty| ty.name() == name)
    }

    pub fn name(self) -> &'static str {
        ["regclass", "regtype", "regnamespace", "regproc"][self as usize]
    }

    /// Returns the number and the name of each object of this type.
    fn objects(self, snapshot: &Snapshot) -> Vec<(u32, String)> {
        match self {
            ObjectType::Class => {
                let system = (1..).zip(pg_catalog::tables().map(|table| table.name.into()));
                snapshot.classes.iter().map(|class| (class.oid, class.name.clone())).chain(system).collect()
            }
            ObjectType::Type => {
                TYPES.iter().flat_map(|ty| [ty.oid, ty.array_oid]).map(|oid| (oid, values::sql_name(oid))).collect()
            }
            ObjectType::Namespace => SCHEMAS.map(|(oid, name)| (oid, name.into())).into(),
            ObjectType::Procedure => vec![],
        }
    }

    /// Binds a cast to this type, which fails for a name that no object has.
    pub fn cast(self, value: Expr, snapshot: &Snapshot) -> Result<Expr> {
        match self {
            ObjectType::Procedure => match value.as_text().and_then(unqualified_name) {
                Some(name) => Ok(Expr::literal(name)),
                None => value.cast(&DataType::Utf8),
            },
            _ if value.ty != DataType::Utf8 => value.cast(&DataType::Int64),
            _ => self.number(value, true, snapshot),
        }
    }

    /// Returns the number of the object that `name` names. If there is none, that is NULL, or an error if it
    /// `must_exist`.
    pub fn number(self, name: Expr, must_exist: bool, snapshot: &Snapshot) -> Result<Expr> {
        let numbers =
            Numbers::from_iter(self.objects(snapshot).into_iter().map(|(oid, name)| (name.to_lowercase(), oid)));
        let search = (self.name().to_owned(), must_exist, numbers);
        // A constant that names nothing is an error even if the query has no rows.
        if let Some(written) = name.as_text() {
            find(&search, written)?;
        }
        let body = kernel!(search, |search: &(String, bool, Numbers), args, rows| each_row(args, rows, |name| {
            Ok(name[0].map(|name| find(search, name)).transpose()?.flatten().map(|oid| oid.to_string()))
        }));
        let function = format!("{}{}", if must_exist { "" } else { "to_" }, self.name());
        text_call(&function, Purity::Fallible, &[name], body)?.cast(&DataType::Int64)
    }

    /// Returns a value of this type as text. A number that no object has is printed as it is.
    pub fn print(self, value: Expr, snapshot: &Snapshot) -> Result<Expr> {
        let spell = |name: String| if self == ObjectType::Type { name } else { quote_ident(&name) };
        let names = self.objects(snapshot).into_iter().map(|(oid, name)| (oid, spell(name)));
        let name = look_up(&format!("{}out", self.name()), std::slice::from_ref(&value), names)?;
        Expr::coalesce(vec![name, value.cast(&DataType::Utf8)?])
    }
}

/// Returns the number of an object that is written as a number, or as a name that may have quotes and a schema.
fn find((ty, must_exist, numbers): &(String, bool, Numbers), written: &str) -> Result<Option<u32>> {
    let by_name = || match ObjectType::named(ty) {
        Some(ObjectType::Type) => {
            values::named(written.to_lowercase().trim_start_matches("pg_catalog.").trim_matches('"'))
        }
        _ => numbers.get(&unqualified_name(written)?.to_lowercase()).copied(),
    };
    match written.parse().ok().or_else(by_name) {
        None if *must_exist => {
            let code = if ty == ObjectType::Class.name() { code::NO_TABLE } else { code::NO_OBJECT };
            Err(Error::query(format!("\"{written}\" does not exist")).coded(code))
        }
        number => Ok(number),
    }
}
