//! What is fetched, and what is said of the rest.

use std::path::PathBuf;

use crate::site::Site;

#[tokio::test]
async fn patterns_take_what_they_match_and_the_rest_is_named() {
    let mut site = Site::new(2);
    site.sh("here", "echo 1 > input; echo 1 > changed");
    site.stage_in("input changed").await;
    site.sh(
        "n0 n1",
        "mkdir -p a/b results; touch $0.dat a/x.dat a/b/c.log 'r[1]' 'open[' results/1 results/2 results/3 results/4",
    );
    site.sh("n1", "echo 2 > changed");
    let results = site.fetch("*.dat **/*.log r[1] open[ reslts").await;
    assert_eq!(site.here(), "a/b/c.log= changed=1 input=1 n0.dat= n1.dat= open[= r[1]=");
    assert_eq!(results.unmatched, [PathBuf::from("reslts")]);
    assert_eq!(results.left_behind, ["a/x.dat", "changed", "results/ (4 files)"]);

    let results = site.fetch("results/").await;
    assert_eq!((results.files.len(), results.unmatched.len()), (9, 0));
    assert_eq!(results.left_behind, ["a/x.dat", "changed"]);
}

#[tokio::test]
async fn without_patterns_every_new_or_changed_file_comes_back() {
    let mut site = Site::new(2);
    site.sh("here", "mkdir -p gone/empty; echo 1 > gone/file; ln -s file gone/link; echo 1 > a; echo 1 > b");
    site.stage_in("gone a b").await;
    site.sh("here", "rm -r gone");
    site.sh("n1", "echo 2 > b; mkdir d empty; echo 3 > d/new; mkfifo pipe");
    let results = site.fetch("").await;
    assert_eq!(site.here(), "a=1 b=2 d/new=3");
    assert_eq!(site.sh("here", "ls -A"), "a\nb\nd\nempty\n");
    assert!(results.omitted.is_empty() && results.left_behind.is_empty() && results.unmatched.is_empty());
}

#[tokio::test]
async fn an_input_that_is_asked_for_comes_back_if_it_is_not_here() {
    let mut site = Site::new(1);
    site.sh("here", "echo 1 > a; echo 1 > b");
    site.stage_in("a b").await;
    site.sh("here", "rm a; echo edited > b");
    assert!(site.fetch("a b").await.unmatched.is_empty());
    assert_eq!(site.here(), "a=1 b=edited");
}

#[tokio::test]
async fn what_cannot_be_carried_is_reported() {
    let mut site = Site::new(1);
    site.sh("n0", "mkdir out; mkfifo out/pipe; echo 1 > out/file");
    assert_eq!(site.fetch("out").await.omitted, ["out/pipe on n0 is not a file, a directory or a link"]);
    assert_eq!(site.here(), "out/file=1");
}
