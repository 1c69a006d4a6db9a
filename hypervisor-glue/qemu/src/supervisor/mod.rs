//! The supervisor: a thread for each node, and the control socket. It runs in the cluster's state directory.

mod cable;
mod command_line;
mod machine;
mod node;
mod ports;
mod qmp;
mod tpm;
mod watchdog;

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;
use std::{fs, process, thread};

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use secmpi_glue::{Authority, Pcap, Switch};

use crate::control::Request;
use crate::files;
use crate::spec::{Network, Security, Spec, node_name};
use node::{Order, Supervised};
use ports::Ports;

/// Prints a line once it takes requests, and returns when it has been told to end the guests.
pub fn supervise() -> Result<()> {
    let spec = fs::read(files::SPEC).context("secmpi-qemu is started by `secmpi vm up`")?;
    let spec: Spec = serde_json::from_slice(&spec)?;
    rustix::process::setsid()?;
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    thread::spawn(end_unless_kept);

    prepare_directories(&spec)?;
    let capture = if let Network::Switch { capture } = &spec.network { capture.as_deref() } else { None };
    let switch = Switch::new(capture.map(Pcap::create).transpose()?);
    let ports = Ports::choose(&spec)?;
    let supervised = |(index, &agent)| Supervised::new(&spec, index, agent, &switch);
    let nodes: Vec<_> = spec.nodes.clone().zip(&ports.agents).map(supervised).collect();

    let control = UnixListener::bind(files::CONTROL).context("cannot make the control socket")?;
    println!("listening");
    let last = thread::scope(|scope| {
        for node in &nodes {
            scope.spawn(|| node.run());
        }
        let down = control.incoming().flatten().find(|client| serve(client, &nodes).unwrap_or(false));
        nodes.iter().for_each(|node| node.order(Order::Stop));
        down
    });
    last.map_or(Ok(()), |client| answer(&client, &nodes))
}

/// The caller writes a byte when the cluster is up. If it dies first, the guests die with this process.
fn end_unless_kept() {
    if io::stdin().read_exact(&mut [0]).is_err() {
        process::exit(1);
    }
}

fn prepare_directories(spec: &Spec) -> Result<()> {
    let authority = Authority::new()?;
    for name in spec.nodes.clone().map(node_name) {
        fs::create_dir(&name)?;
        if spec.security == Security::Tpm {
            tpm::manufacture(&name, &authority, spec.from_disk)
                .with_context(|| format!("cannot make the TPM of {name}"))?;
        }
    }
    Ok(fs::write(files::TPM_AUTHORITY, authority.certificate())?)
}

/// Returns true for a request to end, which is answered when that is done.
fn serve(client: &UnixStream, nodes: &[Supervised]) -> Result<bool> {
    client.set_read_timeout(Some(Duration::from_secs(30)))?;
    let mut line = String::new();
    BufReader::new(client).read_line(&mut line)?;
    match serde_json::from_str(&line)? {
        Request::Down => return Ok(true),
        Request::List => {}
        Request::Reset(names) => {
            nodes.iter().filter(|node| names.contains(&node.describe().name)).for_each(|node| node.order(Order::Start));
        }
    }
    answer(client, nodes).map(|()| false)
}

fn answer(mut client: &UnixStream, nodes: &[Supervised]) -> Result<()> {
    let nodes: Vec<_> = nodes.iter().map(Supervised::describe).collect();
    Ok(client.write_all(&serde_json::to_vec(&nodes)?)?)
}
