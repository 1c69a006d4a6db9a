//! The owner's settings for S3, from where AWS's tools take them: the environment, a profile, or a profile's program.
//!
//! Nothing here uses the network, so a cloud machine's own role is not looked for.

use std::collections::HashMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

/// Credentials are renewed this long before they expire.
const MARGIN: SignedDuration = SignedDuration::from_mins(5);

/// The most bytes that a `credential_process` may print. A session token has a few KiB.
const MAX_PROCESS_OUTPUT: u64 = 64 << 10;

/// What was found last. A `credential_process` may be slow, or ask its user.
static CURRENT: Mutex<Option<Credentials>> = Mutex::new(None);

/// The names are those in the output of a `credential_process`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Credentials {
    pub access_key_id: String,
    pub secret_access_key: String,
    pub session_token: Option<String>,
    expiration: Option<Timestamp>,
}

impl Credentials {
    pub fn are_temporary(&self) -> bool {
        self.session_token.is_some() || self.expiration.is_some()
    }

    fn expire_soon(&self) -> bool {
        self.expiration.is_some_and(|expiration| Timestamp::now() + MARGIN > expiration)
    }
}

fn variable(name: &str) -> Option<String> {
    Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The settings under `[section]` in one of AWS's files, which need not exist.
fn read_section(path: &Path, section: &str) -> Result<HashMap<String, String>> {
    let is_absent = matches!(path.try_exists(), Ok(false));
    if is_absent {
        return Ok(HashMap::new());
    }
    let text = secmpi_config::read_text(path).context("cannot read AWS's settings")?;
    let mut settings = HashMap::new();
    let mut is_inside = false;
    // The indentation of the line that opened a group of one service's settings, such as `s3 =`.
    let mut group_indent = None;
    for line in text.lines() {
        let indent = line.len() - line.trim_start().len();
        let line = line.trim();
        if line.is_empty() || line.starts_with(['#', ';']) || group_indent.is_some_and(|group| indent > group) {
            continue;
        }
        group_indent = None;
        if let Some((header, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            is_inside = header.split_whitespace().eq(section.split_whitespace());
        } else if let Some((name, value)) = line.split_once('=') {
            if value.is_empty() {
                group_indent = Some(indent);
            } else if is_inside {
                settings.insert(name.trim().to_lowercase(), value.trim().to_owned());
            }
        }
    }
    Ok(settings)
}

struct Profile {
    name: String,
    settings: HashMap<String, String>,
}

impl Profile {
    fn read() -> Result<Self> {
        let name = variable("AWS_PROFILE").unwrap_or("default".into());
        let path = |override_variable, file| {
            let usual = || Some(std::env::home_dir()?.join(".aws").join(file));
            variable(override_variable).map(PathBuf::from).or_else(usual)
        };
        let mut settings = HashMap::new();
        if let Some(config) = path("AWS_CONFIG_FILE", "config") {
            if name == "default" {
                settings.extend(read_section(&config, "default")?);
            }
            settings.extend(read_section(&config, &format!("profile {name}"))?);
        }
        if let Some(credentials) = path("AWS_SHARED_CREDENTIALS_FILE", "credentials") {
            settings.extend(read_section(&credentials, &name)?);
        }
        Ok(Self { name, settings })
    }

    fn get(&self, setting: &str) -> Option<String> {
        self.settings.get(setting).cloned()
    }

    fn credentials(&self) -> Result<Credentials> {
        let name = &self.name;
        // Keys beside a role are those that assume it, so they must not be used in its place.
        let needs_login = ["role_arn", "sso_session", "sso_start_url"].iter().any(|it| self.settings.contains_key(*it));
        ensure!(
            !needs_login,
            "the AWS profile {name} uses a role or single sign-on: set AWS_PROFILE to another, which has the same \
             region and endpoint_url, and the line \
             `credential_process = aws configure export-credentials --profile {name} --format process`; that needs \
             version 2 of the AWS CLI"
        );
        if let Some((access_key_id, secret_access_key)) =
            self.get("aws_access_key_id").zip(self.get("aws_secret_access_key"))
        {
            let session_token = self.get("aws_session_token");
            return Ok(Credentials { access_key_id, secret_access_key, session_token, expiration: None });
        }
        let Some(command) = self.get("credential_process") else {
            bail!(
                "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give the AWS profile {name} keys or a credential_process"
            )
        };
        run_process(&command).with_context(|| format!("the credential_process of the AWS profile {name} failed"))
    }
}

fn run_process(command: &str) -> Result<Credentials> {
    let words = shlex::split(command).context("its quotes do not match")?;
    let (program, arguments) = words.split_first().context("it names no program")?;
    let child = Command::new(program).args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
    let mut child = child.with_context(|| format!("cannot run {program}"))?;
    let mut output = Vec::new();
    let stdout = child.stdout.take().expect("it was piped");
    let read = stdout.take(MAX_PROCESS_OUTPUT + 1).read_to_end(&mut output);
    let is_too_long = output.len() as u64 > MAX_PROCESS_OUTPUT;
    if is_too_long {
        child.kill()?;
    }
    let status = child.wait()?;
    read?;
    ensure!(!is_too_long, "{program} printed more than the limit of {} KiB", MAX_PROCESS_OUTPUT >> 10);
    ensure!(status.success(), "{program} ended with {status}");
    // The parser's own error could quote a secret.
    serde_json::from_slice(&output).map_err(|_| anyhow!("{program} did not print credentials in AWS's JSON form"))
}

fn find() -> Result<Credentials> {
    let Some(access_key_id) = variable("AWS_ACCESS_KEY_ID") else { return Profile::read()?.credentials() };
    let secret_access_key = variable("AWS_SECRET_ACCESS_KEY").context("set AWS_SECRET_ACCESS_KEY")?;
    Ok(Credentials { access_key_id, secret_access_key, session_token: variable("AWS_SESSION_TOKEN"), expiration: None })
}

/// Credentials to use now. They are looked up again if they expire soon, or are those that the store has `refused`.
pub(super) fn current(refused: Option<&Credentials>) -> Result<Credentials> {
    let mut current = CURRENT.lock().expect("nothing panics while it looks for credentials");
    match &*current {
        Some(credentials) if !credentials.expire_soon() && Some(credentials) != refused => Ok(credentials.clone()),
        _ => Ok(current.insert(find()?).clone()),
    }
}

/// Has [`current`] look the credentials up again, since the store has refused them to a node.
pub(super) fn forget() {
    *CURRENT.lock().expect("nothing panics while it looks for credentials") = None;
}

/// From the first of these variables that is set, or else from the profile.
fn setting(variables: [&str; 2], in_profile: &str) -> Result<Option<String>> {
    match variables.into_iter().find_map(variable) {
        Some(value) => Ok(Some(value)),
        None => Ok(Profile::read()?.get(in_profile)),
    }
}

pub(super) fn region() -> Result<String> {
    Ok(setting(["AWS_REGION", "AWS_DEFAULT_REGION"], "region")?.unwrap_or("us-east-1".into()))
}

pub(super) fn endpoint() -> Result<Option<String>> {
    setting(["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"], "endpoint_url")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endless_settings_are_refused_and_absent_ones_are_empty() {
        let error = read_section(Path::new("/dev/zero"), "default").unwrap_err();
        assert!(format!("{error:#}").ends_with("/dev/zero: the file is larger than the limit of 4 MiB"), "{error:#}");
        assert!(read_section(Path::new("/no/such/file"), "default").unwrap().is_empty());
    }

    #[test]
    fn a_credential_process_that_prints_without_end_is_refused() {
        let error = run_process("cat /dev/zero").map(drop).unwrap_err();
        assert_eq!(error.to_string(), "cat printed more than the limit of 64 KiB");
    }
}
