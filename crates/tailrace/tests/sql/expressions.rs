//! Checks seeded expressions against a plain evaluator: their values, NULLs and errors, and guards against errors.

use std::sync::Arc;

use rand::prelude::*;
use tailrace::Engine;
use tailrace::arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use tailrace::arrow::datatypes::Int64Type;

const VALUES: [Option<i64>; 9] =
    [None, Some(0), Some(1), Some(-1), Some(7), Some(-300), Some(1 << 33), Some(i64::MAX), Some(i64::MIN)];

/// Evaluates an expression on a row of two columns. It returns a value, NULL, or a failure.
type Eval<T> = Box<dyn Fn([Option<i64>; 2]) -> Result<Option<T>, ()>>;

type Arithmetic = fn(i64, i64) -> Option<i64>;
type Comparison = fn(&i64, &i64) -> bool;

fn number(random: &mut StdRng, depth: u32) -> (String, Eval<i64>) {
    let kind = if depth == 0 { random.random_range(0..3) } else { random.random_range(3..10) };
    if kind < 2 {
        return (["a", "b"][kind].into(), Box::new(move |row| Ok(row[kind])));
    }
    if kind == 2 {
        let value = random.random_range(-2..4);
        return (format!("CAST({value} AS BIGINT)"), Box::new(move |_| Ok(Some(value))));
    }
    let [(x, first), (y, second)] = [(); 2].map(|()| {
        let depth = random.random_range(0..depth);
        number(random, depth)
    });
    match kind {
        3 => {
            let (test, holds) = condition(random, depth - 1);
            (
                format!("CASE WHEN {test} THEN {x} ELSE {y} END"),
                Box::new(move |row| if holds(row)? == Some(true) { first(row) } else { second(row) }),
            )
        }
        4 => (
            format!("coalesce({x}, {y})"),
            Box::new(move |row| first(row)?.map_or_else(|| second(row), |value| Ok(Some(value)))),
        ),
        // This cast runs as a kernel between two compiled loops, and fails on large numbers.
        5 => {
            let narrow =
                move |row| first(row)?.map(|value| i16::try_from(value).map(i64::from).map_err(drop)).transpose();
            (format!("CAST(CAST(CAST({x} AS TEXT) AS SMALLINT) AS BIGINT)"), Box::new(narrow))
        }
        _ => {
            let remainder = |a: i64, b: i64| (b != 0).then(|| a.wrapping_rem(b));
            let operators: [(&str, Arithmetic); 5] = [
                ("+", i64::checked_add),
                ("-", i64::checked_sub),
                ("*", i64::checked_mul),
                ("/", i64::checked_div),
                ("%", remainder),
            ];
            let (symbol, apply) = *operators.choose(random).unwrap();
            (
                format!("({x} {symbol} {y})"),
                Box::new(move |row| first(row)?.zip(second(row)?).map(|(a, b)| apply(a, b).ok_or(())).transpose()),
            )
        }
    }
}

fn condition(random: &mut StdRng, depth: u32) -> (String, Eval<bool>) {
    if depth > 0 && random.random() {
        let ((x, first), (y, second), decides) =
            (condition(random, depth - 1), condition(random, depth - 1), random.random());
        let eval = move |row| match first(row)? {
            Some(value) if value == decides => Ok(Some(decides)),
            known => second(row).map(|next| if next == Some(decides) { next } else { known.and(next) }),
        };
        return (format!("({x} {} {y})", if decides { "OR" } else { "AND" }), Box::new(eval));
    }
    let ((x, first), (y, second)) = (number(random, depth), number(random, 0));
    let comparisons: [(&str, Comparison); 4] = [("=", i64::eq), ("<>", i64::ne), ("<", i64::lt), (">=", i64::ge)];
    let (symbol, compare) = *comparisons.choose(random).unwrap();
    (format!("{x} {symbol} {y}"), Box::new(move |row| Ok(first(row)?.zip(second(row)?).map(|(a, b)| compare(&a, &b)))))
}

#[test]
fn expressions_match_a_plain_evaluator() {
    let rows: Vec<[Option<i64>; 2]> = VALUES.into_iter().flat_map(|a| VALUES.map(|b| [a, b])).collect();
    let column = |index: usize| Arc::new(rows.iter().map(|row| row[index]).collect::<Int64Array>()) as ArrayRef;
    let ids = Arc::new(Int64Array::from_iter_values(0..rows.len() as i64));
    let batch = RecordBatch::try_from_iter([("id", ids as ArrayRef), ("a", column(0)), ("b", column(1))]).unwrap();
    let engine = Engine::with_threads(2).unwrap();
    engine.on_warning(|_| {});
    engine.set("on_error", "skip").unwrap();
    engine.register("t", batch.schema(), vec![batch]).unwrap();
    for seed in 0..1000 {
        let (sql, eval) = number(&mut StdRng::seed_from_u64(seed), 4);
        let wanted: Vec<_> = (0..).zip(&rows).filter_map(|(id, row)| Some((Some(id), eval(*row).ok()?))).collect();
        let mut got = vec![];
        for batch in engine.sql(&format!("SELECT id, {sql} FROM t")).unwrap_or_else(|error| panic!("{error}")) {
            let batch = batch.unwrap_or_else(|error| panic!("{sql}: {error}"));
            got.extend(
                batch.column(0).as_primitive::<Int64Type>().iter().zip(batch.column(1).as_primitive::<Int64Type>()),
            );
        }
        assert_eq!(got, wanted, "seed {seed}: {sql}");
    }
}
