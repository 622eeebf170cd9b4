//! What the line editor knows of SQL: when an entry is whole, and how a word may go on.

use std::collections::BTreeSet;

use rustyline::completion::Completer;
use rustyline::highlight::Highlighter;
use rustyline::hint::Hinter;
use rustyline::validate::{ValidationContext, ValidationResult, Validator};
use rustyline::{Context, Helper};
use tailrace::frontend::{Relation, Session};

const KEYWORDS: &str = "ALL AND ARRAY AS ASC ASOF BEGIN BETWEEN BIGINT BOOLEAN BY BYTES CASE CAST COMMIT CONFLICT COPY \
    COUNT_WINDOW CREATE CROSS CUMULATE DATE DECIMAL DELETE DESC DESCRIBE DISTINCT DOUBLE DROP ELSE EMIT END EXCEPT \
    EXISTS EXPLAIN FALSE FILTER FLOAT FOR FROM FULL GROUP HAVING HOP ILIKE IN INDEX INDEXES INSERT INT INTERSECT \
    INTERVAL INTO IS JOIN KEY LATERAL LEFT LIKE LIMIT MATERIALIZED NOT NULL OFFSET ON OR ORDER OVER PARTITION PRIMARY \
    QUALIFY QUERIES RECURSIVE REPLACE RIGHT ROLLBACK SELECT SESSION SET SHOW SMALLINT STREAM SUBSCRIBE TABLE TABLES \
    TEXT THEN TIMESTAMP TIMESTAMPTZ TRUE TUMBLE UNION UNNEST UPDATE USING VALUES VIEW VIEWS WATERMARK WHEN WHERE WITH";

/// The words after which a table is named.
const BEFORE_TABLES: [&str; 7] = ["from", "join", "into", "update", "describe", "subscribe", "copy"];

/// A command for the shell itself, which needs no semicolon.
pub enum ShellCommand {
    Help,
    Quit,
}

impl ShellCommand {
    pub fn of(entry: &str) -> Option<ShellCommand> {
        match entry.trim().trim_end_matches(';').to_lowercase().as_str() {
            "quit" | "exit" | "\\q" => Some(ShellCommand::Quit),
            "help" => Some(ShellCommand::Help),
            other => other.starts_with('\\').then_some(ShellCommand::Help),
        }
    }
}

pub struct SqlHelper<'a>(pub &'a Session);

impl Helper for SqlHelper<'_> {}

impl Highlighter for SqlHelper<'_> {}

impl Hinter for SqlHelper<'_> {
    type Hint = String;
}

impl Validator for SqlHelper<'_> {
    fn validate(&self, context: &mut ValidationContext) -> rustyline::Result<ValidationResult> {
        let is_whole = ShellCommand::of(context.input()).is_some() || tailrace::frontend::is_complete(context.input());
        Ok(if is_whole { ValidationResult::Valid(None) } else { ValidationResult::Incomplete })
    }
}

impl Completer for SqlHelper<'_> {
    type Candidate = String;

    /// Offers tables where one must stand. Elsewhere it offers keywords too, and the columns of the
    /// tables that the entry names, or of all if it names none.
    fn complete(&self, entry: &str, cursor: usize, _: &Context) -> rustyline::Result<(usize, Vec<String>)> {
        let before = entry[..cursor].trim_end_matches(is_of_word);
        let typed = &entry[before.len()..cursor];
        let previous = before.split_whitespace().next_back().unwrap_or_default().to_lowercase();
        let relations = self.0.relations();
        let words: BTreeSet<String> = entry.split(|c| !is_of_word(c)).map(str::to_lowercase).collect();
        let is_named = |relation: &Relation| words.contains(&relation.name.to_lowercase());
        let names_none = !relations.iter().any(is_named);

        let mut known: Vec<String> = vec![];
        if !before.ends_with('.') {
            known.extend(relations.iter().map(|relation| relation.name.clone()));
        }
        if !BEFORE_TABLES.contains(&previous.as_str()) {
            let tables = relations.iter().filter(|relation| names_none || is_named(relation));
            known.extend(tables.flat_map(|table| &table.fields).map(|field| field.name().clone()));
            let keywords = if typed.contains(char::is_lowercase) { KEYWORDS.to_lowercase() } else { KEYWORDS.into() };
            known.extend(keywords.split(' ').filter(|_| !typed.is_empty() && !before.ends_with('.')).map(String::from));
        }
        // A column's name may come from a file, and the terminal must not obey it.
        known.retain(|name| name.to_lowercase().starts_with(&typed.to_lowercase()) && !name.contains(char::is_control));
        let spelt = |name: String| {
            if name.chars().all(is_of_word) { name } else { format!("\"{}\"", name.replace('"', "\"\"")) }
        };
        Ok((before.len(), Vec::from_iter(known.into_iter().map(spelt).collect::<BTreeSet<_>>())))
    }
}

fn is_of_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}
