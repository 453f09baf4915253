//! One delivery, in one transaction. Under a lock, it reads which revision the table has, sends only
//! what is newer, and records that it did. So a replayed or overtaken delivery changes no row.

use std::pin::pin;

use arrow::array::AsArray;
use arrow::datatypes::Schema;
use bytes::Bytes;
use datafusion::logical_expr::ident;
use futures::SinkExt;
use tokio_postgres::types::ToSql;
use tokio_postgres::{IsolationLevel, Row, Transaction};
use xxhash_rust::xxh3::xxh3_64;

use super::connect::{connect, failed_to};
use super::copy;
use crate::columns::{self, TEXT};
use crate::error::{Error, Result};
use crate::pipeline::{Mode, Sink};
use crate::query::{Plan, Tables};
use crate::sql::quoted;
use crate::state::Head;
use crate::store::block_on;
use crate::time::Revision;

/// Beside each sink's table.
const DELIVERIES: &str = "latecomer_deliveries";

struct Delivery<'a> {
    tx: Transaction<'a>,
    tables: &'a Tables,
    sink: &'a Sink,
    /// As SQL.
    table: String,
    deliveries: String,
    /// Tells this view of this store, in this mode, from any other.
    origin: String,
    action: String,
}

/// Gives the revision that the table had before.
pub fn deliver(tables: &Tables, sink: &Sink) -> Result<Revision> {
    let (mut client, action) = (connect(&sink.server)?, format!("write to the table {}", qualified(sink, &sink.table)));
    let begin = client.build_transaction().isolation_level(IsolationLevel::ReadCommitted).start();
    let delivery = Delivery {
        tx: block_on(begin).map_err(failed_to(&action))?,
        table: qualified(sink, &sink.table),
        deliveries: qualified(sink, DELIVERIES),
        origin: format!(
            "{:016x}",
            xxh3_64(format!("{} {} {:?}", tables.snapshot.seed, sink.view, sink.mode).as_bytes())
        ),
        action,
        tables,
        sink,
    };
    delivery.execute("SET LOCAL lock_timeout = '60s'")?;
    delivery.lock(&sink.table)?;
    let had = delivery.prepare()?;
    if had < tables.snapshot.revision {
        delivery.send(had)?;
        block_on(delivery.tx.commit()).map_err(failed_to(&delivery.action))?;
    }
    Ok(had)
}

fn qualified(sink: &Sink, name: &str) -> String {
    sink.schema.iter().map(|schema| quoted(schema) + ".").collect::<String>() + &quoted(name)
}

impl Delivery<'_> {
    fn execute(&self, sql: &str) -> Result<()> {
        block_on(self.tx.batch_execute(sql)).map_err(failed_to(&self.action))
    }

    fn query(&self, sql: &str, values: &[&(dyn ToSql + Sync)]) -> Result<Vec<Row>> {
        block_on(self.tx.query(sql, values)).map_err(failed_to(&self.action))
    }

    fn lock(&self, name: &str) -> Result<()> {
        self.query("SELECT pg_advisory_xact_lock($1)", &[&xxh3_64(name.as_bytes()).cast_signed()]).map(drop)
    }

    /// None if there is no such table.
    fn columns_of(&self, table: &str) -> Result<Vec<String>> {
        let sql = "SELECT attname::text FROM pg_attribute WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped";
        Ok(self.query(sql, &[&table])?.iter().map(|row| row.get(0)).collect())
    }

    /// The rows that the table lacks if it has the revision `had`.
    fn rows_after(&self, had: Revision) -> Result<Plan> {
        match self.sink.mode {
            Mode::Upsert => self.tables.current_after(&self.sink.view, had),
            Mode::Append => self.tables.versions_after(&self.sink.view, had),
        }
    }

    /// Makes what is missing, and gives the revision that the table has. It asks for no privilege needlessly.
    fn prepare(&self) -> Result<Revision> {
        let Self { table, deliveries, .. } = self;
        if self.columns_of(deliveries)?.is_empty() {
            self.lock(DELIVERIES)?;
            self.execute(&format!(
                "CREATE TABLE IF NOT EXISTS {deliveries} (target text, number bigint GENERATED ALWAYS AS IDENTITY, \
                 origin text NOT NULL, revision bigint NOT NULL, commit_id text NOT NULL, \
                 delivered_at timestamptz NOT NULL DEFAULT now(), PRIMARY KEY (target, number))"
            ))?;
        }
        let present = self.columns_of(table)?;
        let had = if present.is_empty() { Revision(0) } else { self.delivered()? };
        if had < self.tables.snapshot.revision {
            self.define(self.rows_after(self.tables.snapshot.revision)?.schema().as_arrow(), &present)?;
        }
        Ok(had)
    }

    fn define(&self, schema: &Schema, present: &[String]) -> Result<()> {
        let (table, is_append) = (&self.table, self.sink.mode == Mode::Append);
        let missing = schema.fields().iter().filter(|field| !present.contains(field.name())).map(|field| {
            let collation = if field.name() == "result_key" { r#" COLLATE "C""# } else { "" };
            format!("{} {}{collation}", quoted(field.name()), copy::column_type(field.data_type()))
        });
        let missing: Vec<_> = missing.collect();
        if missing.is_empty() {
            return Ok(());
        } else if present.is_empty() {
            let key = if is_append { "result_key, revision" } else { "result_key" };
            self.execute(&format!("CREATE TABLE {table} ({}, PRIMARY KEY ({key}))", missing.join(", ")))?;
        } else if let Some(unknown) = present.iter().find(|name| schema.index_of(name).is_err()) {
            // A renamed column gets no new versions, so a column added for it would stay empty.
            return Err(Error::Usage(format!(
                "the table {} lacks ({}) and has {unknown}, which the view does not; rename or add the column there, and in any view over it",
                self.sink.table,
                missing.join(", ")
            )));
        } else {
            self.execute(&format!("ALTER TABLE {table} ADD {}", missing.join(", ADD ")))?;
        }
        if is_append {
            self.execute(&format!(
                "CREATE OR REPLACE VIEW {} AS SELECT * FROM (SELECT DISTINCT ON (result_key) * FROM {table} \
                 ORDER BY result_key DESC, revision DESC) newest WHERE NOT deleted",
                qualified(self.sink, &format!("{}_current", self.sink.table))
            ))?;
        }
        Ok(())
    }

    /// Refuses a table whose rows are not this store's.
    fn delivered(&self) -> Result<Revision> {
        let refuse = |fault: &str| {
            Err(Error::Usage(format!(
                "the table {} {fault}; name another, or drop it to have it loaded anew",
                self.sink.table
            )))
        };
        let sql = format!(
            "SELECT origin, revision, commit_id FROM {} WHERE target = $1 ORDER BY number DESC LIMIT 1",
            self.deliveries
        );
        let Some(last) = self.query(&sql, &[&self.sink.table])?.pop() else {
            let has_rows = self.sink.mode == Mode::Upsert
                && !self.query(&format!("SELECT FROM {} LIMIT 1", self.table), &[])?.is_empty();
            return if has_rows { refuse("has rows that no sink delivered") } else { Ok(Revision(0)) };
        };
        let unreadable = failed_to(&self.action);
        let (origin, id): (&str, &str) = (last.try_get(0).map_err(&unreadable)?, last.try_get(2).map_err(&unreadable)?);
        let had = Revision(last.try_get::<_, i64>(1).map_err(&unreadable)?.cast_unsigned());
        if origin != self.origin {
            refuse("is fed by another store, view or mode")
        } else if !Head::may_have_made(&self.tables.objects, had, id)? {
            refuse(&format!("has a revision {had} that is not this store's, as happens when a store is restored"))
        } else {
            Ok(had)
        }
    }

    fn send(&self, had: Revision) -> Result<()> {
        let Self { table, deliveries, tables, sink, .. } = self;
        if sink.mode == Mode::Upsert {
            self.query(&format!("DELETE FROM {deliveries} WHERE target = $1"), &[&sink.table])?;
        }
        if sink.mode == Mode::Upsert && had > Revision(0) {
            let replaced = tables.versions_after(&sink.view, had)?.project([ident("result_key")])?;
            tables.stream(replaced, &columns::schema([("result_key", TEXT)]), |keys| {
                let keys: Vec<_> = keys.column(0).as_string_view().iter().flatten().collect();
                self.query(&format!("DELETE FROM {table} WHERE result_key = ANY($1)"), &[&keys]).map(drop)
            })?;
        }
        let rows = self.rows_after(had)?;
        let schema = columns::schema(columns::names_and_types(rows.schema().as_arrow()));
        let names: Vec<_> = schema.fields().iter().map(|field| quoted(field.name())).collect();
        let (failed, statement) = (failed_to(&self.action), format!("COPY {table} ({}) FROM STDIN", names.join(", ")));
        let mut out = pin!(block_on(self.tx.copy_in::<_, Bytes>(&statement)).map_err(&failed)?);
        tables.stream(rows, &schema, |rows| block_on(out.send(copy::encode(&rows)?.into())).map_err(&failed))?;
        block_on(out.finish()).map_err(&failed)?;
        let sql = format!("INSERT INTO {deliveries} (target, origin, revision, commit_id) VALUES ($1, $2, $3, $4)");
        self.query(&sql, &[&sink.table, &self.origin, &tables.snapshot.revision.0.cast_signed(), &tables.snapshot.id])
            .map(drop)
    }
}
