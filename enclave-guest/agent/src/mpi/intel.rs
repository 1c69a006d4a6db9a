//! Everything that Intel MPI is told. Its launcher is a Hydra with variables of its own.

use secmpi_proto::plan::Plan;

use super::mpich::HOSTFILE;
use super::needs::{Needs, SSH};

pub(super) fn needs(plan: &Plan) -> Needs {
    let path = |name| plan.private_directory.join(name).display().to_string();
    let forced = [("I_MPI_HYDRA_BOOTSTRAP", "ssh".into()), ("I_MPI_HYDRA_BOOTSTRAP_EXEC", path(SSH))];
    Needs {
        forced: forced.map(|(name, value)| (name.into(), value)).into(),
        defaults: vec![("I_MPI_HYDRA_HOST_FILE", path(HOSTFILE))],
        ..Needs::default()
    }
}
