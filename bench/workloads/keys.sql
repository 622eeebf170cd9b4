-- Grizzly: ysb's count with ever more keys, over one window of 100 M rows. `key` is one of the view's other columns.
SET watermark_delay = '0 seconds';

CREATE TABLE drawn (ts TIMESTAMP, id BIGINT, chance INT, event_type TEXT) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 10000000,
  'fields.id.min' = 1, 'fields.id.max' = '{{ KEYS }}', 'fields.event_type.values' = 'view, click, purchase');

CREATE VIEW events AS
SELECT *, id AS key, id AS dense, dense_hot, id * 922337203679 AS sparse, dense_hot * 922337203679 AS sparse_hot
FROM (SELECT *, CASE WHEN chance < 60 THEN 1 ELSE id END AS dense_hot FROM drawn);

SELECT window_end, key, count(*) AS views
FROM TUMBLE(events, ts, INTERVAL '10 seconds')
WHERE event_type = 'view'
GROUP BY window_end, key;
