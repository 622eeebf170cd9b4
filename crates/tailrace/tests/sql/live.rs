//! The tests of views that a SQL file cannot express: those with threads, the clock, subscribers or cancellation.

use std::time::Duration;

use tailrace::ErrorKind;

use crate::cells;
use crate::session::{Changelog, DEADLINE, eventually, interrupt_after, quiet_engine, run, try_run};

const ARRANGEMENTS: &str = "SELECT count(*) FROM system.arrangements";

#[test]
fn a_reader_sees_all_views_at_one_instant_and_no_write_is_lost() {
    const WRITERS: usize = 3;
    const MOVES: usize = 40;
    let engine = quiet_engine(3);
    run(
        &engine,
        "CREATE TABLE accounts (id INT PRIMARY KEY, balance INT, moves INT DEFAULT 0);
         INSERT INTO accounts (id, balance) VALUES (0, 100), (1, 100), (2, 100), (3, 100);
         CREATE MATERIALIZED VIEW even AS SELECT sum(balance) AS total FROM accounts WHERE id % 2 = 0;
         CREATE MATERIALIZED VIEW odd AS SELECT sum(balance) AS total FROM accounts WHERE id % 2 = 1;
         CREATE MATERIALIZED VIEW moved AS SELECT sum(moves) / 2 AS n FROM accounts",
    );
    let write = |writer: usize| {
        for done in 1..=MOVES {
            let (from, to) = ((writer + done) % 4, (writer + done + 1) % 4);
            let change = format!("CASE id WHEN {from} THEN -{done} ELSE {done} END");
            run(
                &engine,
                &format!(
                    "UPDATE accounts SET balance = balance + {change}, moves = moves + 1 WHERE id IN ({from}, {to})"
                ),
            );
            assert_eq!(run(&engine, &format!("SELECT n >= {done} FROM moved")), ["true"]);
        }
    };
    std::thread::scope(|scope| {
        let writers: Vec<_> = (0..WRITERS).map(|writer| scope.spawn(move || write(writer))).collect();
        while !writers.iter().all(|writer| writer.is_finished()) {
            let sql = "SELECT even.total + odd.total, n - (SELECT sum(moves) / 2 FROM accounts) FROM even, odd, moved";
            assert_eq!(run(&engine, sql), ["400 0"]);
        }
    });
    assert_eq!(run(&engine, "SELECT n FROM moved"), [(WRITERS * MOVES).to_string()]);
}

#[test]
fn each_upsert_of_one_key_sees_the_one_before() {
    let engine = quiet_engine(2);
    run(
        &engine,
        "CREATE TABLE t (k INT PRIMARY KEY, n BIGINT);
         CREATE TABLE g (x BIGINT) WITH (connector = 'generator', 'number-of-rows' = 5000);
         INSERT INTO t SELECT 1, 1 FROM g ON CONFLICT (k) DO UPDATE SET n = t.n + 1",
    );
    assert_eq!(run(&engine, "SELECT * FROM t"), ["1 5000"]);
}

/// Guards against a lost wake-up: one worker may find a stream empty just as another is told that rows have arrived.
#[test]
fn no_pushed_row_waits_for_the_next() {
    let engine = quiet_engine(4);
    run(
        &engine,
        "CREATE STREAM a (n INT); CREATE STREAM b (n INT); CREATE STREAM c (n INT);
         CREATE MATERIALIZED VIEW pushed AS SELECT count(*) FROM (FROM a UNION ALL FROM b UNION ALL FROM c)",
    );
    for round in 1..=1500 {
        run(&engine, "BEGIN; INSERT INTO a VALUES (1); INSERT INTO b VALUES (2); INSERT INTO c VALUES (3); COMMIT");
        assert_eq!(run(&engine, "SELECT * FROM pushed"), [(3 * round).to_string()]);
    }
}

#[test]
fn rows_leave_and_enter_a_filter_on_the_clock() {
    let engine = quiet_engine(2);
    run(
        &engine,
        "CREATE TABLE t (id INT, ts TIMESTAMPTZ);
         CREATE MATERIALIZED VIEW recent AS SELECT id FROM t WHERE ts > now() - INTERVAL '1 hour';
         CREATE MATERIALIZED VIEW due AS SELECT count(*) FROM t WHERE ts + INTERVAL '1 hour' <= now()",
    );
    let mut changes = Changelog::new(&engine, "SUBSCRIBE recent");
    run(
        &engine,
        "INSERT INTO t VALUES (1, now() - INTERVAL '2 hours'), (2, now() - INTERVAL '3592 seconds'),
           (3, now()), (4, NULL)",
    );
    changes.reach(&engine, &["2", "3"]).unwrap();
    changes.reach(&engine, &["3"]).unwrap();
    assert_eq!(run(&engine, "SELECT * FROM recent, due"), ["3 2"]);
    run(&engine, "DELETE FROM t WHERE id > 1");
    assert_eq!(run(&engine, "SELECT count(*) FROM recent"), ["0"]);
    assert_eq!(run(&engine, "SELECT * FROM due"), ["1"]);
}

#[test]
fn a_slow_subscriber_is_cut_off_and_stalls_nobody() {
    const ROUNDS: usize = 300;
    let engine = quiet_engine(2);
    run(
        &engine,
        "CREATE TABLE t (n INT); INSERT INTO t VALUES (0);
         CREATE MATERIALIZED VIEW wide AS SELECT n, repeat('x', 500000) AS padding FROM t",
    );
    let slow = engine.sql("SUBSCRIBE wide").unwrap();
    let mut prompt = Changelog::new(&engine, "SUBSCRIBE t");
    for round in 1..=ROUNDS {
        run(&engine, "UPDATE t SET n = n + 1");
        prompt.reach(&engine, &[round.to_string()]).unwrap();
    }
    let error = interrupt_after(&engine, DEADLINE, || slow.filter_map(Result::err).next());
    let error = error.expect("the subscriber was not cut off");
    assert!(error.message().contains("behind"), "{error}");
    assert_eq!(run(&engine, "SELECT n FROM wide"), [ROUNDS.to_string()]);
}

#[test]
fn a_subscriber_that_has_caught_up_is_not_cut_off() {
    let engine = quiet_engine(1);
    run(&engine, "CREATE TABLE t (s TEXT)");
    let (mut changes, mut rows) = (Changelog::new(&engine, "SUBSCRIBE t"), vec![]);
    for lengths in [&[100, 60, 50][..], &[1][..]] {
        for length in lengths {
            rows.push("x".repeat(*length));
            run(&engine, &format!("INSERT INTO t VALUES (repeat('x', {length}))"));
        }
        rows.sort();
        changes.reach(&engine, &rows).unwrap();
    }
}

#[test]
fn a_cancelled_runaway_leaves_nothing() {
    const RUNAWAY: &str = "WITH RECURSIVE c(n) AS (SELECT n FROM t UNION SELECT n + 1 FROM c) SELECT max(n) FROM c";
    let engine = quiet_engine(2);
    run(&engine, "SET recursion_limit = 1000000000; CREATE TABLE t (n BIGINT); INSERT INTO t VALUES (1)");
    for sql in [RUNAWAY.to_owned(), format!("CREATE MATERIALIZED VIEW v AS {RUNAWAY}")] {
        match interrupt_after(&engine, Duration::from_millis(300), || try_run(&engine, &sql)) {
            Ok(rows) => assert!(rows.is_empty(), "{rows:?}"),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Interrupted, "{error}"),
        }
        eventually(&engine, ARRANGEMENTS, &["1"]);
    }
    run(&engine, "CREATE MATERIALIZED VIEW v AS SELECT sum(n) FROM t; INSERT INTO t VALUES (2)");
    assert_eq!(run(&engine, "SELECT * FROM v"), ["3"]);
}

#[test]
fn an_unbounded_query_that_updates_is_a_changelog_and_its_state_goes_with_it() {
    let engine = quiet_engine(2);
    run(&engine, "CREATE STREAM s (k TEXT, v INT)");
    let mut changes = Changelog::new(&engine, "SELECT k, sum(v) FROM s GROUP BY k ORDER BY 2 DESC LIMIT 1");
    run(&engine, "INSERT INTO s VALUES ('a', 2), ('b', 1)");
    changes.reach(&engine, &["a 2"]).unwrap();
    run(&engine, "INSERT INTO s VALUES ('b', 4)");
    changes.reach(&engine, &["b 5"]).unwrap();
    drop(changes);
    eventually(&engine, ARRANGEMENTS, &["0"]);
}

#[test]
fn a_query_on_a_pushed_stream_gives_the_rows_that_come_next() {
    let engine = quiet_engine(2);
    run(&engine, "CREATE STREAM s (v INT); INSERT INTO s VALUES (1)");
    let rows = engine.sql("SELECT v * 10 FROM s WHERE v <> 3 LIMIT 2").unwrap();
    run(&engine, "INSERT INTO s VALUES (2), (3); INSERT INTO s VALUES (4), (5)");
    let batches = interrupt_after(&engine, DEADLINE, || rows.collect::<Result<Vec<_>, _>>()).unwrap();
    let values: Vec<_> =
        batches.iter().flat_map(|batch| (0..batch.num_rows()).flat_map(|row| cells(batch, row))).collect();
    assert_eq!(values, ["20", "40"]);
}
