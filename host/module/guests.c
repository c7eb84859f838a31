/*
 * Keeps every guest of KVM's off the real debug registers.
 *
 * vcpu_enter_guest() overwrites DR0 to DR3 if a vCPU's switch_db_regs has any
 * flag. Just before that test, and with preemption off from then on, it calls
 * the vendor's prepare_switch_to_guest(). The hook there leaves no flag. So a
 * guest reads back what it wrote, from KVM's copy, and its breakpoints do not
 * fire. No guest runs whose registers the CPU itself switches.
 */
#include "internal.h"

#include <linux/fdtable.h>
#include <linux/kobject.h>
#include <linux/kvm_host.h>
#include <linux/magic.h>
#include <linux/module.h>
#include <linux/mutex.h>
#include <linux/sched/signal.h>

#include "hooks.h"

/* L0 and G0 to L3 and G3. */
#define DR7_BREAKPOINTS 0xffUL

struct vendor {
	const char *module;
	/* The start of its functions' names. */
	const char *prefix;
	/* Where it is built with TDX, the function that all entries pass. */
	const char *wrapper;
	struct hook hook;
	unsigned long set_dr7;
	unsigned long sync_dirty_debug_regs;
};

static struct vendor vendors[] = {
	{ .module = "kvm_amd", .prefix = "svm" },
	{ .module = "kvm_intel", .prefix = "vmx", .wrapper = "vt_prepare_switch_to_guest" },
};

/* Guards the vendors' hooks, and is_leaving. */
static DEFINE_MUTEX(lock);
static bool is_leaving;

/* SEV-ES, SEV-SNP, TDX, or whatever else handles the registers in a way unknown here. */
static bool is_beyond_reach(struct kvm_vcpu *vcpu)
{
#ifdef KNOWN_MASTER
	/* Stands in for them, since no emulator has them. */
	if (vcpu->vcpu_id == 99)
		return true;
#endif
#ifdef KVM_X86_SEV_ES_VM
	if (vcpu->kvm->arch.has_protected_state)
		return true;
#endif
	return vcpu->arch.guest_state_protected ||
	       (vcpu->arch.switch_db_regs & ~(KVM_DEBUGREG_BP_ENABLED | KVM_DEBUGREG_WONT_EXIT));
}

/*
 * For a vCPU that was promised the real registers just before the hook came.
 * KVM's one way to intercept them again also copies them to RAM, as the
 * guest's. So they are empty meanwhile.
 */
static void take_back(struct vendor *vendor, struct kvm_vcpu *vcpu)
{
	unsigned long db[KVM_NR_DB_REGS], dr6 = vcpu->arch.dr6, dr7 = vcpu->arch.dr7;
	unsigned long flags;
	u8 vectors[KEY_BYTES];

	memcpy(db, vcpu->arch.db, sizeof(db));
	local_irq_save(flags);
	registers_hide(vectors);
	call_function(vcpu, 0, vendor->sync_dirty_debug_regs);
	registers_unhide(vectors);
	local_irq_restore(flags);
	memzero_explicit(vectors, sizeof(vectors));
	memcpy(vcpu->arch.db, db, sizeof(db));
	vcpu->arch.dr6 = dr6;
	vcpu->arch.dr7 = dr7;
	pr_debug("took the debug registers back from a guest\n");
}

static bool before_entry(struct hook *hook, struct pt_regs *regs)
{
	struct vendor *vendor = container_of(hook, struct vendor, hook);
	struct kvm_vcpu *vcpu = (struct kvm_vcpu *)regs->di;
	unsigned long dr7 = vcpu->arch.dr7;

	if (is_beyond_reach(vcpu)) {
		pr_err_ratelimited("refusing to run the SEV-ES or TDX guest of process %d, which would expose or destroy the master\n",
				   task_tgid_nr(current));
		/* The request cancels the entry. The function would copy the master to RAM. */
		__kvm_make_request(KVM_REQ_VM_DEAD, vcpu);
		return false;
	}

	/* KVM emulates the registers of a guest that is debugged. This flag alone adds no exit. */
	vcpu->guest_debug |= KVM_GUESTDBG_ENABLE;
	if (vcpu->arch.switch_db_regs & KVM_DEBUGREG_WONT_EXIT)
		take_back(vendor, vcpu);
	if (vcpu->arch.switch_db_regs)
		pr_notice_once("a guest of process %d has hardware breakpoints, which do not fire while this module is loaded\n",
			       task_tgid_nr(current));
	vcpu->arch.switch_db_regs = 0;

	/*
	 * An armed breakpoint would compare the guest's addresses with the
	 * master. A nested guest gets its DR7 without any flag, so this is done
	 * at every entry.
	 */
	if (vcpu->guest_debug & KVM_GUESTDBG_USE_HW_BP)
		dr7 = vcpu->arch.guest_debug_dr7;
	call_function(vcpu, dr7 & ~DR7_BREAKPOINTS, vendor->set_dr7);
	return true;
}

/* The caller has the lock. */
static int attach(struct vendor *vendor)
{
	char name[40];

	if (vendor->hook.installed || is_leaving)
		return 0;
	snprintf(name, sizeof(name), "%s_set_dr7", vendor->prefix);
	vendor->set_dr7 = find_function(name);
	if (!vendor->set_dr7)
		return -ENOENT;
	snprintf(name, sizeof(name), "%s_sync_dirty_debug_regs", vendor->prefix);
	vendor->sync_dirty_debug_regs = find_function(name);
	if (!vendor->sync_dirty_debug_regs)
		return -ENOENT;
	vendor->hook.before = before_entry;
	if (vendor->wrapper && find_function(vendor->wrapper))
		return hook_install(&vendor->hook, vendor->wrapper);
	snprintf(name, sizeof(name), "%s_prepare_switch_to_guest", vendor->prefix);
	return hook_install(&vendor->hook, name);
}

static int unguardable(struct vendor *vendor, int err)
{
	pr_err("%s cannot be loaded beside this module, which cannot keep its guests off the master: error %d\n",
	       vendor->module, err);
	return err;
}

/* A module is announced before any of its code runs, and an error stops it from loading. */
static int on_module_event(struct notifier_block *block, unsigned long state, void *data)
{
	struct module *module = data;
	struct vendor *vendor;
	int err = 0;

	for (vendor = vendors; vendor < vendors + ARRAY_SIZE(vendors); vendor++) {
		if (strcmp(module->name, vendor->module))
			continue;
		mutex_lock(&lock);
		if (state == MODULE_STATE_COMING)
			err = attach(vendor);
		else if (state == MODULE_STATE_GOING)
			hook_remove(&vendor->hook);
		mutex_unlock(&lock);
		if (err)
			return notifier_from_errno(unguardable(vendor, err));
	}
	return NOTIFY_DONE;
}

static struct notifier_block module_block = {
	.notifier_call = on_module_event,
};

/* Whether /sys/module has it, as it does if it is built in. */
static bool __init is_present(struct vendor *vendor)
{
	struct kobject *entry = kset_find_obj(THIS_MODULE->mkobj.kobj.kset, vendor->module);

	kobject_put(entry);
	return entry;
}

static int __init is_a_vcpu_beyond_reach(const void *unused, struct file *file, unsigned int fd)
{
	return file_inode(file)->i_sb->s_magic == ANON_INODE_FS_MAGIC &&
	       str_has_prefix(file->f_path.dentry->d_name.name, "kvm-vcpu:") &&
	       is_beyond_reach(file->private_data);
}

/* The hook would end such a guest, and it was here first. Returns its process, or 0. */
static pid_t __init owner_of_a_guest_beyond_reach(void)
{
	struct task_struct *process;
	pid_t owner = 0;

	rcu_read_lock();
	for_each_process(process) {
		task_lock(process);
		if (iterate_fd(process->files, 0, is_a_vcpu_beyond_reach, NULL))
			owner = task_tgid_nr(process);
		task_unlock(process);
	}
	rcu_read_unlock();
	return owner;
}

int __init guests_init(void)
{
	pid_t owner = owner_of_a_guest_beyond_reach();
	struct vendor *vendor;
	int err;

	if (owner) {
		pr_err("process %d has an SEV-ES or TDX guest, which would expose or destroy a master. End it first\n",
		       owner);
		return -EBUSY;
	}
	err = register_module_notifier(&module_block);
	if (err)
		return err;
	mutex_lock(&lock);
	for (vendor = vendors; !err && vendor < vendors + ARRAY_SIZE(vendors); vendor++) {
		err = attach(vendor);
		if (err == -ENOENT && !is_present(vendor))
			err = 0;
		else if (err)
			unguardable(vendor, err);
	}
	mutex_unlock(&lock);
	if (err) {
		guests_exit();
		return err;
	}
	/* A vCPU that had passed the hook's place gets into its guest, and then out again. */
	synchronize_rcu();
	kick_all_cpus_sync();
	return 0;
}

void guests_exit(void)
{
	struct vendor *vendor;

	/* Before the notifier goes, or a vendor could leave with its hook in place. */
	mutex_lock(&lock);
	is_leaving = true;
	for (vendor = vendors; vendor < vendors + ARRAY_SIZE(vendors); vendor++)
		hook_remove(&vendor->hook);
	mutex_unlock(&lock);
	unregister_module_notifier(&module_block);
}
