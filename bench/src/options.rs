//! The command line.

use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;

use crate::variant::Variant;
use crate::workloads::WorkloadKind;

/// Compare sectcp with plaintext TCP, OpenVPN and WireGuard between two nodes.
#[derive(clap::Parser)]
#[command(name = "secmpi bench", bin_name = "secmpi bench", version)]
pub(crate) struct Options {
    /// One short round of the built-in workloads: about a minute
    #[arg(long)]
    pub quick: bool,

    /// Directory for bench.json and the SVG plots
    #[arg(short, long, value_name = "DIR", default_value = "secmpi-bench")]
    pub output: PathBuf,

    /// Two real hosts, in place of two local namespaces
    #[arg(long, value_name = "A,B", value_parser = pair::<String>, help_heading = "Nodes")]
    pub host: Option<[String; 2]>,

    /// How to reach a host, called as CMD HOST COMMAND
    #[arg(long, value_name = "CMD", default_value = "ssh", requires = "host", help_heading = "Nodes")]
    pub rsh: String,

    /// The core of each node's rank [default: the first and the second allowed]
    #[arg(long, value_name = "A,B", value_parser = pair::<u32>, help_heading = "Nodes")]
    pub cores: Option<[u32; 2]>,

    /// Ranks on each node, for the built-in workloads
    #[arg(long, value_name = "N", default_value_t = 1, conflicts_with = "cores", help_heading = "Nodes")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::from(1..=64))]
    pub ranks: usize,

    /// TCP's congestion control between local nodes
    #[arg(long, value_name = "NAME", default_value = "cubic", conflicts_with = "host", help_heading = "Nodes")]
    pub congestion: String,

    /// Delay each packet between local nodes by so many milliseconds
    #[arg(long, value_name = "MS", value_parser = up_to_100, conflicts_with = "host", help_heading = "Nodes")]
    pub delay: Option<f64>,

    /// Lose this share of the packets between local nodes
    #[arg(long, value_name = "PERCENT", value_parser = up_to_100, conflicts_with = "host", help_heading = "Nodes")]
    pub loss: Option<f64>,

    /// Limit the link between local nodes to so many Gbit/s each way, such as 10 or 25
    #[arg(long, value_name = "GBIT", value_parser = rate, conflicts_with = "host", help_heading = "Nodes")]
    pub rate: Option<f64>,

    /// Be the wire that --delay and --loss describe
    #[arg(long, hide = true)]
    pub relay: bool,

    /// Be a node's part in a volume workload
    #[arg(long, hide = true, value_delimiter = ',')]
    pub worker: Vec<String>,

    /// The Open MPI installation to measure
    #[arg(long, value_name = "PATH", default_value = "mpirun", help_heading = "Nodes")]
    pub mpirun: PathBuf,

    /// Links to compare, by name or as plaintext, sectcp, openvpn or vpn [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',', help_heading = "Links")]
    pub links: Vec<String>,

    /// Those of the links that also run OSU and the applications [default: tcp, the default suite and variants]
    #[arg(long, value_name = "LIST", value_delimiter = ',', help_heading = "Links")]
    pub app_links: Vec<String>,

    /// One more link: the default suite with these UCX settings (may be repeated)
    #[arg(long, value_name = "NAME:UCX_X=VALUE,...", help_heading = "Links")]
    pub variant: Vec<Variant>,

    /// One more link: the default suite of the secmpi that is installed under this prefix
    #[arg(long, value_name = "DIR", help_heading = "Links")]
    pub baseline: Option<PathBuf>,

    /// Compare sectcp over this provider of libfabric, such as verbs, with plain UCX on that fabric; --links adds others
    #[arg(long, value_name = "PROVIDER", conflicts_with = "arm", help_heading = "Links")]
    pub fabric: Option<String>,

    /// Workloads to run [default: all that are installed, but for the volume's]
    #[arg(long, value_name = "LIST", value_delimiter = ',', help_heading = "Workloads")]
    pub workloads: Vec<WorkloadKind>,

    /// Directory that holds the OSU micro-benchmarks, at any depth
    #[arg(long, value_name = "DIR", required_if_eq("workloads", "osu"), help_heading = "Workloads")]
    pub osu: Option<PathBuf>,

    /// Directory that holds NAS Parallel Benchmarks, named like cg.A.x
    #[arg(long, value_name = "DIR", required_if_eq("workloads", "npb"), help_heading = "Workloads")]
    pub npb: Option<PathBuf>,

    /// The prefix of an MPICH with libfabric, for the workload mpich
    #[arg(long, value_name = "DIR", required_if_eq("workloads", "mpich"), help_heading = "Workloads")]
    pub mpich: Option<PathBuf>,

    /// The NPB problem class
    #[arg(long, value_name = "CLASS", default_value = "A", help_heading = "Workloads")]
    #[arg(value_parser = ["S", "W", "A", "B", "C", "D"])]
    pub npb_class: String,

    /// Multiplies the sizes of the volume workloads [default: 1, or 0.01 with --quick]
    #[arg(long, value_name = "FACTOR", value_parser = scale, help_heading = "Workloads")]
    volume_scale: Option<f64>,

    /// Measure emulated Arm nodes instead: what isolation costs, and the link under each primary and channel
    #[arg(long, help_heading = "Arm")]
    #[arg(conflicts_with_all = ["host", "cores", "mpirun", "links", "app_links", "variant"])]
    #[arg(conflicts_with_all = ["workloads", "osu", "npb", "npb_class", "volume_scale", "app_rounds"])]
    #[arg(conflicts_with_all = ["ranks", "congestion", "delay", "loss", "rate", "baseline", "mpich", "precision", "minutes"])]
    pub arm: bool,

    /// Measure only what isolation costs: Kitten alone, and under each primary, counted in instructions
    #[arg(long, requires = "arm", help_heading = "Arm")]
    pub isolation_only: bool,

    /// Your build of the Hafnium hypervisor, as a flat binary
    #[arg(long, value_name = "FILE", env = "HAFNIUM_IMAGE", help_heading = "Arm")]
    pub hafnium: Option<PathBuf>,

    /// Your build of the Kitten kernel with secmpi's drivers, as a flat binary
    #[arg(long, value_name = "FILE", env = "KITTEN_IMAGE", help_heading = "Arm")]
    pub kitten: Option<PathBuf>,

    /// Exactly so many rounds [default: 6, and then as many as --precision takes; 1 with --quick]
    #[arg(long, value_name = "N", value_parser = count(), help_heading = "Duration")]
    rounds: Option<usize>,

    /// Add rounds until sectcp's ratios to plaintext are known within so many percent either way
    #[arg(long, value_name = "PERCENT", default_value_t = 2.5, value_parser = up_to_100, help_heading = "Duration")]
    #[arg(conflicts_with_all = ["rounds", "quick"])]
    pub precision: f64,

    /// The most time that the added rounds may take
    #[arg(long, value_name = "MINUTES", default_value_t = 10.0, value_parser = up_to_100, help_heading = "Duration")]
    #[arg(conflicts_with_all = ["rounds", "quick"])]
    pub minutes: f64,

    /// Rounds of OSU and the applications [default: as --rounds, at most 3]
    #[arg(long, value_name = "N", value_parser = count(), help_heading = "Duration")]
    app_rounds: Option<usize>,

    /// Length of each built-in measurement [default: 0.1]
    #[arg(long, value_name = "SECONDS", value_parser = seconds, help_heading = "Duration")]
    seconds: Option<f64>,

    /// A job that takes longer is stopped, and counts as failed
    #[arg(long, value_name = "SECONDS", default_value_t = 600, help_heading = "Duration")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub timeout: u32,
}

impl Options {
    pub(crate) fn rounds(&self) -> usize {
        self.rounds.unwrap_or(if self.quick { 1 } else { 6 })
    }

    /// Whether rounds are added until the ratios are precise.
    pub(crate) fn adds_rounds(&self) -> bool {
        self.rounds.is_none() && !self.quick
    }

    pub(crate) fn app_rounds(&self) -> usize {
        self.app_rounds.unwrap_or(self.rounds().min(3))
    }

    /// Whether a relay stands between the local nodes.
    pub(crate) fn is_impaired(&self) -> bool {
        self.delay.is_some() || self.loss.is_some()
    }

    pub(crate) fn volume_scale(&self) -> f64 {
        self.volume_scale.unwrap_or(if self.quick { 0.01 } else { 1.0 })
    }

    pub(crate) fn seconds(&self) -> f64 {
        self.seconds.unwrap_or(0.1)
    }
}

fn count() -> RangedU64ValueParser<usize> {
    (1..=1000).into()
}

fn seconds(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|s| (0.001..=3600.0).contains(s)).ok_or("give a number from 0.001 to 3600")
}

fn scale(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|factor| (0.001..=100.0).contains(factor)).ok_or("give a number from 0.001 to 100")
}

fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate| (0.01..=400.0).contains(rate)).ok_or("give a number from 0.01 to 400")
}

fn up_to_100(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number| (0.0..=100.0).contains(number)).ok_or("give a number from 0 to 100")
}

fn pair<T: std::str::FromStr>(text: &str) -> Result<[T; 2], &'static str> {
    // A leading dash would reach ssh as an option.
    let item = |part: &str| part.parse().ok().filter(|_| !part.is_empty() && !part.starts_with('-'));
    let items: Option<Vec<T>> = text.split(',').map(str::trim).map(item).collect();
    items.and_then(|items| items.try_into().ok()).ok_or("give exactly two, separated by a comma")
}
