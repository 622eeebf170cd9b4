//! The extended protocol: prepared statements, and portals that bind them to values.
//!
//! The engine plans a statement with its values, so Parse only keeps the text. Clients nearly always
//! send Describe right before Execute, and the two are then answered from one planning.

use std::cell::OnceCell;
use std::rc::Rc;

use arrow::datatypes::{DataType, SchemaRef};
use pgwire::messages::PgWireFrontendMessage as Request;
use pgwire::messages::data::{NoData, ParameterDescription};
use pgwire::messages::extendedquery::{
    Bind, BindComplete, CloseComplete, Execute, Parse, ParseComplete, TARGET_TYPE_BYTE_STATEMENT as STATEMENT,
};
use tailrace::door::{Description, Parameter};

use super::Connection;
use super::execute::Execution;
use super::placeholders;
use super::results::Formats;
use crate::command::Command;
use crate::error::{ClientError, Result, code};
use crate::values::{self, parameter};

const MAX_STATEMENTS: usize = 10_000;
const MAX_PORTALS: usize = 1000;

pub struct Prepared {
    command: Command,
    /// The type of each parameter, where the client gave one.
    declared: Vec<Option<u32>>,
    /// The types that the engine found for the parameters, once it has been asked.
    inferred: OnceCell<Vec<Option<DataType>>>,
    /// The types of the columns, once the client has been told them.
    promised: OnceCell<Vec<u32>>,
}

pub struct Portal {
    /// What it runs, until it starts.
    bound: Option<(Rc<Prepared>, Vec<Parameter>)>,
    pub state: Option<Execution>,
    pub formats: Formats,
    /// Whether it outlasts its transaction.
    pub is_held: bool,
}

impl Portal {
    pub fn cursor(state: Execution, is_binary: bool, is_held: bool) -> Portal {
        Portal { bound: None, state: Some(state), formats: Formats::all(is_binary), is_held }
    }
}

impl Connection<'_> {
    pub fn extended(&mut self, request: Request) -> Result<()> {
        match request {
            Request::Parse(parse) => self.parse(parse),
            Request::Bind(bind) => self.bind(bind),
            Request::Describe(what) if what.target_type == STATEMENT => {
                self.describe_statement(&what.name.unwrap_or_default())
            }
            Request::Describe(what) if self.wire.next_type() == Some(b'E') => match self.wire.receive()? {
                Request::Execute(execute) if execute.name == what.name => self.execute(execute, true),
                next => self.describe_portal(&what.name.unwrap_or_default()).and_then(|()| self.extended(next)),
            },
            Request::Describe(what) => self.describe_portal(&what.name.unwrap_or_default()),
            Request::Execute(execute) => self.execute(execute, false),
            Request::Close(what) => {
                match (what.target_type, what.name.unwrap_or_default()) {
                    (STATEMENT, name) => drop(self.statements.remove(&name)),
                    (_, name) => drop(self.portals.remove(&name)),
                }
                self.wire.send(CloseComplete::new())
            }
            _ => Err(ClientError::fatal(code::PROTOCOL_VIOLATION, "the message has no place here")),
        }
    }

    pub fn statement(&self, name: &str) -> Result<Rc<Prepared>> {
        let missing = || ClientError::new(code::NO_STATEMENT, format!("prepared statement \"{name}\" does not exist"));
        self.statements.get(name).cloned().ok_or_else(missing)
    }

    fn parse(&mut self, parse: Parse) -> Result<()> {
        let name = parse.name.unwrap_or_default();
        self.statements.remove("");
        if self.statements.contains_key(&name) {
            return Err(ClientError::new(
                code::DUPLICATE_STATEMENT,
                format!("prepared statement \"{name}\" already exists"),
            ));
        }
        if self.statements.len() >= MAX_STATEMENTS && !name.is_empty() {
            let message = format!("a connection has {MAX_STATEMENTS} prepared statements at most");
            return Err(ClientError::new(code::LIMIT, message));
        }
        let Ok([command]) = <[Command; 1]>::try_from(super::read(&parse.query)?) else {
            return Err(ClientError::new(code::SYNTAX, "a prepared statement cannot be several statements"));
        };
        let mut declared: Vec<_> = parse.type_oids.into_iter().map(parameter::declared).collect();
        declared.resize(declared.len().max(placeholders::count(&parse.query)?), None);
        let prepared = Prepared { command, declared, inferred: OnceCell::new(), promised: OnceCell::new() };
        self.statements.insert(name, prepared.into());
        self.wire.send(ParseComplete::new())
    }

    fn bind(&mut self, bind: Bind) -> Result<()> {
        let (name, prepared) =
            (bind.portal_name.unwrap_or_default(), self.statement(&bind.statement_name.unwrap_or_default())?);
        self.portals.remove("");
        self.check_new_portal(&name)?;
        let (given, wanted) = (bind.parameters.len(), prepared.declared.len());
        if given != wanted {
            let message = format!("the statement takes {wanted} parameters, but was given {given}");
            return Err(ClientError::new(code::PROTOCOL_VIOLATION, message));
        }
        let formats = Formats::new(&bind.parameter_format_codes)?;
        formats.check(given)?;
        let mut parameters = vec![];
        for (index, (bytes, declared)) in bind.parameters.iter().zip(&prepared.declared).enumerate() {
            let (bytes, is_binary) = (bytes.as_deref(), formats.is_binary(index));
            let read = match (declared, bytes) {
                (Some(oid), _) => parameter::typed(*oid, bytes, is_binary, self.settings.get("timezone")?.1),
                (None, Some(bytes)) if is_binary || parameter::depends_on_type(bytes) => {
                    parameter::inferred(self.inferred(&prepared, index)?.as_ref(), bytes, is_binary)
                }
                (None, _) => parameter::untyped(bytes),
            };
            parameters.push(read.map_err(|error| error.at(format!("parameter ${}", index + 1)))?);
        }
        let formats = Formats::new(&bind.result_column_format_codes)?;
        self.portals.insert(name, Portal { bound: Some((prepared, parameters)), state: None, formats, is_held: false });
        self.wire.send(BindComplete::new())
    }

    pub fn check_new_portal(&self, name: &str) -> Result<()> {
        if self.portals.contains_key(name) {
            return Err(ClientError::new(code::DUPLICATE_CURSOR, format!("cursor \"{name}\" already exists")));
        }
        if self.portals.len() >= MAX_PORTALS && !name.is_empty() {
            return Err(ClientError::new(code::LIMIT, format!("a connection has {MAX_PORTALS} cursors at most")));
        }
        Ok(())
    }

    fn inferred(&self, prepared: &Prepared, index: usize) -> Result<Option<DataType>> {
        if prepared.inferred.get().is_none() {
            self.describe(prepared)?;
        }
        Ok(prepared.inferred.get().and_then(|types| types.get(index)?.clone()))
    }

    /// The columns that a statement will have. The types of its parameters are noted on the way.
    fn describe(&self, prepared: &Prepared) -> Result<Option<SchemaRef>> {
        let query = match &prepared.command {
            Command::Engine(query) | Command::Declare { query, .. } | Command::CopyOut(query, _) => query,
            Command::Show(name) => return Ok(Some(self.show(name)?.schema())),
            Command::Fetch { name, only_moves: false, .. } => return self.cursor_schema(name).map(Some),
            _ => return Ok(None),
        };
        let Description { mut parameters, schema } =
            self.describe_query(&placeholders::with_casts(query, &prepared.declared))?;
        parameters.resize(prepared.declared.len(), None);
        placeholders::fill_types(&query.sql, &mut parameters);
        prepared.inferred.get_or_init(|| parameters);
        Ok(schema.filter(|_| matches!(prepared.command, Command::Engine(_))))
    }

    fn describe_statement(&mut self, name: &str) -> Result<()> {
        let prepared = self.statement(name)?;
        let schema = self.describe(&prepared)?;
        let oid = |(index, declared): (usize, &Option<u32>)| match declared {
            Some(oid) => Ok(*oid),
            None => Ok(values::oid_of(&self.inferred(&prepared, index)?.unwrap_or(DataType::Utf8))),
        };
        let oids = prepared.declared.iter().enumerate().map(oid).collect::<Result<_>>()?;
        self.wire.send(ParameterDescription::new(oids))?;
        prepared.promised.get_or_init(|| oids_of(schema.as_ref()));
        self.send_description(schema, &Formats::default())
    }

    fn describe_portal(&mut self, name: &str) -> Result<()> {
        let portal = self.take_portal(name)?;
        let schema = match (&portal.bound, &portal.state) {
            (Some((prepared, _)), _) => {
                self.describe(prepared).inspect(|schema| _ = prepared.promised.set(oids_of(schema.as_ref())))?
            }
            (_, state) => self.schema_of(state.as_ref().unwrap_or(&Execution::Empty))?,
        };
        self.send_description(schema, &portal.formats)?;
        self.portals.insert(name.into(), portal);
        Ok(())
    }

    fn send_description(&mut self, schema: Option<SchemaRef>, formats: &Formats) -> Result<()> {
        match schema {
            Some(schema) => self.send_columns(&schema, formats),
            None => self.wire.send(NoData::new()),
        }
    }

    /// A portal that fails is closed.
    fn execute(&mut self, execute: Execute, describes: bool) -> Result<()> {
        let name = execute.name.unwrap_or_default();
        let mut portal = self.take_portal(&name)?;
        let mut must_describe = describes;
        if let Some((prepared, parameters)) = portal.bound.take() {
            // COPY sends messages of its own as it starts.
            if describes && matches!(prepared.command, Command::CopyIn { .. } | Command::CopyOut(..)) {
                self.wire.send(NoData::new())?;
                must_describe = false;
            }
            let more_follow = self.wire.next_type() != Some(b'S');
            let state = portal.state.insert(self.start(&prepared.command, &parameters, more_follow)?);
            let oids = oids_of(self.schema_of(state)?.as_ref());
            if describes {
                prepared.promised.get_or_init(|| oids);
            } else if prepared.promised.get().is_some_and(|promised| *promised != oids) {
                let error = ClientError::new(code::UNSUPPORTED, "cached plan must not change result type");
                return Err(error.hint("prepare the statement again"));
            }
        } else {
            self.refuse_if_failed()?;
        }
        let state = portal.state.get_or_insert(Execution::Empty);
        if must_describe {
            self.send_description(self.schema_of(state)?, &portal.formats)?;
        }
        self.proceed(state, &portal.formats, u64::try_from(execute.max_rows).ok().filter(|rows| *rows > 0))?;
        self.portals.insert(name, portal);
        Ok(())
    }
}

fn oids_of(schema: Option<&SchemaRef>) -> Vec<u32> {
    schema.iter().flat_map(|schema| schema.fields()).map(|field| values::oid_of(field.data_type())).collect()
}
