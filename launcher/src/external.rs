//! Subcommands that are programs of their own, in `libexec/secmpi`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, absolute};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};

use crate::install;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The command's own arguments, which its --help lists
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    args: Vec<OsString>,
}

/// Replaces this process by the named program, so it returns only on failure.
pub(crate) fn exec(name: &str, args: Args) -> Result<ExitCode> {
    let program = install::find(&format!("libexec/secmpi/{name}"))?;
    Err(Command::new(&program).args(args.args).exec()).with_context(|| format!("cannot run {}", program.display()))
}

/// The policy that `secmpi image measure` predicts.
pub(crate) fn measure_image(image: &Path, options: &[OsString]) -> Result<String> {
    let program = install::find("libexec/secmpi/secmpi-image")?;
    let output = Command::new(program).args(["measure", "--image"]).arg(absolute(image)?).args(options).output();
    let output = output.context("cannot run secmpi-image")?;
    let message = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}", message.trim().trim_start_matches("secmpi: "));
    eprint!("{message}");
    Ok(String::from_utf8(output.stdout)?)
}
