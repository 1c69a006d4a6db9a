//! A stand-in for AMD and its processors.

use crate::bytes::Bytes;
use crate::collect::device::{Collected, SnpDevice};
use crate::evidence::SnpEvidence;
use crate::policy::image::GUEST_FIRMWARE;
use crate::policy::product::Product;
use crate::session::owners_digest;
use crate::synthetic::der::{self, Issuer, in_days};
use crate::verify::snp::report::{Report, at, policy};
use crate::verify::snp::rules::ALIAS_CHECK_COMPLETE;
use crate::verify::snp::vek::oid;
use crate::x509;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P384_SHA384_FIXED_SIGNING as P384, EcdsaKeyPair};
use secmpi_wire::{PublicKey, random};
use serde::{Deserialize, Serialize};

/// Names a file, which holds a saved [`Guest`], that an agent then takes for its processor.
pub const VARIABLE: &str = "SECMPI_SYNTHETIC_SNP";
pub const MEASUREMENT: [u8; 48] = [0x4d; 48];

/// A root key, and the key that certifies chips.
pub struct Maker {
    pub(crate) root: Issuer,
    pub(crate) chips: Issuer,
}

/// A guest on one processor: its report but for data and signature, the key that signs it, and its host's table.
#[derive(Clone, Serialize, Deserialize)]
pub struct Guest {
    pub(crate) report: Bytes,
    key: Bytes,
    pub(crate) host_table: Vec<Bytes>,
}

impl Maker {
    /// Makes RSA keys of 4096 bits as AMD does if `full_size`, and else quicker ones.
    pub fn new(full_size: bool) -> Self {
        let root = Issuer::new("ARK-Synthetic", 1, full_size, None);
        Self { chips: Issuer::new("SEV-Synthetic", 2, full_size, Some(&root)), root }
    }

    /// Its two certificates, in PEM.
    pub fn roots(&self) -> String {
        [&self.root, &self.chips].map(|issuer| x509::pem("CERTIFICATE", &issuer.certificate)).concat()
    }

    /// A policy that takes this maker for AMD and admits its guests as they are made.
    pub fn policy(&self) -> String {
        let roots = self.roots();
        let tcb = "bootloader = 3, tee = 1, snp = 20, microcode = 200";
        format!(
            "version = 1\nminimum = \"confidential\"\n\n[[image]]\nname = \"synthetic\"\nsnp_covers = \"kernel\"\n\
             snp_firmware = \"{GUEST_FIRMWARE}\"\n\
             snp_measurements = [\"{}\"]\n\n[snp]\nsynthetic_roots = ['''\n{roots}''']\n\
             minimum_tcb.milan = {{ {tcb} }}\nminimum_tcb.genoa = {{ {tcb} }}\nminimum_tcb.turin = {{ fmc = 2, {tcb} }}\n",
            hex::encode(MEASUREMENT)
        )
    }

    /// A guest of `owners` on a new processor, whose host supplies the VCEK and a fresh revocation list.
    pub fn guest(&self, product: Product, owners: &[PublicKey]) -> Guest {
        let key = EcdsaKeyPair::generate_pkcs8(&P384, &SystemRandom::new()).expect("a key");
        let mut guest =
            Guest { report: Bytes(vec![0; Report::BYTES]), key: key.as_ref().into(), host_table: Vec::new() };
        let (cpuid, tcb) = match product {
            Product::Milan => ([0x19, 0x01, 1], [3, 1, 0, 0, 0, 0, 20, 200]),
            Product::Genoa => ([0x19, 0x11, 1], [3, 1, 0, 0, 0, 0, 20, 200]),
            Product::Turin => ([0x1a, 0x02, 1], [2, 3, 1, 20, 0, 0, 0, 200]),
        };
        guest.set(at::VERSION, &[5]);
        guest.set(at::POLICY, &policy::ALWAYS_SET.to_le_bytes());
        guest.set(at::SIGNATURE_ALGORITHM, &[1]);
        guest.set(at::PLATFORM_INFO, &ALIAS_CHECK_COMPLETE.to_le_bytes());
        guest.set(at::MEASUREMENT, &MEASUREMENT);
        guest.set(at::HOST_DATA, &owners_digest(owners));
        guest.set(at::CPUID, &cpuid);
        guest.set(at::CHIP_ID, &random::<64>()[..product.chip_id_bytes()]);
        for offset in [at::CURRENT_TCB, at::REPORTED_TCB, at::COMMITTED_TCB, at::LAUNCH_TCB] {
            guest.set(offset, &tcb);
        }
        guest.host_table = vec![guest.certificate(&self.chips, product, None), self.crl(-1..30, &[])];
        guest
    }

    /// A revocation list that is fresh on these days, counted from now.
    pub(crate) fn crl(&self, days: std::ops::Range<i64>, revoked: &[&Issuer]) -> Bytes {
        Bytes(self.root.crl(in_days(days.start), in_days(days.end), revoked))
    }
}

impl Guest {
    /// Changes the bytes of its reports at `offset`.
    pub fn set(&mut self, offset: usize, bytes: &[u8]) {
        self.report.0[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    /// The ID of its processor in hex, as a policy lists it.
    pub fn chip(&self) -> String {
        hex::encode(&self.report[at::CHIP_ID..][..64])
    }

    /// A certificate for its key and reported TCB: a VCEK, or with a provider's name a VLEK.
    pub(crate) fn certificate(&self, issuer: &Issuer, product: Product, provider: Option<&str>) -> Bytes {
        let tcb = crate::policy::product::Tcb::parse(
            product,
            *self.report[at::REPORTED_TCB..].first_chunk().expect("8 bytes"),
        )
        .expect("a TCB");
        let versions = [
            (oid::BOOTLOADER, tcb.bootloader),
            (oid::TEE, tcb.tee),
            (oid::SNP, tcb.snp),
            (oid::MICROCODE, tcb.microcode),
        ];
        let versions = versions.into_iter().chain(tcb.fmc.map(|fmc| (oid::FMC, fmc)));
        let mut extensions: Vec<_> = versions.map(|(id, version)| (id, der::integer(version))).collect();
        extensions.push((oid::PRODUCT, der::text(&format!("{product}-B0"))));
        extensions.push(match provider {
            Some(provider) => (oid::PROVIDER, der::text(provider)),
            None => (oid::CHIP, self.report[at::CHIP_ID..][..product.chip_id_bytes()].to_vec()),
        });
        Bytes(issuer.certify(&self.key(), &extensions))
    }

    fn key(&self) -> EcdsaKeyPair {
        EcdsaKeyPair::from_pkcs8(&P384, &self.key).expect("a P-384 key")
    }
}

impl SnpDevice for Guest {
    fn report(&self, data: &[u8; 64]) -> Collected<SnpEvidence> {
        let mut signed = self.clone();
        signed.set(at::REPORT_DATA, data);
        let signature = self.key().sign(&SystemRandom::new(), &signed.report[..at::SIGNATURE_R]).expect("a signature");
        for (offset, number) in [at::SIGNATURE_R, at::SIGNATURE_S].into_iter().zip(signature.as_ref().chunks(48)) {
            signed.set(offset, &number.iter().rev().copied().collect::<Vec<u8>>());
        }
        Ok(SnpEvidence { report: signed.report, host_table: signed.host_table })
    }
}
