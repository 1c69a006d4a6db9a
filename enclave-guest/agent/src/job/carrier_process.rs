//! Starting and ending a carrier. It is this program started afresh, as the job's user, so it inherits no key.

use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use secmpi_proto::fabric::Task;
use secmpi_proto::frame::{receive, send};
use secmpi_sandbox::User;
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::sync::Mutex;
use tokio::time::timeout;

/// How long libfabric may take to find and open a device.
const ANSWER_LIMIT: Duration = Duration::from_secs(60);
/// These choose the code that the carrier runs. An owner who is not this agent's own user has no say in that.
const CODE_VARIABLES: [&str; 2] = ["LD_LIBRARY_PATH", "FI_PROVIDER_PATH"];
/// Otherwise two libraries that libfabric loads catch signals, and write files into the working directory.
const NO_BACKTRACES: [(&str, &str); 2] = [("IPATH_NO_BACKTRACE", "1"), ("HFI_NO_BACKTRACE", "1")];

pub(crate) struct CarrierProcess {
    /// Two descriptors of one socket, so that one task can read while others write.
    pub reports: Mutex<UnixStream>,
    pub requests: Mutex<UnixStream>,
    child: Mutex<Child>,
}

impl CarrierProcess {
    /// Starts a carrier, gives it its task, and returns its answer.
    pub async fn start<T: DeserializeOwned>(
        user: &User,
        mut environment: Vec<(OsString, OsString)>,
        task: Task,
    ) -> Result<(Self, T)> {
        let (near, far) = std::os::unix::net::UnixStream::pair()?;
        near.set_nonblocking(true)?;
        environment.retain(|(name, _)| may_be_set(name, user.is_another()));
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("carrier").stdin(OwnedFd::from(far)).stdout(Stdio::null()).current_dir("/");
        // `--fabric` names the provider, whatever this variable says to other programs.
        command.envs(NO_BACKTRACES).envs(environment).env_remove("FI_PROVIDER");
        let user = user.clone();
        // SAFETY: `assume` only makes system calls, which is allowed between `fork` and `exec`.
        unsafe { command.pre_exec(move || user.assume()) };
        let child = command.kill_on_drop(true).spawn().context("cannot start the carrier")?;
        // The command holds the carrier's end of the socket, which would hide the carrier's death.
        drop(command);

        let mut reports = UnixStream::from_std(near.try_clone()?)?;
        let mut requests = UnixStream::from_std(near)?;
        let ask = async {
            send(&mut requests, &task).await?;
            receive::<Result<T, String>>(&mut reports).await
        };
        let answer = timeout(ANSWER_LIMIT, ask).await.context("libfabric does not answer; try `fi_info` there")?;
        let process = Self { reports: reports.into(), requests: requests.into(), child: child.into() };
        match answer {
            Ok(answer) => Ok((process, answer.map_err(|why| anyhow!(why))?)),
            Err(_) => bail!("the carrier has ended while it loaded libfabric ({})", process.stop().await),
        }
    }

    /// Ends the process, unless it has ended by itself, and says how it did.
    pub async fn stop(&self) -> String {
        let mut child = self.child.lock().await;
        // This fails only for a process that has been waited for already.
        let _ = child.start_kill();
        child.wait().await.map_or_else(|error| error.to_string(), |status| status.to_string())
    }
}

fn may_be_set(name: &OsStr, is_another_user: bool) -> bool {
    if CODE_VARIABLES.iter().any(|variable| name == *variable) {
        return !is_another_user;
    }
    name.as_encoded_bytes().starts_with(b"FI_")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_owner_sets_only_libfabrics_variables_and_chooses_code_only_under_its_own_agent() {
        let allowed = |name: &str| [false, true].map(|is_another_user| may_be_set(name.as_ref(), is_another_user));
        assert_eq!(allowed("FI_VERBS_IFACE"), [true, true]);
        assert_eq!(allowed("LD_LIBRARY_PATH"), [true, false]);
        assert_eq!(allowed("FI_PROVIDER_PATH"), [true, false]);
        assert_eq!(allowed("LD_PRELOAD"), [false, false]);
    }
}
