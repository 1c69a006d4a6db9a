// SPDX-License-Identifier: GPL-2.0-only
/* /dev/secmpi-handover: the page in which the loader left this VM's key and quote. It can be read once. */
#include "secmpi.h"

#define HANDOVER_SIZE 4096

static u8 *page;

static ssize_t handover_read(struct file *file, char __user *buffer, size_t capacity, loff_t *offset)
{
	if (!page)
		return 0;
	if (capacity < HANDOVER_SIZE)
		return -EMSGSIZE;
	if (copy_to_user(buffer, page, HANDOVER_SIZE))
		return -EFAULT;
	memset(page, 0, HANDOVER_SIZE);
	page = NULL;
	return HANDOVER_SIZE;
}

static const struct kfs_fops handover_operations = { .read = handover_read };

static int handover_init(void)
{
	struct device_node *node = of_find_compatible_node(NULL, NULL, "secmpi,handover");
	u64 address;

	if (!node || of_property_read_u64(node, "address", &address))
		return 0;
	page = __va(address);
	return kfs_create("/dev/secmpi-handover", NULL, &handover_operations, 0400, NULL, 0) ? 0 : -ENOMEM;
}

DRIVER_INIT("module", handover_init);
