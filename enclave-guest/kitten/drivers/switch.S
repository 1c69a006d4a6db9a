/* SPDX-License-Identifier: GPL-2.0-only */
/* Into a rank and out again. The offsets are those of struct secmpi_context. */
	.arch	armv8-a+fp+simd
	.text

	.equ	SP, 31 * 8
	.equ	PC, 32 * 8
	.equ	FPSR, 36 * 8
	.equ	VECTORS, 40 * 8
	/* What the caller keeps, the agent's thread pointer and FPCR, and last the context's address. */
	.equ	FRAME, 192
	.equ	CONTEXT, 176

	.macro	callers_registers, pair
	\pair	x19, x20, [sp]
	\pair	x21, x22, [sp, #16]
	\pair	x23, x24, [sp, #32]
	\pair	x25, x26, [sp, #48]
	\pair	x27, x28, [sp, #64]
	\pair	x29, x30, [sp, #80]
	\pair	d8, d9, [sp, #96]
	\pair	d10, d11, [sp, #112]
	\pair	d12, d13, [sp, #128]
	\pair	d14, d15, [sp, #144]
	.endm

	/* All but x0 and x1. */
	.macro	ranks_registers, one
	.irp	n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
	\one	q\n, [x0, #VECTORS + 16 * \n]
	.endr
	.irp	n, 2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30
	\one	x\n, [x0, #8 * \n]
	.endr
	.endm

/* long secmpi_switch(struct secmpi_context *): returns 0 after an exception of the rank's own, and 1 after any other. */
	.global	secmpi_switch
secmpi_switch:
	sub	sp, sp, #FRAME
	callers_registers stp
	mrs	x1, tpidr_el0
	mrs	x2, fpcr
	stp	x1, x2, [sp, #160]
	str	x0, [sp, #CONTEXT]
	ldp	x1, x2, [x0, #SP]
	msr	sp_el0, x1
	msr	elr_el1, x2
	ldp	x1, x2, [x0, #PC + 8]
	/* Only the condition flags are the rank's to choose. */
	and	x1, x1, #0xf0000000
	msr	spsr_el1, x1
	msr	tpidr_el0, x2
	ldp	x1, x2, [x0, #FPSR]
	msr	fpsr, x1
	msr	fpcr, x2
	ranks_registers ldr
	ldp	x0, x1, [x0]
	eret

leave:
	ldr	x0, [sp, #16 + CONTEXT]
	ranks_registers str
	ldp	x2, x3, [sp], #16
	stp	x2, x3, [x0]
	mrs	x2, sp_el0
	mrs	x3, elr_el1
	stp	x2, x3, [x0, #SP]
	mrs	x2, spsr_el1
	mrs	x3, tpidr_el0
	stp	x2, x3, [x0, #PC + 8]
	mrs	x2, fpsr
	mrs	x3, fpcr
	stp	x2, x3, [x0, #FPSR]
	mrs	x2, esr_el1
	mrs	x3, far_el1
	stp	x2, x3, [x0, #FPSR + 16]
	ldp	x2, x3, [sp, #160]
	msr	tpidr_el0, x2
	msr	fpcr, x3
	mov	x0, x1
	callers_registers ldp
	add	sp, sp, #FRAME
	ret

/* They stand in for Kitten's while a rank runs. An interrupt stays pending, and Kitten takes it afterwards. */
	.balign	2048
	.global	secmpi_vectors
secmpi_vectors:
	.rept	8
	.balign	128
	b	secmpi_halt
	.endr
	.irp	is_foreign, 0, 1, 1, 1
	.balign	128
	stp	x0, x1, [sp, #-16]!
	mov	x1, #\is_foreign
	b	leave
	.endr
