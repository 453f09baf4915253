//! Every way a command can fail, sorted by what the caller should do about it.

use arrow::error::ArrowError;
use datafusion::error::DataFusionError;
use parquet::errors::ParquetError;

use crate::time::Revision;

/// The result of anything Latecomer does.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a command failed. The store is whole after any of these.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The command asks for something that cannot be done; the text says what to ask instead.
    #[error("{0}")]
    Usage(String),
    /// The pipeline cannot be run as it is written.
    #[error("{file}, line {line}: {message}")]
    Pipeline {
        /// The pipeline file.
        file: String,
        /// The line at fault, from 1.
        line: u64,
        /// The reason, and how to write it instead.
        message: String,
    },
    /// Another process committed first.
    #[error(
        "another process committed revision {0} first; nothing is lost, and the next run takes what this one had left"
    )]
    LostRace(Revision),
    /// A file of the store is missing or does not match its checksum.
    #[error("{path} {fault}; restore it from a backup, and check the rest with `latecomer verify`")]
    Damaged {
        /// The file.
        path: String,
        /// What is wrong with it.
        fault: &'static str,
    },
    /// The store or its server lacks something that Latecomer relies on.
    #[error("{0}")]
    Unsupported(String),
    /// A disk or a bucket failed. Trying again may help.
    #[error("cannot {action}: {cause}")]
    Io {
        /// What was being done.
        action: String,
        /// What the system said.
        cause: Box<dyn std::error::Error + Send + Sync>,
    },
    /// DataFusion, Arrow or Parquet failed.
    #[error("{}", .0.strip_backtrace())]
    Engine(#[source] DataFusionError),
}

impl Error {
    /// Whether the command or pipeline is wrong, so that trying again cannot help.
    pub fn is_usage(&self) -> bool {
        matches!(self, Self::Usage(_) | Self::Pipeline { .. })
    }

    /// For `map_err` on a disk or bucket operation.
    pub(crate) fn io<E: Into<Box<dyn std::error::Error + Send + Sync>>>(
        action: impl Into<String>,
    ) -> impl FnOnce(E) -> Self {
        move |cause| Self::Io { action: action.into(), cause: cause.into() }
    }
}

impl From<DataFusionError> for Error {
    /// One of ours that passed through DataFusion keeps its kind.
    fn from(error: DataFusionError) -> Self {
        let mut causes = std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source());
        match causes.find_map(|cause| cause.downcast_ref::<Self>()) {
            Some(Self::Usage(message)) => Self::Usage(message.clone()),
            Some(Self::Damaged { path, fault }) => Self::Damaged { path: path.clone(), fault },
            Some(Self::Io { action, cause }) => Self::io(action)(cause.to_string()),
            _ => Self::Engine(error),
        }
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        Self::Engine(error.into())
    }
}

impl From<ParquetError> for Error {
    fn from(error: ParquetError) -> Self {
        match error {
            ParquetError::External(inner) => match inner.downcast::<Self>() {
                Ok(ours) => *ours,
                Err(other) => Self::Engine(DataFusionError::External(other)),
            },
            other => Self::Engine(other.into()),
        }
    }
}

impl From<Error> for ParquetError {
    fn from(error: Error) -> Self {
        Self::External(Box::new(error))
    }
}

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        match error {
            Error::Engine(inner) => inner,
            other => Self::External(Box::new(other)),
        }
    }
}
