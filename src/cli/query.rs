//! `query`: statements from the command line, a file, a pipe or a shell.

use std::io::{self, IsTerminal};

use latecomer::{Error, Result, Session, Store};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use super::arguments::{self, RowFormat};
use super::console::{Console, print};
use super::rows;

pub fn query(arguments: &arguments::Query, console: Console) -> Result<()> {
    let store = super::cluster::attach(arguments.store.open(false)?, arguments.cluster.as_deref())?;
    let session = store.session(arguments.as_of)?;
    let unreadable = |name: String| move |cause| Error::Usage(format!("cannot read {name}: {cause}"));
    let sql = match (&arguments.sql, &arguments.file) {
        (Some(sql), _) => sql.clone(),
        (None, Some(file)) => std::fs::read_to_string(file).map_err(unreadable(file.display().to_string()))?,
        (None, None) if io::stdin().is_terminal() => return shell(&store, arguments, console),
        (None, None) => io::read_to_string(io::stdin()).map_err(unreadable("stdin".into()))?,
    };
    run_all(&session, sql.trim_start_matches('\u{feff}'), arguments.format)
}

pub fn run_all(session: &Session, sql: &str, format: RowFormat) -> Result<()> {
    let queries = session.plan(sql)?;
    if format == RowFormat::Parquet && (queries.len() != 1 || io::stdout().is_terminal()) {
        return Err(Error::Usage(
            "--format parquet writes the rows of one statement to stdout; redirect it to a file".into(),
        ));
    }
    queries.iter().try_for_each(|query| rows::write(query, format))
}

/// Each statement sees the newest revision.
fn shell(store: &Store, arguments: &arguments::Query, console: Console) -> Result<()> {
    let failed = |cause: ReadlineError| Error::Io { action: "read from the terminal".into(), cause: cause.into() };
    let mut editor = DefaultEditor::new().map_err(failed)?;
    let history = std::env::home_dir().unwrap_or_default().join(".latecomer_history");
    let _ = editor.load_history(&history);
    print("End a statement with ';'. Try SHOW TABLES; or DESCRIBE name; and leave with Ctrl-D.\n")?;
    let mut statement = String::new();
    loop {
        match editor.readline(if statement.is_empty() { "latecomer> " } else { "       ... " }) {
            Ok(line)
                if statement.is_empty() && ["\\q", "quit", "exit"].contains(&line.trim().trim_end_matches(';')) =>
            {
                return Ok(());
            }
            Ok(line) if line.trim().is_empty() => {}
            Ok(line) => statement += &format!("{line}\n"),
            Err(ReadlineError::Interrupted) => statement.clear(),
            Err(ReadlineError::Eof) => return Ok(()),
            Err(cause) => return Err(failed(cause)),
        }
        if statement.trim_end().ends_with(';') {
            let _ = editor.add_history_entry(statement.trim_end()).and_then(|_| editor.append_history(&history));
            let ran = store
                .session(arguments.as_of)
                .and_then(|session| run_all(&session, &std::mem::take(&mut statement), arguments.format));
            ran.unwrap_or_else(|error| console.error(&error));
        }
    }
}
