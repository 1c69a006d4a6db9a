//! Jobs that write separate directories of one volume at once, and jobs that wait for its lock.

use std::process::Command;

use secmpi_tests::{Job, Outcome, Run, S3, Sandbox, skip, which};

struct Owner {
    sandbox: Sandbox,
    s3: Option<S3>,
}

impl Owner {
    /// With a volume in `$STORE` that holds the file `input`.
    fn new(s3: Option<S3>) -> Self {
        let owner = Self { sandbox: Sandbox::new(), s3 };
        owner.sh("secmpi volume create $STORE; echo first >input; secmpi volume put $STORE input").succeeds();
        owner
    }

    fn store(&self) -> &str {
        if self.s3.is_some() { "s3://bucket/array" } else { "store" }
    }

    fn adopt(&self, mut command: Command) -> Command {
        command.env("STORE", self.store());
        if let Some(s3) = &self.s3 { s3.adopt(command) } else { command }
    }

    fn sh(&self, script: &str) -> Outcome {
        self.adopt(self.sandbox.command("sh")).args(["-ec", script]).run()
    }

    fn job(&self, options: &str, script: &str) -> Command {
        let mut shell =
            self.adopt(self.sandbox.secmpi(&format!("shell --local 1 --volume {} {options} -c", self.store())));
        shell.arg(format!("set -e; {script}"));
        shell
    }

    /// A job that has begun, and goes on with `script` once it is sent a line.
    fn waiting_job(&self, options: &str, script: &str) -> Job {
        let mut job = self.job(options, &format!("echo begun; read line; {script}")).start();
        job.await_line("begun");
        job
    }
}

fn jobs_that_commit_at_once_lose_nothing(owner: &Owner) {
    let mut jobs = [0, 1, 2].map(|task| {
        let script = format!("cd out/{task}; for step in 1 2 3 4 5; do echo {task} >$step; sync $step; done; ls ..");
        owner.waiting_job(&format!("--write out/{task} --snapshot-every 1"), &script)
    });
    for job in &mut jobs {
        job.send("\n");
    }
    for job in &mut jobs {
        job.finish().succeeds().lacks("waiting").lacks("warning");
    }
    let read_back =
        "secmpi volume check $STORE >&2; secmpi volume get $STORE / got; cat got/input got/out/*/* | uniq -c";
    assert_eq!(owner.sh(read_back).succeeds().stdout, "      1 first\n      5 0\n      5 1\n      5 2\n");
    owner.sh("secmpi volume snapshots $STORE").succeeds().prints("in /out/2").lacks("fsync");
}

#[test]
fn jobs_share_a_directory_store_which_restic_then_restores_whole() {
    let owner = Owner::new(None);
    jobs_that_commit_at_once_lose_nothing(&owner);
    owner.sh("test -z \"$(ls store/locks)\"").succeeds();
    if which("restic").is_none() {
        return skip("needs restic");
    }
    let restic = "restic --no-cache -r store --password-command 'secmpi volume key password store'";
    owner.sh(&format!("{restic} check; {restic} restore latest --target rescued; diff -r got rescued")).succeeds();
}

#[test]
fn jobs_share_a_store_in_s3() {
    jobs_that_commit_at_once_lose_nothing(&Owner::new(Some(S3::start())));
}

#[test]
fn a_job_changes_nothing_outside_its_directory() {
    let owner = Owner::new(None);
    owner.job("", "mkdir -p out/own out/other; ln input out/own/linked").run().succeeds();
    owner.sh("echo private >tool; mkdir -p out/own; echo given >out/own/given").succeeds();
    let script = "cat tool; mkdir -p out/own/a; cp input out/own/a/copy; mv out/own/a out/own/b; chmod 700 out/own
        for change in 'touch new' 'touch input' 'rm input' 'chmod 600 input' 'mkdir out/new' 'rmdir out/other' \
            'mv input out/own' 'mv out/own/given out/other' 'mv out/own out/moved' 'ln input out/own/hard' \
            'truncate -s 0 out/own/linked' 'truncate -s 0 tool'
        do $change 2>&1 | grep -q 'Read-only file system' || echo allowed: $change; done";
    let mut job = owner.job("--write ./out/own/ --stage-in tool --stage-in out/own/given", script);
    job.run().succeeds().prints("private").lacks("allowed");
    let found = owner.sh("secmpi volume get store / got; cd got; find . -type f | sort | xargs; stat -c %a out/own");
    assert_eq!(found.succeeds().stdout, "./input ./out/own/b/copy ./out/own/given ./out/own/linked\n700\n");

    for directory in ["/out", "../out"] {
        owner.job(&format!("--write {directory}"), "true").run().fails().says("a path from the volume's top");
    }
    owner.job("--write .", "touch anywhere").run().succeeds();
}

#[test]
fn a_job_reads_the_rest_as_it_was_even_after_a_prune() {
    let owner = Owner::new(None);
    owner.job("--write other", "echo old >other/data").run().succeeds();
    owner.sh("echo private >tool").succeeds();
    let script = "sync tool; touch own/early; sync own/early; echo stored; read line; cat other/data tool >own/seen";
    let mut job = owner.waiting_job("--write own --stage-in tool", script);
    job.send("\n").await_line("stored");
    owner.job("--write other", "head -c 2000000 /dev/urandom >other/data").run().succeeds();
    owner.job("--write other", "echo new >other/data").run().succeeds();
    owner.sh("secmpi volume prune store --keep 1; test $(du -sk store/data | cut -f1) -lt 1000").succeeds();
    job.send("\n").finish().succeeds();
    let read_back =
        "secmpi volume prune store --keep 1 >&2; secmpi volume get store / got; cat got/own/seen got/other/*";
    assert_eq!(owner.sh(read_back).succeeds().stdout, "old\nprivate\nnew\n");
}

#[test]
fn a_job_waits_its_turn_and_names_the_holder() {
    let owner = Owner::new(None);
    let mut holder = owner.waiting_job("--write out", "echo done >out/result");
    let name = format!("job {}", &owner.sh("secmpi status").stdout[..8]);
    for options in ["", "--write out/below"] {
        let outcome = owner.job(&format!("{options} --patience 1"), "true").run();
        outcome.fails().says("gave up after 1 s").says(&format!("\"/out\" in it is being written by {name}"));
    }
    owner.sh("secmpi volume put store input").fails().says(&name);

    let mut next = owner.job("--write out/below", "cat out/result").start();
    next.await_line(&format!("s for the volume: \"/out\" in it is being written by {name}"));
    holder.send("\n").finish().succeeds();
    next.finish().succeeds().prints("done");
}

#[test]
fn the_loss_of_a_jobs_last_snapshot_shows() {
    let owner = Owner::new(None);
    let mut slow = owner.waiting_job("--write slow", "touch slow/result");
    owner.sh("ls store/snapshots >before").succeeds();
    owner.job("--write quick", "touch quick/result").run().succeeds();
    owner.sh("cd store/snapshots; ls | grep -vf ../../before | xargs mv -t ../..").succeeds();
    slow.send("\n").finish().fails().says("rolled back");
    owner.sh("secmpi volume ls store").fails().says("rolled back");

    owner.sh("ls | grep -E '^[0-9a-f]{64}$' | xargs mv -t store/snapshots").succeeds();
    owner.sh("secmpi volume get store / got; ls got/quick/result got/slow/result").succeeds();
    owner.job("--read-only", "ls quick/result slow/result").run().succeeds();
    owner.sh("secmpi attach").succeeds();
    owner.job("", "ls quick/result slow/result").run().succeeds();
}
