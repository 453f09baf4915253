//! A list of data files as a table. DataFusion's own Parquet scan reads them, through our checksums.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use bytes::Bytes;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::stats::Precision;
use datafusion::common::{ScalarValue, Statistics, internal_datafusion_err};
use datafusion::datasource::TableType;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{
    FileGroup, FileScanConfigBuilder, ParquetFileReaderFactory, ParquetSource,
};
use datafusion::datasource::source::DataSourceExec;
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator, TableProviderFilterPushDown};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use futures::FutureExt;
use futures::future::BoxFuture;
use parquet::arrow::arrow_reader::ArrowReaderOptions;
use parquet::arrow::async_reader::AsyncFileReader;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};

use crate::error::Result;
use crate::state::Table;
use crate::store::{DataFile, Objects, Reader};
use crate::time::{Period, Time};

/// How far a long command has come, in bytes of files. It can be watched from another thread.
#[derive(Debug, Default)]
pub struct Progress {
    done: AtomicU64,
    total: AtomicU64,
}

impl Progress {
    /// The bytes done, and the bytes known so far to be due.
    pub fn get(&self) -> (u64, u64) {
        (self.done.load(Relaxed), self.total.load(Relaxed))
    }

    pub(crate) fn expect(&self, bytes: u64) {
        self.total.fetch_add(bytes, Relaxed);
    }

    pub(crate) fn advance(&self, bytes: u64) {
        self.done.fetch_add(bytes, Relaxed);
    }
}

#[derive(Debug)]
pub struct Files {
    pub objects: Objects,
    pub schema: SchemaRef,
    pub table: Table,
    /// The column that the files' times are of.
    pub time: Option<usize>,
    pub periods: Vec<Period>,
    pub progress: Arc<Progress>,
}

impl Files {
    /// The files that may hold a row that passes `filters`, in at most `count` groups.
    pub fn groups(&self, filters: &[Expr], count: usize) -> Result<Vec<Vec<DataFile>>> {
        let allowed = |period: &Period| {
            filters.iter().filter_map(|filter| self.allowed_by(filter)).try_fold(*period, Period::intersect)
        };
        let periods: Vec<_> = self.periods.iter().filter_map(allowed).collect();
        let files = tokio::task::block_in_place(|| self.table.files(&self.objects, &periods))?;
        Ok(files.chunks(files.len().div_ceil(count).max(1)).map(<[_]>::to_vec).collect())
    }

    /// The times that `filter` leaves possible.
    fn allowed_by(&self, filter: &Expr) -> Option<Period> {
        let Expr::BinaryExpr(BinaryExpr { left, op, right }) = filter else { return None };
        let Expr::Literal(ScalarValue::TimestampMicrosecond(Some(time), _), _) = **right else { return None };
        (left.try_as_col()?.name() == self.schema.field(self.time?).name()).then_some(())?;
        match op {
            Operator::Eq => Some(Period::at(Time(time))),
            Operator::Lt | Operator::LtEq => Some(Period { from: Time::MIN, to: Time(time) }),
            Operator::Gt | Operator::GtEq => Some(Period { from: Time(time), to: Time::MAX }),
            _ => None,
        }
    }
}

#[async_trait]
impl TableProvider for Files {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> DataFusionResult<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> DataFusionResult<Arc<dyn ExecutionPlan>> {
        let groups = self.groups(filters, state.config().target_partitions())?;
        scan_of(&self.objects, &self.schema, groups, projection, limit, self.progress.clone())
    }
}

/// Reads each of `groups` as one partition.
pub fn scan_of(
    objects: &Objects,
    schema: &SchemaRef,
    groups: Vec<Vec<DataFile>>,
    projection: Option<&Vec<usize>>,
    limit: Option<usize>,
    progress: Arc<Progress>,
) -> DataFusionResult<Arc<dyn ExecutionPlan>> {
    if groups.is_empty() {
        return Ok(Arc::new(EmptyExec::new(datafusion::common::project_schema(schema, projection)?)));
    }
    progress.expect(groups.iter().flatten().map(|file| file.size).sum());
    // A join must hold its smaller side in memory, so the planner has to know which that is.
    let mut statistics = Statistics::new_unknown(schema);
    statistics.num_rows = Precision::Inexact(groups.iter().flatten().map(|file| file.rows as usize).sum());
    let listed = groups
        .iter()
        .map(|group| {
            FileGroup::new(group.iter().map(|file| PartitionedFile::new(file.path.clone(), file.size)).collect())
        })
        .collect();
    let files = groups.into_iter().flatten().map(|file| (file.path.clone(), file)).collect();
    let readers = Arc::new(Readers { objects: objects.clone(), files, progress });
    let source = ParquetSource::new(schema.clone()).with_parquet_file_reader_factory(readers);
    let config = FileScanConfigBuilder::new(ObjectStoreUrl::local_filesystem(), Arc::new(source))
        .with_file_groups(listed)
        .with_statistics(statistics)
        .with_projection_indices(projection.cloned())?
        .with_limit(limit);
    Ok(DataSourceExec::from_data_source(config.build()))
}

#[derive(Debug)]
struct Readers {
    objects: Objects,
    files: HashMap<String, DataFile>,
    progress: Arc<Progress>,
}

impl ParquetFileReaderFactory for Readers {
    fn create_reader(
        &self,
        _: usize,
        listed: PartitionedFile,
        _: Option<usize>,
        _: &ExecutionPlanMetricsSet,
    ) -> DataFusionResult<Box<dyn AsyncFileReader + Send>> {
        let path = listed.object_meta.location.as_ref();
        let file = self.files.get(path).ok_or_else(|| internal_datafusion_err!("{path} is not in this scan"))?.clone();
        self.progress.advance(listed.range.map_or(file.size, |range| range.end.abs_diff(range.start)));
        Ok(Box::new(Verified(Arc::new((self.objects.clone(), file, OnceLock::new())))))
    }
}

struct Verified(Arc<(Objects, DataFile, OnceLock<Reader>)>);

impl AsyncFileReader for Verified {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, Result<Bytes, ParquetError>> {
        async move { Ok(self.get_byte_ranges(vec![range]).await?.swap_remove(0)) }.boxed()
    }

    fn get_byte_ranges(&mut self, ranges: Vec<Range<u64>>) -> BoxFuture<'_, Result<Vec<Bytes>, ParquetError>> {
        let shared = self.0.clone();
        let read = tokio::task::spawn_blocking(move || -> Result<Vec<Bytes>> {
            let (objects, file, opened) = &*shared;
            let reader = opened.get().cloned().map_or_else(|| Reader::open_ranged(objects, file), Ok)?;
            ranges.into_iter().map(|range| opened.get_or_init(|| reader.clone()).bytes(range)).collect()
        });
        async move { Ok(read.await.map_err(|cause| ParquetError::External(cause.into()))??) }.boxed()
    }

    fn get_metadata<'a>(
        &'a mut self,
        options: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, Result<Arc<ParquetMetaData>, ParquetError>> {
        let size = self.0.1.size;
        async move {
            Ok(Arc::new(
                ParquetMetaDataReader::new().with_arrow_reader_options(options).load_and_finish(self, size).await?,
            ))
        }
        .boxed()
    }
}
