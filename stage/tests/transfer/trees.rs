//! Trees arrive whole, both ways.

use std::fs;
use std::os::unix::fs::MetadataExt;

use secmpi_stage::stage_in;

use crate::site::Site;

/// SHA-256 of "abc", from FIPS 180-2.
const ABC: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

#[tokio::test]
async fn a_tree_keeps_its_bytes_modes_times_and_inner_links() {
    let mut site = Site::new(2);
    let make = "mkdir -p in/sub in/empty; cd in/sub; printf abc > app; chmod 4751 app; ln -s ../sub/app inner
        ln -s ../../elsewhere outer; mkfifo pipe; touch -d @1000000000.5 app .; chmod 550 .";
    site.sh("here", make);
    site.stage_in("in in/sub/app").await;
    assert_eq!(Vec::from_iter(site.inputs.iter().map(|file| (&*file.path, &*file.sha256))), [("in/sub/app", ABC)]);
    site.says("not staged: in/sub/outer is a link to ../../elsewhere, outside the staged path");
    site.says("not staged: in/sub/pipe is not a file");

    site.sh("n0 n1", "cp -a in out; touch out/empty; touch -h out/sub/inner");
    site.fetch("out").await;
    for (place, tree) in [("n1", "in"), ("here", "out")] {
        let seen = site.sh(place, &format!("cd {tree}; stat -c '%a %.1Y' sub sub/app; ls . sub; cat sub/inner"));
        assert_eq!(seen, "550 1000000000.5\n751 1000000000.5\n.:\nempty\nsub\n\nsub:\napp\ninner\nabc");
    }
    site.sh(".", "chmod -R u+w .");
}

#[tokio::test]
async fn holes_stay_holes() {
    let mut site = Site::new(1);
    site.sh("here", "truncate -s 70M in; seq 400000 >> in; truncate -s 80M in");
    site.stage_in("in").await;
    site.sh("n0", "mv in out");
    let results = site.try_fetch("out").await.unwrap();
    assert_eq!(results.files[0].sha256, site.inputs[0].sha256);
    site.sh("here", "cmp in out");
    assert!(fs::metadata(site.path("here/out")).unwrap().blocks() * 512 < 4 << 20);
}

#[tokio::test]
async fn a_cut_transfer_leaves_the_old_files_and_nothing_else() {
    let mut site = Site::new(2);
    site.sh("here", "mkdir out; echo old > out/n0");
    site.sh("n0 n1", "mkdir out; yes $0 | head -c 100000 > out/$0");
    for cut in [0, 20, 50_000] {
        site.cut.set(cut);
        let error = site.try_fetch("out").await.unwrap_err();
        assert!(format!("{error:#}").starts_with("cannot stage out from n1"), "{error:#}");
        assert_eq!(site.sh("here", "find . -mindepth 1; cat out/n0"), "./out\n./out/n0\nold\n");
    }
    site.cut.set(u64::MAX);
    site.sh("here", "mkdir .secmpi-partial-J-killed");
    assert_eq!(site.fetch("out").await.files.len(), 2);
    assert!(!site.path("here/.secmpi-partial-J-killed").exists());
}

#[tokio::test]
async fn a_private_directory_stays_private() {
    let mut site = Site::new(1);
    site.sh("here", "mkdir -m 500 out");
    site.sh("n0", "mkdir -m 755 out; echo 1 > out/result");
    site.fetch("out").await;
    assert_eq!(site.sh("here", "stat -c %a out; cat out/result; chmod 700 out"), "500\n1\n");
}

#[tokio::test]
async fn a_node_that_cannot_write_says_why() {
    let site = Site::new(2);
    site.sh("here", "head -c 3000000 /dev/zero > in");
    site.sh("n1", "mkdir in");
    let error = stage_in(&site, &[(site.path("here/in"), "in".into())]).await.unwrap_err();
    assert!(format!("{error:#}").starts_with("cannot stage in on n1: cannot write in"), "{error:#}");
}

#[tokio::test]
async fn what_an_earlier_job_put_aside_is_not_staged_in_again() {
    let mut site = Site::new(1);
    site.sh("here", "mkdir secmpi-replaced-I; touch in secmpi-replaced-I/old");
    site.inputs = stage_in(&site, &[(site.path("here"), "".into())]).await.unwrap();
    assert_eq!(site.sh("n0", "ls"), "in\n");
    site.says("not staged: secmpi-replaced-I was put aside");
}
