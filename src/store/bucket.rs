//! Connects to S3, GCS or Azure with the provider's usual settings. Missing credentials fail at
//! once, and no message repeats a URL's user, password or query.

use std::env;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::{CredentialProvider, ObjectMeta, ObjectStore, RetryConfig, path};

use super::block_on;
use crate::error::{Error, Result};

/// A cloud's metadata service answers at once where there is one.
const CREDENTIAL_WAIT: Duration = Duration::from_secs(8);
const PAGE_KEYS: usize = 1000;

/// A prefix in a bucket.
#[derive(Clone)]
pub struct Bucket {
    pub store: Arc<dyn ObjectStore>,
    pages: Arc<dyn PaginatedListStore>,
    /// Without a slash at either end.
    pub prefix: String,
    pub url: String,
}

/// What a listing found.
#[derive(Default)]
pub struct Listed {
    pub objects: Vec<ObjectMeta>,
    /// The prefixes one level down, if it was not recursive.
    pub folders: Vec<String>,
    /// Keys with `//`, `..` or a control character, which no request can name.
    pub unreachable: Vec<String>,
}

impl Bucket {
    /// `None` if `location` is a local path.
    pub fn connect(location: &str) -> Result<Option<Self>> {
        let Some((scheme, rest)) = location.split_once("://").filter(|(scheme, _)| *scheme != "file") else {
            return Ok(None);
        };
        let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        if name.contains(':') || (name.contains('@') && !scheme.starts_with("abfs")) || prefix.contains("sig=") {
            return Err(Error::Usage(format!(
                "a {scheme}:// location holds only a bucket and a prefix; put credentials and endpoints in the environment"
            )));
        }
        let root = format!("{scheme}://{name}");
        let retry = RetryConfig { max_retries: 6, retry_timeout: Duration::from_secs(20), ..RetryConfig::default() };
        let wrong = |cause: object_store::Error| Error::Usage(format!("cannot use {root}: {cause}"));
        let (store, pages) = match scheme {
            "s3" | "s3a" => {
                let builder = s3_builder(&root)?.with_url(&root).with_retry(retry);
                let signs = builder.get_config_value(&AmazonS3ConfigKey::SkipSignature).as_deref() != Some("true");
                let store = builder.build().map_err(wrong)?;
                check_credentials(signs, store.credentials().as_ref(), &root, AWS_SETTINGS)?;
                both(store)
            }
            "gs" => {
                let builder = GoogleCloudStorageBuilder::from_env().with_url(&root).with_retry(retry);
                let signs = builder.get_config_value(&GoogleConfigKey::SkipSignature).as_deref() != Some("true");
                let store = builder.build().map_err(wrong)?;
                check_credentials(
                    signs,
                    store.credentials().as_ref(),
                    &root,
                    "GOOGLE_APPLICATION_CREDENTIALS or GOOGLE_SERVICE_ACCOUNT",
                )?;
                both(store)
            }
            "az" | "abfs" | "abfss" => {
                let mut builder = MicrosoftAzureBuilder::from_env().with_url(&root).with_retry(retry);
                if builder
                    .get_config_value(&AzureConfigKey::Endpoint)
                    .is_some_and(|endpoint| endpoint.starts_with("http://"))
                {
                    builder = builder.with_allow_http(true);
                }
                let signs = builder.get_config_value(&AzureConfigKey::SkipSignature).as_deref() != Some("true");
                let store = builder.build().map_err(wrong)?;
                check_credentials(
                    signs,
                    store.credentials().as_ref(),
                    &root,
                    "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
                )?;
                both(store)
            }
            _ => {
                return Err(Error::Usage(format!("{scheme}:// is not supported; use a folder, s3://, gs:// or az://")));
            }
        };
        let prefix = prefix.trim_matches('/').to_owned();
        Ok(Some(Self { store, pages, url: format!("{root}/{prefix}"), prefix }))
    }

    /// The objects whose key starts with `prefix`. One odd key fails its whole page, so pages
    /// shrink until that key is alone, and the listing steps over it.
    pub fn list(&self, prefix: &str, recursive: bool) -> Result<Listed> {
        let mut listed = Listed::default();
        let (mut offset, mut page_token, mut keys) = (None, None, PAGE_KEYS);
        loop {
            let delimiter = (!recursive).then_some("/".into());
            let options = PaginatedListOptions {
                delimiter,
                offset: offset.clone(),
                page_token: page_token.clone(),
                max_keys: Some(keys),
                ..Default::default()
            };
            match block_on(self.pages.list_paginated(Some(prefix).filter(|prefix| !prefix.is_empty()), options)) {
                Ok(page) => {
                    listed.objects.extend(page.result.objects);
                    listed.folders.extend(page.result.common_prefixes.iter().map(|folder| format!("{folder}/")));
                    (page_token, keys) = (page.page_token, PAGE_KEYS.min(keys * 2));
                    if page_token.is_none() {
                        return Ok(listed);
                    }
                }
                Err(object_store::Error::InvalidPath { .. }) if keys > 1 => keys = keys.div_ceil(4),
                Err(object_store::Error::InvalidPath {
                    source: path::Error::EmptySegment { path } | path::Error::BadSegment { path, .. },
                }) if offset.as_ref() != Some(&path) => {
                    (offset, page_token, keys) = (Some(path.clone()), None, PAGE_KEYS);
                    listed.unreachable.push(path);
                }
                Err(cause) => return Err(Error::io(format!("list {}", self.url))(cause)),
            }
        }
    }
}

fn both<S: ObjectStore + PaginatedListStore>(store: S) -> (Arc<dyn ObjectStore>, Arc<dyn PaginatedListStore>) {
    let store = Arc::new(store);
    (store.clone(), store)
}

fn check_credentials<T>(
    needed: bool,
    provider: &dyn CredentialProvider<Credential = T>,
    root: &str,
    settings: &str,
) -> Result<()> {
    if !needed {
        return Ok(());
    }
    match block_on(async { tokio::time::timeout(CREDENTIAL_WAIT, provider.get_credential()).await }) {
        Ok(Ok(_)) => Ok(()),
        Ok(Err(cause)) => Err(Error::io(format!("get credentials for {root} (set {settings})"))(cause)),
        Err(_) => Err(Error::io(format!("get credentials for {root} (set {settings})"))("no answer")),
    }
}

const AWS_SETTINGS: &str = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE";

/// The environment, then the AWS profile for what the environment leaves open.
fn s3_builder(root: &str) -> Result<AmazonS3Builder> {
    use AmazonS3ConfigKey as Key;
    let mut builder = AmazonS3Builder::from_env();
    let has = |builder: &AmazonS3Builder, key: Key| builder.get_config_value(&key).is_some();
    let named = env::var("AWS_PROFILE").ok();
    let profile = named.as_deref().unwrap_or("default");
    let file = |variable: &str, name: &str| {
        let path =
            env::var_os(variable).map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".aws").join(name)))?;
        ini::Ini::load_from_file(path).ok()
    };
    let (credentials, config) = (file("AWS_SHARED_CREDENTIALS_FILE", "credentials"), file("AWS_CONFIG_FILE", "config"));
    let places =
        [(&credentials, profile.to_owned()), (&config, format!("profile {profile}")), (&config, profile.to_owned())];
    let mut settings = vec![("region", Key::Region), ("endpoint_url", Key::Endpoint)];
    if !has(&builder, Key::AccessKeyId) {
        settings.extend([
            ("aws_access_key_id", Key::AccessKeyId),
            ("aws_secret_access_key", Key::SecretAccessKey),
            ("aws_session_token", Key::Token),
        ]);
    }
    for (name, key) in settings {
        let value = places.iter().find_map(|(file, section)| file.as_ref()?.get_from(Some(section.as_str()), name));
        if let Some(value) = value.filter(|_| !has(&builder, key)) {
            builder = builder.with_config(key, value);
        }
    }

    let endpoint = env::var("AWS_ENDPOINT_URL_S3").ok().or_else(|| builder.get_config_value(&Key::Endpoint));
    let has_role =
        ["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"]
            .iter()
            .any(|variable| env::var_os(variable).is_some());
    let unsigned = builder.get_config_value(&Key::SkipSignature).as_deref() == Some("true");
    // An instance's role is no use to another vendor's server, or to someone who named a profile.
    let no_instance_role = named.is_some()
        || endpoint.as_ref().is_some_and(|endpoint| !endpoint.contains(".amazonaws.com"))
        || env::var("AWS_EC2_METADATA_DISABLED").is_ok_and(|value| value.eq_ignore_ascii_case("true"));
    if !has(&builder, Key::AccessKeyId) && !has_role && !unsigned && no_instance_role {
        let profile = named.map(|name| {
            format!(" (profile '{name}' has no keys; for SSO, use `aws configure export-credentials --format env`)")
        });
        return Err(Error::Usage(format!(
            "no credentials for {root}: set {AWS_SETTINGS}{}",
            profile.unwrap_or_default()
        )));
    }
    Ok(if endpoint.is_some_and(|endpoint| endpoint.starts_with("http://")) {
        builder.with_allow_http(true)
    } else {
        builder
    })
}
