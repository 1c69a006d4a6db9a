//! `secmpi attest collect`.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use secmpi_attest::fetch_report;

use super::visit::{Visited, visit};
use crate::console::counted;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Write each node's report into this directory, with the certificates that its host supplies
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    #[command(flatten)]
    nodes: Visited,
}

pub(super) fn run(Args { out, nodes }: &Args) -> Result<String> {
    let routes = nodes.routes()?;
    let cannot_write = || format!("cannot write into {}", out.display());
    fs::create_dir_all(out).with_context(cannot_write)?;
    for (name, route) in &routes {
        let (report, certificates) = visit(name, route, |_, ask| fetch_report(ask))?;
        let path = |ending: &str| out.join(format!("{}.{ending}", name.replace('%', "%25").replace('/', "%2F")));
        fs::write(path("report"), report).with_context(cannot_write)?;
        if !certificates.is_empty() {
            fs::write(path("pem"), certificates).with_context(cannot_write)?;
        }
    }
    let next =
        "on a machine that can reach the vendor's key service, pass the files to `secmpi attest bundle --report`";
    Ok(format!("saved {} in {}; {next}", counted(routes.len(), "report"), out.display()))
}
