//! The programs of a launcher's command line.

use std::ffi::OsString;

use secmpi_stage::programs;

use crate::site::Site;

#[tokio::test]
async fn each_program_is_found_and_no_argument_is_taken_for_one() {
    let site = Site::new(1);
    site.sh(
        "n0",
        "mkdir d; for name in a b d/c; do printf abc > $name; chmod +x $name; done; echo '-np 1 ./b # a' > apps",
    );
    for (line, expected) in [
        ("-np 2 --mca a b ./a b", "./a"),
        ("-n 1 a : -x a -n=2 b a : a", "a b"),
        ("--unknown 3 --flag ./b ./a", "./b"),
        ("-genv a b -env A=1 -ppn 2 -wdir d ./c", "./c"),
        ("--path d c", "d/c"),
        ("--app apps", "./b"),
        ("-np 2 ./absent a", ""),
    ] {
        let found = programs(&site, None, &Vec::from_iter(line.split(' ').map(OsString::from))).await.unwrap();
        assert_eq!(Vec::from_iter(found.iter().map(|file| &*file.path)).join(" "), expected, "{line}");
        assert!(found.iter().all(|file| file.sha256.starts_with("ba7816bf")));
    }
    assert!(programs(&site, None, &["sh".into()]).await.unwrap()[0].path.ends_with("/bin/sh"));
}
