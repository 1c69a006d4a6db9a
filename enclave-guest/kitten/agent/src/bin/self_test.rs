//! The program of a Kitten VM that tests its node.

fn main() {
    secmpi_kitten::self_test::run(secmpi_kitten::Agent::boot())
}
