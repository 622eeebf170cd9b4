//! Parses a script into statements, whole, before any of it runs.

use std::ops::Range;

use sqlparser::dialect::GenericDialect;
use sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer};
use tailrace_common::error::Anchor;
use tailrace_common::{Error, Result};

use super::limits::check_nesting;
use super::parser::StatementParser;
use super::respell::respell;
use super::tokens::{Offsets, at, is_word};
use super::{hints, legacy, literal_parameters, secrets};
use crate::parameters::{Parameters, no_value};
use crate::statement::{Command, Statement};
use crate::syntax::parameter_position;

const MAX_SCRIPT_BYTES: usize = 4 << 20;

/// A statement, and where it stands in its script.
#[derive(Clone)]
pub struct Located {
    /// The parsed statement.
    pub statement: Statement,
    /// Whether the statement is a single `INSERT`, which may run together with the next one.
    pub is_insert: bool,
    /// Whether the statement spells out a secret. [`Script::text`] has stars in its place.
    pub has_secret: bool,
    /// Whether the script has parameters. [`Script::text`] does not have their values.
    pub has_parameters: bool,
    /// The error for the statement's first hint or clause that cannot be honoured. The first release ignored those, so
    /// a statement that it stored still runs.
    pub refused_hint: Option<Error>,
    tokens: Range<usize>,
    /// The tokens of each of the statements that [`Located::join`] has made this one of.
    parts: Vec<Range<usize>>,
    bytes: Range<usize>,
    /// The indices of its tokens that are parameters in the place of a path or an option.
    literal_parameters: Vec<usize>,
}

impl Located {
    /// Returns the statement inside a `DECLARE` or a `COPY TO STDOUT`, as one that can run.
    pub fn inner(&self) -> Option<Located> {
        let Statement::Command(Command::Declare { query, .. } | Command::CopyOut { query, .. }) = &self.statement
        else {
            return None;
        };
        Some(Located { statement: Statement::clone(query), ..self.clone() })
    }

    /// Makes the next statement, an `INSERT`, run together with this one.
    pub fn join(&mut self, next: Located) {
        if let (Statement::Insert(together), Statement::Insert(more)) = (&mut self.statement, next.statement) {
            together.extend(more);
            self.parts.extend(next.parts);
            self.has_secret |= next.has_secret;
            self.refused_hint = self.refused_hint.take().or(next.refused_hint);
            (self.tokens.end, self.bytes.end) = (next.tokens.end, next.bytes.end);
        }
    }
}

/// A script's text, which errors quote.
pub struct Script {
    name: String,
    text: String,
    tokens: Vec<TokenWithSpan>,
    /// The text as the first release masked it, if that release missed some of its secrets.
    former_text: Option<String>,
    /// The secrets that the script spells out, which no message may show.
    secrets: Vec<String>,
}

impl Script {
    /// Parses `text`, which messages call `name`.
    pub fn parse(name: &str, text: &str) -> Result<(Script, Vec<Located>)> {
        if text.len() > MAX_SCRIPT_BYTES {
            return Err(
                Error::query(format!("the script is longer than the limit of {} MB", MAX_SCRIPT_BYTES >> 20)).at(name)
            );
        }
        let mut script = Script::new(name, text);
        match script.statements() {
            Ok(statements) => Ok((script, statements)),
            Err(error) => Err(script.quote(error, 0..script.tokens.len())),
        }
    }

    fn new(name: &str, text: &str) -> Script {
        let text = text.trim_start_matches('\u{feff}').into();
        Script { name: name.into(), text, tokens: vec![], former_text: None, secrets: vec![] }
    }

    /// Returns `text` with blanks in place of its comments, and whether it may spell out a secret.
    pub fn without_comments(text: &str) -> (String, bool) {
        let Ok(mut tokens) = Tokenizer::new(&GenericDialect, text).tokenize_with_location() else {
            return (text.into(), secrets::may_be_in(text));
        };
        let text = secrets::blank_comments(text, &tokens);
        tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
        (text, !secrets::find(&tokens).is_empty())
    }

    fn statements(&mut self) -> Result<Vec<Located>> {
        let tokens = Tokenizer::new(&GenericDialect, &self.text).tokenize_with_location();
        self.tokens = tokens.map_err(|error| {
            let Location { line, column } = error.location;
            let error = Error::query(error.message.to_lowercase()).coded("42601");
            match secrets::may_be_in(&self.text) {
                true => error.at(format!("{}:{line}:{column}", self.name)),
                false => error.anchored(Anchor::At(line, column)),
            }
        })?;
        let mut hints = hints::refused(&self.tokens).into_iter().peekable();
        self.text = secrets::blank_comments(&self.text, &self.tokens);
        self.tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
        let secrets = secrets::find(&self.tokens);
        if !secrets.is_empty() {
            let hidden = self.tokens.iter().filter(|token| secrets.binary_search(&token.span).is_ok());
            self.secrets = hidden.map(secrets::text_of).collect();
            let former = secrets::find_assigned(&self.tokens);
            self.former_text = (former != secrets).then(|| secrets::hide(&self.text, &former));
            self.text = secrets::hide(&self.text, &secrets);
        }
        let has_parameters = self.tokens.iter().any(|token| matches!(token.token, Token::Placeholder(_)));
        check_nesting(&self.tokens)?;
        respell(&mut self.tokens)?;
        let mut tokens = self.tokens.clone();
        let mut paths = literal_parameters::paths(&tokens).into_iter().peekable();
        for index in paths.clone() {
            tokens[index].token = Token::SingleQuotedString(tokens[index].to_string());
        }
        let mut reader = StatementParser::new(tokens);
        let mut statements = Vec::<Located>::new();
        let mut offsets = Offsets::new(&self.text);
        loop {
            while reader.parser.consume_token(&Token::SemiColon) {}
            let start = reader.parser.index();
            if reader.parser.peek_token().token == Token::EOF {
                return Ok(statements);
            }
            let statement = reader.statement()?;
            if !matches!(reader.parser.peek_token().token, Token::SemiColon | Token::EOF) {
                return Err(reader.expected("the end of the statement"));
            }
            let end = reader.parser.peek_token();
            let mut refused_hint = reader.ignored_clause.take();
            while let Some((_, error)) = hints.next_if(|(place, _)| end.token == Token::EOF || *place < end.span.start)
            {
                refused_hint.get_or_insert(error);
            }
            let is_insert = is_word(self.tokens.get(start), "insert");
            let spans = || self.tokens.iter().take(reader.parser.index()).skip(start).map(|token| token.span);
            let bytes = [spans().map(|span| span.start).min(), spans().map(|span| span.end).max()];
            let bytes = bytes.map(|location| offsets.of(location.unwrap_or(Location::empty())));
            let mut literal_parameters = std::mem::take(&mut reader.literal_parameters);
            literal_parameters.extend(std::iter::from_fn(|| paths.next_if(|index| *index < reader.parser.index())));
            statements.push(Located {
                statement,
                is_insert,
                has_secret: !secrets.is_empty() && spans().any(|span| secrets.binary_search(&span).is_ok()),
                has_parameters,
                refused_hint,
                tokens: start..reader.parser.index(),
                parts: Vec::from_iter(std::iter::once(start..reader.parser.index())),
                bytes: bytes[0]..bytes[1],
                literal_parameters,
            });
        }
    }

    /// Returns the script's placeholders, each with the index of its parameter. One such as `?` has none.
    fn placeholders(&self) -> impl Iterator<Item = (&TokenWithSpan, Option<usize>)> {
        self.tokens.iter().filter_map(|token| match &token.token {
            Token::Placeholder(name) => Some((token, parameter_position(name))),
            _ => None,
        })
    }

    /// Returns the number of parameters, which is the greatest `n` of any `$n`.
    pub fn parameters(&self) -> usize {
        self.placeholders().filter_map(|(_, position)| position).max().map_or(0, |last| last + 1)
    }

    /// Fails unless so many values are enough for all of the script's placeholders.
    pub fn check_parameters(&self, given: usize) -> Result<()> {
        match self.placeholders().find(|(_, position)| position.is_none_or(|position| position >= given)) {
            Some((token, _)) => Err(self.quote(no_value(&token.to_string()).anchored(at(token)), 0..self.tokens.len())),
            None => Ok(()),
        }
    }

    /// Returns a statement with the values of those parameters that stand for paths and options, if it has any.
    pub fn with_literals(&self, located: &Located, parameters: &Parameters) -> Result<Option<Located>> {
        if located.literal_parameters.is_empty() {
            return Ok(None);
        }
        let parse = || {
            let mut tokens = self.tokens[located.tokens.clone()].to_vec();
            for index in &located.literal_parameters {
                let token = &mut tokens[index - located.tokens.start];
                let position = parameter_position(&token.to_string()).ok_or_else(|| no_value(&token.to_string()));
                let text = position.and_then(|position| parameters.text(position));
                token.token = Token::SingleQuotedString(text.map_err(|error| error.anchored(at(token)))?.into());
            }
            StatementParser::new(tokens).statement()
        };
        let statement = parse().map_err(|error| self.locate(error, located))?;
        Ok(Some(Located { statement, literal_parameters: vec![], ..located.clone() }))
    }

    /// Parses a statement again as revision 0 of SQL's rules did, for a state folder that has kept it from then.
    /// Such a statement has no parameters.
    pub fn legacy_statement(&self, located: &Located) -> Result<Statement> {
        let parse = |part: &Range<usize>| legacy::parse(self.tokens[part.clone()].to_vec());
        let mut statement = parse(&located.parts[0])?;
        for part in &located.parts[1..] {
            if let (Statement::Insert(together), Statement::Insert(more)) = (&mut statement, parse(part)?) {
                together.extend(more);
            }
        }
        Ok(statement)
    }

    /// Hashes a statement's words, ignoring their case, spacing, comments and secrets. The hash is stored, and must not
    /// change.
    pub fn fingerprint(&self, statement: &Located) -> u64 {
        fingerprint(self.text(statement), statement.has_secret)
    }

    /// Returns the fingerprint that the first release gave a statement, if it differs because that release missed a
    /// secret.
    pub fn former_fingerprint(&self, statement: &Located) -> Option<u64> {
        let former = self.former_text.as_ref().filter(|_| statement.has_secret)?;
        let text = self.text(statement);
        let before = self.text[..statement.bytes.start].chars().count();
        let former = String::from_iter(former.chars().skip(before).take(text.chars().count()));
        (former != text).then(|| fingerprint(&former, former.contains("'*")))
    }

    /// Returns a statement as it was written, but with its secrets masked and its comments blanked.
    pub fn text(&self, statement: &Located) -> &str {
        self.text.get(statement.bytes.clone()).unwrap_or_default()
    }

    /// Makes an error that arose in a statement quote the script, unless the error already points into some input data.
    pub fn locate(&self, error: Error, statement: &Located) -> Error {
        self.quote(error, statement.tokens.clone())
    }

    /// Removes secrets from an error, and makes it quote the token that it is about, which is sought among `tokens`.
    fn quote(&self, error: Error, tokens: Range<usize>) -> Error {
        let error = error.redacted(|text| secrets::redact(text, &self.secrets));
        let tokens = &self.tokens[tokens.start..tokens.end.min(self.tokens.len())];
        let says = |token: &&TokenWithSpan, word: &str| match &token.token {
            Token::Word(found) => found.value.to_lowercase() == word.to_lowercase(),
            Token::SingleQuotedString(text) | Token::Number(text, _) => text.eq_ignore_ascii_case(word),
            _ => false,
        };
        let (line, column) = match error.anchor() {
            _ if error.place().is_some() => return error,
            Some(Anchor::At(line @ 1.., column)) => (*line, *column),
            Some(Anchor::Word(word)) if let Some(token) = tokens.iter().find(|token| says(token, word)) => {
                (token.span.start.line, token.span.start.column)
            }
            _ if matches!(
                error.kind(),
                tailrace_common::ErrorKind::Query | tailrace_common::ErrorKind::Unsupported
            ) =>
            {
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
            self.text.lines().nth(line as usize - 1).unwrap_or_default().trim_end(),
        )
    }
}

fn fingerprint(text: &str, has_secret: bool) -> u64 {
    let tokens = Tokenizer::new(&GenericDialect, text).tokenize().unwrap_or_default();
    let word = |token: Token| match token {
        Token::Whitespace(_) => None,
        Token::Word(word) if word.quote_style.is_none() => Some(word.value.to_lowercase()),
        Token::SingleQuotedString(text) if has_secret && text.chars().all(|c| "*\n".contains(c)) => None,
        other => Some(other.to_string()),
    };
    twox_hash::XxHash64::oneshot(0, Vec::from_iter(tokens.into_iter().filter_map(word)).join("\0").as_bytes())
}
