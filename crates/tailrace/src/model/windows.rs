//! Checks `HOP` against a model, with the aggregates that run in compiled loops, and with keys of numbers and of text.

use std::collections::BTreeMap;

use arrow::array::*;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type, Int64Type};
use rand::prelude::*;

use super::{Row, both_ways, partition, seeds, watermarks};

const CASES: u64 = 300;
#[derive(Debug)]
struct Query {
    slide: i64,
    size: i64,
    offset: i64,
    delay: Option<i64>,
    by_number: bool,
    by_word: bool,
    /// A filter on the least `value` to keep, and whether it applies before windows are assigned, or else after.
    least: Option<(i64, bool)>,
    /// Whether an aggregate reads `window_start`, so that rows are repeated for each window.
    reads_bound: bool,
    /// Further filters, which apply after windows are assigned.
    conditions: Vec<Condition>,
    /// Whether the query also has `var_samp` and `min` of text, which rule out the `shared` grouping strategy.
    has_all: bool,
}

/// A condition in SQL, and the same condition in Rust.
type Condition = (&'static str, fn(&Row) -> Option<bool>);

/// Conditions for each way of filtering: SIMD comparisons, compiled filters, a text function, and a guarded division.
const CONDITIONS: [Condition; 9] = [
    ("float > -20::DOUBLE", |row| Some(row.float? > -20.0)),
    ("number <> 1", |row| Some(row.number? != 1)),
    ("value < 40", |row| Some(row.value? < 40)),
    ("word <> 'a'", |row| Some(row.word? != "a")),
    ("word >= 'a'", |row| Some(row.word? >= "a")),
    ("number <> value", |row| Some(row.number? != row.value?)),
    ("float * float < 400::DOUBLE", |row| Some(row.float?.abs() < 20.0)),
    ("upper(word) <> 'SEVEN B'", |row| Some(row.word? != "seven b")),
    ("value <> 0 AND 100 / value <> 3", |row| Some(row.value? != 0 && 100 / row.value? != 3)),
];

/// Identifies a group: its window's end, its number and its word.
type Key = (i64, Option<i64>, Option<String>);

#[derive(Debug, PartialEq)]
struct Answer {
    /// The count of rows; the count, sum, minimum and maximum of `value`; and the sum and count of its odd values.
    integers: Vec<Option<i64>>,
    /// The sum, minimum and maximum of the floats. They are multiples of a quarter, so their sum is exact.
    floats: Vec<Option<f64>>,
    least_word: Option<String>,
}

/// Returns the rows of each window and key, and the number of rows that were late or had no time.
fn model(partitions: &[Vec<Row>], query: &Query) -> (BTreeMap<Key, Vec<Row>>, u64) {
    let (mut groups, mut rejected) = (BTreeMap::<Key, Vec<Row>>::new(), 0);
    for rows in partitions {
        for (row, watermark) in rows.iter().zip(watermarks(rows, query.delay)) {
            let fails = |before: bool| {
                query.least.is_some_and(|(least, when)| when == before && row.value.is_none_or(|value| value < least))
            };
            if fails(true) {
                continue;
            }
            let starts = row
                .time
                .map(|time| (time - query.size + 1..=time).filter(|start| (start - query.offset) % query.slide == 0));
            let ends: Vec<i64> = starts.into_iter().flatten().map(|start| start + query.size).collect();
            rejected += u64::from(row.time.is_none() || ends.last().is_some_and(|end| *end <= watermark));
            let passes = !fails(false) && query.conditions.iter().all(|(_, holds)| holds(row) == Some(true));
            for end in ends.into_iter().filter(|end| *end > watermark && passes) {
                let key =
                    (end, row.number.filter(|_| query.by_number), row.word.filter(|_| query.by_word).map(String::from));
                groups.entry(key).or_default().push(row.clone());
            }
        }
    }
    (groups, rejected)
}

/// Returns the expected aggregates of a group. The variance is apart, since it is compared only to within rounding.
fn answer(rows: &[Row], has_all: bool) -> (Answer, Option<f64>) {
    let values = || rows.iter().filter_map(|row| row.value);
    let floats = || rows.iter().filter_map(|row| row.float);
    let odd = || values().filter(|value| value % 2 != 0);
    let counts = [rows.len(), values().count()].map(|count| Some(count as i64));
    let rest = [
        values().reduce(|a, b| a + b),
        values().min(),
        values().max(),
        odd().reduce(|a, b| a + b),
        Some(odd().count() as i64),
    ];
    let (count, mean) = (floats().count() as f64, floats().sum::<f64>() / floats().count() as f64);
    let answer = Answer {
        integers: counts.into_iter().chain(rest).collect(),
        floats: vec![floats().reduce(|a, b| a + b), floats().reduce(f64::min), floats().reduce(f64::max)],
        least_word: rows.iter().filter_map(|row| row.word).min().filter(|_| has_all).map(String::from),
    };
    (
        answer,
        (count > 1.0 && has_all).then(|| floats().map(|float| (float - mean).powi(2)).sum::<f64>() / (count - 1.0)),
    )
}

fn sql(query: &Query, partitions: usize) -> String {
    let filter = |before: bool| {
        let least = query.least.filter(|(_, when)| *when == before).map(|(least, _)| format!("value >= {least}"));
        let more = query.conditions.iter().filter(|_| !before).map(|(text, _)| text.to_string());
        let all = Vec::from_iter(least.into_iter().chain(more));
        if all.is_empty() { String::new() } else { format!("WHERE {}", all.join(" AND ")) }
    };
    let input: Vec<String> = (0..partitions).map(|index| format!("SELECT * FROM p{index} {}", filter(true))).collect();
    let [slide, size, offset] =
        [query.slide, query.size, query.offset].map(|ticks| format!("INTERVAL '{ticks} microseconds'"));
    let (number, word) =
        (if query.by_number { "number" } else { "NULL::BIGINT" }, if query.by_word { "word" } else { "NULL::TEXT" });
    let keys: String = [(query.by_number, ", number"), (query.by_word, ", word")]
        .iter()
        .filter(|(used, _)| *used)
        .map(|(_, key)| *key)
        .collect();
    format!(
        "SELECT window_end, {number}, {word}, count({}), count(value), sum(value), min(value), max(value),
           sum(value) FILTER (WHERE value % 2 <> 0), count(*) FILTER (WHERE value % 2 <> 0),
           sum(float), min(float), max(float), {}
         FROM HOP(({}), time, {slide}, {size}, {offset}) {} GROUP BY window_end{keys}",
        if query.reads_bound { "window_start" } else { "*" },
        if query.has_all { "var_samp(float), min(word)" } else { "NULL::DOUBLE, NULL::TEXT" },
        input.join(" UNION ALL "),
        filter(false),
    )
}

fn verify(batches: &[RecordBatch], has_all: bool, mut groups: BTreeMap<Key, Vec<Row>>) {
    let mut latest = i64::MIN;
    for batch in batches {
        let ends = cast(batch.column(0), &DataType::Int64).unwrap();
        for row in 0..batch.num_rows() {
            let present = |column: usize| Some(batch.column(column)).filter(|column| column.is_valid(row));
            let integer = |column| present(column).map(|column| column.as_primitive::<Int64Type>().value(row));
            let float = |column| present(column).map(|column| column.as_primitive::<Float64Type>().value(row));
            let text = |column| present(column).map(|column| column.as_string::<i32>().value(row).to_owned());
            let key = (ends.as_primitive::<Int64Type>().value(row), integer(1), text(2));
            assert!(std::mem::replace(&mut latest, key.0) <= key.0, "{key:?} is out of order");
            let (wanted, variance) =
                answer(&groups.remove(&key).unwrap_or_else(|| panic!("{key:?} is extra, or comes twice")), has_all);
            assert_eq!(
                Answer {
                    integers: (3..10).map(integer).collect(),
                    floats: (10..13).map(float).collect(),
                    least_word: text(14)
                },
                wanted,
                "{key:?}"
            );
            let error = float(13).zip(variance).map(|(got, wanted)| (got - wanted).abs());
            assert!(
                float(13).is_some() == variance.is_some() && error.is_none_or(|error| error < 1e-8),
                "variance of {key:?}"
            );
        }
    }
    assert_eq!(groups.into_keys().next(), None, "a group is missing");
}

#[test]
fn windows_match_the_model_and_survive_crashes() {
    for seed in seeds(CASES) {
        let random = &mut StdRng::seed_from_u64(seed);
        let most_rows = *[3, 40, 300, 300, 3000, 12_000].choose(random).unwrap();
        let partitions: Vec<Vec<Row>> = (0..random.random_range(1..=3))
            .map(|_| random.random_range(0..=most_rows))
            .collect::<Vec<_>>()
            .into_iter()
            .map(|rows| partition(random, rows))
            .collect();
        let slide = random.random_range(1..=12);
        let query = Query {
            slide,
            size: *[slide, slide * random.random_range(2..=8), random.random_range(1..=5 * slide)]
                .choose(random)
                .unwrap(),
            offset: *[0, random.random_range(-20..20)].choose(random).unwrap(),
            delay: *[None, Some(0), Some(3), Some(20), Some(60)].choose(random).unwrap(),
            by_number: random.random(),
            by_word: random.random(),
            least: random.random_bool(0.5).then(|| (random.random_range(-60..60), random.random())),
            reads_bound: random.random_bool(0.15),
            conditions: {
                let count = *[0, 0, 3, 6].choose(random).unwrap();
                CONDITIONS.choose_multiple(random, count).copied().collect()
            },
            has_all: random.random(),
        };
        println!("SEED={seed}: {query:?}");
        let (groups, rejected) = model(&partitions, &query);
        both_ways(&partitions, &sql(&query, partitions.len()), query.delay, rejected, random, |got| {
            verify(got, query.has_all, groups.clone())
        });
    }
}
