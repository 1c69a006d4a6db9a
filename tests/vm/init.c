// The smallest guest: it lists what the kernel found, and powers off.
#define _GNU_SOURCE
#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/reboot.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <termios.h>

static void list(const char *label, const char *pattern)
{
    glob_t found = {0};
    glob(pattern, 0, NULL, &found);
    printf("%s:", label);
    for (size_t i = 0; i < found.gl_pathc; i++)
        printf(" %s", basename(found.gl_pathv[i]));
    printf(".\n");
}

int main(void)
{
    mkdir("/sys", 0755);
    mount("sysfs", "/sys", "sysfs", 0, NULL);
    printf("init started on %d processors\n", get_nprocs());
    list("tables", "/sys/firmware/acpi/tables/[A-Z]*");
    list("firmware", "/sys/firmware/*");
    list("PCI drivers", "/sys/bus/pci/drivers/*");
    list("virtio drivers", "/sys/bus/virtio/drivers/*");
    fflush(stdout);
    tcdrain(1);
    return reboot(RB_POWER_OFF);
}
