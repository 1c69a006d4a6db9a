//! The way in for the fuzz targets `tdx` and `nitro`. The vendors' stand-ins sign what they are given, so that it
//! reaches the code behind a signature.

use crate::bytes::Bytes;
use crate::collect::device::TdxDevice;
use crate::evidence::{IntelCollateral, TdxEvidence};
use crate::policy::rules::Policy;
use crate::synthetic::nitro::{Aws, Instance};
use crate::synthetic::tdx::{Domain, Intel, at};
use crate::time::Time;
use crate::verify::nitro::Document;
use crate::verify::tdx::TrustDomain;
use coset::{CborSerializable, CoseSign1};
use std::sync::LazyLock;

struct StandIns {
    /// It trusts both stand-ins, and each of their platforms.
    policy: Policy,
    domain: Domain,
    collateral: IntelCollateral,
    instance: Instance,
}

static STAND_INS: LazyLock<StandIns> = LazyLock::new(|| {
    let intel = Intel::default();
    let aws = Aws::default();
    let roots = intel.root() + &aws.root();
    let policy = format!("version = 1\nsynthetic_vendors = ['''{roots}''']\ntdx.chips = 'any'");
    StandIns {
        policy: Policy::parse(&policy).expect("a valid policy"),
        domain: intel.guest(&[]),
        collateral: intel.collateral("UpToDate", -1..30),
        instance: aws.instance("i-01", &[]),
    }
});

/// Takes the first two bytes of `edit` for an offset, and changes `original` there by the rest, bit for bit.
fn edited(original: &[u8], edit: &[u8]) -> Vec<u8> {
    let mut bytes = original.to_vec();
    if let Some((offset, changes)) = edit.split_first_chunk() {
        let offset = usize::from(u16::from_le_bytes(*offset)) % original.len();
        for (byte, change) in bytes[offset..].iter_mut().zip(changes) {
            *byte ^= change;
        }
    }
    bytes
}

/// Tries `bytes` as a quote, as collateral, as a change to a genuine quote, and as the body of one.
pub fn tdx(bytes: &[u8]) {
    let StandIns { policy: Policy(rules), domain, collateral, .. } = &*STAND_INS;
    let verify = |quote: &[u8], collateral: &IntelCollateral| {
        let evidence =
            TdxEvidence { quote: quote.into(), event_log: Bytes::default(), collateral: Some(collateral.clone()) };
        TrustDomain::verify(&evidence, rules, Time::now())
    };
    let quote_of = |domain: &Domain| domain.quote(&[0; 64]).expect("a quote").quote;
    let genuine = quote_of(domain);
    let original = verify(&genuine, collateral).expect("the genuine quote passes");

    for quote in [bytes, &edited(&genuine, bytes)] {
        if let Ok(accepted) = verify(quote, collateral) {
            assert_eq!((accepted.report, accepted.chip), (original.report, original.chip), "a forgery passed");
        }
    }
    if let Ok(other) = serde_json::from_slice(bytes) {
        assert!(verify(&genuine, &other).is_err(), "collateral that Intel did not sign passed");
    }

    let mut guest = domain.clone();
    guest.set(at::ATTRIBUTES, &bytes[..bytes.len().min(at::REPORT_DATA - at::ATTRIBUTES)]);
    if let Ok(signed) = verify(&quote_of(&guest), collateral)
        && signed.check(&rules.tdx, true).is_ok()
    {
        let [debug, sept_ve_disable, migratable] = [1 << 0, 1 << 28, 1 << 29];
        let attributes = u64::from_le_bytes(signed.report.td_attributes);
        assert_eq!(attributes & (debug | sept_ve_disable | migratable), sept_ve_disable, "an unsafe guest passed");
    }
}

/// Tries `bytes` as a document, as a change to a genuine one, and as a change to a payload that is then signed.
pub fn nitro(bytes: &[u8]) {
    let StandIns { policy: Policy(rules), instance, .. } = &*STAND_INS;
    let verify = |document: &[u8]| Document::verify(document, rules, Time::now());
    let genuine = instance.document(b"nonce", b"key");
    let original = verify(&genuine).expect("the genuine document passes");

    for document in [bytes, &edited(&genuine, bytes)] {
        if let Ok(accepted) = verify(document) {
            assert!(accepted.pcrs == original.pcrs && accepted.nonce == original.nonce, "a forgery passed");
        }
    }
    let payload = CoseSign1::from_slice(&genuine).expect("COSE").payload.expect("a payload");
    if let Ok(signed) = verify(&instance.sign(edited(&payload, bytes))) {
        assert!(signed.check(&rules.aws).is_err(), "an instance passed that the policy does not list");
    }
}

#[cfg(test)]
mod tests {
    /// The targets hold their own assertions. This shows that their stand-ins are accepted, so that they reach anything.
    #[test]
    fn both_targets_take_a_few_inputs() {
        for input in [&b""[..], &[0, 0, 0], &[0xf0, 0, 1], &[0, 0, 0, 0x10], &[0xff; 700]] {
            super::tdx(input);
            super::nitro(input);
        }
    }
}
