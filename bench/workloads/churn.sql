-- A view with arrangements of its own. Each time that the benchmark creates it, the constant is another.
CREATE TABLE customers (id BIGINT PRIMARY KEY, region BIGINT);
CREATE TABLE sales (id BIGINT PRIMARY KEY, customer BIGINT, amount BIGINT);

CREATE MATERIALIZED VIEW by_region AS
SELECT region, count(*) AS sales, max(amount) AS largest
FROM sales JOIN customers ON customers.id = customer
WHERE amount > 1000
GROUP BY region;
