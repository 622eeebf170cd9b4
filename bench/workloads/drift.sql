-- Grizzly: five predicates and a count, on data that changes three times. `events` is the four phases in turn.
SET watermark_delay = '0 seconds';

-- Each of a, b, c, x and y is from 0 to 99, until a share is taken off: then it passes that share of the rows.
CREATE TABLE drawn (ts TIMESTAMP, id BIGINT, chance INT, a BIGINT, b BIGINT, c BIGINT, x BIGINT, y BIGINT) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = '{{ RATE }}',
  'fields.id.max' = '{{ LAST_KEY }}');

CREATE VIEW phase_1 AS SELECT ts, id / 10 * STRIDE AS key, a - SOME AS a, b - SOME AS b, c - SOME AS c, x - MANY AS x, y - FEW AS y FROM drawn;
-- The range of the keys grows tenfold.
CREATE VIEW phase_2 AS SELECT ts, id * STRIDE AS key, a - SOME AS a, b - SOME AS b, c - SOME AS c, x - MANY AS x, y - FEW AS y FROM drawn;
-- Two predicates swap their selectivity.
CREATE VIEW phase_3 AS SELECT ts, id * STRIDE AS key, a - SOME AS a, b - SOME AS b, c - SOME AS c, x - FEW AS x, y - MANY AS y FROM drawn;
-- One key gets 60% of the rows.
CREATE VIEW phase_4 AS
SELECT ts, CASE WHEN chance < 60 THEN 0 ELSE id * STRIDE END AS key, a - SOME AS a, b - SOME AS b, c - SOME AS c, x - FEW AS x, y - MANY AS y
FROM drawn;

SELECT window_end, key, count(*) AS views
FROM TUMBLE(events, ts, INTERVAL '10 seconds')
WHERE a < 0 AND b < 0 AND c < 0 AND x < 0 AND y < 0
GROUP BY window_end, key;
