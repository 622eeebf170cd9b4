// The example script that the console offers while the server has no tables.

export const EXAMPLE = `-- A stream that never ends: each sensor's mean over the last five seconds, every second.
CREATE OR REPLACE TABLE example_readings (ts TIMESTAMP, sensor TEXT, celsius DOUBLE, WATERMARK FOR ts AS ts)
WITH (connector = 'generator', 'rows-per-second' = 50000,
  'fields.sensor.values' = 'inlet, turbine, outlet', 'fields.celsius.min' = 15, 'fields.celsius.max' = 25);

SELECT window_end, sensor, round(avg(celsius), 3) AS celsius, count(*) AS readings
FROM HOP(example_readings, ts, INTERVAL '1 second', INTERVAL '5 seconds')
GROUP BY window_end, sensor;`;
