/* SPDX-License-Identifier: GPL-2.0-only */
/* What the drivers need of Kitten. linux/adapter.h gives the same to those that also go into Linux. */
#include <lwk/kernel.h>
#include <lwk/driver.h>
#include <lwk/errno.h>
#include <lwk/kfs.h>
#include <lwk/kmem.h>
#include <lwk/kthread.h>
#include <lwk/sched.h>
#include <lwk/string.h>
#include <lwk/xcall.h>
#include <arch/of.h>
#include <arch/page.h>
#include <arch/time.h>
#include <arch/uaccess.h>

#define two_new_pages()			kmem_get_pages(1)
#define map_memory(address, size)	__va(address)

static inline struct task_struct *start_on_core(int core, int (*work)(void *), void *argument)
{
	struct task_struct *thread = kthread_create_on_cpu(core, work, argument, "secmpi-vm");

	if (thread)
		sched_wakeup_task(thread, TASK_STOPPED);
	return thread;
}

#define set_core_ticks(hertz)	arch_set_timer_freq(hertz)
/* The core has no other task. */
#define give_way()
#define rouse(thread)		xcall_reschedule((thread)->cpu_id)

/* A masked interrupt still ends the wait, so none is lost between the test and the sleep. */
#define nap_unless(condition)			\
	do {					\
		local_irq_disable();		\
		if (!(condition))		\
			asm volatile("wfi");	\
		local_irq_enable();		\
	} while (0)
