//! A statement that is parsed once, and that a front end may inspect, describe and run any number of times.

use std::sync::Arc;

use tailrace_common::Result;
use tailrace_sql::{Located, Parameter, Parameters, Statement};

use crate::stack::with_large_stack;

/// A parsed statement, with the values of its parameters once it has been given some.
#[derive(Clone)]
pub struct Parsed {
    pub(super) text: Arc<tailrace_sql::Script>,
    pub(super) located: Arc<Located>,
    pub(super) values: Arc<[Parameter]>,
}

impl Parsed {
    /// Parses all the statements of `sql`.
    pub fn all(sql: &str) -> Result<Vec<Parsed>> {
        let (text, statements) = with_large_stack(|| tailrace_sql::Script::parse("SQL", sql))?;
        let text = Arc::new(text);
        let parsed = |located| Parsed { text: text.clone(), located: Arc::new(located), values: Arc::default() };
        Ok(statements.into_iter().map(parsed).collect())
    }

    /// Returns the statement's syntax.
    pub fn statement(&self) -> &Statement {
        &self.located.statement
    }

    /// Returns the number of parameters that the statement's text has.
    pub fn parameter_count(&self) -> usize {
        self.text.parameters()
    }

    /// Returns the statement with these values for its parameters. It fails if they are too few.
    pub fn with_values(&self, values: Arc<[Parameter]>) -> Result<Parsed> {
        if self.located.has_parameters {
            self.text.check_parameters(values.len())?;
        }
        let located = with_large_stack(|| self.text.with_literals(&self.located, &Parameters::new(values.clone())))?;
        Ok(Parsed { text: self.text.clone(), located: located.map_or_else(|| self.located.clone(), Arc::new), values })
    }

    /// Returns the statement inside a `DECLARE` or a `COPY TO STDOUT`, or else this statement itself.
    pub fn inner(&self) -> Parsed {
        let inner = with_large_stack(|| self.located.inner());
        Parsed { located: inner.map_or_else(|| self.located.clone(), Arc::new), ..self.clone() }
    }
}
