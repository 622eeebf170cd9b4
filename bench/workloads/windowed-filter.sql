-- StreamBox: the rows of one stream that are above the other's mean in the same second.
SET watermark_delay = '0 seconds';

CREATE TABLE events (ts TIMESTAMP, key BIGINT, value BIGINT) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 10000000,
  'fields.key.max' = 99999, 'fields.value.min' = -9223372036854775808, 'fields.value.max' = 9223372036854775807);

CREATE TABLE others (ts TIMESTAMP, key BIGINT, value BIGINT) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 10000000, seed = 1,
  'fields.key.max' = 99999, 'fields.value.min' = -9223372036854775808, 'fields.value.max' = 9223372036854775807);

WITH means AS (SELECT window_end, avg(value) AS mean FROM TUMBLE(events, ts, INTERVAL '1 second') GROUP BY window_end)
SELECT b.window_end, b.key, b.value
FROM TUMBLE(others, ts, INTERVAL '1 second') AS b
JOIN means ON b.window_end = means.window_end AND b.value > means.mean;
