-- Changes to each of TPC-H's tables, which between them change the answer to every query.
DELETE FROM lineitem WHERE l_orderkey % 37 = 0;
UPDATE lineitem SET l_quantity = l_quantity + 9, l_discount = 0.06 WHERE l_partkey % 41 = 0;
UPDATE lineitem SET l_receiptdate = l_commitdate WHERE l_orderkey % 43 = 0;
UPDATE lineitem SET l_extendedprice = l_extendedprice * 2 WHERE l_shipdate BETWEEN DATE '1996-02-01' AND DATE '1996-02-14';
DELETE FROM orders WHERE o_custkey % 13 = 0;
UPDATE orders SET o_orderpriority = '1-URGENT', o_custkey = o_custkey + 1 WHERE o_orderkey % 17 = 0;
DELETE FROM partsupp WHERE ps_availqty % 10 = 0;
UPDATE partsupp SET ps_supplycost = ps_supplycost + 100 WHERE ps_suppkey % 3 = 0;
DELETE FROM part WHERE p_partkey % 19 = 0;
UPDATE part SET p_brand = 'Brand#23', p_container = 'MED BOX', p_size = 5 WHERE p_partkey % 23 = 0;
DELETE FROM customer WHERE c_custkey % 29 = 0;
UPDATE customer SET c_acctbal = -c_acctbal, c_mktsegment = 'BUILDING' WHERE c_custkey % 7 = 0;
DELETE FROM supplier WHERE s_suppkey % 31 = 0;
UPDATE supplier SET s_nationkey = 3, s_comment = 'Customer has Complaints' WHERE s_suppkey % 9 = 0;
UPDATE nation SET n_regionkey = 3 WHERE n_name = 'INDIA';
DELETE FROM region WHERE r_name = 'AFRICA';
