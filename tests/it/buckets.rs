//! Sources and stores in buckets.

use std::net::TcpListener;

use latecomer::object_store::path::Path;
use latecomer::object_store::{ObjectStore, ObjectStoreExt, PutMode};

use crate::support::Project;
use crate::support::servers::{Minio, Running, free_port};

fn pipeline(location: &str, options: &str) -> String {
    format!(
        "CREATE TABLE e (id INT PRIMARY KEY, t TIMESTAMP, n INT, WATERMARK FOR t AS t) WITH (location = '{location}'{options});
         CREATE MATERIALIZED VIEW daily AS SELECT date_trunc('day', t) AS day, sum(n) AS total FROM e GROUP BY 1"
    )
}

fn event(id: u32) -> String {
    format!("id,t,n\n{id},2026-03-01T00:00:00Z,{id}\n")
}

const TOTAL: &str = "SELECT total FROM daily";

impl Minio {
    fn put(&self, key: &str, text: String) {
        self.runtime.block_on(self.client.put(&Path::parse(key).unwrap(), text.into())).unwrap();
    }
}

#[test]
#[ignore = "needs minio"]
fn minio_gives_one_winner_among_racing_creates() {
    let mut project = Project::new("");
    let minio = Minio::start(&mut project);
    for round in 0..30 {
        let key = Path::from(format!("race/{round}"));
        let racers =
            (0..16).map(|racer| minio.client.put_opts(&key, format!("{racer}").into(), PutMode::Create.into()));
        assert_eq!(minio.runtime.block_on(futures::future::join_all(racers)).iter().flatten().count(), 1);
    }
}

#[test]
#[ignore = "needs minio"]
fn odd_names_are_taken_once_and_the_cache_is_only_a_cache() {
    let mut project = Project::new(&pipeline("s3://bucket/landing", ""));
    let minio = Minio::start(&mut project);
    for (id, name) in [(1, "a.csv"), (2, "50% [x] #1+é.csv"), (4, "deep/er/b.csv"), (1000, "_hidden.csv")] {
        minio.put(&format!("landing/{name}"), event(id));
    }
    project.run(1);
    assert!(project.run(2).contains("no new rows"));
    let requests_to_take = |id: u32| {
        minio.put(&format!("landing/{id}.csv"), event(id) + "1,2026-03-01T00:00:00Z,1\n");
        project.run(3);
        project.rows("SELECT requests FROM system.batches ORDER BY revision DESC LIMIT 1")[0].parse::<u32>().unwrap()
    };
    let warm = requests_to_take(8);
    project.files(".cache").iter().for_each(|file| std::fs::write(file, "garbage").unwrap());
    assert!(requests_to_take(16) > warm);
    std::fs::remove_dir_all(project.path(".cache")).unwrap();
    requests_to_take(32);
    assert_eq!(project.rows(TOTAL), ["63"]);
    project.says(0, "verify", &["0 faults"]);
}

#[test]
#[ignore = "needs minio"]
fn a_key_that_no_request_can_name_stops_no_other() {
    let mut project = Project::new(&pipeline("s3://bucket/landing", ""));
    let minio = Minio::start(&mut project);
    [(1, "a.csv"), (2, "z.csv")].into_iter().for_each(|(id, name)| minio.put(&format!("landing/{name}"), event(id)));
    let put = "import boto3; boto3.client('s3').put_object(Bucket='bucket', Key='landing/m\\tm.csv', Body=b'id')";
    assert!(project.program("python3").args(["-c", put]).status().unwrap().success());
    project.says(3, &Project::run_at(1), &["control character"]);
    assert_eq!(project.rows(TOTAL), ["3"]);
}

#[test]
#[ignore = "needs minio"]
fn lookback_lists_recent_folders_and_rescan_the_rest() {
    let mut project = Project::new(&pipeline("s3://bucket/landing", ", lookback = '2 days'"));
    let minio = Minio::start(&mut project);
    minio.put("landing/2026/03/01/a.csv", event(1));
    minio.put("landing/2026/01/15/a.csv", event(2));
    project.run(1);
    assert_eq!(project.rows(TOTAL), ["1"]);
    project.ok(&format!("{} --rescan", Project::run_at(2)));
    assert_eq!(project.rows(TOTAL), ["3"]);
}

#[test]
#[ignore = "needs minio"]
fn a_missing_bucket_or_wrong_key_is_named_and_a_profile_works() {
    let mut project = Project::new(&pipeline("landing", ""));
    let _minio = Minio::start(&mut project);
    project.write("landing/a.csv", event(1));
    project.says(1, &format!("{} --store s3://mistyped/store", Project::run_at(1)), &["s3://mistyped", "NoSuchBucket"]);
    project.set("AWS_SECRET_ACCESS_KEY", "wrong-secret");
    assert!(!project.says(1, &Project::run_at(1), &["SignatureDoesNotMatch"]).contains("wrong-secret"));
    project.environment.retain(|(name, _)| !name.contains("KEY"));
    project
        .write(".aws/credentials", "[finance]\naws_access_key_id = dummy-key\naws_secret_access_key = dummy-secret\n");
    project.set("AWS_PROFILE", "finance");
    project.run(1);
    assert_eq!(project.rows(TOTAL), ["1"]);
}

#[test]
fn missing_credentials_are_an_error_before_any_request() {
    let (mut project, listener) = (Project::new(&pipeline("landing", "")), TcpListener::bind("127.0.0.1:0").unwrap());
    project.environment.clear();
    for name in ["AWS_ENDPOINT_URL", "AWS_METADATA_ENDPOINT"] {
        project.set(name, format!("http://{}", listener.local_addr().unwrap()));
    }
    project.says(2, "run pipeline.sql --store s3://bucket/store", &["no credentials", "AWS_ACCESS_KEY_ID"]);
    assert!(!project.exits(2, "run pipeline.sql --store s3://key:hunter2@bucket/store").contains("hunter2"));
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
}

#[test]
#[ignore = "needs azurite"]
fn azure_holds_a_source_and_a_store() {
    let (mut project, port) = (Project::new(&pipeline("az://container/landing", "")), free_port());
    let (key, endpoint) = ("ZHVtbXktc2VjcmV0", format!("http://127.0.0.1:{port}/dummy"));
    let options = format!(
        "--blobHost 127.0.0.1 --blobPort {port} --inMemoryPersistence --disableTelemetry --skipApiVersionCheck --silent"
    );
    let _azurite = Running::listening(
        project.program("azurite-blob").env("AZURITE_ACCOUNTS", format!("dummy:{key}")).args(options.split(' ')),
        port,
    );
    for (name, value) in [("ACCOUNT_NAME", "dummy"), ("ACCOUNT_KEY", key), ("ENDPOINT", &endpoint)] {
        project.set(&format!("AZURE_STORAGE_{name}"), value);
    }
    project.store = "az://container/store".into();
    let land = |id: u32| {
        let script = "import sys; from azure.storage.blob import ContainerClient as C; _, url, key, name, text = sys.argv
c = C(url, 'container', credential={'account_name': 'dummy', 'account_key': key}); c.exists() or c.create_container(); c.upload_blob(name, text)";
        let name = format!("landing/{id} #.csv");
        assert!(
            project
                .program("python3")
                .args(["-c", script, &endpoint, key, &name, &event(id)])
                .status()
                .unwrap()
                .success()
        );
    };
    for id in [1, 2] {
        land(id);
        project.run(1);
    }
    assert_eq!(project.rows(TOTAL), ["3"]);
    project.ok("vacuum --grace 0s");
    project.says(0, "verify", &["0 faults"]);
}
