// SPDX-License-Identifier: GPL-2.0-only
/* getrandom(2) from the processor's RNDR register. Nothing that the primary controls is mixed in. */
#include "secmpi.h"
#include <arch/unistd.h>
#include <arch/vsyscall.h>

#define ATTEMPTS 100

static bool random_word(u64 *word)
{
	for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
		u64 good;

		/* RNDR, by its encoding: it sets the Z flag when it has no entropy. */
		asm volatile("mrs %0, s3_3_c2_c4_0; cset %1, ne" : "=r"(*word), "=r"(good) : : "cc");
		if (good)
			return true;
	}
	return false;
}

static long sys_getrandom(char __user *buffer, size_t length, unsigned int flags)
{
	for (size_t done = 0; done < length; done += sizeof(u64)) {
		u64 word;

		if (!random_word(&word))
			return -EIO;
		if (copy_to_user(buffer + done, &word, min(length - done, sizeof(word))))
			return -EFAULT;
	}
	return length;
}

static int entropy_init(void)
{
	u64 features;

	asm("mrs %0, id_aa64isar0_el1" : "=r"(features));
	/* Without RNDR the call stays missing, and the agent says so. */
	if (features >> 60)
		syscall_register(__NR_getrandom, (syscall_ptr_t)sys_getrandom);
	return 0;
}

DRIVER_INIT("module", entropy_init);
