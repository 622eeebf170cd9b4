//! Functions and aggregates that are written in Rust.

use std::any::Any;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tailrace_common::{Error, Result, types};
use tailrace_expr::user::{Accumulate, Body, Folding};

use super::engine::Engine;

/// The state of an aggregate function, whose default is that of no rows.
///
/// Rows are added to many states on many threads, and those are merged in any order. States go between threads and into
/// checkpoints as Serde writes them, so a type whose fields change needs a new name in SQL. A panic fails the query.
///
/// ```
/// use std::sync::Arc;
///
/// use tailrace::arrow::array::{ArrayRef, AsArray, Int64Array};
/// use tailrace::arrow::datatypes::{DataType, Int64Type};
///
/// #[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
/// struct Squares(i64);
///
/// impl tailrace::Aggregate for Squares {
///     const INVERSE: Option<fn(&mut Self, &Self)> = Some(|sum, other| sum.0 -= other.0);
///
///     fn add(&mut self, args: &[ArrayRef], row: usize) {
///         self.0 += args[0].as_primitive::<Int64Type>().value(row).pow(2);
///     }
///
///     fn merge(&mut self, other: &Self) {
///         self.0 += other.0;
///     }
///
///     fn finish(states: Vec<Self>) -> ArrayRef {
///         Arc::new(Int64Array::from_iter_values(states.iter().map(|sum| sum.0)))
///     }
/// }
///
/// let engine = tailrace::Engine::new()?;
/// engine.create_aggregate::<Squares>("squares", &[DataType::Int64], DataType::Int64)?;
/// let batch = engine.sql("SELECT squares(n) FROM (VALUES (3), (4)) AS t(n)")?.next().unwrap()?;
/// assert_eq!(batch.column(0).as_primitive::<Int64Type>().value(0), 25);
/// # Ok::<(), tailrace::Error>(())
/// ```
pub trait Aggregate: Clone + Default + Serialize + DeserializeOwned + Send + 'static {
    /// Undoes a merge, if that can be done exactly. A view over a table can then take rows back without adding up the
    /// whole group again.
    const INVERSE: Option<fn(&mut Self, &Self)> = None;

    /// Adds one row of the arguments. This is not called for a row in which any argument is NULL.
    fn add(&mut self, args: &[ArrayRef], row: usize);

    /// Adds the rows of another state.
    fn merge(&mut self, other: &Self);

    /// Returns an array with the result of each state.
    fn finish(states: Vec<Self>) -> ArrayRef;
}

struct Erased<A>(A);

const SAME: &str = "the states of one aggregate have one type";

impl<A: Aggregate> Accumulate for Erased<A> {
    fn add(&mut self, args: &[ArrayRef], row: usize) {
        self.0.add(args, row)
    }

    fn merge(&mut self, other: &dyn Accumulate, is_inverse: bool) {
        let other: &Self = (other as &dyn Any).downcast_ref().expect(SAME);
        A::INVERSE.filter(|_| is_inverse).unwrap_or(A::merge)(&mut self.0, &other.0)
    }

    fn copy(&self) -> Box<dyn Accumulate> {
        Box::new(Erased(self.0.clone()))
    }

    fn write(&self) -> Result<Vec<u8>> {
        bincode::serialize(&self.0).map_err(|error| Error::data(format!("its state cannot be written: {error}")))
    }
}

fn folding<A: Aggregate>() -> Folding {
    Folding {
        empty: || Box::new(Erased(A::default())),
        read: |bytes| match bincode::deserialize::<A>(bytes) {
            Ok(state) => Ok(Box::new(Erased(state))),
            Err(error) => Err(Error::data(format!("its state cannot be read: {error}"))),
        },
        finish: |states| {
            let downcast = |state: Box<dyn Accumulate>| (state as Box<dyn Any>).downcast::<Erased<A>>().expect(SAME).0;
            A::finish(states.into_iter().map(downcast).collect())
        },
        has_inverse: A::INVERSE.is_some(),
    }
}

impl Engine {
    /// Makes a function callable in SQL, in the place of any of that name that is not built in.
    ///
    /// It gets an array for each parameter, NULLs and all, and gives one as long. It is called on several threads, and
    /// may be called again with some of the same rows, so it must give the same values for them. If it fails, the row
    /// that it fails on is a bad row.
    pub fn create_function(
        &self,
        name: &str,
        parameters: &[DataType],
        result: DataType,
        function: impl Fn(&[ArrayRef]) -> Result<ArrayRef, Box<dyn std::error::Error + Send + Sync>> + Send + Sync + 'static,
    ) -> Result<()> {
        self.create(name, parameters, result, Body::Scalar(Box::new(function)))
    }

    /// Makes an aggregate callable in SQL, as [`Engine::create_function`] does a function. It works in every window, in
    /// `OVER` and in views.
    pub fn create_aggregate<A: Aggregate>(&self, name: &str, parameters: &[DataType], result: DataType) -> Result<()> {
        self.create(name, parameters, result, Body::Aggregate(folding::<A>()))
    }

    fn create(&self, name: &str, parameters: &[DataType], result: DataType, body: Body) -> Result<()> {
        let zone = self.0.settings.lock().zone;
        if let Some(ty) = parameters.iter().find(|ty| types::canonical(ty, zone) != **ty) {
            let message = format!("SQL has no type that is stored as {ty}");
            return Err(Error::query(message).hint(format!("use {}", types::canonical(ty, zone))));
        }
        let database = &self.0.database;
        let result = types::canonical(&result, zone);
        tailrace_expr::register(&mut database.runtime.functions.lock(), name, parameters.to_vec(), result, body)?;
        database.cache.release_all();
        Ok(())
    }
}
