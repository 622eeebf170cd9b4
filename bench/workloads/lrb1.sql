-- Linear Road: the mile-long segments where traffic was slow over the last five minutes.
SET watermark_delay = '0 seconds';

CREATE TABLE events (ts TIMESTAMP, highway INT, direction INT, position INT, speed INT) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 100000,
  'fields.highway.max' = 9, 'fields.direction.max' = 1, 'fields.position.max' = 527999, 'fields.speed.max' = 80);

SELECT window_end, highway, direction, position / 5280 AS segment, avg(speed) AS speed
FROM HOP(events, ts, INTERVAL '1 second', INTERVAL '300 seconds')
GROUP BY window_end, highway, direction, position / 5280
HAVING avg(speed) < 40;
