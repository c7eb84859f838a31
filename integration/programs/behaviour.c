/* Things that programs do. Each must work the same with `cryptvmm exec` as without.
 * Usage: behaviour [NAME]    With no name, it lists them.
 */
#include "check.h"
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <threads.h>

static char *self;
static atomic_int is_done;

static void *fill_and_check(void *argument) {
    char on_stack[3 * PAGE], value = (char)(intptr_t)argument, *block = malloc(9 * PAGE);
    CHECK(block);
    memset(on_stack, value, sizeof on_stack);
    memset(block, value, 9 * PAGE);
    sched_yield();
    CHECK(all_are(on_stack, sizeof on_stack, value) && all_are(block, 9 * PAGE, value));
    free(block);
    if (value % 2) {
        pthread_exit(argument);
    }
    return argument;
}

static void *keep_churning(void *argument) {
    while (!is_done) {
        churn();
        free(malloc(300 * PAGE));
    }
    return argument;
}

static void threads_start_and_end_under_pressure(void) {
    for (int round = 0; round < 3; round++) {
        pthread_t all[100];
        for (intptr_t nth = 0; nth < 100; nth++) {
            CHECK(pthread_create(&all[nth], NULL, fill_and_check, (void *)nth) == 0);
        }
        for (intptr_t nth = 0; nth < 100; nth++) {
            void *result;
            CHECK(pthread_join(all[nth], &result) == 0 && result == (void *)nth);
        }
    }
}

/* Has its control block sealed by others, and then ends without touching it again. */
static void vanish(void *argument) {
    (void)argument;
    struct timespec pause = {0, 200000000};
    long number = SYS_nanosleep, zero = 0;
    void *first = &pause;
    __asm__ volatile("syscall; mov $60, %%eax; xor %%edi, %%edi; syscall"
                     : "+a"(number), "+D"(first), "+S"(zero)::"rcx", "r11", "memory");
}

static int end_late(void *key) {
    CHECK(pthread_setspecific(*(pthread_key_t *)key, key) == 0);
    return 0;
}

static void a_thread_is_joined_however_cold_its_last_page(void) {
    pthread_key_t key;
    thrd_t thread;
    pthread_t other;
    CHECK(pthread_key_create(&key, vanish) == 0 && thrd_create(&thread, end_late, &key) == 0);
    CHECK(pthread_create(&other, NULL, keep_churning, NULL) == 0);
    struct timespec deadline = {time(NULL) + 60, 0};
    CHECK(pthread_timedjoin_np(thread, NULL, &deadline) == 0);
    is_done = 1;
    CHECK(pthread_join(other, NULL) == 0);
}

static void fork_works_among_busy_threads(void) {
    pthread_t all[3];
    for (int nth = 0; nth < 3; nth++) {
        CHECK(pthread_create(&all[nth], NULL, keep_churning, NULL) == 0);
    }
    char *data = map(300);
    FILE *stream = tmpfile();
    for (char round = 1; round < 12; round++) {
        memset(data, round, 300 * PAGE);
        pid_t child = fork();
        if (child == 0) {
            pthread_t thread;
            CHECK(all_are(data, 300 * PAGE, round) && fputs("x", stream) >= 0);
            CHECK(pthread_create(&thread, NULL, fill_and_check, NULL) == 0);
            CHECK(pthread_join(thread, NULL) == 0 && sched_getcpu() >= 0);
            raise(round % 2 ? SIGUSR1 : SIGCHLD);
            _exit(round);
        }
        memset(data, 0, 300 * PAGE);
        CHECK(outcome(child) == (round % 2 ? -SIGUSR1 : round));
    }
    is_done = 1;
    for (int nth = 0; nth < 3; nth++) {
        CHECK(pthread_join(all[nth], NULL) == 0);
    }
    CHECK(wait(NULL) == -1 && errno == ECHILD);
}

static void advice_about_fork_is_followed(void) {
    char *data = memset(map(3), 1, 3 * PAGE);
    CHECK(madvise(data, PAGE, MADV_WIPEONFORK) == 0);
    CHECK(madvise(data + PAGE, PAGE, MADV_DONTFORK) == 0);
    pid_t child = fork();
    if (child == 0) {
        CHECK(all_are(data, PAGE, 0) && all_are(data + 2 * PAGE, PAGE, 1));
        _exit(*(volatile char *)(data + PAGE));
    }
    CHECK(outcome(child) == -SIGSEGV && all_are(data, 3 * PAGE, 1));
}

static void every_way_to_start_a_program_works(void) {
    char *arguments[] = {"sh", "-c", "exit $CODE", NULL}, *variables[2000] = {"CODE=7"};
    pid_t child = vfork();
    if (child == 0) {
        execve("/bin/sh", arguments, variables);
        _exit(1);
    }
    CHECK(outcome(child) == 7);
    for (int nth = 1; nth < 1999; nth++) {
        CHECK(asprintf(&variables[nth], "V%d=1", nth) > 0);
    }
    CHECK(posix_spawnp(&child, "sh", NULL, NULL, arguments, variables) == 0 && outcome(child) == 7);
    CHECK(posix_spawn(&child, "/no/such", NULL, NULL, arguments, NULL) == ENOENT);
    if ((child = fork()) == 0) {
        fexecve(open("/bin/sh", O_RDONLY), arguments, variables);
        _exit(1);
    }
    CHECK(outcome(child) == 7 && system("exit 3") == 3 << 8);
    CHECK(execl("/no/such", "such", NULL) == -1 && errno == ENOENT);
    churn();
    execl(self, self, "no_child_is_left", NULL);
    CHECK(0);
}

static void no_child_is_left(void) { CHECK(wait(NULL) == -1 && errno == ECHILD); }

static char *ticked;
static volatile sig_atomic_t ticks;
static sigjmp_buf escape;

static void tick(int number) {
    ticked[(size_t)(ticks++ * number) % 200 * PAGE] = 1;
    munmap(map(1), PAGE);
}

static void escape_from(int number) { siglongjmp(escape, number); }

static void signals_arrive_on_sealed_stacks(void) {
    ticked = map(200);
    stack_t other = {.ss_sp = map(16), .ss_size = 16 * PAGE};
    struct sigaction action = {.sa_handler = tick, .sa_flags = SA_ONSTACK | SA_RESTART};
    CHECK(sigaltstack(&other, NULL) == 0 && sigaction(SIGALRM, &action, NULL) == 0);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 20000}, {0, 20000}}, NULL) == 0);
    while (ticks < 20) {
        churn();
    }
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL) == 0);
}

static void protection_holds_for_sealed_pages_and_code_runs(void) {
    static const char forty_two[] = {(char)0xB8, 42, 0, 0, 0, (char)0xC3};
    char *volatile code = memcpy(map(1), forty_two, sizeof forty_two);
    CHECK(mprotect(code, PAGE, PROT_READ | PROT_EXEC) == 0);
    signal(SIGSEGV, escape_from);
    for (volatile int round = 0; round < 3; round++) {
        churn();
        if (sigsetjmp(escape, 1) == 0) {
            *(volatile char *)code = 0;
            CHECK(0);
        }
        CHECK(((int (*)(void))code)() == 42);
    }
}

static void system_calls_reach_sealed_buffers(void) {
    char *out = memset(map(400), 3, 400 * PAGE), *in = map(400), line[64] = {0};
    int file = open("buffers", O_RDWR | O_CREAT | O_TRUNC, 0600);
    CHECK(write(file, out, 400 * PAGE) == 400 * PAGE && fsync(file) == 0);
    /* Where the file system has it, the kernel then pins the pages. */
    fcntl(file, F_SETFL, O_DIRECT);
    for (size_t at = 0; at < 400 * PAGE; at += 16 * PAGE) {
        CHECK(pread(file, in + at, 16 * PAGE, (off_t)at) == 16 * PAGE);
    }
    CHECK(all_are(in, 400 * PAGE, 3) && unlink("buffers") == 0);
    churn();
    CHECK(read(open("/proc/self/cmdline", O_RDONLY), line, 20) == 20 && !strncmp(line, self, 20));
}

static int descend(int depth) {
    volatile char frame[3 * PAGE];
    frame[0] = frame[sizeof frame - 1] = (char)depth;
    int below = depth ? descend(depth - 1) : fork() == 0;
    CHECK(frame[0] == (char)depth && frame[sizeof frame - 1] == (char)depth);
    return below;
}

static void the_main_stack_grows_and_knows_its_size(void) {
    if (descend(400)) {
        _exit(0);
    }
    int status;
    CHECK(wait(&status) > 0 && status == 0);
    pthread_attr_t attributes;
    size_t size;
    CHECK(pthread_getattr_np(pthread_self(), &attributes) == 0);
    CHECK(pthread_attr_getstacksize(&attributes, &size) == 0 && size > 4 << 20);
}

static void the_break_and_realloc_keep_their_contents(void) {
    char *start = sbrk(300 * PAGE), *block = NULL;
    memset(start, 4, 300 * PAGE);
    CHECK(sbrk(-200 * (intptr_t)PAGE) != (void *)-1 && sbrk(200 * PAGE) != (void *)-1);
    CHECK(all_are(start, 100 * PAGE, 4) && all_are(start + 101 * PAGE, 199 * PAGE, 0));
    for (size_t size = 1; size < 16 << 20; size *= 3) {
        CHECK((block = realloc(block, size)) && all_are(block, size / 3, 6));
        memset(block, 6, size);
    }
}

static void plugins_come_and_go(void) {
    for (int round = 0; round < 4; round++) {
        void *plugin = dlopen("./plugin", RTLD_NOW);
        CHECK(plugin);
        char *data = dlsym(plugin, "plugin_data"), *zeros = dlsym(plugin, "plugin_zeros");
        CHECK(data[0] == 5 && all_are(data + 1, 299 * PAGE, 0) && all_are(zeros, 300 * PAGE, 0));
        memset(data, 8, 300 * PAGE);
        memset(zeros, 9, 300 * PAGE);
        pid_t child = fork();
        CHECK(all_are(data, 300 * PAGE, 8) && all_are(zeros, 300 * PAGE, 9));
        if (child == 0) {
            _exit(0);
        }
        CHECK(outcome(child) == 0 && dlclose(plugin) == 0);
        churn();
    }
}

static void a_daemon_closes_everything_and_locks_its_memory(void) {
    char *data = memset(map(300), 2, 300 * PAGE);
    CHECK(close_range(3, ~0U, 0) == 0 && open("/dev/null", O_RDONLY) == 3);
    CHECK(mlock(data, 300 * PAGE) == 0 && munlock(data, 300 * PAGE) == 0 && munlockall() == 0);
    /* An ordinary user's limit may refuse it. */
    mlockall(MCL_FUTURE);
    char *more = (char *)syscall(SYS_mmap, NULL, 300 * PAGE, RW, ANONYMOUS, -1, 0);
    CHECK(more != MAP_FAILED && all_are(memcpy(more, data, 300 * PAGE), 300 * PAGE, 2));
    mlockall(MCL_CURRENT);
    churn();
    CHECK(syscall(SYS_munmap, more, 300 * PAGE) == 0 && all_are(data, 300 * PAGE, 2));
}

static void bad_calls_fail_as_usual_and_lose_nothing(void) {
    char *data = memset(map(2), 1, 2 * PAGE);
    CHECK(mmap(data, PAGE, RW, MAP_PRIVATE | MAP_FIXED, 999, 0) == MAP_FAILED && errno == EBADF);
    CHECK(mmap(data + 1, PAGE, RW, ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED && errno == EINVAL);
    CHECK(mmap(data, PAGE, RW, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == MAP_FAILED && errno == EEXIST);
    CHECK(mmap(NULL, 0, RW, ANONYMOUS, -1, 0) == MAP_FAILED && errno == EINVAL);
    CHECK(mmap(NULL, SIZE_MAX / 2, RW, ANONYMOUS, -1, 0) == MAP_FAILED && errno == ENOMEM);
    CHECK(munmap(data + 1, PAGE) == -1 && errno == EINVAL && munmap(data, 0) == -1);
    CHECK(madvise(data, PAGE, 9999) == -1 && errno == EINVAL);
    CHECK(mremap(data, PAGE, 2 * PAGE, 0) == MAP_FAILED && errno == ENOMEM);
    CHECK(mremap(data, 2 * PAGE, 0, MREMAP_MAYMOVE) == MAP_FAILED && errno == EINVAL);
    CHECK(all_are(data, 2 * PAGE, 1));
    char *vast = mmap(NULL, 1UL << 40, PROT_NONE, ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(vast != MAP_FAILED);
    for (size_t at = 0; at < 1UL << 40; at += 1UL << 34) {
        CHECK(mprotect(vast + at, PAGE, RW) == 0);
        vast[at] = 1;
    }
    CHECK(vast[0] == 1 && munmap(vast, 1UL << 40) == 0);
}

#define CASE(name) {#name, name}
static const struct {
    const char *name;
    void (*run)(void);
} cases[] = {
    CASE(threads_start_and_end_under_pressure),
    CASE(a_thread_is_joined_however_cold_its_last_page),
    CASE(fork_works_among_busy_threads),
    CASE(advice_about_fork_is_followed),
    CASE(every_way_to_start_a_program_works),
    CASE(no_child_is_left),
    CASE(signals_arrive_on_sealed_stacks),
    CASE(protection_holds_for_sealed_pages_and_code_runs),
    CASE(system_calls_reach_sealed_buffers),
    CASE(the_main_stack_grows_and_knows_its_size),
    CASE(the_break_and_realloc_keep_their_contents),
    CASE(plugins_come_and_go),
    CASE(a_daemon_closes_everything_and_locks_its_memory),
    CASE(bad_calls_fail_as_usual_and_lose_nothing),
};

int main(int count, char **arguments) {
    self = arguments[0];
    for (size_t nth = 0; nth < sizeof cases / sizeof cases[0]; nth++) {
        if (count < 2) {
            puts(cases[nth].name);
        } else if (strcmp(arguments[1], cases[nth].name) == 0) {
            cases[nth].run();
            puts("passed");
        }
    }
    return 0;
}
