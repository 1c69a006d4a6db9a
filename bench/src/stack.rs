//! The Open MPI installation under test, and the proof that a program really uses it.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::install;
use crate::nodes::Nodes;
use crate::shell::quote;

pub(crate) struct Stack {
    pub mpirun: String,
    /// Such as `4.1.4`.
    pub version: String,
    /// Set when the libraries are in the installation's own `lib`, where the loader would not look.
    pub library_dir: Option<String>,
}

impl Stack {
    pub(crate) fn find(mpirun: &Path, nodes: &Nodes) -> Result<Self> {
        let mpirun = install::which(mpirun).context("install Open MPI, or name its mpirun with --mpirun")?;
        let banner = nodes.run(0, &format!("{} --version", quote(&mpirun))).context("cannot run mpirun")?;
        let version = (["(Open MPI)", "(OpenRTE)"].iter())
            .find_map(|mark| banner.split_once(mark)?.1.split_whitespace().next())
            .with_context(|| format!("{mpirun} is not Open MPI's: name another with --mpirun"))?;
        let prefix = Path::new(&mpirun).ancestors().nth(2).unwrap_or(Path::new("/"));
        let library_dir = ["lib", "lib64"].map(|name| prefix.join(name)).into_iter().find(|dir| has_libmpi(dir));
        let library_dir = library_dir.map(|dir| install::absolute(&dir)).transpose()?;
        Ok(Self { mpirun, version: version.into(), library_dir })
    }

    /// A shell line that makes programs built for the same ABI load this stack.
    pub(crate) fn environment(&self) -> String {
        let export = |dir| format!("export LD_LIBRARY_PATH={}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}", quote(dir));
        self.library_dir.as_deref().map(export).unwrap_or_default()
    }

    /// The file that `program` would load as `library` on the first node.
    fn resolve(&self, nodes: &Nodes, program: &str, library: &str) -> Result<String> {
        let find = format!("ldd {} | sed -n 's/^.{library}\\.so[^ ]* => \\(.*\\) (0x.*/\\1/p'", quote(program));
        let path = nodes.run(0, &format!("{}\nreadlink -f \"$({find})\" || true", self.environment()))?;
        Ok(path.trim().into())
    }

    /// Refuses a program that is tied to another MPI library than the one that `reference` loads.
    pub(crate) fn check_program(&self, nodes: &Nodes, program: &str, reference: &str) -> Result<()> {
        let (found, wanted) = (self.resolve(nodes, program, "libmpi")?, self.resolve(nodes, reference, "libmpi")?);
        ensure!(found == wanted, "{program} does not load {wanted}: build it with the mpicc of {}", self.mpirun);
        Ok(())
    }

    pub(crate) fn ucx_version(&self, nodes: &Nodes) -> Option<String> {
        let beside = Path::new(&self.mpirun).with_file_name("ucx_info");
        let text = nodes.run(0, &format!("{} -v || ucx_info -v", quote(beside.to_str()?))).ok()?;
        let is_version = |word: &&str| word.starts_with(|c: char| c.is_ascii_digit()) && word.contains('.');
        text.split([' ', '=', '\n']).find(is_version).map(String::from)
    }
}

fn has_libmpi(dir: &Path) -> bool {
    let mut files = std::fs::read_dir(dir).into_iter().flatten().flatten();
    files.any(|file| file.file_name().to_string_lossy().starts_with("libmpi.so."))
}
