//! A scan of a store's files that can travel. DataFusion's own would lose our checksums on the way,
//! so this one carries the list of files, and becomes a checked scan where it runs.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::project_schema;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties};
use serde::{Deserialize, Serialize};

use crate::query::{Files, scan_of};
use crate::state::Columns;
use crate::store::{CacheOptions, DataFile, Objects};

/// Connects with this process's own credentials, once for each store.
pub fn open(store: &str) -> Result<Objects> {
    static OPENED: std::sync::Mutex<Vec<(String, Objects)>> = std::sync::Mutex::new(Vec::new());
    tokio::task::block_in_place(|| {
        let mut opened = OPENED.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        if let Some((_, objects)) = opened.iter().find(|(known, _)| known == store) {
            return Ok(objects.clone());
        }
        let objects = Objects::open(store, false, CacheOptions::default())?.uncached();
        opened.push((store.to_owned(), objects.clone()));
        Ok(objects)
    })
}

/// A table as the scheduler has it.
#[derive(Debug)]
pub struct RemoteFiles(pub Files);

#[async_trait]
impl TableProvider for RemoteFiles {
    fn schema(&self) -> SchemaRef {
        self.0.schema()
    }

    fn table_type(&self) -> TableType {
        self.0.table_type()
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        self.0.supports_filters_pushdown(filters)
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let groups = self.0.groups(filters, state.config().target_partitions())?;
        let columns = Columns::of(&*project_schema(&self.0.schema, projection)?);
        Ok(Arc::new(RemoteScan::new(Wanted { store: self.0.objects.location(), columns, groups, limit })))
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Wanted {
    store: String,
    columns: Columns,
    groups: Vec<Vec<DataFile>>,
    limit: Option<usize>,
}

#[derive(Debug)]
pub struct RemoteScan {
    pub wanted: Wanted,
    properties: Arc<PlanProperties>,
}

impl RemoteScan {
    pub fn new(mut wanted: Wanted) -> Self {
        wanted.groups.resize(wanted.groups.len().max(1), Vec::new());
        let (columns, parts) = (
            EquivalenceProperties::new(wanted.columns.schema()),
            Partitioning::UnknownPartitioning(wanted.groups.len()),
        );
        Self {
            wanted,
            properties: PlanProperties::new(columns, parts, EmissionType::Incremental, Boundedness::Bounded).into(),
        }
    }
}

impl DisplayAs for RemoteScan {
    fn fmt_as(&self, _: DisplayFormatType, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "RemoteScan: {} files", self.wanted.groups.iter().flatten().count())
    }
}

impl ExecutionPlan for RemoteScan {
    fn name(&self) -> &str {
        "RemoteScan"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let Wanted { store, groups, limit, .. } = &self.wanted;
        scan_of(&open(store)?, &self.schema(), vec![groups[partition].clone()], None, *limit, Arc::default())?
            .execute(0, context)
    }
}
