//! The tables under `system`, which say what runs did, and under `state`, which show what operators hold.

use std::collections::BTreeMap;

use arrow::array::AsArray;
use arrow::datatypes::DataType::{self, Boolean, Float64, Int64};
use datafusion::functions_aggregate::min_max::max;
use datafusion::logical_expr::{ident, lit, when};
use serde_json::{Value, json};

use super::Tables;
use super::catalog::Build;
use super::tables::{Plan, all_columns, newest};
use crate::columns::{self, TEXT, micros, time_type};
use crate::error::{Error, Result};
use crate::pipeline::Pipeline;
use crate::state::schemas::{SourceTables, System};
use crate::state::{Index, Shape};
use crate::status::Status;
use crate::time::{Clock, Period, Time};
use crate::{operator, sql};

pub fn tables() -> Vec<(String, Build)> {
    let journals = [System::Commits, System::Batches, System::WatermarkHistory];
    let journals =
        journals.map(|table| (table.name(), Box::new(move |tables: &Tables| tables.journal(table)) as Build));
    let others = [
        ("watermarks", Tables::watermark_table as fn(&Tables) -> Result<Plan>),
        ("partitions", Tables::partitions),
        ("files", Tables::ledger),
        ("reconciliations", Tables::reconciliations),
        ("views", Tables::views),
        ("state", Tables::state_sizes),
        ("metrics", Tables::metrics),
    ];
    journals
        .into_iter()
        .chain(others.map(|(name, build)| (name, Box::new(build) as Build)))
        .map(|(name, build)| (name.to_owned(), build))
        .collect()
}

pub fn state_tables(tables: &Tables) -> Vec<(String, Build)> {
    let mut named: Vec<(String, Build)> = Vec::new();
    for (name, _) in tables.snapshot.sources.iter().filter(|(_, source)| source.ids.files().next().is_some()) {
        let name = name.clone();
        named.push((
            format!("{name}_ids"),
            Box::new(move |tables| {
                tables.index(&tables.snapshot.sources[&name].ids, &operator::dedup::shape(&name, Default::default()))
            }),
        ));
    }
    for (name, view) in &tables.snapshot.views {
        for (part, _) in
            view.operator.parts().into_iter().filter(|(part, files)| !files.is_empty() && !part.ends_with("_unmatched"))
        {
            let name = name.clone();
            named.push((
                format!("{}_{part}", name.replace('#', "_")),
                Box::new(move |tables| tables.operator_state(&name, part)),
            ));
        }
    }
    named
}

fn from_json<const N: usize>(
    columns: [(&str, DataType); N],
    rows: impl IntoIterator<Item = [Value; N]>,
) -> Result<Plan> {
    let schema = columns::schema(columns.clone());
    let object = |row: [Value; N]| Value::Object(columns.iter().map(|(name, _)| (*name).to_owned()).zip(row).collect());
    sql::in_memory(schema.clone(), columns::from_json(&schema, &rows.into_iter().map(object).collect::<Vec<_>>())?)
}

impl Tables {
    fn newest_only(&self, table: &str) -> Result<()> {
        self.as_of
            .map_or(Ok(()), |_| Err(Error::Usage(format!("{table} is kept only as it is now; leave out --as-of"))))
    }

    /// Each source's watermark at the revision being read.
    pub(super) fn watermarks(&self) -> Result<BTreeMap<String, Time>> {
        if self.as_of.is_none() {
            return Ok(self
                .snapshot
                .sources
                .iter()
                .filter_map(|(name, source)| Some((name.clone(), source.watermark?)))
                .collect());
        }
        let moves = self
            .journal(System::WatermarkHistory)?
            .filter(ident("partition").is_null())?
            .aggregate([ident("source")], [max(ident("watermark"))])?;
        let found = sql::collect(&self.session, moves)?;
        Ok(found
            .column(0)
            .as_string_view()
            .iter()
            .flatten()
            .map(str::to_owned)
            .zip(micros(found.column(1)).iter().copied().map(Time))
            .collect())
    }

    fn watermark_table(&self) -> Result<Plan> {
        let watermarks = self.watermarks()?;
        let rows = self.snapshot.sources.iter().map(|(name, source)| {
            let now = Some(source).filter(|_| self.as_of.is_none());
            let held_by = now.and_then(|source| source.partition_column.as_ref().and(source.held_by.as_ref()));
            [json!(name), json!(watermarks.get(name)), json!(held_by), json!(now.and_then(|source| source.moved_at))]
        });
        from_json([("source", TEXT), ("watermark", time_type()), ("held_by", TEXT), ("moved_at", time_type())], rows)
    }

    fn partitions(&self) -> Result<Plan> {
        self.newest_only("system.partitions")?;
        let rows = self.snapshot.sources.iter().flat_map(|(name, source)| {
            source.partitions.iter().map(move |(key, partition)| {
                let key = source.partition_column.as_ref().and(Some(key));
                [
                    json!(name),
                    json!(key),
                    json!(partition.watermark),
                    json!(partition.newest),
                    json!(partition.last_seen),
                    json!(partition.idle),
                ]
            })
        });
        let columns = [
            ("source", TEXT),
            ("partition", TEXT),
            ("watermark", time_type()),
            ("newest_event", time_type()),
            ("last_seen", time_type()),
            ("idle", Boolean),
        ];
        from_json(columns, rows)
    }

    /// An index's rows; of a row that has versions, the newest.
    fn index(&self, index: &Index, shape: &Shape) -> Result<Plan> {
        self.newest_only("this table")?;
        if !shape.identity.is_empty() {
            return sql::in_memory(
                shape.schema.clone(),
                vec![shape.latest(&index.scan(&self.objects, shape, Period::ALL)?)?],
            );
        }
        let mut by_start = BTreeMap::<_, Vec<_>>::new();
        index.live_files().into_iter().for_each(|(file, from)| by_start.entry(from).or_default().push(file));
        by_start.into_iter().try_fold(sql::in_memory(shape.schema.clone(), Vec::new())?, |all, (from, files)| {
            Ok(all.union(
                self.scan_files(files, shape.schema.clone(), &[Period::ALL])?
                    .filter(ident("_hash").gt_eq(lit(from)))?
                    .build()?,
            )?)
        })
    }

    fn operator_state(&self, name: &str, part: &str) -> Result<Plan> {
        let pipeline = Pipeline::stored_in(&self.snapshot)?;
        let mut state = self.snapshot.views[name].operator.clone();
        let indexes = operator::indexes(&pipeline.views[pipeline.view_named(name)?], &mut state);
        let (_, index, shape) = indexes
            .iter()
            .find(|(known, ..)| *known == part)
            .ok_or_else(|| Error::Usage(format!("{name} keeps no {part}")))?;
        self.index(index, shape)
    }

    fn ledger(&self) -> Result<Plan> {
        let shown = ["path", "status", "rows", "size", "modified", "revision", "detail"];
        let mut all: Option<Plan> = None;
        for (name, source) in &self.snapshot.sources {
            let files = self
                .index(&source.ledger, &SourceTables::new(name, source).ledger)?
                .project([lit(name).alias("source")].into_iter().chain(shown.map(ident)))?;
            all = Some(if let Some(all) = all { all.union(files.build()?)? } else { files });
        }
        all.ok_or_else(|| Error::Usage("the store has no sources".into()))
    }

    /// Each difference once, with the last that became of it.
    fn reconciliations(&self) -> Result<Plan> {
        let last_finding = datafusion::logical_expr::Expr::from(datafusion::logical_expr::expr::WindowFunction::new(
            datafusion::functions_aggregate::min_max::max_udaf(),
            vec![ident("revision")],
        ));
        let last_finding = datafusion::logical_expr::ExprFunctionExt::partition_by(
            last_finding,
            vec![ident("view"), ident("result_key")],
        )
        .build()?
        .alias("_last");
        let pending: Vec<_> = self.snapshot.views.values().flat_map(|view| view.pending.keys()).map(lit).collect();
        let lapsed = ident("status")
            .eq(lit("pending"))
            .and(lit(self.as_of.is_none()))
            .and(ident("id").in_list([pending, vec![lit("")]].concat(), true));
        let overtaken = ident("status")
            .in_list(vec![lit("found"), lit("pending")], false)
            .and(ident("revision").lt(ident("_last")));
        let status = when(lapsed.or(overtaken), lit("superseded")).otherwise(ident("status"))?.alias("status");
        let schema = System::Reconciliations.shape().schema;
        let shown = all_columns(&schema)
            .filter(|column| *column != ident("_part"))
            .map(|column| if column == ident("status") { status.clone() } else { column });
        Ok(newest(self.journal(System::Reconciliations)?, &["id"])?.window([last_finding])?.project(shown)?)
    }

    fn status(&self) -> Result<Status> {
        self.newest_only("this table")?;
        Status::of(&self.objects, &self.snapshot, Clock::System.now())
    }

    fn views(&self) -> Result<Plan> {
        let rows = self.status()?.views.into_iter().map(|view| {
            [
                json!(view.name),
                json!(view.watermark),
                json!(view.closed_before),
                json!(view.final_before),
                json!(view.open_rows),
                json!(view.pending_reconciliations),
            ]
        });
        let times = |name| (name, time_type());
        from_json(
            [
                ("view", TEXT),
                times("watermark"),
                times("closed_before"),
                times("final_before"),
                ("open_rows", Int64),
                ("pending_reconciliations", Int64),
            ],
            rows,
        )
    }

    fn state_sizes(&self) -> Result<Plan> {
        let rows = self.status()?.state.into_iter().map(|part| {
            [json!(part.owner), json!(part.operator), json!(part.files), json!(part.rows), json!(part.bytes)]
        });
        from_json(
            [("owner", TEXT), ("operator", TEXT), ("files", Int64), ("rows", Int64), ("state_bytes", Int64)],
            rows,
        )
    }

    fn metrics(&self) -> Result<Plan> {
        let rows = self
            .status()?
            .metrics()
            .into_iter()
            .map(|metric| [json!(metric.name), json!(metric.label_text()), json!(metric.value)]);
        from_json([("name", TEXT), ("labels", TEXT), ("value", Float64)], rows)
    }
}
