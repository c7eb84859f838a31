/* What servers do with their rights, children and threads. Each case must work the same with
 * `cryptvmm exec` as without.
 * Usage: servers [NAME]
 */
#include "check.h"

#include "cases.h"
#include "confine.h"
#include <pthread.h>
#include <signal.h>

static void paging_goes_on_with_no_descriptors_allowed(void) {
    limit(RLIMIT_NOFILE, 0, 0);
    churn();
}

static void a_child_starts_under_a_soft_limit_on_descriptors(void) {
    limit(RLIMIT_NOFILE, 1, 64);
    CHECK(try_a_child() == 0);
}

static void a_child_starts_with_every_descriptor_in_use(void) {
    limit(RLIMIT_NOFILE, 40, 40);
    while (dup(1) >= 0) {
    }
    CHECK(try_a_child() == 0);
}

static void a_child_starts_with_no_file_allowed(void) {
    limit(RLIMIT_FSIZE, 0, 0);
    CHECK(try_a_child() == 0);
}

static void a_child_starts_with_no_descriptor_open(void) {
    pid_t child = fork();
    if (child == 0) {
        CHECK(close_range(0, ~0U, 0) == 0 && setsid() > 0);
        _exit(try_a_child());
    }
    CHECK(outcome(child) == 0);
}

/* Only root can. For others it is a plain fork. */
static void a_worker_takes_a_new_root_and_user(void) {
    pid_t child = fork();
    if (child == 0) {
        CHECK(geteuid() != 0 || (chroot(".") == 0 && try_a_child() == 0 && setuid(65534) == 0));
        churn();
        _exit(0);
    }
    CHECK(outcome(child) == 0);
}

static void confined_by(unsigned flags) {
    static const int needed[] = {SYS_mmap, SYS_munmap, SYS_write, SYS_exit_group, -1};
    filter(needed, SECCOMP_RET_ALLOW, SECCOMP_RET_KILL_PROCESS, flags);
    churn();
}

static void a_filter_need_not_know_of_the_pager(void) { confined_by(0); }

static void nor_need_one_for_all_threads(void) { confined_by(SECCOMP_FILTER_FLAG_TSYNC); }

static void a_filter_still_stops_the_programs_own_calls(void) {
    pid_t child = fork();
    if (child == 0) {
        confined_by(0);
        getppid();
        _exit(0);
    }
    CHECK(outcome(child) == -SIGSYS);
}

static void the_strict_mode_works(void) {
    char *data = memset(map(300), 2, 300 * PAGE);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT) == 0 && all_are(data, 300 * PAGE, 2));
    pass();
    syscall(SYS_exit, 0);
}

static void waiting_for_every_kind_of_child_ends(void) {
    siginfo_t about;
    CHECK(try_a_child() == 0 && waitpid(-1, NULL, __WALL) == -1 && errno == ECHILD);
    CHECK(waitid(P_ALL, 0, &about, WEXITED | __WALL) == -1 && errno == ECHILD);
}

static void a_subreaper_gets_no_zombie_that_it_does_not_know(void) {
    int ready[2];
    char byte;
    CHECK(prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0 && pipe(ready) == 0);
    for (int round = 0; round < 5; round++) {
        pid_t child = fork();
        if (child == 0) {
            CHECK(write(ready[1], "", 1) == 1);
            pause();
        }
        CHECK(read(ready[0], &byte, 1) == 1 && kill(child, SIGTERM) == 0 && outcome(child) == -SIGTERM);
    }
    /* It would wait for one that is still wiping, and then reap it. */
    CHECK(wait(NULL) == -1 && errno == ECHILD);
}

static void the_last_thread_ends_the_process(void) {
    pid_t child = fork();
    if (child == 0) {
        raw_call(SYS_exit, 7, 0, 0, 0, 0, 0);
    }
    CHECK(outcome(child) == 7);
}

static pthread_barrier_t barrier;
static pthread_key_t key;

static void meet(void *argument) { pthread_barrier_wait(argument); }

static void *leave(void *argument) {
    pthread_setspecific(key, &barrier);
    return argument;
}

static void destructors_wait_for_each_other(void) {
    pthread_t all[150];
    CHECK(pthread_barrier_init(&barrier, NULL, 150) == 0 && pthread_key_create(&key, meet) == 0);
    for (int nth = 0; nth < 150; nth++) {
        CHECK(pthread_create(&all[nth], NULL, leave, NULL) == 0);
    }
    for (int nth = 0; nth < 150; nth++) {
        CHECK(pthread_join(all[nth], NULL) == 0);
    }
}

static void bad_pointers_fail_an_exec(void) {
    char *volatile bad = (char *)8, *good[] = {"true", NULL}, *worse[] = {bad, NULL};
    CHECK(execve(bad, good, good) == -1 && errno == EFAULT);
    CHECK(execve("/bin/true", good, worse) == -1 && errno == EFAULT);
    CHECK(execve("/bin/true", good, (char **)bad) == -1 && errno == EFAULT);
}

RUN_CASES(CASE(paging_goes_on_with_no_descriptors_allowed),
          CASE(a_child_starts_under_a_soft_limit_on_descriptors),
          CASE(a_child_starts_with_every_descriptor_in_use),
          CASE(a_child_starts_with_no_file_allowed),
          CASE(a_child_starts_with_no_descriptor_open),
          CASE(a_worker_takes_a_new_root_and_user),
          CASE(a_filter_need_not_know_of_the_pager),
          CASE(nor_need_one_for_all_threads),
          CASE(a_filter_still_stops_the_programs_own_calls),
          CASE(the_strict_mode_works),
          CASE(waiting_for_every_kind_of_child_ends),
          CASE(a_subreaper_gets_no_zombie_that_it_does_not_know),
          CASE(the_last_thread_ends_the_process),
          CASE(destructors_wait_for_each_other),
          CASE(bad_pointers_fail_an_exec))
