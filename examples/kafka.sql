-- Reads orders from one Kafka topic, and writes each shop's revenue, minute by minute, to another. With --state, each
-- result reaches a read_committed consumer exactly once, however often the job is killed and run again.
-- Create the topics orders and revenue, and run it from the repository's root:
--
--     KAFKA_BROKERS=localhost:9092 tailrace run examples/kafka.sql --state revenue.state
--
-- An order is {"ts": "2026-03-01 12:00:04", "shop": "north", "total": 19.90}. A minute closes when every partition has
-- an order from at least five seconds after its end. If a partition may fall silent, give orders an idle_timeout.
SET checkpoint_interval = '1 second';  -- Results are committed at each checkpoint.

CREATE TABLE orders (ts TIMESTAMP, shop TEXT, total DECIMAL(10, 2), WATERMARK FOR ts AS ts - INTERVAL '5' SECOND)
WITH (connector = 'kafka', topic = 'orders', 'properties.bootstrap.servers' = '{{ KAFKA_BROKERS }}',
      'scan.startup.mode' = 'earliest-offset', format = 'json');

CREATE TABLE revenue (window_start TIMESTAMP, shop TEXT, orders BIGINT, total DECIMAL(18, 2))
WITH (connector = 'kafka', topic = 'revenue', 'properties.bootstrap.servers' = '{{ KAFKA_BROKERS }}',
      format = 'json', 'key.format' = 'raw', 'key.fields' = 'shop');

INSERT INTO revenue
SELECT window_start, shop, count(*), sum(total)
FROM TUMBLE(orders, ts, INTERVAL '1 minute')
GROUP BY window_start, shop;
