/* SPDX-License-Identifier: GPL-2.0-only */
/* What the drivers share: the interface to programs, and the calls into Hafnium. */
#ifndef SECMPI_H
#define SECMPI_H

/* buffers.c, share.c and vms.c also go into the module of a Linux primary. */
#ifdef MODULE
#include "linux/adapter.h"
#else
#include "adapter.h"
#endif

/* The packer looks for this text in a kernel image. Change it whenever a request below changes. */
#define SECMPI_INTERFACE "secmpi-kitten-interface-2"

/* Requests to the devices. ../stream/src/device.rs holds the same numbers. */
#define SECMPI_WAIT	0x5301	/* mailbox, net: sleep until a frame or the next tick */
#define SECMPI_SEAL	0x5302	/* mailbox: mute the debug log until the VM ends */
#define SECMPI_RUN	0x5303	/* vms: run a secondary; returns an enum secmpi_outcome */
#define SECMPI_DELIVER	0x5304	/* vms: put a frame in a secondary's mailbox */
#define SECMPI_MAC	0x5305	/* net: copy out the six bytes of the card's address */
#define SECMPI_PAUSE	0x5306	/* vms: keep a secondary off its own core if `length` is 1, or let it on again */
#define SECMPI_ENTER	0x5307	/* rank: run a context; returns 1 if an interrupt ended that, and 0 if the rank did */
#define SECMPI_DESCRIBE	0x5308	/* rank: what it takes to make page tables */
#define SECMPI_OFFER	0x5309	/* rank: share pages with another secondary; fills in the handle */
#define SECMPI_ACCEPT	0x530a	/* rank: take the pages of another secondary's handle; fills in the address */

struct secmpi_transfer {
	u64 buffer;
	u32 length;
	u16 vm;
	u8 vcpu;
	/* The core that the VM has to itself, or 0. */
	u8 core;
};

struct secmpi_context {
	u64 x[31], sp, pc, flags, thread, table, fpsr, fpcr, syndrome, fault_address;
	u64 vectors[32][2];
} __attribute__((aligned(16)));

struct secmpi_description {
	/* One of the caller's, which becomes physical. */
	u64 address;
	u64 memory_type, features;
};

struct secmpi_pages {
	u64 address, handle;
	u32 count;
	u16 vm;
};

enum secmpi_outcome { SECMPI_RUNNABLE, SECMPI_ASLEEP, SECMPI_SENT, SECMPI_DOWN, SECMPI_SENT_OF_MANY };

/* Arm FF-A 1.0 (DEN0077A): function numbers and error codes. */
#define FFA_ERROR	0x84000060
#define FFA_SUCCESS	0x84000061
#define FFA_RX_RELEASE	0x84000065
#define FFA_RXTX_MAP	0xc4000066
#define FFA_MSG_POLL	0x8400006a
#define FFA_MSG_WAIT	0x8400006b
#define FFA_YIELD	0x8400006c
#define FFA_RUN		0x8400006d
#define FFA_MSG_SEND	0x8400006e
#define FFA_ID_GET	0x84000069
#define FFA_MEM_SHARE	0x84000073
#define FFA_MEM_RETRIEVE_REQ	0x84000074
#define FFA_MEM_RETRIEVE_RESP	0x84000075
#define FFA_BUSY	(-4)

/* Hafnium's own calls and results. */
#define HAFNIUM_INJECT_INTERRUPT	0xff05
#define HAFNIUM_WAIT_FOR_INTERRUPT	0xff06
#define HAFNIUM_DEBUG_LOG		0xbd000000

#define PRIMARY_VM	1
#define MAILBOX_SIZE	4096

struct hvc_result {
	u32 function;
	u64 arg1, arg2, arg3;
};

static inline struct hvc_result hvc(u64 function, u64 arg1, u64 arg2, u64 arg3)
{
	register u64 x0 asm("x0") = function;
	register u64 x1 asm("x1") = arg1;
	register u64 x2 asm("x2") = arg2;
	register u64 x3 asm("x3") = arg3;
	/* Zeroed, so that no leftover of ours reaches the primary in an unused argument. */
	register u64 x4 asm("x4") = 0;
	register u64 x5 asm("x5") = 0;
	register u64 x6 asm("x6") = 0;
	register u64 x7 asm("x7") = 0;

	asm volatile("hvc #0"
		     : "+r"(x0), "+r"(x1), "+r"(x2), "+r"(x3), "+r"(x4), "+r"(x5), "+r"(x6), "+r"(x7)
		     :
		     : "memory");
	return (struct hvc_result){ x0, x1, x2, x3 };
}

static inline u16 own_vm(void)
{
	return hvc(FFA_ID_GET, 0, 0, 0).arg2;
}

/* This VM's two mailbox pages, which buffers.c registers with Hafnium. */
extern u8 *secmpi_tx, *secmpi_rx;
int secmpi_map_mailbox(void);
long secmpi_send(u16 receiver, const void __user *frame, size_t length);

/* share.c. One VM offers pages, and another accepts them and gets their address. Both return 0 or -errno. */
int secmpi_offer_pages(u16 vm, u64 address, u32 count, u64 *handle);
int secmpi_accept_pages(u16 vm, u64 handle, u32 count, u64 *address);

/* ring.c: a secondary's end of its rings. */
extern bool secmpi_uses_rings;
int secmpi_start_rings(void);
ssize_t secmpi_ring_read(char __user *buffer, size_t capacity);
ssize_t secmpi_ring_write(const char __user *frame, size_t length);
struct hvc_result secmpi_ring_wait(void);

/* vms.c */
long secmpi_vms_request(struct file *file, unsigned int request, unsigned long argument);

/* secmpi_log.c */
void secmpi_seal_log(void);

/* halt.c */
void secmpi_halt(void) __attribute__((noreturn));

#endif
