-- Four questions about a graph, asked of every pair of nodes in a table. The questions and the edges both change.
CREATE TABLE nodes (node BIGINT PRIMARY KEY, label BIGINT);
CREATE TABLE edges (src BIGINT, dst BIGINT, PRIMARY KEY (src, dst));
CREATE TABLE questions (src BIGINT, dst BIGINT, PRIMARY KEY (src, dst));

CREATE MATERIALIZED VIEW look_up AS
SELECT src, label FROM questions JOIN nodes ON node = src;

CREATE MATERIALIZED VIEW one_hop AS
SELECT q.src, a.dst FROM questions q JOIN edges a ON a.src = q.src;

CREATE MATERIALIZED VIEW two_hops AS
SELECT q.src, b.dst FROM questions q JOIN edges a ON a.src = q.src JOIN edges b ON b.src = a.dst;

-- The shortest path of up to four edges, found from both of its ends.
CREATE MATERIALIZED VIEW paths AS
WITH ahead AS (
  SELECT src, dst, src AS node, 0 AS hops FROM questions
  UNION ALL
  SELECT q.src, q.dst, a.dst, 1 FROM questions q JOIN edges a ON a.src = q.src
  UNION ALL
  SELECT q.src, q.dst, b.dst, 2 FROM questions q JOIN edges a ON a.src = q.src JOIN edges b ON b.src = a.dst
), behind AS (
  SELECT src, dst, dst AS node, 0 AS hops FROM questions
  UNION ALL
  SELECT q.src, q.dst, a.src, 1 FROM questions q JOIN edges a ON a.dst = q.dst
  UNION ALL
  SELECT q.src, q.dst, b.src, 2 FROM questions q JOIN edges a ON a.dst = q.dst JOIN edges b ON b.dst = a.src
)
SELECT a.src, a.dst, min(a.hops + b.hops) AS hops
FROM ahead a JOIN behind b ON a.src = b.src AND a.dst = b.dst AND a.node = b.node
GROUP BY a.src, a.dst;
