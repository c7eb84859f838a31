/*
 * Keeps one master in DR0 to DR3 of every CPU.
 *
 * A hypervisor other than KVM can overwrite a CPU's copy at any time. So every
 * derivation is checked, and a damaged CPU is given the master of an intact
 * one. With none intact the master is lost: its users get errors from then on,
 * and the next user gets a new one.
 */
#include "internal.h"

#include <linux/cpuhotplug.h>
#include <linux/hw_breakpoint.h>
#include <linux/mutex.h>
#include <linux/perf_event.h>
#include <linux/random.h>
#include <linux/smp.h>
#include <linux/string.h>
#include <linux/workqueue.h>
#include <asm/cacheflush.h>
#include <asm/cpufeature.h>

/* How often the CPUs are checked while the master is in use. */
#define PATROL_MS 50

/* Guards all that follows. */
static DEFINE_MUTEX(lock);
static bool exists;
static u64 check_value;
static unsigned long users;
static bool asleep;
/* The CPUs whose debug registers are ours. */
static struct cpumask holders;
static struct cpumask damaged;
/* The one place in RAM where the master ever is, on its way between CPUs. */
static u8 transit[KEY_BYTES] ____cacheline_aligned;

static DEFINE_PER_CPU(struct perf_event *[HBP_NUM], breakpoints);
static int hotplug_state;

static void patrol(struct work_struct *work);
static DECLARE_DELAYED_WORK(patrol_work, patrol);

static u64 check_here(void)
{
	static const u8 no_user[FIXED_BYTES];
	u8 unused[KEY_BYTES];
	u64 check = registers_derive(no_user, unused, NULL);

	memzero_explicit(unused, sizeof(unused));
	return check;
}

static void inspect_here(void *unused)
{
	if (check_here() != check_value)
		cpumask_set_cpu(smp_processor_id(), &damaged);
}

static void lend_here(void *lent)
{
	if (check_here() == check_value) {
		registers_store(transit);
		*(bool *)lent = true;
	}
}

static void load_here(void *unused)
{
	registers_load(transit);
}

static void clear_here(void *unused)
{
	registers_clear();
}

/* Copies the master from transit to @cpus, and wipes it there, in DRAM too. */
static void hand_over(const struct cpumask *cpus)
{
	on_each_cpu_mask(cpus, load_here, NULL, true);
	memzero_explicit(transit, sizeof(transit));
	clflush_cache_range(transit, sizeof(transit));
}

static void forget(void)
{
	exists = false;
	on_each_cpu_mask(&holders, clear_here, NULL, true);
}

static void create(void)
{
	unsigned long flags;
	int i __maybe_unused;

	local_irq_save(flags);
#ifdef KNOWN_MASTER
	for (i = 0; i < KEY_BYTES; i++)
		transit[i] = i;
	registers_load(transit);
#else
	/* The kernel's generator works in RAM, and may leave traces there. */
	get_random_bytes(transit, sizeof(transit));
	registers_load(transit);
	registers_mix_rdrand();
#endif
	check_value = check_here();
	registers_store(transit);
	preempt_disable();
	local_irq_restore(flags);
	hand_over(&holders);
	preempt_enable();
	exists = true;
}

/*
 * Afterwards either every CPU has had the master, or it no longer exists.
 * Only a @newcomer is expected to lack it.
 */
static void share(const struct cpumask *newcomer)
{
	bool lent = false;
	int cpu;

	if (!exists)
		return;
	cpumask_clear(&damaged);
	on_each_cpu_mask(&holders, inspect_here, NULL, true);
	if (cpumask_empty(&damaged))
		return;
	if (!cpumask_subset(&damaged, newcomer))
		pr_warn_ratelimited("the debug registers of CPUs %*pbl were overwritten. Does a hypervisor other than KVM run?\n",
				    cpumask_pr_args(&damaged));

	preempt_disable();
	for_each_cpu(cpu, &holders) {
		smp_call_function_single(cpu, lend_here, &lent, true);
		if (lent) {
			hand_over(&damaged);
			break;
		}
	}
	preempt_enable();
	if (lent)
		return;
	forget();
	if (users)
		pr_err("the master is lost: every CPU's debug registers were overwritten\n");
}

static void repair(void)
{
	share(cpu_none_mask);
}

static void patrol(struct work_struct *work)
{
	mutex_lock(&lock);
	if (users && exists) {
		repair();
		schedule_delayed_work(&patrol_work, msecs_to_jiffies(PATROL_MS));
	}
	mutex_unlock(&lock);
}

int master_get(void)
{
	int err = 0;

	mutex_lock(&lock);
	if (asleep) {
		err = -EBUSY;
	} else {
		users++;
		schedule_delayed_work(&patrol_work, msecs_to_jiffies(PATROL_MS));
	}
	mutex_unlock(&lock);
	return err;
}

/* Makes a master if there is none. */
int master_name(u64 *check)
{
	int err = 0;

	mutex_lock(&lock);
	if (asleep) {
		err = -EBUSY;
	} else {
		repair();
		if (!exists)
			create();
		*check = check_value;
		schedule_delayed_work(&patrol_work, msecs_to_jiffies(PATROL_MS));
	}
	mutex_unlock(&lock);
	return err;
}

void master_put(void)
{
	mutex_lock(&lock);
	users--;
	mutex_unlock(&lock);
}

int master_derive(u64 check, const u8 fixed[FIXED_BYTES], const void *second_step,
		  u8 key[KEY_BYTES])
{
	unsigned long flags;
	bool lost;
	u64 found;

	do {
		local_irq_save(flags);
		found = registers_derive(fixed, key, second_step);
		local_irq_restore(flags);
		if (found == check)
			return 0;

		mutex_lock(&lock);
		repair();
		lost = !exists || check_value != check;
		mutex_unlock(&lock);
	} while (!lost);
	return -EKEYREVOKED;
}

/* Sleep loses the registers, and firmware might save them to RAM first. */
int master_sleep(void)
{
	int err = 0;

	mutex_lock(&lock);
	if (users) {
		pr_warn("refusing to sleep: that would lose the master. Run `cryptvmm lock` first\n");
		err = -EBUSY;
	} else {
		asleep = true;
		forget();
	}
	mutex_unlock(&lock);
	return err;
}

void master_wake(void)
{
	mutex_lock(&lock);
	asleep = false;
	mutex_unlock(&lock);
}

static void release_breakpoints(unsigned int cpu)
{
	int i;

	for (i = 0; i < HBP_NUM; i++) {
		unregister_hw_breakpoint(per_cpu(breakpoints, cpu)[i]);
		per_cpu(breakpoints, cpu)[i] = NULL;
	}
}

/*
 * A disabled breakpoint takes a register from debuggers and perf, which then
 * get ENOSPC, and never writes to it.
 */
static int reserve_breakpoints(unsigned int cpu)
{
	struct perf_event_attr attr;
	struct perf_event *event;
	int i;

	hw_breakpoint_init(&attr);
	attr.bp_type = HW_BREAKPOINT_W;
	attr.bp_len = HW_BREAKPOINT_LEN_1;
	attr.disabled = 1;
	for (i = 0; i < HBP_NUM; i++) {
		event = perf_event_create_kernel_counter(&attr, cpu, NULL, NULL, NULL);
		if (IS_ERR(event)) {
			pr_err("a debugger or perf has a debug register of CPU %u\n", cpu);
			release_breakpoints(cpu);
			return PTR_ERR(event);
		}
		per_cpu(breakpoints, cpu)[i] = event;
	}
	return 0;
}

static int cpu_arrives(unsigned int cpu)
{
	int err = reserve_breakpoints(cpu);

	if (err)
		return err;
	mutex_lock(&lock);
	cpumask_set_cpu(cpu, &holders);
	share(cpumask_of(cpu));
	mutex_unlock(&lock);
	return 0;
}

static int cpu_leaves(unsigned int cpu)
{
	mutex_lock(&lock);
	/* It may have the last intact copy. */
	repair();
	cpumask_clear_cpu(cpu, &holders);
	smp_call_function_single(cpu, clear_here, NULL, true);
	mutex_unlock(&lock);
	release_breakpoints(cpu);
	return 0;
}

/*
 * NIST's CAVP vectors for SP 800-108 in counter mode: CMAC_AES256, a 32-bit
 * counter before the fixed input, COUNT=10.
 */
static bool __init passes_known_answer_test(void)
{
	static const u8 master[KEY_BYTES] __initconst = {
		0xd5, 0x4b, 0x6f, 0xd9, 0x4f, 0x7c, 0xf9, 0x8f,
		0xd9, 0x55, 0x51, 0x7f, 0x93, 0x7e, 0x99, 0x27,
		0xf9, 0x53, 0x6c, 0xae, 0xbe, 0x14, 0x8f, 0xba,
		0x18, 0x18, 0xc1, 0xba, 0x46, 0xbb, 0xa3, 0xa4,
	};
	static const u8 fixed[FIXED_BYTES] __initconst = {
		0x94, 0xc4, 0xa0, 0xc6, 0x95, 0x26, 0x19, 0x6c,
		0x13, 0x77, 0xce, 0xbf, 0x0a, 0x2a, 0xe0, 0xfb,
		0x4b, 0x57, 0x79, 0x7c, 0x61, 0xbe, 0xa8, 0xee,
		0xb0, 0x51, 0x8c, 0xa0, 0x86, 0x52, 0xd1, 0x4a,
		0x5e, 0x1b, 0xd1, 0xb1, 0x16, 0xb1, 0x79, 0x4a,
		0xc8, 0xa4, 0x76, 0xac, 0xbd, 0xbb, 0xcd, 0x4f,
		0x61, 0x42, 0xd7, 0xb8, 0x51, 0x5b, 0xad, 0x09,
		0xec, 0x72, 0xf7, 0xaf,
	};
	static const u8 expected[KEY_BYTES] __initconst = {
		0x2e, 0x1e, 0xfe, 0xd4, 0xae, 0xf3, 0xfd, 0xd3,
		0x24, 0xe0, 0x98, 0xc0, 0xa0, 0x7c, 0x0d, 0x97,
		0xf8, 0xfd, 0x2c, 0x74, 0x8a, 0x99, 0x6c, 0xe2,
		0x98, 0x61, 0xca, 0x04, 0x24, 0x74, 0xda, 0xea,
	};
	unsigned long flags;
	u8 key[KEY_BYTES];

	local_irq_save(flags);
	registers_load(master);
	registers_derive(fixed, key, NULL);
	registers_clear();
	local_irq_restore(flags);
	return !memcmp(key, expected, KEY_BYTES);
}

int __init master_init(void)
{
	int err;

	if (!boot_cpu_has(X86_FEATURE_AES) || !boot_cpu_has(X86_FEATURE_RDRAND)) {
		pr_err("this CPU lacks AES-NI or RDRAND\n");
		return -ENODEV;
	}
	err = wait_for_random_bytes();
	if (err)
		return err;
	hotplug_state = cpuhp_setup_state(CPUHP_AP_ONLINE_DYN, "cryptvmm_key:online",
					  cpu_arrives, cpu_leaves);
	if (hotplug_state < 0)
		return hotplug_state;

	mutex_lock(&lock);
	if (passes_known_answer_test()) {
		create();
	} else {
		pr_err("the known-answer test failed\n");
		err = -EIO;
	}
	mutex_unlock(&lock);
	if (err)
		cpuhp_remove_state(hotplug_state);
	return err;
}

void master_exit(void)
{
	cancel_delayed_work_sync(&patrol_work);
	cpuhp_remove_state(hotplug_state);
}
