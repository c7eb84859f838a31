/*
 * The interface of /dev/cryptvmm-key.
 *
 * A key is SP 800-108's KDF in counter mode, with AES-256-CMAC under the
 * master and a 32-bit counter. The label is "key". The context is the
 * effective user who opened the device (32 bits, big-endian), the secret and
 * the salt.
 */
#ifndef CRYPTVMM_KEY_H
#define CRYPTVMM_KEY_H

#include <linux/ioctl.h>
#include <linux/types.h>

struct cryptvmm_key_request {
	__u8 secret[32];	/* in */
	__u8 salt[16];		/* in */
	__u8 key[32];		/* out */
};

/* Fails with EKEYREVOKED, for good, once this file's master has been lost. */
#define CRYPTVMM_KEY_DERIVE _IOWR(0xC7, 1, struct cryptvmm_key_request)

struct cryptvmm_hold_request {
	__u64 address;		/* in: of a page; out: of the first that is not held */
	__u64 pages;		/* in: how many, perhaps none; out: how many are not held */
	__u64 flags;		/* in */
	__u64 room;		/* out: the most pages that this process may have held */
};

/*
 * The pages are written to, so that they have frames. If they are a memfd's,
 * they are zeroed when this address space ends, whoever else has that file.
 * Without this flag nothing is faulted in, and the pages need not be writable.
 */
#define CRYPTVMM_HOLD_OWN	1
/* The calling thread's saved vector registers are zeroed once it has ended. */
#define CRYPTVMM_HOLD_THREAD	2

/*
 * Holds the frames that these pages have now, wherever they go afterwards. The
 * kernel then moves none of them, and frees none before it has been zeroed:
 * when the address space ends, or a second or so after its last use.
 *
 * Fails with EINVAL for a file's pages, and with EDQUOT past the user's limit.
 * That is the memlock limit or, if it is more, the module's allowance_percent
 * of RAM. CAP_IPC_LOCK lifts it.
 */
#define CRYPTVMM_KEY_HOLD _IOWR(0xC7, 2, struct cryptvmm_hold_request)

/*
 * The device can also be opened with no path, through this family of generic
 * netlink. The request's attribute is a descriptor of /dev/kvm that is open for
 * reading and writing, and the reply's is a new descriptor of the device.
 */
#define CRYPTVMM_KEY_FAMILY	"cryptvmm_key"
#define CRYPTVMM_KEY_OPEN	1	/* the command */
#define CRYPTVMM_KEY_DESCRIPTOR	1	/* the attribute, a __u32 */

#endif
