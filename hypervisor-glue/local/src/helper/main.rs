//! The helper program behind the `secmpi-local` library. Its arguments are private to that library.

mod capture;
mod enter;
mod hub;
mod namespaces;
mod network;
mod node;
#[path = "../plan.rs"]
mod plan;

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use plan::Report;

fn main() -> ExitCode {
    let args: Vec<OsString> = std::env::args_os().skip(1).collect();
    let word = |index: usize| args.get(index).and_then(|arg| arg.to_str());
    match (word(0), word(1).and_then(|number| number.parse::<u32>().ok()), word(2)) {
        (Some("hub"), Some(nodes), Some(tpm)) if nodes as usize <= plan::MAX_NODES => {
            let outcome = hub::run(nodes as usize, tpm == "tpm", args.get(3).map(Path::new));
            report(&outcome.map_or_else(|error| Report::Failed(format!("{error:#}")), Report::Stopped));
            ExitCode::SUCCESS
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

fn report(report: &Report) {
    if let Ok(line) = serde_json::to_string(report) {
        // A caller that was killed reads nothing, and its closed pipe stops the nodes anyway.
        let _ = writeln!(std::io::stdout(), "{line}");
    }
}
