//! The functions and aggregates that users register.

mod state;

use std::any::Any;
use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::DataType;
use tailrace_common::wire::Portable;
use tailrace_common::{Error, Result, types};

pub use self::state::State;
use crate::expr::Expr;
use crate::{Purity, aggregate, functions, kernel};

/// The state of a user's aggregate. Another that it is given is of the same aggregate.
pub trait Accumulate: Any + Send {
    /// Takes in a row.
    fn add(&mut self, args: &[ArrayRef], row: usize);
    /// Takes in another's rows, or with `is_inverse` takes them back.
    fn merge(&mut self, other: &dyn Accumulate, is_inverse: bool);
    /// The same again.
    fn copy(&self) -> Box<dyn Accumulate>;
    /// As [`Folding::read`] takes it.
    fn write(&self) -> Result<Vec<u8>>;
}

/// What an aggregate does besides changing a state.
#[derive(Clone, Copy)]
pub struct Folding {
    /// The state of no rows.
    pub empty: fn() -> Box<dyn Accumulate>,
    /// A state that has been written.
    pub read: fn(&[u8]) -> Result<Box<dyn Accumulate>>,
    /// A result for each state.
    pub finish: fn(Vec<Box<dyn Accumulate>>) -> ArrayRef,
    /// Whether a merge can be taken back.
    pub has_inverse: bool,
}

/// What a scalar function is.
pub type Kernel = dyn Fn(&[ArrayRef]) -> Result<ArrayRef, Box<dyn std::error::Error + Send + Sync>> + Send + Sync;

/// What a function does.
pub enum Body {
    /// It gives a value for each row.
    Scalar(Box<Kernel>),
    /// It gives one for many.
    Aggregate(Folding),
}

struct Definition {
    name: String,
    /// How many of that name there were before it.
    version: usize,
    parameters: Vec<DataType>,
    result: DataType,
    body: Body,
}

/// A function or an aggregate.
#[derive(Clone)]
pub struct Function(Arc<Definition>);

/// An engine's, by lower-case name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Functions(Arc<BTreeMap<String, Function>>);

impl Functions {
    /// Adds one, in the place of any with its name. What has been planned keeps that.
    pub fn add(&mut self, name: &str, parameters: Vec<DataType>, result: DataType, body: Body) -> Result<()> {
        let name = name.to_lowercase();
        if functions::exists(&name)
            || aggregate::names().chain(aggregate::WINDOW_FUNCTIONS.iter().copied()).any(|own| own == name)
        {
            return Err(Error::query(format!("the function \"{name}\" is built in"))
                .hint("choose another name")
                .coded("42723"));
        }
        if parameters.is_empty() {
            return Err(Error::query(format!("the function \"{name}\" needs at least one parameter")));
        }
        let version = self.0.get(&name).map_or(0, |earlier| earlier.0.version + 1);
        let function = Function(Definition { name: name.clone(), version, parameters, result, body }.into());
        Arc::make_mut(&mut self.0).insert(name, function);
        Ok(())
    }

    /// The scalar function of a name.
    pub fn scalar(&self, name: &str) -> Option<&Function> {
        self.0.get(name).filter(|own| own.folding().is_none())
    }

    /// The aggregate of a name.
    pub fn aggregate(&self, name: &str) -> Option<&Function> {
        self.0.get(name).filter(|own| own.folding().is_some())
    }
}

impl Portable for Function {
    type Form = ();

    fn to_form(&self) -> Result<()> {
        Err(Error::unsupported("a user's aggregate on a cluster"))
    }

    fn from_form((): ()) -> Result<Function> {
        Err(Error::unsupported("a user's aggregate on a cluster"))
    }
}

/// Runs a user's code, and gives what it says if it panics.
fn guarded<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        message.unwrap_or("it panicked").into()
    })
}

impl Function {
    /// Its name in plans, where equal names stand for equal work.
    pub fn label(&self) -> String {
        if self.0.version == 0 { self.0.name.clone() } else { format!("{}#{}", self.0.name, self.0.version + 1) }
    }

    /// The type of its values.
    pub fn result(&self) -> &DataType {
        &self.0.result
    }

    fn folding(&self) -> Option<Folding> {
        if let Body::Aggregate(folding) = self.0.body { Some(folding) } else { None }
    }

    /// Whether it is an aggregate that can take rows back.
    pub fn has_inverse(&self) -> bool {
        self.folding().is_some_and(|folding| folding.has_inverse)
    }

    /// Arguments as the types of its parameters.
    pub(crate) fn fit(&self, args: Vec<Expr>) -> Result<Vec<Expr>> {
        let Definition { name, parameters, .. } = &*self.0;
        let usage = || format!("write {name}({})", Vec::from_iter(parameters.iter().map(types::name)).join(", "));
        let fits = |(arg, ty): (&Expr, &DataType)| arg.as_text().is_some() || types::common(&arg.ty, ty).is_some();
        if args.len() != parameters.len() || !args.iter().zip(parameters).all(fits) {
            return Err(Error::query(format!("wrong arguments for {name}")).hint(usage()).near(name));
        }
        args.into_iter().zip(parameters).map(|(arg, ty)| arg.cast(ty).map_err(|error| error.hint(usage()))).collect()
    }

    /// A call of a scalar function, or else the results of an aggregate's written states.
    pub(crate) fn apply(&self, args: Vec<Expr>) -> Expr {
        let own = self.clone();
        Expr::call(
            &self.label(),
            Purity::Fallible,
            args,
            self.0.result.clone(),
            kernel::Body::local(move |args, rows| {
                let args =
                    args.iter().map(|arg| types::decoded(&functions::array(arg, rows)?)).collect::<Result<Vec<_>>>()?;
                let Definition { name, result, body, .. } = &*own.0;
                let values = guarded(|| match body {
                    Body::Scalar(kernel) => kernel(&args).map_err(|error| error.to_string()),
                    Body::Aggregate(folding) => {
                        let states = args[0].as_binary::<i32>().iter().map(|bytes| State::read(&own, bytes).0);
                        let states = states.map(|state| Ok(state?.unwrap_or_else(folding.empty)));
                        states.collect::<Result<_, String>>().map(folding.finish)
                    }
                });
                let failure =
                    |cause: String| Error::data(format!("the function {name} has failed: {cause}")).coded("38000");
                match values.flatten().map_err(failure)? {
                    values if values.len() == rows => {
                        let own = types::recast(&values, result).map_err(|error| failure(error.message().into()))?;
                        let may_be_cut =
                            result.is_integer() && values.data_type().is_numeric() && !values.data_type().is_integer();
                        if may_be_cut && *types::recast(&own, values.data_type())? != *values {
                            return Err(failure(format!("it gave a fraction for {}", types::name(result))));
                        }
                        Ok(own)
                    }
                    values => Err(failure(format!("it gave {} values for {rows} rows", values.len()))),
                }
            }),
        )
    }
}

impl PartialEq for Function {
    fn eq(&self, other: &Function) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Function {}

impl Hash for Function {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.name.hash(state);
    }
}

impl std::fmt::Debug for Function {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.label())
    }
}
