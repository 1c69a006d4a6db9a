//! Nothing is erased before the owner has it, and nothing of the owner's is lost to it.

use std::fs;

use secmpi_tests::{Mpi, Run};

use crate::site::{Site, under_both_open_mpis, using};

const WRITE: &str = "mkdir results; hostname > results/$(hostname); hostname > $(hostname).dat";

#[test]
fn after_a_misspelt_path_the_message_gives_the_command_that_fetches_the_results() {
    let site = Site::with_logins();
    let outcome = site.script("--stage-out reslts", WRITE).run();
    let id = site.assert_ends(outcome.says("no node has a file that matches \"reslts\"").says("results/node1"), 1);
    outcome.says(&format!("secmpi attach {id} --stage-out PATH"));
    site.secmpi("stop").run().fails().says("the nodes keep the job");
    site.assert_ends(&site.secmpi(&format!("attach {id} --stage-out results")).run(), 0);
    assert_eq!(site.read("results/node1"), "node1\n");
    site.assert_given_up();
}

#[test]
fn a_pattern_takes_its_files_and_the_rest_is_named() {
    let site = Site::with_logins();
    site.assert_ends(
        site.script("--stage-out *.dat", WRITE).run().says("erased with the job").says("results/node1"),
        0,
    );
    assert!(site.has("node0.dat") && site.has("node1.dat") && !site.has("results"));
    site.assert_given_up();
}

#[test]
fn without_stage_out_every_new_or_changed_file_comes_back() {
    let site = Site::with_logins();
    site.lab.sandbox.write("input", "1\n");
    let script = format!("{WRITE}; test $(hostname) = node0 || echo 2 >> input");
    site.assert_ends(site.script("--stage-in input", &script).run().says("staged out 5 files"), 0);
    assert_eq!(["input", "results/node1", "node0.dat"].map(|path| site.read(path)), ["1\n2\n", "node1\n", "node0\n"]);
}

#[test]
fn a_rerun_keeps_what_it_replaces_and_a_failed_one_keeps_the_inputs_too() {
    let site = Site::with_logins();
    site.lab.sandbox.write("ck", "8\n");
    let run = |script: &str| site.script("--stage-in ck --stage-out ck --stage-out out -np 1", script).run();
    site.assert_ends(run("echo 16 > ck; echo 1 > out").lacks("secmpi-replaced"), 0);
    let id = site.assert_ends(&run(": > ck; echo 2 > out; exit 3"), 3);
    let kept = ["ck", "out"].map(|name| site.read(&format!("secmpi-replaced-{id}/{name}")));
    assert_eq!((kept, site.read("out")), (["16\n".into(), "1\n".into()], "2\n".into()));
}

fn every_nodes_logs_come_back(mpi: &Mpi) {
    let site = Site::with_logins();
    let option = if using(mpi).is_empty() { "--output-filename logs" } else { "--output dir=logs" };
    let flags = format!("{} --stage-out logs {option}", using(mpi));
    site.assert_ends(&site.script(&flags, "echo from $(hostname)").run(), 0);
    site.command("grep -rh from logs").run().prints("from node0").prints("from node1");
    site.assert_given_up();
}
under_both_open_mpis!(every_nodes_logs_come_back);

fn a_rank_whose_node_lacks_the_working_directory_leaves_nothing_in_its_home(mpi: &Mpi) {
    let site = Site::with_logins();
    site.lab.sandbox.write("above/here/input", "");
    site.lab.admin(1, "mount -n -t tmpfs none above");
    let mut run = site.command(&format!("-C above/here secmpi run {} {} sh -c", site.nodes(), using(mpi)));
    run.arg("hostname > $(hostname).out").run().succeeds().says("cannot enter");
    assert_eq!([site.read("above/here/node0.out"), site.read("above/here/node1.out")], ["node0\n", "node1\n"]);
    assert!(!site.lab.sandbox.home().join("node1.out").exists());
    site.assert_given_up();
}
under_both_open_mpis!(a_rank_whose_node_lacks_the_working_directory_leaves_nothing_in_its_home);

#[test]
fn results_that_do_not_fit_stay_on_the_nodes() {
    let site = Site::standing();
    fs::create_dir(site.lab.sandbox.path("small")).unwrap();
    site.lab.admin(crate::site::DESK, "mount -n -t tmpfs -o size=1m none small");
    let mut run = site.command(&format!("-C small secmpi run {} --stage-out out sh -c", site.nodes()));
    run.arg("yes | head -c 2000000 > out").run().exits(1).says("no space for the files").says("secmpi attach");
    site.secmpi("attach --results large").run().succeeds();
    assert_eq!(site.read("large/out").len(), 2_000_000);
    site.assert_given_up();
}
