//! The connection of a client that has logged in: its state, the loop over its messages, and simple queries.

mod copy;
mod copy_options;
mod execute;
mod extended;
mod results;
mod startup;
mod transaction;

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::sync::Arc;

use parking_lot::Mutex;
use pgwire::messages::PgWireFrontendMessage as Request;
use pgwire::messages::response::{EmptyQueryResponse, ErrorResponse, NoticeResponse, ReadyForQuery, TransactionStatus};
use pgwire::messages::startup::{BackendKeyData, ParameterStatus, SecretKey};
use tailrace::frontend::{Parsed, Session, Transaction};

use self::extended::{Portal, Prepared};
pub use self::startup::serve;
use crate::clients::Client;
use crate::context::{MAX_SQL_BYTES, ServerContext};
use crate::error::{ClientError, Result, code};
use crate::settings::Settings;
use crate::warnings::Warnings;
use crate::wire::Wire;

/// The most warnings that wait for the client. A job may raise them while the client is idle.
const MAX_WARNINGS: usize = 100;

pub struct Connection<'a> {
    pub wire: &'a mut Wire,
    pub client: &'a Client,
    context: &'a ServerContext,
    pub statements: HashMap<String, Rc<Prepared>>,
    /// The portals and cursors. They are declared before the session, so that their queries end before it does.
    pub portals: HashMap<String, Portal>,
    pub session: Session,
    pub settings: Settings,
    /// Whether the server began the open transaction, and so must end it.
    is_implicit: bool,
    warnings: Arc<Mutex<Warnings>>,
}

impl<'a> Connection<'a> {
    pub fn open(
        wire: &'a mut Wire,
        context: &'a ServerContext,
        client: &'a Client,
        mut parameters: BTreeMap<String, String>,
    ) -> Result<Connection<'a>> {
        let warnings = Arc::new(Mutex::new(Warnings::new(MAX_WARNINGS)));
        let session = open_session(context, &warnings);
        context.clients.admit(client, session.engine())?;
        let user = parameters.remove("user").unwrap_or_default();
        let database = parameters.remove("database").unwrap_or_else(|| user.clone());
        let mut connection = Connection {
            wire,
            client,
            context,
            statements: HashMap::new(),
            portals: HashMap::new(),
            session,
            settings: Settings::new(user, database, &context.time_zone),
            is_implicit: false,
            warnings,
        };
        let options = parameters.remove("options").unwrap_or_default();
        let options = options.split_whitespace().filter_map(|option| {
            option.strip_prefix("-c").or(option.strip_prefix("--")).unwrap_or(option).split_once('=')
        });
        for (name, value) in parameters.iter().map(|(name, value)| (name.as_str(), value.as_str())).chain(options) {
            connection.set(name, Some(value), false)?;
        }
        connection.settings.keep_as_initial();
        connection.wire.send(BackendKeyData::new(client.id, SecretKey::I32(client.secret)))?;
        Ok(connection)
    }

    /// Replaces the session with a new one, and resets all settings.
    pub fn renew_session(&mut self) -> Result<()> {
        self.session = open_session(self.context, &self.warnings);
        self.client.use_engine(self.session.engine());
        self.settings.reset_all(&self.session)
    }

    /// Answers messages until the client leaves. An error that this returns ends the connection.
    pub fn run(mut self) -> Result<()> {
        self.ready()?;
        // After an error in the extended protocol, all messages are skipped until the next Sync.
        let mut is_skipping = false;
        loop {
            match self.wire.receive()? {
                Request::Terminate(_) => return Ok(()),
                Request::Sync(_) => {
                    is_skipping = false;
                    self.ready()?;
                }
                Request::Flush(_) => self.wire.flush()?,
                _ if is_skipping => {}
                Request::Query(query) => {
                    self.try_work(|this| this.simple_query(&query.query).map_err(|error| error.within(&query.query)))?;
                    self.ready()?;
                }
                // A client goes on sending the data of a COPY that has failed.
                Request::CopyData(_) | Request::CopyDone(_) | Request::CopyFail(_) => {}
                request => is_skipping = !self.try_work(|this| this.extended(request))?,
            }
        }
    }

    /// Does work that may be cancelled, and returns true if it succeeded. Otherwise the client has been sent the error.
    fn try_work(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<bool> {
        self.client.begin_work(self.settings.statement_timeout);
        let outcome = work(self);
        let stop = self.client.end_work();
        if stop.is_err() {
            // The interruption has reached every query of the session, and none may pass for complete.
            self.portals.clear();
        }
        let error = match (outcome, stop) {
            (Ok(()), _) => return Ok(true),
            (Err(error), Err(stop)) if !error.is_fatal => stop,
            (Err(error), _) => error,
        };
        if error.is_fatal {
            return Err(error);
        }
        self.session.fail();
        self.send_warnings()?;
        self.wire.send(ErrorResponse::new(error.fields("ERROR")))?;
        self.wire.flush().map(|()| false)
    }

    fn simple_query(&mut self, sql: &str) -> Result<()> {
        self.statements.remove("");
        self.portals.remove("");
        let statements = parse(sql)?;
        if statements.is_empty() {
            return self.wire.send(EmptyQueryResponse::new());
        }
        for (index, statement) in statements.iter().enumerate() {
            self.client.check()?;
            self.client.begin_work(self.settings.statement_timeout);
            let mut execution = self.start(&statement.with_values(Arc::default())?, index + 1 < statements.len())?;
            let formats = self.formats_of(statement.statement());
            if let Some(schema) = self.schema_of(&execution)? {
                self.send_columns(&schema, &formats)?;
            }
            self.send_result(&mut execution, &formats, None)?;
        }
        Ok(())
    }

    /// Ends a round of messages, which is a simple query or all up to a Sync, and commits its implicit transaction.
    fn ready(&mut self) -> Result<()> {
        self.try_work(Self::end_round)?;
        self.send_warnings()?;
        for (name, value) in self.settings.take_reports() {
            self.wire.send(ParameterStatus::new(name, value))?;
        }
        self.wire.send(ReadyForQuery::new(match self.session.transaction() {
            Transaction::None => TransactionStatus::Idle,
            Transaction::Open => TransactionStatus::Transaction,
            Transaction::Failed => TransactionStatus::Error,
        }))?;
        self.wire.flush()
    }

    pub fn send_warnings(&mut self) -> Result<()> {
        let warnings = self.warnings.lock().take();
        warnings.into_iter().try_for_each(|warning| self.warn(ClientError::new(code::WARNING, warning)))
    }

    pub fn warn(&mut self, warning: ClientError) -> Result<()> {
        self.wire.send(NoticeResponse::new(warning.fields("WARNING")))
    }
}

fn open_session(context: &ServerContext, warnings: &Arc<Mutex<Warnings>>) -> Session {
    let session = Session::open(&context.engine, context.access.clone());
    let warnings = warnings.clone();
    session.engine().on_warning(move |warning| warnings.lock().push(warning));
    session
}

/// Parses a client's text, all of it before any of it runs.
fn parse(sql: &str) -> Result<Vec<Parsed>> {
    if sql.len() > MAX_SQL_BYTES {
        let message = format!("the SQL is longer than the limit of {} MB", MAX_SQL_BYTES >> 20);
        return Err(ClientError::new(code::LIMIT, message).hint("load many rows with COPY"));
    }
    Ok(Parsed::all(sql)?)
}
