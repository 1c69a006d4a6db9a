//! An owner's word that a node may have the other nodes of its job attested, while the owner is away.

use secmpi_wire::{JobId, PublicKey, Signature, SigningKey};
use serde::{Deserialize, Serialize};

const PURPOSE: &str = "mandate";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mandate {
    pub owner: PublicKey,
    pub job: JobId,
    pub signature: Signature,
}

fn text(job: JobId, deputy: &PublicKey) -> Vec<u8> {
    [&job.0[..], &deputy.0].concat()
}

impl Mandate {
    /// It needs no date: a node's key ends with its job.
    pub fn new(owner: &SigningKey, job: JobId, deputy: &PublicKey) -> Self {
        Self { owner: owner.public(), job, signature: owner.sign(PURPOSE, &text(job, deputy)) }
    }

    pub(super) fn is_for(&self, deputy: &PublicKey) -> bool {
        self.owner.verify(PURPOSE, &text(self.job, deputy), &self.signature).is_ok()
    }
}
