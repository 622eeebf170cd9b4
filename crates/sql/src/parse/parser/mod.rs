//! Parses one statement. Queries, expressions and types are left to `sqlparser`.

mod command;
mod create;
mod write;

use std::ops::ControlFlow;

use sqlparser::ast::{self, Visit, Visitor};
use sqlparser::keywords::Keyword::{self, *};
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Token, TokenWithSpan};
use tailrace_common::error::Anchor;
use tailrace_common::{Error, Result};

use super::dialect::SqlDialect;
use super::limits::{MAX_CHAIN, MAX_NESTING, too_deep};
use super::tokens::{at, is_word};
use crate::statement::{Query, Statement};
use crate::syntax::select_all_from;

/// Tracks how deeply expressions nest, and stops the visit at [`MAX_CHAIN`].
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

/// Parses Tailrace's statements from the tokens that `sqlparser`'s parser holds.
pub struct StatementParser<'a> {
    pub parser: Parser<'a>,
    /// The indices of the parameters that have been met in the place of a path or an option.
    pub literal_parameters: Vec<usize>,
    /// The error for the current statement's first clause that cannot be honoured, and that the first release ignored.
    pub ignored_clause: Option<Error>,
}

impl StatementParser<'_> {
    pub fn new(tokens: Vec<TokenWithSpan>) -> Self {
        StatementParser::in_dialect(&SqlDialect { is_legacy: false }, tokens)
    }

    pub fn in_dialect(dialect: &'static SqlDialect, tokens: Vec<TokenWithSpan>) -> Self {
        let parser = Parser::new(dialect).with_recursion_limit(8 * MAX_NESTING);
        StatementParser {
            parser: parser.with_tokens_with_locations(tokens),
            literal_parameters: vec![],
            ignored_clause: None,
        }
    }

    /// Runs one of `sqlparser`'s parsing functions, and converts its error, whose message ends in a line and a column.
    fn parse<T>(&mut self, parse: impl FnOnce(&mut Parser) -> Result<T, ParserError>) -> Result<T> {
        parse(&mut self.parser).map_err(|error| {
            let (ParserError::ParserError(message) | ParserError::TokenizerError(message)) = error else {
                return too_deep();
            };
            let (message, place) = message.rsplit_once(" at Line: ").unwrap_or((&message, ""));
            let place = place
                .split_once(", Column: ")
                .and_then(|(line, column)| Some(Anchor::At(line.parse().ok()?, column.parse().ok()?)));
            // This message would show the token as the parser's own code does.
            if message.starts_with("No infix parser") {
                let operator = self.parser.get_current_token();
                return Error::unsupported(format!("the operator {operator}")).anchored(at(operator));
            }
            let message = message
                .replace("Expected: ", "expected ")
                .replace("found: EOF", "found the end")
                .replace("found: ", "found ");
            Error::query(format!("syntax error: {message}"))
                .coded("42601")
                .anchored(place.unwrap_or_else(|| self.next_anchor()))
        })
    }

    /// Returns the location of the next token, or of the last one if the script has ended.
    fn next_anchor(&self) -> Anchor {
        (0..=self.parser.index())
            .rev()
            .map(|index| self.parser.token_at(index))
            .find(|token| token.span.start.line > 0)
            .map_or(Anchor::At(1, 1), at)
    }

    /// Returns a syntax error that says what should have come next.
    pub fn expected(&self, what: &str) -> Error {
        let found = self.parser.peek_token();
        let found = if found.token == Token::EOF { "the end".into() } else { found.to_string() };
        Error::query(format!("syntax error: expected {what}, found {found}"))
            .coded("42601")
            .anchored(self.next_anchor())
    }

    fn unsupported(&self, what: &str) -> Error {
        Error::unsupported(what).anchored(self.next_anchor())
    }

    /// Refuses the statement when it runs, unless the first release stored it.
    fn refuse_if(&mut self, is_wrong: bool, message: &str, near: &str) {
        if is_wrong {
            self.ignored_clause.get_or_insert_with(|| Error::query(message).coded("42601").near(near));
        }
    }

    /// Consumes these keywords if they all come next, and returns true if they did.
    fn take(&mut self, keywords: &[Keyword]) -> bool {
        self.parser.parse_keywords(keywords)
    }

    /// Is like [`StatementParser::take`], for a word that need not be one of `sqlparser`'s keywords.
    fn take_word(&mut self, word: &str) -> bool {
        is_word(Some(&self.parser.peek_token()), word) && self.parser.next_token().token != Token::EOF
    }

    fn expect(&mut self, keyword: Keyword) -> Result<()> {
        self.parse(|parser| parser.expect_keyword_is(keyword))
    }

    fn name(&mut self) -> Result<String> {
        Ok(self.parse(|parser| parser.parse_identifier())?.value)
    }

    /// Parses a list in brackets, with commas between its items. Returns an empty list if no bracket comes next.
    fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![];
        let mut more = self.parser.consume_token(&Token::LParen);
        while more && !self.parser.consume_token(&Token::RParen) {
            items.push(item(self)?);
            more = self.parser.consume_token(&Token::Comma);
            if !more && !self.parser.consume_token(&Token::RParen) {
                return Err(self.expected("a comma or )"));
            }
        }
        Ok(items)
    }

    /// Runs one of `sqlparser`'s parsing functions, and refuses the result if its expressions nest too deeply.
    fn bounded<T: Visit>(&mut self, parse: impl FnOnce(&mut Parser) -> Result<T, ParserError>) -> Result<T> {
        let start = self.next_anchor();
        let parsed = self.parse(parse)?;
        if parsed.visit(&mut Depth(0)).is_break() {
            let error =
                Error::query(format!("an expression has more than {MAX_CHAIN} operators in a row, which is the limit"));
            return Err(error.hint("write a long list of values with IN").anchored(start));
        }
        Ok(parsed)
    }

    fn expr(&mut self) -> Result<ast::Expr> {
        self.bounded(|parser| parser.parse_expr())
    }

    /// Parses the name of an object in the catalog, which may have the schema `public` before it.
    fn table_name(&mut self) -> Result<String> {
        let name = self.name()?;
        if !self.parser.consume_token(&Token::Period) {
            return Ok(name);
        }
        if !name.eq_ignore_ascii_case("public") {
            return Err(Error::query(format!("nothing can be made or changed in \"{name}\""))
                .hint("leave it out")
                .near(name));
        }
        self.name()
    }

    fn starts_query(&self, ahead: usize) -> bool {
        ["select", "with", "values"].iter().any(|word| is_word(Some(&self.parser.peek_nth_token(ahead)), word))
    }

    fn query(&mut self) -> Result<Query> {
        let body = self.bounded(|parser| parser.parse_query())?;
        let emits_on_update = self.take_word("emit");
        if emits_on_update && !self.take(&[ON, UPDATE]) {
            return Err(self.expected("ON UPDATE"));
        }
        Ok(Query::new(body, emits_on_update))
    }

    /// Parses a query, or a table's name, which stands for all its rows.
    fn query_or_table(&mut self) -> Result<Query> {
        if self.parser.peek_token().token == Token::LParen || self.starts_query(0) {
            return self.query();
        }
        let mut name = vec![];
        while name.is_empty() || self.parser.consume_token(&Token::Period) {
            let span = self.parser.peek_token().span;
            name.push(ast::Ident { span, ..self.parse(|parser| parser.parse_identifier())? });
        }
        Ok(Query::new(select_all_from(name), false))
    }

    pub fn statement(&mut self) -> Result<Statement> {
        let first = self.parser.peek_token();
        if self.is_write_after_with() {
            self.write_after_with()
        } else if first.token == Token::LParen || self.starts_query(0) || self.parser.peek_keyword(FROM) {
            self.query().map(Statement::Select)
        } else if self.take(&[CREATE]) {
            self.create()
        } else if self.take(&[DROP]) {
            self.drop()
        } else if self.take(&[ALTER, TABLE]) {
            self.alter()
        } else if self.take(&[DESCRIBE]) || self.take(&[DESC]) {
            self.query_or_table().map(Statement::Describe)
        } else if self.take_word("subscribe") {
            self.take(&[TO]);
            self.query_or_table().map(Statement::Subscribe)
        } else if self.take(&[EXPLAIN]) {
            let analyze = self.take_word("analyze") || self.take_word("analyse");
            self.take(&[PLAN, FOR]);
            // These hold a statement of their own, so nothing would bound how deeply they nest.
            let next = self.parser.peek_token();
            if let Some(word) = ["EXPLAIN", "DECLARE"].into_iter().find(|word| is_word(Some(&next), word)) {
                return Err(self.unsupported(&format!("EXPLAIN {word}")));
            }
            Ok(Statement::Explain { statement: self.statement()?.into(), analyze })
        } else if self.take(&[COPY]) {
            self.copy()
        } else if self.take(&[INSERT]) {
            Ok(Statement::Insert(vec![self.insert(None)?]))
        } else if self.take(&[UPDATE]) {
            self.update(None)
        } else if self.take(&[DELETE, FROM]) {
            self.delete(None)
        } else if self.take(&[TRUNCATE, TABLE]) || self.take(&[TRUNCATE]) {
            self.truncate()
        } else if self.take(&[EXECUTE, STATEMENT, SET, BEGIN]) {
            self.statement_set()
        } else if let Some(statement) = self.session_statement()? {
            Ok(statement)
        } else if self.take_word("stop") && self.take_word("job") {
            let id = self.value()?;
            id.parse()
                .map(Statement::StopJob)
                .map_err(|_| Error::query("a job's id is a number").hint("see SHOW QUERIES").near(id))
        } else if ["alter", "merge", "grant", "prepare", "listen"].iter().any(|word| is_word(Some(&first), word)) {
            Err(self.unsupported(&first.to_string().to_uppercase()))
        } else {
            let known = [
                "SELECT",
                "CREATE",
                "INSERT",
                "UPDATE",
                "DELETE",
                "COPY",
                "SET",
                "SHOW",
                "SUBSCRIBE",
                "DESCRIBE",
                "EXPLAIN",
                "DROP",
            ];
            Err(self.expected("a statement").suggest(&first.to_string(), known))
        }
    }

    /// Parses the name of an option or a setting, which may be in quotes, or have dots and dashes.
    fn option_name(&mut self) -> Result<String> {
        let mut name = self.value()?;
        while let joint @ (Token::Period | Token::Minus) = self.parser.peek_token().token {
            self.parser.next_token();
            name = format!("{name}{joint}{}", self.value()?);
        }
        Ok(name)
    }

    /// Parses `name = value`. An option with no value is true.
    fn option(&mut self) -> Result<(String, String)> {
        let name = self.option_name()?;
        if !self.parser.consume_token(&Token::Eq)
            && !self.take(&[TO])
            && matches!(self.parser.peek_token().token, Token::Comma | Token::RParen)
        {
            return Ok((name, "true".into()));
        }
        Ok((name, self.value()?))
    }

    /// Parses a word, a number or a string, and returns its text.
    fn value(&mut self) -> Result<String> {
        let sign = if self.parser.consume_token(&Token::Minus) { "-" } else { "" };
        let value = match self.parser.peek_token().token {
            Token::SingleQuotedString(text)
            | Token::EscapedStringLiteral(text)
            | Token::UnicodeStringLiteral(text)
            | Token::DollarQuotedString(ast::DollarQuotedString { value: text, tag: _ })
            | Token::Number(text, _) => text,
            // A number stands in for the value, until the statement is parsed again with it.
            Token::Placeholder(_) => {
                self.literal_parameters.push(self.parser.index());
                "0".into()
            }
            Token::Word(word) => word.value,
            _ => return Err(self.expected("a name or a value")),
        };
        self.parser.next_token();
        Ok(format!("{sign}{value}"))
    }
}
