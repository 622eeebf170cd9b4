-- Follows a web server's log, and prints an alert for each minute in which a page failed at least three times, and for
-- over a fifth of its requests. Run it from the repository's root, and stop it with Ctrl-C:
--
--     tailrace run examples/alert.sql
--
-- The log's last minute is still open. A later line, from another terminal, closes it:
--
--     echo '192.0.2.7 - - [01/Mar/2026:12:03:10 +0000] "GET / HTTP/1.1" 200 5120' >> examples/access.log
CREATE TABLE requests (
  line TEXT,
  ts AS strptime(regexp_extract(line, '\[(.+?)\]', 1), '%d/%b/%Y:%H:%M:%S %z'),
  page AS regexp_extract(line, '"[A-Z]+ ([^ ?]+)', 1),
  status AS CAST(regexp_extract(line, '" (\d{3}) ', 1) AS INT),
  WATERMARK FOR ts AS ts - INTERVAL '5' SECOND
) WITH (path = 'examples/access.log', format = 'raw', follow = true);

SELECT window_start, page, count(*) AS requests, count(*) FILTER (WHERE status >= 500) AS errors
FROM TUMBLE(requests, ts, INTERVAL '1 minute')
GROUP BY window_start, page
HAVING errors >= 3 AND errors > 0.2 * requests;
