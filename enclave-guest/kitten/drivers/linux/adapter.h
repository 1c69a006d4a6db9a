/* SPDX-License-Identifier: GPL-2.0-only */
/* What the files that are shared with Kitten need of Linux. */
#include <linux/fs.h>
#include <linux/gfp.h>
#include <linux/io.h>
#include <linux/kthread.h>
#include <linux/sched.h>
#include <linux/uaccess.h>

#define two_new_pages()			((u8 *)__get_free_pages(GFP_KERNEL | __GFP_ZERO, 1))
#define map_memory(address, size)	memremap(address, size, MEMREMAP_WB)

static inline struct task_struct *start_on_core(int core, int (*work)(void *), void *argument)
{
	struct task_struct *thread = kthread_run_on_cpu(work, argument, core, "secmpi-vm/%u");

	return IS_ERR(thread) ? NULL : thread;
}

/* Linux's rate is fixed when it is compiled. */
#define set_core_ticks(hertz)
#define give_way()	cond_resched()
#define rouse(thread)	wake_up_process(thread)

#define nap_unless(condition)					\
	do {							\
		set_current_state(TASK_INTERRUPTIBLE);		\
		if (!(condition))				\
			schedule_timeout(HZ / 50);		\
		__set_current_state(TASK_RUNNING);		\
	} while (0)
