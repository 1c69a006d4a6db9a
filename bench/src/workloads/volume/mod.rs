//! A volume as the second node sees it, beside sshfs through each VPN.

mod foam;
mod memory;
mod repeats;
pub(crate) mod worker;

use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::{Group, Sample, Workload, WorkloadKind};
use crate::install;
use crate::job::Testbed;
use crate::links::{Link, TUNNEL_ADDRESSES};
use crate::options::Options;
use crate::shell::{self, Session};

// The beginnings of measures' names, which go on with their sizes.
pub(crate) const WRITE: &str = "sequential write";
pub(crate) const READ: &str = "sequential read";
pub(crate) const MEMORY: [&str; 2] = ["first node's memory", "second node's memory"];
pub(crate) const FILES: [&str; 2] = ["few files", "many files"];

const MIB: f64 = (1 << 20) as f64;
const SFTP_SERVERS: [&str; 2] = ["/usr/lib/openssh/sftp-server", "/usr/libexec/openssh/sftp-server"];

pub(super) struct Volume {
    kind: WorkloadKind,
    scale: f64,
    /// The data goes below it, and so onto a disk of the user's choice.
    output: String,
    /// This program, as the worker.
    program: String,
    secmpi: String,
}

/// What a turn works in. It is removed with its session.
struct Turn<'a> {
    volume: &'a Volume,
    testbed: &'a Testbed,
    link: &'a Link,
    directory: String,
    /// The life of a job that does nothing in the volume.
    idle_seconds: f64,
    _session: Session,
}

impl Volume {
    pub(super) fn of(kind: WorkloadKind, options: &Options) -> Result<Box<dyn Workload>> {
        ensure!(options.host.is_none(), "{} runs between local nodes: drop --host", kind.name());
        let (output, program) = (install::absolute(&options.output)?, install::absolute(&std::env::current_exe()?)?);
        Ok(Box::new(Self {
            kind,
            scale: options.volume_scale(),
            output,
            program,
            secmpi: install::find("bin/secmpi")?,
        }))
    }

    fn scaled(&self, full: u64) -> u64 {
        (full as f64 * self.scale).ceil() as u64
    }

    fn worker(&self, action: &str) -> Vec<String> {
        vec![self.program.clone(), format!("--worker={action}")]
    }
}

impl Workload for Volume {
    fn name(&self) -> String {
        self.kind.name()
    }

    fn runs_on(&self, link: &Link) -> bool {
        link.is_judged || link.is_tunnel() && self.kind == WorkloadKind::Volume
    }

    fn run(&self, testbed: &Testbed, link: &Link) -> Result<Vec<Sample>> {
        let sample =
            |name: &str, size: String, unit, value| Sample::new(Group::Volumes, format!("{name} {size}"), unit, value);
        let turn = || Turn::start(self, testbed, link);
        Ok(match self.kind {
            WorkloadKind::VolumeFiles => {
                let rate = |(name, count): (&str, u64)| {
                    let seconds: f64 = turn()?.write_and_read(count, 1024)?.iter().sum();
                    Ok(sample(name, format!("({count})"), "files/s", count as f64 / seconds))
                };
                let few = self.scaled(10_000);
                let mut samples: Vec<_> = FILES.into_iter().zip([few, 10 * few]).map(rate).collect::<Result<_>>()?;
                samples.extend(turn()?.repeats()?);
                if foam::is_installed() {
                    samples.push(turn()?.reconstruction()?);
                }
                samples
            }
            WorkloadKind::VolumeMemory => {
                let mib = self.scaled(8192);
                let peaks = turn()?.peaks(|turn| turn.write_and_read(1, mib << 20).map(drop))?;
                let peak = |(name, bytes)| sample(name, format!("for {mib} MiB"), "MB", bytes as f64 / 1e6);
                let mut samples: Vec<_> = MEMORY.into_iter().zip(peaks).map(peak).collect();
                samples.extend(turn()?.walk()?);
                samples.extend(turn()?.sparse_files()?);
                samples
            }
            _ => {
                let mib = self.scaled(1024);
                let rate =
                    |(name, seconds)| sample(name, format!("{mib} MiB"), "MB/s", (mib << 20) as f64 / 1e6 / seconds);
                let seconds = turn()?.write_and_read(1, mib << 20)?;
                let mut samples: Vec<_> = [WRITE, READ].into_iter().zip(seconds).map(rate).collect();
                if link.is_secmpi() {
                    samples.push(turn()?.scattered_updates()?);
                }
                samples
            }
        })
    }
}

fn number(printed: &str) -> Result<f64> {
    printed.trim().parse().with_context(|| format!("the worker printed {printed:?}"))
}

impl<'a> Turn<'a> {
    fn start(volume: &'a Volume, testbed: &'a Testbed, link: &'a Link) -> Result<Self> {
        let hold = r#"trap '' INT HUP; made=$(mktemp -d "$1/data.XXXXXX") || exit
                      echo "ready $made"; cat >/dev/null; rm -rf "$made""#;
        let mut command = std::process::Command::new("sh");
        command.args(["-c", hold, "sh", &volume.output]);
        let mut session = Session::spawn(command)?;
        let mut turn =
            Self { volume, testbed, link, directory: session.ready()?, idle_seconds: 0.0, _session: session };
        if link.is_secmpi() {
            turn.as_owner([&volume.secmpi, "volume", "create", "store"].map(String::from).into())?;
            let start = Instant::now();
            turn.in_job(&["true".into()])?;
            turn.idle_seconds = start.elapsed().as_secs_f64();
        }
        Ok(turn)
    }

    /// The seconds of each. The reader has a new job or mount, so its node has cached nothing.
    fn write_and_read(&self, files: u64, size: u64) -> Result<[f64; 2]> {
        Ok([self.seconds("write", files, size)?, self.seconds("read", files, size)?])
    }

    fn seconds(&self, action: &str, files: u64, size: u64) -> Result<f64> {
        let nodes = &self.testbed.nodes;
        let worker = self.volume.worker(&format!("{action},{files},{size}"));
        let device = &self.link.devices(nodes)[0];
        let (before, start) = (nodes.traffic(device)?, Instant::now());
        let printed = if self.link.is_secmpi() { self.in_job(&worker) } else { self.in_sshfs(&worker) }?;
        let (whole, counted) = (start.elapsed().as_secs_f64(), nodes.traffic(device)?.saturating_sub(before));
        ensure!(counted >= files * size, "the files have {} bytes, and the link carried {counted}", files * size);
        let seconds = number(&printed)?;
        // A volume's time includes the snapshot at the job's end, which replaces the commit that fsync made.
        Ok(if self.link.is_secmpi() && action == "write" { seconds.max(whole - self.idle_seconds) } else { seconds })
    }

    fn repeats(&self) -> Result<Vec<Sample>> {
        // At full scale, each measure lasts longer than a lease, so that renewing it counts too.
        let printed = self.work(&format!("repeat,{}", 6.0 * self.volume.scale))?;
        let sample =
            |(name, line)| Ok(Sample::new(Group::Volumes, format!("repeated {name} / tmpfs"), "x", number(line)?));
        repeats::MEASURES.into_iter().zip(printed.lines()).map(sample).collect()
    }

    /// The case comes from the store, so nothing of it is cached.
    fn reconstruction(&self) -> Result<Sample> {
        let steps = self.volume.scaled(50);
        let reconstruct = |case: &str| {
            let setting = ["env", foam::SETTING].map(String::from);
            [&setting[..], &self.volume.worker(&format!("time,{case},reconstructPar"))].concat()
        };
        self.as_owner(foam::prepare(steps))?;
        self.put("case")?;
        self.as_owner(reconstruct("warm"))?;
        let on_disk = number(&self.as_owner(reconstruct("local"))?)?;
        let in_volume = number(&self.in_job(&reconstruct("case"))?)?;
        let is_same = self.in_job(&foam::checksum("case"))? == self.as_owner(foam::checksum("local"))?;
        ensure!(is_same, "reconstructPar wrote other fields in the volume than on the disk");
        Ok(Sample::new(Group::Volumes, format!("reconstructPar of {steps} steps / disk"), "x", in_volume / on_disk))
    }

    fn walk(&self) -> Result<[Sample; 2]> {
        let files = self.volume.scaled(1_000_000);
        self.as_owner(self.volume.worker(&format!("plant,{files}")))?;
        self.put("tree")?;
        let [first, second] = self.peaks(|turn| turn.work(&format!("walk,{files}")).map(drop))?;
        Ok([("first", first), ("second", second)].map(|(node, bytes)| {
            Sample::new(Group::Volumes, format!("memory to walk {files} files, {node} node"), "MiB", bytes as f64 / MIB)
        }))
    }

    fn sparse_files(&self) -> Result<[Sample; 2]> {
        let before = self.store_size()?;
        let [first, _] = self.peaks(|turn| turn.work(&format!("sparse,32,{}", 1u64 << 40)).map(drop))?;
        Ok([
            Sample::new(Group::Volumes, "memory for 32 sparse TiB, first node", "MiB", first as f64 / MIB),
            Sample::new(Group::Volumes, "store growth for 32 sparse TiB", "MiB", (self.store_size()? - before) / MIB),
        ])
    }

    /// The job takes one snapshot.
    fn scattered_updates(&self) -> Result<Sample> {
        let (mib, updates) = (self.volume.scaled(400), self.volume.scaled(4000));
        self.work(&format!("write,1,{}", mib << 20))?;
        let before = self.store_size()?;
        self.work(&format!("update,{updates}"))?;
        let measure = format!("store growth for {updates} updates to {mib} MiB");
        Ok(Sample::new(Group::Volumes, measure, "MiB", (self.store_size()? - before) / MIB))
    }

    fn put(&self, path: &str) -> Result<()> {
        self.as_owner([&self.volume.secmpi, "volume", "put", "store", path].map(String::from).into()).map(drop)
    }

    /// In bytes.
    fn store_size(&self) -> Result<f64> {
        let printed = self.as_owner(["du", "-sb", "store"].map(String::from).into())?;
        number(printed.split_whitespace().next().unwrap_or_default())
    }

    /// Each node's peak memory during `work`, in bytes.
    fn peaks(&self, work: impl FnOnce(&Self) -> Result<()>) -> Result<[u64; 2]> {
        memory::peaks(&self.testbed.nodes.addresses, || work(self))
    }

    /// Runs the worker on the second node, in a job of its own.
    fn work(&self, action: &str) -> Result<String> {
        self.in_job(&self.volume.worker(action))
    }

    fn as_owner(&self, words: Vec<String>) -> Result<String> {
        let words = shell::join(self.testbed.in_time(words));
        let script = format!(r#"cd "$1" && SECMPI_HOME="$1/home" exec {words}"#);
        shell::output(self.testbed.nodes.owner_command(&shell::with_args(&script, &[&self.directory])))
    }

    fn in_job(&self, program: &[String]) -> Result<String> {
        let mut words = self.testbed.launcher(self.link)?;
        let second = r#"[ "$OMPI_COMM_WORLD_RANK" = 0 ] || exec "$@""#;
        words.extend(["--volume", "store", "-np", "2", "--map-by", "node", "--bind-to", "none"].map(String::from));
        words.extend(["sh", "-c", second, "rank"].map(String::from).into_iter().chain(program.iter().cloned()));
        self.as_owner(words)
    }

    /// SFTP goes straight through the tunnel, so sshfs is spared ssh's own encryption.
    fn in_sshfs(&self, program: &[String]) -> Result<String> {
        let nodes = &self.testbed.nodes;
        let sftp = SFTP_SERVERS.into_iter().find(|path| std::path::Path::new(path).exists());
        let sftp = sftp.context("sftp-server is not installed (Debian package openssh-sftp-server)")?;
        let serve = r#"cd "$1" || exit; "$2" --worker="serve,$3,$4" & cat >/dev/null; kill $! 2>/dev/null"#;
        let serve = shell::with_args(serve, &[&self.directory, &self.volume.program, TUNNEL_ADDRESSES[0], sftp]);
        let mut server = Session::spawn(nodes.command(0, &serve))?;
        let (port, mount) = (server.ready()?, format!("{}/sshfs", nodes.scratch));
        let script = format!(
            r#"mkdir -p "$1" && sshfs -o "directport=$2" "$3:" "$1" || exit
               (cd "$1" && exec {}); status=$?; umount -n "$1"; exit $status"#,
            shell::join(self.testbed.in_time(program.into()))
        );
        nodes.run(1, &shell::with_args(&script, &[&mount, &port, TUNNEL_ADDRESSES[0]]))
    }
}
