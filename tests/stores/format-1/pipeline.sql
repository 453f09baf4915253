-- Hourly revenue from purchase events.
--   latecomer run sql/hourly_revenue.sql --store store --var landing=../data

CREATE TABLE purchases (
    event_id   TEXT PRIMARY KEY,          -- a retry with this id counts once
    event_time TIMESTAMP NOT NULL,
    amount     DECIMAL(12, 2) NOT NULL,
    shard      INT,
    -- An hour is first reported as complete 5 minutes after its end, by the slowest shard.
    WATERMARK FOR event_time AS event_time - INTERVAL '5 minutes'
) WITH (location = 'landing/purchases', partition_column = 'shard', amount_column = 'amount');

-- Late purchases go on correcting an hour for a day. After that only `reconcile` does.
CREATE MATERIALIZED VIEW hourly_revenue WITH (allowed_lateness = '24 hours') AS
SELECT window_start, window_end, sum(amount) AS revenue, count(*) AS purchases
FROM TUMBLE(purchases, event_time, INTERVAL '1 hour')
GROUP BY window_start, window_end;

-- Orders against payments, with refunds and cancellations as events of their own.
--   latecomer run sql/orders_payments.sql --store store --var landing=../data

CREATE TABLE orders (
    order_id   TEXT PRIMARY KEY,
    user_id    BIGINT NOT NULL,
    order_time TIMESTAMP NOT NULL,
    total      DECIMAL(12, 2) NOT NULL,
    WATERMARK FOR order_time AS order_time - INTERVAL '5 minutes'
) WITH (location = 'landing/orders', amount_column = 'total');

CREATE TABLE payments (
    payment_id TEXT PRIMARY KEY,
    order_id   TEXT NOT NULL,
    user_id    BIGINT NOT NULL,
    pay_time   TIMESTAMP NOT NULL,
    amount     DECIMAL(12, 2) NOT NULL,
    WATERMARK FOR pay_time AS pay_time - INTERVAL '5 minutes'
) WITH (location = 'landing/payments', amount_column = 'amount');

-- A view waits for its slowest source. If this one can be quiet for hours, have its producer send a
-- row of another kind now and then, or run with --advance-to adjustments=now.
CREATE TABLE adjustments (
    adjustment_id TEXT PRIMARY KEY,
    kind          TEXT NOT NULL,          -- 'refund' or 'cancellation'
    order_id      TEXT,
    adjust_time   TIMESTAMP NOT NULL,
    amount        DECIMAL(12, 2),
    WATERMARK FOR adjust_time AS adjust_time - INTERVAL '5 minutes'
) WITH (location = 'landing/adjustments');

-- A row for each payment, and one with NULLs for an order that has none after two hours.
-- Reconcile also matches a payment that is made within the week.
CREATE MATERIALIZED VIEW order_payments WITH (allowed_lateness = '24 hours', reconcile_within = '7 days') AS
SELECT o.order_id, o.order_time, o.total, p.payment_id, p.amount
FROM orders o
LEFT JOIN payments p
  ON p.user_id = o.user_id AND p.order_id = o.order_id
 AND p.pay_time BETWEEN o.order_time AND o.order_time + INTERVAL '2 hours';

-- A row for each order, so that several payments do not double its total.
CREATE MATERIALIZED VIEW order_status AS
SELECT order_id, order_time, total, count(payment_id) AS payments, coalesce(sum(amount), 0) AS paid
FROM order_payments
GROUP BY order_id, order_time, total;

-- Payments count in their order's hour, and refunds in their own. Nothing is owed on an order that
-- was cancelled within its two hours.
CREATE VIEW movements AS
SELECT order_time AS at, paid, 0 AS unpaid, 0 AS refunded FROM order_status
UNION ALL
SELECT s.order_time, 0, greatest(s.total - s.paid, 0), 0
FROM order_status s
WHERE NOT EXISTS (
    SELECT 1 FROM adjustments a
    WHERE a.kind = 'cancellation' AND a.order_id = s.order_id
      AND a.adjust_time BETWEEN s.order_time AND s.order_time + INTERVAL '2 hours')
UNION ALL
SELECT adjust_time, 0, 0, amount FROM adjustments WHERE kind = 'refund';

CREATE MATERIALIZED VIEW hourly_orders AS
SELECT window_start, sum(paid) AS paid, sum(unpaid) AS unpaid, sum(refunded) AS refunded,
       sum(paid) - sum(refunded) AS net
FROM TUMBLE(movements, at, INTERVAL '1 hour')
GROUP BY window_start;
