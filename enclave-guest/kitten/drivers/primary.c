// SPDX-License-Identifier: GPL-2.0-only
/* Makes /dev/secmpi-vms in a Kitten primary. */
#include "secmpi.h"

static const struct kfs_fops vms_operations = { .unlocked_ioctl = secmpi_vms_request };

static int primary_init(void)
{
	if (own_vm() != PRIMARY_VM)
		return 0;
	if (secmpi_map_mailbox())
		return -EIO;
	return kfs_create("/dev/secmpi-vms", NULL, &vms_operations, 0600, NULL, 0) ? 0 : -ENOMEM;
}

DRIVER_INIT("module", primary_init);
