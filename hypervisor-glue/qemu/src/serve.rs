//! `secmpi-qemu serve`: what `secmpi vm` asks of a host, over the standard streams of a login or a child.
//!
//! After [`GREETING`], each call is a line of JSON with the cluster's state directory, and so is each `Result`.

use std::io::{self, BufRead, Read, Write};
use std::path::PathBuf;
use std::process::Child;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::cluster::{Cluster, Starting};
use crate::offer::Enquiry;
use crate::spec::Spec;

/// It names the version of these calls.
pub const GREETING: &str = "secmpi-qemu serves calls of version 1\n";

#[derive(Serialize, Deserialize)]
pub enum Call {
    /// Gives an [`Offer`](crate::Offer).
    Enquire(Enquiry),
    /// [`Spec::boot_files`] follow, with these sizes. Gives the certificate of the authority, made for this cluster
    /// alone, that certified the host's software TPMs. The guests end with the login, unless they are kept.
    Start { spec: Spec, sizes: Vec<u64> },
    /// With `stay`, this process lasts as long as the guests: Slurm ends a step's other processes with its first.
    Keep { stay: bool },
    /// Gives the [`Node`](crate::Node)s, or nothing if their supervisor does not run.
    List,
    /// Begins to return these nodes to their measured state.
    Reset(Vec<String>),
    /// Gives the last lines of a node's logs, as text.
    LastOutput(String),
    /// Ends the guests, if any run, and removes their state.
    Down,
}

#[derive(Default)]
struct Server {
    starting: Option<Starting>,
    awaited: Option<Child>,
}

pub fn serve() -> Result<()> {
    let (mut input, mut output, mut server) = (io::stdin().lock(), io::stdout(), Server::default());
    output.write_all(GREETING.as_bytes())?;
    let mut line = String::new();
    while input.read_line(&mut line)? > 0 {
        let (directory, call): (PathBuf, Call) = serde_json::from_str(&line.split_off(0))?;
        let answer = server.answer(Cluster::at(directory), call, &mut input).map_err(|error| format!("{error:#}"));
        writeln!(output, "{}", serde_json::to_string(&answer)?)?;
    }
    server.awaited.as_mut().map(Child::wait).transpose()?;
    Ok(())
}

impl Server {
    fn answer(&mut self, cluster: Cluster, call: Call, input: &mut impl Read) -> Result<Value> {
        match call {
            Call::Enquire(enquiry) => return Ok(serde_json::to_value(enquiry.answer())?),
            Call::List => return Ok(json!(cluster.is_running().then(|| cluster.nodes()).transpose()?)),
            Call::LastOutput(node) => return Ok(json!(cluster.last_output(&node))),
            Call::Start { spec, sizes } => {
                let mut files = input.take(sizes.iter().sum());
                let started = cluster.start(&spec, &sizes, &mut files);
                io::copy(&mut files, &mut io::sink())?;
                self.starting = Some(started?);
                return Ok(json!(cluster.tpm_authority()?));
            }
            Call::Keep { stay } => {
                let supervisor = self.starting.take().context("no guests were started")?.keep()?;
                self.awaited = stay.then_some(supervisor);
            }
            Call::Reset(names) => cluster.reset(names)?,
            Call::Down => {
                self.starting = None;
                cluster.down()?;
            }
        }
        Ok(Value::Null)
    }
}
