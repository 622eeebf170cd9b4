-- Each site's distinct visitors in a hundred overlapping windows. The suite varies the size and the aggregate.
SET watermark_delay = '0 seconds';

CREATE TABLE events (ts TIMESTAMP, site BIGINT, value BIGINT) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 10000,
  'fields.site.max' = 9, 'fields.value.max' = 99999);

SELECT window_end, site, count(DISTINCT value) AS value
FROM HOP(events, ts, INTERVAL '1 second', INTERVAL '100 seconds')
GROUP BY window_end, site;
