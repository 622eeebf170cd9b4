-- A view for each operator whose memory is measured. Each has a `value` that needs the operator's work.
CREATE TABLE events (ts TIMESTAMP, key BIGINT, value BIGINT, WATERMARK FOR ts AS ts) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 100000,
  'fields.key.max' = 99999, 'fields.value.max' = 999999);

CREATE TABLE others (ts TIMESTAMP, key BIGINT, value BIGINT, WATERMARK FOR ts AS ts) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 100000, seed = 1,
  'fields.key.max' = 99999, 'fields.value.max' = 999999);

CREATE VIEW sessions AS
SELECT sum(value) AS value FROM SESSION(events PARTITION BY key, ts, INTERVAL '2 seconds')
GROUP BY window_start, window_end, key;

CREATE VIEW count_windows AS
SELECT sum(value) AS value FROM COUNT_WINDOW(events PARTITION BY key, 5) GROUP BY window_start, key;

CREATE VIEW over_rows AS
SELECT min(value) OVER (PARTITION BY key ORDER BY ts ROWS BETWEEN 4 PRECEDING AND CURRENT ROW) AS value FROM events;

CREATE VIEW top_k AS
SELECT value FROM TUMBLE(events, ts, INTERVAL '4 seconds')
QUALIFY row_number() OVER (PARTITION BY window_end, key ORDER BY value DESC) <= 3;

CREATE VIEW medians AS
SELECT median(value) AS value FROM TUMBLE(events, ts, INTERVAL '4 seconds') GROUP BY window_end, key;

CREATE VIEW window_join AS
SELECT a.value + b.value AS value FROM TUMBLE(events, ts, INTERVAL '1 second') AS a
JOIN TUMBLE(others, ts, INTERVAL '1 second') AS b ON a.window_end = b.window_end AND a.key = b.key;

CREATE VIEW interval_join AS
SELECT a.value + b.value AS value FROM events AS a
JOIN others AS b ON a.key = b.key AND b.ts BETWEEN a.ts AND a.ts + INTERVAL '1 second';

CREATE VIEW asof_join AS
SELECT a.value + b.value AS value FROM events AS a ASOF JOIN others AS b ON a.key = b.key AND a.ts >= b.ts;

CREATE VIEW deduplication AS
SELECT value FROM events QUALIFY row_number() OVER (PARTITION BY key ORDER BY ts) = 1;
