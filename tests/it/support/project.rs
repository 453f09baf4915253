//! A folder with a pipeline, landing files and a store, and the binary run in it.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use latecomer::{Pipeline, Store, Time};
use serde_json::value::RawValue;
use tempfile::TempDir;

pub struct Project {
    folder: TempDir,
    pub store: String,
    pub environment: Vec<(String, String)>,
}

/// One spelling for each value, so that 150 equals 150.00 and Z equals +00:00.
pub fn cell(text: &str) -> String {
    let text = text.trim();
    if text.contains('.') && text.bytes().all(|byte| byte.is_ascii_digit() || b"-.".contains(&byte)) {
        return text.trim_end_matches('0').trim_end_matches('.').to_owned();
    }
    text.parse::<Time>().ok().filter(|_| text.len() > 10).map_or(text.to_owned(), |time| time.to_string())
}

impl Project {
    pub fn new(pipeline: &str) -> Self {
        // With no keys, a cloud client would ask the machine's metadata address.
        let keys = [("AWS_ACCESS_KEY_ID", "dummy-key"), ("AWS_SECRET_ACCESS_KEY", "dummy-secret")];
        let environment = keys.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
        let project = Self { folder: TempDir::new().unwrap(), store: "store".into(), environment };
        project.write("pipeline.sql", pipeline);
        project
    }

    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.environment.push((name.to_owned(), value.to_string()));
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.folder.path().join(path)
    }

    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        File::create(self.path(path)).unwrap();
        self.append(path, content);
    }

    /// The file is dated a minute back, so that it counts as still.
    pub fn append(&self, path: &str, content: impl AsRef<[u8]>) {
        let mut file = File::options().append(true).open(self.path(path)).unwrap();
        file.write_all(content.as_ref()).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_secs(60)).unwrap();
    }

    /// The files below a folder, sorted.
    pub fn files(&self, folder: &str) -> Vec<PathBuf> {
        let entries = walkdir::WalkDir::new(self.path(folder)).sort_by_file_name().into_iter().flatten();
        entries.filter(|entry| entry.file_type().is_file()).map(walkdir::DirEntry::into_path).collect()
    }

    pub fn copy(&self, from: impl Into<PathBuf>, to: &str) {
        let from = self.folder.path().join(from.into());
        for file in self.files(from.to_str().unwrap()) {
            self.write(&format!("{to}/{}", file.strip_prefix(&from).unwrap().display()), fs::read(&file).unwrap());
        }
    }

    pub fn pipeline(&self) -> Pipeline {
        Pipeline::load(self.path("pipeline.sql"), &Default::default()).unwrap()
    }

    pub fn open(&self) -> Store {
        Store::open(self.path(&self.store).to_str().unwrap()).unwrap()
    }

    /// A program in this folder, with nothing of the caller's environment but its PATH.
    pub fn program(&self, name: &str) -> Command {
        let mut command = Command::new(name);
        command.env_clear().current_dir(self.folder.path()).stdin(Stdio::null());
        command.env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", self.folder.path());
        command.env("LATECOMER_STORE", &self.store).envs(self.environment.clone());
        command
    }

    /// The binary, with arguments as a shell would split them.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.program(env!("CARGO_BIN_EXE_latecomer"));
        command.args(shlex::split(arguments).unwrap());
        command
    }

    /// Runs the binary, which must exit with `status`. Gives its stdout and then its stderr.
    #[track_caller]
    pub fn exits(&self, status: i32, arguments: &str) -> String {
        let output = self.command(arguments).output().unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert_eq!(output.status.code(), Some(status), "{arguments}\n{text}");
        text
    }

    #[track_caller]
    pub fn ok(&self, arguments: &str) -> String {
        self.exits(0, arguments)
    }

    /// Runs the binary, which must exit with `status` and print each of `words`.
    #[track_caller]
    pub fn says(&self, status: i32, arguments: &str, words: &[&str]) -> String {
        let text = self.exits(status, arguments);
        for word in words {
            assert!(text.to_lowercase().contains(&word.to_lowercase()), "{arguments} does not say {word:?}:\n{text}");
        }
        text
    }

    /// The arguments of a run by the clock [`super::minute`].
    pub fn run_at(minutes: i64) -> String {
        format!("run pipeline.sql --now {}", super::minute(minutes))
    }

    #[track_caller]
    pub fn run(&self, minutes: i64) -> String {
        self.ok(&Self::run_at(minutes))
    }

    /// A query's rows in its own order, each as its columns' names and cells.
    #[track_caller]
    pub fn records(&self, sql: &str, options: &str) -> Vec<Vec<(String, String)>> {
        let record = |line: &str| {
            let mut fields: Vec<_> =
                serde_json::from_str::<HashMap<String, &RawValue>>(line).unwrap().into_iter().collect();
            fields.sort_by_key(|(_, value)| value.get().as_ptr());
            let text = |value: &str| {
                serde_json::from_str(value).unwrap_or_else(|_| if value == "null" { "NULL" } else { value }.to_owned())
            };
            fields.into_iter().map(|(name, value)| (name, cell(&text(value.get())))).collect()
        };
        self.ok(&format!("query --format json {options} {}", shlex::try_quote(sql).unwrap()))
            .lines()
            .map(record)
            .collect()
    }

    /// A query's rows, each as its cells between bars, sorted.
    #[track_caller]
    pub fn rows_with(&self, sql: &str, options: &str) -> Vec<String> {
        let line =
            |record: Vec<(String, String)>| record.into_iter().map(|(_, cell)| cell).collect::<Vec<_>>().join(" | ");
        let mut rows: Vec<_> = self.records(sql, options).into_iter().map(line).collect();
        rows.sort();
        rows
    }

    #[track_caller]
    pub fn rows(&self, sql: &str) -> Vec<String> {
        self.rows_with(sql, "")
    }
}
