//! Tells the statements that the server runs by itself from those that it passes to the engine.

use tailrace_plan::settings::{choice, flag};

use crate::catalog;
use crate::copy::{self, Format, Options};
use crate::error::{ClientError, Result, code};
use crate::lexer::{self, Kind, Token};
use crate::settings::{self, Mode};

/// How queries start, how other statements that only read do, and how those do that are never rolled back.
const SELECTING: [&str; 5] = ["select", "with", "values", "from", "("];
const READING: [&str; 5] = ["subscribe", "show", "describe", "desc", "explain"];
const IMMEDIATE: [&str; 5] = ["alter", "create", "drop", "set", "stop"];
/// How statements start that always change a table or the catalog.
const CHANGING: [&str; 8] = ["insert", "update", "delete", "truncate", "execute", "create", "drop", "alter"];

/// SQL for the engine.
pub struct Query {
    pub sql: String,
    /// The characters that stand before it in the client's text, if it is a part of that.
    pub before: Option<usize>,
    /// Whether a transaction has anything to undo of it.
    pub may_write: bool,
    /// Whether a transaction that is READ ONLY refuses it.
    pub is_change: bool,
    /// Whether it may name a table, a type or a function of PostgreSQL's catalog.
    pub names_catalog: bool,
}

pub enum Command {
    Empty,
    Engine(Query),
    Begin(Query, Option<Mode>),
    /// `COMMIT` or `ROLLBACK`.
    End(Query),
    Savepoint(String),
    Release(String),
    RollbackTo(String),
    /// With no value, the setting goes back to what the connection began with.
    Set {
        name: String,
        value: Option<String>,
        is_local: bool,
    },
    /// The mode of this transaction, or else of those to come.
    SetTransaction {
        mode: Option<Mode>,
        is_default: bool,
    },
    ResetAll,
    Show(String),
    /// Of one prepared statement, or of all.
    Deallocate(Option<String>),
    Discard,
    Declare {
        name: String,
        is_binary: bool,
        is_held: bool,
        query: Query,
    },
    Fetch {
        name: String,
        count: u64,
        only_moves: bool,
    },
    /// Of one cursor, or of all.
    Close(Option<String>),
    CopyIn {
        table: String,
        columns: Vec<String>,
        options: copy::Options,
    },
    CopyOut(Query, copy::Options),
}

impl Command {
    /// Reads the `tokens` of one statement of `sql`, before which there are so many characters.
    pub fn read(sql: &str, tokens: &[Token], before: usize) -> Result<Command> {
        let Some(first) = tokens.first() else { return Ok(Command::Empty) };
        let mut reader = Reader { sql, all: tokens, before, rest: &tokens[1..] };
        let keyword = if first.kind == Kind::Word { first.value() } else { String::new() };
        let command = match keyword.as_str() {
            "begin" | "start" => return Ok(Command::Begin(reader.query(tokens), mode_in(tokens))),
            "rollback" if tokens.iter().any(|token| token.is("to")) => {
                reader.take_any(&["work", "transaction"]);
                reader.expect("to")?;
                reader.take("savepoint");
                Some(Command::RollbackTo(reader.name()?))
            }
            "commit" | "end" | "rollback" | "abort" => return Ok(Command::End(reader.query(tokens))),
            "savepoint" => Some(Command::Savepoint(reader.name()?)),
            "release" => {
                reader.take("savepoint");
                Some(Command::Release(reader.name()?))
            }
            "set" => reader.set()?,
            "reset" if reader.take("all") => Some(Command::ResetAll),
            "reset" => Some(Command::Set { name: reader.setting()?, value: None, is_local: false }),
            "show" => reader.setting().ok().filter(|name| name == "all" || settings::is_known(name)).map(Command::Show),
            "deallocate" => {
                reader.take("prepare");
                Some(Command::Deallocate(reader.name_or_all()?))
            }
            "discard" => reader.expect("all").map(|()| Some(Command::Discard))?,
            "declare" => Some(reader.declare()?),
            "fetch" | "move" => Some(reader.fetch(keyword == "move")?),
            "close" => Some(Command::Close(reader.name_or_all()?)),
            "copy" => reader.copy()?,
            _ => None,
        };
        match command {
            Some(_) if !reader.rest.is_empty() => Err(reader.expected("the end of the statement")),
            Some(command) => Ok(command),
            None => Ok(Command::Engine(reader.query(tokens))),
        }
    }
}

/// The last mode that some tokens name.
fn mode_in(tokens: &[Token]) -> Option<Mode> {
    let word = tokens.iter().rfind(|token| token.is("only") || token.is("write"))?;
    Some(if word.is("only") { Mode::ReadOnly } else { Mode::ReadWrite })
}

/// Where the `FROM` or the `TO` of a `COPY` stands.
fn direction_in(tokens: &[Token]) -> Option<usize> {
    let mut depth = 0;
    tokens.iter().position(|token| {
        depth += i32::from(token.is("(")) - i32::from(token.is(")"));
        depth == 0 && (token.is("from") || token.is("to"))
    })
}

fn is_change(tokens: &[Token]) -> bool {
    let is_changing = |token: &Token| CHANGING.iter().any(|word| token.is(word));
    match tokens {
        [first, rest @ ..] if first.is("copy") => direction_in(rest).is_some_and(|at| rest[at].is("from")),
        [first, second, rest @ ..] if first.is("explain") && (second.is("analyze") || second.is("analyse")) => {
            rest.iter().find(|token| !token.is("plan") && !token.is("for")).is_some_and(is_changing)
        }
        _ => tokens.first().is_some_and(is_changing),
    }
}

pub struct Reader<'a> {
    sql: &'a str,
    all: &'a [Token<'a>],
    before: usize,
    pub rest: &'a [Token<'a>],
}

impl Reader<'_> {
    pub fn take(&mut self, text: &str) -> bool {
        self.rest.first().is_some_and(|next| next.is(text)) && self.rest.split_off_first().is_some()
    }

    fn take_any(&mut self, texts: &[&str]) -> bool {
        texts.iter().any(|text| self.take(text))
    }

    /// Takes all of these words, or none.
    fn take_all(&mut self, words: &[&str]) -> bool {
        let found = self.rest.len() >= words.len() && self.rest.iter().zip(words).all(|(token, word)| token.is(word));
        self.rest = &self.rest[if found { words.len() } else { 0 }..];
        found
    }

    pub fn expect(&mut self, text: &str) -> Result<()> {
        if self.take(text) { Ok(()) } else { Err(self.expected(&text.to_uppercase())) }
    }

    fn expected(&self, what: &str) -> ClientError {
        let found = self.rest.first().map_or("the end", |token| token.text);
        ClientError::new(code::SYNTAX, format!("syntax error: expected {what}, found {found}"))
    }

    /// The next token's value, if it is of one of these kinds.
    pub fn take_kind(&mut self, kinds: &[Kind]) -> Option<String> {
        self.rest.first().filter(|next| kinds.contains(&next.kind))?;
        self.rest.split_off_first().map(Token::value)
    }

    pub fn name(&mut self) -> Result<String> {
        self.take_kind(&[Kind::Word, Kind::Name]).ok_or_else(|| self.expected("a name"))
    }

    fn name_or_all(&mut self) -> Result<Option<String>> {
        if self.take("all") { Ok(None) } else { self.name().map(Some) }
    }

    pub fn value(&mut self) -> Result<String> {
        let sign = if self.take("-") { "-" } else { "" };
        let value = self.take_kind(&[Kind::Word, Kind::Name, Kind::Text, Kind::Number]);
        value.map(|value| format!("{sign}{value}")).ok_or_else(|| self.expected("a value"))
    }

    /// One item or more, between commas.
    fn list(&mut self, item: fn(&mut Self) -> Result<String>) -> Result<Vec<String>> {
        let mut items = vec![item(self)?];
        while self.take(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn query(&self, tokens: &[Token]) -> Query {
        let first = tokens.first().unwrap_or(&self.all[0]);
        Query {
            sql: lexer::text_of(self.sql, tokens).into(),
            before: Some(self.before + self.sql[self.all[0].start..first.start].chars().count()),
            may_write: !SELECTING.iter().chain(&READING).chain(&IMMEDIATE).any(|word| first.is(word))
                || (first.is("explain") && tokens.get(2).is_some_and(|word| word.is("insert"))),
            is_change: is_change(tokens),
            names_catalog: SELECTING.iter().any(|word| first.is(word)) && catalog::is_named_in(tokens),
        }
    }

    fn reading_query(&self, tokens: &[Token]) -> Result<Query> {
        match tokens.first() {
            Some(first) if SELECTING.iter().chain(&READING).any(|word| first.is(word)) => Ok(self.query(tokens)),
            _ => Err(ClientError::new(code::SYNTAX, "expected a SELECT or a SUBSCRIBE")),
        }
    }

    /// The name of a setting, some of which have a spelling of their own.
    fn setting(&mut self) -> Result<String> {
        if let [name, rest @ ..] = self.rest
            && name.value().eq_ignore_ascii_case("table.local-time-zone")
        {
            self.rest = rest;
            return Ok(settings::ENGINE_TIME_ZONE.into());
        }
        let spellings: [(&[&str], &str); 5] = [
            (&["time", "zone"], "timezone"),
            (&["transaction", "isolation", "level"], "transaction_isolation"),
            (&["session", "authorization"], "session_authorization"),
            (&["names"], "client_encoding"),
            (&["schema"], "search_path"),
        ];
        match spellings.into_iter().find(|(words, _)| self.take_all(words)) {
            Some((_, name)) => Ok(name.into()),
            None => self.name().map(|name| name.to_lowercase()),
        }
    }

    /// The engine's own settings are left to it.
    fn set(&mut self) -> Result<Option<Command>> {
        let is_local = self.take("local");
        let has_scope = is_local || self.take("session");
        let is_default = self.take("characteristics");
        if is_default || self.take("transaction") {
            let modes = std::mem::take(&mut self.rest);
            if modes.iter().any(|mode| mode.is("serializable") || mode.is("repeatable")) {
                return Err(ClientError::unsupported("this isolation level").hint("transactions are READ COMMITTED"));
            }
            return Ok(Some(Command::SetTransaction { mode: mode_in(modes), is_default }));
        }
        let Some(name) = self.setting().ok().filter(|name| has_scope || settings::is_known(name)) else {
            return Ok(None);
        };
        self.take_any(&["=", "to"]);
        let value = if self.take_any(&["default", "local"]) { None } else { Some(self.list(Self::value)?.join(", ")) };
        Ok(Some(Command::Set { name, value, is_local }))
    }

    fn declare(&mut self) -> Result<Command> {
        let (name, is_binary) = (self.name()?, self.take("binary"));
        self.take_any(&["asensitive", "insensitive"]);
        self.take_all(&["no", "scroll"]);
        if self.take("scroll") {
            return Err(ClientError::unsupported("a cursor that scrolls"));
        }
        self.expect("cursor")?;
        let is_held = !self.take_all(&["without", "hold"]) && self.take_all(&["with", "hold"]);
        self.expect("for")?;
        let tokens = std::mem::take(&mut self.rest);
        Ok(Command::Declare { name, is_binary, is_held, query: self.reading_query(tokens)? })
    }

    fn fetch(&mut self, only_moves: bool) -> Result<Command> {
        self.take_any(&["next", "forward"]);
        if self.rest.len() > 1 && self.take_any(&["prior", "first", "last", "absolute", "relative", "backward", "-"]) {
            return Err(ClientError::unsupported("a cursor that scrolls").hint("write FETCH count FROM cursor"));
        }
        let count = match self.take_kind(&[Kind::Number]) {
            Some(digits) => {
                digits.parse().map_err(|_| ClientError::new(code::SYNTAX, format!("{digits} is no count")))?
            }
            None if self.take("all") => u64::MAX,
            None => 1,
        };
        self.take_any(&["from", "in"]);
        Ok(Command::Fetch { name: self.name()?, count, only_moves })
    }

    /// `COPY` to and from files is left to the engine.
    fn copy(&mut self) -> Result<Option<Command>> {
        let (source, after) = self.rest.split_at(direction_in(self.rest).unwrap_or(0));
        self.rest = after;
        let is_in = self.take_all(&["from", "stdin"]);
        if !is_in && !self.take_all(&["to", "stdout"]) {
            return Ok(None);
        }
        let options = copy_options(self)?;
        if let [open, query @ .., close] = source
            && open.is("(")
            && close.is(")")
            && !is_in
        {
            return Ok(Some(Command::CopyOut(self.reading_query(query)?, options)));
        }
        let mut source = Reader { rest: source, ..*self };
        let (table, columns) = source.table_and_columns()?;
        if is_in {
            return Ok(Some(Command::CopyIn { table, columns, options }));
        }
        let columns: Vec<String> = columns.iter().map(|name| lexer::quoted_name(name)).collect();
        let columns = if columns.is_empty() { "*".into() } else { columns.join(", ") };
        let sql = format!("SELECT {columns} FROM {}", lexer::quoted_name(&table));
        let query = Query { sql, before: None, may_write: false, is_change: false, names_catalog: false };
        Ok(Some(Command::CopyOut(query, options)))
    }

    fn table_and_columns(&mut self) -> Result<(String, Vec<String>)> {
        let (mut table, mut columns) = (self.name()?, vec![]);
        if table == "public" && self.take(".") {
            table = self.name()?;
        }
        if self.take("(") {
            columns = self.list(Self::name)?;
            self.expect(")")?;
        }
        if self.rest.is_empty() { Ok((table, columns)) } else { Err(self.expected("FROM or TO")) }
    }
}

/// Reads `(FORMAT csv, HEADER)`, or the older `CSV HEADER`.
fn copy_options(reader: &mut Reader) -> Result<Options> {
    let (mut format, mut has_header, mut delimiter, mut null, mut quote, mut escape) =
        (Format::Text, false, None, None, b'"', None);
    reader.take("with");
    let in_brackets = reader.take("(");
    while let Some(name) = reader.take_kind(&[Kind::Word]) {
        reader.take("as");
        match name.as_str() {
            "csv" => format = Format::Csv,
            "binary" => format = Format::Binary,
            "format" => {
                format = match choice("FORMAT", &reader.value()?, &["text", "csv", "binary"])? {
                    "text" => Format::Text,
                    "csv" => Format::Csv,
                    _ => Format::Binary,
                }
            }
            "header" | "freeze" => {
                let value = in_brackets.then(|| reader.value().ok()).flatten();
                has_header |= value.map_or(Ok(true), |value| flag(&name, &value))? && name == "header";
            }
            "delimiter" => delimiter = Some(character(&name, reader)?),
            "quote" => quote = character(&name, reader)?,
            "escape" => escape = Some(character(&name, reader)?),
            "null" => null = Some(reader.value()?),
            "encoding" => _ = choice("ENCODING", &reader.value()?, &["utf8", "utf-8"])?,
            _ => return Err(ClientError::unsupported(&format!("the COPY option {}", name.to_uppercase()))),
        }
        reader.take(",");
    }
    if in_brackets {
        reader.expect(")")?;
    }
    let is_csv = format == Format::Csv;
    let delimiter = delimiter.unwrap_or(if is_csv { b',' } else { b'\t' });
    let clashes = if is_csv { delimiter == quote } else { delimiter == b'\\' || delimiter.is_ascii_alphanumeric() };
    if clashes {
        return Err(ClientError::new(code::BAD_SETTING, format!("the delimiter cannot be {}", char::from(delimiter))));
    }
    let null = null.unwrap_or_else(|| if is_csv { "" } else { "\\N" }.into());
    Ok(Options { format, has_header, delimiter, null, quote, escape: escape.unwrap_or(quote) })
}

fn character(option: &str, reader: &mut Reader) -> Result<u8> {
    match reader.value()?.as_bytes() {
        [byte] if !matches!(byte, b'\n' | b'\r') => Ok(*byte),
        _ => Err(ClientError::new(
            code::BAD_SETTING,
            format!("{} must be one byte, and no line end", option.to_uppercase()),
        )),
    }
}
