//! Ballista's own scheduler and executor, with our codec. Neither has any authentication.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ballista_core::utils::default_session_builder;
use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::SchedulerConfig;
use ballista_scheduler::scheduler_process::{create_scheduler, start_grpc_service};
use ballista_scheduler::scheduler_server::SchedulerServer;
use datafusion::common::exec_err;
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};

use super::MESSAGE_BYTES;
use super::client::address;
use super::codec::Codec;
use crate::error::{Error, Result};
use crate::store::block_on;

/// Ballista's defaults would leave a job waiting for minutes on an executor that has died.
const HEARTBEAT_SECONDS: u64 = 3;
const DEAD_AFTER_SECONDS: u64 = 20;
/// How long an executor waits for its scheduler to start.
const START_SECONDS: u16 = 30;
/// How long a job waits for a first executor.
const EXECUTOR_WAIT_SECONDS: u64 = 10;

type Scheduler = SchedulerServer<LogicalPlanNode, PhysicalPlanNode>;

/// Where an executor listens, and what it may use.
#[derive(Clone, Debug)]
pub struct ExecutorOptions {
    /// The scheduler's URL.
    pub scheduler: String,
    /// It listens on this port and the next.
    pub bind: SocketAddr,
    /// The name that other machines reach it by, if that is not its address.
    pub host: Option<String>,
    /// The bytes that its tasks may use before they spill; else most of the machine's.
    pub memory_limit: Option<u64>,
}

/// Runs a scheduler until the process ends.
pub fn serve_scheduler(bind: SocketAddr) -> Result<()> {
    let (codec, started) = (Arc::new(Codec::new()?), Arc::new(OnceLock::<Scheduler>::new()));
    let scheduler = started.clone();
    let session_for_job = move |config| {
        await_executor(&scheduler)?;
        default_session_builder(config)
    };
    let config = SchedulerConfig {
        override_session_builder: Some(Arc::new(session_for_job)),
        bind_host: bind.ip().to_string(),
        bind_port: bind.port(),
        executor_timeout_seconds: DEAD_AFTER_SECONDS,
        expire_dead_executor_interval_seconds: HEARTBEAT_SECONDS,
        no_executors_grace_period_seconds: DEAD_AFTER_SECONDS,
        grpc_server_max_decoding_message_size: MESSAGE_BYTES,
        grpc_server_max_encoding_message_size: MESSAGE_BYTES,
        grpc_client_max_message_size: MESSAGE_BYTES,
        override_logical_codec: Some(codec.clone()),
        override_physical_codec: Some(codec),
        ..SchedulerConfig::default()
    };
    let serve = async {
        let scheduler = create_scheduler(BallistaCluster::new_from_config(&config).await?, Arc::new(config)).await?;
        start_grpc_service(bind, started.get_or_init(|| scheduler).clone()).await
    };
    block_on(serve).map_err(|cause| Error::io(format!("run a scheduler on {bind}"))(cause.to_string()))
}

/// Ballista would keep a job queued for ever.
fn await_executor(scheduler: &OnceLock<Scheduler>) -> datafusion::error::Result<()> {
    for _ in 0..EXECUTOR_WAIT_SECONDS {
        if scheduler.get().is_none_or(Scheduler::is_ready) {
            return Ok(());
        }
        tokio::task::block_in_place(|| std::thread::sleep(Duration::from_secs(1)));
    }
    exec_err!("the scheduler has no executor; start one with `latecomer cluster executor`")
}

/// Runs an executor until SIGTERM or Ctrl-C.
pub fn serve_executor(options: ExecutorOptions) -> Result<()> {
    let ExecutorOptions { scheduler, bind, host, memory_limit } = options;
    let ((scheduler_host, scheduler_port), codec) = (address(&scheduler)?, Arc::new(Codec::new()?));
    let work = tempfile::tempdir().map_err(Error::io("make a folder for an executor's work"))?;
    let config = ExecutorProcessConfig {
        bind_host: bind.ip().to_string(),
        external_host: host.or((!bind.ip().is_unspecified()).then(|| bind.ip().to_string())),
        port: bind.port(),
        grpc_port: bind.port().saturating_add(1),
        scheduler_host,
        scheduler_port,
        scheduler_connect_timeout_seconds: START_SECONDS,
        work_dir: Some(work.path().display().to_string()),
        memory_pool_size: memory_limit,
        executor_heartbeat_interval_seconds: HEARTBEAT_SECONDS,
        grpc_max_decoding_message_size: MESSAGE_BYTES,
        grpc_max_encoding_message_size: MESSAGE_BYTES,
        override_logical_codec: Some(codec.clone()),
        override_physical_codec: Some(codec),
        ..ExecutorProcessConfig::default()
    };
    block_on(start_executor_process(Arc::new(config)))
        .map_err(|cause| Error::io(format!("run an executor on {bind}"))(cause.to_string()))
}
