/* The ways in which a server gives up its rights. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

static inline void limit(int resource, rlim_t soft, rlim_t hard) {
    CHECK(setrlimit(resource, &(struct rlimit){soft, hard}) == 0);
}

/* The calls in the list, which ends with -1, get one verdict, and all others another. */
static inline void filter(const int *calls, unsigned listed, unsigned others, unsigned flags) {
    struct sock_filter steps[64] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr))};
    unsigned short count = 1;
    for (; *calls >= 0; calls++) {
        steps[count++] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ, (unsigned)*calls, 0, 1);
        steps[count++] = (struct sock_filter)BPF_STMT(BPF_RET, listed);
    }
    steps[count++] = (struct sock_filter)BPF_STMT(BPF_RET, others);
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &(struct sock_fprog){count, steps}) == 0);
}

/* Returns the outcome of a child that checks what it has inherited. */
static inline int try_a_child(void) {
    char *data = memset(map(200), 1, 200 * PAGE);
    pid_t child = fork();
    if (child == 0) {
        churn();
        _exit(!all_are(data, 200 * PAGE, 1));
    }
    return outcome(child);
}
