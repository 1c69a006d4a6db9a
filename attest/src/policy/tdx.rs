//! The `[tdx]` table of a policy.

use crate::bytes::Hex;
use crate::policy::list::{Allowed, listed};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct TdxRules {
    #[serde(deserialize_with = "listed")]
    pub tcb_statuses: Vec<TcbStatus>,
    /// The platforms' PPIDs.
    #[serde(skip_serializing_if = "Allowed::is_unset")]
    pub chips: Allowed<Hex<16>>,
    pub bundle: Option<PathBuf>,
    pub key_service: Option<String>,
}

/// Intel's verdicts on a platform's firmware, by Intel's names. No policy can accept `Revoked`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum TcbStatus {
    UpToDate,
    SWHardeningNeeded,
    ConfigurationNeeded,
    ConfigurationAndSWHardeningNeeded,
    OutOfDate,
    OutOfDateConfigurationNeeded,
    TDRelaunchAdvised,
    TDRelaunchAdvisedConfigurationNeeded,
}

impl Default for TdxRules {
    fn default() -> Self {
        Self { tcb_statuses: vec![TcbStatus::UpToDate], chips: Allowed::default(), bundle: None, key_service: None }
    }
}
