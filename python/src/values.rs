//! Converts Arrow's values to Python's, so that a result can be read with no other library.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::*;
use chrono::{Datelike, NaiveDate};
use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString};
use pyo3::{IntoPyObjectExt, intern};
use tailrace_common::{text, types};

use crate::raised;

type Object<'py> = Bound<'py, PyAny>;

/// The days from the start of the calendar to 1970.
const EPOCH_DAYS: i64 = 719_163;
const DAY_MICROS: i64 = 86_400_000_000;

/// Keeps Python's garbage collector from visiting the same rows again and again while they are made.
pub struct CollectorPause<'py>(Option<Bound<'py, PyModule>>);

impl<'py> CollectorPause<'py> {
    pub fn new(py: Python<'py>) -> PyResult<Self> {
        let gc = py.import("gc")?;
        let was_enabled = gc.call_method0("isenabled")?.is_truthy()?;
        gc.call_method0("disable")?;
        Ok(CollectorPause(was_enabled.then_some(gc)))
    }
}

impl Drop for CollectorPause<'_> {
    fn drop(&mut self) {
        if let Some(gc) = &self.0 {
            let _ = gc.call_method0("enable");
        }
    }
}

/// Returns an object for each row that is not NULL. A row whose `key` is that of the row before shares its object.
fn each_distinct<'py, K: PartialEq + Copy>(
    py: Python<'py>,
    array: &dyn Array,
    key: impl Fn(usize) -> K,
    mut make: impl FnMut(K) -> PyResult<Object<'py>>,
) -> PyResult<Vec<Object<'py>>> {
    let nulls = array.logical_nulls();
    let mut objects: Vec<Object> = Vec::with_capacity(array.len());
    let mut previous = None;
    for row in 0..array.len() {
        let current = nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)).then(|| key(row));
        objects.push(match current {
            None => py.None().into_bound(py),
            Some(_) if current == previous => objects[row - 1].clone(),
            Some(key) => make(key)?,
        });
        previous = current;
    }
    Ok(objects)
}

/// Returns a day as `date` and `datetime` have it in their pickled state, from which they are made fastest.
fn pickled_day(days: i64) -> PyResult<[u8; 4]> {
    let date = i32::try_from(days + EPOCH_DAYS).ok().and_then(NaiveDate::from_num_days_from_ce_opt);
    let date = date.filter(|date| (1..=9999).contains(&date.year()));
    let date = date.ok_or_else(|| PyOverflowError::new_err("date value out of range"))?;
    Ok([(date.year() >> 8) as u8, date.year() as u8, date.month() as u8, date.day() as u8])
}

fn pickled_time(micros: i64) -> PyResult<[u8; 10]> {
    let [a, b, month, day] = pickled_day(micros.div_euclid(DAY_MICROS))?;
    let seconds = micros.rem_euclid(DAY_MICROS) / 1_000_000;
    let [.., high, middle, low] = micros.rem_euclid(1_000_000).to_be_bytes();
    Ok([a, b, month, day, (seconds / 3600) as u8, (seconds / 60 % 60) as u8, (seconds % 60) as u8, high, middle, low])
}

pub fn objects<'py>(py: Python<'py>, array: &ArrayRef) -> PyResult<Vec<Object<'py>>> {
    let recast = |ty| types::recast(array, &ty).map_err(raised);
    let each = |value: &dyn Fn(usize) -> PyResult<Object<'py>>| each_distinct(py, array, |row| row, value);
    let maker = |name: &str| py.import("tailrace._values")?.getattr(name);
    match array.data_type() {
        DataType::Boolean => each(&|row| array.as_boolean().value(row).into_bound_py_any(py)),
        DataType::Int8 | DataType::Int16 | DataType::Int32 => objects(py, &recast(DataType::Int64)?),
        DataType::Int64 => {
            let values = array.as_primitive::<Int64Type>();
            each_distinct(py, array, |row| values.value(row), |value| value.into_bound_py_any(py))
        }
        DataType::Float32 => objects(py, &recast(DataType::Float64)?),
        DataType::Float64 => {
            let values = array.as_primitive::<Float64Type>();
            each_distinct(py, array, |row| row, |row| values.value(row).into_bound_py_any(py))
        }
        DataType::Utf8 => {
            let values = array.as_string::<i32>();
            // Text that repeats shares its object, for as long as the first rows show that it does.
            let mut known = foldhash::HashMap::<&str, Object>::default();
            let mut seen = 0;
            each_distinct(
                py,
                array,
                |row| row,
                |row| {
                    let text = values.value(row);
                    seen += 1;
                    let make = || PyString::new(py, text).into_any();
                    Ok(if known.len() > 256 + seen / 4 {
                        make()
                    } else {
                        known.entry(text).or_insert_with(make).clone()
                    })
                },
            )
        }
        DataType::Binary => each(&|row| array.as_binary::<i32>().value(row).into_bound_py_any(py)),
        DataType::Decimal128(..) => {
            let make = maker("Decimal")?;
            let show = text::show(array);
            let mut digits = vec![];
            each_distinct(
                py,
                array,
                |row| row,
                |row| {
                    digits.clear();
                    show(row, &mut digits);
                    make.call1((PyString::from_bytes(py, &digits)?,))
                },
            )
        }
        DataType::Date32 => {
            let make = maker("date")?;
            let values = array.as_primitive::<Date32Type>();
            each_distinct(
                py,
                array,
                |row| values.value(row),
                |days| make.call1((PyBytes::new(py, &pickled_day(days.into())?),)),
            )
        }
        ty @ DataType::Timestamp(_, zone) => {
            let make = maker("datetime")?;
            let utc = maker("to_zone")?.call1(("UTC",))?;
            let zone = zone.as_deref().map(|name| maker("to_zone")?.call1((name,))).transpose()?;
            let ticks = recast(DataType::Int64)?;
            let ticks = ticks.as_primitive::<Int64Type>();
            let tick_nanos = types::tick_nanos(ty);
            let micros = |ticks: i64| {
                if tick_nanos < 1000 { ticks.div_euclid(1000) } else { ticks.saturating_mul(tick_nanos / 1000) }
            };
            each_distinct(
                py,
                array,
                |row| ticks.value(row),
                |ticks| {
                    let state = PyBytes::new(py, &pickled_time(micros(ticks))?);
                    match &zone {
                        None => make.call1((state,)),
                        Some(zone) if zone.is(&utc) => make.call1((state, &utc)),
                        Some(zone) => make.call1((state, &utc))?.call_method1(intern!(py, "astimezone"), (zone,)),
                    }
                },
            )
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
