//! Mistakes in a node's description and binaries, mended as each message says until the node runs.

use secmpi_tests::{Outcome, Run};

use crate::cluster::{Cluster, PATIENCE, with_binaries};

/// The number in the advice "memory_mib = N or more".
fn advised_memory(refusal: &Outcome) -> &str {
    let (before, _) = refusal.stderr.split_once(" or more").unwrap();
    before.rsplit(' ').next().unwrap()
}

#[test]
#[ignore = "needs Hafnium and Kitten: make test-arm"]
fn a_node_runs_once_its_description_and_binaries_are_changed_as_advised() {
    let cluster = Cluster::described("", &[]);
    let vms = "{ name = 'a', memory_mib = 201 }, { name = 'b c', cores = 9, own_core = true, memory_mib = 64 }";
    cluster.0.write("node.toml", format!("version = 1\nmemory_mib = 512\nvm = [{vms}]"));
    let change = |old: &str, new: &str| cluster.0.write("node.toml", cluster.read("node.toml").replace(old, new));

    for (advice, old, new) in [
        ("give an even number from 64 to 256", "201", "200"),
        ("letters, digits, '-' or '_'", "'b c'", "'a'"),
        ("give it 1 to 8", "cores = 9", "cores = 8"),
        ("give it one core", "cores = 8", "cores = 1"),
        ("rename one", "'a', cores", "'b', cores"),
    ] {
        cluster.boot(1, "").fails().says(advice);
        change(old, new);
    }
    let refusal = cluster.boot(1, "");
    refusal.fails().says("give the node memory_mib");
    change("512", advised_memory(&refusal));

    let up = |binaries: &str| {
        cluster.0.secmpi("vm up --platform hafnium --description node.toml --cluster c").words(binaries).run()
    };
    up("").fails().says("--hafnium or HAFNIUM_IMAGE");
    up("--hafnium /bin/sh").fails().says("--kitten or KITTEN_IMAGE");
    up("--hafnium /bin/sh --kitten /bin/sh").fails().says("give the .bin file, not the ELF file");

    let cluster = cluster.up(1, "");
    cluster.run("-np 2 ./app").fails().says("node1/b: cannot run ./app").says("raise the VM's memory_mib");
    cluster.secmpi("vm down --cluster c").succeeds();
    let vms = "{ name = 'a', memory_mib = 200 }, { name = 'b', own_core = true, memory_mib = 128 }";
    cluster.0.write("node.toml", format!("version = 1\nmemory_mib = 1024\nvm = [{vms}]"));
    cluster.up(1, "").run("-np 2 ./app").succeeds();
}

#[test]
#[ignore = "needs Hafnium and Kitten: make test-arm"]
fn more_vms_than_a_node_holds_run_on_more_nodes() {
    let cluster = Cluster::described("", &[]);
    let describe = |vms: usize| {
        let tables: String = (0..vms).map(|vm| format!("[[vm]]\nname = 'vm{vm}'\nmemory_mib = 128\n")).collect();
        cluster.0.write("node.toml", format!("version = 1\nmemory_mib = 2048\n{tables}"));
    };
    describe(8);
    cluster.boot(1, "").fails().says("raise --nodes for more VMs");
    describe(4);
    cluster.up(2, "").run("-np 8 ./app").succeeds();
}

#[test]
#[ignore = "needs Hafnium and Kitten: make test-arm"]
fn a_program_that_does_not_fit_runs_with_more_memory() {
    let cluster = Cluster::described("", &[]);
    // The VM holds this twice, in the file and in the process.
    cluster.0.write("large.c", "char large[120 << 20] = {1};");
    cluster.compile("-o app large.c -Wl,--undefined=large", "tests/mpi/kitten.c");
    let run_with = |memory: &str| {
        let mut up = cluster.0.secmpi(&format!("vm up --platform hafnium --memory {memory} --cluster c"));
        with_binaries(&mut up).finish_within(PATIENCE).succeeds();
        let outcome = cluster.run("-np 1 ./app");
        cluster.secmpi("vm down --cluster c").succeeds();
        outcome
    };
    run_with("256M").fails().says("raise the VM's memory_mib, or --memory");
    run_with("512M").succeeds();
}
