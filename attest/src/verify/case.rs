//! The appraisal of a live node, whose evidence must be bound to its connection and its owners.

use crate::bytes::{Bytes, Hex};
use crate::error::{Refusal, one_of, require};
use crate::evidence::{Evidence, TpmEvidence, Voucher};
use crate::policy::rules::Rules;
use crate::session::{Session, Start};
use crate::time::Time;
use crate::verify::claims::{Claims, Verdict};
use crate::verify::facts::Facts;
use crate::verify::hafnium;
use crate::verify::snp::chain::Collateral;
use secmpi_wire::PublicKey;
use serde::{Deserialize, Serialize};

/// Everything that an appraisal depends on, but for the policy.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Case {
    pub at: Time,
    pub session: Session,
    pub nonce: Hex<32>,
    /// When the agent was started, as far as the launcher knows.
    pub start: Start,
    pub evidence: Evidence,
    pub collateral: Option<Collateral>,
}

impl Case {
    /// The verdict, and the ID of the node's chip.
    pub fn appraise(&self, rules: &Rules) -> Result<(Verdict, Option<Bytes>), Refusal> {
        if let Some(boot) = &self.evidence.hafnium {
            return hafnium::appraise(boot, &self.evidence, (&self.session, &self.nonce.0), rules);
        }
        let facts = Facts::verify(&self.evidence, self.collateral.as_ref(), rules, self.at)?;
        self.check_binding(&facts)?;
        self.check_logs()?;
        check_owners(&self.evidence.owners, &self.session.owner, rules)?;
        let late = [self.start, self.evidence.start].contains(&Start::AfterBoot);
        let verdict = facts.judge(rules, self.collateral.as_ref(), Some(&self.evidence.owners), late, self.at)?;
        Ok((verdict, facts.chip()))
    }

    pub fn check_binding(&self, facts: &Facts) -> Result<(), Refusal> {
        let binding = self.session.binding(&self.nonce.0, &self.evidence.owners, self.evidence.start);
        let wanted = "evidence made for this nonce, connection, node key and job; this was replayed or relayed";
        for Claims { challenge, .. } in facts.claims() {
            let Some(challenge) = challenge else { continue };
            require!(*challenge.data() == binding[..challenge.room()], Binding, challenge, wanted);
        }
        if let Some(key) = facts.nitro.as_ref().map(|document| &document.public_key) {
            require!(**key == self.session.node.0, Binding, format_args!("a document for the key {key}"), wanted);
        }
        Ok(())
    }

    /// Saved evidence may lack its event log, but a node has one to show.
    fn check_logs(&self) -> Result<(), Refusal> {
        let log = match (&self.evidence.tpm, &self.evidence.tdx) {
            (Some(TpmEvidence { voucher: Voucher::Provider { event_log, .. }, .. }), _) => event_log,
            (None, Some(tdx)) => &tdx.event_log,
            _ => return Ok(()),
        };
        require!(!log.is_empty(), EventLog, "no event log", "the firmware's");
        Ok(())
    }
}

/// Whoever else a node obeys could have run a job there first, and left something behind.
fn check_owners(owners: &[PublicKey], owner: &PublicKey, rules: &Rules) -> Result<(), Refusal> {
    require!(owners.contains(owner), Owner, format_args!("a node that obeys [{}]", one_of(owners)), owner);
    for other in owners.iter().filter(|other| *other != owner) {
        let found = format_args!("a node that also obeys {other}");
        require!(rules.co_owners.contains(other), Owner, found, "only the job's owner and the policy's co_owners");
    }
    Ok(())
}
