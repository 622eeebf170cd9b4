-- One-minute bars from trades. An ASOF join gives each trade the quote that stood at its time, which tells whether a
-- buyer or a seller began it. Run it from the repository's root:
--
--     tailrace run examples/bars.sql
CREATE TABLE trades (ts TIMESTAMP, symbol TEXT, price DECIMAL(10, 2), size INT, WATERMARK FOR ts AS ts)
WITH (path = 'examples/trades.csv');

CREATE TABLE quotes (ts TIMESTAMP, symbol TEXT, bid DECIMAL(10, 2), ask DECIMAL(10, 2), WATERMARK FOR ts AS ts)
WITH (path = 'examples/quotes.csv');

CREATE VIEW quoted AS
SELECT t.*, q.bid, q.ask
FROM trades t ASOF LEFT JOIN quotes q ON t.symbol = q.symbol AND t.ts >= q.ts;

SELECT window_start, symbol,
  first_value(price) AS open, max(price) AS high, min(price) AS low, last_value(price) AS close,
  sum(size) AS volume,
  round(sum(price * size) / sum(size), 4) AS vwap,
  sum(CASE WHEN price > (bid + ask) / 2 THEN size ELSE 0 END) AS bought
FROM TUMBLE(quoted, ts, INTERVAL '1 minute')
GROUP BY window_start, symbol
ORDER BY window_start, symbol;
