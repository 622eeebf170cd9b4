//! Parses the statements that act on a session: transactions, settings, cursors, and `COPY` through the connection.

use sqlparser::keywords::Keyword::*;
use sqlparser::tokenizer::Token;
use tailrace_common::{Error, Result};

use super::StatementParser;
use crate::parse::tokens::is_word;
use crate::statement::{AccessMode, Command, Isolation, Pairs, Statement, TransactionControl, TransactionModes};

/// The settings that SQL names with words of its own.
const SPELLINGS: [(&str, &str); 5] = [
    ("time zone", "timezone"),
    ("transaction isolation level", "transaction_isolation"),
    ("session authorization", "session_authorization"),
    ("names", "client_encoding"),
    ("schema", "search_path"),
];

impl StatementParser<'_> {
    /// Consumes all of some words, which are given between spaces, or else none of them.
    fn take_words(&mut self, words: &str) -> bool {
        let is_next = |(ahead, word)| is_word(Some(self.parser.peek_nth_token_ref(ahead)), word);
        words.split(' ').enumerate().all(is_next) && words.split(' ').all(|word| self.take_word(word))
    }

    fn take_any(&mut self, phrases: &[&str]) -> bool {
        phrases.iter().any(|words| self.take_words(words))
    }

    fn expect_words(&mut self, words: &str) -> Result<()> {
        if self.take_words(words) { Ok(()) } else { Err(self.expected(&words.to_uppercase())) }
    }

    /// Parses the name of a savepoint, a cursor or a prepared statement. It is in lower case unless it is in quotes.
    fn folded_name(&mut self) -> Result<String> {
        let name = self.parse(|parser| parser.parse_identifier())?;
        Ok(if name.quote_style.is_some() { name.value } else { name.value.to_lowercase() })
    }

    fn name_or_all(&mut self) -> Result<Option<String>> {
        if self.take(&[ALL]) { Ok(None) } else { self.folded_name().map(Some) }
    }

    /// Parses a statement that acts on the session, if one comes next.
    pub(super) fn session_statement(&mut self) -> Result<Option<Statement>> {
        let command = if let Some(control) = self.transaction_control()? {
            return Ok(Some(Statement::Transaction(control)));
        } else if self.take_word("set") {
            return self.set().map(Some);
        } else if self.take_word("show") {
            self.take(&[MATERIALIZED]);
            return Ok(Some(Statement::Show(self.setting_name()?.to_lowercase())));
        } else if self.take_words("reset all") {
            Command::ResetAll
        } else if self.take_word("reset") {
            Command::Set { name: self.setting_name()?, value: None, is_local: false }
        } else if self.take_any(&["deallocate prepare", "deallocate"]) {
            Command::Deallocate(self.name_or_all()?)
        } else if self.take_word("discard") {
            self.expect(ALL)?;
            Command::DiscardAll
        } else if self.take_word("declare") {
            self.declare()?
        } else if self.take_word("fetch") {
            self.fetch(false)?
        } else if self.take_word("move") {
            self.fetch(true)?
        } else if self.take_word("close") {
            Command::Close(self.name_or_all()?)
        } else {
            return Ok(None);
        };
        Ok(Some(Statement::Command(command)))
    }

    fn transaction_control(&mut self) -> Result<Option<TransactionControl>> {
        Ok(Some(if self.take_any(&["begin", "start"]) {
            self.take_any(&["work", "transaction"]);
            TransactionControl::Begin(self.transaction_modes()?)
        } else if self.take_any(&["commit", "end"]) {
            self.end_transaction(TransactionControl::Commit)?
        } else if self.take_any(&["rollback", "abort"]) {
            self.end_transaction(TransactionControl::Rollback)?
        } else if self.take_word("savepoint") {
            TransactionControl::Savepoint(self.folded_name()?)
        } else if self.take_any(&["release savepoint", "release"]) {
            TransactionControl::Release(self.folded_name()?)
        } else {
            return Ok(None);
        }))
    }

    fn transaction_modes(&mut self) -> Result<TransactionModes> {
        let mut modes = TransactionModes::default();
        loop {
            if self.take_words("read only") {
                modes.access = Some(AccessMode::ReadOnly);
            } else if self.take_words("read write") {
                modes.access = Some(AccessMode::ReadWrite);
            } else if self.take_words("isolation level") {
                modes.isolation = Some(self.isolation()?);
            } else if !self.take_any(&["deferrable", "not deferrable"]) {
                return Ok(modes);
            }
            let _ = self.parser.consume_token(&Token::Comma);
        }
    }

    fn isolation(&mut self) -> Result<Isolation> {
        if self.parser.peek_keyword(SERIALIZABLE) {
            return Err(self.unsupported("this isolation level").hint("use REPEATABLE READ, or SELECT ... FOR UPDATE"));
        }
        if self.take_words("repeatable read") {
            return Ok(Isolation::RepeatableRead);
        }
        // As in PostgreSQL, READ UNCOMMITTED is READ COMMITTED, and DEFERRABLE means nothing below SERIALIZABLE.
        if !self.take_words("read uncommitted") {
            self.expect_words("read committed")?;
        }
        Ok(Isolation::ReadCommitted)
    }

    /// Parses what follows `COMMIT` or `ROLLBACK`.
    fn end_transaction(&mut self, control: TransactionControl) -> Result<TransactionControl> {
        self.take_any(&["work", "transaction"]);
        if matches!(control, TransactionControl::Rollback) && self.take_any(&["to savepoint", "to"]) {
            return Ok(TransactionControl::RollbackTo(self.folded_name()?));
        }
        if self.take_words("and chain") {
            return Err(self.unsupported("AND CHAIN").hint("write BEGIN after it"));
        }
        self.take_words("and no chain");
        Ok(control)
    }

    fn setting_name(&mut self) -> Result<String> {
        match SPELLINGS.into_iter().find(|(words, _)| self.take_words(words)) {
            Some((_, name)) => Ok(name.into()),
            None => self.option_name(),
        }
    }

    fn set(&mut self) -> Result<Statement> {
        let is_default = self.take_words("session characteristics as transaction");
        let is_local = self.take_word("local");
        if !is_local && !is_word(Some(self.parser.peek_nth_token_ref(1)), "authorization") {
            self.take_word("session");
        }
        if is_default {
            return Ok(Statement::Command(Command::SetDefaultModes(self.transaction_modes()?)));
        }
        if self.take_word("transaction") {
            return Ok(Statement::Transaction(TransactionControl::SetModes(self.transaction_modes()?)));
        }
        let name = self.setting_name()?;
        let _ = self.parser.consume_token(&Token::Eq) || self.take(&[TO]);
        if self.take(&[DEFAULT]) || (name == "timezone" && self.take(&[LOCAL])) {
            return Ok(Statement::Command(Command::Set { name, value: None, is_local }));
        }
        let mut value = self.value()?;
        while self.parser.consume_token(&Token::Comma) {
            value += ", ";
            value += &self.value()?;
        }
        Ok(match is_local {
            true => Statement::Command(Command::Set { name, value: Some(value), is_local }),
            false => Statement::Set(name, value),
        })
    }

    fn declare(&mut self) -> Result<Command> {
        let name = self.folded_name()?;
        let mut is_binary = false;
        // A cursor never sees later writes, and never scrolls.
        while self.take_any(&["asensitive", "insensitive", "no scroll"]) || self.parser.peek_keyword(BINARY) {
            is_binary |= self.take(&[BINARY]);
        }
        if self.take_word("scroll") {
            return Err(self.unsupported("a cursor that scrolls"));
        }
        self.expect_words("cursor")?;
        let is_held = !self.take_words("without hold") && self.take_words("with hold");
        self.expect(FOR)?;
        Ok(Command::Declare { name, is_binary, is_held, query: self.statement_with_rows()?.into() })
    }

    /// Parses a statement that has a result, for a cursor or for `COPY TO STDOUT`.
    pub(super) fn statement_with_rows(&mut self) -> Result<Statement> {
        let first = self.parser.peek_token();
        let words = ["from", "subscribe", "show", "describe", "desc", "explain"];
        if first.token == Token::LParen || self.starts_query(0) || words.iter().any(|word| is_word(Some(&first), word))
        {
            return self.statement();
        }
        Err(self.expected("a SELECT or a SUBSCRIBE"))
    }

    fn fetch(&mut self, only_moves: bool) -> Result<Command> {
        // A cursor may have the name of a direction.
        let is_last = matches!(self.parser.peek_nth_token_ref(1).token, Token::SemiColon | Token::EOF);
        if !is_last {
            self.take_any(&["next", "forward"]);
            let backward = ["prior", "first", "last", "absolute", "relative", "backward"];
            if self.take_any(&backward) || self.parser.consume_token(&Token::Minus) {
                return Err(self.unsupported("a cursor that scrolls").hint("write FETCH count FROM cursor"));
            }
        }
        let count = match self.parser.peek_token().token {
            Token::Number(..) => self.parse(|parser| parser.parse_literal_uint())?,
            _ if self.take(&[ALL]) => u64::MAX,
            _ => 1,
        };
        self.take_any(&["from", "in"]);
        Ok(Command::Fetch { name: self.folded_name()?, count, only_moves })
    }

    /// Parses the options after `STDIN` or `STDOUT`: `(FORMAT csv, HEADER)`, or the older `CSV HEADER`.
    pub(super) fn copy_options(&mut self) -> Result<Pairs> {
        self.take(&[WITH]);
        if self.parser.peek_token().token == Token::LParen {
            return self.list(|this| this.copy_option(true));
        }
        let mut options = vec![];
        while matches!(self.parser.peek_token().token, Token::Word(_)) {
            options.push(self.copy_option(false)?);
        }
        Ok(options)
    }

    fn copy_option(&mut self, is_in_brackets: bool) -> Result<(String, String)> {
        let name = self.name()?.to_lowercase();
        let has_value = is_in_brackets && !matches!(self.parser.peek_token().token, Token::Comma | Token::RParen);
        let value = match name.as_str() {
            "csv" | "binary" => return Ok(("format".into(), name)),
            "header" | "freeze" if !has_value => "true".into(),
            "header" | "freeze" | "format" | "delimiter" | "null" | "quote" | "escape" | "encoding" => {
                self.take(&[AS]);
                self.value()?
            }
            _ => return Err(Error::unsupported(format!("the COPY option {}", name.to_uppercase())).near(name)),
        };
        Ok((name, value))
    }
}
