//! A host's side of `secmpi vm`: with `serve` it takes calls, and otherwise it is the supervisor that stays behind.

use std::process::ExitCode;

fn main() -> ExitCode {
    let takes_calls = std::env::args_os().nth(1).is_some_and(|verb| verb == "serve");
    if !takes_calls {
        return secmpi_qemu::supervise();
    }
    match secmpi_qemu::serve() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    }
}
