//! Small programs that the agent, the owner and MPI's launchers run on a node. Their interfaces are internal.

use std::ffi::{CString, OsStr, OsString};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use secmpi_proto::frame;
use secmpi_proto::rank::SOCKET_VARIABLE;
use secmpi_proto::request::Reply;
use secmpi_proto::stdio::Output;
use secmpi_wire::PublicKey;

use crate::login;
use crate::runtime::{block_on, ignore_the_programs_signals, prefix, standard_streams};

const MAX_PIECE: usize = 1 << 20;

#[derive(clap::Subcommand)]
pub(crate) enum Helper {
    /// Fails unless these libraries are in this process.
    #[command(hide = true)]
    Loaded { libraries: Vec<PathBuf> },
    /// Fails unless the agent and its libraries have this digest.
    #[command(hide = true)]
    Is { digest: String },
    /// Stands in for ssh under a launcher.
    #[command(hide = true)]
    Rsh {
        host: String,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        words: Vec<OsString>,
    },
    /// Joins an owner's new login to the agent that has this key.
    #[command(hide = true)]
    Relay { key: PublicKey },
    /// Serves the files below a directory on standard input and output.
    #[command(hide = true)]
    Files { base: PathBuf },
    /// Lists, sends or receives the files below a directory, for the job's first node.
    #[command(hide = true)]
    Sync { base: PathBuf },
    /// Is the node's carrier, for the agent whose socket is the standard input.
    #[command(hide = true)]
    Carrier,
}

impl Helper {
    pub fn run(self) -> Result<ExitCode> {
        ignore_the_programs_signals();
        match self {
            Self::Rsh { host, words } => return rsh(host, words.join(OsStr::new(" "))),
            Self::Loaded { libraries } => libraries.iter().try_for_each(|library| ensure_loaded(library))?,
            Self::Is { digest } => {
                ensure!(
                    secmpi_proto::login::digest(&prefix()?)? == digest,
                    "the agent's files on this node are not those that were sent"
                )
            }
            Self::Carrier => secmpi_carrier::serve(io::stdin().as_fd().try_clone_to_owned()?.into())?,
            Self::Relay { key } => block_on(login::relay(key))?,
            Self::Sync { base } => block_on(async { secmpi_stage::sync::serve(&base, standard_streams()?).await })?,
            Self::Files { base } => block_on(async { secmpi_stage::serve(&base, standard_streams()?).await })?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn ensure_loaded(library: &Path) -> Result<()> {
    let path = CString::new(library.as_os_str().as_bytes())?;
    // SAFETY: the path is a C string, and with RTLD_NOLOAD no code runs.
    let loaded = unsafe { !libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD).is_null() };
    ensure!(loaded, "cannot preload {}: install secmpi again", library.file_name().unwrap_or_default().display());
    Ok(())
}

fn rsh(host: String, line: OsString) -> Result<ExitCode> {
    let socket =
        PathBuf::from(std::env::var_os(SOCKET_VARIABLE).context("this command works only inside a secmpi job")?);
    let mut agent = UnixStream::connect(socket.with_file_name("launch")).context("cannot reach the agent")?;
    agent.write_all(&frame::encode(&(&host, line)))?;
    frame::read::<Reply<()>>(&mut agent, MAX_PIECE)??;
    loop {
        match frame::read(&mut agent, MAX_PIECE).map_err(|_| anyhow!("lost the daemon on {host}"))? {
            Output::Stdout(data) => io::stdout().write_all(&data.0)?,
            Output::Stderr(data) => io::stderr().write_all(&data.0)?,
            Output::Exit(code) => return Ok(code.into()),
        }
    }
}
