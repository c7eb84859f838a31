/*
 * Opens the device for a process that has no path to it, such as one in
 * Firecracker's jail. It asks over generic netlink, which every network
 * namespace has, and shows an open /dev/kvm as its right to ask.
 */
#include "internal.h"

#include <linux/file.h>
#include <linux/fs.h>
#include <linux/major.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <net/genetlink.h>

#include "cryptvmm_key.h"

static struct genl_family family;

static bool is_an_open_kvm(unsigned int fd)
{
	struct file *file = fget(fd);
	bool is_kvm;

	if (!file)
		return false;
	is_kvm = S_ISCHR(file_inode(file)->i_mode) &&
		 file_inode(file)->i_rdev == MKDEV(MISC_MAJOR, KVM_MINOR) &&
		 (file->f_mode & FMODE_READ) && (file->f_mode & FMODE_WRITE);
	fput(file);
	return is_kvm;
}

static int reply_with(struct genl_info *info, int fd)
{
	struct sk_buff *reply = genlmsg_new(nla_total_size(sizeof(u32)), GFP_KERNEL);
	void *header;

	if (!reply)
		return -ENOMEM;
	header = genlmsg_put_reply(reply, info, &family, 0, CRYPTVMM_KEY_OPEN);
	if (!header || nla_put_u32(reply, CRYPTVMM_KEY_DESCRIPTOR, fd)) {
		nlmsg_free(reply);
		return -EMSGSIZE;
	}
	genlmsg_end(reply, header);
	return genlmsg_reply(reply, info);
}

/* It runs in the sender's system call, so the descriptors are the sender's. */
static int open_for_sender(struct sk_buff *request, struct genl_info *info)
{
	struct nlattr *kvm = info->attrs[CRYPTVMM_KEY_DESCRIPTOR];
	struct file *file;
	int fd, err;

	if (!kvm || !is_an_open_kvm(nla_get_u32(kvm)))
		return -EACCES;
	file = device_open_file();
	if (IS_ERR(file))
		return PTR_ERR(file);
	fd = get_unused_fd_flags(O_CLOEXEC);
	err = fd < 0 ? fd : reply_with(info, fd);
	if (!err) {
		fd_install(fd, file);
		return 0;
	}
	if (fd >= 0)
		put_unused_fd(fd);
	fput(file);
	return err;
}

static const struct nla_policy policy[] = {
	[CRYPTVMM_KEY_DESCRIPTOR] = { .type = NLA_U32 },
};

static const struct genl_small_ops operations[] = {
	{ .cmd = CRYPTVMM_KEY_OPEN, .doit = open_for_sender },
};

static struct genl_family family = {
	.name = CRYPTVMM_KEY_FAMILY,
	.version = 1,
	.maxattr = CRYPTVMM_KEY_DESCRIPTOR,
	.policy = policy,
	.netnsok = true,
	.parallel_ops = true,
	.module = THIS_MODULE,
	.small_ops = operations,
	.n_small_ops = ARRAY_SIZE(operations),
};

int __init pathless_init(void)
{
	return genl_register_family(&family);
}

void pathless_exit(void)
{
	genl_unregister_family(&family);
}
