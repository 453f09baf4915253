//! A scan of a store's files that can travel. DataFusion's own would lose our checksums on the way,
//! so this one carries the list of files, and becomes a checked scan where it runs.
//!
//! The list is its input, a table in memory. Ballista gives each task its share of such a table, but
//! would give every task the whole of a leaf that it does not know.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::project_schema;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties};
use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};

use super::codec::garbled;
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
        let listed = groups.iter().map(|files| Ok(vec![DataFile::list(files)?]));
        let mut listed = listed.collect::<Result<Vec<_>>>()?;
        listed.resize(listed.len().max(1), Vec::new());
        let columns = Columns::of(&*project_schema(&self.0.schema, projection)?);
        let wanted = Wanted { store: self.0.objects.location(), columns, limit };
        Ok(Arc::new(RemoteScan::new(wanted, MemorySourceConfig::try_new_exec(&listed, DataFile::list_schema(), None)?)))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Wanted {
    store: String,
    columns: Columns,
    limit: Option<usize>,
}

#[derive(Debug)]
pub struct RemoteScan {
    pub wanted: Wanted,
    files: Arc<dyn ExecutionPlan>,
    properties: Arc<PlanProperties>,
}

impl RemoteScan {
    pub fn new(wanted: Wanted, files: Arc<dyn ExecutionPlan>) -> Self {
        let columns = EquivalenceProperties::new(wanted.columns.schema());
        let parts = Partitioning::UnknownPartitioning(files.properties().partitioning.partition_count());
        let properties = PlanProperties::new(columns, parts, EmissionType::Incremental, Boundedness::Bounded).into();
        Self { wanted, files, properties }
    }
}

impl DisplayAs for RemoteScan {
    fn fmt_as(&self, _: DisplayFormatType, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "RemoteScan: {}", self.wanted.store)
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
        vec![&self.files]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, files: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self::new(self.wanted.clone(), files[0].clone())))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (objects, schema, limit) = (open(&self.wanted.store)?, self.schema(), self.wanted.limit);
        let scans = self.files.execute(partition, context.clone())?.map(move |listed| {
            let files = DataFile::listed_in(&listed?).ok_or_else(|| garbled("its list of files"))?;
            scan_of(&objects, &schema, vec![files], None, limit, Arc::default())?.execute(0, context.clone())
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), scans.try_flatten())))
    }
}
