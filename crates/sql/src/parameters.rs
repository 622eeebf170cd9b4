//! The parameters `$1`, `$2` and so on of a statement: their values, their types, and the constants that they become.
//!
//! A caller may declare a parameter's type. If it does not, the first use that calls for a type decides it, as in
//! PostgreSQL. Until then the parameter is like a constant in quotes. A value is never read as SQL.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use arrow::datatypes::DataType;
use tailrace_common::error::quoted;
use tailrace_common::text::postgres::{Value, array, without_offset};
use tailrace_common::types::{self, MAX_DIGITS};
use tailrace_common::{Error, Result, find_or_push};
use tailrace_expr::functions::{self, Context, cast};
use tailrace_expr::{Body, Expr, Purity};
use tailrace_plan::instants::type_in_zone;

/// The value of a parameter.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Parameter {
    /// The value as `CAST` reads it, or `None` for NULL. An array whose type is declared is written in JSON.
    pub text: Option<String>,
    /// The declared type. Without one, the type is inferred from the statement.
    pub ty: Option<DataType>,
}

/// The parameters of one run of one statement, with the types that have been inferred for them so far.
#[derive(Default)]
pub struct Parameters {
    given: Arc<[Parameter]>,
    is_described: bool,
    inferred: Mutex<HashMap<usize, DataType>>,
    /// If the statement is planned for any values of these types, the placeholders that stand for them.
    placeholders: Option<Mutex<Vec<Placeholder>>>,
}

/// One way in which a plan that serves many runs uses a parameter.
#[derive(Clone, PartialEq)]
pub struct Placeholder {
    position: usize,
    read_as: Option<DataType>,
    /// The type of the value. That of a decimal depends on its digits, and a NULL may have none.
    pub ty: DataType,
}

const PLACEHOLDER: &str = "$";

impl Placeholder {
    /// Returns the index of the placeholder that an expression is, if it is one.
    pub fn index_of(expr: &Expr) -> Option<usize> {
        Some(expr.args.first().filter(|_| expr.calls(PLACEHOLDER))?.as_integer()? as usize)
    }

    /// Returns the constant that the placeholder stands for in a run, unless that has another type or cannot be read.
    pub fn value(&self, parameters: &Parameters, context: &Context) -> Option<Expr> {
        let constant = parameters.read(self.position, self.read_as.as_ref(), context).ok()?;
        Some(constant).filter(|constant| constant.ty == self.ty && constant.as_literal().is_some())
    }
}

impl Parameters {
    /// Returns the parameters of a statement that runs with these values.
    pub fn new(values: Arc<[Parameter]>) -> Parameters {
        Parameters { given: values, ..Parameters::default() }
    }

    /// Returns the parameters of a statement that is only described. `declared` has an entry for each of them.
    pub fn described(declared: &[Option<DataType>]) -> Parameters {
        let given = declared.iter().map(|ty| Parameter { text: None, ty: ty.clone() }).collect();
        Parameters { given, is_described: true, ..Parameters::default() }
    }

    /// Returns parameters that are bound as placeholders, so that the plan serves all values of the types that these
    /// have.
    pub fn generic(&self) -> Parameters {
        Parameters { placeholders: Some(Mutex::default()), ..Parameters::new(self.given.clone()) }
    }

    /// Returns the placeholders that planning has made of [generic](Parameters::generic) parameters.
    pub fn placeholders(&self) -> Vec<Placeholder> {
        self.placeholders.iter().flat_map(|all| all.lock().unwrap_or_else(PoisonError::into_inner).clone()).collect()
    }

    /// Returns the values that the statement was given.
    pub fn values(&self) -> &[Parameter] {
        &self.given
    }

    /// Returns each parameter's type, once the statement has been planned. A type that nothing has decided is TEXT.
    pub fn types(&self) -> Vec<DataType> {
        (0..self.given.len()).map(|position| self.ty(position).unwrap_or(DataType::Utf8)).collect()
    }

    /// Returns true if the statement is only described, so that its parameters have no values.
    pub(crate) fn is_described(&self) -> bool {
        self.is_described
    }

    fn inferred(&self) -> MutexGuard<'_, HashMap<usize, DataType>> {
        self.inferred.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn get(&self, position: usize) -> Result<&Parameter> {
        self.given.get(position).ok_or_else(|| no_value(&format!("${}", position + 1)))
    }

    /// Returns a parameter's type, if it has been declared or inferred.
    pub(crate) fn ty(&self, position: usize) -> Option<DataType> {
        self.given.get(position)?.ty.clone().or_else(|| self.inferred().get(&position).cloned())
    }

    /// Notes that a use of a parameter calls for the type `wanted`, and returns the type that this use has.
    ///
    /// PostgreSQL refuses `id = $1 OR name = $1`. Here the value is read again if its first type cannot serve.
    pub(crate) fn infer(&self, position: usize, wanted: &DataType) -> Option<DataType> {
        let is_declared = self.given.get(position).is_some_and(|parameter| parameter.ty.is_some());
        let Some(wanted) = parameter_type(wanted).filter(|_| !is_declared) else { return self.ty(position) };
        let first = self.inferred().entry(position).or_insert_with(|| wanted.clone()).clone();
        Some(if types::common(&first, &wanted).is_some() { first } else { wanted })
    }

    /// Returns the text of a parameter that stands for a path, an option or a setting.
    pub(crate) fn text(&self, position: usize) -> Result<&str> {
        self.get(position)?.text.as_deref().ok_or_else(|| {
            let fault = if self.is_described { "so the statement cannot be described" } else { "and cannot be NULL" };
            Error::query(format!("the parameter ${} is a path or an option, {fault}", position + 1)).coded("42P18")
        })
    }

    /// Returns a parameter as a constant of the type `ty`, or as a constant in quotes if it has no type.
    pub(crate) fn constant(&self, position: usize, ty: Option<&DataType>, context: &Context) -> Result<Expr> {
        let constant = self.read(position, ty, context)?;
        let Some(placeholders) = &self.placeholders else { return Ok(constant) };
        let mut placeholders = placeholders.lock().unwrap_or_else(PoisonError::into_inner);
        let placeholder = Placeholder { position, read_as: ty.cloned(), ty: constant.ty.clone() };
        let index = find_or_push(&mut placeholders, placeholder, PartialEq::eq);
        if constant.ty == DataType::Null {
            return Ok(constant);
        }
        let body = Body::local(|_, _| Err(Error::internal("a parameter has no value")));
        Ok(Expr::call(PLACEHOLDER, Purity::Volatile, [Expr::literal(index as i64)], constant.ty, body))
    }

    fn read(&self, position: usize, ty: Option<&DataType>, context: &Context) -> Result<Expr> {
        let parameter = self.get(position)?;
        let ty = ty.map(|ty| type_in_zone(ty, context.zone));
        match (&parameter.text, ty) {
            (Some(text), None | Some(DataType::Utf8)) => Ok(Expr::literal(text.as_str())),
            (None, None | Some(DataType::Utf8)) => Ok(Expr::null(&DataType::Null)),
            (None, Some(ty)) if self.is_described => Ok(sample(&ty)),
            (None, Some(ty)) => Ok(Expr::null(&ty)),
            (Some(text), Some(ty)) => {
                let constant = parameter.parse(text, &ty).and_then(|value| parameter.read(&value, &ty, context));
                constant.ok_or_else(|| unreadable(position, text, &ty))
            }
        }
    }

    /// Returns the elements of a parameter of the type `ty` as constants, if it is an array that has some.
    pub(crate) fn elements(&self, position: usize, ty: &DataType, context: &Context) -> Option<Vec<Expr>> {
        let parameter = self.given.get(position).filter(|_| self.placeholders.is_none())?;
        let DataType::List(item) = type_in_zone(ty, context.zone) else { return None };
        let Value::List(elements) = parameter.parse(parameter.text.as_ref()?, ty)? else { return None };
        let elements = elements.iter().map(|element| parameter.read(element, item.data_type(), context));
        elements.collect::<Option<Vec<_>>>().filter(|elements| !elements.is_empty())
    }
}

impl Parameter {
    /// Takes the parameter's text apart into its elements, if `ty` is an array.
    fn parse(&self, text: &str, ty: &DataType) -> Option<Value> {
        fn from_json(json: serde_json::Value) -> Value {
            match json {
                serde_json::Value::Null => Value::Null,
                serde_json::Value::String(text) => Value::Text(text),
                serde_json::Value::Array(elements) => Value::List(elements.into_iter().map(from_json).collect()),
                other => Value::Text(other.to_string()),
            }
        }
        match ty {
            DataType::List(_) if self.ty.is_some() => serde_json::from_str(text).ok().map(from_json),
            DataType::List(_) => array::parse(text),
            _ => Some(Value::Text(text.into())),
        }
    }

    /// Converts the parameter's value, or an element of it, to a constant of the type `ty`.
    fn read(&self, value: &Value, ty: &DataType, context: &Context) -> Option<Expr> {
        match (value, ty) {
            (Value::Null, _) => Some(Expr::null(ty)),
            (Value::List(elements), DataType::List(item)) => {
                let elements = elements.iter().map(|element| self.read(element, item.data_type(), context));
                let elements = elements.collect::<Option<Vec<_>>>()?;
                let is_empty = elements.is_empty();
                let array = functions::call("make_array", elements, context).ok()?;
                if is_empty { array.cast(ty).ok() } else { Some(array) }
            }
            (Value::List(_), _) => None,
            // The value keeps all its digits, so that it is not rounded to the column that it is compared with.
            (Value::Text(text), DataType::Decimal128(..)) if self.ty.is_none() => {
                Expr::literal(text.as_str()).cast(&decimal_type(value)).ok()
            }
            // JDBC sends every date and time with an offset, which PostgreSQL ignores for these types.
            (Value::Text(text), DataType::Date32 | DataType::Timestamp(_, None)) => {
                Expr::literal(without_offset(text).unwrap_or(text)).cast(ty).ok()
            }
            (Value::Text(text), _) => Expr::literal(text.as_str()).cast(ty).ok(),
        }
    }
}

/// Returns the type that a parameter gets where `wanted` is called for, unless no text can be read as that type.
fn parameter_type(wanted: &DataType) -> Option<DataType> {
    match wanted {
        DataType::Null | DataType::Struct(_) => None,
        // Clients are told that a TINYINT is an `int2`, so they may send any value of that type.
        DataType::Int8 => Some(DataType::Int16),
        DataType::List(item) => parameter_type(item.data_type()).map(types::array_of),
        _ => cast::can_convert(&DataType::Utf8, wanted).then(|| wanted.clone()),
    }
}

/// Returns a constant that stands for any value of a type while a statement is described. It is not NULL for numbers
/// and intervals, since a window's size and the like cannot be.
pub(crate) fn sample(ty: &DataType) -> Expr {
    let text = if *ty == types::INTERVAL { "1 day" } else { "1" };
    let is_sampled = *ty == types::INTERVAL || ty.is_numeric();
    is_sampled.then(|| Expr::literal(text).cast(ty).ok()).flatten().unwrap_or_else(|| Expr::null(ty))
}

/// Returns the narrowest DECIMAL that holds a number, or all the numbers of an array. If none does, it returns DOUBLE.
pub fn decimal_type(value: &Value) -> DataType {
    match digits(value) {
        Some((whole, places)) if whole + places <= MAX_DIGITS.into() => {
            DataType::Decimal128((whole + places).max(1) as u8, places as i8)
        }
        _ => DataType::Float64,
    }
}

/// Returns the most digits before and after the point, if all of a value's numbers are decimals.
fn digits(value: &Value) -> Option<(usize, usize)> {
    match value {
        Value::Null => Some((0, 0)),
        Value::List(elements) => elements.iter().try_fold((0, 0), |(most_whole, most_places), element| {
            digits(element).map(|(whole, places)| (whole.max(most_whole), places.max(most_places)))
        }),
        Value::Text(text) => {
            let text = text.trim().trim_start_matches(['-', '+']);
            let (number, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
            let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
            whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit()).then_some(())?;
            let shift = isize::from(exponent.parse::<i16>().ok()?);
            Some((
                whole.trim_start_matches('0').len().saturating_add_signed(shift),
                fraction.len().saturating_add_signed(-shift),
            ))
        }
    }
}

/// Returns the error for a placeholder, as it is written, that has no value.
pub(crate) fn no_value(placeholder: &str) -> Error {
    Error::query(format!("the parameter {placeholder} has no value"))
        .hint("parameters are $1, $2 and so on, and cannot stand in the columns of a table's definition")
        .coded("42P02")
}

fn unreadable(position: usize, text: &str, ty: &DataType) -> Error {
    let (value, ty) = (quoted(text.as_bytes()), types::name(ty));
    Error::query(format!("cannot read {value} as {ty}, which is the type of ${}", position + 1)).coded("22P02")
}
