// SPDX-License-Identifier: GPL-2.0-only
/* FF-A memory sharing, for one run of pages that a secondary shares with one other VM. */
#include "secmpi.h"

/* Normal memory, write-back, inner shareable. */
#define CACHED_MEMORY	0x2f
#define READ_WRITE	0x02

/* FF-A 1.0's memory transaction descriptor, with one receiver. */
struct transaction {
	u16 sender;
	u8 attributes, reserved0;
	u32 flags;
	u64 handle, tag;
	u32 reserved1, receivers;
	u16 receiver;
	u8 permissions, receiver_flags;
	u32 region_offset;
	u64 reserved2;
};

/* Its composite memory region, with one constituent. */
struct region {
	u32 total_pages, constituents;
	u64 reserved0, address;
	u32 pages, reserved1;
};

static struct transaction *describe(u16 sender, u16 receiver)
{
	struct transaction *transaction = (void *)secmpi_tx;

	memset(secmpi_tx, 0, sizeof(struct transaction) + sizeof(struct region));
	transaction->sender = sender;
	transaction->attributes = CACHED_MEMORY;
	transaction->receivers = 1;
	transaction->receiver = receiver;
	transaction->permissions = READ_WRITE;
	return transaction;
}

int secmpi_offer_pages(u16 vm, u64 address, u32 count, u64 *handle)
{
	struct transaction *transaction = describe(own_vm(), vm);
	struct region *region = (void *)(transaction + 1);
	size_t length = sizeof(*transaction) + sizeof(*region);
	struct hvc_result result;

	transaction->region_offset = sizeof(*transaction);
	region->total_pages = region->pages = count;
	region->constituents = 1;
	region->address = address;
	result = hvc(FFA_MEM_SHARE, length, length, 0);
	*handle = result.arg3 << 32 | (u32)result.arg2;
	return result.function == FFA_SUCCESS ? 0 : -EIO;
}

int secmpi_accept_pages(u16 vm, u64 handle, u32 count, u64 *address)
{
	const struct region *region;
	bool as_expected;

	describe(vm, own_vm())->handle = handle;
	if (hvc(FFA_MEM_RETRIEVE_REQ, sizeof(struct transaction), sizeof(struct transaction), 0).function !=
	    FFA_MEM_RETRIEVE_RESP)
		return -EIO;
	region = (void *)(secmpi_rx + ((struct transaction *)secmpi_rx)->region_offset);
	as_expected = region->constituents == 1 && region->pages == count;
	*address = region->address;
	hvc(FFA_RX_RELEASE, 0, 0, 0);
	return as_expected ? 0 : -EINVAL;
}
