-- Yahoo's benchmark: views of each campaign's ads, every ten seconds.
SET watermark_delay = '0 seconds';

CREATE TABLE events (ts TIMESTAMP, user_id BIGINT, page_id BIGINT, ad_id BIGINT, ad_type TEXT, event_type TEXT) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 100000,
  'fields.user_id.max' = 9999999, 'fields.page_id.max' = 999999, 'fields.ad_id.max' = 99999,
  'fields.ad_type.values' = 'banner, modal, sponsored-search, mail, mobile',
  'fields.event_type.values' = 'view, click, purchase');

CREATE TABLE ads (ad_id BIGINT, campaign_id BIGINT) WITH (
  connector = 'generator', 'number-of-rows' = 100000,
  'fields.ad_id.kind' = 'sequence', 'fields.campaign_id.max' = 9999);

SELECT window_end, campaign_id, count(*) AS views
FROM TUMBLE(events, ts, INTERVAL '10 seconds') JOIN ads USING (ad_id)
WHERE event_type = 'view'
GROUP BY window_end, campaign_id;
