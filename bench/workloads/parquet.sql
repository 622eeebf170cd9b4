-- A one-off filter, join and group, on two of TPC-H's tables as Parquet files.
SELECT o_orderpriority, l_shipmode, count(*) AS items, sum(l_extendedprice * (1 - l_discount)) AS revenue
FROM lineitem JOIN orders ON o_orderkey = l_orderkey
WHERE l_quantity < 25 AND o_orderdate >= DATE '1995-01-01'
GROUP BY o_orderpriority, l_shipmode;
