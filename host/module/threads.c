/*
 * Wipes the vector registers that the kernel has saved for a thread, once the
 * thread has ended. One that is killed in the middle of the cipher has a key
 * there, and the kernel would free that memory as it is.
 */
#include "internal.h"

#include <linux/sched.h>
#include <linux/sched/task.h>
#include <linux/slab.h>
#include <linux/string.h>
#include <linux/version.h>
#include <asm/cacheflush.h>

struct thread {
	struct list_head link;
	struct task_struct *task;
};

static struct fpstate *saved_registers(struct task_struct *task)
{
#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 16, 0)
	/* This is x86_task_fpu(), which some kernels keep from modules. */
	return ((struct fpu *)(task + 1))->fpstate;
#else
	return task->thread.fpu.fpstate;
#endif
}

/* The kernel saves the registers once more as it leaves the thread for good. */
static bool has_ended(struct task_struct *task)
{
	if (READ_ONCE(task->__state) != TASK_DEAD)
		return false;
	smp_rmb();
#ifdef CONFIG_SMP
	return !smp_load_acquire(&task->on_cpu);
#else
	return true;
#endif
}

/* A thread that has gone on to another program overwrites that copy itself. */
static bool has_left(struct task_struct *task, struct mm_struct *mm)
{
	struct mm_struct *now = READ_ONCE(task->mm);

	return now && now != mm;
}

int threads_add_caller(struct list_head *threads)
{
	struct thread *thread;

	list_for_each_entry(thread, threads, link) {
		if (thread->task == current)
			return 0;
	}
	thread = kmalloc(sizeof(*thread), GFP_KERNEL_ACCOUNT);
	if (!thread)
		return -ENOMEM;
	thread->task = get_task_struct(current);
	list_add(&thread->link, threads);
	return 0;
}

static void forget(struct thread *thread)
{
	put_task_struct(thread->task);
	list_del(&thread->link);
	kfree(thread);
}

void threads_forget(struct list_head *threads)
{
	struct thread *thread, *next;

	list_for_each_entry_safe(thread, next, threads, link)
		forget(thread);
}

void threads_wipe_ended(struct list_head *threads, struct mm_struct *mm)
{
	struct thread *thread, *next;

	list_for_each_entry_safe(thread, next, threads, link) {
		if (has_ended(thread->task)) {
			struct fpstate *saved = saved_registers(thread->task);

			memzero_explicit(&saved->regs, saved->size);
			clflush_cache_range(&saved->regs, saved->size);
		} else if (!has_left(thread->task, mm)) {
			continue;
		}
		forget(thread);
	}
}
