/*
 * Keeps the frames that a process names from being copied, or freed unwiped.
 *
 * A plain reference to a frame stops migration, and unlike a pin lets
 * UFFDIO_MOVE pass the frame around. The reference is dropped only after the
 * frame has been zeroed, which is done at one of two times:
 *
 * - When the address space ends, however that comes about, for the frames that
 *   were its alone. No thread can then read the zeros.
 * - When nobody else has the frame any more. The sweeper looks for those, so a
 *   process need never give one back, and nothing that another process still
 *   uses, as after a fork, is ever written to.
 *
 * It all belongs to the address space and not to a descriptor, which a program
 * may close or pass on. An address space that is locked has nothing to protect,
 * and gives all up, so that the machine can sleep and the module be replaced.
 */
#include "internal.h"

#include <linux/capability.h>
#include <linux/cred.h>
#include <linux/hashtable.h>
#include <linux/highmem.h>
#include <linux/mm.h>
#include <linux/mmu_notifier.h>
#include <linux/module.h>
#include <linux/pagemap.h>
#include <linux/proc_fs.h>
#include <linux/sched/signal.h>
#include <linux/seq_file.h>
#include <linux/slab.h>
#include <linux/user_namespace.h>
#include <linux/workqueue.h>
#include <linux/xarray.h>
#include <asm/cacheflush.h>

#include "cryptvmm_key.h"

#define USERS_FILE	"cryptvmm-key"
#define BATCH		32
/* The sweeper comes at once when the frames have doubled, and this many more are held. */
#define SLACK		256
/* Otherwise it looks at no more than this many in a second. */
#define SWEEP_RATE	32768

static unsigned int allowance_percent = 25;
module_param(allowance_percent, uint, 0644);
MODULE_PARM_DESC(allowance_percent,
		 "The share of RAM that a user may have held, if the memlock limit is lower");

/* What one user has held, in all processes. */
struct account {
	struct list_head link;
	kuid_t user;
	unsigned long holders;
	atomic_long_t pages;
};

struct frame {
	struct list_head link;
	struct folio *folio;
	/* The holder could write to it, and has said that nobody else needs it. */
	bool is_its_own;
};

/* One address space, and then whatever outlives it. */
struct holder {
	struct mmu_notifier notifier;
	struct hlist_node link;
	struct mm_struct *mm;
	struct account *account;
	unsigned long limit;
	struct delayed_work sweeper;
	struct pid *process;
	/* The threads that are in a request. It is guarded as the table of holders is. */
	unsigned long callers;

	/* Guards all that follows. */
	struct mutex lock;
	struct list_head frames;
	struct list_head threads;
	unsigned long pages;
	unsigned long pages_after_sweep;
	unsigned long delay;
	bool has_ended;
};

/* Guards the two lists. */
static DEFINE_MUTEX(lock);
static LIST_HEAD(accounts);
static DEFINE_HASHTABLE(holders, 8);
/* By frame number. With two references of ours, a frame would never look unused. */
static DEFINE_XARRAY_FLAGS(held, XA_FLAGS_ACCOUNT);
static struct workqueue_struct *queue;

static void drop(struct holder *holder, struct frame *frame)
{
	long pages = folio_nr_pages(frame->folio);

	xa_erase(&held, folio_pfn(frame->folio));
	folio_put(frame->folio);
	holder->pages -= pages;
	atomic_long_sub(pages, &holder->account->pages);
	list_del(&frame->link);
	kfree(frame);
}

static void wipe_and_drop(struct holder *holder, struct frame *frame)
{
	long nth;

	for (nth = 0; nth < folio_nr_pages(frame->folio); nth++) {
		void *bytes = kmap_local_folio(frame->folio, nth * PAGE_SIZE);

		clear_page(bytes);
		clflush_cache_range(bytes, PAGE_SIZE);
		kunmap_local(bytes);
	}
	drop(holder, frame);
}

static bool is_unused(const struct frame *frame)
{
	return folio_ref_count(frame->folio) == 1;
}

/* For an address space that has ended. A large folio may have parts that were never named. */
static bool was_its_alone(const struct frame *frame)
{
	struct folio *folio = frame->folio;

	if (folio_test_large(folio) || folio_maybe_dma_pinned(folio))
		return false;
	if (folio_test_anon(folio))
		return PageAnonExclusive(&folio->page);
	return frame->is_its_own;
}

static void sweep(struct holder *holder, bool (*is_due)(const struct frame *))
{
	struct frame *frame, *next;

	list_for_each_entry_safe(frame, next, &holder->frames, link) {
		if (is_due(frame))
			wipe_and_drop(holder, frame);
		cond_resched();
	}
	holder->pages_after_sweep = holder->pages;
}

/* An unload waits for what is left of this, in frames_exit(). */
static void close_holder(struct holder *holder)
{
	struct account *account = holder->account;

	mutex_lock(&lock);
	if (!--account->holders) {
		list_del(&account->link);
		kfree(account);
	}
	mutex_unlock(&lock);
	put_pid(holder->process);
	mmu_notifier_put(&holder->notifier);
	module_put(THIS_MODULE);
}

static void sweep_in_background(struct work_struct *work)
{
	struct holder *holder = container_of(to_delayed_work(work), struct holder, sweeper);
	bool is_done;

	mutex_lock(&holder->lock);
	sweep(holder, is_unused);
	threads_wipe_ended(&holder->threads, holder->mm);
	is_done = holder->has_ended && list_empty(&holder->frames) && list_empty(&holder->threads);
	holder->delay = min_t(unsigned long, holder->delay + 1,
			      HZ * (1 + holder->pages / SWEEP_RATE));
	if (!is_done)
		queue_delayed_work(queue, &holder->sweeper, holder->delay);
	else
		cancel_delayed_work(&holder->sweeper);
	mutex_unlock(&holder->lock);
	if (is_done)
		close_holder(holder);
}

/* No thread is left in it, and its asynchronous I/O has ended. */
static void address_space_ends(struct mmu_notifier *notifier, struct mm_struct *mm)
{
	struct holder *holder = container_of(notifier, struct holder, notifier);

	mutex_lock(&lock);
	hash_del(&holder->link);
	mutex_unlock(&lock);

	mutex_lock(&holder->lock);
	sweep(holder, was_its_alone);
	holder->has_ended = true;
	/* The rest is about to become unused. */
	holder->delay = 0;
	mod_delayed_work(queue, &holder->sweeper, 1);
	master_put();
	mutex_unlock(&holder->lock);
}

static struct mmu_notifier *new_holder(struct mm_struct *mm)
{
	struct holder *holder = kzalloc(sizeof(*holder), GFP_KERNEL_ACCOUNT);

	return holder ? &holder->notifier : ERR_PTR(-ENOMEM);
}

/* It runs as an RCU reader, which an unload waits for. */
static void free_holder(struct mmu_notifier *notifier)
{
	kfree(container_of(notifier, struct holder, notifier));
}

static const struct mmu_notifier_ops notifier_operations = {
	.release = address_space_ends,
	.alloc_notifier = new_holder,
	.free_notifier = free_holder,
};

/* Takes @spare if the user has none yet. */
static struct account *open_account(struct account **spare)
{
	struct account *account;

	list_for_each_entry(account, &accounts, link) {
		if (uid_eq(account->user, current_uid()))
			goto found;
	}
	account = *spare;
	*spare = NULL;
	account->user = current_uid();
	list_add(&account->link, &accounts);
found:
	account->holders++;
	return account;
}

static unsigned long limit_for_caller(void)
{
	unsigned long allowance = totalram_pages() / 100 * READ_ONCE(allowance_percent);

	if (ns_capable_noaudit(&init_user_ns, CAP_IPC_LOCK))
		return LONG_MAX;
	return max(allowance, rlimit(RLIMIT_MEMLOCK) >> PAGE_SHIFT);
}

/* The caller has the lock. */
static struct holder *holder_of_caller(void)
{
	struct holder *holder;

	hash_for_each_possible(holders, holder, link, (unsigned long)current->mm) {
		if (holder->mm == current->mm)
			break;
	}
	return holder;
}

/* The caller has the lock. Takes @spare as open_account() does. */
static void start_holder(struct holder *holder, struct account **spare)
{
	__module_get(THIS_MODULE);
	holder->mm = current->mm;
	holder->process = get_task_pid(current, PIDTYPE_TGID);
	holder->account = open_account(spare);
	holder->limit = limit_for_caller();
	holder->delay = HZ;
	mutex_init(&holder->lock);
	INIT_LIST_HEAD(&holder->frames);
	INIT_LIST_HEAD(&holder->threads);
	INIT_DELAYED_WORK(&holder->sweeper, sweep_in_background);
	hash_add(holders, &holder->link, (unsigned long)holder->mm);
	queue_delayed_work(queue, &holder->sweeper, holder->delay);
}

/* Gives the caller's address space a holder, unless another thread comes first. */
static int add_holder(void)
{
	struct account *spare = kzalloc(sizeof(*spare), GFP_KERNEL);
	struct mmu_notifier *notifier;
	struct holder *holder;
	bool is_new = false;
	int err;

	err = spare ? master_get() : -ENOMEM;
	if (err)
		goto free_spare;
	/* Outside the lock, which one process's wait for its own mappings must not hold up. */
	notifier = mmu_notifier_get(&notifier_operations, current->mm);
	err = PTR_ERR_OR_ZERO(notifier);
	if (!err) {
		holder = container_of(notifier, struct holder, notifier);
		mutex_lock(&lock);
		is_new = !holder->mm;
		if (is_new)
			start_holder(holder, &spare);
		else
			mmu_notifier_put(notifier);
		mutex_unlock(&lock);
	}
	if (!is_new)
		master_put();
free_spare:
	kfree(spare);
	return err;
}

/* The caller's holder, which stays until leave_holder(). */
static struct holder *enter_holder(void)
{
	struct holder *holder;
	int err = current->mm ? 0 : -EINVAL;

	while (!err) {
		mutex_lock(&lock);
		holder = holder_of_caller();
		if (holder)
			holder->callers++;
		mutex_unlock(&lock);
		if (holder)
			return holder;
		/* It finds the old one for as long as give_up() is at work. */
		err = fatal_signal_pending(current) ? -EINTR : add_holder();
		cond_resched();
	}
	return ERR_PTR(err);
}

static void leave_holder(struct holder *holder)
{
	mutex_lock(&lock);
	holder->callers--;
	mutex_unlock(&lock);
}

int frames_join(void)
{
	struct holder *holder = enter_holder();

	if (!IS_ERR(holder))
		leave_holder(holder);
	return PTR_ERR_OR_ZERO(holder);
}

/* CRYPTVMM_HOLD_NOTHING. What has been given back already is still wiped. */
static int give_up(void)
{
	struct frame *frame, *next;
	struct holder *holder;
	bool is_busy;

	mutex_lock(&lock);
	holder = holder_of_caller();
	is_busy = holder && holder->callers;
	if (holder && !is_busy)
		hash_del(&holder->link);
	mutex_unlock(&lock);
	if (!holder || is_busy)
		return is_busy ? -EBUSY : 0;

	cancel_delayed_work_sync(&holder->sweeper);
	sweep(holder, is_unused);
	list_for_each_entry_safe(frame, next, &holder->frames, link)
		drop(holder, frame);
	threads_wipe_ended(&holder->threads, holder->mm);
	threads_forget(&holder->threads);
	master_put();
	close_holder(holder);
	return 0;
}

static bool charge(struct holder *holder, long pages)
{
	if (atomic_long_add_return(pages, &holder->account->pages) <= holder->limit)
		return true;
	atomic_long_sub(pages, &holder->account->pages);
	return false;
}

static int hold(struct holder *holder, struct folio *folio, bool is_its_own)
{
	long pages = folio_nr_pages(folio);
	struct frame *frame;
	int err;

	/* Anonymous memory and memfds, and no file on a disk. */
	if (!folio_test_anon(folio) && !folio_test_swapbacked(folio))
		return -EINVAL;
	if (xa_load(&held, folio_pfn(folio)))
		return 0;
	if (!charge(holder, pages)) {
		sweep(holder, is_unused);
		if (!charge(holder, pages))
			return -EDQUOT;
	}
	frame = kmalloc(sizeof(*frame), GFP_KERNEL_ACCOUNT);
	err = frame ? xa_insert(&held, folio_pfn(folio), frame, GFP_KERNEL) : -ENOMEM;
	if (err) {
		kfree(frame);
		atomic_long_sub(pages, &holder->account->pages);
		return err == -EBUSY ? 0 : err;
	}
	folio_get(folio);
	frame->folio = folio;
	frame->is_its_own = is_its_own;
	list_add(&frame->link, &holder->frames);
	holder->pages += pages;
	return 0;
}

/* Returns the number of pages that it has got through. */
static int hold_batch(struct holder *holder, unsigned long address, int count, bool is_its_own)
{
	/* A pin for a long time first moves the frame out of memory that must stay movable. */
	unsigned int how = FOLL_LONGTERM | (is_its_own ? FOLL_WRITE : FOLL_FORCE | FOLL_NOFAULT);
	struct page *pages[BATCH];
	unsigned long crowd;
	int nth, err = 0;

	count = pin_user_pages_fast(address, count, how, pages);
	if (count <= 0)
		return count ?: -EFAULT;
	mutex_lock(&holder->lock);
	for (nth = 0; nth < count && !err; nth++)
		err = hold(holder, page_folio(pages[nth]), is_its_own);
	crowd = 2 * holder->pages_after_sweep + SLACK;
	if (holder->pages > 2 * crowd)
		sweep(holder, is_unused);
	else if (holder->pages > crowd && delayed_work_pending(&holder->sweeper))
		mod_delayed_work(queue, &holder->sweeper, 0);
	mutex_unlock(&holder->lock);
	unpin_user_pages(pages, count);
	return err ?: count;
}

int frames_hold(struct cryptvmm_hold_request *request)
{
	struct holder *holder;
	long others;
	int done = 0;

	if (request->flags == CRYPTVMM_HOLD_NOTHING && !request->pages)
		return give_up();
	if (request->flags & ~(CRYPTVMM_HOLD_OWN | CRYPTVMM_HOLD_THREAD) ||
	    !PAGE_ALIGNED(request->address))
		return -EINVAL;
	holder = enter_holder();
	if (IS_ERR(holder))
		return PTR_ERR(holder);
	if (request->flags & CRYPTVMM_HOLD_THREAD) {
		mutex_lock(&holder->lock);
		done = threads_add_caller(&holder->threads);
		mutex_unlock(&holder->lock);
	}
	while (request->pages && done >= 0) {
		if (fatal_signal_pending(current)) {
			done = -EINTR;
			break;
		}
		done = hold_batch(holder, request->address, min_t(u64, request->pages, BATCH),
				  request->flags & CRYPTVMM_HOLD_OWN);
		if (done > 0) {
			request->address += done * PAGE_SIZE;
			request->pages -= done;
		}
		cond_resched();
	}
	others = atomic_long_read(&holder->account->pages) - READ_ONCE(holder->pages);
	request->room = holder->limit - clamp_t(long, others, 0, holder->limit);
	leave_holder(holder);
	return min(done, 0);
}

/* A line for each user of the module that the reader owns, or for root each there is. */
static int list_users(struct seq_file *out, void *unused)
{
	struct pid_namespace *namespace = proc_pid_ns(file_inode(out->file)->i_sb);
	kuid_t reader = out->file->f_cred->euid;
	struct holder *holder;
	int bucket;

	mutex_lock(&lock);
	hash_for_each(holders, bucket, holder, link) {
		pid_t id = pid_nr_ns(holder->process, namespace);

		if (id && (uid_eq(reader, GLOBAL_ROOT_UID) || uid_eq(reader, holder->account->user)))
			seq_printf(out, "%d\n", id);
	}
	mutex_unlock(&lock);
	return 0;
}

int __init frames_init(void)
{
	queue = alloc_workqueue("cryptvmm_key", WQ_UNBOUND, 0);
	if (!queue)
		return -ENOMEM;
	if (proc_create_single(USERS_FILE, 0444, NULL, list_users))
		return 0;
	destroy_workqueue(queue);
	return -ENOMEM;
}

void frames_exit(void)
{
	remove_proc_entry(USERS_FILE, NULL);
	destroy_workqueue(queue);
	mmu_notifier_synchronize();
}
