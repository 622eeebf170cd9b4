-- One window with a great many groups. Rows of a followed file close small windows before it, and then the window itself.
SET watermark_delay = '3 hours';

CREATE TABLE events (ts TIMESTAMP, id BIGINT, value BIGINT) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 1000000,
  'fields.id.max' = 999999999999, 'fields.value.max' = 999999);

CREATE TABLE marks (ts TIMESTAMP, id BIGINT, value BIGINT) WITH (path = '{{ MARKS }}', follow = true);

CREATE VIEW groups AS
SELECT window_time AS t, id, count(*) + sum(value) + max(value) - min(value) AS value
FROM TUMBLE((SELECT * FROM events UNION ALL SELECT * FROM marks), ts, INTERVAL '1 hour') GROUP BY window_time, id;

SELECT count(*), sum(value), sum(id % 1000003 * (value % 1009) % 1000003)
FROM TUMBLE(groups, t, INTERVAL '1 hour') GROUP BY window_end;
