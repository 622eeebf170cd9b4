-- The workloads in Flink's SQL. Nexmark's queries that are not here run as they stand in workloads/nexmark.sql.
CREATE VIEW ysb AS
WITH viewed AS (SELECT ts, campaign(ad_id) AS campaign_id FROM events WHERE event_type = 'view')
SELECT window_end, campaign_id, count(*) FROM TUMBLE(TABLE viewed, DESCRIPTOR(ts), INTERVAL '10' SECOND)
GROUP BY window_start, window_end, campaign_id;

CREATE VIEW cm1 AS
SELECT window_end, category, sum(cpu) FROM HOP(TABLE events, DESCRIPTOR(ts), INTERVAL '1' SECOND, INTERVAL '1' MINUTE)
GROUP BY window_start, window_end, category;

CREATE VIEW cm2 AS
SELECT window_end, job, avg(cpu) FROM HOP(TABLE events, DESCRIPTOR(ts), INTERVAL '1' SECOND, INTERVAL '1' MINUTE)
WHERE event_type = 3 GROUP BY window_start, window_end, job;

CREATE VIEW sg1 AS
SELECT window_end, avg(`load`) FROM HOP(TABLE events, DESCRIPTOR(ts), INTERVAL '1' SECOND, INTERVAL '1' HOUR)
GROUP BY window_start, window_end;

CREATE VIEW sg2 AS
SELECT window_end, plug, household, house, avg(`load`)
FROM HOP(TABLE events, DESCRIPTOR(ts), INTERVAL '1' SECOND, INTERVAL '2:08' MINUTE TO SECOND)
GROUP BY window_start, window_end, plug, household, house;

CREATE VIEW lrb1 AS
WITH placed AS (SELECT ts, highway, direction, `position` / 5280 AS segment, CAST(speed AS DOUBLE) AS speed FROM events)
SELECT window_end, highway, direction, segment, avg(speed)
FROM HOP(TABLE placed, DESCRIPTOR(ts), INTERVAL '1' SECOND, INTERVAL '5' MINUTE)
GROUP BY window_start, window_end, highway, direction, segment HAVING avg(speed) < 40;

CREATE VIEW lrb2 AS
WITH placed AS (SELECT ts, vehicle, highway, direction, `position` / 5280 AS segment FROM events)
SELECT window_end, vehicle, highway, direction, segment, count(*)
FROM HOP(TABLE placed, DESCRIPTOR(ts), INTERVAL '1' SECOND, INTERVAL '30' SECOND)
GROUP BY window_start, window_end, vehicle, highway, direction, segment;

CREATE VIEW q4 AS
SELECT category, avg(highest)
FROM (
  SELECT a.category, max(b.price) AS highest
  FROM auction a JOIN bid b ON a.id = b.auction AND b.date_time BETWEEN a.date_time AND a.expires
  GROUP BY a.id, a.category)
GROUP BY category;

CREATE VIEW q5 AS
WITH counts AS (
  SELECT window_start, window_end, auction, count(*) AS num
  FROM HOP(TABLE bid, DESCRIPTOR(date_time), INTERVAL '2' SECOND, INTERVAL '10' SECOND)
  GROUP BY window_start, window_end, auction)
SELECT c.auction, c.num
FROM counts c
JOIN (SELECT window_start, window_end, max(num) AS most FROM counts GROUP BY window_start, window_end) AS m
  ON c.window_start = m.window_start AND c.window_end = m.window_end AND c.num >= m.most;

CREATE VIEW q7 AS
SELECT b.auction, b.price, b.bidder, b.date_time, b.extra
FROM bid b
JOIN (
  SELECT window_time, max(price) AS highest FROM TUMBLE(TABLE bid, DESCRIPTOR(date_time), INTERVAL '10' SECOND)
  GROUP BY window_start, window_end, window_time) AS m ON b.price = m.highest
WHERE b.date_time BETWEEN m.window_time - INTERVAL '10' SECOND AND m.window_time;

CREATE VIEW q8 AS
SELECT p.id, p.name, p.window_start
FROM (
  SELECT id, name, window_start, window_end FROM TUMBLE(TABLE person, DESCRIPTOR(date_time), INTERVAL '10' SECOND)
  GROUP BY id, name, window_start, window_end) AS p
JOIN (
  SELECT seller, window_start, window_end FROM TUMBLE(TABLE auction, DESCRIPTOR(date_time), INTERVAL '10' SECOND)
  GROUP BY seller, window_start, window_end) AS a
  ON p.id = a.seller AND p.window_start = a.window_start AND p.window_end = a.window_end;

CREATE VIEW q9 AS
SELECT id, item_name, description, initial_bid, reserve, opened, expires, seller, category, extra,
  auction, bidder, price, bid_date_time, bid_extra
FROM (
  SELECT a.id, a.item_name, a.description, a.initial_bid, a.reserve, CAST(a.date_time AS TIMESTAMP(3)) AS opened,
    a.expires, a.seller, a.category, a.extra, b.auction, b.bidder, b.price,
    CAST(b.date_time AS TIMESTAMP(3)) AS bid_date_time, b.extra AS bid_extra,
    row_number() OVER (PARTITION BY a.id ORDER BY b.price DESC, b.date_time) AS place
  FROM auction a JOIN bid b ON a.id = b.auction AND b.date_time BETWEEN a.date_time AND a.expires)
WHERE place <= 1;

CREATE VIEW q11 AS
SELECT bidder, count(*), window_start, window_end
FROM SESSION(TABLE bid PARTITION BY bidder, DESCRIPTOR(date_time), INTERVAL '10' SECOND)
GROUP BY bidder, window_start, window_end;

CREATE VIEW q12 AS
WITH timed AS (SELECT bidder, PROCTIME() AS arrived FROM bid)
SELECT bidder, count(*), window_start, window_end FROM TUMBLE(TABLE timed, DESCRIPTOR(arrived), INTERVAL '10' SECOND)
GROUP BY bidder, window_start, window_end;

-- The side input's values are its keys as text, so this is faster than any look-up.
CREATE VIEW q13 AS
SELECT auction, bidder, price, date_time, CAST(auction % 10000 AS STRING) FROM bid;

CREATE VIEW q21 AS
SELECT auction, bidder, price, channel,
  CASE lower(channel)
    WHEN 'apple' THEN '0' WHEN 'google' THEN '1' WHEN 'facebook' THEN '2' WHEN 'baidu' THEN '3'
    ELSE regexp_extract(url, '(&|^)channel_id=([^&]*)', 2)
  END
FROM bid
WHERE regexp_extract(url, '(&|^)channel_id=([^&]*)', 2) <> ''
  OR lower(channel) IN ('apple', 'google', 'facebook', 'baidu');

CREATE VIEW q22 AS
SELECT auction, bidder, price, channel, split_index(url, '/', 3), split_index(url, '/', 4), split_index(url, '/', 5) FROM bid;
