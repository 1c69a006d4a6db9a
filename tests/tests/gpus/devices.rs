//! What a job finds on a GPU node that has just booted, and what NCCL is told.

use std::fs;

use secmpi_tests::{Lab, Outcome, Run, Sandbox};

/// Gives a host a `/dev` and a `/proc/driver` of its own, in which there is nothing of NVIDIA's yet.
const BOOT: &str = "
    dev=dev-$(hostname); mkdir $dev; mount -n -t tmpfs none $dev; mkdir $dev/{net,pts,shm}
    for name in null zero random urandom net/tun; do
        if [ -e /dev/$name ]; then touch $dev/$name; mount -n --bind /dev/$name $dev/$name; fi
    done
    for name in pts shm; do mount -n --rbind /dev/$name $dev/$name; done
    ln -s pts/ptmx $dev/ptmx; ln -s /proc/self/fd $dev/fd
    mount -n --rbind $dev /dev; mount -n -t tmpfs none /proc/driver";

/// Stands in for `nvidia-modprobe`. Like the real one, it works only outside a job. Only node0 has GPUs.
/// The files that it makes are `/dev/zero` under other names.
const HELPER: &str = r#"
    [ -z "$SECMPI_AGENT_SOCKET" ] && [ "$(hostname)" = node0 ] || exit 1
    device() { [ -e "/dev/$1" ] || mknod -m 666 "/dev/$1" c 1 5 || ln -s zero "/dev/$1"; }
    list() {
        mkdir -p "/proc/driver/nvidia/gpus/$1"
        printf 'Model: \t\t Stand-in\nBus Location: \t %s\nDevice Minor: \t %s\n' "$1" "$2" \
            >"/proc/driver/nvidia/gpus/$1/information"
    }
    load_driver() {
        list 0000:17:00.0 2
        list 0000:65:00.0 0
        mkdir -p /dev/nvidia-caps-imex-channels
        device nvidia-caps-imex-channels/channel0
    }
    case "$*" in
    '-c 255') load_driver; device nvidiactl ;;
    '-c '[0-9]) load_driver; device "nvidia$2" ;;
    '-u -c 0') [ -z "$IS_NOT_SETUID" ] || exit 1; load_driver; device nvidia-uvm; device nvidia-uvm-tools ;;
    *) exit 1 ;;
    esac"#;

/// Prints the host's name, and each of NVIDIA's devices that can be read.
const LIST_DEVICES: &str = r#"
    for device in /dev/nvidia* /dev/nvidia*/*; do
        head -c 1 "$device" >/dev/null 2>&1 && found="$found $device"
    done
    echo "$(hostname):$found.""#;
const ALL_DEVICES: &str = "node0: /dev/nvidia-uvm /dev/nvidia-uvm-tools /dev/nvidia0 /dev/nvidia2 /dev/nvidiactl.";

/// Two hosts that have just booted. Each login begins with `./profile`.
fn booted_lab() -> Lab {
    let lab = Lab::new(Sandbox::new(), 2);
    for node in 0..2 {
        lab.admin(node, BOOT);
    }
    let sandbox = &lab.sandbox;
    sandbox.script("list-devices", LIST_DEVICES);
    sandbox.script("bin/nvidia-modprobe", HELPER);
    sandbox.write("profile", "");
    let [rsh, bin, profile] = ["rsh", "bin", "profile"].map(|name| sandbox.path(name).display().to_string());
    sandbox.script("login", &format!(r#"host=$1; shift; exec {rsh} "$host" "PATH={bin}:$PATH; . {profile}; $*""#));
    lab
}

fn list_devices_in_a_job(lab: &Lab) -> Outcome {
    lab.sandbox.secmpi("run --host node0,node1 --rsh ./login --policy unattested ./list-devices").run()
}

#[test]
fn a_job_finds_every_gpu_of_a_node_that_has_just_booted_but_no_channel_to_other_nodes() {
    let lab = booted_lab();
    lab.admin(0, "./list-devices").prints("node0:.");
    let job = list_devices_in_a_job(&lab);
    job.succeeds().prints(ALL_DEVICES).prints("node1:.").lacks("nvidia-modprobe");
    // The driver made this while the agent prepared the job.
    lab.admin(0, "./list-devices").prints("/dev/nvidia-caps-imex-channels/channel0");
}

#[test]
fn a_device_that_cannot_be_made_is_named_and_the_advice_makes_it() {
    let lab = booted_lab();
    fs::write(lab.sandbox.path("profile"), "export IS_NOT_SETUID=1").unwrap();
    let job = list_devices_in_a_job(&lab);
    job.succeeds().says("secmpi: warning: node0: nvidia-modprobe could not make /dev/nvidia-uvm, which CUDA needs");

    let (_, advice) = job.stderr.split_once("CUDA needs: run `").unwrap();
    let (command, _) = advice.split_once('`').unwrap();
    lab.admin(0, &format!("PATH=$PWD/bin:$PATH; {command}"));
    list_devices_in_a_job(&lab).succeeds().prints(ALL_DEVICES).lacks("nvidia-modprobe");
}

#[test]
fn nccl_is_kept_on_its_sockets_whatever_the_user_sets() {
    let sandbox = Sandbox::new();
    sandbox.script("show", r#"echo "$NCCL_NET $NCCL_NET_PLUGIN $NCCL_MNNVL_ENABLE $NCCL_DEBUG""#);
    let mut secmpi = sandbox.secmpi("run --local 2 -x NCCL_MNNVL_ENABLE=1 env NCCL_NET_PLUGIN=ofi ./show");
    let job = secmpi.env("NCCL_NET", "IB").env("NCCL_DEBUG", "INFO").run();
    assert_eq!(job.succeeds().stdout, "Socket none 0 INFO\n".repeat(2));
}
