/* Uses the key module, and does what endangers its master. It is for the lab alone.
 * Usage: key_user derive BYTE [MASTER]
 *                               prints the key, or the error, that the device on stdin gives for a
 *                               secret of 32 such bytes, a wrapped key of 32 bytes 0xFF and the salt
 *                               0, 1, … 15, under that master or else the present one
 *        key_user join          prints the master's name, and stays a user until stdin ends
 *        key_user load          derives one key for ever, and checks that it stays the same
 *        key_user watch         prints what ptrace and perf say to a watchpoint
 *        key_user guest         runs a KVM guest that writes to its debug registers
 *        key_user armed         prints the real DR7 of a guest that has a breakpoint, and of one
 *                               whose debugger has
 *        key_user protected     runs the vCPU that the test build takes for SEV-ES's, once and then
 *                               for each byte of stdin, and prints the outcomes
 */
#include "check.h"
#include "../../host/module/cryptvmm_key.h"
#include <fcntl.h>
#include <linux/hw_breakpoint.h>
#include <linux/kvm.h>
#include <linux/perf_event.h>
#include <signal.h>
#include <stddef.h>
#include <sys/ioctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>

static __u64 present_master(int device) {
    struct cryptvmm_key_request request = {.flags = CRYPTVMM_KEY_PAD};
    CHECK(ioctl(device, CRYPTVMM_KEY_DERIVE, &request) == 0);
    return request.master;
}

static void join(void) {
    printf("%llu\n", present_master(open("/dev/cryptvmm-key", O_RDONLY)));
    fflush(stdout);
    while (getchar() != EOF) {
    }
}

static int derive(struct cryptvmm_key_request *request, int byte) {
    memset(request->wrapped, 0xFF, sizeof request->wrapped);
    memset(request->secret, byte, sizeof request->secret);
    for (size_t at = 0; at < sizeof request->salt; at++) {
        request->salt[at] = (__u8)at;
    }
    return ioctl(STDIN_FILENO, CRYPTVMM_KEY_DERIVE, request);
}

static void print_key(int byte, __u64 master) {
    struct cryptvmm_key_request request = {.master = master};
    if (derive(&request, byte) != 0) {
        CHECK(all_are((char *)request.key, sizeof request.key, 0));
        fputs(strerrorname_np(errno), stdout);
        return;
    }
    for (size_t at = 0; at < sizeof request.key; at++) {
        printf("%02x", request.key[at]);
    }
    CHECK(ioctl(STDIN_FILENO, CRYPTVMM_KEY_DERIVE + 1, &request) < 0 && errno == ENOTTY);
    CHECK(ioctl(STDIN_FILENO, CRYPTVMM_KEY_DERIVE, NULL) < 0 && errno == EFAULT);
    CHECK(read(STDIN_FILENO, &request, sizeof request) < 0);
}

/* The module borrows XMM0 to XMM8, and must leave them as they were. */
static void check_vector_registers(struct cryptvmm_key_request *request) {
    uint64_t before[18], after[18];
    long status = SYS_ioctl;
    for (size_t at = 0; at < 18; at++) {
        before[at] = 0x0101010101010101 * at;
    }
    __asm__ volatile(".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8\n movdqu 16 * \\n(%1), %%xmm\\n\n .endr\n"
                     "syscall\n"
                     ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8\n movdqu %%xmm\\n, 16 * \\n(%2)\n .endr"
                     : "+&a"(status)
                     : "r"(before), "r"(after), "D"(0L), "S"(CRYPTVMM_KEY_DERIVE), "d"(request)
                     : "rcx", "r11", "memory", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5",
                       "xmm6", "xmm7", "xmm8");
    CHECK(status == 0 && memcmp(before, after, sizeof after) == 0);
}

static void load(void) {
    struct cryptvmm_key_request first = {.master = present_master(STDIN_FILENO)}, next = first;
    CHECK(derive(&first, 0) == 0);
    for (;;) {
        CHECK(derive(&next, 0) == 0 && memcmp(&first, &next, sizeof next) == 0);
        check_vector_registers(&next);
    }
}

static void watch(void) {
    static long watched;
    pid_t child = fork();
    if (child == 0) {
        ptrace(PTRACE_TRACEME, 0, NULL, NULL);
        raise(SIGSTOP);
        _exit(0);
    }
    CHECK(waitpid(child, NULL, 0) == child);
    void *first = (void *)offsetof(struct user, u_debugreg);
    CHECK(ptrace(PTRACE_PEEKUSER, child, first, NULL) == 0);
    long status = ptrace(PTRACE_POKEUSER, child, first, &watched);
    printf("%s ", status == 0 ? "set" : strerrorname_np(errno));
    kill(child, SIGKILL);

    struct perf_event_attr event = {.type = PERF_TYPE_BREAKPOINT, .size = sizeof event};
    event.bp_type = HW_BREAKPOINT_W;
    event.bp_addr = (uintptr_t)&watched;
    event.bp_len = sizeof watched;
    unsigned cpu;
    CHECK(syscall(SYS_getcpu, &cpu, NULL, NULL) == 0);
    status = syscall(SYS_perf_event_open, &event, -1, cpu, -1, 0);
    fputs(status >= 0 ? "set" : strerrorname_np(errno), stdout);
}

struct vcpu {
    int fd;
    struct kvm_run *run;
};

static struct vcpu new_vcpu(int id) {
    /* inc ax; mov dr0, eax; mov dr3, eax; hlt; hlt */
    static const unsigned char code[] = {0x40, 0x0F, 0x23, 0xC0, 0x0F, 0x23, 0xD8, 0xF4, 0xF4};
    CHECK(access("/run/lab", F_OK) == 0);
    char *ram = memcpy(map(1), code, sizeof code);
    struct kvm_userspace_memory_region region = {.memory_size = PAGE};
    region.userspace_addr = (uintptr_t)ram;
    int vm = ioctl(open("/dev/kvm", O_RDWR), KVM_CREATE_VM, 0);
    CHECK(ioctl(vm, KVM_SET_USER_MEMORY_REGION, &region) == 0);
    int vcpu = ioctl(vm, KVM_CREATE_VCPU, id);
    struct kvm_run *run = mmap(NULL, PAGE, RW, MAP_SHARED, vcpu, 0);
    struct kvm_regs registers = {.rflags = 2};
    struct kvm_sregs special;
    CHECK(run != MAP_FAILED && ioctl(vcpu, KVM_GET_SREGS, &special) == 0);
    special.cs.base = special.cs.selector = 0;
    CHECK(ioctl(vcpu, KVM_SET_SREGS, &special) == 0 && ioctl(vcpu, KVM_SET_REGS, &registers) == 0);
    return (struct vcpu){vcpu, run};
}

static void run_guest(void) {
    struct vcpu vcpu = new_vcpu(0);
    CHECK(ioctl(vcpu.fd, KVM_RUN, 0) == 0 && vcpu.run->exit_reason == KVM_EXIT_HLT);

    /* It has seen nothing of the host's. */
    struct kvm_debugregs debug;
    CHECK(ioctl(vcpu.fd, KVM_GET_DEBUGREGS, &debug) == 0);
    CHECK(debug.db[0] == 1 && debug.db[1] == 0 && debug.db[2] == 0 && debug.db[3] == 1);
}

/* The exit after a single step tells what the CPU had in DR7. */
static unsigned real_dr7(__u32 control) {
    struct vcpu vcpu = new_vcpu(0);
    struct kvm_debugregs own = {.db = {0x800}, .dr7 = 0x402};
    struct kvm_guest_debug debuggers = {.arch.debugreg = {[0] = 0x800, [7] = 0x402}};
    debuggers.control = KVM_GUESTDBG_ENABLE | KVM_GUESTDBG_SINGLESTEP | control;
    CHECK(control || ioctl(vcpu.fd, KVM_SET_DEBUGREGS, &own) == 0);
    CHECK(ioctl(vcpu.fd, KVM_SET_GUEST_DEBUG, &debuggers) == 0);
    CHECK(ioctl(vcpu.fd, KVM_RUN, 0) == 0 && vcpu.run->exit_reason == KVM_EXIT_DEBUG);
    return (unsigned)vcpu.run->debug.arch.dr7;
}

static void run_protected(void) {
    struct vcpu vcpu = new_vcpu(99);
    do {
        puts(ioctl(vcpu.fd, KVM_RUN, 0) == 0 ? "ran" : strerrorname_np(errno));
        fflush(stdout);
    } while (getchar() != EOF);
}

int main(int count, char **arguments) {
    CHECK(count >= 2);
    if (strcmp(arguments[1], "derive") == 0) {
        CHECK(count >= 3);
        print_key(atoi(arguments[2]),
                  count > 3 ? strtoull(arguments[3], NULL, 10) : present_master(STDIN_FILENO));
    } else if (strcmp(arguments[1], "join") == 0) {
        join();
    } else if (strcmp(arguments[1], "load") == 0) {
        load();
    } else if (strcmp(arguments[1], "watch") == 0) {
        watch();
    } else if (strcmp(arguments[1], "armed") == 0) {
        printf("%x %x", real_dr7(0), real_dr7(KVM_GUESTDBG_USE_HW_BP));
    } else if (strcmp(arguments[1], "protected") == 0) {
        run_protected();
    } else {
        CHECK(strcmp(arguments[1], "guest") == 0);
        run_guest();
    }
    return 0;
}
