//! The file that `secmpi doctor --report` writes, and that `secmpi attest verify --replay` appraises again.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use secmpi_attest::{Capture, Policy, Time};
use secmpi_config::{abridge, json_file};
use serde::{Deserialize, Serialize};

use super::report::Report;
use crate::attest::visit::visit;
use crate::console::{self, counted};
use crate::nodes::{NodeArgs, Target};

const VERSION: u64 = 1;

/// What the nodes showed, and the policy that they were held against.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Evidence {
    policy: String,
    nodes: Vec<NodeEvidence>,
}

#[derive(Serialize, Deserialize)]
struct NodeEvidence {
    name: String,
    /// The appraisal in words, or why there is no evidence.
    verdict: String,
    evidence: Option<Capture>,
}

impl Evidence {
    /// Asks each node in turn. One that fails is recorded as such.
    pub fn collect(nodes: &NodeArgs) -> Result<Self> {
        let nodes = nodes.resolve(None)?;
        let each = nodes.targets.iter().map(|target| NodeEvidence::collect(target, &nodes.policy));
        Ok(Self { policy: nodes.policy.to_toml(), nodes: each.collect() })
    }
}

impl NodeEvidence {
    fn collect(target: &Target, policy: &Policy) -> Self {
        let name = target.name.clone();
        let start = target.route.start();
        let mut capture = match visit(&name, &target.route, |session, ask| Capture::take(policy, session, start, ask)) {
            Ok(capture) => capture,
            Err(error) => return Self { name, verdict: format!("no evidence: {error:#}"), evidence: None },
        };
        let appraisal = capture.find_certificates(policy).and_then(|()| capture.appraise(policy));
        let verdict = match appraisal {
            Ok(finding) => format!("accepted as {finding}"),
            Err(error) => format!("refused: {error}"),
        };
        Self { name, verdict, evidence: Some(capture) }
    }

    fn appraise(&mut self, policy: &Policy, may_find_certificates: bool) -> Result<String> {
        let capture = self.evidence.as_mut().ok_or_else(|| anyhow!("{}", self.verdict))?;
        if may_find_certificates {
            capture.find_certificates(policy).context("refused")?;
        }
        let finding = capture.appraise(policy).context("refused")?;
        Ok(format!("accepted as {finding}; not checked: {}", finding.not_checked.join(", ")))
    }
}

pub(super) fn write(path: &Path, report: &Report, evidence: &Evidence) -> Result<()> {
    let content = serde_json::json!({
        "version": VERSION,
        "secmpi": env!("CARGO_PKG_VERSION"),
        "made": Time::now(),
        "checks": report.findings,
        "policy": evidence.policy,
        "nodes": evidence.nodes,
    });
    json_file::write(path, &content)
}

/// Prints a verdict for each node of a report, by `policy` or else by the report's own. Fails if one is refused.
pub(crate) fn replay(path: &Path, policy: Option<&Path>) -> Result<String> {
    let not_a_report = || format!("{} is not a report from `secmpi doctor --report`", path.display());
    let evidence = serde_json::from_value(json_file::read(path, VERSION)?);
    let mut evidence: Evidence = evidence.map_err(|cause| anyhow!(abridge(cause))).with_context(not_a_report)?;
    ensure!(!evidence.nodes.is_empty(), "{} holds no node's evidence", path.display());
    // A stranger may have written the report's policy, so the key services that it names are never asked.
    let may_find_certificates = policy.is_some();
    let (policy, origin) = match policy {
        Some(path) => (Policy::load(path)?, path.display().to_string()),
        None => (Policy::parse(&evidence.policy)?, "the report's own policy".into()),
    };
    let mut refused = 0;
    for node in &mut evidence.nodes {
        let verdict = node.appraise(&policy, may_find_certificates).unwrap_or_else(|error| {
            refused += 1;
            format!("{error:#}")
        });
        console::print(&abridge(format_args!("{}: {verdict}", node.name)))?;
    }
    let all = counted(evidence.nodes.len(), "node");
    ensure!(refused == 0, "{refused} of {all} did not pass {origin}");
    Ok(format!("{all} passed {origin}"))
}
