#ifndef CRYPTVMM_KEY_HOOKS_H
#define CRYPTVMM_KEY_HOOKS_H

#include <linux/ftrace.h>
#include <linux/ptrace.h>

/* Runs ahead of a function of the kernel's. */
struct hook {
	/*
	 * It may change the arguments, which are in regs->di, regs->si and so
	 * on. It returns whether the function is to run. It must not sleep.
	 */
	bool (*before)(struct hook *hook, struct pt_regs *regs);
	/* What runs in the function's place if it is not to, and may sleep. By default, nothing. */
	void *instead;
	/* The rest belongs to hooks.c. */
	struct ftrace_ops ops;
	bool installed;
	bool has_fired;
};

/* Where a function of the kernel or of a module starts, or 0. */
unsigned long find_function(const char *name);
/* call.S. Calls what find_function() found. */
asmlinkage void call_function(void *first, unsigned long second, unsigned long function);

/* The function must return nothing, unless the hook has one to run instead. */
int hook_install(struct hook *hook, const char *function);
/* It does nothing to a hook that is not installed. */
void hook_remove(struct hook *hook);

#endif
