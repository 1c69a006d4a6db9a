//! The process that stays behind after `secmpi vm up`, in the cluster's state directory.

use std::process::ExitCode;

fn main() -> ExitCode {
    match secmpi_qemu::supervise() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    }
}
