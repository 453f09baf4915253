//! `cluster` and `--cluster`. A build without the feature still knows them, and says what it lacks.

pub use self::this_build::{attach, serve};

#[cfg(feature = "cluster")]
mod this_build {
    use latecomer::cluster::{ExecutorOptions, serve_executor, serve_scheduler};
    use latecomer::{Result, Store};

    use crate::cli::arguments::Server;

    pub fn attach(store: Store, scheduler: Option<&str>) -> Result<Store> {
        scheduler.into_iter().try_fold(store, Store::on_cluster)
    }

    pub fn serve(server: Server) -> Result<()> {
        match server {
            Server::Scheduler { bind } => serve_scheduler(bind),
            Server::Executor { scheduler, bind, host, memory_limit } => {
                serve_executor(ExecutorOptions { scheduler, bind, host, memory_limit })
            }
        }
    }
}

#[cfg(not(feature = "cluster"))]
mod this_build {
    use latecomer::{Error, Result, Store};

    use crate::cli::arguments::Server;

    const LACKING: &str = "this build has no cluster support; install one with `--features cluster`";

    pub fn attach(store: Store, scheduler: Option<&str>) -> Result<Store> {
        scheduler.map_or(Ok(store), |_| Err(Error::Usage(LACKING.into())))
    }

    pub fn serve(_: Server) -> Result<()> {
        Err(Error::Usage(LACKING.into()))
    }
}
