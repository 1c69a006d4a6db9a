//! What isolation costs: the same kernels on Kitten alone, and in a VM under each primary, counted in instructions.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use secmpi_hafnium::{BareImage, BareMachine};

use super::testbed::{ArmTestbed, ClusterPlan, LAST_LINE, parse_figures};
use crate::links::Family;
use crate::report::{ISOLATION_BASE, LinkInfo};
use crate::workloads::Sample;

pub(super) const PLACEMENTS: [Placement; 3] =
    [Placement::Bare, Placement::Vm { primary: "kitten" }, Placement::Vm { primary: "linux" }];
const WORKLOAD: &str = "isolation";
/// How often the console of a bare board is read.
const POLL: Duration = Duration::from_millis(100);

/// Where the kernels run.
pub(super) enum Placement {
    /// As Kitten's only program, with no hypervisor.
    Bare,
    /// As a job's only rank, in a VM that shares its core with the primary.
    Vm { primary: &'static str },
}

impl Placement {
    pub(super) fn name(&self) -> String {
        match self {
            Self::Bare => ISOLATION_BASE.into(),
            Self::Vm { primary } => format!("{primary}-primary"),
        }
    }

    pub(super) fn describe(&self) -> LinkInfo {
        let (family, description) = match self {
            Self::Bare => (Family::Plaintext, "Kitten without Hafnium, the base of the ratios of instructions".into()),
            Self::Vm { primary } => (Family::Sectcp, format!("a rank in a Kitten VM under Hafnium; primary {primary}")),
        };
        LinkInfo { name: self.name(), family, description, unavailable: None }
    }

    pub(super) fn measure(&self, testbed: &ArmTestbed) -> Result<Vec<Sample>> {
        let Self::Vm { primary } = self else { return measure_bare(testbed) };
        let description =
            format!("version = 1\nmemory_mib = 512\nprimary = '{primary}'\n[[vm]]\nname = 'a'\nmemory_mib = 256\n");
        let plan = ClusterPlan { name: self.name(), description, up_options: &["--count-instructions"] };
        testbed.measure_on_cluster(&plan, &[(WORKLOAD, 1)])
    }
}

fn measure_bare(testbed: &ArmTestbed) -> Result<Vec<Sample>> {
    let read = |path: &str| secmpi_config::files::read(path.as_ref());
    let arguments = format!("{WORKLOAD} {}", testbed.options.seconds());
    let image = BareImage::new(&read(&testbed.kitten)?, &read(&testbed.program)?, &arguments)
        .with_context(|| format!("cannot boot {}", testbed.kitten))?;
    let mut machine = BareMachine::boot(testbed.directory.path(), &image)?;
    let deadline = Instant::now() + Duration::from_secs(testbed.options.timeout.into());
    loop {
        let output = machine.output();
        if output.iter().any(|line| line == LAST_LINE) {
            return parse_figures(&output.join("\n"));
        }
        if let Some(reason) = output.iter().find_map(|line| line.strip_prefix("failed: ")) {
            bail!("{reason}");
        }
        machine.check()?;
        ensure!(
            Instant::now() < deadline,
            "Kitten did not finish in time: raise --timeout, and check that it is built with CONFIG_SERIAL_MM_CONSOLE"
        );
        std::thread::sleep(POLL);
    }
}
