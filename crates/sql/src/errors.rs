//! DataFusion's errors in our words.

use datafusion_common::{DataFusionError, SchemaError};
use tailrace_plan::error::Anchor;
use tailrace_plan::{Error, ErrorKind, aggregate, functions, over};

use crate::names::Names;

/// Carries one of our errors through DataFusion's planner.
pub fn wrap(error: Error) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}

/// `declared` has the spelling of the columns that the query could mean.
pub fn translate(error: DataFusionError, declared: &[String]) -> Error {
    let error = error.iter().next().unwrap_or(&error);
    let anchor = error
        .diagnostic()
        .and_then(|diagnostic| diagnostic.span)
        .map(|span| Anchor::At(span.start.line, span.start.column));
    let mut root = error;
    while let DataFusionError::Context(_, inner) | DataFusionError::Diagnostic(_, inner) = root {
        root = inner;
    }
    let ours = match root {
        DataFusionError::External(inner) if let Some(ours) = inner.downcast_ref::<Error>() => return ours.clone(),
        DataFusionError::SchemaError(problem, _) => schema_error(problem, declared),
        DataFusionError::NotImplemented(message) => {
            let message = first_line(message);
            Error::new(
                ErrorKind::Unsupported,
                if message.contains("upport") { message } else { format!("not supported: {message}") },
            )
        }
        _ => plan_error(&first_line(&root.message())),
    };
    anchor.into_iter().fold(ours, Error::anchored)
}

/// Without the backtrace, and without the dump of a syntax tree that some messages end in.
fn first_line(message: &str) -> String {
    let line = message.lines().next().unwrap_or_default();
    line.split(" { ").next().unwrap_or(line).chars().take(300).collect()
}

fn schema_error(problem: &SchemaError, declared: &[String]) -> Error {
    let spelling =
        |name: &String| declared.iter().find(|declared| declared.to_lowercase() == *name).unwrap_or(name).clone();
    match problem {
        SchemaError::FieldNotFound { field, valid_fields } => {
            let mut names: Vec<String> = vec![];
            for name in valid_fields
                .iter()
                .filter(|column| !Names::is_made_up(&column.name))
                .map(|column| spelling(&column.name))
            {
                names.extend((!names.contains(&name)).then_some(name));
            }
            let error = Error::query(format!("column \"{}\" does not exist", field.flat_name())).coded("42703");
            let other = valid_fields.iter().find(|column| column.name == field.name);
            let error = if let Some(other) = other {
                error.hint(format!("did you mean \"{}\"?", other.flat_name()))
            } else {
                error.suggest(&field.name, names)
            };
            let error = if field.name.contains(' ') {
                error.hint("double quotes make a name; text takes single quotes")
            } else {
                error
            };
            match field.spans().first() {
                Some(span) => error.anchored(Anchor::At(span.start.line, span.start.column)),
                None => error.near(&field.name),
            }
        }
        SchemaError::AmbiguousReference { field } => Error::query(format!("column \"{}\" is ambiguous", field.name))
            .coded("42702")
            .hint("write its table before it, or give one of them another name")
            .near(&field.name),
        SchemaError::DuplicateQualifiedField { name, .. } | SchemaError::DuplicateUnqualifiedField { name } => {
            Error::query(format!("there are two columns \"{name}\""))
                .hint("give one of them, or its table, another name with AS")
                .near(name)
        }
    }
}

fn plan_error(message: &str) -> Error {
    let quoted = |mark: char| message.split(mark).nth(1).unwrap_or_default();
    if message.starts_with("Invalid function") {
        let name = quoted('\'');
        if over::FUNCTIONS.contains(&name) {
            return Error::query(format!("{name} needs OVER"))
                .hint("write OVER (PARTITION BY key ORDER BY time)")
                .near(name);
        }
        if crate::tokens::WINDOW_FUNCTIONS.contains(&name) {
            return Error::query(format!("{} stands in FROM", name.to_uppercase()))
                .hint("write FROM TUMBLE(table, time, size) ... GROUP BY window_start")
                .near(name);
        }
        let known = functions::names().into_iter().chain(aggregate::names().map(Into::into));
        return Error::query(format!("function \"{name}\" does not exist"))
            .coded("42883")
            .suggest(name, known)
            .near(name);
    }
    if message.contains("must appear in the GROUP BY") {
        let name = quoted('"').rsplit('.').next().unwrap_or_default();
        return Error::query(format!("column \"{name}\" must be in GROUP BY, or inside an aggregate")).near(name);
    }
    if message.contains("non-boolean predicate") {
        return Error::query("a condition must be BOOLEAN").hint("compare the value with something, as in x <> 0");
    }
    if message.to_lowercase().contains("aggregate function calls cannot be nested") {
        return Error::query("an aggregate cannot stand inside another").hint("compute the inner one in a subquery");
    }
    Error::query(message.replace(crate::names::MADE_UP, ""))
}
