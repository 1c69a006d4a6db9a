/* Usage: confine seccomp|apparmor|nothing PROGRAM [ARGS]
 * Runs a program with what a container runtime's default profile of that kind denies to secmpi: user namespaces with
 * EPERM, or mounts with EACCES. A seccomp filter stands in for both. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/sched.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define ALLOW BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)
#define FAIL(error) BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | (error))
#define DENY(call, error) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1), FAIL(error)
#define PROGRAM(filter) {sizeof filter / sizeof *filter, filter}

static struct sock_filter no_namespaces[] = {
    LOAD(nr),
    DENY(SYS_unshare, EPERM),
    DENY(SYS_setns, EPERM),
    DENY(SYS_mount, EPERM),
    DENY(SYS_clone3, ENOSYS),
    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_clone, 0, 3),
    LOAD(args[0]),
    BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, CLONE_NEWUSER, 0, 1),
    FAIL(EPERM),
    ALLOW,
};

static struct sock_filter no_mounts[] = {LOAD(nr), DENY(SYS_mount, EACCES), DENY(SYS_move_mount, EACCES), ALLOW};

int main(int count, char **words) {
    if (count < 3) return 2;
    struct sock_fprog seccomp = PROGRAM(no_namespaces), apparmor = PROGRAM(no_mounts);
    struct sock_fprog *profile = NULL;
    if (strcmp(words[1], "seccomp") == 0) profile = &seccomp;
    if (strcmp(words[1], "apparmor") == 0) profile = &apparmor;
    if (profile && (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, profile))) {
        perror("confine");
        return 1;
    }
    execv(words[2], words + 2);
    perror(words[2]);
    return 1;
}
