//! AMD SEV-SNP reports.

pub(crate) mod chain;
pub(crate) mod report;
pub(crate) mod rules;
pub(crate) mod table;
pub(crate) mod vek;
