//! Carries out a command. Results go to stdout, summaries and errors to stderr, and the exit status
//! says which of done, failed, wrong or done-but-look it was.

mod arguments;
mod cluster;
mod console;
mod demo;
mod every;
mod query;
mod rows;

use std::fs::File;
use std::io::Write;
use std::path::Path;

use clap::{CommandFactory, Parser};
use latecomer::{Error, Range, ReconcileOptions, Result, RunOptions, Store, StoreOptions};
use serde_json::json;

use self::arguments::{Arguments, Command, StatusFormat};
use self::console::{Console, failed_to, print};

/// Differences that are printed; `system.reconciliations` has them all.
const MOST_DIFFERENCES: usize = 1000;

#[derive(Clone, Copy)]
enum Outcome {
    Done = 0,
    Failed = 1,
    Wrong = 2,
    Look = 3,
}

impl Outcome {
    fn look_if(worth_a_look: bool) -> Self {
        if worth_a_look { Self::Look } else { Self::Done }
    }
}

/// Gives the exit status.
pub fn main() -> i32 {
    let arguments = Arguments::parse();
    let console = Console(arguments.log_format);
    let outcome = carry_out(arguments.command, console).unwrap_or_else(|error| match error {
        // The reader of our output, such as `head`, has all that it wants.
        Error::Io { .. } | Error::Engine(_) if error.to_string().contains("Broken pipe") => Outcome::Done,
        error => {
            console.error(&error);
            if error.is_usage() { Outcome::Wrong } else { Outcome::Failed }
        }
    });
    outcome as i32
}

fn carry_out(command: Command, console: Console) -> Result<Outcome> {
    match command {
        Command::Run(arguments) => return run(&arguments, console),
        Command::Reconcile(arguments) => return reconcile(arguments, console),
        Command::Query(arguments) => query::query(&arguments, console)?,
        Command::Requeue { store, source, now } => {
            return Ok(console.summary(&store.open(false)?.requeue(source.as_deref(), now.clock())?));
        }
        Command::Status { store, format, max_lag, now } => {
            let status = store.open(false)?.status(now.clock())?;
            match format {
                StatusFormat::Table => print(&status)?,
                StatusFormat::Json => print(format_args!("{}\n", status.to_json()))?,
                StatusFormat::Prometheus => print(status.to_prometheus())?,
            }
            if let Some((lagging, most)) =
                max_lag.map(|most| (status.lagging(most), most)).filter(|(lagging, _)| !lagging.is_empty())
            {
                console.say(
                    "warning",
                    format_args!("look: more than {most} behind: {}\n", lagging.join(", ")),
                    json!({"lagging": lagging}),
                );
                return Ok(Outcome::Look);
            }
        }
        Command::Check { pipeline, store } => {
            let pipeline = pipeline.load()?;
            print(&pipeline)?;
            if let Some(store) = store {
                print(Store::open_with(&store, StoreOptions::default())?.check(&pipeline)?)?;
            }
        }
        Command::Vacuum { store, dry_run, grace } => {
            let vacuumed = store.open(false)?.vacuum(grace, dry_run)?;
            vacuumed.files.iter().filter(|_| dry_run).try_for_each(|path| print(format_args!("{path}\n")))?;
            let (verb, files, bytes) =
                (if dry_run { "would delete" } else { "deleted" }, vacuumed.files.len(), vacuumed.bytes);
            console.say(
                "info",
                format_args!("{verb} {files} files, {}\n", indicatif::DecimalBytes(bytes)),
                json!({"files": files, "bytes": bytes}),
            );
        }
        Command::Verify { store } => {
            let verified = store.open(false)?.verify()?;
            verified.faults.iter().for_each(|fault| console.error(fault));
            let (files, faults, size) =
                (verified.files, verified.faults.len(), indicatif::DecimalBytes(verified.bytes));
            console.say(
                "info",
                format_args!("revision {}: {files} files, {size}, {faults} faults\n", verified.revision),
                json!({"files": files, "faults": faults}),
            );
            return Ok(if faults == 0 { Outcome::Done } else { Outcome::Failed });
        }
        Command::Cluster(server) => cluster::serve(server)?,
        Command::Demo { folder } => demo::demo(folder)?,
        Command::Init { location, output } => {
            if let Some(path) = output.as_ref().filter(|path| path.exists()) {
                return Err(Error::Usage(format!("{} is there already; name a new file", path.display())));
            }
            let pipeline = latecomer::suggest_pipeline(&location)?;
            let write_new =
                |path: &Path| File::create_new(path).and_then(|mut file| file.write_all(pipeline.as_bytes()));
            output.map_or_else(
                || print(&pipeline),
                |path| write_new(&path).map_err(failed_to(format!("create {}", path.display()))),
            )?;
        }
        Command::Trace { store, source, key } => {
            let Some(story) = store.open(false)?.trace(&source, &key)? else {
                console.say(
                    "warning",
                    format_args!("{source} has no event with this key; see system.files for the files taken\n"),
                    json!({}),
                );
                return Ok(Outcome::Look);
            };
            print(story)?;
        }
        Command::Advise { store, by } => print(store.open(false)?.advise(by.as_deref())?)?,
        Command::Report { store, output, now } => {
            std::fs::write(&output, store.open(false)?.report(now.clock())?)
                .map_err(failed_to(format!("write {}", output.display())))?;
            console.say("info", format_args!("wrote {}\n", output.display()), json!({}));
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "latecomer", &mut script);
            print(String::from_utf8_lossy(&script))?;
        }
    }
    Ok(Outcome::Done)
}

fn run(arguments: &arguments::Run, console: Console) -> Result<Outcome> {
    let pipeline = arguments.pipeline.load()?;
    let store = cluster::attach(arguments.store.open(true)?, arguments.cluster.as_deref())?;
    let options = RunOptions {
        clock: arguments.now.clock(),
        advance_to: arguments.advance_to.clone(),
        max_batch_files: arguments.max_batch_files.map(Into::into),
        rebuild: arguments.rebuild.clone(),
        rescan: arguments.rescan,
        ..RunOptions::default()
    };
    match arguments.every {
        Some(interval) => {
            every::run_every(&store, &pipeline, options, interval, arguments.metrics, console).map(|()| Outcome::Done)
        }
        None => Ok(console.summary(&console.with_progress(&options.progress, || store.run(&pipeline, &options))?)),
    }
}

fn reconcile(arguments: arguments::Reconcile, console: Console) -> Result<Outcome> {
    let arguments::Reconcile { store, view, from, to, all, apply, max_change, approve, cluster, by, note, now } =
        arguments;
    let range = match (from, to) {
        _ if !approve.is_empty() => Range::Approve(approve),
        _ if all => Range::All,
        (None, None) => Range::Pending,
        (Some(from), Some(to)) if from >= to => return Err(Error::Usage("--from must be before --to".into())),
        (from, to) => Range::Between(from, to),
    };
    let (store, options) = (
        cluster::attach(store.open(false)?, cluster.as_deref())?,
        ReconcileOptions {
            view,
            range,
            apply,
            limits: max_change,
            by,
            note,
            clock: now.clock(),
            progress: Default::default(),
        },
    );
    let report = console.with_progress(&options.progress, || store.reconcile(&options))?;
    report.differences.iter().take(MOST_DIFFERENCES).try_for_each(print)?;
    if let Some(more @ 1..) = report.differences.len().checked_sub(MOST_DIFFERENCES) {
        print(format_args!("and {more} more; see system.reconciliations\n"))?;
    }
    console.say(
        "info",
        &report,
        json!({"revision": report.revision, "differences": report.differences.len(), "left": report.left()}),
    );
    Ok(Outcome::look_if(report.left() > 0))
}
