//! The guest's first process: it locks the system down, starts the agent, and watches it.

mod agent;
mod entropy;
mod host;
#[path = "../layout.rs"]
mod layout;
mod lease;
mod network;
mod owners;
mod system;

use std::convert::Infallible;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use rustix::system::{RebootCommand, reboot};

use agent::Agent;
use host::Host;

fn main() -> ExitCode {
    if std::process::id() != 1 {
        eprintln!("secmpi-init is the first process of the guest image, and does nothing elsewhere");
        return ExitCode::FAILURE;
    }
    let Err(error) = boot();
    say(&format!("cannot start: {error:#}"));
    let _ = rustix::termios::tcdrain(std::io::stdout());
    let _ = reboot(RebootCommand::PowerOff);
    ExitCode::FAILURE
}

/// Writes to the console, which the host reads. Nothing of a job may pass through here.
fn say(text: &str) {
    use std::io::Write;
    let _ = writeln!(std::io::stdout(), "secmpi-init: {text}");
}

fn boot() -> Result<Infallible> {
    ensure!(
        Path::new(layout::END_MARK).exists(),
        "the image does not fit in half of the memory: give the guest more memory"
    );
    system::mount_all()?;
    system::choose_clock()?;
    system::link_tools()?;
    system::load_modules(layout::MODULES_ALWAYS)?;
    system::offer_devices()?;
    let mut host = Host::find()?;
    // The kernel makes this device whenever the processor says that SEV-SNP is on, with or without a working driver.
    let snp = Path::new("/sys/devices/platform/sev-guest").exists();
    if snp {
        system::load_modules(layout::MODULES_SNP)?;
    }
    let direct = std::fs::read_to_string("/proc/cmdline")?.split_whitespace().any(|word| word == layout::DIRECT_BOOT);
    if !direct && host.name.is_none() {
        system::load_modules(layout::MODULES_CLOUD)?;
    }
    system::mount_configfs()?;
    system::lock_down()?;
    let lease = network::start(&host, direct)?;
    let owners = owners::find(&host, snp)?;

    // No key exists yet, so unless SEV-SNP prevents it the host may save the guest here, and resume it many times.
    if host.checkpoint()? {
        // The clock stood still in the copy. It decides nothing, so failure is harmless.
        let _ = system::run("hwclock", &["--hctosys", "--utc"]);
    }
    entropy::refresh()?;
    system::silence_kernel()?;
    let agent = Agent::start(&owners, &host.tcp_ports)?;
    if let Some(lease) = lease {
        lease.keep()?;
    }
    say("ready");
    host.report("ready");

    let cause = agent.watch(|| host.report("alive"));
    say(&format!("stopping: {cause}"));
    host.report(cause);
    host.flush();
    // A restart is the way back to the measured state.
    reboot(RebootCommand::Restart)?;
    anyhow::bail!("the restart did not happen")
}
