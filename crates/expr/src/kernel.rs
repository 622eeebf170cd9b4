//! Functions over arrays, which run between compiled loops.
//!
//! A kernel that [`kernel!`](crate::kernel!) has made consists of code and of captured values that can be serialised,
//! so another process of the same build can rebuild it. Any other kernel runs only in the process that made it.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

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

/// A function over arrays. Kernels with the same name compute the same thing.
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
        self.name == other.name && (self.purity != Purity::Volatile || Arc::ptr_eq(&self.body.run, &other.body.run))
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
type Pack = dyn Fn() -> Result<Vec<u8>> + Send + Sync;

/// A kernel's code, with the values that it has captured.
#[derive(Clone)]
pub struct Body {
    run: Arc<Run>,
    /// The source location that identifies the code, and a function that serialises the captured values.
    recipe: Option<(&'static str, Arc<Pack>)>,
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
        let recipe: Arc<Pack> = Arc::new(move || wire::pack(&*same));
        Body { run: Arc::new(move |args, rows| code(&given, args, rows)), recipe: Some((location, recipe)) }
    }

    /// Makes a body that captures something of this process, and so cannot be sent to another.
    pub fn local(run: impl Fn(&[ColumnarValue], usize) -> Result<ArrayRef> + Send + Sync + 'static) -> Body {
        Body { run: Arc::new(run), recipe: None }
    }

    /// Returns true if [`Body::local`] made this body, here or in the process that sent it.
    pub fn is_local(&self) -> bool {
        self.recipe.is_none()
    }
}

impl Portable for Body {
    type Form = Option<(String, Blob)>;

    fn to_form(&self) -> Result<Self::Form> {
        self.recipe.as_ref().map(|(location, pack)| Ok((location.to_string(), pack()?.into()))).transpose()
    }

    fn from_form(form: Self::Form) -> Result<Body> {
        let absent = || Error::internal("a function is not in this process");
        let Some((location, given)) = form else { return Ok(Body::local(move |_, _| Err(absent()))) };
        inventory::iter::<Maker>().find(|maker| maker.0 == location).ok_or_else(absent)?.1(&given)
    }
}
