//! `secmpi doctor`: runs a small real job on the nodes, and says what stands in its way.

mod findings;
mod pod;
mod report;
mod report_file;
mod snp_hosts;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::{Args as _, FromArgMatches};
use secmpi_proto::plan::PortRange;

use crate::console::{self, counted};
use crate::hosts::kubeflow;
use crate::job::WITHOUT_NETWORK;
use crate::job::trial::{Trial, Trials};
use crate::nodes::NodeArgs;
use crate::{hosts, install};
use report::Report;
use report_file::Evidence;
pub(crate) use report_file::replay;

const PROBE: &str = "libexec/secmpi/secmpi-probe";
const PARTS: [&str; 5] = [
    "bin/secmpi-agent",
    "lib/secmpi/libuct_sectcp.so",
    "lib/secmpi/libsecmpi_guard.so",
    secmpi_proto::volume::PROGRAM,
    PROBE,
];
/// The agent links itself into the job's directory, beside its socket. The probe was built for one Open MPI, and runs
/// with the library of any later one, which is beside its mpirun.
const RUN_PROBE: &str = r#"sh -c 'job=${SECMPI_AGENT_SOCKET%/*} mpirun=$(command -v "$0")
    export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}${mpirun%/*}/../lib
    exec "$job/work/secmpi-probe" "$("$job/secmpi-agent" --version)" "$@"'"#;

#[derive(clap::Args)]
#[command(
    after_help = "If you name no nodes, and this is neither a Slurm allocation nor a Kubeflow MPIJob, doctor checks \
                  two simulated nodes on this machine."
)]
pub(crate) struct Args {
    /// Check this mpirun [default: the one in PATH]
    #[arg(long, value_name = "PATH")]
    mpirun: Option<PathBuf>,
    /// Let ranks listen only on this range of TCP ports
    #[arg(long, value_name = "FIRST-LAST")]
    ports: Option<PortRange>,
    /// Instead of running a job, check that the hosts, or this machine, can start SEV-SNP guests
    #[arg(long, conflicts_with_all = ["mpirun", "ports", "local", "cluster", "agent"])]
    snp: bool,
    /// With --snp, check this QEMU
    #[arg(long, value_name = "PROGRAM", default_value = "qemu-system-x86_64", requires = "snp")]
    qemu: PathBuf,
    /// Also run a short benchmark, and save its result in this file with the findings and the nodes' evidence. The file
    /// holds no secret
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    #[command(flatten)]
    nodes: NodeArgs,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let report_path = args.report.clone();
    if let Some(path) = &report_path {
        // A path that cannot be written is refused before the checks, not after them.
        secmpi_config::json_file::temporary_for(path)?;
    }
    let mut report = Report::default();
    let mut evidence = Evidence::default();
    if args.snp {
        snp_hosts::check(&args.nodes, &args.qemu, &mut report)?;
    } else {
        evidence = check_nodes(args, &mut report)?;
    }
    if let Some(path) = &report_path {
        report_file::write(path, &report, &evidence)?;
        console::note(format_args!("the report is in {}", path.display()));
    }
    Ok(if report.has_failed() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// Runs the small job. Returns the nodes' evidence, if a report is wanted.
fn check_nodes(mut args: Args, report: &mut Report) -> Result<Evidence> {
    let nodes = &mut args.nodes;
    let named = nodes.local.is_some() || nodes.host.is_some() || nodes.hostfile.is_some() || nodes.cluster.is_some();
    if !named && hosts::from_slurm()?.is_none() && kubeflow::hostfile().is_none() {
        nodes.local = Some(2);
    }
    let mut evidence = Evidence::default();
    if args.report.is_some() {
        match Evidence::collect(&args.nodes) {
            Ok(collected) => evidence = collected,
            Err(error) => report.warn("report", &format!("the report will hold no evidence: {error:#}")),
        }
    }
    check_job(args, Some(&std::env::current_dir()?), report)?;
    Ok(evidence)
}

/// Attests the nodes of a cluster, and runs the small job on them. If that fails, the error names the check, and the
/// findings and the nodes' evidence are saved as `report_path`.
pub(crate) fn check_cluster(cluster: &Path, report_path: &Path) -> Result<()> {
    let mut report = Report { is_quiet: true, ..Report::default() };
    check_job(Args::for_cluster(cluster)?, None, &mut report)?;
    let Some(failure) = report.first_failure() else { return Ok(()) };
    let evidence = Evidence::collect(&Args::for_cluster(cluster)?.nodes);
    match evidence.and_then(|evidence| report_file::write(report_path, &report, &evidence)) {
        Ok(()) => console::note(format_args!("the nodes' evidence is in {}", report_path.display())),
        Err(error) => console::note(format_args!("the nodes' evidence cannot be saved: {error:#}")),
    }
    bail!("the first job failed at the step `{}`: {}", failure.check, failure.text)
}

impl Args {
    /// The options of `secmpi doctor --cluster DIR`.
    fn for_cluster(cluster: &Path) -> Result<Self> {
        let command = Self::augment_args(clap::Command::new("doctor").no_binary_name(true));
        let cluster = std::path::absolute(cluster)?;
        let matches = command.try_get_matches_from([Path::new("--cluster"), &cluster])?;
        Ok(Self::from_arg_matches(&matches)?)
    }
}

/// Runs the probe as a job, in `directory` or else in a private one.
fn check_job(args: Args, directory: Option<&Path>, report: &mut Report) -> Result<()> {
    if !is_installed(&install::prefix()?, report) {
        return Ok(());
    }
    let mpirun = mpirun_word(args.mpirun.as_deref())?;
    let extra = if args.report.is_some() { "benchmark" } else { "" };
    // Every slot is filled, and the first ranks go to the nodes in their order.
    let command = format!("{mpirun} --map-by node {} {mpirun} {extra}", RUN_PROBE.replace("\n", ";"));
    let trials = Trials::new(args.nodes, args.mpirun, args.ports, &install::find(PROBE)?);
    match trials.and_then(|trials| Ok((probe(&trials, &command, directory, report)?, trials))) {
        Ok((trial, trials)) => examine(&trial, &trials, &mpirun, report),
        Err(error) => {
            let finding = format!("{error:#}");
            report.fail("nodes", &finding, fix_for_nodes(&finding));
        }
    }
    Ok(())
}

fn fix_for_nodes(finding: &str) -> &'static str {
    if finding.contains("is unattested (no evidence)") {
        "if the nodes have SEV-SNP, TDX or a TPM, draft a policy with `secmpi policy init`. Other nodes can prove \
         nothing: `--policy unattested` accepts that, and still hides a job from the network"
    } else {
        "each node must be reachable, and meet the policy that --policy names"
    }
}

fn is_installed(prefix: &Path, report: &mut Report) -> bool {
    let missing: Vec<_> = PARTS.into_iter().filter(|part| !prefix.join(part).exists()).collect();
    if missing.is_empty() {
        report.pass("installation", &format!("secmpi {} in {}", env!("CARGO_PKG_VERSION"), prefix.display()));
    } else {
        let finding = format!("{} lacks {}", prefix.display(), missing.join(", "));
        report.fail("installation", &finding, "run `make`, or install secmpi again");
    }
    missing.is_empty()
}

/// The agent puts its directory first in `PATH`.
fn mpirun_word(mpirun: Option<&Path>) -> Result<String> {
    let name = mpirun.and_then(Path::file_name).map_or("mpirun".into(), |name| name.to_string_lossy());
    Ok(shlex::try_quote(&name)?.into_owned())
}

/// `secmpi run` too starts in the working directory, unless it stages files.
fn probe(trials: &Trials, command: &str, directory: Option<&Path>, report: &mut Report) -> Result<Trial> {
    match trials.run(trials.targets(), command, directory) {
        Err(error) if error.to_string().contains("is on a network file system") => {
            report.warn("directory", &error.to_string());
            trials.run(trials.targets(), command, None)
        }
        trial => trial,
    }
}

fn examine(trial: &Trial, trials: &Trials, mpirun: &str, report: &mut Report) {
    let names: Vec<&str> = trials.targets().iter().map(|target| target.name.as_str()).collect();
    report.pass("nodes", &format!("{} reached, and linked to the first", counted(names.len(), "agent")));
    report.pass("evidence", &format!("every node meets the policy; the job's level is {}", trial.level));
    match &trial.obstacles[..] {
        [] => report.pass("sandbox", "a job gets namespaces of its own, on a private network"),
        obstacles => report.warn("sandbox", &format!("{}\n{WITHOUT_NETWORK}", obstacles.join("\n"))),
    }
    report.pass("fabrics", &trial.fabrics.join("\n"));
    if kubeflow::is_launcher() {
        let fixes = BTreeSet::from_iter(trial.obstacles.iter().filter_map(|obstacle| pod::missing_field(obstacle)));
        fixes.iter().for_each(|fix| report.warn("pod", fix));
    }
    let probed = findings::parse(&trial.output, &names);
    if !trial.diagnoses.is_empty() && !trial.succeeded {
        return report.fail(
            "plug-in",
            &trial.diagnoses.join("\n"),
            "do as the message says; this check starts a rank in every slot",
        );
    }
    if probed.len() < names.len() {
        let fix = "every node needs the same Open MPI, 4.1 or 5.0, built with UCX; name it with --mpirun";
        report.fail("plug-in", &format!("MPI did not start on every node\n{}", trial.complaints), fix);
        return compare_mpiruns(trials, mpirun, report);
    }
    report.pass("plug-in", "MPI starts over sectcp on every node");
    findings::judge(&probed, report);
    findings::describe_hardware(&trial.output, &names, report);
    trial.diagnoses.iter().for_each(|diagnosis| report.warn("plug-in", diagnosis));
    match (trial.succeeded, names.len()) {
        (true, 1) => {}
        (true, _) => {
            report.pass("links", "each rank exchanged 1 MiB with its two neighbours, and made a one-sided call")
        }
        (false, _) => report.fail(
            "links",
            &format!("ranks could not exchange messages\n{}", trial.complaints),
            "open a range of TCP ports between the nodes and name it with --ports; check that their MTUs agree",
        ),
    }
}

/// Each node alone, since daemons of different versions cannot start each other.
fn compare_mpiruns(trials: &Trials, mpirun: &str, report: &mut Report) {
    let versions = trials.targets().chunks(1).map(|alone| {
        let answer = match trials.run(alone, &format!("{mpirun} --version"), None) {
            Ok(trial) if trial.succeeded => trial.output,
            Ok(_) => "mpirun is missing, or does not run".into(),
            Err(error) => format!("{error:#}"),
        };
        (alone[0].name.as_str(), answer.lines().next().unwrap_or_default().to_owned())
    });
    let versions: Vec<_> = versions.collect();
    if versions.iter().any(|(_, version)| version.contains("Open")) {
        findings::compare_versions(versions, report);
    }
}
