//! What genuine evidence of any kind says, for people and as JSON.

use crate::error::printable;
use crate::service::saved::snp_fields::SnpFields;
use crate::verify::facts::Facts;
use crate::verify::nitro::Document;
use crate::verify::tdx::TrustDomain;
use serde::Serialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::fmt;

/// The fields of genuine evidence. Display gives a table, and serde the same fields.
#[derive(Clone, Debug, Serialize)]
pub struct Inspection {
    kind: &'static str,
    #[serde(flatten)]
    snp: Option<SnpFields>,
    #[serde(flatten)]
    fields: BTreeMap<&'static str, Value>,
}

impl Inspection {
    pub(super) fn new(facts: &Facts) -> Option<Self> {
        let (kind, snp, fields) = match (&facts.snp, &facts.tdx, &facts.nitro) {
            (Some(genuine), ..) => ("sev-snp", Some(SnpFields::new(genuine)), BTreeMap::new()),
            (_, Some(domain), _) => ("tdx", None, tdx_fields(domain)),
            (.., document) => ("nitrotpm", None, nitro_fields(document.as_ref()?)),
        };
        Some(Self { kind, snp, fields })
    }
}

fn tdx_fields(domain: &TrustDomain) -> BTreeMap<&'static str, Value> {
    let (report, digits) = (&domain.report, |bytes: &[u8]| json!(hex::encode(bytes)));
    BTreeMap::from([
        ("advisory_ids", json!(domain.advisories)),
        ("attributes", digits(&report.td_attributes)),
        ("chip_id", json!(domain.chip)),
        ("debug", json!(domain.is_debug())),
        ("fmspc", json!(domain.family.fmspc)),
        ("measurement", digits(&report.mr_td)),
        ("mrconfigid", digits(&report.mr_config_id)),
        ("mrowner", digits(&report.mr_owner)),
        ("mrownerconfig", digits(&report.mr_owner_config)),
        ("mrseam", digits(&report.mr_seam)),
        ("quote_version", json!(domain.version)),
        ("report_data", digits(&report.report_data)),
        ("rtmrs", json!(domain.rtmrs())),
        ("service_td", json!(domain.service_td)),
        ("tcb_status", json!(domain.tcb_status)),
        ("tee_tcb_svn", digits(&report.tee_tcb_svn)),
        ("xfam", digits(&report.xfam)),
    ])
}

fn nitro_fields(document: &Document) -> BTreeMap<&'static str, Value> {
    BTreeMap::from([
        ("instance", json!(document.instance())),
        ("made", json!(document.made)),
        ("module_id", json!(document.module)),
        ("nonce", json!(document.nonce)),
        ("pcrs", json!(document.pcrs)),
        ("public_key", json!(document.public_key)),
        ("user_data", json!(document.user_data)),
    ])
}

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut row = |name: &str, value: &Value| {
            writeln!(f, "{:<16}{}", name.replace('_', " "), value.as_str().map_or(value.to_string(), printable))
        };
        row("kind", &json!(self.kind))?;
        for (name, value) in &self.fields {
            match value.as_array() {
                Some(items) => (0..)
                    .zip(items)
                    .try_for_each(|(index, item)| row(&format!("{} {index}", &name[..name.len() - 1]), item))?,
                None => row(name, value)?,
            }
        }
        self.snp.iter().try_for_each(|fields| fields.fmt(f))
    }
}
