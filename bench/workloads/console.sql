-- A view that takes rows as fast as two cores can, and whose 1,000 rows all change with every epoch.
CREATE TABLE events (sensor INT, value INT) WITH (
  connector = 'generator', 'rows-per-second' = 1000000000, 'fields.sensor.max' = 999, 'fields.value.max' = 999);

CREATE MATERIALIZED VIEW totals AS SELECT sensor, count(*) AS readings, sum(value) AS total FROM events GROUP BY sensor;
