//! Checks every kind of window, `OVER`, Top-N and joins against models.
//!
//! Results are compared as rows of integers, in any order.

use std::collections::{BTreeMap, BTreeSet};

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type};
use rand::prelude::*;

use super::{Row, both_ways, partition, seeds, watermarks};

const CASES: u64 = 400;

/// The values of one row, or of one column, of a result.
type Cells = Vec<Option<i64>>;

/// An input row that has a time, with the watermark that it is judged by and its position in input order.
#[derive(Clone, Copy)]
struct Event {
    time: i64,
    key: Option<i64>,
    value: Option<i64>,
    watermark: i64,
    sequence_number: usize,
}

/// A query, its expected result, and the number of input rows that are late for it.
type Case = (String, Vec<Cells>, usize);

/// Generates a random [`Case`] over the given input rows.
struct Maker<'a> {
    random: &'a mut StdRng,
    /// The tables `t` and `u`, without the rows that have no time.
    tables: [Vec<Event>; 2],
    has_watermark: bool,
    /// Whether the query has a key.
    keyed: bool,
    /// Whether the query has aggregates that keep their values, such as `median`.
    holistic: bool,
}

fn events(partitions: &[Vec<Row>], delay: Option<i64>) -> Vec<Event> {
    let mut events = vec![];
    for rows in partitions {
        for (row, watermark) in rows.iter().zip(watermarks(rows, delay)) {
            let sequence_number = events.len();
            events.extend(row.time.map(|time| Event {
                time,
                key: row.number,
                value: row.value,
                watermark,
                sequence_number,
            }));
        }
    }
    events
}

fn ticks(count: i64) -> String {
    format!("INTERVAL '{count} microseconds'")
}

impl Maker<'_> {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(self.random).unwrap()
    }

    fn key(&self, event: &Event) -> Option<i64> {
        event.key.filter(|_| self.keyed)
    }

    /// Returns the key's SQL in three forms: for the select list, for `GROUP BY`, and as a `PARTITION BY` clause.
    fn key_sql(&self) -> [&'static str; 3] {
        if self.keyed { ["number", ", number", "PARTITION BY number"] } else { ["NULL::BIGINT", "", ""] }
    }

    /// Returns the SQL of the aggregate calls, each followed by the clause `over`.
    fn aggregates(&self, over: &str) -> String {
        let plain = [
            "count(*)#",
            "count(value)#",
            "sum(value)#",
            "min(value)#",
            "CAST(max(CAST(value AS DOUBLE))# AS INT)",
            "bit_xor(value)#",
        ];
        let holistic = [
            "CAST(2 * median(value)# AS INT)",
            "count(DISTINCT value)#",
            "mode(value)#",
            "quantile_disc(value, 0.25)#",
            "first_value(value) IGNORE NULLS#",
            "last_value(value) IGNORE NULLS#",
            "arg_max(value, abs(value))#",
        ];
        plain
            .iter()
            .chain(holistic.iter().filter(|_| self.holistic))
            .map(|call| call.replace('#', over))
            .collect::<Vec<_>>()
            .join(", ")
    }

    /// Returns the expected values of [`Self::aggregates`] for `rows`, which must be in order of time.
    fn answer(&self, rows: &[Event]) -> Cells {
        let values = || rows.iter().filter_map(|row| row.value);
        let count = |count: usize| Some(count as i64);
        let mut cells = vec![
            count(rows.len()),
            count(values().count()),
            values().reduce(|a, b| a + b),
            values().min(),
            values().max(),
        ];
        cells.push(values().reduce(|a, b| a ^ b));
        if self.holistic {
            let mut sorted: Vec<i64> = values().collect();
            sorted.sort();
            let (n, runs) = (sorted.len(), || sorted.chunk_by(i64::eq));
            let widest = rows
                .iter()
                .filter(|row| row.value.is_some())
                .min_by_key(|row| (row.value.map(|v| -v.abs()), row.sequence_number));
            cells.extend([
                (n > 0).then(|| sorted[(n - 1) / 2] + sorted[n / 2]),
                count(runs().count()),
                runs().min_by_key(|run| usize::MAX - run.len()).map(|run| run[0]),
                (n > 0).then(|| sorted[n.div_ceil(4) - 1]),
                values().next(),
                values().next_back(),
                widest.and_then(|row| row.value),
            ]);
        }
        cells
    }

    /// Returns the rows of `t` that are not late, by key and in order of time, and the number of late rows.
    fn series(&self) -> (BTreeMap<Option<i64>, Vec<Event>>, usize) {
        let (mut rows, late): (Vec<Event>, Vec<Event>) =
            self.tables[0].iter().partition(|row| row.time >= row.watermark);
        rows.sort_by_key(|row| row.time);
        let mut series = BTreeMap::<_, Vec<Event>>::new();
        rows.into_iter().for_each(|row| series.entry(self.key(&row)).or_default().push(row));
        (series, late.len())
    }

    /// Generates a `HOP` or a `CUMULATE`, several of them that can share panes, or a `HOP` with `FILL`.
    fn panes(&mut self) -> Case {
        let ([key, group, _], step) = (self.key_sql(), self.pick(&[1, 3, 10]));
        let (mut queries, mut results, mut late) = (vec![], vec![], BTreeSet::new());
        let (count, mut rows) = (self.pick(&[1, 1, 2, 4]), self.tables[0].clone());
        rows.sort_by_key(|row| row.time);
        for number in 0..count {
            let (slide, cumulates) = (step * self.pick(&[1, 1, 2, 3]), self.random.random_bool(0.4));
            let (size, offset) =
                (if cumulates { slide } else { step } * self.pick(&[1, 2, 3, 7]), step * self.pick(&[0, 0, 1, -5]));
            let fill = if count == 1 && !cumulates { self.pick(&[0, 1, 6]) } else { 0 };
            let bounds = |time: i64| -> Vec<(i64, i64)> {
                let period = time - (time - offset).rem_euclid(size);
                match cumulates {
                    true => (1..=size / slide)
                        .map(|steps| (period, period + steps * slide))
                        .filter(|(_, end)| *end > time)
                        .collect(),
                    false => (time - size + 1..=time)
                        .filter(|start| (start - offset) % slide == 0)
                        .map(|start| (start, start + size))
                        .collect(),
                }
            };
            let mut groups = BTreeMap::<_, Vec<Event>>::new();
            for row in &rows {
                late.extend(
                    bounds(row.time).last().filter(|(_, end)| *end <= row.watermark).map(|_| row.sequence_number),
                );
                for window in bounds(row.time).into_iter().filter(|(_, end)| *end > row.watermark) {
                    groups.entry((window, self.key(row))).or_default().push(*row);
                }
            }
            for ((start, end), key) in groups.keys().copied().collect::<Vec<_>>() {
                let later = (1..=fill).map(|windows| (start + windows * slide, end + windows * slide));
                later
                    .filter(|(start, _)| *start <= rows[rows.len() - 1].time)
                    .for_each(|window| _ = groups.entry((window, key)).or_default());
            }
            let cells = |(((start, end), key), rows): (_, Vec<Event>)| {
                [vec![Some(number), Some(start), Some(end), key], self.answer(&rows)].concat()
            };
            results.extend(groups.into_iter().map(cells));
            let (function, fill) = (
                if cumulates { "CUMULATE" } else { "HOP" },
                (fill > 0).then(|| format!(", FILL => {}", ticks(fill * slide))),
            );
            let arguments = [slide, size, offset].map(ticks).join(", ") + &fill.unwrap_or_default();
            queries.push(format!(
                "SELECT {number}, window_start, window_end, {key}, {} FROM {function}(t, time, {arguments}) GROUP BY window_start, window_end{group}",
                self.aggregates("")
            ));
        }
        (queries.join(" UNION ALL "), results, late.len())
    }

    /// Generates sessions or count windows, perhaps with a `WHERE` after them, and with an extra key in `GROUP BY`.
    fn row_windows(&mut self) -> Case {
        let ([key, group, by], (series, late)) = (self.key_sql(), self.series());
        let (gap, size, slide) = (self.pick(&[1, 3, 20]), self.pick(&[1, 2, 5, 30]), self.pick(&[1, 2, 5, 30]));
        let (sessions, finer, least) = (
            self.random.random_bool(0.6) || !self.has_watermark,
            self.random.random_bool(0.3),
            self.pick(&[None, Some(0)]),
        );
        let mut results = vec![];
        for (key, rows) in &series {
            let windows: Vec<(i64, i64, &[Event])> = match sessions {
                true => rows
                    .chunk_by(|a, b| b.time - a.time <= gap)
                    .map(|rows| (rows[0].time, rows[rows.len() - 1].time + gap, rows))
                    .collect(),
                false => (0..rows.len())
                    .step_by(slide)
                    .map(|at| (at as i64, (at + size) as i64, &rows[at..rows.len().min(at + size)]))
                    .collect(),
            };
            for (start, end, rows) in windows {
                let mut groups = BTreeMap::<_, Vec<Event>>::new();
                for row in rows.iter().filter(|row| row.value >= least) {
                    groups.entry(row.value.map(|value| value % 2).filter(|_| finer)).or_default().push(*row);
                }
                results.extend(
                    groups
                        .into_iter()
                        .map(|(odd, rows)| [vec![Some(start), Some(end), *key, odd], self.answer(&rows)].concat()),
                );
            }
        }
        // A count window goes by event time only if its input has a watermark, and a registered table declares none.
        // An `OVER` in order of time gives it one.
        let function = match sessions {
            true => format!("SESSION(t {by}, time, {})", ticks(gap)),
            false => {
                format!("COUNT_WINDOW((SELECT *, row_number() OVER (ORDER BY time) FROM t) {by}, {size}, {slide})")
            }
        };
        let (odd, more) = if finer { ("value % 2", ", value % 2") } else { ("NULL::INT", "") };
        let filter = least.map(|least| format!("WHERE value >= {least}")).unwrap_or_default();
        let sql = format!(
            "SELECT window_start, window_end, {key}, {odd}, {} FROM {function} {filter} GROUP BY window_start, window_end{group}{more}",
            self.aggregates("")
        );
        (sql, results, late)
    }

    /// Generates aggregates over a `ROWS` or `RANGE` frame, perhaps with ranks, `lag` and `nth_value`.
    fn frames(&mut self) -> Case {
        let ([_, _, by], (series, late), by_range) = (self.key_sql(), self.series(), self.random.random());
        let (start, end) = (
            self.pick(&[None, Some(0), Some(-1), Some(-6), Some(-70), Some(-1500)]),
            self.pick(&[Some(0), Some(0), Some(0), Some(-2), Some(3), None]),
        );
        let (end, others) = (end.map(|end| end.max(start.unwrap_or(end))), self.random.random_bool(0.5));
        let mut results = vec![];
        for rows in series.values() {
            let measure = |at: usize| if by_range { rows[at].time } else { at as i64 };
            let positions: Vec<usize> = (0..rows.len()).collect();
            for (at, row) in rows.iter().enumerate() {
                let from =
                    start.map_or(0, |offset| positions.partition_point(|other| measure(*other) < measure(at) + offset));
                let to = end.map_or(rows.len(), |offset| {
                    positions.partition_point(|other| measure(*other) <= measure(at) + offset)
                });
                let (frame, before) = (&rows[from..to.max(from)], rows.partition_point(|other| other.time < row.time));
                let mut cells = [vec![Some(row.time), row.value], self.answer(frame)].concat();
                if others {
                    let ranks = [at, before, rows[..before].chunk_by(|a, b| a.time == b.time).count()];
                    cells.extend(ranks.map(|rank| Some(rank as i64 + 1)));
                    cells.extend([
                        at.checked_sub(2).map_or(Some(99), |at| rows[at].value),
                        frame.get(1).and_then(|row| row.value),
                    ]);
                }
                results.push(cells);
            }
        }
        let bound = |offset: Option<i64>, side: &str| match offset {
            None => format!("UNBOUNDED {side}"),
            Some(0) => "CURRENT ROW".into(),
            Some(offset) => format!(
                "{} {}",
                if by_range { ticks(offset.abs()) } else { offset.abs().to_string() },
                if offset < 0 { "PRECEDING" } else { "FOLLOWING" }
            ),
        };
        let (order, kind) = (format!("{by} ORDER BY time"), if by_range { "RANGE" } else { "ROWS" });
        let frame =
            format!(" OVER ({order} {kind} BETWEEN {} AND {})", bound(start, "PRECEDING"), bound(end, "FOLLOWING"));
        let more = ["row_number()", "rank()", "dense_rank()", "lag(value, 2, 99)"]
            .map(|call| format!(", {call} OVER ({order})"))
            .concat();
        let more = if others { format!("{more}, nth_value(value, 2){frame}") } else { String::new() };
        (format!("SELECT time, value, {}{more} FROM t WHERE time IS NOT NULL", self.aggregates(&frame)), results, late)
    }

    /// Generates a Top-N: by value within a tumbling window, or by time with no window.
    fn top(&mut self) -> Case {
        let (size, limit, rank) =
            (self.pick(&[None, Some(4), Some(100)]), self.pick(&[1, 1, 3]), self.random.random_range(0..3));
        let (mut groups, mut late, mut results) = (BTreeMap::<_, Vec<Event>>::new(), 0, vec![]);
        for row in &self.tables[0] {
            match size.map(|size| row.time - row.time.rem_euclid(size) + size) {
                Some(end) if end <= row.watermark => late += 1,
                end => groups.entry((end, self.key(row))).or_default().push(*row),
            }
        }
        for mut rows in groups.into_values() {
            let order =
                |row: &Event| if size.is_some() { row.value.map_or(i64::MIN, |value| -value) } else { row.time };
            rows.sort_by_key(order);
            let mut before = 0;
            for (dense, peers) in rows.chunk_by(|a, b| order(a) == order(b)).enumerate() {
                let ranked = (before..).zip(peers).map(|(at, row)| ([at, before, dense][rank] + 1, row));
                results.extend(
                    ranked
                        .filter(|(rank, _)| *rank <= limit)
                        .map(|(rank, row)| vec![Some(row.time), row.key, row.value, Some(rank as i64)]),
                );
                before += peers.len();
            }
        }
        let ([_, key, by], function) = (self.key_sql(), ["row_number", "rank", "dense_rank"][rank]);
        let timed = "(SELECT * FROM t WHERE time IS NOT NULL)";
        let (order, input) = match size {
            Some(size) => (
                format!("PARTITION BY window_end{key} ORDER BY value DESC"),
                format!("TUMBLE({timed}, time, {})", ticks(size)),
            ),
            None => (format!("{by} ORDER BY time"), timed.into()),
        };
        (
            format!("SELECT time, number, value, {function}() OVER ({order}) AS n FROM {input} QUALIFY n <= {limit}"),
            results,
            late,
        )
    }

    /// Generates a window, interval or `ASOF` join of `t` and `u`.
    fn join(&mut self) -> Case {
        let (size, (low, high)) =
            (self.pick(&[None, None, Some(5), Some(40)]), self.pick(&[(-3, 4), (0, 9), (2, 5), (-30, -20), (0, 1)]));
        let nearest = self.pick(&[None, None, Some(">="), Some(">"), Some("<="), Some("<")]).filter(|_| size.is_none());
        let kind =
            self.pick(&["INNER", "LEFT", "RIGHT", "FULL", "SEMI", "ANTI"][..if nearest.is_some() { 2 } else { 6 }]);
        let has_rest = nearest.is_none() && self.random.random();
        let end = |row: &Event| size.map(|size| row.time - row.time.rem_euclid(size) + size);
        let in_time = |row: &&Event| end(row).map_or(row.time >= row.watermark, |end| end > row.watermark);
        let [left, right] = self.tables.each_ref().map(|rows| rows.iter().filter(in_time).collect::<Vec<_>>());
        let meets = |a: &Event, b: &Event| {
            let near = match nearest {
                Some(op) => op.contains(['<', '=', '>'][(a.time.cmp(&b.time) as i32 + 1) as usize]),
                None if size.is_some() => end(a) == end(b),
                None => (low..=high).contains(&(b.time - a.time)),
            };
            near && (!self.keyed || (a.key.is_some() && a.key == b.key))
                && (!has_rest || (a.value.is_some() && a.value < b.value))
        };
        let cells = |row: Option<&Event>| vec![row.map(|row| row.time), row.and_then(|row| row.value)];
        let (mut results, pairs) = (vec![], !["SEMI", "ANTI"].contains(&kind));
        for a in &left {
            let mut found: Vec<&Event> = right.iter().copied().filter(|b| meets(a, b)).collect();
            if nearest.is_some() {
                found = Vec::from_iter(found.into_iter().max_by_key(|b| (-(b.time - a.time).abs(), b.sequence_number)));
            }
            results.extend(found.iter().filter(|_| pairs).map(|b| [cells(Some(a)), cells(Some(b))].concat()));
            if if found.is_empty() { ["LEFT", "FULL", "ANTI"].contains(&kind) } else { kind == "SEMI" } {
                results.push([cells(Some(a)), if pairs { cells(None) } else { vec![] }].concat());
            }
        }
        let unmatched = right.iter().filter(|b| ["RIGHT", "FULL"].contains(&kind) && !left.iter().any(|a| meets(a, b)));
        results.extend(unmatched.map(|b| [cells(None), cells(Some(b))].concat()));

        let input = |table: &str| {
            let timed = format!("(SELECT * FROM {table} WHERE time IS NOT NULL)");
            size.map_or(timed.clone(), |size| format!("TUMBLE({timed}, time, {})", ticks(size)))
        };
        let near = match nearest {
            Some(op) => format!("a.time {op} b.time"),
            None if size.is_some() => "a.window_end = b.window_end".into(),
            None => format!("b.time BETWEEN a.time + {} AND a.time + {}", ticks(low), ticks(high)),
        };
        let optional = |wanted: bool, text: &'static str| if wanted { text } else { "" };
        let sql = format!(
            "SELECT a.time, a.value{} FROM {} a {} {kind} JOIN {} b ON {near}{}{}",
            optional(pairs, ", b.time, b.value"),
            input("t"),
            optional(nearest.is_some(), "ASOF"),
            input("u"),
            optional(self.keyed, " AND a.number = b.number"),
            optional(has_rest, " AND a.value < b.value"),
        );
        (sql, results, self.tables.iter().map(Vec::len).sum::<usize>() - left.len() - right.len())
    }
}

fn integers(batches: &[RecordBatch]) -> Vec<Cells> {
    let mut rows = vec![];
    for batch in batches {
        let columns: Vec<Cells> = batch
            .columns()
            .iter()
            .map(|column| cast(column, &DataType::Int64).unwrap().as_primitive::<Int64Type>().iter().collect())
            .collect();
        rows.extend((0..batch.num_rows()).map(|row| columns.iter().map(|column| column[row]).collect::<Cells>()));
    }
    rows.sort();
    rows
}

#[test]
fn operators_match_the_model_and_survive_crashes() {
    for seed in seeds(CASES) {
        let random = &mut StdRng::seed_from_u64(seed);
        let (kind, holistic) = (seed % 5, random.random());
        let most_rows =
            *[3, 40, 300, 300, if kind == 4 || (kind == 2 && holistic) { 500 } else { 9000 }].choose(random).unwrap();
        let counts = [random.random_range(1..=3), if kind == 4 { random.random_range(1..=2) } else { 0 }];
        let sizes: Vec<usize> = (0..counts[0] + counts[1]).map(|_| random.random_range(0..=most_rows)).collect();
        let partitions: Vec<Vec<Row>> = sizes.into_iter().map(|rows| partition(random, rows)).collect();
        let delay = *[None, Some(0), Some(3), Some(20), Some(60)].choose(random).unwrap();
        let tables = [&partitions[..counts[0]], &partitions[counts[0]..]].map(|partitions| events(partitions, delay));
        let timeless = partitions.iter().map(Vec::len).sum::<usize>() - tables.iter().map(Vec::len).sum::<usize>();

        let mut maker =
            Maker { keyed: random.random_bool(0.7), random, tables, has_watermark: delay.is_some(), holistic };
        let (sql, mut wanted, late) =
            [Maker::panes, Maker::row_windows, Maker::frames, Maker::top, Maker::join][kind as usize](&mut maker);
        let union = |range: std::ops::Range<usize>| {
            range.map(|index| format!("SELECT * FROM p{index}")).collect::<Vec<_>>().join(" UNION ALL ")
        };
        let second = (counts[1] > 0).then(|| format!(", u AS ({})", union(counts[0]..partitions.len())));
        let sql = format!("WITH t AS ({}){} {sql}", union(0..counts[0]), second.unwrap_or_default());
        println!("SEED={seed}, delay {delay:?}: {sql}");
        wanted.sort();
        both_ways(&partitions, &sql, delay, (late + if kind < 2 { timeless } else { 0 }) as u64, random, |batches| {
            let got = integers(batches);
            assert_eq!(got.iter().zip(&wanted).find(|(got, wanted)| got != wanted), None);
            assert_eq!(got.len(), wanted.len());
        });
    }
}
