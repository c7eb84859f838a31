/* Forks, prints the address of some code for a debugger to run on any thread, and waits for the end of
 * its stdin. That code makes a secret in the upper half of a register, of r12 and r13 exclusive-ored
 * with r14 and r15, and stops as if it were interrupted in the cipher. Then it zeroes the registers,
 * and stops again.
 */
#include "check.h"

extern const char interrupted[];
__asm__(".text\n"
        "interrupted:\n"
        "vmovq %r12, %xmm8\n"
        "vpinsrq $1, %r13, %xmm8, %xmm8\n"
        "vinserti128 $1, %xmm8, %ymm8, %ymm8\n"
        "vmovq %r14, %xmm9\n"
        "vpinsrq $1, %r15, %xmm9, %xmm9\n"
        "vinserti128 $1, %xmm9, %ymm9, %ymm9\n"
        "vpxor %ymm8, %ymm9, %ymm9\n"
        "int3\n"
        "vzeroall\n"
        "int3\n");

int main(void) {
    churn();
    if (fork() == 0) {
        churn();
        printf("%lu\nready\n", (unsigned long)interrupted);
        fflush(stdout);
    }
    CHECK(read(STDIN_FILENO, &(char){0}, 1) == 0);
    wait(NULL);
    return 0;
}
