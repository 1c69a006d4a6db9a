//! Recognises what a processor or a cloud has signed, from its bytes alone.

use crate::bytes::Bytes;
use crate::error::{Error, Result};
use crate::verify::azure::{self, Inner};
use crate::verify::snp::report::Report;
use crate::verify::snp::table::table_entries;
use crate::x509;
use secmpi_config::files;
use std::path::Path;

/// A GUID, an offset and a length. A table ends with an entry of zeros.
const TABLE_ENTRY_BYTES: usize = 24;

pub(crate) enum Signed {
    /// With the runtime claims, if it came inside an HCL report.
    Snp {
        report: Bytes,
        claims: Option<Bytes>,
        /// The entries of the host's certificate table, if that followed the report.
        host_table: Vec<Bytes>,
    },
    Tdx(Bytes),
    Nitro(Bytes),
}

pub(crate) fn read_report(path: &Path) -> Result<Signed> {
    let bytes = binary(path)?;
    Ok(match bytes[..] {
        [b'H', b'C', b'L', b'A', ..] => match azure::split(&bytes)? {
            (Inner::Snp(report), claims) => {
                Signed::Snp { report: report.into(), claims: Some(claims.into()), host_table: Vec::new() }
            }
            (Inner::Tdx(_), _) => {
                let advice =
                    "a TDX paravisor's report is not signed: pass it as --hcl-report, and its quote as --report";
                return Err(Error::file(path, advice));
            }
        },
        // A version of two bytes, ECDSA on P-256, and TDX. An SNP report's version has four.
        [_, 0, 2, 0, 0x81, 0, 0, 0, ..] => Signed::Tdx(bytes),
        // A CBOR array of four, with or without the tag of COSE_Sign1.
        [0x84, ..] | [0xd2, 0x84, ..] => Signed::Nitro(bytes),
        _ => snp_report(bytes),
    })
}

/// An extended report is followed by the host's certificate table, which is all zeros if the host has none. Anything
/// else after a report is left on it, for the check of its format to refuse.
fn snp_report(bytes: Bytes) -> Signed {
    let (report, rest) = bytes.split_at(bytes.len().min(Report::BYTES));
    let host_table = table_entries(rest);
    let is_empty_table = rest.len() >= TABLE_ENTRY_BYTES && rest.iter().all(|&byte| byte == 0);
    let has_table = is_empty_table || !host_table.is_empty();
    let report = if has_table { report.into() } else { bytes.clone() };
    Signed::Snp { report, claims: None, host_table }
}

pub(super) fn binary(path: &Path) -> Result<Bytes> {
    match x509::unarmor(&files::read(path)?).map(<[Vec<u8>; 1]>::try_from) {
        Ok(Ok([bytes])) => Ok(Bytes(bytes)),
        Ok(Err(_)) => Err(Error::file(path, "it holds several PEM blocks, and one is needed")),
        Err(cause) => Err(Error::file(path, cause)),
    }
}
