-- An aggregate of each campaign's views, every ten seconds. The suite also puts median and mode in its place.
SET watermark_delay = '0 seconds';

CREATE TABLE events (ts TIMESTAMP, campaign_id BIGINT, event_type TEXT, value BIGINT) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 100000,
  'fields.campaign_id.max' = 9999, 'fields.event_type.values' = 'view, click, purchase');

SELECT window_end, campaign_id, stddev(value) AS value
FROM TUMBLE(events, ts, INTERVAL '10 seconds')
WHERE event_type = 'view'
GROUP BY window_end, campaign_id;
