//! What Google says of a VM in the certificate of its vTPM's attestation key.

use crate::policy::rules::Rules;
use crate::x509::Certificate;
use x509_cert::der::asn1::{AnyRef, Utf8StringRef};
use x509_cert::der::oid::ObjectIdentifier;
use x509_cert::der::{Decode, Tag, TagNumber, Tagged};

/// The SHA-256 of the certificate of "EK/AK CA Root".
const ROOT: &str = "594759594b9b61524f6c8ef668f7177f7b9066bc0674f2f49fe9e052be78beb2";
/// Zone, project number, project ID, instance number, instance name, and security properties.
pub(crate) const INSTANCE: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.11129.2.1.21");
const IS_PRODUCTION: Tag = Tag::ContextSpecific { constructed: true, number: TagNumber::N1 };

pub(crate) fn is_root(certificate: &Certificate, rules: &Rules) -> bool {
    rules.is_pinned(certificate, ROOT)
}

/// The ID of the VM's project. Only that of a VM in production means a customer's.
pub(super) fn project(certificate: &Certificate) -> Option<String> {
    let fields = Vec::<AnyRef>::from_der(certificate.extension(INSTANCE)?).ok()?;
    let properties = Vec::<AnyRef>::from_der(fields.get(5)?.value()).ok()?;
    let production = bool::from_der(properties.iter().find(|field| field.tag() == IS_PRODUCTION)?.value()).ok()?;
    fields[2].decode_as::<Utf8StringRef>().ok().filter(|_| production).map(|id| id.to_string())
}
