//! The directory that holds the state of one host's guests, and in which their supervisor runs.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use secmpi_glue::supervisor::{NodeStatus, StartedSupervisor, SupervisorClient, SupervisorError};

use crate::files;
use crate::spec::{AGENT_ENDED, Spec};

/// How often the supervisor is asked whether a guest of one job has stopped.
const STOP_POLL: Duration = Duration::from_millis(200);

/// The guests need not be running.
#[derive(Clone)]
pub(crate) struct StateDirectory {
    path: PathBuf,
}

/// Guests that end, and whose state is removed, when this is dropped, unless they are kept first.
pub(crate) struct NewGuests {
    // The fields are dropped in this order, so the guests have ended before their files go.
    supervisor: StartedSupervisor,
    removal: Removal,
}

/// Removes a state directory when it is dropped.
struct Removal(Option<StateDirectory>);

impl StateDirectory {
    pub(crate) fn at(path: PathBuf) -> Self {
        Self { path }
    }

    /// Makes the directory and begins to boot the guests. `boot_files` holds those of `spec`, one after another.
    pub(crate) fn start(&self, spec: &Spec, sizes: &[u64], boot_files: &mut impl Read) -> Result<NewGuests> {
        let created = DirBuilder::new().mode(0o700).create(&self.path);
        created.with_context(|| format!("cannot create {}", self.path.display()))?;
        let removal = Removal(Some(self.clone()));
        fs::write(self.path.join(files::SPEC), serde_json::to_vec(spec)?)?;
        // A reset needs the same files, even after the image has been rebuilt or the firmware upgraded.
        for (name, &size) in spec.boot_files().iter().zip(sizes) {
            self.store(name, size, boot_files)?;
        }

        let log = self.path.join(files::SUPERVISOR_LOG);
        let mut command = Command::new(std::env::current_exe()?);
        command.current_dir(&self.path).stderr(File::create(&log)?);
        match StartedSupervisor::spawn(command) {
            Ok((supervisor, _nodes)) => Ok(NewGuests { supervisor, removal }),
            Err(error @ SupervisorError::Vanished) => Err(anyhow!("{error}\n{}", files::tail(&log).join("\n"))),
            Err(error) => Err(error.into()),
        }
    }

    /// The same, with the boot files from a directory of this host.
    pub(crate) fn start_from(&self, spec: &Spec, image: &Path) -> Result<NewGuests> {
        let mut sizes = Vec::new();
        let mut boot_files: Box<dyn Read> = Box::new(io::empty());
        for name in spec.boot_files() {
            let path = image.join(name);
            let file = File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
            sizes.push(file.metadata()?.len());
            boot_files = Box::new(boot_files.chain(file));
        }
        self.start(spec, &sizes, &mut boot_files)
    }

    /// For guests that run and will never boot again. A scheduler's `SIGKILL` then leaves only a few small files.
    pub(crate) fn remove_boot_files(&self) -> Result<()> {
        let spec: Spec = serde_json::from_slice(&fs::read(self.path.join(files::SPEC))?)?;
        for name in spec.boot_files() {
            fs::remove_file(self.path.join(name)).with_context(|| format!("cannot remove {name}"))?;
        }
        Ok(())
    }

    fn store(&self, name: &str, size: u64, source: &mut impl Read) -> Result<()> {
        let path = self.path.join(name);
        let copied = File::create(&path).and_then(|mut file| io::copy(&mut source.take(size), &mut file));
        let copied = copied.with_context(|| format!("cannot write {}", path.display()))?;
        ensure!(copied == size, "{name} was cut short on its way to this host");
        Ok(())
    }

    /// Gives `None` if the supervisor does not run.
    pub(crate) fn nodes(&self) -> Result<Option<Vec<NodeStatus>>> {
        let Some(mut supervisor) = SupervisorClient::connect_if_running(&self.path)? else { return Ok(None) };
        Ok(Some(supervisor.nodes()?))
    }

    pub(crate) fn reset(&self, names: Vec<String>) -> Result<()> {
        SupervisorClient::connect(&self.path)?.reset(names)?;
        Ok(())
    }

    pub(crate) fn last_output(&self, node: &str) -> String {
        let logs =
            [("The console's last lines", files::CONSOLE_LOG), ("Messages of QEMU and its helpers", files::QEMU_LOG)];
        let mut text = String::new();
        for (title, file) in logs {
            let lines = files::tail(&self.path.join(node).join(file));
            if !lines.is_empty() {
                text += &format!("\n{title}:\n    {}", lines.join("\n    "));
            }
        }
        text
    }

    /// Ends the guests, if any run, and removes their state.
    pub(crate) fn down(&self) -> Result<()> {
        if let Some(mut supervisor) = SupervisorClient::connect_if_running(&self.path)? {
            supervisor.down()?;
        }
        // A directory without this file is not ours to remove.
        let holds_guests = self.path.join(files::SPEC).exists();
        if holds_guests {
            self.remove()?;
        }
        Ok(())
    }

    fn remove(&self) -> Result<()> {
        fs::remove_dir_all(&self.path).with_context(|| format!("cannot remove {}", self.path.display()))
    }
}

impl NewGuests {
    pub(crate) fn tpm_authority(&mut self) -> Result<Vec<u8>> {
        self.supervisor.client().tpm_authority()?.context("the guests' TPMs have no authority")
    }

    /// Returns once a guest has stopped, or `is_given_up`. Any other cause than the end of its agent is an error.
    pub(crate) fn await_stop(&mut self, is_given_up: impl Fn() -> bool) -> Result<()> {
        while !is_given_up() {
            for node in self.supervisor.client().nodes()? {
                if let Some(cause) = node.state.stop_cause() {
                    ensure!(cause == AGENT_ENDED, "the VM {} has stopped: {cause}", node.name);
                    return Ok(());
                }
            }
            sleep(STOP_POLL);
        }
        Ok(())
    }

    /// Lets the guests outlive the caller, and returns their supervisor's process.
    pub(crate) fn keep(mut self) -> Result<Child> {
        let process = self.supervisor.keep()?;
        self.removal.0 = None;
        Ok(process)
    }
}

impl Drop for Removal {
    fn drop(&mut self) {
        if let Some(directory) = &self.0
            && let Err(error) = directory.remove()
        {
            eprintln!("{error:#}");
        }
    }
}
