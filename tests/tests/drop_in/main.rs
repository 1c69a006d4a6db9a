//! `secmpi run` in the place of `mpirun`: the same line puts the same ranks on the same hosts.

mod lines;
mod sending;
mod site;
mod sites;

/// Makes a test of each function for Open MPI 4.1, and one for 5.0.
#[macro_export]
macro_rules! on_both_versions {
    ($($name:ident)*) => {
        mod version_4 {
            $(#[test]
            fn $name() {
                super::$name($crate::site::Site::new(secmpi_tests::Mpi::system()));
            })*
        }
        mod version_5 {
            $(#[test]
            fn $name() {
                secmpi_tests::Mpi::version_5().map($crate::site::Site::new).map(super::$name);
            })*
        }
    };
}
