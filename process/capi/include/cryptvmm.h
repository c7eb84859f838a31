/* An encrypted heap: no more than Clear, a fixed number of its pages, is plaintext at any time.
 *
 * Its memory works like any other, in system calls too. Any thread may call these functions; a
 * signal handler may not. A child of fork() starts with no heap, and is killed if it touches its
 * parent's. exit() wipes the heap.
 */
#ifndef CRYPTVMM_H
#define CRYPTVMM_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Makes a heap of `capacity` bytes, with a Clear of `clear_pages` 4 KiB pages (at least 128).
 * Without this call, the first allocation makes one of 64 MiB and 128 pages.
 * Returns 0, or -1 with errno set: EBUSY if there is a heap already. */
int cryptvmm_init(size_t capacity, size_t clear_pages);

/* As their namesakes in libc, but all new bytes are zeros, and freed bytes are wiped. They never
 * fall back to plain memory. A pointer that is not from this heap aborts the program. */
void *cryptvmm_malloc(size_t size);
void *cryptvmm_calloc(size_t count, size_t size);
void *cryptvmm_realloc(void *pointer, size_t size);
void cryptvmm_free(void *pointer);

/* Empties Clear. Pages come back when they are next touched. Returns 0, or -1 with errno set. */
int cryptvmm_seal(void);

/* Why this thread's last failed call failed. It is valid until the next one fails. */
const char *cryptvmm_error(void);

#ifdef __cplusplus
}
#endif

#endif
