//! Our own MPI program under MPICH with libfabric, which takes the private network in a job.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::sample::size_label;
use super::{Group, Sample, Workload, builtin};
use crate::job::Testbed;
use crate::links::Link;
use crate::{install, shell};

/// The installed program is built for Open MPI, so MPICH gets one of its own.
const SOURCES: [(&str, &str); 3] = [
    ("main.c", include_str!("../../mpi/main.c")),
    ("patterns.c", include_str!("../../mpi/patterns.c")),
    ("patterns.h", include_str!("../../mpi/patterns.h")),
];
const TESTS: [&str; 2] = ["latency:8", "bandwidth:1m"];

pub(super) struct Mpich {
    prefix: String,
    seconds: f64,
}

impl Mpich {
    pub(super) fn find(prefix: &Path, seconds: f64) -> Result<Box<dyn Workload>> {
        for tool in ["mpicc", "mpiexec"] {
            install::which(&prefix.join("bin").join(tool)).context("--mpich takes the prefix of an MPICH")?;
        }
        Ok(Box::new(Self { prefix: install::absolute(prefix)?, seconds }))
    }
}

impl Workload for Mpich {
    fn name(&self) -> String {
        "mpich".into()
    }

    fn runs_on(&self, link: &Link) -> bool {
        link.carries_sockets()
    }

    fn validate(&self, testbed: &Testbed, _link: &Link) -> Result<()> {
        let nodes = &testbed.nodes;
        for (name, text) in SOURCES {
            nodes.write(name, text)?;
        }
        let compile = r#"cd "$1" && { test -e mpich-bench ||
            MPICH_CC=cc "$2/bin/mpicc" -O2 -Wl,-rpath,"$2/lib" -o mpich-bench main.c patterns.c; }"#;
        for node in 0..2 {
            nodes.run(node, &shell::with_args(compile, &[&nodes.scratch, &self.prefix]))?;
        }
        Ok(())
    }

    fn run(&self, testbed: &Testbed, link: &Link) -> Result<Vec<Sample>> {
        let mut program = vec!["./mpich-bench".into(), "--seconds".into(), self.seconds.to_string()];
        program.extend(TESTS.map(String::from));
        let job = testbed.run_under_mpich(link, &format!("{}/bin/mpiexec", self.prefix), &program)?;
        let rows = builtin::parse(&job, "MPICH", &testbed.cores)?;
        ensure!(rows.len() == TESTS.len(), "the ranks reported {} of {} tests", rows.len(), TESTS.len());
        let sample = |row: builtin::Row| {
            let measure = format!("MPICH over OFI, {} {}", row.test, size_label(row.size));
            Sample::new(Group::Sockets, measure, &row.unit, row.value)
        };
        Ok(rows.into_iter().map(sample).collect())
    }
}
