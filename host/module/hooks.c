/*
 * Hooks that nobody can switch off.
 *
 * A kprobe stops firing with kernel.ftrace_enabled=0, or with 0 in debugfs's
 * kprobes/enabled. These are permanent users of ftrace, as live patches are:
 * the kernel refuses the first switch, and the second does not concern them.
 */
#include "internal.h"

#include <linux/kprobes.h>
#include <linux/string.h>
#include <asm/text-patching.h>

#include "hooks.h"

/* Modules cannot look a symbol up, but a kprobe does. This one is never armed. */
unsigned long find_function(const char *name)
{
	struct kprobe probe = { .symbol_name = name, .flags = KPROBE_FLAG_DISABLED };

	if (register_kprobe(&probe))
		return 0;
	unregister_kprobe(&probe);
	return (unsigned long)probe.addr;
}

static void notrace do_nothing(void)
{
}

static void notrace on_call(unsigned long ip, unsigned long caller, struct ftrace_ops *ops,
			    struct ftrace_regs *ftrace_regs)
{
	struct hook *hook = container_of(ops, struct hook, ops);
	struct pt_regs *regs = ftrace_get_regs(ftrace_regs);
	void *substitute = do_nothing;

	if (regs->di == (unsigned long)hook)
		hook->has_fired = true;
	else if (hook->before(hook, regs))
		return;
	else if (hook->instead)
		substitute = hook->instead;
	regs->ip = (unsigned long)substitute;
}

/* Calls the function, with an argument that has the hook skip it. */
static bool fires(struct hook *hook, unsigned long function)
{
	/* Unless it now starts with the call to ftrace, it would really run. */
	if (*(u8 *)function == CALL_INSN_OPCODE)
		call_function(hook, 0, function);
	return hook->has_fired;
}

int hook_install(struct hook *hook, const char *name)
{
	unsigned long function = find_function(name);
	int err = -ENOENT;

	memset(&hook->ops, 0, sizeof(hook->ops));
	hook->ops.func = on_call;
	hook->ops.flags = FTRACE_OPS_FL_PERMANENT | FTRACE_OPS_FL_SAVE_REGS |
			  FTRACE_OPS_FL_IPMODIFY;
	hook->has_fired = false;
	if (function)
		err = ftrace_set_filter_ip(&hook->ops, function, 0, 0);
	if (!err)
		err = register_ftrace_function(&hook->ops);
	if (err) {
		ftrace_free_filter(&hook->ops);
		pr_err("cannot hook %s: error %d%s\n", name, err,
		       err == -EBUSY ? ". Set kernel.ftrace_enabled=1, and remove any live patch of it" : "");
		return err;
	}
	hook->installed = true;
	if (fires(hook, function))
		return 0;
	pr_err("the hook on %s does not fire\n", name);
	hook_remove(hook);
	return -EIO;
}

void hook_remove(struct hook *hook)
{
	if (!hook->installed)
		return;
	unregister_ftrace_function(&hook->ops);
	ftrace_free_filter(&hook->ops);
	hook->installed = false;
}
