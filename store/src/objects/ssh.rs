//! A store in a directory of another machine, which its owner reaches by a login. Nodes there use the directory itself.

use std::fmt;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;
use tokio::sync::oneshot;

use super::access::Objects;
use super::backend::{Backend, Class, Name};
use super::directory::Directory;
use super::relay::{self, Relay};
use crate::id::Id;

/// For how long a login that has broken is made again.
const RECONNECT_LIMIT: Duration = Duration::from_secs(120);
const RECONNECT_PAUSE: Duration = Duration::from_secs(1);

/// Logs in, and returns a stream whose other end is in [`serve_directory`].
pub type LogIn = fn(SshPlace) -> LocalBoxFuture<'static, Result<UnixStream>>;

static LOG_IN: OnceLock<LogIn> = OnceLock::new();

/// Lets this process use `ssh://` stores. Only the owner's command knows how to log in.
pub fn set_login(log_in: LogIn) {
    LOG_IN.get_or_init(|| log_in);
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SshPlace {
    /// `[USER@]HOST`.
    pub destination: String,
    /// It is absolute, or begins with `~`.
    pub path: PathBuf,
}

impl SshPlace {
    /// Reads what follows `ssh://`.
    pub(super) fn parse(text: &str) -> Result<Self> {
        let (destination, path) = text.split_once('/').unwrap_or((text, ""));
        ensure!(!destination.contains(':'), "an ssh:// store cannot name a port: set the port in ~/.ssh/config");
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "._-@".contains(letter);
        let is_name = destination.starts_with(char::is_alphanumeric) && destination.chars().all(is_plain);
        ensure!(is_name, "{destination:?} is not a host: write ssh://[USER@]HOST/PATH");

        let top = if Path::new(path).starts_with("~") { "" } else { "/" };
        let path: PathBuf = Path::new(top).join(path).components().collect();
        ensure!(!path.components().any(|part| part == Component::ParentDir), "an ssh:// store's path cannot hold `..`");
        ensure!(path.iter().count() > 1, "name a directory, as in ssh://HOST/scratch/data or ssh://HOST/~/data");
        Ok(Self { destination: destination.into(), path })
    }
}

impl fmt::Display for SshPlace {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let slash = if self.path.is_absolute() { "" } else { "/" };
        write!(f, "ssh://{}{slash}{}", self.destination, self.path.display())
    }
}

/// The directory that an [`SshPlace`]'s path names on a machine that has it.
pub fn expand_home(path: &Path) -> Result<PathBuf> {
    let Ok(below_home) = path.strip_prefix("~") else { return Ok(path.to_owned()) };
    Ok(std::env::home_dir().context("the user has no home directory")?.join(below_home))
}

/// The far end of the login. It has no key, and does whatever its user asks.
pub async fn serve_directory(stream: impl AsyncRead + AsyncWrite, path: &Path) -> Result<()> {
    let objects = Objects::new(Directory(expand_home(path)?));
    let renew = || Err(anyhow!("a directory has no credentials"));
    Ok(relay::serve(stream, renew, objects, |_| Ok(())).await?)
}

/// The owner's end. A thread of its own carries its calls, since they block.
pub(super) struct Ssh {
    relay: Relay,
    /// Why the thread has given up.
    failure: Arc<Mutex<Option<String>>>,
    /// Dropping it ends the thread.
    _in_use: oneshot::Sender<()>,
}

impl Ssh {
    pub fn new(place: &SshPlace) -> Result<Self> {
        let log_in = *LOG_IN.get().context("only the owner's command can log in to a store")?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (in_use, dropped) = oneshot::channel();
        let ssh = Self { relay: Relay::default(), failure: Arc::default(), _in_use: in_use };

        let place = place.clone();
        let relay = ssh.relay.clone();
        let failure = ssh.failure.clone();
        std::thread::spawn(move || {
            runtime.block_on(async {
                tokio::select! {
                    _ = dropped => {}
                    error = carry(&relay, &place, log_in) => {
                        *failure.lock().expect("nothing panics while it holds the failure") = Some(format!("{error:#}"));
                        relay.close();
                    }
                }
            });
        });
        Ok(ssh)
    }

    fn explain<T>(&self, result: Result<T>) -> Result<T> {
        let failure = self.failure.lock().expect("nothing panics while it holds the failure");
        result.map_err(|error| failure.as_ref().map_or(error, |failure| anyhow!("{failure}")))
    }
}

/// Returns why the store is out of reach. A first login that fails is not tried again.
async fn carry(relay: &Relay, place: &SshPlace, log_in: LogIn) -> anyhow::Error {
    let mut broken_since: Option<Instant> = None;
    loop {
        let began = Instant::now();
        let error = match log_in(place.clone()).await {
            Ok(stream) => {
                let error = relay.carry(stream).await.err();
                if broken_since.is_none() || began.elapsed() > RECONNECT_LIMIT / 4 {
                    broken_since = Some(Instant::now());
                }
                anyhow!("the login to {} keeps breaking: {error:?}", place.destination)
            }
            Err(error) => error,
        };
        if broken_since.is_none_or(|since| since.elapsed() > RECONNECT_LIMIT) {
            return error;
        }
        tracing::debug!("the way to the store has broken: {error:#}");
        tokio::time::sleep(RECONNECT_PAUSE).await;
    }
}

impl Backend for Ssh {
    fn list(&self, class: Class) -> Result<Vec<(Id, u64)>> {
        self.explain(self.relay.list(class))
    }

    fn read(&self, name: Name, range: Option<Range<u64>>) -> Result<Option<Vec<u8>>> {
        self.explain(self.relay.read(name, range))
    }

    fn write(&self, name: Name, bytes: Bytes) -> Result<()> {
        self.explain(self.relay.write(name, bytes))
    }

    fn remove(&self, name: Name) -> Result<()> {
        self.explain(self.relay.remove(name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_is_a_host_and_a_directory_and_nothing_that_ssh_could_take_for_an_option() {
        for (text, path) in [("login/scratch//a/", "/scratch/a"), ("ada@login/~/a", "~/a")] {
            let place = SshPlace::parse(text).unwrap();
            assert_eq!(place.path, Path::new(path));
            assert_eq!(SshPlace::parse(place.to_string().strip_prefix("ssh://").unwrap()).unwrap(), place);
        }
        for bad in ["", "login", "login/", "login/~", "/a", "-oProxyCommand=x/a", "a;b/c", "login:22/a", "login/a/../b"]
        {
            assert!(SshPlace::parse(bad).is_err(), "{bad}");
        }
    }
}
