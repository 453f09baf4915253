//! `run --every`: the same run in a loop. It outlives a store that fails for a while, and on SIGTERM or
//! Ctrl-C it finishes its current batch and stops.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use latecomer::{Clock, Error, Pipeline, Result, RunOptions, Span, Store};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use super::console::{Console, failed_to};

const REQUEST_WAIT: Duration = Duration::from_secs(5);
const REQUEST_BYTES: u64 = 16 << 10;

pub fn run_every(
    store: &Store,
    pipeline: &Pipeline,
    mut options: RunOptions,
    interval: Span,
    metrics: Option<SocketAddr>,
    console: Console,
) -> Result<()> {
    if interval.0 == 0 {
        return Err(Error::Usage("--every needs an interval longer than zero, such as 1m".into()));
    }
    stop_on_signal(&options)?;
    if let Some(address) = metrics {
        serve_metrics(store.clone(), address, options.clock, console)?;
    }
    while !options.stop.load(Relaxed) {
        let next = Instant::now() + Duration::from_micros(interval.0.unsigned_abs());
        match store.run(pipeline, &options) {
            Ok(summary) => {
                console.summary(&summary);
                (options.rebuild, options.rescan) = (Vec::new(), false);
            }
            Err(error @ (Error::Io { .. } | Error::LostRace(_))) => console.error(&error),
            Err(lasting) => return Err(lasting),
        }
        while !options.stop.load(Relaxed) && Instant::now() < next {
            std::thread::park_timeout(next.saturating_duration_since(Instant::now()));
        }
    }
    Ok(())
}

fn stop_on_signal(options: &RunOptions) -> Result<()> {
    let listening = tokio::runtime::Builder::new_current_thread().enable_all().build().and_then(|runtime| {
        let signals = runtime.block_on(async {
            Ok::<_, std::io::Error>((signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?))
        })?;
        Ok((runtime, signals))
    });
    let (runtime, (mut terminate, mut interrupt)) = listening.map_err(failed_to("listen for signals"))?;
    let (stop, runner) = (options.stop.clone(), std::thread::current());
    std::thread::spawn(move || {
        let mut wait = || {
            runtime.block_on(async {
                tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
            })
        };
        wait();
        stop.store(true, Relaxed);
        runner.unpark();
        // A second signal does not wait. The store is whole either way.
        wait();
        std::process::exit(1);
    });
    Ok(())
}

fn serve_metrics(store: Store, address: SocketAddr, clock: Clock, console: Console) -> Result<()> {
    let listener = TcpListener::bind(address).map_err(failed_to(format!("listen on {address}")))?;
    let url = format!("http://{}/metrics", listener.local_addr().unwrap_or(address));
    console.say("info", format_args!("serving {url}\n"), json!({"metrics_url": url}));
    // A scraper that goes away in mid-request is its own affair.
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|connection| drop(answer(&store, clock, &connection)))
    });
    Ok(())
}

fn answer(store: &Store, clock: Clock, mut connection: &TcpStream) -> std::io::Result<()> {
    connection.set_read_timeout(Some(REQUEST_WAIT))?;
    connection.set_write_timeout(Some(REQUEST_WAIT))?;
    let head: Vec<_> = BufReader::new(connection.take(REQUEST_BYTES))
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let (status, body) = match head.first().and_then(|line| line.strip_prefix("GET ")?.split([' ', '?']).next()) {
        Some("/metrics") => store.status(clock).map_or_else(
            |error| ("503 Service Unavailable", format!("{error}\n")),
            |status| ("200 OK", status.to_prometheus()),
        ),
        _ => ("404 Not Found", "only GET /metrics is served\n".into()),
    };
    write!(
        connection,
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}",
        body.len()
    )
}
