//! Subcommands that are programs of their own, in `libexec/secmpi`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};

use crate::install;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    args: Vec<OsString>,
}

/// Replaces this process by the named program, so it returns only on failure.
pub(crate) fn exec(name: &str, args: Args) -> Result<ExitCode> {
    let program = install::find(&format!("libexec/secmpi/{name}"))?;
    Err(Command::new(&program).args(args.args).exec()).with_context(|| format!("cannot run {}", program.display()))
}
