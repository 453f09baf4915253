//! Writes to the terminal or the log: plain text, or one JSON object a line.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use latecomer::{Clock, Error, Progress, Result, Summary};
use serde_json::{Value, json};

use super::Outcome;
use super::arguments::LogFormat;

pub fn failed_to(action: impl Into<String>) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Io { action: action.into(), cause: cause.into() }
}

/// Writes a result to stdout.
pub fn print(result: impl Display) -> Result<()> {
    write!(io::stdout().lock(), "{result}").map_err(failed_to("write to stdout"))
}

#[derive(Clone, Copy)]
pub struct Console(pub LogFormat);

impl Console {
    /// Writes `text` to stderr; as JSON, with the members of `details` beside it.
    pub fn say(self, level: &str, text: impl Display, details: Value) {
        let _ = match self.0 {
            LogFormat::Text => write!(io::stderr(), "{text}"),
            LogFormat::Json => {
                let mut line = json!({"time": Clock::System.now().to_string(), "level": level, "message": text.to_string().trim_end()});
                details.as_object().into_iter().flatten().for_each(|(name, value)| line[name] = value.clone());
                writeln!(io::stderr(), "{line}")
            }
        };
    }

    pub fn error(self, error: &Error) {
        self.say("error", format_args!("error: {error}\n"), Value::Null);
    }

    pub(super) fn summary(self, summary: &Summary) -> Outcome {
        let sources = summary.sources.iter().map(|source| {
            let rows = &source.rows;
            json!({
                "source": source.name, "watermark": source.watermark.map(|time| time.to_string()), "rows_read": rows.rows_read, "accepted": rows.accepted,
                "late": rows.late, "too_late": rows.too_late, "duplicates": rows.duplicates, "conflicts": rows.conflicts, "quarantined": rows.all_quarantined(),
            })
        });
        let details = json!({"revisions": summary.revisions, "sources": sources.collect::<Vec<_>>(), "problems": summary.problems, "notices": summary.notices});
        self.say(if summary.problems.is_empty() { "info" } else { "warning" }, summary, details);
        Outcome::look_if(!summary.problems.is_empty())
    }

    /// Does `work`, with a progress bar if stderr is a terminal.
    pub fn with_progress<T>(self, progress: &Progress, work: impl FnOnce() -> T) -> T {
        if self.0 == LogFormat::Json || !io::stderr().is_terminal() {
            return work();
        }
        let (finished, watcher) = mpsc::channel::<()>();
        std::thread::scope(|threads| {
            threads.spawn(move || {
                let style = ProgressStyle::with_template(
                    "{spinner} {elapsed} {wide_bar} {decimal_bytes} of {decimal_total_bytes}",
                );
                let bar = ProgressBar::new(0).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
                while watcher.recv_timeout(Duration::from_millis(100)) == Err(RecvTimeoutError::Timeout) {
                    let (done, total) = progress.get();
                    bar.set_length(total);
                    bar.set_position(done.min(total));
                }
                bar.finish_and_clear();
            });
            let _finished = finished;
            work()
        })
    }
}
