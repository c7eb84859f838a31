/* Has io_uring pin some pages for good, touches many others, and checks the pinned ones.
 * Usage: pin PAGES
 */
#include "check.h"
#include <linux/io_uring.h>
#include <sys/syscall.h>
#include <sys/uio.h>

int main(int count, char **arguments) {
    CHECK(count == 2);
    size_t pages = strtoul(arguments[1], NULL, 10);
    struct iovec buffer = {memset(map(pages), 1, pages * PAGE), pages * PAGE};
    long ring = syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){0});
    CHECK(ring >= 0);
    CHECK(syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS, &buffer, 1) == 0);
    churn();
    CHECK(all_are(buffer.iov_base, buffer.iov_len, 1));
    puts("passed");
    return 0;
}
