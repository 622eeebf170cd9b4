//! Parses one statement. Queries, expressions and types are left to the library's parser.

use std::ops::ControlFlow;

use datafusion_sql::sqlparser::ast::{self, Visit, Visitor};
use datafusion_sql::sqlparser::dialect::GenericDialect;
use datafusion_sql::sqlparser::keywords::Keyword::{self, *};
use datafusion_sql::sqlparser::parser::{Parser, ParserError};
use datafusion_sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use tailrace_plan::error::Anchor;
use tailrace_plan::{Error, Result};

use crate::script::{ColumnDefinition, Insert, MAX_CHAIN, Query, Statement, TableDefinition, at, too_deep};
use crate::tokens::is_word;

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

pub struct Reader<'a>(pub Parser<'a>);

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

    pub fn expected(&self, what: &str) -> Error {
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

    pub fn statement(&mut self) -> Result<Statement> {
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
        let mut definition = TableDefinition { columns: vec![], watermark: None, key: vec![], options: vec![] };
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
        if self.take(&[CONSTRAINT]) {
            self.name()?;
        }
        let mut own = None;
        if !self.0.peek_keyword(PRIMARY) {
            let name = self.parse(|parser| parser.parse_identifier())?;
            let column = match self.take(&[AS]) {
                true => ColumnDefinition::Computed(self.bounded(|parser| parser.parse_expr())?.into()),
                false => ColumnDefinition::Stored(self.parse(|parser| parser.parse_data_type())?),
            };
            own = Some(name.value.clone());
            table.columns.push((name, column));
            let _ = self.take(&[NOT, NULL]) || self.take(&[NULL]);
        }
        if self.take(&[PRIMARY, KEY]) {
            table.key = own.map_or_else(|| self.list(Self::name), |name| Ok(vec![name]))?;
            if !self.take(&[NOT, ENFORCED]) {
                return Err(self.unsupported("a PRIMARY KEY that is enforced").hint("write NOT ENFORCED after it"));
            }
        }
        if self.0.peek_keyword(METADATA) {
            return Err(self.unsupported("a METADATA column"));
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
