//! mpi4py's own test suite across two nodes: whatever passes over plaintext UCX tcp must pass over sectcp.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};

use secmpi_tests::{Lab, Outcome, Run, Sandbox, repository};

use crate::{LONG_PATIENCE, fetched};

/// Fewer would mean that the plaintext run, and so the comparison, is broken. The suite has about 1,900 tests.
const LEAST_PASSES: usize = 1000;
const MOST_RESTARTS: usize = 150;
const PLAINTEXT: &str = "--mca pml ucx --mca osc ucx --mca btl self --mca opal_common_ucx_tls any \
                         --mca opal_common_ucx_devices any -x UCX_TLS=tcp,self -x UCX_NET_DEVICES=eth0";
/// Spawned ranks need room. Yielding keeps a small machine usable, and changes no result.
const JOB: &str = "-np 2 --map-by node:OVERSUBSCRIBE --bind-to none --mca mpi_yield_when_idle 1";

/// Each test's worst outcome on any rank. One that was only `started` crashed or hung.
type Outcomes = BTreeMap<String, String>;

struct Suite {
    lab: Lab,
    mpirun: PathBuf,
    /// Spawned ranks inherit it from the daemons.
    environment: [(&'static str, OsString); 2],
    /// The command of a rank, up to its log and its exclusions.
    rank: [PathBuf; 3],
}

impl Suite {
    fn new(prefix: &Path) -> Option<Self> {
        let (python, tests) = (fetched("python/bin/python")?, fetched("mpi4py/test")?);
        Some(Self {
            lab: Lab::new(Sandbox::new(), 2),
            mpirun: prefix.join("bin/mpirun"),
            environment: [("LD_LIBRARY_PATH", prefix.join("lib").into()), ("PYTHONDONTWRITEBYTECODE", "1".into())],
            rank: [python, repository("tests/compat/mpi4py_suite.py"), tests],
        })
    }

    fn over_plaintext(&self, files: [PathBuf; 2]) -> Outcome {
        // One host cannot enter another, so the remote shell hands its command over through a named pipe.
        self.lab.admin(0, "rm -f commands; mkfifo commands");
        let relay = self.lab.sandbox.script("relay-shell", "shift; echo \"$@\" >commands");
        let _remote = self.lab.command(1, "sh").args(["-c", "sh <commands"]).envs(self.environment.clone()).start();
        let mut mpirun = self.lab.command(0, &self.mpirun);
        mpirun.words("--allow-run-as-root --host node0,node1 --mca plm_rsh_agent").arg(relay).words(PLAINTEXT);
        mpirun
            .words(JOB)
            .args(&self.rank)
            .args(files)
            .envs(self.environment.clone())
            .start()
            .finish_within(LONG_PATIENCE)
    }

    fn over_sectcp(&self, files: [PathBuf; 2]) -> Outcome {
        let mut secmpi = self.lab.secmpi("run", "node0,node1");
        secmpi.arg("--mpirun").arg(&self.mpirun).words(JOB).args(&self.rank).args(files);
        secmpi.envs(self.environment.clone()).start().finish_within(LONG_PATIENCE)
    }

    /// Runs all tests but `excluded`, going on after each that takes the job down.
    fn run(&self, name: &str, excluded: &[&String], job: impl Fn(&Self, [PathBuf; 2]) -> Outcome) -> (Outcomes, bool) {
        let mut outcomes = Outcomes::new();
        for _ in 0..MOST_RESTARTS {
            let lines: String = excluded.iter().copied().chain(outcomes.keys()).map(|id| format!("{id}\n")).collect();
            let ending = job(self, [self.lab.sandbox.path(name), self.lab.sandbox.write("excluded", lines)]);
            println!("--- {name}: {:?}\n{}", ending.code, last_lines(&ending.stderr));
            let known = std::mem::replace(&mut outcomes, self.read_logs(name)).len();
            if ending.code == Some(0) || outcomes.len() == known {
                return (outcomes, ending.code == Some(0));
            }
        }
        (outcomes, false)
    }

    fn read_logs(&self, name: &str) -> Outcomes {
        let log = |rank| -> Outcomes {
            let text = std::fs::read_to_string(self.lab.sandbox.path(&format!("{name}.{rank}"))).unwrap_or_default();
            text.lines().filter_map(|line| line.split_once(' ')).map(|(what, id)| (id.into(), what.into())).collect()
        };
        let (mut outcomes, second) = (log(0), log(1));
        for (id, outcome) in &mut outcomes {
            if outcome == "passed" {
                *outcome = second.get(id).cloned().unwrap_or("started".into());
            }
        }
        outcomes
    }
}

fn last_lines(text: &str) -> String {
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(40)..].join("\n")
}

fn tally(outcomes: &Outcomes) -> BTreeMap<&str, usize> {
    let mut counts = BTreeMap::new();
    outcomes.values().for_each(|outcome| *counts.entry(outcome.as_str()).or_default() += 1);
    counts
}

fn compare(prefix: &Path) {
    let Some(suite) = Suite::new(prefix) else { return };
    let (plaintext, _) = suite.run("plaintext", &[], Suite::over_plaintext);
    let (passed, others): (Vec<_>, Vec<_>) = plaintext.keys().partition(|&id| plaintext[id] == "passed");
    assert!(passed.len() >= LEAST_PASSES, "over plaintext: {:?}", tally(&plaintext));

    let (sectcp, ended_well) = suite.run("sectcp", &others, Suite::over_sectcp);
    // Not `eprintln!`, whose output is hidden when a test passes.
    let _ = writeln!(std::io::stderr(), "plaintext {:?}, sectcp {:?}", tally(&plaintext), tally(&sectcp));
    let lost: Vec<_> = passed.iter().filter(|&&id| sectcp.get(id).is_none_or(|outcome| outcome != "passed")).collect();
    assert!(lost.is_empty(), "{} tests pass over plaintext only: {:#?}", lost.len(), &lost[..lost.len().min(50)]);
    assert!(ended_well, "the tests passed, but the job did not end well");
}

#[test]
#[ignore = "make test-compat runs it"]
fn passes_as_over_plaintext_on_the_system_stack() {
    compare(Path::new("/usr"));
}

#[test]
#[ignore = "make test-compat runs it"]
fn passes_as_over_plaintext_on_open_mpi_5() {
    let Some(prefix) = fetched("ucx-1.22") else { return };
    compare(&prefix);
}
