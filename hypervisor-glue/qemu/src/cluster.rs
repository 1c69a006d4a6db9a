//! One host's guests: starts their supervisor, and asks things of it.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::control::{Node, Request};
use crate::files;
use crate::spec::Spec;

/// The guests whose state is in one directory. They need not be running.
#[derive(Clone)]
pub(crate) struct Cluster {
    directory: PathBuf,
}

/// Guests that end when this is dropped, or when the caller dies, unless they are kept first.
pub(crate) struct Starting {
    cluster: Cluster,
    supervisor: Option<Child>,
}

impl Cluster {
    pub(crate) fn at(directory: PathBuf) -> Self {
        Self { directory }
    }

    /// Whether guests were started here and not yet taken down, even if their supervisor has died.
    fn exists(&self) -> bool {
        self.directory.join(files::SPEC).exists()
    }

    pub(crate) fn is_running(&self) -> bool {
        self.connect().is_ok()
    }

    /// Makes the directory and begins to boot the guests. `boot_files` holds those of `spec`, one after another.
    pub(crate) fn start(&self, spec: &Spec, sizes: &[u64], boot_files: &mut impl Read) -> Result<Starting> {
        let directory = &self.directory;
        DirBuilder::new()
            .mode(0o700)
            .create(directory)
            .with_context(|| format!("cannot create {}", directory.display()))?;
        fs::write(directory.join(files::SPEC), serde_json::to_vec(spec)?)?;
        let mut starting = Starting { cluster: self.clone(), supervisor: None };
        // A reset needs the same files, even after the image has been rebuilt or the firmware upgraded.
        for (name, &size) in spec.boot_files().iter().zip(sizes) {
            let path = directory.join(name);
            let copied = File::create(&path).and_then(|mut file| io::copy(&mut boot_files.take(size), &mut file));
            ensure!(
                copied.with_context(|| format!("cannot write {}", path.display()))? == size,
                "{name} was cut short"
            );
        }
        let helper = std::env::current_exe()?;
        let mut supervisor = Command::new(&helper)
            .current_dir(directory)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(directory.join(files::SUPERVISOR_LOG))?)
            .spawn()
            .with_context(|| format!("cannot run {}", helper.display()))?;
        let mut greeting = BufReader::new(supervisor.stdout.take().expect("stdout is piped"));
        starting.supervisor = Some(supervisor);
        if greeting.read_line(&mut String::new())? == 0 {
            bail!("{}", files::tail(&directory.join(files::SUPERVISOR_LOG)).join("\n"));
        }
        Ok(starting)
    }

    pub(crate) fn tpm_authority(&self) -> io::Result<Vec<u8>> {
        fs::read(self.directory.join(files::TPM_AUTHORITY))
    }

    pub(crate) fn nodes(&self) -> Result<Vec<Node>> {
        self.ask(&Request::List)
    }

    pub(crate) fn reset(&self, names: Vec<String>) -> Result<()> {
        self.ask(&Request::Reset(names)).map(drop)
    }

    pub(crate) fn last_output(&self, node: &str) -> String {
        let section = |(title, file): (&str, &str)| {
            let lines = files::tail(&self.directory.join(node).join(file));
            (!lines.is_empty()).then(|| format!("\n{title}:\n    {}", lines.join("\n    ")))
        };
        let logs =
            [("The console's last lines", files::CONSOLE_LOG), ("Messages of QEMU and its helpers", files::QEMU_LOG)];
        logs.into_iter().filter_map(section).collect()
    }

    /// Ends the guests, if any run, and removes their state.
    pub(crate) fn down(&self) -> Result<()> {
        if self.is_running() {
            self.ask(&Request::Down)?;
        }
        if self.exists() {
            fs::remove_dir_all(&self.directory)
                .with_context(|| format!("cannot remove {}", self.directory.display()))?;
        }
        Ok(())
    }

    fn connect(&self) -> io::Result<UnixStream> {
        // A socket's path is limited to 107 bytes; this one is short wherever the directory is.
        let directory = File::open(&self.directory)?;
        UnixStream::connect(format!("/proc/self/fd/{}/{}", directory.as_raw_fd(), files::CONTROL))
    }

    fn ask(&self, request: &Request) -> Result<Vec<Node>> {
        let mut socket = self.connect().context("its guests are not running: start them with `secmpi vm up`")?;
        socket.set_read_timeout(Some(Duration::from_secs(120)))?;
        writeln!(socket, "{}", serde_json::to_string(request)?)?;
        serde_json::from_reader(BufReader::new(socket)).context("the guests' supervisor did not answer")
    }
}

impl Starting {
    /// Lets the guests outlive the caller, and returns their supervisor.
    pub(crate) fn keep(mut self) -> Result<Child> {
        let lifeline = self.supervisor.as_mut().and_then(|supervisor| supervisor.stdin.as_mut());
        lifeline.expect("stdin is piped").write_all(b"k")?;
        let supervisor = self.supervisor.take().expect("it was started");
        std::mem::forget(self);
        Ok(supervisor)
    }
}

impl Drop for Starting {
    fn drop(&mut self) {
        // The caller has an error of its own to report.
        let _ = self.cluster.down();
        let _ = self.supervisor.as_mut().map(Child::wait);
    }
}
