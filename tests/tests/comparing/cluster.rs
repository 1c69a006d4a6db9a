//! Two hosts, on which a workflow runs with secmpi and without.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use secmpi_tests::{Job, Lab, Outcome, Run, Sandbox};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Stock,
    InPlace,
    Staged,
    Volume,
}

pub const UNDER_SECMPI: [Mode; 3] = [Mode::InPlace, Mode::Staged, Mode::Volume];
/// The modes in which a job leaves nothing on its nodes.
pub const PRIVATE: [Mode; 2] = [Mode::Staged, Mode::Volume];

pub struct Cluster {
    pub lab: Lab,
    /// Shell code that the owner runs before each workflow.
    pub profile: String,
    runs: Cell<usize>,
    remote_shell: Job,
}

/// One run of a workflow.
pub struct Finished {
    pub outcome: Outcome,
    /// Where it was started. Nothing else is in this directory's parent.
    pub directory: PathBuf,
}

impl Cluster {
    pub fn new() -> Self {
        Self::on(Lab::new(Sandbox::new(), 2))
    }

    pub fn on(lab: Lab) -> Self {
        // One host cannot enter another, so mpirun's remote shell hands its command over through a named pipe.
        lab.admin(0, "mkfifo commands");
        lab.sandbox.script("relay", &format!("shift; echo \"$*\" >{}", lab.sandbox.path("commands").display()));
        lab.sandbox.script("login", &format!(r#"cd; exec {} "$@""#, lab.sandbox.path("rsh").display()));
        lab.sandbox.write("hosts", "node0 slots=1\nnode1 slots=1\n");
        let serve = r#"while :; do line=$(cat commands); sh -c "$line" </dev/null & done"#;
        let remote_shell = lab.command(1, "sh").args(["-c", serve]).start();
        Self { lab, profile: String::new(), runs: Cell::new(0), remote_shell }
    }

    /// Runs a shell script in a new directory. Its `mpirun` starts one rank on each host. `options` are secmpi's.
    pub fn run(&self, mode: Mode, options: &str, workflow: &str) -> Finished {
        let sandbox = &self.lab.sandbox;
        let run = self.runs.replace(self.runs.get() + 1);
        sandbox.script(&format!("run{run}/case/workflow"), &format!("set -e\n{workflow}"));
        let directory = sandbox.path(&format!("run{run}/case"));
        let secmpi = format!("secmpi shell --host node0:1,node1:1 --rsh ../../login --policy unattested {options}");
        let line = match mode {
            Mode::Stock => "./workflow".into(),
            Mode::InPlace => format!("{secmpi} -c ./workflow"),
            Mode::Staged => format!("{secmpi} --stage-in workflow -c ./workflow"),
            Mode::Volume => format!(
                "secmpi volume create ../../store{run} >/dev/null 2>&1
                {secmpi} --volume ../../store{run} --stage-in workflow --stage-out '*' -c ./workflow"
            ),
        };
        let mut shell = if mode == Mode::Stock { self.stock_shell() } else { sandbox.command("bash") };
        let script = format!("cd {}\n{}\n{line}", directory.display(), self.profile);
        Finished { outcome: shell.args(["-ec", &script]).run(), directory }
    }

    /// Stops the hosts, and returns every packet that passed between them.
    pub fn into_capture(self) -> Vec<u8> {
        drop(self.remote_shell);
        self.lab.into_capture()
    }

    fn stock_shell(&self) -> Command {
        let mut shell = self.lab.command(0, "bash");
        shell.env("OMPI_MCA_plm_rsh_agent", self.lab.sandbox.path("relay"));
        shell.env("OMPI_MCA_orte_default_hostfile", self.lab.sandbox.path("hosts"));
        shell.env("OMPI_ALLOW_RUN_AS_ROOT", "1").env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
        // The hosts share their processors.
        shell.env("OMPI_MCA_hwloc_base_binding_policy", "none");
        shell
    }

    /// The workflow succeeds in every mode, with the same lines of output and the same files. Returns those lines.
    #[track_caller]
    pub fn agree(&self, workflow: &str) -> Vec<String> {
        let stock = self.run(Mode::Stock, "", workflow);
        stock.outcome.succeeds();
        for mode in UNDER_SECMPI {
            let ours = self.run(mode, "", workflow);
            let expected = format!("the output of stock mpirun:\n{}", stock.outcome);
            ours.outcome.succeeds().check(ours.lines() == stock.lines(), &expected);
            assert_eq!(ours.files(), stock.files(), "{mode:?}");
        }
        stock.lines()
    }
}

impl Finished {
    /// Sorted, since ranks print in any order.
    pub fn lines(&self) -> Vec<String> {
        let mut lines = Vec::from_iter(self.outcome.stdout.lines().map(String::from));
        lines.sort();
        lines
    }

    /// The text of every file in and beside the directory, but for the workflow itself.
    pub fn files(&self) -> BTreeMap<PathBuf, String> {
        let mut files = BTreeMap::new();
        collect(self.directory.parent().unwrap(), Path::new(""), &mut files);
        files.retain(|path, _| path.file_stem().is_none_or(|name| name != "workflow"));
        files
    }
}

fn collect(top: &Path, below: &Path, files: &mut BTreeMap<PathBuf, String>) {
    for entry in fs::read_dir(top.join(below)).unwrap() {
        let path = below.join(entry.unwrap().file_name());
        if top.join(&path).is_dir() {
            collect(top, &path, files);
        } else {
            files.insert(path.clone(), fs::read_to_string(top.join(path)).unwrap());
        }
    }
}
