-- Cluster monitoring: each job's mean CPU over the last minute, for one kind of event.
SET watermark_delay = '0 seconds';

CREATE TABLE events (ts TIMESTAMP, job BIGINT, event_type INT, cpu DOUBLE) WITH (
  connector = 'generator', 'number-of-rows' = '{{ ROWS }}', 'rows-per-second' = 100000,
  'fields.job.max' = 999, 'fields.event_type.max' = 3);

SELECT window_end, job, avg(cpu) AS cpu
FROM HOP(events, ts, INTERVAL '1 second', INTERVAL '60 seconds')
WHERE event_type = 3
GROUP BY window_end, job;
