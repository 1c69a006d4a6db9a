//! Real applications, in the workflows of `tests/workflows`. `make test-applications` runs those that are ignored.

use std::fs;

use secmpi_tests::{Run, repository, skip, which};

use crate::cluster::{Cluster, Mode};
use crate::names::add_second_network;

fn agree_on(workflow: &str) -> Vec<String> {
    let cluster = Cluster::new();
    add_second_network(&cluster.lab);
    cluster.agree(&fs::read_to_string(repository("tests/workflows").join(workflow)).unwrap())
}

#[test]
fn lammps_goes_on_from_a_restart() {
    if which("lmp").is_none() {
        return skip("needs lammps");
    }
    assert!(agree_on("melt")[0].starts_with("step 40: energy -2.2"));
}

#[test]
fn parallel_hdf5_writes_the_same_file_or_asks_for_a_volume() {
    if which("h5pcc").is_none() {
        return skip("needs libhdf5-openmpi-dev and hdf5-tools");
    }
    let cluster = Cluster::new();
    let program = cluster.lab.sandbox.path("../columns");
    let mut compiler = cluster.lab.sandbox.command("h5pcc");
    compiler.words("-shlib -o").arg(&program).arg(repository("tests/hdf5/columns.c")).run().succeeds();
    let workflow = format!("mpirun {} out.h5; h5dump out.h5 >dump; rm out.h5", program.display());

    let stock = cluster.run(Mode::Stock, "", &workflow);
    stock.outcome.succeeds().prints("hdf5 ok: 2 ranks on 2 hosts");
    for mode in [Mode::InPlace, Mode::Volume] {
        let ours = cluster.run(mode, "", &workflow);
        ours.outcome.succeeds();
        assert!(ours.files() == stock.files(), "{mode:?}");
    }
    cluster.run(Mode::Staged, "", &workflow).outcome.fails().says("needs a directory that they share").says("--volume");
}

#[test]
#[ignore = "needs OpenFOAM"]
fn openfoam_solves_the_cavity_with_its_new_input() {
    let lines = agree_on("cavity");
    assert!(lines.len() == 2 && lines[0] != lines[1], "{lines:?}");
}

#[test]
#[ignore = "needs PyTorch"]
fn torchrun_trains_the_same_model() {
    assert_eq!(agree_on("training"), ["trained"]);
}

#[test]
#[ignore = "needs Dask"]
fn dask_gives_the_same_sum() {
    assert_eq!(agree_on("tasks"), ["499999500000 node0 node1"]);
}
