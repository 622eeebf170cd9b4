//! The extended protocol: prepared statements, and portals that bind them to values.
//!
//! The engine plans a statement with its values, so Parse only parses. Clients nearly always send Describe right before
//! Execute, and the two are then answered from one planning.

use std::cell::OnceCell;
use std::rc::Rc;

use arrow::datatypes::SchemaRef;
use pgwire::messages::PgWireFrontendMessage as Request;
use pgwire::messages::data::{NoData, ParameterDescription};
use pgwire::messages::extendedquery::{
    Bind, BindComplete, CloseComplete, Execute, Parse, ParseComplete, TARGET_TYPE_BYTE_STATEMENT as STATEMENT,
};
use tailrace::frontend::{Description, Parameter, Parsed};
use tailrace_sql::{Command, Statement};

use super::Connection;
use super::execute::{Execution, shown_setting};
use super::results::Formats;
use crate::error::{ClientError, Result, code};
use crate::values::{self, oid, parameter};

const MAX_STATEMENTS: usize = 10_000;
const MAX_PORTALS: usize = 1000;

/// A prepared statement.
pub struct Prepared {
    /// The client's text, in which errors have their positions.
    sql: String,
    /// The statement, unless the text is empty.
    parsed: Option<Parsed>,
    /// The type of each parameter, if the client declared one.
    declared: Vec<Option<u32>>,
    /// The type of each parameter as the engine inferred it, once the statement has been described.
    inferred: OnceCell<Vec<u32>>,
    /// The types of the columns, once the client has been told them.
    described_columns: OnceCell<Vec<u32>>,
}

/// A statement that is bound to its values, or a cursor.
pub struct Portal {
    /// The statement and its values, until the portal starts to run.
    bound: Option<(Rc<Prepared>, Vec<Parameter>)>,
    pub execution: Option<Execution>,
    pub formats: Formats,
    /// Whether the cursor was declared `WITH HOLD`, and so outlasts its transaction.
    pub is_held: bool,
}

impl Portal {
    pub fn cursor(execution: Execution, is_binary: bool, is_held: bool) -> Portal {
        Portal { bound: None, execution: Some(execution), formats: Formats::all(is_binary), is_held }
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
        let mut statements = super::parse(&parse.query).map_err(|error| error.within(&parse.query))?;
        let parsed = statements.pop();
        if !statements.is_empty() {
            return Err(ClientError::new(code::SYNTAX, "a prepared statement cannot be several statements"));
        }
        let mut declared: Vec<_> = parse.type_oids.into_iter().map(parameter::declared).collect();
        declared.resize(declared.len().max(parsed.as_ref().map_or(0, Parsed::parameter_count)), None);
        let prepared = Prepared {
            sql: parse.query,
            parsed,
            declared,
            inferred: OnceCell::new(),
            described_columns: OnceCell::new(),
        };
        self.statements.insert(name, prepared.into());
        self.wire.send(ParseComplete::new())
    }

    fn bind(&mut self, bind: Bind) -> Result<()> {
        let name = bind.portal_name.unwrap_or_default();
        let prepared = self.statement(&bind.statement_name.unwrap_or_default())?;
        self.portals.remove("");
        self.check_new_portal(&name)?;
        let given = bind.parameters.len();
        let wanted = prepared.declared.len();
        if given != wanted {
            let message = format!("the statement takes {wanted} parameters, but was given {given}");
            return Err(ClientError::new(code::PROTOCOL_VIOLATION, message));
        }
        let formats = Formats::new(&bind.parameter_format_codes)?;
        formats.check(given)?;
        let mut parameters = vec![];
        for (index, (bytes, declared)) in bind.parameters.iter().zip(&prepared.declared).enumerate() {
            let is_binary = formats.is_binary(index);
            let read = match declared {
                Some(oid) => parameter::typed(*oid, bytes.as_deref(), is_binary),
                None => parameter::undeclared(bytes.as_deref(), is_binary, || self.inferred(&prepared, index)),
            };
            parameters.push(read.map_err(|error| error.at(format!("parameter ${}", index + 1)))?);
        }
        let formats = Formats::new(&bind.result_column_format_codes)?;
        self.portals
            .insert(name, Portal { bound: Some((prepared, parameters)), execution: None, formats, is_held: false });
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

    /// Returns the type that the engine infers for a parameter.
    fn inferred(&self, prepared: &Prepared, index: usize) -> Result<u32> {
        if prepared.inferred.get().is_none() {
            self.describe(prepared)?;
        }
        Ok(prepared.inferred.get().and_then(|types| types.get(index).copied()).unwrap_or(oid::TEXT))
    }

    /// Returns the columns that a statement will have, and notes the types of its parameters.
    fn describe(&self, prepared: &Prepared) -> Result<Option<SchemaRef>> {
        let Some(parsed) = &prepared.parsed else { return Ok(None) };
        let has_columns = match parsed.statement() {
            statement if let Some(name) = shown_setting(statement) => return Ok(Some(self.show(name)?.schema())),
            Statement::Command(Command::Fetch { name, only_moves: false, .. }) => {
                return self.cursor_schema(name).map(Some);
            }
            Statement::Command(_) => false,
            _ => true,
        };
        let declared = Vec::from_iter(prepared.declared.iter().map(|oid| oid.and_then(parameter::type_for)));
        let Description { parameters, schema } =
            self.describe_in_engine(&parsed.inner(), &declared).map_err(|error| error.within(&prepared.sql))?;
        prepared.inferred.get_or_init(|| parameters.iter().map(values::oid_of).collect());
        Ok(schema.filter(|_| has_columns))
    }

    fn describe_statement(&mut self, name: &str) -> Result<()> {
        let prepared = self.statement(name)?;
        let schema = self.describe(&prepared)?;
        let oid =
            |(index, declared): (usize, &Option<u32>)| declared.map_or_else(|| self.inferred(&prepared, index), Ok);
        let oids = prepared.declared.iter().enumerate().map(oid).collect::<Result<_>>()?;
        self.wire.send(ParameterDescription::new(oids))?;
        prepared.described_columns.get_or_init(|| oids_of(schema.as_ref()));
        self.send_description(schema, &Formats::default())
    }

    fn describe_portal(&mut self, name: &str) -> Result<()> {
        let portal = self.take_portal(name)?;
        let schema = match (&portal.bound, &portal.execution) {
            (Some((prepared, _)), _) => self
                .describe(prepared)
                .inspect(|schema| _ = prepared.described_columns.set(oids_of(schema.as_ref())))?,
            (_, execution) => self.schema_of(execution.as_ref().unwrap_or(&Execution::Empty))?,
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

    /// Runs a portal, and first describes it if a Describe came right before. A portal that fails is closed.
    fn execute(&mut self, execute: Execute, describes: bool) -> Result<()> {
        let name = execute.name.unwrap_or_default();
        let mut portal = self.take_portal(&name)?;
        let mut must_describe = describes;
        if let Some((prepared, parameters)) = portal.bound.take() {
            // COPY sends messages of its own as it starts.
            let statement = prepared.parsed.as_ref().map(Parsed::statement);
            if describes
                && matches!(statement, Some(Statement::Command(Command::CopyIn { .. } | Command::CopyOut { .. })))
            {
                self.wire.send(NoData::new())?;
                must_describe = false;
            }
            let more_follow = self.wire.next_type() != Some(b'S');
            let start = |parsed: &Parsed| self.start(&parsed.with_values(parameters.into())?, more_follow);
            let started = prepared.parsed.as_ref().map_or(Ok(Execution::Empty), start);
            let execution = portal.execution.insert(started.map_err(|error| error.within(&prepared.sql))?);
            let oids = oids_of(self.schema_of(execution)?.as_ref());
            if describes {
                prepared.described_columns.get_or_init(|| oids);
            } else if prepared.described_columns.get().is_some_and(|described_columns| *described_columns != oids) {
                let error = ClientError::new(code::UNSUPPORTED, "cached plan must not change result type");
                return Err(error.hint("prepare the statement again"));
            }
        } else {
            self.refuse_if_failed()?;
        }
        let execution = portal.execution.get_or_insert(Execution::Empty);
        if must_describe {
            self.send_description(self.schema_of(execution)?, &portal.formats)?;
        }
        self.send_result(execution, &portal.formats, u64::try_from(execute.max_rows).ok().filter(|rows| *rows > 0))?;
        self.portals.insert(name, portal);
        Ok(())
    }
}

fn oids_of(schema: Option<&SchemaRef>) -> Vec<u32> {
    schema.iter().flat_map(|schema| schema.fields()).map(|field| values::oid_of(field.data_type())).collect()
}
