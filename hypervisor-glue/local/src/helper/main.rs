//! The helper program behind the `secmpi-local` library. Its arguments are private to that library.

mod capture;
mod enter;
mod hub;
mod names;
mod namespaces;
mod network;
mod node;
#[path = "../plan.rs"]
mod plan;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use secmpi_glue::supervisor::{Listen, serve};

use hub::Hub;

fn main() -> ExitCode {
    let args: Vec<OsString> = std::env::args_os().skip(1).collect();
    let word = |index: usize| args.get(index).and_then(|arg| arg.to_str());
    match (word(0), word(1).and_then(|number| number.parse::<u32>().ok()), word(2)) {
        (Some("hub"), Some(nodes), Some(tpm)) if nodes as usize <= plan::MAX_NODES => {
            let capture = args.get(3).map(Path::new);
            serve(Listen::StarterOnly, || Hub::start(nodes as usize, tpm == "tpm", capture))
        }
        (Some("enter"), Some(pid), Some(rights)) if args.len() > 3 => {
            enter::run(pid, rights == "admin", &args[3], &args[4..]).unwrap_or_else(|error| {
                eprintln!("secmpi: {error:#}");
                ExitCode::from(127)
            })
        }
        _ => {
            eprintln!("secmpi-local is a part of secmpi; use `secmpi run --local N`");
            ExitCode::from(2)
        }
    }
}
