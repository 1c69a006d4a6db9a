//! `secmpi volume`: what a store gives back, what it shows, and what happens when it is damaged, full or shared.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::Signal;
use secmpi_tests::{Job, Outcome, PATIENCE, Run, S3, Sandbox, eventually, repository, skip, which};

const TREE: &str = r#"
    mkdir -p tree/venv/bin tree/empty tree/read-only
    ln -s /usr/bin/python3 tree/venv/bin/python
    ln -s nowhere tree/dangling
    yes MARKER-CONTENT | head -c 3000000 >tree/MARKER-NAME
    head -c 2500000 /dev/urandom >tree/noise
    echo 'echo ran' >tree/venv/bin/tool
    ln tree/venv/bin/tool tree/same-tool
    truncate -s 20M tree/hole
    printf '{"nodes":[]}\n' >tree/read-only/like-an-empty-directory
    touch tree/nothing "tree/$(printf 'odd \377\n\033"\\ é')"
    mkfifo tree/pipe
    chmod 750 tree/venv/bin/tool; chmod 400 tree/noise; chmod 555 tree/read-only; chmod 1777 tree/empty
    touch -h -d '1999-12-31 23:59:58.123456789' tree/noise tree/dangling tree/venv
    touch -d '1960-01-01 00:00:00.25' tree/nothing
"#;

struct Owner(Sandbox);

impl Owner {
    /// With a volume `store` that holds `tree`.
    fn new() -> Self {
        let owner = Self(Sandbox::new());
        owner.sh(TREE);
        owner.volume("create store").succeeds().says("key export");
        owner.volume("put store tree").succeeds().says("put 7 files");
        owner
    }

    fn volume(&self, words: &str) -> Outcome {
        self.0.secmpi("volume").words(words).run()
    }

    fn colleague(&self, words: &str) -> Outcome {
        self.0.secmpi("volume").words(words).env("SECMPI_HOME", self.0.path("colleague")).run()
    }

    fn share(&self) {
        self.volume("key export store key.json").succeeds();
        self.colleague("key import store key.json").succeeds();
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        self.0.command("sh").args(["-ec", script]).run().succeeds().stdout.clone()
    }

    #[track_caller]
    fn assert_same_tree(&self, copy: &str) {
        let describe = "find . -printf '%p %M %T@ %l\\n' -type f -printf '%p %n ' -exec cksum {} \\; | cat -v | sort";
        assert_eq!(self.sh(&format!("cd {copy}; {describe}")), self.sh(&format!("cd tree; {describe}")));
    }

    /// The store's files below `directory`, largest first.
    fn files(&self, directory: &str) -> Vec<PathBuf> {
        let found = self.sh(&format!("find store/{directory} -type f -printf '%s %p\\n' | sort -rn | cut -d' ' -f2"));
        found.lines().map(|line| self.0.path(line)).collect()
    }

    fn snapshots(&self) -> Vec<String> {
        self.volume("snapshots store").stdout.lines().map(|line| line[..8].into()).collect()
    }

    /// A `put` that holds the lock, and would take hours.
    fn writer(&self) -> Job {
        self.sh("truncate -s 4T endless");
        let job = self.0.secmpi("volume put store endless").start();
        assert!(eventually(PATIENCE, || !self.files("locks").is_empty()));
        job.signal(Signal::STOP);
        job
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.command("chmod").words("-R u+w .").run();
    }
}

fn name(path: &Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}

fn flip(path: &Path, at: usize) {
    let mut bytes = fs::read(path).unwrap();
    bytes[at] ^= 1;
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_tree_comes_back_with_its_links_modes_and_times_and_the_store_shows_none_of_it() {
    let owner = Owner::new();
    owner.volume("get store tree copy").succeeds();
    owner.assert_same_tree("copy");
    assert_eq!(owner.sh("stat -c %b copy/hole"), "0\n");
    owner.volume("ls store tree/venv/bin").succeeds().prints("python -> /usr/bin/python3").prints("-rwxr-x---");
    owner.volume("ls store tree").succeeds().prints("1999-12-31T23:59:58Z noise").prints(r#""odd \xFF\n\u{1b}"#);
    owner.volume("check store").succeeds().prints("whole: 2 snapshots");

    let _writer = owner.writer();
    let (host, noise) = (owner.sh("uname -n"), fs::read(owner.0.path("tree/noise")).unwrap());
    for file in owner.files("") {
        let bytes = fs::read(&file).unwrap();
        let host = format!("\"{}\"", host.trim());
        for secret in [b"MARKER", &b"python3"[..], b"secmpi", host.as_bytes(), &noise[..16]] {
            assert!(!bytes.windows(secret.len()).any(|window| window == secret), "{file:?} shows {secret:?}");
        }
    }
    assert_eq!(owner.sh("find store | grep -Ev '/[0-9a-f]+$' | sort | xargs"), LAYOUT);
}

const LAYOUT: &str = "store store/config store/data store/index store/keys store/locks store/snapshots store/tmp\n";

#[test]
fn put_merges_get_replaces_nothing_and_earlier_snapshots_stay() {
    let owner = Owner::new();
    owner.sh("mkdir -p more/venv out; echo new >more/noise; echo added >more/venv/added; echo mine >out/noise");
    owner.volume("put store more tree").succeeds();
    owner.volume("put store more/noise a/b/").succeeds().says("\"/a/b/noise\"");
    owner.volume("put store more/noise .").succeeds().says("\"/noise\"");
    owner.volume("ls store tree/venv").succeeds().prints("added").prints("bin/");
    owner.volume("put store more/noise tree").fails().says("only one of them is a directory");
    owner.volume("put store more/noise noise/below").fails().says("\"/noise\" is not a directory");
    owner.volume("put store absent").fails().says("cannot read \"absent\"");
    owner.volume("put store more ../up").fails().says("cannot hold `..`");
    owner.volume("put store /dev/null").fails().says("neither a file nor a directory");

    for words in ["tree/noise out", "tree/noise out/noise", "/ out"] {
        owner.volume(&format!("get store {words}")).fails().says("exists already");
    }
    owner.volume("get store absent out").fails().says("there is no \"/absent\"");
    assert_eq!(owner.sh("ls -A out; cat out/noise"), "noise\nmine\n");
    owner.sh("chmod 6755 more/noise");
    owner.volume("put store more/noise set-id").succeeds();
    owner.volume("get store / all").succeeds();
    assert_eq!(owner.sh("cat all/tree/noise all/a/b/noise; stat -c %a all/set-id"), "new\nnew\n755\n");

    owner.volume("rm store tree").succeeds();
    owner.volume("ls store").succeeds().lacks("tree");
    let first = &owner.snapshots()[1];
    owner.volume(&format!("get store tree copy --snapshot {first}")).succeeds();
    owner.assert_same_tree("copy");
    owner.volume(&format!("revert store {first}")).succeeds();
    owner.volume("ls store").succeeds().prints("tree/").lacks("noise");

    owner.volume("create store").fails().says("not empty");
    owner.volume("create tree").fails().says("not empty");
    owner.volume("create gs://bucket").fails().says("a directory, s3://BUCKET/PREFIX or ssh://HOST/PATH");
    owner.volume("ls elsewhere").fails().says("you have no key");
}

#[test]
fn each_kind_of_damage_is_an_error_that_names_the_file() {
    let owner = Owner::new();
    owner.sh("cp -a store whole");
    let (packs, index) = (owner.files("data"), owner.files("index").remove(0));
    let (data, directories) = (&packs[0], &packs[1]);
    let newest = owner.files("snapshots").into_iter().find(|file| name(file).starts_with(&owner.snapshots()[1]));
    let (newest, config) = (newest.unwrap(), owner.0.path("store/config"));
    let oldest = owner.files("snapshots").into_iter().find(|file| *file != newest).unwrap();

    let alter = |file: &Path| flip(file, file.metadata().unwrap().len() as usize / 3);
    let shorten = |file: &Path| fs::write(file, &fs::read(file).unwrap()[..100]).unwrap();
    let remove = |file: &Path| fs::remove_file(file).unwrap();
    let swap = |file: &Path| _ = fs::copy(if file == newest { &oldest } else { &packs[2] }, file).unwrap();
    for file in [data, directories, &index, &newest, &config] {
        for damage in [&alter as &dyn Fn(&Path), &shorten, &remove, &swap] {
            damage(file);
            let named = if *file == index && !index.exists() { "index/" } else { name(file) };
            let (got, checked) = (owner.volume("get store tree copy"), owner.volume("check store"));
            got.fails().says(named);
            checked.fails().says(named);
            if file == data {
                got.says("cannot get \"/tree/");
                checked.says("\"/tree/noise\" in snapshot");
            }
            assert_eq!(owner.sh("ls -A | xargs; rm -r store; cp -a whole store"), "store tree whole\n");
        }
    }
    alter(&owner.files("keys")[0]);
    owner.volume("check store").fails().says("keys/");
    owner.sh("rm -r store; cp -a whole store");

    // No change succeeds while the newest snapshot lacks data, which is stored again rather than taken for present.
    remove(data);
    owner.volume("put store tree/nothing").fails().says("was saved, but").says(name(data));
    owner.volume("put store tree").succeeds();
    owner.volume("check store").succeeds();
}

#[test]
fn a_file_that_is_put_again_mends_every_snapshot_and_prune_keeps_the_good_copy() {
    let owner = Owner(Sandbox::new());
    owner.sh("head -c 5000000 /dev/urandom >noise; secmpi volume create store; secmpi volume put store noise");
    let first = &owner.snapshots()[1];
    let pack = &owner.files("data")[0];
    for chunk in 0..4 {
        flip(pack, (chunk << 20) + 1000);
    }
    owner.volume("check store").fails().says("\"/noise\"").says("copy it in again");
    owner.volume("put store noise again").succeeds();
    owner.sh(&format!("secmpi volume get store noise old --snapshot {first}; cmp noise old"));
    owner.volume("check store").succeeds().says(name(pack)).says("prune");
    owner.volume("prune store").succeeds();
    owner.volume("check store").succeeds().lacks("altered");

    // Only restic reads a pack's header.
    let pack = &owner.files("data")[0];
    flip(pack, pack.metadata().unwrap().len() as usize - 30);
    owner.volume("check store").succeeds().says(name(pack));
    owner.volume("prune store").succeeds();
    owner.volume("check store").succeeds().lacks("altered");

    // What cannot be mended yet is left, so that it can be later.
    flip(&owner.files("data")[0], 1000);
    owner.sh("rm -f $(find store/data -size +2M)");
    owner.volume("prune store").fails().says("is missing");
    owner.sh(
        "secmpi volume put store noise; secmpi volume check store; secmpi volume get store again new; cmp noise new",
    );
}

#[test]
fn a_store_at_a_new_address_is_known_by_its_key_and_held_to_its_pin() {
    let owner = Owner::new();
    owner.sh("cp -a store old; secmpi volume rm store tree/noise; mv store moved; secmpi volume create other");
    owner.volume("ls moved").succeeds().says("that you have used as").prints("tree/");
    owner.volume("ls old").fails().says("rolled back");
    owner.sh("rm -r moved; mv other moved");
    owner.volume("ls moved").fails().says("swapped for another");
}

#[test]
fn an_interrupted_get_leaves_nothing_in_clear() {
    let (owner, s3) = (Owner(Sandbox::new()), S3::start());
    owner.sh("mkdir many out; seq 3000 | split -l 1 -a 4 - many/");
    for words in ["volume create s3://bucket/a", "volume put s3://bucket/a many"] {
        s3.adopt(owner.0.secmpi(words)).run().succeeds();
    }
    let mut get = s3.adopt(owner.0.secmpi("volume get s3://bucket/a many out")).start();
    // While the test holds the mock's state, the command gets no answer, and so cannot finish.
    let interrupt_once_begun = || {
        let _silent = s3.state();
        let has_begun = !owner.sh("find out -type f -size +0 | head -1").is_empty();
        if has_begun {
            get.interrupt();
            assert!(eventually(PATIENCE, || owner.sh("ls -A out").is_empty()));
        }
        has_begun
    };
    assert!(eventually(PATIENCE, interrupt_once_begun));
    get.finish().fails().says("interrupted");
    assert!(s3.state().objects.keys().all(|key| !key.contains("/locks/")));
}

#[test]
fn a_store_that_is_rolled_back_or_swapped_is_refused() {
    let owner = Owner::new();
    owner.share();
    owner.sh("cp -a store old; echo 1 >one");
    owner.volume("put store one").succeeds();
    owner.sh("rm -r store; cp -a old store");
    for words in ["ls store", "get store tree copy", "put store one", "check store", "prune store", "snapshots store"] {
        owner.volume(words).fails().says("rolled back: snapshot 3 is gone");
    }
    owner.volume("key import store key.json").fails().says("rolled back");
    // Somebody who never saw the lost snapshot cannot cover it up.
    owner.colleague("put store one two").succeeds();
    owner.colleague("put store one three").succeeds();
    owner.colleague("prune store --keep 1").succeeds();
    owner.volume("ls store").fails().says("does not follow from").says("volume revert");
    owner.volume(&format!("revert store {}", owner.snapshots()[0])).succeeds();
    owner.volume("ls store").succeeds().prints("three").lacks("one");
    owner.colleague("ls store").succeeds();

    owner.volume("create other").succeeds();
    owner.sh("rm -r store; ln -s other store");
    owner.volume("ls store").fails().says("swapped for another");
}

#[test]
fn an_exported_key_serves_a_colleague_whose_work_the_owner_then_follows() {
    let owner = Owner::new();
    owner.colleague("ls store").fails().says("key import");
    owner.share();
    assert_eq!(owner.sh("stat -c %a key.json ~/.config/secmpi/volumes/*.json"), "600\n600\n");
    owner.volume("key export store key.json").fails().says("exists");
    owner.sh("echo 1 >one; cp -a store old");
    owner.colleague("put store one").succeeds();
    owner.colleague("put store one two").succeeds();
    // This removes the snapshot that the owner has pinned, and the next one.
    owner.colleague("prune store --keep 1").succeeds();
    owner.colleague("prune store --keep 1").succeeds();
    owner.volume("ls store").succeeds().prints("two");

    owner.sh("mv store moved; secmpi volume key export store - | secmpi volume key import moved -; ln -s moved link");
    owner.volume("get link tree copy").succeeds();
    owner.assert_same_tree("copy");
    owner.sh("mv old store");
    owner.volume("ls store").fails().says("rolled back");

    owner.volume("create other").succeeds();
    owner.volume("key import other key.json").fails().says("the key does not fit");
    owner.sh(r#"sed 's/"version": 1/"version": 2/' key.json >newer; sed 's/"key": "./"key": "/' key.json >short"#);
    owner.volume("key import moved newer").fails().says("upgrade secmpi");
    owner.volume("key import moved short").fails().says("not a volume's key");
    owner.volume("ls other").succeeds();
}

#[test]
fn a_second_writer_is_refused_by_name_until_the_first_is_dead() {
    let owner = Owner::new();
    owner.share();
    let mut writer = owner.writer();
    for words in ["put store tree again", "rm store tree", "prune store"] {
        owner.volume(words).fails().says("being written by put (");
        owner.colleague(words).fails().says("being written by put (").says("volume unlock");
    }
    owner.volume("unlock store").fails().says("has not ended");
    owner.volume("get store tree copy").succeeds();
    owner.colleague("check store").succeeds();

    writer.signal(Signal::KILL);
    writer.finish();
    owner.colleague("rm store tree/noise").fails().says("volume unlock");
    owner.volume("rm store tree/noise").succeeds();
    owner.writer().signal(Signal::KILL);
    owner.colleague("unlock store").succeeds().says("removed the lock of put");
    owner.colleague("rm store tree/hole").succeeds();
    assert_eq!(owner.files("locks"), [""; 0].map(PathBuf::from));
}

#[test]
fn stock_restic_checks_and_restores_a_volume_also_after_a_prune() {
    if which("restic").is_none() {
        return skip("needs restic");
    }
    let owner = Owner::new();
    let restic = |words: &str| {
        owner.sh(&format!("restic -r store --no-cache --password-command 'secmpi volume key password store' {words}"))
    };
    restic("check --read-data");
    restic("restore latest --target first");
    owner.assert_same_tree("first/tree");

    owner.sh("mkdir more; head -c 3000000 /dev/urandom >more/large; echo kept >more/small");
    owner.volume("put store more").succeeds();
    owner.volume("rm store more/large").succeeds();
    owner.volume("prune store").succeeds().prints("removed 0 snapshots and 0 bytes");
    owner.volume("prune store --keep 1").succeeds().prints("removed 3 snapshots and 2.9 MiB");
    owner.volume("check store").succeeds();
    restic("check --read-data");
    restic("restore latest --target second");
    owner.assert_same_tree("second/tree");
    assert_eq!(owner.sh("cat second/more/*"), "kept\n");

    // What restic writes is left alone.
    restic("backup more");

    // restic takes a lock for stale if it names this host and a process that has ended, as that of a detached job does.
    let mut writer = owner.writer();
    writer.signal(Signal::KILL);
    writer.finish();
    restic("unlock");
    assert_eq!(owner.files("locks").len(), 1);
    owner.volume("unlock store").succeeds();

    // Without an index all data looks unneeded.
    owner.sh("rm store/index/*");
    owner.volume("prune store").fails().says("index");
    restic("rebuild-index");
    owner.volume("prune store --keep 1").succeeds();
    owner.volume("get store tree copy").succeeds();
    owner.assert_same_tree("copy");
    restic("check --read-data");
}

#[test]
fn after_a_full_store_the_last_snapshot_is_whole_and_prune_makes_room() {
    let script = "mkdir small; mount -t tmpfs -o size=24m none small; cd small
        head -c 40000000 /dev/urandom >../large; head -c 12000000 /dev/urandom >../fits; echo first >../first
        secmpi volume create store; secmpi volume put store ../first
        if secmpi volume put store ../large; then exit 1; fi
        secmpi volume check store; secmpi volume prune store; secmpi volume put store ../fits
        cat /dev/zero >rest || secmpi volume get store / ../out
        cmp ../out/fits ../fits; cat ../out/first; ls ../out
        rm rest; secmpi volume rm store fits; cat /dev/zero >rest || true
        if secmpi volume prune store; then exit 1; fi
        secmpi volume prune store --keep 1; secmpi volume put store ../fits; secmpi volume check store";
    let outcome = Sandbox::new().command("unshare").args(["-rm", "sh", "-ec", script]).run();
    outcome.succeeds().says("cannot write to the store's data: No space left").prints("first\nfirst\nfits\n");
    outcome.says("keep fewer snapshots with --keep").prints("removed 3 snapshots and 11.4 MiB");
}

#[test]
fn s3_with_paged_lists_and_retried_errors() {
    let (owner, s3) = (Owner(Sandbox::new()), S3::start());
    owner.sh(TREE);
    let command =
        |words: &str| s3.adopt(owner.0.secmpi(&format!("volume {}", words.replace('@', "s3://bucket/a+b/é"))));
    s3.state().is_unreliable = true;
    for words in ["create @", "put @ tree", "put @ tree/noise", "rm @ noise", "prune @ --keep 2", "get @ tree copy"] {
        command(words).run().succeeds();
    }
    owner.assert_same_tree("copy");
    s3.state().is_unreliable = false;
    command("check @").run().succeeds().prints("whole: 2 snapshots");
    assert!(s3.state().faults > 10 && s3.state().later_pages > 2);
    assert!(s3.state().objects.keys().all(|key| key.starts_with("a+b/é/") && !key.contains("/locks/")));

    command("create @").run().fails().says("already holds a volume");
    command("create s3://absent/a").run().fails().says("NoSuchBucket");
    command("ls @").env("AWS_ACCESS_KEY_ID", "other").run().fails().says("403 InvalidAccessKeyId").lacks("X-Amz");
    command("ls @").env_remove("AWS_SECRET_ACCESS_KEY").run().fails().says("set AWS_SECRET_ACCESS_KEY");
    s3.state().fill();
    command("rm @ tree").run().fails().says("the store is full");
    command("ls @").run().succeeds().prints("tree/");
    s3.state().objects.values_mut().max_by_key(|object| object.len()).unwrap().truncate(100);
    command("get @ tree other").run().fails().says("has been shortened");
}

#[test]
fn a_volume_of_format_1_still_opens() {
    let owner = Owner(Sandbox::new());
    owner.0.command("cp").arg("-rT").arg(repository("tests/released/volume-1")).arg(".").run().succeeds();
    owner.volume("key import store key.json").succeeds();
    owner.volume("check store").succeeds().prints("whole: 2 snapshots");
    owner.volume("put store key.json").succeeds();
    owner.volume("get store sample copy").succeeds();
    let facts = owner.sh("cd copy; uniq -c text; readlink link; stat -c '%a %h %Y' text");
    assert_eq!(facts, "    100 a line\n/usr/bin/python3\n640 2 1700000000\n");
}
