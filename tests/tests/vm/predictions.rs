//! The SHA-384 values of `image measure`, against what OVMF, systemd-stub and Linux really measure.

use secmpi_tests::Run;
use serde_json::Value;

use crate::guests::{Guests, Slowly};

/// The guest has root jobs, and has booted from its disk.
pub fn assert_borne_out(guests: &Guests) {
    let predicted = guests.0.secmpi("image measure --json --image image").slowly();
    let predicted: Value = serde_json::from_str(&predicted.succeeds().stdout).unwrap();
    let script = "cd /sys/class/tpm/tpm0/pcr-sha384; grep . 2 4 9 11 12 13 | tr A-F a-f >&2
        base64 /sys/kernel/security/tpm0/binary_bios_measurements";
    let job = guests.shell("cluster", script).slowly();
    for (index, value) in predicted["nitro_pcrs"].as_object().unwrap() {
        job.succeeds().says(&format!("{index}:{}", value.as_str().unwrap()));
    }
    // TDX takes the events of PCRs 2 to 6 into RTMR 1, with one separator for them all, and those of PCR 9 into RTMR 2.
    guests.0.write("log.base64", &job.stdout);
    let log = guests.0.command("sh").args(["-ec", "base64 -d log.base64 >log; tpm2_eventlog log"]).run();
    let mut registers = [vec![0; 48], vec![0; 48]];
    for event in log.succeeds().stdout.split("\n- EventNum: ").skip(2) {
        let after = |label| event.split_once(label).unwrap().1.split(['\n', '"']).next().unwrap();
        let register = match (after("PCRIndex: ").parse().unwrap(), after("EventType: ")) {
            (4, _) => &mut registers[0],
            (2..=6, kind) if kind != "EV_SEPARATOR" => &mut registers[0],
            (9, _) => &mut registers[1],
            _ => continue,
        };
        let both = [register.clone(), hex::decode(after("sha384\n    Digest: \"")).unwrap()].concat();
        *register = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA384, &both).as_ref().into();
    }
    assert_eq!(["1", "2"].map(|index| predicted["rtmrs"][index].as_str().unwrap()), registers.map(hex::encode));
}
