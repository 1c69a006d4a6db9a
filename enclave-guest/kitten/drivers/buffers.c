// SPDX-License-Identifier: GPL-2.0-only
/* The mailbox pages, and sending from them. */
#include "secmpi.h"

u8 *secmpi_tx, *secmpi_rx;

int secmpi_map_mailbox(void)
{
	secmpi_tx = two_new_pages();
	if (!secmpi_tx)
		return -ENOMEM;
	secmpi_rx = secmpi_tx + MAILBOX_SIZE;
	if (hvc(FFA_RXTX_MAP, __pa(secmpi_tx), __pa(secmpi_rx), 1).function == FFA_SUCCESS)
		return 0;
	printk(KERN_ERR SECMPI_INTERFACE ": Hafnium refused the mailbox pages\n");
	return -EIO;
}

long secmpi_send(u16 receiver, const void __user *frame, size_t length)
{
	struct hvc_result sent;

	/* The empty message is kept for secmpi_halt(). */
	if (length == 0 || length > MAILBOX_SIZE)
		return -EMSGSIZE;
	if (copy_from_user(secmpi_tx, frame, length))
		return -EFAULT;
	sent = hvc(FFA_MSG_SEND, (u32)own_vm() << 16 | receiver, 0, length);
	if (sent.function == FFA_SUCCESS)
		return length;
	return (s32)sent.arg2 == FFA_BUSY ? -EAGAIN : -EIO;
}
