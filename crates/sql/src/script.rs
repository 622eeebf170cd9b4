//! Parses a script into statements, whole, before any of it runs.

use std::ops::Range;

use datafusion_sql::sqlparser::ast::{self, Ident};
use datafusion_sql::sqlparser::dialect::GenericDialect;
use datafusion_sql::sqlparser::parser::Parser;
use datafusion_sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};
use tailrace_plan::error::Anchor;
use tailrace_plan::{Error, Result};

use crate::reader::Reader;
use crate::tokens::{is_word, respell};

const MAX_SCRIPT_BYTES: usize = 4 << 20;
/// How deeply brackets and subqueries may nest.
const MAX_NESTING: usize = 100;
/// The most operators that may stand on each other in an expression, and the most `UNION`s.
pub(crate) const MAX_CHAIN: usize = 1000;

/// A `SELECT`.
#[derive(Clone)]
pub struct Query(pub(crate) Box<ast::Query>);

/// What a query reads from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TableName {
    /// A table or a view, as it was written.
    Named(String),
    /// A path in single quotes.
    Path(String),
}

/// `CREATE TABLE`.
#[derive(Clone)]
pub struct TableDefinition {
    pub(crate) key: Vec<String>,
    pub(crate) columns: Vec<(Ident, ColumnDefinition)>,
    /// The column, and the expression after `AS`.
    pub(crate) watermark: Option<(Ident, ast::Expr)>,
    /// The `WITH` clause.
    pub options: Vec<(String, String)>,
}

#[derive(Clone)]
pub(crate) enum ColumnDefinition {
    Stored(ast::DataType),
    Computed(Box<ast::Expr>),
}

/// `INSERT INTO`.
#[derive(Clone)]
pub struct Insert {
    /// The sink.
    pub table: String,
    /// The columns that the query fills; with none, all in order.
    pub columns: Vec<String>,
    /// The rows.
    pub query: Query,
}

/// One statement.
#[derive(Clone)]
#[allow(missing_docs)]
pub enum Statement {
    Select(Query),
    /// `replace` is `Some(true)` for `OR REPLACE`, and `Some(false)` for `IF NOT EXISTS`.
    CreateTable {
        name: String,
        replace: Option<bool>,
        definition: Box<TableDefinition>,
    },
    CreateView {
        name: String,
        replace: Option<bool>,
        columns: Vec<String>,
        query: Query,
    },
    Drop {
        name: String,
        if_exists: bool,
    },
    Set(String, String),
    Describe(Query),
    Explain(Box<Statement>),
    Copy(Query, Vec<(String, String)>),
    /// Inserts that run together.
    Insert(Vec<Insert>),
}

/// A statement, and where it stands in its script.
pub struct Located {
    /// The statement.
    pub statement: Statement,
    tokens: Range<usize>,
}

/// A script's text, which errors quote.
pub struct Script {
    name: String,
    text: String,
    tokens: Vec<TokenWithSpan>,
}

impl Script {
    /// Parses `text`, which messages call `name`.
    pub fn parse(name: &str, text: &str) -> Result<(Script, Vec<Located>)> {
        if text.len() > MAX_SCRIPT_BYTES {
            return Err(
                Error::query(format!("the script is longer than the limit of {} MB", MAX_SCRIPT_BYTES >> 20)).at(name)
            );
        }
        let mut script = Script { name: name.into(), text: text.trim_start_matches('\u{feff}').into(), tokens: vec![] };
        match script.statements() {
            Ok(statements) => Ok((script, statements)),
            Err(error) => Err(script.place(error, 0..script.tokens.len())),
        }
    }

    fn statements(&mut self) -> Result<Vec<Located>> {
        let tokens = Tokenizer::new(&GenericDialect, &self.text).tokenize_with_location();
        self.tokens = tokens.map_err(|error| {
            Error::query(error.message.to_lowercase()).anchored(Anchor::At(error.location.line, error.location.column))
        })?;
        self.tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
        check_nesting(&self.tokens)?;
        refuse_known(&self.tokens)?;
        self.tokens = respell(std::mem::take(&mut self.tokens));
        let parser = Parser::new(&GenericDialect)
            .with_recursion_limit(8 * MAX_NESTING)
            .with_tokens_with_locations(self.tokens.clone());
        let (mut reader, mut statements) = (Reader(parser), Vec::<Located>::new());
        loop {
            while reader.0.consume_token(&Token::SemiColon) {}
            let start = reader.0.index();
            if reader.0.peek_token().token == Token::EOF {
                return Ok(statements);
            }
            let statement = reader.statement()?;
            if !matches!(reader.0.peek_token().token, Token::SemiColon | Token::EOF) {
                return Err(reader.expected("the end of the statement"));
            }
            let follows_insert = |last: &Located| {
                is_word(self.tokens.get(last.tokens.start), "insert") && is_word(self.tokens.get(start), "insert")
            };
            match (statements.last_mut().filter(|last| follows_insert(last)), statement) {
                (Some(Located { statement: Statement::Insert(together), tokens }), Statement::Insert(more)) => {
                    together.extend(more);
                    tokens.end = reader.0.index();
                }
                (_, statement) => statements.push(Located { statement, tokens: start..reader.0.index() }),
            }
        }
    }

    /// Makes an error that arose in a statement quote the script, unless it has a place in the data.
    pub fn locate(&self, error: Error, statement: &Located) -> Error {
        self.place(error, statement.tokens.clone())
    }

    fn place(&self, error: Error, tokens: Range<usize>) -> Error {
        let tokens = &self.tokens[tokens.start..tokens.end.min(self.tokens.len())];
        let says = |token: &&TokenWithSpan, word: &str| match &token.token {
            Token::Word(found) => found.value.to_lowercase() == word.to_lowercase(),
            Token::SingleQuotedString(text) | Token::Number(text, _) => text.eq_ignore_ascii_case(word),
            _ => false,
        };
        let (line, column) = match error.anchor() {
            _ if error.has_place() => return error,
            Some(Anchor::At(line @ 1.., column)) => (*line, *column),
            Some(Anchor::Word(word)) if let Some(token) = tokens.iter().find(|token| says(token, word)) => {
                (token.span.start.line, token.span.start.column)
            }
            _ if matches!(error.kind(), tailrace_plan::ErrorKind::Query | tailrace_plan::ErrorKind::Unsupported) => {
                let Some(first) = tokens.first() else { return error };
                (first.span.start.line, first.span.start.column)
            }
            _ => return error,
        };
        let token = self.tokens.iter().find(|token| (token.span.start.line, token.span.start.column) == (line, column));
        let width = token.filter(|token| token.span.end.line == line).map_or(1, |token| token.span.end.column - column);
        error.quoting(
            &self.name,
            line,
            column,
            width as usize,
            self.text.lines().nth(line as usize - 1).unwrap_or_default(),
        )
    }
}

pub(crate) fn at(token: &TokenWithSpan) -> Anchor {
    Anchor::At(token.span.start.line, token.span.start.column)
}

fn check_nesting(tokens: &[TokenWithSpan]) -> Result<()> {
    let (mut depth, mut chained) = (0usize, 0);
    for token in tokens {
        match token.token {
            Token::LParen | Token::LBracket => depth += 1,
            Token::RParen | Token::RBracket => depth = depth.saturating_sub(1),
            Token::SemiColon => chained = 0,
            _ => {
                chained +=
                    usize::from(["union", "except", "intersect", "join"].iter().any(|word| is_word(Some(token), word)))
            }
        }
        if depth > MAX_NESTING {
            return Err(too_deep().anchored(at(token)));
        }
        if chained > MAX_CHAIN {
            return Err(Error::query(format!(
                "a statement has more than {MAX_CHAIN} unions and joins, which is the limit"
            ))
            .anchored(at(token)));
        }
    }
    Ok(())
}

/// Streaming syntax that the parser would only call a syntax error.
fn refuse_known(tokens: &[TokenWithSpan]) -> Result<()> {
    for (index, token) in tokens.iter().enumerate() {
        let phrase = |words: &[&str]| (index..).zip(words).all(|(at, word)| is_word(tokens.get(at), word));
        if phrase(&["emit", "on", "update"]) {
            return Err(Error::unsupported("EMIT ON UPDATE").anchored(at(token)));
        }
        if phrase(&["match_recognize"]) && tokens.get(index + 1).is_some_and(|next| next.token == Token::LParen) {
            let hint = "most patterns can be found with LAG: see \"Patterns\" in docs/streams.md";
            return Err(Error::unsupported("MATCH_RECOGNIZE").hint(hint).anchored(at(token)));
        }
    }
    Ok(())
}

pub(crate) fn too_deep() -> Error {
    Error::query(format!("the SQL nests more than {MAX_NESTING} levels deep, which is the limit"))
}
