-- Requests, errors and mean latency of each page, minute by minute. Run it from the repository's root.
SELECT window_start, page, count(*) AS visits, count(*) FILTER (WHERE status >= 500) AS errors, round(avg(ms), 1) AS ms
FROM TUMBLE('examples/visits.csv', ts, INTERVAL '1 minute')
GROUP BY window_start, page;
