-- Smart grid: the mean load of all plugs over the last hour.
SET watermark_delay = '0 seconds';

CREATE TABLE events (ts TIMESTAMP, load DOUBLE) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 100000,
  'fields.load.max' = 1000);

SELECT window_end, avg(load) AS load
FROM HOP(events, ts, INTERVAL '1 second', INTERVAL '3600 seconds')
GROUP BY window_end;
