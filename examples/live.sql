-- A stream that never ends: each sensor's mean over the last five seconds, every second. Stop it with Ctrl-C.
CREATE TABLE readings (ts TIMESTAMP, sensor TEXT, celsius DOUBLE, WATERMARK FOR ts AS ts) WITH (
  connector = 'generator', 'rows-per-second' = 100000,
  'fields.sensor.values' = 'inlet, outlet', 'fields.celsius.min' = 15, 'fields.celsius.max' = 25);

SELECT window_end, sensor, count(*) AS readings, round(avg(celsius), 3) AS celsius
FROM HOP(readings, ts, INTERVAL '1 second', INTERVAL '5 seconds')
GROUP BY window_end, sensor;
