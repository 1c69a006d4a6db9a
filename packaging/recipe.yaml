# The portable build as a conda package. `make conda` sets the two variables.
package:
  name: secmpi
  version: ${{ env.get("SECMPI_VERSION") }}

source:
  path: ${{ env.get("SECMPI_TARBALL") }}

build:
  script:
    - rm -r lib/systemd
    - cp -R bin lib libexec share "$PREFIX"
  # The parts find each other by relative paths. Unchanged, they have the same digest as the tarball's and the wheel's.
  dynamic_linking:
    binary_relocation: false

requirements:
  run:
    - __glibc >=2.28
    - openmpi >=4.1,<5.1
    - ucx >=1.13,<1.23,!=1.21.*

tests:
  - script:
      - secmpi --version

about:
  summary: Confidential MPI runtime
  license: MIT OR Apache-2.0
  license_file:
    - share/doc/secmpi/LICENSE-APACHE
    - share/doc/secmpi/LICENSE-MIT
    - share/doc/secmpi/NOTICES
