-- Recursive views. The benchmark runs one at a time.
CREATE TABLE edges (src BIGINT, dst BIGINT, PRIMARY KEY (src, dst));
CREATE TABLE roots (root BIGINT PRIMARY KEY);

-- A program's statements: `pointer = &object`, `target = source`, `target = *pointer` and `*pointer = source`.
CREATE TABLE addresses (pointer BIGINT, object BIGINT, PRIMARY KEY (pointer, object));
CREATE TABLE copies (target BIGINT, source BIGINT, PRIMARY KEY (target, source));
CREATE TABLE loads (target BIGINT, pointer BIGINT, PRIMARY KEY (target, pointer));
CREATE TABLE stores (pointer BIGINT, source BIGINT, PRIMARY KEY (pointer, source));

-- Transitive closure.
CREATE MATERIALIZED VIEW tc AS
WITH RECURSIVE path (x, y) AS (
  SELECT src, dst FROM edges
  UNION
  SELECT x, dst FROM path JOIN edges ON src = y
)
SELECT x, y FROM path;

CREATE MATERIALIZED VIEW tc_from AS
WITH RECURSIVE path (x, y) AS (
  SELECT src, dst FROM edges
  UNION
  SELECT x, dst FROM path JOIN edges ON src = y
)
SELECT x, y FROM path WHERE x = 0;

-- Same generation.
CREATE MATERIALIZED VIEW sg AS
WITH RECURSIVE cousins (x, y) AS (
  SELECT a.dst, b.dst FROM edges a JOIN edges b ON a.src = b.src WHERE a.dst <> b.dst
  UNION
  SELECT a.dst, b.dst FROM cousins JOIN edges a ON a.src = x JOIN edges b ON b.src = y
)
SELECT x, y FROM cousins;

CREATE MATERIALIZED VIEW sg_from AS
WITH RECURSIVE cousins (x, y) AS (
  SELECT a.dst, b.dst FROM edges a JOIN edges b ON a.src = b.src WHERE a.dst <> b.dst
  UNION
  SELECT a.dst, b.dst FROM cousins JOIN edges a ON a.src = x JOIN edges b ON b.src = y
)
SELECT x, y FROM cousins JOIN roots ON root = x;

CREATE MATERIALIZED VIEW reach AS
WITH RECURSIVE reached (node) AS (
  SELECT root FROM roots
  UNION
  SELECT dst FROM reached JOIN edges ON src = node
)
SELECT node FROM reached;

CREATE MATERIALIZED VIEW distances AS
WITH RECURSIVE nearest (node, hops) AS (
  SELECT node, min(hops) FROM (
    SELECT root AS node, CAST(0 AS BIGINT) AS hops FROM roots
    UNION ALL
    SELECT dst, hops + 1 FROM nearest JOIN edges ON src = node
  ) AS offers GROUP BY node
)
SELECT node, hops FROM nearest;

-- Each node with the least that it is connected to, by edges in either direction.
CREATE MATERIALIZED VIEW components AS
WITH RECURSIVE links (src, dst) AS (
  SELECT src, dst FROM edges UNION ALL SELECT dst, src FROM edges
), labels (node, label) AS (
  SELECT node, min(label) FROM (
    SELECT src AS node, src AS label FROM links
    UNION ALL
    SELECT dst, label FROM labels JOIN links ON src = node
  ) AS offers GROUP BY node
)
SELECT node, label FROM labels;

-- Andersen's analysis.
CREATE MATERIALIZED VIEW points_to AS
WITH RECURSIVE points (pointer, object) AS (
  SELECT pointer, object FROM addresses
  UNION
  SELECT target, object FROM flows JOIN points ON pointer = source
), flows (target, source) AS (
  SELECT target, source FROM copies
  UNION ALL
  SELECT target, object FROM loads JOIN points ON points.pointer = loads.pointer
  UNION ALL
  SELECT object, source FROM stores JOIN points ON points.pointer = stores.pointer
)
SELECT pointer, object FROM points;
