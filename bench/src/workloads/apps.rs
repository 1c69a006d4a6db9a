//! Applications: NPB, HPCC and LAMMPS. A time counts only if the application's result is verified.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::{Group, Sample, Workload};
use crate::job::Testbed;
use crate::links::Link;
use crate::{install, shell};

const NPB_KERNELS: [&str; 6] = ["is", "cg", "ft", "mg", "lu", "ep"];
const LAMMPS_ATOMS: f64 = 16384.0;
/// The integrator's own drift is a tenth of this or less; a lost or altered exchange of atoms is far above it.
const LAMMPS_ENERGY_TOLERANCE: f64 = 1e-3;

/// HPCC prints no total time, and writes its results to a file.
const HPCC_WRAPPER: &str = r#"[ "$OMPI_COMM_WORLD_RANK" = 0 ] || exec "$0"
rm -f hpccoutf.txt; start=$(date +%s%N); "$0" || exit
echo "Nanoseconds=$(($(date +%s%N) - start))"; cat hpccoutf.txt"#;

struct App {
    name: String,
    program: String,
    command: Vec<String>,
    /// A file that the program reads: its name and text.
    input: Option<(&'static str, &'static str)>,
    unit: &'static str,
    verified_figure: fn(&str) -> Result<f64>,
}

pub(super) fn find_npb(dir: &Path, class: &str) -> Result<Vec<Box<dyn Workload>>> {
    let mut found: Vec<Box<dyn Workload>> = Vec::new();
    for kernel in NPB_KERNELS {
        let file = format!("{kernel}.{class}.x");
        let Some(path) = [dir.join(&file), dir.join("bin").join(&file)].into_iter().find(|path| path.is_file()) else {
            continue;
        };
        let program = install::absolute(&path)?;
        let name = format!("NPB {}.{class}", kernel.to_uppercase());
        let command = vec![program.clone()];
        found.push(Box::new(App { name, program, command, input: None, unit: "Mop/s", verified_figure: npb_rate }));
    }
    ensure!(!found.is_empty(), "{} holds no program such as cg.{class}.x: check --npb and --npb-class", dir.display());
    Ok(found)
}

pub(super) fn find_hpcc() -> Result<Box<dyn Workload>> {
    let program = install::which(Path::new("hpcc")).context("HPCC needs the Debian package hpcc")?;
    let command = ["sh", "-c", HPCC_WRAPPER, &program].map(String::from).to_vec();
    let input = Some(("hpccinf.txt", include_str!("hpcc.in")));
    Ok(Box::new(App { name: "HPCC".into(), program, command, input, unit: "s", verified_figure: hpcc_seconds }))
}

pub(super) fn find_lammps() -> Result<Box<dyn Workload>> {
    let program = install::which(Path::new("lmp")).context("LAMMPS needs the Debian package lammps")?;
    let command = [&program, "-in", "lammps.in", "-log", "none"].map(String::from).to_vec();
    let input = Some(("lammps.in", include_str!("lammps.in")));
    Ok(Box::new(App { name: "LAMMPS".into(), program, command, input, unit: "s", verified_figure: lammps_seconds }))
}

impl Workload for App {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn runs_on(&self, link: &Link) -> bool {
        link.runs_apps
    }

    fn is_worth_more_rounds(&self) -> bool {
        true
    }

    fn foreign_program(&self) -> Option<&str> {
        Some(&self.program)
    }

    fn run(&self, testbed: &Testbed, link: &Link) -> Result<Vec<Sample>> {
        if let Some((name, text)) = self.input {
            testbed.nodes.write(name, text)?;
        }
        let value = (self.verified_figure)(&testbed.run(link, &self.command)?.stdout)?;
        Ok(vec![Sample::new(Group::Applications, &self.name, self.unit, value)])
    }
}

/// The words after `label` on the last line that begins with it.
fn words_after<'a>(output: &'a str, label: &str) -> Result<Vec<&'a str>> {
    let rest = output.lines().rev().find_map(|line| line.trim_start().strip_prefix(label));
    let rest = rest.with_context(|| format!("it printed no `{label}`:\n{}", shell::tail(output)))?;
    Ok(rest.split([' ', '=']).filter(|word| !word.is_empty()).collect())
}

fn number_after(output: &str, label: &str, index: usize) -> Result<f64> {
    let number = words_after(output, label)?.get(index).and_then(|word| word.parse().ok());
    number.with_context(|| format!("it printed no number after `{label}`"))
}

/// The rate is the inverse of the time, which NPB prints with too few digits to compare short runs.
fn npb_rate(output: &str) -> Result<f64> {
    let verdict = words_after(output, "Verification  ")?;
    ensure!(verdict == ["SUCCESSFUL"], "its verification was {}", verdict.join(" "));
    number_after(output, "Mop/s total", 0)
}

fn hpcc_seconds(output: &str) -> Result<f64> {
    ensure!(number_after(output, "Success=", 0)? == 1.0, "its verification failed");
    ensure!(!output.contains("FAILED") && !output.contains("(failed)"), "one of its residual checks failed");
    Ok(number_after(output, "Nanoseconds=", 0)? / 1e9)
}

fn lammps_seconds(output: &str) -> Result<f64> {
    let field = |index| number_after(output, "secmpi-bench energy", index);
    let (first, last, atoms) = (field(0)?, field(1)?, field(3)?);
    ensure!(atoms == LAMMPS_ATOMS, "it ended with {atoms} of {LAMMPS_ATOMS} atoms");
    ensure!((last / first - 1.0).abs() < LAMMPS_ENERGY_TOLERANCE, "its energy drifted from {first} to {last}");
    number_after(output, "Loop time of", 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn npb_counts_only_when_successful() {
        let output = |verdict| format!(" Mop/s total     =   912.5\n Verification    =   {verdict}\n");
        assert_eq!(npb_rate(&output("SUCCESSFUL")).unwrap(), 912.5);
        assert!(npb_rate(&output("UNSUCCESSFUL")).is_err());
        assert!(npb_rate(&output("NOT PERFORMED")).is_err());
        assert!(npb_rate("").is_err());
    }

    #[test]
    fn hpcc_counts_only_when_every_check_passed() {
        assert_eq!(hpcc_seconds("Nanoseconds=2500000000\nSuccess=1\n").unwrap(), 2.5);
        assert!(hpcc_seconds("Nanoseconds=2500000000\nSuccess=0\n").is_err());
        assert!(hpcc_seconds("Nanoseconds=2500000000\n0.9 ...... FAILED\nSuccess=1\n").is_err());
    }

    #[test]
    fn lammps_counts_only_when_energy_and_atoms_are_kept() {
        let output = |end| format!("Loop time of 0.1 on 2\nLoop time of 3.5 on 2\nsecmpi-bench energy -4.0 {end}\n");
        assert_eq!(lammps_seconds(&output("-4.0001 atoms 16384")).unwrap(), 3.5);
        for end in ["-3.9 atoms 16384", "nan atoms 16384", "-4.0 atoms 16383"] {
            assert!(lammps_seconds(&output(end)).is_err(), "{end}");
        }
    }
}
