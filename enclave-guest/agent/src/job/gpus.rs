//! Makes a node's NVIDIA GPUs ready for a job.
//!
//! After a boot, the first CUDA program runs NVIDIA's setuid helper, which loads the kernel modules and makes the
//! device files. A setuid program gains nothing in the sandbox, so the agent runs the helper beforehand.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use tokio::process::Command;

const HELPER: &str = "nvidia-modprobe";
/// NVIDIA installs the helper here, and a service's `PATH` may lack it.
const USUAL_DIRECTORY: &str = "/usr/bin";
/// Once the driver is loaded, this holds a directory for each GPU.
const DRIVERS_LIST: &str = "/proc/driver/nvidia/gpus";
/// For all runs of the helper together. Loading a module takes a few seconds.
const TIME_LIMIT: Duration = Duration::from_secs(60);

/// A device file that CUDA opens.
struct Device {
    path: PathBuf,
    /// With these arguments, the helper loads the device's module and makes the file.
    arguments: String,
}

impl Device {
    fn control() -> Self {
        Self { path: "/dev/nvidiactl".into(), arguments: "-c 255".into() }
    }

    fn unified_memory() -> Self {
        Self { path: "/dev/nvidia-uvm".into(), arguments: "-u -c 0".into() }
    }

    fn gpu(minor: u32) -> Self {
        Self { path: format!("/dev/nvidia{minor}").into(), arguments: format!("-c {minor}") }
    }

    /// A failure is only logged. The helper fails on every node without a GPU, and in containers whose devices work.
    async fn make(&self, helper: &Path) {
        let mut command = Command::new(helper);
        command.args(self.arguments.split(' ')).stdin(Stdio::null()).kill_on_drop(true);
        match command.output().await {
            Ok(output) if output.status.success() => {}
            Ok(output) => {
                let complaint = String::from_utf8_lossy(&output.stderr);
                tracing::info!(status = %output.status, %complaint, "{HELPER} {} failed", self.arguments);
            }
            Err(error) => tracing::info!(%error, "cannot run {}", helper.display()),
        }
    }
}

/// Returns a warning if the node has GPUs that the job will not find. The job goes on, since it may need none.
///
/// Call this before the sandbox is made. Loading the driver can add devices that the sandbox must hide.
pub(super) async fn prepare() -> Option<String> {
    let helper = find_helper()?;
    let Ok(devices) = tokio::time::timeout(TIME_LIMIT, make_devices(&helper)).await else {
        let seconds = TIME_LIMIT.as_secs();
        return Some(format!("{HELPER} did not end in {seconds} s, so the job may find no GPU; `dmesg` may say why"));
    };
    let missing = Vec::from_iter(devices.iter().filter(|device| !device.path.exists()));
    if missing.is_empty() {
        return None;
    }
    let paths = Vec::from_iter(missing.iter().map(|device| device.path.display().to_string())).join(", ");
    let commands = Vec::from_iter(missing.iter().map(|device| format!("{HELPER} {}", device.arguments))).join("; ");
    Some(format!("{HELPER} could not make {paths}, which CUDA needs: run `{commands}` on the node as root"))
}

fn find_helper() -> Option<PathBuf> {
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let directories = std::env::split_paths(&search_path).chain([USUAL_DIRECTORY.into()]);
    directories.map(|directory| directory.join(HELPER)).find(|path| path.is_absolute() && path.is_file())
}

/// Returns the devices that should now exist. A node without a GPU has none.
async fn make_devices(helper: &Path) -> Vec<Device> {
    // This loads the driver, which only then lists its GPUs.
    let control = Device::control();
    control.make(helper).await;
    let mut devices = list_gpus().await;
    if devices.is_empty() {
        return devices;
    }
    devices.push(Device::unified_memory());
    // The helper stops at its first failure, so each device gets a run of its own.
    for device in &devices {
        device.make(helper).await;
    }
    devices.push(control);
    devices
}

async fn list_gpus() -> Vec<Device> {
    let mut minors = Vec::new();
    for directory in std::fs::read_dir(DRIVERS_LIST).into_iter().flatten().flatten() {
        // The driver asks the GPU for some of this text, which may take a while.
        let information = tokio::fs::read_to_string(directory.path().join("information")).await;
        minors.extend(information.ok().as_deref().and_then(minor_number));
    }
    minors.sort_unstable();
    minors.into_iter().map(Device::gpu).collect()
}

fn minor_number(information: &str) -> Option<u32> {
    let value = information.lines().find_map(|line| line.strip_prefix("Device Minor:"))?;
    value.trim().parse().ok()
}
