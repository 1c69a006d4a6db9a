//! OpenFOAM's lid-driven cavity, as `reconstructPar` finds it after a parallel run.

use std::path::Path;

const EXAMPLE: &str = "/usr/share/doc/openfoam-examples/examples/incompressible/icoFoam/cavity/cavity";
pub(super) const SETTING: &str = "WM_PROJECT_DIR=/usr/share/openfoam";

/// Leaves `$2` steps of the case `$1`, split in four, in `case`, and copies of that in `warm` and `local`.
const PREPARE: &str = r#"
cp -r "$1" case && cd case
cat >system/decomposeParDict <<END
FoamFile { version 2.0; format ascii; class dictionary; object decomposeParDict; }
numberOfSubdomains 4;
method simple;
simpleCoeffs { n (2 2 1); delta 0.001; }
END
sed -i "s/^endTime .*/endTime $(($2 * 5))e-3;/; s/^writeInterval .*/writeInterval 1;/" system/controlDict
{ blockMesh; icoFoam; decomposePar -time 0:; } >/dev/null
rm -r 0.*
cp -r . ../warm
cp -r . ../local"#;

/// Prints a checksum of the fields of each step in the case `$1`.
const CHECKSUM: &str = r#"cd "$1"; cksum 0.*/U 0.*/p 0.*/phi"#;

pub(super) fn is_installed() -> bool {
    Path::new(EXAMPLE).exists() && Path::new("/usr/bin/reconstructPar").exists()
}

pub(super) fn prepare(steps: u64) -> Vec<String> {
    ["env", SETTING, "sh", "-ec", PREPARE, "sh", EXAMPLE, &steps.to_string()].map(String::from).into()
}

pub(super) fn checksum(case: &str) -> Vec<String> {
    ["sh", "-ec", CHECKSUM, "sh", case].map(String::from).into()
}
