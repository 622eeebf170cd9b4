-- Linear Road: each vehicle's reports from each segment in the last 30 seconds. A vehicle keeps to one segment.
SET watermark_delay = '0 seconds';

CREATE TABLE reports (ts TIMESTAMP, vehicle BIGINT, feet INT) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 100000,
  'fields.vehicle.max' = 99999, 'fields.feet.max' = 5279);

CREATE VIEW events AS
SELECT ts, vehicle, CAST(vehicle % 10 AS INT) AS highway, CAST(vehicle / 10 % 2 AS INT) AS direction,
  CAST(vehicle / 1000 * 5280 + feet AS INT) AS position
FROM reports;

SELECT window_end, vehicle, highway, direction, position / 5280 AS segment, count(*) AS reports
FROM HOP(events, ts, INTERVAL '1 second', INTERVAL '30 seconds')
GROUP BY window_end, vehicle, highway, direction, position / 5280;
