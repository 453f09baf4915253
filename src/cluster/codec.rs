//! Our tables, scans and functions as bytes. Everything else goes to Ballista's own codecs.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use ballista_core::serde::{BallistaLogicalExtensionCodec, BallistaPhysicalExtensionCodec};
use datafusion::catalog::{MemTable, TableProvider};
use datafusion::common::{TableReference, internal_datafusion_err, not_impl_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SessionState, TaskContext};
use datafusion::logical_expr::{Extension, LogicalPlan, ScalarUDF};
use datafusion::physical_plan::ExecutionPlan;
use datafusion_proto::logical_plan::LogicalExtensionCodec;
use datafusion_proto::logical_plan::from_proto::parse_expr;
use datafusion_proto::logical_plan::to_proto::serialize_expr;
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use prost::Message;
use serde::{Deserialize, Serialize};

use super::scan::{self, RemoteFiles, RemoteScan};
use crate::query::Files;
use crate::sql::{self, Fallible, Function, Guarded};
use crate::state::Table;
use crate::time::Period;

/// Starts a scan of ours. No protobuf message starts with a zero.
const OURS: u8 = 0;

#[derive(Debug)]
pub struct Codec {
    logical: BallistaLogicalExtensionCodec,
    physical: BallistaPhysicalExtensionCodec,
    /// Compiles the expressions inside guarded functions.
    session: SessionState,
}

#[derive(Serialize, Deserialize)]
enum Call {
    Plain(Function),
    Guarded { expression: Vec<u8>, inputs: Vec<String>, whether: bool },
}

#[derive(Serialize, Deserialize)]
struct Stored {
    store: String,
    table: Table,
    time: Option<usize>,
    periods: Vec<Period>,
}

pub(super) fn garbled(cause: impl std::fmt::Display) -> DataFusionError {
    internal_datafusion_err!("cannot pass a plan ({cause}); run the same build of latecomer on every machine")
}

impl Codec {
    pub fn new() -> Result<Self> {
        Ok(Self { logical: Default::default(), physical: Default::default(), session: sql::session(None)? })
    }

    fn encode_function(&self, udf: &ScalarUDF, out: &mut Vec<u8>) -> Result<()> {
        let call = match (Function::of(udf), udf.inner().downcast_ref::<Guarded>()) {
            (Some(function), _) => Call::Plain(function.clone()),
            (_, Some(Guarded { expression, whether, .. })) => Call::Guarded {
                expression: serialize_expr(&expression.logical, self)?.encode_to_vec(),
                inputs: expression.inputs.iter().map(ToString::to_string).collect(),
                whether: *whether,
            },
            _ => return Ok(()),
        };
        serde_json::to_writer(out, &call).map_err(garbled)
    }

    fn decode_function(&self, bytes: &[u8]) -> Result<Arc<ScalarUDF>> {
        Ok(Arc::new(match serde_json::from_slice(bytes).map_err(garbled)? {
            Call::Plain(function) => function.udf(),
            Call::Guarded { expression, inputs, whether } => {
                let logical =
                    parse_expr(&Message::decode(&expression[..]).map_err(garbled)?, &self.session.task_ctx(), self)?;
                let inputs = inputs.iter().map(|kind| kind.parse()).collect::<Result<Vec<_>, _>>()?;
                Guarded::new(Fallible::new(&self.session, logical, &inputs)?, whether).into()
            }
        }))
    }
}

impl LogicalExtensionCodec for Codec {
    fn try_decode(&self, bytes: &[u8], inputs: &[LogicalPlan], context: &TaskContext) -> Result<Extension> {
        self.logical.try_decode(bytes, inputs, context)
    }

    fn try_encode(&self, node: &Extension, out: &mut Vec<u8>) -> Result<()> {
        self.logical.try_encode(node, out)
    }

    fn try_decode_table_provider(
        &self,
        bytes: &[u8],
        _: &TableReference,
        schema: SchemaRef,
        _: &TaskContext,
    ) -> Result<Arc<dyn TableProvider>> {
        let Some(stored) = bytes.strip_prefix(&[OURS]) else {
            let batches = StreamReader::try_new(bytes, None)?.collect::<Result<_, _>>()?;
            return Ok(Arc::new(MemTable::try_new(schema, vec![batches])?));
        };
        let Stored { store, table, time, periods } = serde_json::from_slice(stored).map_err(garbled)?;
        Ok(Arc::new(RemoteFiles(Files {
            objects: scan::open(&store)?,
            schema,
            table,
            time,
            periods,
            progress: Arc::default(),
        })))
    }

    fn try_encode_table_provider(
        &self,
        name: &TableReference,
        table: Arc<dyn TableProvider>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        if let Some(Files { objects, table, time, periods, .. }) = table.downcast_ref() {
            out.push(OURS);
            let stored =
                Stored { store: objects.location(), table: table.clone(), time: *time, periods: periods.clone() };
            return serde_json::to_writer(out, &stored).map_err(garbled);
        }
        let Some(memory) = table.downcast_ref::<MemTable>() else {
            return not_impl_err!("{name} cannot be read on a cluster; leave out --cluster");
        };
        let mut writer = StreamWriter::try_new(out, &memory.schema())?;
        for part in &memory.batches {
            part.try_read().map_err(garbled)?.iter().try_for_each(|rows| writer.write(rows))?;
        }
        Ok(writer.finish()?)
    }

    fn try_decode_udf(&self, _: &str, bytes: &[u8]) -> Result<Arc<ScalarUDF>> {
        self.decode_function(bytes)
    }

    fn try_encode_udf(&self, udf: &ScalarUDF, out: &mut Vec<u8>) -> Result<()> {
        self.encode_function(udf, out)
    }
}

impl PhysicalExtensionCodec for Codec {
    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        context: &TaskContext,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        match (bytes.strip_prefix(&[OURS]), inputs) {
            (Some(wanted), [files]) => {
                Ok(Arc::new(RemoteScan::new(serde_json::from_slice(wanted).map_err(garbled)?, files.clone())))
            }
            _ => self.physical.try_decode(bytes, inputs, context, converter),
        }
    }

    fn try_encode(
        &self,
        node: Arc<dyn ExecutionPlan>,
        out: &mut Vec<u8>,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let Some(scan) = node.downcast_ref::<RemoteScan>() else {
            return self.physical.try_encode(node, out, converter);
        };
        out.push(OURS);
        serde_json::to_writer(out, &scan.wanted).map_err(garbled)
    }

    fn try_decode_udf(&self, _: &str, bytes: &[u8]) -> Result<Arc<ScalarUDF>> {
        self.decode_function(bytes)
    }

    fn try_encode_udf(&self, udf: &ScalarUDF, out: &mut Vec<u8>) -> Result<()> {
        self.encode_function(udf, out)
    }
}
