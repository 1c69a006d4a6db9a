//! `secmpi image`: builds the enclave guest and predicts its measurements.

mod build;
mod hash;
mod layout;
mod manifest;
mod measure;
mod pe;

use std::process::ExitCode;

use clap::Parser;

/// Build and measure guest images.
#[derive(Parser)]
#[command(name = "secmpi image", bin_name = "secmpi image", version)]
enum Command {
    /// Build a reproducible guest from this machine's Debian sources
    Build(build::Args),
    /// Predict an image's measurements, and write the policy that admits it
    Measure(measure::Args),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Build(args) => build::run(&args),
        Command::Measure(args) => measure::run(&args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("secmpi: {error:#}");
            ExitCode::FAILURE
        }
    }
}
