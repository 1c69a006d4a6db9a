//! What a trust domain was created with. A quote is genuine whatever these say, but no policy accepts every setting.

use crate::bytes::Hex;
use crate::error::{Refusal, require};
use dcap_qvl::quote::TDAttributes;

/// `dcap-qvl` judges the attributes last, once it has checked every signature and chain, and it cannot be told to
/// pass these. They are its exact words.
const LIBRARY_OBJECTIONS: [&str; 4] = [
    "Reserved bits in TD attributes are set",
    "TD migration is enabled",
    "SERVTD_EXT is enabled",
    "SEPT_VE_DISABLE is not enabled",
];

/// Whether the library found the quote genuine, and objected only to what [`check`] refuses too.
pub(super) fn is_only_objection(error: &anyhow::Error) -> bool {
    LIBRARY_OBJECTIONS.contains(&error.root_cause().to_string().as_str())
}

/// `service_td` is the digest of the service TDs that are bound to the guest, if any are.
pub(super) fn check(bits: [u8; 8], service_td: Option<Hex<48>>) -> Result<(), Refusal> {
    let attributes = TDAttributes::parse(bits).expect("any eight bytes can be parsed");
    let bits = Hex(bits);
    require!(
        !attributes.sec.migratable,
        Migration,
        format_args!("a guest that its host can export (attributes {bits})"),
        "MIGRATABLE clear",
    );
    let digest = service_td.map(|digest| format!(" (MRSERVICETD {digest})")).unwrap_or_default();
    require!(
        service_td.is_none() && !attributes.sec.servtd_ext,
        Migration,
        format_args!("a guest with a service TD{digest}, which has access to its state and which no policy names"),
        "one that its host started without a migration TD or another service TD",
    );
    require!(
        attributes.sec.sept_ve_disable,
        Attributes,
        format_args!("a guest in which its host can cause an exception at any access to memory (attributes {bits})"),
        "SEPT_VE_DISABLE set; QEMU's option is sept-ve-disable=on",
    );
    require!(
        attributes.reserved == 0,
        Attributes,
        format_args!("attributes with bits that this secmpi does not know ({bits})"),
        "the reserved bits clear",
    );
    Ok(())
}
