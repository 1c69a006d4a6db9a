//! The measuring loader. It runs at EL2 before Hafnium: it checks the owner's signature on the bundle, measures it,
//! and leaves each secondary a key that the TPM has quoted, in memory that Hafnium takes from the primary.
#![no_std]
#![no_main]

mod machine;
mod start;
mod tis;

use ed25519_dalek::{Signature, SigningKey, VerifyingKey};
use machine::say;
use secmpi_boot::bundle::{self, Bundle, BundleError, MAX_SECONDARIES};
use secmpi_boot::handover::{self, Handover, PCR};
use secmpi_boot::tpm::{Tpm, TpmError};
use sha2::{Digest, Sha256};

/// What `secmpi_wire` puts before the data that it signs for `bundle::SIGNATURE_PURPOSE`.
const SIGNED_PREFIX: &[u8; 18] = b"secmpi arm bundle\0";

#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error(transparent)]
    Bundle(#[from] BundleError),
    #[error("the bundle is altered, or not signed by this node's owner")]
    Signature,
    #[error(transparent)]
    Tpm(#[from] TpmError),
    #[error("the processor gives no entropy; it needs RNDR (FEAT_RNG)")]
    Entropy,
}

/// Where the start-up code goes once it has wiped the stack.
#[repr(C)]
struct Next {
    argument: u64,
    entry: u64,
}

extern "C" fn main() -> Next {
    load().unwrap_or_else(|refusal| {
        say(format_args!("refused: {refusal}"));
        machine::power_off()
    })
}

fn load() -> Result<Next, Refusal> {
    let owner = machine::owner();
    let (body, signature) = bundle::split(machine::bundle_area())?;
    let digest: [u8; 32] = Sha256::digest(body).into();
    verify(&owner, &digest, &signature)?;
    let bundle = Bundle::parse(body)?;
    for (address, data) in bundle.segments() {
        // SAFETY: `Bundle::parse` has checked that the place is clear of the loader and the bundle.
        unsafe { machine::write(address, data) };
    }
    // Last, so that no segment can land on a key.
    certify(&bundle, owner, digest)?;
    say(format_args!("verified and measured the bundle"));
    Ok(Next { argument: bundle.argument, entry: bundle.entry })
}

fn verify(owner: &[u8; 32], digest: &[u8; 32], signature: &[u8; 64]) -> Result<(), Refusal> {
    let mut text = [0; SIGNED_PREFIX.len() + 32];
    let (prefix, data) = text.split_at_mut(SIGNED_PREFIX.len());
    prefix.copy_from_slice(SIGNED_PREFIX);
    data.copy_from_slice(digest);
    VerifyingKey::from_bytes(owner)
        .and_then(|key| key.verify_strict(&text, &Signature::from_bytes(signature)))
        .map_err(|_| Refusal::Signature)
}

/// Makes the secondaries' keys, measures the boot with them, and writes the handover pages.
fn certify(bundle: &Bundle, owner: [u8; 32], digest: [u8; 32]) -> Result<(), Refusal> {
    let count = bundle.handovers().count();
    let (mut seeds, mut keys) = ([[0; 32]; MAX_SECONDARIES], [[0; 32]; MAX_SECONDARIES]);
    for (seed, key) in seeds.iter_mut().zip(&mut keys).take(count) {
        *seed = machine::random().ok_or(Refusal::Entropy)?;
        *key = SigningKey::from_bytes(seed).verifying_key().to_bytes();
    }
    let keys = keys[..count].as_flattened();

    let mut tpm = tis::Tis::open()?;
    tpm.start()?;
    for event in [Sha256::digest(owner).into(), digest, Sha256::digest(keys).into()] {
        tpm.extend(PCR, &event)?;
    }
    let (mut key_buffer, mut quote_buffer) = ([0; _], [0; _]);
    let key = tpm.attestation_key(&mut key_buffer)?;
    let (quote, signature) = tpm.quote(&key, PCR, &mut quote_buffer)?;

    for (address, seed) in bundle.handovers().zip(&seeds) {
        let mut page = [0; handover::SIZE];
        Handover { seed, owner, bundle: digest, keys, attestation_key: key.public, quote, signature }
            .write(&mut page)
            .ok_or(TpmError::Malformed)?;
        // SAFETY: `Bundle::parse` has checked that the page is clear of the loader and the bundle.
        unsafe { machine::write(address, &page) };
    }
    Ok(())
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    say(format_args!("refused: {info}"));
    machine::power_off()
}
