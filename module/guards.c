/*
 * Stops the rest of the kernel from showing the master, or from leaving it
 * behind.
 */
#include "internal.h"

#include <linux/kprobes.h>
#include <linux/notifier.h>
#include <linux/panic_notifier.h>
#include <linux/suspend.h>
#include <asm/kdebug.h>

/*
 * Any warning or oops prints DR0 to DR3. A report in the mode for user space
 * lacks only those, and the control and segment registers.
 */
static int before_show_regs(struct kprobe *probe, struct pt_regs *regs)
{
	if ((enum show_regs_mode)regs->si == SHOW_REGS_ALL)
		regs->si = SHOW_REGS_USER;
	return 0;
}

/* A panic or a reboot halts the other CPUs there. */
static int before_stop_this_cpu(struct kprobe *probe, struct pt_regs *regs)
{
	registers_clear();
	return 0;
}

static int on_panic(struct notifier_block *block, unsigned long event, void *data)
{
	registers_clear();
	return NOTIFY_DONE;
}

static int on_power_event(struct notifier_block *block, unsigned long event, void *data)
{
	switch (event) {
	case PM_SUSPEND_PREPARE:
	case PM_HIBERNATION_PREPARE:
	case PM_RESTORE_PREPARE:
		return notifier_from_errno(master_sleep());
	case PM_POST_SUSPEND:
	case PM_POST_HIBERNATION:
	case PM_POST_RESTORE:
		master_wake();
		break;
	}
	return NOTIFY_DONE;
}

static struct kprobe show_regs_probe = {
	.symbol_name = "__show_regs",
	.pre_handler = before_show_regs,
};

static struct kprobe stop_probe = {
	.symbol_name = "stop_this_cpu",
	.pre_handler = before_stop_this_cpu,
};

static struct kprobe *probes[] = { &show_regs_probe, &stop_probe };

static struct notifier_block panic_block = {
	.notifier_call = on_panic,
	.priority = INT_MAX,
};

static struct notifier_block power_block = {
	.notifier_call = on_power_event,
};

int __init guards_init(void)
{
	int err = register_kprobes(probes, ARRAY_SIZE(probes));

	if (err) {
		pr_err("without kprobes the master could reach the log: error %d\n", err);
		return err;
	}
	atomic_notifier_chain_register(&panic_notifier_list, &panic_block);
	register_pm_notifier(&power_block);
	return 0;
}

void guards_exit(void)
{
	unregister_pm_notifier(&power_block);
	atomic_notifier_chain_unregister(&panic_notifier_list, &panic_block);
	unregister_kprobes(probes, ARRAY_SIZE(probes));
}
