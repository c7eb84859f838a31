/*
 * All the code that touches the master. It is assembly so that no compiler
 * can spill it, or anything made from it, to the stack.
 *
 * An NMI saves the general registers but not the vector ones. So the master
 * passes through %rax alone, a word at a time.
 */
#include <linux/linkage.h>

#define BLOCK_A		%xmm0
#define BLOCK_B		%xmm1
#define MASTER_LOW	%xmm2
#define MASTER_HIGH	%xmm3
#define ROUND_EVEN	%xmm4
#define ROUND_ODD	%xmm5
#define ASSIST		%xmm6
#define TEMP		%xmm7
#define SUBKEY		%xmm8
#define VECTORS		0, 1, 2, 3, 4, 5, 6, 7, 8
#define SAVED_BYTES	(9 * 16)

.section .rodata
.balign 16
/* What a carry into each byte adds, when a block is doubled (SP 800-38B, 6.1). */
.Lcarries:
	.fill	15, 1, 1
	.byte	0x87

.text

/* Replaces the round key \older with the one after \newer (FIPS 197, 5.2). */
.macro next_round_key older, newer, rcon, word
	aeskeygenassist $\rcon, \newer, ASSIST
	pshufd	$(\word * 0x55), ASSIST, ASSIST
	movdqa	\older, TEMP
	pslldq	$4, TEMP
	pxor	TEMP, \older
	movdqa	\older, TEMP
	pslldq	$8, TEMP
	pxor	TEMP, \older
	pxor	ASSIST, \older
.endm

.macro both op, operand
	\op	\operand, BLOCK_A
	\op	\operand, BLOCK_B
.endm

/* Encrypts both blocks under the master, making each round key as it is due. */
.macro encrypt_both
	movdqa	MASTER_LOW, ROUND_EVEN
	movdqa	MASTER_HIGH, ROUND_ODD
	both	pxor, ROUND_EVEN
	both	aesenc, ROUND_ODD
.irp rcon, 0x01, 0x02, 0x04, 0x08, 0x10, 0x20
	next_round_key ROUND_EVEN, ROUND_ODD, \rcon, 3
	both	aesenc, ROUND_EVEN
	next_round_key ROUND_ODD, ROUND_EVEN, 0, 2
	both	aesenc, ROUND_ODD
.endr
	next_round_key ROUND_EVEN, ROUND_ODD, 0x40, 3
	both	aesenclast, ROUND_EVEN
.endm

.macro read_word n, vector, lane
	mov	%db\n, %rax
	pinsrq	$\lane, %rax, \vector
	xor	%eax, %eax
.endm

.macro write_word n, vector, lane
	pextrq	$\lane, \vector, %rax
	mov	%rax, %db\n
	xor	%eax, %eax
.endm

.macro read_master
	read_word 0, MASTER_LOW, 0
	read_word 1, MASTER_LOW, 1
	read_word 2, MASTER_HIGH, 0
	read_word 3, MASTER_HIGH, 1
.endm

/*
 * u64 registers_derive(const u8 fixed[60], u8 key[32], const void *second_step)
 *
 * The key is CMAC(1 | fixed), then CMAC(2 | fixed). A second step, if there is
 * one, is a wrapped key and another fixed input. That key is unwrapped with the
 * first result, and takes the master's place for a second round.
 *
 * Returns the check value of whatever the registers held: half of the
 * encryption of a block of ones, with which no message starts.
 *
 * It puts back the vector registers that it uses. kernel_fpu_begin() is not
 * allowed in every interrupt, and would leave a copy of all the caller's
 * vector registers, with any round keys in them, in the kernel's memory.
 */
SYM_FUNC_START(registers_derive)
	sub	$SAVED_BYTES, %rsp
.irp n, VECTORS
	movdqu	%xmm\n, 16 * \n(%rsp)
.endr
	read_master
	xor	%r8d, %r8d

.Lround:
	pxor	BLOCK_A, BLOCK_A
	pcmpeqb	BLOCK_B, BLOCK_B
	encrypt_both
	test	%r8d, %r8d
	jnz	.Lsubkey
	movq	BLOCK_B, %rax

.Lsubkey:
	/* CMAC's subkey is twice the encryption of zeros. */
	pxor	SUBKEY, SUBKEY
	pcmpgtb	BLOCK_A, SUBKEY
	palignr	$1, SUBKEY, SUBKEY
	pand	.Lcarries(%rip), SUBKEY
	paddb	BLOCK_A, BLOCK_A
	pxor	BLOCK_A, SUBKEY

	/* The first blocks start with the big-endian counter. */
	mov	$1 << 24, %ecx
	movd	%ecx, BLOCK_A
	add	%ecx, %ecx
	movd	%ecx, BLOCK_B
	movdqu	(%rdi), TEMP
	pslldq	$4, TEMP
	mov	$12, %ecx
.Lnext_block:
	both	pxor, TEMP
	encrypt_both
	cmp	$60, %ecx
	je	.Ldone
	movdqu	(%rdi, %rcx), TEMP
	add	$16, %ecx
	cmp	$60, %ecx
	jne	.Lnext_block
	pxor	SUBKEY, TEMP
	jmp	.Lnext_block

.Ldone:
	test	%rdx, %rdx
	jz	.Lresult
	movdqu	(%rdx), MASTER_LOW
	movdqu	16(%rdx), MASTER_HIGH
	pxor	BLOCK_A, MASTER_LOW
	pxor	BLOCK_B, MASTER_HIGH
	lea	32(%rdx), %rdi
	xor	%edx, %edx
	inc	%r8d
	jmp	.Lround

.Lresult:
	movdqu	BLOCK_A, (%rsi)
	movdqu	BLOCK_B, 16(%rsi)
.irp n, VECTORS
	movdqu	16 * \n(%rsp), %xmm\n
	movq	$0, 16 * \n(%rsp)
	movq	$0, 16 * \n + 8(%rsp)
.endr
	add	$SAVED_BYTES, %rsp
	RET
SYM_FUNC_END(registers_derive)

/* void registers_load(const u8 master[32]) */
SYM_FUNC_START(registers_load)
.irp n, 0, 1, 2, 3
	mov	8 * \n(%rdi), %rax
	mov	%rax, %db\n
.endr
	xor	%eax, %eax
	RET
SYM_FUNC_END(registers_load)

/* void registers_store(u8 master[32]) */
SYM_FUNC_START(registers_store)
.irp n, 0, 1, 2, 3
	mov	%db\n, %rax
	mov	%rax, 8 * \n(%rdi)
.endr
	xor	%eax, %eax
	RET
SYM_FUNC_END(registers_store)

/* void registers_clear(void) */
SYM_FUNC_START(registers_clear)
	xor	%eax, %eax
.irp n, 0, 1, 2, 3
	mov	%rax, %db\n
.endr
	RET
SYM_FUNC_END(registers_clear)

/*
 * void registers_hide(u8 vectors[32])
 *
 * Moves the master to two vector registers, which the kernel's C code never
 * uses. What those held waits in the array.
 */
SYM_FUNC_START(registers_hide)
	movdqu	MASTER_LOW, (%rdi)
	movdqu	MASTER_HIGH, 16(%rdi)
	read_master
	jmp	registers_clear
SYM_FUNC_END(registers_hide)

/* void registers_unhide(const u8 vectors[32]) */
SYM_FUNC_START(registers_unhide)
	write_word 0, MASTER_LOW, 0
	write_word 1, MASTER_LOW, 1
	write_word 2, MASTER_HIGH, 0
	write_word 3, MASTER_HIGH, 1
	movdqu	(%rdi), MASTER_LOW
	movdqu	16(%rdi), MASTER_HIGH
	RET
SYM_FUNC_END(registers_unhide)

/* void registers_mix_rdrand(void). An RDRAND that fails gives zero. */
SYM_FUNC_START(registers_mix_rdrand)
.irp n, 0, 1, 2, 3
	rdrand	%rax
	mov	%db\n, %rcx
	xor	%rcx, %rax
	mov	%rax, %db\n
.endr
	xor	%eax, %eax
	xor	%ecx, %ecx
	RET
SYM_FUNC_END(registers_mix_rdrand)
