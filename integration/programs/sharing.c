/* Takes shared memory in every way that there is. With a limit of CLEAR pages, each case gets that
 * much and no more. With NO_LIMIT in the environment, it gets all that it asks for.
 * Usage: sharing [NAME]
 */
#include "check.h"

#include "cases.h"
#include <fcntl.h>
#include <sys/sendfile.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#define CLEAR 128
#define SHARED (MAP_SHARED | MAP_ANONYMOUS)
/* `has_failed` is true exactly if there is a limit. */
#define BEYOND(has_failed) CHECK((has_failed) == !getenv("NO_LIMIT"))

static char *share(size_t pages) { return mmap(NULL, pages * PAGE, RW, SHARED, -1, 0); }

static int memfd(size_t pages) {
    int file = memfd_create("sharing", 0);
    CHECK(file >= 0 && ftruncate(file, (off_t)(pages * PAGE)) == 0);
    return file;
}

static off_t size_of(int file) { return lseek(file, 0, SEEK_END); }

static void anonymous_mappings_add_up_and_come_back(void) {
    for (int round = 0; round < 3; round++) {
        char *first = share(CLEAR - 28), *second = share(28);
        CHECK(first != MAP_FAILED && second != MAP_FAILED);
        BEYOND(share(1) == MAP_FAILED && errno == ENOMEM);
        CHECK(munmap(first, (CLEAR - 28) * PAGE) == 0 && munmap(second, 28 * PAGE) == 0);
    }
}

static void a_refusal_replaces_nothing(void) {
    char *own = memset(map(2 * CLEAR), 5, 2 * CLEAR * PAGE);
    int is_refused = mmap(own, 2 * CLEAR * PAGE, RW, SHARED | MAP_FIXED, -1, 0) == MAP_FAILED;
    BEYOND(is_refused);
    CHECK(all_are(own, 2 * CLEAR * PAGE, is_refused ? 5 : 0));
    CHECK(mmap(own, PAGE, RW, SHARED | MAP_FIXED | MAP_POPULATE, -1, 0) == own && *own == 0);
}

static void dev_zero_is_anonymous(void) {
    int zeros = open("/dev/zero", O_RDWR);
    CHECK(mmap(NULL, 4 * CLEAR * PAGE, RW, MAP_PRIVATE, zeros, 0) != MAP_FAILED);
    BEYOND(mmap(NULL, 2 * CLEAR * PAGE, RW, MAP_SHARED, zeros, 0) == MAP_FAILED);
}

static void huge_pages_count_whole_even_if_private(void) {
    /* With no reserve, this works on a host that has none to give. */
    BEYOND(mmap(NULL, PAGE, RW, ANONYMOUS | MAP_HUGETLB | MAP_NORESERVE, -1, 0) == MAP_FAILED);
    int file = memfd_create("huge", MFD_HUGETLB);
    CHECK(file >= 0);
    BEYOND(mmap(NULL, 512 * PAGE, RW, MAP_SHARED | MAP_NORESERVE, file, 0) == MAP_FAILED);
    CHECK(share(CLEAR) != MAP_FAILED);
}

static void mremap_gains_nothing(void) {
    char *start = mremap(share(CLEAR), CLEAR * PAGE, PAGE, 0);
    /* The pages that were cut off are still there. */
    BEYOND(share(1) == MAP_FAILED);
    start = mremap(start, PAGE, CLEAR * PAGE, MREMAP_MAYMOVE);
    CHECK(start != MAP_FAILED);
    BEYOND(mremap(start, CLEAR * PAGE, 2 * CLEAR * PAGE, MREMAP_MAYMOVE) == MAP_FAILED);
}

static void a_memfd_counts_once_at_its_size_while_it_is_open_or_mapped(void) {
    int file = memfd(CLEAR);
    char *wide = mmap(NULL, 8 * CLEAR * PAGE, RW, MAP_SHARED, dup(file), 0);
    CHECK(wide != MAP_FAILED && mmap(NULL, PAGE, RW, MAP_SHARED, file, 0) != MAP_FAILED);
    CHECK(munmap(wide, 8 * CLEAR * PAGE) == 0 && close_range(3, ~0U, 0) == 0);
    BEYOND(share(1) == MAP_FAILED);
}

static void no_call_lengthens_a_memfd(void) {
    int file = dup(memfd(CLEAR)), source = open("/proc/self/exe", O_RDONLY), ends[2];
    struct iovec part = {"x", 1};
    CHECK(pipe(ends) == 0 && write(ends[1], "x", 1) == 1 && write(file, "within", 6) == 6);
    BEYOND(ftruncate(file, size_of(file) + 1) < 0 && errno == ENOSPC);
    BEYOND(syscall(SYS_ftruncate, file, size_of(file) + 1) < 0);
    BEYOND(fallocate(file, FALLOC_FL_KEEP_SIZE, size_of(file), 1) < 0);
    BEYOND(posix_fallocate(file, size_of(file), 1) == ENOSPC);
    BEYOND(pwrite(file, "x", 1, size_of(file)) < 0);
    BEYOND(pwritev(file, &part, 1, size_of(file)) < 0);
    BEYOND(pwritev2(file, &part, 1, size_of(file), 0) < 0);
    BEYOND(write(file, "x", 1) < 0);
    BEYOND(writev(file, &part, 1) < 0);
    BEYOND(sendfile(file, source, NULL, 1 << 30) < 0);
    BEYOND(splice(ends[0], NULL, file, NULL, 1, 0) < 0);
    BEYOND(size_of(file) == CLEAR * PAGE);
    CHECK(ftruncate(file, 0) == 0 && share(CLEAR) != MAP_FAILED);
}

static void small_writes_fill_a_memfd_exactly(void) {
    int file = memfd(0), source = memfd(1), count = 1;
    CHECK(copy_file_range(source, NULL, file, NULL, 1 << 30, 0) == PAGE && close(source) == 0);
    char *page = map(1);
    while (count < 2 * CLEAR && write(file, page, PAGE) == PAGE) {
        count++;
    }
    BEYOND(count == CLEAR);
}

static void a_segment_counts_until_it_is_removed(void) {
    int segment = shmget(IPC_PRIVATE, CLEAR * PAGE, 0600);
    CHECK(shmdt(shmat(segment, NULL, 0)) == 0);
    int second = shmget(IPC_PRIVATE, PAGE, 0600);
    CHECK(shmctl(segment, IPC_RMID, NULL) == 0 && (second < 0 || shmctl(second, IPC_RMID, NULL) == 0));
    BEYOND(second < 0);
    CHECK(share(CLEAR) != MAP_FAILED);
}

/* Raw calls stand in for another program. */
static void what_comes_from_elsewhere_cannot_be_mapped(void) {
    int file = memfd(0), segment = (int)raw_call(SYS_shmget, IPC_PRIVATE, 2 * CLEAR * PAGE, 0600, 0, 0, 0);
    int is_refused = shmat(segment, NULL, 0) == MAP_FAILED;
    CHECK(shmctl(segment, IPC_RMID, NULL) == 0);
    BEYOND(is_refused);
    CHECK(raw_call(SYS_ftruncate, file, 2 * CLEAR * PAGE, 0, 0, 0, 0) == 0);
    for (int attempt = 0; attempt < 2; attempt++) {
        BEYOND(mmap(NULL, PAGE, PROT_READ, MAP_SHARED, file, 0) == MAP_FAILED);
    }
}

static void a_program_does_not_start_with_too_much(void) {
    CHECK(raw_call(SYS_ftruncate, memfd(0), 2 * CLEAR * PAGE, 0, 0, 0, 0) == 0);
    BEYOND(system("true") != 0);
    CHECK(close_range(3, ~0U, 0) == 0 && memfd(CLEAR) >= 0 && system("true") == 0);
}

static void processes_share_one_limit(void) {
    int ends[2];
    CHECK(share(28) != MAP_FAILED && socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    pid_t child = fork();
    if (child == 0) {
        CHECK(share(50) != MAP_FAILED && memfd(50) >= 0 && write(ends[1], "x", 1) == 1);
        _exit(read(ends[1], &(char){0}, 1) != 1);
    }
    CHECK(read(ends[0], &(char){0}, 1) == 1);
    BEYOND(share(1) == MAP_FAILED);
    CHECK(write(ends[0], "x", 1) == 1 && outcome(child) == 0 && share(100) != MAP_FAILED);
}

static void of_processes_that_ask_at_once_one_at_most_gets_it(void) {
    int results[2], end[2], granted = 0;
    CHECK(pipe(results) == 0 && pipe(end) == 0);
    for (int nth = 0; nth < 8; nth++) {
        if (fork() == 0) {
            char has_it = nth % 2 ? share(100) != MAP_FAILED : ftruncate(memfd(0), 100 * PAGE) == 0;
            CHECK(close(end[1]) == 0 && write(results[1], &has_it, 1) == 1);
            _exit((int)read(end[0], &has_it, 1));
        }
    }
    for (char nth = 0, has_it; nth < 8; nth++, granted += has_it) {
        CHECK(read(results[0], &has_it, 1) == 1);
    }
    BEYOND(granted <= 1);
}

/* Only root can. For others, /proc stays in reach. */
static void the_limit_holds_after_chroot(void) {
    CHECK(share(28) != MAP_FAILED && (geteuid() != 0 || chroot(".") == 0));
    for (int round = 0; round < 3; round++) {
        int file = memfd(50);
        char *start = share(50);
        BEYOND(share(1) == MAP_FAILED);
        CHECK(close(file) == 0 && munmap(start, 50 * PAGE) == 0);
    }
}

static void files_do_not_count(void) {
    int file = open("/dev/shm", O_TMPFILE | O_RDWR, 0600);
    CHECK(share(CLEAR) != MAP_FAILED && ftruncate(file, 8 * CLEAR * PAGE) == 0);
    CHECK(mmap(NULL, 8 * CLEAR * PAGE, RW, MAP_SHARED, file, 0) != MAP_FAILED);
    BEYOND(share(1) == MAP_FAILED);
}

RUN_CASES(CASE(anonymous_mappings_add_up_and_come_back), CASE(a_refusal_replaces_nothing),
          CASE(dev_zero_is_anonymous), CASE(huge_pages_count_whole_even_if_private), CASE(mremap_gains_nothing),
          CASE(a_memfd_counts_once_at_its_size_while_it_is_open_or_mapped), CASE(no_call_lengthens_a_memfd),
          CASE(small_writes_fill_a_memfd_exactly), CASE(a_segment_counts_until_it_is_removed),
          CASE(what_comes_from_elsewhere_cannot_be_mapped), CASE(a_program_does_not_start_with_too_much),
          CASE(processes_share_one_limit), CASE(of_processes_that_ask_at_once_one_at_most_gets_it),
          CASE(the_limit_holds_after_chroot), CASE(files_do_not_count))
