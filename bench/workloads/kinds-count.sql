-- Each campaign's views, a hundred at a time. The suite varies the size.
SET watermark_delay = '0 seconds';

CREATE TABLE events (ts TIMESTAMP, campaign_id BIGINT, event_type TEXT, value BIGINT) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 100000,
  'fields.campaign_id.max' = 9999, 'fields.event_type.values' = 'view, click, purchase');

WITH views AS (SELECT * FROM events WHERE event_type = 'view')
SELECT window_start, campaign_id, sum(value) AS value
FROM COUNT_WINDOW(views PARTITION BY campaign_id, 100)
GROUP BY window_start, campaign_id;
