//! Scalar functions: our own first, then DataFusion's.
//!
//! A function is a name and a [`Bind`], which checks the arguments and returns the expression that
//! computes it. To add one, write its `Bind` and list it in the `FUNCTIONS` of its file.

pub mod arrays;
pub mod bytes;
pub mod cast;
mod conditional;
mod datafusion;
pub mod interval;
mod json;
mod legacy;
mod math;
pub(crate) mod nested;
pub mod order;
mod regex;
mod scalar;
pub mod strings;
pub mod time;
mod typing;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use tailrace_common::zone::Zone;
use tailrace_common::{Error, Result, types};

pub use self::conditional::in_list;
use crate::expr::{ColumnarValue, Expr};
use crate::user::Functions;

/// What a function may depend on besides its arguments.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Context {
    /// The session's time zone.
    pub zone: Zone,
    /// The value of `now()` in microseconds, if it stands still: in a query whose inputs end.
    pub now: Option<i64>,
    /// Those that users have registered.
    pub functions: Functions,
    /// Whether the statement was stored by the first release, and so binds as it did then.
    pub is_legacy: bool,
}

/// The function whose value is processing time.
pub const PROCTIME: &str = "proctime";

/// Builds a call from its arguments.
pub type Bind = fn(Vec<Expr>, &Context) -> Result<Expr>;

fn own() -> impl Iterator<Item = &'static (&'static str, Bind)> {
    [
        conditional::FUNCTIONS,
        math::FUNCTIONS,
        strings::FUNCTIONS,
        regex::FUNCTIONS,
        bytes::FUNCTIONS,
        json::FUNCTIONS,
        time::FUNCTIONS,
        time::parts::FUNCTIONS,
        time::patterns::FUNCTIONS,
        nested::FUNCTIONS,
        arrays::FUNCTIONS,
    ]
    .into_iter()
    .flatten()
}

/// Whether there is a function with this lower-case name.
pub fn exists(name: &str) -> bool {
    own().any(|(own, _)| *own == name) || datafusion::udf(name).is_some()
}

/// The name of every function that SQL can call by its name.
pub fn names() -> Vec<String> {
    let is_word = |name: &String| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    own().map(|(name, _)| name.to_string()).filter(is_word).chain(datafusion::names()).collect()
}

/// A call of the function with this lower-case name.
pub fn call(name: &str, args: Vec<Expr>, context: &Context) -> Result<Expr> {
    if context.is_legacy
        && let Some(call) = legacy::bind(name, args.clone(), context)?
    {
        return Ok(call);
    }
    let call = match own().find(|(own, _)| *own == name) {
        Some((_, bind)) => bind(args, context),
        None if let Some(function) = context.functions.scalar(name) => {
            function.fit(args).map(|args| function.apply(args))
        }
        None if math::is_real(name) => math::real(name, args, context),
        None => datafusion::bind(name, args, context),
    };
    call.map_err(|error| error.near(name))
}

/// Exactly `N` arguments, or an error that shows the `usage`.
fn exactly<const N: usize>(args: Vec<Expr>, usage: &str) -> Result<[Expr; N]> {
    args.try_into().map_err(|_| misuse(usage))
}

fn misuse(usage: &str) -> Error {
    let name = usage.split('(').next().unwrap_or(usage);
    Error::query(format!("wrong arguments for {name}")).hint(format!("write {usage}"))
}

/// An argument that must be text.
fn text(arg: Expr, usage: &str) -> Result<Expr> {
    match arg.ty {
        DataType::Utf8 | DataType::Null => arg.cast(&DataType::Utf8),
        _ => Err(misuse(usage).hint(format!("it takes TEXT, not {}; convert with CAST", types::name(&arg.ty)))),
    }
}

/// An argument as an array.
pub fn array(arg: &ColumnarValue, rows: usize) -> Result<ArrayRef> {
    arg.to_array(rows).map_err(Error::internal)
}
