/* Reads a secret from stdin straight into encrypted memory, and seals it until it is needed.
 *
 *     cc secret.c $(pkg-config --cflags --libs cryptvmm)
 */
#include <cryptvmm.h>
#include <ctype.h>
#include <stdio.h>
#include <unistd.h>

int main(void) {
    unsigned char *secret = cryptvmm_malloc(4096);
    if (!secret) {
        fprintf(stderr, "error: %s\n", cryptvmm_error());
        return 1;
    }
    /* stdio would keep a copy in its buffer. */
    ssize_t length = read(STDIN_FILENO, secret, 4096);
    if (length < 0 || cryptvmm_seal() != 0) {
        perror("error");
        return 1;
    }

    int digits = 0;
    for (ssize_t at = 0; at < length; at++) {
        digits += isdigit(secret[at]) != 0;
    }
    printf("%zd bytes, %d digits\n", length, digits);
    cryptvmm_free(secret);
    return 0;
}
