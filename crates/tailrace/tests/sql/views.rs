//! Makes seeded writes to small tables, while views over them are created and dropped.
//!
//! After each transaction the tables equal a plain model, and each view equals its query run from
//! scratch over the model's rows, in an engine that has no views. Recursive views have models of
//! their own. `SEED=n` replays one case, and prints its statements.

use std::collections::BTreeSet;
use std::sync::Arc;

use rand::prelude::*;
use tailrace::Engine;
use tailrace::arrow::array::{ArrayRef, Int32Array, RecordBatch};

use crate::session::{Changelog, eventually, quiet_engine, run, try_run};

const SEEDS: u64 = 8;
const STEPS: usize = 24;

type Row = [Option<i32>; 3];

/// The views that are checked by recomputing them. No result depends on how ties in an order are broken.
const QUERIES: &[&str] = &[
    "SELECT id, k + v, CASE WHEN v > 1 THEN 'big ' || CAST(v AS TEXT) END FROM r WHERE k <> 2 OR v IS NULL",
    "SELECT w, 12 / x FROM s WHERE x <> 0 AND 12 / x > 3",
    // Joins.
    "SELECT id, v, w FROM r JOIN s ON r.k = s.k",
    "SELECT id, w FROM r JOIN s ON r.k = s.k AND v = w WHERE x > 0",
    "SELECT id, w FROM r JOIN s ON r.k IS NOT DISTINCT FROM s.k",
    "SELECT id, j FROM r JOIN u ON v < y",
    "SELECT id, w FROM r JOIN s ON r.k + 1 = s.k * 2",
    "SELECT p.w, q.x FROM s p JOIN s q ON p.k = q.k",
    "SELECT id, s.k, w FROM r LEFT JOIN s ON r.k = s.k AND v <= w",
    "SELECT id, s.k, w FROM r RIGHT JOIN s ON r.k = s.k AND x > 1",
    "SELECT s.k, w, a, b FROM s FULL JOIN e ON s.k = a AND w <> b",
    "SELECT id, w, y FROM r LEFT JOIN s ON r.k = s.k LEFT JOIN u ON w = j WHERE y IS NULL OR y > v",
    "SELECT id, w, y FROM r, s, u WHERE r.k = s.k AND s.k = u.k",
    "SELECT id, w, y, b FROM r JOIN s ON r.k = s.k JOIN u ON w = j JOIN e ON y = a WHERE v <> b",
    "SELECT p.a, q.a AS b, t.a AS c FROM e p, e q, e t WHERE p.b = q.a AND q.b = t.a AND t.b = p.a",
    "SELECT id, n FROM r JOIN (SELECT k, count(*) AS n FROM s GROUP BY k) g ON r.k = g.k",
    // Subqueries.
    "SELECT * FROM s WHERE EXISTS (SELECT 1 FROM r WHERE r.k = s.k)",
    "SELECT * FROM s WHERE NOT EXISTS (SELECT 1 FROM r WHERE r.k = s.k AND v > w)",
    "SELECT * FROM s WHERE w IN (SELECT v FROM r)",
    "SELECT * FROM s WHERE w NOT IN (SELECT y FROM u WHERE j < 3)",
    "SELECT id FROM r WHERE v NOT IN (SELECT w FROM s WHERE s.k = r.k)",
    "SELECT id, v IN (SELECT w FROM s WHERE s.k = r.k), EXISTS (SELECT 1 FROM u WHERE y = v) FROM r",
    "SELECT k, w, (SELECT count(*) FROM r WHERE r.k = s.k) AS n, (SELECT y FROM u WHERE j = w) FROM s",
    "SELECT id FROM r WHERE v > (SELECT avg(w) FROM s) OR k = (SELECT max(x) FROM s WHERE w < v)",
    "SELECT id, v > ALL (SELECT w FROM s WHERE s.k = r.k), v < ANY (SELECT y FROM u) FROM r",
    "SELECT id FROM r WHERE EXISTS (SELECT 1 FROM s WHERE s.k = r.k AND w IN (SELECT j FROM u WHERE y <> v))",
    "SELECT k, sum(w) FROM s GROUP BY k HAVING count(*) > (SELECT count(*) FROM r WHERE r.k = s.k)",
    "SELECT id, w FROM r, LATERAL (SELECT w FROM s WHERE s.k = r.k ORDER BY w DESC LIMIT 2) best",
    // Aggregates.
    "SELECT count(*), count(w), sum(w), min(w), max(x), avg(x) FROM s",
    "SELECT k, count(*) AS n FROM s GROUP BY k",
    "SELECT k, x, sum(w), min(w), max(CAST(w AS TEXT)) FROM s GROUP BY k, x",
    "SELECT k, sum(v) FILTER (WHERE id > 2), count_if(v > 1), min(v) FILTER (WHERE id < 5) FROM r GROUP BY k",
    "SELECT k, count(DISTINCT w), sum(DISTINCT x), count(*) FROM s GROUP BY k HAVING max(w) > 1",
    "SELECT k, sum(w * 0.25e0), sum(w * 1.10), round(var_pop(w), 4), round(stddev(x), 4) FROM s GROUP BY k",
    "SELECT k, bool_and(w > 0), bool_or(w > 2), bit_and(w), bit_or(w), bit_xor(w) FROM s GROUP BY k",
    "SELECT k, median(w), quantile_disc(w, 0.75), mode(x) FROM s GROUP BY k",
    "SELECT k, array_agg(v ORDER BY id), string_agg(CAST(v AS TEXT), '-' ORDER BY id DESC) FROM r GROUP BY k",
    "SELECT k, first_value(v ORDER BY id), last_value(v ORDER BY id), arg_max(v, id) FROM r GROUP BY k",
    "SELECT n, count(*) FROM (SELECT k, count(*) AS n FROM s GROUP BY k) GROUP BY n",
    "SELECT r.k, count(w), max(v + w) FROM r LEFT JOIN s ON r.k = s.k GROUP BY r.k",
    // Sets.
    "SELECT DISTINCT k, w FROM s",
    "SELECT k, v FROM r UNION ALL SELECT k, w FROM s",
    "SELECT k, v FROM r UNION SELECT k, w FROM s",
    "SELECT k FROM s EXCEPT SELECT y FROM u",
    "SELECT k FROM s EXCEPT ALL SELECT k FROM r",
    "SELECT k, w FROM s INTERSECT SELECT a, b FROM e",
    "SELECT k FROM s INTERSECT ALL SELECT k FROM r",
    // Order.
    "SELECT id, v FROM r ORDER BY v DESC, id LIMIT 3",
    "SELECT w FROM s ORDER BY w NULLS FIRST LIMIT 4 OFFSET 2",
    "SELECT k, w, row_number() OVER (PARTITION BY k ORDER BY w DESC) AS n FROM s QUALIFY n <= 2",
    "SELECT * FROM s QUALIFY rank() OVER (PARTITION BY k ORDER BY w) <= 2",
    "SELECT * FROM r QUALIFY row_number() OVER (PARTITION BY k ORDER BY id DESC) = 1",
    "SELECT k, sum(w) FROM s GROUP BY k ORDER BY 2 DESC NULLS LAST, 1 LIMIT 2",
    "SELECT k, w, dense_rank() OVER (ORDER BY w), sum(x) OVER (PARTITION BY k ORDER BY w) FROM s",
    "SELECT id, lag(v) OVER o, lead(v, 2) OVER o FROM r WINDOW o AS (PARTITION BY k ORDER BY id)",
    "SELECT id, max(v) OVER (ORDER BY id ROWS BETWEEN 1 PRECEDING AND 1 FOLLOWING) FROM r",
    "SELECT window_end, sum(w) FROM HOP((SELECT to_timestamp_millis(k * 1000) AS ts, w FROM s), ts,
       INTERVAL '1 second', INTERVAL '3 seconds') GROUP BY window_end",
];

/// Computes a recursive view's rows from the table `e`, whose rows are edges from `a` to `b` with the cost `c`.
type GraphModel = fn(&[Row]) -> Vec<String>;

const RECURSIVE: &[(&str, GraphModel)] = &[
    ("p(x, y) AS (SELECT a, b FROM g UNION SELECT x, b FROM p JOIN g ON y = a) SELECT * FROM p", closure),
    ("p(x, y) AS (SELECT a, b FROM g UNION SELECT l.x, m.y FROM p l JOIN p m ON l.y = m.x) SELECT * FROM p", closure),
    ("p(x, y) AS (SELECT a, b FROM g UNION SELECT a, y FROM g JOIN p ON b = x) SELECT * FROM p WHERE x = 1", |e| {
        closure(e).into_iter().filter(|pair| pair.starts_with("1 ")).collect()
    }),
    (
        "even(n) AS (SELECT 0 UNION SELECT b FROM odd JOIN g ON a = n),
         odd(n) AS (SELECT DISTINCT b FROM even JOIN g ON a = n)
         SELECT n, 0 FROM even UNION ALL SELECT n, 1 FROM odd",
        |e| show_pairs(walk(e, (0, 0), |parity, _| Some(1 - parity))),
    ),
    (
        "d(n, cost) AS (SELECT n, min(cost) FROM (SELECT 0 AS n, 0 AS cost UNION ALL
           SELECT b, cost + c FROM d JOIN g ON a = n) GROUP BY n) SELECT * FROM d",
        // The walk stops at a cost of 50, which no shortest path in so small a graph reaches.
        |e| {
            let costs = walk(e, (0, 0), |cost, c| (cost < 50).then_some(cost + c));
            show_pairs(costs.iter().copied().filter(|&(n, cost)| costs.range((n, 0)..(n, cost)).next().is_none()))
        },
    ),
    (
        "w(n, hops) AS (SELECT 0, 0 UNION ALL SELECT b, hops + 1 FROM w JOIN g ON a = n WHERE hops < 3)
         SELECT * FROM w",
        |e| {
            let step = |walks: &Vec<(i32, i32)>| {
                Some(walks.iter().flat_map(|&(n, hops)| edges(e, n).map(move |(b, _)| (b, hops + 1))).collect())
            };
            show_pairs(std::iter::successors(Some(vec![(0, 0)]), step).take(4).flatten())
        },
    ),
];

/// The edges that the recursive views follow.
const GRAPH: &str = "g AS (SELECT * FROM e WHERE a + b + c IS NOT NULL)";

/// Returns the destination and the cost of each edge that leaves `from`.
fn edges(e: &[Row], from: i32) -> impl Iterator<Item = (i32, i32)> {
    e.iter().filter(move |row| row[0] == Some(from)).filter_map(|row| row[1].zip(row[2]))
}

/// Returns the pairs of a node and a label that can be reached from `start`. `next` takes a label and an edge's cost,
/// and returns the label after that edge, or `None` if the edge is not to be followed.
fn walk(e: &[Row], start: (i32, i32), next: impl Fn(i32, i32) -> Option<i32>) -> BTreeSet<(i32, i32)> {
    let (mut seen, mut pending) = (BTreeSet::new(), vec![start]);
    while let Some((node, label)) = pending.pop() {
        if seen.insert((node, label)) {
            pending.extend(edges(e, node).filter_map(|(b, c)| Some((b, next(label, c)?))));
        }
    }
    seen
}

fn closure(e: &[Row]) -> Vec<String> {
    let starts: BTreeSet<i32> = e.iter().filter_map(|row| row[0]).collect();
    let reached = |a| walk(e, (a, 0), |_, _| Some(1)).into_iter().filter(|end| end.1 == 1).map(move |end| (a, end.0));
    show_pairs(starts.into_iter().flat_map(reached))
}

fn show_pairs(pairs: impl IntoIterator<Item = (i32, i32)>) -> Vec<String> {
    sorted(pairs.into_iter().map(|(x, y)| format!("{x} {y}")))
}

fn sorted(rows: impl Iterator<Item = String>) -> Vec<String> {
    let mut rows: Vec<_> = rows.collect();
    rows.sort();
    rows
}

fn literal(value: Option<i32>) -> String {
    value.map_or("NULL".into(), |value| value.to_string())
}

fn value(random: &mut StdRng) -> Option<i32> {
    random.random_ratio(7, 8).then(|| random.random_range(0..5))
}

/// The model of a table. Its key, if it has one, is its first column.
#[derive(Clone)]
struct Table {
    name: &'static str,
    columns: [&'static str; 3],
    keyed: bool,
    rows: Vec<Row>,
}

impl Table {
    /// Makes a random change to the model, which may violate the primary key, and returns its SQL.
    fn write(&mut self, random: &mut StdRng) -> String {
        let Table { name, columns, .. } = *self;
        let (tested, bound) = (random.random_range(0..3), value(random));
        let condition = format!("{} IS NOT DISTINCT FROM {}", columns[tested], literal(bound));
        match random.random_range(0..40) {
            0 => {
                self.rows.clear();
                format!("TRUNCATE {name}")
            }
            1..10 => {
                self.rows.retain(|row| row[tested] != bound);
                format!("DELETE FROM {name} WHERE {condition}")
            }
            10..20 => {
                let (set, new) = (random.random_range(0..3), value(random));
                self.rows.iter_mut().filter(|row| row[tested] == bound).for_each(|row| row[set] = new);
                format!("UPDATE {name} SET {} = {} WHERE {condition}", columns[set], literal(new))
            }
            _ => self.insert(random),
        }
    }

    fn insert(&mut self, random: &mut StdRng) -> String {
        let [key, second, third] = self.columns;
        let (count, first_key) = (random.random_range(1..5), random.random_range(0..8));
        let on_conflict = if self.keyed { random.random_range(0..4) } else { 0 };
        let mut values = vec![];
        for index in 0..count {
            let first = if self.keyed { Some(first_key + index) } else { value(random) };
            let row = [first, value(random), value(random)];
            values.push(format!("({})", row.map(literal).join(", ")));
            match (self.rows.iter().position(|old| old[0] == first), on_conflict) {
                (None, _) | (_, 0) => self.rows.push(row),
                (Some(_), 1) => {}
                (Some(old), _) => self.rows[old] = [first, row[1], self.rows[old][1]],
            }
        }
        let clause = match on_conflict {
            0 => String::new(),
            1 => "ON CONFLICT DO NOTHING".into(),
            _ => format!(
                "ON CONFLICT ({key}) DO UPDATE SET {second} = excluded.{second}, {third} = {}.{second}",
                self.name
            ),
        };
        format!("INSERT INTO {} VALUES {} {clause}", self.name, values.join(", "))
    }

    fn keeps_its_key(&self) -> bool {
        !self.keyed || self.rows.iter().filter_map(|row| row[0]).collect::<BTreeSet<_>>().len() == self.rows.len()
    }

    fn batch(&self) -> RecordBatch {
        let column =
            |index: usize| Arc::new(self.rows.iter().map(|row| row[index]).collect::<Int32Array>()) as ArrayRef;
        RecordBatch::try_from_iter_with_nullable((0..3).map(|index| (self.columns[index], column(index), true)))
            .unwrap()
    }
}

struct View {
    name: String,
    query: String,
    model: Option<GraphModel>,
    /// The steps in which the view exists. It is created before the first, and dropped after the last.
    steps: std::ops::RangeInclusive<usize>,
    subscription: Option<Changelog>,
}

struct Case {
    seed: u64,
    random: StdRng,
    views: Vec<View>,
    tables: Vec<Table>,
    engine: Engine,
    from_scratch: Engine,
}

impl Case {
    /// Creates a case. The seed's lowest bits choose the number of threads, `share_state`, and whether to make indexes.
    fn new(seed: u64) -> Case {
        let mut random = StdRng::seed_from_u64(seed);
        let plain = QUERIES.iter().map(|query| (query.to_string(), None));
        let recursive =
            RECURSIVE.iter().map(|(query, model)| (format!("WITH RECURSIVE {GRAPH}, {query}"), Some(*model)));
        let view = |(index, (query, model)): (usize, (String, Option<GraphModel>))| {
            let first = random.random_range(0..STEPS - 4);
            let steps = first..=usize::min(first + random.random_range(2..12), STEPS - 1);
            View { name: format!("v{index}"), query, model, steps, subscription: None }
        };
        let views = plain.chain(recursive).enumerate().map(view).collect();
        let tables = [
            ("r", ["id", "k", "v"], true),
            ("s", ["k", "w", "x"], false),
            ("u", ["j", "k", "y"], true),
            ("e", ["a", "b", "c"], false),
        ];
        let tables = tables.map(|(name, columns, keyed)| Table { name, columns, keyed, rows: vec![] }).to_vec();
        let engine = quiet_engine(if seed & 1 == 0 { 1 } else { 3 });
        let case = Case { seed, random, views, tables, engine, from_scratch: quiet_engine(1) };
        case.execute(&format!("SET share_state = {}", seed & 2 == 0));
        for Table { name, columns: [first, second, third], keyed, .. } in &case.tables {
            let key = if *keyed { "PRIMARY KEY" } else { "" };
            case.execute(&format!("CREATE TABLE {name} ({first} INT {key}, {second} INT, {third} INT)"));
        }
        if seed & 4 != 0 {
            for index in ["r (k)", "s (k)", "s (w)", "u (k)", "u (y)", "e (a)", "e (b)"] {
                case.execute(&format!("CREATE INDEX ON {index}"));
            }
        }
        case
    }

    fn try_execute(&self, sql: &str) -> tailrace::Result<()> {
        if std::env::var_os("SEED").is_some() {
            println!("{sql};");
        }
        try_run(&self.engine, sql).map(drop)
    }

    fn execute(&self, sql: &str) {
        self.try_execute(sql).unwrap_or_else(|error| panic!("SEED={}: {sql}\n{error}", self.seed));
    }

    /// Runs one random write, and returns true if it succeeded. It must fail exactly if it violates a primary key.
    fn write(&mut self) -> bool {
        let index = self.random.random_range(0..self.tables.len());
        let mut table = self.tables[index].clone();
        let sql = table.write(&mut self.random);
        let outcome = self.try_execute(&sql);
        assert_eq!(outcome.is_ok(), table.keeps_its_key(), "SEED={}: {sql}: {outcome:?}", self.seed);
        outcome.map(|()| self.tables[index] = table).is_ok()
    }

    fn transaction(&mut self, step: usize) {
        let before = self.tables.clone();
        self.execute("BEGIN");
        let succeeded = (0..self.random.random_range(1..8)).all(|_| self.write());
        if succeeded && self.random.random_ratio(1, 4) {
            self.check(step, false);
        }
        if succeeded && self.random.random_ratio(5, 6) {
            self.execute("COMMIT");
        } else {
            self.execute("ROLLBACK");
            self.tables = before;
        }
    }

    fn check(&mut self, step: usize, committed: bool) {
        let (seed, engine) = (self.seed, self.engine.clone());
        for table in &self.tables {
            let wanted = sorted(table.rows.iter().map(|row| row.map(literal).join(" ")));
            assert_eq!(run(&engine, &format!("SELECT * FROM {}", table.name)), wanted, "SEED={seed}: {}", table.name);
            let batch = table.batch();
            self.from_scratch.register(table.name, batch.schema(), vec![batch]).unwrap();
        }
        for view in self.views.iter_mut().filter(|view| view.steps.contains(&step)) {
            let View { name, query, model, subscription, .. } = view;
            let wanted = model.map_or_else(|| run(&self.from_scratch, query), |model| model(&self.tables[3].rows));
            assert_eq!(run(&engine, &format!("SELECT * FROM {name}")), wanted, "SEED={seed}: {name} is {query}");
            if self.random.random_ratio(1, 6) {
                assert_eq!(run(&engine, query), wanted, "SEED={seed}: {query}");
            }
            if let Some(changes) = subscription.as_mut().filter(|_| committed) {
                changes.reach(&engine, &wanted).unwrap();
            }
        }
    }

    fn step(&mut self, step: usize) {
        for index in 0..self.views.len() {
            let View { name, query, steps, .. } = &self.views[index];
            if *steps.start() == step {
                self.execute(&format!("CREATE MATERIALIZED VIEW {name} AS {query}"));
                let subscribe = format!("SUBSCRIBE {name}");
                self.views[index].subscription =
                    self.random.random_ratio(1, 3).then(|| Changelog::new(&self.engine, &subscribe));
            }
        }
        if self.random.random_ratio(1, 3) {
            self.write();
        } else {
            self.transaction(step);
        }
        self.check(step, true);
        for index in 0..self.views.len() {
            if *self.views[index].steps.end() == step {
                self.views[index].subscription = None;
                self.execute(&format!("DROP MATERIALIZED VIEW {}", self.views[index].name));
            }
        }
    }
}

#[test]
fn views_equal_their_queries_after_every_commit() {
    let seeds = std::env::var("SEED").map_or(0..SEEDS, |seed| {
        let seed: u64 = seed.parse().unwrap();
        seed..seed + 1
    });
    for seed in seeds {
        println!("-- SEED={seed}");
        let mut case = Case::new(seed);
        for _ in 0..24 {
            case.write();
        }
        (0..STEPS).for_each(|step| case.step(step));
        case.execute("DROP TABLE r; DROP TABLE s; DROP TABLE u; DROP TABLE e");
        eventually(&case.engine, "SELECT name FROM system.arrangements", &[]);
    }
}
