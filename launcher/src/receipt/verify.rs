//! `secmpi receipt verify`: checks a receipt's signature and appraises its evidence again, offline.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use secmpi_attest::Policy;
use secmpi_stage::File;
use secmpi_wire::{Member, PublicKey, Signature};
use serde_json::Value;

use super::{Admission, AdmittedNode, PURPOSE, Receipt, VERSION, canonical, digest};
use crate::console::{counted, note, print, size};
use secmpi_config::json_file;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Check a receipt's signature, and check its nodes' evidence again. This needs no network
    Verify {
        /// The receipt, which `secmpi run --receipt` wrote
        file: PathBuf,
        /// Require that the owner of this public key signed the receipt [default: your own key]
        #[arg(long, value_name = "KEY")]
        owner: Option<PublicKey>,
        /// Also check the evidence against the policy in this file, besides the one in the receipt
        #[arg(long, value_name = "FILE")]
        policy: Option<PathBuf>,
        /// Also check that the job's results are in this directory, unchanged
        #[arg(long, value_name = "DIR")]
        files: Option<PathBuf>,
    },
}

/// How a receipt's own policy is read. The receipt's format decides that, and nothing else in it does.
#[derive(Clone, Copy)]
enum Rules {
    Current,
    /// The policy means what it meant to secmpi 0.1.0, which wrote format 1.
    FirstRelease,
}

impl Rules {
    fn of_format(version: u64) -> Self {
        if version == 1 { Self::FirstRelease } else { Self::Current }
    }

    fn parse_policy(self, text: &str) -> secmpi_attest::Result<Policy> {
        match self {
            Self::Current => Policy::parse(text),
            Self::FirstRelease => Policy::parse_first_release(text),
        }
    }

    fn description(self) -> String {
        match self {
            Self::Current => "the current rules".into(),
            Self::FirstRelease => format!(
                "the rules of secmpi 0.1.0, since the receipt has format 1\n\
                 those rules do not check {}; --policy FILE applies the current ones",
                Policy::CHECKS_SINCE_FIRST_RELEASE
            ),
        }
    }
}

pub(crate) fn run(Command::Verify { file, owner, policy, files }: Command) -> Result<ExitCode> {
    let value = json_file::read(&file, VERSION)?;
    let owner = owner.map_or_else(|| secmpi_config::owner_key().map(|key| key.public()), Ok)?;
    let further = policy.as_deref().map(Policy::load).transpose()?;
    let invalid = || format!("{} is not valid", file.display());
    let Receipt { version, admission, outcome, staged_in, staged_out } =
        open(value, owner).map_err(abridged).with_context(invalid)?;
    let rules = Rules::of_format(version);
    appraise(&admission, rules, further.as_ref()).with_context(invalid)?;
    files.as_deref().map(|directory| check_results(&staged_out, directory)).transpose()?;

    let mut lines = vec![
        format!("valid: job {} of owner {}", admission.job, admission.owner),
        format!("ran from {} to {}, and ended with status {}", admission.started, outcome.ended, outcome.exit_status),
        format!("level {}, suite {}, {} encrypted", admission.level, admission.suite, size(outcome.bytes_encrypted)),
        format!("policy {}", admission.policy_sha256),
        format!("appraised by {}", rules.description()),
    ];
    if let Some(path) = &policy {
        lines.push(format!("also appraised against {}, by {}", path.display(), Rules::Current.description()));
    }
    lines.push(format!("{} staged in, {} staged out", counted(staged_in.len(), "file"), staged_out.len()));
    lines.extend(admission.fabric.iter().map(|provider| format!("carried by the fabric {provider}")));
    if outcome.exec_commands > 0 {
        let commands = counted(outcome.exec_commands as usize, "command");
        lines.push(format!("the owner ran {commands} inside the job with `secmpi exec`"));
    }
    lines.extend(files.map(|directory| format!("the results in {} match", directory.display())));
    lines.extend(admission.programs.iter().map(|file| format!("program {}, sha256 {}", file.path, file.sha256)));
    lines.extend(admission.volume.iter().map(|volume| {
        let after = volume.after.map_or("one that is not known".into(), |after| after.to_string());
        format!("volume {}, from snapshot {} to {after}", volume.store, volume.before)
    }));
    // A receipt that does not say what left its job must not read as if nothing did.
    if !(admission.isolation.is_empty() && admission.allowed.is_empty() && admission.shared.is_empty()) {
        let list = |items: &[String]| if items.is_empty() { "none".into() } else { items.join(", ") };
        lines.extend([
            format!("isolation {}, {} on the private network", admission.isolation, size(outcome.bytes_private)),
            format!("allowed: {}", list(&admission.allowed)),
            format!("shared: {}", list(&admission.shared)),
        ]);
    }
    lines.extend(
        admission.nodes.iter().map(|node| format!("{}: {}, {}", node.name, node.level, node.attestation.summary())),
    );
    lines.extend(outcome.failure.iter().chain(&outcome.faults).map(|what| format!("failed: {what}")));
    lines.iter().try_for_each(|line| print(line))?;
    Ok(ExitCode::SUCCESS)
}

/// An error about a malformed field quotes that field, however long it is.
fn abridged(error: anyhow::Error) -> anyhow::Error {
    anyhow::Error::msg(secmpi_config::abridge(format_args!("{error:#}")))
}

fn check_results(files: &[File], directory: &Path) -> Result<()> {
    ensure!(directory.is_dir(), "there is no directory {}", directory.display());
    let check = |file: &File| file.check(directory).map_err(|error| note(format_args!("{}: {error:#}", file.path)));
    let wrong = files.iter().filter(|file| check(file).is_err()).count();
    ensure!(
        wrong == 0,
        "{} does not match the receipt: {} failed the check",
        directory.display(),
        counted(wrong, "result")
    );
    Ok(())
}

fn open(mut value: Value, owner: PublicKey) -> Result<Receipt> {
    let signature = value.as_object_mut().and_then(|fields| fields.remove("signature")).context("it is not signed")?;
    let signature: Signature = serde_json::from_value(signature)?;
    let stated: PublicKey = serde_json::from_value(value["owner"].clone()).context("it names no owner")?;
    ensure!(stated == owner, "its owner is {stated}, not {owner}; if you trust that key, give it with --owner");
    owner.verify(PURPOSE, &canonical(value.clone()), &signature).context("it was changed after it was signed")?;
    Ok(serde_json::from_value(value)?)
}

/// The owner's signature does not vouch for the level: only the evidence does.
fn appraise(admission: &Admission, rules: Rules, further: Option<&Policy>) -> Result<()> {
    ensure!(digest(&admission.policy) == admission.policy_sha256, "its policy does not have the stated digest");
    let policy = rules.parse_policy(&admission.policy)?;
    let roster = admission.roster.verify(&admission.roster_signer)?;
    let members =
        admission.nodes.iter().map(|node| Member { name: node.name.clone(), key: node.key, level: node.level });
    ensure!(roster.job == admission.job && roster.owner == admission.owner, "its roster is of another job");
    ensure!(roster.nodes.iter().cloned().eq(members), "its nodes are not those of its roster");
    ensure!(
        roster.level() == admission.level,
        "it claims level {}, but its weakest node is {}",
        admission.level,
        roster.level()
    );
    for node in &admission.nodes {
        appraise_node(admission, node, &policy, further).with_context(|| node.name.clone())?;
    }
    Ok(())
}

fn appraise_node(admission: &Admission, node: &AdmittedNode, policy: &Policy, further: Option<&Policy>) -> Result<()> {
    let session = node.attestation.session();
    let bound = (session.job, session.owner, session.node) == (admission.job, admission.owner, node.key);
    ensure!(bound, "the evidence is of another job or node");
    let level = node.attestation.reappraise(policy)?;
    ensure!(level == node.level, "the evidence gives level {level}, not {}", node.level);
    further.map(|policy| node.attestation.reappraise(policy)).transpose()?;
    Ok(())
}
