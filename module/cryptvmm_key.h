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

/*
 * The device can also be opened with no path, through this family of generic
 * netlink. The request's attribute is a descriptor of /dev/kvm that is open for
 * reading and writing, and the reply's is a new descriptor of the device.
 */
#define CRYPTVMM_KEY_FAMILY	"cryptvmm_key"
#define CRYPTVMM_KEY_OPEN	1	/* the command */
#define CRYPTVMM_KEY_DESCRIPTOR	1	/* the attribute, a __u32 */

#endif
