-- The sum and the least of the last 1,024 rows, at every row.
SET watermark_delay = '0 seconds';

CREATE TABLE events (ts TIMESTAMP, value DOUBLE) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 100000);

SELECT sum(value) OVER w AS total, min(value) OVER w AS least
FROM events
WINDOW w AS (ORDER BY ts ROWS BETWEEN 1023 PRECEDING AND CURRENT ROW);
