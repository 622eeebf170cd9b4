-- StreamBox: in each second, the houses with the most plugs whose mean load is above that of all plugs.
SET watermark_delay = '0 seconds';

CREATE TABLE events (ts TIMESTAMP, house BIGINT, plug BIGINT, load DOUBLE) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 10000000,
  'fields.house.max' = 999, 'fields.plug.max' = 99, 'fields.load.max' = 1000);

WITH plugs AS (
  SELECT window_end, house, sum(load) AS total, count(*) AS samples
  FROM TUMBLE(events, ts, INTERVAL '1 second')
  GROUP BY window_end, house, plug
), high AS (
  SELECT window_end, house FROM plugs
  WINDOW w AS (PARTITION BY window_end)
  QUALIFY total / samples > sum(total) OVER w / sum(samples) OVER w
), houses AS (
  SELECT window_end, house, count(*) AS plugs FROM high GROUP BY window_end, house
)
SELECT * FROM houses
QUALIFY rank() OVER (PARTITION BY window_end ORDER BY plugs DESC) = 1;
