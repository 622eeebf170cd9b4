-- Each campaign's runs of views. A campaign has a view every 0.3 seconds, so a session has about ten.
SET watermark_delay = '0 seconds';

CREATE TABLE events (ts TIMESTAMP, campaign_id BIGINT, event_type TEXT, value BIGINT) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 100000,
  'fields.campaign_id.max' = 9999, 'fields.event_type.values' = 'view, click, purchase');

WITH views AS (SELECT * FROM events WHERE event_type = 'view')
SELECT window_start, window_end, campaign_id, count(*) AS views, sum(value) AS value
FROM SESSION(views PARTITION BY campaign_id, ts, INTERVAL '700 milliseconds')
GROUP BY window_start, window_end, campaign_id;
