-- StreamBox: each key's sum in each second. Values have 56 bits, so that a sum fits in 64.
SET watermark_delay = '0 seconds';

CREATE TABLE events (ts TIMESTAMP, key BIGINT, value BIGINT) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 10000000,
  'fields.key.max' = 99999, 'fields.value.min' = -36028797018963968, 'fields.value.max' = 36028797018963967);

SELECT window_end, key, sum(value) AS value
FROM TUMBLE(events, ts, INTERVAL '1 second')
GROUP BY window_end, key;
