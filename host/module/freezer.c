/*
 * Lets the machine sleep while a locked program waits for a page.
 *
 * Before a sleep the kernel freezes each thread, on its way back to user mode.
 * A system call that touches a page of a userfaultfd's never gets that far: it
 * tries the fault again for as long as the page is missing, and the sleep fails
 * after 20 seconds. So while the kernel is freezing, such a thread is frozen
 * where it would have waited.
 */
#include "internal.h"

#include <linux/freezer.h>
#include <linux/mm.h>
#include <linux/module.h>

#include "hooks.h"

/* A fault from kernel mode has the lock of the whole address space, which a retry takes again. */
static bool before_handle_userfault(struct hook *hook, struct pt_regs *regs)
{
	const struct vm_fault *fault = (const struct vm_fault *)regs->di;
	unsigned int unfit = FAULT_FLAG_USER | FAULT_FLAG_RETRY_NOWAIT | FAULT_FLAG_REMOTE;

	if (!freezing(current) || current->flags & PF_EXITING || fault->flags & unfit ||
	    !(fault->flags & FAULT_FLAG_ALLOW_RETRY))
		return true;
	return !try_module_get(THIS_MODULE);
}

static vm_fault_t freeze_and_retry(struct vm_fault *fault, unsigned long reason)
{
	mmap_read_unlock(fault->vma->vm_mm);
	try_to_freeze();
	module_put(THIS_MODULE);
	return VM_FAULT_RETRY;
}

static struct hook fault_hook = {
	.before = before_handle_userfault,
	.instead = freeze_and_retry,
};

/* Without the hook, the sleep may only fail. */
void freezer_start(void)
{
	if (!fault_hook.installed)
		hook_install(&fault_hook, "handle_userfault");
}

void freezer_stop(void)
{
	hook_remove(&fault_hook);
}
