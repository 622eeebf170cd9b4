//! Functions over arrays, which run between compiled loops.
//!
//! A kernel that [`kernel!`](crate::kernel!) has made consists of code and of captured values that can be serialised,
//! so another process of the same build can rebuild it. Any other kernel runs only in the process that made it.

use std::any::Any;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock};

use arrow::array::ArrayRef;
pub use datafusion_expr::ColumnarValue;
#[doc(hidden)]
pub use inventory;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tailrace_common::wire::{self, Blob, Portable};
use tailrace_common::{Error, Result};

/// What a planner may assume of a [`Kernel`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purity {
    /// The same arguments give the same value, and none gives an error.
    Total,
    /// The same arguments give the same value or the same error.
    Fallible,
    /// Each call may give another value.
    Volatile,
}

/// A function over arrays. Two kernels are equal if they have the same name, run the same code, and have captured the
/// same values. A volatile kernel equals only its own clones.
#[derive(Clone, Serialize, Deserialize)]
pub struct Kernel {
    /// The kernel's name in plans.
    pub name: String,
    /// What a planner may assume of the kernel.
    pub purity: Purity,
    /// The kernel's code.
    #[serde(with = "wire")]
    pub body: Body,
}

impl Kernel {
    /// Computes `rows` values. Fails if any row does.
    pub fn run(&self, args: &[ColumnarValue], rows: usize) -> Result<ArrayRef> {
        (self.body.run)(args, rows)
    }
}

impl PartialEq for Kernel {
    fn eq(&self, other: &Self) -> bool {
        let is_clone = Arc::ptr_eq(&self.body.run, &other.body.run);
        self.name == other.name
            && (is_clone || (self.purity != Purity::Volatile && self.body.identity == other.body.identity))
    }
}

impl Eq for Kernel {}

impl Hash for Kernel {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// Returns a kernel's argument as an array, in which a constant is repeated for each row.
pub fn array(arg: &ColumnarValue, rows: usize) -> Result<ArrayRef> {
    arg.to_array(rows).map_err(Error::internal)
}

type Run = dyn Fn(&[ColumnarValue], usize) -> Result<ArrayRef> + Send + Sync;
type Code<G> = fn(&G, &[ColumnarValue], usize) -> Result<ArrayRef>;

/// A kernel's code, with the values that it has captured.
#[derive(Clone)]
pub struct Body {
    run: Arc<Run>,
    identity: Identity,
}

/// The captured values of a kernel as bytes, which are computed when they are first needed.
type Captures = LazyLock<Result<Vec<u8>>, Box<dyn FnOnce() -> Result<Vec<u8>> + Send>>;

/// What determines the results of a [`Body`].
#[derive(Clone)]
enum Identity {
    /// The source location of the code, and the values that it has captured.
    Portable(&'static str, Arc<Captures>),
    /// The object of this process that the body was made from, if there is one.
    Local(Option<Arc<dyn Any + Send + Sync>>),
}

impl PartialEq for Identity {
    fn eq(&self, other: &Identity) -> bool {
        match (self, other) {
            (Identity::Portable(location, captures), Identity::Portable(other_location, other_captures)) => {
                location == other_location && matches!((&***captures, &***other_captures), (Ok(a), Ok(b)) if a == b)
            }
            (Identity::Local(Some(origin)), Identity::Local(Some(other))) => Arc::ptr_eq(origin, other),
            _ => false,
        }
    }
}

/// Makes a kernel's [`Body`]. Write `kernel!(|args, rows| ...)`, or `kernel!(given, |given: &Type, args, rows| ...)` to
/// capture a value.
#[macro_export]
macro_rules! kernel {
    (|$args:pat_param, $rows:pat_param| $values:expr) => {
        $crate::kernel!((), |_: &(), $args, $rows| $values)
    };
    ($given:expr, $code:expr) => {{
        const LOCATION: &str = concat!(module_path!(), ":", line!(), ":", column!());
        $crate::kernel::inventory::submit!($crate::kernel::Maker(LOCATION, |bytes| {
            Ok($crate::kernel::Body::new(LOCATION, tailrace_common::wire::unpack(bytes)?, $code))
        }));
        $crate::kernel::Body::new(LOCATION, $given, $code)
    }};
}

#[doc(hidden)]
pub struct Maker(pub &'static str, pub fn(&[u8]) -> Result<Body>);

inventory::collect!(Maker);

impl Body {
    #[doc(hidden)]
    pub fn new<G>(location: &'static str, given: G, code: Code<G>) -> Body
    where
        G: Serialize + DeserializeOwned + Send + Sync + 'static,
    {
        let given = Arc::new(given);
        let same = given.clone();
        let captures: Captures = LazyLock::new(Box::new(move || wire::pack(&*same)));
        let identity = Identity::Portable(location, captures.into());
        Body { run: Arc::new(move |args, rows| code(&given, args, rows)), identity }
    }

    /// Makes a body that captures something of this process, and so cannot be sent to another.
    pub fn local(run: impl Fn(&[ColumnarValue], usize) -> Result<ArrayRef> + Send + Sync + 'static) -> Body {
        Body { run: Arc::new(run), identity: Identity::Local(None) }
    }

    /// Declares that a local body's results depend only on `origin`, so that all bodies made from it are equal.
    pub fn made_from(self, origin: Arc<dyn Any + Send + Sync>) -> Body {
        Body { identity: Identity::Local(Some(origin)), ..self }
    }

    /// Returns true if [`Body::local`] made this body, here or in the process that sent it.
    pub fn is_local(&self) -> bool {
        matches!(self.identity, Identity::Local(_))
    }
}

impl Portable for Body {
    type Form = Option<(String, Blob)>;

    fn to_form(&self) -> Result<Self::Form> {
        let Identity::Portable(location, captures) = &self.identity else { return Ok(None) };
        Ok(Some((location.to_string(), LazyLock::force(captures).clone()?.into())))
    }

    fn from_form(form: Self::Form) -> Result<Body> {
        let absent = || Error::internal("a function is not in this process");
        let Some((location, given)) = form else { return Ok(Body::local(move |_, _| Err(absent()))) };
        inventory::iter::<Maker>().find(|maker| maker.0 == location).ok_or_else(absent)?.1(&given)
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::Int64Array;

    use super::*;

    fn kernel(purity: Purity, body: Body) -> Kernel {
        Kernel { name: "constant".into(), purity, body }
    }

    fn constant(value: i64) -> Body {
        kernel!(value, |value: &i64, _, rows| Ok(Arc::new(Int64Array::from_value(*value, rows))))
    }

    #[test]
    fn kernels_of_one_name_differ_by_what_they_capture() {
        let total = |body| kernel(Purity::Total, body);
        assert_eq!(total(constant(1)), total(constant(1)));
        assert_ne!(total(constant(1)), total(constant(2)));
        assert_eq!(total(constant(1)), total(Body::from_form(constant(1).to_form().unwrap()).unwrap()));
        assert_ne!(kernel(Purity::Volatile, constant(1)), kernel(Purity::Volatile, constant(1)));

        let local = || Body::local(|_, rows| Ok(Arc::new(Int64Array::new_null(rows))));
        let origin = Arc::new(1);
        assert_ne!(total(local()), total(local()));
        assert_eq!(total(local().made_from(origin.clone())), total(local().made_from(origin.clone())));
        assert_ne!(total(local().made_from(origin)), total(local().made_from(Arc::new(1))));
    }
}
