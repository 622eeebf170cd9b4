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
use crate::{Purity, kernel};

/// The state of a user's aggregate. Any other state that a method is given belongs to the same aggregate.
pub trait Accumulate: Any + Send {
    /// Adds a row.
    fn add(&mut self, args: &[ArrayRef], row: usize);
    /// Adds the rows of another state, or with `is_inverse` retracts them.
    fn merge(&mut self, other: &dyn Accumulate, is_inverse: bool);
    /// Returns a copy of the state.
    fn copy(&self) -> Box<dyn Accumulate>;
    /// Serialises the state, in the form that [`Folding::read`] takes.
    fn write(&self) -> Result<Vec<u8>>;
}

/// The operations of a user's aggregate that are not methods of its state.
#[derive(Clone, Copy)]
pub struct Folding {
    /// Makes the state of no rows.
    pub empty: fn() -> Box<dyn Accumulate>,
    /// Deserialises a state.
    pub read: fn(&[u8]) -> Result<Box<dyn Accumulate>>,
    /// Computes the aggregate's result for each state.
    pub finish: fn(Vec<Box<dyn Accumulate>>) -> ArrayRef,
    /// Whether rows can be retracted from a state.
    pub has_inverse: bool,
}

/// The code of a user's scalar function, which maps arrays of arguments to an array of results.
pub type Kernel = dyn Fn(&[ArrayRef]) -> Result<ArrayRef, Box<dyn std::error::Error + Send + Sync>> + Send + Sync;

/// The code of a user's function.
pub enum Body {
    /// A scalar function, which gives a value for each row.
    Scalar(Box<Kernel>),
    /// An aggregate, which gives one value for many rows.
    Aggregate(Folding),
}

struct Definition {
    name: String,
    /// How many functions were registered under this name before this one.
    version: usize,
    parameters: Vec<DataType>,
    result: DataType,
    body: Body,
}

/// A scalar function or an aggregate that a user has registered.
#[derive(Clone)]
pub struct Function(Arc<Definition>);

/// The functions that are registered with an engine, by their lower-case names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Functions(Arc<BTreeMap<String, Function>>);

impl Functions {
    /// Adds a function with a lower-case name, replacing any with that name. Statements that are already planned keep
    /// the old one.
    pub(crate) fn insert(&mut self, name: String, parameters: Vec<DataType>, result: DataType, body: Body) {
        let version = self.0.get(&name).map_or(0, |earlier| earlier.0.version + 1);
        let function = Function(Definition { name: name.clone(), version, parameters, result, body }.into());
        Arc::make_mut(&mut self.0).insert(name, function);
    }

    /// Returns the scalar function with this name.
    pub fn scalar(&self, name: &str) -> Option<&Function> {
        self.0.get(name).filter(|function| function.folding().is_none())
    }

    /// Returns the aggregate with this name.
    pub fn aggregate(&self, name: &str) -> Option<&Function> {
        self.0.get(name).filter(|function| function.folding().is_some())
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

/// Runs a user's code, and turns a panic into its message.
fn guarded<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        message.unwrap_or("it panicked").into()
    })
}

impl Function {
    /// Returns the function's name in plans. It includes the version, since equal names there stand for equal work.
    pub fn label(&self) -> String {
        if self.0.version == 0 { self.0.name.clone() } else { format!("{}#{}", self.0.name, self.0.version + 1) }
    }

    /// Returns the type of the function's results.
    pub fn result(&self) -> &DataType {
        &self.0.result
    }

    fn folding(&self) -> Option<Folding> {
        if let Body::Aggregate(folding) = self.0.body { Some(folding) } else { None }
    }

    /// Returns the types of the function's parameters.
    pub fn parameters(&self) -> &[DataType] {
        &self.0.parameters
    }

    /// Returns true if this is an aggregate from which rows can be retracted.
    pub fn has_inverse(&self) -> bool {
        self.folding().is_some_and(|folding| folding.has_inverse)
    }

    /// Checks a call's arguments, and converts them to the types of the parameters.
    pub(crate) fn fit(&self, args: Vec<Expr>) -> Result<Vec<Expr>> {
        let Definition { name, parameters, .. } = &*self.0;
        let usage = || format!("write {name}({})", Vec::from_iter(parameters.iter().map(types::name)).join(", "));
        let fits = |(arg, ty): (&Expr, &DataType)| arg.as_text().is_some() || types::common(&arg.ty, ty).is_some();
        if args.len() != parameters.len() || !args.iter().zip(parameters).all(fits) {
            return Err(Error::query(format!("wrong arguments for {name}")).hint(usage()).near(name));
        }
        args.into_iter().zip(parameters).map(|(arg, ty)| arg.cast(ty).map_err(|error| error.hint(usage()))).collect()
    }

    /// Makes a call of a scalar function. For an aggregate, makes the call that finishes its serialised states.
    pub(crate) fn apply(&self, args: Vec<Expr>) -> Expr {
        let function = self.clone();
        Expr::call(
            &self.label(),
            Purity::Fallible,
            args,
            self.0.result.clone(),
            kernel::Body::local(move |args, rows| {
                let args =
                    args.iter().map(|arg| types::decoded(&kernel::array(arg, rows)?)).collect::<Result<Vec<_>>>()?;
                let Definition { name, result, body, .. } = &*function.0;
                let values = guarded(|| match body {
                    Body::Scalar(kernel) => kernel(&args).map_err(|error| error.to_string()),
                    Body::Aggregate(folding) => {
                        let states = args[0].as_binary::<i32>().iter().map(|bytes| State::read(&function, bytes).0);
                        let states = states.map(|state| Ok(state?.unwrap_or_else(folding.empty)));
                        states.collect::<Result<_, String>>().map(folding.finish)
                    }
                });
                let failure =
                    |cause: String| Error::data(format!("the function {name} has failed: {cause}")).coded("38000");
                match values.flatten().map_err(failure)? {
                    values if values.len() == rows => {
                        let converted =
                            types::recast(&values, result).map_err(|error| failure(error.message().into()))?;
                        let may_be_cut =
                            result.is_integer() && values.data_type().is_numeric() && !values.data_type().is_integer();
                        if may_be_cut && *types::recast(&converted, values.data_type())? != *values {
                            return Err(failure(format!("it gave a fraction for {}", types::name(result))));
                        }
                        Ok(converted)
                    }
                    values => Err(failure(format!("it gave {} values for {rows} rows", values.len()))),
                }
            })
            .made_from(self.0.clone()),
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
