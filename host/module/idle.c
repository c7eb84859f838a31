/*
 * Keeps the cores out of the idle states that switch them off.
 *
 * Such a state saves the core's registers. AMD's CC6 saves them in DRAM.
 * Intel's C6 has SRAM for that, but its firmware can also set DRAM aside
 * ("C6DRAM"). So on any CPU, only the states that stop the clock are left.
 */
#include "internal.h"

#include <linux/cpuidle.h>
#include <linux/pm_qos.h>
#include <linux/string.h>

#include "hooks.h"

/* The time that C1E takes to end. Every deeper state that intel_idle knows takes longer. */
#define SHALLOW_US 10

static struct pm_qos_request request;

static bool only_stops_the_clock(const struct cpuidle_state *state)
{
	static const char *const names[] = { "POLL", "C1", "C1E", "C1_ACPI", "haltpoll idle" };

	return match_string(names, ARRAY_SIZE(names), state->name) >= 0;
}

/* Firmware may claim that a deep state ends sooner. */
static s32 latency_limit_us(void)
{
	struct cpuidle_driver *driver = cpuidle_get_driver();
	s32 limit = SHALLOW_US;
	int i;

	for (i = 0; driver && i < driver->state_count; i++) {
		s32 latency = driver->states[i].exit_latency_ns / NSEC_PER_USEC;

		if (!only_stops_the_clock(&driver->states[i]))
			limit = clamp(latency - 1, 0, limit);
	}
	return limit;
}

/* Cooling by forced idleness ignores the limit. With no latency of its own, it obeys. */
static bool before_forced_idle(struct hook *hook, struct pt_regs *regs)
{
	regs->si = 0;
	return true;
}

static struct hook forced_idle_hook = { .before = before_forced_idle };

int __init idle_init(void)
{
	int err = hook_install(&forced_idle_hook, "play_idle_precise");

	if (!err)
		cpu_latency_qos_add_request(&request, latency_limit_us());
	return err;
}

void idle_exit(void)
{
	cpu_latency_qos_remove_request(&request);
	hook_remove(&forced_idle_hook);
}
