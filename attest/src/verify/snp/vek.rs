//! The certificate of the key that signs reports, with AMD's extensions (VCEK and VLEK specifications).

use crate::bytes::{Bytes, is_padded};
use crate::error::{Check, Refusal, require};
use crate::policy::product::{Product, Tcb};
use crate::verify::snp::report::{KeyKind, Report, at};
use crate::x509::Certificate;
use x509_cert::der::asn1::{Ia5StringRef, OctetStringRef};
use x509_cert::der::{Decode, oid::ObjectIdentifier};

/// The extensions' identifiers.
pub(crate) mod oid {
    use super::ObjectIdentifier as Id;

    pub const PRODUCT: Id = Id::new_unwrap("1.3.6.1.4.1.3704.1.2");
    pub const BOOTLOADER: Id = Id::new_unwrap("1.3.6.1.4.1.3704.1.3.1");
    pub const TEE: Id = Id::new_unwrap("1.3.6.1.4.1.3704.1.3.2");
    pub const SNP: Id = Id::new_unwrap("1.3.6.1.4.1.3704.1.3.3");
    pub const MICROCODE: Id = Id::new_unwrap("1.3.6.1.4.1.3704.1.3.8");
    pub const FMC: Id = Id::new_unwrap("1.3.6.1.4.1.3704.1.3.9");
    pub const CHIP: Id = Id::new_unwrap("1.3.6.1.4.1.3704.1.4");
    pub const PROVIDER: Id = Id::new_unwrap("1.3.6.1.4.1.3704.1.5");
}

#[derive(Clone, Debug)]
pub(crate) struct Vek {
    pub certificate: Certificate,
    pub product: Product,
    pub tcb: Tcb,
    pub holder: Holder,
}

#[derive(Clone, Debug)]
pub(crate) enum Holder {
    /// A VCEK, with the chip's ID.
    Chip(Bytes),
    /// A VLEK, with the provider's name.
    Provider(String),
}

impl Vek {
    pub fn parse(certificate: Certificate) -> Result<Self, Refusal> {
        let lacks = |what| {
            let found = format_args!("a certificate for \"{}\" without {what}", certificate.subject());
            Check::Certificate.refusal(found, "a VCEK or VLEK")
        };
        let text = |id| Some(Ia5StringRef::from_der(certificate.extension(id)?).ok()?.to_string());
        let version =
            |id| certificate.extension(id).and_then(|der| u8::from_der(der).ok()).ok_or_else(|| lacks("a TCB"));
        let product: Product =
            text(oid::PRODUCT).and_then(|name| name.parse().ok()).ok_or_else(|| lacks("a known product"))?;
        let tcb = Tcb {
            fmc: (product == Product::Turin).then(|| version(oid::FMC)).transpose()?,
            bootloader: version(oid::BOOTLOADER)?,
            tee: version(oid::TEE)?,
            snp: version(oid::SNP)?,
            microcode: version(oid::MICROCODE)?,
        };
        let holder = match (certificate.extension(oid::CHIP).and_then(|id| chip_id(id, product)), text(oid::PROVIDER)) {
            (Some(chip), None) => Holder::Chip(chip.into()),
            (None, Some(provider)) => Holder::Provider(provider),
            _ => return Err(lacks("either a chip ID or a provider")),
        };
        Ok(Self { certificate, product, tcb, holder })
    }

    pub fn kind(&self) -> KeyKind {
        if self.chip().is_some() { KeyKind::Vcek } else { KeyKind::Vlek }
    }

    pub fn chip(&self) -> Option<&Bytes> {
        if let Holder::Chip(chip) = &self.holder { Some(chip) } else { None }
    }

    pub fn provider(&self) -> Option<&str> {
        if let Holder::Provider(provider) = &self.holder { Some(provider) } else { None }
    }

    /// Checks that this is the certificate for the key, product, firmware and chip that `report` names.
    pub fn check_describes(&self, report: &Report) -> Result<(), Refusal> {
        let (kind, named) = (self.kind().name(), report.key_kind().name());
        require!(
            kind == named,
            SigningKey,
            format_args!("a {kind}"),
            format_args!("the {named} that the report names")
        );
        if let Some([family, model, _]) = report.cpuid() {
            require!(
                Product::of_cpuid(family, model) == Some(self.product),
                Certificate,
                format_args!("a {kind} for {}", self.product),
                format_args!("one for the report's processor, family {family:#x} model {model:#x}"),
            );
        }
        // A masked ID leaves the signature to show that the chip is the certificate's.
        if let (Some(chip), Some(id)) = (self.chip(), report.chip_id()) {
            require!(
                is_padded(chip, &id.0),
                Certificate,
                format_args!("a VCEK for chip {chip}"),
                format_args!("chip {id}")
            );
        }
        let reported = report.tcb(self.product, at::REPORTED_TCB)?;
        let found = format_args!("a {kind} for TCB {}", self.tcb);
        require!(self.tcb == reported, Certificate, found, format_args!("the reported TCB, {reported}"));
        Ok(())
    }
}

/// AMD has issued the ID both bare and inside an OCTET STRING.
fn chip_id(extension: &[u8], product: Product) -> Option<&[u8]> {
    let wrapped = OctetStringRef::from_der(extension).ok().map(|inner| inner.as_bytes());
    [Some(extension), wrapped].into_iter().flatten().find(|id| id.len() == product.chip_id_bytes())
}
