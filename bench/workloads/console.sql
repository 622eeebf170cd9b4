-- A view that takes rows as fast as two cores can, and whose 1,000 rows all change with every epoch.
CREATE TABLE events (ts TIMESTAMP, sensor INT, value INT, WATERMARK FOR ts AS ts) WITH (
  connector = 'generator', 'number-of-rows' = 1000000000000, 'rows-per-second' = 1000000,
  'fields.sensor.max' = 999, 'fields.value.max' = 999);

-- It never ends, and so makes the view one that a job feeds.
CREATE STREAM pushed (ts TIMESTAMP, sensor INT, value INT, WATERMARK FOR ts AS ts);

CREATE MATERIALIZED VIEW totals AS
SELECT sensor, count(*) AS readings, sum(value) AS total
FROM (SELECT * FROM events UNION ALL SELECT * FROM pushed) GROUP BY sensor;
