/*
 * Stops the rest of the kernel from showing the master, or from leaving it
 * behind.
 */
#include "internal.h"

#include <linux/notifier.h>
#include <linux/panic_notifier.h>
#include <linux/suspend.h>
#include <asm/kdebug.h>

#include "hooks.h"

/*
 * Any warning or oops prints DR0 to DR3. A report in the mode for user space
 * lacks only those, and the control and segment registers.
 */
static bool before_show_regs(struct hook *hook, struct pt_regs *regs)
{
	if ((enum show_regs_mode)regs->si == SHOW_REGS_ALL)
		regs->si = SHOW_REGS_USER;
	return true;
}

/* A panic or a reboot halts the other CPUs there. */
static bool before_stop_this_cpu(struct hook *hook, struct pt_regs *regs)
{
	registers_clear();
	return true;
}

static int on_panic(struct notifier_block *block, unsigned long event, void *data)
{
	registers_clear();
	return NOTIFY_DONE;
}

static int on_power_event(struct notifier_block *block, unsigned long event, void *data)
{
	int err = 0;

	switch (event) {
	case PM_SUSPEND_PREPARE:
	case PM_HIBERNATION_PREPARE:
	case PM_RESTORE_PREPARE:
		err = master_sleep();
		if (!err)
			freezer_start();
		break;
	case PM_POST_SUSPEND:
	case PM_POST_HIBERNATION:
	case PM_POST_RESTORE:
		master_wake();
		freezer_stop();
		break;
	}
	return notifier_from_errno(err);
}

static struct hook show_regs_hook = { .before = before_show_regs };
static struct hook stop_hook = { .before = before_stop_this_cpu };

static struct notifier_block panic_block = {
	.notifier_call = on_panic,
	.priority = INT_MAX,
};

static struct notifier_block power_block = {
	.notifier_call = on_power_event,
};

int __init guards_init(void)
{
	int err = hook_install(&show_regs_hook, "__show_regs");

	if (!err)
		err = hook_install(&stop_hook, "stop_this_cpu");
	if (err)
		goto unhook;
	err = idle_init();
	if (err)
		goto unhook;
	err = guests_init();
	if (err)
		goto allow_idle;
	atomic_notifier_chain_register(&panic_notifier_list, &panic_block);
	register_pm_notifier(&power_block);
	return 0;

allow_idle:
	idle_exit();
unhook:
	hook_remove(&stop_hook);
	hook_remove(&show_regs_hook);
	return err;
}

void guards_exit(void)
{
	unregister_pm_notifier(&power_block);
	freezer_stop();
	/* A thread that has just been thawed may still be on its way out of freezer.c. */
	synchronize_rcu_tasks();
	atomic_notifier_chain_unregister(&panic_notifier_list, &panic_block);
	guests_exit();
	idle_exit();
	hook_remove(&stop_hook);
	hook_remove(&show_regs_hook);
}
