-- Nexmark's queries on windows of event time, for DuckDB, which has none. It runs the others as they are.
CREATE VIEW q5 AS
SELECT auction, count(*) AS num
FROM (SELECT auction, epoch_us(date_time) // 2000000 - back AS hop FROM bid, range(5) AS steps (back))
GROUP BY hop, auction
QUALIFY num = max(num) OVER (PARTITION BY hop);

CREATE VIEW q7 AS
SELECT auction, price, bidder, date_time, extra
FROM bid
JOIN (SELECT time_bucket(INTERVAL 10 SECOND, date_time) AS start, max(price) AS highest FROM bid GROUP BY start)
  ON price = highest AND date_time BETWEEN start AND start + INTERVAL 10 SECOND;

CREATE VIEW q8 AS
SELECT DISTINCT p.id, p.name, time_bucket(INTERVAL 10 SECOND, p.date_time) AS window_start
FROM person p JOIN auction a ON a.seller = p.id
WHERE time_bucket(INTERVAL 10 SECOND, a.date_time) = window_start;

CREATE VIEW q11 AS
WITH marked AS (
  SELECT bidder, date_time, coalesce(date_time > lag(date_time) OVER w + INTERVAL 10 SECOND, true) AS starts
  FROM bid WINDOW w AS (PARTITION BY bidder ORDER BY date_time)
), numbered AS (
  SELECT *, count_if(starts) OVER (PARTITION BY bidder ORDER BY date_time) AS session FROM marked
)
SELECT bidder, count(*) AS bid_count, min(date_time) AS window_start, max(date_time) + INTERVAL 10 SECOND AS window_end
FROM numbered GROUP BY bidder, session;
