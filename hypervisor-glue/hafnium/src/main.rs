//! `secmpi-hafnium`: keeps the nodes of one Arm cluster running. `secmpi vm up` starts it, in the cluster's state.

fn main() -> std::process::ExitCode {
    secmpi_hafnium::supervise()
}
