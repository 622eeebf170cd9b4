//! Converts Arrow's values to Python's, so that a result can be read with no other library.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::*;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use tailrace_common::types;

use crate::raised;

type Object<'py> = Bound<'py, PyAny>;

pub fn objects<'py>(py: Python<'py>, array: &ArrayRef) -> PyResult<Vec<Object<'py>>> {
    let (nulls, recast) = (array.logical_nulls(), |ty| types::recast(array, &ty).map_err(raised));
    let each = |value: &dyn Fn(usize) -> PyResult<Object<'py>>| {
        let is_valid = |row: usize| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row));
        (0..array.len()).map(|row| if is_valid(row) { value(row) } else { Ok(py.None().into_bound(py)) }).collect()
    };
    let maker = |name: &str| py.import("tailrace._values")?.getattr(name);
    match array.data_type() {
        DataType::Boolean => each(&|row| array.as_boolean().value(row).into_bound_py_any(py)),
        DataType::Int8 | DataType::Int16 | DataType::Int32 => objects(py, &recast(DataType::Int64)?),
        DataType::Int64 => each(&|row| array.as_primitive::<Int64Type>().value(row).into_bound_py_any(py)),
        DataType::Float32 => objects(py, &recast(DataType::Float64)?),
        DataType::Float64 => each(&|row| array.as_primitive::<Float64Type>().value(row).into_bound_py_any(py)),
        DataType::Utf8 => each(&|row| array.as_string::<i32>().value(row).into_bound_py_any(py)),
        DataType::Binary => each(&|row| array.as_binary::<i32>().value(row).into_bound_py_any(py)),
        DataType::Decimal128(..) => {
            let make = maker("Decimal")?;
            each(&|row| make.call1((array.as_primitive::<Decimal128Type>().value_as_string(row),)))
        }
        DataType::Date32 => {
            let make = maker("to_date")?;
            each(&|row| make.call1((array.as_primitive::<Date32Type>().value(row),)))
        }
        ty @ DataType::Timestamp(_, zone) => {
            let make = maker("to_datetime")?;
            let ticks = recast(DataType::Int64)?;
            let tick_nanos = i128::from(types::tick_nanos(ty));
            let micros =
                |row| (i128::from(ticks.as_primitive::<Int64Type>().value(row)) * tick_nanos).div_euclid(1000) as i64;
            each(&|row| make.call1((micros(row), zone.as_deref())))
        }
        DataType::Interval(IntervalUnit::MonthDayNano) => {
            let make = maker("to_timedelta")?;
            let values = array.as_primitive::<IntervalMonthDayNanoType>();
            each(&|row| make.call1(IntervalMonthDayNanoType::to_parts(values.value(row))))
        }
        DataType::List(_) => {
            let lists = array.as_list::<i32>();
            each(&|row| Ok(PyList::new(py, objects(py, &lists.value(row))?)?.into_any()))
        }
        DataType::Struct(fields) => {
            let columns =
                array.as_struct().columns().iter().map(|column| objects(py, column)).collect::<PyResult<Vec<_>>>()?;
            each(&|row| {
                let dict = PyDict::new(py);
                fields
                    .iter()
                    .zip(&columns)
                    .try_for_each(|(field, column)| dict.set_item(field.name(), &column[row]))?;
                Ok(dict.into_any())
            })
        }
        DataType::Dictionary(..) => objects(py, &types::decoded(array).map_err(raised)?),
        ty => each(&|_| {
            Err(raised(tailrace::Error::unsupported(format!("a value of {ty} in Python")).hint("use to_arrow()")))
        }),
    }
}
