//! Manual pages and shell completions, made from the command's own definition when secmpi is installed.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap_complete::{Generator, Shell};

const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions/secmpi"),
    (Shell::Fish, "fish/vendor_completions.d/secmpi.fish"),
    (Shell::Zsh, "zsh/vendor-completions/_secmpi"),
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The `share` directory to write into
    share: PathBuf,
}

pub(crate) fn write(Args { share }: Args, command: clap::Command) -> Result<ExitCode> {
    let write_all = || {
        let pages = share.join("man/man1");
        fs::create_dir_all(&pages)?;
        clap_mangen::generate_to(command.clone(), pages)?;
        let mut command = command.bin_name("secmpi");
        command.build();
        COMPLETIONS.into_iter().try_for_each(|(shell, relative)| {
            let path = share.join(relative);
            fs::create_dir_all(path.parent().unwrap_or(&share))?;
            shell.try_generate(&command, &mut File::create(path)?)
        })
    };
    write_all().with_context(|| format!("cannot write into {}", share.display()))?;
    Ok(ExitCode::SUCCESS)
}
