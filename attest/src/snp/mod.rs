//! Appraisal of AMD SEV-SNP reports.

pub(crate) mod azure;
mod chain;
mod product;
mod report;
pub(crate) mod rules;
pub(crate) mod vek;

pub(crate) use chain::{Authority, Collateral, Genuine, issued};
pub use product::{Product, Tcb};
pub(crate) use report::{KeyKind, Report, at, policy};
pub(crate) use vek::Vek;

/// Checks the form of a key service's URL. Plain HTTP is allowed, for mirrors: all that it serves is signed.
pub(crate) fn check_key_service(url: &str) -> Result<(), String> {
    let rest = url.strip_prefix("https://").or_else(|| url.strip_prefix("http://")).unwrap_or_default();
    let usable = !rest.is_empty() && rest.bytes().all(|byte| byte.is_ascii_graphic() && !b"?#".contains(&byte));
    usable.then_some(()).ok_or_else(|| format!("{url:?} is not a URL such as https://kdsintf.amd.com"))
}
