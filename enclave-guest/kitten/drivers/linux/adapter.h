/* SPDX-License-Identifier: GPL-2.0-only */
/* What the files that are shared with Kitten need of Linux. */
#include <linux/fs.h>
#include <linux/gfp.h>
#include <linux/io.h>
#include <linux/uaccess.h>

#define two_new_pages()			((u8 *)__get_free_pages(GFP_KERNEL | __GFP_ZERO, 1))
#define map_memory(address, size)	memremap(address, size, MEMREMAP_WB)
