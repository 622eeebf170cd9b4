-- A few keys joined with a large table. Each view that the benchmark creates has a table of keys of its own.
CREATE TABLE facts (key BIGINT PRIMARY KEY, value BIGINT);
CREATE TABLE wanted (key BIGINT PRIMARY KEY);

CREATE MATERIALIZED VIEW found AS
SELECT facts.key, value FROM wanted JOIN facts ON facts.key = wanted.key;
