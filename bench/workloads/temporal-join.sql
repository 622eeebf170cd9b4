-- StreamBox: two streams joined by key in each second. A window has as many keys as rows, so a row has about one match.
SET watermark_delay = '0 seconds';

CREATE TABLE events (ts TIMESTAMP, key BIGINT, value BIGINT) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 10000000,
  'fields.key.max' = 9999999, 'fields.value.min' = -9223372036854775808, 'fields.value.max' = 9223372036854775807);

CREATE TABLE others (ts TIMESTAMP, key BIGINT, value BIGINT) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 10000000, seed = 1,
  'fields.key.max' = 9999999, 'fields.value.min' = -9223372036854775808, 'fields.value.max' = 9223372036854775807);

SELECT a.window_end, a.key, a.value, b.value AS other
FROM TUMBLE(events, ts, INTERVAL '1 second') AS a
JOIN TUMBLE(others, ts, INTERVAL '1 second') AS b ON a.window_end = b.window_end AND a.key = b.key;
