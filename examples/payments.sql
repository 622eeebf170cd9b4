-- Reads payments from a Kafka topic. A card that is declined three times within a minute goes to a webhook, and each
-- shop's hourly total goes into PostgreSQL. Create the topic payments, and in the database:
--
--     CREATE TABLE hourly (hour timestamp, shop text, total numeric(18, 2), PRIMARY KEY (hour, shop));
--
-- Then run it from the repository's root:
--
--     export KAFKA_BROKERS=localhost:9092 ALERT_URL=https://example.com/alerts
--     export DATABASE_URL='jdbc:postgresql://localhost/shop?user=ann&password=...'
--     tailrace run examples/payments.sql --state payments.state
--
-- A payment is {"ts": "2026-03-01 12:00:04", "shop": "north", "card": "c1", "amount": 19.90, "declined": false}.
CREATE TABLE payments (ts TIMESTAMP, shop TEXT, card TEXT, amount DECIMAL(10, 2), declined BOOLEAN,
                       WATERMARK FOR ts AS ts - INTERVAL '5' SECOND)
WITH (connector = 'kafka', topic = 'payments', 'properties.bootstrap.servers' = '{{ KAFKA_BROKERS }}',
      'scan.startup.mode' = 'earliest-offset', format = 'json');

CREATE TABLE alerts (minute TIMESTAMP, card TEXT, declines BIGINT) WITH (connector = 'webhook', url = '{{ ALERT_URL }}');

CREATE TABLE hourly (hour TIMESTAMP, shop TEXT, total DECIMAL(18, 2), PRIMARY KEY (hour, shop) NOT ENFORCED)
WITH (connector = 'jdbc', url = '{{ DATABASE_URL }}', 'table-name' = 'hourly');

INSERT INTO alerts
SELECT window_start, card, count(*)
FROM TUMBLE(payments, ts, INTERVAL '1 minute')
WHERE declined
GROUP BY window_start, card
HAVING count(*) >= 3;

INSERT INTO hourly
SELECT window_start, shop, sum(amount)
FROM TUMBLE(payments, ts, INTERVAL '1 hour')
WHERE NOT declined
GROUP BY window_start, shop;
