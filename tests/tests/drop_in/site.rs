//! Two hosts, on which one line is run by mpirun and by secmpi.

use std::process::Command;

use secmpi_tests::{Job, Lab, Mpi, Outcome, Run, Sandbox};

/// A third host, where mpirun is typed.
const LOGIN: usize = 2;

pub struct Site {
    pub lab: Lab,
    pub mpi: Mpi,
    /// The environment of both commands.
    pub variables: Vec<(&'static str, String)>,
    _shells: [Job; 2],
}

impl Site {
    /// `./where` prints its rank, host and arguments. Each login begins with `./profile`.
    pub fn new(mpi: Mpi) -> Self {
        let lab = Lab::new(Sandbox::new(), 3);
        let sandbox = &lab.sandbox;
        sandbox.script("where", r#"echo "rank $OMPI_COMM_WORLD_RANK of $OMPI_COMM_WORLD_SIZE on $(hostname) $*""#);
        sandbox.write("profile", "");
        let (profile, rsh) = (sandbox.path("profile"), sandbox.path("rsh"));
        sandbox.script(
            "login",
            &format!(r#"host=$1; shift; exec {} "$host" ". {}; $*""#, rsh.display(), profile.display()),
        );
        // One host cannot enter another, so mpirun's remote shell hands its command over through a named pipe.
        lab.admin(LOGIN, "mkfifo to-node0 to-node1");
        sandbox.script("relay", r#"to=to-${1%%.*}; shift; [ -p "$to" ] || exit 255; echo ". ./profile; $*" >"$to""#);
        let serve = |node| format!(r#"while :; do line=$(cat to-node{node}); sh -c "$line" </dev/null & done"#);
        let _shells = [0, 1].map(|node| lab.command(node, "sh").args(["-c", &serve(node)]).start());
        Self { lab, mpi, variables: Vec::new(), _shells }
    }

    pub fn is_version_5(&self) -> bool {
        self.mpi.tool("mpirun").is_absolute()
    }

    pub fn mpirun(&self, line: &str) -> Command {
        let mut mpirun = self.lab.command(LOGIN, self.mpi.tool("mpirun"));
        let relay = self.lab.sandbox.path("relay");
        mpirun.env("OMPI_MCA_plm_rsh_agent", &relay).env("PRTE_MCA_plm_ssh_agent", &relay);
        mpirun.env("OMPI_ALLOW_RUN_AS_ROOT", "1").env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
        // The hosts share their processors and /tmp.
        mpirun.env("OMPI_MCA_hwloc_base_binding_policy", "none").env("PRTE_MCA_hwloc_default_binding_policy", "none");
        mpirun.env("OMPI_MCA_mpi_yield_when_idle", "1").envs(self.variables.clone()).words(line);
        mpirun
    }

    pub fn secmpi(&self, verb: &str, line: &str) -> Command {
        let mut secmpi = self.lab.sandbox.secmpi(&format!("{verb} --rsh ./login --policy unattested"));
        secmpi.arg("--mpirun").arg(self.mpi.tool("mpirun")).envs(self.variables.clone()).words(line);
        secmpi
    }

    /// Both succeed, and print the same lines in some order. Returns secmpi's outcome.
    #[track_caller]
    pub fn agree(&self, line: &str) -> Outcome {
        let (stock, ours) = (self.mpirun(line).run(), self.secmpi("run", line).run());
        stock.succeeds().check(!stock.stdout.is_empty(), "some output");
        ours.succeeds().check(sorted(&ours) == sorted(&stock), &format!("the output of mpirun:\n{stock}"));
        ours
    }

    /// The daemons of Open MPI 5.0.11 die on this option, so there only secmpi runs the line.
    #[track_caller]
    pub fn agree_on_preload(&self, line: &str) {
        let line = format!("--preload-binary {line}");
        let ours = if self.is_version_5() { self.secmpi("run", &line).run() } else { self.agree(&line) };
        ours.succeeds().prints("rank 0 of 2 on node0").prints("rank 1 of 2 on node1");
    }

    /// Both fail, and start no rank.
    #[track_caller]
    pub fn both_refuse(&self, line: &str) -> Outcome {
        self.mpirun(line).run().fails().lacks("rank 0 of");
        let ours = self.secmpi("run", line).run();
        ours.fails().lacks("rank 0 of");
        ours
    }
}

fn sorted(outcome: &Outcome) -> Vec<&str> {
    let mut lines = Vec::from_iter(outcome.stdout.lines());
    lines.sort();
    lines
}
