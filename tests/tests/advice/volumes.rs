//! Advice about volumes, their keys and their snapshots.

use std::collections::BTreeSet;
use std::fs;

use secmpi_tests::{Outcome, Run, Sandbox, advice, advised_command};

#[test]
fn a_volume_is_made_filled_and_searched_as_the_messages_say() {
    let sandbox = Sandbox::new();
    let volume = |words: &str| sandbox.secmpi("volume").words(words).run();
    let follow = |outcome: &Outcome, verb: &str, words: &str| {
        sandbox.secmpi(advised_command(outcome.fails(), &format!("volume {verb}"))).words(words).run()
    };
    sandbox.write("data/file", "text");
    follow(&volume("ls store"), "create", "store").succeeds();
    follow(&volume("create data"), "put", "store data").succeeds();
    follow(&volume("get store absent copy"), "ls", "store").succeeds().prints("data/");
    let snapshots = follow(&volume("get store data copy --snapshot zz"), "snapshots", "store");
    let newest = &snapshots.succeeds().stdout.lines().last().unwrap()[..8];
    volume(&format!("get store data copy --snapshot {newest}")).succeeds();

    sandbox.write("other/data", "a file of the directory's name");
    sandbox.write("other/file/inner", "a directory of the file's name");
    follow(&volume("put store other/file data/file"), "rm", "store data/file").succeeds();
    volume("put store other/file data/file").succeeds();
}

#[test]
fn a_key_that_was_backed_up_opens_the_volume_in_a_new_home() {
    let sandbox = Sandbox::new();
    let created = sandbox.secmpi("volume create store").run();
    let export = advised_command(created.succeeds(), "volume key export");
    sandbox.secmpi(&export.replace("STORE", "store").replace("FILE", "backup")).run().succeeds();
    fs::remove_dir_all(sandbox.home().join(".config")).unwrap();
    let keyless = sandbox.secmpi("volume ls store").run();
    sandbox.secmpi(advised_command(keyless.fails(), "volume key import")).words("store backup").run().succeeds();
    sandbox.secmpi("volume ls store").run().succeeds();
}

#[test]
fn a_name_that_could_mean_two_things_is_made_plain() {
    let sandbox = Sandbox::new();
    let volume = |words: &str| sandbox.secmpi("volume").words(words).run();
    sandbox.write("file", "text");
    volume("create store").succeeds();
    volume("put store file directory/first").succeeds();
    volume("put store file directory").fails().says("end PATH with /");
    volume("put store file directory/").succeeds();
    volume("get store directory/file file").fails().says("name another place");
    volume("get store directory/file copy").succeeds();

    // Of 17 snapshots, two begin with the same digit.
    let with_a_shared_digit = (0..17).find_map(|number| {
        volume(&format!("put store file {number}")).succeeds();
        let mut digits = BTreeSet::new();
        let snapshots = volume("snapshots store").stdout;
        snapshots.lines().find(|line| !digits.insert(&line[..1])).map(|line| line[..8].to_owned())
    });
    let id = with_a_shared_digit.unwrap();
    volume(&format!("ls store --snapshot {}", &id[..1])).fails().says("give more of its ID");
    volume(&format!("ls store --snapshot {id}")).succeeds();
}

#[test]
fn a_job_that_holds_a_volume_is_stopped() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "text");
    sandbox.secmpi("volume create store").run().succeeds();
    sandbox.secmpi("run --local 1 --volume store --detach sleep 600").run().succeeds();
    let put = sandbox.secmpi("volume put store file").run();
    let unlock = sandbox.secmpi("volume unlock store").run();
    assert_eq!(advised_command(put.fails(), "stop"), advised_command(unlock.fails(), "stop"));
    sandbox.secmpi(advised_command(&put, "stop")).run().succeeds();
    sandbox.secmpi("volume put store file").run().succeeds();
}

#[test]
fn work_that_was_set_aside_is_copied_from_its_snapshot() {
    let sandbox = Sandbox::new();
    sandbox.secmpi("volume create store").run().succeeds();
    let mut job = sandbox.secmpi("shell --local 1 --volume store -c").arg("echo begun; cat; echo work >result").start();
    job.await_line("begun");
    let take_over = "rm store/locks/*; touch other; secmpi volume put store other";
    sandbox.command("sh").args(["-ec", take_over]).run().succeeds();
    let outcome = job.finish();
    let snapshot = advice(outcome.fails().says("secmpi volume get"), "--snapshot", &['`']);
    sandbox.secmpi("volume get store result result").words(snapshot).run().succeeds();
    assert_eq!(fs::read_to_string(sandbox.path("result")).unwrap(), "work\n");
}
