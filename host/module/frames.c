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
 * may close or pass on.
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
#include <linux/sched/signal.h>
#include <linux/slab.h>
#include <linux/user_namespace.h>
#include <linux/workqueue.h>
#include <linux/xarray.h>
#include <asm/cacheflush.h>

#include "cryptvmm_key.h"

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

static void wipe_and_drop(struct holder *holder, struct frame *frame)
{
	struct folio *folio = frame->folio;
	long pages = folio_nr_pages(folio), nth;

	for (nth = 0; nth < pages; nth++) {
		void *bytes = kmap_local_folio(folio, nth * PAGE_SIZE);

		clear_page(bytes);
		clflush_cache_range(bytes, PAGE_SIZE);
		kunmap_local(bytes);
	}
	xa_erase(&held, folio_pfn(folio));
	folio_put(folio);
	holder->pages -= pages;
	atomic_long_sub(pages, &holder->account->pages);
	list_del(&frame->link);
	kfree(frame);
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

static void close_account(struct account *account)
{
	mutex_lock(&lock);
	if (!--account->holders) {
		list_del(&account->link);
		kfree(account);
	}
	mutex_unlock(&lock);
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
	if (is_done) {
		close_account(holder->account);
		mmu_notifier_put(&holder->notifier);
	}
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
	mutex_unlock(&holder->lock);
}

static struct mmu_notifier *new_holder(struct mm_struct *mm)
{
	struct holder *holder = kzalloc(sizeof(*holder), GFP_KERNEL_ACCOUNT);

	if (!holder)
		return ERR_PTR(-ENOMEM);
	__module_get(THIS_MODULE);
	return &holder->notifier;
}

/* It runs as an RCU reader, which an unload waits for. */
static void free_holder(struct mmu_notifier *notifier)
{
	kfree(container_of(notifier, struct holder, notifier));
	module_put(THIS_MODULE);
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

/* The caller's. It lasts as long as the caller's address space does. */
static struct holder *find_holder(void)
{
	struct mmu_notifier *notifier;
	struct account *spare;
	struct holder *holder;

	mutex_lock(&lock);
	hash_for_each_possible(holders, holder, link, (unsigned long)current->mm) {
		if (holder->mm == current->mm)
			break;
	}
	mutex_unlock(&lock);
	if (holder)
		return holder;

	/* Outside the lock, which one process's wait for its own mappings must not hold up. */
	spare = kzalloc(sizeof(*spare), GFP_KERNEL);
	if (!spare)
		return ERR_PTR(-ENOMEM);
	notifier = mmu_notifier_get(&notifier_operations, current->mm);
	if (IS_ERR(notifier)) {
		kfree(spare);
		return ERR_CAST(notifier);
	}
	holder = container_of(notifier, struct holder, notifier);
	mutex_lock(&lock);
	if (holder->mm) {
		/* Another thread came first. */
		mmu_notifier_put(notifier);
	} else {
		holder->mm = current->mm;
		holder->account = open_account(&spare);
		holder->limit = limit_for_caller();
		holder->delay = HZ;
		mutex_init(&holder->lock);
		INIT_LIST_HEAD(&holder->frames);
		INIT_LIST_HEAD(&holder->threads);
		INIT_DELAYED_WORK(&holder->sweeper, sweep_in_background);
		hash_add(holders, &holder->link, (unsigned long)holder->mm);
		queue_delayed_work(queue, &holder->sweeper, holder->delay);
	}
	mutex_unlock(&lock);
	kfree(spare);
	return holder;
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

	if (request->flags & ~(CRYPTVMM_HOLD_OWN | CRYPTVMM_HOLD_THREAD) ||
	    !PAGE_ALIGNED(request->address) || !current->mm)
		return -EINVAL;
	holder = find_holder();
	if (IS_ERR(holder))
		return PTR_ERR(holder);
	if (request->flags & CRYPTVMM_HOLD_THREAD) {
		mutex_lock(&holder->lock);
		done = threads_add_caller(&holder->threads);
		mutex_unlock(&holder->lock);
	}
	while (request->pages && done >= 0) {
		if (fatal_signal_pending(current))
			return -EINTR;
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
	return min(done, 0);
}

int __init frames_init(void)
{
	queue = alloc_workqueue("cryptvmm_key", WQ_UNBOUND, 0);
	return queue ? 0 : -ENOMEM;
}

void frames_exit(void)
{
	destroy_workqueue(queue);
	mmu_notifier_synchronize();
}
