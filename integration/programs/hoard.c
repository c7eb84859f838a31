/* Holds plaintext, says "ready", and waits until its stdin is closed.
 * Usage: hoard kinds         500 pages of each kind that cannot be sealed
 *        hoard workers N     N more processes, each with 100 pages of its own
 *        hoard pinned        50 pages that are pinned, and then unmapped. A byte from stdin ends the pin
 */
#include "check.h"
#include <fcntl.h>
#include <linux/io_uring.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#define BYTES (500 * PAGE)

static void fill(void *start) {
    CHECK(start != MAP_FAILED);
    memset(start, 1, BYTES);
    __asm__ volatile("" ::"r"(start) : "memory");
}

static void ready(void) { CHECK(write(STDOUT_FILENO, "ready\n", 6) == 6); }

static int wait_for_a_byte(void) { return read(STDIN_FILENO, &(char){0}, 1) == 1; }

static void kinds(void) {
    int segment = shmget(IPC_PRIVATE, BYTES, 0600), file = open("file", O_RDWR | O_CREAT, 0600);
    char *system_v = shmat(segment, NULL, 0), *shared = mmap(NULL, BYTES, RW, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(shmctl(segment, IPC_RMID, NULL) == 0 && ftruncate(file, BYTES) == 0);
    /* These stay in RAM, although no process that is left has touched them. */
    pid_t child = fork();
    if (child == 0) {
        fill(system_v);
        fill(shared);
        _exit(0);
    }
    CHECK(outcome(child) == 0 && write(memfd_create("hoard", 0), map(500), BYTES) == BYTES);
    fill(mmap(NULL, BYTES, RW, MAP_PRIVATE, file, 0));
    fill((void *)raw_call(SYS_mmap, 0, BYTES, RW, ANONYMOUS, -1, 0));
}

static void workers(int count) {
    int started[2];
    CHECK(pipe(started) == 0);
    while (count-- > 0) {
        if (fork() == 0) {
            char *own = memset(map(100), 2, 100 * PAGE);
            CHECK(write(started[1], own, 1) == 1);
            wait_for_a_byte();
            _exit(0);
        }
        CHECK(read(started[0], &(char){0}, 1) == 1);
    }
}

static void pinned(void) {
    struct iovec buffer = {map(50), 50 * PAGE};
    char *start = buffer.iov_base;
    long ring = syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){0});
    for (size_t at = 0; at < buffer.iov_len; at++) {
        ((volatile char *)start)[at] = (char)('p' + at % 16 * 7);
    }
    CHECK(syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS, &buffer, 1) == 0);
    /* Each way to give a page up, after a call that fails. */
    CHECK(mmap(start, 1UL << 47, RW, ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED && start[49 * PAGE] == 'p');
    CHECK(mremap(start, 10 * PAGE, 20 * PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, start + 5 * PAGE) == MAP_FAILED);
    CHECK(start[20 * PAGE] == 'p' && madvise(start, 10 * PAGE, MADV_DONTNEED) == 0 && *start == 0);
    CHECK(mmap(start + 10 * PAGE, 10 * PAGE, RW, ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED);
    char *moved = mremap(start + 20 * PAGE, 10 * PAGE, 10 * PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, start + 30 * PAGE);
    CHECK(moved != MAP_FAILED && *moved == 'p' && munmap(start, 50 * PAGE) == 0);
    ready();
    CHECK(wait_for_a_byte() && syscall(SYS_io_uring_register, ring, IORING_UNREGISTER_BUFFERS, NULL, 0) == 0);
}

int main(int count, char **arguments) {
    if (count == 3) {
        workers(atoi(arguments[2]));
    } else if (strcmp(arguments[1], "kinds") == 0) {
        kinds();
    } else {
        pinned();
    }
    ready();
    wait_for_a_byte();
    while (wait(NULL) > 0) {
    }
    return 0;
}
