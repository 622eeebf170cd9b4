//! A client that has logged in: its state, the loop over its messages, and simple queries.

mod copy;
mod execute;
mod extended;
mod placeholders;
mod results;
mod startup;
mod transaction;

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::sync::Arc;

use parking_lot::Mutex;
use pgwire::messages::PgWireFrontendMessage as Request;
use pgwire::messages::response::{ErrorResponse, NoticeResponse, ReadyForQuery, TransactionStatus};
use pgwire::messages::startup::{BackendKeyData, ParameterStatus, SecretKey};
use tailrace::door::{Session, Transaction};

use self::extended::{Portal, Prepared};
pub use self::startup::serve;
use self::transaction::Block;
use crate::clients::Client;
use crate::command::Command;
use crate::context::{MAX_SQL_BYTES, ServerContext};
use crate::error::{ClientError, Result, code};
use crate::lexer;
use crate::settings::Settings;
use crate::warnings::Warnings;
use crate::wire::Wire;

/// The most warnings that wait for the client. A job may give them while the client is idle.
const MAX_WARNINGS: usize = 100;

pub struct Connection<'a> {
    pub wire: &'a mut Wire,
    pub client: &'a Client,
    context: &'a ServerContext,
    pub statements: HashMap<String, Rc<Prepared>>,
    /// Cursors too. They come before the session, so that their queries end before it does.
    pub portals: HashMap<String, Portal>,
    pub session: Session,
    pub settings: Settings,
    pub block: Block,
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
            block: Block::default(),
            warnings,
        };
        let options = parameters.remove("options").unwrap_or_default();
        let options = options.split_whitespace().filter_map(|option| {
            option.strip_prefix("-c").or(option.strip_prefix("--")).unwrap_or(option).split_once('=')
        });
        for (name, value) in parameters.iter().map(|(name, value)| (name.as_str(), value.as_str())).chain(options) {
            connection.set(name, Some(value), false)?;
        }
        connection.settings.keep();
        connection.wire.send(BackendKeyData::new(client.id, SecretKey::I32(client.secret)))?;
        Ok(connection)
    }

    /// Starts again with a session like the first.
    pub fn renew_session(&mut self) -> Result<()> {
        self.session = open_session(self.context, &self.warnings);
        self.client.use_engine(self.session.engine());
        self.settings.reset_all(&self.session)
    }

    /// Answers messages until the client leaves. An error is the end of the connection.
    pub fn run(mut self) -> Result<()> {
        self.ready()?;
        // After an error in the extended protocol, all is passed over until the next Sync.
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
                    self.attempt(|this| this.simple_query(&query.query))?;
                    self.ready()?;
                }
                // What is left of a COPY that has failed.
                Request::CopyData(_) | Request::CopyDone(_) | Request::CopyFail(_) => {}
                request => is_skipping = !self.attempt(|this| this.extended(request))?,
            }
        }
    }

    /// Does work that may be cancelled. Says whether it succeeded; if not, the client has been told why.
    fn attempt(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<bool> {
        self.client.begin_work(self.settings.statement_timeout);
        let (outcome, stop) = (work(self), self.client.end_work());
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
        let commands = read(sql)?;
        for (index, command) in commands.iter().enumerate() {
            self.client.check()?;
            self.client.begin_work(self.settings.statement_timeout);
            let mut state = self.start(command, &[], index + 1 < commands.len())?;
            let formats = self.formats_of(command);
            if let Some(schema) = self.schema_of(&state)? {
                self.send_columns(&schema, &formats)?;
            }
            self.proceed(&mut state, &formats, None)?;
        }
        Ok(())
    }

    /// Ends a round of messages, and with it any transaction that only the round began.
    fn ready(&mut self) -> Result<()> {
        self.attempt(Self::settle)?;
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
    let (session, warnings) = (Session::open(&context.engine, context.access.clone()), warnings.clone());
    session.engine().on_warning(move |warning| warnings.lock().push(warning));
    session
}

/// The statements of a client's text, of which there is at least an empty one.
pub fn read(sql: &str) -> Result<Vec<Command>> {
    if sql.len() > MAX_SQL_BYTES {
        let message = format!("the SQL is longer than the limit of {} MB", MAX_SQL_BYTES >> 20);
        return Err(ClientError::new(code::LIMIT, message).hint("load many rows with COPY"));
    }
    let (mut commands, mut counted_bytes, mut before) = (vec![], 0, 0);
    for tokens in lexer::statements(sql).0 {
        before += sql[counted_bytes..tokens[0].start].chars().count();
        counted_bytes = tokens[0].start;
        commands.push(Command::read(sql, &tokens, before)?);
    }
    Ok(if commands.is_empty() { vec![Command::Empty] } else { commands })
}
