//! Runs a statement in two steps, for both protocols: it is started, and then its rows are sent.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::SchemaRef;
use pgwire::messages::extendedquery::PortalSuspended;
use pgwire::messages::response::{CommandComplete, EmptyQueryResponse};
use tailrace::door::{Description, Outcome, Parameter, Transaction};

use super::Connection;
use super::extended::Portal;
use super::results::{Cursor, Formats, Layout};
use crate::command::{Command, Query};
use crate::error::{ClientError, Result, code};
use crate::{catalog, settings};

/// What is left of a statement that has started.
pub enum Execution {
    Empty,
    /// Only its tag.
    Done(String),
    /// Its rows, and the first word of its tag.
    Rows(Cursor, &'static str),
    /// So many rows of a cursor.
    Fetch(String, u64),
}

impl Connection<'_> {
    /// Does all of a command but send its rows. `more_follow` says that its round may have other statements.
    pub fn start(&mut self, command: &Command, parameters: &[Parameter], more_follow: bool) -> Result<Execution> {
        if !matches!(command, Command::Empty | Command::End(_) | Command::RollbackTo(_)) {
            self.refuse_if_failed()?;
        }
        let tag = match command {
            Command::Empty => return Ok(Execution::Empty),
            Command::Engine(query) => {
                if query.is_change {
                    self.refuse_if_read_only()?;
                }
                if query.may_write {
                    self.before_write(more_follow)?;
                }
                return self.run_query(query, parameters);
            }
            Command::Begin(query, mode) => return self.begin(query, *mode),
            Command::End(query) => return self.end(query),
            Command::Savepoint(name) => self.savepoint(name).map(|()| "SAVEPOINT")?,
            Command::Release(name) => self.release(name).map(|()| "RELEASE")?,
            Command::RollbackTo(name) => self.rollback_to(name).map(|()| "ROLLBACK")?,
            Command::Set { name, value, is_local } => {
                self.set(name, value.as_deref(), *is_local)?;
                if value.is_some() { "SET" } else { "RESET" }
            }
            Command::SetTransaction { mode: None, .. } => "SET",
            Command::SetTransaction { mode: Some(mode), is_default: true } => {
                self.settings.set_default_mode(*mode, &self.session).map(|()| "SET")?
            }
            Command::SetTransaction { mode: Some(mode), is_default: false } => {
                self.set_mode(*mode, more_follow).map(|()| "SET")?
            }
            Command::ResetAll => self.settings.reset_all(&self.session).map(|()| "RESET")?,
            Command::Show(name) => return Ok(Execution::Rows(Cursor::known(self.show(name)?), "SHOW")),
            Command::Deallocate(Some(name)) => {
                self.statement(name)?;
                self.statements.remove(name);
                "DEALLOCATE"
            }
            Command::Deallocate(None) => {
                self.statements.clear();
                "DEALLOCATE ALL"
            }
            Command::Discard => self.discard().map(|()| "DISCARD ALL")?,
            Command::Declare { name, is_binary, is_held, query } => {
                if !is_held && more_follow {
                    self.begin_implicitly()?;
                } else if !is_held {
                    self.require_transaction("a cursor without WITH HOLD")?;
                }
                self.check_new_portal(name)?;
                let state = Execution::Rows(self.open_cursor(query, parameters)?, "SELECT");
                self.portals.insert(name.clone(), Portal::cursor(state, *is_binary, *is_held));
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
                self.refuse_if_read_only()?;
                self.before_write(more_follow)?;
                return Ok(Execution::Done(format!("COPY {}", self.copy_in(table, columns, options)?)));
            }
            Command::CopyOut(query, options) => {
                let cursor = self.open_cursor(query, parameters)?;
                return Ok(Execution::Done(format!("COPY {}", self.copy_out(cursor, options)?)));
            }
        };
        Ok(Execution::Done(tag.into()))
    }

    /// Sends rows, up to a `limit`, and then the tag, or word that there are more.
    pub fn proceed(&mut self, state: &mut Execution, formats: &Formats, limit: Option<u64>) -> Result<()> {
        let tag = match state {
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

    pub fn run_query(&mut self, query: &Query, parameters: &[Parameter]) -> Result<Execution> {
        let (sql, before) = self.for_engine(query, parameters)?;
        Ok(
            match self
                .session
                .execute(&sql, parameters)
                .map_err(|error| ClientError::from(error).within(&sql, before))?
            {
                Outcome::Rows(rows) => Execution::Rows(Cursor::running(rows), "SELECT"),
                Outcome::Done { command: "INSERT", rows } => Execution::Done(format!("INSERT 0 {}", rows.unwrap_or(0))),
                Outcome::Done { command, rows: Some(rows) } => Execution::Done(format!("{command} {rows}")),
                Outcome::Done { command, rows: None } => Execution::Done(command.into()),
            },
        )
    }

    pub fn describe_query(&self, query: &Query) -> Result<Description> {
        let (sql, before) = self.for_engine(query, &[])?;
        self.session.describe(&sql).map_err(|error| ClientError::from(error).within(&sql, before))
    }

    /// A query as the engine takes it, and the characters before it if it is still the client's own text.
    fn for_engine<'q>(&self, query: &'q Query, parameters: &[Parameter]) -> Result<(Cow<'q, str>, Option<usize>)> {
        let rewrite = || {
            let cursors = self.portals.keys().map(String::as_str).filter(|name| !name.is_empty()).collect();
            let snapshot = catalog::Snapshot::new(&self.session.relations(), &self.settings, self.client.id, cursors);
            catalog::prepare(&query.sql, parameters, &self.session, &snapshot)
        };
        let rewritten = if query.names_catalog { rewrite()? } else { None };
        Ok(rewritten.map_or((Cow::Borrowed(&query.sql), query.before), |sql| (Cow::Owned(sql), None)))
    }

    fn open_cursor(&mut self, query: &Query, parameters: &[Parameter]) -> Result<Cursor> {
        match self.run_query(query, parameters)? {
            Execution::Rows(cursor, _) => Ok(cursor),
            _ => Err(ClientError::new(code::SYNTAX, "the statement gives no rows")),
        }
    }

    /// The columns of a statement that has started, if it has any.
    pub fn schema_of(&self, state: &Execution) -> Result<Option<SchemaRef>> {
        match state {
            Execution::Rows(cursor, _) => Ok(Some(cursor.schema.clone())),
            Execution::Fetch(name, _) => self.cursor_schema(name).map(Some),
            Execution::Empty | Execution::Done(_) => Ok(None),
        }
    }

    pub fn cursor_schema(&self, name: &str) -> Result<SchemaRef> {
        match self.portals.get(name).and_then(|portal| portal.state.as_ref()) {
            Some(Execution::Rows(cursor, _)) => Ok(cursor.schema.clone()),
            _ => Err(no_cursor(name)),
        }
    }

    /// The formats of a simple query's result: text, but from a cursor that was declared binary.
    pub fn formats_of(&self, command: &Command) -> Formats {
        match command {
            Command::Fetch { name, .. } if let Some(portal) = self.portals.get(name) => portal.formats.clone(),
            _ => Formats::default(),
        }
    }

    /// A cursor that fails is closed.
    fn fetch(&mut self, name: &str, count: u64, layout: &Layout) -> Result<u64> {
        let mut portal = self.take_portal(name)?;
        let Some(Execution::Rows(cursor, _)) = &mut portal.state else { return Err(no_cursor(name)) };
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
            self.settings.get(name).map(|(name, value)| vec![(name, vec![value])])?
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
