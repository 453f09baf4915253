-- Hourly revenue from purchase events.
--   latecomer run sql/hourly_revenue.sql --store store --var landing=../data

CREATE TABLE purchases (
    event_id   TEXT PRIMARY KEY,          -- a retry with this id counts once
    event_time TIMESTAMP NOT NULL,
    amount     DECIMAL(12, 2) NOT NULL,
    shard      INT,
    -- An hour is first reported as complete 5 minutes after its end, by the slowest shard.
    WATERMARK FOR event_time AS event_time - INTERVAL '5 minutes'
) WITH (location = '${landing}/purchases', partition_column = 'shard', amount_column = 'amount');

-- Late purchases go on correcting an hour for a day. After that only `reconcile` does.
CREATE MATERIALIZED VIEW hourly_revenue WITH (allowed_lateness = '24 hours') AS
SELECT window_start, window_end, sum(amount) AS revenue, count(*) AS purchases
FROM TUMBLE(purchases, event_time, INTERVAL '1 hour')
GROUP BY window_start, window_end;
