-- A sum by four keys. The suite unites this query with the same for sizes of up to 100 seconds.
SET watermark_delay = '0 seconds';

CREATE TABLE events (ts TIMESTAMP, key INT, value INT) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 100000,
  'fields.key.max' = 3);

SELECT window_start, window_end, key, sum(value) AS value
FROM HOP(events, ts, INTERVAL '1 second', INTERVAL '1 seconds')
GROUP BY window_start, window_end, key;
