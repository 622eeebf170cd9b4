//! Encodes values as integers or bytes that compare as the values do, and decodes them again.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array};
use arrow::compute::{SortOptions, take};
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{Float64Type, Int64Type};
use arrow::row::{RowConverter, SortField};
use tailrace_common::wire::{Portable, Wire};
use tailrace_common::{Result, types};

use super::array;
use crate::expr::{Expr, Kind};
use crate::sort_key::SortKey;
use crate::{Kernel, Purity, kernel};

/// Returns an integer that compares as a double does. -0.0 equals 0.0, and all NaNs are equal and the greatest.
#[inline]
pub fn float_ordinal(value: f64) -> i64 {
    flip(if value.is_nan() { f64::NAN.abs() } else { value + 0.0 }.to_bits() as i64)
}

/// Returns the double that has this [`float_ordinal`].
#[inline]
pub fn float_of_ordinal(ordinal: i64) -> f64 {
    f64::from_bits(flip(ordinal) as u64)
}

#[inline]
fn flip(bits: i64) -> i64 {
    bits ^ ((bits >> 63) & i64::MAX)
}

/// Returns a BIGINT expression that compares as `value` does, if the value's type has such an encoding.
pub fn ordinal(value: &Expr) -> Result<Option<Expr>> {
    let value = value.clone();
    Ok(Some(match value.ty {
        Boolean => value.cast(&Int64)?,
        Float32 | Float64 => Expr::call(
            "ordinal",
            Purity::Total,
            [value.cast(&Float64)?],
            Int64,
            kernel!(|args, rows| {
                Ok(Arc::new(array(&args[0], rows)?.as_primitive::<Float64Type>().unary::<_, Int64Type>(float_ordinal)))
            }),
        ),
        Decimal128(..=18, _) => value.retype(Int64),
        _ if types::integer_range(&value.ty).is_some() => value.retype(Int64),
        _ => return Ok(None),
    }))
}

/// Decodes an [`ordinal`] to a value of type `ty`.
pub(crate) fn from_ordinal(ordinal: Expr, ty: &DataType) -> Result<Expr> {
    match ty {
        Boolean => ordinal.cast(ty),
        Float32 | Float64 => Expr::call(
            "float",
            Purity::Total,
            [ordinal],
            Float64,
            kernel!(|args, rows| {
                Ok(Arc::new(
                    array(&args[0], rows)?.as_primitive::<Int64Type>().unary::<_, Float64Type>(float_of_ordinal),
                ))
            }),
        )
        .cast(ty),
        _ => Ok(ordinal.retype(ty.clone())),
    }
}

/// How the name of a kernel that packs rows spells each field's direction: ascending or descending, and then whether
/// NULL is first.
const DIRECTIONS: [&str; 4] = ["a", "an", "d", "dn"];

/// An encoding of sort keys and then a value, as bytes that compare as the keys do. The value can be decoded from them.
#[derive(Clone)]
pub struct Packing {
    pub(crate) packer: Wire<Packer>,
    /// The expression for each row's bytes, which are never NULL.
    pub packed: Expr,
    ty: DataType,
}

impl Packing {
    /// Packs `value` behind `keys`.
    pub fn new(keys: &[SortKey], value: Expr) -> Result<Packing> {
        let mut args = vec![];
        let mut fields = vec![];
        let mut name = String::from("pack");
        let last = SortKey::ascending(value.clone());
        for (index, SortKey { value, descending, nulls_first }) in keys.iter().cloned().chain([last]).enumerate() {
            let is_float_key = index < keys.len() && value.ty.is_floating();
            let value = ordinal(&value)?.filter(|_| is_float_key).unwrap_or(value);
            fields.push((Wire(value.ty.clone()), descending, nulls_first));
            name = format!("{name}_{}", DIRECTIONS[2 * usize::from(descending) + usize::from(nulls_first)]);
            args.push(value);
        }
        let packer = Wire(Packer::from_form(fields)?);
        let pack = kernel!(packer.clone(), |packer: &Wire<Packer>, args, rows| {
            let columns = args.iter().map(|arg| array(arg, rows)).collect::<Result<Vec<_>>>()?;
            Ok(Arc::new(packer.converter.convert_columns(&columns)?.try_into_binary()?))
        });
        Ok(Packing { packer, packed: Expr::call(&name, Purity::Total, args, Binary, pack), ty: value.ty })
    }

    /// If an expression is the `packed` of some packing, returns its kernel, and for each field whether it descends and
    /// whether NULL is first.
    pub(crate) fn directions(packed: &Expr) -> Option<(&Kernel, Vec<(bool, bool)>)> {
        let Kind::Call(kernel) = &packed.kind else { return None };
        let direction = |word| DIRECTIONS.iter().position(|known| *known == word).map(|at| (at >= 2, at % 2 == 1));
        let words = kernel.name.strip_prefix("pack_").filter(|_| !kernel.body.is_local())?;
        Some((kernel, words.split('_').map(direction).collect::<Option<_>>()?))
    }

    /// Returns the expression that decodes the value from packed rows. NULL stays NULL.
    pub fn unpack(&self, packed: Expr) -> Expr {
        let unpack =
            kernel!(self.packer.clone(), |packer: &Wire<Packer>, args, rows| packer.values(&array(&args[0], rows)?));
        Expr::call("unpack", Purity::Total, [packed], self.ty.clone(), unpack)
    }
}

/// Converts between columns and packed rows.
#[derive(Clone)]
pub(crate) struct Packer {
    fields: <Packer as Portable>::Form,
    converter: Arc<RowConverter>,
}

impl Packer {
    /// Decodes the value of each packed row.
    pub fn values(&self, packed: &dyn Array) -> Result<ArrayRef> {
        let packed = packed.as_binary::<i32>();
        let parser = self.converter.parser();
        let mut columns = self.converter.convert_rows(packed.iter().flatten().map(|row| parser.parse(row)))?;
        let values = columns.swap_remove(columns.len() - 1);
        let mut next = 0..;
        Ok(take(&values, &packed.iter().map(|row| row.and_then(|_| next.next())).collect::<UInt32Array>(), None)?)
    }
}

impl Portable for Packer {
    /// Each column's type, whether it descends, and whether NULL is first.
    type Form = Vec<(Wire<DataType>, bool, bool)>;

    fn to_form(&self) -> Result<Self::Form> {
        Ok(self.fields.clone())
    }

    fn from_form(fields: Self::Form) -> Result<Packer> {
        let field = |(Wire(ty), descending, nulls_first)| {
            SortField::new_with_options(ty, SortOptions { descending, nulls_first })
        };
        Ok(Packer { converter: RowConverter::new(fields.iter().cloned().map(field).collect())?.into(), fields })
    }
}
