//! A host's side of `secmpi vm`: with `serve` it takes calls, and otherwise it is the supervisor that stays behind.

use std::process::ExitCode;

fn main() -> ExitCode {
    let serves = std::env::args_os().nth(1).is_some_and(|verb| verb == "serve");
    match if serves { secmpi_qemu::serve() } else { secmpi_qemu::supervise() } {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    }
}
