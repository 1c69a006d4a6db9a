//! A link means here what it meant on its node, or it is reported.

use crate::site::Site;

#[tokio::test]
async fn a_link_does_not_replace_another_nodes_file() {
    let mut site = Site::new(2);
    site.sh("n0", "echo 0 > data; ln -s data out");
    site.sh("n1", "echo 1 > out");
    site.fetch("").await;
    assert_eq!(site.here(), "data=0 out.n0>data out=1");
}

#[tokio::test]
async fn a_link_leads_to_its_own_nodes_copy() {
    let mut site = Site::new(2);
    let script = "mkdir -p out/d; cd out; echo $0 > d/x; ln -s d/x one; ln -s one two; ln -s d dir; ln -s dir/x via";
    site.sh("n0 n1", script);
    site.sh("n1", "ln -s $PWD/out/d/x out/d/absolute; ln -s later out/dangling");
    assert!(site.fetch("out").await.omitted.is_empty());
    assert_eq!(
        site.here(),
        "out/d/absolute>x.n1 out/d/x.n1=n1 out/d/x=n0 out/dangling>later out/dir>d out/one.n1>d/x.n1 out/one>d/x \
         out/two.n1>d/x.n1 out/two>one out/via.n1>d/x.n1 out/via>dir/x"
    );
}

#[tokio::test]
async fn a_link_to_what_does_not_come_is_reported() {
    let mut site = Site::new(1);
    site.sh("here", "echo 1 > input; echo mine > scratch");
    site.stage_in("input").await;
    site.sh("n0", "mkdir out; echo 2 > scratch; cd out; ln -s ../input ../scratch /etc/passwd .; ln -s loop loop");
    let omitted = site.fetch("out").await.omitted;
    assert_eq!(
        Vec::from_iter(omitted.iter().flat_map(|line| line.split(' ').next())),
        ["out/passwd", "out/loop", "out/scratch"]
    );
    assert_eq!(site.here(), "input=1 out/input>../input scratch=mine");
}

#[tokio::test]
async fn only_links_that_the_owner_named_are_followed() {
    let mut site = Site::new(1);
    site.sh(".", "mkdir named other; ln -s ../named here/out; ln -s ../other named/sub");
    site.sh("n0", "mkdir -p step9/sub; echo 1 > step9/sub/x; ln -s step9 out");
    site.fetch("out").await;
    assert_eq!(site.sh(".", "find named other -type f"), "named/sub.n0/x\n");
}

#[tokio::test]
async fn results_reach_another_file_system_behind_a_named_link() {
    let (mut site, memory) = (Site::new(1), tempfile::tempdir_in("/dev/shm").unwrap());
    site.sh("here", &format!("ln -s {} out; echo old > out/x", memory.path().display()));
    site.sh("n0", "mkdir out; echo new > out/x");
    site.fetch("out").await;
    assert_eq!(site.sh("here", "cat out/x out/secmpi-replaced-J/x"), "new\nold\n");
}
