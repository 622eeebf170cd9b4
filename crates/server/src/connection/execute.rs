//! Runs a statement in two steps, for both protocols: it is started, and then its rows are sent.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::{DataType, SchemaRef};
use pgwire::messages::extendedquery::PortalSuspended;
use pgwire::messages::response::{CommandComplete, EmptyQueryResponse};
use tailrace::frontend::{Description, Outcome, Parsed, Transaction};
use tailrace_sql::{Command, Statement};

use super::extended::Portal;
use super::results::{Cursor, Formats, Layout};
use super::{Connection, copy_options};
use crate::catalog::{PostgresCatalog, Snapshot};
use crate::error::{ClientError, Result, code};
use crate::settings;

/// What remains to be sent of a statement that has started.
pub enum Execution {
    /// The client sent no statement.
    Empty,
    /// Only the command tag remains.
    Done(String),
    /// The rows remain, and a tag that starts with this word.
    Rows(Cursor, &'static str),
    /// So many rows of the cursor with this name remain.
    Fetch(String, u64),
}

/// Returns the setting that a statement shows, if it is `ALL` or one of PostgreSQL's. The engine shows everything else.
pub fn shown_setting(statement: &Statement) -> Option<&str> {
    match statement {
        Statement::Show(name) if name == "all" || settings::is_known(name) => Some(name),
        _ => None,
    }
}

impl Connection<'_> {
    /// Does all of a statement's work but sending its rows. `more_follow` says that its round may have more statements.
    pub fn start(&mut self, parsed: &Parsed, more_follow: bool) -> Result<Execution> {
        let statement = parsed.statement();
        if let Statement::Transaction(control) = statement {
            return self.control(control, parsed, more_follow);
        }
        self.refuse_if_failed()?;
        match statement {
            Statement::Command(command) => self.start_command(command, parsed, more_follow),
            Statement::Set(name, value) if settings::is_known(name) => {
                self.set(name, Some(value), false).map(|()| Execution::Done("SET".into()))
            }
            _ if let Some(name) = shown_setting(statement) => {
                Ok(Execution::Rows(Cursor::known(self.show(name)?), "SHOW"))
            }
            _ => {
                self.before_statement(statement.is_change(), more_follow)?;
                self.run_in_engine(parsed)
            }
        }
    }

    /// Starts a statement that acts on the connection. `command` is the syntax of `parsed`.
    fn start_command(&mut self, command: &Command, parsed: &Parsed, more_follow: bool) -> Result<Execution> {
        let tag = match command {
            Command::Set { name, value, is_local } => {
                self.set(name, value.as_deref(), *is_local)?;
                if value.is_some() { "SET" } else { "RESET" }
            }
            Command::SetDefaultModes(modes) => {
                self.settings.set_default_modes(*modes, &self.session).map(|()| "SET")?
            }
            Command::ResetAll => self.settings.reset_all(&self.session).map(|()| "RESET")?,
            Command::Deallocate(Some(name)) => {
                self.statement(name)?;
                self.statements.remove(name);
                "DEALLOCATE"
            }
            Command::Deallocate(None) => {
                self.statements.clear();
                "DEALLOCATE ALL"
            }
            Command::DiscardAll => self.discard().map(|()| "DISCARD ALL")?,
            Command::Declare { name, is_binary, is_held, query: _ } => {
                if !is_held && more_follow {
                    self.begin_implicitly()?;
                } else if !is_held {
                    self.require_transaction("a cursor without WITH HOLD")?;
                }
                self.check_new_portal(name)?;
                let rows = Execution::Rows(self.open_cursor(parsed, more_follow)?, "SELECT");
                self.portals.insert(name.clone(), Portal::cursor(rows, *is_binary, *is_held));
                "DECLARE CURSOR"
            }
            Command::Fetch { name, count, only_moves: false } => return Ok(Execution::Fetch(name.clone(), *count)),
            Command::Fetch { name, count, only_moves: true } => {
                return Ok(Execution::Done(format!("MOVE {}", self.fetch(name, *count, &Layout::Nothing)?)));
            }
            Command::Close(Some(name)) => self.take_portal(name).map(|_| "CLOSE CURSOR")?,
            Command::Close(None) => {
                self.portals.clear();
                "CLOSE CURSOR ALL"
            }
            Command::CopyIn { table, columns, options } => {
                let options = copy_options::read(options)?;
                self.before_statement(true, more_follow)?;
                return Ok(Execution::Done(format!("COPY {}", self.copy_in(table, columns, &options)?)));
            }
            Command::CopyOut { query: _, options } => {
                let options = copy_options::read(options)?;
                let cursor = self.open_cursor(parsed, more_follow)?;
                return Ok(Execution::Done(format!("COPY {}", self.copy_out(cursor, &options)?)));
            }
        };
        Ok(Execution::Done(tag.into()))
    }

    /// Sends rows up to a `limit`, and then the command tag, or PortalSuspended if rows remain.
    pub fn send_result(&mut self, execution: &mut Execution, formats: &Formats, limit: Option<u64>) -> Result<()> {
        let tag = match execution {
            Execution::Empty => return self.wire.send(EmptyQueryResponse::new()),
            Execution::Done(tag) => tag.clone(),
            Execution::Fetch(name, count) => format!("FETCH {}", self.fetch(name, *count, &Layout::Rows(formats))?),
            Execution::Rows(cursor, word) => {
                if cursor.is_unbounded && limit.is_none() && self.settings.get("application_name")?.1 == "psql" {
                    let warning = ClientError::new(code::WARNING, "this result never ends, and psql waits for its end");
                    self.warn(warning.hint("press Ctrl-C, and write COPY (...) TO STDOUT to see rows as they come"))?;
                }
                let count = self.send_rows(cursor, limit, &Layout::Rows(formats))?;
                if !cursor.has_ended() {
                    return self.wire.send(PortalSuspended::new());
                }
                if *word == "SHOW" { word.to_string() } else { format!("{word} {count}") }
            }
        };
        self.send_warnings()?;
        self.wire.send(CommandComplete::new(tag))
    }

    /// Returns what the system catalog tells about the engine and this connection now.
    fn snapshot(&self) -> Snapshot<'_> {
        let cursors = self.portals.keys().map(String::as_str).filter(|name| !name.is_empty()).collect();
        Snapshot::new(&self.session.relations(), &self.settings, self.client.id, cursors)
    }

    pub fn run_in_engine(&self, parsed: &Parsed) -> Result<Execution> {
        Ok(match self.session.run(parsed, Some(&PostgresCatalog::new(&|| self.snapshot())))? {
            Outcome::Rows(rows) => Execution::Rows(Cursor::running(rows), "SELECT"),
            Outcome::Done { command: "INSERT", rows } => Execution::Done(format!("INSERT 0 {}", rows.unwrap_or(0))),
            Outcome::Done { command, rows: Some(rows) } => Execution::Done(format!("{command} {rows}")),
            Outcome::Done { command, rows: None } => Execution::Done(command.into()),
        })
    }

    pub fn describe_in_engine(&self, parsed: &Parsed, declared: &[Option<DataType>]) -> Result<Description> {
        Ok(self.session.describe(parsed, declared, Some(&PostgresCatalog::new(&|| self.snapshot())))?)
    }

    /// Starts the statement inside a `DECLARE` or a `COPY TO STDOUT`.
    fn open_cursor(&mut self, parsed: &Parsed, more_follow: bool) -> Result<Cursor> {
        match self.start(&parsed.inner(), more_follow)? {
            Execution::Rows(cursor, _) => Ok(cursor),
            _ => Err(ClientError::new(code::SYNTAX, "the statement gives no rows")),
        }
    }

    /// Returns the columns of a statement that has started, if it has any.
    pub fn schema_of(&self, execution: &Execution) -> Result<Option<SchemaRef>> {
        match execution {
            Execution::Rows(cursor, _) => Ok(Some(cursor.schema.clone())),
            Execution::Fetch(name, _) => self.cursor_schema(name).map(Some),
            Execution::Empty | Execution::Done(_) => Ok(None),
        }
    }

    pub fn cursor_schema(&self, name: &str) -> Result<SchemaRef> {
        match self.portals.get(name).and_then(|portal| portal.execution.as_ref()) {
            Some(Execution::Rows(cursor, _)) => Ok(cursor.schema.clone()),
            _ => Err(no_cursor(name)),
        }
    }

    /// Returns the formats of a simple query's result. They are text, unless it fetches from a binary cursor.
    pub fn formats_of(&self, statement: &Statement) -> Formats {
        match statement {
            Statement::Command(Command::Fetch { name, .. }) if let Some(portal) = self.portals.get(name) => {
                portal.formats.clone()
            }
            _ => Formats::default(),
        }
    }

    /// Sends up to `count` rows of a cursor, and returns their number. A cursor that fails is closed.
    fn fetch(&mut self, name: &str, count: u64, layout: &Layout) -> Result<u64> {
        let mut portal = self.take_portal(name)?;
        let Some(Execution::Rows(cursor, _)) = &mut portal.execution else { return Err(no_cursor(name)) };
        let sent = self.send_rows(cursor, Some(count), layout)?;
        self.portals.insert(name.into(), portal);
        Ok(sent)
    }

    pub fn take_portal(&mut self, name: &str) -> Result<Portal> {
        self.portals.remove(name).ok_or_else(|| no_cursor(name))
    }

    /// Changes a setting of PostgreSQL's or of the engine's.
    pub fn set(&mut self, name: &str, value: Option<&str>, is_local: bool) -> Result<()> {
        match value {
            Some(value) if let Some(modes) = settings::modes_of(name, value)? => match self.session.modes() {
                Some(_) => Ok(self.session.begin(modes)?),
                None => self.warn(ClientError::new(code::NO_TRANSACTION, format!("{name} needs a transaction"))),
            },
            _ if settings::is_known(name) => self.settings.set(name, value, is_local, &self.session),
            Some(value) if !is_local => Ok(self.session.engine().set(name, value)?),
            _ => Err(ClientError::unsupported(&format!("RESET or SET LOCAL of {name}")).hint("SET it, or DISCARD ALL")),
        }
    }

    pub fn show(&self, name: &str) -> Result<RecordBatch> {
        let columns = if name == "all" {
            let (names, values) = self.settings.all().unzip();
            vec![("name", names), ("setting", values)]
        } else {
            let (name, value) = self.settings.get(name)?;
            vec![(name, vec![settings::mode_text(name, self.modes()).unwrap_or(value)])]
        };
        let column = |(name, texts): (_, Vec<&str>)| (name, Arc::new(StringArray::from(texts)) as ArrayRef);
        Ok(RecordBatch::try_from_iter(columns.into_iter().map(column))?)
    }

    fn discard(&mut self) -> Result<()> {
        if self.session.transaction() != Transaction::None {
            return Err(ClientError::new(code::IN_TRANSACTION, "DISCARD ALL cannot run inside a transaction"));
        }
        self.statements.clear();
        self.portals.clear();
        self.renew_session()
    }
}

fn no_cursor(name: &str) -> ClientError {
    ClientError::new(code::NO_CURSOR, format!("cursor \"{name}\" does not exist"))
}
