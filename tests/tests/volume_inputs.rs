//! `--stage-in` and `secmpi volume put` bring in the owner's changes, and undo no job's work unless they are asked to.

use secmpi_tests::{Outcome, Run, Sandbox, repository};

struct Owner(Sandbox);

impl Owner {
    fn new() -> Self {
        let owner = Self(Sandbox::new());
        owner.sh("secmpi volume create store").succeeds();
        owner
    }

    fn sh(&self, script: &str) -> Outcome {
        self.0.command("sh").args(["-ec", script]).run()
    }

    fn job(&self, options: &str, script: &str) -> Outcome {
        self.0.secmpi(&format!("shell --local 1 --volume store {options} -c")).arg(format!("set -e; {script}")).run()
    }

    /// Each name below `case` in the volume, with a file's text or a link's target.
    fn case(&self) -> String {
        let describe = r"rm -rf got; secmpi volume get store case got; cd got
            find . -mindepth 1 -type f -printf '%P=' -exec cat {} \; -o -type l -printf '%P>%l\n' -o -printf '%P/\n'";
        let mut lines: Vec<_> = self.sh(describe).succeeds().stdout.lines().map(str::to_owned).collect();
        lines.sort();
        lines.join(" ")
    }
}

#[test]
fn a_rerun_goes_on_from_its_checkpoint_whatever_the_clocks_say() {
    let owner = Owner::new();
    owner.sh("echo 0 >ck; echo 1 >step").succeeds();
    // The job's checkpoint has the size of the owner's, and seems older.
    let advance = "echo $(($(cat ck) + $(cat step))) >new; touch -d 1990-01-01 new; mv new ck; echo at $(cat ck)";
    let run = |options: &str| owner.job(&format!("--stage-in ck --stage-in step {options}"), advance);
    run("").succeeds().prints("at 1").lacks("kept");

    owner.sh("echo 2 >step; touch -d 1980-01-01 step; touch ck; secmpi volume prune store --keep 1").succeeds();
    let rerun = run("--receipt receipt.json");
    rerun.succeeds().prints("at 3").says("staged in 1 file");
    rerun.says("kept what a job has changed in the volume: \"ck\"; --overwrite takes yours instead");
    assert_eq!(owner.sh("grep -c '\"ck\"' receipt.json || true").stdout, "0\n");
    run("--overwrite").succeeds().prints("at 2").lacks("kept");

    // Once the owner has the job's file, that is the owner's to edit.
    owner.sh("rm ck; secmpi volume get store ck ck; secmpi volume put store ck; echo 7 >ck").succeeds();
    run("").succeeds().prints("at 9").lacks("kept");
}

const CASE: &str = "mkdir -p case/gone case/empty case/to-file; cd case; ln -s edited link; ln -s edited own-link
    for name in edited changed removed to-directory gone/old to-file/old; do echo first >$name; done";
const WORK: &str = "cd case; echo job >changed; echo job >made; ln -sf made link; rm -r removed gone empty to-*
    mkdir to-directory; echo job >to-directory/result; echo job >to-file";
const EDITS: &str = "cd case; echo second >edited; echo second >added; ln -sf added own-link";
const MERGED: &str = "added=second changed=job edited=second link>made made=job own-link>added to-directory/ \
    to-directory/result=job to-file=job";
const OVERWRITTEN: &str = "added=second changed=first edited=second empty/ gone/ gone/old=first link>edited made=job \
    own-link>added removed=first to-directory=first to-file/ to-file/old=first";
const KEPT: &str = r#""case/changed", "case/empty" (removed), "case/gone" (removed), "case/link", "case/removed" (removed), and 2 more"#;

#[test]
fn staging_keeps_every_kind_of_change_and_takes_every_edit() {
    let owner = Owner::new();
    owner.sh(CASE).succeeds();
    owner.job("--stage-in case", WORK).succeeds();
    owner.sh(EDITS).succeeds();
    owner.job("--stage-in case", "true").succeeds().says(KEPT);
    assert_eq!(owner.case(), MERGED);
    owner.job("--stage-in case --overwrite", "true").succeeds().lacks("kept");
    assert_eq!(owner.case(), OVERWRITTEN);
}

#[test]
fn put_does_the_same_and_fails_if_both_have_changed_a_file() {
    let owner = Owner::new();
    owner.sh(&format!("({CASE}); secmpi volume put store case")).succeeds();
    owner.job("", WORK).succeeds();
    owner.sh(&format!("({EDITS}); secmpi volume put store case")).succeeds().says(KEPT);
    assert_eq!(owner.case(), MERGED);
    owner.sh("echo mine >made; secmpi volume put store made case/").exits(1).says("\"case/made\"; --overwrite");
    owner.sh("secmpi volume put store case --overwrite").succeeds().lacks("kept");
    assert_eq!(owner.case(), OVERWRITTEN);

    // What the owner has removed is not what a job has.
    owner.sh("secmpi volume rm store case/gone; secmpi volume put store case").succeeds().lacks("kept");
    assert_eq!(owner.case(), OVERWRITTEN);
    owner.sh("rm -r case/gone; touch case/gone; secmpi volume put store case").fails().says("secmpi volume rm");
    owner.sh("secmpi volume rm store case/gone; secmpi volume put store case").succeeds();
}

#[test]
fn a_job_that_never_starts_stages_nothing() {
    let owner = Owner::new();
    owner.sh("echo 1 >input").succeeds();
    owner.job("--stage-in input --write input/below", "true").fails().says("\"/input\" is not a directory");
    owner.sh("secmpi volume ls store; ls store/locks").succeeds().lacks("input");
    owner.job("--stage-in input --patience 1", "cat input").succeeds().prints("1").lacks("kept");
}

#[test]
fn what_an_earlier_release_has_put_is_still_the_owners() {
    let owner = Owner(Sandbox::new());
    owner.0.command("cp").arg("-rT").arg(repository("tests/released/volume-1")).arg(".").run().succeeds();
    owner.sh("secmpi volume key import store key.json; echo edited >text").succeeds();
    owner.sh("secmpi volume put store text sample/; secmpi volume get store sample/text got; cmp text got").succeeds();
}

#[test]
fn a_volume_of_format_3_opens_with_its_directories_and_its_record_of_inputs() {
    let owner = Owner(Sandbox::new());
    owner.0.command("cp").arg("-rT").arg(repository("tests/released/volume-3")).arg(".").run().succeeds();
    owner.sh("secmpi volume key import store key.json; secmpi volume check store").succeeds();
    owner.sh("echo 0 >ck; echo 2 >step; secmpi volume put store step; secmpi volume put store ck").succeeds();
    let files = owner.sh("secmpi volume get store / got; cd got; cat a/result b/result ck step");
    assert_eq!(files.succeeds().stdout, "a\nb\n5\n2\n");
}
