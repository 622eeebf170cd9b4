-- Taxi trips: one vendor's long trips in each region, every two seconds.
SET watermark_delay = '0 seconds';

CREATE TABLE events (ts TIMESTAMP, vendor TEXT, region INT, distance DOUBLE) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 100000,
  'fields.vendor.values' = 'VTS, CMT', 'fields.region.max' = 999, 'fields.distance.max' = 10);

SELECT window_end, region, count(*) AS trips, avg(distance) AS miles
FROM TUMBLE(events, ts, INTERVAL '2 seconds')
WHERE vendor = 'VTS' AND distance > 5
GROUP BY window_end, region;
