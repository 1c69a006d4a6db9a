//! `secmpi image`: builds the enclave guest and predicts its measurements.

mod build;
mod hash;
mod layout;
mod manifest;
mod measure;
mod pe;

use std::process::ExitCode;

use clap::Parser;

/// Build an image for enclave VMs, or compute its measurements.
#[derive(Parser)]
#[command(name = "secmpi image", bin_name = "secmpi image", version)]
enum Command {
    /// Build a reproducible guest image from the Debian packages that this machine's apt can reach
    Build(build::Args),
    /// Compute the hashes (measurements) that a guest reports when it boots an image, and write a policy that admits
    /// such guests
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

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn every_command_option_and_value_has_a_description() {
        assert_eq!(secmpi_tests::undescribed(&super::Command::command()), [""; 0]);
    }
}
