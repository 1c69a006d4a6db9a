//! `secmpi-qemu serve`: what `secmpi vm` asks of a host, over the standard streams of a login or a child.
//!
//! It does what must be done on the host before there is a supervisor, and after it, and passes the rest on to that.
//! After [`GREETING`], each call is a line of JSON with the cluster's state directory, and so is each `Result`.

use std::io::{self, BufRead, Read, Write};
use std::path::PathBuf;
use std::process::Child;
use std::thread;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::offer::Enquiry;
use crate::spec::Spec;
use crate::state_directory::{NewGuests, StateDirectory};

/// The line with which this program answers a login. It names the version of these calls.
pub const GREETING: &str = "secmpi-qemu serves calls of version 2";
/// How the greeting of every version begins.
pub const GREETING_START: &str = "secmpi-qemu serves ";
/// The most bytes of a call. A longer one is cut off, and then fails as JSON.
const MAX_CALL: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
pub enum Call {
    /// Gives an [`Offer`](crate::Offer).
    Enquire(Enquiry),
    /// [`Spec::boot_files`] follow, with these sizes. Gives the certificate of the authority, made for this cluster
    /// alone, that certified the host's software TPMs. The guests end with the login, unless they are kept.
    Start { spec: Spec, sizes: Vec<u64> },
    /// As [`Self::Start`], but the boot files are in this directory of the host.
    StartFrom { spec: Spec, image: PathBuf },
    /// The last call, for guests that are ready. This process ends them all when one has stopped, or when its input
    /// closes, and then exits.
    EndWithGuests,
    /// With `stay`, this process lasts as long as the guests: Slurm ends a step's other processes with its first.
    Keep { stay: bool },
    /// Gives the status of each node, or nothing if their supervisor does not run.
    List,
    /// Begins to return these nodes to their measured state.
    Reset(Vec<String>),
    /// Gives the last lines of a node's logs, as text.
    LastOutput(String),
    /// Ends the guests, if any run, and removes their state.
    Down,
}

#[derive(Default)]
struct CallServer {
    /// Guests that this login has started, and not yet kept.
    new_guests: Option<NewGuests>,
    /// A supervisor whose end this process must wait for.
    awaited: Option<Child>,
    /// Guests whose end this process must wait for, instead of taking further calls.
    watched: Option<NewGuests>,
}

pub fn serve() -> Result<()> {
    let mut input = io::stdin().lock();
    let mut output = io::stdout();
    let mut server = CallServer::default();
    // A login script may have left its last line open.
    writeln!(output, "\n{GREETING}")?;
    loop {
        let mut line = String::new();
        if input.by_ref().take(MAX_CALL).read_line(&mut line)? == 0 {
            break;
        }
        // Until the greeting arrives, the owner sends empty lines for login scripts that ask questions.
        if line.trim().is_empty() {
            continue;
        }
        let (path, call): (PathBuf, Call) = serde_json::from_str(&line)?;
        let answer = server.answer(&StateDirectory::at(path), call, &mut input);
        let answer = answer.map_err(|error| format!("{error:#}"));
        writeln!(output, "{}", serde_json::to_string(&answer)?)?;
        if let Some(mut guests) = server.watched.take() {
            drop(input);
            let reading_to_the_end = thread::spawn(|| io::copy(&mut io::stdin(), &mut io::sink()));
            return guests.await_stop(|| reading_to_the_end.is_finished());
        }
    }
    if let Some(supervisor) = &mut server.awaited {
        supervisor.wait()?;
    }
    Ok(())
}

impl CallServer {
    fn answer(&mut self, directory: &StateDirectory, call: Call, input: &mut impl Read) -> Result<Value> {
        match call {
            Call::Enquire(enquiry) => Ok(serde_json::to_value(enquiry.answer())?),
            Call::Start { spec, sizes } => {
                let mut files = input.take(sizes.iter().sum());
                let started = directory.start(&spec, &sizes, &mut files);
                // After a failure, the rest of the files must not be taken for calls.
                io::copy(&mut files, &mut io::sink())?;
                let guests = self.new_guests.insert(started?);
                Ok(json!(guests.tpm_authority()?))
            }
            Call::StartFrom { spec, image } => {
                let guests = self.new_guests.insert(directory.start_from(&spec, &image)?);
                Ok(json!(guests.tpm_authority()?))
            }
            Call::EndWithGuests => {
                directory.remove_boot_files()?;
                self.watched = Some(self.new_guests.take().context("no guests were started")?);
                Ok(Value::Null)
            }
            Call::Keep { stay } => {
                let guests = self.new_guests.take().context("no guests were started")?;
                let supervisor = guests.keep()?;
                self.awaited = stay.then_some(supervisor);
                Ok(Value::Null)
            }
            Call::List => Ok(json!(directory.nodes()?)),
            Call::Reset(names) => directory.reset(names).map(|()| Value::Null),
            Call::LastOutput(node) => Ok(json!(directory.last_output(&node))),
            Call::Down => {
                self.new_guests = None;
                directory.down().map(|()| Value::Null)
            }
        }
    }
}
