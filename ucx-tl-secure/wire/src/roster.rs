//! The roster: the signed list of the nodes of one job.

use crate::{JobId, PublicKey, Signature, SigningKey};
use serde::{Deserialize, Serialize};
use std::collections::HashSet;
use std::fmt;

const VERSION: u8 = 1;
const PURPOSE: &str = "roster";
const MAX_NODES: usize = 65_536;
const MAX_NAME: usize = 320;

/// What a node's evidence holds against, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Assurance {
    Unattested,
    Simulated,
    Measured,
    Confidential,
}

impl fmt::Display for Assurance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Unattested => "unattested",
            Self::Simulated => "simulated",
            Self::Measured => "measured",
            Self::Confidential => "confidential",
        })
    }
}

/// One admitted node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    pub key: PublicKey,
    pub level: Assurance,
}

/// The nodes of one job, in the owner's order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roster {
    pub job: JobId,
    pub owner: PublicKey,
    pub nodes: Vec<Member>,
}

/// A roster as it travels and is stored. Only [`SignedRoster::verify`] gives its contents.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SignedRoster {
    /// The format's version, then the roster in postcard's encoding.
    #[serde(with = "hex")]
    body: Vec<u8>,
    signature: Signature,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RosterError {
    #[error("the roster is not signed by the attestation service's key {0}")]
    Signature(PublicKey),
    #[error("the roster has format version {0}, and this secmpi reads version {VERSION}; upgrade secmpi")]
    Version(u8),
    #[error("the roster is malformed")]
    Malformed,
    #[error("a job has 1 to {MAX_NODES} nodes, not {0}")]
    Size(usize),
    #[error("{0:?} cannot name a node: use 1 to {MAX_NAME} bytes and no control characters")]
    Name(String),
    #[error("node {0} is listed twice; name each host once")]
    RepeatedName(String),
    #[error("node {0} has the same key as another node of the job; both names may lead to one agent")]
    RepeatedKey(String),
}

impl Roster {
    pub fn sign(&self, service: &SigningKey) -> Result<SignedRoster, RosterError> {
        self.check()?;
        let body = postcard::to_extend(self, vec![VERSION]).map_err(|_| RosterError::Malformed)?;
        Ok(SignedRoster { signature: service.sign(PURPOSE, &body), body })
    }

    /// The job's level: that of its weakest node.
    pub fn level(&self) -> Assurance {
        self.nodes.iter().map(|node| node.level).min().unwrap_or(Assurance::Unattested)
    }

    /// The index of the node that has `key`.
    pub fn position(&self, key: &PublicKey) -> Option<usize> {
        self.nodes.iter().position(|node| node.key == *key)
    }

    fn check(&self) -> Result<(), RosterError> {
        if !(1..=MAX_NODES).contains(&self.nodes.len()) {
            return Err(RosterError::Size(self.nodes.len()));
        }
        let (mut names, mut keys) = (HashSet::new(), HashSet::new());
        for Member { name, key, .. } in &self.nodes {
            if !(1..=MAX_NAME).contains(&name.len()) || name.contains(char::is_control) {
                return Err(RosterError::Name(name.clone()));
            }
            if !names.insert(name) {
                return Err(RosterError::RepeatedName(name.clone()));
            }
            if !keys.insert(key) {
                return Err(RosterError::RepeatedKey(name.clone()));
            }
        }
        Ok(())
    }
}

impl SignedRoster {
    /// The roster, if `service` signed it. The caller still checks that job and owner are the ones it expects.
    pub fn verify(&self, service: &PublicKey) -> Result<Roster, RosterError> {
        service.verify(PURPOSE, &self.body, &self.signature).map_err(|_| RosterError::Signature(*service))?;
        let (&version, encoded) = self.body.split_first().ok_or(RosterError::Malformed)?;
        if version != VERSION {
            return Err(RosterError::Version(version));
        }
        let Ok((roster, [])) = postcard::take_from_bytes::<Roster>(encoded) else {
            return Err(RosterError::Malformed);
        };
        roster.check().map(|()| roster)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn roster() -> Roster {
        let node = |name: &str, key, level| Member { name: name.into(), key: PublicKey([key; 32]), level };
        let nodes = vec![node("a", 1, Assurance::Confidential), node("b", 2, Assurance::Simulated)];
        Roster { job: JobId([9; 16]), owner: PublicKey([8; 32]), nodes }
    }

    fn signed_as_is(body: Vec<u8>, key: &SigningKey) -> SignedRoster {
        SignedRoster { signature: key.sign(PURPOSE, &body), body }
    }

    #[test]
    fn a_signed_roster_opens_and_has_its_weakest_level() {
        let service = SigningKey::generate().unwrap();
        let opened = roster().sign(&service).unwrap().verify(&service.public()).unwrap();
        assert_eq!(opened, roster());
        assert_eq!(opened.level(), Assurance::Simulated);
    }

    #[test]
    fn another_signer_or_any_changed_byte_is_refused() {
        let (service, other) = (SigningKey::generate().unwrap(), SigningKey::generate().unwrap());
        let refusal = Err(RosterError::Signature(service.public()));
        assert_eq!(roster().sign(&other).unwrap().verify(&service.public()), refusal);
        let signed = roster().sign(&service).unwrap();
        for index in 0..signed.body.len() {
            let mut altered = signed.clone();
            altered.body[index] ^= 1;
            assert_eq!(altered.verify(&service.public()), refusal);
        }
    }

    #[test]
    fn a_repeated_key_is_refused_even_when_signed() {
        let service = SigningKey::generate().unwrap();
        let mut twice = roster();
        twice.nodes[1].key = twice.nodes[0].key;
        assert_eq!(twice.sign(&service), Err(RosterError::RepeatedKey("b".into())));
        let signed = signed_as_is(postcard::to_extend(&twice, vec![VERSION]).unwrap(), &service);
        assert_eq!(signed.verify(&service.public()), Err(RosterError::RepeatedKey("b".into())));
    }

    #[test]
    fn bad_names_no_nodes_and_newer_versions_are_refused() {
        let service = SigningKey::generate().unwrap();
        let renamed = |name: &str| {
            let mut roster = roster();
            roster.nodes[1].name = name.into();
            roster.sign(&service)
        };
        assert_eq!(renamed("a"), Err(RosterError::RepeatedName("a".into())));
        assert_eq!(renamed("b\x1b[2J"), Err(RosterError::Name("b\x1b[2J".into())));
        assert_eq!(Roster { nodes: vec![], ..roster() }.sign(&service), Err(RosterError::Size(0)));
        assert_eq!(signed_as_is(vec![2], &service).verify(&service.public()), Err(RosterError::Version(2)));
    }
}
