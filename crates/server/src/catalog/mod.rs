//! `pg_catalog` and `information_schema`.
//!
//! Their tables are real: each one that a query names is made from the engine's catalog and attached
//! to the session, and the engine runs the query. What only PostgreSQL can say in it is rewritten first.

mod empty;
mod functions;
mod information_schema;
mod pg_catalog;
mod rewrite;
mod snapshot;
mod syntax;

use arrow::array::RecordBatch;
use sqlparser::ast::Statement;
use sqlparser::dialect::PostgreSqlDialect;
use sqlparser::parser::Parser;
use tailrace::door::{Parameter, Session};
use tailrace_common::text::postgres::{Builder, Value};

pub use self::snapshot::Snapshot;
use crate::error::{ClientError, Result, code};
use crate::lexer::{self, Kind, Token};
use crate::values;

/// The most keywords, names and operators in a query that is rewritten. This bounds the depth of its syntax.
const MAX_PARTS: usize = 4000;

/// The cells of a row, as text.
type Row = Vec<String>;

/// A row of anything that prints.
macro_rules! row {
    ($($cell:expr),*) => { vec![$($cell.to_string()),*] };
}
use row;

struct Table {
    schema: &'static str,
    name: &'static str,
    /// Between commas, each column's name and type, and perhaps the value that it has in rows that are
    /// too short for it. That is otherwise NULL, as is an empty cell that is not text.
    columns: &'static str,
    /// None if it is always empty.
    rows: Option<fn(&Snapshot) -> Vec<Row>>,
}

fn all_tables() -> impl Iterator<Item = &'static Table> {
    pg_catalog::TABLES.iter().chain(information_schema::TABLES)
}

impl Table {
    fn full_name(&self) -> String {
        format!("{}.{}", self.schema, self.name)
    }

    fn batch(&self, snapshot: &Snapshot) -> Result<RecordBatch> {
        let rows = self.rows.map_or(vec![], |rows| rows(snapshot));
        let column = |(index, declaration): (usize, &'static str)| {
            let wrong = || ClientError::new(code::INTERNAL, format!("bad column in {}: {declaration}", self.name));
            let mut words = declaration.split_whitespace();
            let (name, ty) = words.next().zip(words.next().and_then(values::named)).ok_or_else(wrong)?;
            let default = words.next().map(|word| word.trim_matches('\''));
            let mut column = Builder::new(&values::type_of(ty).ok_or_else(wrong)?);
            for row in &rows {
                let cell = row.get(index).map(String::as_str).or(default);
                match cell.filter(|cell| !cell.is_empty() || ty == values::oid::TEXT) {
                    Some(text) => column.push_text(text),
                    None => column.push(&Value::Null),
                }
                .ok_or_else(wrong)?;
            }
            Ok((name, column.finish()?, true))
        };
        let columns: Vec<_> = self.columns.split(',').enumerate().map(column).collect::<Result<_>>()?;
        Ok(RecordBatch::try_from_iter_with_nullable(columns)?)
    }
}

/// Whether a query may need [`prepare`]. This is asked of every query, so it only looks at words.
pub fn is_named_in(tokens: &[Token]) -> bool {
    const WORDS: [&str; 9] = [
        "pg_catalog",
        "information_schema",
        "regclass",
        "regtype",
        "current_catalog",
        "current_role",
        "current_schema",
        "current_user",
        "session_user",
    ];
    tokens.iter().enumerate().any(|(at, token)| {
        let word = token.text.trim_matches('"');
        let is = |known: &&str| word.eq_ignore_ascii_case(known);
        let is_system = word.get(..3).is_some_and(|start| start.eq_ignore_ascii_case("pg_"));
        let is_call = tokens.get(at + 1).is_some_and(|next| next.is("("));
        matches!(token.kind, Kind::Word | Kind::Name)
            && (WORDS.iter().any(is)
                || (is_call && (is_system || functions::UNPREFIXED.iter().any(is)))
                || (is_system && pg_catalog::TABLES.iter().any(|table| is(&table.name))))
    })
}

/// Attaches the tables that a query names, and returns it as the engine takes it. SQL that is not
/// PostgreSQL's, or is too long, is left for the engine to run or to explain.
pub fn prepare(sql: &str, parameters: &[Parameter], session: &Session, snapshot: &Snapshot) -> Result<Option<String>> {
    let is_part = |token: &Token| matches!(token.kind, Kind::Word | Kind::Name | Kind::Symbol) && !token.is(",");
    let parts = lexer::tokens(sql).filter(is_part).count();
    let parsed = (parts <= MAX_PARTS).then(|| Parser::parse_sql(&PostgreSqlDialect {}, sql));
    let Some(Statement::Query(mut query)) = parsed.and_then(|parsed| parsed.ok()?.pop()) else { return Ok(None) };
    for table in rewrite::rewrite(&mut query, snapshot, parameters)? {
        session.attach(&table.full_name(), table.batch(snapshot)?);
    }
    Ok(Some(query.to_string()))
}
