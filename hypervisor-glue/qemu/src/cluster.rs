//! The caller's side: starts a supervisor, and asks things of it.

use std::fs::{self, DirBuilder, File};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::control::{Node, Request, State};
use crate::files;
use crate::spec::Spec;

/// The guests whose state is in one directory. They need not be running.
pub struct Cluster {
    directory: PathBuf,
}

/// Guests that end when this is dropped, or when the caller dies, unless they are kept first.
pub struct Starting<'a> {
    cluster: &'a Cluster,
    supervisor: Option<Child>,
}

impl Cluster {
    pub fn at(directory: PathBuf) -> Self {
        Self { directory }
    }

    /// Whether guests were started here and not yet taken down, even if their supervisor has died.
    pub fn exists(&self) -> bool {
        self.directory.join(files::SPEC).exists()
    }

    pub fn is_running(&self) -> bool {
        self.connect().is_ok()
    }

    /// Makes the directory and begins to boot the guests, under the `secmpi-qemu` program at `helper`.
    pub fn start(&self, helper: &Path, spec: &Spec) -> Result<Starting<'_>> {
        let directory = &self.directory;
        DirBuilder::new()
            .mode(0o700)
            .create(directory)
            .with_context(|| format!("cannot create {}", directory.display()))?;
        fs::write(directory.join(files::SPEC), serde_json::to_vec(spec)?)?;
        let mut starting = Starting { cluster: self, supervisor: None };
        self.pin_boot_files(spec)?;
        let mut supervisor = Command::new(helper)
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

    /// A reset needs the same files, even after the image has been rebuilt or the firmware upgraded.
    fn pin_boot_files(&self, spec: &Spec) -> Result<()> {
        let own = |name| (spec.image.join(name), name);
        let sources = match &spec.disk_firmware {
            Some(firmware) => vec![own(files::DISK), (firmware.clone(), files::FIRMWARE)],
            None => [files::FIRMWARE, files::HASHES, files::KERNEL, files::INITRD, files::CMDLINE].map(own).into(),
        };
        for (source, name) in sources {
            fs::copy(&source, self.directory.join(name))
                .with_context(|| format!("cannot copy {}", source.display()))?;
        }
        Ok(())
    }

    /// The file with the certificate of the authority, made for this cluster alone, that certified its software TPMs.
    pub fn tpm_authority(&self) -> PathBuf {
        self.directory.join(files::TPM_AUTHORITY)
    }

    pub fn nodes(&self) -> Result<Vec<Node>> {
        self.ask(&Request::List)
    }

    /// Begins to return these nodes to their measured state, ending any job on them.
    pub fn reset(&self, names: &[String]) -> Result<()> {
        self.ask(&Request::Reset(names.to_vec())).map(drop)
    }

    /// Waits until the named nodes are ready, and shows `progress` each change. A failure carries the node's last output.
    pub fn wait(&self, names: &[String], mut progress: impl FnMut(&Node)) -> Result<()> {
        let mut before: Vec<Node> = Vec::new();
        loop {
            let mut nodes = self.nodes()?;
            nodes.retain(|node| names.contains(&node.name));
            for (index, node) in nodes.iter().enumerate() {
                if let State::Stopped { cause } = &node.state {
                    bail!("{} did not start: {cause}{}", node.name, self.last_output(&node.name));
                } else if before.get(index).is_none_or(|old| old.state != node.state) {
                    progress(node);
                }
            }
            if nodes.iter().all(|node| matches!(node.state, State::Ready { .. })) {
                return Ok(());
            }
            before = nodes;
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    fn last_output(&self, node: &str) -> String {
        let section = |(title, file): (&str, &str)| {
            let lines = files::tail(&self.directory.join(node).join(file));
            (!lines.is_empty()).then(|| format!("\n{title}:\n    {}", lines.join("\n    ")))
        };
        let logs = [("The console's last lines", files::CONSOLE_LOG), ("Messages of QEMU and swtpm", files::QEMU_LOG)];
        logs.into_iter().filter_map(section).collect()
    }

    /// Ends the guests, if any run, and removes their state.
    pub fn down(&self) -> Result<()> {
        if self.is_running() {
            self.ask(&Request::Down)?;
        }
        if self.exists() {
            fs::remove_dir_all(&self.directory)
                .with_context(|| format!("cannot remove {}", self.directory.display()))?;
        }
        Ok(())
    }

    fn connect(&self) -> std::io::Result<UnixStream> {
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

impl Starting<'_> {
    /// Lets the guests outlive the caller.
    pub fn keep(mut self) -> Result<()> {
        let lifeline = self.supervisor.as_mut().and_then(|supervisor| supervisor.stdin.as_mut());
        lifeline.expect("stdin is piped").write_all(b"k")?;
        std::mem::forget(self);
        Ok(())
    }
}

impl Drop for Starting<'_> {
    fn drop(&mut self) {
        // The caller has an error of its own to report.
        let _ = self.cluster.down();
        let _ = self.supervisor.as_mut().map(Child::wait);
    }
}
