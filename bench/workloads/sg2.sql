-- Smart grid: each plug's mean load over the last 128 seconds.
SET watermark_delay = '0 seconds';

CREATE TABLE events (ts TIMESTAMP, plug INT, household INT, house INT, load DOUBLE) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 100000,
  'fields.plug.max' = 9, 'fields.household.max' = 4, 'fields.house.max' = 39, 'fields.load.max' = 1000);

SELECT window_end, plug, household, house, avg(load) AS load
FROM HOP(events, ts, INTERVAL '1 second', INTERVAL '128 seconds')
GROUP BY window_end, plug, household, house;
