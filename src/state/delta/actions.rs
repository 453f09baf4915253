//! The text of a Delta commit. It asks readers for no feature that the table does not use.

use arrow::datatypes::{DataType, Fields, Schema, TimeUnit};
use deltalake_core::kernel::{Action, Add, Remove, Transaction};
use serde_json::{Value, json};

use super::{Entry, Published};
use crate::error::{Error, Result};
use crate::time::{Clock, Revision};

/// Delta's spelling of `schema`, less any column of a type that Delta lacks.
pub(super) fn schema(schema: &Schema) -> String {
    structure(schema.fields()).to_string()
}

fn structure(fields: &Fields) -> Value {
    let fields = fields.iter().filter_map(|field| {
        Some(json!({"name": field.name(), "type": kind(field.data_type())?, "nullable": true, "metadata": {}}))
    });
    json!({"type": "struct", "fields": fields.collect::<Vec<_>>()})
}

fn kind(of: &DataType) -> Option<Value> {
    Some(match of {
        DataType::Boolean => "boolean".into(),
        DataType::Int8 => "byte".into(),
        DataType::Int16 => "short".into(),
        DataType::Int32 => "integer".into(),
        DataType::Int64 | DataType::Duration(_) => "long".into(),
        DataType::Float32 => "float".into(),
        DataType::Float64 => "double".into(),
        DataType::Decimal128(precision, scale) => format!("decimal({precision},{scale})").into(),
        DataType::Date32 => "date".into(),
        DataType::Timestamp(TimeUnit::Microsecond, Some(_)) => "timestamp".into(),
        DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View => "string".into(),
        DataType::Binary | DataType::LargeBinary | DataType::BinaryView => "binary".into(),
        DataType::List(item) => json!({"type": "array", "elementType": kind(item.data_type())?, "containsNull": true}),
        DataType::Struct(fields) => structure(fields),
        _ => return None,
    })
}

fn definition(table: &Published) -> [Value; 2] {
    let protocol = match table.needs_vectors {
        false => json!({"minReaderVersion": 1, "minWriterVersion": 2}),
        true => json!({
            "minReaderVersion": 3, "minWriterVersion": 7,
            "readerFeatures": ["deletionVectors"], "writerFeatures": ["deletionVectors"],
        }),
    };
    let metadata = json!({
        "id": table.id, "description": "Kept by Latecomer; read only", "schemaString": table.schema,
        "format": {"provider": "parquet", "options": {}}, "partitionColumns": [], "configuration": {},
    });
    [json!({"protocol": protocol}), json!({"metaData": metadata})]
}

/// With `is_redefined`, the commit also holds the table's protocol and columns.
pub(super) fn commit(
    table: &Published,
    revision: Revision,
    is_redefined: bool,
    removed: &[Entry],
    added: &[Entry],
) -> Result<String> {
    let now = Clock::System.now().0 / 1000;
    let name = |path: &str| path.rsplit('/').next().unwrap_or(path).to_owned();
    let removals = removed.iter().map(|(file, vector)| {
        Action::Remove(Remove {
            path: name(&file.path),
            data_change: true,
            deletion_timestamp: Some(now),
            deletion_vector: vector.as_ref().map(super::Vector::descriptor),
            ..Remove::default()
        })
    });
    let additions = added.iter().map(|(file, vector)| {
        Action::Add(Add {
            path: name(&file.path),
            size: file.size.cast_signed(),
            modification_time: now,
            data_change: true,
            stats: Some(json!({"numRecords": file.rows}).to_string()),
            deletion_vector: vector.as_ref().map(super::Vector::descriptor),
            ..Add::default()
        })
    });
    let mut lines = vec![json!({"commitInfo": {"timestamp": now, "operation": "WRITE", "revision": revision}})];
    lines.extend(definition(table).into_iter().filter(|_| is_redefined));
    let mark = Action::Txn(Transaction::new("latecomer", revision.0.cast_signed()));
    for action in [mark].into_iter().chain(removals).chain(additions) {
        lines.push(serde_json::to_value(action).map_err(Error::io("write a Delta commit"))?);
    }
    Ok(lines.iter().map(|line| format!("{line}\n")).collect())
}
