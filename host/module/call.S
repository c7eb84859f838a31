/*
 * void call_function(void *first, unsigned long second, unsigned long function)
 *
 * With indirect branch tracking, a call through a pointer can reach only the
 * functions whose address the kernel takes itself. So this gets there as a
 * retpoline does, by a return.
 */
#include <linux/linkage.h>
#include <linux/objtool.h>

.text

SYM_FUNC_START_LOCAL(return_to_function)
	mov	%rdx, (%rsp)
	RET
SYM_FUNC_END(return_to_function)

SYM_FUNC_START(call_function)
	call	return_to_function
	RET
SYM_FUNC_END(call_function)
STACK_FRAME_NON_STANDARD call_function
