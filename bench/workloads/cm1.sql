-- Cluster monitoring: the CPU that each category of task asked for in the last minute.
SET watermark_delay = '0 seconds';

CREATE TABLE events (ts TIMESTAMP, category INT, cpu DOUBLE) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 100000,
  'fields.category.max' = 7);

SELECT window_end, category, sum(cpu) AS cpu
FROM HOP(events, ts, INTERVAL '1 second', INTERVAL '60 seconds')
GROUP BY window_end, category;
