#ifndef CRYPTVMM_KEY_INTERNAL_H
#define CRYPTVMM_KEY_INTERNAL_H

#undef pr_fmt
#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/linkage.h>
#include <linux/types.h>

#define KEY_BYTES	32
/* SP 800-108's fixed input. With the counter it fills four AES blocks. */
#define FIXED_BYTES	60

/* registers.S. Each is about this CPU, and needs interrupts off. */
asmlinkage void registers_load(const u8 master[KEY_BYTES]);
asmlinkage void registers_store(u8 master[KEY_BYTES]);
asmlinkage void registers_clear(void);
asmlinkage void registers_hide(u8 vectors[KEY_BYTES]);
asmlinkage void registers_unhide(const u8 vectors[KEY_BYTES]);
asmlinkage void registers_mix_rdrand(void);
asmlinkage u64 registers_derive(const u8 fixed[FIXED_BYTES], u8 key[KEY_BYTES],
				const void *second_step);

/* master.c. A master is named by its check value. */
int master_init(void);
void master_exit(void);
int master_get(void);
void master_put(void);
int master_name(u64 *check);
int master_derive(u64 check, const u8 fixed[FIXED_BYTES], const void *second_step,
		  u8 key[KEY_BYTES]);
int master_sleep(void);
void master_wake(void);

/* device.c */
struct file;
struct file *device_open_file(void);

/* frames.c */
struct cryptvmm_hold_request;
int frames_init(void);
void frames_exit(void);
int frames_hold(struct cryptvmm_hold_request *request);
int frames_join(void);

/* threads.c. The caller guards the list, which is of the threads of one address space. */
struct mm_struct;
int threads_add_caller(struct list_head *threads);
void threads_wipe_ended(struct list_head *threads, struct mm_struct *mm);
void threads_forget(struct list_head *threads);

/* freezer.c */
void freezer_start(void);
void freezer_stop(void);

/* pathless.c */
int pathless_init(void);
void pathless_exit(void);

/* guards.c */
int guards_init(void);
void guards_exit(void);

/* guests.c */
int guests_init(void);
void guests_exit(void);

/* idle.c */
int idle_init(void);
void idle_exit(void);

#endif
