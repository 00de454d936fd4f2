// Runs at each sample, and copies the part of the user stack that the sample's dump has no room for.
//
// The thread stands still in the interrupt, so the copy is from the sample's own moment. It goes into the sample's
// ring, just ahead of the sample. scripts/build-bpf makes the objects beside this file. mod.rs has the other side of
// each structure.
#include "shared.h"

static u64 (*const ktime_get_ns)(void) = (void *)5;
static u64 (*const get_current_pid_tgid)(void) = (void *)14;
static long (*const probe_read_kernel)(void *to, u32 size, u64 from) = (void *)113;

#define CHUNK (32ULL << 10)
#define MAX_RANGES 8
// The verifier walks every turn of the loop at each start of prec.
#define MAX_STEPS 56
#define KERNEL_STACK (16ULL << 10)

struct range {
    u64 start, end;
};

// What the unwinder has learnt about a thread's stack.
struct plan {
    // While the stack pointer is within these bounds, the ranges are what to copy.
    struct range stack;
    // Ascending, and followed by empty ones.
    struct range ranges[MAX_RANGES];
    // The most to copy on any other stack.
    u64 max_guess;
};

struct limits {
    // The dump surely holds this much.
    u64 dump;
    // The most that one sample copies.
    u64 max_copy;
    // A token bucket, which bounds the cost to the target and the load on the ring.
    u64 bytes_per_1024_ns, burst;
};

// The loop keeps its variables here, where the verifier does not follow their values, so that its paths merge.
struct cpu {
    s64 tokens;
    u64 cursor, step, range, left;
    struct range ranges[MAX_RANGES];
    // Its time is also when the bucket was last filled.
    struct head head;
    char bytes[CHUNK];
};

struct map plans SECTION("maps") = {LRU_HASH, sizeof(u32), sizeof(struct plan), 4096, 0};
struct map limits SECTION("maps") = {ARRAY, sizeof(u32), sizeof(struct limits), 1, 0};
struct map cpus SECTION("maps") = {ARRAY, sizeof(u32), sizeof(struct cpu), 0, 0};

// In the kernel, a task's user registers lie at the top of its kernel stack. A sample on another stack, as in a soft
// interrupt, finds none there and gives 0. A wrong answer would cost only a useless copy.
#if defined(TARGET_X86_64)
INLINE u64 user_sp(const u64 *registers) {
    enum { CS = 17, SP = 19, USER_DATA_SEGMENT = 0x2b };
    u64 sp = registers[SP], top[4];
    if (registers[CS] & 3) return sp;
    if (probe_read_kernel(top, sizeof top, (sp | (KERNEL_STACK - 1)) + 1 - sizeof top)) return 0;
    // They end with sp and ss. A kernel that supports FRED leaves two words above them.
    if ((top[1] & 0xffff) == USER_DATA_SEGMENT) return top[0];
    return (top[3] & 0xffff) == USER_DATA_SEGMENT ? top[2] : 0;
}
#elif defined(TARGET_AARCH64)
INLINE int is_user_state(u64 pstate) { return !(pstate & 0xffffffc00000000fULL); }

INLINE u64 user_sp(const u64 *registers) {
    enum { SP = 31, PSTATE = 33, SP_BELOW_TOP = 336 - 8 * SP };
    u64 sp = registers[SP], saved[5];
    if (is_user_state(registers[PSTATE])) return sp;
    if (probe_read_kernel(saved, sizeof saved, (sp | (KERNEL_STACK - 1)) + 1 - SP_BELOW_TOP)) return 0;
    // They take 336 bytes or, in some releases, 320. sp, pc and pstate follow each other.
    if (is_user_state(saved[2]) && saved[0]) return saved[0];
    return is_user_state(saved[4]) ? saved[2] : 0;
}
#endif

// Says what to copy, and returns whether there is anything.
INLINE int choose(volatile struct cpu *cpu, const struct limits *limit, u32 tid, u64 sp) {
    const struct plan *plan = map_lookup_elem(&plans, &tid);
    u64 dump_end = (sp + limit->dump) & -PAGE;
    cpu->cursor = dump_end;
    if (plan && plan->stack.start <= sp && sp < plan->stack.end) {
#pragma unroll
        for (int i = 0; i < MAX_RANGES; i++) {
            cpu->ranges[i].start = plan->ranges[i].start;
            cpu->ranges[i].end = plan->ranges[i].end;
        }
        return dump_end < plan->stack.end;
    }
    u64 guess = plan ? plan->max_guess : limit->max_copy;
    if (!guess) return 0;
    // Most stacks end at memory that cannot be read, long before the dump does.
    cpu->ranges[0].start = dump_end;
    cpu->ranges[0].end = dump_end + guess;
    cpu->ranges[1].end = 0;
    char byte;
    return !probe_read_user(&byte, 1, dump_end);
}

INLINE int has_tokens(volatile struct cpu *cpu, const struct limits *limit, u64 now) {
    s64 tokens = cpu->tokens + (s64)(((now - cpu->head.time) >> 10) * limit->bytes_per_1024_ns);
    if (tokens > (s64)limit->burst) tokens = limit->burst;
    cpu->tokens = tokens;
    cpu->head.time = now;
    return tokens > 0;
}

INLINE void copy_stack(void *context, volatile struct cpu *cpu, const struct limits *limit) {
    cpu->range = 0;
    cpu->step = CHUNK;
    cpu->left = limit->max_copy;
#pragma nounroll
    for (int i = 0; i < MAX_STEPS; i++) {
        u64 index = cpu->range;
        if (index >= MAX_RANGES) break;
        u64 start = cpu->ranges[index].start, end = cpu->ranges[index].end;
        if (!end) break;
        if (start < cpu->cursor) start = cpu->cursor;
        if (start >= end) {
            cpu->range++;
            continue;
        }
        cpu->head.address = start;
        if (cpu->step > end - start) cpu->step = end - start;
        u64 size = cpu->step;
        if (size > CHUNK || size > cpu->left) break;

        if (probe_read_user((void *)cpu->bytes, size, cpu->head.address)) {
            // One page that cannot be read fails them all, so smaller steps look for the edge.
            cpu->step = cpu->step / 2 & -PAGE;
            if (!cpu->step) {
                cpu->step = CHUNK;
                cpu->range++;
            }
            continue;
        }
        if (!output(context, &cpu->head, sizeof cpu->head + size)) break;
        cpu->tokens -= size;
        cpu->left -= size;
        cpu->cursor = cpu->head.address + size;
        if (cpu->cursor == cpu->ranges[cpu->range & (MAX_RANGES - 1)].end) {
            cpu->step = CHUNK;
            cpu->range++;
        }
    }
}

// A sample is dropped unless this returns 1.
SECTION("perf_event") int extend_stack(void *context) {
    u32 zero = 0, number = get_smp_processor_id();
    const struct limits *limit = map_lookup_elem(&limits, &zero);
    volatile struct cpu *cpu = map_lookup_elem(&cpus, &number);
    struct sample *sample = map_lookup_elem(&samples, &number);
    if (!limit || !cpu || !sample) return 1;
    u64 ids = get_current_pid_tgid();
    *sample = (struct sample){.tid = (u32)ids, .pid = ids >> 32, .time = ktime_get_ns(), .sp = user_sp(context)};

    if (limit->max_copy && sample->sp && choose(cpu, limit, ids, sample->sp) && has_tokens(cpu, limit, sample->time)) {
        cpu->head.tid = ids;
        copy_stack(context, cpu, limit);
    }
    tail_call(context, &programs, 0);
    return 1;
}
