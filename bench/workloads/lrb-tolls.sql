-- Linear Road: each minute's tolls, on segments that are slow and crowded and have no accident.
SET watermark_delay = '0 seconds';

CREATE TABLE reports (ts TIMESTAMP, vehicle BIGINT, feet INT, speed INT) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 100000,
  'fields.vehicle.max' = 99999, 'fields.feet.max' = 5279, 'fields.speed.max' = 80);

-- A vehicle keeps to one segment, and a quarter of the segments have over 50.
-- In each minute about 250 pairs of vehicles stand at the start of theirs.
CREATE VIEW events AS
SELECT ts, vehicle, CAST(vehicle % 10 AS INT) AS highway, CAST(vehicle / 10 % 2 AS INT) AS direction,
  CAST(vehicle * vehicle / 100000000 * 5280 + if((vehicle / 40 + minute(ts)) % 199 = 0, 0, feet) AS INT) AS position,
  speed
FROM reports;

WITH slow AS (
  SELECT window_end, highway, direction, position / 5280 AS segment
  FROM HOP(events, ts, INTERVAL '1 minute', INTERVAL '5 minutes')
  GROUP BY window_end, highway, direction, position / 5280
  HAVING avg(speed) < 40
), crowded AS (
  SELECT window_end, highway, direction, position / 5280 AS segment, count(DISTINCT vehicle) AS vehicles
  FROM TUMBLE(events, ts, INTERVAL '1 minute')
  GROUP BY window_end, highway, direction, position / 5280
  HAVING count(DISTINCT vehicle) > 50
), stopped AS (
  SELECT * FROM events
  WINDOW w AS (PARTITION BY vehicle ORDER BY ts)
  QUALIFY position = lag(position) OVER w AND position = lag(position, 2) OVER w AND position = lag(position, 3) OVER w
), accidents AS (
  SELECT window_end, highway, direction, position / 5280 AS segment
  FROM TUMBLE(stopped, ts, INTERVAL '1 minute')
  GROUP BY window_end, highway, direction, position
  HAVING count(DISTINCT vehicle) >= 2
)
SELECT c.window_end, c.highway, c.direction, c.segment, 2 * (vehicles - 50) * (vehicles - 50) AS toll
FROM crowded AS c
JOIN slow AS s
  ON s.window_end = c.window_end AND s.highway = c.highway AND s.direction = c.direction AND s.segment = c.segment
ANTI JOIN accidents AS a
  ON a.window_end = c.window_end AND a.highway = c.highway AND a.direction = c.direction AND a.segment = c.segment;
