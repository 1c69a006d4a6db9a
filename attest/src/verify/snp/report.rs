//! The ATTESTATION_REPORT structure (SEV-SNP firmware ABI, section 7.3), read in place from its signed bytes.

use crate::bytes::Hex;
use crate::error::{Check, Refusal, require};
use crate::policy::product::{Product, Tcb};
use aws_lc_rs::signature::{ECDSA_P384_SHA384_FIXED, UnparsedPublicKey};
use std::ops::Range;

/// Offsets into a report.
pub(crate) mod at {
    pub const VERSION: usize = 0x00;
    pub const POLICY: usize = 0x08;
    pub const VMPL: usize = 0x30;
    pub const SIGNATURE_ALGORITHM: usize = 0x34;
    pub const CURRENT_TCB: usize = 0x38;
    pub const PLATFORM_INFO: usize = 0x40;
    pub const KEY_INFO: usize = 0x48;
    pub const REPORT_DATA: usize = 0x50;
    pub const MEASUREMENT: usize = 0x90;
    pub const HOST_DATA: usize = 0xc0;
    pub const ID_KEY_DIGEST: usize = 0xe0;
    pub const REPORTED_TCB: usize = 0x180;
    pub const CPUID: usize = 0x188;
    pub const CHIP_ID: usize = 0x1a0;
    pub const COMMITTED_TCB: usize = 0x1e0;
    pub const FIRMWARE: usize = 0x1e8;
    pub const LAUNCH_TCB: usize = 0x1f0;
    pub const LAUNCH_MITIGATIONS: usize = 0x1f8;
    pub const CURRENT_MITIGATIONS: usize = 0x200;
    pub const SIGNATURE_R: usize = 0x2a0;
    pub const SIGNATURE_S: usize = 0x2e8;
}

/// Bits of the guest policy (section 4.3).
pub(crate) mod policy {
    pub const SMT: u64 = 1 << 16;
    pub const ALWAYS_SET: u64 = 1 << 17;
    pub const MIGRATE_MA: u64 = 1 << 18;
    pub const DEBUG: u64 = 1 << 19;
    pub const SINGLE_SOCKET: u64 = 1 << 20;
    pub const DEFINED: u64 = (1 << 26) - 1;
}

/// Which key signed a report: the chip's own, or one that AMD gave to a cloud provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KeyKind {
    Vcek,
    Vlek,
}

/// A well-formed report, whose signature may not have been checked.
#[derive(Clone, Debug)]
pub(crate) struct Report(Box<[u8; Self::BYTES]>);

impl Report {
    pub const BYTES: usize = 1184;

    pub fn parse(bytes: &[u8]) -> Result<Self, Refusal> {
        let length = |_| Check::Format.refusal(format_args!("a report of {} bytes", bytes.len()), Self::BYTES);
        let report = Self(Box::new(bytes.try_into().map_err(length)?));
        let (version, algorithm) = (report.version(), report.u32(at::SIGNATURE_ALGORITHM));
        require!((2..=5).contains(&version), Format, format_args!("report version {version}"), "2 to 5");
        require!(algorithm == 1, Format, format_args!("signature algorithm {algorithm}"), "1, ECDSA P-384");
        let set = report.reserved().into_iter().flatten().find(|&offset| report.0[offset] != 0);
        require!(set.is_none(), Format, format_args!("reserved byte {:#x} set", set.unwrap_or_default()), "zero");
        let (bits, key_info) = (report.policy(), report.u32(at::KEY_INFO));
        let defined = bits & policy::ALWAYS_SET != 0 && bits & !policy::DEFINED == 0;
        require!(defined, Format, format_args!("guest policy {bits:#x}"), "bit 17 set and bits 26 to 63 clear");
        require!(key_info >> 5 == 0, Format, format_args!("key information {key_info:#x}"), "bits 5 to 31 clear");
        // Bit 1 masks the chip's key, and signing key 7 means none. Either way the report is not signed.
        let signed = key_info & 2 == 0 && key_info >> 2 <= 1;
        require!(
            signed,
            SigningKey,
            format_args!("key information {key_info:#x}"),
            "a report signed by a VCEK or VLEK"
        );
        Ok(report)
    }

    fn reserved(&self) -> [Range<usize>; 7] {
        let after_cpuid = if self.version() >= 3 { at::CPUID + 3 } else { at::CPUID };
        let after_vectors = if self.version() >= 5 { at::CURRENT_MITIGATIONS + 8 } else { at::LAUNCH_MITIGATIONS };
        [
            at::KEY_INFO + 4..at::REPORT_DATA,
            after_cpuid..at::CHIP_ID,
            at::FIRMWARE + 3..at::FIRMWARE + 4,
            at::FIRMWARE + 7..at::LAUNCH_TCB,
            after_vectors..at::SIGNATURE_R,
            at::SIGNATURE_R + 48..at::SIGNATURE_S,
            at::SIGNATURE_S + 48..Self::BYTES,
        ]
    }

    pub fn is_signed_by(&self, point: &[u8]) -> bool {
        let numbers: [[u8; 48]; 2] = [at::SIGNATURE_R, at::SIGNATURE_S].map(|offset| self.field(offset));
        let big_endian: Vec<u8> = numbers.iter().flat_map(|number| number.iter().rev()).copied().collect();
        UnparsedPublicKey::new(&ECDSA_P384_SHA384_FIXED, point).verify(&self.0[..at::SIGNATURE_R], &big_endian).is_ok()
    }

    pub fn field<const N: usize>(&self, offset: usize) -> [u8; N] {
        *self.0[offset..].first_chunk().expect("fields lie within the report")
    }

    fn u32(&self, offset: usize) -> u32 {
        u32::from_le_bytes(self.field(offset))
    }

    pub fn u64(&self, offset: usize) -> u64 {
        u64::from_le_bytes(self.field(offset))
    }

    pub fn version(&self) -> u32 {
        self.u32(at::VERSION)
    }

    pub fn policy(&self) -> u64 {
        self.u64(at::POLICY)
    }

    pub fn vmpl(&self) -> u32 {
        self.u32(at::VMPL)
    }

    pub fn key_kind(&self) -> KeyKind {
        if self.u32(at::KEY_INFO) >> 2 == 0 { KeyKind::Vcek } else { KeyKind::Vlek }
    }

    pub fn report_data(&self) -> Hex<64> {
        Hex(self.field(at::REPORT_DATA))
    }

    pub fn measurement(&self) -> Hex<48> {
        Hex(self.field(at::MEASUREMENT))
    }

    pub fn host_data(&self) -> Hex<32> {
        Hex(self.field(at::HOST_DATA))
    }

    /// None if the host masks it.
    pub fn chip_id(&self) -> Option<Hex<64>> {
        Some(Hex(self.field(at::CHIP_ID))).filter(|id| id.0 != [0; 64])
    }

    /// Family, model and stepping, from version 3.
    pub fn cpuid(&self) -> Option<[u8; 3]> {
        (self.version() >= 3).then(|| self.field(at::CPUID))
    }

    /// The vectors at launch and now, from version 5.
    pub fn mitigations(&self) -> Option<[u64; 2]> {
        (self.version() >= 5).then(|| [at::LAUNCH_MITIGATIONS, at::CURRENT_MITIGATIONS].map(|offset| self.u64(offset)))
    }

    pub fn tcb(&self, product: Product, offset: usize) -> Result<Tcb, Refusal> {
        Tcb::parse(product, self.field(offset))
    }
}

impl KeyKind {
    pub fn name(self) -> &'static str {
        if self == Self::Vcek { "VCEK" } else { "VLEK" }
    }

    /// The name of the AMD key that certifies keys of this kind.
    pub fn issuer(self) -> &'static str {
        if self == Self::Vcek { "ASK" } else { "ASVK" }
    }
}
