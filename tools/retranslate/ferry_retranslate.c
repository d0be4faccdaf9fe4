// SPDX-License-Identifier: GPL-2.0
/*
 * Works around a race in QEMU's emulation of several x86 CPUs (TCG), which crashes a guest whose
 * kernel patches its own code, as it does for static keys.
 *
 * Linux patches an instruction by putting an int3 over its first byte, writing the other bytes, and
 * then replacing the int3. QEMU drops its translation of a byte just before it stores that byte,
 * and not after. If another CPU translates the code in between, the translation keeps the int3 for
 * good, and traps when the kernel no longer expects it.
 *
 * This module catches such a trap, makes QEMU translate the code again, and resumes it. Hardware
 * never traps on an int3 that is not in memory, so this hides no bug of the kernel's.
 */

#include <linux/kdebug.h>
#include <linux/module.h>
#include <linux/notifier.h>

#include <asm/special_insns.h>
#include <asm/text-patching.h>

/*
 * The last byte of the two-byte instruction "int $3", which raises the same trap as int3. A trap
 * after this byte is therefore a real one.
 */
#define INT_3_OPERAND 3

static unsigned int repairs;
module_param(repairs, uint, 0444);
MODULE_PARM_DESC(repairs, "How many stale translations have been dropped");

/* The address of the last trap that was retried although memory did have an int3 there. */
static void *last_retried_int3;

/*
 * Makes QEMU drop its translation of @code, by storing the value that the byte has already.
 *
 * The kernel's text is read-only, so CR0.WP is cleared around the store. That takes assembly, since
 * write_cr0() keeps the bit set. Nothing else runs on this CPU meanwhile, because interrupts are
 * off in the trap handler. The store is atomic, because another CPU may be patching the byte again.
 */
static void force_retranslation(u8 *code)
{
	unsigned long cr0 = native_read_cr0();

	asm volatile("mov %[unprotected], %%cr0\n\t"
		     "lock orb $0, %[code]\n\t"
		     "mov %[original], %%cr0"
		     : [code] "+m"(*code)
		     : [unprotected] "r"(cr0 & ~X86_CR0_WP), [original] "r"(cr0)
		     : "cc", "memory");
}

/* Returns whether the trap of the byte at @code may have come from a stale translation. */
static bool may_be_stale(u8 *code)
{
	u8 byte = READ_ONCE(*code);
	void *previous;

	if (byte == INT_3_OPERAND)
		return false;
	if (byte != INT3_INSN_OPCODE) {
		WRITE_ONCE(last_retried_int3, NULL);
		return true;
	}

	/*
	 * Memory has an int3, but the next patch may have put it there since the kernel's own
	 * handler looked. So the instruction is retried once. A real int3 traps again at the same
	 * address, and is then left to the kernel.
	 */
	previous = xchg(&last_retried_int3, code);
	return previous != code;
}

/* The kernel calls this for a trap that its own handler for text patching has not claimed. */
static int retranslate_notify(struct notifier_block *block, unsigned long event, void *data)
{
	struct die_args *args = data;
	struct pt_regs *regs = args->regs;
	u8 *code;

	if (event != DIE_INT3 || user_mode(regs))
		return NOTIFY_DONE;
	/* After the trap, the instruction pointer is past the int3. */
	code = (u8 *)regs->ip - INT3_INSN_SIZE;
	if (!may_be_stale(code))
		return NOTIFY_DONE;

	force_retranslation(code);
	regs->ip = (unsigned long)code;
	repairs++;
	return NOTIFY_STOP;
}

static struct notifier_block retranslate_notifier = { .notifier_call = retranslate_notify };

static int __init retranslate_init(void)
{
	return register_die_notifier(&retranslate_notifier);
}
module_init(retranslate_init);

static void __exit retranslate_exit(void)
{
	unregister_die_notifier(&retranslate_notifier);
}
module_exit(retranslate_exit);

MODULE_DESCRIPTION("Drops QEMU's stale translations of patched kernel code");
MODULE_LICENSE("GPL");
