-- Queries for a daily close, on a store that runs hourly_revenue.sql and orders_payments.sql together,
-- as `latecomer demo` does. Copy the ones that fit your tables.
--   latecomer query --store store -f sql/reconciliation.sql

-- What came too late for hourly_revenue, by the hour it belongs to.
SELECT date_trunc('hour', event_time) AS hour, count(*) AS purchases, sum(amount) AS too_late_amount
FROM purchases_too_late
WHERE _view = 'hourly_revenue'
GROUP BY 1
ORDER BY 1;

-- Each conflict beside the row that was counted.
SELECT c.event_id, p.amount AS counted, c.amount AS ignored, c._first_file, c._first_row, c._file, c._row
FROM purchases_conflicts c
LEFT JOIN purchases p ON p._file = c._first_file AND p._row = c._first_row AND p._revision = c._first_revision
ORDER BY c.event_time;

-- Payments that no order claimed.
SELECT DISTINCT p.payment_id, p.order_id, p.pay_time, p.amount, p._file, p._row
FROM order_payments_unmatched u
JOIN payments p ON p.payment_id = u.key AND p._file = u._file AND p._row = u._row
WHERE u.source = 'payments'
ORDER BY p.pay_time;

-- Every figure that was reported for one window, and when.
SELECT r.revision, c.clock AS reported_at, r.revenue, r.result_state, r.revision_reason
FROM hourly_revenue_revisions r
JOIN system.commits c USING (revision)
WHERE r.window_start = TIMESTAMP '2026-03-01 10:00:00'
ORDER BY r.revision;

-- What reconcile found, and what became of it.
SELECT id, view, key, change, cause, status, decided_by, note, clock
FROM system.reconciliations
ORDER BY revision, view;
