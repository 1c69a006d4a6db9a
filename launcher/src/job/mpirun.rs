//! What the MPI on this machine says about itself.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// How many values an option takes. Open MPI 5 lists its options nowhere, so this asks for the version after the
/// option: that is printed only if the option has had its values.
pub(super) fn count_values(mpirun: &Path, option: &str) -> Option<usize> {
    (0..2).find(|&count| {
        let answer = output(Command::new(mpirun).arg(option).args(vec!["1"; count]).arg("--version"));
        answer.is_some_and(|text| text.contains("Open MPI") || text.contains("OpenRTE") || text.contains("HYDRA"))
    })
}

/// The hostfile that mpirun reads when it is given no hosts.
pub(super) fn default_hostfile(mpirun: &Path) -> Option<PathBuf> {
    let variables = [
        "OMPI_MCA_orte_default_hostfile",
        "PRTE_MCA_prte_default_hostfile",
        "HYDRA_HOST_FILE",
        "I_MPI_HYDRA_HOST_FILE",
    ];
    variables.into_iter().find_map(std::env::var_os).map(PathBuf::from).or_else(|| {
        let ask = |program, question: &str, key: &str| {
            let mut info = Command::new(mpirun.with_file_name(program));
            Some(PathBuf::from(output(info.args(question.split(' ')))?.split_once(key)?.1.lines().next()?.trim()))
        };
        let version_4 = ask("ompi_info", "--parsable --level 9 --param orte all", "orte_default_hostfile:value:");
        let version_5 =
            || Some(ask("ompi_info", "--parsable --path sysconfdir", "sysconfdir:")?.join("prte-default-hostfile"));
        version_4.or_else(version_5).filter(|path| path.exists())
    })
}

fn output(command: &mut Command) -> Option<String> {
    let output = command.stdin(Stdio::null()).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).into())
}
