// SPDX-License-Identifier: GPL-2.0
/*
 * Lets a guest on several emulated CPUs survive the patching of its own code.
 *
 * Linux patches an instruction by putting an int3 over its first byte, writing the rest, and then
 * replacing the int3. QEMU drops its translations of a byte just before it stores that byte, not
 * after. Another CPU that translates in between keeps the int3 for good, and traps on it once the
 * kernel no longer expects that. No hardware traps on an int3 that is not in memory, so this hides
 * no fault of the kernel's.
 */

#include <linux/kdebug.h>
#include <linux/module.h>
#include <linux/notifier.h>

#include <asm/special_insns.h>
#include <asm/text-patching.h>

/* The second byte of "int $3", which raises the same trap. */
#define INT_3_OPERAND 3

static unsigned int repairs;
module_param(repairs, uint, 0444);
MODULE_PARM_DESC(repairs, "How many stale translations have been dropped");

/* A store of the same value makes QEMU translate again. Interrupts are off in the trap. */
static void store_again(u8 *code)
{
	unsigned long cr0 = native_read_cr0();

	/* Not write_cr0(), which refuses. Atomic, since the byte may be being patched once more. */
	asm volatile("mov %[open], %%cr0; lock orb $0, %[code]; mov %[closed], %%cr0"
		     : [code] "+m"(*code)
		     : [open] "r"(cr0 & ~X86_CR0_WP), [closed] "r"(cr0)
		     : "cc", "memory");
}

static int on_trap(struct notifier_block *block, unsigned long event, void *data)
{
	struct pt_regs *regs = ((struct die_args *)data)->regs;
	static void *last;
	u8 *code, byte;

	if (event != DIE_INT3 || user_mode(regs))
		return NOTIFY_DONE;
	code = (u8 *)regs->ip - INT3_INSN_SIZE;
	byte = READ_ONCE(*code);
	if (byte == INT_3_OPERAND)
		return NOTIFY_DONE;
	/* The next patch may have begun since the kernel looked. A real int3 traps again at once. */
	if (byte == INT3_INSN_OPCODE && xchg(&last, code) == code)
		return NOTIFY_DONE;
	if (byte != INT3_INSN_OPCODE)
		WRITE_ONCE(last, NULL);

	store_again(code);
	regs->ip = (unsigned long)code;
	repairs++;
	return NOTIFY_STOP;
}

static struct notifier_block notifier = { .notifier_call = on_trap };

static int __init retranslate_init(void)
{
	return register_die_notifier(&notifier);
}
module_init(retranslate_init);

static void __exit retranslate_exit(void)
{
	unregister_die_notifier(&notifier);
}
module_exit(retranslate_exit);

MODULE_DESCRIPTION("Drops QEMU's stale translations of patched kernel code");
MODULE_LICENSE("GPL");
