//! What a genuine SNP report says, for people and as JSON.

use crate::bytes::Hex;
use crate::policy::product::Tcb;
use crate::verify::snp::chain::Genuine;
use crate::verify::snp::report::{at, policy};
use serde::Serialize;
use std::fmt;

/// The fields of a genuine report. Display gives a table, and serde the same fields.
#[derive(Clone, Debug, Serialize)]
pub(super) struct SnpFields {
    product: String,
    report_version: u32,
    signing_key: String,
    /// The holder of a VLEK.
    provider: Option<String>,
    measurement: Hex<48>,
    report_data: Hex<64>,
    host_data: Hex<32>,
    id_key_digest: Hex<48>,
    chip_id: Hex<64>,
    cpuid: Option<Hex<3>>,
    firmware: String,
    reported_tcb: Tcb,
    current_tcb: Tcb,
    committed_tcb: Tcb,
    launch_tcb: Tcb,
    launch_mit_vector: Option<String>,
    current_mit_vector: Option<String>,
    policy: String,
    debug: bool,
    migrate_ma: bool,
    smt_allowed: bool,
    single_socket: bool,
    platform_info: String,
    vmpl: u32,
}

impl SnpFields {
    pub(super) fn new(Genuine { report, vek, current, committed, launch, .. }: &Genuine) -> Self {
        let bits = |value: u64| format!("{value:#x}");
        let allows = |bit| report.policy() & bit != 0;
        let [build, minor, major] = report.field(at::FIRMWARE);
        Self {
            product: vek.product.to_string(),
            report_version: report.version(),
            signing_key: vek.kind().name().to_lowercase(),
            provider: vek.provider().map(crate::error::printable),
            measurement: report.measurement(),
            report_data: report.report_data(),
            host_data: report.host_data(),
            id_key_digest: Hex(report.field(at::ID_KEY_DIGEST)),
            chip_id: Hex(report.field(at::CHIP_ID)),
            cpuid: report.cpuid().map(Hex),
            firmware: format!("{major}.{minor}.{build}"),
            reported_tcb: vek.tcb,
            current_tcb: *current,
            committed_tcb: *committed,
            launch_tcb: *launch,
            launch_mit_vector: report.mitigations().map(|[launch, _]| bits(launch)),
            current_mit_vector: report.mitigations().map(|[_, current]| bits(current)),
            policy: bits(report.policy()),
            debug: allows(policy::DEBUG),
            migrate_ma: allows(policy::MIGRATE_MA),
            smt_allowed: allows(policy::SMT),
            single_socket: allows(policy::SINGLE_SOCKET),
            platform_info: bits(report.u64(at::PLATFORM_INFO)),
            vmpl: report.vmpl(),
        }
    }
}

impl fmt::Display for SnpFields {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut row = |name: &str, value: &dyn fmt::Display| writeln!(f, "{name:<16}{value}");
        let holder = self.provider.as_ref().map(|provider| format!(" of {provider}")).unwrap_or_default();
        let Self { policy, debug, migrate_ma, smt_allowed: smt, single_socket, .. } = self;
        row("product", &self.product)?;
        row("report version", &self.report_version)?;
        row("signed by", &format_args!("{}{holder}", self.signing_key.to_uppercase()))?;
        row("measurement", &self.measurement)?;
        row("report data", &self.report_data)?;
        row("host data", &self.host_data)?;
        row("chip ID", &self.chip_id)?;
        row("firmware", &self.firmware)?;
        row("reported TCB", &self.reported_tcb)?;
        row("current TCB", &self.current_tcb)?;
        row("committed TCB", &self.committed_tcb)?;
        row("launch TCB", &self.launch_tcb)?;
        if let (Some(launch), Some(current)) = (&self.launch_mit_vector, &self.current_mit_vector) {
            row("mitigations", &format_args!("launch={launch} current={current}"))?;
        }
        row(
            "guest policy",
            &format_args!("{policy}: debug={debug} migrate_ma={migrate_ma} smt={smt} single_socket={single_socket}"),
        )?;
        row("platform info", &self.platform_info)?;
        row("VMPL", &self.vmpl)
    }
}
