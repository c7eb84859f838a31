/*
 * The interface of /dev/cryptvmm-key.
 *
 * Each memory has a key of its own, which rests in RAM only wrapped: XORed
 * with a pad that comes from the master. Sections' keys come from the memory's
 * key, so they outlive the master if that key is unwrapped in time.
 *
 * KDF(key, label, context) is SP 800-108's in counter mode, with AES-256-CMAC
 * and a 32-bit counter. The context has 52 bytes.
 *
 *   pad           = KDF(master, "pad", user | secret | 16 zeros)
 *   section's key = KDF(wrapped XOR pad, "key", 36 zeros | salt)
 *
 * The user is the effective one who opened the device (32 bits, big-endian).
 */
#ifndef CRYPTVMM_KEY_H
#define CRYPTVMM_KEY_H

#include <linux/ioctl.h>
#include <linux/types.h>

struct cryptvmm_key_request {
	__u8 secret[32];	/* in: random, and new for each key that is wrapped */
	__u8 wrapped[32];	/* in */
	__u8 salt[16];		/* in */
	__u64 master;		/* in: its name, or 0 with CRYPTVMM_KEY_PAD; out: its name */
	__u64 flags;		/* in */
	__u8 key[32];		/* out */
};

/*
 * Gives the pad, and not a section's key. With no master named it uses the
 * present one, and makes the caller's address space a user of the module.
 */
#define CRYPTVMM_KEY_PAD	1

/* Fails with EKEYREVOKED if that master is gone. */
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
 * Alone, and with no pages: this address space has no secret left and needs no
 * master. Its frames are let go as they are, and it is no longer a user. Fails
 * with EBUSY while another of its threads is in a request to hold.
 */
#define CRYPTVMM_HOLD_NOTHING	4

/*
 * Holds the frames that these pages have now, wherever they go afterwards. The
 * kernel then moves none of them, and frees none before it has been zeroed:
 * when the address space ends, or a second or so after its last use.
 *
 * That makes the address space a user of the module. While there is one, the
 * machine does not sleep. /proc/cryptvmm-key lists the process of each.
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
