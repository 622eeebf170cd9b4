-- State that is far larger than the limit. One window holds all or most of the rows. Each view is a workload.
SET watermark_delay = '0 seconds';

CREATE TABLE events (ts TIMESTAMP, id BIGINT, value BIGINT, key AS id * 9223372036) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 1000000,
  'fields.id.max' = 999999999, 'fields.value.max' = 999999);

CREATE TABLE others (ts TIMESTAMP, id BIGINT, value BIGINT) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 1000000, seed = 1,
  'fields.id.max' = 999999999, 'fields.value.max' = 999999);

CREATE VIEW groups AS
SELECT key, count(*) + sum(value) + max(value) - min(value) AS value
FROM TUMBLE(events, ts, INTERVAL '1 hour') GROUP BY window_end, key;

CREATE VIEW medians AS
SELECT id % 100000 AS key, (2 * median(value))::BIGINT AS value
FROM TUMBLE(events, ts, INTERVAL '1 hour') GROUP BY window_end, id % 100000;

CREATE VIEW sliding AS
SELECT id % 200000 AS key, count(*) + sum(value) + max(value) - min(value) AS value
FROM HOP(events, ts, INTERVAL '1 second', INTERVAL '200 seconds') GROUP BY window_end, id % 200000;

CREATE VIEW joined AS
SELECT a.id AS key, a.value + b.value AS value
FROM TUMBLE(events, ts, INTERVAL '1 hour') AS a JOIN TUMBLE(others, ts, INTERVAL '1 hour') AS b
  ON a.id = b.id AND a.window_end = b.window_end;
