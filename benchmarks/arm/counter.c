// A plugin for qemu-user that counts instructions. At each `getppid`, it prints how many the calling thread has run.
// Debian ships no header for plugins, so the few calls are declared here.
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

enum { GETPPID = 173, NO_REGISTERS = 0 };

typedef void translation_callback(uint64_t plugin, void *block);
typedef void execution_callback(unsigned cpu, void *data);
typedef void syscall_callback(uint64_t plugin, unsigned cpu, int64_t number);

void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t plugin, translation_callback *);
void qemu_plugin_register_vcpu_tb_exec_cb(void *block, execution_callback *, int flags, void *data);
void qemu_plugin_register_vcpu_syscall_cb(uint64_t plugin, syscall_callback *);
size_t qemu_plugin_tb_n_insns(const void *block);

int qemu_plugin_version = API_VERSION;
static __thread size_t instructions;

static void add(unsigned cpu, void *count) { instructions += (size_t)count; }

static void watch(uint64_t plugin, void *block) {
    qemu_plugin_register_vcpu_tb_exec_cb(block, add, NO_REGISTERS, (void *)qemu_plugin_tb_n_insns(block));
}

static void report(uint64_t plugin, unsigned cpu, int64_t number) {
    if (number == GETPPID) fprintf(stderr, "instructions: %zu\n", instructions);
}

int qemu_plugin_install(uint64_t plugin, const void *about, int count, char **arguments) {
    qemu_plugin_register_vcpu_tb_trans_cb(plugin, watch);
    qemu_plugin_register_vcpu_syscall_cb(plugin, report);
    return 0;
}
