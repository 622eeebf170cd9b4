//! Checks users' functions and aggregates against equivalent built-in ones, and tests the rest of the Rust API.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tailrace::arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use tailrace::arrow::datatypes::{DataType, Field, Int64Type, Schema};
use tailrace::frontend::{Access, Session};
use tailrace::{Aggregate, Engine};

use crate::session::{quiet_engine, run, try_run};
use crate::{MODES, cells};

/// A dot product as an aggregate. Its state is the sum of products and the number of rows. It panics on (13, 13).
#[derive(Clone, Default, Serialize, Deserialize)]
struct Dot<const HAS_INVERSE: bool>(i64, i64);

impl<const HAS_INVERSE: bool> Aggregate for Dot<HAS_INVERSE> {
    const INVERSE: Option<fn(&mut Self, &Self)> =
        if HAS_INVERSE { Some(|dot, other| *dot = Dot(dot.0 - other.0, dot.1 - other.1)) } else { None };

    fn add(&mut self, args: &[ArrayRef], row: usize) {
        let [a, b] = [0, 1].map(|arg| args[arg].as_primitive::<Int64Type>().value(row));
        assert!((a, b) != (13, 13), "unlucky");
        self.merge(&Dot(a * b, 1));
    }

    fn merge(&mut self, other: &Self) {
        *self = Dot(self.0 + other.0, self.1 + other.1);
    }

    fn finish(states: Vec<Self>) -> ArrayRef {
        Arc::new(states.iter().map(|dot| (dot.1 > 0).then_some(dot.0)).collect::<Int64Array>())
    }
}

fn with_functions(engine: Engine) -> Engine {
    let pair = [DataType::Int64, DataType::Int64];
    engine.create_aggregate::<Dot<false>>("dot", &pair, DataType::Int64).unwrap();
    engine.create_aggregate::<Dot<true>>("undot", &pair, DataType::Int64).unwrap();
    let half = |args: &[ArrayRef]| {
        let half = |n: i64| if n % 2 == 0 { Ok(n / 2) } else { Err(format!("{n} is odd")) };
        Ok(Arc::new(args[0].as_primitive::<Int64Type>().try_unary::<_, Int64Type, _>(half)?) as ArrayRef)
    };
    engine.create_function("Half", &pair[..1], DataType::Int64, half).unwrap();
    engine
}

const ROWS: &str = "SET watermark_delay = '0 seconds';
    CREATE TABLE g (ts TIMESTAMP, k INT, v INT) WITH (connector = 'generator', 'number-of-rows' = 600,
        'rows-per-second' = 10, 'fields.k.max' = 5, 'fields.v.max' = 99);
    CREATE VIEW t AS SELECT ts, k, nullif(v % 12, 0) AS v FROM g";

/// Returns `query` with its `@` replaced by each of the two user aggregates, and by the equivalent built-in one.
fn spellings(query: &str) -> [String; 3] {
    ["dot(v, k)", "undot(v, k)", "sum(v * k)"].map(|call| query.replace("@", call))
}

#[test]
fn an_aggregate_works_in_every_window() {
    let queries = [
        "SELECT @, count(*) FROM t",
        "SELECT @ FROM t WHERE k > 99",
        "SELECT k, @ FILTER (WHERE v > 5) FROM t GROUP BY k HAVING @ > 0",
        "SELECT window_end, k, @ FROM TUMBLE(t, ts, INTERVAL '5 seconds') GROUP BY ALL",
        "SELECT window_end, k, @, median(v) FROM HOP(t, ts, INTERVAL '2 seconds', INTERVAL '7 seconds') GROUP BY ALL",
        "SELECT window_end, @ FROM CUMULATE(t, ts, INTERVAL '2 seconds', INTERVAL '10 seconds') GROUP BY window_start, window_end",
        "SELECT window_end, k, @ FROM SESSION(t PARTITION BY k, ts, INTERVAL '1 second') GROUP BY window_end, k",
        "SELECT window_end, k, @ FROM COUNT_WINDOW(t PARTITION BY k, 10, 3) GROUP BY window_end, k",
        "SELECT ts, @ OVER (PARTITION BY k ORDER BY ts ROWS 3 PRECEDING) FROM t",
        "SELECT ts, @ OVER (ORDER BY ts ROWS 20 PRECEDING) FROM t",
        "SELECT ts, @ OVER (PARTITION BY k ORDER BY ts RANGE INTERVAL '2 seconds' PRECEDING) FROM t",
        "SELECT ts, @ OVER (PARTITION BY k) FROM t",
    ];
    for (threads, settings) in MODES {
        let engine = with_functions(quiet_engine(threads));
        settings.iter().for_each(|(name, value)| engine.set(name, value).unwrap());
        run(&engine, ROWS);
        for query in queries {
            let [plain, inverse, twin] = spellings(query).map(|sql| run(&engine, &sql));
            assert!(!twin.is_empty() && plain == twin && inverse == twin, "{query}");
        }
        assert_eq!(run(&engine, "SELECT dot(2, 3), undot(k, 1) = sum(k) FROM t"), ["3600 true"]);
    }
}

#[test]
fn an_aggregate_in_a_view_takes_rows_back_and_gets_over_a_panic() {
    let engine = with_functions(quiet_engine(2));
    run(&engine, &format!("{ROWS}; CREATE TABLE kept AS SELECT * FROM t"));
    for (name, query) in
        ["a", "b", "twin"].iter().zip(spellings("SELECT k % 2 AS odd, @ AS total FROM kept GROUP BY 1"))
    {
        run(&engine, &format!("CREATE MATERIALIZED VIEW {name} AS {query}"));
    }
    run(&engine, "INSERT INTO kept (k, v) VALUES (13, 13)");
    for name in ["a", "b"] {
        assert!(try_run(&engine, &format!("SELECT * FROM {name}")).unwrap_err().message().contains("unlucky"));
    }
    for write in
        ["DELETE FROM kept WHERE v > 7", "UPDATE kept SET k = k + 1", "UPDATE kept SET v = NULL WHERE k % 2 = 0"]
    {
        run(&engine, write);
        let [a, b, twin] = ["a", "b", "twin"].map(|name| run(&engine, &format!("SELECT * FROM {name}")));
        assert!(twin.len() == 2 && a == twin && b == twin, "{write}");
    }
}

#[test]
fn a_function_fails_only_on_the_rows_that_reach_it() {
    let engine = with_functions(quiet_engine(2));
    run(&engine, ROWS);
    let guarded = |half| run(&engine, &format!("SELECT sum(CASE WHEN v % 2 = 0 THEN {half} END) FROM t"));
    assert_eq!(guarded("HALF(v)"), guarded("v / 2"));
    assert!(try_run(&engine, "SELECT half(v) FROM t").unwrap_err().message().contains("is odd"));
    assert_eq!(
        run(&engine, "SET on_error = 'skip'; SELECT count(half(k)) FROM t"),
        run(&engine, "SELECT count(*) FROM t WHERE k % 2 = 0")
    );
    for wrong in ["half(1, 2)", "half(ts)", "dot(v)", "dot(DISTINCT v, k)"] {
        assert!(engine.sql(&format!("SELECT {wrong} FROM t")).is_err(), "{wrong}");
    }
    assert!(engine.create_aggregate::<Dot<true>>("sum", &[DataType::Int64], DataType::Int64).is_err());
}

#[test]
fn a_program_finds_its_open_windows_again() {
    let folder = tempfile::tempdir().unwrap();
    for (seconds, expected) in [(1, None), (2, None), (11, Some("+ 6"))] {
        let engine = with_functions(quiet_engine(2).with_state(folder.path()).unwrap());
        run(
            &engine,
            "CREATE STREAM s (n BIGINT, ts AS to_timestamp(n), WATERMARK FOR ts AS ts);
            CREATE MATERIALIZED VIEW v AS SELECT dot(n, 2) AS total FROM TUMBLE(s, ts, INTERVAL '10 seconds') GROUP BY window_end",
        );
        let mut changes = engine.subscribe("v").unwrap();
        let batch = RecordBatch::try_from_iter([("N", Arc::new(Int64Array::from(vec![seconds])) as ArrayRef)]).unwrap();
        assert_eq!(engine.insert("s", vec![batch]).unwrap(), 1);
        assert_eq!(expected.map(|_| cells(&changes.next().unwrap().unwrap(), 0).join(" ")).as_deref(), expected);
    }
}

#[test]
fn an_iterator_that_panics_fails_its_query() {
    let engine = quiet_engine(1);
    let schema = Arc::new(Schema::new(vec![Field::new("n", DataType::Int64, true)]));
    let batches = std::iter::from_fn(|| -> Option<tailrace::Result<RecordBatch>> { panic!("no batch") });
    Session::open(&engine, Access::Operator).register("t", &schema, Box::new(batches)).unwrap();
    let error = try_run(&engine, "SELECT n FROM t").unwrap_err();
    assert!(error.message().contains("panicked"), "{error}");
}
