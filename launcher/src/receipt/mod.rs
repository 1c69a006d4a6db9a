//! A job's receipt: who ran it, on what evidence and with what result, signed by its owner.

mod destination;
pub(crate) mod verify;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use secmpi_attest::{Policy, Record, Time};
use secmpi_proto::status::Outcome;
use secmpi_stage::File;
use secmpi_store::Id;
use secmpi_wire::{Assurance, JobId, PublicKey, SignedRoster, SigningKey, Suite, sha256};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(crate) use self::destination::check_destination;

const VERSION: u64 = 2;
const PURPOSE: &str = "receipt";

/// All of a receipt but its `signature`.
#[derive(Serialize, Deserialize)]
struct Receipt {
    version: u64,
    #[serde(flatten)]
    admission: Admission,
    #[serde(flatten)]
    outcome: Outcome,
    staged_in: Vec<File>,
    staged_out: Vec<File>,
}

/// What is known before the program starts.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Admission {
    pub job: JobId,
    pub owner: PublicKey,
    pub started: String,
    pub level: Assurance,
    pub suite: Suite,
    pub nodes: Vec<AdmittedNode>,
    pub policy: String,
    pub policy_sha256: String,
    pub roster: SignedRoster,
    pub roster_signer: PublicKey,
    /// The ways out of the job that the owner opened, with `--allow`.
    #[serde(default)]
    pub allowed: Vec<String>,
    /// The nodes' own paths that the owner gave the job, with `--share`.
    #[serde(default)]
    pub shared: Vec<String>,
    /// What kept the job in.
    #[serde(default)]
    pub isolation: String,
    #[serde(default)]
    pub programs: Vec<File>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub volume: Option<Volume>,
    /// The provider of libfabric that carried sectcp's records. Without one, TCP did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fabric: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Volume {
    pub id: Id,
    pub store: String,
    pub is_writable: bool,
    /// The snapshot that the job began with.
    pub before: Id,
    /// The one that was pinned at its end. There is none while its first node is out of reach.
    pub after: Option<Id>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct AdmittedNode {
    name: String,
    key: PublicKey,
    pub level: Assurance,
    /// The evidence and its measurements.
    attestation: Record,
}

pub(crate) fn now() -> String {
    Time::now().to_string()
}

fn digest(policy: &str) -> String {
    hex::encode(sha256(policy.as_bytes()))
}

impl Admission {
    pub fn new(
        policy: &Policy,
        roster: SignedRoster,
        signer: PublicKey,
        records: Vec<Record>,
        suite: Suite,
    ) -> Result<Self> {
        let opened = roster.verify(&signer)?;
        ensure!(opened.nodes.len() == records.len(), "the roster does not list the nodes that were admitted");
        let (policy, level) = (policy.to_toml(), opened.level());
        let nodes = opened.nodes.into_iter().zip(records);
        Ok(Self {
            job: opened.job,
            owner: opened.owner,
            started: now(),
            level,
            suite,
            nodes: nodes
                .map(|(node, attestation)| AdmittedNode {
                    name: node.name,
                    key: node.key,
                    level: node.level,
                    attestation,
                })
                .collect(),
            policy_sha256: digest(&policy),
            policy,
            roster,
            roster_signer: signer,
            allowed: Vec::new(),
            shared: Vec::new(),
            isolation: String::new(),
            programs: Vec::new(),
            volume: None,
            fabric: None,
        })
    }
}

/// What is signed: the JSON without white space, with the keys of every object sorted.
fn canonical(mut value: Value) -> Vec<u8> {
    value.sort_all_objects();
    value.to_string().into_bytes()
}

/// Returns where the receipt went: beside `path`, if that holds something other than a receipt.
pub(crate) fn write(
    path: &Path,
    owner: &SigningKey,
    admission: &Admission,
    outcome: &Outcome,
    staged_in: &[File],
    staged_out: &[File],
) -> Result<PathBuf> {
    let job = admission.job;
    let (admission, outcome) = (admission.clone(), outcome.clone());
    let receipt =
        Receipt { version: VERSION, admission, outcome, staged_in: staged_in.into(), staged_out: staged_out.into() };
    let mut value = serde_json::to_value(receipt)?;
    value["signature"] = owner.sign(PURPOSE, &canonical(value.clone())).to_string().into();
    destination::put(path, job, &value, staged_out)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn released(path: &str) -> Value {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/released").join(path);
        serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
    }

    /// Fails if reading `sample` as a `T` loses or changes one of its fields.
    fn assert_opens_whole<T: Serialize + serde::de::DeserializeOwned>(sample: &Value) {
        let opened: T = serde_json::from_value(sample.clone()).unwrap();
        let written = serde_json::to_value(opened).unwrap();
        for (field, value) in sample.as_object().unwrap().iter().filter(|(field, _)| *field != "signature") {
            assert_eq!(&written[field], value, "{field}");
        }
    }

    #[test]
    fn no_field_that_0_2_0_wrote_is_lost() {
        assert_opens_whole::<Receipt>(&released("0.2.0/receipt.json"));
        assert_opens_whole::<Admission>(&released("0.2.0/jobs/724b368715ffb52c90074bb3640c7006.json")["admission"]);
    }
}
