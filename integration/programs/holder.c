/* Tries the key module's holding of frames. It prints "passed", or with a LETTER never ends.
 * Usage: holder [held|unheld LETTER]
 */
#include "check.h"

#include "../../host/module/cryptvmm_key.h"
#include <fcntl.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/resource.h>

static int device;
static struct cryptvmm_hold_request request;

static int hold(void *start, size_t pages, int flags) {
    struct cryptvmm_hold_request own = {(size_t)start, pages, flags, 0};
    int error = ioctl(device, CRYPTVMM_KEY_HOLD, &own) ? errno : 0;
    request = own;
    return error;
}

static void in_a_child(void (*work)(void)) {
    int status;
    if (fork() == 0) {
        work();
        _exit(0);
    }
    CHECK(wait(&status) > 0 && status == 0);
}

static int ends[2];

/* It ends while its child still shares the frame. */
static void hold_and_fork(void) {
    char *page = map(1), byte;
    int alive[2];
    CHECK(hold(page, 1, CRYPTVMM_HOLD_OWN) == 0 && pipe(alive) == 0);
    *page = 'k';
    if (fork() == 0) {
        close(alive[1]);
        CHECK(read(alive[0], &byte, 1) == 0 && write(ends[1], page, 1) == 1);
    }
}

static char *shared;

static void hold_shared(void) {
    CHECK(*(volatile char *)shared == 'k' && hold(shared, 1, 0) == 0);
}

static void hold_shared_as_its_own(void) {
    CHECK(hold(shared + PAGE, 1, CRYPTVMM_HOLD_OWN) == 0);
}

static void reach_the_limit(void) {
    struct rlimit limit = {64 * PAGE, 64 * PAGE};
    CHECK(setrlimit(RLIMIT_MEMLOCK, &limit) == 0 && setuid(1234) == 0);
    char *pages = map(65);
    CHECK(hold(pages, 64, CRYPTVMM_HOLD_OWN) == 0 && request.room == 64);
    CHECK(hold(pages, 64, CRYPTVMM_HOLD_OWN) == 0);
    CHECK(hold(pages + 64 * PAGE, 1, CRYPTVMM_HOLD_OWN) == EDQUOT);
    /* Frames that it has given up make room. */
    CHECK(munmap(pages, 64 * PAGE) == 0 && hold(pages + 64 * PAGE, 1, CRYPTVMM_HOLD_OWN) == 0);
}

static char letter;

/* Sleeps with 16 bytes in a register that are nowhere else: the letter, plus squares modulo 101. */
static void *sleep_on_a_secret(void *is_held) {
    static const char steps[16] = {0, 1, 4, 9, 16, 25, 36, 49, 64, 81, 100, 20, 43, 68, 95, 23};
    CHECK(!is_held || hold(NULL, 0, CRYPTVMM_HOLD_THREAD) == 0);
    __asm__ volatile("movd %0, %%xmm9; pxor %%xmm8, %%xmm8; pshufb %%xmm8, %%xmm9;"
                     "movdqu %1, %%xmm8; paddb %%xmm8, %%xmm9;"
                     "mov $1, %%eax; mov $1, %%edi; mov $1, %%edx; syscall;"
                     "1: mov $34, %%eax; syscall; jmp 1b" ::"b"((int)letter),
                     "m"(steps), "S"(".")
                     : "rax", "rcx", "rdx", "rdi", "r11", "xmm8", "xmm9");
    return NULL;
}

int main(int count, char **arguments) {
    CHECK((device = open("/dev/cryptvmm-key", O_RDONLY)) >= 0);
    if (count == 3) {
        letter = arguments[2][0];
        for (int nth = 0; nth < 32; nth++) {
            pthread_t thread;
            void *is_held = strcmp(arguments[1], "held") ? NULL : &letter;
            CHECK(pthread_create(&thread, NULL, sleep_on_a_secret, is_held) == 0);
        }
        pause();
    }

    char byte, *file = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, open("/bin/sh", O_RDONLY), 0);
    CHECK(file[1] == 'E' && hold(file, 1, 0) == EINVAL);
    CHECK(hold(file, 1, CRYPTVMM_HOLD_OWN) == EFAULT);
    CHECK(hold(NULL, 1, CRYPTVMM_HOLD_OWN) == EFAULT && hold(map(1), 1, 0) == EFAULT);
    CHECK(hold(file + 1, 1, 0) == EINVAL && hold(NULL, 0, 8) == EINVAL);
    CHECK(hold(map(1), 1, CRYPTVMM_HOLD_NOTHING) == EINVAL);

    CHECK(pipe(ends) == 0);
    in_a_child(hold_and_fork);
    CHECK(read(ends[0], &byte, 1) == 1 && byte == 'k');

    shared = mmap(NULL, 2 * PAGE, RW, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    shared[0] = shared[PAGE] = 'k';
    in_a_child(hold_shared);
    in_a_child(hold_shared_as_its_own);
    CHECK(shared[0] == 'k' && shared[PAGE] == 0);

    in_a_child(reach_the_limit);
    puts("passed");
    return 0;
}
