//! The evidence of a Kitten VM under Hafnium.
//!
//! Before any VM runs, the loader measures the owner, the bundle and each VM's boot key into one PCR, and quotes it.
//! The quote is made once, so freshness comes from the VM, which signs the session's binding with its boot key.

use crate::bytes::{Bytes, Hex};
use crate::error::{Refusal, one_of, require};
use crate::evidence::{Evidence, HafniumEvidence};
use crate::pcr::extend;
use crate::policy::rules::Rules;
use crate::session::{Session, sha256};
use crate::verify::claims::{Claims, Verdict};
use crate::verify::tpm::quote;
use crate::verify::tpm::quote::QuoteKey;
use secmpi_wire::{Assurance, PublicKey};

pub(crate) const PURPOSE: &str = "hafnium evidence";
const LOADERS_PCR: (u32, &str) = (1 << 8, "one of PCR 8 in the SHA-256 bank");

/// The verdict, and the ID of the node's TPM.
pub(crate) fn appraise(
    boot: &HafniumEvidence,
    evidence: &Evidence,
    (session, nonce): (&Session, &[u8; 32]),
    rules: &Rules,
) -> Result<(Verdict, Option<Bytes>), Refusal> {
    let (tpm, allowed) = (Hex(sha256(&boot.attestation_key)), &rules.hafnium);
    let alone = evidence.snp.is_none() && evidence.tpm.is_none() && evidence.tdx.is_none() && evidence.nitro.is_none();
    require!(alone, Format, "Arm evidence mixed with other", "one kind");
    require!(allowed.simulated_tpms.contains(&tpm), Chain, format_args!("TPM {tpm}"), "one of hafnium.simulated_tpms");
    let found = format_args!("a node that obeys [{}]", one_of(&evidence.owners));
    require!(evidence.owners == [session.owner], Owner, found, session.owner);
    check_quote(boot, &session.owner)?;

    let certified = boot.keys.as_chunks().0.contains(&boot.boot_key.0);
    require!(certified, SigningKey, format_args!("boot key {}", boot.boot_key), "one that the loader measured");
    let binding = session.binding(nonce, &evidence.owners, evidence.start);
    let bound = boot.boot_key.verify(PURPOSE, &binding, &boot.signature).is_ok();
    let wanted = "evidence made for this nonce, connection, node key and job; this was replayed or relayed";
    require!(bound, Binding, "a signature over something else", wanted);

    let bundle = format_args!("bundle {}", boot.bundle);
    let claims = Claims { challenge: None, chip: Some(tpm.0[..].into()), measurements: vec![boot.bundle.0[..].into()] };
    claims.check_denied(&rules.deny)?;
    let wanted = format_args!("hafnium.bundles: {}", one_of(&allowed.bundles));
    require!(allowed.bundles.contains(&boot.bundle), Measurement, bundle, wanted);

    // No board gives the loader a root of trust, so no policy can raise this level.
    let (assurance, basis) = (Assurance::Simulated, "Kitten under Hafnium, with a software TPM");
    let found = format_args!("a node that is {assurance} ({basis})");
    require!(assurance >= rules.minimum, Assurance, found, format_args!("at least {}", rules.minimum));
    Ok((Verdict { assurance, image: None, basis: basis.into() }, claims.chip))
}

/// The register must hold the loader's three events and no more: the primary VM, which owns the TPM after the
/// boot, can add events but remove none.
fn check_quote(boot: &HafniumEvidence, owner: &PublicKey) -> Result<(), Refusal> {
    let key = QuoteKey::restricted(&boot.attestation_key)?;
    let (_nonce, digest) = quote::open(&key, (&boot.quote, &boot.quote_signature), LOADERS_PCR)?;
    let events = [sha256(&owner.0), boot.bundle.0, sha256(&boot.keys)];
    let register = events.iter().fold([0; 32], |register, event| extend(&register, event));
    let wanted = "one of this owner, bundle and boot keys";
    require!(digest == sha256(&register), Pcr, "a quote of another boot", wanted);
    Ok(())
}
