//! Kernels that are written for one row, and give NULL if an argument is NULL.

use arrow::array::{
    Array, ArrayAccessor, BinaryArray, BooleanArray, Date32Array, Float64Array, Int32Array, Int64Array, StringArray,
};
use arrow::datatypes::DataType;
use tailrace_common::{Error, Result, types};

use super::{array, cast};
use crate::expr::Expr;
use crate::kernel::ColumnarValue;

pub(super) type Text = StringArray;
pub(super) type Bytes = BinaryArray;
pub(super) type Int = Int32Array;
pub(super) type BigInt = Int64Array;
pub(super) type Double = Float64Array;
pub(super) type Bool = BooleanArray;

/// The array that holds the values of an SQL type.
pub(super) trait Typed: Array + Clone + 'static {
    const TYPE: DataType;
}

macro_rules! typed {
    ($($array:ty: $ty:ident),+) => {$(impl Typed for $array { const TYPE: DataType = DataType::$ty; })+};
}
typed!(Text: Utf8, Bytes: Binary, Int: Int32, BigInt: Int64, Double: Float64, Bool: Boolean, Date32Array: Date32);

/// An argument of a kernel. A constant is held once, and not repeated for each row.
pub(super) struct Argument<A> {
    values: A,
    is_constant: bool,
}

impl<A: Typed> Argument<A> {
    /// Converts an argument that [`check`] has passed.
    pub fn new(arg: &ColumnarValue) -> Result<Argument<A>> {
        let is_constant = matches!(arg, ColumnarValue::Scalar(_));
        let values = match arg {
            ColumnarValue::Array(values) => values.clone(),
            constant => array(constant, 1)?,
        };
        let values = cast::convert(&values, &A::TYPE, false)?.as_any().downcast_ref::<A>().cloned();
        Ok(Argument { values: values.ok_or_else(|| Error::internal("an argument has the wrong type"))?, is_constant })
    }

    /// Converts the argument at `index`, or `default` if the call has too few arguments.
    pub fn optional(
        args: &[ColumnarValue],
        index: usize,
        default: impl Into<crate::expr::ScalarValue>,
    ) -> Result<Self> {
        Argument::new(args.get(index).unwrap_or(&ColumnarValue::Scalar(default.into())))
    }

    #[inline]
    pub fn get<'a>(&'a self, row: usize) -> Option<<&'a A as ArrayAccessor>::Item>
    where
        &'a A: ArrayAccessor,
    {
        let row = if self.is_constant { 0 } else { row };
        self.values.is_valid(row).then(|| ArrayAccessor::value(&&self.values, row))
    }
}

/// Checks a call's arguments against the types of its parameters, of which the first `required` must be given.
/// Constants in quotes take their parameter's type.
pub(super) fn check(name: &str, args: Vec<Expr>, parameters: &[DataType], required: usize) -> Result<Vec<Expr>> {
    let fits = |(arg, ty): (&Expr, &DataType)| {
        let is_wider = (arg.ty.is_integer() && ty.is_integer()) || (arg.ty.is_numeric() && ty.is_floating());
        arg.ty == *ty || arg.ty == DataType::Null || is_wider || arg.as_text().is_some()
    };
    if !(required..=parameters.len()).contains(&args.len()) || !args.iter().zip(parameters).all(fits) {
        let list = |types: &mut dyn Iterator<Item = &DataType>| Vec::from_iter(types.map(types::name)).join(", ");
        let error = Error::query(format!("{name} does not take ({})", list(&mut args.iter().map(|arg| &arg.ty))));
        return Err(error.hint(format!("it takes ({}); convert with CAST", list(&mut parameters.iter()))));
    }
    args.into_iter()
        .zip(parameters)
        .map(|(arg, ty)| if arg.as_text().is_some() { arg.cast(ty) } else { Ok(arg) })
        .collect()
}

/// Makes a call of a function that is written for one row: `scalar!("name", Total, args, |text: Text| -> Int { Some(1)
/// })`. The body sees no NULL and gives an `Option`. If the function is `Fallible`, the body may return an error with
/// `?`.
macro_rules! scalar {
    ($name:expr, $purity:ident, $args:expr, |$($arg:ident: $ty:ty),+| -> $result:ty $body:block) => {{
        use $crate::functions::scalar::{Argument, Typed, check};
        let parameters = [$(<$ty>::TYPE),+];
        let body = $crate::kernel!(|args, rows| {
            let [$($arg),+] = args else { return Err(tailrace_common::Error::internal("a call has the wrong arguments")) };
            $(let $arg = Argument::<$ty>::new($arg)?;)+
            let each = |row| -> tailrace_common::Result<_> {
                $(let Some($arg) = $arg.get(row) else { return Ok(None) };)+
                let value = $body;
                Ok(value)
            };
            Ok(std::sync::Arc::new((0..rows).map(each).collect::<tailrace_common::Result<$result>>()?))
        });
        check($name, $args, &parameters, parameters.len())
            .map(|args| Expr::call($name, $crate::Purity::$purity, args, <$result>::TYPE, body))
    }};
}
pub(super) use scalar;
