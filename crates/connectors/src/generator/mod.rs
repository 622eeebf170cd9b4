//! The `generator` connector: seeded rows for a table's declared columns.
//!
//! A value depends only on the seed, its column's name and its row's number, so any worker can
//! make any morsel and every run gives the same rows.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use arrow::array::{ArrayRef, BooleanArray, DictionaryArray, Float64Array, Int32Array, Int64Array, StringArray};
use arrow::compute::nullif;
use arrow::datatypes::{DataType, Field, Fields};
use tailrace_common::text::time::{self, DayOrder};
use tailrace_common::zone::Zone;
use tailrace_common::{Error, Result, types};
use tailrace_expr::functions::cast;
use tailrace_plan::settings;
use tailrace_plan::source::{Bookmark, Decoded, Next, Partition, ScanRequest, Source};

use crate::api::{Connector, Declaration, Options, Readable};

const FIELD_OPTIONS: [&str; 7] = ["kind", "min", "max", "values", "null-rate", "start", "max-past"];
/// 2026-01-01, in microseconds.
const DEFAULT_START: i64 = 1_767_225_600_000_000;
const BYTES_PER_ROW: u64 = 32;

enum Values {
    /// `count` integers from `min`, at random or in turn.
    Integers {
        min: i64,
        count: u128,
        in_turn: bool,
    },
    Fractions {
        min: f64,
        max: f64,
    },
    Choices(ArrayRef),
    /// Microseconds that move on with the rows, each up to `past` behind.
    Times {
        start: i64,
        past: i64,
    },
}

struct Column {
    field: Arc<Field>,
    seed: u64,
    values: Values,
    null_rate: f64,
}

#[derive(Clone)]
struct Generator {
    columns: Arc<[Column]>,
    /// With no count, rows never end, and come at their rate in real time.
    rows: Option<u64>,
    rows_per_second: u64,
    description: Vec<u8>,
}

/// SplitMix64.
fn random(seed: u64, row: u64) -> u64 {
    let mut bits = seed.wrapping_add(row.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

pub struct Generated;

impl Connector for Generated {
    fn options(&self) -> Vec<&'static str> {
        vec!["number-of-rows", "rows-per-second", "seed", "fields."]
    }

    fn source(&self, declaration: Declaration, _: Option<Fields>) -> Result<Readable> {
        connect(declaration)
    }
}

fn connect(declaration: Declaration) -> Result<Readable> {
    let (description, Declaration { fields, options, .. }) = (declaration.describe(None)?, declaration);
    let fields = fields.ok_or_else(|| Error::query("a generator needs its columns declared").near("generator"))?;
    let known = || {
        fields
            .iter()
            .flat_map(|field| FIELD_OPTIONS.map(|option| format!("fields.{}.{option}", field.name().to_lowercase())))
    };
    if let Some(name) = options.names().find(|name| name.starts_with("fields.") && !known().any(|known| known == *name))
    {
        return Err(Error::query(format!("unknown option \"{name}\"")).suggest(name, known()).near(name));
    }
    let seed = options.count("seed")?.unwrap_or(0);
    let rate = options
        .parsed("rows-per-second", "give a whole number above 0", |rate| rate.parse().ok().filter(|rate| *rate > 0))?;
    let columns = fields.iter().map(|field| Column::new(field, seed, &options)).collect::<Result<_>>()?;
    Ok((
        fields,
        Arc::new(Generator {
            columns,
            rows: options.count("number-of-rows")?,
            rows_per_second: rate.unwrap_or(10_000),
            description,
        }),
    ))
}

impl Column {
    fn new(field: &Arc<Field>, seed: u64, options: &Options) -> Result<Column> {
        let name = |option: &str| format!("fields.{}.{option}", field.name().to_lowercase());
        let fraction = |option| {
            options.parsed(&name(option), "give a number", |text| text.parse::<f64>().ok().filter(|v| v.is_finite()))
        };
        let integer = |option| options.parsed(&name(option), "give a whole number", |text| text.parse::<i64>().ok());
        let ty = field.data_type();
        let values = match (ty, options.get(&name("values"))) {
            (_, Some(list)) if types::is_scalar(ty) => {
                let choices: ArrayRef = Arc::new(StringArray::from_iter_values(list.split(',').map(str::trim)));
                Values::Choices(
                    cast::convert(&choices, ty, false).map_err(|error| Error::query(error.message()).near(list))?,
                )
            }
            (DataType::Boolean, _) => Values::Choices(Arc::new(BooleanArray::from(vec![false, true]))),
            (DataType::Timestamp(..) | DataType::Date32, _) => {
                let start = options.parsed(&name("start"), "give a time", |text| {
                    time::parse(text.as_bytes(), DayOrder::Unknown)?.ticks(1000, None)
                })?;
                let past = options
                    .get(&name("max-past"))
                    .map(|past| settings::duration(&name("max-past"), past))
                    .transpose()?;
                Values::Times {
                    start: start.unwrap_or(DEFAULT_START),
                    past: (past.unwrap_or(0) / 1000).min(1 << 60) as i64,
                }
            }
            (DataType::Float32 | DataType::Float64 | DataType::Decimal128(..), _) => {
                Values::Fractions { min: fraction("min")?.unwrap_or(0.0), max: fraction("max")?.unwrap_or(1.0) }
            }
            _ if ty.is_integer() || *ty == DataType::Utf8 => {
                let in_turn = options.choice(&name("kind"), &["random", "sequence"])? == Some("sequence");
                let (low, high) = types::integer_range(ty).unwrap_or((i64::MIN, i64::MAX));
                let min = integer("min")?.unwrap_or(0);
                let max = integer("max")?.unwrap_or(if in_turn { high } else { min.saturating_add(99) });
                if !(low <= min && min <= max && max <= high) {
                    return Err(
                        Error::query(format!("{min} to {max} is no range of {}", types::name(ty))).near(name("max"))
                    );
                }
                Values::Integers { min, count: u128::from(max.abs_diff(min)) + 1, in_turn }
            }
            _ => return Err(Error::unsupported(format!("generating {}", types::name(ty))).near(field.name())),
        };
        let seed = field.name().to_lowercase().bytes().fold(random(seed, 1), |seed, byte| random(seed, byte.into()));
        Ok(Column { field: field.clone(), seed, values, null_rate: fraction("null-rate")?.unwrap_or(0.0) })
    }

    fn generate(&self, rows: Range<u64>, rows_per_second: u64) -> Result<ArrayRef> {
        let below = |row: u64, count: u128| ((u128::from(random(self.seed, row)) * count) >> 64) as i64;
        let unit = |seed: u64, row: u64| (random(seed, row) >> 11) as f64 / (1u64 << 53) as f64;
        let ty = self.field.data_type();
        let values: ArrayRef = match &self.values {
            Values::Integers { min, count, in_turn } => {
                let value = |row: u64| {
                    min.wrapping_add(if *in_turn { (u128::from(row) % count) as i64 } else { below(row, *count) })
                };
                cast::convert(
                    &(Arc::new(Int64Array::from_iter_values(rows.clone().map(value))) as ArrayRef),
                    ty,
                    false,
                )?
            }
            Values::Fractions { min, max } => {
                let values =
                    Float64Array::from_iter_values(rows.clone().map(|row| min + (max - min) * unit(self.seed, row)));
                cast::convert(&(Arc::new(values) as ArrayRef), ty, false)?
            }
            Values::Choices(choices) => {
                let codes =
                    Int32Array::from_iter_values(rows.clone().map(|row| below(row, choices.len() as u128) as i32));
                types::recast_coded(&(Arc::new(DictionaryArray::try_new(codes, choices.clone())?) as ArrayRef), ty)?
            }
            Values::Times { start, past } => {
                let elapsed = |row: u64| {
                    (row / rows_per_second * 1_000_000) as i64
                        + (u128::from(row % rows_per_second) * 1_000_000 / u128::from(rows_per_second)) as i64
                };
                let times = rows.clone().map(|row| start + elapsed(row) - below(row, *past as u128 + 1));
                let instants = types::timestamptz(Zone::UTC);
                cast::convert(
                    &types::recast(&(Arc::new(Int64Array::from_iter_values(times)) as ArrayRef), &instants)?,
                    ty,
                    false,
                )?
            }
        };
        if self.null_rate <= 0.0 {
            return Ok(values);
        }
        Ok(nullif(&values, &rows.map(|row| Some(unit(!self.seed, row) < self.null_rate)).collect())?)
    }
}

impl Source for Generator {
    fn open(&self, request: &ScanRequest) -> Result<Vec<Box<dyn Partition>>> {
        Ok(vec![Box::new(Rows {
            generator: self.clone(),
            request: request.clone(),
            next: 0,
            began: (Instant::now(), 0),
        })])
    }

    fn is_outside(&self) -> bool {
        true
    }

    fn description(&self) -> Option<Result<Vec<u8>>> {
        Some(Ok(self.description.clone()))
    }

    fn is_unbounded(&self) -> bool {
        self.rows.is_none()
    }

    fn size_bytes(&self) -> Option<u64> {
        self.rows.map(|rows| rows.saturating_mul(BYTES_PER_ROW))
    }
}

struct Rows {
    generator: Generator,
    request: ScanRequest,
    next: u64,
    /// When the read began, and at which row.
    began: (Instant, u64),
}

impl Partition for Rows {
    fn name(&self) -> String {
        "generator".into()
    }

    fn next(&mut self) -> Result<Next> {
        let (Generator { rows, rows_per_second, .. }, columns) = (&self.generator, self.generator.columns.clone());
        let (rows, rows_per_second) = (*rows, *rows_per_second);
        // Rows are let out a hundredth of a second at a time, so that a worker does not spin on them.
        let due =
            || self.began.1 + 1 + (self.began.0.elapsed().as_millis() / 10 * u128::from(rows_per_second) / 100) as u64;
        let span = self.next..rows.unwrap_or_else(due).min(self.next.saturating_add(self.request.morsel_rows as u64));
        if span.is_empty() {
            return Ok(if rows.is_some() { Next::End } else { Next::Pending });
        }
        self.next = span.end;
        let wanted = self.request.columns.clone();
        Ok(Next::Morsel(Box::new(move |_| {
            let columns = wanted
                .iter()
                .map(|column| columns[*column].generate(span.clone(), rows_per_second))
                .collect::<Result<_>>()?;
            let rows = span.end - span.start;
            Ok(Decoded {
                columns,
                rows: rows as usize,
                span: span.clone(),
                progress_bytes: rows * BYTES_PER_ROW,
                ..Decoded::default()
            })
        })))
    }

    fn seek(&mut self, &Bookmark { position, .. }: &Bookmark) -> Result<()> {
        (self.next, self.began.1) = (position, position);
        Ok(())
    }
}
