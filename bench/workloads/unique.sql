-- StreamBox: how many distinct values each key has in each second.
SET watermark_delay = '0 seconds';

CREATE TABLE events (ts TIMESTAMP, key BIGINT, value BIGINT) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 10000000,
  'fields.key.max' = 99999, 'fields.value.min' = -9223372036854775808, 'fields.value.max' = 9223372036854775807);

SELECT window_end, key, count(DISTINCT value) AS uniques
FROM TUMBLE(events, ts, INTERVAL '1 second')
GROUP BY window_end, key;
