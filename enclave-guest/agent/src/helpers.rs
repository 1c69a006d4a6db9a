//! Small programs that the agent, the launcher and mpirun run on a node. Their interfaces are internal.

use std::ffi::{CString, OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use secmpi_channel::stage;
use secmpi_proto::control::{BANNER, Output, Reply};
use secmpi_proto::frame;
use secmpi_proto::rank::SOCKET_VARIABLE;

use crate::keeper::{self, Mark};
use crate::{block_on, process};

const MAX_PIECE: usize = 1 << 20;

#[derive(clap::Subcommand)]
pub(crate) enum Helper {
    /// Cleans up after a job.
    #[command(hide = true)]
    Keep { mark: u64, directory: PathBuf },
    /// Fails unless these libraries are in this process, and prints its working directory.
    #[command(hide = true)]
    Loaded { libraries: Vec<PathBuf> },
    /// Stands in for ssh under mpirun.
    #[command(hide = true)]
    Rsh {
        host: String,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        words: Vec<OsString>,
    },
    /// Joins an owner's new login to the agent of a detached job.
    #[command(hide = true)]
    Relay { directory: PathBuf },
    /// Writes those of the paths that exist to standard output.
    #[command(hide = true)]
    Pack { base: PathBuf, paths: Vec<PathBuf> },
    /// Writes the files that come on standard input.
    #[command(hide = true)]
    Unpack { base: PathBuf },
}

impl Helper {
    pub fn run(self) -> Result<ExitCode> {
        match self {
            Self::Rsh { host, words } => return rsh(host, words.join(OsStr::new(" "))),
            Self::Keep { mark, directory } => keeper::keep(Mark(mark), &directory)?,
            Self::Loaded { libraries } => {
                libraries.iter().try_for_each(|library| ensure_loaded(library))?;
                io::stdout().write_all(std::env::current_dir()?.as_os_str().as_bytes())?;
            }
            Self::Relay { directory } => block_on(relay(&directory))?,
            Self::Pack { base, paths } => block_on(pack(&base, paths))?,
            Self::Unpack { base } => block_on(unpack(&base))?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn ensure_loaded(library: &Path) -> Result<()> {
    let path = CString::new(library.as_os_str().as_bytes())?;
    // SAFETY: the path is a C string, and with RTLD_NOLOAD no code runs.
    let loaded = unsafe { !libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD).is_null() };
    let installed = library.read_link().unwrap_or_else(|_| library.to_owned());
    ensure!(loaded, "cannot preload {}, so the job would not be protected: install secmpi again", installed.display());
    Ok(())
}

fn rsh(host: String, line: OsString) -> Result<ExitCode> {
    let socket = PathBuf::from(std::env::var_os(SOCKET_VARIABLE).context("this process is in no job")?);
    let mut agent = UnixStream::connect(socket.with_file_name("launch")).context("cannot reach the agent")?;
    agent.write_all(&frame::encode(&(&host, line)))?;
    frame::read::<Reply<()>>(&mut agent, MAX_PIECE)?.map_err(|refusal| anyhow!(refusal))?;
    loop {
        match frame::read(&mut agent, MAX_PIECE).map_err(|_| anyhow!("lost the daemon on {host}"))? {
            Output::Stdout(data) => io::stdout().write_all(&data.0)?,
            Output::Stderr(data) => io::stderr().write_all(&data.0)?,
            Output::Exit(code) => return Ok(code.into()),
        }
    }
}

async fn relay(directory: &Path) -> Result<()> {
    let agent = tokio::net::UnixStream::connect(directory.join("owner")).await;
    let (mut from_agent, mut to_agent) = agent.context("the job is no longer on this node")?.into_split();
    io::stdout().write_all(BANNER)?;
    let (mut from_owner, mut to_owner) = process::standard_streams()?.into_inner();
    tokio::select! {
        _ = tokio::io::copy(&mut from_owner, &mut to_agent) => Ok(()),
        _ = tokio::io::copy(&mut from_agent, &mut to_owner) => Ok(()),
    }
}

async fn pack(base: &Path, paths: Vec<PathBuf>) -> Result<()> {
    let trees: Vec<_> =
        paths.into_iter().map(|path| (base.join(&path), path)).filter(|(source, _)| source.exists()).collect();
    stage::pack(&trees, &mut process::standard_streams()?, |_| {}).await?;
    Ok(())
}

async fn unpack(base: &Path) -> Result<()> {
    stage::unpack(&mut process::standard_streams()?, base, &[PathBuf::new()], |_| {}, |_, path| Some(path)).await?;
    Ok(())
}
