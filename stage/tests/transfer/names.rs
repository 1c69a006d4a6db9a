//! Names that clash.

use crate::site::Site;

#[tokio::test]
async fn copies_that_differ_get_their_nodes_names_and_never_another_results() {
    let mut site = Site::new(4);
    site.sh("n0 n1", "echo $0 > out; echo 1 > same");
    site.sh("n2", "echo n1 > out");
    site.sh("n3", "echo own > out.n1");
    site.fetch("").await;
    assert_eq!(site.here(), "out.n1.2=n1 out.n1=own out=n0 same=1");
    site.says("out differs between nodes; n1's is out.n1.2");
}

#[tokio::test]
async fn a_file_on_one_node_and_a_directory_on_another_both_come() {
    let mut site = Site::new(3);
    site.sh("n0", "echo 0 > a; mkdir b; echo 0 > b/x");
    site.sh("n1 n2", "mkdir a; echo $0 > a/$0; echo 1 > b");
    site.fetch("a b").await;
    assert_eq!(site.here(), "a.n1/n1=n1 a.n1/n2=n2 a=0 b.n1=1 b/x=0");
}

#[tokio::test]
async fn the_owners_file_gives_way_to_a_directory_and_the_owners_directory_to_nothing() {
    let mut site = Site::new(1);
    site.sh("here", "echo mine > a; mkdir b; echo mine > b/x");
    site.sh("n0", "mkdir a; echo 1 > a/x; echo 2 > b");
    site.fetch("a b").await;
    assert_eq!(site.here(), "a/x=1 b.n0=2 b/x=mine secmpi-replaced-J/a=mine");
}

#[tokio::test]
async fn the_longest_names_and_those_that_are_not_utf_8_come_too() {
    let (mut site, long) = (Site::new(2), "x".repeat(254));
    site.sh("here", &format!("echo mine > {long}a"));
    site.sh("n0 n1", &format!("echo a$0 > {long}a; echo b$0 > {long}b; echo $0 > $(printf 'r\\351')"));
    assert_eq!(site.fetch("").await.files.len(), 6);
    assert_eq!(site.sh("here", "find . -type f -exec cat {} + | sort | xargs"), "an0 an1 bn0 bn1 mine n0 n1\n");
}
