// Runs at each sample, and copies the part of the user stack that the sample's dump has no room for.
//
// The thread stands still in the interrupt, so the copy is from the sample's own moment. It goes into the sample's
// ring, just ahead of the sample. The programs call each other and themselves, since the verifier walks every turn of
// a loop at each start of prec. scripts/build-bpf makes the objects beside this file. mod.rs has the other side of
// each structure.
#include "shared.h"

static u64 (*const ktime_get_ns)(void) = (void *)5;
static u64 (*const get_current_pid_tgid)(void) = (void *)14;
static long (*const probe_read_kernel)(void *to, u32 size, u64 from) = (void *)113;

#define CHUNK (32ULL << 10)
#define MAX_RANGES 8
#define STEPS_PER_CALL 32
#define PAGES_PER_CALL 64
// Of the kernel's 33 calls. Python's programs have the rest.
#define MAX_CALLS 12
#define MAX_SEARCH_CALLS 8
#define MAX_DUMP_PAGES 16
#define KERNEL_STACK (16ULL << 10)
#define USUAL_STACK_LIMIT (8ULL << 20)
#define TOPS 4096
// In nanoseconds. A search that fails has probed hundreds of pages, so its thread and its CPU wait with the next.
#define THREAD_BACKOFF 1000000000ULL
#define CPU_BACKOFF 50000000ULL

// Their places in `programs`.
enum { FIND_PYTHON = 0, EXTEND_STACK = 4, FIND_TOP, COPY_STACK };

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
    // Token buckets: one bounds the cost to the target, and one the load on the ring.
    struct {
        u64 bytes_per_1024_ns, burst;
    } buckets[2];
};

// Where a thread's own stack ends. Threads may share a slot: a wrong top can cut a stack, but cannot falsify it.
struct top {
    u64 tid, address, next_search;
};

// The loops keep their variables here, where the verifier does not follow their values, so that their paths merge.
struct cpu {
    s64 tokens[2];
    u64 next_search;
    // The calls that this sample has taken; 0 between samples.
    u64 calls;
    u64 cursor, step, range, left;
    // A page that cannot be read is a hole if it lies below this address, and else the end of the stack.
    u64 top;
    // In a search: the end of the last page with a control block, and whether the page just read ends with a path.
    u64 block_end, has_path;
    struct range ranges[MAX_RANGES];
    // Its time is also when the bucket was last filled.
    struct head head;
    char bytes[CHUNK];
};

struct map plans SECTION("maps") = {LRU_HASH, sizeof(u32), sizeof(struct plan), 4096, 0};
struct map tops SECTION("maps") = {ARRAY, sizeof(u32), sizeof(struct top), TOPS, 0};
struct map limits SECTION("maps") = {ARRAY, sizeof(u32), sizeof(struct limits), 1, 0};
struct map cpus SECTION("maps") = {ARRAY, sizeof(u32), sizeof(struct cpu), 0, 0};

// In the kernel, a task's user registers lie at the top of its kernel stack. A sample on another stack, as in a soft
// interrupt, finds none there and gives 0. A wrong answer would cost only a useless copy.
#if defined(TARGET_X86_64)
enum { CS = 17, SP = 19, USER_DATA_SEGMENT = 0x2b };

INLINE int is_in_user_code(const u64 *registers) { return registers[CS] & 3; }

INLINE u64 user_sp(const u64 *registers) {
    u64 sp = registers[SP], top[4];
    if (is_in_user_code(registers)) return sp;
    if (probe_read_kernel(top, sizeof top, (sp | (KERNEL_STACK - 1)) + 1 - sizeof top)) return 0;
    // They end with sp and ss. A kernel that supports FRED leaves two words above them.
    if ((top[1] & 0xffff) == USER_DATA_SEGMENT) return top[0];
    return (top[3] & 0xffff) == USER_DATA_SEGMENT ? top[2] : 0;
}
#elif defined(TARGET_AARCH64)
enum { SP = 31, PSTATE = 33, SP_BELOW_TOP = 336 - 8 * SP };

INLINE int is_user_state(u64 pstate) { return !(pstate & 0xffffffc00000000fULL); }

INLINE int is_in_user_code(const u64 *registers) { return is_user_state(registers[PSTATE]); }

INLINE u64 user_sp(const u64 *registers) {
    u64 sp = registers[SP], saved[5];
    if (is_in_user_code(registers)) return sp;
    if (probe_read_kernel(saved, sizeof saved, (sp | (KERNEL_STACK - 1)) + 1 - SP_BELOW_TOP)) return 0;
    // They take 336 bytes or, in some releases, 320. sp, pc and pstate follow each other.
    if (is_user_state(saved[2]) && saved[0]) return saved[0];
    return is_user_state(saved[4]) ? saved[2] : 0;
}
#endif

#define LOOK_UP_STATE                                              \
    u32 zero = 0, number = get_smp_processor_id();                 \
    const struct limits *limit = map_lookup_elem(&limits, &zero);  \
    volatile struct cpu *cpu = map_lookup_elem(&cpus, &number);    \
    struct sample *sample = map_lookup_elem(&samples, &number);    \
    if (!limit || !cpu || !sample) return 1;

INLINE volatile struct top *top_of(const struct sample *sample) {
    u32 slot = sample->tid % TOPS;
    return map_lookup_elem(&tops, &slot);
}

INLINE int is_readable(u64 address) {
    char byte;
    return !probe_read_user(&byte, 1, address);
}

// Returns only if the sample has had `max_calls`.
INLINE void go_on(void *context, volatile struct cpu *cpu, u32 program, u64 max_calls) {
    if (cpu->calls++ < max_calls) tail_call(context, &programs, program);
}

// A sample is dropped unless its last program returns 1.
INLINE int finish(void *context, volatile struct cpu *cpu) {
    cpu->calls = 0;
    tail_call(context, &programs, FIND_PYTHON);
    return 1;
}

// The kernel's dump stops at the first page that was never touched, as in the middle of a codec's large frames.
INLINE void find_hole(volatile struct cpu *cpu, u64 sp, u64 dump_end) {
    cpu->cursor = sp & -PAGE;
#pragma nounroll
    for (int i = 0; i < MAX_DUMP_PAGES; i++) {
        if (cpu->cursor >= dump_end || cpu->cursor >= cpu->top || !is_readable(cpu->cursor)) break;
        cpu->cursor += PAGE;
    }
}

// Says what to copy, and returns whether there is anything. `top` is 0 if that is not known.
INLINE int choose(volatile struct cpu *cpu, const struct limits *limit, u32 tid, u64 sp, u64 top) {
    const struct plan *plan = map_lookup_elem(&plans, &tid);
    u64 dump_end = (sp + limit->dump) & -PAGE;
    if (plan && plan->stack.start <= sp && sp < plan->stack.end) {
#pragma unroll
        for (int i = 0; i < MAX_RANGES; i++) {
            cpu->ranges[i].start = plan->ranges[i].start;
            cpu->ranges[i].end = plan->ranges[i].end;
        }
        cpu->top = plan->stack.end;
    } else {
        u64 guess = plan ? plan->max_guess : limit->max_copy;
        if (!guess) return 0;
        cpu->ranges[0].start = cpu->ranges[1].end = 0;
        cpu->ranges[0].end = top && top < dump_end + guess ? top : dump_end + guess;
        cpu->top = top;
        cpu->cursor = dump_end;
        // Most stacks end at memory that cannot be read, long before the dump does.
        if (!top) return is_readable(dump_end);
    }
    find_hole(cpu, sp, dump_end);
    return cpu->cursor < cpu->top;
}

INLINE int has_tokens(volatile struct cpu *cpu, const struct limits *limit, u64 now) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
        s64 tokens = cpu->tokens[i] + (s64)(((now - cpu->head.time) >> 10) * limit->buckets[i].bytes_per_1024_ns);
        cpu->tokens[i] = tokens < (s64)limit->buckets[i].burst ? tokens : (s64)limit->buckets[i].burst;
    }
    cpu->head.time = now;
    return cpu->tokens[0] > 0 && cpu->tokens[1] > 0;
}

SECTION("perf_event") int extend_stack(void *context) {
    LOOK_UP_STATE
    u64 ids = get_current_pid_tgid();
    *sample = (struct sample){.tid = (u32)ids, .pid = ids >> 32, .time = ktime_get_ns(), .sp = user_sp(context)};
    volatile struct top *top = top_of(sample);
    if (!limit->max_copy || !sample->sp || !top) return finish(context, cpu);

    if (top->tid != sample->tid) *top = (struct top){.tid = sample->tid};
    int is_known = top->address - sample->sp < USUAL_STACK_LIMIT;
    // In exec, the stack pointer is still the old program's, and leads nowhere.
    if (!is_known && !cpu->calls && sample->time >= top->next_search && sample->time >= cpu->next_search &&
        (is_in_user_code(context) || is_readable(sample->sp) || is_readable(sample->sp + PAGE))) {
        cpu->cursor = sample->sp & -PAGE;
        cpu->block_end = cpu->has_path = 0;
        go_on(context, cpu, FIND_TOP, MAX_CALLS);
    }
    if (choose(cpu, limit, ids, sample->sp, is_known ? top->address : 0) && has_tokens(cpu, limit, sample->time)) {
        cpu->head.tid = ids;
        cpu->range = 0;
        cpu->step = CHUNK;
        cpu->left = limit->max_copy;
        go_on(context, cpu, COPY_STACK, MAX_CALLS);
    }
    return finish(context, cpu);
}

// On x86-64, glibc and musl put a thread's control block into the last page of its stack. It starts with its own
// address, as some nodes of lists do. glibc has that again in the third word, and an empty list in the second.
INLINE u64 holds_control_block(const volatile u64 *words, u64 first, u64 page) {
#if defined(TARGET_X86_64)
    enum { LAST_OF_GLIBC = 0x740 };
    const u64 offsets[] = {0x5c0, 0x600, 0x640, 0x680, 0x6c0, 0x700, 0x740, 0xb20, 0xb30, 0xb38, 0xf30, 0xf38};
    // Without branches on the words, each of which the verifier would follow for every page.
    u64 found = 0;
#pragma unroll
    for (u32 i = 0; i < sizeof offsets / sizeof *offsets; i++) {
        const volatile u64 *block = words + (offsets[i] - first) / 8;
        u64 own = block[0] ^ (page + offsets[i]), next = block[1] ^ (page + offsets[i]);
        if (offsets[i] <= LAST_OF_GLIBC) own |= block[2] ^ (page + offsets[i]);
        found |= (own - 1) & ~own & (next | -next);
    }
    return found >> 63;
#else
    (void)words, (void)first, (void)page;
    return 0;
#endif
}

// The kernel ends a main thread's stack with the program's path and a word of zeros.
INLINE int ends_with_path(const volatile u64 *end) { return !end[-1] && end[-2] >> 48 && !(end[-2] >> 56); }

// Nothing else tells a hole in a stack from the memory beyond its top, and a thread's first samples have no plan yet.
// A local variable can look like a control block, so the last one ahead of an unreadable page counts.
SECTION("perf_event") int find_top(void *context) {
    enum { FIRST = 0x5c0, SIZE = PAGE - FIRST };
    LOOK_UP_STATE
    volatile struct top *top = top_of(sample);
    if (!top) return finish(context, cpu);
    const volatile u64 *words = (const volatile u64 *)cpu->bytes;
#pragma nounroll
    for (int i = 0; i < PAGES_PER_CALL; i++) {
        u64 page = cpu->cursor;
        if (probe_read_user((void *)words, SIZE, page + FIRST)) {
            if (cpu->has_path) cpu->block_end = page;
            if (cpu->block_end) goto found;
            cpu->cursor += PAGE;
            continue;
        }
        cpu->cursor += PAGE;
        if (holds_control_block(words, FIRST, page)) cpu->block_end = cpu->cursor;
        cpu->has_path = ends_with_path(words + SIZE / 8);
    }
    go_on(context, cpu, FIND_TOP, MAX_SEARCH_CALLS);
    if (cpu->block_end) goto found;
    top->next_search = sample->time + THREAD_BACKOFF;
    cpu->next_search = sample->time + CPU_BACKOFF;
    goto done;
found:
    top->address = cpu->block_end;
done:
    go_on(context, cpu, EXTEND_STACK, MAX_CALLS);
    return finish(context, cpu);
}

SECTION("perf_event") int copy_stack(void *context) {
    LOOK_UP_STATE
#pragma nounroll
    for (int i = 0; i < STEPS_PER_CALL; i++) {
        u64 index = cpu->range;
        if (index >= MAX_RANGES) goto done;
        u64 start = cpu->ranges[index].start, end = cpu->ranges[index].end;
        if (!end) goto done;
        if (start < cpu->cursor) start = cpu->cursor;
        if (start >= end) {
            cpu->step = CHUNK;
            cpu->range++;
            continue;
        }
        cpu->head.address = start;
        if (cpu->step > end - start) cpu->step = end - start;
        u64 size = cpu->step;
        if (size > CHUNK || size > cpu->left) goto done;

        if (probe_read_user((void *)cpu->bytes, size, cpu->head.address)) {
            // One page that cannot be read fails them all. Its fault takes less time than copying it would.
            cpu->tokens[0] -= PAGE;
            if (cpu->step <= PAGE) {
                if (cpu->head.address >= cpu->top) goto done;
                cpu->cursor = cpu->head.address + PAGE;
            }
            cpu->step = PAGE;
            continue;
        }
        if (!output(context, &cpu->head, sizeof cpu->head + size)) goto done;
        cpu->tokens[0] -= size;
        cpu->tokens[1] -= size;
        cpu->left -= size;
        cpu->cursor = cpu->head.address + size;
        if (cpu->step <= CHUNK / 2) cpu->step *= 2;
    }
    go_on(context, cpu, COPY_STACK, MAX_CALLS);
done:
    return finish(context, cpu);
}
