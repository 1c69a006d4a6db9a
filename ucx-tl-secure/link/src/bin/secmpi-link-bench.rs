//! Measures what idle connections cost one link, over loopback, and prints one JSON object for `secmpi bench`.
//!
//! Two pairs of links play ping-pong in turns; one link of the second pair also holds the idle connections. Their
//! other ends live in a child process, so that this one's memory is that of one rank.

use secmpi_link::tcp::{SocketOptions, Tcp};
use secmpi_link::wire::handshake::{Credentials, Interface};
use secmpi_link::wire::{Assurance, InterfaceId, JobId, Member, Roster, SigningKey, Suite};
use secmpi_link::{Failure, Handler, Link, NoMemory, PeerId, Settings};
use std::error::Error;
use std::io::Read;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

const IDLE: usize = 1000;
const TURNS: usize = 41;
const TRIPS: u32 = 200;
const PATIENCE: Duration = Duration::from_secs(120);

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Counts messages.
struct Heard(usize);

impl Handler<()> for Heard {
    fn message(&mut self, _: u8, _: &mut [u8]) {
        self.0 += 1;
    }

    fn completed(&mut self, (): (), _: bool) {}

    fn writable(&mut self, _: PeerId) {}

    fn failed(&mut self, _: PeerId, failure: &Failure) {
        panic!("{failure}");
    }

    fn exhausted(&mut self, error: &std::io::Error) {
        panic!("{error}; raise `ulimit -n` to 4096");
    }
}

struct End {
    link: Link<Tcp, NoMemory, ()>,
    interface: Interface,
    port: u16,
}

impl End {
    fn new(credentials: &Arc<Credentials>) -> Result<Self> {
        let (tcp, interface) = (Tcp::listen(0..=0, SocketOptions::default())?, credentials.new_interface(None));
        Ok(Self {
            port: tcp.port(),
            link: Link::new(tcp, NoMemory, credentials.clone(), interface, Settings::default()),
            interface,
        })
    }

    fn peer(&self, interface: Interface, port: u16) -> PeerId {
        self.link.peer(interface, vec![([127, 0, 0, 1], port).into()])
    }

    /// Sends eight bytes, polling this link and `other` until the connection is up.
    fn send(&self, peer: PeerId, other: Option<&Self>) {
        while self.link.message(peer, 0, &[0; 8], &[]).is_err() {
            std::thread::yield_now();
            for end in [Some(self), other].into_iter().flatten() {
                end.link.progress(&mut Heard(0));
            }
        }
    }

    fn receive(&self, count: usize) -> Result<()> {
        let (mut heard, started) = (Heard(0), Instant::now());
        while heard.0 < count {
            if self.link.progress(&mut heard) == 0 && count > 1 {
                std::thread::sleep(Duration::from_micros(100));
            }
            if started.elapsed() > PATIENCE {
                return Err(format!("only {} of {count} messages arrived", heard.0).into());
            }
        }
        Ok(())
    }
}

/// A job of one node whose key is no secret: nothing but zeros crosses it.
fn credentials() -> Result<Arc<Credentials>> {
    let key = SigningKey::from_seed(&[0; 32])?;
    let node = Member { name: "bench".into(), key: key.public(), level: Assurance::Unattested };
    let roster = Roster { job: JobId([0; 16]), owner: key.public(), nodes: vec![node] };
    Ok(Arc::new(Credentials::new(key, roster, Suite::default())?))
}

/// The time of one way, in nanoseconds.
fn latency([a, b]: &[End; 2]) -> Result<f64> {
    let (to_b, to_a, started) = (a.peer(b.interface, b.port), b.peer(a.interface, a.port), Instant::now());
    for _ in 0..TRIPS {
        a.send(to_b, Some(b));
        b.receive(1)?;
        b.send(to_a, Some(a));
        a.receive(1)?;
    }
    Ok(started.elapsed().as_nanos() as f64 / f64::from(2 * TRIPS))
}

fn resident_bytes() -> Result<usize> {
    let status = std::fs::read_to_string("/proc/self/smaps_rollup")?;
    let line =
        status.lines().find_map(|line| line.strip_prefix("Anonymous:")).ok_or("the kernel does not report memory")?;
    Ok(line.trim_end_matches("kB").trim().parse::<usize>()? * 1024)
}

fn measure(credentials: &Arc<Credentials>) -> Result<()> {
    let [alone, crowded] =
        [[End::new(credentials)?, End::new(credentials)?], [End::new(credentials)?, End::new(credentials)?]];
    latency(&alone).and(latency(&crowded))?;
    let (hub, before) = (&crowded[0], resident_bytes()?);
    let arguments = [hub.interface.id.to_string(), hub.port.to_string()];
    let mut callers = Command::new(std::env::current_exe()?).args(arguments).stdin(Stdio::piped()).spawn()?;
    hub.receive(IDLE)?;
    let bytes = resident_bytes()?.saturating_sub(before) / IDLE;

    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..TURNS {
        times[0].push(latency(&alone)?);
        times[1].push(latency(&crowded)?);
    }
    let [alone, crowded] = times.map(|mut times| *times.select_nth_unstable_by(TURNS / 2, f64::total_cmp).1);
    println!(
        r#"{{"idle_connections":{IDLE},"bytes_per_idle_connection":{bytes},"latency_ns_alone":{alone:.0},"latency_ns_with_idle":{crowded:.0}}}"#
    );
    callers.wait()?;
    Ok(())
}

/// Connects to the parent `IDLE` times, and keeps quiet until it closes our input.
fn call(credentials: &Arc<Credentials>, id: InterfaceId, port: u16) -> Result<()> {
    let mut ends = Vec::new();
    for _ in 0..IDLE {
        let end = End::new(credentials)?;
        end.send(end.peer(Interface { id, ..end.interface }, port), None);
        ends.push(end);
    }
    std::io::stdin().read_to_end(&mut Vec::new())?;
    Ok(())
}

fn main() -> Result<()> {
    secmpi_link::tcp::raise_file_limit();
    match &std::env::args().collect::<Vec<_>>()[1..] {
        [] => measure(&credentials()?),
        [id, port] => call(&credentials()?, id.parse()?, port.parse()?),
        _ => Err("secmpi-link-bench takes no arguments; `secmpi bench` runs it".into()),
    }
}
