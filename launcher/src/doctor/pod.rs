//! Which field of a worker pod's spec is missing, by what its agent says keeps it from making a private network.

const CONTAINER: &str = "spec.mpiReplicaSpecs.Worker.template.spec.containers[0]";

/// `None` if no field of the pod would help.
pub(super) fn missing_field(obstacle: &str) -> Option<String> {
    let has_error = |number: i32| obstacle.contains(&format!("(os error {number})"));
    let fix = if obstacle.contains("`sysctl ") {
        return None;
    } else if obstacle.contains("TUN device") && has_error(libc::ENOENT) {
        format!("add /dev/net/tun to {CONTAINER}.volumeMounts, from a hostPath volume of type CharDevice")
    } else if obstacle.contains("TUN device") {
        format!("the pod may not open /dev/net/tun: ask a device plugin for it in {CONTAINER}.resources.limits")
    } else if has_error(libc::EACCES) {
        // AppArmor denies with this error, and the runtimes' seccomp profiles with `EPERM`.
        format!("set {CONTAINER}.securityContext.appArmorProfile.type to Unconfined")
    } else {
        format!("set {CONTAINER}.securityContext.seccompProfile.type to Unconfined")
    };
    Some(fix)
}
