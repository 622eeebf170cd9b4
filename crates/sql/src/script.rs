//! Parses a script into statements, whole, before any of it runs.

use std::ops::{ControlFlow, Range};

use datafusion_sql::sqlparser::ast::{self, Ident, Visit, Visitor};
use datafusion_sql::sqlparser::dialect::GenericDialect;
use datafusion_sql::sqlparser::keywords::Keyword::{self, *};
use datafusion_sql::sqlparser::parser::{Parser, ParserError};
use datafusion_sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};
use tailrace_plan::error::Anchor;
use tailrace_plan::{Error, Result};

use crate::tokens::{is_word, respell};

const MAX_SCRIPT_BYTES: usize = 4 << 20;
/// How deeply brackets and subqueries may nest.
const MAX_NESTING: usize = 100;
/// The most operators that may stand on each other in an expression, and the most `UNION`s.
const MAX_CHAIN: usize = 1000;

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

fn at(token: &TokenWithSpan) -> Anchor {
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
    const PHRASES: [&[&str]; 3] = [&["emit", "on", "update"], &["for", "system_time"], &["asof"]];
    for (index, token) in tokens.iter().enumerate() {
        let word = |offset: usize, word: &str| is_word(tokens.get(index + offset), word);
        let is_call = tokens.get(index + 1).is_some_and(|next| next.token == Token::LParen);
        let phrase = PHRASES.iter().find(|phrase| phrase.iter().enumerate().all(|(offset, part)| word(offset, part)));
        if let Some(phrase) = phrase.filter(|phrase| phrase.len() > 1 || word(1, "join") || word(2, "join")) {
            return Err(Error::unsupported(phrase.join(" ").to_uppercase()).anchored(at(token)));
        }
        if is_call
            && ["cumulate", "session", "count_window"].iter().any(|name| word(0, name))
            && (word(2, "table") || word(3, "partition") || word(0, "count_window"))
        {
            return Err(Error::unsupported(token.to_string().to_uppercase())
                .hint("there are TUMBLE and HOP")
                .anchored(at(token)));
        }
    }
    Ok(())
}

fn too_deep() -> Error {
    Error::query(format!("the SQL nests more than {MAX_NESTING} levels deep, which is the limit"))
}

/// Finds how deeply expressions stand on each other.
struct Depth(usize);

impl Visitor for Depth {
    type Break = ();

    fn pre_visit_expr(&mut self, _: &ast::Expr) -> ControlFlow<()> {
        self.0 += 1;
        if self.0 > MAX_CHAIN { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn post_visit_expr(&mut self, _: &ast::Expr) -> ControlFlow<()> {
        self.0 -= 1;
        ControlFlow::Continue(())
    }
}

struct Reader<'a>(Parser<'a>);

impl Reader<'_> {
    /// Runs one of the library's parsers. Its messages end in their place.
    fn parse<T>(&mut self, parse: impl FnOnce(&mut Parser) -> Result<T, ParserError>) -> Result<T> {
        parse(&mut self.0).map_err(|error| {
            let (ParserError::ParserError(message) | ParserError::TokenizerError(message)) = error else {
                return too_deep();
            };
            let (message, place) = message.rsplit_once(" at Line: ").unwrap_or((&message, ""));
            let place = place
                .split_once(", Column: ")
                .and_then(|(line, column)| Some(Anchor::At(line.parse().ok()?, column.parse().ok()?)));
            let message = message
                .replace("Expected: ", "expected ")
                .replace("found: EOF", "found the end")
                .replace("found: ", "found ");
            Error::query(format!("syntax error: {message}")).anchored(place.unwrap_or_else(|| self.last_place()))
        })
    }

    fn last_place(&self) -> Anchor {
        (0..=self.0.index())
            .rev()
            .map(|index| self.0.token_at(index))
            .find(|token| token.span.start.line > 0)
            .map_or(Anchor::At(1, 1), at)
    }

    fn expected(&self, what: &str) -> Error {
        let found = self.0.peek_token();
        let found = if found.token == Token::EOF { "the end".into() } else { found.to_string() };
        Error::query(format!("syntax error: expected {what}, found {found}")).anchored(self.last_place())
    }

    fn unsupported(&self, what: &str) -> Error {
        Error::unsupported(what).anchored(self.last_place())
    }

    fn take(&mut self, keywords: &[Keyword]) -> bool {
        self.0.parse_keywords(keywords)
    }

    fn take_word(&mut self, word: &str) -> bool {
        is_word(Some(&self.0.peek_token()), word) && self.0.next_token().token != Token::EOF
    }

    fn expect(&mut self, keyword: Keyword) -> Result<()> {
        self.parse(|parser| parser.expect_keyword_is(keyword))
    }

    fn name(&mut self) -> Result<String> {
        Ok(self.parse(|parser| parser.parse_identifier())?.value)
    }

    /// Items in brackets, between commas; none if no bracket comes next.
    fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![];
        let mut more = self.0.consume_token(&Token::LParen);
        while more && !self.0.consume_token(&Token::RParen) {
            items.push(item(self)?);
            more = self.0.consume_token(&Token::Comma);
            if !more && !self.0.consume_token(&Token::RParen) {
                return Err(self.expected("a comma or )"));
            }
        }
        Ok(items)
    }

    fn bounded<T: Visit>(&mut self, parse: impl FnOnce(&mut Parser) -> Result<T, ParserError>) -> Result<T> {
        let (start, parsed) = (self.last_place(), self.parse(parse)?);
        if parsed.visit(&mut Depth(0)).is_break() {
            let error =
                Error::query(format!("an expression has more than {MAX_CHAIN} operators in a row, which is the limit"));
            return Err(error.hint("write a long list of values with IN").anchored(start));
        }
        Ok(parsed)
    }

    fn query(&mut self) -> Result<Query> {
        self.bounded(|parser| parser.parse_query()).map(Query)
    }

    /// A query, or all of a table.
    fn query_or_table(&mut self) -> Result<Query> {
        let next = self.0.peek_token();
        if next.token == Token::LParen || ["select", "with", "values"].iter().any(|word| is_word(Some(&next), word)) {
            return self.query();
        }
        let made = [Token::make_keyword("SELECT"), Token::Mul, Token::make_keyword("FROM")]
            .map(|token| TokenWithSpan::new(token, next.span));
        let tokens = made.into_iter().chain([self.0.next_token()]).collect();
        Reader(Parser::new(&GenericDialect).with_tokens_with_locations(tokens)).query()
    }

    fn statement(&mut self) -> Result<Statement> {
        let first = self.0.peek_token();
        if first.token == Token::LParen
            || ["select", "with", "values", "from"].iter().any(|word| is_word(Some(&first), word))
        {
            self.query().map(Statement::Select)
        } else if self.take(&[CREATE]) {
            self.create()
        } else if self.take(&[SET]) {
            let (name, value) =
                if self.take(&[TIME, ZONE]) { ("time_zone".into(), self.value()?) } else { self.option()? };
            Ok(Statement::Set(name, value))
        } else if self.take(&[DESCRIBE]) || self.take(&[DESC]) {
            self.query_or_table().map(Statement::Describe)
        } else if self.take(&[EXPLAIN]) {
            if is_word(Some(&self.0.peek_token()), "analyze") || is_word(Some(&self.0.peek_token()), "explain") {
                return Err(self.unsupported(&format!("EXPLAIN {}", self.0.peek_token())));
            }
            self.take(&[PLAN, FOR]);
            Ok(Statement::Explain(self.statement()?.into()))
        } else if self.take(&[COPY]) {
            self.copy()
        } else if self.take(&[INSERT]) {
            Ok(Statement::Insert(vec![self.insert()?]))
        } else if self.take(&[EXECUTE, STATEMENT, SET, BEGIN]) {
            self.statement_set()
        } else if self.take(&[DROP, TABLE]) || self.take(&[DROP, VIEW]) {
            Ok(Statement::Drop { if_exists: self.take(&[IF, EXISTS]), name: self.name()? })
        } else if ["update", "delete", "alter", "drop", "show", "subscribe", "begin", "commit", "stop"]
            .iter()
            .any(|word| is_word(Some(&first), word))
        {
            Err(self.unsupported(&first.to_string().to_uppercase()))
        } else {
            Err(self.expected("a statement").suggest(
                &first.to_string(),
                ["SELECT", "CREATE", "INSERT", "COPY", "SET", "DESCRIBE", "EXPLAIN", "DROP"],
            ))
        }
    }

    fn create(&mut self) -> Result<Statement> {
        let or_replace = self.take(&[OR, REPLACE]);
        let _ = self.take(&[TEMPORARY]) || self.take(&[TEMP]);
        let is_table = self.take(&[TABLE]);
        if !is_table && !self.take(&[VIEW]) {
            return Err(self
                .unsupported(&format!("CREATE {}", self.0.peek_token().to_string().to_uppercase()))
                .hint("there are CREATE TABLE and CREATE VIEW"));
        }
        let replace = if self.take(&[IF, NOT, EXISTS]) { Some(false) } else { or_replace.then_some(true) };
        let name = self.name()?;
        if !is_table {
            let columns = self.list(Self::name)?;
            self.expect(AS)?;
            return Ok(Statement::CreateView { name, replace, columns, query: self.query()? });
        }
        let mut definition = TableDefinition { columns: vec![], watermark: None, options: vec![] };
        self.list(|this| this.table_element(&mut definition))?;
        self.comment()?;
        if self.take(&[PARTITIONED, BY]) {
            // Folders give their columns whether or not this says so.
            self.list(Self::name)?;
        }
        if !self.take(&[WITH]) {
            return Err(self
                .unsupported("a table with no WITH clause")
                .hint("say where its rows are: WITH ('path' = 'file.csv'); or use CREATE VIEW"));
        }
        definition.options = self.list(Self::option)?;
        Ok(Statement::CreateTable { name, replace, definition: definition.into() })
    }

    fn table_element(&mut self, table: &mut TableDefinition) -> Result<()> {
        if is_word(Some(&self.0.peek_nth_token(1)), "for") && self.take_word("watermark") {
            self.expect(FOR)?;
            let column = self.parse(|parser| parser.parse_identifier())?;
            self.expect(AS)?;
            let second = table.watermark.replace((column, self.bounded(|parser| parser.parse_expr())?));
            return second.map_or(Ok(()), |_| Err(Error::query("a table has one WATERMARK at most").near("watermark")));
        }
        if !self.0.peek_keyword(PRIMARY) {
            let name = self.parse(|parser| parser.parse_identifier())?;
            let column = match self.take(&[AS]) {
                true => ColumnDefinition::Computed(self.bounded(|parser| parser.parse_expr())?.into()),
                false => ColumnDefinition::Stored(self.parse(|parser| parser.parse_data_type())?),
            };
            table.columns.push((name, column));
            let _ = self.take(&[NOT, NULL]) || self.take(&[NULL]);
        }
        if self.0.peek_keyword(PRIMARY) || self.0.peek_keyword(METADATA) {
            return Err(self.unsupported(if self.0.peek_keyword(PRIMARY) {
                "PRIMARY KEY"
            } else {
                "a METADATA column"
            }));
        }
        self.comment()
    }

    fn comment(&mut self) -> Result<()> {
        if self.take(&[COMMENT]) { self.value().map(drop) } else { Ok(()) }
    }

    /// `name = value`, where either may be in quotes and the name may have dots and dashes.
    fn option(&mut self) -> Result<(String, String)> {
        let mut name = self.value()?;
        while let joint @ (Token::Period | Token::Minus) = self.0.peek_token().token {
            self.0.next_token();
            name = format!("{name}{joint}{}", self.value()?);
        }
        if !self.0.consume_token(&Token::Eq)
            && !self.take(&[TO])
            && matches!(self.0.peek_token().token, Token::Comma | Token::RParen)
        {
            return Ok((name, "true".into()));
        }
        Ok((name, self.value()?))
    }

    fn value(&mut self) -> Result<String> {
        let sign = if self.0.consume_token(&Token::Minus) { "-" } else { "" };
        let value = match self.0.peek_token().token {
            Token::SingleQuotedString(text) | Token::Number(text, _) => text,
            Token::Word(word) => word.value,
            _ => return Err(self.expected("a name or a value")),
        };
        self.0.next_token();
        Ok(format!("{sign}{value}"))
    }

    fn copy(&mut self) -> Result<Statement> {
        let query = self.query_or_table()?;
        if self.0.peek_keyword(FROM) {
            return Err(self.unsupported("COPY FROM").hint("read the file in a query: SELECT * FROM 'file.csv'"));
        }
        self.expect(TO)?;
        if !matches!(self.0.peek_token().token, Token::SingleQuotedString(_)) {
            return Err(self.expected("a path in single quotes"));
        }
        let path = ("path".into(), self.value()?);
        self.take(&[WITH]);
        Ok(Statement::Copy(query, [path].into_iter().chain(self.list(Self::option)?).collect()))
    }

    fn insert(&mut self) -> Result<Insert> {
        self.expect(INTO)?;
        let table = self.name()?;
        let starts_query =
            ["select", "with", "values"].iter().any(|word| is_word(Some(&self.0.peek_nth_token(1)), word));
        let columns = if starts_query { vec![] } else { self.list(Self::name)? };
        Ok(Insert { table, columns, query: self.query()? })
    }

    fn statement_set(&mut self) -> Result<Statement> {
        let mut inserts = vec![];
        while inserts.is_empty() || !self.take(&[END]) {
            self.expect(INSERT)?;
            inserts.push(self.insert()?);
            self.parse(|parser| parser.expect_token(&Token::SemiColon))?;
        }
        Ok(Statement::Insert(inserts))
    }
}
