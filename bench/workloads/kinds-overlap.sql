-- Each campaign's views in ten overlapping windows. The suite varies the size.
SET watermark_delay = '0 seconds';

CREATE TABLE events (ts TIMESTAMP, campaign_id BIGINT, event_type TEXT, value BIGINT) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 100000,
  'fields.campaign_id.max' = 9999, 'fields.event_type.values' = 'view, click, purchase');

SELECT window_end, campaign_id, sum(value) AS value
FROM HOP(events, ts, INTERVAL '1 second', INTERVAL '10 seconds')
WHERE event_type = 'view'
GROUP BY window_end, campaign_id;
