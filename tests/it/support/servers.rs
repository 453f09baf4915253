//! Real servers on loopback, each started for one test and stopped with it.

use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use latecomer::object_store::ObjectStore;
use latecomer::object_store::aws::{AmazonS3, AmazonS3Builder};

use super::Project;

/// A process that does not outlive its test.
pub struct Running(pub Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let started = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        Self(started.unwrap_or_else(|error| {
            panic!("{:?} is not on the PATH ({error}); .ci/run installs it", command.get_program())
        }))
    }

    pub fn listening(command: &mut Command, port: u16) -> Self {
        let running = Self::start(command);
        wait_until("a server listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        running
    }

    pub fn signal(&self, name: &str) {
        assert!(Command::new("sh").arg("-c").arg(format!("kill -{name} {}", self.0.id())).status().unwrap().success());
    }
}

/// A port that is free, as is the next. They lie below those that the system gives to clients.
pub fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let ports = std::iter::repeat_with(|| 20_000 + (std::process::id() % 100) as u16 * 100 + NEXT.fetch_add(2, SeqCst));
    ports
        .into_iter()
        .find(|port| [*port, port + 1].iter().all(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()))
        .unwrap()
}

#[track_caller]
pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !is_so() {
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

pub struct Minio {
    pub client: AmazonS3,
    pub runtime: tokio::runtime::Runtime,
    _server: Running,
}

impl Minio {
    /// Starts a server with the bucket `bucket`, and moves the project's store there.
    pub fn start(project: &mut Project) -> Self {
        let (port, runtime) = (free_port(), tokio::runtime::Runtime::new().unwrap());
        std::fs::create_dir_all(project.path("minio/bucket")).unwrap();
        let mut command = project.program("minio");
        command.args(["server", "minio", "--quiet", "--address", &format!("127.0.0.1:{port}")]);
        command.envs([
            ("MINIO_ROOT_USER", "dummy-key"),
            ("MINIO_ROOT_PASSWORD", "dummy-secret"),
            ("MINIO_BROWSER", "off"),
            ("MINIO_UPDATE", "off"),
        ]);
        let (server, endpoint) = (Running::listening(&mut command, port), format!("http://127.0.0.1:{port}"));
        let keys = AmazonS3Builder::new().with_access_key_id("dummy-key").with_secret_access_key("dummy-secret");
        let client = keys.with_endpoint(&endpoint).with_allow_http(true).with_bucket_name("bucket").build().unwrap();
        wait_until("MinIO serves its bucket", || runtime.block_on(client.list_with_delimiter(None)).is_ok());
        project.set("AWS_ENDPOINT_URL", endpoint);
        project.store = "s3://bucket/store".into();
        Self { client, runtime, _server: server }
    }
}

pub const PASSWORD: &str = "dummy-p4ssword";

/// With TLS, whose certificate is for `localhost` and is issued by `ca.crt` in [`Self::folder`].
pub struct Postgres {
    pub port: u16,
    server: Option<Running>,
    pub folder: Project,
}

impl Postgres {
    pub fn start() -> Self {
        let mut postgres = Self { port: free_port(), server: None, folder: Project::new("") };
        postgres.folder.write("password", PASSWORD);
        if postgres.is_root() {
            std::os::unix::fs::chown(postgres.folder.path(""), Some(65534), Some(65534)).unwrap();
        }
        let key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
        let script = format!(
            "initdb -D data -U tester -A scram-sha-256 -E UTF8 --pwfile password --no-sync &&
             openssl req -x509 {key} -subj /CN=authority -keyout ca.key -out ca.crt &&
             openssl req -x509 {key} -subj /CN=stranger -keyout other.key -out other.crt &&
             openssl req -x509 {key} -subj /CN=localhost -CA ca.crt -CAkey ca.key -keyout data/server.key -out data/server.crt \
                 -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE"
        );
        let output = postgres.program("sh").args(["-c", &script]).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        postgres.resume();
        postgres
    }

    fn is_root(&self) -> bool {
        self.folder.path("password").metadata().unwrap().uid() == 0
    }

    /// PostgreSQL refuses to run as root.
    fn program(&self, name: &str) -> Command {
        let mut command = self.folder.program(name);
        if self.is_root() {
            command.uid(65534).gid(65534);
        }
        command
    }

    pub fn resume(&mut self) {
        let options = format!("-D data -h 127.0.0.1 -p {} --unix_socket_directories= --ssl=on --fsync=off", self.port);
        self.server = Some(Running::start(self.program("postgres").args(options.split(' '))));
        wait_until("PostgreSQL answers", || self.psql("SELECT 1").status.success());
    }

    pub fn stop(&mut self) {
        if let Some(mut server) = self.server.take() {
            server.signal("INT");
            let _ = server.0.wait();
        }
    }

    pub fn url(&self) -> String {
        format!("postgres://tester:{PASSWORD}@127.0.0.1:{}/postgres", self.port)
    }

    fn psql(&self, sql: &str) -> std::process::Output {
        self.folder
            .program("psql")
            .env("PGTZ", "UTC")
            .env("PGCLIENTENCODING", "UTF8")
            .args([&self.url(), "-qAt0", "-F", " | ", "-P", "null=NULL", "-c", sql])
            .output()
            .unwrap()
    }

    /// As [`Project::rows`] gives them.
    #[track_caller]
    pub fn rows(&self, sql: &str) -> Vec<String> {
        let output = self.psql(sql);
        assert!(output.status.success(), "{sql}: {}", String::from_utf8_lossy(&output.stderr));
        let line = |row: &str| row.split(" | ").map(super::cell).collect::<Vec<_>>().join(" | ");
        let mut rows: Vec<_> = String::from_utf8(output.stdout).unwrap().split_terminator('\0').map(line).collect();
        rows.sort();
        rows
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.stop();
    }
}
