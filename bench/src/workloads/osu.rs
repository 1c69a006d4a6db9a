//! The OSU micro-benchmarks, from the user's own binaries.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::sample::size_label;
use super::{Group, Sample, Workload};
use crate::job::Testbed;
use crate::links::Link;
use crate::{install, shell};

/// Deep enough for OSU's install tree, libexec/osu-micro-benchmarks/mpi/pt2pt/standard.
const MAX_DEPTH: u32 = 6;

struct Spec {
    program: &'static str,
    /// The sizes that are reported, in rising order.
    sizes: &'static [u64],
    options: &'static str,
    column: usize,
    unit: &'static str,
}

const SPECS: [Spec; 6] = [
    Spec { program: "osu_latency", sizes: &[8], options: "-i 20000 -x 1000", column: 1, unit: "us" },
    Spec { program: "osu_mbw_mr", sizes: &[8], options: "-i 1000 -x 50", column: 2, unit: "msg/s" },
    Spec { program: "osu_bw", sizes: &[1 << 16], options: "-i 150 -x 10", column: 1, unit: "MB/s" },
    Spec { program: "osu_bw", sizes: &[1 << 20, 1 << 22], options: "-i 5 -x 1", column: 1, unit: "MB/s" },
    // Its default sums MPI_CHAR, which fails its own validation over plain tcp.
    Spec { program: "osu_allreduce", sizes: &[1 << 16], options: "-i 2000 -T mpi_int", column: 1, unit: "us" },
    Spec { program: "osu_alltoall", sizes: &[1 << 16], options: "-i 2000", column: 1, unit: "us" },
];

struct Osu {
    path: String,
    spec: &'static Spec,
}

pub(super) fn find(dir: &Path) -> Result<Vec<Box<dyn Workload>>> {
    let workload = |spec: &'static Spec| {
        let path = search(dir, spec.program, MAX_DEPTH).with_context(|| {
            format!("{} holds no {}: give --osu the built OSU micro-benchmarks", dir.display(), spec.program)
        })?;
        Ok(Box::new(Osu { path: install::absolute(&path)?, spec }) as _)
    };
    SPECS.iter().map(workload).collect()
}

fn search(dir: &Path, name: &str, depth: u32) -> Option<PathBuf> {
    if dir.join(name).is_file() {
        return Some(dir.join(name));
    }
    let deeper = depth.checked_sub(1)?;
    std::fs::read_dir(dir).ok()?.flatten().find_map(|entry| search(&entry.path(), name, deeper))
}

impl Osu {
    fn output(&self, testbed: &Testbed, link: &Link, options: &str) -> Result<String> {
        let sizes = self.spec.sizes;
        let mut words = vec![self.path.clone(), "-m".into(), format!("{}:{}", sizes[0], sizes[sizes.len() - 1])];
        words.extend(options.split_whitespace().map(String::from));
        Ok(testbed.run(link, &words)?.stdout)
    }
}

/// The columns of the line for one message size.
fn row(output: &str, size: u64) -> Result<Vec<&str>> {
    let mut rows = output.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    rows.find(|row| row.first().is_some_and(|first| first.parse() == Ok(size)))
        .with_context(|| format!("no result for {size} bytes in:\n{}", shell::tail(output)))
}

fn check_validation(output: &str, sizes: &[u64]) -> Result<()> {
    for &size in sizes {
        ensure!(row(output, size)?.last() == Some(&"Pass"), "its validation failed at {size} bytes");
    }
    Ok(())
}

impl Workload for Osu {
    fn name(&self) -> String {
        format!("{} {}", self.spec.program, size_label(self.spec.sizes[0]))
    }

    fn runs_on(&self, link: &Link) -> bool {
        link.runs_osu
    }

    fn foreign_program(&self) -> Option<&str> {
        Some(&self.path)
    }

    fn validate(&self, testbed: &Testbed, link: &Link) -> Result<()> {
        // Validation gives each message of a window its own buffer.
        let window = if self.spec.program == "osu_bw" { "-W 4" } else { "" };
        let output = self.output(testbed, link, &format!("{} -c -i 1 -x 0 -u 0 {window}", self.spec.options))?;
        check_validation(&output, self.spec.sizes)
    }

    fn run(&self, testbed: &Testbed, link: &Link) -> Result<Vec<Sample>> {
        let Spec { program, sizes, options, column, unit, .. } = self.spec;
        let output = self.output(testbed, link, options)?;
        let sample = |&size: &u64| {
            let value = row(&output, size)?.get(*column).and_then(|text| text.parse().ok());
            let value = value.with_context(|| format!("no figure for {size} bytes"))?;
            Ok(Sample::new(Group::Osu, format!("{program} {}", size_label(size)), unit, value))
        };
        sizes.iter().map(sample).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_size_must_pass_validation() {
        let output = "# Size  Bandwidth (MB/s)  Validation\n8  1.50  Pass\n16  2.75  Fail\n";
        assert!(check_validation(output, &[8]).is_ok());
        assert!(check_validation(output, &[8, 16]).unwrap_err().to_string().contains("failed at 16"));
        assert!(check_validation(output, &[32]).unwrap_err().to_string().contains("no result"));
    }
}
