//! `secmpi-hafnium`: keeps the nodes of one Arm cluster running. `secmpi vm up` starts it, in the cluster's state.

fn main() -> std::process::ExitCode {
    let Err(error) = secmpi_hafnium::supervise() else { return 0.into() };
    eprintln!("{error:#}");
    1.into()
}
