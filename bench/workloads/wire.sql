-- An indexed view, for clients to read and to follow.
CREATE TABLE payments (id BIGINT PRIMARY KEY, account BIGINT, amount BIGINT);

CREATE MATERIALIZED VIEW balances AS
SELECT account, sum(amount) AS balance FROM payments GROUP BY account;

CREATE INDEX ON balances (account);
