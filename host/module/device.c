/*
 * /dev/cryptvmm-key derives keys from a master that is only in the CPUs' debug
 * registers, and holds frames. An open file keeps the module loaded.
 */
#include "internal.h"

#include <linux/anon_inodes.h>
#include <linux/cred.h>
#include <linux/fs.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/string.h>
#include <linux/uaccess.h>

#include "cryptvmm_key.h"

struct fixed_input {
	char label[4];		/* with the zero that ends it */
	__be32 user;
	u8 secret[32];
	u8 salt[16];
	__be32 key_bits;
};
static_assert(sizeof(struct fixed_input) == FIXED_BYTES);

/* As registers.S reads it. */
struct second_step {
	u8 wrapped[KEY_BYTES];
	struct fixed_input fixed;
};

static int carry_out(struct file *file, struct cryptvmm_key_request *request)
{
	/* The opener counts, so that a process may drop privileges later. */
	struct fixed_input for_pad = {
		.label = "pad",
		.user = cpu_to_be32(from_kuid(&init_user_ns, file->f_cred->euid)),
		.key_bits = cpu_to_be32(8 * KEY_BYTES),
	};
	struct second_step for_key = {
		.fixed = { .label = "key", .key_bits = for_pad.key_bits },
	};
	bool wants_pad = request->flags & CRYPTVMM_KEY_PAD;
	int err = 0;

	if (request->flags & ~CRYPTVMM_KEY_PAD)
		return -EINVAL;
	if (!request->master)
		err = wants_pad ? frames_join() ?: master_name(&request->master) : -EKEYREVOKED;
	if (err)
		return err;
	memcpy(for_pad.secret, request->secret, sizeof(for_pad.secret));
	memcpy(for_key.wrapped, request->wrapped, sizeof(for_key.wrapped));
	memcpy(for_key.fixed.salt, request->salt, sizeof(for_key.fixed.salt));
	err = master_derive(request->master, (u8 *)&for_pad, wants_pad ? NULL : &for_key,
			    request->key);
	memzero_explicit(&for_pad, sizeof(for_pad));
	memzero_explicit(&for_key, sizeof(for_key));
	return err;
}

static long derive(struct file *file, struct cryptvmm_key_request __user *theirs)
{
	struct cryptvmm_key_request request;
	int err = -EFAULT;

	if (!copy_from_user(&request, theirs, sizeof(request)))
		err = carry_out(file, &request);
	if (!err && copy_to_user(theirs, &request, sizeof(request)))
		err = -EFAULT;
	memzero_explicit(&request, sizeof(request));
	return err;
}

static long hold(struct cryptvmm_hold_request __user *theirs)
{
	struct cryptvmm_hold_request request;
	int err;

	if (copy_from_user(&request, theirs, sizeof(request)))
		return -EFAULT;
	err = frames_hold(&request);
	return copy_to_user(theirs, &request, sizeof(request)) ? -EFAULT : err;
}

static long key_ioctl(struct file *file, unsigned int command, unsigned long argument)
{
	switch (command) {
	case CRYPTVMM_KEY_DERIVE:
		return derive(file, (void __user *)argument);
	case CRYPTVMM_KEY_HOLD:
		return hold((void __user *)argument);
	}
	return -ENOTTY;
}

static const struct file_operations key_operations = {
	.owner = THIS_MODULE,
	.unlocked_ioctl = key_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
};

/* A file like the one that opening the device gives. */
struct file *device_open_file(void)
{
	return anon_inode_getfile("cryptvmm-key", &key_operations, NULL, O_RDONLY);
}

static struct miscdevice key_device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "cryptvmm-key",
	.fops = &key_operations,
};

static int __init cryptvmm_key_init(void)
{
	int err = guards_init();

	if (err)
		return err;
	err = master_init();
	if (err)
		goto no_master;
	err = frames_init();
	if (err)
		goto no_frames;
	err = pathless_init();
	if (err)
		goto no_family;
	err = misc_register(&key_device);
	if (err)
		goto no_device;
#ifdef KNOWN_MASTER
	WARN(1, pr_fmt("this is a test build, whose master is no secret\n"));
#endif
	return 0;

no_device:
	pathless_exit();
no_family:
	frames_exit();
no_frames:
	master_exit();
no_master:
	guards_exit();
	return err;
}

static void __exit cryptvmm_key_exit(void)
{
	misc_deregister(&key_device);
	pathless_exit();
	frames_exit();
	master_exit();
	guards_exit();
}

module_init(cryptvmm_key_init);
module_exit(cryptvmm_key_exit);

MODULE_DESCRIPTION("Derives keys from a master in the CPUs' debug registers");
MODULE_LICENSE("Dual MIT/GPL");
