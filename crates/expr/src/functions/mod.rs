//! Scalar functions. A name is looked up among ours first, and then among DataFusion's kernels.
//!
//! A function is a name and a [`Bind`], which checks the arguments and returns the expression that
//! computes it. To add one, write its `Bind` and list it in the `FUNCTIONS` of its file.

pub mod arrays;
pub mod bytes;
mod conditional;
mod datafusion;
mod json;
mod legacy;
mod math;
pub mod order;
mod regex;
mod rows;
mod scalar;
pub mod sizes;
pub mod strings;
pub mod time;
pub mod together;

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use arrow::datatypes::DataType;
use tailrace_common::zone::Zone;
use tailrace_common::{Error, Result, types};

pub use self::conditional::in_list;
use crate::expr::Expr;
pub use crate::expr::{cast, interval};
pub use crate::kernel::array;
use crate::user::Functions;

/// What a function may depend on besides its arguments.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Context {
    /// The session's time zone.
    pub zone: Zone,
    /// The value of `now()` in microseconds, if it is a constant, as it is in a query whose inputs are bounded.
    pub now: Option<i64>,
    /// Records that a function has used `now`.
    pub clock_use: ClockUse,
    /// The functions that users have registered.
    pub functions: Functions,
    /// Whether the statement was stored by the first release, and so binds as it did then.
    pub is_legacy: bool,
}

/// Records whether binding a statement has used the time at which it began. Its plan is then good for one run only.
///
/// Clones share the record. It is no part of what a statement means, so all records compare as equal.
#[derive(Clone, Debug, Default)]
pub struct ClockUse(Arc<AtomicBool>);

impl ClockUse {
    /// Notes that the time has been used.
    pub fn record(&self) {
        self.0.store(true, Relaxed);
    }

    /// Returns true if the time has been used.
    pub fn is_recorded(&self) -> bool {
        self.0.load(Relaxed)
    }
}

impl PartialEq for ClockUse {
    fn eq(&self, _: &ClockUse) -> bool {
        true
    }
}

impl Eq for ClockUse {}

impl Hash for ClockUse {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

/// The function whose value is processing time.
pub const PROCTIME: &str = "proctime";

/// Builds a call from its arguments.
pub type Bind = fn(Vec<Expr>, &Context) -> Result<Expr>;

fn ours() -> impl Iterator<Item = &'static (&'static str, Bind)> {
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
        rows::FUNCTIONS,
        arrays::FUNCTIONS,
    ]
    .into_iter()
    .flatten()
}

/// Returns true if there is a built-in scalar function with this lower-case name.
pub fn exists(name: &str) -> bool {
    ours().any(|(known, _)| *known == name) || datafusion::udf(name).is_some()
}

/// Returns the name of every scalar function that SQL can call by name.
pub fn names() -> Vec<String> {
    let is_word = |name: &String| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    ours().map(|(name, _)| name.to_string()).filter(is_word).chain(datafusion::names()).collect()
}

/// Binds a call of the function with this lower-case name.
pub fn call(name: &str, args: Vec<Expr>, context: &Context) -> Result<Expr> {
    if context.is_legacy
        && let Some(call) = legacy::bind(name, args.clone(), context)?
    {
        return Ok(call);
    }
    let call = match ours().find(|(known, _)| *known == name) {
        Some((_, bind)) => bind(args, context),
        None if let Some(function) = context.functions.scalar(name) => {
            function.fit(args).map(|args| function.apply(args))
        }
        None if math::is_real(name) => math::real(name, args, context),
        None => datafusion::bind(name, args, context),
    };
    call.map_err(|error| error.near(name))
}

/// Returns exactly `N` arguments, or an error that shows the `usage`.
fn exactly<const N: usize>(args: Vec<Expr>, usage: &str) -> Result<[Expr; N]> {
    args.try_into().map_err(|_| misuse(usage))
}

fn misuse(usage: &str) -> Error {
    let name = usage.split('(').next().unwrap_or(usage);
    Error::query(format!("wrong arguments for {name}")).hint(format!("write {usage}"))
}

/// Checks that an argument is text or NULL.
fn text(arg: Expr, usage: &str) -> Result<Expr> {
    match arg.ty {
        DataType::Utf8 | DataType::Null => arg.cast(&DataType::Utf8),
        _ => Err(misuse(usage).hint(format!("it takes TEXT, not {}; convert with CAST", types::name(&arg.ty)))),
    }
}
